"""Servers on loopback for the tests of remote storage: HTTP, MinIO, and a proxy to cut."""

import http.server
import os
import re
import shutil
import socket
import socketserver
import subprocess
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from functools import partial

KEY, SECRET, REGION = "testkey", "testsecret123", "us-east-1"


@contextmanager
def _running(server):
    server.daemon_threads = True
    server.url = f"http://127.0.0.1:{server.server_address[1]}"
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class _WebServer(http.server.ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, request, client_address):
        pass  # A client hangs up once it has what it needs.


class _Files(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        if self.server.token:
            self.send_error(403)
        else:
            self.do_GET()

    def do_GET(self):
        server, path = self.server, self.translate_path(self.path)
        server.requests.append((self.command, self.path))
        credentials = (self.path.partition("?")[2], self.headers.get("Authorization"))
        if server.token and server.token not in credentials:
            self.send_error(403)
        elif not os.path.isfile(path) and not server.listings:
            self.send_error(403 if server.token else 404)
        elif os.path.isfile(path) and server.ranges:
            self.send_range(path)
        elif self.command == "HEAD":
            super().do_HEAD()
        else:
            super().do_GET()

    def send_range(self, path):
        with open(path, "rb") as file:
            data, status = file.read(), os.fstat(file.fileno())
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        part = data
        if wanted:
            start = int(wanted[1])
            part = data[start : int(wanted[2]) + 1][: self.server.longest]
            where = f"{start}-{start + len(part) - 1}" if part else "*"
            self.send_response(206 if part else 416)
            self.send_header("Content-Range", f"bytes {where}/{len(data)}")
        else:
            self.send_response(200)
        self.send_header("Content-Length", str(len(part)))
        self.send_header("ETag", f'"{status.st_ino}-{status.st_mtime_ns}"')
        self.end_headers()
        if self.command == "GET":
            self.server.sent.append(len(part))
            self.wfile.write(part)


def serving(folder, *, ranges=True, listings=True, token=None, longest=None):
    """Serve `folder`. Without `ranges` this is Python's own server.

    With a `token`, to be the query or the Authorization header, it acts as a signing service does:
    403 for HEAD, and for whatever is not there. No range is longer than `longest`.
    """
    server = _WebServer(("127.0.0.1", 0), partial(_Files, directory=str(folder)))
    server.ranges, server.listings, server.token, server.longest = ranges, listings, token, longest
    server.requests, server.sent = [], []
    return _running(server)


@contextmanager
def minio(folder):
    """Run MinIO, from $TENSORKEEP_MINIO or the PATH, and give its port."""
    program = os.environ.get("TENSORKEEP_MINIO") or shutil.which("minio")
    assert program, "Install conda-forge's minio-server, and name it in TENSORKEEP_MINIO."
    port = free_port()
    environment = {
        "HOME": str(folder),
        "MINIO_ROOT_USER": KEY,
        "MINIO_ROOT_PASSWORD": SECRET,
        **dict.fromkeys(["MINIO_UPDATE", "MINIO_CALLHOME_ENABLE", "MINIO_BROWSER"], "off"),
    }
    command = [program, "server", "--quiet", "--address", f"127.0.0.1:{port}"]
    command += ["--certs-dir", folder / "certs", folder / "data"]
    with subprocess.Popen(command, env=environment) as process:
        try:
            for _ in range(600):
                assert process.poll() is None, "MinIO did not start"
                with suppress(OSError):
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/minio/health/cluster").close()
                    break
                time.sleep(0.1)
            yield port
        finally:
            process.kill()


def s3_options(port):
    endpoint = f"http://127.0.0.1:{port}"
    client = {"region_name": REGION}
    return {"key": KEY, "secret": SECRET, "endpoint_url": endpoint, "client_kwargs": client}


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.target)) as far:
            for end in (far, self.request):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            back = threading.Thread(target=self.pump, args=(far, self.request, False), daemon=True)
            back.start()
            self.pump(self.request, far, True)
            back.join()

    def pump(self, source, target, outward):
        with suppress(OSError):
            while (data := source.recv(1 << 16)) and self.server.passes(data, outward):
                target.sendall(data)
        for end in (source, target):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class _Proxy(socketserver.ThreadingTCPServer):
    request_queue_size = 64

    def reset(self, *, cut_when=None, lose_answer=False):
        """Mend the line. It is cut for good before, or with `lose_answer` after, the first bytes
        sent for which `cut_when(bytes, count sent so far)` is true."""
        self.cut_when, self.lose_answer, self.is_cut = cut_when, lose_answer, False
        self.requests, self.uploaded, self.downloaded = [], 0, 0

    def passes(self, data, outward):
        if self.is_cut:
            return outward and self.lose_answer and not re.match(rb"[A-Z]+ /", data)
        if not outward:
            self.downloaded += len(data)
            return True
        self.uploaded += len(data)
        if request := re.match(rb"([A-Z]+) (/\S*) HTTP", data):
            client = "s3fs" if b"botocore" in data[:2000] else "tensorstore"
            self.requests.append((client, request[1].decode(), request[2].decode()))
        if self.cut_when and self.cut_when(data, self.uploaded):
            self.is_cut = True
            return self.lose_answer
        return True


def proxy(port):
    """Pass connections on to `port`, noting the requests and the bytes."""
    server = _Proxy(("127.0.0.1", 0), _Relay)
    server.target = port
    server.reset()
    return _running(server)

"""Servers on loopback for the tests of remote storage: HTTP, MinIO, and a gateway with hooks."""

import http.client
import http.server
import itertools
import os
import random
import re
import shutil
import socket
import subprocess
import threading
import time
import urllib.request
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from urllib.parse import parse_qsl, unquote, urlsplit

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
    with program_at(f"http://127.0.0.1:{port}/minio/health/cluster", command, environment):
        yield port


@contextmanager
def program_at(url, command, environment):
    """Run a server program, from when it answers at `url` until the block ends."""
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
        try:
            for _ in range(1200):
                assert process.poll() is None, f"{command[0]} did not start"
                try:
                    urllib.request.urlopen(url).close()
                    break
                except OSError as error:
                    if getattr(error, "code", 500) < 500:
                        error.close()
                        break
                time.sleep(0.1)
            yield
        finally:
            process.kill()


def s3_options(port):
    endpoint = f"http://127.0.0.1:{port}"
    client = {"region_name": REGION}
    return {"key": KEY, "secret": SECRET, "endpoint_url": endpoint, "client_kwargs": client}


@dataclass
class Answer:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    #: Whether the connection breaks in the middle of the body.
    is_cut: bool = False


#: As a hook's result: close the connection without an answer.
CUT = object()


@dataclass
class Request:
    method: str
    target: str
    headers: http.client.HTTPMessage
    body: bytes
    port: int | None

    @property
    def path(self):
        return unquote(urlsplit(self.target).path)

    @property
    def query(self):
        return dict(parse_qsl(urlsplit(self.target).query, keep_blank_values=True))

    def forward(self):
        """Send it to the server behind, and return that one's answer."""
        headers = {name: x for name, x in self.headers.items() if name.lower() != "expect"}
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as far:
            far.request(self.method, self.target, self.body or None, headers)
            answer = far.getresponse()
            return Answer(answer.status, answer.read(), dict(answer.headers))


class _Hooked(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server, size = self.server, int(self.headers.get("Content-Length") or 0)
        request = Request(self.command, self.path, self.headers, self.rfile.read(size), server.port)
        server.requests.append(replace(request, body=request.body[:1000]))
        answer = CUT if len(request.body) < size else server.hook(request) or request.forward()
        self.close_connection |= answer is CUT or answer.is_cut
        if answer is CUT:
            return
        headers = {name.title(): x for name, x in answer.headers.items()}
        if self.command != "HEAD" or "Content-Length" not in headers:
            headers["Content-Length"] = len(answer.body)
        self.send_response_only(answer.status)
        for name in headers.keys() - {"Connection", "Transfer-Encoding"}:
            self.send_header(name.lower(), headers[name])
        self.end_headers()
        if self.command != "HEAD":
            server.downloaded += len(answer.body)
            self.wfile.write(answer.body[: len(answer.body) // 2 if answer.is_cut else None])

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET


class _Gateway(_WebServer):
    def reset(self, hook=None):
        """Forget the requests so far. From now on `hook(request)` may answer first."""
        self.hook, self.requests, self.downloaded = hook or (lambda request: None), [], 0


def gateway(port=None, hook=None):
    """Serve by `hook`, and pass on to `port` the requests for which that returns None."""
    server = _Gateway(("127.0.0.1", 0), _Hooked)
    server.port = port
    server.reset(hook)
    return _running(server)


def ranged(request, data, headers=()):
    """Answer a request for `data`, or for a range of it."""
    if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))):
        return Answer(200, data, dict(headers))
    part = data[int(wanted[1]) : int(wanted[2]) + 1]
    where = f"{wanted[1]}-{int(wanted[1]) + len(part) - 1}" if part else "*"
    return Answer(
        206 if part else 416, part, {**dict(headers), "Content-Range": f"bytes {where}/{len(data)}"}
    )


def first(count, is_struck, strike):
    """Return a hook that has `strike` answer the first `count` requests that `is_struck`."""
    numbers = itertools.count()
    return lambda request: strike(request) if is_struck(request) and next(numbers) < count else None


def lose_answer(request):
    request.forward()
    return CUT


def s3_error(status, code, **headers):
    text = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>"
    return Answer(status, text.encode(), {name.replace("_", "-"): x for name, x in headers.items()})


def unreliable(seed, share=0.1):
    """Return a hook that fails, delays or cuts a share of the requests, before or after acting."""
    chance = random.Random(seed)

    def late(request):
        time.sleep(chance.uniform(0.02, 0.2))

    def held_up(request):  # The client is cut off, and the request arrives all the same.
        threading.Timer(chance.uniform(0.05, 1), _forward_quietly, [request]).start()
        return CUT

    def failed_after(request):
        request.forward()
        return s3_error(500, "InternalError")

    faults = [
        *(late, held_up, failed_after, lose_answer),
        lambda request: CUT,
        lambda request: s3_error(503, "SlowDown"),
        lambda request: replace(request.forward(), is_cut=True),
    ]
    return lambda request: chance.choice(faults)(request) if chance.random() < share else None


def _forward_quietly(request):
    with suppress(OSError):
        request.forward()

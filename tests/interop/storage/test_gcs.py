"""gcsfs against gcp-storage-emulator on loopback.

That emulator knows neither preconditions nor roles, so a gateway adds them by Google's docs.
"""

import json
import sys
import threading
import uuid
from dataclasses import replace
from http.client import HTTPMessage
from urllib.parse import quote

import fsspec
import pytest

import tensorkeep as tk
from tests import servers
from tests.formats.remotely import RemoteCheckedReaders, RemoteReaders, RemoteWriters, mirroring
from tests.formats.stores import StoreConformance, every_commit, files_under
from tests.interop.storage.clouds import ARRAYS, KEEP_ONE, CloudConformance, large_bodies, state
from tests.servers import Answer, Request
from tests.support import assert_same

pytestmark = large_bodies


def failure(status, message):
    return Answer(status, json.dumps({"error": {"code": status, "message": message}}).encode())


def upload_of(request):
    """Return the name and the bytes of a multipart upload."""
    _, described, data, _ = (b"\n" + request.body).split(b"\n" + request.body.partition(b"\n")[0])
    return json.loads(described.split(b"\n\n", 1)[1])["name"], data.split(b"\n\n", 1)[1]


class Preconditions:
    def __init__(self):
        self.lock, self.resumable = threading.Lock(), {}

    def __call__(self, request):
        query, bucket = request.query, request.path.partition("/b/")[2].split("/")[0]
        with self.lock:
            if query.get("uploadType") == "multipart":
                name, data = upload_of(request)
                # The emulator reads a multipart body as mail, which alters line ends.
                target = f"/upload/storage/v1/b/{bucket}/o?uploadType=media&name={quote(name, '')}"
                plain = Request("POST", target, HTTPMessage(), data, request.port)
                refusal = self.refusal(request, bucket, name, query)
                return refusal or (plain if data else request).forward()
            if "upload_id" in query:
                refusal = self.refusal(request, *self.resumable[query["upload_id"]])
                return refusal or replace(request, method="PUT").forward()
            answer = request.forward()
            if query.get("uploadType") == "resumable":
                location = answer.headers["Location"].split("/", 3)[3]
                answer.headers["Location"] = f"http://{request.headers['Host']}/{location}"
                name = json.loads(request.body)["name"]
                self.resumable[replace(request, target=location).query["upload_id"]] = (
                    bucket,
                    name,
                    query,
                )
            return answer

    def refusal(self, request, bucket, name, query):
        if "ifGenerationMatch" not in query:
            return None
        target = f"/storage/v1/b/{bucket}/o/{quote(name, '')}"
        found = Request("GET", target, HTTPMessage(), b"", request.port).forward()
        present = json.loads(found.body)["generation"] if found.status == 200 else "0"
        return None if present == query["ifGenerationMatch"] else failure(412, "conditionNotMet")


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    port = servers.free_port()
    command = [sys.executable, "-m", "gcp_storage_emulator", "-d", tmp_path_factory.mktemp("gcs")]
    command += ["start", "--host", "127.0.0.1", "--port", str(port), "--quiet", "--in-memory"]
    with (
        servers.program_at(f"http://127.0.0.1:{port}/", command, {}),
        servers.gateway(port, Preconditions()) as gateway,
    ):
        yield gateway.server_port


def connect(monkeypatch, port):
    options = {"token": "anon", "project": "test", "endpoint_url": f"http://127.0.0.1:{port}"}
    monkeypatch.setitem(fsspec.config.conf, "gs", options)


@pytest.fixture
def root(port, monkeypatch):
    connect(monkeypatch, port)
    bucket = {"name": uuid.uuid4().hex, "softDeletePolicy": {"retentionDurationSeconds": "0"}}
    fsspec.filesystem("gs").call("POST", "b", project="test", json=bucket)
    return f"gs://{bucket['name']}"


@pytest.fixture
def proxy(root, port, monkeypatch):
    with servers.gateway(port) as proxy:
        connect(monkeypatch, proxy.server_port)
        yield proxy


@pytest.fixture
def mirror(root):
    return mirroring(root)


class TestStore(StoreConformance):
    pass


class TestReaders(RemoteReaders):
    samples = ("safetensors", "torch", "orbax")


class TestCheckedReaders(RemoteCheckedReaders):
    samples = ("native", "tf-bundle")


class TestWriters(RemoteWriters):
    writers = ("NativeWriter", "SafetensorsWriter")


class TestFaults(CloudConformance):
    def written(self, request):
        if request.query.get("uploadType") == "multipart":
            return json.loads(request.body.split(b"\n")[3])["name"]
        return "m.safetensors" if "upload_id" in request.query else ""

    def refusal(self, status):
        return failure(status, "The caller has no access")


def test_the_role_of_an_object_admin_is_enough_for_an_empty_bucket(root, proxy):
    bucket = f"/storage/v1/b/{root[5:]}"
    proxy.reset(lambda request: request.path == bucket and failure(403, "no storage.buckets.get"))
    tk.save(f"{root}/m", ARRAYS)
    assert_same(tk.load(f"{root}/m"), ARRAYS)


def without_listing(request):
    if request.method == "GET" and request.path.endswith("/o"):
        return failure(403, "no storage.objects.list")
    answer = request.forward()
    return failure(403, "no storage.objects.list") if answer.status == 404 else answer


@every_commit
def test_a_bucket_that_may_be_read_but_not_listed_is_loaded(root, proxy, name):
    tk.save(f"{root}/{name}", ARRAYS)
    proxy.reset(without_listing)
    assert_same(tk.load(f"{root}/{name}"), ARRAYS)
    with pytest.raises(tk.StorageError, match="denied"):
        tk.latest_checkpoint(f"{root}/absent")


def test_a_run_is_kept_where_nothing_may_be_listed(root, proxy):
    proxy.reset(without_listing)
    with tk.CheckpointManager(f"{root}/run", KEEP_ONE) as manager:
        assert manager.latest_step() is None
        with pytest.warns(tk.CheckpointWarning, match="cannot be listed"):
            manager.save(1, state(1))
        manager.save(2, state(2))
    proxy.reset()
    assert len(files_under(root)) == 4

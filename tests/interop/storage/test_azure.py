"""adlfs against Azurite, Microsoft's emulator, on loopback."""

import base64
import os
import shutil
import uuid

import fsspec
import pytest
from azure.storage.blob import BlobServiceClient

import tensorkeep as tk
from tests import servers
from tests.formats.remotely import RemoteCheckedReaders, RemoteReaders, RemoteWriters, mirroring
from tests.formats.stores import StoreConformance, every_commit
from tests.interop.storage.clouds import ARRAYS, KEEP_ONE, CloudConformance, large_bodies, state
from tests.support import assert_same

pytestmark = large_bodies

ACCOUNT, KEY = "dummy", base64.b64encode(b"dummy key").decode()


def connection(port, key=KEY):
    login = f"AccountKey={key};" if key else ""
    endpoint = f"http://127.0.0.1:{port}/{ACCOUNT}"
    return f"DefaultEndpointsProtocol=http;AccountName={ACCOUNT};{login}BlobEndpoint={endpoint};"


@pytest.fixture(scope="module")
def port():
    program = os.environ.get("TENSORKEEP_AZURITE") or shutil.which("azurite-blob")
    assert program, "Install npm's azurite, and name its azurite-blob in TENSORKEEP_AZURITE."
    port = servers.free_port()
    command = [program, "--blobHost", "127.0.0.1", "--blobPort", str(port), "--silent"]
    command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"]
    environment = {"PATH": os.environ["PATH"], "AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
    with servers.program_at(f"http://127.0.0.1:{port}/", command, environment):
        yield port


@pytest.fixture(scope="module")
def gateway(port):
    with servers.gateway(port) as gateway:
        yield gateway


@pytest.fixture
def proxy(gateway, monkeypatch, container):
    gateway.reset()
    options = {"connection_string": connection(gateway.server_port)}
    monkeypatch.setitem(fsspec.config.conf, "abfs", options)
    return gateway


@pytest.fixture
def container(port, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "abfs", {"connection_string": connection(port)})
    with BlobServiceClient.from_connection_string(connection(port)) as service:
        yield (container := service.create_container(uuid.uuid4().hex))
        container.delete_container()


@pytest.fixture
def root(container):
    return f"az://{container.container_name}"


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
        return request.path if request.method == "PUT" and "blockid" not in request.query else ""


@every_commit
def test_a_url_may_name_the_account(container, name):
    url = f"abfss://{container.container_name}@{ACCOUNT}.dfs.core.windows.net/{name}"
    tk.save(url, ARRAYS)
    assert_same(tk.load(f"az://{container.container_name}/{name}"), ARRAYS)


def test_a_missing_login_is_no_missing_checkpoint(root, port):
    tk.save(f"{root}/m", ARRAYS)
    for key in (None, base64.b64encode(b"sesame").decode()):
        options = {"connection_string": connection(port, key)}
        with pytest.raises(tk.StorageError, match=r"denied.*credentials") as caught:
            tk.latest_checkpoint(f"{root}/m", storage_options=options)
        assert not key or key not in str(caught.value)


def test_real_directories_go_with_their_step(root, container):
    """In an account with a hierarchy, each directory is a blob that stays when it is empty."""
    with tk.CheckpointManager(f"{root}/run", KEEP_ONE) as manager:
        manager.save(1, state(0))
        parts = [name.split("/") for name in container.list_blob_names()]
        for folder in {"/".join(each[:end]) for each in parts for end in range(1, len(each))}:
            container.upload_blob(folder, b"", metadata={"hdi_isfolder": "true"})
        assert_same(tk.load(f"{root}/run"), state(0))
        manager.delete(1)
        assert list(container.list_blob_names()) == ["run", "run/tensorkeep-run.json"]
        manager.save(1, state(1))
    assert_same(tk.load(f"{root}/run"), state(1))

import base64
import os
import sys
import traceback
import uuid
import zipfile

import fsspec
import numpy as np
import pytest
from fsspec.implementations.local import LocalFileSystem

import tensorkeep as tk
from tensorkeep.formats.storage import storage_for
from tests.formats.remotely import RemoteCheckedReaders, RemoteReaders, RemoteWriters, mirroring
from tests.formats.stores import StoreConformance, begin, every_commit, unguaranteed
from tests.servers import free_port, serving
from tests.support import DATA, assert_same, assert_tensors, case, random_tensor

pytestmark = pytest.mark.slow
ARRAYS = {"a": random_tensor("float32", (300, 500)), "b": np.arange(3), "c": np.ones(90_000)}


@pytest.fixture(autouse=True)
def empty_memory():
    yield
    fsspec.filesystem("memory").store.clear()


@pytest.fixture
def root():
    return f"memory://{uuid.uuid4().hex}"


@pytest.fixture
def mirror(root):
    return mirroring(root)


def test_only_the_save_that_replaced_a_bundles_index_deletes_its_data(tmp_path, monkeypatch):
    url = f"memory://{tmp_path.name}/m.ckpt"
    tk.save(url, {"w": np.array(0, np.int8)}, overwrite=True)
    with begin(url, 1, overwrite=True) as slow:
        storage, claim = slow._storage, f"{url}.data-00000-of-00001"
        take, version = storage.take, storage.version

        def overtaken(staged, path, **how):
            if path.endswith(".index"):
                tk.save(url, {"w": np.array(2, np.int8)}, overwrite=True)
                storage.replace_file(claim, b"\0")  # A third save takes the name that is now free.
            return take(staged, path, **how)

        monkeypatch.setattr(storage, "take", overtaken)
        # On S3 the same bytes, stored again within a second, have the same version.
        monkeypatch.setattr(storage, "version", lambda path: path == claim or version(path))
        slow.commit()
    assert (tk.load(url), storage.kind(claim)) == ({"w": 1}, "file")


class TestMemory(StoreConformance):
    pass


class TestMemoryReaders(RemoteReaders):
    pass


class TestMemoryCheckedReaders(RemoteCheckedReaders):
    pass


class TestMemoryWriters(RemoteWriters):
    pass


class OverHttp:
    @pytest.fixture
    def mirror(self, tmp_path):
        with serving(tmp_path, ranges=self.ranges) as server:
            yield lambda folder: f"{server.url}/{folder.name}"


class TestHttpReaders(OverHttp, RemoteReaders):
    ranges = False


class TestHttpCheckedReaders(OverHttp, RemoteCheckedReaders):
    ranges = True


class Folders(fsspec.AbstractFileSystem):
    """Real directories and a rename, as over SFTP, behind nothing but fsspec's interface."""

    protocol = "folders"
    _disk = LocalFileSystem()
    ls, info, _open, mv = _disk.ls, _disk.info, _disk._open, _disk.mv
    makedirs, mkdirs, rmdir, rm_file = _disk.makedirs, _disk.mkdirs, _disk.rmdir, _disk.rm_file


@unguaranteed
class TestAnyFileSystem(StoreConformance):
    @pytest.fixture
    def root(self, tmp_path_factory):
        fsspec.register_implementation("folders", Folders, clobber=True)
        return f"folders://{tmp_path_factory.mktemp('remote').as_posix()}"


@every_commit
def test_a_checkpoint_may_lie_at_the_top(name):
    for value in range(3):
        tk.save(f"memory://{name}", {"w": np.array(value)}, overwrite=True)
        assert tk.load(f"memory://{name}") == {"w": value}
    if name == "m.ckpt":
        assert tk.latest_checkpoint("memory://") == "memory://m.ckpt"


@every_commit
def test_a_file_url_is_a_local_path(tmp_path, name):
    path = tmp_path / "a b" / name
    tk.save(path.as_uri(), ARRAYS)
    for spelled in (path, path.as_uri(), f"file://{path}"):
        assert_same(tk.load(spelled), ARRAYS)


def test_a_chained_url_reads_inside_an_archive(tmp_path):
    sample = case("tf1-steps-directory")
    with zipfile.ZipFile(tmp_path / "run.zip", "w") as archive:
        for file in sample.path.iterdir():
            archive.write(file, f"run/{file.name}")
    url = f"zip://run::{(tmp_path / 'run.zip').as_uri()}"
    assert_tensors(url, sample.expected["tensors"])
    with pytest.raises(tk.StorageError, match="only be read"):
        tk.save(url, {})
    storage_for(url)[0]._objects.client.close()


def test_a_state_file_cannot_lead_to_the_local_disk():
    local = case("tf1-steps-directory").path / "model.ckpt-90"
    state = f'model_checkpoint_path: "{local.as_posix()}"'
    fsspec.filesystem("memory").pipe_file("run/checkpoint", state.encode())
    with pytest.raises(tk.CheckpointNotFoundError):
        tk.open("memory://run")


@pytest.mark.parametrize(
    ("url", "package"),
    [("s3://bucket/m", "s3fs"), ("gs://bucket/m", "gcsfs"), ("http://127.0.0.1:1/m", "aiohttp")],
)
def test_a_missing_package_is_named(monkeypatch, url, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(tk.UnsupportedFormatError, match=f"pip install {package}"):
        tk.open(url)


def test_what_is_no_url_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tk.UnsupportedFormatError, match="s4://"):
        tk.save("s4://bucket/m", {})
    with pytest.raises(tk.InvalidArgumentError, match="lost a slash"):
        tk.save(os.path.normpath("s3://bucket/m"), {})
    with pytest.raises(tk.InvalidArgumentError, match="no bucket"):
        tk.open("s3://")
    with pytest.raises(tk.InvalidTypeError, match="dict"):
        tk.open("memory://m", storage_options="anon")
    assert os.listdir() == []


@every_commit
@pytest.mark.parametrize("listings", [False, True])
@pytest.mark.parametrize("ranges", [False, True])
def test_any_web_server_will_do(tmp_path, name, ranges, listings):
    tk.save(tmp_path / "é 1" / name, ARRAYS)
    with serving(tmp_path, ranges=ranges, listings=listings) as server:
        for folder in ("é 1", "%C3%A9%201"):
            assert_same(tk.load(f"{server.url}/{folder}/{name}"), ARRAYS)
        with pytest.raises(tk.CheckpointNotFoundError):
            tk.open(f"{server.url}/absent")


@pytest.mark.parametrize("name", ["tf1-steps-directory", "tf2-saved-model"])
@pytest.mark.parametrize("end", ["", "/"])
def test_a_directory_is_known_by_its_files_where_nothing_is_listed(name, end):
    sample = case(name)
    with serving(DATA, listings=False) as server:
        url = f"{server.url}/{name}/{sample.expected['open']}{end}"
        assert_tensors(url, sample.expected["tensors"])


def test_a_server_may_cap_its_ranges(tmp_path):
    tk.save(tmp_path / "m", ARRAYS)
    with serving(tmp_path, longest=100_000) as server:
        assert_same(tk.load(f"{server.url}/m"), ARRAYS)


@every_commit
def test_credentials_are_sent_with_every_request_and_shown_nowhere(tmp_path, name):
    tk.save(tmp_path / name, ARRAYS)
    basic = "Basic " + base64.b64encode(b"me:sesame").decode()
    for token, login, query, options in [
        ("sig=sesame%2F", "", "?sig=sesame%2F", None),
        (basic, "me:sesame@", "", None),
        ("Bearer sesame", "", "", {"headers": {"Authorization": "Bearer sesame"}}),
    ]:
        with serving(tmp_path, listings=False, token=token) as server:
            url = f"{server.url.replace('//', '//' + login)}/{name}{query}"
            assert_same(tk.load(url, storage_options=options), ARRAYS)
            assert tk.open(url, storage_options=options).path == f"{server.url}/{name}"
            server.token = "another"
            with pytest.raises(tk.StorageError, match=r"403.*credentials") as caught:
                tk.latest_checkpoint(url, storage_options=options)
        assert "sesame" not in "".join(traceback.format_exception(caught.value))


def test_a_server_that_is_not_there_is_no_missing_checkpoint():
    url = f"http://me:sesame@127.0.0.1:{free_port()}/run?sig=sesame"
    with pytest.raises(tk.StorageError, match="connect") as caught:
        tk.latest_checkpoint(url)
    assert "sesame" not in "".join(traceback.format_exception(caught.value))


@every_commit
def test_http_is_read_only(tmp_path, name):
    with serving(tmp_path) as server, pytest.raises(tk.StorageError, match="only be read"):
        tk.save(f"{server.url}/{name}", ARRAYS)


@every_commit
def test_opening_fetches_only_the_index(tmp_path, name):
    tk.save(tmp_path / name, ARRAYS)
    with serving(tmp_path) as server:
        assert set(tk.open(f"{server.url}/{name}").tensors) == set(ARRAYS)
    assert sum(server.sent) < 80_000
    assert len(server.requests) < 35


@pytest.mark.parametrize("name", ["native", "m.ckpt", "m.safetensors", "m.npz"])
@pytest.mark.parametrize("ranges", [False, True])
def test_many_small_tensors_take_few_requests(tmp_path, name, ranges):
    arrays = {f"{n:04d}": np.full(256, n, np.float32) for n in range(1000)}
    tk.save(tmp_path / name, arrays)
    with serving(tmp_path, ranges=ranges) as server:
        assert_same(tk.load(f"{server.url}/{name}"), arrays)
    assert len(server.requests) < 70

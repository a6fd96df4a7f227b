"""sshfs, which is asynchronous and yet writes in place, against an SFTP server on loopback."""

import asyncio

import asyncssh
import fsspec
import pytest
import sshfs
from fsspec.asyn import get_loop

import tensorkeep as tk
from tests.formats.stores import StoreConformance, every_commit, unguaranteed
from tests.interop.storage.clouds import ARRAYS, COMMIT_FILES, KEEP_ONE, state
from tests.support import assert_same

pytestmark = unguaranteed


class Login(asyncssh.SSHServer):
    def begin_auth(self, username):
        return False


class Files(asyncssh.SFTPServer):
    #: Files with this in their names cannot be written.
    full = None

    def write(self, file, offset, data):
        if Files.full and Files.full in file.name:
            raise asyncssh.SFTPFailure("the disk is full")
        return super().write(file, offset, data)


@pytest.fixture(scope="module")
def port():
    async def start():
        key = asyncssh.generate_private_key("ssh-ed25519")
        options = {"server_factory": Login, "server_host_keys": [key], "sftp_factory": Files}
        return await asyncssh.listen("127.0.0.1", 0, **options)

    server = asyncio.run_coroutine_threadsafe(start(), get_loop()).result()
    yield server.get_port()
    get_loop().call_soon_threadsafe(server.close)


@pytest.fixture
def root(port, tmp_path_factory, monkeypatch):
    fsspec.register_implementation("ssh", sshfs.SSHFileSystem, clobber=True)
    login = {"username": "test", "client_keys": None, "agent_path": None, "config": None}
    monkeypatch.setitem(fsspec.config.conf, "ssh", login)
    return f"ssh://127.0.0.1:{port}{tmp_path_factory.mktemp('sftp')}"


class TestStore(StoreConformance):
    @pytest.mark.parametrize("name", ["a b/é+%41.ckpt", "x[1]*/m", "a//m.ckpt", "d/m/"])
    def test_odd_paths_are_taken_literally(self, root, name):
        super().test_odd_paths_are_taken_literally(root, name)


@every_commit
def test_a_failed_overwrite_keeps_the_old_checkpoint(root, monkeypatch, name):
    tk.save(f"{root}/{name}", ARRAYS)
    monkeypatch.setattr(Files, "full", COMMIT_FILES.get(name, name).rpartition("/")[2].encode())
    with pytest.raises(tk.StorageError, match="full"):
        tk.save(f"{root}/{name}", state(1), overwrite=True)
    assert_same(tk.load(f"{root}/{name}"), ARRAYS)


def test_a_deleted_step_can_be_saved_again(root):
    with tk.CheckpointManager(f"{root}/run", KEEP_ONE) as manager:
        manager.save(1, state(0))
        manager.delete(1)
        manager.save(1, state(1))
    assert_same(tk.load(f"{root}/run"), state(1))

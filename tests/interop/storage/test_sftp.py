"""Both SFTP clients against a server on loopback. sshfs is asynchronous, yet writes in place."""

import asyncio
import os
from pathlib import Path
from urllib.parse import urlsplit

import asyncssh
import fsspec
import numpy as np
import pytest
import sshfs
from fsspec.asyn import get_loop
from fsspec.implementations.sftp import SFTPFileSystem

import tensorkeep as tk
from tests.formats.stores import StoreConformance, every_commit, unguaranteed
from tests.interop.storage.clouds import ARRAYS, COMMIT_FILES, KEEP_ONE, state
from tests.support import assert_same

pytestmark = unguaranteed
CLIENTS = {
    "sshfs": (sshfs.SSHFileSystem, {"client_keys": None, "agent_path": None, "config": None}),
    "paramiko": (SFTPFileSystem, {"look_for_keys": False, "allow_agent": False}),
}


class Login(asyncssh.SSHServer):
    def password_auth_supported(self):
        return True

    def validate_password(self, username, password):
        return password == "dummy"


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


@pytest.fixture(params=CLIENTS)
def root(request, port, tmp_path_factory, monkeypatch):
    client, no_keys = CLIENTS[request.param]
    fsspec.register_implementation("ssh", client, clobber=True)
    login = {"username": "test", "password": "dummy", **no_keys}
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


@pytest.mark.parametrize("name", ["native", "m.safetensors"])
def test_a_write_that_fails_in_the_middle_of_a_file_is_noticed(root, monkeypatch, name):
    """The file still gets its full size, which is all that paramiko's own upload checks."""

    def write(self, file, offset, data):
        if offset <= 500_000 < offset + len(data):
            raise asyncssh.SFTPFailure("the disk is full")
        return asyncssh.SFTPServer.write(self, file, offset, data)

    tk.save(f"{root}/{name}", ARRAYS)
    monkeypatch.setattr(Files, "write", write)
    with pytest.raises(tk.StorageError, match="full"):
        tk.save(f"{root}/{name}", {"w": np.ones(200_000)}, overwrite=True)
    assert_same(tk.load(f"{root}/{name}"), ARRAYS)


def test_another_writer_may_make_each_folder_first(root, monkeypatch):
    def mkdir(self, path, attrs):
        asyncssh.SFTPServer.mkdir(self, path, attrs)
        raise asyncssh.SFTPFailure("Failure")

    monkeypatch.setattr(Files, "mkdir", mkdir)
    tk.save(f"{root}/a/b/c/d/native", ARRAYS)
    assert_same(tk.load(f"{root}/a/b/c/d/native"), ARRAYS)


@pytest.mark.parametrize("answers", ["F", "S", "SF", "FSSFSFFS"])
def test_another_writer_may_remove_the_empty_folder_at_any_time(root, monkeypatch, answers):
    """The journals' folder is gone just after mkdir has failed (F) on it, or succeeded (S)."""

    def mkdir(self, path, attrs):
        asyncssh.SFTPServer.mkdir(self, path, attrs)
        if path.endswith(b"0" * 16) and waiting:
            os.rmdir(path)
            if waiting.pop(0) == "F":
                raise asyncssh.SFTPFailure("Failure")

    waiting = list(answers)
    monkeypatch.setattr(Files, "mkdir", mkdir)
    tk.save(f"{root}/m.ckpt", ARRAYS)
    assert not waiting
    assert_same(tk.load(f"{root}/m.ckpt"), ARRAYS)


def test_a_file_in_the_place_of_a_folder_is_kept(root):
    (file := Path(urlsplit(root).path, "a")).write_text("mine")
    with pytest.raises(tk.StorageError, match="folder cannot be made"):
        tk.save(f"{root}/a/b/m.npz", ARRAYS)
    assert file.read_text() == "mine"


def test_both_ends_of_a_conversion_may_share_a_connection(root):
    arrays = {f"w{n}": np.full(100_000, n) for n in range(8)}
    tk.save(f"{root}/m.safetensors", arrays)
    tk.convert(f"{root}/m.safetensors", f"{root}/native")
    assert_same(tk.load(f"{root}/native"), arrays)

"""NFS's locks and Windows' paths, locks and sharing, simulated."""

import errno
import fcntl
import ntpath
import os
import stat
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats import Storage
from tensorkeep.formats.storage import locks, paths
from tensorkeep.saver.training.prune import prune
from tests.formats.storage.test_remote import empty_memory, root  # noqa: F401
from tests.formats.stores import begin, every_commit, files_under
from tests.support import assert_same

# ruff: noqa: F811

ARRAYS = {name: np.full(10, n) for n, name in enumerate("abc")}


def as_on_nfs(monkeypatch):
    """As if each lock were taken on another machine, which sees only those on writable files."""
    real = fcntl.flock

    def flock(descriptor, how):
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                raise OSError(errno.EBADF, "Bad file descriptor")
            real(descriptor, how)

    monkeypatch.setattr(fcntl, "flock", flock)


def as_on_windows(monkeypatch):
    def locking(descriptor, how, size):
        try:
            fcntl.flock(descriptor, how)
        except BlockingIOError:
            raise PermissionError(errno.EACCES, "Permission denied") from None

    def unlink(path):
        if any(os.path.samestat(os.fstat(each), os.stat(path)) for each in locks._open):
            raise PermissionError(errno.EACCES, "The file is being used by another process")
        os.unlink(path)

    modes = {"LK_NBLCK": fcntl.LOCK_EX | fcntl.LOCK_NB, "LK_UNLCK": fcntl.LOCK_UN}
    monkeypatch.setitem(sys.modules, "msvcrt", SimpleNamespace(locking=locking, **modes))
    monkeypatch.setattr(locks, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(locks, "os", SimpleNamespace(**vars(os) | {"unlink": unlink}))


@pytest.fixture(params=[as_on_nfs, as_on_windows])
def system(request, monkeypatch):
    request.param(monkeypatch)


@pytest.mark.usefixtures("system")
class TestLocks:
    def test_prune_cannot_take_over_a_live_run(self, tmp_path):
        with tk.CheckpointManager(tmp_path, tk.StepBasedCheckpoints(1)) as manager:
            manager.save(1, ARRAYS)
            with pytest.raises(tk.FailedPreconditionError, match="another CheckpointManager"):
                prune(tmp_path, {}, take_over=True)
            manager.save(2, ARRAYS)
        assert len(prune(tmp_path, {})) == 2
        assert not list(tmp_path.rglob(locks.LOCK_FILE))

    @every_commit
    def test_a_save_under_way_is_not_swept(self, tmp_path, name):
        with begin(tmp_path / name, 1, overwrite=True) as slow:
            tk.save(tmp_path / name, ARRAYS)
            slow.commit()
        assert tk.load(tmp_path / name) == {"w": 1}
        assert not list(tmp_path.rglob(".*"))

    def test_holders_take_turns_though_each_deletes_the_file(self, tmp_path):
        def hold():
            for _ in range(20):
                with Storage().lock(str(tmp_path), wait=True) as held:
                    inside.append(held)
                    os.listdir(tmp_path)  # Another thread gets its turn.
                    seen.append(list(inside))
                    inside.pop()

        inside, seen = [], []
        threads = [threading.Thread(target=hold) for _ in range(4)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        assert seen == [[True]] * 80


@pytest.mark.parametrize("format", ["native", "orbax"])
def test_the_lock_file_of_a_killed_process_is_no_obstacle(tmp_path, format):
    (tmp_path / "m").mkdir()
    (tmp_path / "m" / locks.LOCK_FILE).touch()
    tk.save(tmp_path / "m", ARRAYS, format=format)
    assert_same(tk.load(tmp_path / "m"), ARRAYS)


@pytest.mark.parametrize(("folder", "file"), [(0o700, 0o600), (0o755, 0o600), (0o775, 0o666)])
def test_the_lock_file_is_open_to_others_only_if_they_may_write_beside_it(tmp_path, folder, file):
    tmp_path.chmod(folder)
    with Storage().lock(str(tmp_path), wait=False):
        assert (tmp_path / locks.LOCK_FILE).stat().st_mode & 0o777 == file


def test_the_first_releases_lock_on_a_directory_is_respected(tmp_path):
    descriptor = os.open(tmp_path, os.O_RDONLY)
    try:
        with Storage().lock(str(tmp_path), wait=False), pytest.raises(BlockingIOError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        with Storage().lock(str(tmp_path), wait=False) as held:
            assert not held
    finally:
        os.close(descriptor)


def test_a_file_system_without_locks_is_left_clean(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    for _ in range(2):
        tk.save(tmp_path / "m.ckpt", ARRAYS, overwrite=True)
    assert not list(tmp_path.glob(".*"))


def test_a_link_that_nfs_sent_twice_has_succeeded(tmp_path, monkeypatch):
    real = os.link
    monkeypatch.setattr(os, "link", lambda *names: (real(*names), real(*names)))
    tk.save(tmp_path / "m.npz", ARRAYS)
    assert_same(tk.load(tmp_path / "m.npz"), ARRAYS)


def test_a_replace_waits_for_a_reader_to_let_go(tmp_path, monkeypatch):
    def replace(source, target):
        if os.path.exists(target) and not tries.append(target) and len(tries) % 3:
            raise PermissionError(errno.EACCES, "Access is denied")
        real(source, target)

    real, tries = os.replace, []
    monkeypatch.setattr(os, "replace", replace)
    with tk.CheckpointManager(tmp_path, tk.StepBasedCheckpoints(1)) as manager:
        manager.save(1, ARRAYS)
    assert len(tries) >= 6
    assert_same(tk.load(tmp_path), ARRAYS)


@pytest.fixture
def backslashes(monkeypatch):
    """Give our modules, but for those of the local disk, the os.path of Windows."""
    tk.save("memory://warm/m.safetensors", ARRAYS)  # The modules have to be there.
    tk.save("memory://warm/m.ckpt", ARRAYS)
    windows = SimpleNamespace(**vars(os) | {"path": ntpath, "sep": "\\", "altsep": "/"})
    for name, module in list(sys.modules.items()):
        if name.startswith("tensorkeep.") and vars(module).get("os") is os:
            monkeypatch.setattr(module, "os", windows)

    def join(directory, *names):  # What is staged for a URL is on this machine's own disk.
        return (
            os.path.join(directory, *names)
            if directory.startswith("/")
            else real(directory, *names)
        )

    real = paths.join
    monkeypatch.setattr(paths, "join", join)
    for name in ("local", "locks"):
        monkeypatch.setattr(f"tensorkeep.formats.storage.{name}.os", os)


def test_a_local_path_has_one_spelling_on_windows(backslashes):
    shard = paths.join(ntpath.dirname(path := paths.native("out/run\\m.json")), "a/b")
    assert (path, shard) == ("out\\run\\m.json", "out\\run\\a\\b")
    assert paths.parts("s3://bucket/a/b/")[-2:] == paths.parts("C:\\a/b\\")[-2:] == ["a", "b"]


@pytest.mark.parametrize("name", ["native", "m.ckpt", "m.safetensors.index.json"])
def test_a_url_gets_no_backslash_on_windows(root, backslashes, name):
    counts = []
    for value in range(3):
        tk.save(f"{root}/a/{name}", {"w": np.array(value)}, overwrite=True)
        counts.append(len(files_under(root)))
        with tk.open(f"{root}/a/{name}") as checkpoint:
            assert (checkpoint.read("w"), "\\" in checkpoint.path) == (value, False)
    assert counts[0] == counts[2]


@pytest.mark.parametrize("slashes", ["/", "//", "/./"])
def test_shards_are_known_however_their_folder_is_spelled(tmp_path, monkeypatch, slashes):
    path, real = f"{tmp_path}{slashes}m.safetensors", os.replace
    tk.save(path, ARRAYS, max_shard_size=100)
    tk.save(path, ARRAYS, max_shard_size=170, overwrite=True)
    assert len(os.listdir(tmp_path)) == 3

    def interrupted(source, target):
        real(source, target)
        if target.endswith(".json"):
            raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tk.save(path, ARRAYS, max_shard_size=100, overwrite=True)
    assert_same(tk.load(f"{path}.index.json"), ARRAYS)

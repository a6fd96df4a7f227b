"""What killed saves leave on a store with no locks, and what is said of a store that lacks more."""

import itertools
import uuid
import warnings
from datetime import timedelta

import fsspec
import numpy as np
import pytest
from fsspec.asyn import AsyncFileSystem

import tensorkeep as tk
from tensorkeep.formats.storage import object_store
from tensorkeep.formats.storage.file_systems import MemoryStore
from tensorkeep.saver.training.prune import prune
from tests.formats.storage.test_remote import empty_memory, root  # noqa: F401
from tests.formats.stores import every_commit, files_under
from tests.support import assert_same

# ruff: noqa: F811

WAYS = {
    "native": {},
    "m.ckpt": {},
    "m.safetensors": {"max_shard_size": 100},
    "orbax": {"format": "orbax"},
}


def arrays(value):
    return {name: np.full(10, value) for name in "abc"}


def age(hours):
    for file in fsspec.filesystem("memory").store.values():
        file.created -= timedelta(hours=hours)
        file.modified -= timedelta(hours=hours)


def killed(save, after):
    """Let `save` make so many changes, and return whether it had more to make."""
    changes = itertools.count()

    def dying(real):
        def change(*arguments):
            if next(changes) >= after:
                raise KeyboardInterrupt
            real(*arguments)

        return change

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tensorkeep.formats.native.folders.failed_saves", set())
        for name in ("put", "delete"):
            patch.setattr(MemoryStore, name, dying(getattr(MemoryStore, name)))
        try:
            save()
        except KeyboardInterrupt:
            return True
    return False


def data_bytes(url):
    return sum(len(fsspec.filesystem("memory").cat_file(file)) for file in files_under(url))


@pytest.mark.parametrize("name", ["native", "m.ckpt", "m.safetensors"])
@pytest.mark.parametrize("is_first", [False, True])
def test_a_later_save_clears_what_a_kill_left_once_it_is_stale(root, name, is_first):
    def save(folder, value):
        tk.save(f"{root}/{folder}/{name}", arrays(value), overwrite=True, **WAYS[name])

    save("clean", 0)
    for after in itertools.count():
        if not is_first:
            save(after, 0)
        if not killed(lambda after=after: save(after, 1), after):
            break
        age(25)
        save(after, 2)
        assert_same(tk.load(f"{root}/{after}/{name}"), arrays(2))
        assert not [file for file in files_under(f"{root}/{after}") if "staging" in file]
        assert data_bytes(f"{root}/{after}") < data_bytes(f"{root}/clean") + 100
    assert after > 3


@pytest.mark.parametrize("name", WAYS)
def test_a_killed_first_save_is_no_obstacle_once_it_is_stale(root, name):
    assert killed(lambda: tk.save(f"{root}/{name}", arrays(1), **WAYS[name]), 2)
    age(25)
    tk.save(f"{root}/{name}", arrays(2), **WAYS[name])
    assert_same(tk.load(f"{root}/{name}"), arrays(2))


@pytest.mark.parametrize("name", ["native", "m.ckpt", "m.safetensors"])
@pytest.mark.parametrize("is_clock_ahead", [False, True])
def test_what_may_be_a_slow_save_stays(root, name, monkeypatch, is_clock_ahead):
    assert killed(lambda: tk.save(f"{root}/{name}", arrays(1), **WAYS[name]), 2)
    left = set(files_under(root))
    age(23)
    if is_clock_ahead:
        clock = type("Clock", (), {"time": lambda: 4e9})
        monkeypatch.setattr("tensorkeep.formats.storage.remote.time", clock)
    tk.save(f"{root}/{name}", arrays(2), overwrite=True, **WAYS[name])
    assert left < set(files_under(root))


@pytest.mark.parametrize("format", ["native", "tf-bundle"])
def test_a_saver_clears_the_numbers_that_it_never_saves_again(root, format):
    with tk.Session() as session:
        tk.Variable(np.zeros(2), name="w")
        saver = tk.Saver(max_to_keep=1, format=format)
        assert killed(lambda: saver.save(session, f"{root}/model", global_step=1), 2)
        age(25)
        saver.save(session, f"{root}/model", global_step=2)
    assert not [file for file in files_under(root) if "model-1" in file]


@pytest.mark.parametrize("format", ["native", "tf-bundle"])
def test_prune_clears_a_killed_save_over_a_listed_step(root, format):
    with tk.CheckpointManager(root, tk.StepBasedCheckpoints(1), format=format) as manager:
        manager.save(1, arrays(1))
        before = files_under(root)
        assert killed(lambda: manager.save(1, arrays(2), force=True), 2)
    prune(root, {})
    assert len(files_under(root)) > len(before)
    age(25)
    prune(root, {})
    assert files_under(root) == before


class InPlace(AsyncFileSystem):
    """It takes any keyword, as adlfs does, and empties a file before it writes, as sshfs does."""

    protocol, failing = "inplace", None
    _disk = fsspec.filesystem("memory")

    async def _pipe_file(self, path, value, **options):
        self._disk.pipe_file(path, b"")
        if InPlace.failing and InPlace.failing in path and value:
            raise OSError("the disk is full")
        self._disk.pipe_file(path, value)

    async def _put_file(self, local, path, **options):
        with open(local, "rb") as file:
            await self._pipe_file(path, file.read())

    async def _info(self, path, **options):
        return self._disk.info(path)

    async def _ls(self, path, detail=True, **options):
        return self._disk.ls(path, detail)

    async def _cat_file(self, path, start=None, end=None, **options):
        return self._disk.cat_file(path, start, end)

    async def _cp_file(self, source, target, **options):
        self._disk.cp_file(source, target)

    async def _rm_file(self, path, **options):
        self._disk.rm_file(path)


@every_commit
def test_an_unknown_file_system_is_trusted_with_nothing(name, monkeypatch):
    fsspec.register_implementation("inplace", InPlace, clobber=True)
    url = f"inplace://{uuid.uuid4().hex}/{name}"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", tk.CheckpointWarning)
        tk.save(url, arrays(1))
        monkeypatch.setattr(
            InPlace, "failing", {"native": "tensorkeep.json", "m.ckpt": ".index"}.get(name, name)
        )
        with pytest.raises(tk.StorageError, match="full"):
            tk.save(url, arrays(2), overwrite=True)
    assert_same(tk.load(url), arrays(1))
    (said,) = caught
    assert all(risk in str(said.message) for risk in object_store._LACKS.values())

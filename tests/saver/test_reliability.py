import itertools
import os
import shutil
import sys
import threading
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import tensorkeep as tk
from tests.saver.faults import Fault, Killed, watching
from tests.support import ROOT, assert_same, run_python

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs locks, links and fork")

EVERY_KIND = {"create", "write", "fsync", "replace", "unlink", "mkdir", "rmdir"}
KEEP_ONE = tk.StepBasedCheckpoints(1, 1)


def state(n):
    return {"w": np.full(20, n, np.float32), "b": np.full(2, n), "n": n}


@pytest.fixture
def quick(monkeypatch, small_blocks):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr("tensorkeep.formats.storage.local._SYNC_THREADS", 1)


def strikes(kind, start, save):
    """Fault each operation in turn, on a copy of `start`. Gives it, and whether `save` returned."""
    struck = set()
    for at in itertools.count():
        path, fault, returned = start.with_name(f"at{at}"), Fault(kind, at), []
        shutil.copytree(start, path)
        with warnings.catch_warnings(), watching(fault), suppress(Killed, tk.StorageError):
            warnings.simplefilter("ignore", tk.CheckpointWarning)
            save(path, returned.append)
        if not fault.struck:
            break
        struck.add(fault.struck)
        yield path, bool(returned)
    assert returned
    assert struck >= EVERY_KIND


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize("kind", Fault.KINDS)
@pytest.mark.slow
def test_an_overwrite_struck_at_any_operation_leaves_the_old_or_the_new(tmp_path, kind):
    tk.save(tmp_path / "start", state(1))
    seen = set()
    for path, returned in strikes(
        kind, tmp_path / "start", lambda path, done: done(tk.save(path, state(2), overwrite=True))
    ):
        loaded = tk.load(path)
        assert_same(loaded, state(2 if returned else loaded["n"]))
        tk.verify(path)
        seen.add(loaded["n"])
        tk.save(path, state(3), overwrite=True)
        assert len(os.listdir(path)) == 2
    assert seen == {1, 2}


@pytest.mark.usefixtures("quick")
@pytest.mark.parametrize(
    ("kind", "step", "options"),
    [
        *((kind, 2, {}) for kind in Fault.KINDS),
        ("kill", 1, {}),
        ("kill", 2, {"format": "tf-bundle"}),
    ],
)
@pytest.mark.slow
def test_a_manager_struck_at_any_operation_resumes_and_clears_up(tmp_path, kind, step, options):
    def save(path, done):
        with tk.CheckpointManager(path, KEEP_ONE, **options) as manager:
            manager.save(step, {"w": state(2)["w"], "b": state(2)["b"]}, force=True)
            manager.wait()
            done(True)

    with tk.CheckpointManager(tmp_path / "start", KEEP_ONE, **options) as manager:
        manager.save(1, {"w": state(1)["w"], "b": state(1)["b"]})
    seen = set()
    for path, returned in strikes(kind, tmp_path / "start", save):
        with tk.CheckpointManager(path, KEEP_ONE) as manager:
            loaded = manager.load()
            n = 2 if returned else int(loaded["b"][0])
            for key in "wb":
                assert_same(loaded[key], state(n)[key])
            assert manager.latest_step() == min(n, step)
            assert_same(tk.load(path), loaded)
            seen.add(n)
            assert manager.save(3, state(3))
        assert sorted(os.listdir(path)) == [".tensorkeep-lock", "step-3", "tensorkeep-run.json"]
    assert seen == {1, 2}


@pytest.mark.usefixtures("quick")
def test_the_same_manager_carries_on_after_a_failure_at_any_operation(tmp_path):
    for at in itertools.count():
        fault = Fault("EIO", at)
        with warnings.catch_warnings(), tk.CheckpointManager(tmp_path / str(at), KEEP_ONE) as run:
            warnings.simplefilter("ignore", tk.CheckpointWarning)
            with watching(fault), suppress(tk.StorageError):
                run.save(1, state(1))
            run.save(1, state(1))
            assert_same(run.load(), state(1))
        if not fault.struck:
            break
    assert at > 20


class PowerLoss:
    """Tracks what a loss of power could still undo, and what is relied on too early."""

    def __init__(self):
        self.unsynced_files, self.unsynced_names, self.commits, self.deleted = set(), set(), [], 0
        self._lock = threading.Lock()

    def at_risk(self, folder):
        there = {*folder.rglob("*"), folder, *folder.parents}
        return (self.unsynced_files | self.unsynced_names) & there

    def __call__(self, operation, *paths):
        path, target = Path(paths[0]), Path(paths[-1])
        with self._lock:
            if operation == "fsync":
                self.unsynced_files.discard(path)
                self.unsynced_names -= {each for each in self.unsynced_names if each.parent == path}
            elif operation == "write":
                self.unsynced_files.add(path)
            elif operation in ("create", "mkdir") and not path.exists():
                self.unsynced_names.add(path)
            elif operation in ("replace", "link"):
                assert path not in self.unsynced_files
                assert not self.at_risk(target.parent) - {path}
                self.unsynced_names.add(target)
                self.commits.append(target.name)
            elif operation == "unlink" and path.name.startswith("c."):
                assert not {p.name for p in self.unsynced_names} & set(self.commits)
                self.deleted += 1


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("managed", [False, True])
def test_data_is_durable_before_it_is_named_and_the_name_before_any_deletion(tmp_path, managed):
    path, disk = tmp_path / "new" / "run", PowerLoss()
    with watching(disk), tk.CheckpointManager(path, KEEP_ONE) as manager:
        for n in (1, 2):
            manager.save(n, state(n)) if managed else tk.save(path, state(n), overwrite=True)
            assert not disk.at_risk(path)
    assert disk.deleted == 2
    assert disk.commits.count("tensorkeep.json") == 2


@pytest.mark.usefixtures("quick")
def test_a_reader_at_any_moment_of_an_overwrite_gets_old_or_new_values_or_an_error(tmp_path):
    tk.save(tmp_path, state(1))
    opened, outcomes, lock = [], set(), threading.Lock()

    def look(*_):
        with lock:
            checkpoint = tk.open(tmp_path)
            opened.append((checkpoint, tk.load(tmp_path)["n"]))
            for earlier, n in (opened[0], opened[-1]):
                for key in "wb":
                    try:
                        assert_same(earlier.read(key), state(n)[key])
                        outcomes.add(n)
                    except tk.CorruptCheckpointError as error:
                        outcomes.add("replaced" if "Open it again" in str(error) else str(error))

    with watching(look):
        tk.save(tmp_path, state(2), overwrite=True)
    assert outcomes == {1, 2, "replaced"}


@pytest.mark.usefixtures("quick")
def test_a_writer_overtaken_at_any_operation_by_another_leaves_one_whole_checkpoint(tmp_path):
    tk.save(tmp_path, state(0))
    winners = set()
    for at in itertools.count():
        count = itertools.count()
        with watching(
            lambda *_: next(count) == at and tk.save(tmp_path, state(2), overwrite=True)  # noqa: B023
        ):
            tk.save(tmp_path, state(1), overwrite=True)
        loaded = tk.load(tmp_path)
        assert_same(loaded, state(loaded["n"]))
        winners.add(loaded["n"])
        if next(count) <= at:
            break
    assert winners == {1, 2}


@pytest.mark.slow
def test_real_kills_bit_flips_and_races_in_short():
    script = ROOT / "benchmarks" / "reliability.py"
    result = run_python(script, "--kills", 6, "--flips", 60, "--races", 3)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("lost: 0") >= 4  # With torch, ranks are killed too.
    assert "silently wrong: 0" in result.stdout

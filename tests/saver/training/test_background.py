import errno
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep import dtypes
from tensorkeep.formats import Index, Origin
from tensorkeep.formats.memory import MemoryReader
from tensorkeep.saver.engine.snapshot import Snapshots
from tests.saver.faults import Fault, watching
from tests.support import ROOT, assert_same, random_tensor, run_python

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
EVERY_STEP = tk.StepBasedCheckpoints(1)


def every_kind():
    tree = {name: random_tensor(name, (3, 5)) for name in [*dtypes.ITEM_SIZES, "string"]}
    tree |= {"strided": random_tensor("float32", (300, 400)).T, "empty": np.zeros((0, 2))}
    return tree | {"list": [np.float32(1), "text"], "swapped": np.arange(3, dtype=">i4")}


def test_the_caller_may_change_everything_before_a_byte_is_written(tmp_path):
    tree, metadata, go = every_kind(), {"seen": [1]}, threading.Event()
    tk.save(tmp_path / "plain", tree)
    with watching(lambda *_: go.wait(60)):
        future = tk.save_async(tmp_path / "async", tree, metadata=metadata)
        for value in tree.values():
            value[:] = [0] if isinstance(value, list) else np.zeros((), value.dtype)
        metadata["seen"].append(2)
        assert not future.done()
        assert not future.cancel()
        go.set()
        assert future.result() is None
    assert_same(tk.load(tmp_path / "async"), tk.load(tmp_path / "plain"))
    assert tk.open(tmp_path / "async").metadata == {"seen": [1]}


def test_saves_in_quick_succession_each_keep_their_own_values(tmp_path):
    w = np.zeros(100_000)
    with tk.CheckpointManager(tmp_path / "run", EVERY_STEP, asynchronous=True) as manager:
        for step in range(4):
            future = tk.save_async(tmp_path / str(step), w)
            manager.save(step, w)
            w += 1
    future.result()
    for step in range(4):
        assert set(tk.load(tmp_path / str(step))) == set(manager.load(step)) == {step}


def test_a_snapshot_reuses_its_memory_and_copies_tied_tensors_once():
    snapshots, w = Snapshots(), np.arange(1000)
    info = tk.TensorInfo(w.dtype.name, w.shape)
    (first,) = snapshots.take(MemoryReader(Index({"w": info}), {}, {"w": w}), "").borrow(["w"])
    index = Index({"a": info, "b": info}, origin=Origin(ties=(("a", "b"),)))
    second = snapshots.take(MemoryReader(index, {}, {"a": w, "b": w}), "")
    a, b = second.borrow(["a", "b"])
    assert (second.index, a is b, np.shares_memory(a, first)) == (index, True, True)
    assert not np.shares_memory(a, w)
    assert_same(b, w)


def test_a_mistake_is_raised_at_once(tmp_path):
    tk.save_async(tmp_path, 1)
    with pytest.raises(tk.CheckpointExistsError):
        tk.save_async(tmp_path, 2)
    with pytest.raises(tk.InvalidTypeError):
        tk.save_async(tmp_path / "other", object())
    assert tk.load(tmp_path) == 1


@pytest.mark.parametrize("asked", [False, True])
def test_a_failure_is_raised_once_by_the_future_or_by_the_next_call(tmp_path, asked):
    with watching(Fault("ENOSPC", 0)):
        future = tk.save_async(tmp_path / "a", 1)
        with pytest.raises(tk.StorageError) as caught:
            future.result() if asked else tk.save_async(tmp_path / "b", 2)
    assert (caught.value.errno, os.listdir(tmp_path)) == (errno.ENOSPC, [])
    tk.save_async(tmp_path / "b", 2).result()


@pytest.mark.parametrize("call", ["save", "wait", "close", "steps"])
def test_a_managers_failure_is_raised_at_its_next_call_and_the_step_can_be_saved(tmp_path, call):
    manager = tk.CheckpointManager(tmp_path, EVERY_STEP, asynchronous=True)
    manager.save(1, 1)
    manager.wait()
    with watching(Fault("ENOSPC", 0)):
        assert manager.save(2, 2)
        with pytest.raises(tk.StorageError, match="No space"):
            getattr(manager, call)(*((3, 3) if call == "save" else ()))
    with tk.CheckpointManager(tmp_path, EVERY_STEP) if call == "close" else manager as manager:
        assert manager.save(2, 2)
    assert manager.steps() == [1, 2]


def test_exit_waits_for_the_commit_and_reports_a_failure_that_nobody_saw(tmp_path):
    script = """
import atexit, os, threading, time, numpy, tensorkeep as tk
def late(descriptor):
    time.sleep(0.02)
os.fsync = late
tk.CheckpointManager("run", asynchronous=True, compression="zstd").save(1, numpy.ones(3))
tk.save_async("one", numpy.ones(3))
open("file", "w").close()
tk.save_async("file/two", 2)
atexit.register(lambda: tk.save_async("last", numpy.ones(3)))
"""
    result = run_python("-c", script, cwd=tmp_path)
    assert result.stderr.startswith("error: the background save of file/two failed")
    assert [tk.load(tmp_path / name).sum() for name in ("run", "one", "last")] == [3] * 3


@posix_only
def test_workers_forked_during_a_save_neither_wait_for_it_nor_disturb_it(tmp_path):
    script = """
import os, sys, threading, numpy, tensorkeep as tk
go, parent = threading.Event(), os.getpid()
os.fsync = lambda _: os.getpid() == parent and go.wait()
go.set()
with tk.CheckpointManager("run", tk.StepBasedCheckpoints(1), asynchronous=True) as manager:
    manager.save(1, numpy.full(5000, 1)); manager.wait()
    go.clear()
    manager.save(2, numpy.full(5000, 2))
    future = tk.save_async("parent", numpy.full(5000, 3))
    if not os.fork():
        tk.save_async("child", manager.load())
        sys.exit()
    assert os.wait()[1] == 0
    go.set()
    try:
        tk.CheckpointManager("run").save(3, 0)
    except tk.FailedPreconditionError:
        print("still locked")
"""
    result = run_python("-W", "ignore::DeprecationWarning", "-c", script, cwd=tmp_path)
    assert (result.stdout, result.stderr) == ("still locked\n", "")
    assert [set(tk.load(tmp_path / name)) for name in ("child", "run", "parent")] == [{1}, {2}, {3}]


@posix_only
def test_a_worker_that_outlives_a_killed_trainer_does_not_keep_its_lock(tmp_path):
    script = """
import os, sys, tensorkeep as tk
manager = tk.CheckpointManager(".")
manager.save(1, 1)
if os.fork():
    os.kill(os.getpid(), 9)
print(flush=True)
sys.stdin.read()
"""
    with subprocess.Popen(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(ROOT)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as trainer:
        assert (trainer.stdout.readline(), trainer.wait()) == (b"\n", -signal.SIGKILL)
        with tk.CheckpointManager(tmp_path) as manager:
            assert manager.save(2, 2)

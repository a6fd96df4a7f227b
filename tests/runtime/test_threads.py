import threading
import time
from collections import Counter

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep import executor
from tensorkeep.formats.native.chunks import Chunks
from tensorkeep.formats.orbax.tensorstore import tensorstore_for
from tests.support import assert_same, snapshot

THREADING = tk.config.threading
TREE = {f"w{n}": np.full((24, 24), n + 1, np.float32) for n in range(6)}
pytestmark = pytest.mark.usefixtures("small_blocks")


class Peaks:
    """Counts the chunks in flight. The first wait until `expected` of them are."""

    def __init__(self, monkeypatch, method, expected):
        self.tensors = self.threads = 0
        running, lock, full = Counter(), threading.Lock(), threading.Event()
        original = getattr(Chunks, method)

        def counted(chunks, *arguments):
            with lock:
                running[chunks.array.name] += 1
                self.tensors = max(self.tensors, len(+running))
                self.threads = max(self.threads, *running.values())
                if running.total() >= expected:
                    full.set()
            full.wait(10)
            full.set()
            time.sleep(0.0005)
            with lock:
                running[chunks.array.name] -= 1
            return original(chunks, *arguments)

        monkeypatch.setattr(Chunks, method, counted)


def zeros():
    return {name: tk.Variable(np.zeros_like(value), name=name) for name, value in TREE.items()}


@pytest.fixture
def saved(tmp_path, small_blocks):
    tk.save(tmp_path / "saved", TREE)
    return tmp_path / "saved"


@pytest.mark.parametrize("method", ["read", "write"])
@pytest.mark.parametrize(("inter", "intra"), [(1, 1), (1, 3), (4, 1), (2, 3), (-1, 0)])
@pytest.mark.slow
def test_peak_concurrency_follows_a_sessions_settings(saved, monkeypatch, method, inter, intra):
    THREADING.set_inter_op_parallelism_threads(5)
    config = tk.SessionConfig(
        inter_op_parallelism_threads=inter, intra_op_parallelism_threads=intra
    )
    expected = (inter, intra) if inter > 0 else (1, 1)
    peaks = Peaks(monkeypatch, method, expected[0] * expected[1])
    with tk.Session(config=config) as sess:
        variables = zeros()
        tk.Saver().restore(sess, saved)
        tk.Checkpoint(**variables).write(saved.parent / "again")
        assert_same(sess.run(variables), TREE)
    assert (peaks.tensors, peaks.threads) == expected


@pytest.mark.parametrize("call", ["save", "load", "convert"])
@pytest.mark.parametrize(("inter", "intra"), [(1, 1), (1, 3), (3, 1), (3, 3)])
@pytest.mark.slow
def test_the_process_settings_bound_every_call(saved, monkeypatch, call, inter, intra):
    THREADING.set_inter_op_parallelism_threads(inter)
    THREADING.set_intra_op_parallelism_threads(intra)
    peaks = Peaks(monkeypatch, "read" if call == "load" else "write", inter * intra)
    other = saved.parent / "other"
    getattr(tk, call)(*{"save": (other, TREE), "load": (saved,), "convert": (saved, other)}[call])
    assert (peaks.tensors, peaks.threads) == (inter, intra)


def test_tensorstore_is_held_to_the_intra_op_limit(tmp_path):
    THREADING.set_intra_op_parallelism_threads(3)
    tk.save(tmp_path, {"w": TREE["w1"]}, compression="zstd")
    assert_same(tk.load(tmp_path), {"w": TREE["w1"]})
    spec = {"driver": "zarr3", "kvstore": f"file://{tmp_path}/z"}
    store = tensorstore_for("").open(spec, create=True, dtype="uint8", shape=[1]).result()
    context = store.spec(unbind_context=True).to_json()["context"]
    assert context["data_copy_concurrency"] == context["file_io_concurrency"] == {"limit": 3}


@pytest.mark.parametrize("method", ["read", "write"])
def test_a_timeout_stops_the_work_and_changes_nothing(saved, monkeypatch, method):
    original, calls, before = getattr(Chunks, method), [], snapshot(saved)

    def slow(*arguments):
        calls.append(time.sleep(0.05))
        return original(*arguments)

    monkeypatch.setattr(Chunks, method, slow)
    with tk.Session(config=tk.SessionConfig(operation_timeout_in_ms=100)) as sess:
        variables, saver = zeros(), tk.Saver()
        with pytest.raises(TimeoutError, match=r"saved.*operation_timeout_in_ms, 100") as caught:
            (saver.restore if method == "read" else saver.save)(sess, saved)
        assert isinstance(caught.value, tk.CheckpointError)
        assert not any(value.any() for value in sess.run(variables).values())
    assert len(calls) < 100
    assert snapshot(saved) == before


def test_a_timeout_does_not_wait_for_a_stuck_read(saved, monkeypatch):
    released, returned = threading.Event(), []
    monkeypatch.setattr(executor, "_GRACE_SECONDS", 0)
    monkeypatch.setattr(Chunks, "read", lambda *_: returned.append(released.wait(30)))
    with tk.Session(config=tk.SessionConfig(operation_timeout_in_ms=100)) as sess:
        zeros()
        with pytest.raises(TimeoutError):
            tk.Saver().restore(sess, saved)
    assert not returned
    released.set()


def test_a_long_timeout_is_harmless(saved):
    with tk.Session(config=tk.SessionConfig(operation_timeout_in_ms=2**63 - 1)) as sess:
        variables = zeros()
        tk.Saver().restore(sess, saved)
        assert_same(sess.run(variables), TREE)


@pytest.mark.parametrize(
    "start", [tk.Session, lambda: tk.Variable(0), tk.config.list_logical_devices]
)
def test_settings_are_fixed_once_the_runtime_starts(saved, start):
    (cpu,) = tk.config.list_physical_devices("CPU")
    THREADING.set_inter_op_parallelism_threads(2)  # A save has not started it.
    start()
    THREADING.set_inter_op_parallelism_threads(2)
    for change in (
        lambda: THREADING.set_inter_op_parallelism_threads(None),
        lambda: THREADING.set_intra_op_parallelism_threads(1),
        lambda: tk.config.set_visible_devices([], "CPU"),
        lambda: tk.config.set_logical_device_configuration(
            cpu, [tk.config.LogicalDeviceConfiguration()]
        ),
    ):
        with pytest.raises(RuntimeError, match="runtime started when"):
            change()
    assert THREADING.get_inter_op_parallelism_threads() == 2
    assert THREADING.get_intra_op_parallelism_threads() == 0


def test_wrong_thread_counts_are_refused():
    for wrong, error in (
        (-1, ValueError),
        (10001, ValueError),
        (1.0, TypeError),
        (True, TypeError),
    ):
        with pytest.raises(error, match="intra_op"):
            THREADING.set_intra_op_parallelism_threads(wrong)

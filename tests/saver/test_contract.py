"""What every way of saving and restoring promises, whichever front it has."""

import sys
import threading
import time
import warnings
from collections import Counter
from contextlib import suppress

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import tensorkeep as tk
from tensorkeep.formats.native import manifest
from tensorkeep.formats.native.chunks import Chunks
from tensorkeep.runtime.config import settings
from tests.saver.ways import WAYS, MultiDeviceSaver, OneAtATime, SaveAndRestore
from tests.support import assert_same, flip_bit, random_tensor, snapshot

VALUES = {
    "kernel": random_tensor("float32", (24, 3)),
    "narrow": random_tensor("bfloat16", (10, 8), 1),
    "step": np.array(7, np.int64),
    "words": np.array([b"a", b"", b"\0\xff"], object),
}
SEVERAL = {f"w{n}": np.full((10, 24), n + 1, np.float32) for n in range(2)}
pytestmark = pytest.mark.usefixtures("small_blocks")


def ways(where=lambda way: True):
    return pytest.mark.parametrize("way", [way for way in WAYS if where(way)], ids=repr)


def variables(values=VALUES):
    return {name: tk.Variable(each, name=name) for name, each in values.items()}


def blank(values=VALUES):
    zeros = {
        n: np.full(x.shape, b"" if x.dtype == object else 0, x.dtype) for n, x in values.items()
    }
    return variables(zeros)


def values_of(state):
    return {name: each.numpy() for name, each in state.items()}


def assert_restore_fails(way, path, state, error):
    before = values_of(state)
    with pytest.raises(error) as caught:
        way.restore(path, state)
    assert_same(values_of(state), before)
    return caught.value


def around_chunks(monkeypatch, method, action):
    """Call `action(chunks, proceed)` in the place of each read or write of a chunk."""
    original = getattr(Chunks, method)
    monkeypatch.setattr(Chunks, method, lambda *call: action(call[0], lambda: original(*call)))


@ways()
def test_every_bit_comes_back(way, tmp_path):
    way.save(tmp_path / "c", variables())
    way.restore(tmp_path / "c", state := blank())
    assert_same(values_of(state), VALUES)
    tk.verify(tmp_path / "c")


@ways(lambda way: way.in_place)
def test_partitions_restore_from_any_other_partitioning(way, tmp_path):
    kernel = VALUES["kernel"]
    way.save(tmp_path / "c", {"w": tk.PartitionedVariable(kernel, name="w", parts=3)})
    other = tk.PartitionedVariable(np.zeros_like(kernel), name="w", parts=[1, 2], axis=1)
    way.restore(tmp_path / "c", {"w": other})
    assert_same(other.numpy(), kernel)


@ways()
def test_every_mismatch_is_reported_and_nothing_changes(way, tmp_path):
    way.save(tmp_path / "c", variables())
    wrong = {"kernel": np.zeros((24, 4), np.float32), "step": np.array(0, np.int32)}
    error = assert_restore_fails(way, tmp_path / "c", blank(VALUES | wrong), tk.MismatchError)
    assert sorted(each.kind for each in error.mismatches) == ["dtype", "shape"]


@ways()
def test_damage_to_any_chunk_changes_nothing(way, tmp_path):
    way.save(tmp_path / "c", variables())
    chunks = sorted(tmp_path.rglob("c.*"))
    for chunk in (chunks[0], chunks[len(chunks) // 2], chunks[-1]):
        flip_bit(chunk, 3)
        assert_restore_fails(way, tmp_path / "c", blank(), tk.CorruptCheckpointError)
        flip_bit(chunk, 3)


@ways()
def test_a_failed_save_leaves_the_checkpoint_as_it_was(way, tmp_path, monkeypatch):
    way.save(tmp_path / "c", variables())
    before, writes = snapshot(tmp_path), iter(range(10_000))

    def fail_later(chunks, proceed):
        if next(writes) > 3:
            raise tk.StorageError("the disk is full")
        return proceed()

    around_chunks(monkeypatch, "write", fail_later)
    with pytest.raises(tk.StorageError):
        way.save(tmp_path / "c", blank())
    assert snapshot(tmp_path) == before


@ways(lambda way: way.in_place)
def test_a_restore_over_a_memory_limit_changes_nothing(way, tmp_path, monkeypatch):
    monkeypatch.setattr("tensorkeep.regions.BLOCK_BYTES", 1 << 20)
    large = VALUES | {"words": np.array([b"x" * 500_000] * 3, object)}
    way.save(tmp_path / "c", variables(large))
    monkeypatch.setattr(settings, "PROCESS", settings.Settings())
    (cpu,) = tk.config.list_physical_devices("CPU")
    limit = tk.config.LogicalDeviceConfiguration(memory_limit=1)
    tk.config.set_logical_device_configuration(cpu, [limit])
    with tk.Session():
        error = assert_restore_fails(way, tmp_path / "c", blank(), tk.ResourceExhaustedError)
    assert error.limit_bytes == 1 << 20


def slowly(chunks, proceed):
    time.sleep(0.05)
    return proceed()


@ways(lambda way: way.in_place)
def test_a_restore_stops_at_its_sessions_timeout(way, tmp_path, monkeypatch):
    way.save(tmp_path / "c", variables(SEVERAL))
    around_chunks(monkeypatch, "read", slowly)
    with tk.Session(config=tk.SessionConfig(operation_timeout_in_ms=100)):
        error = assert_restore_fails(way, tmp_path / "c", blank(SEVERAL), tk.DeadlineExceededError)
    assert "Nothing was restored" in str(error)


@ways(lambda way: way.in_place)
def test_the_time_to_open_a_checkpoint_counts_toward_the_timeout(way, tmp_path, monkeypatch):
    way.save(tmp_path / "c", variables())
    read = manifest.read
    monkeypatch.setattr(manifest, "read", lambda *call: (time.sleep(0.15), read(*call))[1])
    with tk.Session(config=tk.SessionConfig(operation_timeout_in_ms=100)):
        assert_restore_fails(way, tmp_path / "c", blank(), tk.DeadlineExceededError)


@ways()
def test_a_save_stops_at_its_sessions_timeout(way, tmp_path, monkeypatch):
    way.save(tmp_path / "c", variables(SEVERAL))
    before = snapshot(tmp_path)
    around_chunks(monkeypatch, "write", slowly)
    with (
        tk.Session(config=tk.SessionConfig(operation_timeout_in_ms=100)),
        pytest.raises(tk.DeadlineExceededError, match="Nothing was changed"),
    ):
        way.save(tmp_path / "c", blank(SEVERAL))
    assert snapshot(tmp_path) == before


@ways(lambda way: way.in_place)
@pytest.mark.parametrize("method", ["write", "read"])
def test_a_sessions_threads_are_a_limit(way, method, tmp_path, monkeypatch):
    threads = set()

    def noting(chunks, proceed):
        threads.add(threading.get_ident())
        time.sleep(0.001)
        return proceed()

    way.save(tmp_path / "c", variables(SEVERAL))
    around_chunks(monkeypatch, method, noting)
    config = tk.SessionConfig(inter_op_parallelism_threads=1, intra_op_parallelism_threads=1)
    with tk.Session(config=config):
        (way.save if method == "write" else way.restore)(tmp_path / "c", variables(SEVERAL))
    assert len(threads) == 1


def trained(value, *, with_slot):
    root = tk.Module()
    root.model, root.optimizer = tk.Module(), tk.Module(name="momentum")
    root.model.kernel = tk.Variable(np.full(2, value, np.float32), name="dense/kernel")
    if with_slot:
        root.optimizer.add_slot(root.model.kernel, "m", np.full(2, 3 * value, np.float32))
    return root


@ways(lambda way: way.has_objects)
def test_slots_come_back(way, tmp_path):
    way.save(tmp_path / "c", trained(1, with_slot=True))
    way.restore(tmp_path / "c", new := trained(0, with_slot=True))
    assert new.optimizer.get_slot(new.model.kernel, "m").numpy().tolist() == [3, 3]


@ways(lambda way: way.has_objects)
def test_a_slot_that_is_not_yet_made_is_made_or_refused_and_never_dropped(way, tmp_path):
    way.save(tmp_path / "c", trained(1, with_slot=True))
    new = trained(0, with_slot=False)
    with suppress(tk.MismatchError):
        way.restore(tmp_path / "c", new)
        assert new.optimizer.get_slot(new.model.kernel, "m").numpy().tolist() == [3, 3]
        return
    assert not new.model.kernel.numpy().any()


def tied(*names):
    return dict.fromkeys(names, tk.Variable(np.zeros(3, np.float32), name="shared"))


@ways(lambda way: way.in_place)
def test_one_variable_never_takes_one_of_two_different_values(way, tmp_path):
    way.save(tmp_path / "c", variables({"a": np.ones(3, "f4"), "b": np.full(3, 2, "f4")}))
    error = assert_restore_fails(way, tmp_path / "c", tied("a", "b"), ValueError)
    assert isinstance(error, tk.MismatchError | tk.InvalidArgumentError)


@ways(lambda way: way.has_objects)
def test_a_tied_variable_is_stored_once_and_comes_back(way, tmp_path):
    old, new = tied("a", "b"), tied("a", "b")
    old["a"].assign([1, 2, 3])
    way.save(tmp_path / "c", old)
    way.restore(tmp_path / "c", new)
    assert new["b"].numpy().tolist() == [1, 2, 3]
    assert tk.inspect(tmp_path / "c").parameters == 3


@ways()
@pytest.mark.parametrize("more", [{}, {"other": np.ones(3, "f4")}], ids=["same", "subset"])
def test_a_restore_by_equal_keys_runs_no_inference(way, more, tmp_path):
    way.save(tmp_path / "c", variables(VALUES | more))
    state, files = blank(), set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        way.restore(tmp_path / "c", state)
    finally:
        sys.setprofile(None)
    assert_same(values_of(state), VALUES)
    assert any("engine" in name for name in files)
    assert not [name for name in files if "inference" in name]


class Guarded(MemoryFileSystem):
    """A remote store that needs a token."""

    protocol, cachable = "guarded", False

    def __init__(self, token=None, **options):
        if token != "t":
            raise PermissionError("a token is needed")
        super().__init__(**options)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.replace("guarded://", "memory://"))


@pytest.fixture
def url(tmp_path):
    fsspec.register_implementation("guarded", Guarded, clobber=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*not known to have all that a commit needs")
        yield f"guarded://{tmp_path.name}/c"
    with suppress(FileNotFoundError):
        Guarded("t").rm(f"guarded://{tmp_path.name}", recursive=True)


TOKEN = {"storage_options": {"token": "t"}}


def peak_in_flight(monkeypatch, method, run):
    """Return the most chunks that `run` moves at once. Each waits a while for there to be eight."""
    counts, lock, enough = Counter(), threading.Lock(), threading.Event()

    def counting(chunks, proceed):
        with lock:
            counts["now"] += 1
            counts["peak"] = max(counts["peak"], counts["now"])
            if counts["now"] >= 8:
                enough.set()
        enough.wait(0.25)
        with lock:
            counts["now"] -= 1
        return proceed()

    with monkeypatch.context() as patch:
        around_chunks(patch, method, counting)
        run()
    return counts["peak"]


@ways()
def test_a_url_gets_its_options(way, url):
    with pytest.raises(tk.StorageError, match="token"):
        way.save(url, variables())
    way.save(url, variables(), **TOKEN)
    way.restore(url, state := blank(), **TOKEN)
    assert_same(values_of(state), VALUES)


# These two choose their own threads: one, and one for each device.
@ways(lambda way: not isinstance(way, OneAtATime | MultiDeviceSaver))
def test_a_url_gets_many_threads(way, url, monkeypatch):
    state = variables(SEVERAL)
    assert peak_in_flight(monkeypatch, "write", lambda: way.save(url, state, **TOKEN)) >= 8
    assert peak_in_flight(monkeypatch, "read", lambda: way.restore(url, state, **TOKEN)) >= 8


READERS = {
    "load": lambda url: tk.load(url, **TOKEN),
    "read": lambda url: tk.open(url, **TOKEN).read("w0"),
    "verify": lambda url: tk.verify(url, **TOKEN),
    "inspect": lambda url: tk.inspect(url, stats=True, **TOKEN),
    "diff": lambda url: tk.diff(url, url, **TOKEN),
    "convert": lambda url: tk.convert(url, f"{url}2", rules=tk.Drop("w1"), **TOKEN),
    "average": lambda url: tk.average([url, f"{url}1"], f"{url}2", **TOKEN),
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("has_chunks", [True, False], ids=["chunks", "whole tensors"])
def test_whatever_reads_a_url_gets_many_threads(name, has_chunks, url, monkeypatch):
    tree = SEVERAL if has_chunks else {f"w{n}": np.ones(70_000, "f4") for n in range(12)}
    if not has_chunks:
        monkeypatch.setattr("tensorkeep.regions.BLOCK_BYTES", 8 << 20)
    for each in (url, f"{url}1"):
        SaveAndRestore().save(each, tree, **TOKEN)
    if name == "read" and not has_chunks:
        assert_same(READERS[name](url), tree["w0"])  # One chunk is one request.
        return
    assert peak_in_flight(monkeypatch, "read", lambda: READERS[name](url)) >= 8


def test_rules_at_a_url_get_its_options_too(url):
    rules = {"rules": f"{url}.toml", **TOKEN}
    Guarded("t").pipe_file(rules["rules"], b'[[rule]]\nop = "rename"\nmatch = "a"\nto = "b"\n')
    tk.save(url, {"a": np.array(1)}, **TOKEN)
    assert list(tk.convert(url, f"{url}2", **rules).tensors) == ["b"]
    assert tk.diff(url, f"{url}2", **rules).equal
    assert tk.infer_mapping(url, f"{url}2", **rules).matches["b"].sources == ("a",)
    assert tk.load(url, like={"b": np.array(0)}, **rules) == {"b": 1}
    tk.restore(url, state := {"b": np.array(0)}, **rules)
    assert state == {"b": 1}

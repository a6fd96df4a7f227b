"""Values that move elements are computed in tiles. NumPy, on whole arrays, is the oracle."""

import errno
import tempfile
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import tensorkeep as tk
from tensorkeep.formats import Index
from tensorkeep.formats.discovery.resolve import open_reader
from tensorkeep.formats.storage.local_files import InputFile
from tensorkeep.graph_mapping import values
from tensorkeep.regions import Region
from tensorkeep.saver.engine.computed import ComputedReader
from tests.support import assert_same, flip_bit, snapshot


def changed(draw, value, array):
    """Apply one random change both to a value and to its array."""
    rank = array.ndim
    axis, kinds = draw(st.integers(0, rank - 1)), "transpose flip cut join reshape reorder cast"
    length = array.shape[axis]
    match draw(st.sampled_from([*kinds.split(), "stack" if rank < 4 else "index", "index"])):
        case "transpose":
            order = draw(st.permutations(range(rank)))
            return values.transposed(value, order), array.transpose(order)
        case "flip":
            return values.flipped(value, [axis, 0]), np.flip(array, tuple({axis, 0}))
        case "cut":
            start = draw(st.integers(0, length - 1))
            stop = draw(st.integers(start + 1, length))
            return values.cut(value, axis, start, stop), array.take(range(start, stop), axis)
        case "join":
            parts = [values.cut(value, axis, 0, 0), values.flipped(value, [0]), value]
            return values.concatenated(parts, axis), np.concatenate([array[::-1], array], axis)
        case "stack":
            parts = [value, values.flipped(value, [0])]
            return values.stacked(parts, axis + 1), np.stack([array, array[::-1]], axis + 1)
        case "index" if rank > 1:
            index = draw(st.integers(0, length - 1))
            return values.indexed(value, axis, index), array.take(index, axis)
        case "reshape":
            shape = draw(st.sampled_from([[-1], [-1, length], array.shape[::-1]]))
            return values.reshaped(value, shape), array.reshape(shape)
        case "reorder":
            order = draw(st.permutations(range(length)))
            return values.reordered(value, axis, order), array.take(order, axis)
    return values.cast(value, "float64", ""), array.astype(np.float64)


@settings(max_examples=120)
@given(
    shape=array_shapes(min_dims=2, max_dims=3, min_side=3, max_side=11),
    name=st.sampled_from(["native", "a.ckpt", "a.safetensors"]),
    data=st.data(),
)
@pytest.mark.slow
def test_any_chain_of_moves_gives_what_numpy_does(tmp_path_factory, monkeypatch, shape, name, data):
    monkeypatch.setattr("tensorkeep.regions.BLOCK_BYTES", 192)
    monkeypatch.setattr("tensorkeep.saver.engine.tiles._HELD_BLOCKS", data.draw(st.integers(0, 8)))
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    path = tmp_path_factory.mktemp("tiles") / name
    tk.save(path, {"w": (array := np.arange(np.prod(shape), dtype="f4").reshape(shape))})
    source = open_reader(path)
    value = values.Stored(source.tensors["w"], "w")
    for _ in range(data.draw(st.integers(1, 4))):
        value, array = changed(data.draw, value, array)
    reader = ComputedReader(Index({"v": value.info}), {"v": value}, {"source": source})
    slabs = Region.whole(array.shape).slabs(array.itemsize)
    for slab, found in zip(slabs, reader.stream("v", slabs), strict=True):
        assert_same(found, slab.view(array))
    corner = Region([n // 3 for n in array.shape], [n - n // 2 for n in array.shape])
    assert_same([reader.read("v", corner), *reader.borrow(["v"])], [corner.view(array), array])


W = np.arange(1 << 20, dtype=np.float32).reshape(1024, 1024)
RULES = {
    "transpose": ([tk.Transpose("w0"), tk.Cast("float64")], "w0", W.T.astype(np.float64)),
    "split": ([tk.Split("w0", ["a", "b"], axis=1)], "b", W[:, 512:]),
    "join": ([tk.Concatenate(["w0", "w1"], "w", axis=1)], "w", np.hstack([W, -W])),
    "stack": ([tk.Stack("w*", "w", axis=2)], "w", np.dstack([W, -W])),
    "heads": (
        [tk.Reshape("w0", [1024, 16, 64]), tk.Transpose("w0", [1, 0, 2])],
        "w0",
        W.reshape(1024, 16, 64).transpose(1, 0, 2),
    ),
}


@pytest.fixture
def medium_blocks(monkeypatch):
    monkeypatch.setattr("tensorkeep.regions.BLOCK_BYTES", 32 << 10)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@pytest.mark.parametrize("name", ["native", "a.ckpt"])
@pytest.mark.parametrize(("rules", "key", "expected"), RULES.values(), ids=RULES)
@pytest.mark.usefixtures("medium_blocks")
@pytest.mark.slow
def test_memory_is_bounded_and_the_input_is_read_once_for_each_result(
    tmp_path, monkeypatch, name, rules, key, expected
):
    tk.save(tmp_path / name, {"w0": W, "w1": -W})
    tk.convert(tmp_path / name, tmp_path / "warm", rules=rules, dry_run=True)
    sizes, read = [], InputFile._read_at
    monkeypatch.setattr(InputFile, "_read_at", lambda *a: (sizes.append(n := read(*a)), n)[1])
    monkeypatch.setattr("tensorkeep.executor._default_threads", lambda: 1)
    tracemalloc.start()
    tk.convert(tmp_path / name, tmp_path / "out", rules=rules)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.6 * W.nbytes
    assert sum(sizes) < 3.1 * W.nbytes
    assert_same(tk.load(tmp_path / "out")[key], expected)


@pytest.mark.usefixtures("medium_blocks")
def test_damage_that_shows_only_at_the_end_of_the_input_stops_a_split(tmp_path):
    tk.save(tmp_path / "a.ckpt", {"w": W})
    flip_bit(next(tmp_path.glob("a.ckpt.data*")), 100)
    with pytest.raises(tk.CorruptCheckpointError):
        tk.convert(
            tmp_path / "a.ckpt", tmp_path / "b", rules=[tk.Split("w", ["a", "b"]), tk.Drop("b")]
        )


@pytest.mark.usefixtures("medium_blocks")
def test_a_full_temporary_folder_is_named_and_nothing_is_written(tmp_path, monkeypatch):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    tk.save(tmp_path / "a", {"w": W})
    before = snapshot(tmp_path)
    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    with pytest.raises(tk.StorageError, match="TMPDIR"):
        tk.convert(tmp_path / "a", tmp_path / "b", rules=[tk.Transpose("w")])
    assert snapshot(tmp_path) == before

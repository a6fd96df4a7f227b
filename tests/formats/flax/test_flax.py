"""Flax's msgpack files, without Flax: a real one with its answers, and built ones for the edges."""

import json
import tracemalloc

import msgpack
import numpy as np
import pytest

import tensorkeep as tk
from tests.formats.conformance import ForeignReader
from tests.support import assert_same, case

VALUES = np.arange(6, dtype="f4").reshape(2, 3)


class TestFlaxReader(ForeignReader):
    format = "flax-msgpack"


def array(values=VALUES, shape=None, dtype=None):
    fields = (shape or values.shape, dtype or values.dtype.name, values.tobytes())
    return msgpack.ExtType(1, msgpack.packb(fields))


def chunked(shape, *chunks):
    parts = {"shape": shape, "chunks": chunks}
    numbered = {name: {str(at): x for at, x in enumerate(each)} for name, each in parts.items()}
    return {"__msgpack_chunked_array__": True, **numbered}


def written(path, tree):
    path.write_bytes(msgpack.packb(tree))
    return path


def test_gives_the_tree_and_keeps_it_in_native(tmp_path):
    loaded = tk.load(path := case("flax-train-state").path)
    found = [loaded[name] for name in ("step", "best", "z", "none")]
    assert_same(found, [3, np.float32(0.25), 1 + 2j, None])
    assert loaded["opt_state"]["1"] == {}
    tk.convert(path, tmp_path / "native")
    assert_same(tk.load(tmp_path / "native"), loaded)
    assert not tk.verify(path).checksummed


@pytest.mark.parametrize(
    "around",
    [
        lambda x: x,
        lambda x: [x, {"a": [x]}],
        lambda x: {0: x, 1: b"bytes"},
        lambda x: {"é": x},
        lambda x: {str(n): x for n in range(20)},
        lambda x: {"losses": [0.5] * 2000, "text": "x" * 9000, "w": x},
    ],
)
def test_any_tree_is_recognised_under_any_name(tmp_path, around):
    path = written(tmp_path / "model.pt", around(array()))
    assert tk.open(path).format == "flax-msgpack"
    assert_same(tk.load(path), around(VALUES))


@pytest.mark.parametrize("tree", [{"rate": 0.1}, [{"a": 1}], {"w": msgpack.ExtType(1, b"other")}])
def test_other_msgpack_is_not_claimed(tmp_path, tree):
    with pytest.raises(tk.UnsupportedFormatError, match="not a checkpoint"):
        tk.open(written(tmp_path / "data.msgpack", tree))


@pytest.mark.parametrize("name", ["weights", "checkpoint"])
def test_opening_loads_no_arrays(tmp_path, name):
    large = np.arange(1 << 21, dtype="i4")
    tree = {"w": array(large), "parts": chunked((4, 1 << 20), array(large), array(large))}
    path = written(tmp_path / name, tree)
    tk.open(path)
    tracemalloc.start()
    try:
        with tk.open(path) as checkpoint:
            assert checkpoint.read("parts", np.s_[2, :2]).tolist() == [0, 1]
        assert tracemalloc.get_traced_memory()[1] < large.nbytes // 8
    finally:
        tracemalloc.stop()
    assert_same(tk.load(tmp_path)["parts"], np.tile(large, 2).reshape(4, -1))


@pytest.mark.parametrize(("name", "format"), [("w", "orbax"), ("é", "flax-msgpack")])
def test_a_lone_file_called_checkpoint_opens(tmp_path, name, format):
    for path in (written(tmp_path / "checkpoint", {name: array()}), tmp_path):
        assert tk.open(path).format == format
        assert_same(tk.load(path), {name: VALUES})


def test_shards_open_by_their_index(tmp_path):
    files = {f"{name}/kernel": f"flax_model-0000{name}-of-00002.msgpack" for name in "12"}
    for key, file in files.items():
        written(tmp_path / file, {key[0]: {"kernel": array()}})
    (tmp_path / "flax_model.msgpack.index.json").write_text(json.dumps({"weight_map": files}))
    assert_same(tk.load(tmp_path), dict.fromkeys(files, VALUES))


def test_a_file_cut_anywhere_is_an_error(tmp_path):
    data = msgpack.packb({"w": array(), "z": {"text": "words", "rate": 0.5}, "b": array()})
    for size in range(len(data)):
        (tmp_path / "cut").write_bytes(data[:size])
        with pytest.raises(tk.CorruptCheckpointError if size > 20 else tk.CheckpointError):
            tk.open(tmp_path / "cut")


@pytest.mark.parametrize(
    ("node", "problem"),
    [
        (msgpack.packb(array(shape=(1 << 40, 3))), "has 24 bytes for"),
        (msgpack.packb(array(shape=(-2, -3))), "not a shape"),
        (msgpack.packb(chunked((13,), array(), array())), "do not make up"),
        (msgpack.packb(chunked((12,), array(), array(dtype="int32"))), "do not make up"),
        (msgpack.packb(chunked((1,), 5)), "not an array"),
        (b"\x82\xa1a\x01\xa1a\x02", "'x/a' occurs twice"),
        (b"\xdd\xff\xff\xff\xff", "cut short"),
        (b"\xdb\xff\xff\xff\xff", "cut short"),
        (b"\xc0more", "tree ends at"),
    ],
)
def test_a_malformed_node_is_damage(tmp_path, node, problem):
    (tmp_path / "m").write_bytes(b"\x82\xa1w%b\xa1x%b" % (msgpack.packb(array()), node))
    with pytest.raises(tk.CorruptCheckpointError, match=problem):
        tk.open(tmp_path / "m")


@pytest.mark.parametrize(
    ("tree", "problem"),
    [
        ({"x": array(dtype="str32")}, "'x' has the dtype 'str32'"),
        ({"x": msgpack.ExtType(9, b"?")}, "'x' has msgpack's extension type 9"),
        ({"x": "//GDAPlaceholder:x"}, "'x' points to an array"),
        ({"x": {"driver": "zarr", "kvstore": {}}}, "'x' points to an array"),
        ({"x": "PLACEHOLDER://x"}, "only the tree of an Orbax checkpoint"),
        ({"a/b": array(), "a": {"b": array()}}, "'a/b' cannot be given a key"),
        ({"x": json.loads("[" * 200 + "]" * 200)}, "levels of nesting"),
    ],
)
def test_what_cannot_be_read_is_refused_by_name(tmp_path, tree, problem):
    with pytest.raises(tk.UnsupportedFormatError, match=problem):
        tk.open(written(tmp_path / "m", {"w": array()} | tree))

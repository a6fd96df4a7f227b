"""Plain pickles, with the standard pickler as the writer."""

import argparse
import collections
import gzip
import io
import os
import pickle
import tracemalloc
import zlib
from contextlib import closing

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats.discovery.resolve import open_reader
from tensorkeep.formats.pickle import PICKLE
from tensorkeep.formats.storage import storage_for
from tests.formats.conformance import ForeignReader
from tests.formats.pytorch.test_torch import call, damaged, dumped, loads_or_refusals
from tests.support import DATA, assert_same, case, flip_bit, random_tensor

W = random_tensor("float32", (30, 20))
Pair = collections.namedtuple("Pair", "left right")
protocols = pytest.mark.parametrize("protocol", range(6))


class Table(dict):
    pass


class Slotted:
    __slots__ = ("w",)


class TestPickle(ForeignReader):
    format = "pickle"


@pytest.fixture
def written(tmp_path):
    def write(data):
        (path := tmp_path / "file").write_bytes(data)
        return path

    return write


def origin_of(path):
    with closing(open_reader(path)) as reader:
        return reader.index.origin


@protocols
def test_arrays_of_every_layout(written, protocol):
    tree = {
        "w": W,
        "fortran": np.asfortranarray(W),
        "small": W[0, :3],
        "half": random_tensor("bfloat16", (700,)),
        "odd": [np.zeros((0, 2)), np.array(3)],
    }
    big = W.byteswap().view(">f4")
    path = written(pickle.dumps(tree | {"big": big, "tied": W}, protocol))
    assert_same(tk.load(path), tree | {"big": W, "tied": W})
    origin = origin_of(path)
    assert (origin.framework, origin.ties) == (None, (("w", "tied"),))
    assert origin.order == ("w", "fortran", "small", "half", "odd/0", "odd/1", "big", "tied")


@protocols
def test_objects_have_the_same_keys_in_every_protocol(written, protocol):
    tree = [pair := Pair(W, [W]), argparse.Namespace(layer=Table(w=W), rate=0.1), pair]
    path = written(pickle.dumps(tree, protocol))
    assert list(tk.open(path).tensors) == ["0/0", "0/1/0", "1/layer/w", "2/0", "2/1/0"]
    assert tk.load(path)[1]["rate"] == 0.1


def test_slots(written):
    (holder := Slotted()).w = W
    assert_same(tk.load(written(pickle.dumps(holder)))["w"], W)


@protocols
def test_plain_values_load_whatever_their_length(written, protocol):
    text, data = "é€\\\n😀" * 30_000, bytes(range(256)) * 9
    tree = {"step": 3, "text": text, text: data, "ids": ["a" * 400]}
    others = {"ids": np.array(tree["ids"]), "args": argparse.Namespace(n=1), "b": bytearray(data)}
    expected = {"args": {"__class__": "<argparse.Namespace, not loaded>", "n": 1}, "b": data}
    assert_same(tk.load(written(pickle.dumps(tree | others, protocol))), tree | expected)


@protocols
def test_values_stay_in_the_file(written, protocol, monkeypatch):
    monkeypatch.setattr("tensorkeep.formats.limits.MAX_HEADER_BYTES", 5000)
    values = random_tensor("int32", (1000, 1000))
    path = written(pickle.dumps({"w": values, "last": W}, protocol))
    tk.open(path)  # For the imports.
    tracemalloc.start()
    try:
        checkpoint = tk.open(path)
        part = checkpoint.read("w", np.s_[500:520, 3:900])
        assert tracemalloc.get_traced_memory()[1] < values.nbytes / 2
    finally:
        tracemalloc.stop()
    assert_same(part, values[500:520, 3:900])
    assert_same(tk.load(path), {"w": values, "last": W})
    with pytest.raises(tk.UnsupportedFormatError, match="limit"):
        tk.open(written(pickle.dumps([bytes(6000)], protocol)))


def test_what_earlier_releases_of_jax_and_flax_wrote(written):
    function, args, state = W.__reduce__()
    parts = [b"cnumpy.core.multiarray\n%b\n" % function.__name__.encode()]
    parts += map(dumped, (args, state, {"weak_type": False}))
    array = call("jax._src.device_array.reconstruct_device_array", *parts)
    slots = b"N}(" + dumped("_dict") + b"}" + dumped("w") + array + b"su\x86"
    path = written(b"\x80\x02cflax.core.frozen_dict\nFrozenDict\n)\x81" + slots + b"b.")
    assert_same(tk.load(path), {"w": W})
    assert origin_of(path).framework == origin_of(case("pickle-flax").path).framework == "jax"


def test_haiku(written):
    mapping = call("haiku._src.data_structures.FlatMapping", dumped({"net/~/a": {"w": W}}))
    path = written(b"\x80\x02" + mapping + b".")
    assert_same(tk.load(path), {"net/~/a": {"w": W}})
    assert origin_of(path).framework == "jax"


@protocols
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_pickles_in_a_row_are_a_list(written, protocol, pack):
    values = [{"w": W}, 3, W[::-1], "x"]
    data = b"".join(pack(pickle.dumps(each, protocol)) for each in values)
    assert_same(tk.load(written(data)), values)


def test_other_bytes_after_a_pickle_are_named(written):
    with pytest.warns(tk.CheckpointWarning, match="9 bytes after its last pickle"):
        assert_same(tk.load(written(pickle.dumps([W]) + bytes(9))), [W])


@protocols
@pytest.mark.parametrize("count", [1, 2])
def test_a_cut_file_is_an_error(written, protocol, count):
    data = pickle.dumps({"w": W, "b": W[0]}, protocol)
    for size in (30, 200, len(data) // 2, len(data) - 1):
        with pytest.raises(tk.CorruptCheckpointError, match="cut short"):
            tk.open(written(data * (count - 1) + data[:size]))


@pytest.mark.parametrize("pack", [gzip.compress, zlib.compress])
def test_a_compressed_pickle_must_be_whole(written, pack):
    data = pack(pickle.dumps([random_tensor("int8", (9000,))]))
    assert tk.verify(written(data)).checksummed
    with pytest.raises(tk.CorruptCheckpointError, match="cut short"):
        tk.open(written(data[:-1]))
    flip_bit(path := written(data), 8 * 8000)
    with pytest.raises(tk.CorruptCheckpointError, match="cannot be unpacked"):
        tk.open(path)


def test_nothing_is_run(written, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    assert "mkdir, not loaded" in tk.load(written(pickle.dumps([Payload(), W])))[0]
    assert not (tmp_path / "ran").exists()


def test_data_outside_the_file_is_refused(written):
    class Referring(pickle.Pickler):
        def persistent_id(self, value):
            return "0" if value is W else None

    Referring(buffer := io.BytesIO()).dump({"w": W})
    with pytest.raises(tk.UnsupportedFormatError, match="data outside it"):
        tk.open(written(buffer.getvalue()))
    with pytest.raises(tk.CheckpointError, match="outside the file"):
        tk.open(written(pickle.dumps([W], 5, buffer_callback=lambda _: None)))
    old = b"\x80\x02cjoblib.numpy_pickle\nNDArrayWrapper\n)\x81}b."
    with pytest.raises(tk.UnsupportedFormatError, match=r"joblib 0\.9"):
        tk.open(written(old))


@pytest.mark.parametrize(
    "data",
    [
        b"copyright 2020\nsomeone\n",
        b"(Version 2 of the notes)\n",
        b"(draft). More text",
        b"}.\n",
        b"\x80\x02" + bytes(6) + b'{"w": {}}',
        b"\x80\x02ctorch.distributed.checkpoint.metadata\nMetadata\n)\x81.",
        b"\x80\x04\x95" + bytes(8) + b"\x8c\x25torch.distributed.checkpoint.metadata",
        gzip.compress(b"some text", mtime=0),
    ],
)
def test_other_files_are_not_claimed(written, data):
    assert not PICKLE.locate(*storage_for(written(data)))


def test_no_sample_of_another_format_is_claimed():
    files = (path for path in DATA.glob("*/**/*") if path.is_file())
    claimed = {path.parent.name for path in files if PICKLE.locate(*storage_for(path))}
    assert claimed == {path.name for path in DATA.glob("pickle-*")}


@pytest.mark.parametrize("protocol", [0, 2, 5])
@pytest.mark.slow
def test_damage_is_refused_or_read(written, protocol):
    tree = {"w": W[:13], "o": argparse.Namespace(p=Pair(np.float32(1), np.array([None, "a"])))}
    files = damaged(pickle.dumps(tree, protocol), protocol, 150)
    assert 0 < len(list(loads_or_refusals(files, written))) < 150

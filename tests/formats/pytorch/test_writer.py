"""Writing torch files, read back by our own reader. tests/interop has torch's verdict."""

import collections
import dataclasses
import enum
import pathlib
import zipfile

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats import Block, Index, Origin, Storage, WriteOptions
from tensorkeep.formats.pytorch import TORCH
from tensorkeep.formats.pytorch.pickler import DTYPES
from tests.formats.conformance import WriterConformance
from tests.support import assert_same, assert_tensors, case, random_tensor, snapshot

W = np.arange(6, dtype=np.float32).reshape(2, 3)
Pair = collections.namedtuple("Pair", "first second")


class TestTorchWriter(WriterConformance):
    format = "torch"
    dtypes = DTYPES


@pytest.mark.parametrize("name", ["a.pt", "a.PTH", "pytorch_model.bin"])
def test_the_ending_chooses_it(tmp_path, name):
    tk.save(tmp_path / name, {"w": W})
    assert tk.verify(tmp_path / name).format == "torch"


@pytest.mark.parametrize(
    "tree",
    [
        W,
        None,
        {},
        [W, (), [], (W.T, {3: {-1: "é\ud800"}})],
        {"n": [0, -1, 255, 65536, -(2**31) - 1, 2**200, True, False, 0.1, -np.inf, 1 - 2j]},
        {"empty": b"", "bytes": bytes(range(256))},
    ],
)
def test_a_tree_comes_back(tmp_path, tree):
    tk.save(tmp_path / "a.pt", tree)
    assert_same(tk.load(tmp_path / "a.pt"), tree)


def test_numpy_scalars_become_numbers_of_the_same_value(tmp_path):
    scalars = [np.float32(0.1), np.uint64(2**64 - 1), np.int64(-(2**63)), np.True_, np.csingle(1j)]
    tk.save(tmp_path / "a.pt", [*scalars, W, np.array(3)])
    assert_same(tk.load(tmp_path / "a.pt"), [*(each.item() for each in scalars), W, np.array(3)])


def test_records_become_dicts_and_restore_into_their_kinds(tmp_path):
    @dataclasses.dataclass
    class Progress:
        step: int
        losses: collections.deque

    def job(n):
        rng = np.random.default_rng(n)
        progress = Progress(n, collections.deque([0.5] * n, 4))
        return {"pair": Pair(W + n, np.int32(n)), "progress": progress, "rng": rng}

    tk.save(tmp_path / "a.pt", {**job(1), "folder": pathlib.PurePosixPath("a/b")})
    loaded = tk.load(tmp_path / "a.pt")
    assert_same(loaded["pair"], {"first": W + 1, "second": 1})
    assert (loaded["progress"], loaded["folder"]) == ({"step": 1, "losses": [0.5]}, "a/b")
    tk.save(tmp_path / "b.pt", job(1))
    resumed = tk.load(tmp_path / "b.pt", like=job(2))
    assert_same(resumed["pair"], job(1)["pair"])
    assert resumed["progress"] == job(1)["progress"]
    assert resumed["rng"].random() == job(1)["rng"].random()


@pytest.mark.parametrize(
    "leaf", [np.array(["a"]), random_tensor("int4", (2,)), 2**3000, {frozenset([1])}], ids=type
)
def test_what_torch_would_not_load_is_refused_by_name(tmp_path, leaf):
    with pytest.raises(tk.InvalidArgumentError, match="'a/b'"):
        tk.save(tmp_path / "a.pt", {"w": W, "a": {"b": leaf}})
    assert snapshot(tmp_path) == {}


def test_an_object_graph_is_refused_with_the_way_out(tmp_path):
    source = case("pair-mlp-objects").path
    with pytest.raises(tk.InvalidArgumentError, match="--keys names"):
        tk.convert(source, tmp_path / "a.pt", dry_run=True)
    report = tk.convert(source, tmp_path / "a.pt", keys="names")
    assert list(tk.load(tmp_path / "a.pt")) == list(report.tensors)


def test_what_cannot_be_rebuilt_is_named(tmp_path):
    tree = {
        "args": "<argparse.Namespace, not loaded>",
        "sparse": {"__class__": "<sparse tensor, not loaded>", "values": W},
        "mode": enum.Enum("Mode", "ON").ON,
    }
    with pytest.warns(tk.CheckpointWarning, match="at 'args', 'sparse', 'mode', which"):
        tk.save(tmp_path / "a.pt", tree)
    assert_same(tk.load(tmp_path / "a.pt"), {**tree, "mode": 1})


@pytest.mark.parametrize("name", ["torch-legacy", "torch-shared-views", "safetensors-sharded"])
def test_a_conversion_keeps_values_and_their_order(tmp_path, small_blocks, name):
    tk.convert(case(name).path, tmp_path / "a.pt")
    assert_tensors(tmp_path / "a.pt", case(name).expected["tensors"])
    assert list(tk.open(tmp_path / "a.pt").tensors) == list(tk.open(case(name).path).tensors)


def test_tied_keys_are_stored_once_and_storages_are_aligned(tmp_path, small_blocks):
    big = random_tensor("float32", (50, 9))
    tk.save(path := tmp_path / "a.pt", {"odd": np.ones(3, np.int8), "a": big, "b": big})
    assert TORCH.open(Storage(), str(path)).index.origin.ties == (("a", "b"),)
    assert path.read_bytes().count(big.tobytes()) == 1
    assert path.read_bytes().index(big.tobytes()) % 64 == 0
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None


def test_a_tie_whose_values_differ_is_not_committed(tmp_path):
    index = Index(dict.fromkeys("ab", tk.TensorInfo("float32", W.shape)))
    index = dataclasses.replace(index, origin=Origin(ties=(("a", "b"),)))
    with TORCH.create(Storage(), str(tmp_path / "a.pt"), index, WriteOptions()) as writer:
        writer.write([Block(k, tk.Region.whole(W.shape), W + n) for n, k in enumerate("ab")])
        with pytest.raises(tk.FailedPreconditionError, match="'b' is tied to 'a'"):
            writer.commit()
    assert snapshot(tmp_path) == {}


def test_a_url_takes_it():
    tk.save("memory://torch-writer/a.pt", {"w": W, "step": 3}, overwrite=True)
    assert_same(tk.load("memory://torch-writer/a.pt"), {"w": W, "step": 3})


def test_metadata_and_the_origin_come_back(tmp_path):
    tk.save(tmp_path / "a.pt", {"w": W}, metadata={"note": 1})
    assert tk.open(tmp_path / "a.pt").metadata == {"note": 1}
    tk.convert(case("keras3-zip").path, tmp_path / "b.pt")
    assert TORCH.open(Storage(), str(tmp_path / "b.pt")).index.origin.framework == "keras"

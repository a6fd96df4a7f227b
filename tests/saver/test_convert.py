from contextlib import closing

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats.discovery.resolve import open_reader
from tests.support import AT, GRAPH, assert_same, assert_tensors, case, flip_bit, snapshot


def test_names_are_those_of_the_same_model_saved_by_name(tmp_path):
    objects = case("pair-mlp-objects")
    tk.convert(objects.path, tmp_path, keys="names")
    counter = {"save_counter": objects.expected["tensors"][f"save_counter{AT}"]}
    assert_tensors(tmp_path, case("pair-mlp-names").expected["tensors"] | counter)
    assert tk.open(tmp_path).graph is None


def test_a_name_based_source_keeps_its_keys(tmp_path):
    names = case("pair-mlp-names")
    tk.convert(names.path, tmp_path, keys="names")
    assert_tensors(tmp_path, names.expected["tensors"])
    with pytest.raises(tk.NoObjectGraphError, match="name-based"):
        tk.object_graph_key_mapping(tmp_path)


def test_tensors_without_a_name_keep_their_path(tmp_path):
    tk.convert(case("tf2-tables-iterator").path, tmp_path, keys="names")
    tensors = tk.open(tmp_path).tensors
    assert {"w", "StateVar", "vocab/.ATTRIBUTES/table-keys"} < set(tensors)
    assert tensors["iterator/.ATTRIBUTES/ITERATOR_STATE"].dtype == "variant"


def test_ambiguous_names_are_refused_with_a_way_on(tmp_path):
    source = case("tf2-tied-cycle-unnamed")
    with pytest.raises(tk.AmbiguousError, match="--ambiguous paths") as caught:
        tk.convert(source.path, tmp_path / "new", keys="names")
    assert set(caught.value.candidates) == set(source.expected["ambiguous_names"]["Variable"])
    assert snapshot(tmp_path) == {}
    tk.convert(source.path, tmp_path, keys="names", ambiguous="paths")
    assert_same(
        tk.load(tmp_path)["model/encoder/gain"], tk.load(source.path)[f"model/encoder/gain{AT}"]
    )


def test_tree_metadata_and_origin_travel(tmp_path):
    tree = {"epoch": 3, "w": (np.ones(2),)}
    tk.save(tmp_path / "a", tree, metadata={"run": 1})
    tk.convert(tmp_path / "a", tmp_path / "b", compression="zstd")
    assert_same((tk.load(tmp_path / "b"), tk.open(tmp_path / "b").metadata), (tree, {"run": 1}))
    tk.convert(case("tf2-saved-model").path, tmp_path / "c")
    with closing(open_reader(tmp_path / "c")) as reader:
        assert (reader.index.origin.format, reader.index.origin.framework) == (
            "saved-model",
            "tensorflow",
        )


def test_renaming_never_drops_other_leaves_in_silence(tmp_path):
    tk.save(tmp_path / "a", tk.load(case("pair-mlp-objects").path) | {"epoch": 3})
    tk.convert(tmp_path / "a", tmp_path / "b", keys="names")
    assert tk.load(tmp_path / "b")["epoch"] == 3
    with pytest.raises(tk.InvalidArgumentError, match="'epoch'"):
        tk.convert(tmp_path / "a", tmp_path / "b.ckpt", keys="names")


@pytest.mark.usefixtures("small_blocks")
def test_a_damaged_source_leaves_the_target_as_it_was(tmp_path):
    source = case("tf1-adam-partitioned").copied_to(tmp_path / "source")
    tk.save(tmp_path / "target", {"old": np.ones(2)})
    flip_bit(source.folder / "model.ckpt.data-00000-of-00001", 40_000)
    before = snapshot(tmp_path)
    with pytest.raises(tk.CorruptCheckpointError):
        tk.convert(source.path, tmp_path / "target", overwrite=True)
    assert snapshot(tmp_path) == before


@pytest.mark.usefixtures("small_blocks")
def test_progress_rises_to_the_total(tmp_path):
    seen = []
    report = tk.convert(
        case("tf1-adam-partitioned").path, tmp_path, progress=lambda *p: seen.append(p)
    )
    assert seen == sorted(seen)
    assert seen[-1] == (report.nbytes, report.nbytes)


def test_verify_names_every_damaged_tensor(tmp_path):
    source = case("pair-mlp-names").copied_to(tmp_path / "source")
    good, data = tk.load(source.path), source.folder / "model.ckpt.data-00000-of-00001"
    for key in ("hidden1/kernel", "logits/kernel"):
        flip_bit(data, 8 * data.read_bytes().index(good[key].tobytes()))
    with pytest.raises(tk.CorruptCheckpointError, match=data.name) as caught:
        tk.verify(source.path)
    assert caught.value.keys == ("hidden1/kernel", "logits/kernel")


def test_verify_checks_the_graph(tmp_path):
    broken = np.array(b"\n\x04\n\x02\x08\x05", object)
    with pytest.raises(tk.InvalidArgumentError, match="reserved"):
        tk.save(tmp_path, {GRAPH: broken})
    tk.save(tmp_path, {"x": broken})
    tk.convert(tmp_path, tmp_path, rules=tk.Rename("x", GRAPH), overwrite=True)
    with pytest.raises(tk.CorruptCheckpointError, match="node 0 refers"):
        tk.verify(tmp_path)

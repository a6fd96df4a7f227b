"""Restoring in place and loading in a tree's image, with no framework."""

import copy
import tracemalloc
from collections import Counter, namedtuple

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats import Index
from tensorkeep.formats.memory import MemoryReader
from tensorkeep.saveable import Piece, Saveable
from tensorkeep.saver.engine.strategy import Strategy
from tensorkeep.saver.engine.write import Target, write
from tests.support import assert_same

Pair = namedtuple("Pair", "left right")


def ones(*shape):
    return np.ones(shape, np.float32)


def zeros(*shape):
    return np.zeros(shape, np.float32)


class Stateful:
    def __init__(self, **state):
        self.state = state

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        if state.get("bad"):
            raise KeyError("no")
        self.state = state


class Layer(tk.Module):
    def __init__(self, value):
        self.w = tk.Variable(value, name="w")


def test_arrays_change_in_place_and_other_leaves_are_replaced(tmp_path):
    saved = {"w": ones(2, 3), "p": Pair(ones(2), 7), "log": [0.5, 0.2], "n": np.int8(3), "s": "a"}
    tk.save(tmp_path, saved | {"extra": ones(1), "note": "x"})
    w, left, log = zeros(3, 2).T, zeros(2), []
    into = {"w": w, "p": Pair(left, 0), "log": log, "n": np.int8(0), "s": None}
    report = tk.restore(tmp_path, into)
    assert_same(into, saved)
    assert into["w"] is w
    assert into["p"].left is left
    assert into["log"] is log
    assert set(report.unused) == {"extra", "note"}
    assert "Unused in the checkpoint:\n  extra" in str(report)


@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        ({"other": zeros(5)}, "'other'"),
        ({"epoch": 0}, "'epoch'"),
        ({"thing": Stateful(n=1)}, "no state for this Stateful"),
    ],
)
def test_a_missing_value_changes_nothing_unless_partial(tmp_path, wrong, said):
    tk.save(tmp_path, {"a": ones(2), "b": ones(2), "step": 3})
    into = {"a": zeros(2), **wrong}
    with pytest.raises(tk.MismatchError, match=said):
        tk.restore(tmp_path, into)
    assert not into["a"].any()
    assert list(tk.restore(tmp_path, into, partial=True).kept) == list(wrong)
    assert into["a"].all()


@pytest.mark.parametrize("wrong", [{"b": zeros(3)}, {"b": np.zeros(2)}, {"step": "text"}])
def test_another_shape_or_type_is_refused_even_if_partial(tmp_path, wrong):
    tk.save(tmp_path, {"a": ones(2), "b": ones(2), "step": 3})
    into = {"a": zeros(2), **wrong}
    with pytest.raises(tk.MismatchError) as caught:
        tk.restore(tmp_path, into, partial=True)
    assert [each.name for each in caught.value.mismatches] == list(wrong)
    assert not into["a"].any()


def test_damage_changes_nothing(tmp_path):
    tk.save(tmp_path, {"a": ones(2), "s": Stateful(n=1), "n": 1, "b": ones(100_000)})
    chunk = max(tmp_path.rglob("c.*"), key=lambda path: path.stat().st_size)
    chunk.write_bytes(b"\1" + chunk.read_bytes()[1:])
    into = {"a": zeros(2), "s": Stateful(n=0), "n": 0, "b": zeros(100_000)}
    with pytest.raises(tk.CorruptCheckpointError):
        tk.restore(tmp_path, into)
    assert (into["a"].any(), into["s"].state, into["n"]) == (False, {"n": 0}, 0)


def test_a_rejected_state_takes_the_others_back(tmp_path):
    tk.save(tmp_path, [ones(2), Stateful(n=1), Stateful(bad=True)])
    into = [zeros(2), Stateful(n=0), Stateful(bad=False)]
    with pytest.raises(tk.InvalidArgumentError, match="did not accept"):
        tk.restore(tmp_path, into)
    assert (into[0].any(), into[1].state) == (False, {"n": 0})


@pytest.mark.parametrize("rules", [None, [tk.Rename("old/**", "new/**")]])
def test_an_object_with_a_state_dict_takes_the_stored_form(tmp_path, rules):
    state = {"best": ones(2), "marks": Counter({5: 1}), "seen": [1, 2, 3], "w": ones(3)}
    tk.save(tmp_path, {"old" if rules else "new": Stateful(**state)})
    fresh = Stateful(best=None, marks=Counter({9: 1}), seen=[], w=zeros(3))
    tk.restore(tmp_path, {"new": fresh}, rules=rules)
    assert_same(fresh.state, state)
    with pytest.raises(tk.MismatchError, match="gamma"):
        tk.restore(tmp_path, {"new": Stateful(gamma=0.1)}, rules=rules)


@pytest.mark.parametrize(
    "into",
    [(zeros(2), 0), [np.broadcast_to(zeros(1), 2), 1], [object(), 1], [np.array(["a", "b"]), 1]],
)
def test_what_cannot_change_is_refused(tmp_path, into):
    tk.save(tmp_path, [ones(2), 1])
    with pytest.raises(tk.InvalidTypeError, match="Nothing was restored"):
        tk.restore(tmp_path, into)


def test_load_like_gives_a_new_tree_of_the_same_kinds(tmp_path):
    saved = {"p": {"left": ones(2), "right": 2 * ones(2)}, "step": np.int32(4), "n": 5}
    tk.save(tmp_path, saved | {"text": np.array(["long"])})
    blank = zeros(2)
    like = {"p": Pair(blank, blank), "step": 0, "n": np.int32(0), "text": np.array(["a"])}
    before = copy.deepcopy(like)
    expected = {"p": Pair(ones(2), 2 * ones(2)), "step": 4, "n": np.int32(5)}
    assert_same(tk.load(tmp_path, like=like), expected | {"text": np.array(["long"])})
    assert_same(like, before)
    for wrong in (Layer(ones(2)), {"step": tk.Variable(1)}, Stateful(n=1)):
        with pytest.raises(tk.InvalidTypeError, match=r"tensorkeep\.restore"):
            tk.load(tmp_path, like=wrong)
    with pytest.raises(tk.InvalidArgumentError, match="like="):
        tk.load(tmp_path, partial=True)


def test_modules_in_a_tree_are_one_object_graph(tmp_path):
    def build(value, slots=True):
        layer, optimizer = Layer(value * ones(2)), tk.Module()
        if slots:
            optimizer.add_slot(layer.w, "m", 2 * value * ones(2))
        split = tk.PartitionedVariable(value * ones(4), name="split", parts=2)
        return {"model": layer, "opt": optimizer, "split": split, "step": tk.Variable(value)}

    tk.save(tmp_path / "a.ckpt", build(1))
    ours, theirs = build(0), build(0)
    tk.Checkpoint(**theirs).read(tmp_path / "a.ckpt").assert_consumed()
    tk.Checkpoint(**theirs).write(tmp_path / "b")
    assert tk.restore(tmp_path / "b", tk.Checkpoint(**ours)).unused == ()
    assert_same(ours["opt"].get_slot(ours["model"].w, "m").numpy(), 2 * ones(2))
    assert_same([ours["split"].numpy(), ours["step"].numpy()], [ones(4), np.array(1, np.int32)])
    with pytest.raises(tk.MismatchError, match="no such slot"):
        tk.restore(tmp_path / "b", build(0, slots=False))
    alone = Layer(zeros(2))
    assert any("SLOT" in key for key in tk.restore(tmp_path / "b", alone).unused)
    assert alone.w.numpy().all()


def test_a_module_must_have_a_place_for_every_stored_weight(tmp_path):
    deep = Layer(ones(2))
    deep.more = Layer(ones(3))
    tk.save(tmp_path, deep)
    with pytest.raises(tk.MismatchError, match="the model lacks it"):
        tk.restore(tmp_path, Layer(zeros(2)))
    assert len(tk.restore(tmp_path, Layer(zeros(2)), partial=True).unused) == 1


def test_tied_weights_need_one_value(tmp_path):
    tk.save(tmp_path, {"a": ones(2), "b": ones(2), "c": 2 * ones(2)})
    tied = zeros(2)
    with pytest.raises(tk.MismatchError, match="stored values differ"):
        tk.restore(tmp_path, {"a": tied, "c": tied[:]}, partial=True)
    assert not tied.any()
    assert set(tk.restore(tmp_path, {"a": tied, "b": tied, "z": tied}).restored) == set("abz")
    assert tied.all()


def data_bytes(path):
    return sum(each.stat().st_size for each in path.rglob("c.*"))


@pytest.mark.parametrize("size", [1000, 100_000])
def test_tied_weights_are_stored_once(tmp_path, size):
    tied = np.arange(size, dtype=np.float32)
    tk.save(tmp_path / "a", {"a": tied, "b": tied})
    tk.convert(tmp_path / "a", tmp_path / "b")
    for path in (tmp_path / "a", tmp_path / "b"):
        assert data_bytes(path) < 1.1 * tied.nbytes
        assert_same(tk.load(path), {"a": tied, "b": tied})
        tk.verify(path)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("compression", [None, "zstd"])
def test_keys_that_are_only_said_to_be_tied_keep_their_own_values(tmp_path, compression):
    tied = np.arange(1001, dtype=np.float32)
    tk.save(tmp_path / "template", dict.fromkeys("abc", tied) | dict.fromkeys("xy", np.array(1)))
    values = {key: tied.copy() for key in "abc"} | {"x": np.array(1), "y": np.array(2)}
    values["a"][0], values["b"][-1] = -1, -2
    reader = tk.open(tmp_path / "template")._reader
    target = Target.at(tmp_path / "out", None, None, compression=compression)
    write(MemoryReader(reader.index, {}, values), target)
    assert_same(tk.load(tmp_path / "out"), values)
    tk.verify(tmp_path / "out")


def test_values_on_a_device_are_fetched_once_and_a_few_at_a_time(tmp_path):
    fetched = []

    def fetch():
        fetched.append(1)
        return ones(3 << 20)

    tensors = {str(n): tk.TensorInfo("float32", (3 << 20,)) for n in range(8)}
    reader = MemoryReader(
        Index(tensors),
        {key: Saveable.whole(info, Piece(fetch, copies=True)) for key, info in tensors.items()},
    )
    target = Target.at(tmp_path, None, None)
    tracemalloc.start()
    try:
        write(reader, target, Strategy(threads=2))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(fetched) == 8
    assert peak < 5 * (12 << 20)


@pytest.mark.parametrize("into", [None, {}, "model", Stateful])
def test_what_holds_nothing_to_restore_is_refused(tmp_path, into):
    tk.save(tmp_path, {"a": ones(2)})
    with pytest.raises(tk.InvalidTypeError):
        tk.restore(tmp_path, into)


@pytest.mark.parametrize("name", ["m", "m.safetensors"])
@pytest.mark.parametrize("own", [[], [0.0], [np.float32(9)] * 4])
@pytest.mark.parametrize("items", [[np.float32(1), np.float64(2)], [ones(2), 0.5, ones(3)]])
def test_a_history_takes_the_stored_items(tmp_path, name, own, items):
    tk.save(tmp_path / name, {"w": ones(2), "history": items})
    state = {"w": zeros(2), "history": (history := list(own))}
    like = tk.load(tmp_path / name, like=state)
    assert history == own
    assert not tk.restore(tmp_path / name, state).unused
    assert state["history"] is history
    for found in (history, like["history"]):
        assert [np.asarray(x).tolist() for x in found] == [np.asarray(x).tolist() for x in items]


def test_an_inner_dict_of_numbers_takes_the_entries_that_it_lacks(tmp_path):
    log = {"loss": [np.float32(1)], "held out": [0.3, 0.2], "best": {"step": 2}}
    tk.save(tmp_path, {"log": log, "net": {"w": ones(2), "count": np.int32(1)}, "step": 3})
    for own in ({}, {"loss": []}):
        state = {"log": own, "net": {}}
        with pytest.warns(tk.CheckpointWarning, match="tensors under 'net'"):
            assert set(tk.restore(tmp_path, state).unused) == {"net/w", "net/count", "step"}
        assert (own, state) == (log, {"log": log, "net": {}})


def test_a_refused_restore_leaves_a_history_alone(tmp_path):
    tk.save(tmp_path, {"history": [np.float32(1)], "log": {"a": 1}, "w": ones(2)})
    state = {"history": [], "log": {}, "w": zeros(3)}
    with pytest.raises(tk.MismatchError):
        tk.restore(tmp_path, state)
    assert (state["history"], state["log"]) == ([], {})


@pytest.mark.parametrize(
    ("stored", "own"),
    [
        ({"layers": [ones(2), ones(2)]}, {"layers": [zeros(2)]}),
        ({"betas": (0.1, 0.2, 0.3)}, {"betas": (0.0, 0.0)}),
        ({"params": {"trunk": ones(2), "head": ones(3)}}, {"params": {"trunk": zeros(2)}}),
    ],
)
def test_part_of_a_list_or_of_params_is_taken_only_on_request(tmp_path, stored, own):
    tk.save(tmp_path, stored)
    with pytest.raises(tk.MismatchError, match="is stored, and"):
        tk.load(tmp_path, like=own)
    assert len(tk.restore(tmp_path, own, partial=True).unused) == 1


def test_a_refusal_does_not_call_the_keys_that_fit_unused(tmp_path):
    tk.save(tmp_path, {"step": 3, "best": np.float32(1), "old": 2})
    with pytest.raises(tk.MismatchError, match="None here, but stored as float32") as caught:
        tk.restore(tmp_path, {"step": 0, "best": None})
    assert "Unused in the checkpoint: 'old'." in str(caught.value)

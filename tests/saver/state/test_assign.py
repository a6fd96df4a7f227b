"""Objects load in the tree's order, may resize, and never overwrite one another."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import tensorkeep as tk
from tests.saver.state.test_views import Layer, Stateful, ones, zeros
from tests.support import assert_same


class Watcher(Stateful):
    def __init__(self, look, **state):
        self.state, self.look, self.seen = state, look, []

    def load_state_dict(self, state):
        self.seen.append(self.look())
        super().load_state_dict(state)


class InPlace(Stateful):
    def load_state_dict(self, state):
        self.state["w"][...] = state["w"]


def test_an_object_finds_what_precedes_it_restored_and_loads_once(tmp_path):
    def build(value):
        first, layer, last = value * ones(2), Layer(value * ones(2)), value * ones(2)
        watcher = Watcher(lambda: (first[0], layer.w.numpy()[0], last[0]), n=value)
        return {"first": first, "layer": layer, "watcher": watcher, "last": last}

    tk.save(tmp_path, build(1))
    tk.restore(tmp_path, state := build(0))
    assert state["watcher"].seen == [(1, 1, 0)]
    assert state["last"].all()


def test_a_rejected_state_takes_back_the_variables_before_it(tmp_path):
    tk.save(tmp_path, {"layer": Layer(ones(2)), "log": [ones(1)], "s": Stateful(bad=True)})
    state = {"layer": Layer(zeros(2)), "log": [], "s": Stateful(bad=False)}
    with pytest.raises(tk.InvalidArgumentError, match="object at 's' did not accept"):
        tk.restore(tmp_path, state)
    assert (state["layer"].w.numpy().any(), state["log"]) == (False, [])


@pytest.mark.parametrize("name", ["m", "m.safetensors", "m.npz"])
@pytest.mark.parametrize("partial", [False, True])
def test_an_object_takes_tensors_of_the_stored_shape(tmp_path, name, partial):
    state = {"rest": np.arange(5), "queue": [ones(1, 2)]}
    tk.save(tmp_path / name, {"w": ones(2), "loader": Stateful(**state)})
    into = {"w": zeros(2), "loader": Stateful(rest=zeros(0), queue=[zeros(3, 2)])}
    assert not tk.restore(tmp_path / name, into, partial=partial).kept
    assert_same([into["w"], into["loader"].state], [ones(2), state])


def test_an_object_gives_up_the_tensors_that_are_not_stored(tmp_path):
    state = {"queue": [ones(2)], "cache": {"a": ones(1)}}
    tk.save(tmp_path, Stateful(**state))
    tk.restore(tmp_path, used := Stateful(queue=[zeros(2)] * 3, cache={"b": zeros(1)}))
    assert_same(used.state, state)


@pytest.mark.parametrize("size", [1, 2])
def test_an_object_that_keeps_its_shape_is_refused_and_unchanged(tmp_path, size):
    tk.save(tmp_path, {"a": ones(2), "s": Stateful(w=ones(size))})
    state = {"a": zeros(2), "s": InPlace(w=zeros(3))}
    with pytest.raises(tk.MismatchError, match="did not accept") as caught:
        tk.restore(tmp_path, state)
    assert [(each.kind, each.name) for each in caught.value.mismatches] == [("shape", "s/w")]
    assert_same([state["a"], state["s"].state["w"]], [zeros(2), zeros(3)])


VIEWS = {
    "transposed": lambda w: [w, w.T],
    "slices": lambda w: [w[:2], w[1:]],
    "reversed": lambda w: [w, w[::-1]],
    "flat": lambda w: [w.ravel(), w[2]],
    "other type": lambda w: [w, w.view(np.int32)],
    "window": lambda w: [as_strided(w, (3, 2), (4, 4))],
}


@pytest.mark.parametrize("views", VIEWS.values(), ids=VIEWS)
def test_overlapping_targets_take_only_values_that_agree(tmp_path, views):
    whole = np.arange(1, 13, dtype=np.float32).reshape(3, 4)
    agreeing = [each.copy() for each in views(whole)]
    tk.save(tmp_path / "same", agreeing)
    tk.restore(tmp_path / "same", into := views(zeros(3, 4)))
    assert_same([each.copy() for each in into], agreeing)

    agreeing[-1].flat[1] += 100
    tk.save(tmp_path / "other", agreeing)
    with pytest.raises(tk.MismatchError, match="overlaps"):
        tk.restore(tmp_path / "other", views(memory := zeros(3, 4)), partial=True)
    assert not memory.any()


def test_interleaved_views_do_not_overlap(tmp_path):
    tk.save(tmp_path, [ones(3), 2 * ones(3)])
    table = zeros(3, 2)
    tk.restore(tmp_path, [table[:, 0], table[:, 1]])
    assert table.tolist() == [[1, 2]] * 3


@pytest.mark.parametrize("tree", [{"other": zeros(5)}, {"other": zeros(5), "step": 0}, {"n": 0}])
def test_a_restore_that_sets_no_tensor_warns(tmp_path, tree):
    tk.save(tmp_path, {"w": ones(2), "step": 3})
    with pytest.warns(tk.CheckpointWarning, match="sets no"):
        tk.load(tmp_path, like=tree, partial=True)
    with pytest.warns(tk.CheckpointWarning, match="sets no"):
        assert "w" in tk.restore(tmp_path, dict(tree), partial=True).unused


def test_other_ways_to_restore_nothing_warn_too(tmp_path):
    tk.Checkpoint(a=Layer(ones(2))).write(tmp_path / "a")
    with pytest.warns(tk.CheckpointWarning, match="no variable was restored"):
        tk.Checkpoint(b=Layer(zeros(2))).read(tmp_path / "a").expect_partial()
    tk.save(tmp_path / "like", {"x": zeros(7)})
    with pytest.warns(tk.CheckpointWarning, match="only the template's own values"):
        tk.convert(tmp_path / "a", tmp_path / "out", like=tmp_path / "like", partial=True)


@pytest.mark.parametrize("blank", [None, {}])
@pytest.mark.parametrize("name", ["m", "m.safetensors"])
def test_a_blank_that_cannot_take_what_is_stored_warns_unless_partial(tmp_path, name, blank):
    tk.save(tmp_path / name, {"ema": {"w": ones(2)}, "w": ones(2)})
    with pytest.warns(tk.CheckpointWarning, match="tensors under 'ema'"):
        tk.restore(tmp_path / name, {"ema": blank, "w": zeros(2)})
    report = tk.restore(tmp_path / name, {"ema": blank, "w": zeros(2)}, partial=True)
    assert report.unused == ("ema/w",)


def test_a_cast_reaches_a_counter_whose_place_has_that_dtype(tmp_path):
    tk.save(tmp_path, {"w": ones(2), "count": np.array(4, "f4"), "step": np.array(2049, "f4")})
    into = {"w": np.zeros(2, "f2"), "count": np.zeros((), "f2"), "step": zeros()}
    report = tk.restore(tmp_path, into, rules=[tk.Cast("float16")])
    assert (into["count"], into["step"]) == (4, 2049)
    assert report.warnings == ("'count', a counter or setting, was cast to float16.",)

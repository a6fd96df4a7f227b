import collections
import copy
import dataclasses
import gc
import weakref

import numpy as np
import pytest

import tensorkeep as tk
from tests.support import AT, GRAPH, assert_same, case, digest, flip_bit

CHECKS = ("assert_consumed", "assert_existing_objects_matched", "assert_nontrivial_match")


def module(**attributes):
    made = tk.Module()
    for name, value in attributes.items():
        setattr(made, name, value)
    return made


def verdicts(status):
    def passes(check):
        try:
            return getattr(status, check)() is status
        except AssertionError:
            return False

    return tuple(map(passes, CHECKS))


def variables(names, value=0):
    return {name: tk.Variable(value, name=name) for name in names}


@pytest.mark.parametrize(
    ("kind", "ours", "expected"),
    [
        ("objects", "ab", (True, True, True)),
        ("objects", "a", (False, True, True)),
        ("objects", "abc", (False, False, True)),
        ("objects", "c", (False, False, False)),  # Trap: in TensorFlow the counter passes the last.
        ("names", "a", (True, True, True)),
        ("names", "ac", (False, False, False)),
        (None, "a", (False, False, False)),
    ],
)
def test_what_each_assertion_accepts(tmp_path, kind, ours, expected):
    paths = {
        "objects": tk.Checkpoint(**variables("ab", 1)).save(tmp_path / "objects"),
        "names": tk.Saver(variables("ab", 1)).save(None, tmp_path / "names"),
    }
    found = variables(ours)
    assert verdicts(tk.Checkpoint(**found).restore(paths.get(kind))) == expected
    assert {n: v.numpy() for n, v in found.items()} == {
        n: int(n != "c" and bool(kind)) for n in ours
    }


@pytest.mark.parametrize("name", ["m.ckpt", "m"])
def test_save_counts_and_write_does_not(tmp_path, name):
    checkpoint = tk.Checkpoint(w=tk.Variable(1))
    written = checkpoint.write(tmp_path / "new" / name)
    assert tk.latest_checkpoint(tmp_path / "new") is None
    assert verdicts(tk.Checkpoint(w=tk.Variable(0)).read(written))[0]
    assert not verdicts(tk.Checkpoint(w=tk.Variable(0)).restore(written))[0]
    assert [checkpoint.save(tmp_path / name) for _ in "12"] == [
        f"{tmp_path / name}-{n}" for n in "12"
    ]
    resumed = tk.Checkpoint(w=tk.Variable(0))
    resumed.restore(tk.latest_checkpoint(tmp_path)).assert_consumed()
    with pytest.raises(tk.StorageError):
        resumed.save(tmp_path / "checkpoint" / name)
    assert resumed.save(tmp_path / name).endswith("-3")


def test_a_real_checkpoint_with_ties_and_cycles_by_any_of_its_paths():
    source = case("tf2-tied-cycle-unnamed")
    table, gain = tk.Variable(np.zeros((7, 3), np.float32)), tk.Variable(np.zeros(3, np.float32))
    model = module(encoder=module(inner={"table": table}))
    model.encoder.parent = model
    model.itself = module(decoder=module(gain=gain))
    tk.Checkpoint(model=model).restore(source.path).assert_existing_objects_matched()
    for variable, path in ((table, "model/decoder/table"), (gain, "model/decoder/gain")):
        assert digest(variable.numpy()) == source.expected["tensors"][path + AT]["sha256"]


def test_ties_that_differ_are_filled_or_refused(tmp_path):
    shared, a, b = tk.Variable(1), tk.Variable(2), tk.Variable(3)
    untied = tk.Checkpoint(a=a, b=b).write(tmp_path / "untied")
    tk.Checkpoint(a=a, b=b).read(tk.Checkpoint(a=shared, b=shared).write(tmp_path / "tied"))
    assert (a.numpy(), b.numpy()) == (1, 1)
    with pytest.raises(tk.MismatchError, match="one variable here"):
        tk.Checkpoint(a=shared, b=shared).read(untied)


@pytest.fixture
def saved(tmp_path):
    layers = [module(w=tk.Variable(1, name="w0")), module(w=tk.Variable(2, name="w1"))]
    model = module(layers=layers, heads={"a.b/c": tk.Variable(3, name="head")})
    return tk.Checkpoint(model=model).write(tmp_path / "m.ckpt")


@pytest.mark.parametrize("by_name", [False, True])
def test_variables_made_later_are_restored_however_they_are_attached(saved, tmp_path, by_name):
    path = tk.convert(saved, tmp_path / "n", keys="names").target if by_name else saved
    layers = []
    model = module(layers=layers, heads={})
    tk.Checkpoint(model=model).read(path)
    gc.collect()
    layers.append(module(w=tk.Variable(0, name="w0")))
    assert layers[0].w.numpy() == 1
    model.layers = [layers[0], tk.Module()]
    model.layers[1].w = tk.Variable(0, name="w1")
    model.layers[1].w.assign(model.layers[1].w.numpy() + 10)
    model.heads["a.b/c"] = tk.Variable(0, name="head")
    assert [each.numpy() for each in model.variables] == [3, 1, 12]
    model.layers[0].w = tk.Variable(7, name="w0")
    assert model.layers[0].w.numpy() == 7


def test_the_status_follows_deferred_restores(saved):
    checkpoint = tk.Checkpoint()
    status = checkpoint.read(saved)
    checkpoint.model = module(layers=[module(w=tk.Variable(0)) for _ in "12"], heads={})
    assert verdicts(status) == (False, True, True)
    checkpoint.model.heads["a.b/c"] = tk.Variable(0)
    assert verdicts(status) == (True, True, True)


def test_a_late_variable_that_does_not_fit_fails_only_itself(saved):
    model, bystander = module(layers=[tk.Module()], heads={}), tk.Variable(5)
    tk.Checkpoint(model=model).read(saved)
    with pytest.raises(tk.MismatchError, match="shape"):
        model.layers[0].w = tk.Variable([0, 0])
    assert not hasattr(model.layers[0], "w")
    model.heads["a.b/c"] = late = tk.Variable(0.5)
    assert bystander.numpy() == 5
    with pytest.raises(tk.MismatchError, match="dtype"):
        late.numpy()


def test_the_later_of_two_deferred_restores_wins_and_neither_leaks(tmp_path):
    paths = [tk.Checkpoint(m=module(w=tk.Variable(n))).write(tmp_path / str(n)) for n in (1, 2)]
    model = tk.Module()
    for path in paths:
        tk.Checkpoint(m=model).read(path)
    assert vars(copy.deepcopy(model)) == {"_tk_name": None}
    model.w = tk.Variable(0)
    assert model.w.numpy() == 2
    waiting = tk.Module()
    tk.Checkpoint(m=waiting).read(paths[0])
    alive, waiting = weakref.ref(waiting), None
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("order", ["slot first", "no slot", "variable later"])
def test_optimizer_slots(tmp_path, order):
    w, optimizer = tk.PartitionedVariable(np.ones(4), name="w", parts=2), tk.Module("adam")
    assert optimizer.add_slot(w, "m", np.arange(4.0)).name == "adam/w/m"
    path = tk.Checkpoint(model=module(w=w), optimizer=optimizer).write(tmp_path / "m.ckpt")
    assert set(tk.load(path)) == {GRAPH, f"model/w{AT}", f"model/w/.OPTIMIZER_SLOT/optimizer/m{AT}"}

    w, optimizer = tk.Variable(np.zeros(4)), tk.Module()
    model = tk.Module() if order == "variable later" else module(w=w)
    if order == "slot first":
        optimizer.add_slot(w, "m")
    status = tk.Checkpoint(model=model, optimizer=optimizer).read(path)
    model.w = w
    assert_same(optimizer.add_slot(w, "m").numpy(), np.arange(4.0))
    status.assert_consumed()


@pytest.mark.parametrize("fault", ["shape", "dtype", "damage"])
def test_trap_a_failed_restore_changes_nothing(tmp_path, fault):
    path = tk.Checkpoint(**variables("abc", 1)).write(tmp_path / "m.ckpt")
    ours = variables("ab") | {"c": tk.Variable({"shape": [0], "dtype": 0.0, "damage": 0}[fault])}
    if fault == "damage":
        flip_bit(tmp_path / "m.ckpt.data-00000-of-00001", 70)
    with pytest.raises(tk.CorruptCheckpointError if fault == "damage" else tk.MismatchError):
        tk.Checkpoint(**ours).read(path)
    assert not any(each.numpy() for each in ours.values())


def test_using_a_variable_that_was_left_out_warns_once_unless_expected(tmp_path):
    path = tk.Checkpoint(a=tk.Variable(1)).write(tmp_path / "m")
    ours = variables("abc")
    tk.Checkpoint(**ours).read(path)
    with pytest.warns(tk.CheckpointWarning, match="'b', 'c'") as caught:
        assert [each.numpy() for each in ours.values()] == [1, 0, 0]
    assert len(caught) == 1
    tk.Checkpoint(**ours).read(path).expect_partial()
    assert ours["b"].numpy() == 0


def test_variables_of_one_name_cannot_share_a_name_based_value(tmp_path):
    tk.save(tmp_path, {"Variable": np.array(1, np.int32)})
    with pytest.raises(tk.MismatchError, match="2 variables"):
        tk.Checkpoint(a=tk.Variable(0), b=tk.Variable(0)).read(tmp_path)


def test_what_cannot_be_tracked_is_refused(tmp_path):
    with pytest.raises(tk.InvalidTypeError, match="'step'"):
        tk.Checkpoint(step=3)
    for container in ({tk.Variable(0)}, {1.5: tk.Variable(0)}, {1: [], "1": tk.Variable(0)}):
        with pytest.raises(tk.InvalidTypeError, match="no path"):
            tk.Checkpoint(m=module(c=container)).write(tmp_path / "m")


def test_a_bare_list_is_restored_after_its_checkpoint_is_collected(tmp_path):
    path, layers = tk.Checkpoint(layers=[tk.Variable(1)]).write(tmp_path / "m"), []
    tk.Checkpoint(layers=layers).read(path)
    gc.collect()
    layers.append(tk.Variable(0))
    assert layers[0].numpy() == 1


def test_slots_deques_and_dataclasses_are_tracked(tmp_path):
    model = type("Slotted", (tk.Module,), {"__slots__": ("w", "unset")})()
    model.w, model.queue = tk.Variable(1), collections.deque([tk.Variable(2)])
    model.record = dataclasses.make_dataclass("Record", ["b"])(tk.Variable(3))
    stored = tk.load(tk.Checkpoint(model).write(tmp_path))
    assert [stored[path + AT] for path in ("w", "queue/0", "record/b")] == [1, 2, 3]


def test_a_scalar_slot_of_a_partitioned_variable(tmp_path):
    w, optimizer = tk.Variable(np.ones(4)), tk.Module()
    optimizer.add_slot(w, "count", 3)
    path = tk.Checkpoint(w=w, o=optimizer).write(tmp_path)
    w, optimizer = tk.PartitionedVariable(np.zeros(4), name="w", parts=2), tk.Module()
    tk.Checkpoint(w=w, o=optimizer).read(path).assert_consumed()
    assert optimizer.get_slot(w, "count").numpy() == 3


def test_saving_over_a_pending_restore_is_explained(tmp_path):
    path, checkpoint = tk.Checkpoint(w=tk.Variable(1)).write(tmp_path / "m.ckpt"), tk.Checkpoint()
    checkpoint.read(path)
    checkpoint.write(path)
    with pytest.raises(tk.CorruptCheckpointError, match="since been replaced"):
        checkpoint.w = tk.Variable(0)


def test_an_array_that_would_not_be_saved_is_pointed_out():
    with pytest.warns(tk.CheckpointWarning, match="'state' holds a NumPy array"):
        tk.Checkpoint(state={"layers": [np.ones(2)]})

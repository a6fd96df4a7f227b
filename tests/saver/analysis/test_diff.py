import json
import math

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep import dtypes
from tests.support import AT, case, corpus_cases, flip_bit, random_tensor

ONE = np.ones(3, np.float32)
NAMES, OBJECTS = case("pair-mlp-names"), case("pair-mlp-objects")


@pytest.fixture
def compare(tmp_path):
    def compare(a, b, **options):
        tk.save(tmp_path / "a", a, overwrite=True)
        tk.save(tmp_path / "b", b, overwrite=True)
        report = tk.diff(tmp_path / "a", tmp_path / "b", **options)
        json.dumps(report.to_json(), allow_nan=False)
        return report

    return compare


def test_every_kind_of_difference(compare):
    a = dict.fromkeys(["same", "little", "much", "gone", "longer", "wider"], ONE)
    b = {"same": ONE, "little": ONE + np.float32([0, 0, 0.5]), "much": ONE + 2, "new": ONE}
    b |= {"longer": np.ones(4, np.float32), "wider": ONE.astype(float)}
    report = compare({**a, "epoch": 1, "lr": math.nan}, {**b, "epoch": 2, "lr": math.nan})
    assert (list(report.added), list(report.removed)) == (["new"], ["gone"])
    assert (list(report.reshaped), report.unchanged) == (["longer", "wider"], ("same",))
    changes = [(k, c.count, c.max_abs, c.mean_abs) for k, c in report.changed.items()]
    assert changes == [("much", 3, 2, 2), ("little", 1, 0.5, 0.5 / 3)]
    assert (report.values, report.equal) == ({"epoch": (1, 2)}, False)
    assert compare(a, b, include=["same", "wider"], ignore_dtype=True).equal


@pytest.mark.parametrize(("rtol", "atol"), [(0, 0), (1e-3, 0), (0, 1e-3), (1e-3, 1e-3)])
@pytest.mark.usefixtures("small_blocks")
def test_tolerances_are_those_of_numpy(compare, rtol, atol):
    random = np.random.default_rng(0)
    a = random.normal(size=(20, 30))
    b = a + random.normal(0, 1e-3, a.shape)
    a[0, :6] = [np.nan, np.nan, np.inf, np.inf, 1, 0.0]
    b[0, :6] = [np.nan, 1, np.inf, -np.inf, np.inf, -0.0]
    change = compare({"w": a}, {"w": b}, rtol=rtol, atol=atol).changed["w"]
    assert change.count == np.sum(~np.isclose(a, b, rtol, atol, equal_nan=True))
    assert change.max_abs == math.inf


def test_the_least_difference_is_seen_in_every_dtype(compare):
    a = {dtype: random_tensor(dtype, (50,)) for dtype in [*dtypes.ITEM_SIZES, "string"]}
    a |= {"big": np.array([2**62]), "empty": np.zeros((0, 2)), "tiny": np.array(5e-324)}
    assert compare(a, a).equal
    b = {key: values[::-1] if values.ndim else np.array(0.0) for key, values in a.items()}
    report = compare(a, b | {"big": a["big"] + 1})
    assert (report.unchanged, report.changed["big"].max_abs) == (("empty",), 1)
    assert report.changed["string"].max_abs is None


@pytest.mark.usefixtures("small_blocks")
def test_formats_differ_and_damage_is_never_equal(tmp_path):
    tree = {"w": np.arange(300, dtype=np.float32).reshape(10, 30)}
    for name in ("a.ckpt", "b.safetensors"):
        tk.save(tmp_path / name, tree)
    assert tk.diff(tmp_path / "a.ckpt", tmp_path / "b.safetensors").equal
    flip_bit(tmp_path / "a.ckpt.data-00000-of-00001", 0)
    with pytest.raises(tk.CorruptCheckpointError):
        tk.diff(tmp_path / "a.ckpt", tmp_path / "b.safetensors", atol=1)


def test_wrong_arguments_are_refused(compare):
    for wrong in ({"atol": -1}, {"rtol": math.nan}, {"match": "x"}, {"include": "absent"}):
        with pytest.raises(tk.InvalidArgumentError):
            compare({"w": ONE}, {"w": ONE}, **wrong)


def test_a_model_by_name_equals_itself_by_object():
    assert tk.diff(OBJECTS.path, NAMES.path).equal
    report = tk.diff(NAMES.path, OBJECTS.path)
    assert report.equal
    assert report.matched == {new: (old,) for old, new in NAMES.expected["counterparts"].items()}
    assert not tk.diff(NAMES.path, OBJECTS.path, match="keys").equal


@pytest.mark.parametrize("sample", corpus_cases("made", where=lambda e: "counterparts" in e))
def test_the_pairs_of_the_corpus(sample):
    other = sample.folder.with_name(sample.expected["pair"])
    assert tk.diff(sample.path, other).equal
    assert tk.diff(other, sample.path).equal


def test_differences_show_across_naming_schemes(tmp_path):
    tensors = tk.load(NAMES.path)
    tensors["hidden2/kernel"][1, 1] += 4
    tensors["logits/bias"] = np.zeros(7, np.float32)
    tensors["hidden1/bias"] = tensors["hidden1/bias"].astype(float)
    del tensors["global_step"]
    tk.save(tmp_path, {**tensors, "extra": np.ones((5, 5), np.float32)})
    report = tk.diff(OBJECTS.path, tmp_path)
    assert (list(report.changed), list(report.added)) == (["hidden2/kernel"], ["extra"])
    assert list(report.removed) == [f"step{AT}"]
    assert {key: (a.dtype, a.shape) for key, (a, _) in report.reshaped.items()} == {
        "logits/bias": ("float32", (3,)),
        "hidden1/bias": ("float32", (6,)),
    }


def test_a_doubtful_counterpart_is_never_equal(compare):
    square = np.ones((3, 3), np.float32)
    report = compare({"left": square, "right": square}, {"up": square, "down": square})
    assert (report.equal, report.unchanged) == (False, ())


@pytest.mark.parametrize(
    ("filters", "undecided"),
    [
        ({"include": "left"}, {"up", "down"}),
        ({"include": "up"}, {"up"}),
        ({"include": "left", "exclude": "up"}, {"down"}),
        ({"exclude": "left"}, {"up", "down"}),
    ],
)
def test_a_filter_on_either_side_finds_a_doubtful_counterpart(compare, filters, undecided):
    square = np.ones((3, 3), np.float32)
    a, b = {"left": square, "right": square}, {"up": 2 * square, "down": 3 * square}
    assert compare(a, b, **filters).undecided.keys() == undecided


@pytest.mark.parametrize(
    ("a", "b", "exclude", "undecided"),
    [
        ("left right", "up", "up", "up"),
        ("left right mid", "up down", "up down", "up down"),
        ("left right mid", "up down", "up", "down"),
        ("left right mid", "up down", "up down mid", ""),
        ("left right", "up down", "up down", ""),
    ],
)
def test_excluded_keys_excuse_no_more_tensors_than_they_are(compare, a, b, exclude, undecided):
    a, b = ({key: np.ones((3, 3), np.float32) for key in keys.split()} for keys in (a, b))
    report = compare(a, b, exclude=exclude.split())
    assert report.undecided.keys() == set(undecided.split())
    assert report.equal == (not undecided)


@pytest.mark.parametrize("step", [1, -1])
def test_optimizer_state_of_unknown_weights_is_neither_added_nor_removed(compare, step):
    """These are the keys of one Keras model as .h5 and as .keras, less a few."""
    slots = [f"optimizer_weights/adam/sequential_a_kernel_{x}" for x in ("momentum", "velocity")]
    old = ["model_weights/a/sequential/a/kernel", *slots]
    new = ["layers/dense/vars/0", "optimizer/vars/2", "optimizer/vars/3"]
    a, b = ({key: np.ones((3, 2), np.float32) for key in keys} for keys in (old, new))
    b["optimizer/vars/4"] = np.ones(5, np.float32)
    report = compare(*(a, b)[::step])
    assert (len(report.unchanged), len(report.undecided)) == (1, 2)
    assert [*report.added, *report.removed] == ["optimizer/vars/4"]
    assert not compare(*(a, b)[::step], include=slots[0]).equal


def test_optimizer_state_that_must_be_gone_is_not_excluded_with_the_rest(compare):
    slots = [f"optimizer_weights/adam/sequential_a_kernel_{x}" for x in ("momentum", "velocity")]
    old = ["model_weights/a/sequential/a/kernel", *slots]
    new = ["layers/dense/vars/0", "optimizer/vars/2"]
    a, b = ({key: np.ones((3, 2), np.float32) for key in keys} for keys in (old, new))
    assert list(compare(a, b, exclude="optimizer/vars/2").removed) == slots


def test_rules_say_what_was_renamed(compare):
    a, b = {"w": ONE, "old": 2 * ONE}, {"w": ONE, "new": 2 * ONE}
    assert not compare(a, b).equal
    assert compare(a, b, rules=[tk.Rename("old", "new")]).equal


@pytest.mark.parametrize("name", ["keras3-sharded", "keras3-zip", "tf2-tied-cycle-unnamed"])
def test_a_change_of_keys_is_no_difference(tmp_path, name):
    source = case(name).path
    tk.convert(source, tmp_path, keys="names" if "tf2" in name else "objects", ambiguous="paths")
    assert tk.diff(source, tmp_path).equal
    assert tk.diff(tmp_path, source).equal


def is_cnn_for_torch(expected):
    ranks = {len(tensor["shape"]) for tensor in expected["tensors"].values()}
    return expected["output_format"] == "safetensors" and 4 in ranks


@pytest.mark.parametrize("sample", corpus_cases("migrations", where=is_cnn_for_torch))
def test_a_model_equals_its_port_but_not_the_template(tmp_path, sample):
    source, template = (sample.folder / sample.expected[each] for each in ("source", "template"))
    port = tmp_path / sample.expected["output"]
    tk.convert(source, port, like=template, partial=True)
    assert tk.diff(source, port).equal == (not sample.expected["undecidable"])
    assert tk.diff(source, template).changed
    tk.convert(port, tmp_path / "wide", rules=[tk.Cast("float64")])
    report = tk.diff(source, tmp_path / "wide")
    assert (bool(report.reshaped), report.changed) == (True, {})

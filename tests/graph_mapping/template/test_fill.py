import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorkeep as tk
from tests.support import AT, GRAPH, assert_same, assert_tensors, case


def blank_copy(sample, path):
    """Return a template: the same keys and graph, with other values."""
    arrays = tk.load(sample.path)
    tk.save(path, {k: v if k == GRAPH else np.full_like(v, 9) for k, v in arrays.items()})
    return path


def test_the_pair_converts_like_each_other(tmp_path):
    names, objects = case("pair-mlp-names"), case("pair-mlp-objects")
    report = tk.convert(objects.path, tmp_path / "n.ckpt", like=blank_copy(names, tmp_path / "tn"))
    assert_tensors(tmp_path / "n.ckpt", names.expected["tensors"])
    assert (report.unused, report.kept) == ((f"save_counter{AT}",), {})

    report = tk.convert(names.path, tmp_path / "o.ckpt", like=blank_copy(objects, tmp_path / "to"))
    counter = {f"save_counter{AT}": {"dtype": "int64", "shape": [], "sha256": None}}
    assert_tensors(tmp_path / "o.ckpt", objects.expected["tensors"] | counter)
    assert (list(report.kept), tk.load(tmp_path / "o.ckpt")[f"save_counter{AT}"]) == (
        list(counter),
        9,
    )
    for name, key in names.expected["counterparts"].items():
        assert report.plan[key] == repr(name)


@pytest.fixture
def fill(tmp_path):
    def write(name, **edges):
        objects = {edge: tk.Variable(value, name=n) for edge, (n, value) in edges.items()}
        return tk.Checkpoint(**objects).write(tmp_path / name)

    def convert(source, template, **options):
        like = write("template", **template)
        report = tk.convert(write("source", **source), tmp_path / "out", like=like, **options)
        values = tk.load(tmp_path / "out")
        return {edge: values[edge + AT] for edge in template}, report

    return convert


@pytest.mark.parametrize(
    "template",
    [
        {"x": ("other", 0), "y": ("names", 0)},
        {"p": ("a", 0), "q": ("b", 0)},
        {"x": ("Variable", 0), "y": ("Variable", 0)},
    ],
)
def test_either_a_path_or_a_name_is_enough(fill, template):
    assert list(fill({"x": ("a", 1), "y": ("b", 2)}, template)[0].values()) == [1, 2]


@pytest.mark.parametrize(
    ("source", "template"),
    [
        ({"x": ("a", 1), "y": ("b", 2)}, {"x": ("b", 0), "y": ("a", 0)}),
        ({"x": ("b", 1)}, {"x": ("a", 0), "y": ("b", 0)}),
        ({"x": ("a", 1), "y": ("a", 2)}, {"p": ("a", 0)}),
    ],
)
def test_evidence_that_disagrees_is_refused(fill, source, template):
    with pytest.raises(tk.MismatchError) as caught:
        fill(source, template)
    assert {each.kind for each in caught.value.mismatches} == {"ambiguous"}


def test_a_key_without_a_source_needs_partial_unless_it_is_bookkeeping(fill):
    source, template = (
        {"x": ("a", 1)},
        {"x": ("a", 0), "y": ("b", 5), "z": ("Adam/learning_rate", 6)},
    )
    with pytest.raises(tk.MissingVariablesError, match="--partial") as caught:
        fill(source, template)
    assert caught.value.keys == (f"y{AT}",)
    values, report = fill(source, template, partial=True)
    assert (values, set(report.kept)) == ({"x": 1, "y": 5, "z": 6}, {f"y{AT}", f"z{AT}"})


@pytest.mark.parametrize("value", [[0], 0.5])
def test_another_shape_or_dtype_is_refused_even_with_partial(fill, value):
    with pytest.raises(tk.MismatchError, match="but its source"):
        fill({"x": ("a", 1)}, {"x": ("a", value)}, partial=True)


def test_rules_go_first_and_a_tree_template_keeps_its_form(tmp_path):
    tk.save(tmp_path / "a", {"kernel": np.ones((2, 3)), "epoch": 4})
    tk.save(tmp_path / "t", {"epoch": 0, "fc": [np.zeros((3, 2))], "lr": 0.1})
    rules = [tk.Transpose("kernel"), tk.Rename("kernel", "fc/0")]
    tk.convert(tmp_path / "a", tmp_path / "b", like=tmp_path / "t", rules=rules)
    assert_same(tk.load(tmp_path / "b"), {"epoch": 4, "fc": [np.ones((3, 2))], "lr": 0.1})


def test_names_become_edges_and_slots(tmp_path):
    tk.convert(case("pair-mlp-names").path, tmp_path, keys="objects", save_counter=True)
    mapping = tk.object_graph_key_mapping(tmp_path)
    assert mapping["logits/bias/Adam_1"] == f"logits/bias/.OPTIMIZER_SLOT/optimizer/v{AT}"
    assert mapping["beta1_power"] == f"optimizer/beta1_power{AT}"
    assert_same(tk.load(tmp_path)[f"save_counter{AT}"], np.array(0, np.int64))


PARTS = ["w", "a.b", "", "Adam", "Adam_1", "Adam_2", "m", "optimizer", "beta1_power", ".ATTRIBUTES"]
PARTS += [
    "ExponentialMovingAverage",
    "RMSProp_2",
    "iter",
    "adam_m",
    "save_counter",
    "VARIABLE_VALUE",
]


@given(st.sets(st.lists(st.sampled_from(PARTS), min_size=1, max_size=3).map("/".join), min_size=1))
@pytest.mark.slow
def test_names_to_objects_and_back_loses_nothing(tmp_path, names):
    names |= {
        f"{name}/{slot}" for name in sorted(names)[:2] for slot in ("Adam", "Adam/Adam", "adam_m")
    }
    arrays = {name: np.array(number) for number, name in enumerate(sorted(names))}
    tk.save(tmp_path / "a", arrays, overwrite=True)
    tk.convert(tmp_path / "a", tmp_path / "b.ckpt", keys="objects", overwrite=True)
    tk.convert(tmp_path / "b.ckpt", tmp_path / "c", keys="names", overwrite=True)
    assert tk.load(tmp_path / "c") == arrays


def test_the_default_name_is_no_evidence(fill):
    with pytest.raises(tk.MissingVariablesError):
        fill({"step": ("Variable", 500)}, {"epoch": ("Variable", 0)})

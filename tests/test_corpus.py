"""Real checkpoints, against the answers of the frameworks that wrote them."""

import os
import warnings

import pytest

import tensorkeep as tk
from tests.formats.conformance import partly_written
from tests.support import GRAPH, assert_same, assert_tensors, corpus_cases, digest
from tests.support import case as sample

pytestmark = pytest.mark.slow
TENSORFLOW = ("tf-bundle", "saved-model")
BUNDLES = corpus_cases("made", "public", where=lambda e: e["format"] in TENSORFLOW)
OTHERS = corpus_cases(
    "made", "public", "more-formats", where=lambda e: e["format"] not in TENSORFLOW
)
OBJECT_BASED = corpus_cases("made", "public", where=lambda e: "names_to_keys" in e)


@pytest.mark.parametrize("case", BUNDLES)
def test_gives_its_answers_before_and_after_conversion(case, tmp_path):
    with tk.open(case.path) as checkpoint:
        assert checkpoint.format == case.expected["format"]
        if "resolves_to" in case.expected:
            assert checkpoint.path == str(case.folder / case.expected["resolves_to"])
    assert_tensors(case.path, case.expected["tensors"])
    tk.verify(case.path)
    tk.convert(case.path, tmp_path / "native")
    assert_tensors(tmp_path / "native", case.expected["tensors"])
    tk.convert(tmp_path / "native", tmp_path / "back.ckpt")
    assert_tensors(tmp_path / "back.ckpt", case.expected["tensors"])
    assert_same(tk.load(tmp_path / "back.ckpt"), tk.load(case.path))


@partly_written
@pytest.mark.filterwarnings("ignore:.*are quantized")
@pytest.mark.parametrize("case", OTHERS)
def test_other_formats_give_their_answers_and_survive_conversion(case, tmp_path):
    expected = case.expected
    with tk.open(case.path) as checkpoint:
        assert checkpoint.format == expected["format"]
        if "resolves_to" in expected:
            assert checkpoint.path == str(case.folder / expected["resolves_to"])
    tk.convert(case.path, tmp_path / "native")
    assert_same(tk.load(tmp_path / "native"), tk.load(case.path))
    order = [*expected.get("order", ()), *expected.get("optimizer_order", ())]
    for path in (case.path, tmp_path / "native"):
        assert_tensors(path, expected["tensors"])
        tk.verify(path)
        assert tk.open(path).metadata == expected.get("metadata", tk.open(case.path).metadata)
        assert list(tk.open(path).tensors)[: len(order)] == order
        for key, value in expected.get("other_leaves", {}).items():
            assert_same(leaf_at(tk.load(path), key), value)


def leaf_at(tree, key):
    for part in key.split("/"):
        tree = tree[part if isinstance(tree, dict) else int(part)]
    return tree


@partly_written
@pytest.mark.filterwarnings("ignore:.*when unzipped")
@pytest.mark.parametrize("name", ["x.safetensors", "x.npz", "x.h5"])
@pytest.mark.parametrize("case", corpus_cases("made", "public"))
def test_a_single_file_holds_it_all_or_refuses_by_name(case, name, tmp_path):
    answers = case.expected["tensors"]
    try:
        tk.convert(case.path, tmp_path / name)
    except tk.InvalidArgumentError as error:
        refused = set(error.keys)
    else:
        return assert_tensors(tmp_path / name, answers)
    assert refused
    assert refused <= set(answers)
    assert not os.listdir(tmp_path)
    return None


@pytest.mark.parametrize("case", OBJECT_BASED)
def test_key_mapping_is_tensorflows(case, tmp_path):
    ambiguous = case.expected.get("ambiguous_names", {})
    tk.convert(case.path, tmp_path / "native")
    for path in (case.path, tmp_path / "native"):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            mapping = tk.object_graph_key_mapping(path)
        assert (mapping, mapping.ambiguous) == (case.expected["names_to_keys"], ambiguous)
        assert len(caught) == bool(ambiguous)
        assert all(repr(name) in str(caught[0].message) for name in ambiguous)


@pytest.mark.parametrize("case", OBJECT_BASED)
def test_conversion_to_names_keeps_every_tensor(case, tmp_path):
    answers, ambiguous = case.expected["tensors"], case.expected.get("ambiguous_names", {})
    if any(ambiguous):
        with pytest.raises(tk.AmbiguousError):
            tk.convert(case.path, tmp_path / "named", keys="names")
    tk.convert(case.path, tmp_path / "named", keys="names", ambiguous="paths")
    named = tk.load(tmp_path / "named")
    assert len(named) == len(answers) - 1
    assert GRAPH not in named
    for name, key in case.expected["names_to_keys"].items():
        if name and name not in ambiguous:
            assert digest(named[name]) == answers[key]["sha256"]


@pytest.mark.parametrize("case", BUNDLES)
def test_a_checkpoint_is_its_own_template(case, tmp_path):
    tk.convert(case.path, tmp_path, like=case.path)
    assert_tensors(tmp_path, case.expected["tensors"])


@pytest.mark.parametrize("case", BUNDLES)
def test_there_and_back_loses_nothing(case, tmp_path):
    if "names_to_keys" in case.expected:
        there, back = ({"rules": tk.Rename(*pair)} for pair in (("*", "x/*"), ("x", "")))
    else:
        there, back = {"keys": "objects"}, {"keys": "names"}
    answers = case.expected["tensors"]
    if set(answers) != {GRAPH}:
        tk.convert(case.path, tmp_path / "there", **there)
        assert set(tk.open(tmp_path / "there").tensors) & set(answers) <= {GRAPH}
        tk.convert(tmp_path / "there", tmp_path / "back", **back)
        rewritten = {GRAPH: answers[GRAPH] | {"sha256": None}} if GRAPH in answers else {}
        assert_tensors(tmp_path / "back", answers | rewritten)


@pytest.mark.parametrize("case", corpus_cases("state-files"))
def test_state_file_gives_its_fields(case):
    state = tk.get_checkpoint_state(case.folder)
    assert state.model_checkpoint_path == case.expected["model_checkpoint_path"]
    assert state.all_model_checkpoint_paths == case.expected["all_model_checkpoint_paths"]


@pytest.mark.filterwarnings("ignore:.*taken to mean")
@pytest.mark.parametrize("case", corpus_cases("state-files"))
def test_state_file_leads_to_the_bundle_beside_it(case, tmp_path):
    folder = case.copied_to(tmp_path / "run").folder
    name = case.expected["model_checkpoint_path"].replace("\\", "/").rpartition("/")[2]
    for file in sample("tf-strings").folder.glob("strings.ckpt.*"):
        for prefix in (name, "decoy-9999"):
            (folder / file.name.replace("strings.ckpt", prefix)).write_bytes(file.read_bytes())
    assert tk.open(folder).path == os.path.join(folder, name)

"""Fill rules with patterns, the refusals that offer them, and other rules beside a template."""

import re
import tomllib

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.saver.mapping import plan_mapping
from tests.graph_mapping.architectures import (
    DECODER,
    RESIDUAL,
    decoder,
    habit,
    normal,
    residual,
    safetensors_file,
    spelled,
    torch_file,
)
from tests.graph_mapping.habits import outcome, reader
from tests.support import assert_same


@pytest.fixture
def sides():
    layers, names = decoder(12), habit(DECODER, 0)
    source = names | {"gate": "model.layers.#.mlp.oak", "up": "model.layers.#.mlp.elm"}
    return safetensors_file(spelled(layers, source)), safetensors_file(spelled(layers, names))


@pytest.mark.parametrize(
    ("target", "value"),
    [
        ("model.layers.*.mlp.gate_proj.weight", "'model.layers.*.mlp.oak.weight'"),
        ("*.gate_proj", '"*.oak"'),
        (r"re:layers\.(\d+)\.mlp\.gate_proj", r"'layers.\\1.mlp.oak'"),
        ("model.layers.3.mlp.gate_proj.weight", "'model.layers.3.mlp.oak.weight'"),
    ],
)
def test_one_rule_settles_every_block(sides, target, value):
    assert not outcome(*sides, rules=tk.Fill(target, value)).open


def test_a_refusal_asks_once_for_all_blocks_with_rules_that_work(sides):
    with pytest.raises(tk.MismatchError) as caught:
        plan_mapping(*sides).refuse(partial=False)
    assert len(caught.value.mismatches) == 24
    assert "model.layers.*.mlp.gate_proj.weight (12 keys)" in str(caught.value)
    rules = [tomllib.loads(x)["rule"][0] for x in re.findall(r"rule = .*", str(caught.value))]
    assert len(rules) == 4
    for rule in rules:
        assert not plan_mapping(*sides, rules=tk.Fill(rule["target"], rule["value"])).report.open


def test_a_restore_asks_in_the_same_way(sides, tmp_path):
    source, answer = ({key: side.read(key) for key in side.tensors} for side in sides)
    tk.save(tmp_path, source)
    with pytest.raises(tk.MismatchError, match=r"gate_proj.weight \(12 keys\).*\n +rule = "):
        tk.load(tmp_path, like=answer, infer=True)
    rule = tk.Fill("*.gate_proj", "'*.oak'")
    assert_same(tk.load(tmp_path, like=answer, infer=True, rules=rule), answer)


def test_blocks_that_are_numbered_otherwise_go_in_order():
    rows = [normal(3) for _ in range(12)]
    source = reader({f"old_{n + 1}/x": row for n, row in enumerate(rows)})
    answer = reader({f"new{f'_{n}' * bool(n)}/y": row for n, row in enumerate(rows)})
    assert not outcome(source, answer, rules=tk.Fill("new*/y", "'old_*/x'")).open


def test_a_star_can_be_an_index():
    stack = normal(2, 3, 4)
    answer = reader({f"a.{n}.x": stack[:, n].T for n in range(3)})
    rule = tk.Fill("a.*.x", "transpose('all'[:, *])")
    assert len(outcome(reader({"all": stack}), answer, rules=rule).matches) == 3


def test_an_earlier_rule_outweighs_a_later_pattern(sides):
    rules = tk.Fill("model.layers.0.mlp.up_proj", "template"), tk.Fill("*.up_proj", "'*.elm'")
    assert list(outcome(*sides, rules=rules).kept) == ["model.layers.0.mlp.up_proj.weight"]


@pytest.mark.parametrize(
    ("target", "value", "match"),
    [
        ("*.gate_prj.weight", "template", "there is no"),
        ("*.gate_proj.weight", "'*.fir.weight'", "matches 12 keys of the template, but"),
        ("*.gate_proj.weight", "'*.down_proj.weight'", r"is float32 \(12, 8\)"),
        ("*.gate_proj.weight", "'lm_head.weight'[*]", "to match a number"),
        ("*.q_proj.weight", "rotary_halves('*.q_proj.weight', heads=3)", "do not make 3 heads"),
        ("*.q_proj.weight", "qkv_in_blocks('*.q_proj.weight', 2, 3)", "do not make 3 groups"),
    ],
)
def test_a_wrong_pattern_is_refused(sides, target, value, match):
    with pytest.raises(tk.RuleError, match=match):
        outcome(*sides, rules=tk.Fill(target, value))


@pytest.mark.parametrize(
    "rule",
    [
        tk.Rename("layer1.*", "stages.1.layers.*"),
        tk.Rename("*.downsample.0", "*.shortcut.conv"),
        tk.Rename("layer0.1.conv1", "stages.0.layers.1.layer.0.conv"),
        tk.Rename("layer*", "stage*"),
        tk.Fill("stages.1.layers.1.layer.2.conv.weight", "'layer1.1.conv3.weight'"),
    ],
)
@pytest.mark.parametrize("file", [torch_file, safetensors_file])
def test_a_true_rule_leaves_no_more_open(rule, file):
    layers = residual(blocks=3)
    source, answer = (file(spelled(layers, habit(RESIDUAL, n))) for n in (0, 1))
    assert not outcome(source, answer, rules=rule).open


def test_rules_beside_a_template_give_what_two_commands_give(tmp_path):
    kernels = {f"dense{f'_{n}' * bool(n)}/kernel": normal(4, 4) for n in range(4)}
    tk.save(tmp_path / "a.ckpt", kernels)
    tk.save(tmp_path / "t.safetensors", {f"fc{n}.weight": normal(4, 4) for n in range(3)})
    options = {"like": tmp_path / "t.safetensors"}
    tk.convert(tmp_path / "a.ckpt", tmp_path / "one", rules=tk.Drop("dense_3"), **options)
    tk.convert(tmp_path / "a.ckpt", tmp_path / "less.ckpt", rules=tk.Drop("dense_3"))
    tk.convert(tmp_path / "less.ckpt", tmp_path / "two", **options)
    assert_same(tk.load(tmp_path / "one"), tk.load(tmp_path / "two"))
    assert_same(tk.load(tmp_path / "one")["fc2.weight"], kernels["dense_2/kernel"].T.copy())


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_stacking_and_unstacking_by_rule(tmp_path, axis):
    arrays = {f"b.{b}.e.{n}.w": normal(2, 3) for b in range(2) for n in range(11)}
    tk.save(tmp_path / "a", arrays)
    tk.convert(tmp_path / "a", tmp_path / "b", rules=tk.Stack("b.*.e.*.w", "b.*.all", axis))
    expected = np.stack([arrays[f"b.1.e.{n}.w"] for n in range(11)], axis)
    assert_same(tk.load(tmp_path / "b")["b.1.all"], expected)
    tk.convert(tmp_path / "b", tmp_path / "c", rules=tk.Unstack("b.*.all", "b.*.e.*.w", axis))
    assert_same(tk.load(tmp_path / "c"), arrays)


@pytest.mark.parametrize(
    ("rule", "match"),
    [
        (tk.Stack("e.*.w", "all"), "have a gap"),
        (tk.Stack("*.w", "all"), "no number of its own"),
        (tk.Unstack("e.0.w", "row"), "needs a star"),
        (tk.Unstack("e.0.w", "row.*", 2), "no axis 2"),
        (tk.MergeWeights(), "no computed weights"),
    ],
)
def test_a_wrong_stack_is_refused(tmp_path, rule, match):
    tk.save(tmp_path / "a", {f"e.{n}.w": normal(2, 3) for n in (0, 1, 3)})
    with pytest.raises(tk.RuleError, match=match):
        tk.convert(tmp_path / "a", tmp_path / "b", rules=rule)


def test_a_pattern_needs_no_source_for_the_keys_of_an_earlier_rule():
    old = {"old.a.weight": normal(4, 4), "old.b.weight": normal(4, 4)}
    new = {key.replace("old", "new"): value for key, value in old.items()}
    answer = torch_file(new | {"new.pooler.weight": normal(4, 4)})
    rules = [tk.Fill("new.pooler.weight", "template"), tk.Fill("new.**", "'old.**'")]
    assert set(outcome(torch_file(old), answer, rules=rules).matches) == set(new)


def test_of_a_or_b_the_first_that_the_file_has_counts():
    source, template = reader({"c": normal(3), "b": normal(3)}), reader({"y": normal(3)})
    plan = plan_mapping(source, template, rules=tk.Fill("x or y", "'a or b or c'"))
    assert plan.report.matches["y"].sources == ("b",)
    with pytest.raises(tk.RuleError, match="there is no 'a or d'"):
        plan_mapping(source, template, rules=tk.Fill("y", "'a or d'"))

"""Many rules give what they would on the whole table, and look at few of its keys."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorkeep as tk
from tensorkeep.graph_mapping.patterns import Pattern, prefix_of
from tensorkeep.graph_mapping.rules import apply, rekeying
from tensorkeep.graph_mapping.table import Table

KEYS = ["a/w", "a/w/Adam", "a_1/w", "b.0.w", "b.1.w", "c", "Adam/c/m", "d/w"]
TEXTS = st.sampled_from(
    [*KEYS, "a", "a/", "b.", "b.*.w", "e", "e/w", "e/w/Adam", "*/w", "a*", r"re:^b\.0", "re:^a_?"]
)


def table_of(keys, kind):
    table = Table.of(dict.fromkeys(keys, tk.TensorInfo("float32", (2, 2))), None, {})
    if kind != "flat":
        rekeying.to_objects(table)
    if kind == "other paths":
        apply.apply_rules(table, [], "")
        table.root.children = {"model": type(table.root)(table.root.children)}
        table.rewire()
    return table


def outcome(keys, kind, rules, few):
    table = table_of(keys, kind)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(apply, "_FEW_RULES", few)
        try:
            apply.apply_rules(table, rules, "")
        except tk.RuleError as error:
            return str(error)
    return [(item.key, item.name, str(item.value)) for item in table.items], table.rewired


@settings(max_examples=150)
@given(
    kind=st.sampled_from(["flat", "graph", "other paths"]),
    has_orphan=st.booleans(),
    rules=st.lists(
        st.builds(tk.Rename, TEXTS, TEXTS.filter(lambda text: ":" not in text))
        | st.builds(tk.Transpose, TEXTS)
        | st.builds(tk.Drop, TEXTS)
        | st.builds(tk.Cast, st.just("float16"), TEXTS)
        | st.builds(tk.Split, TEXTS, st.just(["c", "e"]) | st.just(["e/w", "f"]))
        | st.builds(tk.Concatenate, st.lists(TEXTS, min_size=2, max_size=2), st.just("e/w"))
        | st.just(tk.Stack("b.*.w", "b.w")),
        max_size=12,
    ),
)
@pytest.mark.slow
def test_narrowing_changes_no_result_and_no_error(kind, has_orphan, rules):
    keys, good = KEYS + ["e/w/Adam"] * has_orphan, []
    for rule in rules:
        expected = outcome(keys, kind, [*good, rule], few=99)
        assert outcome(keys, kind, [*good, rule], few=0) == expected
        good += [rule] * (not isinstance(expected, str))


@given(
    pattern=st.text("ab./*", max_size=4) | st.text(r"ab.\/?*+|", max_size=4).map("re:^".__add__),
    text=st.text("ab./", max_size=4),
)
@settings(max_examples=300)
def test_whatever_a_pattern_matches_begins_with_its_prefix(pattern, text):
    try:
        matches = Pattern(pattern).selects(text, text, "")
    except ValueError:
        return
    assert not matches or text.startswith(prefix_of(pattern))


@pytest.mark.parametrize("kind", ["flat", "other paths"])
def test_one_rule_for_each_key_takes_linear_work(monkeypatch, kind):
    count, tried, real = 200, [], Pattern._match
    table = table_of([f"old_{n}/w{slot}" for n in range(count) for slot in ("", "/Adam")], kind)
    monkeypatch.setattr(Pattern, "_match", lambda *a: tried.append(1) or real(*a))
    rules = [tk.Rename(rf"re:^old_{n}/w\Z", f"new.{n}") for n in range(count)]
    apply.apply_rules(table, rules + [tk.Transpose(f"new.{n}") for n in range(count)], "")
    assert len(tried) < 100 * count
    assert [item.called for item in table.items[:2]] == ["new.0", "new.0/Adam"]
    assert np.all([str(item.value).startswith("transpose") for item in table.items])

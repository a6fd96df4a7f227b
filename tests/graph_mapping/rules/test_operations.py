import codecs
import tracemalloc

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep import dtypes
from tests.support import AT, GRAPH, assert_same, case, snapshot

W = np.arange(24, dtype=np.float32).reshape(4, 6)
FLAT = {"enc/w": W, "enc/w/Adam": -W, "enc_1/w": W + 1, "step": np.array(3)}


@pytest.fixture(params=["flat", "graph"])
def run(request, tmp_path, small_blocks):
    """Apply rules to names, or to a graph built from them. Either way the result is by name."""

    def apply(*rules, arrays=FLAT):
        tk.save(tmp_path / "source.ckpt", arrays, overwrite=True)
        keys = "objects" if request.param == "graph" else None
        tk.convert(tmp_path / "source.ckpt", tmp_path / "in.ckpt", keys=keys, overwrite=True)
        tk.convert(tmp_path / "in.ckpt", tmp_path / "out", rules=rules, overwrite=True)
        tk.convert(tmp_path / "out", tmp_path / "named.ckpt", keys="names", overwrite=True)
        return tk.load(tmp_path / "named.ckpt")

    return apply


@pytest.mark.parametrize(
    ("rule", "keys"),
    [
        (tk.Select("enc"), {"enc/w", "enc/w/Adam"}),
        (tk.Select(["*_1/w", "step"]), {"enc_1/w", "step"}),
        (tk.Drop("enc/"), {"enc_1/w", "step"}),
        (tk.Drop("re:Adam$"), {"enc/w", "enc_1/w", "step"}),
        (tk.StripOptimizer(), {"enc/w", "enc_1/w", "step"}),
        (tk.Rename("enc", "a/b"), {"a/b/w", "a/b/w/Adam", "enc_1/w", "step"}),
        (tk.Rename("enc*/w", "w/*"), {"w", "w/Adam", "w/_1", "step"}),
        (tk.Rename(r"re:_(\d)", r"/\1"), {"enc/w", "enc/w/Adam", "enc/1/w", "step"}),
    ],
    ids=lambda each: str(sorted(each) if isinstance(each, set) else each),
)
def test_choosing_and_renaming(run, rule, keys):
    result = run(rule)
    assert {key.replace("//", "/").removesuffix("/") for key in result} == keys
    assert {v.tobytes() for v in result.values()} <= {v.tobytes() for v in FLAT.values()}


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (tk.Transpose("enc/w"), W.T),
        (tk.Reshape("enc/w", [2, -1, 3]), W.reshape(2, 4, 3)),
        (tk.Reorder("enc/w", [2, 0, 1], axis=-1), W[:, [4, 5, 0, 1, 2, 3]]),
        (tk.Cast("float16", "enc/w"), W.astype(np.float16)),
    ],
    ids=str,
)
def test_a_transform_takes_the_slots_along(run, rule, expected):
    assert_same(run(rule), FLAT | {"enc/w": expected, "enc/w/Adam": -expected})


def test_split_and_concatenate(run):
    split = tk.Split("*c/w", ["*c/a", "*c/b"], axis=1, sizes=[2, 4])
    result = run(split)
    assert_same([result["enc/a"], result["enc/b"]], [W[:, :2], W[:, 2:]])
    assert_same(result.get("enc/b/Adam", result.get("enc/b/m")), -W[:, 2:])
    result = run(split, tk.Concatenate(["enc/b", "enc/a"], "joined", axis=1))
    assert_same(result["joined"], np.roll(W, -2, axis=1))
    assert len(result) == 4


def test_averages_replace_their_variables(run):
    arrays = {"w": W, "train/w/ExponentialMovingAverage": W / 2, "w/Adam": -W}
    assert len(run(tk.StripOptimizer(), arrays=arrays)) == 2
    assert_same(run(tk.UseEma(), tk.StripOptimizer(), arrays=arrays), {"w": W / 2})


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        (tk.Select(["enc", "encc"]), "'encc' matches nothing.*nearest: 'enc'"),
        (tk.Rename("en", "x"), "matches nothing"),
        (tk.Rename("enc_1", "enc"), "collide"),
        (tk.Rename("enc", "*"), "more stars"),
        (tk.Drop("re:("), "not a regular expression"),
        (tk.Drop("*"), "nothing would be left"),
        (tk.Reroot("absent"), "matches nothing"),
        (tk.Reshape("enc/w", [5, -1]), "cannot become"),
        (tk.Transpose("enc/w", [0, 0]), "not an order"),
        (tk.Reorder("enc/w", [0, 1, 2]), "equal parts"),
        (tk.Split("enc/w", ["enc_1/w", "b"]), "collide"),
        (tk.Concatenate(["enc_1/w", "step"], "x"), "cannot be joined"),
        (tk.Concatenate(["enc/w", "enc_1/w"], "x"), "partner|cannot follow"),
        (tk.Cast("int4", "enc/w"), "overflows"),
        (tk.Cast("half"), "not one of"),
        (tk.UseEma(), "no moving averages"),
    ],
    ids=str,
)
def test_a_rule_that_cannot_apply_is_an_error(run, tmp_path, rule, cause):
    with pytest.raises(tk.RuleError, match=cause):
        run(rule)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("value", "dtype", "fits"),
    [
        (np.float32(65519), "float16", True),
        (np.float32(65520), "float16", False),
        (np.float32("inf"), "bfloat16", True),
        (np.float32("inf"), "float8_e4m3fn", False),
        (np.float32(500), "float8_e4m3fn", False),
        (np.float32(100), "float4_e2m1fn", False),
        (np.float32("nan"), "float4_e2m1fn", False),
        (np.float64(1e300), "bfloat16", False),
        (np.float32(2), "int8", True),
        (np.float32(2.5), "int8", False),
        (np.int64(-1), "uint64", False),
        (np.int64(2**40), "int32", False),
        (np.int8(2), "bool", False),
        (np.complex64(1), "float32", False),
    ],
)
def test_a_cast_may_round_and_nothing_else(value, dtype, fits):
    if fits:
        assert np.isclose(float(dtypes.cast(np.array(value), dtype)), value, rtol=1e-3)
    else:
        with pytest.raises(ValueError, match="not fit"):
            dtypes.cast(np.array(value), dtype)


@pytest.mark.slow
def test_a_cast_from_a_bundle_streams(tmp_path):
    huge = np.broadcast_to(np.arange(4096, dtype=np.float32), (20_000, 4096))
    tk.save(tmp_path / "a.ckpt", {"w": huge})
    tracemalloc.start()
    tk.convert(tmp_path / "a.ckpt", tmp_path / "b.ckpt", rules=tk.Cast("float16"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < huge.nbytes / 4
    assert_same(tk.open(tmp_path / "b.ckpt").read("w", -1), huge[-1].astype(np.float16))


def test_renaming_moves_edges_slots_and_aliases(tmp_path):
    source = case("pair-mlp-objects").path
    rules = [
        tk.Rename("model/*", "net/*"),
        tk.Rename("optimizer/*", "opt/*"),
        tk.Rename("logits", "head"),
    ]
    tk.convert(source, tmp_path, rules=rules)
    keys = {
        k.replace("model/", "net/").replace("optimizer/", "opt/"): v
        for k, v in tk.load(source).items()
    }
    assert_same(sorted(tk.load(tmp_path).items())[1:], sorted(keys.items())[1:])
    assert (
        tk.object_graph_key_mapping(tmp_path)["head/bias"] == f"net/layer_with_weights-2/bias{AT}"
    )
    assert set(tk.open(tmp_path).graph.nodes[0].children) == {"net", "opt", "step", "save_counter"}


def test_reroot_and_dropping_an_optimizer_by_its_path(tmp_path):
    source = case("pair-mlp-objects").path
    weights = {
        f"layer_with_weights-{n}/{name}{AT}" for n in range(3) for name in ("kernel", "bias")
    }
    assert set(tk.convert(source, tmp_path / "a", rules=tk.Reroot("model")).tensors) == {
        GRAPH,
        *weights,
    }
    report = tk.convert(source, tmp_path / "b", rules=tk.Drop("optimizer"))
    assert (report.tensor_count, len(report.unused)) == (9, 14)


def test_a_tree_keeps_its_form_and_its_other_leaves(tmp_path):
    tk.save(tmp_path / "a", {"model": {"w": (W,)}, "optimizer": [W, 0.1], "epoch": 3})

    def converted(*rules):
        return tk.load(
            tk.convert(tmp_path / "a", tmp_path / "b", rules=rules, overwrite=True).target
        )

    assert_same(
        converted(tk.StripOptimizer(), tk.Transpose("model")), {"model": {"w": (W.T,)}, "epoch": 3}
    )
    assert_same(converted(tk.Reroot("optimizer")), {"0": W, "1": 0.1})
    assert_same(converted(tk.Drop("optimizer/0")), {"model/w/0": W, "epoch": 3, "optimizer/1": 0.1})


RULES = """# é
[[rule]]
op = "rename"
match = 're:(\\w+)_1'
to = '\\1oder'

[[rule]]
op = "strip_optimizer"
"""


@pytest.mark.parametrize(
    "data",
    [
        RULES.encode(),
        codecs.BOM_UTF8 + RULES.replace("\n", "\r\n").encode(),
        RULES.encode("utf-16"),
    ],
)
def test_a_rules_file_however_it_was_saved(tmp_path, data):
    (tmp_path / "r.toml").write_bytes(data)
    assert tk.load_rules(tmp_path / "r.toml") == [
        tk.Rename(r"re:(\w+)_1", r"\1oder"),
        tk.StripOptimizer(),
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"strip_optimizer"', "strip", "line 8"),
        ('"strip_optimizer"', '"strip"', r"line 7 \(rule 2\).*strip_optimizer"),
        ("to =", "too =", r"line 2 \(rule 1\).*'too'"),
        ("to =", "# to =", r"line 2.*needs 'to'"),
        ("'\\1oder'", "3", r"line 2.*to must be text"),
        ("_1'", "_9'", r"line 2.*matches nothing"),
        ("[[rule]]", "[[rules]]", r"'rules' is not understood"),
    ],
)
def test_a_mistake_in_a_rules_file_is_reported_with_its_place(tmp_path, old, new, message):
    tk.save(tmp_path / "a", FLAT)
    (tmp_path / "r.toml").write_text(RULES.replace(old, new), "utf-8")
    before = snapshot(tmp_path)
    with pytest.raises(tk.RuleError, match=rf"r\.toml.*{message}"):
        tk.convert(tmp_path / "a", tmp_path / "b", rules=tmp_path / "r.toml")
    assert snapshot(tmp_path) == before


def test_slots_named_as_keras_does_follow_a_rename_and_a_drop(run):
    arrays = {"a/k": W, "b/k": W + 1, "Adam/a/k/m": -W, "Adam/b/k/m": -W - 1}
    swap = [tk.Rename("a", "t"), tk.Rename("b", "a"), tk.Rename("t", "b")]
    result = run(*swap, tk.Drop("b"), arrays=arrays)
    assert_same(result, {"Adam/a/k/m": -W - 1, "a/k": W + 1})


def test_an_average_never_passes_to_a_namesake(run):
    arrays = {"w": W, "target/w": W + 1, "target/w/ExponentialMovingAverage": W + 2}
    with pytest.raises(tk.RuleError, match="no moving averages"):
        run(tk.Select(["w", "*Average"]), tk.UseEma(), arrays=arrays)


def test_stripping_spares_a_model_that_looks_like_an_optimizer(tmp_path):
    model = tk.Module()
    model.w, model._b, model.iter, model.learning_rate = (tk.Variable(n) for n in range(4))
    model.add_slot(model.w, "m")
    source = tk.Checkpoint(model=model).write(tmp_path / "a")
    report = tk.convert(source, tmp_path / "b", rules=tk.StripOptimizer())
    assert set(report.tensors) == {GRAPH, f"model/w{AT}", f"model/_b{AT}"}

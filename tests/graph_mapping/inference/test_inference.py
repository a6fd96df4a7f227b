"""The mapper is right or leaves a tensor open, however people name and order their layers."""

import itertools
import json
import tomllib

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.graph_mapping.rules.rule_file import parse_rules
from tests.graph_mapping.habits import Layer, outcome, reader, written
from tests.support import assert_same, case, corpus_cases, digest, run_python, snapshot

WORDS = [f"{a}{b}" for a in ("oak", "elm", "fir", "yew") for b in ("wood", "leaf", "bark", "root")]
FRAMEWORKS = ("tf1", "keras2", "keras3", "torch", "safetensors", "flax")
HABITS = ("own", "numbered", "listed", "flax", "automatic", "shifted", "later")
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype("float32")


def model(*layers):
    return [Layer(*layer).fill(RANDOM) for layer in layers]


def squares(*names):
    return model(*(("dense", (4, 4), name) for name in names))


def random_model(random):
    layers, width = [], 4
    if random.random() < 0.3:
        layers.append(Layer("embedding", (int(random.choice([4, 9])), width)))
    for kind in ("conv",) * random.integers(3) + ("dense",) * random.integers(1, 5):
        wider = int(random.choice([width, width, 6]))
        layers.append(Layer(kind, (3, 3) * (kind == "conv") + (width, width := wider)))
        if random.random() < 0.5:
            layers.append(Layer(str(random.choice(["batch", "norm"])), (width,)))
    for layer, name in zip(layers, random.permutation(WORDS), strict=False):
        layer.name = str(name)
    return [layer.fill(random) for layer in layers]


@pytest.mark.parametrize(("old", "new"), [*itertools.product(FRAMEWORKS, repeat=2)])
@pytest.mark.slow
def test_any_habit_to_any_other(old, new):
    random = np.random.default_rng([FRAMEWORKS.index(old), FRAMEWORKS.index(new)])
    for ours, theirs in itertools.product(HABITS, repeat=2):
        layers = random_model(random)
        report = outcome(written(layers, old, ours), written(layers, new, theirs))
        sides = ((old, ours), (new, theirs))
        has_order = all(habit != "own" or f in ("keras2", "keras3", "torch") for f, habit in sides)
        if has_order or ours == theirs:
            assert not report.open, (ours, theirs)


@pytest.mark.parametrize(("old", "new"), [*itertools.product(FRAMEWORKS, repeat=2)])
@pytest.mark.slow
def test_names_outweigh_a_shuffled_order(old, new):
    random = np.random.default_rng([FRAMEWORKS.index(old), FRAMEWORKS.index(new), 1])
    for _ in range(8):
        layers = random_model(random)
        shuffled = [layers[n] for n in random.permutation(len(layers))]
        report = outcome(written(layers, old, "own"), written(shuffled, new, "own"))
        assert all("flattened" in why for why in report.open.values())


@pytest.mark.parametrize(("old", "new"), [*itertools.product(FRAMEWORKS, repeat=2)])
@pytest.mark.parametrize("habit", ["automatic", "flax"])
def test_automatic_names_prove_nothing_once_a_layer_is_inserted(old, new, habit):
    layers = squares(*"abcd")
    assert not outcome(written(layers[1:], old, habit), written(layers, new, habit)).matches


def test_a_lone_automatic_name_may_be_another_layer():
    first, second = squares("dense", "last")
    source = written([first, second], "keras2", "own")
    first.name, second.name = "stem", "dense"
    assert not outcome(source, written([first, second], "keras2", "own")).open


@pytest.mark.parametrize("framework", ["torch", "safetensors"])
def test_a_shared_name_at_another_place_is_a_false_friend(framework):
    layers = squares("proj", "hidden")
    source = written(layers, "keras2", "own")
    layers[0].name, layers[1].name = "stem", "proj"
    assert not outcome(source, written(layers, framework, "own")).matches


def test_numbers_against_the_stored_order_leave_it_open():
    layers = squares("fc1", "fc2")
    template = written(layers, "keras3", "automatic")
    assert not outcome(written(layers[::-1], "torch", "own"), template).matches


def test_a_module_defined_out_of_order_is_noticed():
    layers = model(("dense", (3, 4), "oak"), ("dense", (4, 4), "elm"), ("dense", (4, 4), "fir"))
    report = outcome(written(layers, "keras2", "automatic"), written(layers[::-1], "torch", "own"))
    assert set(report.matches) == {"oak.weight", "oak.bias"}


def test_a_name_with_no_number_need_not_come_first():
    layers = squares("fc1", "fc2", "fc")
    assert not outcome(
        written(layers, "tf1", "automatic"), written(layers, "safetensors", "own")
    ).matches


def test_a_new_head_does_not_take_an_old_one_of_its_shape():
    trunk = model(("dense", (3, 4), "oak"), ("dense", (4, 5), "elm"))
    old = model(("dense", (5, 2), "next_sentence"), ("dense", (5, 9), "vocabulary"))
    new = model(("dense", (5, 2), "sentiment"))
    report = outcome(written(trunk + old, "tf1", "own"), written(trunk + new, "torch", "own"))
    assert set(report.open) == {"sentiment.weight", "sentiment.bias"}


def test_two_copies_of_a_model_are_a_question_until_one_is_chosen():
    online, target = squares("oak", "elm"), squares("oak", "elm")
    arrays = {
        f"{scope}/{layer.name}/{role}": value
        for scope, layers in (("online", online), ("target", target))
        for layer in layers
        for role, value in layer.values.items()
    }
    source, answer = reader(arrays, framework="tensorflow"), written(target, "torch", "own")
    assert not outcome(source, answer).matches
    assert not outcome(source, answer, rules=tk.Select("target")).open


def test_an_excluded_layer_keeps_the_others_in_their_places():
    layers = squares(*"abc")
    source, answer = written(layers, "tf1", "automatic"), written(layers, "torch", "numbered")
    assert set(outcome(source, answer, rules=tk.Drop("*/dense_1")).open) == {
        "fc2.weight",
        "fc2.bias",
    }


class TestOrientation:
    def test_a_square_kernel_of_no_framework_is_open(self):
        w, b = normal(4, 4), normal(4)
        report = outcome(reader({"l/w": w, "l/b": b}), reader({"fc.weight": w.T, "fc.bias": b}))
        assert set(report.candidates["fc.weight"]) >= {"transpose('l/w', [1, 0])"}
        assert (list(report.open), len(report.candidates["fc.weight"])) == (["fc.weight"], 2)

    def test_a_square_kernel_lies_as_the_others_do(self):
        w, b, v, c = normal(4, 4), normal(4), normal(4, 12), normal(12)
        source = {
            "attn/c_proj/w": w[None],
            "attn/c_proj/b": b,
            "attn/c_attn/w": v[None],
            "attn/c_attn/b": c,
        }
        answer = {
            "attn.c_proj.weight": w,
            "attn.c_proj.bias": b,
            "attn.c_attn.weight": v,
            "attn.c_attn.bias": c,
        }
        report = outcome(reader(source, framework="tensorflow"), reader(answer, framework="torch"))
        assert not report.open

    def test_renaming_a_square_kernel_does_not_say_how_it_lies(self):
        layers = squares("oak")
        source, answer = written(layers, "tf1", "own"), written(layers, "torch", "own")
        rename = tk.Rename("tower_0/oak/kernel", "oak.weight")
        assert list(outcome(source, answer, rules=rename).open) == ["oak.weight"]
        assert not outcome(source, answer, rules=[rename, tk.Transpose("oak.weight")]).open


class TestFlattening:
    @pytest.mark.parametrize(("old", "new"), [("tf1", "safetensors"), ("torch", "keras3")])
    @pytest.mark.parametrize(
        ("shapes", "doubtful"),
        [
            ([(3, 3, 1, 4), (36, 5), (5, 2)], [1]),
            ([(3, 3, 1, 4), (16, 16), (16, 2)], [1]),
            ([(3, 3, 1, 16), (3, 3, 16, 4), (16, 5)], [2]),
            ([(3, 3, 1, 4), (36, 5), (36, 2)], [1, 2]),
            ([(3, 3, 1, 4), (39, 5)], [1]),
            ([(5, 36), (3, 3, 4, 2)], [0]),
            ([(3, 3, 3, 4), (4, 16), (16, 6)], []),
        ],
    )
    def test_only_the_layer_beside_the_map_is_open(self, old, new, shapes, doubtful):
        layers = model(*(("conv" if len(shape) == 4 else "dense", shape) for shape in shapes))
        answer = written(layers, new, "numbered")
        report = outcome(written(layers, old, "numbered"), answer)
        kernels = [answer.tensors[key].shape for key in report.open]
        expected = [sorted(shapes[n]) for n in doubtful]
        assert sorted(sorted(shape) for shape in kernels if len(shape) > 1) == sorted(expected)

    def test_within_one_convention_nothing_moves(self):
        layers = model(("conv", (3, 3, 1, 4)), ("dense", (36, 5)))
        assert not outcome(written(layers, "tf1", "numbered"), written(layers, "flax", "flax")).open


def test_one_kernel_for_query_key_and_value_is_cut():
    parts = {name: normal(4, 4) for name in ("query", "key", "value", "out")}
    fused = np.concatenate([parts[name].T for name in ("query", "key", "value")])
    source = reader({"attn.qkv.weight": fused, "attn.proj.weight": parts["out"].T})
    shapes = {name: (2, 2, 4) if name == "out" else (4, 2, 2) for name in parts}
    answer = {f"params/SelfAttention_0/{n}/kernel": v.reshape(shapes[n]) for n, v in parts.items()}
    assert not outcome(source, reader(answer, framework="jax")).open


def test_tied_weights_stay_tied():
    table = normal(9, 4)
    keys = ("embed.weight", "head.weight")
    answer = reader(dict.fromkeys(keys, table), framework="torch", order=keys, ties=(keys,))
    assert not outcome(reader({"embedding/embeddings": table}, framework="tensorflow"), answer).open


def test_variables_with_no_names_make_layers():
    layers = squares(*"ab") + model(("dense", (4, 2), "c"))
    values = [value for layer in layers for value in layer.values.values()]
    arrays = {"Variable" + f"_{n}" * bool(n): value for n, value in enumerate(values)}
    assert not outcome(reader(arrays, framework="tensorflow"), written(layers, "torch", "own")).open


def test_slots_follow_a_shifted_name():
    def side(*scopes):
        names = (
            f"{s}/{n}{slot}"
            for s in scopes
            for n in ("kernel", "bias")
            for slot in ("", "/Adam", "/Adam_1")
        )
        return reader(dict(zip(names, values, strict=True)), framework="tensorflow")

    values = [normal(*shape) for shape in ([(4, 4)] * 3 + [(4,)] * 3) * 2]
    assert not outcome(side("dense_1", "dense_2"), side("dense", "dense_1")).open


def test_the_pair_of_convolutions_converts_like_its_partner(tmp_path):
    names, objects = case("pair-conv-names"), case("pair-conv-objects")
    tk.convert(names.path, tmp_path / "objects", like=objects.path)
    report = tk.convert(objects.path, tmp_path / "names", like=names.path)
    assert not report.kept
    by_name, by_object = tk.load(names.path), tk.load(objects.path)
    for name, key in names.expected["counterparts"].items():
        if key is None:
            np.testing.assert_allclose(tk.open(tmp_path / "names").read(name), by_name[name], 1e-6)
        else:
            assert_same(tk.open(tmp_path / "names").read(name), by_name[name])
            assert_same(tk.open(tmp_path / "objects").read(key), by_object[key])


class TestFillRules:
    @pytest.fixture
    def sides(self):
        layers = squares("aux", "task")
        source = written(layers, "tf1", "own")
        layers[0].name, layers[1].name = "size", "colour"
        return source, written(layers, "safetensors", "own")

    def test_one_rule_settles_a_layer_and_then_its_rival(self, sides):
        report = outcome(*sides)
        assert len(report.open) == 4
        value = next(each for each in report.candidates["size.weight"] if "aux" in each)
        assert not outcome(*sides, rules=tk.Fill("size.weight", value)).open

    @pytest.mark.parametrize(
        ("target", "value", "match"),
        [
            ("sise.bias", "'tower_0/aux/bias'", "nearest: 'size.bias'"),
            ("size.bias", "tower_0/aux/bias", "in quotes"),
            ("size.bias", "'tower_0/aux/kernel'", r"is float32 \(4,\)"),
            ("size.bias", "__import__('os').getpid()", "neither a dtype"),
            ("size.bias", "transpose(3)", "wrong arguments"),
            ("size.bias", "'tower_0/aux/bias'[0:9]", "outside"),
            ("size.bias", "[1, 2]", "not a tensor"),
        ],
    )
    def test_a_wrong_one_is_refused(self, sides, target, value, match):
        with pytest.raises(tk.RuleError, match=match):
            outcome(*sides, rules=tk.Fill(target, value))

    def test_any_key_survives_the_file(self):
        arrays = {key: normal(2) for key in ["a'\"\\{}", "b\n\x1b\x7f", "é😀"]}
        text = outcome(reader(arrays), reader(arrays)).to_toml()
        assert [rule["target"] for rule in tomllib.loads(text)["rule"]] == list(arrays)
        assert not outcome(
            reader(arrays), reader(arrays), rules=parse_rules(text.encode(), "r")
        ).open


@pytest.mark.parametrize("case", corpus_cases("migrations"))
def test_a_migration_of_the_corpus(case, tmp_path):
    expected = case.expected
    source, like = (case.folder / expected[name] for name in ("source", "template"))
    report = tk.infer_mapping(source, like)
    assert set(report.open) == set(expected["undecidable"])
    assert all(map(report.candidates.get, report.open))
    out = tmp_path / expected["output"]
    if report.open:
        with pytest.raises(tk.MismatchError, match="fill"):
            tk.convert(source, out, like=like)
        assert snapshot(tmp_path) == {}
    assert tk.convert(source, out, like=like, partial=True).format == expected["output_format"]
    result, blank = tk.load(out), tk.load(like)
    for key, answer in expected["tensors"].items():
        assert digest(result[key]) == (
            digest(blank[key]) if key in report.open else answer["sha256"]
        )
    for each in expected.get("sums", ()):
        assert digest(sum(result[key] for key in each["keys"])) == each["sha256"]

    tk.convert(source, tmp_path / "native")
    assert tk.infer_mapping(tmp_path / "native", like).matches == report.matches
    (tmp_path / "rules.toml").write_text(report.to_toml())
    again = tk.infer_mapping(source, like, rules=tmp_path / "rules.toml")
    assert {k: m.transform for k, m in again.matches.items()} == {
        k: m.transform for k, m in report.matches.items()
    }
    assert all(match.reason.startswith("rule") for match in again.matches.values())
    for key, values in report.candidates.items():
        settled = set()
        for value in values:
            tk.convert(
                source, out, like=like, rules=tk.Fill(key, value), partial=True, overwrite=True
            )
            settled.add(digest(tk.load(out)[key]))
        assert expected["tensors"][key]["sha256"] in settled


def test_the_command_explains_and_writes_rules(tmp_path):
    tk.save(tmp_path / "a", {"dense": {"kernel": normal(3, 2), "bias": normal(2)}, "spare": 1})
    tk.save(tmp_path / "b", {"fc.weight": normal(2, 3), "fc.bias": normal(2), "new": normal(7)})
    command = ("-m", "tensorkeep", "map", "a", "--like", "b", "--out", "r.toml")
    done = run_python(*command, cwd=tmp_path)
    assert done.returncode == 1
    assert "fc.weight  <-  transpose('dense/kernel', [1, 0])  (" in done.stdout
    assert "OPEN: 'new' has no source" in done.stdout
    assert json.loads(run_python(*command, "--json", cwd=tmp_path).stdout)["unused"] == ["spare"]
    with (tmp_path / "r.toml").open("a") as file:
        file.write('[[rule]]\nop = "fill"\ntarget = "new"\nvalue = "template"\n')
    assert "--overwrite" in run_python(*command, cwd=tmp_path).stderr
    report = tk.convert(
        tmp_path / "a", tmp_path / "c", like=tmp_path / "b", rules=tmp_path / "r.toml"
    )
    assert list(report.kept) == ["new"]


def test_keras_models_made_in_different_orders_run_in_the_same_one():
    layers = squares("dense_2", "dense", "dense_1")
    source = written(layers, "keras2", "own")
    assert not outcome(source, written(layers, "keras3", "automatic")).open
    assert not outcome(source, written(layers, "torch", "numbered")).matches


def test_a_matrix_with_no_role_is_not_taken_for_its_mirror_image():
    up, down = normal(4, 9), normal(9, 4)
    answer = reader({"fc1/kernel": up, "fc2/kernel": down}, framework="tensorflow")
    assert not outcome(reader({"first": up, "second": down}), answer).matches
    assert not outcome(reader({"first": up}), reader({"fc.weight": up.T})).open


def test_the_keys_of_keras_3_are_known_in_a_graph_too(tmp_path):
    path = case("keras3-sharded").path
    tk.convert(path, tmp_path / "objects", keys="objects")
    tk.convert(tmp_path / "objects", tmp_path / "back", like=path)
    assert_same(tk.load(tmp_path / "back"), tk.load(path))


def test_a_norm_goes_with_its_convolution():
    def block(window):
        return model(("conv", (window, window, 4, 4), f"c{window}"), ("batch", (4,), f"n{window}"))

    shortcut, main = block(1), block(3)
    source = written(shortcut + main, "keras2", "automatic")
    assert not outcome(source, written(main + shortcut, "torch", "listed")).open


def test_equal_keys_that_have_shifted_are_not_taken():
    layers = squares("fc1", "fc2", "fc3")
    source = written(layers, "torch", "own")
    layers[0].name, layers[1].name, layers[2].name = "fc_in", "fc1", "fc2"
    assert not outcome(source, written(layers, "torch", "own")).open


def test_equal_keys_that_lie_the_other_way_round_turn_the_square_ones_too():
    arrays = {"up.weight": normal(4, 8), "up.bias": normal(8), "mix.weight": normal(4, 4)}
    arrays["mix.bias"] = normal(4)
    turned = {key: value.T for key, value in arrays.items()}
    assert not outcome(reader(arrays), reader(turned)).open


def test_the_order_within_a_nested_model_of_keras_2_proves_nothing():
    layers = squares("stem", "neck")
    frozen_last = {f"body/{x.name}/{r}:0": v for x in layers[::-1] for r, v in x.values.items()}
    names = dict.fromkeys(frozen_last, "body")
    source = reader(frozen_last, framework="keras", order=tuple(names), layer_names=names)
    assert not outcome(source, written(layers, "torch", "listed")).matches


def test_a_recurrent_layer_that_reads_a_flattened_map_is_open():
    conv, kernel, recurrent = normal(3, 3, 1, 4), normal(32, 20), normal(5, 20)
    source = {"conv/kernel": conv, "lstm/kernel": kernel, "lstm/recurrent_kernel": recurrent}
    answer = {"conv.weight": conv.transpose(3, 2, 0, 1), "rnn.weight_ih_l0": kernel.T}
    report = outcome(reader(source), reader(answer | {"rnn.weight_hh_l0": recurrent.T}))
    assert list(report.open) == ["rnn.weight_ih_l0"]

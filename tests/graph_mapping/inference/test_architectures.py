"""Real architectures: heads, fusions, stacks, computed weights and optional parts."""

import json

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
from tests.support import assert_same, corpus_cases, digest

HF, META = habit(DECODER, 0), habit(DECODER, 1)
META |= {part: f"layers.#.attention.w{part[0]}" for part in ("query", "key", "value", "output")}


def finished(source, answer, most=5):
    """Take for each question the offered rule that is right, until none is left. Return those."""
    rules = []
    while (report := outcome(source, answer, rules=rules)).open:
        for rule in report.questions[0].rules:
            mapped = plan_mapping(source, answer, rules=[*rules, tk.Fill(*rule)])
            keys = mapped.report.matches
            is_right = all(np.array_equal(mapped.reader.read(k), answer.read(k)) for k in keys)
            if is_right and len(keys) > len(report.matches):
                rules.append(tk.Fill(*rule))
                break
        else:
            pytest.fail(f"no rule on offer is right: {report.questions[0]}")
        assert len(rules) <= most
    return rules


@pytest.mark.parametrize("case", corpus_cases("architectures"))
@pytest.mark.slow
def test_an_architecture_of_the_corpus(case, tmp_path):
    expected, out = case.expected, tmp_path / case.expected["output"]
    source, like = (case.folder / expected[name] for name in ("source", "template"))

    def wrong(rules):
        report = tk.convert(source, out, like=like, rules=rules, partial=True, overwrite=True)
        with tk.open(out) as result, tk.open(like) as blank:
            fresh = [key for key in expected["ignore"] if key.startswith("classifier")]
            answers = {key: each["sha256"] for key, each in expected["tensors"].items()}
            answers |= {key: digest(blank.read(key)) for key in (*report.kept, *fresh)}
            return [key for key, answer in answers.items() if digest(result.read(key)) != answer]

    report, rules = tk.infer_mapping(source, like), []
    assert set(report.open) - set(expected["ignore"]) == set(expected["undecidable"])
    assert not wrong([])
    assert not [each for each in report.warnings if "order" in each]
    while report.open and len(rules) < 2:
        offered = (tk.Fill(*rule) for rule in report.questions[0].rules)
        rules.append(next(rule for rule in offered if not wrong([*rules, rule])))
        report = tk.infer_mapping(source, like, rules=rules)
    assert not report.open
    assert not report.kept.keys() & expected["tensors"].keys()
    (tmp_path / "rules.toml").write_text(report.to_toml())
    assert not wrong(tmp_path / "rules.toml")


class TestEvidence:
    def test_a_shared_word_with_another_beside_it_proves_nothing(self):
        layers = decoder()
        names = META | {"norm 2": "layers.#.oak"}, HF | {"norm 1": "model.layers.#.elm"}
        for side in names:
            side |= {part: HF[part] for part in ("query", "key", "value", "output")}
        report = outcome(*(safetensors_file(spelled(layers, each)) for each in names))
        assert [question.pattern for question in report.questions] == [
            "model.layers.*.elm.weight",
            "model.layers.*.post_attention_layernorm.weight",
        ]

    def test_the_order_of_definition_alone_is_a_guess(self):
        a, b = normal(4, 4), normal(4, 4)
        source = torch_file({"oak.weight": a, "elm.weight": b})
        assert not outcome(source, torch_file({"fir.weight": b, "yew.weight": a})).matches

    def test_an_order_that_nothing_bears_out_is_named_in_a_warning(self):
        a, b = normal(4, 4), normal(4, 4)
        source = reader({"dense/kernel": a.T, "dense_1/kernel": b.T}, framework="tensorflow")
        (warning,) = outcome(source, torch_file({"fir.weight": a, "yew.weight": b})).warnings
        assert "order pairs 'dense/kernel' to 'fir.weight'" in warning

    @pytest.mark.parametrize("stages", [1, 3])
    def test_a_shortcut_goes_where_the_blocks_that_shapes_decide_show(self, stages):
        layers = residual(stages)
        early = sorted(
            layers, key=lambda p: (p[0] == "head", *p[1:], p[0] != "stem", p[0] != "shortcut")
        )
        counted = {
            f"params/Conv_{n}/kernel": layers[place]["weight"].transpose(2, 3, 1, 0)
            for n, place in enumerate(early[:-1])
        }
        answer = spelled({place: layers[place] for place in early[:-1]}, habit(RESIDUAL, 0))
        answer = {key: answer[key] for key in spelled(layers, habit(RESIDUAL, 0)) if key in answer}
        report = outcome(reader(counted, framework="jax"), torch_file(answer))
        assert ("layer0.0.conv3.weight" in report.open) == bool(report.open) == (stages == 1)

    def test_one_unknown_layer_withdraws_no_other_pair(self):
        layers = decoder()
        source = spelled(layers, habit(DECODER, 4)) | {"probe.weight": normal(8, 8)}
        answer = spelled(layers, HF) | {"value_head.weight": normal(1, 8)}
        report = outcome(safetensors_file(source), safetensors_file(answer))
        assert list(report.open) == ["value_head.weight"]

    @pytest.mark.parametrize("renamed", [False, True])
    @pytest.mark.parametrize("extra", ["bias", "weight_scale", "lora_A.default.weight"])
    def test_a_tensor_left_over_puts_its_layer_in_doubt(self, extra, renamed):
        arrays = {"up.weight": normal(6, 4), "down.weight": normal(4, 6)}
        spare = {"bias": normal(6), "weight_scale": normal(), "lora_A.default.weight": normal(2, 4)}
        source = torch_file(arrays | {f"up.{extra}": spare[extra]})
        answer = torch_file({f"{'net.' * renamed}{key}": value for key, value in arrays.items()})
        (why,) = outcome(source, answer).open.values()
        assert f"also holds 'up.{extra}'" in why
        assert not outcome(source, answer, rules=tk.Drop(f"up.{extra}")).open

    def test_a_layer_does_not_cross_into_another_block(self):
        arrays = spelled(decoder(), HF)
        source = {k: v for k, v in arrays.items() if "1.mlp.down" not in k}
        answer = {k: v for k, v in arrays.items() if "2.mlp.down" not in k}
        assert len(outcome(torch_file(source), torch_file(answer)).open) == 1


def halves(rows, size):
    """Reorder as transformers' conversion of Meta's weights does."""
    return rows.reshape(-1, size // 2, 2, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


class TestHeads:
    @pytest.fixture
    def llamas(self):
        layers = decoder()
        turned = {
            place: {"weight": halves(found["weight"], 4)} if place[0] in ("query", "key") else found
            for place, found in layers.items()
        }
        return spelled(layers, META), spelled(turned, HF)

    @pytest.fixture
    def files(self, llamas, tmp_path):
        for name, arrays in zip(("meta", "hf"), llamas, strict=True):
            tk.save(tmp_path / name / "model.safetensors", arrays)
        return tmp_path / "meta", tmp_path / "hf"

    @pytest.mark.parametrize("way", [1, -1])
    def test_one_rule_settles_rotary_rows(self, llamas, way):
        source, answer = map(torch_file, llamas[::way])
        assert len(outcome(source, answer).open) == 6
        assert len(finished(source, answer)) == 1

    @pytest.mark.parametrize("way", [1, -1])
    @pytest.mark.parametrize(
        ("where", "text"),
        [
            ("meta/params.json", b'{"dim": 8, "n_heads": 2}'),
            ("hf/config.json", b'\xef\xbb\xbf{"num_attention_heads": 2,\r\n"head_dim": null}'),
            ("hf/config.json", '{"head_dim": 4}'.encode("utf-16")),
        ],
    )
    def test_a_file_beside_either_side_has_the_heads(self, llamas, files, where, text, way):
        (files[0].parent / where).write_bytes(text)
        source, like = files[::way]
        report = tk.convert(source, source.parent / "out.safetensors", like=like)
        assert_same(
            dict(sorted(tk.load(report.target).items())), dict(sorted(llamas[::way][1].items()))
        )
        assert "head by head" in report.warnings[0]

    @pytest.mark.parametrize(
        ("settings", "why"),
        [
            ({"num_attention_heads": 3}, "do not fit"),
            ({"num_attention_heads": 2, "hidden_size": 64}, "do not fit"),
            ({"num_attention_heads": 1}, "differs between"),
            ({"num_attention_heads": 2, "partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ],
    )
    def test_settings_that_do_not_fit_settle_nothing(self, files, settings, why):
        (files[0] / "params.json").write_text('{"n_heads": 2}')
        (files[1] / "config.json").write_text(json.dumps(settings))
        report = tk.infer_mapping(*files)
        assert [why in each for each in report.open.values()] == [True] * 6

    @pytest.mark.parametrize("text", ["{", "[2]", '{"n_heads": "2"}', '{"n_heads": 0}'])
    def test_a_file_without_a_count_is_passed_over(self, files, text):
        (files[0] / "params.json").write_text(text)
        assert "readable config.json or params.json" in str(tk.infer_mapping(*files))

    def test_settings_that_name_different_models_are_warned_of(self, files):
        for folder, name in zip(files, ("oak", "elm"), strict=True):
            (folder / "config.json").write_text(json.dumps({"model_type": name}))
        assert "different models, 'oak' and 'elm'" in tk.infer_mapping(*files).warnings[0]

    def test_renaming_the_rotated_layers_does_not_hide_them(self, llamas):
        rule = tk.Rename("layers.*.attention.wq", "model.layers.*.self_attn.q_proj")
        assert len(outcome(*map(torch_file, llamas), rules=rule).open) == 6

    @pytest.mark.parametrize("way", [1, -1])
    @pytest.mark.parametrize("groups", [4, 2])
    def test_one_rule_settles_a_projection_that_is_fused_by_group(self, groups, way):
        fused, apart = {}, {}
        for block in range(2):
            for role, rest in (("weight", (8,)), ("bias", ())):
                parts = {"q": normal(8, *rest), "k": normal(2 * groups, *rest)}
                parts["v"] = normal(2 * groups, *rest)
                by_group = np.concatenate([x.reshape(groups, -1, *rest) for x in parts.values()], 1)
                output = {f"h.{block}.attention.dense.{role}": normal(8, *rest)}
                fused[f"h.{block}.attention.query_key_value.{role}"] = by_group.reshape(-1, *rest)
                apart |= {f"h.{block}.attention.{n}_proj.{role}": x for n, x in parts.items()}
                fused, apart = fused | output, apart | output
        source, answer = map(safetensors_file, (fused, apart)[::way])
        assert len(outcome(source, answer).matches) == 4
        assert len(finished(source, answer)) == 1


@pytest.mark.parametrize("way", [1, -1])
class TestFusionsAndStacks:
    @pytest.mark.parametrize(
        ("name", "members"),
        [
            ("mlp.gate_up_proj", ["mlp.gate_proj", "mlp.up_proj"]),
            ("mlp.up_gate_proj", ["mlp.up_proj", "mlp.gate_proj"]),
            ("self_attn.kv", ["self_attn.k_proj", "self_attn.v_proj"]),
            ("self_attn.W_pack", ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
        ],
    )
    def test_a_fused_layer_is_cut_as_its_name_says(self, name, members, way):
        apart = spelled(decoder(), HF)
        fused = dict(apart)
        for scope in (f"model.layers.{n}" for n in range(3)):
            parts = [fused.pop(f"{scope}.{member}.weight") for member in members]
            fused[f"{scope}.{name}.weight"] = np.concatenate(parts)
        assert not outcome(*map(safetensors_file, (apart, fused)[::way])).open

    def test_any_name_that_lists_two_layers_is_a_fusion(self, way):
        apart = {"mu.weight": normal(3, 4), "logvar.weight": normal(3, 4)}
        fused = {"mu_logvar.weight": np.concatenate(list(apart.values()))}
        assert not outcome(*map(safetensors_file, (apart, fused)[::way])).open

    def test_the_parts_of_a_layer_of_unknown_name_are_offered(self, way):
        apart = spelled(decoder(), HF)
        fused = dict(apart)
        for scope in (f"model.layers.{n}.mlp" for n in range(3)):
            parts = [fused.pop(f"{scope}.{name}_proj.weight") for name in ("up", "gate")]
            fused[f"{scope}.oak.weight"] = np.concatenate(parts)
        assert 1 <= len(finished(*map(safetensors_file, (apart, fused)[::way]))) <= 2

    @pytest.mark.parametrize("outputs", [3, 4])
    def test_flaxs_transposed_convolution_is_offered_flipped(self, outputs, way):
        kernel = normal(2, 2, 4, outputs)
        flax = reader({"params/ConvTranspose_0/kernel": kernel}, framework="jax")
        torch = torch_file({"up.weight": kernel[::-1, ::-1].transpose(2, 3, 0, 1)})
        assert len(finished(*(flax, torch)[::way])) == 1

    @pytest.mark.parametrize("axis", [0, 1])
    def test_scanned_blocks(self, axis, way):
        shapes = {"wi/kernel": (4, 6), "wi/bias": (6,), "wo/kernel": (6, 4), "norm/scale": (4,)}
        blocks = [{name: normal(*shape) for name, shape in shapes.items()} for _ in range(11)]
        apart = {f"params/block_{n}/{k}": v for n, x in enumerate(blocks) for k, v in x.items()}
        stacked = {f"params/blocks/{k}": np.stack([x[k] for x in blocks], axis) for k in shapes}
        sides = (reader(each, framework="jax") for each in (apart, stacked)[::way])
        assert not outcome(*sides).open

    @pytest.mark.parametrize("inner", [6, 4, 2])
    @pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
    def test_stacked_experts_lie_either_way(self, axes, inner, way):
        gate, up, down = normal(3, inner, 4), normal(3, inner, 4), normal(3, 4, inner)
        apart = {
            f"moe.experts.{n}.{name}.weight": stack[n]
            for name, stack in (("w1", gate), ("w3", up), ("w2", down))
            for n in range(3)
        }
        stacked = {"gate_up_proj": np.concatenate([gate, up], 1), "down_proj": down}
        stacked = {f"moe.experts.{key}": value.transpose(axes) for key, value in stacked.items()}
        assert not outcome(*map(safetensors_file, (apart, stacked)[::way])).open


class TestComputedWeights:
    @pytest.fixture
    def kinds(self):
        v, g, mask = normal(4, 2, 3), normal(4, 1, 1), np.float32(normal(4, 2, 3) > 0)
        left, values, right = np.linalg.svd(v.reshape(4, 6))
        normed = g * v / np.sqrt((v**2).sum((1, 2), keepdims=True))
        new = "parametrizations.weight.original"
        return {
            "weight": ({"weight_g": g, "weight_v": v}, normed),
            "parametrized": ({f"{new}0": g, f"{new}1": v}, normed),
            "spectral": (
                {"weight_orig": v, "weight_u": left[:, 0], "weight_v": right[0]},
                v / values[0],
            ),
            "pruned": ({"weight_orig": v, "weight_mask": mask}, v * mask),
        }

    @staticmethod
    def layer(tensors, name="conv"):
        return {f"{name}.{key}": value for key, value in tensors.items()}

    @pytest.mark.parametrize("kind", ["weight", "parametrized", "spectral", "pruned"])
    @pytest.mark.parametrize("by_rule", [False, True])
    def test_the_plain_weight_is_computed(self, kinds, kind, by_rule, tmp_path):
        factors, weight = kinds[kind]
        tk.save(tmp_path / "a", self.layer(factors))
        tk.save(tmp_path / "t", {"conv.weight": 0 * weight})
        options = {"rules": tk.MergeWeights()} if by_rule else {"like": tmp_path / "t"}
        tk.convert(tmp_path / "a", tmp_path / "b", **options)
        ((key, value),) = tk.load(tmp_path / "b").items()
        assert key == "conv.weight"
        np.testing.assert_allclose(value, weight, rtol=1e-5)

    def test_factors_go_to_their_like_under_another_spelling(self, kinds):
        old, new = (self.layer(kinds[kind][0], kind) for kind in ("weight", "parametrized"))
        assert not outcome(torch_file(old), torch_file(new)).open

    def test_a_plain_weight_gives_factors_that_make_it(self, kinds):
        factors, weight = kinds["weight"]
        source, template = torch_file({"conv.weight": weight}), torch_file(self.layer(factors))
        g, v = map(plan_mapping(source, template).reader.read, self.layer(factors))
        np.testing.assert_allclose(g * v / np.sqrt((v**2).sum((1, 2), keepdims=True)), weight, 1e-5)


class TestOptionalParts:
    @pytest.fixture
    def block(self):
        norm = {
            f"bn.{role}": normal(4) for role in ("weight", "bias", "running_mean", "running_var")
        }
        return {"conv.weight": normal(4, 2, 3, 3), "conv.bias": normal(4), **norm}

    def test_a_bias_is_taken_off_the_next_norm_even_under_equal_keys(self, block):
        answer = dict(block)
        answer["bn.running_mean"] = block["bn.running_mean"] - answer.pop("conv.bias")
        assert not outcome(torch_file(block), torch_file(answer)).open

    @pytest.mark.parametrize(("key", "neutral"), [("conv.bias", 0), ("bn.weight", 1)])
    def test_a_part_that_is_customarily_left_out_does_nothing(self, block, key, neutral):
        answer = block | {key: np.full(4, neutral, "float32")}
        del block[key]
        assert not outcome(torch_file(block), torch_file(answer)).open

    def test_any_other_missing_bias_is_a_question(self):
        arrays = {"fc.weight": normal(3, 4)}
        report = outcome(torch_file(arrays), torch_file(arrays | {"fc.bias": normal(3)}))
        assert report.candidates == {"fc.bias": ("full([3], 0, 'float32')", "template")}

    @pytest.mark.parametrize(("low", "is_shift"), [(-1, True), (0.5, False)])
    def test_only_values_show_that_a_lone_vector_of_keras_3_is_a_shift(self, low, is_shift):
        lone, mean, variance = np.linspace(low, 1, 4, dtype="float32"), normal(4), normal(4)
        source = {
            f"layers/batch_normalization/vars/{n}": x for n, x in enumerate((lone, mean, variance))
        }
        answer = {"bn.weight": np.ones(4, "float32"), "bn.bias": lone}
        answer |= {"bn.running_mean": mean, "bn.running_var": variance}
        report = outcome(reader(source, framework="keras"), torch_file(answer))
        assert set(report.open) == (set() if is_shift else {"bn.weight", "bn.bias"})

    def test_masks_and_indices_are_bookkeeping(self):
        arrays = {"h.0.attn.proj.weight": normal(4, 4)}
        mask, index = np.tri(5, dtype="float32")[None, None], np.arange(9).reshape(3, 3)
        buffers = {"h.0.attn.bias": mask, "h.0.attn.relative_position_index": index}
        source = torch_file(arrays | {"h.0.attn.bias": mask[..., :3, :3]})
        report = outcome(source, torch_file(arrays | buffers))
        assert (set(report.kept), report.open) == (set(buffers), {})

    @pytest.mark.parametrize("are_equal", [True, False])
    def test_copies_of_a_table_are_one_only_if_their_values_are(self, are_equal):
        table = normal(9, 4)
        source = {"a/embeddings": table, "b/embeddings": table if are_equal else normal(9, 4)}
        report = outcome(reader(source, framework="tensorflow"), torch_file({"emb.weight": table}))
        assert bool(report.matches) == are_equal

    def test_a_tie_in_the_template_alone_is_warned_of(self):
        arrays = {"embed.weight": normal(9, 4), "head.weight": normal(9, 4)}
        (warning,) = outcome(torch_file(arrays), torch_file(arrays, ties=(tuple(arrays),))).warnings
        assert "ties 'embed.weight', 'head.weight'" in warning


class TestResizing:
    @pytest.mark.parametrize("rows", [7, 12])
    def test_one_rule_resizes_a_vocabulary_with_its_head_and_its_slots(self, rows, tmp_path):
        def model(count):
            shapes = {"tokens/embeddings": (count, 4), "mix/kernel": (4, 4)}
            shapes |= {"logits/kernel": (4, count), "logits/bias": (count,)}
            slots = ("", "/Adam", "/Adam_1")
            return {key + slot: normal(*shape) for key, shape in shapes.items() for slot in slots}

        old, blank, paths = model(9), model(rows), (tmp_path / "a.ckpt", tmp_path / "t.ckpt")
        tk.save(paths[0], old)
        tk.save(paths[1], blank)
        report = tk.convert(paths[0], tmp_path / "part", like=paths[1], partial=True)
        assert set(report.kept) == {key for key in old if "mix" not in key}
        (question, *_) = (q for q in tk.infer_mapping(*paths).questions if "tokens" in q.pattern)
        tk.convert(paths[0], tmp_path / "b", like=paths[1], rules=tk.Fill(*question.rules[0]))
        for key, value in tk.load(tmp_path / "b").items():
            shared = tuple(map(slice, np.minimum(value.shape, old[key].shape)))
            blank[key][shared] = old[key][shared]
            assert_same(value, blank[key])

    def test_a_position_table_may_be_cut_at_either_end(self):
        table = normal(1, 10, 4)
        source = torch_file({"pos_embed": table, "fc.weight": normal(4, 4)})
        answer = {"embed_positions.weight": table[0, 2:], "fc.weight": source.read("fc.weight")}
        assert len(finished(source, torch_file(answer))) == 1

    def test_a_head_of_another_size_keeps_the_templates_values(self):
        trunk = {"mix.weight": normal(4, 3), "mix.bias": normal(4)}
        old, new = (trunk | {"fc.weight": normal(n, 4), "fc.bias": normal(n)} for n in (5, 2))
        mapped = plan_mapping(torch_file(old), torch_file(new))
        mapped.refuse(partial=True)
        (question,) = mapped.report.questions
        report = outcome(torch_file(old), torch_file(new), rules=tk.Fill(*question.rules[0]))
        assert (set(report.kept), report.open) == ({"fc.weight", "fc.bias"}, {})

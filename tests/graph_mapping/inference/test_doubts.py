"""What puts a layer in doubt, and what does not."""

import json

import numpy as np
import pytest

import tensorkeep as tk
from tests.graph_mapping.architectures import (
    DECODER,
    decoder,
    habit,
    normal,
    safetensors_file,
    spelled,
    torch_file,
)
from tests.graph_mapping.habits import outcome, reader
from tests.graph_mapping.inference.test_architectures import finished


def in_flax(arrays):
    return reader(
        {
            f"params/{key.removesuffix('.weight').replace('.', '/')}/kernel": value.transpose(
                *range(2, value.ndim), 1, 0
            )
            for key, value in arrays.items()
        },
        framework="jax",
    )


@pytest.mark.parametrize("file", [torch_file, safetensors_file])
def test_equal_keys_prove_nothing_in_stages_that_are_numbered_the_other_way(file):
    widths = [(2, 2), (2, 2), (2, 4), (4, 4)]
    stages = [
        [normal(outputs, inputs, 3, 3), normal(outputs, outputs, 3, 3)]
        for outputs, inputs in widths
    ]

    def side(found):
        return file(
            {
                f"up.{n}.conv{m}.weight": x
                for n, stage in enumerate(found)
                for m, x in enumerate(stage)
            }
        )

    assert len(outcome(side(stages), side(stages[::-1])).matches) >= 3


def test_a_layer_with_no_source_in_many_blocks_withdraws_no_other_pair():
    layers = decoder()
    extra = {f"model.layers.{n % 3}.probes.{n}.weight": normal(5, 8) for n in range(60)}
    source, answer = spelled(layers, habit(DECODER, 4)), spelled(layers, habit(DECODER, 0)) | extra
    assert set(outcome(safetensors_file(source), safetensors_file(answer)).open) == set(extra)


@pytest.mark.parametrize("attends", [True, False])
def test_the_width_of_an_attention_is_no_flattened_map(attends):
    first = "attn.q_proj" if attends else "hidden"
    arrays = {"stem.weight": normal(5, 1, 3), "project.weight": normal(12, 5)}
    arrays |= {"conv.weight": normal(4, 3, 3), f"block.{first}.weight": normal(7, 12)}
    assert bool(outcome(in_flax(arrays), torch_file(arrays)).open) != attends


@pytest.mark.parametrize("scope", ["feature_extractor", "decoder"])
def test_an_even_window_of_flax_may_be_transposed_only_where_maps_grow(scope):
    arrays = {f"{scope}.conv.weight": normal(4, 4, 2)}
    assert bool(outcome(in_flax(arrays), torch_file(arrays)).open) == (scope == "decoder")


def test_tokens_need_not_lie_in_an_embedding():
    tokens, fc = normal(1, 4, 6), {"fc.weight": normal(3, 6)}
    source = torch_file({"embeddings.register_tokens": tokens} | fc)
    assert not outcome(source, torch_file({"reg_token": tokens} | fc)).open


def test_the_only_scalar_left_is_offered():
    scale, fc = normal(), normal(3, 6)
    source = torch_file({"logit_scale": scale, "fc.weight": fc})
    assert len(finished(source, torch_file({"temperature": scale, "out.weight": fc}))) == 1


def test_settings_may_show_that_equal_keys_are_fused_otherwise(tmp_path):
    fused = normal(24, 8)
    by_head = fused.reshape(3, 2, 4, 8).swapaxes(0, 1).reshape(24, 8)
    for name, kernel in (("old", fused), ("new", by_head)):
        tk.save(tmp_path / name / "model.safetensors", {f"{name}.attn.c_attn.weight": kernel})
    (tmp_path / "new/config.json").write_text(json.dumps({"multi_query": False, "n_head": 2}))
    (question,) = tk.infer_mapping(tmp_path / "old", tmp_path / "new").questions
    rule = tk.Fill(*question.rules[0])
    tk.convert(tmp_path / "old", tmp_path / "out", like=tmp_path / "new", rules=rule)
    assert np.array_equal(tk.load(tmp_path / "out")["new.attn.c_attn.weight"], by_head)


def test_rules_are_offered_for_a_nameless_stack_of_fused_experts():
    shapes = {"gate": (5, 8), "up": (5, 8), "down": (8, 5)}
    experts = [{name: normal(*shape) for name, shape in shapes.items()} for _ in range(3)]
    source = {
        f"experts.{n}.{name}_proj.weight": value
        for n, expert in enumerate(experts)
        for name, value in expert.items()
    }
    answer = {
        "layers/bank/vars/0": np.stack([np.concatenate([x["gate"], x["up"]]).T for x in experts]),
        "layers/bank/vars/1": np.stack([x["down"].T for x in experts]),
    }
    assert len(finished(torch_file(source), reader(answer, framework="keras"))) == 2


@pytest.mark.parametrize("way", [1, -1])
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_a_dense_layer_on_patches_is_offered_for_a_convolution_in_either_order(axes, way):
    kernel, bias = normal(5, 3, 2, 2), normal(5)
    dense = {"patches.weight": kernel.transpose(axes).reshape(5, 12), "patches.bias": bias}
    sides = torch_file(dense), torch_file({"stem.weight": kernel, "stem.bias": bias})
    assert len(finished(*sides[::way])) == 1


def test_a_rule_that_joins_kernels_joins_their_biases():
    kernels, biases = [normal(4, 4) for _ in range(3)], [normal(4) for _ in range(3)]
    source = {f"attn.linears.{n}.weight": kernel for n, kernel in enumerate(kernels)}
    source |= {f"attn.linears.{n}.bias": bias for n, bias in enumerate(biases)}
    order = (1, 2, 0)
    answer = {"attn.qkv.weight": np.concatenate([kernels[n] for n in order])}
    answer["attn.qkv.bias"] = np.concatenate([biases[n] for n in order])
    keys = ", ".join(f"'attn.linears.{n}.weight'" for n in order)
    rule = tk.Fill("attn.qkv.weight", f"concatenate({keys}, axis=0)")
    assert not outcome(torch_file(source), torch_file(answer), rules=rule).open


def test_the_layers_of_a_list_follow_each_other_where_their_shapes_bear_that_out():
    widths = {"enter": 2, "down": 4, "low": 6, "deepest": 8, "back": 6, "rise": 4, "leave": 2}
    source, answer, inputs = {}, {}, 3
    for block, (name, width) in enumerate(widths.items()):
        for step, kernel in enumerate((normal(width, inputs, 3, 3), normal(width, width, 3, 3))):
            layer, norm = f"conv2d_{2 * block + step}", f"batch_normalization_{2 * block + step}"
            source[f"{layer}/kernel:0"] = kernel.transpose(2, 3, 1, 0)
            answer[f"{name}.{3 * step}.weight"] = kernel
            for old, new in (("moving_mean", "running_mean"), ("moving_variance", "running_var")):
                source[f"{norm}/{old}:0"] = answer[f"{name}.{3 * step + 1}.{new}"] = normal(width)
        inputs = width + 1
    source["conv2d_transpose/kernel:0"] = normal(2, 2, 4, 8)
    answer["up.weight"] = source["conv2d_transpose/kernel:0"].transpose(3, 2, 0, 1)
    assert not outcome(reader(source, framework="keras"), safetensors_file(answer)).open


def test_one_rule_is_offered_for_new_norms_among_the_layers_of_one_list():
    kernels = [normal(n + 4, n + 3, 3, 3) for n in range(7)]
    source = torch_file({f"features.{2 * n}.weight": each for n, each in enumerate(kernels)})
    new = {}
    for n, kernel in enumerate(kernels):
        new |= {f"features.{3 * n}.weight": kernel, f"features.{3 * n + 1}.weight": normal(n + 4)}
    (question,) = outcome(source, torch_file(new)).questions
    report = outcome(source, torch_file(new), rules=tk.Fill(*question.rules[0]))
    assert not report.open
    assert set(report.kept) == {f"features.{3 * n + 1}.weight" for n in range(7)}
    assert len(report.matches) == 7

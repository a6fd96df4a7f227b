"""What a merge refuses. tests/interop/test_hugging_face.py compares merges with peft's."""

import json

import numpy as np
import pytest

import tensorkeep as tk

RANDOM = np.random.default_rng(0)
WEIGHT, DOWN, UP = (RANDOM.normal(size=shape) for shape in ((6, 6), (2, 6), (6, 2)))
FACTORS = {"base_model.model.a.q.lora_A.weight": DOWN, "base_model.model.a.q.lora_B.weight": UP}


def merged(folder, base, tensors=FACTORS, encoding="utf-8", **config):
    tk.save(folder / "base", base)
    tk.save(folder / "adapter" / "adapter_model.safetensors", tensors)
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 3} | config
    (folder / "adapter" / "adapter_config.json").write_text(json.dumps(config), encoding)
    tk.convert(folder / "base", folder / "out", rules=tk.MergeLora(folder / "adapter"))
    return tk.load(folder / "out")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_model_inside_a_training_checkpoint_is_found(encoding, tmp_path, small_blocks):
    found = merged(tmp_path, {"model": {"a.q.weight": WEIGHT}, "step": 3}, encoding=encoding)
    np.testing.assert_allclose(found["model"]["a.q.weight"], WEIGHT + 1.5 * UP @ DOWN)
    assert found["step"] == 3


def test_a_square_layer_lies_as_its_neighbours_do_whatever_the_last_layer_said(tmp_path):
    base = {"a.q.weight": WEIGHT, "a.k.weight": np.ones((6, 9)), "a.k.bias": np.ones(9)}
    found = merged(tmp_path, base, fan_in_fan_out=False)
    np.testing.assert_allclose(found["a.q.weight"], WEIGHT + 1.5 * (UP @ DOWN).T)


@pytest.mark.parametrize(
    ("base", "changes", "match"),
    [
        ({"b.weight": WEIGHT}, {}, "no weights for the adapter's layers 'a.q'"),
        ({"a.q.weight": WEIGHT[:5]}, {}, r"'a.q.weight'.*\(5, 6\)"),
        ({"a.q.weight": WEIGHT.astype("int8")}, {}, "quantized"),
        ({n: {"a.q.weight": WEIGHT} for n in ("model", "ema")}, {}, "'model/', 'ema/'"),
        ({"a.q.weight": WEIGHT}, {"r": 4}, "rank is 4"),
        ({"a.q.weight": WEIGHT}, {"lora_alpha": None}, "lora_alpha"),
        ({"a.q.weight": WEIGHT}, {"rank_pattern": {"(": 1}}, "rank_pattern"),
        ({"a.q.weight": WEIGHT}, {"some_later_option": True}, "some_later_option"),
        ({"a.q.weight": WEIGHT}, {"tensors": FACTORS | {"a.q.lora_E": UP}}, "lora_E"),
        ({"a.q.weight": WEIGHT}, {"tensors": FACTORS | {"head.weight": UP}}, "has no place"),
        ({"a.q.weight": WEIGHT}, {"tensors": dict([*FACTORS.items()][:1])}, "the factors"),
    ],
)
def test_what_does_not_fit_is_refused(base, changes, match, tmp_path):
    with pytest.raises(tk.RuleError, match=match):
        merged(tmp_path, base, **changes)
    assert not (tmp_path / "out").exists()


def test_weights_without_their_configuration_are_refused(tmp_path):
    tk.save(tmp_path / "a.npz", FACTORS)
    with pytest.raises(tk.RuleError, match=r"adapter_config\.json: this file is missing"):
        tk.convert(tmp_path / "a.npz", tmp_path / "out", rules=tk.MergeLora(tmp_path / "a.npz"))

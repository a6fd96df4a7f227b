"""Every command and rule takes a tensor for the same thing, and a pattern for the same tensors."""

import numpy as np
import pytest

import tensorkeep as tk
from tests.support import case

#: Keys by what they are. One that ends with () is a scalar, and all are float32.
TREES = {
    "torch": {
        "weights": "net/0.weight net/scale()",
        "slots": "o/state/0/exp_avg o/state/1/exp_avg()",
        "counters": "o/state/0/step() o/state/0/mu_product()",
        "settings": "o/param_groups/0/lr()",
        "others": "epoch() scheduler/base_lrs/0() scheduler/eta_min() scaler/scale()",
    },
    "lightning": {
        "weights": "state_dict/net.fc.weight state_dict/net.fc.bias",
        "averages": "state_dict/ema.module.fc.weight state_dict/ema.module.fc.bias",
        "slots": "optimizer_states/0/state/0/momentum_buffer",
        "others": "global_step() callbacks/ModelCheckpoint/best_model_score()",
    },
    "flat": {
        "weights": "model.ema.conv.weight model.fc.weight",
        "averages": "model_ema.ema.conv.weight model_ema.fc.weight",
        "slots": "optimizer.state.fc.weight.exp_avg_sq",
        "counters": "optimizer.state.fc.weight.step()",
    },
    "ema-pytorch": {
        "weights": "ema/online_model.fc.weight",
        "averages": "ema/ema_model.fc.weight",
        "slots": "opt/state/0/exp_avg",
    },
    "optax": {
        "weights": "params/mu/kernel",
        "averages": "ema_params/mu/kernel",
        "slots": "tx/inner_states/a/inner_state/0/mu/mu/kernel tx/1/sum_of_squares/mu/kernel",
        "counters": "tx/inner_states/a/inner_state/0/count()",
    },
    "tf1": {
        "weights": "d/w",
        "averages": "d/w/ExponentialMovingAverage",
        "slots": "d/w/Adam d/w/Adam_1 d/w/ProximalAdagrad d/w/AdagradDA d/w/AdagradDA_1",
        "counters": "beta1_power() beta2_power()",
        "others": "global_step() learning_rate()",
    },
}


def save(path, keys, start=1):
    """Give each key a value of its own that float16 cannot hold."""
    tensors = {
        key.removesuffix("()"): np.full(() if key.endswith("()") else 2, start + n + 1e-4, "f4")
        for n, key in enumerate(keys)
    }
    tk.save(path, tensors)
    return tensors


def converted(path, *rules):
    tk.convert(path, path.parent / "out", rules=rules, overwrite=True)
    with tk.open(path.parent / "out") as result:
        return {key: result.read(key) for key in result.tensors}


@pytest.mark.parametrize("name", TREES)
def test_every_command_agrees_on_what_a_tensor_is_for(tmp_path, name):
    a, b, tree = tmp_path / "1.safetensors", tmp_path / "2.safetensors", TREES[name]
    old, new = (save(path, " ".join(tree.values()).split(), n) for path, n in ((a, 1), (b, 51)))

    def keys(*kinds):
        return [key.removesuffix("()") for kind in kinds for key in tree.get(kind, "").split()]

    state, exact = keys("slots", "counters", "settings"), keys("counters", "settings", "others")
    shown = {"weights": keys("weights"), "averages": keys("averages"), "optimizer": state}
    for role, wanted in shown.items():
        assert set(tk.inspect(a, role=role).tensors) == set(wanted)
        assert set(tk.diff(a, b, role=role).changed) == set(wanted)
    assert converted(a, tk.StripOptimizer()).keys() == old.keys() - set(state)
    for key, value in converted(a, tk.Cast("float16")).items():
        assert value.tobytes() == old[key].astype("f4" if key in exact else "f2").tobytes(), key
    if averages := keys("averages"):
        result = converted(a, tk.UseEma())
        assert result.keys() == old.keys() - set(averages)
        for weight, average in zip(keys("weights"), averages, strict=True):
            assert result[weight].tolist() == old[average].tolist()
    tk.average([a, b], tmp_path / "mean.npz")
    mean = tk.load(tmp_path / "mean.npz")
    assert all(mean[key] == new[key] for key in keys("counters"))
    assert all(np.allclose(mean[key], old[key] + 25) for key in keys("weights", "slots"))


@pytest.mark.parametrize(
    "keys",
    [
        "encoder/mu/kernel encoder/nu/kernel attention/v/kernel attention/m/kernel",
        "layers/0/mu/kernel layers/0/trace/kernel layers/0/count/kernel",
        "model.2.m.0.cv1.weight model.2.v.weight",
        "opt.decoder.fc1.weight opt/decoder/fc1/kernel opt_proj.weight optical/kernel",
        "optimizer_head.weight net.optimizer.fc.weight params/optimizer/kernel",
        "state.0.weight rnn/state/kernel ssm.log_step ssm.step",
        "backbone.ema.conv.weight backbone.ema.gn.weight backbone.stem.conv.weight",
        "swa.q_proj.weight ema_gate.alpha head.weight vq.ema_w",
        "d/kernel d/Adam d/Momentum/kernel Adam/kernel exp_avg.weight",
        "lr/kernel lr.weight step.weight count/bias metric_head.weight logit_scale()",
    ],
)
def test_weights_whose_names_look_like_training_state_stay_weights(tmp_path, keys):
    tensors = save(path := tmp_path / "m.safetensors", keys.split())
    assert tk.inspect(path, role="weights").tensors.keys() == tensors.keys()
    assert {value.dtype.name for value in converted(path, tk.Cast("float16")).values()} == {
        "float16"
    }
    for rule in (tk.StripOptimizer(), tk.UseEma()):
        with pytest.raises(tk.RuleError, match="that it recognises"):
            converted(path, rule)


def test_a_counter_is_cast_only_by_name_even_after_a_rename(tmp_path):
    save(path := tmp_path / "m.npz", ["w", "o/state/0/step()", "o/state/0/exp_avg"])
    result = converted(path, tk.Rename("o/state/0/step", "n"), tk.Cast("float16"))
    assert [result[key].dtype for key in ("w", "n")] == ["float16", "float32"]
    assert converted(path, tk.Cast("float64", "*/step"))["o/state/0/step"].dtype == "float64"


KEYS = "enc.1.weight enc.1.bias enc.10.weight enc_2.weight top/enc.1.weight top/enc/kernel rest"


@pytest.mark.parametrize(
    ("pattern", "wanted"),
    [
        ("enc", "enc.1.weight enc.1.bias enc.10.weight"),
        ("enc.", "enc.1.weight enc.1.bias enc.10.weight"),
        ("enc.1", "enc.1.weight enc.1.bias"),
        ("enc.1.bias", "enc.1.bias"),
        ("top/enc", "top/enc.1.weight top/enc/kernel"),
        ("top/enc/", "top/enc/kernel"),
        ("top/enc.", "top/enc.1.weight"),
        ("*.1", "enc.1.weight enc.1.bias top/enc.1.weight"),
        ("enc.*.weight", "enc.1.weight enc.10.weight"),
        (r"re:\d\.b", "enc.1.bias"),
    ],
)
def test_a_pattern_means_the_same_in_every_command_and_rule(tmp_path, pattern, wanted):
    a, b, wanted = tmp_path / "a.npz", tmp_path / "b.npz", set(wanted.split())
    keys = save(a, KEYS.split()).keys()
    save(b, keys, 50)
    cast = converted(a, tk.Cast("float16", pattern))
    reshaped = converted(a, tk.Reshape(pattern, [2, 1]))
    found = {
        "inspect": tk.inspect(a, include=pattern).tensors.keys(),
        "inspect without": keys - tk.inspect(a, exclude=pattern).tensors.keys(),
        "diff": tk.diff(a, b, include=pattern).changed.keys(),
        "diff without": keys - tk.diff(a, b, exclude=pattern).changed.keys(),
        "select": converted(a, tk.Select(pattern)).keys(),
        "drop": keys - converted(a, tk.Drop(pattern)).keys(),
        "rename": keys - converted(a, tk.Rename(pattern, "x*" if "*" in pattern else "x")).keys(),
        "cast": {key for key in keys if cast[key].dtype == "float16"},
        "reshape": {key for key in keys if reshaped[key].ndim == 2},
    }
    assert found == dict.fromkeys(found, wanted)


def test_a_dotted_scope_can_be_the_root_and_be_split_and_joined(tmp_path):
    tensors = save(path := tmp_path / "a.npz", KEYS.split())
    assert set(converted(path, tk.Reroot("enc.1"))) == {"weight", "bias"}
    rules = tk.Select("enc.1"), tk.Split("enc", ["a", "b"]), tk.Concatenate(["b", "a"], "c")
    result = converted(path, *rules)
    assert result.keys() == {"c.1.weight", "c.1.bias"}
    assert result["c.1.bias"].tolist() == tensors["enc.1.bias"].tolist()


@pytest.mark.parametrize("pattern", ["model/layer_with_weights-2", "logits", "*/bias", "step"])
def test_a_pattern_means_the_same_in_an_object_graph(tmp_path, pattern):
    source = case("pair-mlp-objects").path
    shown = tk.inspect(source, include=pattern, role=["weights", "other"]).tensors.keys()
    tk.convert(source, tmp_path / "out", rules=[tk.Drop(pattern)])
    left = tk.inspect(tmp_path / "out", role=["weights", "other"]).tensors.keys()
    assert tk.inspect(source, role=["weights", "other"]).tensors.keys() - left == shown != set()

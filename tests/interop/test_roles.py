"""The frameworks say which tensors are weights, and what training does after a cast."""

import copy

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax
import pytest
import tensorflow as tf
import tf_keras
import torch
from torch.optim.swa_utils import AveragedModel

import tensorkeep as tk


def tensors_of(path):
    with tk.open(path) as checkpoint:
        return {key: checkpoint.read(key) for key in checkpoint.tensors}


def converted(path, *rules):
    tk.convert(path, target := path.parent / "out", rules=rules, overwrite=True)
    return target


def check(path, parameters):
    """The model has so many `parameters`, and no weight or slot is a scalar."""
    assert tk.inspect(path).parameters == parameters
    assert tk.inspect(path, role="optimizer").tensors
    stripped = tk.inspect(converted(path, tk.StripOptimizer()))
    assert stripped.parameters == parameters
    assert not [key for key, each in stripped.tensors.items() if each.role == "optimizer"]
    before, after = tensors_of(path), tensors_of(converted(path, tk.Cast("bfloat16")))
    for key, value in before.items():
        if value.dtype.kind == "f" and "metrics" not in key:
            wanted = value.astype("bfloat16") if value.shape else value
            assert after[key].tobytes() == wanted.tobytes(), key
    return stripped.tensors


def trained(model, optimizer):
    def loss():
        optimizer.zero_grad()
        (value := model(torch.ones(2, 3)).square().sum()).backward()
        return value

    for _ in range(2):
        optimizer.step(loss)


TORCH = {
    **{name: {} for name in ("ASGD", "Adadelta", "Adafactor", "Adagrad", "AdamW", "Adamax")},
    **{name: {} for name in ("LBFGS", "Muon", "NAdam", "RAdam", "Rprop")},
    "Adam": {"amsgrad": True, "lr": torch.tensor(1e-3)},
    "RMSprop": {"momentum": 0.9, "centered": True},
    "SGD": {"momentum": 0.9},
}


@pytest.mark.parametrize("name", TORCH)
def test_torch_optimizers(tmp_path, name):
    model = torch.nn.Linear(3, 2, bias=False)
    optimizer = getattr(torch.optim, name)(model.parameters(), **TORCH[name])
    trained(model, optimizer)
    torch.save({"net": model.state_dict(), "solver": optimizer.state_dict()}, tmp_path / "a.pt")
    assert set(check(tmp_path / "a.pt", 6)) == {"net/weight"}


def test_adam_counts_on_after_a_cast(tmp_path):
    model = torch.nn.Linear(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    trained(model, optimizer)
    for state in optimizer.state.values():
        state["step"].fill_(1001)
    tk.save(tmp_path / "a", optimizer.state_dict())
    cast = tk.load(converted(tmp_path / "a", tk.Cast("float16")))
    optimizer.load_state_dict(cast | {"state": jax.tree.map(torch.tensor, cast["state"])})
    trained(model, optimizer)
    assert [(s["step"].item(), s["step"].dtype) for s in optimizer.state.values()] == [
        (1003, torch.float32)
    ] * 2


def test_a_lightning_style_tree_gives_its_averaged_model(tmp_path):
    module = torch.nn.Module()
    module.net = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    module.ema = AveragedModel(module.net)
    optimizer = torch.optim.AdamW(module.net.parameters(), 0.1)
    for _ in range(2):
        trained(module.net, optimizer)
        module.ema.update_parameters(module.net)
    tree = {
        "global_step": 4,
        "state_dict": module.state_dict(),
        "optimizer_states": [optimizer.state_dict()],
        "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(0.1)}},
    }
    torch.save(tree, tmp_path / "last.ckpt")
    check(tmp_path / "last.ckpt", 16)
    path = converted(tmp_path / "last.ckpt", tk.UseEma(), tk.Reroot("state_dict/net"))
    tk.restore(path, fresh := copy.deepcopy(module.net))
    assert not torch.equal(fresh[0].weight, module.net[0].weight)
    torch.testing.assert_close(fresh.state_dict(), module.ema.module.state_dict(), rtol=0, atol=0)


OPTAX = {
    **{name: getattr(optax, name)(0.1) for name in ("adadelta", "adafactor", "adagrad", "adamw")},
    **{name: getattr(optax, name)(0.1) for name in ("amsgrad", "lion", "rprop")},
    "injected": optax.inject_hyperparams(optax.adam)(0.1),
    "accumulated": optax.MultiSteps(optax.adam(0.1), 2),
    "finite": optax.apply_if_finite(optax.adam(0.1), 3),
    "partitioned": optax.multi_transform({"a": optax.adam(0.1)}, {"mu": "a"}),
}
#: A model's layers could have the names of these, so only the name of the whole tells.
PLAIN_OPTAX = {"momentum": optax.sgd(0.1, 0.9), "rmsprop": optax.rmsprop(0.1)}


@pytest.mark.parametrize("name", OPTAX | PLAIN_OPTAX)
def test_optax_states(tmp_path, name):
    params = {"mu": {"kernel": jnp.ones((3, 2))}}
    state = (OPTAX | PLAIN_OPTAX)[name].init(params)
    tk.save(tmp_path / "a", {"net": params, "solver" if name in OPTAX else "opt_state": state})
    assert set(check(tmp_path / "a", 6)) == {"net/mu/kernel"}


def fitted(library, optimizer):
    model = library.Sequential([library.Input((3,)), library.layers.Dense(2)])
    model.compile(optimizer, "mse")
    for _ in range(2):
        model.train_on_batch(np.ones((2, 3)), np.ones((2, 2)))
    return model


KERAS = {
    "3-nadam": (keras, keras.optimizers.Nadam),
    "3-scaled": (keras, lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam())),
    "2-nadam": (tf_keras, tf_keras.optimizers.Nadam),
    "2-ftrl": (tf_keras, lambda: tf_keras.optimizers.legacy.Ftrl(beta=0.1)),
    "2-scaled": (
        tf_keras,
        lambda: tf_keras.mixed_precision.LossScaleOptimizer(tf_keras.optimizers.Adam()),
    ),
}


@pytest.mark.parametrize("name", KERAS)
@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
def test_keras_optimizers(tmp_path, name):
    library, make = KERAS[name]
    model = fitted(library, make())
    tf.train.Checkpoint(net=model, solver=model.optimizer).write(str(tmp_path / "objects"))
    model.save(tmp_path / "whole.h5")
    for file in ("objects", "whole.h5"):
        left = check(tmp_path / file, 8).values()
        numbers = [each for each in left if each.info.itemsize and "metrics" not in each.path]
        assert [each.role for each in numbers] == ["weights"] * 2


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_use_ema_gives_what_keras_finalizes(tmp_path, library):
    model = fitted(library, library.optimizers.Adam(0.1, use_ema=True))
    tf.train.Checkpoint(net=model, solver=model.optimizer).write(str(tmp_path / "a"))
    last = model.get_weights()
    model.optimizer.finalize_variable_values(model.trainable_variables)
    path = converted(tmp_path / "a", tk.UseEma())
    found = [tensors_of(path)[key].tolist() for key in tk.inspect(path, role="weights").tensors]
    assert sorted(map(str, found)) == sorted(str(each.tolist()) for each in model.get_weights())
    assert last[0].tolist() not in found


@pytest.mark.parametrize(
    "name", ["Adam", "Adadelta", "Adagrad", "AdagradDA", "Ftrl", "ProximalAdagrad", "RMSProp"]
)
def test_tensorflow_1_slots(tmp_path, name):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        w, step = v1.get_variable("d/w", [3]), v1.train.get_or_create_global_step()
        optimizer = getattr(v1.train, f"{name}Optimizer")(0.1, *[step] * (name == "AdagradDA"))
        optimizer.minimize(tf.reduce_sum(w * w), step)
        session.run(v1.global_variables_initializer())
        v1.train.Saver().save(session, str(tmp_path / "a"), write_meta_graph=False)
    assert set(check(tmp_path / "a", 3)) == {"d/w", "global_step"}

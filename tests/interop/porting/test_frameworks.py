"""Ports and comparisons between frameworks. A model is written out in each, as its users would."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
from flax import core, linen, nnx
from torch import nn

import tensorkeep as tk
from tests.interop.porting.models import IMAGES, Scrambled, assert_same, trained
from tests.support import run_python

X = np.random.default_rng(0).normal(size=(3, 6))
LAST = IMAGES.permute(0, 2, 3, 1).numpy()
EPSILON = 1e-5


# One model in six forms: a dense layer, a norm, a gated pair of square layers, dropout and a head.
def of_torch(epsilon=EPSILON):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.b, self.c, self.a, self.d = (nn.Linear(6, 6) for _ in range(4))
            self.norm, self.drop = nn.LayerNorm(6, epsilon), nn.Dropout()

        def forward(self, x):
            x = self.norm(self.a(x))
            return self.d(self.drop(self.b(x) * self.c(x).tanh()))

    return Model()


def of_keras(library, epsilon=EPSILON):
    layers = library.layers
    x = inputs = library.Input((6,))
    x = layers.LayerNormalization(epsilon=epsilon, name="norm")(layers.Dense(6)(x))
    x = layers.Multiply()([layers.Dense(6, "tanh")(x), layers.Dense(6)(x)])
    return library.Model(inputs, layers.Dense(6)(layers.Dropout(0.5)(x)))


class Affine(tf.Module):
    def __init__(self):
        self.p, self.q = tf.Variable(tf.zeros(6)), tf.Variable(tf.zeros((6, 6)))

    def __call__(self, x):
        return tf.nn.bias_add(tf.matmul(x, self.q, transpose_b=True), self.p)


class Norm(tf.Module):
    def __init__(self, epsilon):
        self.u, self.v, self.epsilon = tf.Variable(tf.ones(6)), tf.Variable(tf.ones(6)), epsilon

    def __call__(self, x):
        mean, variance = tf.nn.moments(x, [-1], keepdims=True)
        return tf.nn.batch_normalization(x, mean, variance, self.u, self.v, self.epsilon)


class Module(tf.Module):
    def __init__(self, epsilon=EPSILON):
        self.steps, self.norm = [Affine() for _ in range(4)], Norm(epsilon)

    @tf.function
    def __call__(self, x):
        x = self.norm(self.steps[3](x))
        return self.steps[0](self.steps[2](x) * tf.tanh(self.steps[1](x)))


class Linen(linen.Module):
    epsilon: float = EPSILON

    def setup(self):
        self.w, self.x, self.y, self.z = (linen.Dense(6) for _ in range(4))
        self.norm = linen.LayerNorm(self.epsilon, use_fast_variance=False)

    def __call__(self, x):
        x = self.norm(self.z(x))
        return self.w(self.x(x) * jnp.tanh(self.y(x)))


def of_linen(epsilon=EPSILON):
    return Linen(epsilon), Linen().init(jax.random.key(0), X)


class Nnx(nnx.Module):
    def __init__(self, epsilon=EPSILON):
        rngs = nnx.Rngs(0)
        self.layers = nnx.List([nnx.Linear(6, 6, rngs=rngs) for _ in range(4)])
        self.norm = nnx.LayerNorm(6, epsilon=epsilon, use_fast_variance=False, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        x = self.norm(self.layers[2](x))
        return self.layers[1](self.drop(jnp.tanh(self.layers[3](x)) * self.layers[0](x)))


MAKERS = {
    "torch": of_torch,
    "keras 3": partial(of_keras, keras),
    "keras 2": partial(of_keras, tf_keras),
    "tf.Module": Module,
    "linen": of_linen,
    "nnx": Nnx,
}


def filled(model, seed=0):
    def values(like):
        return rng.normal(0.1, 0.5, like.shape).astype("float32")

    rng = np.random.default_rng(seed)
    if isinstance(model, tuple):
        model[1].update(jax.tree.map(values, model[1]))
    elif isinstance(model, nnx.Module):
        nnx.update(model, jax.tree.map(lambda x: jnp.array(values(x)), nnx.state(model, nnx.Param)))
    elif isinstance(model, nn.Module):
        trained(model, seed)
    else:
        for each in getattr(model, "weights", None) or model.variables:
            each.assign(np.abs(values(each)) if "variance" in each.name else values(each))
    return model


def run(model, x):
    """Run a model in its framework's own way."""
    x = np.float32(x)
    if isinstance(model, tuple):
        return np.asarray(model[0].apply(model[1], x))
    if isinstance(model, nn.Module):
        return model.eval()(torch.tensor(x)).detach().numpy()
    if isinstance(model, nnx.Module):
        (model := nnx.clone(model)).eval()
    return np.asarray(model(x))


@pytest.mark.parametrize(("ours", "theirs"), list(itertools.product(MAKERS, repeat=2)))
def test_any_pair_of_frameworks(ours, theirs, tmp_path):
    old, new = filled(MAKERS[ours]()), MAKERS[theirs]()
    report = tk.port(old, new, (X,))
    assert not report.unproved
    np.testing.assert_allclose(run(new, 2 * X[::-1]), run(old, 2 * X[::-1]), atol=2e-5)
    # The rules carry other weights over, with no pass.
    (tmp_path / "rules.toml").write_text(report.to_toml())
    for name, model in (("old", filled(old, 1)), ("template", new)):
        tk.save(tmp_path / name, model[1] if isinstance(model, tuple) else model)
    tk.convert(
        tmp_path / "old",
        out := tmp_path / "out",
        like=tmp_path / "template",
        rules=tmp_path / "rules.toml",
    )
    tk.restore(out, new, check=((X,), run(old, X)))
    np.testing.assert_allclose(run(new, -X), run(old, -X), atol=2e-5)


@pytest.mark.parametrize("name", MAKERS)
def test_a_wrong_epsilon_is_located_in_each_framework_from_a_trace(name, tmp_path):
    tk.trace(filled(MAKERS[name]()), (X,), tmp_path / "trace")
    new = filled(MAKERS[name](epsilon=1e-3))
    report = tk.compare(tmp_path / "trace", new)
    assert (report.first_difference, report.cause) == ("norm", "epsilon")
    assert "is 0.001, and the old model's is 1e-05" in report.explanation
    before = run(new := filled(new, 1), X)
    with pytest.raises(tk.MismatchError, match="from 'norm' on"):
        tk.port(tmp_path / "trace", new)
    with pytest.raises(tk.MismatchError, match="fails the check"):
        tk.restore(tmp_path / "trace", new, partial=True, check=(X, before + 1))
    assert np.array_equal(run(new, X), before)
    tk.port(tmp_path / "trace", other := of_torch())
    np.testing.assert_allclose(run(other, X), run(filled(MAKERS[name]()), X), atol=2e-5)


def keras_cnn(library, padding="same", activation="relu"):
    layers = library.layers
    x = inputs = library.Input((16, 16, 3))
    x = layers.Conv2D(4, 3, 2, padding, activation=activation, name="kq")(x)
    x = layers.BatchNormalization(epsilon=EPSILON, name="zt")(layers.Conv2D(4, 3, name="ab")(x))
    x = layers.Dense(8, "relu", name="mm")(layers.Flatten()(x))
    heads = [layers.Dense(3, name=b)(layers.Dense(8, "relu", name=a)(x)) for a, b in ("yc", "dx")]
    return library.Model(inputs, heads)


class TorchCnn(Scrambled):
    def __init__(self, seed, padding=(0, 1, 0, 1)):
        convs = {"kq": nn.Conv2d(3, 4, 3, 2), "ab": nn.Conv2d(4, 4, 3, bias=False)}
        sizes = {"mm": (144, 8), "y": (8, 8), "c": (8, 3), "d": (8, 8), "x": (8, 3)}
        dense = {role: nn.Linear(*each) for role, each in sizes.items()}
        super().__init__(seed, zt=nn.BatchNorm2d(4), **convs, **dense)
        self.padding = padding

    def forward(self, x):
        x = self["zt"](self["ab"](self["kq"](nn.functional.pad(x, self.padding)).relu()))
        x = self["mm"](x.flatten(1)).relu()
        second = self["x"](self["d"](x).relu())
        return self["c"](self["y"](x).relu()), second


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_a_keras_cnn_with_a_flatten_and_twin_heads_into_torch(library):
    old, new = filled(keras_cnn(library)), TorchCnn(3)
    tk.port(old, new, (LAST,), new_example=(IMAGES,))
    weights = {x.name: [*map(torch.tensor, x.get_weights())] for x in old.layers if x.weights}
    expected = {f"{k}.bias": x[1] for k, x in weights.items() if k != "ab"}
    expected |= {f"{k}.weight": weights[k][0].T for k in "ycdx"}
    expected |= {f"{k}.weight": weights[k][0].permute(3, 2, 0, 1) for k in ("kq", "ab")}
    expected["mm.weight"] = weights["mm"][0].reshape(6, 6, 4, 8).permute(3, 2, 0, 1).flatten(1)
    scale, _, mean, variance = weights["zt"]
    expected |= {"zt.weight": scale, "zt.running_mean": mean - weights["ab"][1]}
    expected |= {"zt.running_var": variance, "zt.num_batches_tracked": torch.tensor(0)}
    assert_same(new.by_role(), expected)


def test_padding_and_activations_are_located_across_frameworks():
    old, new = filled(keras_cnn(keras)), TorchCnn(3)
    tk.port(old, new, LAST, new_example=IMAGES)
    new.padding = (1, 0, 1, 0)
    report = tk.compare(old, new, LAST, new_example=IMAGES)
    assert (report.first_difference, report.cause) == (new.names["kq"], "padding")
    new.padding = (0, 1, 0, 1)
    report = tk.compare(new, filled(keras_cnn(keras, activation="elu")), IMAGES, new_example=LAST)
    assert (report.first_difference, report.cause) == ("kq", "activation")
    report = tk.compare(old, new, LAST, new_example=LAST.reshape(IMAGES.shape))
    assert (report.first_difference, report.cause) == (new.names["kq"], "channel order")


@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
@pytest.mark.parametrize("library", [keras, tf_keras])
def test_a_bidirectional_recurrent_layer_from_keras_and_back(library, kind):
    def model():
        layers = [
            library.layers.Bidirectional(getattr(library.layers, kind)(6, return_sequences=True))
            for _ in "12"
        ]
        return library.Sequential([library.Input((5, 6)), *layers])

    old, x = filled(model()), np.float32(X[:, None] * np.linspace(-1, 2, 5)[:, None] + 0.3)
    tk.port(old, new := getattr(nn, kind)(6, 6, 2, batch_first=True, bidirectional=True), (x,))
    order = [0, 1, 2, 3] if kind == "LSTM" else [1, 0, 2]
    for ours, start in zip(new.all_weights, range(0, 12, 3), strict=True):
        kernel, recurrent, bias = old.get_weights()[start : start + 3]
        expected = [kernel.T, recurrent.T, *(bias if kind == "GRU" else (bias, 0 * bias))]
        for found, each in zip(ours, expected, strict=True):
            assert np.array_equal(
                found.detach(), np.concatenate([np.split(each, len(order))[n] for n in order])
            )
    tk.port(new, again := model(), (x,))
    assert all(map(np.array_equal, again.get_weights(), old.get_weights()))


def test_a_bound_linen_module_and_a_method_are_models():
    old, (module, variables) = filled(of_torch()), of_linen()
    bound = module.bind(variables)
    bound(X)
    tk.port(old.forward, bound, {"x": X})
    for found in (bound(X), module.apply(variables, X)):
        np.testing.assert_allclose(found, run(old, X), atol=2e-5)
    assert tk.compare((core.freeze(variables), module.apply), old, X)
    with pytest.raises(tk.InvalidArgumentError, match="unfreeze"):
        tk.port(old, (module, core.freeze(variables)), X)
    with pytest.raises(tk.InvalidTypeError, match=r"\(module, variables\)"):
        tk.port(old, module, X)


def test_modes_and_random_state_of_keras_and_nnx_stay_as_they_were():
    class Sampling(keras.layers.Dropout):
        def call(self, x):
            return super().call(x, training=True)

    noisy = keras.Sequential([keras.Input((6,)), keras.layers.Dense(6), Sampling(0.5)])
    before, model = [each.numpy() for each in noisy.variables], Nnx()
    tf.random.set_seed(1)
    first = tf.random.normal([2])
    tf.random.set_seed(1)
    with pytest.raises(tk.InvalidArgumentError, match="new is not deterministic"):
        tk.compare(model, noisy, X)
    assert all(map(np.array_equal, [each.numpy() for each in noisy.variables], before))
    assert np.array_equal(tf.random.normal([2]), first)
    assert not tf.config.functions_run_eagerly()
    assert not model.drop.deterministic
    assert np.array_equal(model(X), Nnx()(X))


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_a_trained_keras_model_gives_its_weights_and_not_its_optimizer(library):
    old, new = filled(of_keras(library)), of_keras(library)
    for model in (old, new):
        model.compile("adam", "mse", metrics=["mae"])
    old.fit(X, X, verbose=0)
    tk.port(old, new, X)
    assert all(map(np.array_equal, new.get_weights(), old.get_weights()))
    assert int(new.optimizer.iterations.numpy()) == 0


def test_a_saved_model_goes_by_its_names(tmp_path):
    old = filled(Module())
    old(tf.constant(X, "float32"))
    tf.saved_model.save(old, str(tmp_path / "saved"))
    tk.port(tf.saved_model.load(str(tmp_path / "saved")), new := Module(), X)
    assert np.array_equal(run(new, -X), run(old, -X))


@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_keras_3_on_another_backend(backend, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", backend)
    code = """
import keras, numpy as np, torch, tensorkeep as tk
from tests.interop.porting.models import IMAGES, plain_cnn, trained
old, last, L = trained(plain_cnn()).eval(), IMAGES.permute(0, 2, 3, 1).numpy(), keras.layers
new = keras.Sequential([
    keras.Input((16, 16, 3)), L.Conv2D(6, 3, 1, "same"), L.BatchNormalization(epsilon=1e-5),
    L.ReLU(), L.Conv2D(6, 3, 1, "same", activation="gelu"), L.Conv2D(6, 3, 1, "same"),
    L.MaxPool2D(4), L.Flatten(), L.Dense(12), L.LayerNormalization(epsilon=1e-5, name="norm"),
    L.Dropout(0.5), L.Dense(4),
], name="net")
tk.port(old, new, IMAGES, new_example=last)
assert np.allclose(keras.ops.convert_to_numpy(new(-last)), old(-IMAGES).detach(), atol=1e-4)
new.get_layer("norm").epsilon = 1e-2
report = tk.compare(old, new, IMAGES, new_example=last)
print(keras.backend.backend(), report.first_difference, report.cause)
"""
    done = run_python("-c", code, timeout=None)  # CI gives these tests the lowest priority.
    assert done.stdout.split() == [backend, "net/norm", "epsilon"], done.stderr


def test_a_torch_gru_into_flax_whose_gates_have_one_bias_each():
    class Recurrent(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.RNN(linen.GRUCell(4, name="cell"))(x)

    old, x = trained(nn.GRU(4, 4, batch_first=True)), LAST[:, 0, :, :].reshape(2, -1, 4)[:, :5]
    tk.port(old, (Recurrent(), variables := Recurrent().init(jax.random.key(0), x)), (x,))
    inputs, hidden, first, second = (
        np.split(each.detach().numpy(), 3) for each in old.parameters()
    )
    expected = {}
    for n, gate in enumerate("rzn"):
        expected[f"i{gate}"] = {"kernel": inputs[n].T, "bias": first[n] + second[n] * (gate != "n")}
        expected[f"h{gate}"] = {"kernel": hidden[n].T}
    expected["hn"]["bias"] = second[2]
    jax.tree.map(np.testing.assert_array_equal, variables["params"]["cell"], expected)


@pytest.mark.parametrize("kind", ["h5", "weights", "checkpoint"])
def test_the_rules_fit_the_files_that_keras_2_writes_itself(kind, tmp_path):
    old, new = filled(keras_cnn(tf_keras)), TorchCnn(3)
    report = tk.port(old, new, LAST, new_example=IMAGES)
    (rules := tmp_path / "rules.toml").write_text(report.to_toml())
    path = str(tmp_path / ("later.h5" if kind == "h5" else "later"))
    filled(old, 1)
    tf.train.Checkpoint(model=old).write(path) if kind == "checkpoint" else old.save_weights(path)
    tk.restore(path, new, infer=True, rules=rules)
    for found, expected in zip(new.eval()(IMAGES), old(LAST), strict=True):
        np.testing.assert_allclose(found.detach(), expected, rtol=1e-4, atol=1e-3)

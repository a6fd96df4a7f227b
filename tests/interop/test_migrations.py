"""Converted weights give the same outputs, and the same training, in the real frameworks."""

import flax.linen as fnn
import jax
import keras
import numpy as np
import pytest
import safetensors.torch
import tensorflow as tf
import tf_keras
import torch
from torch import nn

import tensorkeep as tk

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.normal(size=(3, 8, 8, 4)).astype("float32")
TOKENS = RANDOM.integers(0, 6, (3, 5))
ROWS = RANDOM.normal(size=(8, 6)).astype("float32")
v1 = tf.compat.v1


def assert_close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), rtol=1e-5, atol=1e-5)


def randomised(model):
    """Keep the values positive where they might be variances."""
    if isinstance(model, nn.Module):
        for value in model.state_dict().values():
            if value.is_floating_point():
                value.uniform_(0.1, 0.5) if value.ndim == 1 else value.normal_(0, 0.3)
        return model.eval()
    shapes = [each.shape for each in model.get_weights()]
    model.set_weights([RANDOM.uniform(0.1 if len(s) == 1 else -0.5, 0.5, s) for s in shapes])
    return model


def keras_images(library):
    layers, inputs = library.layers, library.Input((8, 8, 4))
    x = layers.BatchNormalization(epsilon=1e-5)(layers.Conv2D(4, 3, use_bias=False)(inputs))
    x = layers.Conv2DTranspose(4, 2)(layers.SeparableConv2D(4, 3, depth_multiplier=2)(x))
    x = layers.BatchNormalization(epsilon=1e-5)(layers.Conv2D(4, 3, groups=2)(x))
    x = layers.Dense(4, activation="tanh")(layers.GlobalAveragePooling2D()(x))
    return library.Model(inputs, layers.Dense(4)(x))


class TorchImages(nn.Module):
    def __init__(self):
        super().__init__()
        self.maps = nn.Sequential(
            *(nn.Conv2d(4, 4, 3, bias=False), nn.BatchNorm2d(4)),
            *(nn.Conv2d(4, 8, 3, groups=4, bias=False), nn.Conv2d(8, 4, 1)),
            *(nn.ConvTranspose2d(4, 4, 2), nn.Conv2d(4, 4, 3, groups=2), nn.BatchNorm2d(4)),
        )
        self.squeeze, self.answer = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.answer(self.squeeze(self.maps(x.permute(0, 3, 1, 2)).mean((2, 3))).tanh())


def keras_text(library):
    layers, inputs = library.layers, library.Input((5,), dtype="int32")
    x = layers.Embedding(6, 6)(inputs)
    for _ in range(2):
        x = layers.Bidirectional(layers.LSTM(3, return_sequences=True))(x)
    x = layers.SimpleRNN(6, return_sequences=True)(layers.GRU(6, return_sequences=True)(x))
    for _ in range(2):
        x = layers.LayerNormalization(epsilon=1e-5)(x + layers.MultiHeadAttention(2, 3)(x, x))
        inner = layers.Dense(6, activation="relu")(x)
        x = layers.LayerNormalization(epsilon=1e-5)(x + layers.Dense(6)(inner))
    return library.Model(inputs, layers.Dense(6, use_bias=False)(x))


class TorchText(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(6, 6)
        self.first = nn.LSTM(6, 3, num_layers=2, bidirectional=True, batch_first=True)
        self.second, self.third = nn.GRU(6, 6, batch_first=True), nn.RNN(6, 6, batch_first=True)
        block = nn.TransformerEncoderLayer(6, 2, 6, dropout=0, batch_first=True)
        self.stack, self.last = nn.TransformerEncoder(block, 2), nn.Linear(6, 6, bias=False)

    def forward(self, x):
        return self.last(self.stack(self.third(self.second(self.first(self.embed(x))[0])[0])[0]))


MODELS = {"images": (keras_images, TorchImages, IMAGES), "text": (keras_text, TorchText, TOKENS)}


def run(model, x):
    with torch.no_grad():
        return model(torch.tensor(x)) if isinstance(model, nn.Module) else model(x)


def saved(model, path):
    if path.suffix == ".pt":
        torch.save(model.state_dict(), path)
    elif path.suffix == ".ckpt":
        tf.train.Checkpoint(model=model).write(path)
    else:
        (model.save_weights if "weights" in path.name else model.save)(str(path))
    return path


def built(name, library):
    make, module, _ = MODELS[name]
    return randomised(module() if library is torch else make(library))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("old", "source", "new", "template"),
    [
        (tf_keras, "a.ckpt", keras, "b.weights.h5"),
        (tf_keras, "a.h5", keras, "b.ckpt"),
        (tf_keras, "a.h5", torch, "b.pt"),
        (keras, "a.keras", torch, "b.pt"),
        (keras, "a.ckpt", tf_keras, "weights.h5"),
        (torch, "a.pt", keras, "b.weights.h5"),
        (torch, "a.pt", tf_keras, "b.ckpt"),
    ],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_outputs_are_equal(tmp_path, name, old, source, new, template):
    before, after, x = built(name, old), built(name, new), MODELS[name][2]
    out = tmp_path / f"out-{template.replace('.pt', '.safetensors')}"
    tk.convert(saved(before, tmp_path / source), out, like=saved(after, tmp_path / template))
    if new is torch:
        after.load_state_dict(safetensors.torch.load_file(out))
    elif out.suffix == ".ckpt":
        tf.train.Checkpoint(model=after).read(out).assert_consumed()
    else:
        after.load_weights(str(out))
    assert_close(run(after, x), run(before, x))


def test_a_live_model_takes_another_frameworks_file(tmp_path):
    before, after = built("text", keras), built("text", torch)
    path = saved(before, tmp_path / "a.keras")
    with pytest.raises(tk.MismatchError, match="infer=True"):
        tk.restore(path, after)
    tk.restore(path, after, infer=True)
    assert_close(run(after, TOKENS), run(before, TOKENS))


class FlaxText(fnn.Module):
    @fnn.compact
    def __call__(self, x):
        x = fnn.RNN(fnn.GRUCell(6))(fnn.RNN(fnn.LSTMCell(6))(fnn.Embed(6, 6)(x)))
        return fnn.Dense(6)(fnn.LayerNorm(1e-5)(fnn.MultiHeadDotProductAttention(2)(x)))


class LikeFlax(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.a, self.b = nn.Embedding(6, 6), nn.LSTM(6, 6), nn.GRU(6, 6)
        self.c, self.d, self.e = nn.MultiheadAttention(6, 2), nn.LayerNorm(6), nn.Linear(6, 6)

    def forward(self, x):
        x = self.b(self.a(self.embed(x.T))[0])[0]
        return self.e(self.d(self.c(x, x, x)[0])).transpose(0, 1)


def test_torch_to_flax_and_back(tmp_path):
    before, after = randomised(LikeFlax()), randomised(LikeFlax())
    blank = jax.eval_shape(FlaxText().init, jax.random.key(0), TOKENS)
    variables = tk.load(saved(before, tmp_path / "a.pt"), like=blank, infer=True)
    assert_close(FlaxText().apply(variables, TOKENS), run(before, TOKENS))
    tk.save(tmp_path / "flax", variables)
    tk.restore(tmp_path / "flax", after, infer=True)
    assert_close(run(after, TOKENS), run(before, TOKENS))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_cells_of_tensorflow_1(tmp_path):
    from tf_keras.src.layers.rnn import legacy_cells as cells

    with tf.Graph().as_default(), v1.Session() as session:
        stack = cells.MultiRNNCell([cells.LSTMCell(6), cells.LSTMCell(6), cells.GRUCell(6)])
        output, _ = v1.nn.dynamic_rnn(stack, tf.constant(ROWS[None]), dtype=tf.float32)
        for variable in v1.global_variables():
            variable.load(RANDOM.uniform(-0.5, 0.5, variable.shape), session)
        expected = session.run(output)
        v1.train.Saver().save(session, str(tmp_path / "a.ckpt"))
    layers = [keras.layers.LSTM(6, return_sequences=True) for _ in range(2)]
    last = keras.layers.GRU(6, reset_after=False, return_sequences=True)
    model = keras.Sequential([keras.Input((8, 6)), *layers, last])
    out = tmp_path / "out.weights.h5"
    tk.convert(tmp_path / "a.ckpt", out, like=saved(model, tmp_path / "b.weights.h5"))
    model.load_weights(out)
    assert_close(model(ROWS[None]), expected)


class KerasRun:
    """Three dense layers and their optimizer, in a file of some layout."""

    def __init__(self, library, optimizer, name):
        layers = [library.layers.Dense(6, activation="tanh") for _ in range(3)]
        self.model = randomised(library.Sequential([library.Input((6,)), *layers]))
        self.model.compile(optimizer, "mse")
        self.name = name
        self.train(1)

    def train(self, steps):
        for _ in range(steps):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((self.model(ROWS) - ROWS) ** 2)
            variables = self.model.trainable_variables
            pairs = zip(tape.gradient(loss, variables), variables, strict=True)
            self.model.optimizer.apply_gradients(pairs)
        return self.model.get_weights()

    def save(self, path):
        return saved(self.model, path)

    def load(self, path):
        if path.suffix == ".ckpt":
            tf.train.Checkpoint(model=self.model).read(path).assert_consumed()
        else:
            self.model.load_weights(path)


class SessionRun:
    name = "model.ckpt"

    def __init__(self, optimizer, *, counts=True, objects=False):
        with tf.Graph().as_default():
            x, self.weights = ROWS, []
            for scope in ("dense", "dense_1", "dense_2"):
                for name, shape in (("kernel", (6, 6)), ("bias", (6,))):
                    value = RANDOM.normal(0, 0.3, shape).astype("float32")
                    self.weights.append(v1.get_variable(f"{scope}/{name}", initializer=value))
                x = tf.tanh(x @ self.weights[-2] + self.weights[-1])
            step = v1.train.get_or_create_global_step() if counts else None
            self.update = optimizer.minimize(tf.reduce_mean((x - ROWS) ** 2), step)
            self.saver, self.session = v1.train.Saver(), v1.Session()
            if objects:
                self.saver = tf.train.Checkpoint(net=list(self.weights), optimizer=optimizer)
            self.session.run(v1.global_variables_initializer())

    def train(self, steps):
        for _ in range(steps):
            self.session.run(self.update)
        return self.session.run(self.weights)

    def save(self, path):
        with self.session.graph.as_default(), self.session.as_default():
            if isinstance(self.saver, tf.train.Checkpoint):
                return self.saver.write(str(path))
            return self.saver.save(self.session, str(path))

    def load(self, path):
        with self.session.graph.as_default():
            self.saver.restore(self.session, str(path))


def run_of(layout, kind):
    settings = {
        "Adam": {"epsilon": 1e-7},
        "SGD": {"momentum": 0.9},
        # TensorFlow 1 and Keras put epsilon in different places, so it is made negligible.
        "RMSprop": {"momentum": 0.5, "epsilon": 1e-20},
        "Adagrad": {} if layout.startswith("tf1") else {"epsilon": 1e-20},
        "Adadelta": {"rho": 0.9, "epsilon": 1e-2},
        "Ftrl": {},
    }[kind]
    if layout.startswith("tf1"):
        name = {"SGD": "Momentum", "RMSprop": "RMSProp"}.get(kind, kind)
        optimizer = getattr(v1.train, f"{name}Optimizer")(0.01, **settings)
        return SessionRun(optimizer, counts=layout == "tf1", objects=layout == "tf1-objects")
    library, module = {
        "legacy": (tf_keras, tf_keras.optimizers.legacy),
        "keras2": (tf_keras, tf_keras.optimizers),
        "keras3": (keras, keras.optimizers),
    }[layout.partition(".")[0]]
    return KerasRun(library, getattr(module, kind)(0.01, **settings), layout)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("old", "new", "kinds"),
    [
        ("tf1", "keras2.ckpt", "Adam SGD RMSprop"),
        ("tf1", "keras3.weights.h5", "Adam SGD"),
        ("tf1-uncounted", "keras3.ckpt", "Adam SGD RMSprop"),
        ("tf1-objects", "legacy.ckpt", "Adam SGD"),
        ("legacy.h5", "keras3.ckpt", "Adam RMSprop"),
        ("keras2.h5", "keras3.weights.h5", "Adam"),
        ("keras3.keras", "legacy.ckpt", "Adam SGD"),
        ("keras3.ckpt", "tf1", "Adam SGD RMSprop"),
        ("tf1", "keras3.weights.h5", "Adagrad Adadelta Ftrl"),
        ("legacy.h5", "keras2.ckpt", "Adagrad Adadelta Ftrl"),
        ("keras2.h5", "keras3.ckpt", "Adagrad Adadelta Ftrl"),
        ("keras3.keras", "tf1", "Adagrad Adadelta Ftrl"),
    ],
)
def test_training_goes_on_as_it_would_have(tmp_path, old, new, kinds):
    for kind in kinds.split():
        before, after = run_of(old, kind), run_of(new, kind)
        before.train(7)
        source = before.save(tmp_path / f"{kind}-old-{before.name}")
        out = tmp_path / f"{kind}-out-{after.name}"
        tk.convert(source, out, like=after.save(tmp_path / f"{kind}-new-{after.name}"))
        after.load(out)
        for actual, expected in zip(after.train(5), before.train(5), strict=True):
            assert_close(actual, expected)

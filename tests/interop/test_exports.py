"""Weights come back from frozen graphs, ONNX and TFLite files, and give the model's outputs."""

import warnings

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
import torch
from keras import layers
from onnx.reference import ReferenceEvaluator
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2
from torch import nn

import tensorkeep as tk

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def row(shape, *stack):
    return keras.Sequential([keras.Input(shape), *stack])


def cnn():
    """Two convolutions and two square dense layers are alike, so only the order tells them."""
    return row(
        (10, 8, 3),
        layers.Conv2D(4, 3, padding="same", activation="relu"),
        layers.Conv2D(4, 3, padding="same", activation="relu"),
        layers.Conv2D(4, 3, padding="same", activation="relu"),
        layers.MaxPooling2D(),
        layers.Flatten(),
        layers.Dense(6, activation="relu"),
        layers.Dense(6, activation="tanh"),
        layers.Dense(6),
    )


def separable():
    return row(
        (8, 8, 3),
        layers.Conv2D(3, 3, activation="relu"),
        layers.DepthwiseConv2D(3, depth_multiplier=2, activation="relu"),
        layers.Conv2D(6, 1, activation="tanh"),
        layers.Conv2DTranspose(6, 3, strides=2, activation="relu"),
        layers.GlobalAveragePooling2D(),
        layers.Dense(2),
    )


def one_dimensional():
    return row(
        (12, 3),
        layers.Conv1D(3, 3, activation="relu", name="fc"),
        layers.Conv1D(3, 3, activation="relu", name="fc_1"),
        layers.Flatten(),
        layers.Dense(2),
    )


def normalised():
    return row(
        (8, 8, 3),
        layers.Conv2D(4, 3, use_bias=False),
        layers.BatchNormalization(),
        layers.ReLU(),
        layers.Conv2D(4, 3),
        layers.BatchNormalization(),
        layers.Flatten(),
        layers.Dense(5, activation="relu"),
        layers.LayerNormalization(),
        layers.Dense(2),
    )


def rescaled():
    return row(
        (6, 6, 3),
        layers.Rescaling(0.25),
        layers.Conv2D(4, 3, activation="relu"),
        layers.Flatten(),
        layers.Dense(2),
    )


def shifted():
    return row(
        (4,), layers.Dense(5, activation="relu"), layers.LayerNormalization(), layers.Dense(2)
    )


def dilated():
    """TFLite gives both convolutions one bias of zeros, and adds the first one's own afterwards."""
    return row(
        (9, 9, 3),
        layers.Conv2D(3, 3, dilation_rate=2, activation="relu"),
        layers.Conv2D(3, 3, use_bias=False, activation="tanh"),
        layers.SeparableConv2D(3, 2),
    )


def sloped():
    return row((4,), layers.Dense(5), layers.PReLU(), layers.Dense(2))


def raised():
    x = keras.Input((4,))
    return keras.Model(x, layers.Dense(2)(x) + 1.0)


def branched():
    x = keras.Input((6, 6, 3))
    left = layers.Conv2D(4, 3, activation="relu", name="left")(x)
    right = layers.Conv2D(4, 3, activation="tanh", name="right")(x)
    pooled = layers.GlobalAveragePooling2D()(layers.Concatenate()([right, left]))
    return keras.Model(x, layers.Dense(2)(pooled))


def trained(build):
    model, random = build(), np.random.default_rng(0)
    for weight in model.weights:
        values = random.normal(0, 0.4, weight.shape).astype("float32")
        weight.assign(abs(values) + 0.5 if "variance" in weight.name else values)
    return model, random.normal(size=(1, *model.input_shape[1:])).astype("float32")


def frozen(model, x, folder):
    function = tf.function(lambda x: model(x)).get_concrete_function(tf.TensorSpec(x.shape))
    graph = convert_variables_to_constants_v2(function).graph.as_graph_def()
    (folder / "model.pb").write_bytes(graph.SerializeToString())
    return folder / "model.pb"


def lite(model, x, folder, *, quantized=False):
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT] * quantized
    (folder / "model.tflite").write_bytes(converter.convert())
    return folder / "model.tflite"


def filled(build, source, folder, **options):
    model = build()
    model.save_weights(folder / "blank.weights.h5")
    tk.convert(source, folder / "new.weights.h5", like=folder / "blank.weights.h5", **options)
    model.load_weights(folder / "new.weights.h5")
    return model


@pytest.mark.parametrize(
    ("build", "export"),
    [
        *(
            (each, frozen)
            for each in (cnn, separable, one_dimensional, normalised, rescaled, branched)
        ),
        *((each, lite) for each in (cnn, separable, one_dimensional, dilated, branched)),
    ],
)
def test_a_keras_model_comes_back(build, export, tmp_path):
    model, x = trained(build)
    new = filled(build, export(model, x, tmp_path), tmp_path)
    np.testing.assert_array_equal(new(x), model(x))


@pytest.mark.parametrize("build", [normalised, rescaled, shifted, sloped, raised])
def test_what_tflite_has_fused_is_refused(build, tmp_path):
    model, x = trained(build)
    with pytest.raises(tk.MismatchError):
        filled(build, lite(model, x, tmp_path), tmp_path)


def test_biases_of_zeros_come_back_though_tflite_drops_them(tmp_path):
    model, x = cnn(), trained(cnn)[1]
    np.testing.assert_array_equal(filled(cnn, lite(model, x, tmp_path), tmp_path)(x), model(x))


def test_the_layouts_survive_a_native_copy_and_serve_a_restore(tmp_path):
    model, x = trained(cnn)
    tk.convert(lite(model, x, tmp_path), tmp_path / "native")
    tk.restore(tmp_path / "native", new := cnn(), infer=True)
    np.testing.assert_array_equal(new(x), model(x))


def test_quantized_weights_need_a_cast(tmp_path):
    def build():
        return row((64,), layers.Dense(64, activation="tanh"), layers.Dense(32))

    model, x = trained(build)
    source = lite(model, x, tmp_path, quantized=True)
    with pytest.raises(tk.MismatchError, match=r"quantized.*--dtype float32"):
        filled(build, source, tmp_path)
    new = filled(build, source, tmp_path, rules=tk.Cast("float32"))
    for ours, theirs in zip(new.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=abs(theirs).max() / 250)


@pytest.mark.parametrize(
    ("scales", "options"),
    [((), {}), ((7,), {"axis": 0}), ((30,), {"axis": -1}), ((7, 4), {"axis": 1, "block_size": 8})],
)
def test_a_cast_dequantizes_as_onnx_does(scales, options, tmp_path, small_blocks):
    random = np.random.default_rng(0)
    given = {
        "w": random.integers(0, 256, (7, 30), "uint8"),
        "scale": np.asarray(random.random(scales), "float32"),
        "zero": np.asarray(random.integers(0, 256, scales), "uint8"),
    }
    node = onnx.helper.make_node("DequantizeLinear", list(given), ["y"], **options)
    tensors = [onnx.numpy_helper.from_array(value, key) for key, value in given.items()]
    output = onnx.helper.make_empty_tensor_value_info("y")
    model = onnx.helper.make_model(onnx.helper.make_graph([node], "g", [], [output], tensors))
    onnx.save(model, tmp_path / "m.onnx")
    tk.convert(tmp_path / "m.onnx", tmp_path / "copy", rules=tk.Rename("*", "x/*"))
    tk.convert(tmp_path / "copy", tmp_path / "out", rules=tk.Cast("float32"))
    (expected,) = ReferenceEvaluator(model).run(None, {})
    np.testing.assert_array_equal(tk.load(tmp_path / "out")["x/w"], expected)


class ChannelsLast(nn.Flatten):
    """As an export of a Keras model flattens."""

    def forward(self, x):
        return super().forward(x.permute(0, 2, 3, 1))


def torch_cnn(flatten=nn.Flatten, norm=nn.Identity):
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3, padding=1), norm(4), nn.ReLU()),
        *(nn.Conv2d(4, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 4, 3, padding=1), nn.ReLU()),
        *(nn.MaxPool2d(2), flatten()),
        *(nn.Linear(80, 6), nn.ReLU(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)),
    ).eval()


def onnx_of(model, x, folder, dynamo):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (x,), folder / "model.onnx", dynamo=dynamo, verbose=False)
    return folder / "model.onnx"


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("flatten", [nn.Flatten, ChannelsLast])
def test_onnx_fills_keras_however_it_flattens(flatten, dynamo, tmp_path):
    torch.manual_seed(0)
    model, x = torch_cnn(flatten), torch.randn(1, 3, 10, 8)
    new = filled(cnn, onnx_of(model, x, tmp_path, dynamo), tmp_path)
    np.testing.assert_allclose(new(x.permute(0, 2, 3, 1).numpy()), model(x).detach(), atol=1e-6)


@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_fills_torch_unless_a_norm_was_fused(dynamo, tmp_path):
    def build():
        return nn.Sequential(
            *(nn.Embedding(6, 6), nn.Linear(6, 6), nn.LayerNorm(6), nn.Linear(6, 6, bias=False))
        ).eval()

    model, x = build(), torch.tensor([[1, 4, 2]])
    nn.init.normal_(model[2].weight)
    nn.init.normal_(model[2].bias)
    tk.restore(onnx_of(model, x, tmp_path, dynamo), new := build(), infer=True)
    assert torch.equal(new(x), model(x))
    source = onnx_of(torch_cnn(norm=nn.BatchNorm2d), torch.randn(1, 3, 10, 8), tmp_path, dynamo)
    with pytest.raises(tk.MismatchError):
        tk.restore(source, torch_cnn(norm=nn.BatchNorm2d), infer=True)


class Reversed(nn.Module):
    """Its layers run in another order than they were made in."""

    def __init__(self, bias):
        super().__init__()
        self.late, self.early = (nn.Linear(6, 6, bias=bias) for _ in range(2))
        for layer in self.children() if bias else ():
            nn.init.zeros_(layer.bias)

    def forward(self, x):
        return self.late(self.early(x).tanh())


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("bias", [False, True])
def test_onnx_names_layers_whose_weights_have_lost_or_merged_their_keys(bias, dynamo, tmp_path):
    model, x = Reversed(bias).eval(), torch.randn(1, 2, 6)
    tk.restore(onnx_of(model, x, tmp_path, dynamo), new := Reversed(bias), infer=True)
    assert torch.equal(new(x), model(x))


def test_a_vendors_convolution_is_not_taken_for_the_standard_one(tmp_path):
    source = onnx_of(nn.Conv2d(3, 4, 3), torch.randn(1, 3, 5, 5), tmp_path, dynamo=False)
    graph = onnx.load(source)
    graph.graph.node[0].domain = "com.microsoft.nchwc"
    onnx.save(graph, source)
    with pytest.raises(tk.MismatchError, match="may have computed"):
        tk.convert(source, tmp_path / "out", like=saved(nn.Conv2d(3, 4, 3), tmp_path))


def saved(model, folder):
    torch.save(nn.Sequential(model).state_dict(), folder / "blank.pt")
    return folder / "blank.pt"

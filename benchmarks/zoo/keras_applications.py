"""Pairs of convolutional networks with Keras on at least one side."""

from functools import partial
from unittest import mock

import keras
import numpy as np
import tf_keras
import torch
import torchvision
from keras.src.applications.efficientnet import EfficientNet
from keras_filling import (
    CLASSES,
    assign,
    channels_first,
    images,
    narrowed,
    narrowed_torch,
    to_keras,
    to_torch,
)
from pairs import Pair, pair, randomised
from timm.models.efficientnet import _gen_efficientnet
from torch import nn

HEAD = {"weights": None, "classes": CLASSES, "classifier_activation": None}


def application(library, name, size, factor=8, **narrowing):
    """Build a narrow application whose automatic layer names count from the start."""
    library.backend.clear_session()
    kinds = library.layers.Conv2D, library.layers.SeparableConv2D, library.layers.Dense
    with narrowed(factor, *kinds, **narrowing):
        return getattr(library.applications, name)(input_shape=(size, size, 3), **HEAD)


def settled(model, batch):
    """Give the norms the statistics of a batch, or the first layers would not reach the output."""
    if isinstance(model, nn.Module):
        for module in modules(model, nn.BatchNorm2d):
            module.momentum = 1.0
        model.train()(batch)
        return model.eval()
    for layer in model.layers:
        if hasattr(layer, "moving_mean"):
            layer.momentum = 0.0
    model(batch, training=True)
    return model


def modules(model, kind=(nn.Conv2d, nn.BatchNorm2d, nn.Linear)):
    return [module for module in model.modules() if isinstance(module, kind)]


def weighted(model):
    return [layer for layer in model.layers if layer.weights]


def fill_in_order(new, layers):
    for module, layer in zip(modules(new), layers, strict=True):
        to_torch(module, layer)


@pair
def keras_inception_v3_to_torchvision():
    x = images(171, 4)
    old = settled(randomised(application(keras, "InceptionV3", 171)), x)
    with narrowed_torch(8):
        new = torchvision.models.Inception3(CLASSES, aux_logits=False, init_weights=False).eval()
    # Keras numbers the layers as it makes them, which is the order that torchvision declares.
    suffixes = ["", *(f"_{number}" for number in range(1, 94))]
    names = [kind + suffix for suffix in suffixes for kind in ("conv2d", "batch_normalization")]
    fill_in_order(new, [old.get_layer(name) for name in (*names, "predictions")])

    def run_new():
        pool = partial(nn.functional.avg_pool2d, count_include_pad=False)
        with mock.patch.object(nn.functional, "avg_pool2d", pool):
            return new(channels_first(x))

    return Pair(old, new, lambda: old(x), run_new)


@pair
def keras_densenet121_to_torchvision():
    x = images(96, 4)
    # A transition takes its width from its input, which is narrow already.
    old = application(keras, "DenseNet121", 96, unless=lambda name: name.startswith("pool"))
    settled(randomised(old), x)
    new = torchvision.models.DenseNet(4, num_init_features=8, num_classes=CLASSES).eval()
    fill_in_order(new, weighted(old))
    return Pair(old, new, lambda: old(x), lambda: new(channels_first(x)))


def torch_resnet50():
    """Build a narrow ResNet-50 with the strides and the epsilon of Keras's."""
    with narrowed_torch(8):
        model = torchvision.models.resnet50(num_classes=CLASSES)
    for block in modules(model, torchvision.models.resnet.Bottleneck):
        block.conv1.stride, block.conv2.stride = block.conv2.stride, (1, 1)
    for norm in modules(model, nn.BatchNorm2d):
        norm.eps = 1.001e-5
    return model.eval()


def resnet_units(model):
    """Yield the Keras prefix of each convolution and norm, with torchvision's two modules."""
    yield "conv1", model.conv1, model.bn1
    for stage in range(1, 5):
        for number, block in enumerate(getattr(model, f"layer{stage}"), 1):
            prefix = f"conv{stage + 1}_block{number}"
            if block.downsample:
                yield f"{prefix}_0", *block.downsample
            for step in (1, 2, 3):
                yield f"{prefix}_{step}", getattr(block, f"conv{step}"), getattr(block, f"bn{step}")


@pair
def keras_resnet50_to_torchvision():
    x = images(128, 4)
    old, new = settled(randomised(application(keras, "ResNet50", 128)), x), torch_resnet50()
    for prefix, conv, norm in resnet_units(new):
        to_torch(conv, old.get_layer(f"{prefix}_conv"))
        to_torch(norm, old.get_layer(f"{prefix}_bn"))
        norm.running_mean -= torch.tensor(old.get_layer(f"{prefix}_conv").bias.numpy())
    to_torch(new.fc, old.get_layer("predictions"))
    return Pair(old, new, lambda: old(x), lambda: new(channels_first(x)))


@pair
def torchvision_resnet50_to_keras():
    x = images(128, 4)
    old = settled(randomised(torch_resnet50()), channels_first(x))
    new = application(keras, "ResNet50", 128)
    for prefix, conv, norm in resnet_units(old):
        to_keras(new.get_layer(f"{prefix}_conv"), conv)
        to_keras(new.get_layer(f"{prefix}_bn"), norm)
    to_keras(new.get_layer("predictions"), old.fc)
    return Pair(old, new, lambda: old(channels_first(x)), lambda: new(x))


@pair
def keras_efficientnet_b0_to_timm():
    """Keras keeps the statistics of the input in a layer, and timm leaves them to the caller."""
    keras.backend.clear_session()
    x = 255 * images(128, 4)
    old = randomised(EfficientNet(0.25, 1.0, 128, drop_connect_rate=0, **HEAD))
    normalization, *layers = weighted(old)
    normalization.finalize_state()
    settled(old, x)
    new = _gen_efficientnet("tf_efficientnet_b0", 0.25, pad_type="same", num_classes=CLASSES).eval()
    fill_in_order(new, layers)
    return Pair(old, new, lambda: old(x), lambda: new(channels_first(normalization(x / 255))))


@pair
def keras_vgg16_to_torchvision():
    """The files do not say in which order each library flattens the last feature map."""
    x = images(224)
    old = randomised(application(keras, "VGG16", 224, factor=16))
    with narrowed_torch(16):
        new = torchvision.models.vgg16(num_classes=CLASSES).eval()
    fill_in_order(new, weighted(old))
    kernel = old.get_layer("fc1").kernel.numpy().reshape(7, 7, 32, 256)
    assign(new.classifier[0].weight, kernel.transpose(3, 2, 0, 1).reshape(256, -1))
    return Pair(
        old,
        new,
        lambda: old(x),
        lambda: new(channels_first(x)),
        undecidable=(r"^classifier\.0\.weight$",),
    )


def upgraded(old, new, x):
    """Pair a Keras 2 model with the same graph in Keras 3."""
    settled(randomised(old), x)
    for source, target in zip(weighted(old), weighted(new), strict=True):
        target.set_weights(source.get_weights())
    return Pair(old, new, lambda: old(x), lambda: new(x))


@pair
def tf_keras_xception_to_keras():
    old, new = (application(library, "Xception", 128) for library in (tf_keras, keras))
    return upgraded(old, new, images(128, 4))


@pair
def tf_keras_conv_lstm_to_keras():
    """The next-frame predictor of the Keras examples."""

    def predictor(library):
        library.backend.clear_session()
        layers = library.layers
        # The default, hard_sigmoid, has another slope in Keras 3.
        options = {"padding": "same", "return_sequences": True, "recurrent_activation": "sigmoid"}
        x = frames = library.Input((None, 12, 12, 1))
        for size in (5, 3, 3):
            x = layers.BatchNormalization()(layers.ConvLSTM2D(8, size, **options)(x))
        x = layers.ConvLSTM2D(8, 1, **options)(x)
        return library.Model(frames, layers.Conv3D(1, 3, padding="same")(x))

    x = np.random.default_rng(0).normal(size=(2, 4, 12, 12, 1)).astype("float32")
    return upgraded(predictor(tf_keras), predictor(keras), x)

"""Copy one layer between Keras and torch, and build fixed-width models at smaller widths."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import torch
from torch import nn

#: Odd, so that `narrowed` leaves the head's width alone.
CLASSES = 21


def images(size, count=2):
    """Return a batch of random images with the channels last."""
    return np.random.default_rng(0).normal(size=(count, size, size, 3)).astype("float32")


def channels_first(batch):
    return torch.from_numpy(np.array(batch)).permute(0, 3, 1, 2)


@contextmanager
def narrowed(factor, *kinds, unless=lambda name: False):
    """Divide the widths given to these layer classes, except in layers whose name is `unless`."""
    counts = {nn.Conv2d: 2, nn.Linear: 2}

    def divided(width):
        return width if width % factor else width // factor

    def wrapped(kind):
        original, count = kind.__init__, counts.get(kind, 1)

        def init(self, *args, **kwargs):
            if not unless(kwargs.get("name") or ""):
                args = (*map(divided, args[:count]), *args[count:])
            original(self, *args, **kwargs)

        return init

    with ExitStack() as stack:
        for kind in kinds:
            stack.enter_context(mock.patch.object(kind, "__init__", wrapped(kind)))
        yield


def narrowed_torch(factor):
    return narrowed(factor, nn.Conv2d, nn.BatchNorm2d, nn.Linear)


def array(tensor):
    return tensor.detach().numpy()


def assign(tensor, value):
    value = torch.from_numpy(np.array(value))
    assert tensor.shape == value.shape, (tensor.shape, value.shape)
    tensor.data.copy_(value)


def to_keras(layer, module):
    """Fill a Keras layer from a torch one. A bias that only Keras has is zero."""
    values = [array(each) for each in module.parameters()]
    if isinstance(module, nn.Linear):
        values[0] = values[0].T
        values = [v.reshape(w.shape) for v, w in zip(values, layer.weights, strict=True)]
    elif isinstance(module, nn.Conv1d | nn.Conv2d):
        values[0] = np.moveaxis(values[0], (0, 1), (-1, -2))
        if layer.use_bias and module.bias is None:
            values.append(np.zeros(module.out_channels, "float32"))
    elif isinstance(module, nn.BatchNorm2d):
        values += [array(module.running_mean), array(module.running_var)]
    for weight, value in zip(layer.weights, values, strict=True):
        weight.assign(value)


def to_torch(module, layer):
    """Fill a torch layer from a Keras one, leaving out a bias that only Keras has."""
    values = layer.get_weights()
    if isinstance(module, nn.BatchNorm2d):
        module.eps = layer.epsilon
        if not layer.scale:
            values.insert(0, np.ones_like(values[0]))
        assign(module.running_var, values.pop())
        assign(module.running_mean, values.pop())
    elif isinstance(module, nn.Conv2d):
        values[0] = values[0].transpose((3, 2, 0, 1) if module.groups == 1 else (2, 3, 0, 1))
    elif isinstance(module, nn.Linear):
        values[0] = values[0].reshape(module.in_features, module.out_features).T
    for tensor, value in zip(module.parameters(), values, strict=False):
        assign(tensor, value)

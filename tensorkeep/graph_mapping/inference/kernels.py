"""Read a dense layer, a convolution or a norm as a unit, in an orientation that the caller gives.

A reading is empty if the layer's shapes do not allow it.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from tensorkeep.graph_mapping import customs
from tensorkeep.graph_mapping.inference.layers import Layer, shape_of
from tensorkeep.graph_mapping.inference.units import Part, Unit, linear, permute, reshape
from tensorkeep.origin import Use
from tensorkeep.regions import Shape

#: One way to read a layer: as one unit, or as several.
Reading = list[Unit]

NORM_ROLES = {"kernel": "gamma", "bias": "beta"}
_TURN = (permute("transpose", 1, 0),)
_DENSE_OR_TABLE = frozenset({"dense or table"})


def squeeze(shape: Shape) -> Shape:
    return tuple(side for side in shape if side != 1) or (1,)


def _linear(layer: Layer, kernel: Part, shape: Shape, tag: str) -> Unit | None:
    """Return a dense layer with this kernel, or None if the layer has a bias that does not fit."""
    if (item := layer.tensors.get("bias")) is None:
        return linear(layer, kernel, shape, None, tag)
    if math.prod(shape_of(item)) != shape[1]:
        return None
    return linear(layer, kernel, shape, Part.of(item, *reshape(shape_of(item), shape[1:])), tag)


def dense(layer: Layer, tag: str, outputs_first: bool, *, known: bool) -> Reading:
    item = layer.tensors["kernel"]
    shape = shape_of(item)[:: -1 if outputs_first else 1]
    if (unit := _linear(layer, Part.of(item, *_TURN * outputs_first), shape, tag)) is None:
        return []
    unit.channels_first = outputs_first
    if outputs_first and "bias" not in unit.parts and not tag:
        unit.traits = _DENSE_OR_TABLE
    if not known:
        unit.traits |= {"unoriented"}
    return [unit]


def with_heads(layer: Layer, tag: str, *, heads_first: bool = False) -> Reading:
    """Read a kernel with an axis for attention heads as a dense layer.

    Keras and Flax store (in, heads, size) and (heads, size, out). With `heads_first` it is (heads,
    in, size), as an einsum may have it.
    """
    item, turn = layer.tensors["kernel"], [permute("transpose", 1, 0, 2)] * heads_first
    stored = shape_of(item)
    stored = (stored[1], stored[0], stored[2]) if heads_first else stored
    inputs = math.prod(stored[: 2 if tag == "attention output" else 1])
    shape = (inputs, math.prod(stored) // max(inputs, 1))
    if (unit := _linear(layer, Part.of(item, *turn, *reshape(stored, shape)), shape, tag)) is None:
        return []
    unit.traits |= {"heads"}
    return [unit]


def _conv_unit(layer: Layer, kernel: Part, shape: Shape, with_bias: bool = True) -> Unit:
    parts, width = {"kernel": kernel}, 0
    if with_bias and (bias := layer.tensors.get("bias")):
        width = math.prod(shape_of(bias))
        parts["bias"] = Part.of(bias, *reshape(shape_of(bias), (width,)))
    return Unit(layer, "conv", shape, parts, detail=(width,))


def conv(layer: Layer, role: str, outputs_first: bool, is_flax: bool = False) -> Reading:
    """Read a kernel as a convolution, and note whether it seems to be a transposed one.

    A transposed convolution has its channels the other way round in Keras and torch alike.
    """
    item = layer.tensors[role]
    stored = shape_of(item)
    if len(stored) < 3:
        return []
    axes = (*range(2, len(stored)), 1, 0) if outputs_first else tuple(range(len(stored)))
    part = Part.of(item, *[permute("transpose", *axes)] * outputs_first)
    unit = _conv_unit(layer, part, tuple(stored[axis] for axis in axes))
    if unit.detail[0] not in (0, *unit.shape[-2:]) and not outputs_first:
        return []
    unit.channels_first = outputs_first
    is_named: object = re.search(r"transpose|deconv|up_?conv|conv_?t\b|tconv", layer.kind)
    # Flax's does not show in its shape if it keeps the channels, so less is enough for a doubt.
    if (
        is_flax
        and stored[-1] == stored[-2]
        and not re.fullmatch(r"conv_\d+", layer.kind.split("/")[-1])
    ):
        may_grow = "decoder" in layer.words or layer.words.isdisjoint(customs.SHRINKING.split())
        is_even = stored[0] % 2 == 0
        is_named = is_named or re.search(r"(\b|_)up", layer.kind) or (is_even and may_grow)
    is_transposed = bool(is_named) or unit.detail[0] not in (0, unit.shape[-1])
    unit.traits = frozenset(["transposed"] * bool(is_transposed) + ["flax"] * is_flax)
    return [unit]


def exported_convs(layer: Layer, use: Use, tag: str) -> Iterator[Reading]:
    """Give the readings of a convolution whose layout its graph shows."""
    item = layer.tensors["kernel"]
    stored = shape_of(item)
    if sorted(use.axes) != list(range(len(stored))):
        return
    turn = [permute("transpose", *use.axes)] * (use.axes != tuple(range(len(stored))))
    shape = whole = tuple(stored[axis] for axis in use.axes)
    if use.kind == "depthwise_conv":
        shape = (*shape[:-2], 1, shape[-2] * shape[-1])
    # TFLite has no convolution of one dimension, and gives the window a side of 1.
    for sides in (shape, shape[1:]) if len(shape) == 4 and shape[0] == 1 else (shape,):
        unit = _conv_unit(layer, Part.of(item, *turn, *reshape(whole, sides)), sides)
        unit.channels_first = use.channels_first
        unit.traits = frozenset(["transposed"] * (use.kind == "conv_transpose"))
        yield [unit]
    if math.prod(shape[:-2]) == 1:
        yield [replace(x, channels_first=use.axes[-1] == 0) for x in as_dense(unit, tag)]


def turned(unit: Unit) -> Unit:
    """Read a table, or Flax's transposed convolution, with its last two axes swapped."""
    *window, a, b = range(len(unit.shape))
    (view,), axes = unit.parts["kernel"].views, (*window, b, a)
    steps = () if view.steps else (permute("transpose", *axes),)
    parts = unit.parts | {"kernel": Part((replace(view, steps=steps),))}
    shape = tuple(unit.shape[axis] for axis in axes)
    return replace(unit, shape=shape, parts=parts, traits=unit.traits | {"turned", "apart"})


def as_dense(convolution: Unit, tag: str) -> Reading:
    """Read a convolution as a dense layer. With a window it is one on flattened patches."""
    (view,), shape = convolution.parts["kernel"].views, convolution.shape
    if convolution.traits & {"transposed"}:
        return []
    flat = math.prod(shape[:-1]), shape[-1]
    part = Part((replace(view, steps=view.steps + reshape(shape, flat)),))
    unit = linear(convolution.layer, part, flat, convolution.parts.get("bias"), tag)
    unit.traits |= {"patches", "apart"} if flat != shape[-2:] else set()
    return [replace(unit, channels_first=convolution.channels_first)]


def depthwise(layer: Layer, role: str, *, with_bias: bool = True) -> Reading:
    item = layer.tensors[role]
    stored = shape_of(item)
    if len(stored) < 3:
        return []
    shape = (*stored[:-2], 1, stored[-2] * stored[-1])
    unit = _conv_unit(layer, Part.of(item, *reshape(stored, shape)), shape, with_bias)
    return [unit] if unit.detail[0] in (0, shape[-1]) else []


def norms(layer: Layer, lone_weights: Sequence[str]) -> Iterator[Reading]:
    """Give the readings of a layer as a norm: one for each role that a lone weight may have."""
    shapes = {shape_of(item) for item in layer.tensors.values()}
    traits = frozenset(["scale or shift"] * (len(lone_weights) > 1))
    for affine in lone_weights:
        names = NORM_ROLES | {"affine": affine}
        found = {names.get(role, role): item for role, item in layer.tensors.items()}
        known = set(found) <= {"gamma", "beta", "mean", "variance"}
        if known and len(found) == len(layer.tensors) and len(shapes) == 1:
            (stored,) = shapes
            shape = squeeze(stored)
            parts = {role: Part.of(item, *reshape(stored, shape)) for role, item in found.items()}
            yield [Unit(layer, "norm", shape, parts, detail=(*sorted(parts),), traits=traits)]

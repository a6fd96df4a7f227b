"""The values of weights that are computed from others, or whose rows lie head by head."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from tensorkeep.dtypes import Array, is_floating
from tensorkeep.graph_mapping.values import Computed, Value, checked_axis
from tensorkeep.lazy import np

#: Above this cosine, a vector is taken to have come from power iteration along an axis.
_ALIGNED = 0.9


def _in_float64(name: str, function: Callable[..., Array], *inputs: Value) -> Computed:
    """Compute in float64, and round once to the dtype of the first input."""
    info = inputs[0].info
    if not all(is_floating(each.info.dtype) for each in inputs):
        raise ValueError(f"{name} takes floating-point tensors")

    def rounded(*arrays: Array) -> Array:
        return np.asarray(function(*(x.astype("float64") for x in arrays)), info.numpy_dtype)

    return Computed(info, inputs, rounded, f"{name}({{}})")


def _reduced_axes(weight: Value, lengths: Value) -> tuple[int, ...]:
    """Return the axes over which `lengths` holds the norms of `weight`: those where it is 1."""
    shape, kept = weight.info.shape, lengths.info.shape or (1,) * len(weight.info.shape)
    if len(kept) != len(shape) or any(k not in (1, s) for k, s in zip(kept, shape, strict=True)):
        raise ValueError(f"{kept} is not the shape of norms of a tensor of shape {shape}")
    return tuple(axis for axis, side in enumerate(kept) if side == 1)


def _norms(array: Array, axes: tuple[int, ...]) -> Array:
    return np.asarray(np.sqrt(np.square(array).sum(axes, keepdims=True)))


def weight_norm(direction: Value, magnitude: Value) -> Value:
    """Return g * v / |v|. The shape of g shows over which axes the norm is taken."""
    axes = _reduced_axes(direction, magnitude)
    return _in_float64("weight_norm", lambda v, g: v * (g / _norms(v, axes)), direction, magnitude)


def magnitude(weight: Value, like: Value) -> Value:
    """Return the g, in the shape of `like`, with which weight norm leaves `weight` as it is."""
    axes, shape = _reduced_axes(weight, like), like.info.shape
    found = _in_float64("magnitude", lambda w, _: _norms(w, axes).reshape(shape), weight, like)
    return replace(found, info=replace(found.info, shape=shape))


def spectral_norm(weight: Value, left: Value, right: Value) -> Value:
    """Return w / (u' w v), as torch does in evaluation mode.

    u belongs to the first axis, or in a transposed convolution to the second. Where those have one
    length, it is the axis for which u is a singular vector.
    """
    shape = weight.info.shape
    axes = [n for n, side in enumerate(shape[:2]) if (side,) == left.info.shape]
    if not axes or (math.prod(shape) // shape[axes[0]],) != right.info.shape:
        raise ValueError(f"{left.info.shape} and {right.info.shape} do not fit its shape {shape}")

    def function(w: Array, u: Array, v: Array) -> Array:
        products = [np.moveaxis(w, axis, 0).reshape(len(u), -1) @ v for axis in axes]
        cosines = [u @ x / (np.linalg.norm(u) * np.linalg.norm(x)) for x in products]
        is_second = len(shape) > 2 and cosines[-1] > max(_ALIGNED, cosines[0])
        return np.asarray(w / (u @ products[-1 if is_second else 0]))

    return _in_float64("spectral_norm", function, weight, left, right)


def _rows(name: str, value: Value, axis: int, order: Callable[[], Array], **counts: int) -> Value:
    arguments = "".join(f", {key}={count}" for key, count in (counts | {"axis": axis}).items())
    return Computed(
        value.info, (value,), lambda x: x.take(order(), axis), f"{name}({{}}{arguments})"
    )


def _head_size(value: Value, axis: int, heads: int) -> int:
    length = value.info.shape[checked_axis(axis, value.info)]
    if type(heads) is not int or heads < 1 or length % heads:
        raise ValueError(f"the {length} rows of axis {axis} do not make {heads} heads")
    return length // heads


def _rotary(name: str, value: Value, heads: int, axis: int, *, to_halves: bool) -> Value:
    half, odd = divmod(_head_size(value, axis, heads), 2)
    if odd:
        raise ValueError(f"each of {heads} heads would have an odd number of rows")
    shape = (heads, half, 2) if to_halves else (heads, 2, half)

    def order() -> Array:
        return np.arange(math.prod(shape)).reshape(shape).transpose(0, 2, 1).ravel()

    return _rows(name, value, axis, order, heads=heads)


def rotary_halves(value: Value, heads: int, axis: int = 0) -> Value:
    """Put each head's even rows before its odd ones: from rotating pairs to rotating halves."""
    return _rotary("rotary_halves", value, heads, axis, to_halves=True)


def rotary_pairs(value: Value, heads: int, axis: int = 0) -> Value:
    """Interleave the two halves of each head, which undoes `rotary_halves`."""
    return _rotary("rotary_pairs", value, heads, axis, to_halves=False)


def _in_blocks(value: Value, heads: int, groups: int, axis: int) -> Callable[[], Array]:
    """Return what makes the row numbers of the queries, keys and values, if they lie by group."""
    size = _head_size(value, axis, heads + 2 * groups)
    if groups < 1 or heads < groups or heads % groups:
        raise ValueError(f"{heads} query heads do not make {groups} groups")

    def order() -> Array:
        rows = np.arange(value.info.shape[axis]).reshape(groups, -1, size)
        return np.concatenate([rows[:, :-2], rows[:, -2], rows[:, -1]], axis=None)

    return order


def qkv_in_blocks(value: Value, heads: int, groups: int | None = None, axis: int = 0) -> Value:
    """From each group's queries, key and value in turn, to all the queries, keys and values."""
    groups = heads if groups is None else groups
    order = _in_blocks(value, heads, groups, axis)
    return _rows("qkv_in_blocks", value, axis, order, heads=heads, groups=groups)


def qkv_by_head(value: Value, heads: int, groups: int | None = None, axis: int = 0) -> Value:
    """Deal the queries, keys and values out group by group, which undoes `qkv_in_blocks`."""
    groups = heads if groups is None else groups
    order = _in_blocks(value, heads, groups, axis)
    return _rows("qkv_by_head", value, axis, lambda: order().argsort(), heads=heads, groups=groups)

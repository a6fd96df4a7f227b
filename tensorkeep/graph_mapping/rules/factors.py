"""Recognise and compute weights that are stored as factors: weight norm, spectral norm, pruning."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tensorkeep.dtypes import Array, is_floating
from tensorkeep.graph_mapping import customs, values
from tensorkeep.graph_mapping.table import Getter, Item, Recipe
from tensorkeep.graph_mapping.values import Computed, Value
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


#: For the factors of each kind, in the order in which it takes them, what computes the weight.
PRODUCTS: dict[tuple[str, ...], Callable[..., Value]] = {
    ("v", "g"): weight_norm,
    ("original", "u", "v"): spectral_norm,
    ("original", "mask"): lambda *found: values.combined("multiply", found),
}
_ENDINGS = frozenset(key.rpartition(".")[2] for key in customs.FACTORS)


def factor_of(parts: Sequence[str]) -> tuple[tuple[str, ...], str] | None:
    """Return the layer's path and the factor, if the parts of a key end as a factor's do."""
    for length in (4, 3, 1) if parts and parts[-1] in _ENDINGS else ():
        if factor := customs.FACTORS.get(".".join(parts[-length:])):
            return tuple(parts[:-length]), factor
    return None


def product(found: Mapping[str, Item]) -> Recipe | None:
    """Return how the weight is computed from these factors, if they are all those of one kind."""
    kind = next((kind for kind in PRODUCTS if set(kind) == set(found)), None)
    if kind is None:
        return None
    items = tuple(found[factor] for factor in kind)

    def build(get: Getter) -> Value:
        if get.of_slots:
            raise ValueError("the slots of a weight's factors do not give the weight's own")
        return PRODUCTS[kind](*map(get, items))

    return Recipe(items, "", build)

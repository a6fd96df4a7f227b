"""Reorder the rows of attention weights, between rotary layouts and between fused layouts."""

from __future__ import annotations

import math
from collections.abc import Callable

from tensorkeep.dtypes import Array
from tensorkeep.graph_mapping.values import Computed, Value, checked_axis
from tensorkeep.lazy import np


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
    """Return a function giving the row order that gathers grouped queries, keys and values."""
    size = _head_size(value, axis, heads + 2 * groups)
    if groups < 1 or heads < groups or heads % groups:
        raise ValueError(f"{heads} query heads do not make {groups} groups")

    def order() -> Array:
        rows = np.arange(value.info.shape[axis]).reshape(groups, -1, size)
        return np.concatenate([rows[:, :-2], rows[:, -2], rows[:, -1]], axis=None)

    return order


def qkv_in_blocks(value: Value, heads: int, groups: int | None = None, axis: int = 0) -> Value:
    """Reorder fused rows from group by group to all queries, then all keys, then all values."""
    groups = heads if groups is None else groups
    order = _in_blocks(value, heads, groups, axis)
    return _rows("qkv_in_blocks", value, axis, order, heads=heads, groups=groups)


def qkv_by_head(value: Value, heads: int, groups: int | None = None, axis: int = 0) -> Value:
    """Interleave the queries, keys and values group by group, which undoes `qkv_in_blocks`."""
    groups = heads if groups is None else groups
    order = _in_blocks(value, heads, groups, axis)
    return _rows("qkv_by_head", value, axis, lambda: order().argsort(), heads=heads, groups=groups)

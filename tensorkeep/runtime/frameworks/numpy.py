"""NumPy arrays and scalars."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tensorkeep import dtypes, tree
from tensorkeep.dtypes import Array
from tensorkeep.saveable import Memory, Piece, Saveable
from tensorkeep.tensors import TensorInfo, shared_info


class ArrayPiece(Piece):
    """An array, which a checkpoint holds as `stored`."""

    def __init__(self, leaf: Any, stored: Array) -> None:
        self._leaf, self._stored = leaf, stored

    def read(self) -> Array:
        return self._stored

    def assign(self, values: Array) -> None:
        self._leaf[...] = _like(self._leaf, values)

    def buffer(self) -> Array | None:
        # A subclass may be a map of the very file that is being read.
        is_plain = self._leaf is self._stored and self._stored.dtype.isnative
        return self._stored if is_plain else None


def saveable_of(leaf: Any, stored: Array) -> Saveable:
    """Return an array or a scalar. `stored` is as a checkpoint holds it, with any text as bytes."""
    refusal = ""
    if not leaf.flags.writeable or (leaf.size > 1 and 0 in leaf.strides and _repeats(leaf)):
        refusal = "it is read-only. Give a copy, or use tensorkeep.load(path, like=tree)"
    elif leaf.dtype.kind in "SU":
        refusal = "its fixed width could cut the text. Use tensorkeep.load(path, like=tree)"
    memory = _memory(leaf)
    return Saveable.whole(
        info_of(stored.dtype, stored.shape),
        ArrayPiece(leaf, stored),
        make=partial(_like, leaf),
        cannot_assign=refusal,
        is_placeholder=isinstance(leaf, np.generic),
        identity=memory and (memory, leaf.dtype),
        memory=memory,
    )


@lru_cache(maxsize=4096)
def info_of(dtype: np.dtype[Any], shape: tuple[int, ...]) -> TensorInfo:
    return shared_info(str(dtypes.dtype_name(dtype)), shape, None)


@lru_cache(maxsize=4096)
def plain_info(dtype: np.dtype[Any], shape: tuple[int, ...]) -> TensorInfo | None:
    """Describe an array that has elements and holds them as a checkpoint does."""
    is_plain = dtype.isnative and dtypes.dtype_name(dtype) in dtypes.ITEM_SIZES and all(shape)
    return info_of(dtype, shape) if is_plain else None


def _memory(leaf: Any) -> Memory | None:
    if not leaf.size or not isinstance(leaf, np.ndarray):
        return None
    address = leaf.__array_interface__["data"][0]
    return Memory("cpu", address, leaf.shape, leaf.strides, leaf.itemsize)


def ties_among(arrays: Mapping[str, Array]) -> tuple[tuple[str, ...], ...]:
    """Return the groups of keys that are the very same memory."""
    owners = [id(array if array.base is None else array.base) for array in arrays.values()]
    if len(set(owners)) == len(owners):
        return ()
    groups = defaultdict(list)
    for key, array in arrays.items():
        groups[_memory(array), array.dtype].append(key)
    return tuple(tuple(keys) for (found, _), keys in groups.items() if found and len(keys) > 1)


def _repeats(array: Array) -> bool:
    return any(side > 1 and not step for side, step in zip(array.shape, array.strides, strict=True))


def _like(leaf: Any, values: Array) -> Any:
    if values.dtype != object:
        return values[()] if isinstance(leaf, np.generic) else values
    skeleton, _ = tree.flatten(leaf, where="")
    return tree.unflatten(skeleton, {"": values})

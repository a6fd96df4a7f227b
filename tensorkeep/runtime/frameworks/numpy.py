"""NumPy arrays and scalars."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tensorkeep import dtypes, tree
from tensorkeep.dtypes import Array
from tensorkeep.runtime.frameworks.cells import Cell
from tensorkeep.tensors import TensorInfo


def cell_of(leaf: Any, stored: Array) -> Cell:
    """`stored` is `leaf` as a checkpoint holds it: an array, with any text as bytes."""
    make = partial(_like, leaf)
    store: Callable[[Array], None] | str = partial(_store, leaf)
    if not leaf.flags.writeable or (leaf.size > 1 and 0 in leaf.strides and _repeats(leaf)):
        store = "it is read-only. Give a copy, or use tensorkeep.load(path, like=tree)"
    elif leaf.dtype.kind in "SU":
        store = "its fixed width could cut the text. Use tensorkeep.load(path, like=tree)"
    identity = None
    if leaf.size and isinstance(leaf, np.ndarray):
        identity = (leaf.ctypes.data, leaf.shape, leaf.strides, leaf.dtype)
    info = TensorInfo(str(dtypes.dtype_name(stored.dtype)), stored.shape)
    return Cell(info=info, read=lambda: stored, store=store, make=make, identity=identity)


def _repeats(array: Array) -> bool:
    return any(side > 1 and not step for side, step in zip(array.shape, array.strides, strict=True))


def _store(leaf: Array, values: Array) -> None:
    leaf[...] = _like(leaf, values)


def _like(leaf: Any, values: Array) -> Any:
    if values.dtype != object:
        return values[()] if isinstance(leaf, np.generic) else values
    skeleton, _ = tree.flatten(leaf, where="")
    return tree.unflatten(skeleton, {"": values})

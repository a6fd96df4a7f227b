"""Rebuild pickled NumPy arrays and scalars, whose bytes lie in the pickle itself."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from tensorkeep import dtypes
from tensorkeep.formats.pytorch.pickles import NONE, STEP_BYTES, Budget, Name, Record, resolved
from tensorkeep.formats.pytorch.strings import LongString, byte_source
from tensorkeep.formats.pytorch.views import StorageBlock, StorageView, sizes
from tensorkeep.formats.singlefile.nested import Window
from tensorkeep.formats.singlefile.sources import read_all
from tensorkeep.formats.singlefile.spans import c_strides

DTYPE = "numpy.dtype"
ARRAY = "numpy.ndarray"
#: Where bfloat16 and its kind are defined. JAX had its own before there was ml_dtypes.
_TYPE_MODULES = re.compile(r"\A(ml_dtypes|jaxlib\.xla_extension)\.")


def element_type(dtype: Any) -> tuple[str, bool]:
    """Return our name for a pickled dtype, or else NumPy's code, and whether it is big-endian."""
    if not isinstance(dtype, Record) or dtype.name != DTYPE:
        return "", False
    code, big_endian = dtype.args[0], dtype.state[1] == ">"
    if isinstance(code, Name):
        code = _TYPE_MODULES.sub("", code.text)
    elif type(code) is not str or not re.fullmatch(r"[a-zA-Z]\d{1,9}", code):
        code = ""
    elif re.fullmatch(r"b1|[iu][1248]|f[248]|c8|c16", code):
        code = np.dtype(code).name
    return code, big_endian


def item_bytes(name: str) -> int:
    """Return the size of an element of a type that `element_type` gave."""
    return dtypes.ITEM_SIZES.get(name) or int(name[1:]) * (4 if name[0] == "U" else 1)


def array(budget: Budget, data: Any, dtype: Any, shape: Any, axes: Any) -> Any:
    """Rebuild an array as a view or, for objects or a row of text, as lists. Any other is None.

    `data` has `shape` in C order, and the array is its transpose by `axes`.
    """
    (name, big_endian), shape, axes = element_type(dtype), sizes(shape), sizes(axes)
    if sorted(axes) != list(range(len(shape))):
        raise ValueError("an array's axes are not a permutation")
    if name[:1] == "O":
        return _nested(budget, data, shape if axes == tuple(sorted(axes)) else shape[::-1])
    is_text = re.fullmatch(r"[SU][1-9]\d*", name) and len(shape) == 1
    if not is_text and name not in dtypes.ITEM_SIZES:
        return None
    source, width = byte_source(budget, data), item_bytes(name)
    if source.size != math.prod(shape) * width:
        raise ValueError(f"an array of shape {shape} has the wrong number of bytes")
    if is_text:
        if isinstance(data, LongString):
            budget.count(source.size)
        budget.spend(shape[0] + source.size // STEP_BYTES)
        data = read_all(source, 0, source.size)
        items = [data[at : at + width] for at in range(0, len(data), width)]
        if name[0] == "S":
            return [item.rstrip(b"\0") for item in items]
        encoding = "utf-32-be" if big_endian else "utf-32-le"
        return [item.decode(encoding, "surrogatepass").rstrip("\0") for item in items]
    strides = c_strides(shape)
    block = StorageBlock(source.size, source, big_endian=big_endian)
    if isinstance(source, Window):  # Neighbours in one source can share a read.
        block.source, block.start = source.source, source.start
    return StorageView(block, name, tuple(shape[a] for a in axes), tuple(strides[a] for a in axes))


def _nested(budget: Budget, items: Any, shape: tuple[int, ...]) -> Any:
    """Return what `tolist` would of an array of objects, which NumPy pickles in C order."""
    if type(items) is not list or len(items) != math.prod(shape):
        return None
    for axis in range(len(shape) - 1, 0, -1):
        side, rows = shape[axis], math.prod(shape[:axis])
        budget.spend(rows)
        items = [items[row * side : (row + 1) * side] for row in range(rows)]
    if shape:
        return items
    return NONE if items[0] is None else resolved(items[0])


def from_state(budget: Budget, state: Any) -> Any:
    """Rebuild an array from the state that `ndarray.__setstate__` would be given."""
    shape, dtype, fortran, data = state[-4:]
    axes = tuple(range(len(sizes(shape))))
    step = -1 if fortran else 1
    return array(budget, data, dtype, shape[::step], axes[::step])


def from_buffer(
    budget: Budget, data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None
) -> Any:
    """Rebuild an array from the arguments of NumPy's `_frombuffer`, in pickle protocol 5."""
    if order == "K" and axes is not None:
        return array(budget, data, dtype, shape, axes)
    return from_state(budget, (shape, dtype, order == "F", data))


def scalar(budget: Budget, dtype: Any, data: Any = b"") -> Any:
    """Return a pickled NumPy scalar as a Python number or text of the same value, or None."""
    if element_type(dtype)[0] == "U0":
        return ""
    found = array(budget, data, dtype, (1,), (0,))
    if not isinstance(found, StorageView):
        return found[0] if found else None
    values = np.empty(1, dtypes.numpy_dtype(found.dtype))
    found.span().source.read_into(found.block.start, dtypes.byte_view(values))
    return (dtypes.swapped(values) if found.block.big_endian else values).item()

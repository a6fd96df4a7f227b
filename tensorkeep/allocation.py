"""New memory for large arrays. Touching it for the first time costs more than the copy into it.

NumPy asks Linux for huge pages too, but does not align its arrays to them, so some megabytes of
each arrive as small pages, with a fault for each.
"""

from __future__ import annotations

import math
import mmap
import sys
from contextlib import suppress
from typing import Any

from tensorkeep.dtypes import Array
from tensorkeep.lazy import np

_HUGE_BYTES = 2 << 20
_MADV_HUGEPAGE, _MADV_NOHUGEPAGE, _MADV_WIPEONFORK = 14, 15, 18


def new_array(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    nbytes = math.prod(shape) * dtype.itemsize
    if nbytes < _HUGE_BYTES or dtype.hasobject:
        return np.empty(shape, dtype)
    return new_bytes(nbytes).view(dtype).reshape(shape)


def new_bytes(nbytes: int, *, inherited: bool = True) -> Array:
    """Return private memory, or raise MemoryError. Unless `inherited`, a fork does not get it."""
    if sys.platform != "linux":
        return np.empty(nbytes, np.uint8)
    try:
        memory = mmap.mmap(-1, nbytes + _HUGE_BYTES, mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise MemoryError from error
    whole = np.frombuffer(memory, np.uint8)
    start = -whole.__array_interface__["data"][0] % _HUGE_BYTES
    with suppress(OSError):
        memory.madvise(_MADV_NOHUGEPAGE)  # A huge page at the end would be mostly waste.
        memory.madvise(_MADV_HUGEPAGE, start, nbytes - nbytes % _HUGE_BYTES)
    if not inherited:
        with suppress(OSError):
            memory.madvise(_MADV_WIPEONFORK)
    return whole[start : start + nbytes]

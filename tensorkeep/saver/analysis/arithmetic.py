"""Cut blocks into short vectors and widen them to float64, which then takes little memory."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tensorkeep.dtypes import Array

#: Widened to float64, a run of this many elements stays in a core's cache.
_RUN = 1 << 16


def runs(block: Array) -> Iterator[Array]:
    """Yield the elements in C order, as short vectors."""
    flat = block.reshape(-1)
    return (flat[start : start + _RUN] for start in range(0, flat.size, _RUN))


def widened(values: Array) -> Array:
    """Return a float64 or complex128 copy."""
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def is_exact(dtype: str) -> bool:
    """Tell whether a dtype holds whole numbers."""
    return "int" in dtype or dtype == "bool"

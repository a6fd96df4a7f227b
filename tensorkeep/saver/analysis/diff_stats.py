"""Measure how far apart two tensors of one shape are, a block at a time."""

from __future__ import annotations

import math
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkeep.dtypes import Array, dtype_name
from tensorkeep.saver.analysis.arithmetic import is_exact, runs, widened


@dataclass(frozen=True, slots=True, kw_only=True)
class Change:
    """How a tensor changed: `count` of its `size` elements differ by more than the tolerance."""

    count: int
    size: int
    #: The largest and the mean of |a - b| over all elements, or None for strings. Infinite where
    #: one side has a NaN or an infinity that the other has not.
    max_abs: float | None
    mean_abs: float | None


class DiffStats:
    """Accumulates the differences between two tensors from pairs of blocks. Thread-safe.

    Elements are close as for `numpy.isclose(a, b, equal_nan=True)`.
    """

    def __init__(self, size: int, rtol: float, atol: float) -> None:
        self._size, self._rtol, self._atol = size, rtol, atol
        self._lock = threading.Lock()
        self._count = 0
        self._largest = 0.0
        self._mean_parts: list[float] = []

    def add(self, first: Array, second: Array) -> None:
        for a, b in zip(runs(first), runs(second), strict=True):
            if a.dtype == object:
                with self._lock:
                    self._count += sum(x != y for x, y in zip(a, b, strict=True))
            elif a.dtype != b.dtype or a.tobytes() != b.tobytes():
                with np.errstate(all="ignore"):
                    self._add_numbers(a, b)

    def _add_numbers(self, a: Array, b: Array) -> None:
        distance, scale = _distance(a, b)
        allowed: Any = self._atol + self._rtol * np.abs(scale) if self._rtol else self._atol
        count = int(np.count_nonzero((distance > allowed) | np.isinf(distance)))
        largest, mean_part = float(distance.max()), float((distance / self._size).sum())
        with self._lock:
            self._count += count
            self._largest = max(self._largest, largest)
            self._mean_parts.append(mean_part)

    def result(self) -> Change | None:
        """Return the change, or None if every element is within the tolerance."""
        if not self._count:
            return None
        numeric = bool(self._mean_parts)
        return Change(
            count=self._count,
            size=self._size,
            max_abs=self._largest if numeric else None,
            mean_abs=sum(sorted(self._mean_parts)) if numeric else None,
        )


def _distance(a: Array, b: Array) -> tuple[Array, Array]:
    """Return |a - b|, which is 0 only where they are equal, and b widened."""
    x, y = widened(a), widened(b)
    distance = np.abs(x - y)
    if not math.isfinite(distance.max()):
        distance[np.isnan(distance)] = math.inf
        distance[(x == y) | (np.isnan(x) & np.isnan(y))] = 0
    if any(v.itemsize == 8 and is_exact(str(dtype_name(v.dtype))) for v in (a, b)):
        # float64 rounds integers from 2**53 up. Python's numbers are exact.
        for at in np.flatnonzero((np.abs(y) >= 2**53) & np.isfinite(distance)):
            p, q = a[at].item(), b[at].item()
            p, q = (int(n) if isinstance(n, float) else n for n in (p, q))
            distance[at] = abs(p - q)
    return distance, y

"""Summarise tensors' values in one pass.

A histogram's range is unknown until the pass ends. So bin `i` is [i * 2**e, (i + 1) * 2**e), and
raising `e` joins whole bins: the counts of any two parts of a tensor can be added exactly.
"""

from __future__ import annotations

import math
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from tensorkeep.dtypes import Array
from tensorkeep.errors import CorruptCheckpointError
from tensorkeep.executor import Executor
from tensorkeep.formats import Block, Reader
from tensorkeep.saver.analysis.arithmetic import is_exact, runs, widened
from tensorkeep.saver.analysis.scan import Scan

_MOST_BINS = 48
#: Outside this range, the squares of float64 values overflow or vanish.
_SAFE = (1e-100, 1e100)


@dataclass(frozen=True, slots=True)
class Histogram:
    """Bins of equal width. `counts[i]` is of the finite values from `start + i * width` on."""

    start: float
    width: float
    counts: tuple[int, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Statistics:
    """A summary of one tensor's values.

    `min`, `max`, `mean` and `std` are of the finite values, or None if there are none. Complex
    values count by their magnitudes.
    """

    min: float | None = None
    max: float | None = None
    mean: float | None = None
    #: The population's standard deviation, as NumPy's `std` gives by default.
    std: float | None = None
    zeros: int = 0
    nan: int = 0
    inf: int = 0
    histogram: Histogram | None = None

    def to_json(self) -> dict[str, Any]:
        return {k: v for k, v in asdict(self).items() if v is not None or k != "histogram"}


def measure(
    reader: Reader, keys: Iterable[str], executor: Executor, *, histograms: bool
) -> tuple[dict[str, Statistics], list[CorruptCheckpointError]]:
    """Return the statistics of the numeric tensors among `keys`, and any damage that was met."""
    accumulators = {
        key: _Accumulator(is_exact(reader.tensors[key].dtype), histograms)
        for key in keys
        if reader.tensors[key].itemsize is not None
    }

    def deliver(blocks: Sequence[Block]) -> None:
        with np.errstate(all="ignore"):
            for block in blocks:
                for values in runs(block.values):
                    accumulators[block.key].add(values)

    scan = Scan(reader, deliver)
    scan.read(accumulators, executor)
    found = {key: each.result() for key, each in accumulators.items() if key not in scan.unreadable}
    return found, scan.errors


class _Accumulator:
    """Gathers one tensor's statistics from runs of values in any order. Thread-safe."""

    def __init__(self, exact: bool, histogram: bool) -> None:
        self._exact, self._histogram = exact, histogram
        self._lock = threading.Lock()
        self._zeros = self._nan = self._inf = 0
        self._low, self._high = math.inf, -math.inf
        #: The count, mean and deviation of each run.
        self._moments: list[tuple[int, float, float]] = []
        self._exponent = 0 if exact else -1074
        self._bins = Counter[int]()

    def add(self, values: Array) -> None:
        wide = widened(values)
        zeros, nan, size = wide.size - int(np.count_nonzero(wide != 0)), 0, wide.size
        if wide.dtype.kind == "c":
            wide = np.where(np.isnan(wide), np.nan, np.abs(wide))
        low, high = float(wide.min()), float(wide.max())
        if not math.isfinite(high - low):
            nan = int(np.count_nonzero(np.isnan(wide)))
            wide = wide[np.isfinite(wide)]
            low, high = float(wide.min(initial=math.inf)), float(wide.max(initial=-math.inf))
        exponent, bins = self._binned(wide, low, high) if self._histogram and wide.size else (0, {})
        moments = [_moments(wide, low, high)] if wide.size else []
        if self._exact:  # float64 would round the largest integers.
            source = values if values.itemsize == 8 else np.array([low, high])
            low, high = int(source.min()), int(source.max())
        with self._lock:
            self._zeros += zeros
            self._nan += nan
            self._inf += size - wide.size - nan
            self._low, self._high = min(self._low, low), max(self._high, high)
            self._moments += moments
            if bins:
                self._merge(exponent, bins)

    def _binned(self, wide: Array, low: float, high: float) -> tuple[int, dict[int, int]]:
        # Bins are no finer than the values' own precision, and at most a few times too many.
        exponent = max(self._exponent, math.frexp(max(-low, high, 5e-324))[1] - 52)
        if span := high / 2 - low / 2:
            exponent = max(exponent, math.frexp(span)[1] - 6)
        numbers = np.floor(np.ldexp(wide, -exponent)).astype(np.int64)
        first = int(numbers.min())
        counts = np.bincount(numbers - first).tolist()
        return exponent, {first + at: count for at, count in enumerate(counts) if count}

    def _merge(self, exponent: int, bins: dict[int, int]) -> None:
        parts = [(exponent, bins), *([(self._exponent, self._bins)] if self._bins else [])]
        common = max(e for e, _ in parts)
        ends = [end(found) >> common - e for e, found in parts for end in (min, max)]
        low, high = min(ends), max(ends)
        while high - low >= _MOST_BINS:
            low, high, common = low >> 1, high >> 1, common + 1
        self._exponent, self._bins = common, Counter()
        for e, found in parts:
            for number, count in found.items():
                self._bins[number >> common - e] += count

    def result(self) -> Statistics:
        if not self._moments:
            return Statistics(nan=self._nan, inf=self._inf)
        total = sum(count for count, _, _ in self._moments)
        scale = _scale(self._low, self._high)
        parts = [(n / total, mean / scale, std / scale) for n, mean, std in self._moments]
        mean = math.fsum(weight * m for weight, m, _ in parts)
        variance = math.fsum(weight * (s * s + (m - mean) ** 2) for weight, m, s in parts)
        histogram = None
        if self._bins:
            first, width = min(self._bins), math.ldexp(1, self._exponent)
            counts = tuple(self._bins[n] for n in range(first, max(self._bins) + 1))
            histogram = Histogram(max(first * width, -np.finfo(float).max.item()), width, counts)
        constant = self._low == self._high
        return Statistics(
            min=self._low,
            max=self._high,
            mean=float(self._low) if constant else mean * scale,
            std=0.0 if constant else math.sqrt(variance) * scale,
            zeros=self._zeros,
            nan=self._nan,
            inf=self._inf,
            histogram=histogram,
        )


def _scale(low: float, high: float) -> float:
    """Return a power of two by which to divide values so that they can be squared."""
    largest = max(-low, high)
    return 1.0 if _SAFE[0] < largest < _SAFE[1] else math.ldexp(0.5, math.frexp(largest)[1])


def _moments(wide: Array, low: float, high: float) -> tuple[int, float, float]:
    """Return the count, mean and deviation. This overwrites `wide`."""
    if (scale := _scale(low, high)) != 1:
        wide /= scale
    mean = float(wide.sum()) / wide.size
    wide -= mean
    wide *= wide
    return wide.size, mean * scale, math.sqrt(float(wide.sum()) / wide.size) * scale

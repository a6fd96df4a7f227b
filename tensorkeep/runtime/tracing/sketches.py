"""Summarise an activation in a few numbers, so that a forward pass is compared in little memory.

A sketch has two parts. Quantiles and moments are equal for the same values in any order. Random
projections are equal only for the same array, though its axes may come in any order.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from tensorkeep.dtypes import Array

#: Denser at the tails, where two samples of one distribution differ most.
_TAIL = np.array([0, 1e-5, 1e-4, 1e-3, 0.01, 0.03, 0.07, 0.15, 0.25, 0.35, 0.45])
_QUANTILES = np.concatenate([_TAIL, 1 - _TAIL])
_MEAN_SIZE, _ROOT_MEAN_SQUARE, _VALUES = (len(_QUANTILES) + n for n in (1, 2, 3))
_PROJECTIONS, _MASK = 6, 1e8
LENGTH = _VALUES + _PROJECTIONS


def sketch_of(array: Array, same_values: Array | None = None) -> Array | None:
    """Return the sketch of a floating-point array, or None if it is constant or has NaN.

    A mask's huge or infinite values count as 0, or they would drown all others.
    `same_values` is the sketch of the same values in another order, which saves a sort.
    """
    array = array if array.dtype in (np.float32, np.float64) else array.astype(np.float32)
    if array.size and not -_MASK < array.min() <= array.max() < _MASK:
        array = np.where(np.abs(array) >= _MASK, 0, array)
    sketch = np.empty(LENGTH)
    if same_values is None:
        ordered = np.sort(array, None)
        if not ordered.size or np.isnan(ordered[-1]):
            return None
        if ordered[0] == ordered[-1] and (ordered.size > 1 or ordered[0] in (0, 1)):
            return None
        places = np.rint(_QUANTILES * (ordered.size - 1)).astype(int)
        sums = [ordered.sum(dtype=float), np.abs(ordered).sum(dtype=float)]
        sums.append(np.sqrt(np.square(ordered).sum(dtype=float) * ordered.size))
        sketch[:_VALUES] = [*ordered[places], *np.divide(sums, ordered.size)]
    else:
        sketch[:_VALUES] = same_values[:_VALUES]
    *others, last = [side for side in array.shape if side > 1] or [1]
    projected = array.reshape(-1, last) @ _directions(last)
    for side in reversed(others):
        projected = (projected.reshape(-1, side, _PROJECTIONS) * _directions(side)).sum(1)
    sketch[_VALUES:] = projected[0] / np.sqrt(array.size)
    return sketch


@lru_cache(maxsize=64)
def _directions(length: int) -> Array:
    """Return the same numbers of size about 1 in every release of NumPy, as traces are stored."""
    numbers = np.random.RandomState(length).uniform(-1, 1, (length, _PROJECTIONS))
    return np.asarray(numbers + np.copysign(0.5, numbers), np.float32)


def value_errors(sketch: Array, others: Array) -> Array:
    """Return how far the values, in any order, are from those of each row of `others`."""
    sizes = np.abs(others[:, :_VALUES]) + others[:, _MEAN_SIZE, None]
    return np.asarray((np.abs(others[:, :_VALUES] - sketch[:_VALUES]) / sizes).max(1))


def array_errors(sketch: Array, others: Array) -> Array:
    """Estimate, for each row of `others`, the norm of the arrays' difference over its own norm."""
    spread = np.sqrt(np.square(others[:, _VALUES:] - sketch[_VALUES:]).mean(1))
    return np.asarray(spread / np.maximum(others[:, _ROOT_MEAN_SQUARE], 1e-300))

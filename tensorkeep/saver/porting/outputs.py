"""Pair two models' outputs, and decide whether they are equal within a tolerance."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from tensorkeep import validate
from tensorkeep.dtypes import Array
from tensorkeep.text import quoted

#: By dtype: the rounding of one layer, and how far a whole model's outputs may be off.
_PRECISIONS = {
    "float64": (1e-12, 1e-7),
    "float32": (1e-5, 1e-4),
    "float16": (3e-3, 1e-2),
    "bfloat16": (2e-2, 5e-2),
}
#: Equal values of this size are taken for a mask, which says nothing of the outputs' scale.
_MASK = 1e4


@dataclass(frozen=True, slots=True)
class Tolerance:
    """Values are equal if they differ by at most atol + rtol * |old|.

    With no `atol`, that is `rtol` times the largest of the output's values.
    """

    rtol: float
    atol: float | None
    #: The relative error that rounding alone gives a layer's output.
    rounding: float
    #: The most by which two layers' outputs may differ, and still be taken for the same.
    of_layers: float
    #: Whether `atol` goes by an output's smaller values, where its largest are far above those.
    is_strict: bool = False

    @staticmethod
    def of(
        dtypes: Iterable[str], rtol: float | None = None, atol: float | None = None
    ) -> Tolerance:
        """Fill in what is not given, for the coarsest of these floating-point dtypes."""
        for name, given in (("rtol", rtol), ("atol", atol)):
            if given is not None:
                validate.number(name, given, zero=True)
        found = [_PRECISIONS.get(each, _PRECISIONS["bfloat16"]) for each in dtypes]
        rounding, usual = max(found, default=_PRECISIONS["float32"])
        rtol = usual if rtol is None else rtol
        return Tolerance(rtol, atol, rounding, min(10 * max(rtol, atol or 0, usual), 0.05))

    def for_layers_in(self, dtypes: Iterable[str]) -> Tolerance:
        """Return it with the layers' tolerances of other dtypes, if those are finer."""
        other = Tolerance.of(dtypes)
        is_finer = other.rounding < self.rounding
        return (
            replace(self, rounding=other.rounding, of_layers=other.of_layers) if is_finer else self
        )


@dataclass(frozen=True, slots=True)
class Agreement:
    """How the outputs compare. Errors are by `new`'s names, relative to the largest old value."""

    errors: dict[str, float]
    differing: tuple[str, ...]
    #: The outputs that were not compared, or not as they stood.
    notes: tuple[str, ...]
    #: Why no outputs could be paired.
    misfit: str = ""

    @property
    def error(self) -> float:
        return max(self.errors.values(), default=math.inf)

    @property
    def equal(self) -> bool:
        return not (self.differing or self.misfit)


def compare_outputs(
    old: Mapping[str, Array], new: Mapping[str, Array], tolerance: Tolerance
) -> Agreement:

    @cache
    def judge(ours: str, theirs: str) -> tuple[bool, float, str | None]:
        """Return whether two outputs differ, by how much, and how they fit, or None if not."""
        tried = [(*_error(old[ours], x, tolerance), how) for x, how in _as(new[theirs], old[ours])]
        return min(tried) if tried else (True, math.inf, None)

    errors, differing, notes, misfit = {}, [], [], ""
    pairs = _pairs(list(old), list(new), lambda *x: (judge(*x)[0], judge(*x)[2] is None))
    for ours, theirs in pairs.items():
        is_different, errors[theirs], how = judge(ours, theirs)
        differing += [theirs] * is_different
        if how is None and not misfit:
            shapes = new[theirs].shape, old[ours].shape
            misfit = f"{_called(theirs)} has the shape {shapes[0]}, and the old one {shapes[1]}"
        notes += [f"Compared {_called(theirs)} {how}."] * bool(how)
    for side, left in (("old", old.keys() - pairs), ("new", new.keys() - pairs.values())):
        if left:
            notes.append(f"Only the {side} model has the outputs {quoted(sorted(left))}.")
    misfit = misfit or "there are no outputs to compare" * (not pairs)
    return Agreement(errors, tuple(differing), tuple(notes), misfit)


def _called(name: str) -> str:
    return f"the output {name!r}" if name else "the output"


def _pairs(
    old: list[str], new: list[str], badness: Callable[[str, str], tuple[bool, bool]]
) -> dict[str, str]:
    """Pair outputs by the names that both have, and else in order.

    Where one side has more, those are passed over that fit worse.
    """
    pairs = {name: name for name in old if name in new and not name[:1].isdigit()}
    old, new = ([name for name in side if name not in pairs] for side in (old, new))
    while old and new:
        spare = len(old) - len(new)
        options = itertools.product(range(1 + max(spare, 0)), range(1 + max(-spare, 0)))
        ours, theirs = min(options, key=lambda at: badness(old[at[0]], new[at[1]]))
        pairs[old[ours]], old, new = new[theirs], old[ours + 1 :], new[theirs + 1 :]
    return pairs


def _as(new: Array, old: Array) -> Iterator[tuple[Array, str]]:
    """Give `new` in the shape of `old`, with how: as it is, or with its channels moved."""
    if new.squeeze().shape == old.squeeze().shape:
        yield new.reshape(old.shape), ""
    elif new.ndim == old.ndim > 1:
        channels = int(new.ndim > 2 and new.shape[0] == old.shape[0])
        for moved in (np.moveaxis(new, channels, -1), np.moveaxis(new, -1, channels)):
            if moved.shape == old.shape:
                yield moved, "with its channels at the other end"


def _error(old: Array, new: Array, tolerance: Tolerance) -> tuple[bool, float]:
    """Tell whether two arrays differ, and return the largest difference over the largest value."""
    if old.dtype.kind in "biuOSU" and new.dtype.kind in "biuOSU":
        is_different = not np.array_equal(old, new)
        return is_different, float(is_different)
    wide = np.result_type(np.float32, *(x.dtype for x in (old, new) if x.dtype.kind in "fc"))
    old, new = old.astype(wide, copy=False), new.astype(wide, copy=False)
    compared = (old != new) | (np.abs(old) < _MASK)
    old, new = old[compared], new[compared]
    if not np.isfinite(old).all() or not np.isfinite(new).all():
        return True, math.inf
    gaps, scale = np.abs(new - old), float(np.abs(old).max(initial=0))
    usual = scale
    if tolerance.is_strict and scale:
        usual = min(scale, 30 * float(np.quantile(np.abs(old[old != 0]), 0.25)))
    atol = tolerance.rtol * usual if tolerance.atol is None else tolerance.atol
    is_different = bool((gaps > atol + tolerance.rtol * np.abs(old)).any())
    return is_different, float(gaps.max(initial=0)) / (scale or 1)

"""Pair two models' outputs, and decide whether they are equal within a tolerance."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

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
    errors, differing, notes, misfit = {}, [], [], ""
    pairs = _pairs(old, new)
    for ours, theirs in pairs.items():
        tried = [(*_error(old[ours], x, tolerance), how) for x, how in _as(new[theirs], old[ours])]
        if not tried:
            misfit = misfit or (
                f"{_called(theirs)} has the shape {new[theirs].shape}, where the old model gives "
                f"{old[ours].shape}"
            )
        is_different, errors[theirs], how = min(tried, default=(True, math.inf, ""))
        differing += [theirs] * is_different
        notes += [f"{_called(theirs).capitalize()} was compared {how}."] * bool(how)
    for side, left in (("old", old.keys() - pairs), ("new", new.keys() - pairs.values())):
        if left:
            notes.append(f"Only the {side} model has the outputs {quoted(sorted(left))}.")
    return Agreement(
        errors, tuple(differing), tuple(notes), misfit or "no outputs pair" * (not pairs)
    )


def _called(name: str) -> str:
    return f"the output {name!r}" if name else "the output"


def _pairs(old: Mapping[str, Array], new: Mapping[str, Array]) -> dict[str, str]:
    """Pair outputs by the names that both have, and else in order, passing over other shapes."""
    named = {name: name for name in old if name in new and not name[:1].isdigit()}
    if len(named) == min(len(old), len(new)):
        return named
    ours, theirs = ([name for name in side if name not in named] for side in (old, new))
    is_old_fewer, pairs = len(ours) <= len(theirs), {}
    few, many = (ours, theirs) if is_old_fewer else (theirs, ours)
    for number, name in enumerate(few):
        options = many[: len(many) - len(few) + number + 1]
        tried = [(name, other) if is_old_fewer else (other, name) for other in options]
        first, second = next((p for p in tried if any(_as(new[p[1]], old[p[0]]))), tried[0])
        pairs[first], many = second, many[tried.index((first, second)) + 1 :]
    return named | pairs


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
    atol = tolerance.rtol * scale if tolerance.atol is None else tolerance.atol
    is_different = bool((gaps > atol + tolerance.rtol * np.abs(old)).any())
    return is_different, float(gaps.max(initial=0)) / (scale or 1)

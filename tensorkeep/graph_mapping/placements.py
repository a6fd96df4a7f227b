"""Say where a box of an input lands in a transposed, flipped, cut, joined or stacked tensor."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tensorkeep.dtypes import Array
from tensorkeep.lazy import np
from tensorkeep.regions import Region, Shape


@dataclass(frozen=True, slots=True)
class Placement:
    """The box `source` of the input number `input` goes to `start` in the result."""

    input: int
    source: Region
    start: Shape
    #: For each axis of the result, that of the input, or None if it is new. The box has a length of
    #: 1 along any axis that is left out.
    axes: Sequence[int | None]
    #: The input's axes that are reversed.
    flipped: Collection[int] = ()

    def target(self, part: Region) -> Region:
        """Return where a part of `source` goes."""
        start, shape = list(self.start), [1] * len(self.start)
        for at, axis in enumerate(self.axes):
            if axis is not None:
                offset, shape[at] = part.start[axis] - self.source.start[axis], part.shape[axis]
                start[at] += self._turned(axis, offset, shape[at])
        return Region(tuple(start), tuple(shape))

    def needs(self, wanted: Region) -> Region | None:
        """Return the part of `source` that goes into a region of the result, if any does."""
        if not self.source.size or (shared := wanted.intersect(self.target(self.source))) is None:
            return None
        start, shape = list(self.source.start), list(self.source.shape)
        for at, axis in enumerate(self.axes):
            if axis is not None:
                shape[axis] = shared.shape[at]
                start[axis] += self._turned(axis, shared.start[at] - self.start[at], shape[axis])
        return Region(tuple(start), tuple(shape))

    def _turned(self, axis: int, offset: int, length: int) -> int:
        return self.source.shape[axis] - offset - length if axis in self.flipped else offset

    def place(self, part: Region, values: Array) -> tuple[Region, Array]:
        """Return where a part of `source` goes, and a view of its values as they lie there."""
        target, kept = self.target(part), [axis for axis in self.axes if axis is not None]
        order = [*kept, *(axis for axis in range(values.ndim) if axis not in kept)]
        values = np.flip(values, tuple(self.flipped)) if self.flipped else values
        return target, values.transpose(order).reshape(target.shape)

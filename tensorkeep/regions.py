"""Boxes in a tensor, and their geometry: for TensorFlow's slices, chunks and device shards."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from tensorkeep.dtypes import Array
from tensorkeep.errors import InvalidArgumentError
from tensorkeep.lazy import np

Shape = tuple[int, ...]

#: The most that is moved, and that is stored as one chunk, at a time.
BLOCK_BYTES = 8 << 20


@dataclass(frozen=True, slots=True)
class Region:
    """The box of `shape` whose first element is at `start`."""

    start: Shape
    shape: Shape

    def __post_init__(self) -> None:
        try:
            start, shape = (tuple(map(operator.index, each)) for each in (self.start, self.shape))
        except TypeError:
            start, shape = (), (-1,)
        if len(start) != len(shape) or min((*start, *shape, 0)) < 0:
            raise InvalidArgumentError(
                f"start {self.start} and shape {self.shape} make no region. "
                "Give two equally long tuples of integers from 0 up."
            )
        object.__setattr__(self, "start", start)
        object.__setattr__(self, "shape", shape)

    @staticmethod
    @lru_cache(maxsize=1024)
    def whole(shape: Shape) -> Region:
        """Return the region that is all of a tensor of `shape`."""
        return Region((0,) * len(shape), shape)

    @property
    def stop(self) -> Shape:
        return tuple(map(operator.add, self.start, self.shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def fits(self, shape: Shape) -> bool:
        """Tell whether this lies within a tensor of `shape`."""
        return len(shape) == len(self.shape) and all(map(operator.le, self.stop, shape))

    def intersect(self, other: Region) -> Region | None:
        """Return the elements that are in both, or None if there are none."""
        start = tuple(map(max, self.start, other.start))
        shape = tuple(map(operator.sub, map(min, self.stop, other.stop), start))
        return Region(start, shape) if all(side > 0 for side in shape) else None

    def view(self, array: Array, origin: Region | None = None) -> Array:
        """Return this part of `array`, which holds `origin` (by default the whole tensor)."""
        start = self.start if origin is None else map(operator.sub, self.start, origin.start)
        slices = (slice(low, low + side) for low, side in zip(start, self.shape, strict=True))
        # The ellipsis keeps rank 0 a view rather than a scalar.
        index: Any = (*slices, ...)
        part: Array = array[index]
        return part

    def tiles(self, tile_shape: Shape, within: Region | None = None) -> Iterator[Region]:
        """Cut this into a grid, in C order and clipped at the edges.

        With `within`, only the tiles that meet that region are given.
        """
        wanted = self if within is None else self.intersect(within)
        if wanted is None:
            return
        axes = (
            range(low - (low - first) % side, high, side)
            for first, low, high, side in zip(
                self.start, wanted.start, wanted.stop, tile_shape, strict=True
            )
        )
        stop = self.stop
        for start in itertools.product(*axes):
            yield Region(start, tuple(map(min, tile_shape, map(operator.sub, stop, start))))

    def slabs(self, itemsize: int | None) -> list[Region]:
        """Cut this into blocks that follow one another in C order. Strings are never cut."""
        if itemsize is None or self.size * itemsize <= BLOCK_BYTES:
            return [self]
        return list(self.tiles(slab_shape(self.shape, itemsize)))

    def __str__(self) -> str:
        return f"[{', '.join(f'{a}:{b}' for a, b in zip(self.start, self.stop, strict=True))}]"


def cells_meeting(region: Region, tile_shape: Sequence[int]) -> list[range]:
    """Return, for each axis, the indices of the tiles that a region meets in a tensor's grid."""
    axes = zip(region.start, region.stop, tile_shape, strict=True)
    return [range(low // side, -(-high // side)) for low, high, side in axes]


def grid_shape(shape: Sequence[int], tile_shape: Sequence[int]) -> Shape:
    """Return the number of tiles along each axis. An empty tensor's tile may have a side of 0."""
    return tuple(-(-length // (side or 1)) for length, side in zip(shape, tile_shape, strict=True))


def flat_index(position: Iterable[int], shape: Shape) -> int:
    """Return the number, in C order, of an element in a tensor or of a cell in a grid."""
    number = 0
    for index, side in zip(position, shape, strict=True):
        number = number * side + index
    return number


def slab_shape(shape: Shape, itemsize: int) -> Shape:
    """Return a tile of at most `BLOCK_BYTES` that is contiguous in C order and divides well.

    It is 1 along the leading axes and whole along the trailing ones. Zarr pads the last chunk of
    an axis, so the one axis between them is cut where the least is left over.
    """
    if math.prod(shape) * itemsize <= BLOCK_BYTES:
        return shape
    axis = next(a for a in range(len(shape)) if math.prod(shape[a + 1 :]) * itemsize <= BLOCK_BYTES)
    length, rest = shape[axis], shape[axis + 1 :]
    fewest = -(-length // (BLOCK_BYTES // (math.prod(rest) * itemsize)))
    sides = [-(-length // count) for count in range(fewest, 2 * min(fewest, 8) + fewest)]
    side = next((s for s in sides if -length % s <= length // 100), min(sides))
    return (1,) * axis + (side, *rest)


def slab_at(position: int, count: int, shape: Shape) -> Region:
    """Return the largest slab that begins at an element's number and has at most `count`."""
    start, rest = [0] * len(shape), position
    for axis in reversed(range(len(shape))):
        rest, start[axis] = divmod(rest, shape[axis])
    for axis in range(len(shape)):
        if position % (step := math.prod(shape[axis + 1 :])) == 0 and step <= count:
            length = min(count // step, shape[axis] - start[axis])
            return Region(tuple(start), (*(1,) * axis, length, *shape[axis + 1 :]))
    return Region((), ())


def bounds_of(regions: Sequence[Region]) -> Region:
    """Return the smallest region that holds all of `regions`."""
    start = tuple(map(min, zip(*(each.start for each in regions), strict=True)))
    stop = map(max, zip(*(each.stop for each in regions), strict=True))
    return Region(start, tuple(map(operator.sub, stop, start)))


def are_slabs(regions: Sequence[Region], shape: Shape) -> bool:
    """Tell whether `regions` are contiguous, and follow one another through `shape` in C order."""
    position = 0
    for region in regions:
        if flat_index(region.start, shape) != position or not is_prefix(region.shape, shape):
            return False
        position += region.size
    return position == math.prod(shape)


def is_prefix(shape: Shape, outer: Shape) -> bool:
    """Tell whether a box of `shape` is contiguous within an array of the shape `outer`."""
    axis = next((a for a, side in enumerate(shape) if side != 1), len(shape))
    return shape[axis + 1 :] == outer[axis + 1 :]


def find_overlap(regions: Sequence[Region]) -> tuple[Region, Region] | None:
    """Return two regions that share an element, if any do."""
    boxes = [region for region in regions if region.size]
    if len(boxes) < 2:
        return None
    starts = np.array([box.start for box in boxes], np.uint64)
    stops = np.array([box.stop for box in boxes], np.uint64)
    for later in range(1, len(boxes)):
        meets = ((starts[:later] < stops[later]) & (starts[later] < stops[:later])).all(axis=1)
        if meets.any():
            return boxes[int(meets.argmax())], boxes[later]
    return None


def covers(parts: Sequence[Region], region: Region) -> bool:
    """Tell whether `parts`, which do not overlap, hold every element of `region`."""
    shared = (part.intersect(region) for part in parts)
    return sum(box.size for box in shared if box is not None) == region.size


def bounding_box(index: object, shape: Shape) -> tuple[Region, tuple[Any, ...]]:
    """Split a basic NumPy index into the box that holds it and the index into that box.

    Raises IndexError, TypeError or ValueError for an index that NumPy would not take as basic.
    """
    parts = list(index) if isinstance(index, tuple) else [index]
    ellipses = [position for position, part in enumerate(parts) if part is ...]
    missing = len(shape) - len(parts) + len(ellipses)
    if len(ellipses) > 1 or missing < 0:
        raise IndexError(f"too many indices for rank {len(shape)}")
    at = ellipses[0] if ellipses else len(parts)
    parts[at : at + 1] = [slice(None)] * missing

    start, sides, inner = [], [], list[Any]()
    for part, length in zip(parts, shape, strict=True):
        if isinstance(part, slice):
            picked = range(length)[part]
            inner.append(slice(None, None, picked.step))
        elif isinstance(part, int | np.integer) and not isinstance(part, bool):
            picked = range(at := range(length)[int(part)], at + 1)
            inner.append(0)
        else:
            raise TypeError(f"{part!r} is neither a slice nor an integer")
        start.append(min(picked[0], picked[-1]) if picked else 0)
        sides.append(abs(picked[-1] - picked[0]) + 1 if picked else 0)
    return Region(tuple(start), tuple(sides)), (*inner, ...)

"""Read tensors that are stored uncompressed at an offset, in any strides and byte order."""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from tensorkeep import regions
from tensorkeep.dtypes import Array, byte_view, swapped
from tensorkeep.executor import Task, batches
from tensorkeep.formats import Index, limits
from tensorkeep.formats.reader import Extent, Reader, ReadItem, damage
from tensorkeep.formats.singlefile.sources import ByteSource, blaming
from tensorkeep.lazy import np
from tensorkeep.regions import Region, Shape, is_prefix

#: Neighbours below this size share one read, as do the gaps between them.
_SMALL_BYTES = 64 << 10


@dataclass(frozen=True, slots=True)
class Span:
    """A tensor whose first element is at the byte `offset` of `source`."""

    source: ByteSource
    offset: int
    #: In elements, and none negative. None stands for C order.
    strides: Shape | None = None
    big_endian: bool = False


def c_strides(shape: Shape) -> Shape:
    """Return the strides, in elements, of an array in C order."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def extent(shape: Shape, strides: Shape | None) -> int:
    """Return the number of elements from a tensor's first to its last."""
    if strides is None or 0 in shape:
        return math.prod(shape)
    return 1 + sum((side - 1) * stride for side, stride in zip(shape, strides, strict=True))


class SpanReader(Reader):
    """Reads the tensors that have a `Span`. A subclass reads any others in `other_tasks`."""

    def __init__(self, format: str, path: str, index: Index, spans: Mapping[str, Span]) -> None:
        super().__init__(format, path, index)
        self._spans = spans

    def other_tasks(self, items: Sequence[ReadItem]) -> Iterable[Task]:
        """Plan the reading of the items whose keys have no span."""
        raise NotImplementedError

    def stored_extent(self, key: str) -> Extent | None:
        info, span = self.tensors[key], self._spans.get(key)
        if span is None or info.itemsize is None:
            return None
        stored = extent(info.shape, span.strides) * info.itemsize
        return Extent(id(span.source), span.offset, span.offset + stored)

    def check_size(self, key: str, region: Region) -> None:
        if (span := self._spans.get(key)) is None:
            return
        info = self.tensors[key]
        itemsize = info.itemsize or 0
        stored = extent(info.shape, span.strides) * itemsize
        if stored and span.offset + stored > span.source.size:
            problem = "its data ends too early, so it is cut short or damaged"
        elif not limits.can_expand(stored, region.size * itemsize):
            problem = f"{stored:,} stored bytes cannot be {info.dtype} of shape {info.shape}"
        else:
            return
        raise damage(span.source.path, problem, [key])

    def _in_c_order(self, key: str) -> bool:
        span, shape = self._spans.get(key), self.tensors[key].shape
        if span is None or span.strides is None:
            return True
        pairs = zip(shape, span.strides, c_strides(shape), strict=True)
        return all(side == 1 or stride == usual for side, stride, usual in pairs)

    def is_sequential(self, key: str) -> bool:
        return not self._in_c_order(key)

    def held_bytes(self, key: str) -> int:
        return 0 if self._in_c_order(key) else self.nbytes(key)

    def stream(self, key: str, regions: Sequence[Region]) -> Iterator[Array]:
        if self._in_c_order(key) or len(regions) == 1:
            return super().stream(key, regions)
        whole = self.read(key)  # Every slab would take a pass over all of it.
        return (region.view(whole) for region in regions)

    def read_tasks(self, items: Sequence[ReadItem]) -> Iterable[Task]:
        small: dict[ByteSource, list[ReadItem]] = defaultdict(list)
        others = []
        for item in items:
            span, info = self._spans.get(item.key), self.tensors[item.key]
            if span is None:
                others.append(item)
            elif not item.out.size:
                continue
            elif extent(info.shape, span.strides) * item.out.itemsize <= _SMALL_BYTES:
                small[span.source].append(item)
            else:
                whole = span.source.in_one_pass or not self._in_c_order(item.key)
                for part in [item.region] if whole else item.region.slabs(info.itemsize):
                    out = part.view(item.out, item.region)
                    fill = partial(self._fill_part, item.key, part, out)
                    yield Task.of(fill, out.nbytes, min(out.nbytes, regions.BLOCK_BYTES))
        for found in small.values():
            yield from self._small_tasks(found)
        if others:
            yield from self.other_tasks(others)

    def _bounds(self, key: str) -> tuple[int, int]:
        span, info = self._spans[key], self.tensors[key]
        return span.offset, span.offset + extent(info.shape, span.strides) * (info.itemsize or 0)

    def _small_tasks(self, items: list[ReadItem]) -> Iterator[Task]:
        """Plan one read for each group of small tensors that lie close together."""
        runs: list[list[tuple[int, int, ReadItem]]] = []
        for entry in sorted(((*self._bounds(i.key), i) for i in items), key=lambda e: e[0]):
            if not runs or entry[0] - runs[-1][-1][1] > _SMALL_BYTES // 16:
                runs.append([])
            runs[-1].append(entry)
        for run in runs:
            for group, nbytes in batches(run, lambda e: e[1] - e[0], 16 * _SMALL_BYTES):
                yield Task.of(partial(self._fill_small, group), nbytes, nbytes)

    def _fill_small(self, group: Sequence[tuple[int, int, ReadItem]]) -> None:
        first = group[0][0]
        data = np.empty(max(stop for _, stop, _ in group) - first, np.uint8)
        with blaming(*{item.key: None for _, _, item in group}):
            self._spans[group[0][2].key].source.read_into(first, data.data)
        for start, _, item in group:
            span, shape = self._spans[item.key], self.tensors[item.key].shape
            whole = _view(data, start - first, shape, span.strides, item.out)
            _put(whole if item.region.shape == shape else item.region.view(whole), item.out, span)

    def _fill_part(self, key: str, region: Region, out: Array) -> None:
        span, shape = self._spans[key], self.tensors[key].shape
        strides = span.strides or c_strides(shape)
        offset = span.offset + sum(map(operator.mul, region.start, strides)) * out.itemsize
        contiguous = self._in_c_order(key) and is_prefix(region.shape, shape)
        with blaming(key):
            if contiguous and out.flags.c_contiguous and not span.big_endian:
                span.source.read_into(offset, byte_view(out))
            else:
                _gather(span, offset, strides, out)


def _gather(span: Span, offset: int, strides: Shape, out: Array) -> None:
    """Fill `out` by way of buffers of a block at most, halving it until its bytes fit in one."""
    nbytes = extent(out.shape, strides) * out.itemsize
    if nbytes <= regions.BLOCK_BYTES:
        data = np.empty(nbytes, np.uint8)
        span.source.read_into(offset, data.data)
        _put(_view(data, 0, out.shape, strides, out), out, span)
        return
    axis = max((a for a in range(out.ndim) if out.shape[a] > 1), key=strides.__getitem__)
    half = out.shape[axis] // 2
    low, high = np.split(out, [half], axis)
    _gather(span, offset, strides, low)
    _gather(span, offset + half * strides[axis] * out.itemsize, strides, high)


def _view(data: Array, offset: int, shape: Shape, strides: Shape | None, like: Array) -> Array:
    # The stride of a side of 1 means nothing, and may be any number.
    steps = strides and [s * like.itemsize * (n > 1) for s, n in zip(strides, shape, strict=True)]
    return np.ndarray(shape, like.dtype, data.data, offset, steps or None)


def _put(values: Array, out: Array, span: Span) -> None:
    out[...] = swapped(values) if span.big_endian else values

"""Decode the tensors that do not lie plain in their buffers: strings and sparse ones.

Each raises ValueError if it is malformed.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from tensorkeep.dtypes import Array
from tensorkeep.formats.singlefile.nested import Window
from tensorkeep.formats.singlefile.sources import ByteSource, read_all
from tensorkeep.lazy import np
from tensorkeep.tensors import TensorInfo


def read_vector(source: ByteSource, dtype: np.dtype[np.generic] | str) -> Array:
    return np.frombuffer(read_all(source, 0, source.size), dtype)


def decode_strings(source: ByteSource, info: TensorInfo) -> Array:
    """Decode: i32 count | i32 offset of each string, and of the end | the strings."""
    data = read_all(source, 0, source.size)
    count, *bounds = np.frombuffer(data, "<i4", info.size + 2).tolist()
    limits = [4 * (count + 2), *bounds, len(data)]
    if count != info.size or limits != sorted(limits):
        raise ValueError("the offsets of its strings do not fit its shape and its buffer")
    values = np.empty(count, object)
    values[:] = [data[start:stop] for start, stop in itertools.pairwise(bounds)]
    return values.reshape(info.shape)


@dataclass(frozen=True, slots=True)
class CompressedAxis:
    """An axis in CSR form: under the nth position above it are indices[segments[n]:segments[n+1]].

    Each vector is given as its bytes and its dtype.
    """

    segments: tuple[Window, str]
    indices: tuple[Window, str]


@dataclass(frozen=True, slots=True)
class SparseLayout:
    """The schema's SparsityParameters, which describe a tree with a level for each axis.

    A tensor of rank n has the axes 0 to n - 1, counted in blocks. The axis n + k runs within a
    block, along the tensor's axis `block_map[k]`.
    """

    traversal_order: tuple[int, ...]
    block_map: tuple[int, ...]
    #: In the order of traversal. A dense axis is given as its length.
    levels: tuple[int | CompressedAxis, ...]

    def densify(self, source: ByteSource, info: TensorInfo) -> Array:
        positions = np.zeros(1, np.int64)
        # Each position leads to a segment or to a value, and either takes a byte at least.
        most = source.size + sum(x.segments[0].size for x in self.levels if not isinstance(x, int))
        for level, (side, stride) in zip(self.levels, self._axes(info.shape), strict=True):
            if isinstance(level, int):
                if level != side or max(len(positions), 1) * side > most:
                    raise ValueError("a dense axis does not fit its shape and its values")
                positions = np.add.outer(positions, np.arange(side) * stride).ravel()
                continue
            segments = read_vector(*level.segments).astype(np.int64)
            indices = read_vector(*level.indices).astype(np.int64)
            counts = np.diff(segments)
            if len(segments) != len(positions) + 1 or segments[0] or segments[-1] != len(indices):
                raise ValueError("its segments do not fit its indices")
            if ((counts < 0) | (counts > side)).any() or ((indices < 0) | (indices >= side)).any():
                raise ValueError("an index is outside its shape")
            positions = np.repeat(positions, counts) + indices * stride
        values = read_vector(source, info.numpy_dtype)
        if not len(values) == len(positions) == len(np.unique(positions)):
            raise ValueError("it does not have one value for each position")
        dense = np.zeros(info.size, values.dtype)
        dense[positions] = values
        return dense.reshape(info.shape)

    def _axes(self, shape: tuple[int, ...]) -> list[tuple[int, int]]:
        """Return the length of each level, and its stride in the dense tensor."""
        rank, order = len(shape), self.traversal_order
        if sorted(order) != list(range(rank + len(self.block_map))):
            raise ValueError("its order of traversal does not fit its shape")
        levels = dict(zip(order, self.levels, strict=True))
        axes = [(side, math.prod(shape[axis + 1 :])) for axis, side in enumerate(shape)]
        for inner, axis in enumerate(self.block_map, rank):
            block = levels[inner]
            if not (0 <= axis < rank and isinstance(block, int) and block > 0):
                raise ValueError("its blocks are malformed")
            side, stride = axes[axis]
            if side % block:
                raise ValueError("its blocks do not fit its shape")
            axes[axis] = (side // block, stride * block)
            axes.append((block, stride))
        return [axes[axis] for axis in order]

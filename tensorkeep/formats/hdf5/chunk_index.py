"""Check the chunk indexes of an HDF5 file, in the worker.

The HDF5 library gives the fill value for a chunk that it does not find, and trusts the address, the
size and the skipped filters of one that it finds. The usual index has no checksum to protect these.
"""

from __future__ import annotations

import itertools
import math
from array import array
from collections.abc import Callable, Sequence
from typing import Any

import h5py
import numpy as np

from tensorkeep.formats.hdf5.datasets import Dataset

_FLETCHER32, _SHUFFLE = h5py.h5z.FILTER_FLETCHER32, h5py.h5z.FILTER_SHUFFLE
_FLETCHER32_BYTES = 4


class ChunkIndexChecker:
    """Records in each `Dataset` how many chunks it lacks, and whether its index is damaged."""

    def __init__(self, progress: Callable[[int], None]) -> None:
        self._progress = progress
        self._datasets: list[Dataset] = []
        #: For every chunk: its offset, its size, and the position of its dataset in `_datasets`.
        self._extents = array("Q")

    def add(self, dataset: Dataset, node: Any, filters: Sequence[int]) -> None:
        """Check the index of the h5py dataset `node`, and record the findings in `dataset`."""
        grid = [range(0, n, side) for n, side in zip(dataset.shape, dataset.chunks, strict=True)]
        wanted, found = math.prod(map(len, grid)), self._walk(dataset, node, filters)
        dataset.bad_index |= found > wanted or (
            _SHUFFLE in filters and _has_wrong_shuffle_size(node)
        )
        if found >= wanted > 0:
            found = sum(self._can_find(node, start) for start in itertools.product(*grid))
        dataset.absent_chunks = max(wanted - found, 0)
        nbytes = math.prod(dataset.shape) * dataset.element_bytes
        dataset.absent_bytes = min(dataset.absent_chunks * dataset.chunk_bytes, nbytes)

    def finish(self) -> None:
        """Mark the datasets whose chunks overlap. Another chunk's bytes would pass its checksum."""
        self._progress(len(self._extents) * self._extents.itemsize)
        rows = np.frombuffer(self._extents, np.uint64).reshape(-1, 3)
        offsets, sizes, owners = rows[rows[:, 0].argsort()].T
        overlaps = offsets[:-1] + sizes[:-1] > offsets[1:]
        for owner in {*owners[:-1][overlaps].tolist(), *owners[1:][overlaps].tolist()}:
            self._datasets[owner].bad_index = True

    def _walk(self, dataset: Dataset, node: Any, filters: Sequence[int]) -> int:
        """Check every entry of the index, and count them."""
        owner, first = len(self._datasets), len(self._extents)
        self._datasets.append(dataset)
        kinds = set()

        def note(chunk: Any) -> None:
            self._extents.extend((chunk.byte_offset or 0, chunk.size, owner))
            kinds.add((chunk.filter_mask, chunk.size))

        node.id.chunk_iter(note)
        dtype = node.dtype
        plain_bytes = None if dtype.hasobject else math.prod(dataset.chunks) * dtype.itemsize
        self._progress(len(kinds))
        dataset.bad_index = not all(_is_valid_chunk(filters, *kind, plain_bytes) for kind in kinds)
        return (len(self._extents) - first) // 3

    def _can_find(self, node: Any, start: tuple[int, ...]) -> bool:
        """Tell whether a read would find the chunk at `start`.

        A damaged key in the index misleads that search even though a walk lists the chunk.

        h5py offers that search only as the first step of a read. An empty buffer stops it there.
        """
        self._progress(0)
        try:
            node.id.read_direct_chunk(start, out=bytearray())
        except (ValueError, RuntimeError, OSError) as error:
            return "buffer" in str(error)
        return False


def _has_wrong_shuffle_size(node: Any) -> bool:
    """Tell whether the shuffle is for elements of another size. Fletcher-32 does not cover that."""
    _, sizes, _ = node.id.get_create_plist().get_filter_by_id(_SHUFFLE)
    return not node.dtype.hasobject and sizes != (node.id.get_type().get_size(),)


def _is_valid_chunk(
    filters: Sequence[int], skipped: int, size: int, plain_bytes: int | None
) -> bool:
    """Tell whether a chunk can have `size` bytes, without the filters whose bits are `skipped`."""
    if plain_bytes is None:  # The library itself skips filters for strings of variable length.
        return True
    applied = [each for bit, each in enumerate(filters) if not skipped >> bit & 1]
    # A writer skips a filter that fails, as a compressor can. These two cannot.
    if any(each in filters and each not in applied for each in (_FLETCHER32, _SHUFFLE)):
        return False
    if set(applied) - {_FLETCHER32, _SHUFFLE}:
        return True
    return size == plain_bytes + _FLETCHER32_BYTES * applied.count(_FLETCHER32)

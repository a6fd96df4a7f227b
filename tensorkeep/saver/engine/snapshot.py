"""Copy a reader's values into memory that is used again for each copy."""

from __future__ import annotations

import numpy as np

from tensorkeep.allocation import new_bytes
from tensorkeep.dtypes import Array
from tensorkeep.errors import ResourceExhaustedError
from tensorkeep.executor import Executor, batches, lane
from tensorkeep.formats import Index, Reader, ReadItem
from tensorkeep.formats.memory import MemoryReader, Parts
from tensorkeep.text import byte_size

_ALIGNMENT = 64
_BATCH_BYTES = 4 << 20


class Snapshots:
    """Each `take` overwrites the last, so that must no longer be in use."""

    def __init__(self) -> None:
        self._memory: Array = np.empty(0, np.uint8)
        #: The tensors and ties that `_batches` and `_parts` were laid out for.
        self._layout: object = None
        self._batches: list[list[ReadItem]] = []
        self._parts: dict[str, Parts] = {}

    def take(self, reader: Reader) -> Reader:
        layout = dict(reader.tensors), _twins(reader.index)
        if layout != self._layout:
            self._layout, self._batches, self._parts = None, [], {}
            self._lay_out(reader, layout[1])
            self._layout = layout
        Executor().run(lane(reader.read_tasks(batch)) for batch in self._batches)
        return MemoryReader(reader.index, self._parts)

    def _lay_out(self, reader: Reader, twins: dict[str, str]) -> None:
        offsets, total = {}, 0
        for key, info in reader.tensors.items():
            if key not in twins:
                offsets[key] = total
                total += -(-(info.nbytes or 0) // _ALIGNMENT) * _ALIGNMENT
        if not total <= len(self._memory) <= 2 * total:
            self._memory = np.empty(0, np.uint8)  # The old goes before the new comes.
            self._memory = _allocate(total) if total else self._memory
        items = {}
        for key, offset in offsets.items():
            info, out = reader.tensors[key], None
            if info.nbytes:
                out = np.ndarray(info.shape, info.numpy_dtype, self._memory.data, offset)
            items[key] = reader.item(key, out=out)
        # The largest go first, so that no thread is left with one at the end.
        ordered = sorted(items.values(), key=lambda item: -item.out.nbytes)
        self._batches = [b for b, _ in batches(ordered, lambda item: item.out.nbytes, _BATCH_BYTES)]
        for key in reader.tensors:
            item = items[twins.get(key, key)]
            self._parts[key] = [(item.region, item.out)]


def _twins(index: Index) -> dict[str, str]:
    """From each tied key but the first of its group, to that first."""
    ties = ([key for key in tie if key in index.tensors] for tie in index.origin.ties)
    return {k: t[0] for t in ties for k in t[1:] if index.tensors[k] == index.tensors[t[0]]}


def _allocate(nbytes: int) -> Array:
    try:
        # A forked data loader would keep the old pages, and each snapshot would copy them first.
        return new_bytes(nbytes, inherited=False)
    except MemoryError as error:
        raise ResourceExhaustedError(
            f"A snapshot of {byte_size(nbytes)} does not fit in memory. Nothing was saved. "
            "Save in the foreground, which needs none."
        ) from error

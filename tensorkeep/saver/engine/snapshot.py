"""Copy a reader's values for a background save, into memory that each copy uses again."""

from __future__ import annotations

import numpy as np

from tensorkeep.allocation import new_bytes
from tensorkeep.dtypes import Array
from tensorkeep.errors import ResourceExhaustedError
from tensorkeep.executor import Executor, batches, bounded, lane
from tensorkeep.formats import Reader, ReadItem
from tensorkeep.formats.memory import MemoryReader
from tensorkeep.text import byte_size

_ALIGNMENT = 64
_BATCH_BYTES = 4 << 20


class Snapshots:
    """Takes snapshots. Each overwrites the last, so that must no longer be in use."""

    def __init__(self) -> None:
        self._memory: Array = np.empty(0, np.uint8)
        #: The tensors and ties that `_batches` and `_arrays` were laid out for.
        self._layout: object = None
        self._batches: list[list[ReadItem]] = []
        self._arrays: dict[str, Array] = {}

    def take(self, reader: Reader, label: str) -> Reader:
        """Return a reader of a copy of the values. `label` names the save in any error."""
        tensors, leaders = reader.tensors, reader.index.origin.tie_leaders(reader.tensors)
        twins = {k: at for k, at in leaders.items() if k != at and tensors[k] == tensors[at]}
        if (layout := (dict(tensors), twins)) != self._layout:
            self._layout, self._batches, self._arrays = None, [], {}
            self._lay_out(reader, twins)
            self._layout = layout
        with bounded(reader.session_limits, label, "save"):
            Executor(timed=True).run(lane(reader.read_tasks(batch)) for batch in self._batches)
        snapshot = MemoryReader(reader.index, {}, self._arrays)
        snapshot.session_limits = reader.session_limits
        return snapshot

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
        self._arrays = {key: items[twins.get(key, key)].out for key in reader.tensors}


def _allocate(nbytes: int) -> Array:
    try:
        # A forked data loader would keep the old pages, and each snapshot would copy them first.
        return new_bytes(nbytes, inherited=False)
    except MemoryError as error:
        raise ResourceExhaustedError(
            f"A snapshot of {byte_size(nbytes)} does not fit in memory. Nothing was saved. "
            "Save in the foreground, which needs none."
        ) from error

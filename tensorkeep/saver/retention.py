"""Which checkpoints to keep. Pure: the caller brings the times and does the deleting."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Eviction:
    """The first `count` checkpoints leave the list, and those at `delete` leave the disk too."""

    count: int
    delete: tuple[int, ...]
    mark: float


def evict(times: Sequence[float], *, keep: int, every_seconds: float, mark: float) -> Eviction:
    """Choose among checkpoints saved at `times`, oldest first, so that the last `keep` remain.

    One that was saved at least `every_seconds` after `mark` is spared for good, and becomes the
    mark. This is the rule of TensorFlow's CheckpointManager. Its Saver moves a deadline instead,
    and so spares a whole burst of checkpoints after a pause.
    """
    count, delete = max(len(times) - keep, 0), []
    for position, time in enumerate(times[:count]):
        if time - every_seconds >= mark:
            mark = time
        else:
            delete.append(position)
    return Eviction(count, tuple(delete), mark)

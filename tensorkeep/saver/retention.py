"""Decide which checkpoints to keep. The caller passes in the times, and does the deleting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real

from tensorkeep import validate
from tensorkeep.errors import InvalidArgumentError
from tensorkeep.formats.discovery.ledger import Entry


@dataclass(frozen=True, slots=True)
class Eviction:
    """The result of `evict`: which checkpoints stop being among the latest.

    The first `count` leave the list. Those at the positions in `delete` are also deleted from disk.
    `mark` is the time of the last checkpoint that is kept permanently.
    """

    count: int
    delete: tuple[int, ...]
    mark: float


def evict(times: Sequence[float], *, keep: int, every_seconds: float, mark: float) -> Eviction:
    """Choose which checkpoints to drop so that the last `keep` remain. `times` are oldest first.

    One that was saved at least `every_seconds` after `mark` is kept permanently, and becomes the
    mark. This is the rule of TensorFlow's CheckpointManager. Its Saver moves a deadline instead,
    and so keeps a whole burst of checkpoints after a pause.
    """
    count, delete = max(len(times) - keep, 0), []
    for position, time in enumerate(times[:count]):
        if time - every_seconds >= mark:
            mark = time
        else:
            delete.append(position)
    return Eviction(count, tuple(delete), mark)


@dataclass(frozen=True, slots=True, kw_only=True)
class Retention:
    """The settings that say which checkpoints of a run to keep. The defaults keep them all."""

    max_checkpoints_to_keep: int = 0
    keep_checkpoint_every_n_hours: float | None = None
    keep_best: int = 0
    best_metric: str | None = None
    best_mode: str = "min"

    def __post_init__(self) -> None:
        for name in ("max_checkpoints_to_keep", "keep_best"):
            object.__setattr__(self, name, validate.count(name, getattr(self, name)))
        hours: object = self.keep_checkpoint_every_n_hours
        if hours is not None:
            if not (isinstance(hours, Real) and float(hours) > 0):
                raise InvalidArgumentError(
                    f"keep_checkpoint_every_n_hours is {hours!r:.60}, not above 0."
                )
            finite = float(hours) if math.isfinite(hours) else None
            object.__setattr__(self, "keep_checkpoint_every_n_hours", finite)
        validate.choice("best_mode", self.best_mode, ("min", "max"))
        if not (isinstance(self.best_metric, str) if self.keep_best else self.best_metric is None):
            raise InvalidArgumentError(
                "keep_best and best_metric go together, as in keep_best=2, best_metric='loss' "
                "(--keep-best 2 --metric loss)."
            )

    def may_drop(self, count: int) -> bool:
        """Tell whether any of `count` checkpoints could be surplus."""
        return 0 < self.max_checkpoints_to_keep < count

    def ranked(self, entries: Sequence[Entry]) -> list[Entry]:
        """Return the undamaged entries that have `best_metric`, best first.

        A NaN is left out. In a tie, the older entry comes first.
        """
        sign, name = (1 if self.best_mode == "min" else -1), self.best_metric
        if name is None:
            return []
        scored = (
            e for e in entries if not (e.damaged or math.isnan(e.metrics.get(name, math.nan)))
        )
        return sorted(scored, key=lambda each: sign * each.metrics[name])

    def decide(self, entries: Sequence[Entry], began: float) -> list[tuple[Entry, list[str]]]:
        """Pair each entry with the reasons to keep it. An entry with no reason is to be deleted.

        `entries` are in order of steps, and `began` is when the run began. A damaged entry does not
        count toward `max_checkpoints_to_keep`, and stays while it is among the latest.
        """
        good = [each for each in entries if not each.damaged]
        eviction = evict(
            [each.time for each in good],
            keep=self.max_checkpoints_to_keep or len(good),
            every_seconds=(self.keep_checkpoint_every_n_hours or math.inf) * 3600,
            mark=max([began, *(each.time for each in good if each.periodic)]),
        )
        newly_periodic = {good[n].step for n in set(range(eviction.count)) - set(eviction.delete)}
        oldest = good[eviction.count].step if eviction.count else 0
        best = {each.step for each in self.ranked(entries)[: self.keep_best]}
        decided = []
        for each in entries:
            periodic = each.periodic or each.step in newly_periodic
            reasons = {
                "latest": each.step >= oldest,
                "best": each.step in best,
                "pinned": each.pinned,
                "periodic": periodic,
            }
            entry = replace(each, periodic=True) if each.step in newly_periodic else each
            decided.append((entry, [reason for reason, holds in reasons.items() if holds]))
        return decided

"""Which checkpoints to keep. Pure: the caller brings the times and does the deleting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real

from tensorkeep.errors import InvalidArgumentError
from tensorkeep.formats.discovery.ledger import Entry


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


def check_count(value: object, name: str, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InvalidArgumentError(f"{name} is {value!r:.60}. Give an integer of {least} or more.")
    return int(value)


@dataclass(frozen=True, slots=True, kw_only=True)
class Retention:
    """The part of a policy that says what stays. By default everything does."""

    max_checkpoints_to_keep: int = 0
    keep_checkpoint_every_n_hours: float | None = None
    keep_best: int = 0
    best_metric: str | None = None
    best_mode: str = "min"

    def __post_init__(self) -> None:
        for name in ("max_checkpoints_to_keep", "keep_best"):
            object.__setattr__(self, name, check_count(getattr(self, name), name))
        hours: object = self.keep_checkpoint_every_n_hours
        if hours is not None:
            if not (isinstance(hours, Real) and float(hours) > 0):
                raise InvalidArgumentError(
                    f"keep_checkpoint_every_n_hours is {hours!r:.60}, not above 0."
                )
            finite = float(hours) if math.isfinite(hours) else None
            object.__setattr__(self, "keep_checkpoint_every_n_hours", finite)
        if self.best_mode not in ("min", "max"):
            raise InvalidArgumentError(f"best_mode is {self.best_mode!r:.60}, not 'min' or 'max'.")
        if not (isinstance(self.best_metric, str) if self.keep_best else self.best_metric is None):
            raise InvalidArgumentError(
                "keep_best and best_metric go together, as in keep_best=2, best_metric='loss' "
                "(--keep-best 2 --metric loss)."
            )

    def ranked(self, entries: Sequence[Entry]) -> list[Entry]:
        """Return those that have the metric, best first. NaN has no rank; a tie goes by age."""
        sign, name = (1 if self.best_mode == "min" else -1), self.best_metric
        if name is None:
            return []
        scored = (
            e for e in entries if not (e.damaged or math.isnan(e.metrics.get(name, math.nan)))
        )
        return sorted(scored, key=lambda each: sign * each.metrics[name])

    def decide(self, entries: Sequence[Entry], began: float) -> list[tuple[Entry, list[str]]]:
        """Give each entry, in order of steps, with the reasons to keep it. With none, it goes.

        A damaged one takes no good one's place, and stays while it is among the latest.
        """
        good = [each for each in entries if not each.damaged]
        eviction = evict(
            [each.time for each in good],
            keep=self.max_checkpoints_to_keep or len(good),
            every_seconds=(self.keep_checkpoint_every_n_hours or math.inf) * 3600,
            mark=max([began, *(each.time for each in good if each.periodic)]),
        )
        spared = {good[n].step for n in set(range(eviction.count)) - set(eviction.delete)}
        oldest = good[eviction.count].step if eviction.count else 0
        best = {each.step for each in self.ranked(entries)[: self.keep_best]}
        decided = []
        for each in entries:
            periodic = each.periodic or each.step in spared
            reasons = {
                "latest": each.step >= oldest,
                "best": each.step in best,
                "pinned": each.pinned,
                "periodic": periodic,
            }
            entry = replace(each, periodic=True) if each.step in spared else each
            decided.append((entry, [reason for reason, holds in reasons.items() if holds]))
        return decided

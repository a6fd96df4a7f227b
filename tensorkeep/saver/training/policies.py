"""When a `CheckpointManager` saves, and what it keeps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass, fields
from typing import Literal

from tensorkeep.saver.retention import Retention, check_count
from tensorkeep.saver.training.schedules import Mark, check_seconds, due_by_steps, due_by_time


class CheckpointConfig(ABC):
    """The base of the policies. They are pure: the manager brings the step and the time."""

    @abstractmethod
    def is_due(self, step: int, now: float, last: Mark) -> bool:
        """`last` has the `step` and `time` of the last scheduled save.

        Before there is one, `time` is None and `step` is where the run began or resumed.
        """


def retention_in(policy: CheckpointConfig) -> Retention:
    names = (each.name for each in fields(Retention))
    return Retention(**{name: getattr(policy, name) for name in names if hasattr(policy, name)})


@dataclass(frozen=True)
class NoCheckpoints(CheckpointConfig):
    """Save only when forced to, and delete nothing."""

    def is_due(self, step: int, now: float, last: Mark) -> bool:
        return False


@dataclass(frozen=True)
class StepBasedCheckpoints(CheckpointConfig):
    """Save at the first multiple of `steps`, and then whenever that many steps have passed.

    The last `max_checkpoints_to_keep` stay (0 keeps all). So do one for each
    `keep_checkpoint_every_n_hours`, and the `keep_best` with the lowest `best_metric` (the highest,
    with `best_mode="max"`).
    """

    steps: int = 1000
    max_checkpoints_to_keep: int = 5
    keep_checkpoint_every_n_hours: float | None = 10000
    _: KW_ONLY
    keep_best: int = 0
    best_metric: str | None = None
    best_mode: Literal["min", "max"] = "min"

    def __post_init__(self) -> None:
        check_count(self.steps, "steps", 1)
        retention_in(self)

    def is_due(self, step: int, now: float, last: Mark) -> bool:
        return due_by_steps(self.steps, step, last)


@dataclass(frozen=True)
class TimeBasedCheckpoints(CheckpointConfig):
    """Save at once, and then whenever `seconds` have passed. Keeps as `StepBasedCheckpoints`."""

    seconds: float = 600
    max_checkpoints_to_keep: int = 5
    keep_checkpoint_every_n_hours: float | None = 10000
    _: KW_ONLY
    keep_best: int = 0
    best_metric: str | None = None
    best_mode: Literal["min", "max"] = "min"

    def __post_init__(self) -> None:
        check_seconds(self.seconds, "seconds")
        retention_in(self)

    def is_due(self, step: int, now: float, last: Mark) -> bool:
        return due_by_time(self.seconds, now, last)

"""The policies that say when a `CheckpointManager` saves, and what it keeps."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, fields
from typing import Literal

from tensorkeep.saver.retention import Retention
from tensorkeep.saver.training.schedules import EverySeconds, EverySteps, Never, Schedule


class CheckpointConfig(Schedule):
    """The base of the checkpoint policies. Each has an `is_due`, which says when to save."""


def retention_in(policy: CheckpointConfig) -> Retention:
    """Return a policy's retention settings, checked. Those that it lacks keep everything."""
    names = (each.name for each in fields(Retention))
    return Retention(**{name: getattr(policy, name) for name in names if hasattr(policy, name)})


@dataclass(frozen=True)
class _RetainingConfig(CheckpointConfig):
    """The retention fields of a policy.

    List it before the schedule among the bases, so that the interval is the first argument.
    """

    max_checkpoints_to_keep: int = 5
    keep_checkpoint_every_n_hours: float | None = 10000
    _: KW_ONLY
    keep_best: int = 0
    best_metric: str | None = None
    best_mode: Literal["min", "max"] = "min"


@dataclass(frozen=True)
class NoCheckpoints(CheckpointConfig, Never):
    """Save only when forced to, and delete nothing."""


@dataclass(frozen=True)
class StepBasedCheckpoints(_RetainingConfig, EverySteps):
    """Save at the first multiple of `steps`, and then whenever that many steps have passed.

    The last `max_checkpoints_to_keep` stay (0 keeps all). So do one for each
    `keep_checkpoint_every_n_hours`, and the `keep_best` with the lowest `best_metric` (the highest,
    with `best_mode="max"`).
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        retention_in(self)


@dataclass(frozen=True)
class TimeBasedCheckpoints(_RetainingConfig, EverySeconds):
    """Save at once, and then whenever `seconds` have passed.

    The other fields say what to keep, as in `StepBasedCheckpoints`.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        retention_in(self)

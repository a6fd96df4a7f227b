"""The schedules by step and by time that checkpoints and summaries share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass

from tensorkeep import validate


@dataclass(frozen=True, slots=True)
class Mark:
    """The step and time from which an interval counts. With no time, nothing has been due yet."""

    step: int
    time: float | None = None


class Schedule(ABC):
    """Says when a recurring job is due. It has no state: the caller passes in the step and time."""

    @abstractmethod
    def is_due(self, step: int, now: float, last: Mark) -> bool:
        """Tell whether the job is due at `step` and at the time `now`.

        `last` has the `step` and `time` at which it was last due. Before that has happened, `time`
        is None and `step` is where the run began or resumed.
        """


class Never(Schedule):
    def is_due(self, step: int, now: float, last: Mark) -> bool:
        return False


@dataclass(frozen=True)
class EverySteps(Schedule):
    """Due at the first multiple of `steps`, and then whenever that many steps have passed.

    A loop that never meets a multiple is first due `steps` after it began.
    """

    steps: int = 1000

    def __post_init__(self) -> None:
        validate.count("steps", self.steps, 1)

    def is_due(self, step: int, now: float, last: Mark) -> bool:
        return step >= last.step + self.steps or (last.time is None and step % self.steps == 0)


@dataclass(frozen=True)
class EverySeconds(Schedule):
    """Due at once, then whenever `seconds` have passed, and when the clock has been set back."""

    seconds: float = 600

    def __post_init__(self) -> None:
        validate.seconds("seconds", self.seconds)

    def is_due(self, step: int, now: float, last: Mark) -> bool:
        return last.time is None or not last.time <= now < last.time + self.seconds

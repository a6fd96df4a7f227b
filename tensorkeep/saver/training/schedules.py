"""When something that recurs in a training loop is next due. Pure: the caller brings the time."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Real

from tensorkeep.errors import InvalidArgumentError


@dataclass(frozen=True, slots=True)
class Mark:
    """The step and time from which an interval counts. With no time, nothing has been due yet."""

    step: int
    time: float | None = None


def due_by_steps(every: int, step: int, last: Mark) -> bool:
    """First at a multiple, then a whole interval later. A loop that meets no multiple is served."""
    return step >= last.step + every or (last.time is None and step % every == 0)


def due_by_time(seconds: float, now: float, last: Mark) -> bool:
    """At once, then after each interval, and when the clock has been set back."""
    return last.time is None or not last.time <= now < last.time + seconds


def check_seconds(value: object, name: str) -> None:
    if isinstance(value, bool) or not (isinstance(value, Real) and float(value) >= 0):
        raise InvalidArgumentError(f"{name} is {value!r:.60}. Give a number of 0 or more.")

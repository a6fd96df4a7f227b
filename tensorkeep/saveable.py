"""What the saver needs of a variable, whoever owns it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from tensorkeep.dtypes import Array
from tensorkeep.executor import Limits
from tensorkeep.regions import Region
from tensorkeep.tensors import TensorInfo


class Saveable(Protocol):
    """Holds `region` of the tensor that `info` describes: all of it, unless it is a partition."""

    @property
    def info(self) -> TensorInfo: ...

    @property
    def region(self) -> Region: ...

    @property
    def device(self) -> str: ...

    def read(self) -> Array:
        """Return the value, which the caller will not change."""

    def assign(self, value: Array) -> None:
        """Take `value`, of the right dtype and shape, which the caller will not use again."""


#: Takes a new value as slabs in C order, whose regions count from the variable's own origin.
Fill = Callable[[Iterable[tuple[Region, Array]]], None]


class Room(Protocol):
    def require(self, names: list[str], nbytes: int) -> None:
        """Raise ResourceExhaustedError unless `nbytes` are free."""


@dataclass(frozen=True, slots=True)
class Need:
    """Memory that an assignment takes for good or, if `passing`, only while it lasts."""

    room: Room
    name: str
    nbytes: int
    passing: bool = False


class Resident(ABC):
    """What more the saver needs of a `Saveable` that lives on a session's device."""

    @abstractmethod
    def limits(self) -> Limits | None:
        """Return its session's limits, for an operation that begins now."""

    @abstractmethod
    def needs(self, value: Array | None) -> list[Need]:
        """Return the memory that taking `value` would add. None is a value not yet read."""

    def streams(self) -> bool:
        """Tell whether it is outside NumPy's memory, and so should be restored by `filler`."""
        return False

    def filler(self) -> Fill:
        """Get ready for a new value, and return what takes it."""
        raise NotImplementedError


def limits_of(saveables: Iterable[object]) -> Limits | None:
    """Return the limits of the first session that any of them was made in."""
    return next(filter(None, (s.limits() for s in saveables if isinstance(s, Resident))), None)

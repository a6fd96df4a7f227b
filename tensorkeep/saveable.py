"""A live tensor as the saver sees it, whoever owns it and wherever it lies.

A `Saveable` describes the whole tensor, and has a `Piece` for each region that this process can
reach: one for a plain array, and one for each partition of a variable or each local shard.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

from tensorkeep.dtypes import Array
from tensorkeep.executor import Limits
from tensorkeep.regions import Region
from tensorkeep.tensors import TensorInfo


class MemoryBudget(Protocol):
    def require(self, names: list[str], nbytes: int) -> None:
        """Raise ResourceExhaustedError unless `nbytes` are free."""


@dataclass(frozen=True, slots=True)
class MemoryNeed:
    """Memory that an assignment takes for good or, if `is_temporary`, only while it lasts."""

    budget: MemoryBudget
    nbytes: int
    is_temporary: bool = False


class Memory(NamedTuple):
    """Where the elements of a strided tensor lie. Strides are in bytes."""

    device: str
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int


class Piece:
    """Reads and assigns one region of a tensor, by the two functions or in a subclass."""

    device = ""
    #: Whether `read` copies the values, and so should wait until they are needed.
    copies = False
    #: Whether it is outside NumPy's memory, and takes a large value in slabs through `fill`.
    streams = False
    #: Whether the array that it is given becomes its memory, so that a second read saves nothing.
    keeps = False
    #: Whether other pieces may share its memory, so that it cannot be a decoder's to work in.
    overlaps = False
    #: Its session's bounds on the threads and the time of a save or a restore.
    limits: Limits | None = None
    #: If it lives in a cluster's task, what stands for it in a call to that task.
    handle: Any = None
    _wait: Callable[[], None] | None = None

    def __init__(
        self,
        read: Callable[[], Array] | None = None,
        assign: Callable[[Array], object] | None = None,
        *,
        copies: bool = False,
        wait: Callable[[], None] | None = None,
    ) -> None:
        self._read, self._assign, self.copies, self._wait = read, assign, copies, wait

    @staticmethod
    def of(values: Array) -> Piece:
        """Return a piece that only gives `values`."""
        return Piece(lambda: values)

    def read(self) -> Array:
        """Return the values, which the caller will not change."""
        assert self._read
        return self._read()

    def assign(self, values: Array) -> None:
        """Take `values`, of the right dtype and shape, which the caller will not use again."""
        assert self._assign
        self._assign(values)

    def buffer(self) -> Array | None:
        """Return its own memory, which the caller is about to overwrite, if it is on the host."""
        return None

    def fill(self, slabs: Iterable[tuple[Region, Array]]) -> None:
        """Take a new value as slabs in C order, whose regions count from the piece's own origin."""
        raise NotImplementedError

    def needs(self, values: Array | None) -> list[MemoryNeed]:
        """Return the memory that assigning `values` would add. None is a value not yet read."""
        return []

    def wait(self) -> None:
        """Finish the work that this thread has queued on its device, which others cannot see."""
        if self._wait:
            self._wait()

    def lend(self) -> Piece:
        """Return a piece for one save to read on any thread. Unless that copies, it is read now."""
        self.wait()
        return self if self.copies else Piece.of(self.read())


@dataclass(slots=True, kw_only=True)
class Saveable:
    """One tensor of a live object."""

    info: TensorInfo
    pieces: Mapping[Region, Piece] = field(default_factory=dict)
    #: Gives a new tensor of the same kind on the same devices, from an array for each piece.
    make: Callable[..., object] | None = None
    #: Why it has no values, why it cannot change in place, and why there is no `make`.
    cannot_read: str = ""
    cannot_assign: str = ""
    cannot_make: str = "it is a variable. Use tensorkeep.restore"
    #: Whether it only holds a place in its tree, so that even a restore in place makes it anew.
    is_placeholder: bool = False
    #: Whether other processes of a job hold the rest of it.
    is_sharded: bool = False
    #: The mesh or model that it belongs to. Between ranks, two owners' copies must be equal.
    owner: Hashable = None
    #: Equal for the saveables that are one variable.
    identity: Hashable = None
    #: Where it is a view, which another tensor's elements may share.
    memory: Memory | None = None
    framework: str | None = None
    #: If it is the integers behind JAX's typed random keys, the name of their generator.
    generator: str = ""

    def __post_init__(self) -> None:
        self.pieces = self.pieces or {Region.whole(self.info.shape): Piece()}

    @staticmethod
    def whole(info: TensorInfo, piece: Piece, **fields: Any) -> Saveable:
        """Return a tensor that is all in one piece."""
        return Saveable(info=info, pieces={Region.whole(info.shape): piece}, **fields)

    @property
    def in_tasks(self) -> bool:
        return any(piece.handle for piece in self.pieces.values())

    def lend(self) -> Saveable:
        return replace(self, pieces={at: piece.lend() for at, piece in self.pieces.items()})


def wait_for(saveables: Iterable[Saveable]) -> None:
    """Finish the work that this thread has queued on their devices."""
    for each in saveables:
        for piece in each.pieces.values():
            piece.wait()


def limits_of(saveables: Iterable[Saveable]) -> Limits | None:
    """Return the limits of the first session that any of them was made in."""
    return next((p.limits for each in saveables for p in each.pieces.values() if p.limits), None)

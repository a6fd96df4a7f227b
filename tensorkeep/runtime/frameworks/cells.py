"""What an adapter makes of a framework's objects: cells, branches and layouts.

An adapter returns None for what is not its framework's, and raises ValueError, with a clause that
says why, for what is and cannot be handled.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tensorkeep.dtypes import Array
from tensorkeep.regions import Region
from tensorkeep.tensors import TensorInfo

#: What stands for `read` in a cell whose values are there, but not all in this process.
SPREAD = (
    "it is spread over several processes, so it can be neither copied for a background save nor "
    "kept by a CheckpointManager. Use tensorkeep.save, which every process of a job must call"
)


class Memory(NamedTuple):
    """Where the elements of a strided tensor lie. Strides are in bytes."""

    device: str
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int


@dataclass(slots=True, kw_only=True)
class Cell:
    """One tensor in a live object."""

    info: TensorInfo
    #: Gives the values, which the caller will not change. Text instead says why there are none.
    read: Callable[[], Array] | str
    #: Changes the tensor in place. Text instead says why nothing can.
    store: Callable[[Any], object] | str
    #: Gives a new tensor of the same kind, on the same devices. Text instead says why not.
    make: Callable[[Any], object] | str = "it is a variable. Use tensorkeep.restore"
    #: Equal for the cells that are one variable.
    identity: Hashable = None
    #: Where it is a view, which another tensor's elements may share.
    memory: Memory | None = None
    #: Whether `read` copies the values, and so should wait until they are needed.
    copies: bool = False
    framework: str | None = None
    #: If it is sharded over a job, this process's regions, each with what reads it. `store` and
    #: `make` then take a dict of arrays by those regions.
    shards: Mapping[Region, Callable[[], Array]] = field(default_factory=dict)
    #: If some of it is in a cluster's tasks, the saveables of all its parts.
    residents: Sequence[Any] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Branch:
    """An object that is seen as the tree `children`."""

    children: Any
    #: Gives a new object with other children.
    build: Callable[[Any], object] | None = None
    #: Puts other children into this very object.
    load: Callable[[Any], object] | None = None
    #: Copies the object's present state (by default `children`), and gives its undoing.
    back_up: Callable[[], Callable[[], object]] | None = None
    #: Whether `load` runs the user's code, which may look at what comes before it in the tree.
    is_custom: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    """A Keras model as its own HDF5 file would hold it."""

    cells: dict[str, Cell] = field(default_factory=dict)
    #: The attributes of each group, by path.
    attributes: dict[str, Mapping[str, str | list[str]]] = field(default_factory=dict)
    #: The architecture as JSON, if the model can describe itself.
    config: str = ""
    #: For the keys that are not the model's weights: "optimizer" or "metric".
    extras: dict[str, str] = field(default_factory=dict)
    #: For each optimizer's group, the identities of the variables that its slots are listed for.
    trained: dict[str, list[Hashable]] = field(default_factory=dict)
    #: Each is called after a restore, with the keys that it changed.
    hooks: list[Callable[[Set[str]], None]] = field(default_factory=list)

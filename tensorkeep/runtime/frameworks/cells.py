"""What an adapter makes of a framework's objects: cells, branches and layouts.

An adapter returns None for what is not its framework's, and raises ValueError, with a clause that
says why, for what is and cannot be handled.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Set
from dataclasses import dataclass, field
from typing import Any

from tensorkeep.dtypes import Array
from tensorkeep.tensors import TensorInfo


@dataclass(slots=True, kw_only=True)
class Cell:
    """One tensor in a live object."""

    info: TensorInfo
    #: Gives the values, which the caller will not change. Text instead says why there are none.
    read: Callable[[], Array] | str
    #: Changes the tensor in place. Text instead says why nothing can.
    store: Callable[[Array], object] | str
    #: Gives a new tensor of the same kind, on the same devices. Text instead says why not.
    make: Callable[[Array], object] | str = "it is a variable. Use tensorkeep.restore"
    #: Equal for the cells that are one variable.
    identity: Hashable = None
    #: Whether `read` copies the values, and so should wait until they are needed.
    copies: bool = False
    framework: str | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Branch:
    """An object that is seen as the tree `children`."""

    children: Any
    #: Gives a new object with other children.
    build: Callable[[Any], object] | None = None
    #: Puts other children into this very object.
    load: Callable[[Any], object] | None = None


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
    #: Each is called after a restore, with the keys that it changed.
    hooks: list[Callable[[Set[str]], None]] = field(default_factory=list)

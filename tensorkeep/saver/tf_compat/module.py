"""Objects that hold variables, and the edges by which a checkpoint walks from one to the next."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass
from functools import cached_property
from types import MemberDescriptorType
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from tensorkeep.errors import InvalidArgumentError, InvalidTypeError, MissingKeyError
from tensorkeep.runtime import PartitionedVariable, Variable, watchers
from tensorkeep.saver.tf_compat.object_walk import ObjectWalk

Leaf = Variable | PartitionedVariable

_INTERNAL = ("_tk_name", "_tk_slots", "_tk_restores")


class _Pending(Protocol):
    def catch_up(self, module: Module | None = None, value: object = None) -> None: ...


class Module:
    """A base class whose attributes a `Checkpoint` tracks.

    Those are variables, modules, and any nesting of lists, tuples, dicts and dataclasses. These are
    kept as they are given, not wrapped. A module that is an optimizer keeps its state in slots.
    """

    def __init__(self, name: str | None = None) -> None:
        vars(self)["_tk_name"] = name

    @cached_property  # Unlike a property, this lets a subclass assign a `name` of its own.
    def name(self) -> str:
        snake = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(self).__name__).lower()
        return vars(self).get("_tk_name") or snake

    def __setattr__(self, name: str, value: object) -> None:
        before = vars(self).copy() if vars(self).get("_tk_restores") else None
        if name in vars(self) and is_tracked(value) and not is_tracked(vars(self)[name]):
            del vars(self)[name]  # The order in which edges appear decides a tied variable's key.
        super().__setattr__(name, value)
        if before is not None and is_tracked(value):
            try:
                catch_up(self, value)
            except BaseException:
                vars(self).clear()
                vars(self).update(before)
                raise

    def __getstate__(self) -> dict[str, Any]:
        catch_up(self)
        return {name: value for name, value in vars(self).items() if name != "_tk_restores"}

    @property
    def variables(self) -> tuple[Leaf, ...]:
        """Every variable that this module tracks, each once, nearest first and slots last."""
        return tuple(Structure(self).leaves())

    def add_slot(
        self, variable: Leaf, slot_name: str, initial_value: ArrayLike | None = None
    ) -> Leaf:
        """Return the state `slot_name` for `variable`, made (as zeros) if it is not yet there.

        A slot is saved when both this module and `variable` are in the checkpoint.
        """
        if not isinstance(variable, Leaf) or not isinstance(slot_name, str):
            raise InvalidTypeError("add_slot takes a variable and the slot's name.")
        catch_up(self)
        slots = vars(self).setdefault("_tk_slots", {}).setdefault(slot_name, {})
        if variable not in slots:
            value = (
                np.zeros(variable.shape, variable.dtype) if initial_value is None else initial_value
            )
            name = f"{self.name}/{variable.name.removesuffix(':0')}/{slot_name}"
            if isinstance(variable, PartitionedVariable) and np.shape(value) != variable.shape:
                slots[variable] = Variable(value, name=name, device=variable.parts[0].device)
            elif isinstance(variable, Variable):
                slots[variable] = Variable(value, name=name, device=variable.device)
            else:
                axis, devices = variable.axis, [part.device for part in variable]
                parts = [part.shape[axis] for part in variable]
                slots[variable] = PartitionedVariable(
                    value, name=name, parts=parts, axis=axis, devices=devices
                )
        return self.get_slot(variable, slot_name)

    def get_slot(self, variable: Leaf, slot_name: str) -> Leaf:
        catch_up(self)
        slot = slots_of(self).get(slot_name, {}).get(variable)
        if slot is None:
            raise MissingKeyError(f"{variable!r} has no slot {slot_name!r}. Call add_slot first.")
        return slot


def slots_of(holder: object) -> dict[str, dict[Leaf, Leaf]]:
    found: dict[str, dict[Leaf, Leaf]] = getattr(holder, "__dict__", {}).get("_tk_slots", {})
    return found


def slots_in(holder: object) -> Iterator[tuple[Leaf, str, Leaf]]:
    """Give the variable, the name and the value of each of an optimizer's slots."""
    for name, slots in slots_of(holder).items():
        yield from ((variable, name, slot) for variable, slot in slots.items())


def pending_restores(module: Module) -> list[_Pending]:
    """Return the restores, oldest first, that wait for variables to be attached to `module`."""
    found: list[_Pending] = vars(module).setdefault("_tk_restores", [])
    return found


def catch_up(module: Module, attached: object = None) -> None:
    """Let `module`'s restores look at what was just `attached` to it, or else at everything."""
    if vars(module).get("_tk_restores") and not watchers.is_quiet():
        with watchers.quietly():
            for restore in pending_restores(module)[::-1]:
                restore.catch_up(None if attached is None else module, attached)


def is_tracked(value: object) -> bool:
    containers = (list, tuple, deque, Mapping, set, frozenset)
    return isinstance(value, (Leaf, Module, *containers)) or is_dataclass(type(value))


class Structure:
    """Finds the edges of modules and containers. `root` also has those of `extra`."""

    def __init__(self, root: object, extra: Module | None = None) -> None:
        self.root = root
        self.extra = extra
        #: The object that the user restores through.
        self.owner = extra or root

    def edges(self, holder: object) -> dict[str, object]:
        edges = _edges(holder)
        if holder is self.root and self.extra is not None:
            for name, child in _edges(self.extra).items():
                if edges.setdefault(name, child) is not child:
                    raise InvalidArgumentError(
                        f"The checkpoint and its root both have {name!r}. Rename one of them."
                    )
        return edges

    def walk(self, start: object = None) -> ObjectWalk:
        """Return the objects and slots that can be reached from `start` or the root."""
        walk = ObjectWalk(self.edges)
        walk.add(self.root if start is None else start)
        walk.add_slots(lambda holder, _: slots_in(holder))
        return walk

    def leaves(self, start: object = None) -> list[Leaf]:
        return [each for each in self.walk(start).found if isinstance(each, Leaf)]


def _edges(holder: object) -> dict[str, object]:
    pairs: list[tuple[object, object]]
    if isinstance(holder, Module) or is_dataclass(type(holder)):
        pairs = [
            pair for pair in getattr(holder, "__dict__", {}).items() if pair[0] not in _INTERNAL
        ]
        for kind in type(holder).__mro__:
            members = (k for k, v in vars(kind).items() if isinstance(v, MemberDescriptorType))
            pairs += [(name, getattr(holder, name, None)) for name in members]  # From __slots__.
    elif isinstance(holder, Mapping):
        pairs = list(holder.items())
    elif isinstance(holder, list | tuple | deque):
        pairs = [*zip(getattr(holder, "_fields", ()), holder, strict=False), *enumerate(holder)]
    elif isinstance(holder, set | frozenset):
        pairs = [(None, member) for member in holder]
    else:
        return {}
    edges: dict[str, object] = {}
    for name, child in pairs:
        if not is_tracked(child):
            continue
        if isinstance(name, str | int) and str(name) not in edges:
            edges[str(name)] = child
        elif Structure(child).leaves():
            place = "a set" if name is None else f"a dict under the key {name!r}"
            raise InvalidTypeError(
                f"{child!r:.80} is in {place}, so it has no path to be saved under. "
                "Put it in a list, or in a dict whose keys are distinct as text."
            )
    return edges

"""Objects that hold variables, and the edges by which a checkpoint walks from one to the next."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Mapping
from dataclasses import is_dataclass
from functools import cached_property
from types import MemberDescriptorType
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from tensorkeep.errors import InvalidArgumentError, InvalidTypeError, MissingKeyError
from tensorkeep.graph_mapping.builder import DraftNode
from tensorkeep.runtime import PartitionedVariable, Variable, watchers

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
        return tuple(leaf for leaf, _ in Structure(self).leaves())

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


def pending_restores(module: Module) -> list[_Pending]:
    """The restores, oldest first, that `module` keeps alive for variables yet to be attached."""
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
    """The objects that can be reached from `root`, which has `extra` edges besides its own."""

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

    def _walk(self, start: object) -> tuple[list[object], dict[int, DraftNode]]:
        objects = [self.root if start is None else start]
        nodes = {id(objects[0]): DraftNode()}
        for holder in objects:
            for name, child in self.edges(holder).items():
                if id(child) not in nodes:
                    nodes[id(child)] = DraftNode()
                    objects.append(child)
                nodes[id(holder)].children[name] = nodes[id(child)]
        return objects, nodes

    def objects(self, start: object = None) -> list[object]:
        return self._walk(start)[0]

    def draft(self, start: object = None) -> tuple[DraftNode, list[tuple[Leaf, DraftNode]]]:
        """Return the graph from `start` or the root, and each variable with its node."""
        objects, nodes = self._walk(start)
        leaves = [(each, nodes[id(each)]) for each in objects if isinstance(each, Leaf)]
        for holder in objects:
            for name, slots in slots_of(holder).items():
                for variable, slot in slots.items():
                    if id(variable) in nodes:
                        node = nodes.get(id(slot)) or DraftNode()
                        if id(slot) not in nodes:
                            leaves.append((slot, node))
                        nodes[id(holder)].slots[nodes[id(variable)], name] = node
        return nodes[id(objects[0])], leaves

    def leaves(self, start: object = None) -> list[tuple[Leaf, DraftNode]]:
        return self.draft(start)[1]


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

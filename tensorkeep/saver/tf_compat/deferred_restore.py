"""Match live objects with a checkpoint, now and as more of them appear."""

from __future__ import annotations

import itertools
import math
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from tensorkeep.dtypes import Array
from tensorkeep.errors import CorruptCheckpointError, Mismatch
from tensorkeep.formats import Reader
from tensorkeep.graph_mapping import ObjectGraph, Slot
from tensorkeep.graph_mapping.builder import COUNTER, VARIABLE, leading_to, paths_from
from tensorkeep.graph_mapping.match import KeyMatch, match_keys, walk_together
from tensorkeep.runtime import watchers
from tensorkeep.runtime.devices.memory import size_of
from tensorkeep.runtime.partitioned import saveable_of
from tensorkeep.saveable import MemoryNeed, Piece, Saveable
from tensorkeep.saver.distributed.tasks import TASKS
from tensorkeep.saver.engine.computed import read_graph
from tensorkeep.saver.engine.read import assign_all, assignments_of
from tensorkeep.saver.tf_compat.module import Leaf, Module, Structure, pending_restores, slots_of
from tensorkeep.saver.tf_compat.var_list import parts_of
from tensorkeep.tensors import GRAPH_KEY, TensorInfo
from tensorkeep.text import quoted

_ADVICE = "Change these variables, or leave them out of the Checkpoint."

#: The number of the latest restore that set each variable. An older one never overrides it.
_RESTORED_BY: weakref.WeakKeyDictionary[Leaf, int] = weakref.WeakKeyDictionary()
#: Restores that wait on a plain list or dict which no module holds, and so nothing else keeps.
_UNOWNED: set[DeferredRestore] = set()
_NUMBERS = itertools.count()


@dataclass
class _Matches:
    """What one walk found. It takes effect only if every value can be restored."""

    keys: dict[Leaf, list[str]] = field(default_factory=lambda: defaultdict(list))
    new_slots: list[tuple[Module, Leaf, str, str]] = field(default_factory=list)
    mismatches: list[Mismatch] = field(default_factory=list)
    nodes: dict[tuple[int, int], object] = field(default_factory=dict)


class DeferredRestore(ABC):
    """A restore that gives each stored value to the variables that first take its place."""

    def __init__(self, structure: Structure, reader: Reader, keys: Iterable[str]) -> None:
        self.structure = structure
        self.reader = reader
        self.waiting = dict.fromkeys(keys)
        self.matched: dict[Leaf, str] = {}
        self.closed = self.deferring = False
        self._number = next(_NUMBERS)
        self._keepers: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        self._settled: weakref.WeakSet[object] = weakref.WeakSet()

    @abstractmethod
    def _match(self, module: Module | None, value: object) -> _Matches:
        """Look from the root or, if `value` has just been attached to `module`, from there."""

    @abstractmethod
    def _wanted_by(self, matches: _Matches) -> Iterable[object]:
        """Give the objects to which a variable for a waiting value could still be attached."""

    @abstractmethod
    def _is_unfinished(self, container: object) -> bool:
        """Tell whether a list or dict may yet be given a variable for a waiting value."""

    def waits_on_unowned(self) -> bool:
        queue = list(self.structure.edges(self.structure.owner).values())
        seen = set()
        for each in queue:
            if id(each) not in seen and not isinstance(each, Module | Leaf):
                seen.add(id(each))
                if not isinstance(each, tuple) and self._is_unfinished(each):
                    return True
                queue += self.structure.edges(each).values()
        return False

    def catch_up(self, module: Module | None = None, value: object = None) -> None:
        self._take(self._match(module, value))

    def _take(self, matches: _Matches) -> None:
        self._apply(matches)
        if not self.waiting:
            self.close()
            return
        for holder in self._wanted_by(matches):
            if isinstance(holder, Module) and id(holder) not in self._keepers:
                self._keepers[id(holder)] = holder
                pending_restores(holder).append(self)

    def before_use(self, buffer: object) -> None:
        if buffer not in self._settled:
            matches = self._match(None, None)
            # What is wrong with other variables must not fail the use of this one.
            if any(each._buffer is buffer for leaf in matches.keys for each in parts_of(leaf)):
                self._take(matches)

    def close(self) -> None:
        self.closed = True
        watchers.unwatch(self)
        _UNOWNED.discard(self)
        for module in list(self._keepers.values()):
            pending_restores(module).remove(self)
        self._keepers.clear()

    def _apply(self, matches: _Matches) -> None:
        targets: list[tuple[str, Saveable]] = []
        for leaf, keys in matches.keys.items():
            if len(keys) > 1:
                message = f"{leaf.name!r} is one variable here, but was saved as {quoted(keys)}"
                matches.mismatches.append(Mismatch("ambiguous", leaf.name, tuple(keys), message))
            elif _RESTORED_BY.get(leaf, -1) < self._number:
                targets.append((keys[0], saveable_of(leaf)))
        for module, leaf, name, key in matches.new_slots:
            info = self.reader.tensors[key]
            targets.append((key, Saveable.whole(info, _NewSlot(module, leaf, name, info))))
        if targets or matches.mismatches:
            # Several variables may stand in one node's place, and each must fit.
            for key, saveable in targets:
                if (stored := self.reader.tensors.get(key)) != saveable.info:
                    own = {key: stored} if stored else {}
                    matches.mismatches += match_keys(
                        {key: saveable.info}, {key: [key]}, own
                    ).mismatches
            KeyMatch({}, list(dict.fromkeys(matches.mismatches)), ()).require(
                self.reader.path, _ADVICE
            )
            try:
                work = [each for key, to in targets for each in assignments_of(key, key, to)]
                assign_all(self.reader, work, TASKS)
            except CorruptCheckpointError as error:
                if not self.deferring:
                    raise
                raise CorruptCheckpointError(
                    f"{self.reader.path}: {quoted(error.keys)} had yet to be restored, but the "
                    f"checkpoint has since been replaced, deleted or damaged ({error.problem}). "
                    "Make every variable before saving over it.",
                    path=error.path,
                    keys=error.keys,
                ) from error
        for module, leaf, name, key in matches.new_slots:
            matches.keys[module.get_slot(leaf, name)].append(key)
        for leaf, (key,) in matches.keys.items():
            self.matched[leaf] = key
            self.waiting.pop(key, None)
            self._settled.update(each._buffer for each in parts_of(leaf))
            _RESTORED_BY[leaf] = max(self._number, _RESTORED_BY.get(leaf, -1))

    def unmatched(self) -> list[tuple[Leaf, str]]:
        """Return the variables that this restore has no value for, with their paths."""
        walk = self.structure.walk()
        paths, leaves = paths_from(walk.root), (x for x in walk.found if isinstance(x, Leaf))
        return [(leaf, paths[walk.nodes[id(leaf)]]) for leaf in leaves if leaf not in self.matched]

    def never_restored(self) -> list[tuple[Leaf, str]]:
        """Return the unmatched variables, less the counter and those that were set before."""
        return [(v, at) for v, at in self.unmatched() if at != COUNTER and v not in _RESTORED_BY]


class _NewSlot(Piece):
    """A slot that the checkpoint has and the optimizer has not yet made. Assigning makes it."""

    keeps = True

    def __init__(self, module: Module, variable: Leaf, name: str, info: TensorInfo) -> None:
        super().__init__(assign=lambda values: module.add_slot(variable, name, values))
        self._variable, self._info, first = variable, info, parts_of(variable)[0]._buffer
        self.device, self.limits = first.device, first.limits

    def needs(self, values: Array | None) -> list[MemoryNeed]:
        """Count it as cut and placed like its variable, if it has the same shape."""
        parts, size = parts_of(self._variable), self._info.size
        nbytes = (self._info.nbytes or 0) if values is None else size_of(values)
        if self._info.shape != self._variable.shape or not size:
            return [MemoryNeed(parts[0]._buffer.site, nbytes)]
        return [MemoryNeed(p._buffer.site, nbytes * math.prod(p.shape) // size) for p in parts]


class ByGraph(DeferredRestore):
    """Matches by walking the stored object graph beside the live objects."""

    def __init__(self, structure: Structure, reader: Reader, graph: ObjectGraph) -> None:
        # Old versions of Keras stored each layer's configuration, which nothing ever restores.
        values = (
            k for k in reader.tensors if k != GRAPH_KEY and not k.endswith("/OBJECT_CONFIG_JSON")
        )
        super().__init__(structure, reader, values)
        self._nodes = graph.nodes
        self._keys = [
            next((a.key for a in n.attributes if a.name == VARIABLE), None) for n in graph.nodes
        ]
        #: The slots of each variable's node, each with its optimizer's node.
        self._slots: dict[int, list[tuple[int, Slot]]] = defaultdict(list)
        for number, node in enumerate(graph.nodes):
            for slot in node.slots:
                self._slots[slot.variable].append((number, slot))
        #: The objects that have been found to stand for each node.
        self._objects: dict[int, dict[int, object]] = defaultdict(dict)
        self._numbers: dict[int, set[int]] = defaultdict(set)
        self._useful = set(range(len(graph.nodes)))
        self._counted = 2 * len(self.waiting) + 1

    def found_something(self) -> bool:
        counter = self._nodes[0].children.get(COUNTER) if self._nodes else None
        return any(found and n not in (0, counter) for n, found in self._objects.items())

    def _match(self, module: Module | None, value: object) -> _Matches:
        matches = _Matches()
        if module is None or module is self.structure.extra:
            queue = [(self.structure.root, 0)] if self._nodes else []
        else:
            queue = [(module, number) for number in self._numbers[id(module)]]
        pairs = walk_together(queue, self.structure.edges, self._useful_edges)
        matches.nodes = {(id(holder), number): holder for holder, number in pairs}
        for child, number in pairs[len(queue) :]:
            self._claim(child, number, matches)
        self._match_slots(matches)
        return matches

    def _useful_edges(self, number: int) -> Iterable[tuple[str, int]]:
        return (edge for edge in self._nodes[number].children.items() if edge[1] in self._useful)

    def _claim(self, leaf: object, number: int, matches: _Matches) -> None:
        key = self._keys[number]
        absent = key is not None and key not in self.reader.tensors
        if key is not None and isinstance(leaf, Leaf) and (key in self.waiting or absent):
            if leaf in self.matched and leaf not in matches.keys:
                matches.keys[leaf].append(self.matched[leaf])
            if key not in matches.keys[leaf]:
                matches.keys[leaf].append(key)

    def _match_slots(self, matches: _Matches) -> None:
        fresh: dict[int, dict[int, object]] = defaultdict(dict)
        for (identity, number), each in matches.nodes.items():
            if identity not in self._objects[number]:
                fresh[number][identity] = each
        concerned = {each for number in fresh for each in self._slots.get(number, ())}
        concerned.update((number, slot) for number in fresh for slot in self._nodes[number].slots)
        for number, slot in sorted(concerned, key=lambda each: each[1].node):
            if self._keys[slot.node] not in self.waiting:
                continue
            holders, variables = (
                {**self._objects[n], **fresh.get(n, {})} for n in (number, slot.variable)
            )
            for holder, variable in itertools.product(holders.values(), variables.values()):
                if isinstance(holder, Module) and isinstance(variable, Leaf):
                    made = slots_of(holder).get(slot.name, {}).get(variable)
                    if made is None:
                        matches.new_slots.append(
                            (holder, variable, slot.name, str(self._keys[slot.node]))
                        )
                    else:
                        self._claim(made, slot.node, matches)

    def _apply(self, matches: _Matches) -> None:
        super()._apply(matches)
        for (identity, number), found in matches.nodes.items():
            self._objects[number][identity] = found
            self._numbers[identity].add(number)
        # Later walks pass over what is complete. Finding that is a walk too, so it is done rarely.
        if 2 * len(self.waiting) < self._counted:
            self._counted = len(self.waiting)
            self._useful = self._leading_to_waiting()

    def _is_unfinished(self, container: object) -> bool:
        present = self.structure.edges(container)
        edges = (edge for n in self._numbers[id(container)] for edge in self._useful_edges(n))
        return any(name not in present for name, _ in edges)

    def _leading_to_waiting(self) -> set[int]:
        parents = defaultdict(list)
        for number, node in enumerate(self._nodes):
            for child in node.children.values():
                parents[child].append(number)
            for slot in node.slots:
                parents[slot.node] += [number, slot.variable]
        return leading_to((n for n, key in enumerate(self._keys) if key in self.waiting), parents)

    def _wanted_by(self, matches: _Matches) -> Iterable[object]:
        found = [holder for (_, number), holder in matches.nodes.items() if number in self._useful]
        return [*found, self.structure.extra]


class ByName(DeferredRestore):
    """Matches variables by their names, for a checkpoint that has no graph."""

    def _match(self, module: Module | None, value: object) -> _Matches:
        matches, named = _Matches(), defaultdict(list)
        objects = self.structure.walk(value).found
        for leaf in (each for each in objects if isinstance(each, Leaf)):
            if leaf not in self.matched and (name := leaf.name.removesuffix(":0")) in self.waiting:
                named[name].append(leaf)
        for name, leaves in named.items():
            if len(leaves) > 1:
                message = f"{name!r} is ambiguous: {len(leaves)} variables have this name"
                matches.mismatches.append(Mismatch("ambiguous", name, (name,), message))
            else:
                matches.keys[leaves[0]].append(name)
        matches.nodes = {(id(each), 0): each for each in objects}
        return matches

    def _wanted_by(self, matches: _Matches) -> Iterable[object]:
        return [*matches.nodes.values(), self.structure.extra]

    def _is_unfinished(self, container: object) -> bool:
        return not self.structure.edges(container)

    def unmatched(self) -> list[tuple[Leaf, str]]:
        return [(leaf, path) for leaf, path in super().unmatched() if path != COUNTER]


def start(structure: Structure, reader: Reader) -> DeferredRestore:
    """Restore what is there now, and take over from any earlier restore by the same Checkpoint."""
    graph = read_graph(reader)
    restore = (
        ByName(structure, reader, reader.tensors)
        if graph is None
        else ByGraph(structure, reader, graph)
    )
    owner = structure.owner
    assert isinstance(owner, Module)
    with watchers.quietly():
        earlier = [each for each in pending_restores(owner) if isinstance(each, DeferredRestore)]
        watchers.watch(restore)
        try:
            restore.catch_up()
        except BaseException:
            restore.close()
            raise
        restore.deferring = True
        if restore.waiting:
            reader.save_version  # noqa: B018  Tasks that get variables later must find this very save.
        if restore.waiting and restore.waits_on_unowned():
            _UNOWNED.add(restore)
        for each in earlier:
            if each.structure.owner is owner:
                each.close()
    return restore

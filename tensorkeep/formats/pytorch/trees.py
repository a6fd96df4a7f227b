"""Turn the records of a pickle into a skeleton and its tensors by key.

An object that is not on the allow-list becomes text such as "<argparse.Namespace, not loaded>".
If there are tensors inside, it becomes instead a dict of its attributes, with that text under
"__class__". A torch.nn.Module becomes a dict with the dotted names of its state_dict.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from tensorkeep.formats import limits
from tensorkeep.formats.pytorch import arrays
from tensorkeep.formats.pytorch.allow_list import META, is_constant
from tensorkeep.formats.pytorch.pickles import STEP_BYTES, Budget, Name, Record, is_dict, resolved
from tensorkeep.formats.pytorch.strings import LongString, loaded
from tensorkeep.formats.pytorch.views import BITS, StorageView
from tensorkeep.text import quoted
from tensorkeep.tree import MAX_DEPTH, Skeleton, flatten_values

Pairs = list[tuple[Any, Any]]

_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_MODULE_PARTS = ("_parameters", "_buffers", "_modules")
_SHARDED = re.compile(r"torch\.distributed\..*\.(DTensor|ShardedTensor)\Z")
_ARRAYS = (META, arrays.ARRAY, "numpy.ma.core._mareconstruct")
#: Objects without tensors are unfolded only to this depth, so that none makes a file too deep.
_PLAIN_OBJECT_DEPTH = 16


class TreeBuilder:
    """Builds the skeleton of one pickle, and gives each tensor a key that is not in `taken`.

    With `plain_objects`, an object shows its attributes even if there is no tensor among them.
    """

    def __init__(
        self, budget: Budget, taken: Iterable[str] = (), *, plain_objects: bool = False
    ) -> None:
        self._budget = budget
        self._plain_objects = plain_objects
        self._leaves: list[tuple[str, StorageView, Skeleton]] = []
        self._other_keys = set(taken)
        #: The tensors of a module that its state_dict would leave out.
        self.transient: list[str] = []
        #: What a state_dict records of its modules' versions, as `Origin.versions` has it.
        self.versions: dict[str, int] = {}
        self._local_shards: list[str] = []
        self._ancestors: set[int] = set()
        #: The tensors that have a key, and the objects that were unfolded, which happens once.
        self._placed: set[StorageView | Record] = set()
        self._without_tensors: set[int] = set()
        self._without_new_tensors: set[int] = set()
        self._renamed: list[str] = []
        self._left_out: list[str] = []

    def build(self, root: Any) -> tuple[Skeleton, dict[str, StorageView]]:
        """Return the skeleton of `root`, and its tensors by key. Call this once."""
        skeleton = self._visit(root, None)
        return skeleton, self._assign_keys()

    def notices(
        self, tensors: Iterable[StorageView], storages: Iterable[StorageView] = ()
    ) -> list[str]:
        """Say which tensors were renamed or left out, of all those that the pickle made."""
        found = []
        if self._renamed:
            found += [
                f"several leaves would share a key, so some are called {quoted(self._renamed)}"
            ]
        if self._left_out:
            found += [
                "meta tensors, which have no values, and NumPy arrays of unusual types load as "
                f"placeholders: {quoted(self._left_out)}"
            ]
        if self._local_shards:
            found += [f"these hold only one rank's shard of a tensor: {quoted(self._local_shards)}"]
        placed = [each for each in self._placed if isinstance(each, StorageView)]
        known, blocks = {each.identity() for each in placed}, {each.block for each in placed}
        lost = {each.identity(): each for each in tensors if each.identity() not in known}
        blocks.update(each.block for each in lost.values())
        if dropped := [*lost.values(), *(each for each in storages if each.block not in blocks)]:
            kinds = quoted(f"{each.dtype} {list(each.shape)}" for each in dropped)
            found += [
                "tensors that have no place in a tree, such as dict keys or attributes of other "
                f"tensors, are left out: {kinds}"
            ]
        return [f"{self._budget.path!r}: {each}." for each in found]

    def _assign_keys(self) -> dict[str, StorageView]:
        """Return the tensors by key, renaming any whose key is already in use."""
        taken = self._other_keys | {key for key, _, _ in self._leaves}
        views: dict[str, StorageView] = {}
        for position, (key, view, node) in enumerate(self._leaves):
            if key in views or key in self._other_keys:
                key = _unused(key, position, taken)
                self._renamed.append(key)
            views[key], node["tensor"] = view, key
        return views

    def _visit(self, node: Any, key: str | None) -> Skeleton:
        """Return the skeleton of `node`.

        `key` is None at the root, which differs from a child whose name is empty.
        """
        node = loaded(self._budget, resolved(node))
        self._budget.spend(1 + len(key or "") // (4 * STEP_BYTES))
        if isinstance(node, StorageView):
            return self._tensor(node, key)
        if isinstance(node, Name):
            return self._value(node.text if is_constant(node) else _placeholder(node.text), key)
        if isinstance(node, _PLAIN):
            return self._value(node, key)
        if id(node) in self._ancestors:
            return self._value(_placeholder("circular reference"), key)
        self._enter(node)
        if isinstance(node, Record):
            skeleton = self._record(node, key)
        else:
            skeleton = self._sequence(node, key)
        self._ancestors.remove(id(node))
        return skeleton

    def _enter(self, node: Any) -> None:
        if len(self._ancestors) >= MAX_DEPTH - 1:
            raise self._budget.exceeded(f"is nested {MAX_DEPTH} deep")
        self._ancestors.add(id(node))

    def _value(self, value: Any, key: str | None) -> Skeleton:
        self._other_keys.add(key or "")
        if isinstance(value, str | bytes | int):
            length = value.bit_length() // 4 if isinstance(value, int) else len(value)
            self._budget.spend(length // STEP_BYTES)
        return _skeleton(value)

    def _tensor(self, view: StorageView, key: str | None) -> Skeleton:
        self._placed.add(view)
        if view.dtype in BITS:
            bits = self._tensor(replace(view, dtype=BITS[view.dtype]), _child(key, "bits"))
            return {"dict": [["__class__", _placeholder(f"{view.dtype} tensor")], ["bits", bits]]}
        self._budget.spend(4 + len(view.shape))
        node = {"tensor": ""}
        self._leaves.append((key or "", view, node))
        limits.check_limit(self._budget.path, "tensors", len(self._leaves), limits.MAX_TENSORS)
        return node

    def _sequence(self, items: Any, key: str | None) -> Skeleton:
        children = [self._visit(item, _child(key, at)) for at, item in enumerate(items)]
        return {"tuple" if type(items) is tuple else "list": children}

    def _record(self, record: Record, key: str | None) -> Skeleton:
        if is_dict(record) or record.pairs:  # A subclass of dict is taken for a dict.
            self._note_versions(record, key)
            return self._mapping(record.pairs, self._attributes(record), key)
        if self._module_state(record) is not None:
            pairs: Pairs = []
            extras: Pairs = []
            self._gather_module(record, key, "", pairs, extras)
            return self._mapping(pairs, extras, key)
        if record.items and record.state is None and not record.args:
            return self._sequence(record.items, key)
        if record.name == arrays.DTYPE and (name := arrays.element_type(record)[0]):
            return self._value(name, key)
        text = _placeholder(record.name)
        if self._is_shown(record):  # Like a tuple, a named one appears wherever it is used.
            is_unfolded = record.state is None or record not in self._placed
        else:
            is_unfolded = record not in self._placed and self._holds_tensors(record)
        if not is_unfolded:
            if record.name in _ARRAYS:
                self._left_out.append(key or "")
            return self._value(text, key)
        self._placed.add(record)
        if _SHARDED.match(record.name):
            self._local_shards.append(key or "")
        return self._mapping([("__class__", text), *self._attributes(record)], [], key)

    def _is_shown(self, record: Record) -> bool:
        """Tell whether `plain_objects` covers a record: an instance, and not a function's call."""
        if not self._plain_objects or len(self._ancestors) > _PLAIN_OBJECT_DEPTH:
            return False
        is_class = record.name.rpartition(".")[2].lstrip("_")[:1].isupper()
        return is_dict(record.state) or (is_class and bool(record.args or record.state))

    def _note_versions(self, state_dict: Record, key: str | None) -> None:
        for name, modules in self._state_pairs(state_dict.state):
            for module, facts in modules.pairs if name == "_metadata" and is_dict(modules) else ():
                self._budget.spend(1)
                fact, version = facts.pairs[0] if is_dict(facts) and facts.pairs else (None, None)
                if fact != "version" or type(version) is not int or type(module) is not str:
                    continue
                if 0 <= version < 2**31 and (version != 1 or not module):
                    self.versions[_child(key, f"{module}." if module else "")] = version

    def _mapping(self, pairs: Pairs, extras: Pairs, key: str | None) -> Skeleton:
        """Return the skeleton of a dict of `pairs`.

        `extras` appear only where they hold a tensor that has no key yet.
        """
        named = [(self._label(name, at), value) for at, (name, value) in enumerate(pairs)]
        taken: set[Any] = {name for name, _ in named}
        children: dict[str | int, Skeleton] = {}

        def add(name: str | int, value: Any) -> None:
            if name in children:
                name = _unused(str(name), len(children), taken)
                self._renamed.append(_child(key, name))
            taken.add(name)
            self._budget.spend(len(str(name)) // STEP_BYTES)
            children[name] = self._visit(value, _child(key, name))
            if isinstance(view := resolved(value), StorageView) and view.state is not None:
                extras.extend(self._prefixed(f"{name}.", self._state_pairs(view.state)))

        for name, value in named:
            add(name, value)
        for at, (name, value) in enumerate(extras):
            if self._search(value, self._without_new_tensors, self._is_visited, self._is_new):
                first = len(self._leaves)
                add(self._label(name, at), value)
                self.transient += (leaf[0] for leaf in self._leaves[first:])
        return {"dict": [[_skeleton(n), child] for n, child in children.items()]}

    def _label(self, name: Any, position: int) -> str | int:
        """Return a dict key as text or an integer, the only kinds that a skeleton has."""
        name = loaded(self._budget, name)
        if type(name) is str or (type(name) is int and abs(name) < 2**64):
            return name
        members = name if type(name) is tuple else (name,)
        self._budget.spend(len(members))
        if all(map(_is_short, members)):
            self._budget.spend(len(text := str(name)) // STEP_BYTES)
            return text
        return f"<key {position}>"

    def _prefixed(self, prefix: str, pairs: Pairs) -> Iterator[tuple[str, Any]]:
        for at, (name, value) in enumerate(pairs):
            name = f"{prefix}{self._label(name, at)}"
            self._budget.spend(1 + len(name) // STEP_BYTES)
            yield name, value

    def _attributes(self, record: Record) -> Pairs:
        self._budget.spend(len(record.args))
        items = [("items", record.items)] if record.items else []
        return [*enumerate(record.args), *items, *self._state_pairs(record.state)]

    def _state_pairs(self, state: Any) -> Pairs:
        """Return the names and values in an object's pickled state.

        The state is its __dict__, that and its slots, or whatever its class chose.
        """
        halves = state if type(state) is tuple and len(state) == 2 else (state,)
        if not all(half is None or is_dict(half) for half in halves):
            return [("state", state)]
        pairs = [pair for half in halves if half is not None for pair in half.pairs]
        self._budget.spend(len(pairs))
        return pairs

    def _module_state(self, node: Any) -> Pairs | None:
        """Return the attributes of `node` if it is a torch.nn.Module, or else None.

        A module is known by its attributes, since its class may be anyone's.
        """
        if not isinstance(node, Record) or node.pairs:
            return None
        traced = node.name == "torch.fx.graph_module.reduce_graph_module" and node.args
        pairs = self._state_pairs(node.args[0]) if traced else self._attributes(node)
        found = {name for name, value in pairs if name in _MODULE_PARTS and is_dict(value)}
        return pairs if len(found) == len(_MODULE_PARTS) else None

    def _gather_module(
        self, module: Record, key: str | None, prefix: str, pairs: Pairs, extras: Pairs
    ) -> None:
        """Add a module's state_dict entries to `pairs`, and its other attributes to `extras`."""
        state = self._module_state(module) or []
        parts = {name: value for name, value in state if name in _MODULE_PARTS and is_dict(value)}
        extras.extend(self._prefixed(prefix, [p for p in state if p[0] not in _MODULE_PARTS]))
        listed = (
            v for name, v in state if name == "_non_persistent_buffers_set" and type(v) is list
        )
        unsaved = {f"{prefix}{name}" for names in listed for name in names if type(name) is str}
        for part in _MODULE_PARTS:
            for name, value in self._prefixed(prefix, parts[part].pairs):
                if value is None or id(value) in self._ancestors:
                    continue
                if part == "_modules" and self._module_state(value) is not None:
                    self._enter(value)
                    self._gather_module(value, key, f"{name}.", pairs, extras)
                    self._ancestors.remove(id(value))
                else:
                    pairs.append((name, value))
                    if part == "_buffers" and name in unsaved:
                        self.transient.append(_child(key, name))

    def _holds_tensors(self, record: Record) -> bool:
        def skip(node: Any) -> bool:
            return node is not record and self._is_visited(node)

        return self._search(record, self._without_tensors, skip, lambda view: True)

    def _is_visited(self, node: Any) -> bool:
        """Tell whether `node` is being visited or was unfolded, so its tensors get keys there."""
        return id(node) in self._ancestors or (isinstance(node, Record) and node in self._placed)

    def _is_new(self, view: StorageView) -> bool:
        return view not in self._placed

    def _search(
        self,
        start: Any,
        searched: set[int],
        skip: Callable[[Any], bool],
        wanted: Callable[[StorageView], bool],
    ) -> bool:
        """Tell whether a `wanted` tensor lies under `start`.

        `searched` holds the ids of nodes under which an earlier search found none.
        """
        seen: set[int] = set()
        pending = [start]
        while pending:
            node = resolved(pending.pop())
            if isinstance(node, _PLAIN) or type(node) in (Name, LongString):
                continue
            if id(node) in seen or id(node) in searched or skip(node):
                continue
            if isinstance(node, StorageView) and wanted(node):
                return True
            seen.add(id(node))
            before = len(pending)
            pending.extend(_children(node))
            self._budget.spend(1 + (len(pending) - before) // 4)
        searched |= seen
        return False


def _children(node: Any) -> Iterable[Any]:
    if isinstance(node, StorageView):
        return (node.state,)
    if isinstance(node, Record):
        return (*node.args, *node.items, *(x for pair in node.pairs for x in pair), node.state)
    return node  # type: ignore[no-any-return]


def _skeleton(value: Any) -> Skeleton:
    """Return the skeleton of a plain value.

    Most are their own skeleton, and skip `flatten_values`: a history of losses can have a million.
    """
    if value is None or type(value) is str or (type(value) in (int, float) and abs(value) < 2**53):
        return value
    return flatten_values(value, where="")


def _is_short(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return len(value) < 1000
    return value.bit_length() < 1000 if isinstance(value, int) else isinstance(value, _PLAIN)


def _child(key: str | None, name: object) -> str:
    return str(name) if key is None else f"{key}/{name}"


def _placeholder(name: str) -> str:
    return f"<{name}, not loaded>"


def _unused(name: str, position: int, taken: set[Any]) -> str:
    """Return a variant of `name` that is not in `taken`, and add it there."""
    name = f"{name}~{position}"
    while name in taken:
        name += "~"
    taken.add(name)
    return name

"""Put a checkpoint's values into a tree that they fit: in the tree's order, and all or nothing."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tensorkeep import tree
from tensorkeep.dtypes import Array
from tensorkeep.errors import (
    CheckpointError,
    CheckpointWarning,
    InterruptedRestoreError,
    InvalidArgumentError,
    ResourceExhaustedError,
)
from tensorkeep.formats import Reader
from tensorkeep.graph_mapping.values import Stored
from tensorkeep.records.kinds import record_of
from tensorkeep.regions import Region
from tensorkeep.saveable import Piece, Saveable, wait_for
from tensorkeep.saver.engine.read import ReadGroup, UndoLog, assign_all, assignments_of
from tensorkeep.saver.state import aliases
from tensorkeep.saver.state.plan import Fit
from tensorkeep.saver.state.restore_view import RestoreView, refill
from tensorkeep.text import quoted
from tensorkeep.tree import Path, key_of


def assign_tree(found: Fit, group: ReadGroup) -> list[str]:
    """Restore a tree that fits, and return the keys that were set. Every process calls this."""
    try:
        return _Assigner(found, group, aliases.groups_of(found.view, found.reader)).run()
    finally:  # An object's load code, or an undo, may have only queued its copies within a device.
        wait_for(found.view.saveables.values())


class _Assigner:
    """Checks every value, makes the changes that can be taken back, and streams in the rest.

    An object may reject its state, so each is backed up before it loads. One that runs the user's
    code must find the tensors before it restored, so those are held in memory and backed up too.
    """

    def __init__(self, found: Fit, group: ReadGroup, ties: Mapping[str, list[str]]) -> None:
        self._found, self._view, self._group = found, found.view, group
        #: Each key that is read, with the keys of its tensor.
        self._ties = ties
        self._held: dict[str, list[Array]] = {}

    def run(self) -> list[str]:
        view, ties, taken = self._view, self._ties, self._view.restoring.taken
        restored = dict.fromkeys([*(key for tie in ties.values() for key in tie), *taken])
        loaders = list(self._loaders(restored.keys())) if view.in_place else []
        last = max((self._place(at) for at in loaders if view.branches[at].is_custom), default=0)
        fresh = [key for key, tie in ties.items() if not view.fresh.keys().isdisjoint(tie)]
        in_place = {
            key: view.saveables[each]
            for key, tie in ties.items()
            for each in [each for each in tie if each not in view.fresh][:1]
        }
        early = {k: s for k, s in in_place.items() if view.place_of(k) < last and not s.in_tasks}
        hooks = [
            (self._place(path), partial(hook, changed))
            for path, branch in view.all_branches
            for changed in [_beneath(path, restored) if branch.hooks else set()]
            for hook in branch.hooks
        ]
        steps = [(view.place_of(k), partial(self._store_held, k, s)) for k, s in early.items()]
        steps += [(at, partial(self._call, hook)) for at, hook in hooks if at < last]
        steps += [(self._place(path), partial(self._load, path)) for path in loaders]

        def take_steps(undo: UndoLog) -> None:
            for _, step in sorted(steps, key=lambda each: each[0]):
                step(undo)

        try:
            self._read({k: _collecting(view.saveables[k], partial(self._make, k)) for k in fresh})
        except InterruptedRestoreError as error:
            raise self._rejection("an object", error.__cause__ or error) from error.__cause__
        self._read(
            {k: _collecting(s, partial(self._held.__setitem__, k)) for k, s in early.items()}
        )
        self._read({key: each for key, each in in_place.items() if key not in early}, take_steps)
        for at, hook in hooks:
            if at >= last:
                hook()
        left = {key_of((*at, name)) for at, each in view.all_branches for name in each.passed_over}
        if left:
            view.restoring.optional |= dict.fromkeys(
                left, "its module's own load code passed over it"
            )
            message = (
                f"{view.where!r}: a module's own load code left {quoted(sorted(left))} as it was."
            )
            warnings.warn(message, CheckpointWarning, stacklevel=5)
        return [key for key in restored if key not in left]

    def _place(self, path: Path) -> int:
        return self._view.place_of(key_of(path))

    def _loaders(self, changed: Set[str]) -> Iterator[Path]:
        """Give the paths of the objects whose own load code has to run."""
        scopes = {key[:at] for key in changed for at, char in enumerate(f"{key}/") if char == "/"}
        for path, branch in self._view.branches.items():
            if branch.load and changed and (not path or key_of(path) in scopes):
                yield path

    def _read(
        self, saveables: Mapping[str, Saveable], steps: Callable[[UndoLog], None] | None = None
    ) -> None:
        reader: Reader = self._found.reader
        values = {key: self._found.reader.values[key] for key in saveables}
        keys = {k: v.key for k, v in values.items() if isinstance(v, Stored) and v.side == "source"}
        # Where nothing is transformed, the source fills the arrays itself, which saves a copy.
        if len(keys) == len(saveables):
            reader = self._view.source.reader
        else:
            keys = {key: key for key in saveables}
        work = [a for key, each in saveables.items() for a in assignments_of(key, keys[key], each)]
        assign_all(reader, work, self._group, reversible=steps)

    def _make(self, key: str, values: list[Array]) -> None:
        """Make one new tensor for those of the tied keys that are not overwritten in place."""
        view = self._view
        keys = [each for each in self._ties[key] if each in view.fresh]
        make = view.saveables[keys[0]].make
        assert make
        view.new |= dict.fromkeys((view.fresh[each] for each in keys), make(*values))

    def _store_held(self, key: str, saveable: Saveable, undo: UndoLog) -> None:
        try:
            before = [np.array(piece.read()) for piece in saveable.pieces.values()]
            undo.append(partial(_store, saveable, before))
            _store(saveable, self._held.pop(key))
        except ResourceExhaustedError:
            raise
        except Exception as error:
            raise self._rejection(repr(key), error) from error

    def _call(self, hook: Callable[[], object], undo: UndoLog) -> None:
        undo.insert(0, hook)  # It derives its state from the tensors, once they are back.
        try:
            hook()
        except Exception as error:
            raise self._rejection("a layer", error) from error

    def _load(self, path: Path, undo: UndoLog) -> None:
        branch = self._view.branches[path]
        assert branch.load
        try:
            undo.append(
                branch.back_up() if branch.back_up else partial(branch.load, branch.children)
            )
            branch.load(_rebuilt(self._view, branch.children, path, {}, changing=False))
        except Exception as error:
            who = f"the object at {key_of(path)!r}" if path else "the object"
            raise self._rejection(who, error) from error

    def _rejection(self, who: str, cause: BaseException) -> CheckpointError:
        where = self._view.where
        why = " ".join(f"{type(cause).__name__}: {cause}".split())
        said = f"{who} did not accept what is stored for it ({why:.1000})"
        if self._found.refusal is not None:
            return self._found.refusal(f"Given it all the same, {said}.\n")
        return InvalidArgumentError(f"{said}. Nothing was restored.").at(where)


def _beneath(path: Path, keys: Iterable[str]) -> set[str]:
    prefix = key_of((*path, ""))
    return {key.removeprefix(prefix) for key in keys if key.startswith(prefix)}


class _Collector(Piece):
    keeps = True


def _collecting(saveable: Saveable, put: Callable[[list[Array]], object]) -> Saveable:
    """Return a saveable with the same regions, which gives `put` all their values together."""
    arrived: dict[Region, Array] = {}

    def collect(region: Region, values: Array) -> None:
        arrived[region] = values
        if len(arrived) == len(saveable.pieces):
            put([arrived.pop(at) for at in saveable.pieces])

    return replace(
        saveable, pieces={at: _Collector(assign=partial(collect, at)) for at in saveable.pieces}
    )


def _store(saveable: Saveable, values: Sequence[Array]) -> None:
    for piece, each in zip(saveable.pieces.values(), values, strict=True):
        piece.assign(each)


def result(view: RestoreView) -> Any:
    """Return the tree with its new leaves. In place, they go into its own dicts and lists."""
    if view.in_place and not (view.new or any(each.refill for each in view.branches.values())):
        return view.root
    try:
        return _rebuilt(view, view.root, (), {}, changing=view.in_place, opened=False)
    except ValueError as error:
        problem = f"an object did not accept what is stored for it ({error})."
        raise InvalidArgumentError(problem).at(view.where) from error


def _rebuilt(
    view: RestoreView,
    node: Any,
    path: Path,
    made: dict[int, Any],
    *,
    changing: bool,
    opened: bool = True,
) -> Any:
    """Return `node` with the new leaves beneath it, `changing` its own dicts and lists if asked."""
    branch = None if opened else view.branches.get(path)
    if branch is not None:
        if branch.refill and changing:
            branch.refill(_rebuilt(view, branch.children, path, made, changing=True))
            return node
        if branch.build is None or (branch.load and view.in_place):
            return node
        if not branch.load or id(node) not in made:  # A shared variable stays one.
            new = _rebuilt(view, branch.children, path, made, changing=False)
            same = view.in_place and all(new[n] is x for n, x in branch.children.items())
            if branch.header:  # It may have taken fields that it lacked.
                same = same and len(record_of(node) or ()) == len(new)
            made[id(node)] = node if same else branch.build(new)
        return made[id(node)]
    if path in view.new:
        new = view.new[path]
        if changing and type(node) is type(new) and type(node) in (list, set):
            refill(node, new)
            return node
        return new
    if not tree.is_container(node):
        return node
    names, old = zip(*tree.children(node), strict=True) if node else ((), ())
    children = [
        _rebuilt(view, child, (*path, name), made, changing=changing, opened=False)
        for name, child in zip(names, old, strict=True)
    ]
    if view.in_place and all(a is b for a, b in zip(old, children, strict=True)):
        return node
    if not changing or isinstance(node, tuple):
        return tree.rebuild(node, children)
    for name, child in zip(names, children, strict=True):
        node[name] = child
    return node

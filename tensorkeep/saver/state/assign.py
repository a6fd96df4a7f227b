"""Put a checkpoint's values into a tree that they fit: in the tree's order, and all or nothing."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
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
)
from tensorkeep.graph_mapping.values import Stored
from tensorkeep.regions import Region
from tensorkeep.runtime.frameworks.cells import Cell
from tensorkeep.saveable import Saveable
from tensorkeep.saver.engine.read import plan_restore, run_restore
from tensorkeep.saver.engine.strategy import BULK
from tensorkeep.saver.state import aliases
from tensorkeep.saver.state.plan import Fit
from tensorkeep.saver.state.restore_view import RestoreView
from tensorkeep.saver.state.tree_view import children_of, with_children
from tensorkeep.tensors import TensorInfo
from tensorkeep.text import quoted
from tensorkeep.tree import Path, key_of


def carry_out(found: Fit, agree: Callable[[], None]) -> list[str]:
    """Restore, and return the keys that were set.

    `agree` raises if another process has failed. Every process calls it equally often.
    """
    return _Assigner(found, agree).run()


class _Assigner:
    """Checks every value, makes the changes that can be taken back, and streams in the rest.

    An object may reject its state, so each is backed up before it loads. One that runs the user's
    code must find the tensors before it restored, so those are held in memory and backed up too.
    """

    def __init__(self, found: Fit, agree: Callable[[], None]) -> None:
        self._found, self._view, self._agree = found, found.view, agree
        #: Each key that is read, with the keys of its tensor.
        self._groups = aliases.groups_of(found.view, found.reader)
        self._held: dict[str, Any] = {}
        self._undo: list[Callable[[], object]] = []

    def run(self) -> list[str]:
        view, groups = self._view, self._groups
        restored = dict.fromkeys([*(key for tie in groups.values() for key in tie), *view.taken])
        loaders = list(self._loaders(restored.keys()))
        last = max(
            (self._place(path) for path in loaders if view.branches[path].is_custom), default=0
        )
        fresh = [key for key, tie in groups.items() if not view.fresh.keys().isdisjoint(tie)]
        stored = [key for key, tie in groups.items() if not view.fresh.keys() >= set(tie)]
        early = {
            k for k in stored if last and view.place_of(k) < last and not view.cells[k].residents
        }
        changed = set(restored)
        hooks = [(view.place_of(prefix), partial(hook, changed)) for prefix, hook in view.hooks]
        steps = [(view.place_of(k), partial(self._store_held, k)) for k in stored if k in early]
        steps += [(at, partial(self._call, hook)) for at, hook in hooks if at < last]
        steps += [(self._place(path), partial(self._load, path)) for path in loaders]

        def take_steps() -> None:
            self._agree()
            for _, step in sorted(steps, key=lambda each: each[0]):
                step()
            self._agree()

        try:
            self._read(fresh, self._make, self._agree)
        except InterruptedRestoreError as error:
            raise self._rejection("an object", error.__cause__ or error) from error.__cause__
        self._read([key for key in stored if key in early], self._held.__setitem__, self._agree)
        try:
            self._read([key for key in stored if key not in early], self._store, take_steps)
        except InterruptedRestoreError:
            raise
        except BaseException:
            for step in reversed(self._undo):
                with suppress(Exception):  # The first failure is the one to report.
                    step()
            raise
        for at, hook in hooks:
            if at >= last:
                hook()
        left = {key_of((*at, name)) for at, of in view.modules.items() for name in of.passed_over}
        if left:
            view.optional |= dict.fromkeys(left, "its module's own load code passed over it")
            message = (
                f"{view.where!r}: a module's own load code left {quoted(sorted(left))} as it was."
            )
            warnings.warn(message, CheckpointWarning, stacklevel=5)
        return [key for key in restored if key not in left]

    def _place(self, path: Path) -> int:
        return self._view.place_of(key_of(path))

    def _loaders(self, changed: Set[str]) -> Iterator[Path]:
        """Give the paths of the objects that load their own state, and have any to load."""
        scopes = {key[:at] for key in changed for at, char in enumerate(f"{key}/") if char == "/"}
        for path, branch in self._view.branches.items():
            if branch.load and changed and (not path or key_of(path) in scopes):
                yield path

    def _read(
        self, keys: list[str], put: Callable[[str, Any], None], ready: Callable[[], object]
    ) -> None:
        view, reader = self._view, self._found.reader
        targets = [
            (key, each) for key in keys for each in _targets(view.cells[key], partial(put, key))
        ]
        # Where nothing is transformed, the source fills the arrays itself, which saves a copy.
        plain = {
            k: [v.key]
            for k in keys
            if isinstance(v := reader.values[k], Stored) and v.side == "source"
        }
        origin = view.source.reader if len(plain) == len(keys) else reader
        names = {key: [key] for key in keys} if origin is reader else plain
        if origin is reader and (away := [key for key in keys if view.cells[key].residents]):
            raise InvalidArgumentError(
                f"{view.where}: tasks read {quoted(away)} themselves, so a restore that has them "
                "can rename tensors but not change any. Nothing was restored. Convert it first.",
                path=view.where,
                keys=away,
            )
        run_restore(origin, plan_restore(origin.tensors, names, targets), BULK, "", ready)

    def _make(self, key: str, values: Any) -> None:
        """Make one new tensor for those of the tied keys that are not overwritten in place."""
        view = self._view
        keys = [each for each in self._groups[key] if each in view.fresh]
        make = view.cells[keys[0]].make
        assert callable(make)
        view.new |= dict.fromkeys((view.fresh[each] for each in keys), make(values))

    def _cell_in_place(self, key: str) -> Cell:
        view = self._view
        return next(view.cells[each] for each in self._groups[key] if each not in view.fresh)

    def _store(self, key: str, values: Any) -> None:
        store = self._cell_in_place(key).store
        assert callable(store)
        store(values)

    def _store_held(self, key: str) -> None:
        cell = self._cell_in_place(key)
        try:
            before: Any = {at: np.array(read()) for at, read in cell.shards.items()}
            before = before or np.array(cell.read())  # type: ignore[operator]
            self._undo.append(partial(self._store, key, before))
            self._store(key, self._held.pop(key))
        except Exception as error:
            raise self._rejection(repr(key), error) from error

    def _call(self, hook: Callable[[], object]) -> None:
        self._undo.insert(0, hook)  # It derives its state from the tensors, once they are back.
        try:
            hook()
        except Exception as error:
            raise self._rejection("a layer", error) from error

    def _load(self, path: Path) -> None:
        branch = self._view.branches[path]
        assert branch.load
        try:
            self._undo.append(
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
        return InvalidArgumentError(f"{where}: {said}. Nothing was restored.", path=where)


@dataclass(frozen=True, slots=True)
class _Target:
    """A tensor, or this process's shard of one, as a `Saveable`."""

    info: TensorInfo
    region: Region
    assign: Callable[[Array], Any]
    device: str = ""

    def read(self) -> Array:
        raise NotImplementedError("a restore only assigns")


def _targets(cell: Cell, put: Callable[[Any], None]) -> Sequence[Saveable]:
    if cell.residents or not cell.shards:
        return cell.residents or [_Target(cell.info, Region.whole(cell.info.shape), put)]
    arrived: dict[Region, Array] = {}

    def collect(region: Region, values: Array) -> None:
        arrived[region] = values
        if len(arrived) == len(cell.shards):
            put(arrived)
            arrived.clear()

    return [_Target(cell.info, at, partial(collect, at)) for at in cell.shards]


def result(view: RestoreView) -> Any:
    """Return the tree with its new leaves. In place, they go into its own dicts and lists."""
    if view.in_place and not view.new:
        return view.root
    return _rebuilt(view, view.root, (), {}, changing=view.in_place, opened=False)


def _rebuilt(
    view: RestoreView,
    node: Any,
    path: Path,
    made: dict[int, Any],
    *,
    changing: bool,
    opened: bool = True,
) -> Any:
    branch = None if opened else view.branches.get(path)
    if branch is not None:
        if branch.build is None or (branch.load and view.in_place):
            return node
        if not branch.load or id(node) not in made:  # A shared variable stays one.
            new = _rebuilt(view, branch.children, path, made, changing=False)
            same = view.in_place and all(new[n] is x for n, x in branch.children.items())
            made[id(node)] = node if same else branch.build(new)
        return made[id(node)]
    if path in view.new:
        if changing and type(node) is list:
            node[:] = view.new[path]
            return node
        return view.new[path]
    if not tree.is_container(node):
        return node
    names, old = zip(*children_of(node), strict=True) if node else ((), ())
    children = [
        _rebuilt(view, child, (*path, name), made, changing=changing, opened=False)
        for name, child in zip(names, old, strict=True)
    ]
    if view.in_place and all(a is b for a, b in zip(old, children, strict=True)):
        return node
    if not changing or isinstance(node, tuple):
        return with_children(node, children)
    for name, child in zip(names, children, strict=True):
        node[name] = child
    return node

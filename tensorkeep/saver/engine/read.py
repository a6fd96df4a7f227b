"""Assign a checkpoint's values to live tensors, all or nothing: the one pipeline of every restore.

Every value is read and checked, and so is the memory for it, before any is assigned. Local files
are held open and read twice: once to check them, and once straight into the tensors. Values that
would be slow or unsafe to read again wait in memory instead, as far as they fit.
"""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

from tensorkeep import regions
from tensorkeep.dtypes import Array
from tensorkeep.errors import DeadlineExceededError, InterruptedRestoreError, ResourceExhaustedError
from tensorkeep.executor import batches, bounded, current_limits
from tensorkeep.formats import Reader, ReadItem
from tensorkeep.regions import Region, Shape
from tensorkeep.saveable import MemoryBudget, MemoryNeed, Piece, Saveable
from tensorkeep.saver.engine.strategy import BULK, Strategy
from tensorkeep.text import printable, quoted

#: The most of the small tensors that waits on the host for a device.
_DEVICE_STAGING_BYTES = 64 << 20
#: In blocks: how much of a second pass is read at a time, into new memory and in place.
_COPIED_BLOCKS, _IN_PLACE_BLOCKS = 4, 128

#: The names of the variables that have been assigned, each with whether that was finished.
Changes = dict[str, bool]
#: Assigns values that have been checked, and notes each in its argument.
Assign = Callable[[Changes], None]
#: What would take back the changes made so far, the first change first.
UndoLog = list[Callable[[], object]]


@dataclass(slots=True, eq=False)  # Not frozen, which would treble the cost of making one.
class Assignment:
    """`piece` is to get `region` of the stored tensor `key`, seen as having `shape`."""

    name: str
    key: str
    shape: Shape
    region: Region
    piece: Piece


def assignments_of(name: str, key: str, saveable: Saveable) -> list[Assignment]:
    """Return what fills each piece of a saveable from the stored tensor `key`."""
    shape = saveable.info.shape
    return [Assignment(name, key, shape, *each) for each in saveable.pieces.items()]


class ReadGroup:
    """The processes that restore from one checkpoint. This base class is the group of one."""

    def check(
        self, reader: Reader, work: Sequence[Assignment], strategy: Strategy, cleanup: ExitStack
    ) -> list[Assign]:
        """Check every value where it is to go, and return what assigns them."""
        return [check_values(reader, work, strategy, cleanup)]

    def agree(self, reader: Reader | None = None) -> None:
        """Raise if another process has failed, or has opened another checkpoint than `reader`."""

    def taken_elsewhere(self, left: Set[str]) -> Set[str]:
        """Return those of the stored keys that this process leaves which another one takes."""
        return frozenset()


def assign_all(
    reader: Reader,
    assignments: Sequence[Assignment],
    group: ReadGroup,
    strategy: Strategy = BULK,
    reversible: Callable[[UndoLog], object] | None = None,
) -> None:
    """Check every value, and then assign them all.

    Between the two, `reversible` may make changes of its own, and log how to take them back. They
    are taken back if it raises, or if anything else stops the restore before it assigns.
    """
    limits = next((each.piece.limits for each in assignments if each.piece.limits), None)
    undo: UndoLog = []
    with bounded(limits, reader.path, "restore"), ExitStack() as cleanup:
        steps = group.check(reader, assignments, strategy, cleanup)
        group.agree()
        try:
            if reversible is not None:
                reversible(undo)
                group.agree()
            current_limits().check_deadline()
            _assign(reader.path, steps)
        except BaseException as error:
            for step in [] if isinstance(error, InterruptedRestoreError) else undo[::-1]:
                with suppress(Exception):  # The first failure is the one to report.
                    step()
            raise


def _assign(path: str, steps: Iterable[Assign]) -> None:
    """Run the assignments. If one fails after all, say exactly which variables have changed."""
    changes: Changes = {}
    try:
        for assign in steps:
            assign(changes)
    except BaseException as error:
        if isinstance(error, DeadlineExceededError) and not changes:
            raise
        outcome = f"These variables had been restored, and no others: {quoted(changes, 1000)}."
        if unfinished := [name for name, finished in changes.items() if not finished]:
            outcome += f" {quoted(unfinished)} may be only partly so."
        if not isinstance(error, Exception):
            error.add_note(outcome)
            raise
        raise InterruptedRestoreError(
            f"{path}: the restore failed part-way: {error}\n{outcome} Restore again.",
            path=path,
            changed=changes,
        ) from error


def check_values(
    reader: Reader, assignments: Sequence[Assignment], strategy: Strategy, cleanup: ExitStack
) -> Assign:
    """Check every value and the memory for it in this process, and return what assigns them."""
    return _Restore(reader, assignments, strategy).check(cleanup)


class _Restore:
    """One process's assignments, sorted by the way in which their values reach their pieces."""

    def __init__(
        self, reader: Reader, assignments: Sequence[Assignment], strategy: Strategy
    ) -> None:
        self._reader, self._strategy = reader, strategy
        self._needs = {each: found for each in assignments if (found := each.piece.needs(None))}
        self._sizes: dict[Assignment, int] = {}
        #: Those whose values wait in memory, are read again, and go to a device in slabs.
        self._staged, self._reread = list[Assignment](), list[Assignment]()
        self._streamed = list[Assignment]()
        self._staging_bytes, tensors = strategy.staging_bytes, reader.tensors
        # A second pass cannot be stopped half-way, so it would not keep to a deadline.
        is_untimed = not current_limits().timeout_ms
        for each in assignments:
            info, piece = tensors[each.key], each.piece
            if piece.streams:
                self._staging_bytes = min(self._staging_bytes, _DEVICE_STAGING_BYTES)
            if each.shape != info.shape or not info.itemsize:
                self._sizes[each] = reader.nbytes(each.key)
                self._staged.append(each)
                continue
            size = self._sizes[each] = each.region.size * info.itemsize
            if piece.streams and size > regions.BLOCK_BYTES:
                self._streamed.append(each)
            elif is_untimed and not piece.keeps and reader.can_read_twice(each.key):
                self._reread.append(each)
            else:
                self._staged.append(each)

    def check(self, cleanup: ExitStack) -> Assign:
        reader, sizes = self._reader, self._sizes
        _require_memory(reader.path, self._needs)
        total, held = sum(sizes.values()), None
        if total > regions.BLOCK_BYTES and reader.location and (self._reread or self._streamed):
            held = cleanup.enter_context(reader.location.storage.holding())
        twice = [*self._streamed, *(self._reread if held else ())]
        for each in (each for each in twice if sizes[each] > regions.BLOCK_BYTES):
            reader.check_size(each.key, each.region)
        self._strategy.scan(reader, [(a.piece.device, a.key, a.region) for a in twice])
        # A file that is not held may be gone by the second pass, so memory is safer if it suffices.
        if held is None or (held.is_short and total <= self._staging_bytes):
            streamed = set(self._streamed)
            self._staged, self._reread = [each for each in sizes if each not in streamed], []
        first, *rest = self._groups(self._staged, self._staging_bytes) or [[]]
        for group in rest:
            self._read(group)
        values = self._read(first)
        _require_memory(reader.path, self._needs)
        return partial(self._assign, [first, *rest], values)

    def _groups(self, assignments: Iterable[Assignment], nbytes: int) -> list[list[Assignment]]:
        return [group for group, _ in batches(assignments, self._sizes.__getitem__, nbytes)]

    def _read(self, group: Sequence[Assignment]) -> list[Array]:
        reader = self._reader
        reshaped = {each for each in group if each.shape != reader.tensors[each.key].shape}
        items = [reader.item(a.key, None if a in reshaped else a.region) for a in group]
        wanted = [(a.piece.device, item) for a, item in zip(group, items, strict=True)]
        self._strategy.read(reader, wanted)
        values = [
            a.region.view(item.out.reshape(a.shape)).copy() if a in reshaped else item.out
            for a, item in zip(group, items, strict=True)
        ]
        self._needs |= {a: a.piece.needs(value) for a, value in zip(group, values, strict=True)}
        return values

    def _assign(
        self, staged: list[list[Assignment]], values: list[Array], changes: Changes
    ) -> None:
        def put(group: Sequence[Assignment], values: list[Array]) -> None:
            for each, value in zip(group, values, strict=True):
                each.piece.assign(value)
                changes[each.name] = True
            values.clear()

        for group in staged:
            put(group, values or self._read(group))
        copied = []
        for group in self._groups(self._reread, _IN_PLACE_BLOCKS * regions.BLOCK_BYTES):
            copied += self._overwrite(group, changes)
        for group in self._groups(copied, _COPIED_BLOCKS * regions.BLOCK_BYTES):
            put(group, self._read(group))
        for each in self._streamed:  # One at a time, so that a device holds one temporary copy.
            each.piece.fill(self._slabs(each, changes))
            changes[each.name] = True

    def _overwrite(self, group: Sequence[Assignment], changes: Changes) -> list[Assignment]:
        """Read into the pieces that lend their memory, and return the others."""
        items, names, others = [], [], []
        for each in group:
            out = None if each.piece.overlaps else each.piece.buffer()
            if out is None or out.shape != each.region.shape:
                others.append(each)
            else:
                items.append((each.piece.device, ReadItem(each.key, each.region, out)))
                names.append(each.name)
        changes.update(dict.fromkeys(names, False))
        self._strategy.read(self._reader, items)
        changes.update(dict.fromkeys(names, True))
        return others

    def _slabs(self, each: Assignment, changes: Changes) -> Iterator[tuple[Region, Array]]:
        """Give an assignment's values in slabs, whose regions count from its own origin."""
        for slab, values in self._reader.slabs(each.key, each.region):
            current_limits().check_deadline()
            changes[each.name] = False
            start = tuple(map(operator.sub, slab.start, each.region.start))
            yield Region(start, slab.shape), values


def _require_memory(path: str, needs: Mapping[Assignment, list[MemoryNeed]]) -> None:
    """Raise unless each device has room for all lasting needs and its largest temporary one."""
    by_budget: dict[MemoryBudget, list[tuple[str, MemoryNeed]]] = defaultdict(list)
    for each, own in needs.items():
        for need in (need for need in own if need.nbytes):
            by_budget[need.budget].append((each.name, need))
    for budget, found in by_budget.items():
        held = [each for each in found if not each[1].is_temporary]
        held += sorted((e for e in found if e[1].is_temporary), key=lambda e: -e[1].nbytes)[:1]
        try:
            budget.require([name for name, _ in held], sum(need.nbytes for _, need in held))
        except ResourceExhaustedError as error:
            error.path, error.args = path, (f"{printable(path)}: nothing was restored. {error}",)
            raise

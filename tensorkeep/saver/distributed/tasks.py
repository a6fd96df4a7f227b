"""Save and restore variables that live in a cluster's tasks, which go to the storage themselves.

Only plans, checksums and sizes travel. A piece travels as its handle, and arrives as the buffer.
"""

from __future__ import annotations

import os
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from tensorkeep.errors import FailedPreconditionError, InvalidArgumentError
from tensorkeep.formats import Reader
from tensorkeep.formats.discovery.resolve import reopen
from tensorkeep.formats.memory import MemoryReader
from tensorkeep.formats.multiwriter import WritePlan, WriteResult
from tensorkeep.formats.registry import Location
from tensorkeep.regions import Region
from tensorkeep.runtime import watchers
from tensorkeep.runtime.cluster.failures import portable
from tensorkeep.runtime.devices.buffer import Buffer
from tensorkeep.saveable import Piece, Saveable
from tensorkeep.saver.engine.computed import ComputedReader
from tensorkeep.saver.engine.coordinator import coordinating, write_plan
from tensorkeep.saver.engine.read import Assign, Assignment, Changes, ReadGroup, check_values
from tensorkeep.saver.engine.strategy import Strategy
from tensorkeep.saver.engine.write import Target, WriteGroup
from tensorkeep.text import quoted

if TYPE_CHECKING:
    from tensorkeep.runtime.cluster.rpc import Call, Handle, Link

_CLIENT = 0


class TaskGroup(WriteGroup, ReadGroup):
    """This process and any tasks that hold its variables. With none, it is the group of one."""

    def reaches(self, saveable: Saveable) -> bool:
        return not saveable.is_sharded

    def write(self, reader: Reader, target: Target, strategy: Strategy) -> str:
        assert isinstance(reader, MemoryReader)
        if not any(each.in_tasks for each in reader.saveables.values()):
            return super().write(reader, target, strategy)
        holders: dict[str, dict[Region, list[int]]] = {key: {} for key in reader.tensors}
        numbers: dict[Link, int] = {}
        held: dict[int, dict[str, dict[Region, Handle]]] = defaultdict(lambda: defaultdict(dict))
        pieces = ((key, *each) for key in holders for each in reader.pieces(key).items())
        for key, region, piece in sorted(pieces, key=lambda p: p[2].device if p[2].handle else ""):
            process = _CLIENT
            if piece.handle:
                process = numbers.setdefault(piece.handle.link, len(numbers) + 1)
                held[process][key][region] = piece.handle
            holders[key][region] = [process]
        with coordinating(target, reader.index, holders) as coordinator:
            plans = coordinator.plans
            calls: dict[int, Call] = {
                n: (link, _write, (plans[n], dict(held[n]), target, strategy))
                for link, n in numbers.items()
                if n in plans
            }
            done = call_workers(list(calls.values()), target.path, "saved")
            results = dict(zip(calls, done, strict=True))
            if _CLIENT in plans:
                results[_CLIENT] = write_plan(plans[_CLIENT], reader, target, strategy)
            return coordinator.commit(results)

    def snapshot_remote(self, pieces: Sequence[Piece]) -> list[Piece]:
        from tensorkeep.runtime.cluster.rpc import Handle

        shares: dict[Link, list[Handle]] = defaultdict(list)
        kept: dict[Link, Handle] = {}
        name, found = os.urandom(8).hex(), []
        for piece in pieces:
            link, copy = piece.handle.link, Piece()
            kept[link] = kept.get(link) or Handle(link)
            copy.device = piece.device
            copy.handle = _SnapshotHandle(link.background, kept[link], name, len(shares[link]))
            shares[link].append(piece.handle)
            found.append(copy)
        calls = [kept[link].call_to_set(_snapshot, name, share) for link, share in shares.items()]
        call_workers(calls, "a background save", "saved")
        return found

    def check(
        self, reader: Reader, work: Sequence[Assignment], strategy: Strategy, cleanup: ExitStack
    ) -> list[Assign]:
        here = super().check(reader, [a for a in work if not a.piece.handle], strategy, cleanup)
        shares: dict[Link, list[Assignment]] = defaultdict(list)
        for each in (each for each in work if each.piece.handle):
            watchers.notify(each.piece)
            shares[each.piece.handle.link].append(each)
        if not shares:
            return here
        if isinstance(reader, ComputedReader):
            keys = list({each.name: None for share in shares.values() for each in share})
            raise InvalidArgumentError(
                f"tasks read {quoted(keys)} themselves, so a restore that has them can rename "
                "tensors but not change any. Nothing was restored. Convert it first."
            ).at(reader.path, keys)
        from tensorkeep.runtime.cluster.rpc import Handle

        staged, calls = {Handle(link): share for link, share in shares.items()}, []
        for handle, share in staged.items():
            cleanup.callback(handle.free)  # The task drops whatever it has read, at its next call.
            sent = [replace(each, piece=each.piece.handle) for each in share]
            source = reader.location, reader.save_version
            calls.append(handle.call_to_set(_check, *source, sent, strategy))
        call_workers(calls, reader.path, "restored")
        return [partial(_assign_in_tasks, staged), *here]


TASKS = TaskGroup()


@dataclass(frozen=True, eq=False)
class _SnapshotHandle:
    """Stands for one piece of a snapshot in a task, in a call on another link than made it."""

    link: Link
    #: The task has the snapshot for as long as this lives.
    kept: Handle
    name: str
    number: int

    def __reduce__(self) -> tuple[Any, ...]:
        return _piece_of_snapshot, (self.name, self.number)


def call_workers(
    calls: Sequence[Call], path: str, verb: str, on_done: Callable[[int], None] | None = None
) -> list[Any]:
    """Make the calls side by side. If a worker is lost, say that nothing was saved or restored."""
    from tensorkeep.runtime.cluster import rpc  # It loads asyncio, which a local save does without.

    try:
        return rpc.call_all(calls, on_done)
    except rpc.LostError as error:
        raise FailedPreconditionError(f"nothing was {verb}. {error}").at(path) from None


def _assign_in_tasks(staged: Mapping[Handle, Sequence[Assignment]], changes: Changes) -> None:
    from tensorkeep.runtime.cluster import rpc

    try:
        results = rpc.outcomes([(handle.link, _assign, (handle,)) for handle in staged])
    except BaseException as error:
        results = [error] * len(staged)
    failures = []
    for share, result in zip(staged.values(), results, strict=True):
        if isinstance(result, BaseException):  # How far that task came is not known.
            result = {each.name: False for each in share}, [], result
        done, sizes, failure = result
        for name, finished in done.items():
            changes[name] = finished and changes.get(name, True)
        for each, nbytes in zip(share, sizes, strict=False):
            if each.name in done and isinstance(buffer := each.piece, Buffer):
                buffer.reserve(nbytes)
                buffer.on_read = None
        failures += [] if failure is None else [failure]
    if failures:
        raise failures[0]


# These run in a task.


class _Snapshot(list[Piece]):
    """Unlike a list, it can be referred to weakly."""


_SNAPSHOTS: weakref.WeakValueDictionary[str, _Snapshot] = weakref.WeakValueDictionary()


def _snapshot(name: str, buffers: Sequence[Buffer]) -> _Snapshot:
    _SNAPSHOTS[name] = snapshot = _Snapshot(Piece.of(each.read()) for each in buffers)
    return snapshot


def _piece_of_snapshot(name: str, number: int) -> Piece:
    return _SNAPSHOTS[name][number]


def _write(
    plan: WritePlan, held: Mapping[str, dict[Region, Piece]], target: Target, strategy: Strategy
) -> WriteResult:
    tensors = plan.index.tensors
    saveables = {key: Saveable(info=info, pieces=held[key]) for key, info in tensors.items()}
    return write_plan(plan, MemoryReader.lending(plan.index, saveables), target, strategy)


def _check(at: Location, version: object, share: Sequence[Assignment], strategy: Strategy) -> Any:
    with ExitStack() as cleanup:
        reader = cleanup.enter_context(closing(reopen(at, version)))
        assign = check_values(reader, share, strategy, cleanup)
        return assign, [each.piece for each in share], cleanup.pop_all()


def _assign(staged: Any) -> tuple[Changes, list[int], Exception | None]:
    assign, buffers, cleanup = staged
    changes: Changes = {}
    failure = None
    with cleanup:
        try:
            assign(changes)
        except Exception as error:
            failure = portable(error)
    return changes, [each.nbytes for each in buffers], failure

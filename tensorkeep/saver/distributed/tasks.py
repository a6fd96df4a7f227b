"""Save and restore variables that live in a cluster's tasks, which go to the storage themselves.

Only plans, checksums and sizes travel. The functions that take a `WorkerState` run in a task.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from tensorkeep.errors import FailedPreconditionError
from tensorkeep.formats import Index
from tensorkeep.formats.memory import MemoryReader, Part
from tensorkeep.formats.multiwriter import WritePlan
from tensorkeep.formats.reader import Reader
from tensorkeep.regions import Region
from tensorkeep.runtime import watchers
from tensorkeep.runtime.cluster.failures import portable
from tensorkeep.runtime.cluster.remote_devices import Handle
from tensorkeep.runtime.cluster.rpc import Call, Link, LostError, WorkerState, call_all, outcomes
from tensorkeep.runtime.variable import VariableSaveable
from tensorkeep.saver.distributed.places import Place, Reopener, reopener_of
from tensorkeep.saver.distributed.sharing import coordinating, write_share
from tensorkeep.saver.engine.read import Assignment, Changes, checked
from tensorkeep.saver.engine.strategy import Strategy
from tensorkeep.saver.engine.write import Target
from tensorkeep.tensors import TensorInfo

_CLIENT = 0


def save(
    target: Target,
    place: Place,
    index: Index,
    here: Mapping[str, Sequence[Part]],
    away: Mapping[str, Sequence[VariableSaveable]],
    threads: int = 0,
) -> None:
    """Write a checkpoint of the parts that this process has and those that tasks have."""
    owners: dict[str, dict[Region, int]] = {key: {} for key in index.tensors}
    for key, parts in here.items():
        owners[key] |= {region: _CLIENT for region, _ in parts}
    numbers: dict[Link, int] = {}
    held: dict[int, dict[str, list[tuple[Region, int]]]] = defaultdict(lambda: defaultdict(list))
    listed = ((key, each) for key, found in away.items() for each in found)
    for key, each in sorted(listed, key=lambda pair: pair[1].device):
        each.variable._before_read()
        handle: Handle = each.variable._held
        process = owners[key][each.region] = numbers.setdefault(handle.link, len(numbers) + 1)
        held[process][key].append((each.region, handle.number))
    with coordinating(target, index, owners) as plan:
        calls: dict[int, Call] = {
            n: (
                link,
                _write,
                (place.portable(), target.path, plan.shares[n], dict(held[n]), threads),
            )
            for link, n in numbers.items()
            if n in plan.shares
        }
        try:
            receipts = dict(zip(calls, call_all(list(calls.values())), strict=True))
        except LostError as error:
            raise _given_up(target.path, "saved", error) from None
        if share := plan.shares.get(_CLIENT):
            reader = MemoryReader(share.index, here)
            receipts[_CLIENT] = write_share(target.storage, target.path, share, reader, threads)
        plan.commit(receipts)


def _given_up(path: str, verb: str, error: LostError) -> FailedPreconditionError:
    return FailedPreconditionError(f"{path}: nothing was {verb}. {error}", path=path)


def _write(
    guest: WorkerState,
    place: Place,
    path: str,
    share: WritePlan,
    held: Mapping[str, Sequence[tuple[Region, int]]],
    threads: int,
) -> Any:
    parts = {
        key: [(region, VariableSaveable(guest[number]).lend()) for region, number in found]
        for key, found in held.items()
    }
    return write_share(place.storage(), path, share, MemoryReader(share.index, parts), threads)


@dataclass(frozen=True, slots=True)
class _Order:
    """An assignment, with the number of its variable in place of the variable."""

    name: str
    key: str
    reshaped: bool
    number: int
    info: TensorInfo
    region: Region


class Restore:
    """Making one has every task read and check its values. Nothing changes until `assign`."""

    def __init__(
        self, reader: Reader, assignments: Sequence[Assignment], strategy: Strategy
    ) -> None:
        self._shares: dict[Link, list[tuple[VariableSaveable, _Order]]] = defaultdict(list)
        for each in assignments:
            target = each.target
            assert isinstance(target, VariableSaveable)
            watchers.notify(target.variable)
            held: Handle = target.variable._held
            order = _Order(
                each.name, each.key, each.reshaped, held.number, target.info, target.region
            )
            self._shares[held.link].append((target, order))
        self._staged = [Handle(link) for link in self._shares]
        source = reopener_of(reader)
        calls = [
            (h.link, _check, (h.number, source, [o for _, o in self._shares[h.link]], strategy))
            for h in self._staged
        ]
        try:
            call_all(calls)
        except BaseException as error:
            self.close()
            if isinstance(error, LostError):
                raise _given_up(reader.path, "restored", error) from None
            raise

    def assign(self, changes: Changes) -> None:
        names = {link: [order.name for _, order in share] for link, share in self._shares.items()}
        try:
            results = outcomes([(h.link, _assign, (h.number,)) for h in self._staged])
        except BaseException as error:
            results = [error] * len(names)
        failures = []
        for link, result in zip(names, results, strict=True):
            if isinstance(result, BaseException):  # How far that task came is not known.
                result = dict.fromkeys(names[link], False), [], result
            done, sizes, failure = result
            for name, finished in done.items():
                changes[name] = finished and changes.get(name, True)
            for (target, order), nbytes in zip(self._shares[link], sizes, strict=False):
                if order.name in done:
                    target.variable._lease.resize(nbytes)
                    target.variable._on_read = None
            failures += [] if failure is None else [failure]
        if failures:
            raise failures[0]

    def close(self) -> None:
        """Let the tasks drop whatever they have read, at their next call."""
        for handle in self._staged:
            handle.link.unwanted.append(handle.number)


def _check(
    guest: WorkerState, number: int, source: Reopener, orders: Sequence[_Order], strategy: Strategy
) -> None:
    assignments = []
    for order in orders:
        target = VariableSaveable(guest[order.number])
        target.name, target.info, target.region = order.name, order.info, order.region
        assignments.append(Assignment(order.name, order.key, target, order.reshaped))
    reader = source.open()
    try:
        assign = checked(reader, assignments, strategy)
    except BaseException:
        reader.close()
        raise
    guest[number] = reader, assign, [guest[order.number] for order in orders]


def _assign(guest: WorkerState, number: int) -> tuple[Changes, list[int], Exception | None]:
    reader, assign, variables = guest.pop(number)
    changes: Changes = {}
    failure = None
    with closing(reader):
        try:
            assign(changes)
        except Exception as error:
            failure = portable(error)
    return changes, [each._lease.nbytes for each in variables], failure

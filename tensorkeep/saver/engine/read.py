"""Restore variables all or nothing: find every mismatch, check every value, then assign."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from tensorkeep import regions
from tensorkeep.dtypes import Array
from tensorkeep.errors import (
    DeadlineExceededError,
    InterruptedRestoreError,
    Mismatch,
    MismatchError,
    MissingVariablesError,
    ResourceExhaustedError,
)
from tensorkeep.executor import batches, current_limits, limited
from tensorkeep.formats import Reader
from tensorkeep.saveable import Need, Resident, Room, Saveable, limits_of
from tensorkeep.saver.engine.strategy import Strategy, is_remote
from tensorkeep.saver.streaming import STAGING_BYTES, checking, filling, streams
from tensorkeep.tensors import GRAPH_KEY, TensorInfo
from tensorkeep.text import bullets, counted, nearest_hint, printable, quoted

#: The names of the variables that have been assigned, each with whether that was finished.
Changes = dict[str, bool]


@dataclass(frozen=True, slots=True)
class Assignment:
    name: str
    key: str
    target: Saveable
    #: Whether the stored tensor has the target's elements in another shape.
    reshaped: bool = False

    def value_from(self, stored: Array) -> Array:
        if not self.reshaped:
            return stored
        return self.target.region.view(stored.reshape(self.target.info.shape)).copy()


@dataclass(frozen=True, slots=True)
class RestorePlan:
    assignments: tuple[Assignment, ...]
    mismatches: tuple[Mismatch, ...]
    #: What no variable asked for, by name where it has one.
    unused: tuple[str, ...]


def plan_restore(
    tensors: Mapping[str, TensorInfo],
    keys_by_name: Mapping[str, Sequence[str]],
    targets: Sequence[tuple[str, Saveable]],
    *,
    reshape: bool = False,
) -> RestorePlan:
    """Pair each named target with its tensor, or say why it has none. Reads nothing."""
    wanted = {key for name, _ in targets for key in keys_by_name.get(name, ())} | {GRAPH_KEY}
    labels = {key: name for name, keys in keys_by_name.items() for key in keys if len(keys) == 1}
    unused = tuple(labels.get(key, key) for key in tensors if key not in wanted)
    assignments, mismatches = [], list[Mismatch]()
    for name, target in targets:
        keys = tuple(keys_by_name.get(name, ()))
        if len(keys) != 1 or keys[0] not in tensors:
            mismatches.append(unresolved(name, keys, unused, len(mismatches)))
        elif differences := _differences(name, keys[0], tensors[keys[0]], target.info, reshape):
            mismatches += differences
        else:
            assignments.append(
                Assignment(name, keys[0], target, tensors[keys[0]].shape != target.info.shape)
            )
    return RestorePlan(tuple(assignments), tuple(dict.fromkeys(mismatches)), unused)


def unresolved(name: str, keys: Sequence[str], unused: Sequence[str], earlier: int) -> Mismatch:
    """Describe a name that has several `keys` or no stored one, after `earlier` mismatches."""
    if len(keys) > 1:
        message = f"{name!r} is ambiguous: it could be any of the keys {quoted(keys, 20)}"
        return Mismatch("ambiguous", name, tuple(keys), message)
    message = f"{name!r} is missing from the checkpoint{nearest_hint(name, unused, earlier)}"
    return Mismatch("missing", name, tuple(keys) or (name,), message)


def _differences(
    name: str, key: str, stored: TensorInfo, wanted: TensorInfo, reshape: bool
) -> list[Mismatch]:
    if reshape and stored.size == wanted.size:
        stored = replace(stored, shape=wanted.shape)
    label = repr(name) if name == key else f"{name!r} (key {key!r})"
    kinds: tuple[Literal["shape", "dtype"], ...] = ("shape", "dtype")
    return [
        Mismatch(kind, name, (key,), f"{label} is stored with {kind} {a}, but the variable has {b}")
        for kind in kinds
        if (a := getattr(stored, kind)) != (b := getattr(wanted, kind))
    ]


def refusal(path: str, plan: RestorePlan, advice: str) -> MismatchError:
    kinds = {mismatch.kind for mismatch in plan.mismatches}
    advice = f"Nothing was restored. {advice}"
    if "missing" in kinds and plan.unused:
        advice += f"\nUnused in the checkpoint: {quoted(plan.unused, 20)}."
    count = counted(len({mismatch.name for mismatch in plan.mismatches}), "variable")
    return (MissingVariablesError if "missing" in kinds else MismatchError)(
        f"{path}: {count} cannot be restored:"
        f"{bullets(mismatch.message for mismatch in plan.mismatches)}{advice}",
        path=path,
        mismatches=plan.mismatches,
    )


def run_restore(
    reader: Reader,
    plan: RestorePlan,
    strategy: Strategy,
    advice: str,
    ready: Callable[[], object] = lambda: None,
) -> None:
    """Carry out `plan`, or raise its mismatches with `advice` on what to do about them.

    `ready` is called when every check has passed, and may still prevent the assignments by raising.
    """
    if plan.mismatches:
        raise refusal(reader.path, plan, advice)
    try:
        with limited(limits_of(each.target for each in plan.assignments)):
            _restore(reader, plan.assignments, strategy, ready)
    except DeadlineExceededError as error:
        raise DeadlineExceededError(
            f"{reader.path}: the restore was stopped: {error}. Nothing was restored. "
            "Raise the timeout, and restore again.",
            path=reader.path,
        ) from None


def _restore(
    reader: Reader,
    assignments: Sequence[Assignment],
    strategy: Strategy,
    ready: Callable[[], object],
) -> None:
    with ExitStack() as stack:
        steps = [checked(reader, [a for a in assignments if not is_remote(a.target)], strategy)]
        if away := [each for each in assignments if is_remote(each.target)]:
            from tensorkeep.saver.distributed import tasks

            on_task = stack.enter_context(closing(tasks.Restore(reader, away, strategy)))
            steps.insert(0, on_task.assign)
        ready()
        current_limits().check_deadline()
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
                f"{reader.path}: the restore failed part-way: {error}\n{outcome} Restore again.",
                path=reader.path,
                changed=changes,
            ) from error


def checked(
    reader: Reader, assignments: Sequence[Assignment], strategy: Strategy
) -> Callable[[Changes], None]:
    """Check every value and the room for it, and return what assigns them. Changes nothing."""
    needs = {id(each): _needs(each, None) for each in assignments}
    _require_room(reader.path, needs.values())

    def read(group: Sequence[Assignment]) -> list[Array]:
        items = [reader.item(a.key, None if a.reshaped else a.target.region) for a in group]
        strategy.read(reader, items, [each.target.device for each in group])
        values = [each.value_from(item.out) for each, item in zip(group, items, strict=True)]
        needs.update((id(a), _needs(a, value)) for a, value in zip(group, values, strict=True))
        return values

    def size(each: Assignment) -> int:
        whole = max(each.target.info.size, 1)
        return (
            reader.nbytes(each.key) * (whole if each.reshaped else each.target.region.size) // whole
        )

    staging_bytes = strategy.staging_bytes
    if any(streams(each.target) for each in assignments):
        staging_bytes = min(staging_bytes, STAGING_BYTES)
    staged, streamed = list[Assignment](), list[Assignment]()
    for each in assignments:
        large = streams(each.target) and not each.reshaped and size(each) > regions.BLOCK_BYTES
        (streamed if large else staged).append(each)

    first, *rest = [group for group, _ in batches(staged, size, staging_bytes)] or [[]]
    for group in rest:
        read(group)
    checks = [(a.target.device, checking(reader, a.key, a.target.region)) for a in streamed]
    strategy.run(checks, abandon=True)
    values = read(first)
    _require_room(reader.path, needs.values())

    def assign(changes: Changes) -> None:
        for group in (first, *rest):
            for each, value in zip(group, values or read(group), strict=True):
                each.target.assign(value)
                changes[each.name] = True
            values.clear()
        # One at a time, so that a device holds at most one passing copy.
        for each in streamed:
            filling(reader, each.key, each.target, partial(changes.__setitem__, each.name))

    return assign


def _needs(each: Assignment, value: Array | None) -> list[Need]:
    return each.target.needs(value) if isinstance(each.target, Resident) else []


def _require_room(path: str, needs: Iterable[list[Need]]) -> None:
    by_room: dict[Room, list[Need]] = defaultdict(list)
    for need in (need for found in needs for need in found if need.nbytes):
        by_room[need.room].append(need)
    for room, found in by_room.items():
        held = [need for need in found if not need.passing]
        held += sorted((need for need in found if need.passing), key=lambda n: -n.nbytes)[:1]
        try:
            room.require([need.name for need in held], sum(need.nbytes for need in held))
        except ResourceExhaustedError as error:
            error.path, error.args = path, (f"{printable(path)}: nothing was restored. {error}",)
            raise

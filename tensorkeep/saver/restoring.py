"""Restore variables all or nothing: find every mismatch, check every value, then assign."""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from tensorkeep.dtypes import Array
from tensorkeep.errors import (
    InterruptedRestoreError,
    Mismatch,
    MismatchError,
    MissingVariablesError,
)
from tensorkeep.executor import Executor, batches
from tensorkeep.formats import Reader
from tensorkeep.saveable import Saveable
from tensorkeep.tensors import GRAPH_KEY, TensorInfo
from tensorkeep.text import bullets, counted, quoted

#: Values up to this size wait in memory until all are read. Larger restores read twice instead.
STAGING_BYTES = 2 << 30
#: Looking for near names is quadratic, and more suggestions than this would not be read.
_MAX_SUGGESTIONS = 20


@dataclass(frozen=True, slots=True)
class Assignment:
    name: str
    key: str
    target: Saveable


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
) -> RestorePlan:
    """Pair each named target with its tensor, or say why it has none. Reads nothing."""
    wanted = {key for name, _ in targets for key in keys_by_name.get(name, ())} | {GRAPH_KEY}
    labels = {key: name for name, keys in keys_by_name.items() for key in keys if len(keys) == 1}
    unused = tuple(labels.get(key, key) for key in tensors if key not in wanted)
    assignments, mismatches = [], list[Mismatch]()
    for name, target in targets:
        keys = tuple(keys_by_name.get(name, ()))
        if len(keys) > 1:
            message = f"{name!r} is ambiguous: it could be any of the keys {quoted(keys, 20)}"
            mismatches.append(Mismatch("ambiguous", name, keys, message))
        elif not keys or keys[0] not in tensors:
            pool = unused if len(mismatches) < _MAX_SUGGESTIONS else ()
            nearest = difflib.get_close_matches(name, pool)
            hint = f" (nearest: {quoted(nearest)})" if nearest else ""
            message = f"{name!r} is missing from the checkpoint{hint}"
            mismatches.append(Mismatch("missing", name, keys or (name,), message))
        elif differences := _differences(name, keys[0], tensors[keys[0]], target.info):
            mismatches += differences
        else:
            assignments.append(Assignment(name, keys[0], target))
    return RestorePlan(tuple(assignments), tuple(mismatches), unused)


def _differences(name: str, key: str, stored: TensorInfo, wanted: TensorInfo) -> list[Mismatch]:
    label = repr(name) if name == key else f"{name!r} (key {key!r})"
    kinds: tuple[Literal["shape", "dtype"], ...] = ("shape", "dtype")
    return [
        Mismatch(kind, name, (key,), f"{label} is stored with {kind} {a}, but the variable has {b}")
        for kind in kinds
        if (a := getattr(stored, kind)) != (b := getattr(wanted, kind))
    ]


def _refusal(path: str, plan: RestorePlan) -> MismatchError:
    kinds = {mismatch.kind for mismatch in plan.mismatches}
    advice = "Nothing was restored. Change these variables, or leave them out of var_list."
    if kinds & {"missing", "ambiguous"}:
        advice += " To choose a variable's key yourself, pass var_list={key: variable}."
    if "missing" in kinds and plan.unused:
        advice += f"\nUnused in the checkpoint: {quoted(plan.unused, 20)}."
    count = counted(len({mismatch.name for mismatch in plan.mismatches}), "variable")
    return (MissingVariablesError if "missing" in kinds else MismatchError)(
        f"{path}: {count} cannot be restored:"
        f"{bullets(mismatch.message for mismatch in plan.mismatches)}{advice}",
        path=path,
        mismatches=plan.mismatches,
    )


def run_restore(reader: Reader, plan: RestorePlan, executor: Executor) -> None:
    if plan.mismatches:
        raise _refusal(reader.path, plan)

    def read(group: Sequence[Assignment]) -> list[Array]:
        return reader.fill([reader.item(each.key, each.target.region) for each in group], executor)

    sized = batches(plan.assignments, lambda each: reader.nbytes(each.key), STAGING_BYTES)
    first, *rest = [group for group, _ in sized] or [[]]
    for group in rest:
        read(group)
    values = read(first)

    changed: list[str] = []
    try:
        for group in (first, *rest):
            for each, value in zip(group, values or read(group), strict=True):
                each.target.assign(value)
                changed.append(each.name)
            values = []
    except BaseException as error:
        outcome = f"These variables had been restored, and no others: {quoted(changed, 1000)}."
        if not isinstance(error, Exception):
            error.add_note(outcome)
            raise
        raise InterruptedRestoreError(
            f"{reader.path}: the restore failed part-way: {error}\n{outcome} Restore again.",
            path=reader.path,
            changed=changed,
        ) from error

"""Restore live models in place, and load trees in the image of others."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkeep import dtypes
from tensorkeep.dtypes import Array
from tensorkeep.errors import InterruptedRestoreError, InvalidArgumentError, Mismatch
from tensorkeep.formats import Reader
from tensorkeep.formats.finding import open_reader
from tensorkeep.formats.storage import PathLike, StorageOptions, storage_for
from tensorkeep.graph_mapping.values import Stored
from tensorkeep.regions import Region
from tensorkeep.runtime.frameworks.cells import Cell
from tensorkeep.saveable import Saveable
from tensorkeep.saver.distributed.on_ranks import group_of, require_one_checkpoint
from tensorkeep.saver.distributed.places import reading, version_of
from tensorkeep.saver.live.plan import Fit, fit
from tensorkeep.saver.live.source import Source
from tensorkeep.saver.mapping import MapReport
from tensorkeep.saver.restoring import RestorePlan, plan_restore, refusal, run_restore
from tensorkeep.saver.rule_sources import Rules, rules_of
from tensorkeep.saver.strategies import BULK
from tensorkeep.tensors import GRAPH_KEY, TensorInfo
from tensorkeep.text import bullets, counted, printable, quoted

_MAX_LINES = 20


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class RestoreReport:
    """What `restore` did. Printed, it is a summary."""

    #: The checkpoint that the path resolved to.
    path: str
    #: The keys of the tensors and other values that were set.
    restored: tuple[str, ...]
    #: The keys that were left as they were, each with the reason.
    kept: Mapping[str, str]
    #: The checkpoint's keys from which nothing was taken.
    unused: tuple[str, ...]
    #: What the weights do not carry, where a mapping was inferred.
    warnings: tuple[str, ...]
    #: Each tensor's source, transform and reason.
    mapping: MapReport

    def __str__(self) -> str:
        matches = self.mapping.matches
        moved = [f"{k} <- {', '.join(m.sources)}" for k, m in matches.items() if m.sources != (k,)]
        sections = {
            "From other keys": moved,
            "Kept as they were": [f"{key}: {why}" for key, why in self.kept.items()],
            "Unused in the checkpoint": list(self.unused),
            "Warnings": list(self.warnings),
        }
        text = f"Restored {counted(len(self.restored), 'value')} from {printable(self.path)}.\n"
        for title, lines in sections.items():
            more = [f"and {len(lines) - _MAX_LINES:,} more"] * (len(lines) > _MAX_LINES)
            text += f"{title}:{bullets(lines[:_MAX_LINES] + more)}" if lines else ""
        return text.rstrip()

    def __repr__(self) -> str:
        counts = f"{len(self.restored)} restored, {len(self.kept)} kept, {len(self.unused)} unused"
        return f"<RestoreReport of {self.path!r}: {counts}>"


def restore(
    path: PathLike,
    into: object,
    *,
    rules: Rules | None = None,
    partial: bool = False,
    infer: bool = False,
    storage_options: StorageOptions = None,
) -> RestoreReport:
    """Restore `into` in place, all or nothing, from a checkpoint of any format.

    `into` is a torch, Keras or TensorFlow model, an optimizer, anything with `state_dict` and
    `load_state_dict`, a variable, a module, an array, or a tree of these. Numbers and text in its
    dicts and lists are replaced.

    `rules` apply to the checkpoint first. Then every value needs its own key with its own shape and
    dtype, and every stored weight of a model needs a place. Otherwise this refuses and shows the
    mapping that it would infer, which `infer` applies. With `partial`, whatever has no certain
    source stays as it is, and the report lists it.

    If `into` is sharded over a torch.distributed job, every process must make this call. Each reads
    its own shards, and none changes anything until all have checked theirs.
    """
    return _restore(path, into, rules, partial, infer, storage_options, in_place=True)[1]()


def load_like(
    path: PathLike,
    like: object,
    rules: Rules | None,
    partial: bool,
    infer: bool,
    options: StorageOptions,
) -> Any:
    return _restore(path, like, rules, partial, infer, options, in_place=False)[0]


def _restore(
    path: PathLike,
    root: object,
    rules: Rules | None,
    partial: bool,
    infer: bool,
    options: StorageOptions,
    *,
    in_place: bool,
) -> tuple[Any, Callable[[], RestoreReport]]:
    """Return the tree, and what makes the report."""
    with (
        group_of(root) as group,
        reading(path, options),
        closing(open_reader(path, options)) as reader,
    ):

        def agree() -> None:
            if group is not None:
                group.round(version, functools.partial(require_one_checkpoint, reader.path))

        version = group and version_of(reader, storage_for(path, options)[0])
        source = Source(reader, rules_of(rules))
        found = fit(source, root, in_place=in_place, partial=partial, infer=infer)
        restored = _carry_out(found, agree)
        result = found.view.result()
        agree()
    return result, functools.partial(_report, found, restored)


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

    return [_Target(cell.info, at, functools.partial(collect, at)) for at in cell.shards]


def _carry_out(found: Fit, agree: Callable[[], None]) -> list[str]:
    """Make what is new, let objects load their states, and only then overwrite tensors.

    Until that last step begins, a failure can be and is taken back. `agree` is called before the
    first step and before the last, and raises if another process has failed.
    """
    view, reader = found.view, found.reader
    # To a new tree, one NumPy array in two places is two descriptions and not a tie.
    ties = [tie for tie in view.ties() if view.in_place or view.cells[tie[0]].framework]
    groups = {key: [key] for key in reader.tensors}
    conflicts: list[Mismatch] = []
    for tie in ties:
        if sourced := [key for key in tie if key in groups]:
            conflicts += _differing(reader, sourced, view.cells[tie[0]])
            groups[sourced[0]] = list(tie)
            for key in sourced[1:]:
                del groups[key]
    if conflicts:
        advice = "Untie them, or drop one of the stored tensors with a rule."
        raise refusal(view.where, RestorePlan((), tuple(conflicts), ()), advice)

    def run(keys: list[str], put: Callable[[list[str], Any], None]) -> None:
        targets = [
            (key, target)
            for key in keys
            for target in _targets(view.cells[key], functools.partial(put, groups[key]))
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
        run_restore(origin, plan_restore(origin.tensors, names, targets), BULK, "", agree)

    fresh = [key for key, group in groups.items() if not view.fresh.keys().isdisjoint(group)]
    stored = [key for key, group in groups.items() if not view.fresh.keys() >= set(group)]
    restored = [*(key for group in groups.values() for key in group), *view.taken]
    undo: list[Callable[[], object]] = []
    try:
        run(fresh, view.make)
        view.load_states(set(restored), undo)
    except BaseException as error:
        _take_back(undo)
        if not isinstance(error, Exception) or not (undo or hasattr(error, "changed")):
            raise
        cause = error.__cause__ if isinstance(error, InterruptedRestoreError) else error
        raise InvalidArgumentError(
            f"{view.where}: an object did not accept what is stored for it "
            f"({type(cause).__name__}: {cause}). Nothing was restored.",
            path=view.where,
        ) from cause
    try:
        run(stored, view.store)
    except InterruptedRestoreError:
        raise
    except BaseException:
        _take_back(undo)
        raise
    for hook in view.hooks:
        hook(set(restored))
    return restored


def _take_back(undo: list[Callable[[], object]]) -> None:
    for step in reversed(undo):
        with suppress(Exception):  # The first failure is the one to report.
            step()


def _differing(reader: Reader, tie: list[str], cell: Cell) -> Iterator[Mismatch]:
    def read(key: str) -> list[Any]:
        found = [reader.read(key, at) for at in cell.shards] or reader.borrow([key])
        return [a if a.dtype == object else dtypes.stored_bytes(a) for a in found]

    first = read(tie[0]) if len(tie) > 1 else []
    for key in tie[1:]:
        if not all(map(np.array_equal, first, read(key))):
            why = f"{tie[0]!r} and {key!r} are one tensor here, but their stored values differ"
            yield Mismatch("ambiguous", key, (tie[0], key), why)


def _report(found: Fit, restored: list[str]) -> RestoreReport:
    view, report, done = found.view, found.report, set(restored)
    kept = view.optional | dict(report.kept) | {each.name: each.message for each in found.open}
    taken = set(view.taken)

    def is_used(key: str) -> bool:
        return "" in taken or any(key[:at] in taken for at, c in enumerate(f"{key}/") if c == "/")

    unused = dict.fromkeys([*report.unused, *view.source.values])
    return RestoreReport(
        path=view.where,
        restored=tuple(restored),
        kept={key: why for key, why in kept.items() if key not in done},
        unused=tuple(key for key in unused if key != GRAPH_KEY and not is_used(key)),
        warnings=tuple(report.warnings),
        mapping=report,
    )

"""Decide how a checkpoint fits a tree of live objects, or say why it does not. Changes no value."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tensorkeep import dtypes
from tensorkeep.errors import (
    CheckpointError,
    InvalidArgumentError,
    Mismatch,
    MismatchError,
    MissingVariablesError,
)
from tensorkeep.formats import Index
from tensorkeep.graph_mapping.values import stored_in
from tensorkeep.saver.engine.computed import DerivedReader
from tensorkeep.saver.mapping import MapReport, plan_mapping, summed_up
from tensorkeep.saver.state.optimizer_state import TorchOrders, keras_conflicts
from tensorkeep.saver.state.restore_view import Reading, RestoreView
from tensorkeep.saver.state.source import Source
from tensorkeep.text import bullets, counted, quoted
from tensorkeep.tree import key_of

_MAX_LINES = 60


@dataclass(slots=True)
class Fit:
    view: RestoreView
    #: Has the view's keys that have a source, with the values for them.
    reader: DerivedReader
    report: MapReport
    #: What has no certain source, which a partial restore leaves as it is, or one that misfits.
    open: list[Mismatch] = field(default_factory=list)
    #: The source's weights that lie inside a model and have no place in it.
    spare: list[Mismatch] = field(default_factory=list)
    #: What not even a partial restore can pass over.
    conflicts: list[Mismatch] = field(default_factory=list)

    warnings: list[str] = field(default_factory=list)
    #: Where it fits only if objects convert their state: makes the error for when they do not.
    refusal: Callable[[str], MismatchError] | None = None

    @property
    def complete(self) -> bool:
        """Whether every tensor has a source."""
        return not any(each.name in self.view.cells for each in self.open)

    def problems(self, partial: bool) -> list[Mismatch]:
        misfits = [each for each in self.open if each.kind in ("shape", "dtype")]
        return self.conflicts + (misfits if partial else self.open or self.spare)


def fit(source: Source, root: object, *, in_place: bool, partial: bool, infer: bool) -> Fit:
    """Use exact keys, or infer if that is allowed, or ask objects to convert, or else refuse."""
    view = RestoreView(root, source, Reading(in_place=in_place))
    best = _best(view, infer)
    if not (problems := best.problems(partial)):
        return _with_versions(best)

    def refusal(note: str) -> MismatchError:
        offer = None if infer else "" if best.complete else _offer(view)
        return _refusal(best, problems, note, offer)

    if in_place and any(branch.is_custom for branch in view.branches.values()):
        reading = Reading(in_place=True, other_shapes=True, other_keys=not partial)
        with suppress(InvalidArgumentError):
            other = _best(RestoreView(root, source, reading), infer)
            if not other.problems(partial):
                return _with_versions(replace(other, refusal=refusal))
    raise refusal("")


def _best(view: RestoreView, infer: bool) -> Fit:
    source, views, fits = view.source, [view], [_fit(view, infer=False)]
    if view.has_keras and source.has_graph:
        # These other keys are only a try: rules may name, or the model hold, what they cannot.
        with suppress(InvalidArgumentError):
            views.append(RestoreView(view.root, source, replace(view.reading, as_objects=True)))
            fits.append(_fit(views[1], infer=False))
    fits[1:] = [each for each in fits[1:] if len(each.report.matches) > len(each.open)]
    best = max(fits, key=lambda each: (each.complete, len(each.report.matches)))
    if not best.complete or best.spare:
        with suppress(InvalidArgumentError):
            best = _as_one_entry(source, views) or best
    return _fit(view, infer=True) if infer and not best.complete else best


def _with_versions(found: Fit) -> Fit:
    """Tell each torch module which versions of its layers wrote the tensors that it is given."""
    view, versions = found.view, found.view.source.reader.index.origin.versions
    for path, module in view.modules.items():
        if not (versions and module.converting_scopes):
            continue
        for name in module.tensors.keys() | set(view.source.names_in(path)):
            key = key_of((*path, name))
            value = found.reader.values.get(key)
            stored = next((each.key for each in stored_in(value)), "") if value else ""
            if stored and any(scope in versions for scope in _scopes(stored)):
                for scope in _scopes(name):
                    if stored.endswith(rest := name.removeprefix(scope)):
                        module.stored_versions[scope] = versions.get(stored.removesuffix(rest), 1)
    return found


def _scopes(key: str) -> list[str]:
    return ["", *(key[: at + 1] for at, char in enumerate(key) if char in "./")]


def _as_one_entry(source: Source, views: list[RestoreView]) -> Fit | None:
    """Find a lone model under one name, in a stored tree or next to an optimizer."""
    is_lone = views[0].in_place and [*views[0].models, *views[0].pytrees] == [""]
    has_entries = source.optimizer_keys or source.reader.index.tree
    if not is_lone or not has_entries or len(source.by_top_name) > 16:
        return None
    for reading in [view.reading for view in views]:
        found = []
        for name, keys in source.by_top_name.items():
            view = RestoreView({name: views[0].root}, source, reading)
            tried = _fit(view, infer=False)
            if tried.complete and any(keys & {*m.sources} for m in tried.report.matches.values()):
                found.append(tried)
        if len(found) == 1:
            return found[0]
    return None


def _fit(view: RestoreView, *, infer: bool) -> Fit:
    source = view.source
    template = view.template()
    mapped = plan_mapping(
        source.reader, template, rules=source.rules, partial=True, infer=infer, taken=view.stand_ins
    )
    report = mapped.report
    optimizers = TorchOrders(view, report)
    if optimizers.orders and not (optimizers.conflicts or view.reading.orders):
        reading = replace(view.reading, orders=optimizers.orders)
        return _fit(RestoreView(view.root, source, reading), infer=infer)
    values = {key: mapped.reader.values[key] for key in report.matches}
    values |= {key: source.made[key] for key in view.stand_ins}
    index = Index({key: value.info for key, value in values.items()})
    reader = DerivedReader(index, values, {"source": source.reader, "template": template})
    used = {each.key for key in view.stand_ins for each in stored_in(values[key])}
    report = replace(report, unused=tuple(key for key in report.unused if key not in used))
    result = Fit(view, reader, report, list(view.mismatches))
    # A file need hold only one of several tied weights.
    served = {key for tie in view.ties() if report.matches.keys() & tie for key in tie}
    for key, mismatch in mapped.mismatches.items():
        if key not in view.optional and not (key in served and mismatch.kind == "missing"):
            result.open.append(replace(mismatch, name=key))
    if not infer:
        result.spare += [*_spare(view, report), *_longer_lists(view, report)]
    result.conflicts += [*optimizers.conflicts, *keras_conflicts(view, report)]
    result.warnings += optimizers.warnings
    if view.converted:
        keys = quoted(sorted(view.converted))
        result.warnings.append(f"It was left to a module's own load code to convert {keys}.")
    return result


def _spare(view: RestoreView, report: MapReport) -> Iterator[Mismatch]:
    source, prefixes = view.source, (*view.models, *view.pytrees)
    lacking = "the model lacks it" + " (build an optimizer first)" * view.has_optimizer
    for key in source.made_only_of(set(report.unused)):
        info = source.tensors[key]
        if not info.shape or not dtypes.is_floating(info.dtype) or key in source.dispensable:
            continue
        holder = key.partition("/.OPTIMIZER_SLOT/")[2].partition("/.ATTRIBUTES/")[0]
        if key not in source.optimizer_keys:
            if key.startswith(prefixes):
                yield Mismatch("missing", key, (key,), f"{key!r} is stored, and {lacking}")
        elif holder.rpartition("/")[0] in view.objects.paths or (
            view.has_optimizer and key.startswith(prefixes)
        ):
            why = f"{key!r} is stored, and the optimizer has no such slot. Build it first"
            yield Mismatch("missing", key, (key,), why)


def _longer_lists(view: RestoreView, report: MapReport) -> Iterator[Mismatch]:
    if not view.lengths:
        return
    found: dict[str, str] = {}
    for key in (*view.source.made_only_of(set(report.unused)), *view.source.values):
        for item in re.finditer(r"(?<![^/])[0-9]{1,18}(?![^/])", key):
            prefix = key[: item.start()]
            if int(item[0]) >= view.lengths.get(prefix, math.inf):
                found.setdefault(prefix, key)
    for prefix, key in found.items():
        why = f"{key!r} is stored, and its list has {counted(view.lengths[prefix], 'item')} here"
        yield Mismatch("missing", key, (key,), f"{why}. An empty list would take them all")


def _offer(view: RestoreView) -> str:
    try:
        inferred = _fit(view, infer=True)
    except CheckpointError:
        return ""
    if not inferred.report.matches:
        return ""
    lines = _abridged(str(inferred.report).splitlines())
    extent = "this mapping" if inferred.complete else "this mapping, which leaves some open"
    return f"\nWith infer=True it would use {extent}:{bullets(lines)}".rstrip()


def _abridged(lines: list[str]) -> list[str]:
    rest = len(lines) - _MAX_LINES
    return lines if rest <= 0 else [*lines[:_MAX_LINES], f"... and {counted(rest, 'more line')}"]


def _refusal(found: Fit, problems: list[Mismatch], note: str, offer: str | None) -> MismatchError:
    """`offer` is what inference would do, or None if it has been tried."""
    view = found.view
    where, wanted = view.where, {*view.cells, *view.taken, *(each.name for each in view.mismatches)}
    unused = [key for key in found.report.unused if key not in wanted]
    missing = any(each.kind == "missing" for each in found.open)
    advice = "Nothing was restored."
    if not found.conflicts:
        advice += " Rules can rename, cast or drop tensors,"
        advice += " and partial=True passes over what has no counterpart."
    if missing and unused:
        advice += f"\nUnused in the checkpoint: {quoted(unused, 20)}."
    lines = [each.message for each in problems]
    lines = _abridged(summed_up(found.report, problems) if offer is None else lines)
    return (MissingVariablesError if missing else MismatchError)(
        f"{where}: the checkpoint does not fit:{bullets(lines)}{note}{advice}{offer or ''}",
        path=where,
        mismatches=problems,
    )

"""Decide how a checkpoint fits a tree of live objects, or say why it does not. Changes no value."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator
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
from tensorkeep.formats.hdf5 import layouts
from tensorkeep.graph_mapping.values import stored_in
from tensorkeep.runtime.frameworks import torch
from tensorkeep.saver.derived import DerivedReader
from tensorkeep.saver.live.source import Source
from tensorkeep.saver.live.target import TargetView
from tensorkeep.saver.mapping import MapReport, plan_mapping
from tensorkeep.text import bullets, counted, quoted
from tensorkeep.tree import key_of

_MAX_LINES = 60


@dataclass(slots=True)
class Fit:
    view: TargetView
    #: Has the view's keys that have a source, with the values for them.
    reader: DerivedReader
    report: MapReport
    #: What has no certain source, which a partial restore leaves as it is, or one that misfits.
    open: list[Mismatch] = field(default_factory=list)
    #: The source's weights that lie inside a model and have no place in it.
    spare: list[Mismatch] = field(default_factory=list)
    #: What not even a partial restore can pass over.
    conflicts: list[Mismatch] = field(default_factory=list)

    @property
    def complete(self) -> bool:
        """Whether every tensor has a source."""
        return not any(each.name in self.view.cells for each in self.open)


def fit(source: Source, root: object, *, in_place: bool, partial: bool, infer: bool) -> Fit:
    """Use exact keys where they fit, and otherwise infer if that is allowed, or refuse."""
    views = [TargetView(root, source, in_place=in_place)]
    fits = [_fit(views[0], infer=False)]
    if views[0].has_keras and source.has_graph:
        # These other keys are only a try: rules may name, or the model hold, what they cannot.
        with suppress(InvalidArgumentError):
            views.append(TargetView(root, source, in_place=in_place, as_objects=True))
            fits.append(_fit(views[1], infer=False))
    fits[1:] = [each for each in fits[1:] if len(each.report.matches) > len(each.open)]
    best = max(fits, key=lambda each: (each.complete, len(each.report.matches)))
    if not best.complete or best.spare:
        with suppress(InvalidArgumentError):
            best = _as_one_entry(source, views) or best
    if infer and not best.complete:
        best = _fit(views[0], infer=True)
    misfits = [each for each in best.open if each.kind in ("shape", "dtype")]
    if problems := best.conflicts + (misfits if partial else best.open or best.spare):
        raise _refusal(best, problems, "" if infer or best.complete else _offer(views[0]))
    return best


def _as_one_entry(source: Source, views: list[TargetView]) -> Fit | None:
    """Find a lone model under one name, in a stored tree or next to an optimizer."""
    is_lone = views[0].in_place and [*views[0].models, *views[0].pytrees] == [""]
    has_entries = source.optimizer_keys or source.reader.index.tree
    if not is_lone or not has_entries or len(source.by_top_name) > 16:
        return None
    for as_objects in (False, True)[: len(views)]:
        found = []
        for name, keys in source.by_top_name.items():
            view = TargetView({name: views[0].root}, source, in_place=True, as_objects=as_objects)
            tried = _fit(view, infer=False)
            if tried.complete and any(keys & {*m.sources} for m in tried.report.matches.values()):
                found.append(tried)
        if len(found) == 1:
            return found[0]
    return None


def _fit(view: TargetView, *, infer: bool) -> Fit:
    source = view.source
    template = view.template()
    mapped = plan_mapping(source.reader, template, rules=source.rules, partial=True, infer=infer)
    report = mapped.report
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
    result.conflicts += [*_reordered(view, report), *_other_variables(view, report)]
    return result


def _spare(view: TargetView, report: MapReport) -> Iterator[Mismatch]:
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


def _longer_lists(view: TargetView, report: MapReport) -> Iterator[Mismatch]:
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


def _other_variables(view: TargetView, report: MapReport) -> Iterator[Mismatch]:
    """A Keras 3 optimizer's slots go by position, so it must train the variables that it did."""
    for group, keys in view.trained().items():
        stored = layouts.trained(view.source.reader.index.origin.attributes, group)
        slots = (
            k for k in report.matches if k.startswith(f"{group}/") and view.cells[k].info.shape
        )
        if not any(report.matches[key].sources == (key,) for key in slots):
            continue
        for key, theirs in zip(keys, stored, strict=False):
            if (
                theirs
                and key
                and key in report.matches
                and theirs not in report.matches[key].sources
            ):
                why = (
                    f"{group!r} keeps its slots by position, and those of {theirs!r} would go to "
                    f"{key!r}. Freeze the layers that were frozen, or restore before compiling"
                )
                yield Mismatch("ambiguous", group, (group,), why)
                break


def _reordered(view: TargetView, report: MapReport) -> Iterator[Mismatch]:
    """A torch optimizer's state goes by position, so its parameters must be as they were saved."""
    places = {key: place for place, key in enumerate(view.source.reader.index.origin.order)}
    for path, optimizer in view.optimizers.items():
        key, prefix = key_of(path), key_of((*path, ""))
        if not any(k.startswith(prefix) for k in view.stand_ins):
            continue
        for group in optimizer.param_groups:
            if (
                "param_names" in group
                and f"{prefix}param_groups/0/param_names/0" in view.source.values
            ):
                break  # The names have been compared, which is better evidence.
            wanted, found = {torch.identity(each) for each in group["params"]}, []
            for name, cell in view.cells.items():
                if cell.identity in wanted and (match := report.matches.get(name)):
                    wanted.remove(cell.identity)
                    found += [each for each in match.sources if each in places]
            for first, second in itertools.pairwise(found):
                siblings = first.rpartition("/")[0] == second.rpartition("/")[0]
                if siblings and places[first] > places[second]:
                    why = (
                        f"{key!r} keeps its state by position, and {first!r} came after {second!r} "
                        "when it was saved. Restore the model alone, or declare them in that order"
                    )
                    yield Mismatch("ambiguous", key, (first, second), why)
                    break


def _offer(view: TargetView) -> str:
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


def _refusal(found: Fit, problems: list[Mismatch], offer: str) -> MismatchError:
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
    lines = _abridged([each.message for each in problems])
    return (MissingVariablesError if missing else MismatchError)(
        f"{where}: the checkpoint does not fit:{bullets(lines)}{advice}{offer}",
        path=where,
        mismatches=problems,
    )

"""Decide how a checkpoint fits a tree of live objects, or say why it does not. Changes no value."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

from tensorkeep import dtypes
from tensorkeep.collector import without_collections
from tensorkeep.errors import (
    CheckpointError,
    InvalidArgumentError,
    Mismatch,
    MismatchError,
)
from tensorkeep.formats import Index, Reader
from tensorkeep.graph_mapping.builder import edge_paths
from tensorkeep.graph_mapping.match import refusal
from tensorkeep.graph_mapping.template import equal_keys
from tensorkeep.graph_mapping.template.outcome import Recipes, lost_slots
from tensorkeep.graph_mapping.values import stored_in
from tensorkeep.runtime.frameworks.restoring import Attempt, Matching
from tensorkeep.saver.distributed.tasks import TASKS, TaskGroup
from tensorkeep.saver.engine.computed import ComputedReader, table_of
from tensorkeep.saver.mapping import (
    BY_RUNNING,
    Mapped,
    MapReport,
    mapped_of,
    plan_mapping,
    refusal_lines,
)
from tensorkeep.saver.state.restore_view import RestoreView
from tensorkeep.saver.state.source import Source
from tensorkeep.text import bullets, counted, quoted

_MAX_LINES = 60
#: How keys are matched: by equal keys alone, or by the mapper without inference or with it.
_Method = Literal["equal", "checked", "inferred"]


@dataclass(slots=True)
class Fit:
    """How a checkpoint fits one view of a tree."""

    view: RestoreView
    #: Has the view's keys that have a source, with the values for them.
    reader: ComputedReader
    report: MapReport
    #: What has no certain source, which a partial restore leaves as it is, or one that misfits.
    open: list[Mismatch] = field(default_factory=list)
    #: The source's weights that lie inside a model and have no place in it.
    spare: list[Mismatch] = field(default_factory=list)
    #: What not even a partial restore can pass over.
    conflicts: list[Mismatch] = field(default_factory=list)

    warnings: list[str] = field(default_factory=list)
    #: Whether the mapper has nothing to add: it has run, or equal keys are all there and proof.
    is_settled: bool = True
    #: Where it fits only if objects convert their state: makes the error for when they do not.
    refusal: Callable[[str], MismatchError] | None = None

    @property
    def complete(self) -> bool:
        """Whether every tensor has a source."""
        return not any(each.name in self.view.saveables for each in self.open)

    def problems(self, partial: bool) -> list[Mismatch]:
        misfits = [each for each in self.open if each.kind in ("shape", "dtype")]
        return self.conflicts + (misfits if partial else self.open or self.spare)


@without_collections()
def fit(
    source: Source,
    root: object,
    *,
    in_place: bool,
    partial: bool,
    infer: bool,
    as_objects: bool = False,
    group: TaskGroup = TASKS,
) -> Fit:
    """Plan a restore, or raise the error that lists every mismatch.

    It tries equal keys, then inference if that is allowed, and then lets objects that have load
    code of their own convert what is stored.
    """
    place = group.processes.rank, group.processes.size
    attempt = Attempt(in_place=in_place, as_objects=as_objects, place=place)
    best = _closest(view := RestoreView(root, source, attempt).walk())
    if group.processes.size > 1 and (elsewhere := _taken_elsewhere(best, group)):
        source = source.without(elsewhere)
        best = _closest(view := RestoreView(root, source, attempt).walk())
    best = _settled(view, best, infer)
    if not (problems := best.problems(partial)):
        return best

    def refuse(note: str) -> MismatchError:
        offer = None if infer else "" if best.complete else _offer(view)
        return _refusal(best, problems, note, offer)

    if in_place and any(branch.is_custom for branch in view.branches.values()):
        attempt = replace(attempt, other_shapes=True, other_keys=not partial)
        with suppress(InvalidArgumentError):
            converting = RestoreView(root, source, attempt).walk()
            other = _settled(converting, _closest(converting), infer)
            if not other.problems(partial):
                return replace(other, refusal=refuse)
    raise refuse("")


def _taken_elsewhere(found: Fit, group: TaskGroup) -> set[str]:
    """Return the stored tensors that only other ranks have a place for, as other stages do."""
    source, others = found.view.source, tuple(f"{key}/" for key in found.view.restoring.others)
    taken = {key for match in found.report.matches.values() for key in match.sources}
    keys = source.made_only_of(group.taken_elsewhere(source.reader.tensors.keys() - taken))
    return {*keys, *(key for key in source.tensors if f"{key}/".startswith(others))}


def _closest(view: RestoreView) -> Fit:
    """Choose the view of the tree that has the most equal keys."""
    source, views, best = view.source, [view], _fit(view, "equal")
    # These other views are only tries: the model may hold what their keys cannot.
    with suppress(InvalidArgumentError):
        has_objects = source.table.root and any(each.has_objects for _, each in view.all_branches)
        if has_objects and not source.table.fills:
            views.append(
                RestoreView(view.root, source, replace(view.attempt, as_objects=True)).walk()
            )
            other = _fit(views[1], "equal")
            if len(other.report.matches) > (0 if other.complete else len(other.open)):
                best = max(best, other, key=lambda each: (each.complete, len(each.report.matches)))
    with suppress(InvalidArgumentError):
        if (not best.complete or best.spare) and not source.table.fills:
            best = _as_one_entry(source, views) or best
    return best


def _settled(view: RestoreView, best: Fit, infer: bool) -> Fit:
    """Have the mapper check the equal keys where they are no proof, and map what is left open."""
    if not best.is_settled:
        chosen, best = best.view, _fit(best.view, "checked")
        # Another view holds only if the equal keys that spoke for it are still believed.
        is_mostly = chosen.root is view.root and len(best.report.matches) > len(best.open)
        if chosen is not view and not (best.complete or is_mostly):
            best = _fit(view, "checked")
    return _fit(view, "inferred") if infer and not best.complete else best


def _as_one_entry(source: Source, views: list[RestoreView]) -> Fit | None:
    """Match a lone model with the one entry of a stored tree that has all of its keys."""
    is_lone = views[0].in_place and [*views[0].models, *views[0].pytrees] == [""]
    has_entries = source.optimizer_keys or source.reader.index.tree
    if not is_lone or not has_entries or len(source.by_top_name) > 16:
        return None
    for view in views:
        found = []
        for name, keys in source.by_top_name.items():
            tried = _fit(RestoreView({name: view.root}, source, view.attempt).walk(), "equal")
            # A variable's name matches under any prefix, so it says nothing for this one.
            matches = (m for m in tried.report.matches.values() if m.reason != "equal name")
            if tried.complete and any(keys.intersection(each.sources) for each in matches):
                found.append(tried)
        if len(found) == 1:
            return found[0]
    return None


def _by_equal_keys(view: RestoreView, template: Reader) -> tuple[Mapped, bool]:
    """Match equal keys, paths and names, and tell whether they can be believed."""
    source, table, origin = view.source, table_of(template), template.index.origin
    recipes = equal_keys.equal_recipes(source.table, table, origin)
    used = {each.key for recipe in recipes.values() for each in recipe.items}
    # A rule that renames a tensor does not say how it is to lie, so the mapper checks its layout.
    is_sure = not source.table.fills and all(source.stored_keys.get(key) == key for key in used)
    is_sure = is_sure and equal_keys.is_proof(
        recipes, (source.table, table), (source.origin, origin)
    )
    outcome = Recipes(source.table, table).apply(recipes, [], infer=False)
    if left := source.tensors.keys() - used - view.restoring.stand_ins:
        slots = {
            key
            for key in source.optimizer_keys & source.tensors.keys()
            if source.tensors[key].shape
        }
        outcome.warnings += lost_slots(len(slots & left), has_slots=bool(slots & used))
    return mapped_of(source.reader, template, table, outcome, source.stored_keys), is_sure


def _fit(view: RestoreView, method: _Method) -> Fit:
    source, restoring, template = view.source, view.restoring, view.template()
    if method == "equal":
        mapped, is_sure = _by_equal_keys(view, template)
    else:
        infer, taken = method == "inferred", {*restoring.stand_ins, *source.elsewhere}
        mapped = plan_mapping(source.reader, template, rules=source.rules, infer=infer, taken=taken)
    values = {key: mapped.reader.values[key] for key in mapped.report.matches}
    values |= {key: source.made[key] for key in restoring.stand_ins}
    sources = {key: match.sources for key, match in mapped.report.matches.items()}
    sources |= {k: tuple(each.key for each in stored_in(values[k])) for k in restoring.stand_ins}
    branches = [branch for _, branch in view.all_branches]
    matching = Matching(source, view.saveables, view.keys_by_identity, branches, sources)
    for path, branch in view.all_branches:
        branch.review(path, matching)
    if matching.orders and not (matching.conflicts or view.attempt.orders):
        attempt = replace(view.attempt, orders=matching.orders)
        return _fit(RestoreView(view.root, source, attempt).walk(), method)
    index = Index({key: value.info for key, value in values.items()})
    reader = ComputedReader(index, values, {"source": source.reader, "template": template})
    used = {each for key in restoring.stand_ins for each in sources[key]}
    report = replace(mapped.report, unused=tuple(k for k in mapped.report.unused if k not in used))
    result = Fit(view, reader, report, list(restoring.mismatches), [], matching.conflicts)
    # A file need hold only one of several tied weights.
    served = {key for tie in view.ties() if report.matches.keys() & tie for key in tie}
    for key, mismatch in mapped.mismatches.items():
        if key not in restoring.optional and not (key in served and mismatch.kind == "missing"):
            result.open.append(replace(mismatch, name=key))
    if method != "inferred":
        result.spare += [*_spare(view, report), *_longer_lists(view, report)]
    result.warnings += matching.warnings
    if restoring.converted:
        keys = quoted(sorted(restoring.converted))
        result.warnings.append(f"It was left to a module's own load code to convert {keys}.")
    result.is_settled = method != "equal" or (is_sure and result.complete and not result.conflicts)
    return result


def _spare(view: RestoreView, report: MapReport) -> Iterator[Mismatch]:
    """Find the stored weights and slots that belong to a model here, and have no place in it."""
    source, prefixes = view.source, (*view.models, *view.pytrees)
    has_optimizer = any(each.has_optimizer for _, each in view.all_branches)
    objects = set(edge_paths(view.objects.root).values()) - {""}
    lacking = "the model lacks it" + " (build an optimizer first)" * has_optimizer
    for key in source.made_only_of(set(report.unused)):
        info = source.tensors[key]
        if not info.shape or not dtypes.is_floating(info.dtype) or key in source.dispensable:
            continue
        holder = key.partition("/.OPTIMIZER_SLOT/")[2].partition("/.ATTRIBUTES/")[0]
        if key not in source.optimizer_keys:
            if key.startswith(prefixes):
                yield Mismatch("missing", key, (key,), f"{key!r} is stored, and {lacking}")
        elif holder.rpartition("/")[0] in objects or (has_optimizer and key.startswith(prefixes)):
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
    """Describe the mapping that infer=True would use."""
    try:
        inferred = _fit(view, "inferred")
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
    """Return the error for `problems`. `offer` is what inference would do, unless it has run."""
    view, restoring = found.view, found.view.restoring
    wanted = {*view.saveables, *restoring.taken, *(each.name for each in restoring.mismatches)}
    is_missing = any(each.kind == "missing" for each in found.open)
    unused = [key for key in found.report.unused if key not in wanted] if is_missing else []
    advice = f"{note}Nothing was restored."
    if not found.conflicts:
        advice += " Rules can rename, cast or drop tensors,"
        advice += " and partial=True passes over what has no counterpart."
    if any(each.name in view.saveables for each in found.open) and (view.models or view.pytrees):
        advice += f" {BY_RUNNING} With one known answer, so may check=(example, outputs)."
    lines = (
        refusal_lines(found.report, problems) if offer is None else [p.message for p in problems]
    )
    return refusal(
        view.where,
        "the checkpoint does not fit",
        problems,
        advice + (offer or ""),
        unused,
        lines=_abridged(lines),
        is_missing=is_missing,
    )

"""Decide how a checkpoint fits a tree of live objects, or say why it does not. Changes no value."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from tensorkeep import dtypes
from tensorkeep.errors import CheckpointError, Mismatch, MismatchError, MissingVariablesError
from tensorkeep.runtime.frameworks import torch
from tensorkeep.saver.live_exact import Mapped, plan_mapping
from tensorkeep.saver.live_source import Source
from tensorkeep.saver.live_target import TargetView
from tensorkeep.tensors import GRAPH_KEY
from tensorkeep.text import bullets, counted, quoted
from tensorkeep.tree import key_of

_MAX_LINES = 60


@dataclass(slots=True)
class Fit:
    view: TargetView
    mapped: Mapped
    #: What has no certain source. A partial restore leaves these as they are.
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
    if views[0].has_keras and source.has_graph:
        views.append(TargetView(root, source, in_place=in_place, as_objects=True))
    fits = [_fit(view, infer=False) for view in views]
    best = max(fits, key=lambda each: (each.complete, len(each.mapped.report.matches)))
    if not best.complete:
        best = _beside_optimizer(source, views) or best
    if infer and not best.complete:
        best = _fit(views[0], infer=True)
    if problems := best.conflicts + ([] if partial else best.open + best.spare):
        raise _refusal(best, problems, "" if infer or best.complete else _offer(views[0]))
    return best


def _beside_optimizer(source: Source, views: list[TargetView]) -> Fit | None:
    """Find a lone model in a checkpoint that has it under one name, next to its optimizer."""
    if views[0].models != [""] or not source.optimizer_keys or len(source.top_names) > 16:
        return None
    for as_objects in (False, True)[: len(views)]:
        trees = ({name: views[0].root} for name in source.top_names)
        tried = (TargetView(each, source, in_place=True, as_objects=as_objects) for each in trees)
        found = [each for view in tried if (each := _fit(view, infer=False)).complete]
        if len(found) == 1:
            return found[0]
    return None


def _fit(view: TargetView, *, infer: bool) -> Fit:
    source = view.source
    mapped = plan_mapping(
        source.reader, view.template(), rules=source.rules, partial=True, infer=infer
    )
    report = mapped.report
    result = Fit(view, mapped, list(view.mismatches))
    # A file need hold only one of several tied weights.
    served = {key for tie in view.ties() if report.matches.keys() & tie for key in tie}
    for key, cell in view.cells.items():
        if key == GRAPH_KEY or key in report.matches or key in view.optional:
            continue
        stored = source.tensors.get(key)
        why = f"{key!r}: {report.open.get(key) or report.kept.get(key)}"
        if stored is not None and stored != cell.info:
            why = (
                f"{key!r} is stored as {stored.dtype} {stored.shape}, "
                f"but here is {cell.info.dtype} {cell.info.shape}"
            )
            kind = "dtype" if stored.shape == cell.info.shape else "shape"
            result.open.append(Mismatch(kind, key, (key,), why))  # type: ignore[arg-type]
        elif key in view.stand_ins:
            result.conflicts.append(Mismatch("ambiguous", key, (key,), why))
        elif key in report.open and (key not in served or stored is not None):
            result.open.append(Mismatch("ambiguous" if stored else "missing", key, (key,), why))
    if not infer:
        result.spare += _spare(view, mapped)
    result.conflicts += _reordered(view, mapped)
    return result


def _spare(view: TargetView, mapped: Mapped) -> Iterator[Mismatch]:
    source, prefixes = view.source, tuple(view.models)
    for key in source.made_only_of(set(mapped.report.unused)):
        info = source.tensors[key]
        if not info.shape or not dtypes.is_floating(info.dtype) or "metric" in key:
            continue
        holder = key.partition("/.OPTIMIZER_SLOT/")[2].partition("/.ATTRIBUTES/")[0]
        if key not in source.optimizer_keys:
            if key.startswith(prefixes):
                yield Mismatch("missing", key, (key,), f"{key!r} is stored, and the model lacks it")
        elif holder.rpartition("/")[0] in view.objects.paths or (
            view.has_optimizer and key.startswith(prefixes)
        ):
            why = f"{key!r} is stored, and the optimizer has no such slot. Build it first"
            yield Mismatch("missing", key, (key,), why)


def _reordered(view: TargetView, mapped: Mapped) -> Iterator[Mismatch]:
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
                if cell.identity in wanted and (match := mapped.report.matches.get(name)):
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
    if not inferred.mapped.report.matches:
        return ""
    lines = _abridged(str(inferred.mapped.report).splitlines())
    extent = "this mapping" if inferred.complete else "this mapping, which leaves some open"
    return f"\nWith infer=True it would use {extent}:{bullets(lines)}".rstrip()


def _abridged(lines: list[str]) -> list[str]:
    rest = len(lines) - _MAX_LINES
    return lines if rest <= 0 else [*lines[:_MAX_LINES], f"... and {counted(rest, 'more line')}"]


def _refusal(found: Fit, problems: list[Mismatch], offer: str) -> MismatchError:
    where, unused = found.view.where, found.mapped.report.unused
    missing = any(each.kind == "missing" for each in found.open)
    advice = "Nothing was restored."
    if not found.conflicts:
        advice += " Give rules to rename, cast or drop tensors, or partial=True to pass over these."
    if missing and unused:
        advice += f"\nUnused in the checkpoint: {quoted(unused, 20)}."
    lines = _abridged([each.message for each in problems])
    return (MissingVariablesError if missing else MismatchError)(
        f"{where}: the checkpoint does not fit:{bullets(lines)}{advice}{offer}",
        path=where,
        mismatches=problems,
    )

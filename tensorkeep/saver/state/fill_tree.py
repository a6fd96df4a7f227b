"""Fill a tree from a checkpoint, in place or as a new tree, and report what was done."""

from __future__ import annotations

import functools
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any

from tensorkeep.collector import without_collections
from tensorkeep.errors import CheckpointWarning
from tensorkeep.executor import bounded
from tensorkeep.formats.discovery.resolve import open_reader
from tensorkeep.formats.storage import PathLike, StorageOptions
from tensorkeep.saveable import limits_of
from tensorkeep.saver.distributed.ranks import group_of
from tensorkeep.saver.load_rules import Rules, rules_of
from tensorkeep.saver.mapping import MapReport
from tensorkeep.saver.state import assign
from tensorkeep.saver.state.exact import restore_exactly
from tensorkeep.saver.state.plan import Fit, fit
from tensorkeep.saver.state.source import Source
from tensorkeep.tensors import GRAPH_KEY
from tensorkeep.text import bullets, counted, printable, quoted
from tensorkeep.tree import key_of

_MAX_LINES = 20


@dataclass(frozen=True, slots=True, kw_only=True, repr=False)
class RestoreReport:
    """What `restore` did. Printed, it is a summary.

    `restored` has the keys that were set, `kept` those left as they were with the reason, and
    `unused` the checkpoint's other keys. `mapping` gives each tensor's source and transform.
    """

    #: The checkpoint that the path resolved to.
    path: str
    #: The keys of the tensors and other values that were set.
    restored: tuple[str, ...]
    #: The keys that were left as they were, each with the reason.
    kept: Mapping[str, str]
    #: The checkpoint's keys from which nothing was taken.
    unused: tuple[str, ...]
    #: What the weights do not carry, and what could not be checked.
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
            text += f"{title}:{bullets(lines, _MAX_LINES)}" if lines else ""
        return text.rstrip()

    def __repr__(self) -> str:
        counts = f"{len(self.restored)} restored, {len(self.kept)} kept, {len(self.unused)} unused"
        return f"<RestoreReport of {self.path!r}: {counts}>"


def fill_tree(
    path: PathLike,
    root: object,
    rules: Rules | None,
    partial: bool,
    infer: bool,
    options: StorageOptions,
    group: object = None,
    *,
    in_place: bool,
) -> tuple[Any, Callable[[], RestoreReport]]:
    """Restore `root` or build a tree like it. Return that tree, and what makes the report."""
    started = time.monotonic()
    readers = group_of(root, group)
    with readers.processes, closing(open_reader(path, options)) as reader:
        chosen = rules_of(rules, options)
        is_simple = in_place and not chosen and readers.processes.size == 1
        # A remote store's client may leave its downloads in cycles.
        with nullcontext() if reader.threads else without_collections():
            done = restore_exactly(reader, root) if is_simple else None
        if done:
            report = RestoreReport(
                path=reader.path, restored=done[0], kept={}, unused=(), warnings=(), mapping=done[1]
            )
            return root, lambda: report
        source = Source.of(reader, chosen)
        found = fit(source, root, in_place=in_place, partial=partial, infer=infer, group=readers)
        _warn_of_gaps(found, partial)
        readers.agree(reader)
        with bounded(limits_of(found.view.saveables.values()), reader.path, "restore", started):
            restored = assign.assign_tree(found, readers)
        result = assign.result(found.view)
        readers.agree()
    return result, functools.partial(_report, found, restored)


def _warn_of_gaps(found: Fit, partial: bool) -> None:
    """Warn of a restore that would pass for a success, though it leaves out what it was for."""
    view, source = found.view, found.view.source
    wanted = view.saveables.keys() - {GRAPH_KEY}
    if wanted.isdisjoint(found.reader.tensors) and (wanted or not view.restoring.taken):
        what = "tensor" if view.restoring.taken else "value"
        stored = quoted([key for key in found.report.unused if key != GRAPH_KEY], 5)
        warnings.warn(
            f"{view.where!r} sets no {what} of this tree, for none has a counterpart among its "
            f"keys ({stored}). Check the path, or rename with rules.",
            CheckpointWarning,
            stacklevel=4,
        )
    elif view.empty and not partial:
        left = set(source.made_only_of(set(found.report.unused)))
        keys = [key_of(path) for path in view.empty if left.intersection(source.keys_under(path))]
        if keys:
            warnings.warn(
                f"{view.where!r} has tensors under {quoted(keys)}, which cannot take them, being "
                "None or an empty dict here. Put the arrays there first, or pass partial=True.",
                CheckpointWarning,
                stacklevel=4,
            )


def _report(found: Fit, restored: list[str]) -> RestoreReport:
    view, report, done = found.view, found.report, set(restored)
    kept = (
        view.restoring.optional
        | dict(report.kept)
        | {each.name: each.message for each in found.open}
    )
    taken = {*view.restoring.taken, *view.restoring.others, *view.source.elsewhere}

    def is_used(key: str) -> bool:
        return "" in taken or any(key[:at] in taken for at, c in enumerate(f"{key}/") if c == "/")

    unused = dict.fromkeys([*report.unused, *view.source.values])
    return RestoreReport(
        path=view.where,
        restored=tuple(restored),
        kept={key: why for key, why in kept.items() if key not in done},
        unused=tuple(key for key in unused if key != GRAPH_KEY and not is_used(key)),
        warnings=(*report.warnings, *found.warnings),
        mapping=report,
    )

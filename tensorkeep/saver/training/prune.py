"""Apply a retention policy to a run that nobody is training."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from tensorkeep.errors import FailedPreconditionError
from tensorkeep.formats.storage import PathLike, StorageOptions, storage_for
from tensorkeep.saver.training import runs
from tensorkeep.saver.training.resumer import Resumer, with_known_damage
from tensorkeep.saver.training.run_writer import RunWriter
from tensorkeep.saver.training.runs import RunCheckpoint
from tensorkeep.text import quoted


def prune(
    directory: PathLike,
    changes: Mapping[str, Any],
    *,
    dry_run: bool = False,
    take_over: bool = False,
    storage_options: StorageOptions = None,
) -> list[RunCheckpoint]:
    """Apply the run's last policy, with `changes`. Those of the result that are not `kept` go.

    No save comes first to vouch for the run, so the newest that stays is verified instead.
    """
    storage, path = storage_for(directory, storage_options)
    run = runs.ledger_of(storage, path)
    retention = replace(runs.retention_of(run), **changes)
    with ExitStack() as stack:
        if not dry_run:
            writer = RunWriter(storage, path).open(run.began, take_over=take_over)
            stack.callback(writer.close)
            run = writer.take_requests()
        if changes.get("best_metric") and run.entries and not retention.ranked(run.entries):
            known = quoted(sorted({name for each in run.entries for name in each.metrics}))
            raise FailedPreconditionError(
                f"no checkpoint has the metric {retention.best_metric!r}. Nothing was deleted. "
                f"Their metrics are: {known or 'none'}."
            ).at(path)
        resumer = Resumer(directory, storage_options, lambda: run)
        if run.entries:
            resumer.take(resumer.verify)
        entries = with_known_damage(storage, path, run.entries, resumer.verdicts)
        if "keep_checkpoint_every_n_hours" in changes:
            entries = [replace(each, periodic=False) for each in entries]
        entries = runs.pin_later_releases(
            storage, path, replace(run, entries=tuple(entries)), retention
        )
        found = runs.describe(storage, path, replace(run, entries=tuple(entries)), retention)
        if not dry_run:
            writer.keep(entries, retention)
            writer.sweep()
    return found

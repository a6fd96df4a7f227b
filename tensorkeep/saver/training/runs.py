"""Read a training run. Nothing here locks or changes it, so a trainer may be writing meanwhile."""

from __future__ import annotations

import warnings
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace

from tensorkeep.errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointNotFoundError,
    CheckpointWarning,
    CorruptCheckpointError,
    InvalidArgumentError,
    LaterReleaseError,
    StorageError,
)
from tensorkeep.formats import Storage
from tensorkeep.formats.discovery import ledger
from tensorkeep.formats.discovery.ledger import Entry, Ledger
from tensorkeep.formats.discovery.resolve import is_foreign_run
from tensorkeep.formats.registry import default_format, formats_at, get_format
from tensorkeep.formats.storage import PathLike, StorageOptions, storage_for
from tensorkeep.graph_mapping.grouping import grouped
from tensorkeep.saver.retention import Retention
from tensorkeep.saver.training.requests import Requests
from tensorkeep.text import quoted


@dataclass(frozen=True, slots=True, kw_only=True)
class RunCheckpoint:
    step: int
    path: str
    time: float
    nbytes: int
    metrics: Mapping[str, float]
    #: Some of "latest", "best", "pinned" and "periodic". With none, the next save deletes it.
    kept: tuple[str, ...]
    #: Whether it is gone, or failed its checks when a trainer last read it.
    damaged: bool
    #: In a run of incremental saves, what it adds to the steps before it.
    added_bytes: int | None = None


def checkpoints_of(
    directory: PathLike, storage_options: StorageOptions = None, *, damaged: bool = False
) -> list[RunCheckpoint]:
    """Return a run's checkpoints, oldest first, and those known to be `damaged` only on request.

    Raises `CheckpointNotFoundError` if `directory` is not a run.
    """
    storage, path = storage_for(directory, storage_options)
    run = ledger_of(storage, path)
    while True:
        found = describe(storage, path, run, retention_of(run))
        # A folder may be gone only because the trainer has moved on since the ledger was read.
        if not any(each.damaged for each in found):
            break
        before, run = run, ledger_of(storage, path)
        if [each.step for each in run.entries] == [each.step for each in before.entries]:
            break
    return [each for each in found if damaged or not each.damaged]


def ledger_of(storage: Storage, directory: str) -> Ledger:
    """Return a run's `current_ledger`, or raise if it is no run."""
    if (run := current_ledger(storage, directory)) is None:
        unknown = "no CheckpointManager of tensorkeep's has saved here"
        problem = unknown if storage.kind(directory) else "it is absent"
        raise CheckpointNotFoundError(
            f"{directory} is not a training run: {problem}. Pass such a manager's directory, "
            "or use `inspect` for another program's.",
            path=directory,
        )
    ledger.warn_of_newer(storage, directory, run)
    return run


def current_ledger(storage: Storage, directory: str) -> Ledger | None:
    """Return the ledger, if there is one, with the requests that its writer has yet to take."""
    requests = None
    with suppress(StorageError):  # Not everyone who can read may list.
        requests = Requests.read(storage, directory)
    run = ledger.read_or_rebuild(storage, directory)
    return replace(run, entries=tuple(requests.applied(run.entries))) if requests and run else run


def require_directory(storage: Storage, directory: str) -> None:
    """Refuse a file or a checkpoint as the directory of a run."""
    is_taken = storage.kind(directory) in ("file", "other")
    with suppress(CorruptCheckpointError):
        is_taken = is_taken or bool(default_format().locate(storage, directory))
    if is_taken:
        raise CheckpointExistsError(
            f"{directory} is a file or a checkpoint. Give the run a directory of its own.",
            path=directory,
        )


def warn_if_foreign(storage: Storage, directory: str) -> None:
    """Warn if a directory with no ledger, which looks like a new run, has another program's."""
    if is_foreign_run(storage, directory):
        warnings.warn(
            f"{directory} holds another program's run, which a manager neither resumes nor "
            "deletes. To carry on from it, restore its checkpoint with tensorkeep.restore.",
            CheckpointWarning,
            stacklevel=3,
        )


def entry_at(directory: str, entries: Sequence[Entry], step: int) -> Entry:
    for entry in entries:
        if entry.step == step:
            return entry
    newest = quoted((each.step for each in reversed(entries)), 20) or "none"
    raise CheckpointNotFoundError(
        f"{directory} has no checkpoint of step {step}. Its steps are: {newest}.", path=directory
    )


def retention_of(run: Ledger) -> Retention:
    """Return the last writer's settings. Any that make no sense keep everything."""
    known = {each.name for each in fields(Retention)} & run.policy.keys()
    try:
        return Retention(**{name: run.policy[name] for name in known})
    except InvalidArgumentError:
        return Retention()


def pin_later_releases(
    storage: Storage, directory: str, run: Ledger, retention: Retention, own: Container[int] = ()
) -> list[Entry]:
    """Return the entries, pinning any that retention would delete and a later release wrote.

    Of the surplus, the index of each step is read, unless it is among the caller's `own`.
    """
    later = set()
    for entry, reasons in retention.decide(run.entries, run.began):
        if reasons or entry.step in own:
            continue
        try:
            for found in formats_at(storage, ledger.path_of(storage, directory, entry)):
                found.open().close()
        except LaterReleaseError as error:
            later.add(entry.step)
            message = f"Step {entry.step} is pinned rather than deleted: {error}"
            warnings.warn(message, CheckpointWarning, stacklevel=2)
        except CheckpointError:
            continue
    return [replace(e, pinned=True) if e.step in later else e for e in run.entries]


def describe(
    storage: Storage, directory: str, run: Ledger, retention: Retention
) -> list[RunCheckpoint]:
    entries = ledger.mark_missing(storage, directory, run.entries)
    added: dict[int, int | None] = {}
    if any(each.incremental for each in entries):
        for name, found in grouped((each.format, each) for each in entries).items():
            paths = [ledger.path_of(storage, directory, each) for each in found]
            sizes = get_format(name).added_bytes(storage, paths)
            added |= {
                e.step: e.nbytes if n is None else n for e, n in zip(found, sizes, strict=True)
            }
    return [
        RunCheckpoint(
            step=entry.step,
            path=ledger.path_of(storage, directory, entry),
            time=entry.time,
            nbytes=entry.nbytes,
            metrics=entry.metrics,
            kept=tuple(reasons),
            damaged=entry.damaged,
            added_bytes=added.get(entry.step),
        )
        for entry, reasons in retention.decide(entries, run.began)
    ]

"""Change a training run, so that a failure or a kill at any point loses nothing that it lists.

A save notes its step in the ledger as pending deletion, and writes the checkpoint. One replacement
of the ledger then lists it and marks the surplus as pending, and only after that is anything
deleted. Whatever is still pending when a writer stops, the next one deletes.
"""

from __future__ import annotations

import os
import warnings
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, replace
from functools import partial
from operator import attrgetter
from typing import Self

from tensorkeep.errors import (
    CheckpointError,
    CheckpointExistsError,
    CheckpointWarning,
    CorruptCheckpointError,
    FailedPreconditionError,
    InvalidArgumentError,
)
from tensorkeep.formats import Storage
from tensorkeep.formats.discovery import ledger
from tensorkeep.formats.discovery.ledger import Entry, Ledger
from tensorkeep.saver.retention import Retention
from tensorkeep.saver.training import runs
from tensorkeep.saver.training.requests import Requests
from tensorkeep.saver.training.resumer import Verdicts, with_known_damage
from tensorkeep.text import quoted

#: The run's own directory is locked by each replacement of a file in it, so this stands for it.
_LOCK = ".tensorkeep-lock"
_UNKNOWN = object()
_TRIES = 10
_STEP = attrgetter("step")


def below_latest(directory: str, step: int, latest: int) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"step {step} is below the latest, {latest}, and was not saved. Resume from "
        "latest_step(), delete() the later steps, or use another directory."
    ).at(directory)


class RunWriter:
    """The one writer of a run, until `close`.

    Where there are locks, a second writer is refused. Elsewhere a live writer cannot be told from
    a dead one, so with `take_over` the newer wins, and the older fails at its next change: each
    write names the version of the ledger that it replaces.
    """

    def __init__(self, storage: Storage, directory: str) -> None:
        self._storage, self._directory = storage, directory
        #: The names under which it has written, the present one last.
        self._names = [os.urandom(8).hex()]
        #: Whether a write of the ledger has failed that may yet arrive.
        self._in_doubt = False
        self._locks = ExitStack()
        self.ledger = Ledger()
        #: The version of the stored ledger, unless it has been written since it was read.
        self._version: object = _UNKNOWN
        #: The entries as `begin` found them, with any damage that it knew of.
        self._known: Sequence[Entry] = ()
        #: Whether, when it took the run, other files lay there that could pass for a step.
        self.has_lookalikes = True

    def open(self, now: float, *, take_over: bool) -> Self:
        """Become the run's writer, making the run if it is new."""
        storage, directory = self._storage, self._directory
        runs.require_directory(storage, directory)
        with ExitStack() as locks:
            alone = self._lock(locks)
            if not storage.can_list(directory):
                warnings.warn(
                    f"{directory} cannot be listed, so pins and metrics from other processes will "
                    "not be seen, and the data of killed saves will stay. Grant that right.",
                    CheckpointWarning,
                    stacklevel=2,
                )

            def take() -> None:
                version = ledger.version(storage, directory)
                run = ledger.read_or_rebuild(storage, directory) or self._new_ledger(now)
                if run.writer not in ("", *self._names) and not (alone or take_over):
                    raise FailedPreconditionError(
                        "a trainer is writing this run, or was killed while it did. Nothing was "
                        "changed. If none is running, pass --take-over."
                    ).at(directory)
                self.ledger = replace(run, writer=self._names[-1])
                if alone:
                    self._clear_up()
                ledger.write(storage, directory, self.ledger, version)

            self._until_stored(take)
            self.has_lookalikes = ledger.has_lookalikes(storage, directory)
            self._locks = locks.pop_all()
        return self

    def _until_stored(self, attempt: Callable[[], None]) -> None:
        """Repeat an attempt to write the ledger, if that changed after it was read."""
        for _ in range(_TRIES):
            with suppress(FileExistsError):
                return attempt()
        raise self._second_writer("another writer keeps changing this run")

    def _new_ledger(self, now: float) -> Ledger:
        runs.warn_if_foreign(self._storage, self._directory)
        return Ledger(began=now - 1)

    def _lock(self, locks: ExitStack) -> bool:
        storage, directory = self._storage, self._directory
        lock = storage.join(directory, _LOCK)
        # A new directory lasts only if the entry in its parent does.
        storage.sync(map(os.path.dirname, storage.make_directories(lock)))
        if locks.enter_context(storage.lock(lock, wait=False)):
            return True
        with storage.lock(directory, wait=True) as supported:
            if supported:
                raise self._second_writer("another CheckpointManager is writing this run")
        return False

    def _second_writer(self, problem: str) -> FailedPreconditionError:
        return FailedPreconditionError(
            f"{problem}, and a run has one writer. Nothing was saved or deleted. Close the other, "
            "or give this one a directory of its own. The ranks of one job share a run by group=."
        ).at(self._directory)

    def _refresh(self) -> Ledger:
        """Read the ledger again: a write that failed may have taken effect all the same."""
        self._version, version = _UNKNOWN, ledger.version(self._storage, self._directory)
        with suppress(CorruptCheckpointError):  # Then what is remembered mends it.
            stored = ledger.read(self._storage, self._directory, self.ledger) or self.ledger
            if stored.writer not in self._names:
                raise self._second_writer("another writer has taken this run over")
            self.ledger = stored
        self._version = version
        return self.ledger

    def _write(self, entries: Iterable[Entry], pending: Iterable[Entry]) -> None:
        """Store a ledger with these `entries`, which are in order."""
        self._store(replace(self.ledger, entries=tuple(entries), pending_delete=tuple(pending)))

    def _store(self, run: Ledger) -> None:
        def attempt() -> None:
            if self._version is _UNKNOWN:
                self._refresh()
            version, self._version = self._version, _UNKNOWN
            self._in_doubt = self._storage.remote
            ledger.write(self._storage, self._directory, run, version)

        self._until_stored(attempt)
        self.ledger, self._in_doubt = run, False

    def _resume(self) -> None:
        """Read the ledger before a change, and make sure that no earlier write can still arrive.

        Such a write may list a step that is about to be deleted. A new name gives the ledger a new
        version, so the service refuses it.
        """

        def rename() -> None:
            run = replace(self._refresh(), writer=self._names[-1])
            ledger.write(self._storage, self._directory, run, self._version)

        if self._in_doubt:
            self._names.append(os.urandom(8).hex())
            self._until_stored(rename)
            self._in_doubt = False
        self._refresh()

    def take_requests(self) -> Ledger:
        """Copy into the ledger the pins and metrics that others have asked for."""
        requests = Requests.read(self._storage, self._directory)
        entries = self.ledger.entries
        if requests and (changed := requests.applied(entries)) != list(entries):
            self._write(changed, self.ledger.pending_delete)
        with suppress(CheckpointError):  # Those that stay say what the ledger says.
            requests.remove()
        return self.ledger

    def _delete(self, pending: Sequence[Entry]) -> tuple[Entry, ...]:
        """Return those that could not be deleted. The ledger that gave them up must be durable."""
        left = []
        for entry in pending:
            try:
                ledger.delete_step(self._storage, self._directory, entry)
            except CheckpointError as error:
                left.append(entry)
                message = f"Step {entry.step} is no longer needed, but is not yet deleted: {error}"
                warnings.warn(message, CheckpointWarning, stacklevel=2)
        return tuple(left)

    def _clear_up(self) -> None:
        """Delete what a failure or a kill left. On a full disk this must come before any write."""
        if self.ledger.pending_delete:
            self._storage.sync([self._directory])
            self.ledger = replace(
                self.ledger, pending_delete=self._delete(self.ledger.pending_delete)
            )

    def begin(
        self, entry: Entry, retention: Retention, verdicts: Verdicts
    ) -> tuple[Entry, bool, Entry | None]:
        """Make ready to add a step or to replace it.

        Returns its entry as it will be listed, whether there is anything to overwrite, and the
        latest good step. With nothing to overwrite, what may appear there is a newer writer's step.
        """
        self._resume()
        self._clear_up()
        run = self.take_requests()
        known = self._with_damage(run.entries, retention, verdicts)
        latest = next((each for each in reversed(known) if not each.damaged), None)
        if latest and entry.step < latest.step:
            raise below_latest(self._directory, entry.step, latest.step)
        old = _find(known, entry.step)
        is_new = not old and all(each.step != entry.step for each in self.ledger.pending_delete)
        if old is not None:
            metrics = entry.metrics if old.damaged else {**old.metrics, **entry.metrics}
            pinned = entry.pinned or old.pinned
            entry = replace(entry, format=old.format, metrics=metrics, pinned=pinned)
        elif is_new:
            self._check_step_dir_unused(entry.step)
            self._write(run.entries, [*self.ledger.pending_delete, entry])
        self._known = known
        return entry, not is_new, latest

    def _with_damage(
        self, entries: Sequence[Entry], retention: Retention, verdicts: Verdicts
    ) -> Sequence[Entry]:
        """Mark the damaged steps, unless nothing in this save could depend on them.

        To look at every folder would make each save slower than the last in a run that keeps all.
        """
        folder = partial(ledger.step_folder, self._storage, self._directory)
        is_sound = not any(verdicts.values()) and all(
            not each.damaged and self._storage.kind(folder(each.step)) for each in entries[-1:]
        )
        if is_sound and not retention.may_drop(len(entries) + 1):
            return entries
        return with_known_damage(self._storage, self._directory, entries, verdicts)

    def finish(self, entry: Entry, retention: Retention, verdicts: Verdicts) -> None:
        """List the step that has been written since `begin`, and which others are damaged."""
        entries = _replaced(self._known, entry.step, entry)
        if retention.may_drop(len(entries)):
            run = replace(self.ledger, entries=tuple(entries))
            own = {each.step for each in entries if (each.step, each.time) in verdicts}
            entries = runs.pin_later_releases(self._storage, self._directory, run, retention, own)
        self.keep(entries, retention)

    def sweep(self) -> None:
        """Delete what killed saves have left beside the ledger and the steps that it lists."""
        self._storage.abort_uploads(self._storage.join(self._directory, ledger.LEDGER))
        for entry in self.ledger.entries:
            with suppress(CheckpointError):
                at = ledger.location_of(self._storage, self._directory, entry)
                at.format.sweep(at.storage, at.path)

    def _check_step_dir_unused(self, step: int) -> None:
        folder = ledger.step_folder(self._storage, self._directory, step)
        names = self._storage.names(folder)
        if names or self._storage.is_link(folder) or self._storage.kind(folder) == "file":
            holding = f", and holds {quoted(names, 3)}" if names else ""
            raise CheckpointExistsError(
                f"{folder} is not this run's{holding}. Step {step} was not saved. Move it away.",
                path=folder,
            )

    def keep(self, entries: Sequence[Entry], retention: Retention) -> None:
        """List those of the ordered `entries` that `retention` keeps, then delete the others."""
        self.ledger = replace(self._refresh(), policy=asdict(retention))
        kept, surplus = entries, []
        if retention.may_drop(len(entries)):
            decided = retention.decide(entries, self.ledger.began)
            kept = [each for each, reasons in decided if reasons]
            surplus = [each for each, reasons in decided if not reasons]
        self._list_only(kept, surplus)
        if surplus:  # A pin or a metric may have come meanwhile.
            asked = Requests.read(self._storage, self._directory).applied(entries)
            given_up = {each.step for each in surplus}
            again = retention.decide(asked, self.ledger.began)
            if spared := [each for each, reasons in again if reasons and each.step in given_up]:
                self._list_only(sorted([*kept, *spared], key=_STEP), [])
        self._delete_pending()

    def _list_only(self, kept: Sequence[Entry], dropped: list[Entry]) -> None:
        """Write a ledger that lists only `kept`, and has `dropped` as pending deletion."""
        pending = (each for each in self.ledger.pending_delete if not _find(kept, each.step))
        self._write(kept, [*pending, *dropped])

    def _delete_pending(self) -> None:
        if (left := self._delete(self.ledger.pending_delete)) != self.ledger.pending_delete:
            with suppress(CheckpointError):  # The change stands, and the next tidies the ledger.
                self._write(self._refresh().entries, left)

    def change(self, step: int, edit: Callable[[Entry], Entry | None]) -> None:
        """Replace a step's entry with what `edit` gives, or with None delete the step."""
        self._resume()
        entries = self.take_requests().entries
        old = runs.entry_at(self._directory, entries, step)
        new = edit(old)
        self._list_only(_replaced(entries, step, new), [old] if new is None else [])
        self._delete_pending()

    def close(self) -> None:
        with self._locks, suppress(CheckpointError):
            if ledger.is_run(self._storage, self._directory):
                self._store(replace(self._refresh(), writer=""))


def _find(entries: Sequence[Entry], step: int) -> Entry | None:
    at = bisect_left(entries, step, key=_STEP)
    return entries[at] if at < len(entries) and entries[at].step == step else None


def _replaced(entries: Sequence[Entry], step: int, new: Entry | None) -> list[Entry]:
    """Return ordered entries with `new`, or with nothing, at `step`."""
    found, at = list(entries), bisect_left(entries, step, key=_STEP)
    found[at : at + bool(_find(entries, step))] = [new] if new else []
    return found

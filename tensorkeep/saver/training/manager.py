"""Save a training run by a policy, and resume it from its newest good checkpoint."""

from __future__ import annotations

import operator
import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from tensorkeep import validate
from tensorkeep.errors import (
    CheckpointNotFoundError,
    CheckpointWarning,
    FailedPreconditionError,
    InvalidArgumentError,
    InvalidTypeError,
    UnsupportedFormatError,
)
from tensorkeep.formats import Format, Reader, Storage, WriteOptions
from tensorkeep.formats.discovery import ledger
from tensorkeep.formats.discovery.ledger import Entry, Ledger
from tensorkeep.formats.registry import all_formats
from tensorkeep.formats.storage import PathLike, StorageOptions, storage_for
from tensorkeep.runtime import Session
from tensorkeep.saver.load import load
from tensorkeep.saver.state.prepare import prepare
from tensorkeep.saver.tf_compat.var_list import by_name, whole_of
from tensorkeep.saver.training import runs
from tensorkeep.saver.training.background import Background
from tensorkeep.saver.training.pins import PinRequests
from tensorkeep.saver.training.policies import (
    CheckpointConfig,
    NoCheckpoints,
    TimeBasedCheckpoints,
    retention_in,
)
from tensorkeep.saver.training.preemption import Preemption, is_failure
from tensorkeep.saver.training.resumer import Resumer, with_known_damage, with_verdict
from tensorkeep.saver.training.run_writer import RunWriter, below_latest
from tensorkeep.saver.training.schedules import Mark
from tensorkeep.saver.training.summaries import NoSummaries, SummaryConfig, TensorBoardConfig
from tensorkeep.saver.training.summarizer import Summarizer, scalars_of
from tensorkeep.text import quoted

if TYPE_CHECKING:
    from tensorkeep.saver.restore import RestoreReport


class CheckpointManager:
    """Saves a run into `directory`, a path or a URL, when `policy` says so (every ten minutes).

    With `asynchronous`, `save` returns once the values are copied. With `save_on_sigterm`, the
    first `save` after that signal saves whatever the policy says, and then exits. `summaries`
    schedules TensorBoard's event files, and `tensorboard` runs it until `close`.

    Until its first `save` a manager only reads, so any number may watch a run that one writes.
    Use each from one thread.
    """

    def __init__(
        self,
        directory: PathLike,
        policy: CheckpointConfig | None = None,
        *,
        asynchronous: bool = False,
        save_on_sigterm: bool = False,
        summaries: SummaryConfig | None = None,
        tensorboard: TensorBoardConfig | None = None,
        format: str | None = None,
        compression: str | None = None,
        clock: Callable[[], float] = time.time,
        storage_options: StorageOptions = None,
    ) -> None:
        self._storage, self.directory = storage_for(directory, storage_options)
        self._policy = TimeBasedCheckpoints() if policy is None else policy
        summaries = NoSummaries() if summaries is None else summaries
        validate.instance(
            "policy",
            self._policy,
            CheckpointConfig,
            "a CheckpointConfig, such as StepBasedCheckpoints(1000)",
        )
        validate.instance(
            "summaries",
            summaries,
            SummaryConfig,
            "a SummaryConfig, such as StepBasedSummaries(100)",
        )
        if tensorboard is not None:
            validate.instance(
                "tensorboard",
                tensorboard,
                TensorBoardConfig,
                "a TensorBoardConfig, such as TensorBoardConfig(directory)",
            )
        self._format, self._compression = _run_format(format or "native"), compression
        self._format.check_options(self.directory, WriteOptions(compression=compression))
        self._retention = retention_in(self._policy)
        self._options = storage_options
        self._clock, self._began = clock, clock()
        self._histograms = summaries.histograms
        self._summarizer = Summarizer(summaries, *self._summary_place(tensorboard), clock)
        self._background = Background() if asynchronous else None
        self._view = _LedgerView(self._storage, self.directory)
        self._resumer = Resumer(directory, storage_options, self._view.ledger)
        self._verdicts = self._resumer.verdicts
        #: The highest step that is saved or being saved, and where the schedule counts from.
        self._highest, self._mark = -1, Mark(0)
        self._caught_up = self._closed = self._warned = False
        self._process = os.getpid()
        with ExitStack() as stack:
            board = None if tensorboard is None else stack.enter_context(tensorboard.start())
            #: Where TensorBoard is serving, or None.
            self.tensorboard_url = None if board is None else board.url
            self._preemption = Preemption.install() if save_on_sigterm else None
            if self._preemption:
                stack.callback(self._preemption.close)
            self._resources = stack.pop_all()

    def _summary_place(self, board: TensorBoardConfig | None) -> tuple[Storage, str]:
        """Return where summaries go: into the run, unless its TensorBoard would not see them."""
        if board is not None:
            storage, log_dir = storage_for(board.log_dir, self._options)
            shown = os.path.join(storage.canonical(log_dir), "")
            if not os.path.join(self._storage.canonical(self.directory), "").startswith(shown):
                return storage, log_dir
        return self._storage, self.directory

    def save(
        self,
        step: int,
        state: object,
        metrics: Mapping[str, Any] | None = None,
        *,
        force: bool = False,
        pin: bool = False,
        metadata: Mapping[Any, Any] | None = None,
    ) -> bool:
        """Call this after every step. It saves if that is due, and returns whether it did.

        `state` is whatever `tensorkeep.save` takes, or a `Session`. `metrics` are numbers by name,
        for summaries and for choosing the best. `force` saves now, replacing this step if it is
        there, and leaves the schedule alone; `pin` does too, and keeps the step for good.
        A step below the latest is refused.
        """
        step = _step(step)
        self._require_open()
        self._ready(wait=False)
        stopping = self._preemption is not None and self._preemption.pending
        with self._noting_failure():
            saving = self._save(step, state, metrics, metadata, force, pin, stopping)
        if stopping and self._preemption:
            self.wait()
            self._preemption.deliver()
        return saving

    def _save(
        self,
        step: int,
        state: object,
        metrics: Mapping[str, Any] | None,
        metadata: Mapping[Any, Any] | None,
        force: bool,
        pin: bool,
        stopping: bool,
    ) -> bool:
        # With NoCheckpoints, any number of workers may share the directory of the one that saves.
        if force or pin or stopping or not isinstance(self._policy, NoCheckpoints):
            if not self._caught_up:
                self._catch_up(step)
            if step < self._highest:
                raise below_latest(self.directory, step, self._highest)
        now = self._clock()
        due = step > self._highest and self._policy.is_due(step, now, self._mark)
        saving = bool(due or force or pin or (stopping and step > self._highest))
        summarizing = self._summarizer.is_due(step)
        if saving or summarizing:
            scalars, drawing = scalars_of(metrics), summarizing and self._histograms
            reader = None
            if saving or drawing:
                where = ledger.step_folder(self._storage, self.directory, step)
                reader = prepare(_tree_of(state), metadata, where, self._format)
            self._summarizer.add(step, scalars, reader if drawing else None)
            if saving and reader is not None:
                nbytes = sum(map(reader.nbytes, reader.tensors))
                entry = Entry(step=step, format=self._format.name, time=float(now), nbytes=nbytes)
                self._begin(replace(entry, metrics=scalars, pinned=bool(pin)), reader)
                self._highest, self._mark = step, Mark(step, now) if due else self._mark
        return saving

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._preemption:
                self._preemption.failure = f"{type(error).__name__}: {error}"
            raise

    def _catch_up(self, step: int) -> None:
        """Read the latest step from storage, at the first save and after a failure or deletion."""
        self.wait()
        entries = self._writer().ledger.entries
        self._resumer.check_release()
        latest = entries[-1].step if entries else None
        if entries and (
            step <= entries[-1].step or with_verdict(entries[-1], self._verdicts).damaged
        ):
            latest = self._resumer.latest()
            if all(with_verdict(each, self._verdicts).damaged for each in entries):
                self._resumer.take(self._resumer.verify)  # This says that none is good.
        self._highest = -1 if latest is None else latest
        self._mark, self._caught_up = Mark(step if latest is None else latest), True

    def _require_open(self) -> None:
        if self._closed:
            raise FailedPreconditionError("this manager is closed. Make a new one.").at(
                self.directory
            )

    def _writer(self) -> RunWriter:
        self._require_open()
        if self._view.writer is None:
            writer = RunWriter(self._storage, self.directory)
            self._view.writer = writer.open(self._began, take_over=True)
        return self._view.writer

    def _begin(self, entry: Entry, reader: Reader) -> None:
        self.wait()
        name, writer = self._retention.best_metric, self._writer()
        known = {name for each in (*writer.ledger.entries, entry) for name in each.metrics}
        if name is not None and name not in known and entry.metrics and not self._warned:
            self._warned = True
            message = (
                f"best_metric is {name!r}, but so far the metrics are {quoted(sorted(known))}."
            )
            warnings.warn(message, CheckpointWarning, stacklevel=4)
        began = time.perf_counter()

        def write(values: Reader) -> None:
            writer.save(entry, values, self._compression, self._retention, self._verdicts)
            self._verdicts[entry.step, entry.time] = None
            if self._preemption:
                self._preemption.failure = None
            self._summarizer.add_save(entry.step, time.perf_counter() - began, entry.nbytes)

        self._caught_up = False
        if self._background is None:
            write(reader)
        else:
            self._background.submit(reader, write, f"step {entry.step} in {self.directory}")
        self._caught_up = True

    def summarize(self, step: int, scalars: Mapping[str, Any], *, force: bool = False) -> bool:
        """Write more scalars for TensorBoard, if summaries are due at `step` or with `force`."""
        step = _step(step)
        self._require_open()
        self._ready(wait=False)
        if due := self._summarizer.is_due(step) or force:
            self._summarizer.add(step, scalars_of(scalars))
        return due

    def steps(self) -> list[int]:
        """Return the steps in order, less any known to be damaged, unless they all are."""
        self._ready()
        entries = self._entries()
        return [e.step for e in entries if not e.damaged] or [e.step for e in entries]

    def _entries(self) -> list[Entry]:
        run = self._view.ledger()
        ledger.warn_of_newer(self._storage, self.directory, run)
        return with_known_damage(self._storage, self.directory, run.entries, self._verdicts)

    def latest_step(self) -> int | None:
        """Return the step that `load` and `restore` take, or None if the run is new.

        To know it, a checkpoint that this manager has neither written nor read is verified.
        """
        self._ready()
        if (step := self._resumer.latest()) is None:
            runs.require_directory(self._storage, self.directory)
            runs.warn_if_foreign(self._storage, self.directory)
        return step

    def best_step(self) -> int | None:
        """Return the step with the best value of the policy's metric, or None if none has it."""
        self._ready()
        retention = self._retention
        if retention.best_metric is None:
            retention = runs.retention_of(self._view.ledger())
        return next((each.step for each in retention.ranked(self._entries())), None)

    def load(self, step: int | None = None, **options: Any) -> Any:
        """Load `step`, or else the newest that is whole, with the options of `tensorkeep.load`.

        It warns of any that it passes over. If there is none to take, it raises.
        """
        self._ready()
        read = partial(load, storage_options=self._options, **options)
        return self._resumer.take(read, None if step is None else _step(step))

    def restore(self, into: object, step: int | None = None, **options: Any) -> RestoreReport:
        """Restore the step that `load` would take, with the options of `tensorkeep.restore`."""
        from tensorkeep.saver.restore import restore

        self._ready()
        read = partial(restore, into=_tree_of(into), storage_options=self._options, **options)
        return self._resumer.take(read, None if step is None else _step(step))

    def pin(self, step: int) -> None:
        """Keep a saved step, whatever the policy says, until `unpin`. Any reader may pin."""
        self._set_pin(_step(step), pinned=True)

    def unpin(self, step: int) -> None:
        self._set_pin(_step(step), pinned=False)

    def _set_pin(self, step: int, *, pinned: bool) -> None:
        self._ready()
        self._require_open()
        if self._view.writer is not None:
            self._view.writer.change(step, lambda entry: replace(entry, pinned=pinned))
            return
        runs.entry_at(self.directory, self._view.ledger().entries, step)
        request = PinRequests.read(self._storage, self.directory).add(step, pinned=pinned)
        try:
            runs.entry_at(self.directory, self._view.ledger().entries, step)
        except CheckpointNotFoundError:
            if pinned:  # The trainer gave the step up before it could see the request.
                self._storage.remove(request)
                raise

    def delete(self, step: int) -> None:
        """Delete a step, even a pinned one. To go back in a run, delete all the later steps."""
        self._ready()
        self._writer().change(_step(step), lambda entry: None)
        self._caught_up = False

    def wait(self) -> None:
        """Return once any background save is durable, or raise its failure."""
        if self._background is not None:
            try:
                with self._noting_failure():
                    self._background.wait()
            except BaseException:
                self._caught_up = False
                raise

    def _ready(self, *, wait: bool = True) -> None:
        if os.getpid() != self._process:  # The lock stays with the parent. A child may read.
            self._process, self._caught_up, self._view.writer = os.getpid(), False, None
            self._resources.pop_all()
            self._preemption = None
        if wait or (self._background is not None and not self._background.busy):
            self.wait()

    def close(self) -> None:
        """Finish any save, raise its failure, and leave the run to others. Reading still works."""
        if self._closed or os.getpid() != self._process:
            return
        try:
            self.wait()
        finally:
            if self._background is None or not self._background.busy:  # Busy after Ctrl-C.
                self._closed, self._background = True, None
                writer, self._view.writer = self._view.writer, None
                with self._resources:
                    if writer is not None:
                        writer.close()
                    self._summarizer.flush()
        if self._preemption:
            self._preemption.deliver_last()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if is_failure(error):
            self._preemption = None  # The error ends the program, and status 143 would hide it.
        self.close()


class _LedgerView:
    """The ledger as a manager sees it.

    Being apart from the manager, it makes no cycle with the resumer, so that a manager which is
    dropped without `close` frees its lock at once.
    """

    def __init__(self, storage: Storage, directory: str) -> None:
        self.writer: RunWriter | None = None
        self._read = partial(ledger.read_or_rebuild, storage, directory)

    def ledger(self) -> Ledger:
        return self.writer.ledger if self.writer else self._read() or Ledger()


def _run_format(name: str) -> Format:
    if (found := ledger.run_format(name)) is None:
        known = quoted(each.name for each in all_formats() if each.run_file is not None)
        raise UnsupportedFormatError(f"A run cannot be kept as {name!r}. Use one of {known}.")
    return found


def _step(step: Any) -> int:
    try:
        whole = operator.index(step if hasattr(step, "__index__") else np.asarray(step))
    except (TypeError, ValueError):
        whole = None
    if whole is None or isinstance(step, bool):
        raise InvalidTypeError(f"A step must be an integer, not {step!r:.60}.")
    if not 0 <= whole <= ledger.MAX_STEP:
        raise InvalidArgumentError(f"A step must be from 0 to 2**63 - 1, not {whole}.")
    return whole


def _tree_of(state: object) -> object:
    """Return a session's variables by name, as a `Saver` has them, and any other state as it is."""
    if not isinstance(state, Session):
        return state
    if not (named := by_name(state.list_variables())):
        raise InvalidArgumentError(
            "The session has no variables. Make them inside its `with` block."
        )
    return {name: whole_of(parts[0]) for name, parts in named.items()}

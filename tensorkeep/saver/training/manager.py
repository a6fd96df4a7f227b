"""Save a training run by a policy, and resume it from its newest good checkpoint."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from tensorkeep.errors import (
    CheckpointWarning,
    FailedPreconditionError,
)
from tensorkeep.formats import Reader, Storage, WriteOptions
from tensorkeep.formats.discovery import ledger
from tensorkeep.formats.discovery.ledger import Entry
from tensorkeep.formats.storage import PathLike, StorageOptions, storage_for
from tensorkeep.runtime.cluster.jobs import process_group
from tensorkeep.runtime.cluster.process_groups import ALONE, ProcessGroup
from tensorkeep.saver.distributed.ranks import group_of
from tensorkeep.saver.engine.write import Target, WriteGroup, write
from tensorkeep.saver.load import load
from tensorkeep.saver.state.prepare import prepare
from tensorkeep.saver.training import runs
from tensorkeep.saver.training.arguments import check_configs, run_format, step_of, tree_of
from tensorkeep.saver.training.background import Background
from tensorkeep.saver.training.decisions import Call, Decision, joined
from tensorkeep.saver.training.ledger_view import LedgerView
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

    With `incremental`, a step shares the chunks that have not changed with the step before it. Each
    is still a whole checkpoint, which can be copied or deleted alone.

    Until its first `save` a manager only reads, so any number may watch a run that one writes.
    Use each from one thread.

    In a job of many ranks, give each rank's manager the `group` (as for `tensorkeep.save`), and
    call `latest_step`, `restore`, `load`, `save` and `delete` on all. Rank 0 decides for all.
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
        incremental: bool = False,
        clock: Callable[[], float] = time.time,
        group: object = None,
        storage_options: StorageOptions = None,
    ) -> None:
        self._storage, self.directory = storage_for(directory, storage_options)
        self._policy = TimeBasedCheckpoints() if policy is None else policy
        summaries = NoSummaries() if summaries is None else summaries
        check_configs(self._policy, summaries, tensorboard)
        self._format, self._compression = run_format(format or "native"), compression
        self._format.check_options(self.directory, WriteOptions(compression=compression))
        self._incremental = bool(incremental)
        if incremental:
            self._format.require_incremental(self.directory)
        self._retention = retention_in(self._policy)
        self._options = storage_options
        self._given = process_group(group)
        #: Those that save. Without a `group`, the first state that is given shows who they are.
        self._writers = self._given and group_of(None, self._given)
        self._clock, self._began = clock, clock()
        self._histograms = summaries.histograms
        self._summarizer = Summarizer(summaries, *self._summary_place(tensorboard), clock)
        self._background = Background() if asynchronous else None
        self._storage.expect_writes()
        self._view = LedgerView(self._storage, self.directory)
        self._resumer = Resumer(directory, storage_options, self._view.ledger)
        self._verdicts = self._resumer.verdicts
        #: The highest step that is saved or being saved, and where the schedule counts from.
        self._highest, self._mark = -1, Mark(0)
        self._caught_up = self._closed = self._warned = self._has_saved = False
        self._process = os.getpid()
        with ExitStack() as stack:
            board = tensorboard if self._processes.rank == 0 else None
            running = board and stack.enter_context(board.start())
            #: Where TensorBoard is serving, or None.
            self.tensorboard_url = running.url if running else None
            self._preemption = Preemption.install() if save_on_sigterm else None
            if self._preemption:
                stack.callback(self._preemption.close)
            self._resources = stack.pop_all()

    @property
    def _processes(self) -> ProcessGroup:
        return self._writers.processes if self._writers else ALONE

    def _readers(self) -> ProcessGroup:
        """Return the ranks that choose a step together. Once they have saved one, each knows."""
        return ALONE if self._has_saved or self._closed else self._given or ALONE

    def _summary_place(self, board: TensorBoardConfig | None) -> tuple[Storage, str]:
        """Return where summaries go: into the run, unless its TensorBoard would not see them."""
        if board is not None:
            storage, log_dir = storage_for(board.log_dir, self._options)
            shown = storage.join(storage.canonical(log_dir), "")
            if not storage.join(self._storage.canonical(self.directory), "").startswith(shown):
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
        A step below the latest is refused. On many ranks, rank 0's clock and `metrics` count.
        """
        self._require_open()
        self._after_fork()
        writers = self._writers = self._writers or group_of(state)
        processes = writers.processes
        with self._noting_failure(), self._together(processes):
            self._ready(wait=False)
            stopping = self._preemption is not None and self._preemption.pending
            call = Call(step_of(step), bool(force), bool(pin), stopping)
            decision: Decision = processes.round("CheckpointManager.save", call, self._decide)
            if decision.saving or decision.summarizing:
                self._save(decision, state, metrics, metadata, writers)
        if decision.call.stopping and self._preemption:
            self._preemption.pending = True  # The signal may have gone to another rank.
            self.wait()
            self._preemption.deliver()
        return decision.saving

    def _decide(self, calls: list[Call]) -> list[Decision]:
        step, force, pin, stopping = call = joined(self.directory, calls)
        # With NoCheckpoints, any number of workers may share the directory of the one that saves.
        if force or pin or stopping or not isinstance(self._policy, NoCheckpoints):
            if not self._caught_up:
                self._catch_up(step)
            if step < self._highest:
                raise below_latest(self.directory, step, self._highest)
        now = self._clock()
        due = step > self._highest and self._policy.is_due(step, now, self._mark)
        saving = bool(due or force or pin or (stopping and step > self._highest))
        return [Decision(call, now, due, saving, self._summarizer.is_due(step))] * len(calls)

    def _save(
        self,
        decision: Decision,
        state: object,
        metrics: Mapping[str, Any] | None,
        metadata: Mapping[Any, Any] | None,
        writers: WriteGroup,
    ) -> None:
        (step, _, pin, _), now = decision.call, decision.time
        is_first, drawing = writers.processes.rank == 0, decision.summarizing and self._histograms
        scalars, reader = scalars_of(metrics) if is_first else {}, None
        if decision.saving or drawing:
            where = ledger.step_folder(self._storage, self.directory, step)
            reader = prepare(tree_of(state), metadata, where, self._format, writers)
        if is_first:
            self._summarizer.add(step, scalars, reader if drawing else None)
        if not decision.saving or reader is None:
            writers.processes.round("writing summaries")  # It carries any failure.
            return
        entry = Entry(step=step, format=self._format.name, time=float(now), pinned=pin)
        entry = replace(entry, metrics=scalars, incremental=self._incremental)
        self._begin(entry, reader, writers)
        self._highest, self._mark = step, Mark(step, now) if decision.is_due else self._mark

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

    def _begin(self, entry: Entry, reader: Reader, writers: WriteGroup) -> None:
        self.wait()
        if writers.processes.rank == 0:
            self._warn_of_metric(entry)
        store, self._caught_up = partial(self._write, entry, time.perf_counter()), False
        if self._background is None:
            store(reader, writers)
        else:
            label = f"step {entry.step} in {self.directory}"
            self._background.submit(reader, store, label, writers)
        self._caught_up = self._has_saved = True

    def _warn_of_metric(self, entry: Entry) -> None:
        name, entries = self._retention.best_metric, self._writer().ledger.entries
        if name is None or name in entry.metrics or not entry.metrics or self._warned:
            return
        if not any(name in each.metrics for each in entries):
            known = {name for each in (*entries, entry) for name in each.metrics}
            self._warned = True
            warnings.warn(
                f"best_metric is {name!r}, but so far the metrics are {quoted(sorted(known))}. "
                "Unless add_metrics gives it later, no step will be kept as the best.",
                CheckpointWarning,
                stacklevel=5,
            )

    def _write(self, entry: Entry, began: float, reader: Reader, writers: WriteGroup) -> None:
        """Write a step on every rank, between rank 0's two changes of the ledger."""

        def begin() -> tuple[Entry, bool, Entry | None]:
            return self._writer().begin(entry, self._retention, self._verdicts)

        def finish() -> None:
            done = replace(entry, nbytes=writers.nbytes_written(reader))
            self._writer().finish(done, self._retention, self._verdicts)
            self._summarizer.add_save(done.step, time.perf_counter() - began, done.nbytes)

        with writers.processes as processes:
            entry, overwrite, latest = processes.broadcast("beginning a step", begin)
            at = ledger.location_of(self._storage, self.directory, entry)
            compression = self._compression if at.format.name == self._format.name else None
            base = None
            if self._incremental and latest and latest.format == entry.format == self._format.name:
                base = ledger.path_of(self._storage, self.directory, latest)
            options = WriteOptions(overwrite=overwrite, compression=compression, base=base)
            # To look for other formats would list the whole run for each step.
            own = self._view.writer
            is_vacant = own is not None and not (overwrite or own.has_lookalikes)
            target = Target(at.storage, at.path, at.format, options, is_vacant=is_vacant)
            write(reader, target, group=writers)
            processes.broadcast("listing a step", finish)
        self._verdicts[entry.step, entry.time] = None
        if self._preemption:
            self._preemption.failure = None

    def summarize(self, step: int, scalars: Mapping[str, Any], *, force: bool = False) -> bool:
        """Write more scalars for TensorBoard, if summaries are due at `step` or with `force`."""
        step = step_of(step)
        self._require_open()
        if self._processes.size == 1:  # Ranks hear of a failed save together, in `save`.
            self._ready(wait=False)
        if (due := self._summarizer.is_due(step) or force) and self._processes.rank == 0:
            self._summarizer.add(step, scalars_of(scalars))
        return due

    def steps(self) -> list[int]:
        """Return the steps in order, less any known to be damaged, unless they all are."""
        self._ready()
        entries = self._entries()
        return [e.step for e in entries if not e.damaged] or [e.step for e in entries]

    def _entries(self) -> list[Entry]:
        run = self._view.with_requests()
        ledger.warn_of_newer(self._storage, self.directory, run)
        return with_known_damage(self._storage, self.directory, run.entries, self._verdicts)

    def latest_step(self) -> int | None:
        """Return the step that `load` and `restore` take, or None if the run is new.

        To know it, a checkpoint that this manager has neither written nor read is verified.
        """
        resumer = self._resumer_among(processes := self._readers())
        if (step := resumer.latest()) is None:
            processes.broadcast("looking at the directory", self._check_new)
        return step

    def _check_new(self) -> None:
        runs.require_directory(self._storage, self.directory)
        runs.warn_if_foreign(self._storage, self.directory)

    def _resumer_among(self, processes: ProcessGroup) -> Resumer:
        with self._together(processes):
            self._ready()
            return self._resumer.among(processes)

    def _together(self, processes: ProcessGroup) -> AbstractContextManager[object]:
        return self._background.together(processes) if self._background else processes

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
        if (like := options.get("like")) is None:
            processes = self._readers() if step is None else ALONE
        else:
            processes = group_of(like, options.setdefault("group", self._given)).processes
        read = partial(load, storage_options=self._options, **options)
        return self._resumer_among(processes).take(read, None if step is None else step_of(step))

    def restore(self, into: object, step: int | None = None, **options: Any) -> RestoreReport:
        """Restore the step that `load` would take, with the options of `tensorkeep.restore`."""
        from tensorkeep.saver.restore import restore

        options = {"into": tree_of(into), "group": self._given, **options}
        processes = group_of(options["into"], options["group"]).processes
        read = partial(restore, storage_options=self._options, **options)
        return self._resumer_among(processes).take(read, None if step is None else step_of(step))

    def pin(self, step: int) -> None:
        """Keep a saved step, whatever the policy says, until `unpin`. Any reader may pin."""
        self._open_view().set_pin(step_of(step), pinned=True)

    def unpin(self, step: int) -> None:
        self._open_view().set_pin(step_of(step), pinned=False)

    def add_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Give a saved step more metrics, which count for `keep_best`. Any reader may add them.

        An evaluator should `pin` the step while it works, or the trainer may delete it meanwhile.
        """
        self._open_view().add_metrics(step_of(step), scalars_of(metrics))

    def _open_view(self) -> LedgerView:
        self._ready()
        self._require_open()
        return self._view

    def delete(self, step: int) -> None:
        """Delete a step, even a pinned one. To go back in a run, delete all the later steps."""
        with self._together(processes := self._processes):
            self._ready()
            self._caught_up, step = False, step_of(step)
            processes.broadcast(
                f"CheckpointManager.delete({step})",
                lambda: self._writer().change(step, lambda entry: None),
            )

    def wait(self) -> None:
        """Return once any background save is durable, or raise its failure."""
        if self._background is not None:
            try:
                with self._noting_failure():
                    self._background.wait()
            except BaseException:
                self._caught_up = False
                raise

    def _after_fork(self) -> None:
        if os.getpid() != self._process:  # The lock stays with the parent. A child may read.
            self._process, self._caught_up, self._view.writer = os.getpid(), False, None
            self._resources.pop_all()
            self._preemption = self._given = self._writers = None

    def _ready(self, *, wait: bool = True) -> None:
        self._after_fork()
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

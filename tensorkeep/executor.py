"""Run planned work on threads, with a memory budget, progress and cancellation."""

from __future__ import annotations

import os
import threading
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

from tensorkeep.errors import DeadlineExceededError, InvalidTypeError

_T = TypeVar("_T")
_R = TypeVar("_R")

#: Called with the bytes done and the bytes in all, from any thread but one call at a time.
Progress = Callable[[int, int], None]

#: Work that has not begun. After each step it yields the bytes that the step moved.
Steps = Generator[int, None, None]

_MAX_THREADS = 256
#: How long a step may overrun the deadline before it is taken to be stuck.
_GRACE_SECONDS = 0.5


@dataclass(frozen=True, slots=True)
class Limits:
    """Bounds on one operation: the tensors in flight, the threads in each, the time. 0 is none."""

    inter_op: int = 0
    intra_op: int = 0
    timeout_ms: int = 0
    started: float = field(default_factory=time.monotonic, compare=False)

    def seconds_left(self) -> float | None:
        return self.started + self.timeout_ms / 1000 - time.monotonic() if self.timeout_ms else None

    def check_deadline(self) -> None:
        if (left := self.seconds_left()) is not None and left <= 0:
            raise DeadlineExceededError(
                f"it took longer than the session's operation_timeout_in_ms, {self.timeout_ms}"
            )


_process_limits = Limits()
_LIMITS: ContextVar[Limits | None] = ContextVar("limits", default=None)
_RUN: ContextVar[_Run | None] = ContextVar("run", default=None)


def pause(seconds: float) -> bool:
    """Wait, and return True. In a task, return False as soon as its work has been given up."""
    if (run := _RUN.get()) is None:
        time.sleep(seconds)
        return True
    return run.pause(seconds)


def process_limits() -> Limits:
    return _process_limits


def set_process_limits(limits: Limits) -> None:
    global _process_limits
    _process_limits = limits


def current_limits() -> Limits:
    return _LIMITS.get() or _process_limits


@contextmanager
def limited(limits: Limits | None) -> Iterator[None]:
    """Put the block, and the tasks that it runs, under `limits` rather than the process's.

    An outer block wins, so that an operation has one deadline.
    """
    token = _LIMITS.set(_LIMITS.get() or limits)
    try:
        yield
    finally:
        _LIMITS.reset(token)


@contextmanager
def bounded(
    limits: Limits | None, path: str, operation: str, started: float | None = None
) -> Iterator[None]:
    """Run a "save" or a "restore" of `path` under `limits`, timed from now or `started`."""
    try:
        with limited(limits and replace(limits, started=started or time.monotonic())):
            yield
    except DeadlineExceededError as error:
        if error.path is not None:
            raise
        outcome = "changed" if operation == "save" else "restored"
        raise DeadlineExceededError(
            f"the {operation} was stopped: {error}. Nothing was {outcome}. Raise the timeout, and "
            f"{operation} again."
        ).at(path) from None


@dataclass(frozen=True, slots=True)
class Task:
    """Work for one thread. It can be stopped between steps, and holds `memory_bytes` meanwhile."""

    steps: Steps
    nbytes: int = 0
    memory_bytes: int = 0
    #: The tensor that it works on, or the first of several that are its alone. None if unknown.
    key: str | None = None

    @staticmethod
    def of(action: Callable[[], object], nbytes: int = 0, memory_bytes: int = 0) -> Task:
        """Make a task of one step."""

        def steps() -> Steps:
            action()
            yield nbytes

        return Task(steps(), nbytes, memory_bytes)


def lane(tasks: Iterable[Task], key: str | None = None) -> Task:
    """Join tasks into one that runs them in turn."""
    joined = list(tasks)

    def steps() -> Steps:
        for task in joined:
            yield from task.steps

    memory_bytes = max((task.memory_bytes for task in joined), default=0)
    return Task(steps(), sum(task.nbytes for task in joined), memory_bytes, key)


def batches(
    items: Iterable[_T], size_of: Callable[[_T], int], limit: int
) -> Iterator[tuple[list[_T], int]]:
    """Group neighbours, too small to be a task each, up to `limit`. Gives each group's size too."""
    batch: list[_T] = []
    total = 0
    for item in items:
        size = size_of(item)
        if batch and total + size > limit:
            yield batch, total
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch, total


def by_tensor(
    plan: Callable[[Sequence[_T]], Iterable[Task]],
    items: Sequence[_T],
    key_of: Callable[[_T], str],
    size_of: Callable[[str], int],
    batch_bytes: int,
) -> Iterator[Task]:
    """Plan `items` with `plan`, so that each task names its tensor if a limit needs that."""
    limits = current_limits()
    if not limits.inter_op and not limits.intra_op:
        yield from plan(items)
        return
    grouped: dict[str, list[_T]] = {}
    for item in items:
        grouped.setdefault(key_of(item), []).append(item)
    for keys, _ in batches(grouped, size_of, batch_bytes):
        tasks = plan([item for key in keys for item in grouped[key]])
        yield from (replace(t, key=keys[0]) for t in ([lane(tasks)] if len(keys) > 1 else tasks))


def _default_threads() -> int:
    # More threads than cores made loads slower, but one should compute while another waits.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(16, max(2, cores or 1))


@dataclass(frozen=True, slots=True, kw_only=True)
class Executor:
    """Runs tasks in order on up to `threads` threads (0 chooses), the caller's among them.

    Threads last for one `run` only, so there is no pool for a fork to break. Running tasks hold at
    most `memory_bytes` together, except that a larger task may run alone.

    The current `Limits` bound the tasks that have keys. Those without might be of one tensor or of
    many, so they get the lower of the two bounds; unless `threads` is given, as it is for work
    that moves no tensors.
    """

    threads: int = 0
    memory_bytes: int = 96 << 20
    progress: Progress | None = None
    #: Whether the current deadline applies. It must not to a commit, or to clearing up.
    timed: bool = False
    #: Whether a step that is stuck at the deadline may be left behind, as it changes nothing.
    abandon: bool = False

    def __post_init__(self) -> None:
        if self.progress is not None and not callable(self.progress):
            raise InvalidTypeError("progress must be a function of the bytes done and in all.")

    def run(self, tasks: Iterable[Task], *, waiting: int = 0) -> None:
        """Run every task, or raise the first failure once no task is running any more.

        Tasks that mostly wait for a network get `waiting` threads, unless a limit says otherwise.
        """
        queue = list(tasks)
        limits = current_limits()
        run = _Run(self, queue, limits)
        inter, intra = limits.inter_op, limits.intra_op
        chosen = min(inter * intra or max(inter, intra, waiting, _default_threads()), _MAX_THREADS)
        count = min(self.threads or chosen, len(queue))
        watching = self.timed and self.abandon and limits.timeout_ms > 0 and count > 0
        helpers = []
        try:
            for _ in range(count if watching else count - 1):
                helper = threading.Thread(target=run.work, name="tensorkeep", daemon=watching)
                try:
                    helper.start()
                except RuntimeError:  # None to be had, as at interpreter exit: do with fewer.
                    break
                helpers.append(helper)
            if not watching or not helpers:
                run.work()
            for helper in helpers:
                left = limits.seconds_left() if watching else None
                helper.join(left and min(max(left + _GRACE_SECONDS, 0), threading.TIMEOUT_MAX))
                if helper.is_alive():
                    limits.check_deadline()
        except BaseException as interrupt:
            run.fail(interrupt)
            for helper in () if watching else helpers:
                helper.join()
            raise
        if run.failure is not None:
            raise run.failure


def side_by_side(action: Callable[[_T], _R], items: Iterable[_T], threads: int) -> list[_R]:
    """Map `action` over `items` on `threads` threads, for work that mostly waits."""
    results: dict[int, _R] = {}

    def work(number: int, item: _T) -> None:
        results[number] = action(item)

    Executor(threads=threads).run(Task.of(partial(work, *pair)) for pair in enumerate(items))
    return [results[number] for number in range(len(results))]


#: For work that is already inside a task.
INLINE = Executor(threads=1)


class _Run:
    def __init__(self, executor: Executor, tasks: list[Task], limits: Limits) -> None:
        self.failure: BaseException | None = None
        self._executor = executor
        self._limits = limits
        self._bounded = bool(limits.inter_op or limits.intra_op)
        self._waiting: OrderedDict[str | None, deque[Task]] = OrderedDict()
        for task in tasks:
            self._waiting.setdefault(self._key(task), deque()).append(task)
        self._running: Counter[str | None] = Counter()
        self._total = sum(task.nbytes for task in tasks)
        self._done = 0
        self._held = 0
        self._changed = threading.Condition()

    def work(self) -> None:
        token = _RUN.set(self)
        try:
            with limited(self._limits):
                while (task := self._take()) is not None:
                    try:
                        for nbytes in task.steps:
                            if self.failure is not None:
                                return
                            self._advance(nbytes)
                    finally:
                        task.steps.close()
                    with self._changed:
                        self._held -= task.memory_bytes
                        self._running -= Counter([self._key(task)])
                        self._changed.notify_all()
        except BaseException as error:
            self.fail(error)
        finally:
            _RUN.reset(token)

    def pause(self, seconds: float) -> bool:
        left = self._limits.seconds_left() if self._executor.timed else None
        with self._changed:
            self._changed.wait_for(
                lambda: self.failure, seconds if left is None else min(seconds, left)
            )
        if self._executor.timed:
            self._limits.check_deadline()
        return self.failure is None

    def fail(self, error: BaseException) -> None:
        with self._changed:
            if self.failure is None or isinstance(error, KeyboardInterrupt):
                self.failure = error
            self._changed.notify_all()

    def _key(self, task: Task) -> str | None:
        return task.key if self._bounded else None

    def _take(self) -> Task | None:
        with self._changed:
            while self._waiting and self.failure is None:
                if self._executor.timed:
                    self._limits.check_deadline()
                task = self._next()
                if task is not None and (
                    not self._held or self._held + task.memory_bytes <= self._executor.memory_bytes
                ):
                    key = self._key(task)
                    self._waiting[key].popleft()
                    if not self._waiting[key]:
                        del self._waiting[key]
                    self._held += task.memory_bytes
                    self._running[key] += 1
                    return task
                self._changed.wait()
            return None

    def _next(self) -> Task | None:
        """Return the first waiting task that the limits on threads let begin."""
        inter, intra = self._limits.inter_op, self._limits.intra_op
        for key in self._running if 0 < inter <= len(self._running) else self._waiting:
            bounds = (
                (intra,) if key is not None else () if self._executor.threads else (inter, intra)
            )
            if key in self._waiting and not any(0 < n <= self._running[key] for n in bounds):
                return self._waiting[key][0]
        return None

    def _advance(self, nbytes: int) -> None:
        if self._executor.timed:
            self._limits.check_deadline()
        if self._executor.progress is not None:
            with self._changed:
                self._done += nbytes
                self._executor.progress(self._done, self._total)

"""The one place where planned work runs: threads, memory budget, progress and cancellation."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

from tensorkeep.errors import InvalidTypeError

_T = TypeVar("_T")

#: Called with the bytes done and the bytes in all, from any thread but one call at a time.
Progress = Callable[[int, int], None]

#: Work that has not begun. After each step it yields the bytes that the step moved.
Steps = Generator[int, None, None]


@dataclass(frozen=True, slots=True)
class Task:
    """Work for one thread. It can be stopped between steps, and holds `memory_bytes` meanwhile."""

    steps: Steps
    nbytes: int = 0
    memory_bytes: int = 0

    @staticmethod
    def of(action: Callable[[], object], nbytes: int = 0, memory_bytes: int = 0) -> Task:
        """Make a task of one step."""

        def steps() -> Steps:
            action()
            yield nbytes

        return Task(steps(), nbytes, memory_bytes)


def lane(tasks: Iterable[Task]) -> Task:
    """Join tasks into one that runs them in turn."""
    joined = list(tasks)

    def steps() -> Steps:
        for task in joined:
            yield from task.steps

    memory_bytes = max((task.memory_bytes for task in joined), default=0)
    return Task(steps(), sum(task.nbytes for task in joined), memory_bytes)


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


def _default_threads() -> int:
    # More threads than cores made loads slower, but one should compute while another waits.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(16, max(2, cores or 1))


@dataclass(frozen=True, slots=True, kw_only=True)
class Executor:
    """Runs tasks in order on up to `threads` threads (0 chooses), the caller's among them.

    Threads last for one `run` only, so there is no pool for a fork to break. Running tasks hold at
    most `memory_bytes` together, except that a larger task may run alone.
    """

    threads: int = 0
    memory_bytes: int = 96 << 20
    progress: Progress | None = None

    def __post_init__(self) -> None:
        if self.progress is not None and not callable(self.progress):
            raise InvalidTypeError("progress must be a function of the bytes done and in all.")

    def run(self, tasks: Iterable[Task]) -> None:
        """Run every task, or raise the first failure once no task is running any more."""
        queue = list(tasks)
        run = _Run(self, queue)
        helpers = []
        try:
            for _ in range(min(self.threads or _default_threads(), len(queue)) - 1):
                helper = threading.Thread(target=run.work, name="tensorkeep")
                try:
                    helper.start()
                except RuntimeError:  # None to be had, as at interpreter exit: do with fewer.
                    break
                helpers.append(helper)
            run.work()
            for helper in helpers:
                helper.join()
        except BaseException as interrupt:
            run.fail(interrupt)
            for helper in helpers:
                helper.join()
            raise
        if run.failure is not None:
            raise run.failure


#: For work that is already inside a task.
INLINE = Executor(threads=1)


class _Run:
    def __init__(self, executor: Executor, tasks: list[Task]) -> None:
        self.failure: BaseException | None = None
        self._executor = executor
        self._waiting = tasks[::-1]
        self._total = sum(task.nbytes for task in tasks)
        self._done = 0
        self._held = 0
        self._changed = threading.Condition()

    def work(self) -> None:
        try:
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
                    self._changed.notify_all()
        except BaseException as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        with self._changed:
            if self.failure is None or isinstance(error, KeyboardInterrupt):
                self.failure = error
            self._changed.notify_all()

    def _take(self) -> Task | None:
        with self._changed:
            while self._waiting and self.failure is None:
                need = self._waiting[-1].memory_bytes
                if not self._held or self._held + need <= self._executor.memory_bytes:
                    self._held += need
                    return self._waiting.pop()
                self._changed.wait()
            return None

    def _advance(self, nbytes: int) -> None:
        if self._executor.progress is not None:
            with self._changed:
                self._done += nbytes
                self._executor.progress(self._done, self._total)

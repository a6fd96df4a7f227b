"""Read many tensors in bounded memory, and carry on past the damaged ones."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from tensorkeep.errors import CorruptCheckpointError
from tensorkeep.executor import Executor, Steps, Task
from tensorkeep.formats import Block, Reader
from tensorkeep.regions import Region
from tensorkeep.saver.engine.moves import Move, move_task, plan_moves

#: A damaged tensor's other damaged files are sought by reading evenly spread elements. Each can
#: cost a pass over a slice, so a large tensor gets fewer.
_FEWEST_PROBES, _MOST_PROBES, _PROBE_BYTES = 32, 512, 64 << 20


class Scan:
    """Reads tensors, giving each block to `deliver` from any thread, and notes the damage.

    Blocks of a tensor that ends up in `unreadable` may have been delivered, and may be wrong.
    """

    def __init__(
        self, reader: Reader, deliver: Callable[[Sequence[Block]], None] = lambda blocks: None
    ) -> None:
        self.errors: list[CorruptCheckpointError] = []
        #: The tensors that fail even when they are read alone.
        self.unreadable: dict[str, CorruptCheckpointError] = {}
        self._reader = reader
        self._deliver = deliver

    def read(self, keys: Iterable[str], executor: Executor) -> None:
        moves = plan_moves(self._reader, keys, self._runs, in_order=False)
        executor.run(map(self._task, moves), waiting=self._reader.threads)

    def check(self, tasks: Iterable[Task], executor: Executor) -> None:
        """Run further checks, noting what they find."""

        def steps(task: Task) -> Steps:
            with self._noting():
                yield from task.steps

        noted = (replace(task, steps=steps(task)) for task in tasks)
        executor.run(noted, waiting=self._reader.threads)

    def probes(self) -> Iterator[Task]:
        """Plan a search for more damaged files, since a read stops at a tensor's first."""
        for key in self.unreadable:
            if self._reader.tensors[key].size > 1:
                yield Task(self._probe(key), 0, self._reader.held_bytes(key))

    def _probe(self, key: str) -> Steps:
        info = self._reader.tensors[key]
        first, last = self._try_element(key, 0), self._try_element(key, info.size - 1)
        if first is None or first != last:  # Otherwise it lies in one file, from end to end.
            affordable = max(_FEWEST_PROBES, _PROBE_BYTES // max(self._reader.nbytes(key), 1))
            count = min(affordable, _MOST_PROBES, info.size)
            for step in range(1, count):
                self._try_element(key, info.size * step // count)
                yield 0

    def _try_element(self, key: str, position: int) -> str | None:
        """Return the file that keeps an element from being read, if one does."""
        start = []
        for side in reversed(self._reader.tensors[key].shape):
            position, index = divmod(position, side)
            start.append(index)
        try:
            self._reader.read(key, Region(tuple(reversed(start)), (1,) * len(start)))
        except CorruptCheckpointError as error:
            if error.path != self.unreadable[key].path:
                self._note(error, key)
            return error.path
        return None

    def _runs(self, key: str) -> list[list[Region]]:
        info = self._reader.tensors[key]
        whole = Region.whole(info.shape)
        with self._noting(key):
            self._reader.check_size(key, whole)
            return [whole.slabs(info.itemsize)]
        return []

    def _task(self, move: Move) -> Task:
        task = move_task(self._reader, move, self._deliver)

        def steps() -> Steps:
            with self._noting(move.keys[0] if len(move.keys) == 1 else None):
                yield from task.steps
                return
            # The first failure of a batch says nothing certain about any one of its tensors.
            for key in move.keys if len(move.keys) > 1 else ():
                yield from self._task(Move((key,), (), self._reader.nbytes(key))).steps

        return replace(task, steps=steps())

    @contextmanager
    def _noting(self, key: str | None = None) -> Iterator[None]:
        try:
            yield
        except CorruptCheckpointError as error:
            self._note(error, key)

    def _note(self, error: CorruptCheckpointError, key: str | None) -> None:
        # A traceback would keep its frames' blocks alive, for every damaged tensor.
        noted = CorruptCheckpointError(
            str(error),
            path=error.path or self._reader.path,
            keys=error.keys if key is None else [key],
            problem=error.problem,
        )
        self.errors.append(noted)
        if key is not None:
            self.unreadable.setdefault(key, noted)

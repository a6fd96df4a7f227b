"""Read everything in a checkpoint, and report all the damage rather than the first."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

from tensorkeep.errors import CorruptCheckpointError
from tensorkeep.executor import Executor, Progress, Steps, Task
from tensorkeep.formats import Reader
from tensorkeep.formats.finding import open_reader
from tensorkeep.formats.reader import DAMAGE_ADVICE, describe_damage
from tensorkeep.formats.storage import PathLike, StorageOptions
from tensorkeep.regions import Region
from tensorkeep.saver.opened import read_graph
from tensorkeep.saver.transfer import Move, move_task, plan_moves
from tensorkeep.text import bullets


@dataclass(frozen=True, slots=True, kw_only=True)
class VerifyReport:
    """What was checked. `path` is the checkpoint that the path resolved to."""

    path: str
    format: str
    tensor_count: int
    nbytes: int
    #: False if some values have no checksum, so that only their structure could be checked.
    checksummed: bool = True


def verify(
    path: PathLike, *, progress: Progress | None = None, storage_options: StorageOptions = None
) -> VerifyReport:
    """Check every checksum in bounded memory. Raises `CorruptCheckpointError` on any damage."""
    with closing(open_reader(path, storage_options)) as reader:
        errors = _Inspection(reader).run(Executor(progress=progress))
    if errors:
        raise _combined(reader.path, errors) from errors[0]
    return VerifyReport(
        path=reader.path,
        format=reader.format,
        tensor_count=len(reader.tensors),
        nbytes=sum(map(reader.nbytes, reader.tensors)),
        checksummed=reader.checksummed,
    )


def _combined(path: str, errors: list[CorruptCheckpointError]) -> CorruptCheckpointError:
    findings: dict[tuple[str, str], set[str]] = defaultdict(set)
    for error in errors:
        findings[error.path or path, error.problem].update(error.keys)
    lines = [describe_damage(*finding, sorted(findings[finding])) for finding in sorted(findings)]
    file, problem = min(findings)
    return CorruptCheckpointError(
        f"{path} is damaged:{bullets(lines)}{DAMAGE_ADVICE}",
        path=file,
        keys=sorted(set().union(*findings.values())),
        problem=problem,
    )


class _Inspection:
    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._errors: list[CorruptCheckpointError] = []

    def run(self, executor: Executor) -> list[CorruptCheckpointError]:
        reader = self._reader
        moves = plan_moves(reader, reader.tensors, self._runs, in_order=False)
        executor.run(self._tolerant(self._task(move), move) for move in moves)
        extras = [*reader.check_tasks(), Task.of(lambda: read_graph(reader))]
        replace(executor, progress=None).run(map(self._tolerant, extras))
        return self._errors

    def _runs(self, key: str) -> list[list[Region]]:
        info = self._reader.tensors[key]
        whole = Region.whole(info.shape)
        with self._noting():
            self._reader.check_size(key, whole)
            return [whole.slabs(info.itemsize)]
        return []

    def _task(self, move: Move) -> Task:
        return move_task(self._reader, move, lambda blocks: None)

    def _tolerant(self, task: Task, move: Move | None = None) -> Task:
        def steps() -> Steps:
            try:
                yield from task.steps
            except CorruptCheckpointError as error:
                self._errors.append(error)
                # The tensors that travelled with the damaged ones are still unchecked.
                for key in set(move.keys if move else ()) - set(error.keys):
                    with self._noting():
                        self._reader.borrow([key])
                    yield self._reader.nbytes(key)

        return replace(task, steps=steps())

    @contextmanager
    def _noting(self) -> Iterator[None]:
        try:
            yield
        except CorruptCheckpointError as error:
            self._errors.append(error)

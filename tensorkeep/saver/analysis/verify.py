"""Read everything in a checkpoint, and report all the damage rather than the first."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from tensorkeep.errors import CheckpointError, CorruptCheckpointError
from tensorkeep.executor import Executor, Progress, Task
from tensorkeep.formats import Reader
from tensorkeep.formats.discovery.listing import Listing, contents_of
from tensorkeep.formats.discovery.resolve import open_reader
from tensorkeep.formats.discovery.state_file import STATE_FILE
from tensorkeep.formats.reader import DAMAGE_ADVICE, damage, describe_damage
from tensorkeep.formats.storage import PathLike, Storage, StorageOptions, storage_for
from tensorkeep.graph_mapping.builder import VARIABLE
from tensorkeep.graph_mapping.table import Table
from tensorkeep.saver.analysis.scan import Scan
from tensorkeep.saver.engine.computed import read_graph
from tensorkeep.tensors import GRAPH_KEY
from tensorkeep.text import bullets, counted, quoted

#: Every rank checks all of a smaller checkpoint, which also finds what one alone cannot read.
_SHARED_ABOVE_BYTES = 1 << 30


@dataclass(frozen=True, slots=True)
class Damage:
    """What is wrong with one file, and the tensors that depend on it."""

    file: str
    problem: str
    keys: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        return {"file": self.file, "problem": self.problem, "keys": list(self.keys)}


@dataclass(frozen=True, slots=True, kw_only=True)
class VerifyReport:
    """What was checked. `path` is the checkpoint that the path resolved to.

    `damage` lists each `file`, `problem` and `keys`. `unchecked` says what was not checked, and
    `checksummed` is false if some values have no checksum.
    """

    path: str
    format: str
    tensor_count: int
    nbytes: int
    #: False if some values have no checksum, so that only their structure could be checked.
    checksummed: bool = True
    #: Every finding, each with a `file`, a `problem` and `keys`. Empty unless `raises` was false.
    damage: tuple[Damage, ...] = ()
    #: Tensors that the object graph does not mention, so that a restore by object passes them by.
    outside_graph: tuple[str, ...] = ()
    #: Sentences on what was not checked, such as the other steps of a run.
    unchecked: tuple[str, ...] = ()
    #: Whether any tensor can still be read, so that `skip_damaged` has something to save.
    _is_salvageable: bool = field(default=True, repr=False)

    def to_json(self) -> dict[str, Any]:
        return {
            "path": self.path,
            "format": self.format,
            "ok": not self.damage,
            "tensors": self.tensor_count,
            "bytes": self.nbytes,
            "checksummed": self.checksummed,
            "damage": [each.to_json() for each in self.damage],
            "outside_graph": list(self.outside_graph),
            "unchecked": list(self.unchecked),
        }


def verify(
    path: PathLike,
    *,
    raises: bool = True,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
) -> VerifyReport:
    """Check every checksum, and the object graph against the tensors, in bounded memory.

    Damage raises one `CorruptCheckpointError` that names all of it. With `raises=False` it is in
    the report instead, unless the checkpoint cannot even be opened. A run or a folder stands for
    the one checkpoint that `load` would take, and the report's `unchecked` names the rest.
    """
    report = verify_share(path, storage_options, progress=progress)
    if report.damage and raises:
        raise report_error(report)
    return report


def verify_share(
    path: PathLike,
    storage_options: StorageOptions,
    rank: int = 0,
    size: int = 1,
    progress: Progress | None = None,
) -> VerifyReport:
    """Check one rank's share of the tensors. Rank 0 also checks all that is not a tensor."""
    outside: list[str] = []
    with closing(open_reader(path, storage_options, allow_missing=True)) as reader:
        scan, keys = Scan(reader), list(reader.tensors)
        is_shared = size > 1 and sum(map(reader.nbytes, keys)) > _SHARED_ABOVE_BYTES
        share = sorted(keys, key=reader.nbytes)[rank::size] if is_shared else keys
        scan.read(share, Executor(progress=progress))
        if rank == 0:
            graph = Task.of(lambda: _check_graph(reader, outside))
            scan.check([*reader.check_tasks(), *scan.probes(), graph], Executor())
    return VerifyReport(
        path=reader.path,
        format=reader.format,
        tensor_count=len(reader.tensors),
        nbytes=sum(map(reader.nbytes, reader.tensors)),
        checksummed=reader.checksummed,
        damage=findings([*reader.lost_shards, *scan.errors]),
        outside_graph=tuple(outside),
        _is_salvageable=bool(reader.tensors.keys() - {GRAPH_KEY, *scan.unreadable}),
        unchecked=(*reader.notices, *_unchecked(*storage_for(path, storage_options), reader)),
    )


def verify_all(
    path: PathLike, *, progress: Progress | None = None, storage_options: StorageOptions = None
) -> tuple[dict[str, VerifyReport | CheckpointError], list[str]]:
    """Verify every checkpoint in a folder and beneath it.

    Returns what was found of each by its path, and the paths that belong to no whole checkpoint.
    """
    storage, text = storage_for(path, storage_options)
    text = _folder_listed_by(storage, text)
    contents = contents_of(storage, text) if storage.kind(text) == "directory" else Listing()
    results: dict[str, VerifyReport | CheckpointError] = dict(contents.failures)
    for each in contents.checkpoints or [text] * (not results):
        try:
            results[each] = verify(
                storage.address(each) if storage.remote else each,
                raises=False,
                progress=progress,
                storage_options=storage_options,
            )
        except CheckpointError as error:
            results[each] = error
    failed = {at for at, r in results.items() if isinstance(r, CheckpointError) or r.damage}
    if failed & set(contents.checkpoints):  # A trainer may have deleted some meanwhile.
        gone = set(contents.checkpoints) - set(contents_of(storage, text).checkpoints)
        results = {at: result for at, result in results.items() if at not in failed & gone}
    return results, contents.others


def _folder_listed_by(storage: Storage, path: str) -> str:
    """Return the folder of a state file, and any other path as it is."""
    is_state = os.path.basename(path) == STATE_FILE and storage.kind(path) == "file"
    return (os.path.dirname(path) or os.curdir) if is_state else path


def _unchecked(storage: Storage, given: str, reader: Reader) -> Iterator[str]:
    """Name what lies in the folder that was given, or beside the checkpoint, and was not read."""
    own = storage.canonical(reader.path)
    given = _folder_listed_by(storage, given)
    is_inside = storage.kind(given) == "directory" and storage.canonical(given) != own
    if reader.location is not None:
        yield from reader.location.format.unchecked(storage, reader.path, is_inside=is_inside)
    if not is_inside:
        return
    contents = contents_of(storage, given)
    if others := [each for each in contents.checkpoints if storage.canonical(each) != own]:
        names = quoted(os.path.relpath(each, given) for each in others)
        yield (
            f"{counted(len(others), 'other checkpoint')} in {given} went unchecked: {names}. "
            "`tensorkeep verify --all` checks every one."
        )


def damaged_keys(reader: Reader, executor: Executor) -> dict[str, str]:
    """Read every tensor, and return the problem of each that cannot be had, in stored order.

    An object graph that does not parse counts too, and so do its variables that have no tensor.
    """
    scan = Scan(reader)
    scan.read(reader.tensors, executor)
    errors = scan.unreadable
    if GRAPH_KEY not in errors:
        try:
            _check_graph(reader, [])
        except CorruptCheckpointError as error:
            errors |= dict.fromkeys(error.keys or [GRAPH_KEY], error)
    return {
        key: f"{os.path.basename(errors[key].path or reader.path)}: {errors[key].problem}"
        for key in (*reader.tensors, *errors)
        if key in errors
    }


def _check_graph(reader: Reader, outside: list[str]) -> None:
    graph = read_graph(reader)
    if graph is None:
        return
    # An object with a saver of its own chooses its keys, and the graph does not record them.
    if not any(node.registered_saver for node in graph.nodes):
        outside += [item.key for item in Table.of(reader.tensors, graph, {}).items if not item.node]
    variables = (each.key for each in graph.attributes() if each.name == VARIABLE)
    if missing := [key for key in variables if key not in reader.tensors]:
        raise damage(reader.path, "its object graph has variables that have no tensor", missing)


def findings(errors: Iterable[CorruptCheckpointError]) -> tuple[Damage, ...]:
    """Group errors by file and problem."""
    found: dict[tuple[str, str], set[str]] = defaultdict(set)
    for error in errors:
        found[error.path or "", error.problem].update(error.keys)
    return tuple(Damage(*each, tuple(sorted(found[each]))) for each in sorted(found))


def report_error(report: VerifyReport) -> CorruptCheckpointError:
    """Return the error for a report that has damage."""
    return damage_error(report.path, report.damage, is_salvageable=report._is_salvageable)


def damage_error(
    path: str, found: tuple[Damage, ...], *, is_salvageable: bool
) -> CorruptCheckpointError:
    salvage = " Failing that, `convert --skip-damaged` saves the tensors that can still be read."

    def lines() -> Iterator[str]:
        for each in found:
            if len(each.keys) < 2:
                yield describe_damage(each.file, each.problem, each.keys)
            else:
                yield f"{describe_damage(each.file, each.problem, ())} This affects:"
                yield from (f"  {key!r}" for key in each.keys)

    return CorruptCheckpointError(
        f"{path} is damaged:{bullets(lines())}{DAMAGE_ADVICE}{salvage * is_salvageable}",
        path=found[0].file,
        keys=sorted({key for each in found for key in each.keys}),
        problem=found[0].problem,
    )

"""Read everything in a checkpoint, and report all the damage rather than the first."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from tensorkeep.errors import CorruptCheckpointError
from tensorkeep.executor import Executor, Progress, Task
from tensorkeep.formats import Reader
from tensorkeep.formats.reader import DAMAGE_ADVICE, damage, describe_damage
from tensorkeep.formats.storage import PathLike, StorageOptions
from tensorkeep.graph_mapping.drafts import VARIABLE
from tensorkeep.graph_mapping.table import Table
from tensorkeep.saver.analysis.remains import open_remains
from tensorkeep.saver.analysis.scanning import Scan
from tensorkeep.saver.opened import read_graph
from tensorkeep.tensors import GRAPH_KEY
from tensorkeep.text import bullets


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
    """What was checked. `path` is the checkpoint that the path resolved to."""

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
    the report instead, unless the checkpoint cannot even be opened.
    """
    outside: list[str] = []
    with ExitStack() as stack:
        reader, lost = open_remains(path, storage_options, stack)
        scan = Scan(reader)
        scan.read(reader.tensors, Executor(progress=progress))
        graph = Task.of(lambda: _check_graph(reader, outside))
        scan.check([*reader.check_tasks(), *scan.probes(), graph], Executor())
    report = VerifyReport(
        path=reader.path,
        format=reader.format,
        tensor_count=len(reader.tensors),
        nbytes=sum(map(reader.nbytes, reader.tensors)),
        checksummed=reader.checksummed,
        damage=findings(lost + scan.errors),
        outside_graph=tuple(outside),
    )
    if report.damage and raises:
        raise damage_error(report.path, report.damage)
    return report


def damaged_keys(reader: Reader, executor: Executor) -> dict[str, str]:
    """Read every tensor, and return the problem of each that cannot be had, in stored order.

    An object graph that does not parse counts too.
    """
    scan = Scan(reader)
    scan.read(reader.tensors, executor)
    errors = scan.unreadable
    if GRAPH_KEY not in errors:
        try:
            read_graph(reader)
        except CorruptCheckpointError as error:
            errors[GRAPH_KEY] = error
    return {
        key: f"{os.path.basename(errors[key].path or reader.path)}: {errors[key].problem}"
        for key in reader.tensors
        if key in errors
    }


def _check_graph(reader: Reader, outside: list[str]) -> None:
    graph = read_graph(reader)
    if graph is None:
        return
    # An object with a saver of its own chooses its keys, and the graph does not record them.
    if not any(node.registered_saver for node in graph.nodes):
        outside += [item.key for item in Table(reader.tensors, graph, {}).items if not item.node]
    variables = (each.key for each in graph.attributes() if each.name == VARIABLE)
    if missing := [key for key in variables if key not in reader.tensors]:
        raise damage(reader.path, "its object graph has variables that have no tensor", missing)


def findings(errors: Iterable[CorruptCheckpointError]) -> tuple[Damage, ...]:
    """Group errors by file and problem."""
    found: dict[tuple[str, str], set[str]] = defaultdict(set)
    for error in errors:
        found[error.path or "", error.problem].update(error.keys)
    return tuple(Damage(*each, tuple(sorted(found[each]))) for each in sorted(found))


def damage_error(path: str, found: tuple[Damage, ...]) -> CorruptCheckpointError:
    def lines() -> Iterator[str]:
        for each in found:
            if len(each.keys) < 2:
                yield describe_damage(each.file, each.problem, each.keys)
            else:
                yield f"{describe_damage(each.file, each.problem, ())} This affects:"
                yield from (f"  {key!r}" for key in each.keys)

    return CorruptCheckpointError(
        f"{path} is damaged:{bullets(lines())}{DAMAGE_ADVICE} Failing that, "
        "`convert --skip-damaged` saves the tensors that can still be read.",
        path=found[0].file,
        keys=sorted({key for each in found for key in each.keys}),
        problem=found[0].problem,
    )

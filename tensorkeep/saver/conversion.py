"""Convert a checkpoint to another format, other keys or both."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass
from typing import Literal

from tensorkeep.errors import InvalidArgumentError
from tensorkeep.executor import Executor, Progress
from tensorkeep.formats import Reader, WriteOptions
from tensorkeep.formats.registry import format_for_target, open_reader
from tensorkeep.formats.storage import PathLike, storage_for
from tensorkeep.formats.views import RenamedReader
from tensorkeep.graph_mapping.names import name_based_keys
from tensorkeep.saver.opened import read_graph
from tensorkeep.saver.transfer import copy
from tensorkeep.text import quoted
from tensorkeep.tree import other_leaves


@dataclass(frozen=True, slots=True, kw_only=True)
class ConvertReport:
    """What was written. `source` is the checkpoint that the source path resolved to."""

    source: str
    target: str
    format: str
    tensor_count: int
    nbytes: int


def convert(
    source: PathLike,
    target: PathLike,
    *,
    format: str | None = None,
    keys: Literal["names"] | None = None,
    ambiguous: Literal["refuse", "paths"] = "refuse",
    overwrite: bool = False,
    compression: str | None = None,
    progress: Progress | None = None,
) -> ConvertReport:
    """Copy a checkpoint in bounded memory, checking it on the way. A failure changes nothing.

    `keys="names"` gives an object-based checkpoint's tensors their variable names and drops the
    graph. A tensor with no name keeps its object path. A name that several tensors carry is
    refused, unless `ambiguous="paths"` lets those keep their object paths too.

    `progress` is called with the bytes done and the bytes in all.
    """
    _check_choice("keys", keys, (None, "names"))
    _check_choice("ambiguous", ambiguous, ("refuse", "paths"))
    storage, path = storage_for(target)
    chosen = format_for_target(path, format)
    options = WriteOptions(overwrite=overwrite, compression=compression)
    with closing(open_reader(source)) as opened:
        reader = _by_name(opened, ambiguous == "paths") if keys == "names" else opened
        copy(reader, chosen, storage, path, options, Executor(progress=progress))
    return ConvertReport(
        source=reader.path,
        target=path,
        format=chosen.name,
        tensor_count=len(reader.tensors),
        nbytes=sum(map(reader.nbytes, reader.tensors)),
    )


def _check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise InvalidArgumentError(f"{name} is {value!r}, and must be one of {quoted(choices)}.")


def _by_name(reader: Reader, paths_if_ambiguous: bool) -> Reader:
    graph = read_graph(reader)
    if graph is None:
        return reader  # Its keys are names already.
    if lost := [key for skeleton in reader.index.tree for key in other_leaves(skeleton)]:
        raise InvalidArgumentError(
            f"{reader.path}: a name-based checkpoint has no place for {quoted(lost)}, which are "
            "not tensors. Nothing was written. Leave out --keys names, or save them as arrays.",
            path=reader.path,
            keys=lost,
        )
    new_keys = name_based_keys(
        graph, reader.tensors, paths_if_ambiguous=paths_if_ambiguous, where=reader.path
    )
    return RenamedReader(reader, new_keys)

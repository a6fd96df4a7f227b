"""Turn a tree into a reader of its tensors: the first step of every save of a tree."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorkeep.collector import without_collections
from tensorkeep.errors import CorruptCheckpointError, InvalidArgumentError, InvalidTypeError
from tensorkeep.formats import Format, Index, Origin, Reader
from tensorkeep.formats.checksums import crc32c
from tensorkeep.formats.memory import MemoryReader
from tensorkeep.runtime.frameworks import numpy
from tensorkeep.saver.engine.computed import read_graph
from tensorkeep.saver.engine.write import ONE_WRITER, WriteGroup
from tensorkeep.saver.state.tree_view import TreeView
from tensorkeep.tensors import GRAPH_KEY
from tensorkeep.tree import Skeleton, flatten, flatten_values, is_plain

_SPREAD = (
    "it is spread over processes that take no part in this call. Give a CheckpointManager its "
    "group=, and do not mix a cluster's variables with a job's ranks"
)


@without_collections()
def prepare(
    tree: object,
    metadata: Mapping[Any, Any] | None,
    where: str,
    format: Format,
    group: WriteGroup = ONE_WRITER,
) -> Reader:
    """Return a reader that lends a tree's values to `group`, with keys that suit `format`.

    Whatever cannot be stored is refused now, in an error that begins with `where`.
    """
    if metadata is not None and not isinstance(metadata, Mapping):
        kind = type(metadata).__name__
        raise InvalidTypeError(f"metadata must be a dict, not {kind}.").at(where)
    notes = flatten_values(dict(metadata), where=f"{where}: this metadata") if metadata else None
    if is_plain(tree):  # With no framework in it, a tree of 100,000 arrays need not pay for a view.
        skeleton, arrays = flatten(tree, where=f"{where}: these leaves")
        tensors = {key: numpy.info_of(array.dtype, array.shape) for key, array in arrays.items()}
        index = Index(tensors, (skeleton,), notes, Origin(ties=numpy.ties_among(arrays)))
        reader = MemoryReader(index, {}, arrays)
    else:
        reader = _of_objects(tree, notes, where, format, group)
    try:
        read_graph(reader)
    except CorruptCheckpointError as error:
        raise InvalidArgumentError(
            f"{GRAPH_KEY!r} is reserved for an object graph, which this leaf is not. Nothing was "
            "written. Give it another key."
        ).at(where, [GRAPH_KEY]) from error
    return reader


def _of_objects(
    tree: object, notes: Skeleton, where: str, format: Format, group: WriteGroup
) -> MemoryReader:
    place = group.processes.rank, group.processes.size
    view = TreeView(tree, where, as_objects=format.key_style == "objects", place=place).walk()
    if format.key_style == "any" and any(each.prefers_objects for _, each in view.all_branches):
        view = TreeView(tree, where, as_objects=True, place=place).walk()
    saveables = view.saveables
    view.problems = {key: each.cannot_read for key, each in saveables.items() if each.cannot_read}
    for key in [key for key, each in saveables.items() if not group.reaches(each)][:1]:
        view.problems.setdefault(key, _SPREAD)
    view.raise_problems()
    for prefix in view.models if place[1] > 1 else ():
        # Models with other keys are not replicas of one another, as two stages are not.
        keys = [key for key in saveables if key.startswith(prefix)]
        model = crc32c(repr(sorted(keys)).encode())
        for key in keys:
            saveables[key].owner = saveables[key].owner, model
    tensors = {key: each.info for key, each in saveables.items()}
    return MemoryReader.lending(Index(tensors, view.skeletons, notes, view.origin()), saveables)

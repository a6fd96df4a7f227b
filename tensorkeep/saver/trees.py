"""Save and load trees of arrays."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from tensorkeep.dtypes import Array, dtype_name
from tensorkeep.errors import CorruptCheckpointError, InvalidArgumentError, InvalidTypeError
from tensorkeep.executor import Executor
from tensorkeep.formats import Index, Reader
from tensorkeep.formats.finding import open_reader
from tensorkeep.formats.memory import MemoryReader
from tensorkeep.formats.reader import damage
from tensorkeep.formats.storage import PathLike, StorageOptions
from tensorkeep.regions import Region
from tensorkeep.runtime import PartitionedVariable
from tensorkeep.runtime.variable import Variable, VariableSaveable
from tensorkeep.saver.opened import read_graph
from tensorkeep.saver.transfer import Target, announce, copy, write_options
from tensorkeep.tensors import GRAPH_KEY, TensorInfo
from tensorkeep.tree import flat_dict, flatten, flatten_values, other_leaves, unflatten


def save(
    path: PathLike,
    tree: object,
    *,
    format: str | None = None,
    overwrite: bool = False,
    metadata: Mapping[Any, Any] | None = None,
    compression: str | None = None,
    max_shard_size: int | str | None = None,
    storage_options: StorageOptions = None,
) -> None:
    """Store a tree durably and atomically: a failure leaves `path` as it was.

    The tree is made of dicts, lists, tuples and named tuples. Its leaves are NumPy arrays and
    scalars, variables (which load as arrays), numbers, text, bytes and None, and a leaf's key is
    its path joined with "/". `metadata` is a dict of the same, without arrays. Without `format`,
    the ending of `path` decides. `compression` is None or "zstd". safetensors is cut into shards
    of `max_shard_size`, in bytes or as text such as "5GB".
    """
    options = write_options(overwrite, compression, max_shard_size)
    target = Target.at(path, format, options, storage_options)
    copy(reader_of(tree, metadata, target.path), target, Executor())
    announce(target)


def reader_of(tree: object, metadata: Mapping[Any, Any] | None, where: str) -> Reader:
    """Return a reader that lends the tree's values. `where` begins any error."""
    if metadata is not None and not isinstance(metadata, Mapping):
        kind = type(metadata).__name__
        raise InvalidTypeError(f"{where}: metadata must be a dict, not {kind}.", path=where)
    skeleton, arrays = flatten(tree, where=f"{where}: these leaves", as_array=_value_of)
    notes = flatten_values(dict(metadata), where=f"{where}: this metadata") if metadata else None
    tensors = {k: TensorInfo(str(dtype_name(v.dtype)), v.shape) for k, v in arrays.items()}
    parts = {key: [(Region.whole(array.shape), array)] for key, array in arrays.items()}
    reader = MemoryReader(Index(tensors, (skeleton,), notes), parts)
    try:
        read_graph(reader)
    except CorruptCheckpointError as error:
        raise InvalidArgumentError(
            f"{where}: {GRAPH_KEY!r} is reserved for an object graph, which this leaf is not. "
            "Nothing was written. Give it another key.",
            path=where,
            keys=[GRAPH_KEY],
        ) from error
    return reader


def _value_of(leaf: object) -> Array | None:
    if isinstance(leaf, PartitionedVariable):
        return leaf.numpy()
    return VariableSaveable(leaf).read() if isinstance(leaf, Variable) else None


def load(path: PathLike, *, storage_options: StorageOptions = None) -> Any:
    """Return the tree as it was saved, or {key: array} from a flat format.

    Every checksum is checked, and the arrays are the caller's own.
    """
    with closing(open_reader(path, storage_options)) as reader:
        values = reader.fill([reader.item(key) for key in reader.tensors], Executor())
    arrays = dict(zip(reader.tensors, values, strict=True))
    if not reader.index.tree:
        return arrays
    try:
        skeleton = reader.index.tree[0]
        return unflatten(
            flat_dict(arrays, other_leaves(skeleton)) if reader.flat else skeleton, arrays
        )
    except ValueError as error:
        raise damage(reader.path, f"the tree is invalid: {error}") from error

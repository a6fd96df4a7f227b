"""Save and load trees of arrays."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from tensorkeep.dtypes import Array
from tensorkeep.errors import InvalidTypeError
from tensorkeep.executor import Executor
from tensorkeep.formats import WriteOptions
from tensorkeep.formats.reader import damage
from tensorkeep.formats.registry import format_for_target, open_reader
from tensorkeep.formats.storage import PathLike, storage_for
from tensorkeep.formats.views import MemoryReader
from tensorkeep.runtime.variable import Variable, VariableSaveable
from tensorkeep.saver.transfer import copy
from tensorkeep.tree import flatten, flatten_values, unflatten


def save(
    path: PathLike,
    tree: object,
    *,
    format: str | None = None,
    overwrite: bool = False,
    metadata: Mapping[Any, Any] | None = None,
    compression: str | None = None,
) -> None:
    """Store a tree durably and atomically: a failure leaves `path` as it was.

    The tree is made of dicts, lists, tuples and named tuples. Its leaves are NumPy arrays and
    scalars, variables (which load as arrays), numbers, text, bytes and None, and a leaf's key is
    its path joined with "/". `metadata` is a dict of the same, without arrays. Without `format`,
    the ending of `path` decides. `compression` is None or "zstd".
    """
    storage, target = storage_for(path)
    chosen = format_for_target(target, format)
    if metadata is not None and not isinstance(metadata, Mapping):
        kind = type(metadata).__name__
        raise InvalidTypeError(f"{target}: metadata must be a dict, not {kind}.", path=target)
    skeleton, arrays = flatten(tree, where=f"{target}: these leaves", as_array=_value_of)
    notes = flatten_values(dict(metadata), where=f"{target}: this metadata") if metadata else None
    options = WriteOptions(overwrite=overwrite, compression=compression)
    copy(MemoryReader(arrays, (skeleton,), notes), chosen, storage, target, options, Executor())


def _value_of(leaf: object) -> Array | None:
    return VariableSaveable(leaf).read() if isinstance(leaf, Variable) else None


def load(path: PathLike) -> Any:
    """Return the tree as it was saved, or {key: array} from a format that has no tree.

    Every checksum is checked, and the arrays are the caller's own.
    """
    with closing(open_reader(path)) as reader:
        values = reader.fill([reader.item(key) for key in reader.tensors], Executor())
    arrays = dict(zip(reader.tensors, values, strict=True))
    if not reader.index.tree:
        return arrays
    try:
        return unflatten(reader.index.tree[0], arrays)
    except ValueError as error:
        raise damage(reader.path, f"the tree is invalid: {error}") from error

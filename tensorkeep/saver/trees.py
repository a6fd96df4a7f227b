"""Save and load trees of arrays."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

from tensorkeep.errors import CorruptCheckpointError, InvalidArgumentError, InvalidTypeError
from tensorkeep.executor import Executor
from tensorkeep.formats import Reader
from tensorkeep.formats.finding import open_reader
from tensorkeep.formats.reader import damage
from tensorkeep.formats.storage import PathLike, StorageOptions
from tensorkeep.saver.live_view import View
from tensorkeep.saver.opened import read_graph
from tensorkeep.saver.transfer import Target, announce, copy, write_options
from tensorkeep.tensors import GRAPH_KEY
from tensorkeep.tree import flat_dict, flatten_values, other_leaves, unflatten

if TYPE_CHECKING:
    from tensorkeep.saver.rule_sources import Rules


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

    The tree is made of dicts, lists, tuples, named tuples and JAX pytrees. Its leaves are arrays,
    variables, numbers, text, bytes and None, and a leaf's key is its path joined with "/". A model
    or an optimizer, alone or in the tree, has the keys that its own framework would give it.

    `metadata` is a dict without arrays. Without `format`, the ending of `path` decides.
    `compression` is None or "zstd". safetensors is cut into shards of `max_shard_size`, in bytes or
    as text such as "5GB".
    """
    options = write_options(overwrite, compression, max_shard_size)
    target = Target.at(path, format, options, storage_options)
    copy(reader_of(tree, metadata, target.path, format=target.format.name), target, Executor())
    announce(target)


def reader_of(
    tree: object, metadata: Mapping[Any, Any] | None, where: str, *, format: str | None = None
) -> Reader:
    """Return a reader that lends the tree's values. `where` begins any error.

    A Keras model has TensorFlow's keys if `format`, or else the ending of `where`, is a bundle's.
    """
    if metadata is not None and not isinstance(metadata, Mapping):
        kind = type(metadata).__name__
        raise InvalidTypeError(f"{where}: metadata must be a dict, not {kind}.", path=where)
    as_bundle = format == "tf-bundle" if format else re.search(r"\.ckpt(-\d+)?\Z", where)
    view = View(tree, where, as_objects=bool(as_bundle))
    notes = flatten_values(dict(metadata), where=f"{where}: this metadata") if metadata else None
    reader = view.reader(notes)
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


def load(
    path: PathLike,
    *,
    like: object = None,
    rules: Rules | None = None,
    partial: bool = False,
    infer: bool = False,
    storage_options: StorageOptions = None,
) -> Any:
    """Return the tree as it was saved, or {key: array} from a flat format.

    With `like`, a tree of NumPy, torch or JAX arrays (or of `jax.ShapeDtypeStruct`), the result is
    a new tree with its containers, array types, devices and shardings. `rules`, `partial` and
    `infer` are then as for `restore`.

    Every checksum is checked, and the arrays are the caller's own.
    """
    if like is None and (rules is not None or partial or infer):
        raise InvalidArgumentError("rules, partial and infer are about a tree to fit: add like=.")
    with closing(open_reader(path, storage_options)) as reader:
        if like is not None:
            from tensorkeep.saver.live import load_like  # A plain load needs none of the mapper.

            return load_like(reader, like, rules=rules, partial=partial, infer=infer)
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

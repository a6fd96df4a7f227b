"""Save and load trees of arrays."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any

from tensorkeep import keras_layout
from tensorkeep.errors import CorruptCheckpointError, InvalidArgumentError, InvalidTypeError
from tensorkeep.executor import Executor, limited
from tensorkeep.formats import Index, Reader
from tensorkeep.formats.discovery.resolve import open_reader
from tensorkeep.formats.memory import MemoryReader
from tensorkeep.formats.reader import damage
from tensorkeep.formats.storage import PathLike, StorageOptions
from tensorkeep.origin import Origin
from tensorkeep.runtime.frameworks import numpy
from tensorkeep.saveable import limits_of
from tensorkeep.saver.distributed import ranks
from tensorkeep.saver.distributed.places import Place
from tensorkeep.saver.engine.write import Target, announce, copy, write_options
from tensorkeep.saver.open import read_graph
from tensorkeep.saver.state.tree_view import TreeView
from tensorkeep.tensors import GRAPH_KEY
from tensorkeep.tree import (
    Skeleton,
    flat_dict,
    flatten,
    flatten_values,
    is_plain,
    other_leaves,
    unflatten,
)

if TYPE_CHECKING:
    from tensorkeep.saver.load_rules import Rules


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

    If the tree has tensors that are sharded over a torch.distributed or JAX job, every process must
    make this call, and writes only its own shards.
    """
    with ExitStack() as cleanup, ranks.group_of(tree) as group:
        options = write_options(overwrite, compression, max_shard_size)
        target = Target.at(path, format, options, storage_options)
        if is_plain(tree):
            reader = reader_of(tree, metadata, target.path)
            copy(reader, target, _executor_for(reader, target.storage.threads))
            announce(target)
            return
        view, index = _view_of(tree, metadata, target.path, target.format.name)
        parts = view.parts(shards=group is not None, tasks=group is None)
        away = {key: [s for s in c.residents if s.remote] for key, c in view.cells.items()}
        reader = _checked(MemoryReader(index, parts), target.path)
        if group is not None:
            sharded = [key for key, cell in view.cells.items() if cell.shards]
            ranks.save(group, cleanup, target, index, parts, sharded, view.values)
            return
        if any(away.values()):
            from tensorkeep.saver.distributed import tasks

            with limited(limits_of(each for found in away.values() for each in found)):
                tasks.save(target, Place(path, storage_options), index, parts, away)
        else:
            copy(reader, target, Executor())
        announce(target)


def _executor_for(reader: Reader, storage_threads: int) -> Executor:
    """Give thousands of tiny tensors one thread: more would only contend for the GIL."""
    count = len(reader.tensors)
    nbytes = sum([info.nbytes or 0 for info in reader.tensors.values()])
    is_tiny = count >= 1000 and nbytes <= count << 14 and not storage_threads
    return Executor(threads=1) if is_tiny else Executor()


def reader_of(
    tree: object, metadata: Mapping[Any, Any] | None, where: str, *, format: str = "native"
) -> Reader:
    """Return a reader that lends the tree's values, with keys that suit `format`.

    `where` begins any error.
    """
    if not is_plain(tree):
        view, index = _view_of(tree, metadata, where, format)
        return _checked(MemoryReader(index, view.parts()), where)
    notes = _notes(metadata, where)
    skeleton, arrays = flatten(tree, where=f"{where}: these leaves")
    tensors = {key: numpy.info_of(array.dtype, array.shape) for key, array in arrays.items()}
    index = Index(tensors, (skeleton,), notes, Origin(ties=numpy.ties_among(arrays)))
    return _checked(MemoryReader(index, {}, arrays), where)


def _notes(metadata: Mapping[Any, Any] | None, where: str) -> Skeleton:
    if metadata is not None and not isinstance(metadata, Mapping):
        kind = type(metadata).__name__
        raise InvalidTypeError(f"{where}: metadata must be a dict, not {kind}.", path=where)
    return flatten_values(dict(metadata), where=f"{where}: this metadata") if metadata else None


def _view_of(
    tree: object, metadata: Mapping[Any, Any] | None, where: str, format: str
) -> tuple[TreeView, Index]:
    notes = _notes(metadata, where)
    view = TreeView(tree, where, as_objects=format == "tf-bundle")
    # Keras 2's HDF5 layout has no room for some of an optimizer's state, nor for a second one.
    if view.has_keras_2 and format not in (
        keras_layout.PLAIN,
        keras_layout.KERAS_2,
        keras_layout.KERAS_3,
    ):
        view = TreeView(tree, where, as_objects=True)
    return view, view.index(notes)


def _checked(reader: Reader, where: str) -> Reader:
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
    `infer` are then as for `restore`, and so is a tree that is sharded over several processes.

    Every checksum is checked, and the arrays are the caller's own.
    """
    if like is None and (rules is not None or partial or infer):
        raise InvalidArgumentError("rules, partial and infer are about a tree to fit: add like=.")
    if like is not None:
        from tensorkeep.saver.restore import load_like

        return load_like(path, like, rules, partial, infer, storage_options)
    with closing(open_reader(path, storage_options)) as reader:
        arrays = reader.load(_executor_for(reader, reader.threads))
    if not reader.index.tree:
        return arrays
    try:
        skeleton = reader.index.tree[0]
        return unflatten(
            flat_dict(arrays, other_leaves(skeleton)) if reader.flat else skeleton, arrays
        )
    except ValueError as error:
        raise damage(reader.path, f"the tree is invalid: {error}") from error

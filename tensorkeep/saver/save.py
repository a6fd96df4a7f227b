"""Save a tree of arrays, variables and models."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tensorkeep.formats.storage import PathLike, StorageOptions
from tensorkeep.saver.distributed.ranks import group_of
from tensorkeep.saver.engine.write import Target, write
from tensorkeep.saver.state.prepare import prepare


def save(
    path: PathLike,
    tree: object,
    *,
    format: str | None = None,
    overwrite: bool = False,
    metadata: Mapping[Any, Any] | None = None,
    compression: str | None = None,
    max_shard_size: int | str | None = None,
    base: PathLike | None = None,
    group: object = None,
    storage_options: StorageOptions = None,
) -> None:
    """Store a tree durably and atomically: a failure leaves `path` as it was.

    The tree is made of dicts, lists, tuples, named tuples and JAX pytrees. Its leaves are arrays,
    variables, numbers, text, bytes and None, and a leaf's key is its path joined with "/". A model
    or an optimizer, alone or in the tree, has the keys that its own framework would give it.

    `metadata` is a dict without arrays. Without `format`, the ending of `path` decides.
    `compression` is None, "zstd" or "blosc", which suits weights best. safetensors is cut into
    shards of `max_shard_size`, in bytes or as text such as "5GB".

    With `base`, an earlier native checkpoint, only the chunks that differ from its are written. The
    others are hard links, or copies that an object store makes, so either can be deleted alone.

    If the tree has a `PerRank`, or tensors that are sharded over a torch.distributed or JAX job,
    every process must make this call, and writes only its own shards. With `group` (a torch process
    group, or "world") its processes do, whatever the tree has. The checkpoint has all their keys.
    """
    writers = group_of(tree, group)
    with writers.processes:
        target = Target.at(path, format, storage_options, overwrite, compression, max_shard_size)
        target = target.based_on(base, storage_options)
        write(prepare(tree, metadata, target.path, target.format, writers), target, group=writers)

"""Open what is left of a checkpoint that has lost some of the shards under its JSON index."""

from __future__ import annotations

import os
from contextlib import ExitStack, closing, suppress
from dataclasses import replace

from tensorkeep.errors import CheckpointError, CorruptCheckpointError
from tensorkeep.formats import Index, Reader
from tensorkeep.formats.discovery.resolve import open_reader
from tensorkeep.formats.reader import damage
from tensorkeep.formats.registry import formats_at
from tensorkeep.formats.singlefile import shards
from tensorkeep.formats.singlefile.seal import SealedReader
from tensorkeep.formats.storage import PathLike, Storage, StorageOptions, storage_for
from tensorkeep.saver.analysis.lockstep import LockstepReader


def open_remains(
    path: PathLike, options: StorageOptions, stack: ExitStack
) -> tuple[Reader, list[CorruptCheckpointError]]:
    """Return a reader that `stack` closes, and an error with the keys of each shard that is lost.

    Any other damage that keeps the checkpoint from opening is raised.
    """
    try:
        return stack.enter_context(closing(open_reader(path, options))), []
    except CorruptCheckpointError as error:
        failure = error
    storage, text = storage_for(path, options)
    if (listed := _index_naming(storage, text, failure.path)) is None:
        raise failure
    found, lost = list[Reader](), []
    for shard in listed.paths():
        problem = "this shard is missing"
        try:
            if storage.kind(shard) == "file":
                if formats := formats_at(storage, shard):
                    found.append(stack.enter_context(closing(formats[0][0].open(storage, shard))))
                    continue
                problem = "this shard is of no known format, so it is cut short or damaged"
        except CorruptCheckpointError as error:
            problem = error.problem
        keys = [k for k, names in listed.files_of.items() if shard in map(listed.path_of, names)]
        lost.append(damage(shard, failure.problem if shard == failure.path else problem, keys))
    inputs = {key: [(shard, key)] for shard in found for key in shard.tensors}
    saves = {
        r.seal.shard and r.seal.shard.save if isinstance(r, SealedReader) else None for r in found
    }
    if not lost or len(saves) > 1 or len(inputs) < sum(len(shard.tensors) for shard in found):
        raise failure  # They are a mixture of saves, which must not pass for one.
    tensors = {key: shard.tensors[key] for key, ((shard, _),) in inputs.items()}
    index = replace(found[0].index, tensors=tensors, tree=()) if found else Index({})
    reader = LockstepReader(found[0].format if found else "unknown", listed.path, index, inputs)
    reader.checksummed = all(shard.checksummed for shard in found)
    return reader, lost


def _index_naming(storage: Storage, path: str, shard: str | None) -> shards.ShardIndex | None:
    """Return the one index that `path` can mean and that names `shard`."""
    files = [path, f"{path}.index.json"]
    if storage.kind(path) == "directory":
        files = [os.path.join(path, name) for name in storage.names(path)]
    found = []
    for file in files:
        with suppress(CheckpointError):
            if file.endswith(shards.INDEX_ENDINGS) and storage.kind(file) == "file":
                found.append(shards.read_index(storage, file))
    found = [listed for listed in found if shard in listed.paths()]
    return found[0] if len(found) == 1 else None

"""Choose among the loose files of a directory: a Hugging Face model, or a single checkpoint."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress

from tensorkeep.errors import CheckpointError
from tensorkeep.formats.discovery import fragments
from tensorkeep.formats.reader import damage
from tensorkeep.formats.registry import format_of_ending, formats_at
from tensorkeep.formats.singlefile import shards
from tensorkeep.formats.storage import Storage

#: The same weights in several formats, in the order in which Hugging Face's libraries take them.
_MODEL_FILES = (
    *("model.safetensors", "diffusion_pytorch_model.safetensors", "adapter_model.safetensors"),
    *("pytorch_model.bin", "diffusion_pytorch_model.bin", "adapter_model.bin", "tf_model.h5"),
)
_CONFIG_FILES = ("config.json", "adapter_config.json")
#: Beyond this many files, only those with a checkpoint's ending are looked into.
_MAX_PROBES = 200


def candidates(storage: Storage, directory: str) -> list[str]:
    """Return the paths that `directory` could mean. A damaged one counts, lest another be taken."""
    names = [name for name in storage.names(directory) if not name.startswith(".")]
    if any(name in names for name in _CONFIG_FILES):
        for model in _MODEL_FILES:
            if found := [name for name in (model, model + ".index.json") if name in names]:
                return [os.path.join(directory, name) for name in found]
    if fragments.is_dcp(storage, directory):
        raise fragments.dcp_refusal(directory)
    found = checkpoints_among(storage, directory, names)
    has_index = any(path.endswith(shards.INDEX_ENDINGS) for path in found)
    if not has_index and (lone := [path for path in found if _is_shard(storage, path)]):
        raise damage(lone[0], "this is one shard of several, and their JSON index is missing")
    return found


def checkpoints_among(storage: Storage, directory: str, names: Iterable[str]) -> list[str]:
    """Return the checkpoints that these files of a directory make up, whole or damaged."""
    paths = [os.path.join(directory, name) for name in names]
    indexes = [path for path in paths if path.endswith(shards.INDEX_ENDINGS)]
    folded = set(indexes)
    for index in indexes:
        try:
            folded.update(shards.read_index(storage, index).paths())
        except CheckpointError:  # Opening it will say what is wrong. These are probably its shards.
            folded.update(path for path in paths if fragments.is_shard_name(storage, path))
    found = list(indexes)
    for path in (path for path in paths if path not in folded):
        expected = format_of_ending(path) is not None
        is_likely = expected or path.endswith(".index") or len(paths) <= _MAX_PROBES
        if is_likely and storage.kind(path) != "directory":
            found += _meanings(storage, path) or [path] * expected
    return list(dict.fromkeys(found))


def _meanings(storage: Storage, path: str) -> list[str]:
    try:
        return [each.path for each in formats_at(storage, path)]
    except ValueError:  # Part of a checkpoint. Opening it will say what is wrong.
        return [path]


def _is_shard(storage: Storage, path: str) -> bool:
    with suppress(ValueError):
        found = formats_at(storage, path) if fragments.is_shard_name(storage, path) else []
        return any(each.format.name != "tf-v1" for each in found)
    return False

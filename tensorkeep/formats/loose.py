"""Choose among the loose files of a directory: a Hugging Face model, or a single checkpoint."""

from __future__ import annotations

import os
import re
from contextlib import suppress

from tensorkeep.errors import CheckpointError
from tensorkeep.formats import shards
from tensorkeep.formats.files import files_of
from tensorkeep.formats.reader import damage
from tensorkeep.formats.registry import format_of_ending, formats_at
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
    paths = [os.path.join(directory, name) for name in names]
    indexes = [path for path in paths if path.endswith(shards.INDEX_ENDINGS)]
    folded = set(indexes)
    for index in indexes:
        with suppress(CheckpointError):
            folded.update(files_of(storage, index))
    found = list(indexes)
    for path in (path for path in paths if path not in folded):
        expected = format_of_ending(path) is not None
        if (expected or len(paths) <= _MAX_PROBES) and storage.kind(path) != "directory":
            found += _meanings(storage, path) or [path] * expected
    return list(dict.fromkeys(found))


def _meanings(storage: Storage, path: str) -> list[str]:
    try:
        found = formats_at(storage, path)
    except ValueError:  # Part of a checkpoint. Opening it will say what is wrong.
        return [path]
    for format, where in found:
        count = re.search(r"-\d+-of-0*(\d+)\b[^/]*\Z|_\d{5}\.weights\.h5\Z", where)
        if count and count[1] != "1" and where == path and format.name != "tf-v1":
            raise damage(path, "this is one shard of several, and their JSON index is missing")
    return [where for _, where in found]

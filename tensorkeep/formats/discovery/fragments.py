"""Tell when a file is only a piece of a checkpoint: one of its shards, or one rank's part."""

from __future__ import annotations

import os
import re
from contextlib import suppress

from tensorkeep.errors import CheckpointError
from tensorkeep.formats import Reader, Storage
from tensorkeep.formats.singlefile import shards
from tensorkeep.formats.singlefile.seal import SealedReader
from tensorkeep.formats.storage import paths

#: These formats gather their own parts.
ALWAYS_WHOLE = ("native", "tf-v1", "orbax", "saved-model", "torch-dcp", "gguf")
#: Numbers that can only be a rank's, as DeepSpeed, Megatron, Llama's releases and verl write them.
_LATER_RANK = re.compile(
    r"(?<![a-z])(?:[mptde]p_rank_|consolidated\.)0*[1-9]|world_size_0*(?!1_)[1-9]\d*_rank_"
)
#: This may also be a LoRA's rank or a part of a story, so it counts only in a row of neighbours.
_NUMBER = re.compile(
    r"(?i)(?:(?<![a-z])(?:rank|shard|part|proc|process|worker|[tp]p|consolidated)[-_.]?"
    r"|-model_(?=\d+-model_states))(\d{1,9})(?:_(\d{3}))?"
)
#: Folders called so hold separate jobs more often than ranks.
_JOB = re.compile(r"(?i)part|proc|worker")
_KERAS_SHARD = re.compile(r"(?s)(.*_)(\d{5})(\.weights\.h5)")
_MAX_INDEXES = 8


def is_shard_name(storage: Storage, path: str) -> bool:
    """Tell whether a name is that of one shard of several, by Hugging Face's or Keras's habit."""
    if match := _KERAS_SHARD.fullmatch(path):  # Unlike epochs and steps, shards count up from 0.
        earlier = {0, max(int(match[2]) - 1, 0)}
        return all(storage.kind(f"{match[1]}{number:05d}{match[3]}") for number in earlier)
    return shards.count_in_name(path) > 1


def notices(storage: Storage, reader: Reader) -> list[str]:
    """Return a notice if what was opened on its own is a piece of something larger."""
    path = reader.path
    if path.endswith(shards.INDEX_ENDINGS) or reader.format in ALWAYS_WHOLE:
        return []
    shard = reader.seal.shard if isinstance(reader, SealedReader) else None
    with suppress(CheckpointError):  # A folder need not be listable.
        if storage.kind(path) == "file" and (index := _index_of(storage, path)):
            return [f"{path!r} is only one shard of several. For all of them, open {index!r}."]
    with suppress(CheckpointError):
        if shard.count > 1 if shard else is_shard_name(storage, path):
            return [f"{path!r} is only one shard of several. For all of them, open their index."]
    if _is_one_rank(storage, path):
        return [
            f"{path!r} is, by its name, only one rank's part of a checkpoint, so its tensors may "
            "be slices. Merge the parts with the program that wrote them."
        ]
    return []


def _index_of(storage: Storage, path: str) -> str | None:
    """Return the index beside `path` that names it among other shards."""
    folder = os.path.dirname(path)
    names = [n for n in storage.names(folder or os.curdir) if n.endswith(shards.INDEX_ENDINGS)]
    for index in (storage.join(folder, name) for name in names[:_MAX_INDEXES]):
        with suppress(CheckpointError):
            if path in (named := shards.read_index(storage, index).paths()) and len(named) > 1:
                return index
    return None


def _is_one_rank(storage: Storage, path: str) -> bool:
    """Tell whether a file's name, or its folder's (mp_rank_00), marks it as one rank's part."""
    own = paths.trimmed(storage.absolute(path))
    for place in (own, os.path.dirname(own)):
        folder, name = os.path.split(place)
        if _LATER_RANK.search(name):
            return True
        for match in _NUMBER.finditer(name):
            if place != own and _JOB.match(match[0]):
                continue
            for group in (1, 2) if match[2] else (1,):
                with suppress(CheckpointError):
                    if _has_neighbours(storage, folder, match, group):
                        return True
    return False


def _has_neighbours(storage: Storage, folder: str, match: re.Match[str], group: int) -> bool:
    """Tell whether the same name is there with the first two numbers. Only shards begin at 1."""
    before, after = match.string[: match.start(group)], match.string[match.end(group) :]

    def exists(number: int) -> bool:
        spellings = {str(number), str(number).zfill(len(match[group]))}
        paths = (storage.join(folder, before + digits + after) for digits in spellings)
        return any(storage.kind(path) or storage.kind(f"{path}.index") for path in paths)

    return exists(1) and (exists(0) or (match[0].lower().startswith("shard") and exists(2)))

"""Find the parts of a split GGUF model. Each is a GGUF file, and the first has the metadata."""

from __future__ import annotations

import re
from collections import Counter

from tensorkeep.errors import CorruptCheckpointError
from tensorkeep.formats import Storage, diagnosis
from tensorkeep.formats.gguf.header import GGUFHeader, read_header
from tensorkeep.formats.reader import damage
from tensorkeep.formats.singlefile.sources import PinnedFile

#: A part's number from 0, the number of parts, and the number of tensors in them all.
SPLIT_KEYS = _NUMBER, _COUNT, _TENSOR_COUNT = ("split.no", "split.count", "split.tensors.count")
_PART_NAME = re.compile(r"(?s)(.*-)(\d{5})(-of-(\d{5})[^/]*)")
_MIXED = "so these files are a mixture of two models"


def first_part(storage: Storage, path: str) -> str:
    """Return the path that stands for the whole model, so that its parts are one checkpoint."""
    name = _PART_NAME.fullmatch(path)
    if name is None or int(name[2]) == 1:
        return path
    paths = _paths(read_header(PinnedFile.open(storage, path)))
    return paths[0] if storage.kind(paths[0]) == "file" else path


def read_parts(file: PinnedFile) -> list[GGUFHeader]:
    """Return the headers of all the parts, given any one, having checked that they make a whole."""
    given = read_header(file)
    if len(paths := _paths(given)) == 1:
        return [given]
    parts = [given if path == file.path else _read_part(file.storage, path) for path in paths]
    total = given.pairs.get(_TENSOR_COUNT)
    for number, part in enumerate(parts):
        if [part.pairs.get(key) for key in SPLIT_KEYS] != [number, len(parts), total]:
            problem = f"it is not part {number + 1} of the model that {file.path} belongs to"
            raise damage(part.file.path, f"{problem}, {_MIXED}")
    keys = Counter(key for part in parts for key in part.tensors)
    if repeated := [key for key, count in keys.items() if count > 1]:
        raise damage(file.path, f"several of its parts hold one tensor, {_MIXED}", repeated)
    if len(keys) != total:
        raise damage(file.path, f"its parts hold {len(keys)} tensors of {total!r:.20}, {_MIXED}")
    return parts


def _paths(header: GGUFHeader) -> list[str]:
    path, number, count = header.file.path, header.pairs.get(_NUMBER), header.pairs.get(_COUNT, 0)
    if count in (0, 1):  # Merging the parts leaves a count of 0.
        return [path]
    if type(number) is not int or type(count) is not int or not 0 <= number < count:
        raise damage(path, f"its {_NUMBER} and {_COUNT} are malformed")
    name = _PART_NAME.fullmatch(path)
    if name is None or (int(name[2]), int(name[4])) != (number + 1, count):
        problem = f"it is part {number + 1} of {count}, and its name does not say so"
        raise CorruptCheckpointError(
            f"{path}: {problem}. Put all the parts in one folder, with names like "
            f"model-{number + 1:05d}-of-{count:05d}.gguf.",
            path=path,
            problem=problem,
        )
    return [f"{name[1]}{each + 1:05d}{name[3]}" for each in range(count)]


def _read_part(storage: Storage, path: str) -> GGUFHeader:
    if storage.kind(path) != "file":
        raise diagnosis.missing(storage, path, "this part of a split model is missing")
    if problem := diagnosis.stand_in(storage, path):
        raise problem
    return read_header(PinnedFile.open(storage, path))

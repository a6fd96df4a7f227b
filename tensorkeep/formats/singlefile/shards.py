"""Checkpoints that are several files under a JSON index, as Hugging Face and Keras 3 write them.

{"metadata": {...}, "weight_map": {key: file}}       safetensors and torch
{"metadata": {...}, "weight_map": {group: [files]}}  Keras 3
"""

from __future__ import annotations

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tensorkeep.dtypes import Array
from tensorkeep.errors import CorruptCheckpointError, UnsupportedFormatError
from tensorkeep.executor import Task
from tensorkeep.formats import Index, Storage
from tensorkeep.formats.reader import Extent, Reader, ReadItem, damage
from tensorkeep.formats.singlefile.seal import SealedReader
from tensorkeep.formats.singlefile.sources import PinnedFile
from tensorkeep.formats.storage.paths import join
from tensorkeep.regions import Region
from tensorkeep.skeletons import flat_dict, other_leaves
from tensorkeep.text import counted, decode_edited, natural_order

INDEX_SUFFIX = ".index.json"
INDEX_ENDINGS = (INDEX_SUFFIX, ".weights.json")
#: In the metadata of an index that we wrote.
SAVE_ID = "tensorkeep_save"

_MIXED = "so these files are a mixture of two saves"


@dataclass(frozen=True, slots=True)
class ShardIndex:
    path: str
    files_of: Mapping[str, Sequence[str]]
    save: object

    def paths(self) -> list[str]:
        names = {name for found in self.files_of.values() for name in found}
        return [self.path_of(name) for name in sorted(names, key=natural_order)]

    def path_of(self, name: str) -> str:
        return join(os.path.dirname(self.path), name)


def is_index(path: str, head: bytes) -> bool:
    named = path.endswith(INDEX_ENDINGS)
    pattern = r"\s*[\[{]" if named else r'(?s)\s*\{\s*(?=").*"weight_map"'
    return re.match(pattern, decode_edited(head, "replace")) is not None


def read_index(storage: Storage, path: str) -> ShardIndex:
    data = PinnedFile.open(storage, path).read_small("index")
    try:
        document = json.loads(data)
        files_of = {k: v if isinstance(v, list) else [v] for k, v in document["weight_map"].items()}
        names = {name for found in files_of.values() for name in found}
        # Only the text is judged: a Hugging Face cache is all symbolic links to another folder.
        outside = [name for name in names if leads_outside(name, path)]
        save = (document.get("metadata") or {}).get(SAVE_ID)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        problem = f"this index of shards is cut short or malformed ({error!r:.100})"
        raise damage(path, problem) from error
    if not names:
        raise damage(path, "this index names no shards")
    if outside:
        raise UnsupportedFormatError(
            f"it names the shard {min(outside)!r}, which is outside its folder and was not read. "
            "Put the shards beside the index, and name them so in it."
        ).at(path)
    return ShardIndex(path, files_of, save)


def count_in_name(path: str) -> int:
    """Return the N of a name such as model-00001-of-0000N.bin, and 0 for fold-1-of-5.bin."""
    name = os.path.basename(path)
    counts = re.findall(r"(?:[-_]0\d\d+|(?:model|shard)-\d+)-of-0*(\d{1,9})\b", name)
    return int(counts[-1]) if counts else 0


def leads_outside(name: str, index: str) -> bool:
    # A shard that is named after its index may have whatever characters the index's name has.
    stem = os.path.basename(index).removesuffix(INDEX_SUFFIX).removesuffix(".safetensors")
    if name.startswith(f"{stem}-"):
        name = name.removeprefix(stem)
    return re.search(r"\A(/|\w+:|\Z)|(\A|/)\.\.(/|\Z)|[\\\0]|::", name) is not None


def open_sharded(
    listed: ShardIndex, open_shard: Callable[[str], Reader], *, allow_missing: bool = False
) -> Reader:
    """Open the shards under an index as one checkpoint, having checked that they are of one save.

    With `allow_missing`, a shard that cannot be opened is left out and noted in `lost_shards`.
    """
    shards, lost = dict[str, Reader](), []
    for path in listed.paths():
        try:
            shards[path] = open_shard(path)
        except CorruptCheckpointError as error:
            if not allow_missing:
                raise
            keys = [k for k, names in listed.files_of.items() if path in map(listed.path_of, names)]
            lost.append(damage(path, error.problem, keys))
    _check_one_save(listed, shards)
    found, holders = list(shards.values()), _holders(listed, shards)
    if lost:
        tensors = {key: holder.tensors[key] for key, holder in holders.items()}
        index = replace(found[0].index, tensors=tensors, tree=()) if found else Index({})
    else:
        index = _joined(listed.path, found, holders)
    reader = ShardedReader(listed.path, index, found, holders)
    reader.lost_shards = lost
    if not lost and (count := max(map(count_in_name, shards))) > len(shards):
        reader.notices = [
            *reader.notices,
            f"{listed.path!r} names {counted(len(shards), 'shard')}, whose own names say that "
            f"there are {count}. The others were not read: get the whole index.",
        ]
    return reader


def _joined(path: str, shards: Sequence[Reader], holders: Mapping[str, Reader]) -> Index:
    """Return the index of the whole checkpoint."""
    first = shards[0]
    tensors = {key: holder.tensors[key] for key, holder in holders.items()}
    if isinstance(first, SealedReader) and (shard := first.seal.shard):
        if set(shard.keys) != set(tensors):
            raise damage(path, "its shards do not hold the tensors that were saved")
        return replace(first.seal.index, tensors={key: tensors[key] for key in shard.keys})
    origins = [each.index.origin for each in shards]
    attributes: dict[str, dict[str, object]] = defaultdict(dict)
    for origin in origins:
        for group, found in origin.attributes.items():
            attributes[group].update(found)
    origin = replace(
        next((each for each in origins if each.framework), origins[0]),
        order=tuple(dict.fromkeys(key for each in origins for key in each.order)),
        layer_names={k: name for each in origins for k, name in each.layer_names.items()},
        ties=tuple(tie for each in origins for tie in each.ties),
        attributes=dict(attributes),
    )
    skeletons = (skeleton for each in shards for skeleton in each.index.tree)
    others = {key: leaf for each in skeletons for key, leaf in other_leaves(each).items()}
    skeleton = (flat_dict(tensors, others),) if others else ()
    return Index(tensors, skeleton, first.index.metadata, origin)


class ShardedReader(Reader):
    """Passes each request to the shard that holds its key, or has it under one in `own_keys`."""

    flat = True

    def __init__(
        self,
        path: str,
        index: Index,
        shards: Sequence[Reader],
        holders: Mapping[str, Reader],
        own_keys: Mapping[str, str] | None = None,
    ) -> None:
        # A Keras shard that holds no layer looks like plain HDF5.
        formats = sorted((shard.format for shard in shards), key="hdf5".__eq__)
        super().__init__(formats[0] if formats else "unknown", path, index)
        self._shards, self._holders = shards, holders
        self._own_keys = own_keys or {}
        self.checksummed = all(shard.checksummed for shard in shards)
        self.notices = [notice for shard in shards for notice in shard.notices]
        self.stored_paths = [
            path,
            *(file for shard in shards for file in shard.stored_paths or [shard.path]),
        ]

    def _own(self, key: str) -> str:
        return self._own_keys.get(key, key)

    def read_tasks(self, items: Sequence[ReadItem]) -> Iterable[Task]:
        shares = defaultdict(list)
        for item in items:
            shares[self._holders[item.key]].append(
                replace(item, key=self._own(item.key)) if self._own_keys else item
            )
        return (task for shard, share in shares.items() for task in shard.read_tasks(share))

    def check_tasks(self) -> Iterable[Task]:
        return (task for shard in self._shards for task in shard.check_tasks())

    def check_size(self, key: str, region: Region) -> None:
        self._holders[key].check_size(self._own(key), region)

    def stored_extent(self, key: str) -> Extent | None:
        return self._holders[key].stored_extent(self._own(key))

    def is_sequential(self, key: str) -> bool:
        return self._holders[key].is_sequential(self._own(key))

    def held_bytes(self, key: str) -> int:
        return self._holders[key].held_bytes(self._own(key))

    def nbytes(self, key: str) -> int:
        return self._holders[key].nbytes(self._own(key))

    def stream(self, key: str, regions: Sequence[Region]) -> Iterator[Array]:
        return self._holders[key].stream(self._own(key), regions)

    def close(self) -> None:
        for shard in self._shards:
            shard.close()


def _check_one_save(listed: ShardIndex, shards: Mapping[str, Reader]) -> None:
    found = {p: r.seal.shard if isinstance(r, SealedReader) else None for p, r in shards.items()}
    save = listed.save or next((each.save for each in found.values() if each), None)
    count = len(listed.paths())
    for path, shard in found.items():
        if (shard and shard.save) != save:
            name = os.path.basename(listed.path)
            raise damage(path, f"it was not saved together with {name}, {_MIXED}")
        if shard and shard.count != count:
            raise damage(listed.path, f"it names {count} shards of {shard.count}")


def _holders(listed: ShardIndex, shards: Mapping[str, Reader]) -> dict[str, Reader]:
    """Return each key's shard. As for the frameworks, a key that the index omits still counts."""
    having = defaultdict(list)
    for path, shard in shards.items():
        for key in shard.tensors:
            having[key].append(path)
    # Besides tensors, an index can name Keras's groups and torch's other leaves.
    known = {
        path: {
            *shard.tensors,
            *shard.index.origin.attributes,
            *(key for skeleton in shard.index.tree for key in other_leaves(skeleton)),
        }
        for path, shard in shards.items()
    }
    for key, names in listed.files_of.items():
        for path in map(listed.path_of, names):
            if path in known and known[path].isdisjoint([key, key.strip("/")]):
                problem = f"{os.path.basename(listed.path)} lists a key that it lacks, {_MIXED}"
                raise damage(path, problem, [key])
    for key, paths in having.items():
        if len(paths) > 1:
            paths[:] = map(listed.path_of, listed.files_of.get(key, ()))
            if len(paths) != 1 or key not in getattr(shards.get(paths[0]), "tensors", ()):
                raise damage(listed.path, f"several of its shards hold one key, {_MIXED}", [key])
    return {key: shards[paths[0]] for key, paths in having.items()}

"""Open each checkpoint beneath a folder, and join them under their paths in it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace

from tensorkeep.errors import CheckpointNotFoundError, UnsupportedFormatError
from tensorkeep.formats import Index, Origin, Reader, Storage
from tensorkeep.formats.discovery import listing, resolve
from tensorkeep.formats.singlefile import shards
from tensorkeep.formats.singlefile.nested import NestedStorage
from tensorkeep.formats.singlefile.sources import PinnedFile
from tensorkeep.formats.singlefile.zips import Archive
from tensorkeep.formats.storage import paths
from tensorkeep.skeletons import flat_dict, rekeyed


def open_zip(format: str, file: PinnedFile) -> Reader:
    archive = Archive.open(file)
    members = {
        paths.join(file.path, name.lstrip("/")): member
        for name, member in archive.members.items()
        if not name.startswith("__MACOSX/")
    }
    reader = open_folder(format, NestedStorage(members), file.path, file.path)
    reader.checksummed, reader.notices = True, [*archive.notices(), *reader.notices]
    reader.stored_paths = ()
    return reader


def open_folder(format: str, storage: Storage, folder: str, path: str) -> Reader:
    found = listing.contents_of(storage, folder)
    for failure in found.failures.values():
        raise failure
    if not found.checkpoints:
        raise CheckpointNotFoundError("it holds no checkpoint. Check the path.").at(path)
    members = {}
    for each in found.checkpoints:
        name = each.removeprefix(folder).strip("/").removesuffix(shards.INDEX_SUFFIX)
        members[name or os.curdir] = resolve.find(storage, each).open()
    keys = {
        name: {key: f"{name}/{key}" if key else name for key in member.tensors}
        for name, member in members.items()
    }
    holders = {new: members[name] for name in keys for new in keys[name].values()}
    if len(holders) < sum(map(len, keys.values())):
        raise UnsupportedFormatError(
            "two of its checkpoints would share a key. Open them one at a time."
        ).at(path)
    own_keys = {new: key for moves in keys.values() for key, new in moves.items()}
    tensors = {key: holder.tensors[own_keys[key]] for key, holder in holders.items()}
    trees = [[name, rekeyed(_skeleton(member), keys[name])] for name, member in members.items()]
    index = Index(tensors, ({"dict": trees},), None, _joined(members, keys))
    reader = shards.ShardedReader(path, index, list(members.values()), holders, own_keys)
    reader.format, reader.flat = format, False
    return reader


def _skeleton(member: Reader) -> object:
    """Return the tree that loading the member alone would give."""
    if member.index.tree and not member.flat:
        return member.index.tree[0]
    return flat_dict(member.tensors, member.index.other_leaves())


def _joined(members: Mapping[str, Reader], keys: Mapping[str, Mapping[str, str]]) -> Origin:
    """Join what the members' origins say of single tensors, and of their framework if it is one."""
    parts = [each.index.origin.rekeyed(keys[name]) for name, each in members.items()]
    frameworks = {each.framework for each in parts} - {None}
    return Origin(
        framework=frameworks.pop() if len(frameworks) == 1 else None,
        order=tuple(key for each in parts for key in each.order),
        ties=tuple(tie for each in parts for tie in each.ties),
        transient=tuple(key for each in parts for key in each.transient),
        trained={key: found for each in parts for key, found in each.trained.items()},
        quantized={key: how for each in parts for key, how in each.quantized.items()},
        altered={key: how for each in parts for key, how in each.altered.items()},
        uses={
            key: replace(use, layer=use.layer * len(parts) + number)
            for number, each in enumerate(parts)
            for key, use in each.uses.items()
        },
    )

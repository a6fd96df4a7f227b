"""The directory of a native checkpoint: which files are ours, and when they may be deleted.

Each save fills a data folder of its own and holds a lock on it until it has committed or failed.
A folder that nobody locks and the manifest does not name can therefore never be needed again.

Where there are no locks, the staged manifest stands for one. It is a folder's first file and leaves
only once the commit is over, after which nothing can make the manifest name that folder again.
At a URL it is also taken from a folder whose files are all stale, and no save commits without it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from typing import NamedTuple

from tensorkeep.errors import (
    CheckpointError,
    CheckpointExistsError,
    CorruptCheckpointError,
    StorageError,
)
from tensorkeep.formats.native import manifest
from tensorkeep.formats.native.arrays import METADATA_FILE
from tensorkeep.formats.native.manifest import ARRAY_NAME, FOLDER_NAME
from tensorkeep.formats.storage import paths
from tensorkeep.formats.storage.base import Storage, is_staging_name
from tensorkeep.formats.writer import already_exists
from tensorkeep.text import quoted

MANIFEST = "tensorkeep.json"
#: tensorstore stages a chunk under the suffix .__lock.
_ARRAY_FILE = re.compile(r"zarr\.json|c(\.\d+)*(\.__lock)?")

#: The folders of this process's failed saves, which a lost connection kept it from deleting.
failed_saves: set[str] = set()


def manifest_path(path: str) -> str:
    return paths.join(path, MANIFEST)


def data_folders(storage: Storage, path: str) -> list[str]:
    return [name for name in storage.names(path) if FOLDER_NAME.fullmatch(name)]


def has_manifest(storage: Storage, path: str) -> bool:
    """Tell whether `path` has a manifest, whole or damaged, and not just a file of that name."""
    file = manifest_path(path)
    return storage.kind(file) == "file" and (
        storage.read(file, len(manifest.MAGIC)) == manifest.MAGIC
        or bool(data_folders(storage, path))
    )


def live_folder(storage: Storage, path: str) -> str | None:
    """Return the folder that the manifest names, or None if there is no manifest."""
    file = manifest_path(path)
    return None if storage.kind(file) is None else manifest.folder_of(storage, file)


def check_target(storage: Storage, path: str, *, overwrite: bool) -> None:
    """Refuse a target that is neither vacant nor a checkpoint that may be replaced."""
    with storage.remembering():
        taken = has_manifest(storage, path)
        obstacle = None if taken else _obstacle(storage, path, overwrite=overwrite)
    # Ask afresh: what looks like an obstacle may be a save that has committed meanwhile.
    if obstacle and not (taken := has_manifest(storage, path)):
        raise CheckpointExistsError(f"{obstacle}").at(path)
    if taken and not overwrite:
        raise already_exists(path)


def _obstacle(storage: Storage, path: str, *, overwrite: bool) -> str | None:
    """Say why a path that has no manifest cannot take a checkpoint, if it cannot."""
    names = storage.names(path)
    if storage.kind(path) in ("file", "other"):
        problem = "this is a file, and a native checkpoint is a directory"
    elif foreign := [name for name in names if not _is_ours(name)]:
        problem = f"this directory is not a native checkpoint, and holds {quoted(foreign, 3)}"
    elif not overwrite and any(_was_committed(storage, path, name) for name in names):
        return (
            f"a checkpoint's data is there, though its {MANIFEST} is missing. Put that back, "
            "choose another path, or discard the data with overwrite=True (--overwrite)."
        )
    else:
        return None
    return (
        f"{problem}. Nothing was changed, since overwriting replaces only a checkpoint of the same "
        "format. Choose a new path or an empty directory."
    )


def _is_ours(name: str) -> bool:
    """Tell whether a name is a data folder, or a manifest that is staged beside its place."""
    return FOLDER_NAME.fullmatch(name) is not None or is_staging_name(name, MANIFEST)


def spread_permissions(storage: Storage, path: str, name: str) -> None:
    """Give the arrays in a new data folder its permissions, and their files the manifest's."""
    folder = storage.join(path, name)
    for array in filter(ARRAY_NAME.fullmatch, storage.names(folder)):
        inner = storage.join(folder, array)
        storage.copy_permissions(folder, inner)
        for file in storage.names(inner):
            storage.copy_permissions(manifest_path(path), storage.join(inner, file))


def clear_unfinished(storage: Storage, path: str) -> None:
    """Delete a directory that holds nothing but what killed first saves left."""
    names = [] if storage.kind(manifest_path(path)) else data_folders(storage, path)
    if names and not any(_was_committed(storage, path, name) for name in names):
        sweep(storage, path)
        storage.remove_if_empty(path)


def _was_committed(storage: Storage, path: str, folder: str) -> bool:
    """Tell whether a data folder was committed: only that takes its staged manifest away."""
    names = storage.names(storage.join(path, folder))
    return any(map(ARRAY_NAME.fullmatch, names)) and MANIFEST not in names


class Data(NamedTuple):
    """The folder that a manifest names."""

    name: str | None
    #: Its files according to the manifest, where no listing could find them.
    unlisted: Sequence[str] = ()


def present_data(storage: Storage, path: str) -> Data:
    name = folder_to_replace(storage, path)
    if name and not storage.can_list(path):
        with suppress(CorruptCheckpointError):
            found = manifest.read(storage, manifest_path(path))
            files = [
                storage.join(path, found.folder, array.name, file)
                for array in (each.array for each in found.arrays.values())
                for file in (
                    METADATA_FILE,
                    *map(array.chunk_file, product(*map(range, array.grid))),
                )
            ]
            return Data(found.folder, files)
    return Data(name)


def sweep(storage: Storage, path: str, replaced: Data | None = None) -> None:
    """Delete the data that was replaced, and what killed saves left behind."""
    old, unlisted = replaced or Data(None)
    if old and unlisted:
        is_over = not storage.kind(manifest_path(storage.join(path, old)))
        storage.each(
            storage.remove, unlisted if is_over and old != live_folder(storage, path) else ()
        )
    names = storage.names(path)
    for file in (storage.join(path, name) for name in names if is_staging_name(name, MANIFEST)):
        if storage.is_stale(file):
            storage.remove(file)
    for name in filter(FOLDER_NAME.fullmatch, names):
        folder = storage.join(path, name)
        with storage.lock(folder, wait=False) as abandoned:
            idle = (
                abandoned
                or name in failed_saves
                or _was_committed(storage, path, name)
                or (name == old and not storage.names(folder))
                or _take_if_stale(storage, folder)
            )
            # In this order: a folder that is not yet idle may be committed at any moment.
            if is_unused := idle and name != live_folder(storage, path):
                delete_folder(storage, folder)
        if is_unused and abandoned:
            storage.remove_if_empty(folder)


def _take_if_stale(storage: Storage, folder: str) -> bool:
    """Keep a save that seems dead from committing, by taking its staged manifest."""
    staged = manifest_path(folder)
    if storage.is_stale(staged) and all(
        storage.each(storage.is_stale, array_files(storage, folder)[1])
    ):
        storage.remove(staged)
        return True
    return False


def array_files(storage: Storage, folder: str) -> tuple[list[str], list[str]]:
    """Return the arrays in a data folder, and those of their files that have our names."""
    children = (storage.join(folder, n) for n in storage.names(folder) if ARRAY_NAME.fullmatch(n))
    arrays = [child for child in children if not storage.is_link(child)]
    listed = zip(arrays, storage.each(storage.names, arrays), strict=True)
    return arrays, [
        storage.join(a, n) for a, names in listed for n in names if _ARRAY_FILE.fullmatch(n)
    ]


def delete_folder(storage: Storage, folder: str) -> None:
    """Delete the files that we write, by name. Anything else stays, and no link is followed."""
    if storage.is_link(folder):
        return
    arrays, files = array_files(storage, folder)
    storage.each(storage.remove, files)
    storage.each(storage.remove_if_empty, arrays)
    storage.remove(manifest_path(folder))
    storage.remove_if_empty(folder)
    failed_saves.discard(os.path.basename(folder))


def folder_to_replace(storage: Storage, path: str) -> str | None:
    """Return the folder that the manifest names, or None if it is absent or damaged."""
    try:
        return live_folder(storage, path)
    except CheckpointError:
        return None


def delete_checkpoint(storage: Storage, path: str) -> None:
    if has_manifest(storage, path):
        replaced = present_data(storage, path)
        storage.remove(manifest_path(path))
        storage.sync([path])
        sweep(storage, path, replaced)
        storage.remove_if_empty(path)


def discard(storage: Storage, path: str) -> None:
    """Delete the manifest and every data folder, locked or not. The caller is the only writer."""
    unlisted = () if storage.can_list(path) else present_data(storage, path).unlisted
    storage.remove(manifest_path(path))
    storage.each(storage.remove, unlisted)
    for name in filter(_is_ours, storage.names(path)):
        if FOLDER_NAME.fullmatch(name):
            if storage.remote:  # A trainer that has lost the run may be about to commit it.
                storage.remove(manifest_path(storage.join(path, name)))
            delete_folder(storage, storage.join(path, name))
        else:
            storage.remove(storage.join(path, name))
    storage.remove_if_empty(path)
    if not storage.remote and _is_hollow(storage, path):
        raise StorageError("could not delete this empty folder.").at(path)


def _is_hollow(storage: Storage, folder: str, depth: int = 2) -> bool:
    """Tell whether this is a folder that holds nothing but empty folders of ours."""
    return storage.kind(folder) == "directory" and all(
        depth
        and (FOLDER_NAME if depth == 2 else ARRAY_NAME).fullmatch(name)
        and _is_hollow(storage, storage.join(folder, name), depth - 1)
        for name in storage.names(folder)
    )

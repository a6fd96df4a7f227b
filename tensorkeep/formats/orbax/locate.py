"""Find the folders that each hold one Orbax tree, given a manager's folder, step or item.

    run/10/default/_METADATA    manager / step / item; a checkpointer writes the item alone

A save is written under a temporary name and renamed, or in place and then marked by a commit file.
"""

from __future__ import annotations

import errno
import json
import os
import re
from collections import defaultdict
from contextlib import suppress
from typing import Any

from tensorkeep.errors import CheckpointNotFoundError, StorageError
from tensorkeep.formats import Storage
from tensorkeep.formats.limits import MAX_HEADER_BYTES
from tensorkeep.formats.native.folders import has_manifest
from tensorkeep.formats.storage import paths

METADATA_FILE = "_METADATA"
MANIFEST_FILE = "manifest.ocdbt"
#: Until 2024 this held the tree as msgpack, with the leaves that had no array of their own.
AGGREGATE_FILE = "checkpoint"
TREE_FILES = (METADATA_FILE, MANIFEST_FILE, AGGREGATE_FILE)

STEP_FILE = "_CHECKPOINT_METADATA"
COMMIT_FILE = "commit_success.txt"
TEMPORARY = ".orbax-checkpoint-tmp"
_STEP = re.compile(r"(.*_)?([0-9]{1,20})")
#: Trees called seed_1 and seed_2 are not steps, of which the last could stand for the rest.
_STEP_PREFIX = re.compile(r"|(.*_)?(checkpoint|ckpt|step|epoch|iter)s?_", re.IGNORECASE)
#: A map whose first key is text, or a list whose first item is a container, text or an array.
_MSGPACK = re.compile(
    rb"(?s)([\x81-\x8f]|\xde..|\xdf....)([\xa1-\xbf]|\xd9.)[ -~]"
    rb"|[\x91-\x9f][\x81-\xbf\xc7-\xc9\xd9]"
)


def trees(storage: Storage, path: str) -> list[str]:
    """Return the folder of every tree that `path` could mean."""
    folder, name = os.path.split(path)
    if storage.kind(path) == "file":
        # Any other file called checkpoint may be a state file, or a checkpoint of another format.
        if name not in (*TREE_FILES, STEP_FILE) or (
            name == AGGREGATE_FILE and not has_aggregate(storage, folder)
        ):
            return []
        path = folder or os.curdir
    elif not name:
        path = folder
    is_temporary = any(TEMPORARY in part for part in paths.parts(path)[-2:])
    if is_temporary and storage.kind(path) and not has_manifest(storage, path):
        raise CheckpointNotFoundError(
            "this belongs to an Orbax save that has not finished. Wait for the save, or pass an "
            "earlier step."
        ).at(path)
    try:
        found = _in_step(storage, path) or _in_manager(storage, path)
    except StorageError as error:
        # A numbered folder that may not be read must not keep other formats from its neighbours.
        if error.errno != errno.EACCES or has_file(storage, path, STEP_FILE):
            raise
        return []
    return [tree for tree in found if TEMPORARY not in os.path.basename(tree)]


def has_aggregate(storage: Storage, folder: str) -> bool:
    """Tell whether `folder` has the msgpack file in which older Orbax kept the tree."""
    file = storage.join(folder, AGGREGATE_FILE)
    return storage.kind(file) == "file" and bool(_MSGPACK.match(storage.read(file, 16)))


def step_metadata(storage: Storage, folder: str) -> dict[str, Any]:
    """Return the fields of a step's _CHECKPOINT_METADATA file.

    Orbax restores without this file, so one that is absent or malformed gives no fields.
    """
    with suppress(FileNotFoundError, ValueError, RecursionError):
        found = json.loads(storage.read(storage.join(folder, STEP_FILE), MAX_HEADER_BYTES))
        if isinstance(found, dict):
            return found
    return {}


def uncommitted_step(storage: Storage, tree: str) -> str | None:
    """Return the folder of the save that `tree` belongs to, if that was never committed."""
    for folder in (tree, os.path.dirname(paths.trimmed(storage.absolute(tree)))):
        if notes := step_metadata(storage, folder):
            unfinished = "commit_timestamp_nsecs" in notes and not notes["commit_timestamp_nsecs"]
            return folder if unfinished and not has_file(storage, folder, COMMIT_FILE) else None
    return None


def has_file(storage: Storage, folder: str, name: str) -> bool:
    return storage.kind(storage.join(folder, name)) == "file"


def is_tree(storage: Storage, folder: str) -> bool:
    """Tell whether `folder` itself holds an Orbax tree."""
    if has_file(storage, folder, METADATA_FILE):
        # Parquet has a _metadata too, which is the same name on some file systems.
        return storage.read(storage.join(folder, METADATA_FILE), 4) != b"PAR1"
    return has_file(storage, folder, MANIFEST_FILE) or has_aggregate(storage, folder)


def _in_step(storage: Storage, folder: str, *, numbered: bool = False) -> list[str]:
    """Return the folder if it is a tree, and otherwise its items that are."""
    if is_tree(storage, folder):
        return [folder]
    default = storage.join(folder, "default")
    if not (
        numbered
        or _STEP.fullmatch(os.path.basename(folder))
        or has_file(storage, folder, STEP_FILE)
        or is_tree(storage, default)
    ):
        return []
    names = storage.names(folder)
    # Some storages cannot list, and a folder of very many things is not a step.
    items = [storage.join(folder, name) for name in names] if 0 < len(names) <= 256 else [default]
    found = [item for item in items if is_tree(storage, item)]
    # A manager whose own name is a number has steps in it, not items.
    steps = not has_file(storage, folder, STEP_FILE) and all(map(is_step_name, found))
    return [] if steps else found


def is_step_name(path: str) -> bool:
    match = _STEP.fullmatch(os.path.basename(path).partition(TEMPORARY)[0])
    return bool(match and _STEP_PREFIX.fullmatch(match[1] or ""))


def _in_manager(storage: Storage, folder: str) -> list[str]:
    """Return the trees of the latest committed step, for each prefix that steps have."""
    by_prefix = defaultdict(list)
    for name in storage.names(folder):
        if match := _STEP.fullmatch(name):
            by_prefix[match[1]].append((int(match[2]), storage.join(folder, name)))
    found = []
    for numbered in by_prefix.values():
        found += _in_latest(storage, [step for _, step in sorted(numbered, reverse=True)])
    return found


def _in_latest(storage: Storage, steps: list[str]) -> list[str]:
    """Return the trees of the latest committed step among `steps`, which are newest first.

    A damaged step is never passed over for an older one.
    """
    # A few tell whether this is a manager at all, so any folder of numbered things stays cheap.
    steps = [step for step in steps[:8] if storage.kind(step) == "directory"]
    sample = next(filter(None, (_in_step(storage, step, numbered=True) for step in steps)), None)
    if sample is None or (sample[0] in steps and not is_step_name(sample[0])):
        return []
    latest = steps[0]
    if any(has_file(storage, step, COMMIT_FILE) for step in steps):
        latest = next(
            step
            for step in steps
            if has_file(storage, step, COMMIT_FILE)
            or step_metadata(storage, step).get("commit_timestamp_nsecs")
        )
    if found := _in_step(storage, latest, numbered=True):
        return found
    raise CheckpointNotFoundError(
        "this is the latest step, but it holds no tree that Orbax saved. Copy its files again, or "
        f"pass an earlier step such as {sample[0]}."
    ).at(latest)

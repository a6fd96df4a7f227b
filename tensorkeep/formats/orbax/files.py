"""The files of an Orbax tree: which they are, and when they may be replaced or deleted."""

from __future__ import annotations

import itertools
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress

from tensorkeep.errors import CheckpointExistsError, InvalidArgumentError, UnsupportedFormatError
from tensorkeep.formats import Storage
from tensorkeep.formats.limits import MAX_HEADER_BYTES
from tensorkeep.formats.orbax.locate import (
    AGGREGATE_FILE,
    COMMIT_FILE,
    METADATA_FILE,
    STEP_FILE,
    TEMPORARY,
    has_aggregate,
    has_file,
    is_step_name,
    is_tree,
)
from tensorkeep.formats.storage import folders, paths
from tensorkeep.formats.writer import already_exists
from tensorkeep.text import quoted

#: Only the trees that we wrote have this.
NOTES_FILE = "tensorkeep-notes.json"
STRINGS_FILE = "_strings.json"
SHARDING_FILE = "_sharding"
ARRAYS_FILE = "array_metadatas/process_0"
#: The last files to arrive, in order. Nothing opens without the first, nor in Orbax the last.
COMMIT_FILES = (METADATA_FILE, STEP_FILE, COMMIT_FILE)

_HANDLER = "orbax.checkpoint._src.handlers.standard_checkpoint_handler.StandardCheckpointHandler"
#: What a CheckpointManager calls the one tree of a step.
_DEFAULT_ITEM = "default"
_NAMED = (*COMMIT_FILES, NOTES_FILE, STRINGS_FILE, SHARDING_FILE)
_DATABASE_FILE = re.compile(
    r"array_metadatas/(process_\w+)?|(ocdbt\.process_\w+/)?(manifest\.ocdbt|d/([0-9a-f]{32})?|)"
)
_ARRAY_FILE = re.compile(r"(?s)(.+?)/(\.zarray|zarr\.json|c([./]\d+)*|\d+(\.\d+)*)")


def step_file(handlers: object = _HANDLER, custom_metadata: object = None) -> bytes:
    """Return the _CHECKPOINT_METADATA of a save that is being committed."""
    times = dict.fromkeys(("init_timestamp_nsecs", "commit_timestamp_nsecs"), time.time_ns())
    fields = {"item_handlers": handlers, "metrics": {}, "performance_metrics": {}, **times}
    return json.dumps({**fields, "custom_metadata": custom_metadata or {}}).encode()


def check_target(storage: Storage, path: str, *, overwrite: bool) -> None:
    """Refuse a target that is neither vacant nor an Orbax tree that may be replaced."""
    storage.check_writable(path)
    if any(TEMPORARY in part for part in paths.parts(path)[-2:]):
        raise InvalidArgumentError(
            f"{TEMPORARY} marks a save that has not finished, so it could not be opened again. "
            "Nothing was written. Choose another name."
        ).at(path)
    if problem := folders.obstacle(storage, path) or _obstacle(storage, path, overwrite=overwrite):
        raise CheckpointExistsError(
            f"{problem}. Nothing was changed. Choose a new path or an empty directory."
        ).at(path)


def _obstacle(storage: Storage, path: str, *, overwrite: bool) -> str | None:
    if not (names := storage.names(path)):
        return None
    if NOTES_FILE not in names and not is_tree(storage, path):
        return f"this directory is not an Orbax tree, and holds {quoted(names, 3)}"
    others = (name for name, is_own in _files(storage, path) if not is_own)
    if found := list(itertools.islice(others, 3)):
        return f"replacing this Orbax tree would delete other files, such as {quoted(found)}"
    if storage.remote and (COMMIT_FILE in names or NOTES_FILE not in names):
        return "an Orbax tree is there, and at a URL a folder cannot be replaced in one step"
    if overwrite or is_abandoned(storage, path):
        return None
    if storage.remote:
        return "an upload there is still running, or was killed: overwrite=True clears it away"
    raise already_exists(path)


def is_abandoned(storage: Storage, path: str) -> bool:
    """Tell whether a folder at a URL holds part of an upload that was killed long ago."""
    notes = storage.join(path, NOTES_FILE)
    return storage.is_stale(notes) and not has_file(storage, path, METADATA_FILE)


def _files(storage: Storage, folder: str) -> Iterator[tuple[str, bool]]:
    """Give each file in a tree's folder, and whether it is the tree's."""
    arrays = set[str]()
    with suppress(FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
        fields = json.loads(storage.read(storage.join(folder, METADATA_FILE), MAX_HEADER_BYTES))
        paths = (entry["key_metadata"] for entry in fields["tree_metadata"].values())
        arrays.update(".".join(step["key"] for step in path) for path in paths)
    for name in folders.walk(storage, folder):
        is_own = name in _NAMED or (name == AGGREGATE_FILE and has_aggregate(storage, folder))
        in_array = (match := _ARRAY_FILE.fullmatch(name)) and match[1] in arrays
        yield name, bool(is_own or in_array or _DATABASE_FILE.fullmatch(name))


def remove_files(storage: Storage, folder: str) -> None:
    """Delete the files of a tree that we wrote, in the reverse of the order of their arrival."""
    own = [name for name, is_own in _files(storage, folder) if is_own and name != NOTES_FILE]
    folders.remove(storage, folder, reversed(COMMIT_FILES), in_order=True)
    folders.remove(storage, folder, own)
    folders.remove(storage, folder, [NOTES_FILE])


def delete(storage: Storage, path: str) -> None:
    """Delete a tree that we wrote. Retention calls this, so it leaves Orbax's own alone."""
    if has_file(storage, path, NOTES_FILE):
        remove_files(storage, path)
        if (step := _step_of(storage, path)) and not storage.names(path):
            folders.remove(storage, step, (COMMIT_FILE, STEP_FILE), in_order=True)
    elif is_tree(storage, path):
        raise UnsupportedFormatError(
            "tensorkeep deletes only the Orbax trees that it wrote. Delete this one yourself."
        ).at(path)


def mark_step(storage: Storage, path: str) -> None:
    """Commit the step around a tree at run/5/default, which a CheckpointManager then restores."""
    if step := _step_of(storage, path):
        marks = {STEP_FILE: step_file({_DEFAULT_ITEM: _HANDLER}), COMMIT_FILE: b""}
        for name, data in marks.items():
            if not has_file(storage, step, name):
                storage.replace_file(storage.join(step, name), data)


def _step_of(storage: Storage, path: str) -> str | None:
    """Return the manager's step whose only item is the tree at `path`, if there is one."""
    step, item = os.path.split(paths.trimmed(storage.absolute(path)))
    if item != _DEFAULT_ITEM or not is_step_name(step):
        return None
    names = {name for name in storage.names(step) if not name.startswith(".")}
    return step if names <= {item, STEP_FILE, COMMIT_FILE} else None

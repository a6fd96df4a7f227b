"""Find the prefix that a bundle's files share, from one of the files or from their folder."""

from __future__ import annotations

import os
import re
from contextlib import suppress

from tensorkeep.errors import CheckpointNotFoundError
from tensorkeep.formats import Storage
from tensorkeep.formats.diagnosis import missing
from tensorkeep.formats.discovery.state_file import STATE_FILE
from tensorkeep.formats.storage import paths
from tensorkeep.text import natural_order

_DATA = r"\.data-[\d?]{5,}-of-[\d?]{5,}"
_SUFFIX = re.compile(rf"(\.index|\.meta|\.data|{_DATA})\Z")
_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")


def index_path(prefix: str) -> str:
    return prefix + ".index"


def data_path(prefix: str, shard: int, shards: int) -> str:
    return f"{prefix}.data-{shard:05d}-of-{shards:05d}"


def data_files(storage: Storage, prefix: str) -> list[str]:
    folder, base = os.path.split(prefix)
    pattern = re.compile(re.escape(base) + _DATA)
    return [prefix + name[len(base) :] for name in storage.names(folder) if pattern.fullmatch(name)]


def exists(storage: Storage, prefix: str) -> bool:
    """Tell whether `prefix` has an index. A damaged one counts if data files lie beside it."""
    if storage.kind(index_path(prefix)) != "file":
        return False
    from tensorkeep.formats.bundle.table import has_magic

    # Another save may replace a remote index by a shorter one meanwhile.
    with suppress(EOFError), storage.open(index_path(prefix)) as file:
        if has_magic(file):
            return True
    return bool(data_files(storage, prefix))


def format_name(storage: Storage, prefix: str) -> str:
    """Return "saved-model" for the variables of a SavedModel, and otherwise "tf-bundle".

    Only the path decides, because saved_model.pb is often not copied with the variables.
    """
    parts = paths.parts(os.path.normpath(storage.absolute(prefix)))
    return "saved-model" if parts[-2:] == ["variables", "variables"] else "tf-bundle"


def prefixes(storage: Storage, path: str) -> list[str]:
    """Return every bundle that `path` could mean."""
    kind = storage.kind(path)
    if kind == "directory":
        beside = [path] if os.path.basename(path) and exists(storage, path) else []
        return beside + _in_directory(storage, path)
    if kind == "file" and os.path.basename(path) in _MODEL_FILES:
        return _of_saved_model(storage, os.path.dirname(path))
    stem = _SUFFIX.sub("", path)
    for prefix in (path, stem):
        if exists(storage, prefix):
            return [prefix]
    if kind is None or stem != path:
        _refuse_lost_index(storage, stem)
    return []


def listed(storage: Storage, directory: str) -> list[str]:
    """Return the prefixes of the bundles directly in `directory`, in natural order."""
    names = (name for name in storage.names(directory) if name.endswith(".index"))
    found = (storage.join(directory, name.removesuffix(".index")) for name in names)
    return sorted((prefix for prefix in found if exists(storage, prefix)), key=natural_order)


def _in_directory(storage: Storage, directory: str) -> list[str]:
    found = _of_saved_model(storage, directory)
    if storage.kind(storage.join(directory, STATE_FILE)) == "file":
        # The state file chooses among the rest.
        return found + (
            [directory]
            if paths.trimmed(directory) != directory and exists(storage, directory)
            else []
        )
    found += listed(storage, directory)
    if not found:
        for name in storage.names(directory):
            if re.search(_DATA + r"\Z", name):
                _refuse_lost_index(storage, storage.join(directory, _SUFFIX.sub("", name)))
    return found


def _of_saved_model(storage: Storage, directory: str) -> list[str]:
    prefix = storage.join(directory, "variables", "variables")
    if exists(storage, prefix):
        return [prefix]
    _refuse_lost_index(storage, prefix)
    if any(storage.kind(storage.join(directory, name)) for name in _MODEL_FILES):
        raise CheckpointNotFoundError(
            f"{index_path(prefix)} does not exist, so this SavedModel has no variables to read. "
            "Either its weights are frozen into the graph, or the variables folder was not copied.",
            path=directory,
        )
    return []


def _refuse_lost_index(storage: Storage, prefix: str) -> None:
    """Raise if `prefix`, which has no index, has data files."""
    if data := data_files(storage, prefix):
        problem = f"this index is missing, and {os.path.basename(data[0])} is no use without it"
        raise missing(storage, index_path(prefix), problem)

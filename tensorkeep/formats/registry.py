"""The known formats, and the choice of one for a path. A format's module loads on first use."""

from __future__ import annotations

import os
import pkgutil
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cache

from tensorkeep.errors import (
    AmbiguousError,
    CheckpointError,
    CheckpointNotFoundError,
    UnsupportedFormatError,
)
from tensorkeep.formats.index import Index
from tensorkeep.formats.reader import Reader
from tensorkeep.formats.storage import PathLike, Storage, storage_for
from tensorkeep.formats.writer import WriteOptions, Writer
from tensorkeep.text import bullets

#: Other packages add formats here: the entry point's name is the format's, its object a `Format`.
ENTRY_POINT_GROUP = "tensorkeep.formats"

_BUILT_IN = {
    "native": "tensorkeep.formats.native:NATIVE",
    "tf-bundle": "tensorkeep.formats.bundle:BUNDLE",
    "saved-model": "tensorkeep.formats.bundle:SAVED_MODEL",
}

#: The ending of a target chooses its format, the first match first. An ending whose format cannot
#: be written is refused: a native directory called model.pt would mislead whoever met it next.
_ENDINGS = {
    r"\.safetensors": "safetensors",
    r"\.npz": "npz",
    r"\.weights\.h5": "keras-weights-h5",
    r"\.h5|\.hdf5": "hdf5",
    r"\.ckpt(-\d+)?": "tf-bundle",
    r"\.pt|\.pth|\.bin": "torch",
    r"\.keras": "keras-zip",
}


class Format(ABC):
    """Detects, opens, creates and deletes its own files."""

    name: str
    writable = False

    @abstractmethod
    def locate(self, storage: Storage, path: str) -> list[str]:
        """Return the checkpoints of this format that `path` could mean, judging by content.

        Raise if `path` clearly means one that is incomplete, so that the user learns why.
        """

    @abstractmethod
    def open(self, storage: Storage, path: str) -> Reader:
        """Read the index of a checkpoint that `locate` gave."""

    def unmistakable(self, storage: Storage, path: str) -> str:
        """Spell a path from `locate` so that it cannot be taken for a checkpoint beside it."""
        return os.path.join(path, "") if storage.kind(path) == "directory" else path

    def create(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> Writer:
        """Begin a checkpoint. Refuse by name whatever in `index` the format cannot hold."""
        raise self._read_only(path)

    def delete(self, storage: Storage, path: str) -> None:
        """Delete the checkpoint at `path`, and nothing else."""
        raise self._read_only(path)

    def _read_only(self, path: str) -> UnsupportedFormatError:
        return UnsupportedFormatError(f"{path}: {self.name} can only be read.", path=path)


@cache
def _plugins() -> dict[str, str]:
    from importlib.metadata import entry_points

    found = entry_points(group=ENTRY_POINT_GROUP)
    return {entry.name: entry.value for entry in found if entry.name not in _BUILT_IN}


def format_names() -> list[str]:
    return [*_BUILT_IN, *_plugins()]


def get_format(name: str) -> Format:
    found: Format = pkgutil.resolve_name(_BUILT_IN.get(name) or _plugins()[name])
    return found


def _candidates(storage: Storage, path: str, names: Iterable[str]) -> list[tuple[Format, str]]:
    formats = map(get_format, names)
    return [(each, found) for each in formats for found in each.locate(storage, path)]


def open_reader(path: PathLike) -> Reader:
    """Open the one checkpoint that `path` means."""
    storage, text = storage_for(path)
    # Finding entry points reads every installed package's metadata, so they come second.
    found = _candidates(storage, text, _BUILT_IN) or _candidates(storage, text, _plugins())
    if not found:
        raise _nothing_at(storage, text)
    if len(found) > 1:
        choices = [each.unmistakable(storage, where) for each, where in found]
        raise AmbiguousError(
            f"{text} could mean several checkpoints:{bullets(choices)}Pass one of these instead.",
            path=text,
            candidates=choices,
        )
    ((format, where),) = found
    return format.open(storage, where)


def _nothing_at(storage: Storage, path: str) -> CheckpointError:
    kind = storage.kind(path)
    if kind in ("file", "other"):
        return UnsupportedFormatError(
            f"{path}: this is not a checkpoint in a format that this release reads "
            f"({', '.join(format_names())}). Check that it is the file you meant.",
            path=path,
        )
    folder = path if kind == "directory" else os.path.dirname(path)
    nearby: dict[str, None] = {}
    for name in storage.names(folder)[:200]:
        try:
            found = _candidates(storage, os.path.join(folder, name), _BUILT_IN)
        except CheckpointError:
            continue
        nearby.update((where, None) for _, where in found)
    problem = "the directory holds no checkpoint" if kind else "there is no such checkpoint"
    if nearby:
        advice = f"Pass one of these, found nearby:{bullets(list(nearby)[:20])}".rstrip()
    else:
        advice = f"Check the path. This release reads {', '.join(format_names())}."
    return CheckpointNotFoundError(f"{path}: {problem}. {advice}", path=path)


def format_for_target(path: str, name: str | None = None) -> Format:
    """Return the format called `name`, or else the one that the ending of `path` stands for."""
    reason = ""
    if name is None:
        stem = path.rstrip(os.sep).lower()
        endings = (v for k, v in _ENDINGS.items() if re.search(rf"(?:{k})\Z", stem))
        name = next(endings, "native")
        reason = ", which this ending stands for"
    if (name in _BUILT_IN or name in _plugins()) and get_format(name).writable:
        return get_format(name)
    writable = [each for each in format_names() if get_format(each).writable]
    raise UnsupportedFormatError(
        f"{path}: this release does not write the format {name!r}{reason}. "
        f"Choose another ending, or give one of these as the format: {', '.join(writable)}.",
        path=path,
    )

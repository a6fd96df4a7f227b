"""The known formats, and the choice of one for a path. A format's module loads on first use."""

from __future__ import annotations

import os
import pkgutil
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import cache

from tensorkeep.errors import (
    UnsupportedFormatError,
)
from tensorkeep.formats.index import Index
from tensorkeep.formats.reader import Reader
from tensorkeep.formats.storage import Storage
from tensorkeep.formats.writer import WriteOptions, Writer

#: Other packages add formats here: the entry point's name is the format's, its object a `Format`.
ENTRY_POINT_GROUP = "tensorkeep.formats"

_BUILT_IN = {
    "native": "tensorkeep.formats.native:NATIVE",
    "tf-bundle": "tensorkeep.formats.bundle:BUNDLE",
    "saved-model": "tensorkeep.formats.bundle:SAVED_MODEL",
    "tf-v1": "tensorkeep.formats.v1:V1",
    "safetensors": "tensorkeep.formats.safetensors:SAFETENSORS",
    "npz": "tensorkeep.formats.npz:NPZ",
    "hdf5": "tensorkeep.formats.hdf5:HDF5",
    "keras-h5": "tensorkeep.formats.hdf5:KERAS_H5",
    "keras-weights-h5": "tensorkeep.formats.hdf5:KERAS_WEIGHTS_H5",
    "keras-zip": "tensorkeep.formats.hdf5:KERAS_ZIP",
    "torch": "tensorkeep.formats.pytorch:TORCH",
    "orbax": "tensorkeep.formats.orbax:ORBAX",
}

#: The ending of a target chooses its format, the first match first. An ending whose format cannot
#: be written is refused: a native directory called model.pt would mislead whoever met it next.
_ENDINGS = {
    r"\.safetensors(\.index\.json)?": "safetensors",
    r"\.npz": "npz",
    r"\.weights\.h5": "keras-weights-h5",
    r"\.h5|\.hdf5": "hdf5",
    r"\.ckpt(-\d+)?": "tf-bundle",
    r"\.pt|\.pth|\.bin": "torch",
    r"\.keras": "keras-zip",
}


#: These promise a file of some other kind. They choose no format, so they get the native one.
_FOREIGN_ENDING = re.compile(
    r"(?i)\.(gguf|ggml|onnx|ort|tflite|lite|pb|pbtxt|pt2|pte|ptl|jit|torchscript|engine|plan|trt"
    r"|mlmodel|mlpackage|pdparams|nemo|caffemodel|params|distcp|msgpack|flax|eqx|npy|mat|hdf|he5"
    r"|safetensor|sft|pkl|pickle|joblib|json|zip|tar|t?gz|bz2|xz|zst)\Z"
)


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
        return path

    def name_for(self, index: Index) -> str:
        """Return the format that a reader will find, once `index` is written in this one."""
        return self.name

    def saved_at(self, storage: Storage, path: str) -> float:
        """Return when the checkpoint was committed, in seconds since 1970."""
        return storage.modified(path)

    def check(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> None:
        """Raise what `create` would raise about its arguments, changing nothing."""
        raise self._read_only(path)

    def announce(self, storage: Storage, path: str) -> None:  # noqa: B027
        """Help other programs to find a checkpoint that was written on its own, not by a saver."""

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


def formats_at(storage: Storage, path: str) -> list[tuple[Format, str]]:
    """Return what every format makes of `path`."""

    def ask(names: Iterable[str]) -> list[tuple[Format, str]]:
        return [(each, at) for each in map(get_format, names) for at in each.locate(storage, path)]

    # Finding entry points reads every installed package's metadata, so they come second.
    return ask(_BUILT_IN) or ask(_plugins())


def format_of_ending(path: str) -> str | None:
    stem = path.rstrip(os.sep).lower()
    return next((v for k, v in _ENDINGS.items() if re.search(rf"(?:{k})\Z", stem)), None)


def format_for_target(path: str, name: str | None = None) -> Format:
    """Return the format called `name`, or else the one that the ending of `path` stands for."""
    reason = ""
    if name is None:
        name = format_of_ending(path) or "native"
        reason = ", which this ending stands for"
    if (name in list(_BUILT_IN) or name in format_names()) and get_format(name).writable:
        return get_format(name)
    writable = [each for each in format_names() if get_format(each).writable]
    raise UnsupportedFormatError(
        f"{path}: this release does not write the format {name!r}{reason}. "
        f"Choose another ending, or give one of these as the format: {', '.join(writable)}.",
        path=path,
    )


def foreign_ending(path: str) -> str | None:
    """Return the ending of `path`, if other programs would take it for a format of theirs."""
    found = _FOREIGN_ENDING.search(path.rstrip(os.sep))
    return found[0] if found else None

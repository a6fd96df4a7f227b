"""The known formats, and the choice of one for a path. A format's module loads on first use."""

from __future__ import annotations

import os
import pkgutil
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal

from tensorkeep.errors import (
    InvalidArgumentError,
    UnsupportedFormatError,
)
from tensorkeep.formats.index import Index
from tensorkeep.formats.reader import Reader
from tensorkeep.formats.storage import Storage, paths, staging
from tensorkeep.formats.writer import WriteOptions, Writer
from tensorkeep.text import quoted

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
    "torch-dcp": "tensorkeep.formats.dcp:DCP",
    "flax-msgpack": "tensorkeep.formats.flax:FLAX",
    "pickle": "tensorkeep.formats.pickle:PICKLE",
    "npy": "tensorkeep.formats.npy:NPY",
    "tf-graphdef": "tensorkeep.formats.graphdef:GRAPHDEF",
    "onnx": "tensorkeep.formats.onnx:ONNX",
    "tflite": "tensorkeep.formats.tflite:TFLITE",
    "gguf": "tensorkeep.formats.gguf:GGUF",
    "torchscript": "tensorkeep.formats.torchscript:TORCHSCRIPT",
    "huggingface": "tensorkeep.formats.huggingface:HUGGING_FACE",
    "zip": "tensorkeep.formats.combined:ZIP",
    "folder": "tensorkeep.formats.combined:FOLDER",
}


#: These promise a file of some other kind. They choose no format, so they get the native one.
_FOREIGN_ENDING = re.compile(
    r"(?i)\.(gguf|ggml|onnx|ort|tflite|lite|pb|pbtxt|pt2|pte|ptl|jit|torchscript|engine|plan|trt"
    r"|mlmodel|mlpackage|pdparams|nemo|caffemodel|params|distcp|msgpack|flax|eqx|npy|mat|hdf|he5"
    r"|safetensor|sft|pkl|pickle|joblib|json|zip|tar|t?gz|bz2|xz|zst)\Z"
)


class Format(ABC):
    """A kind of checkpoint: it finds, opens, creates and deletes its own files.

    Nothing outside a format knows what it can do. It says so in the attributes below.
    """

    name: str
    writable = False
    #: The endings of a target that choose it, in lower case. If it cannot be written, such a target
    #: is refused: a native directory called model.pt would mislead whoever met it next.
    endings: Sequence[str] = ()
    #: Its checkpoint's name in a step's folder, or "" for the folder. With None it serves no run.
    run_file: str | None = None
    #: The values of `compression` that it takes besides None. With None, its `check` decides.
    compressions: Sequence[str] | None = None
    #: Whether its readers get every value by way of `Storage.open`. A restore can then hold those
    #: files open and read them again, rather than keep a copy of the values that it has checked.
    can_read_twice = False
    #: Whether a save can share the files of a `base` that have not changed.
    is_incremental = False
    #: Whether `max_shard_size` cuts it into several files.
    has_shards = False
    #: Whether its readers need a tree's containers, which then stay even if rules change the keys.
    needs_tree = False
    #: Whether it is a Hugging Face model, which records its dtype and stores tied weights once.
    is_model_folder = False
    #: Whether such files often lie beside a checkpoint, so that a folder means one only if it has
    #: no other.
    is_last_resort = False
    #: What a folder has in its name while the format's own library is still writing it.
    unfinished_mark = ""
    #: The keys of a Keras model: those of TensorFlow's "objects", or of its "hdf5" file. "any"
    #: takes the second unless that has no room for all of the model's state.
    key_style: Literal["any", "objects", "hdf5"] = "any"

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

    def ending_of(self, path: str) -> str:
        """Return the longest of its endings that `path` has, or ""."""
        return max(filter(path.endswith, self.endings), key=len, default="")

    def commit_file(self, path: str) -> str:
        """Return the file whose arrival commits the checkpoint at `path`."""
        return path

    def own_entries(self, storage: Storage, folder: str) -> Sequence[str]:
        """Return the names in `folder` that make it a checkpoint of this format, even a damaged."""
        return ()

    def saved_at(self, storage: Storage, path: str) -> float:
        """Return when the checkpoint was committed, in seconds since 1970."""
        return storage.modified(self.commit_file(path))

    def unchecked(self, storage: Storage, path: str, *, is_inside: bool) -> Sequence[str]:
        """Return sentences on the parts of a checkpoint that reading it does not check.

        `is_inside` says that the user named a folder around it, and not the checkpoint itself.
        """
        return ()

    def why_one_writer(self, storage: Storage) -> str | None:
        """Return why only one process can write it, or None if `create` gives a coordinator."""
        return f"{self.name} is one file"

    def check_options(self, path: str, options: WriteOptions) -> None:
        """Refuse a compression or a shard size that the format does not declare."""
        if self.compressions is not None and options.compression not in (None, *self.compressions):
            problem = f"{self.name} has no compression {options.compression!r}"
            advice = f"use {quoted(self.compressions)}" if self.compressions else "use native"
        elif options.max_shard_bytes is not None and not self.has_shards:
            others = " or ".join(each.name for each in all_formats() if each.has_shards)
            problem = f"a shard size is for {others}, and this would be {self.name}"
            advice = "choose another ending"
        else:
            return
        raise InvalidArgumentError(
            f"{problem}. Nothing was written. Leave it out, or {advice}."
        ).at(path)

    def require_incremental(self, path: str) -> None:
        if not self.is_incremental:
            raise InvalidArgumentError(
                f"a {self.name} checkpoint cannot share files with another. Nothing was written. "
                "Use the native format, or leave out base= and incremental=."
            ).at(path)

    def added_bytes(self, storage: Storage, paths: Sequence[str]) -> list[int | None]:
        """Return what each checkpoint adds to those before it, or None if that is not known."""
        return [None] * len(paths)

    def plan(self, reader: Reader, path: str, options: WriteOptions) -> WriteOptions:
        """Return the options with whatever depends on the values, or on the files beside them."""
        return options

    def check(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> None:
        """Raise what `create` would raise about its arguments, changing nothing."""
        raise self._read_only(path)

    def announce(self, storage: Storage, path: str) -> None:
        """Help other programs to find a checkpoint that was written on its own, not by a saver."""

    def create(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> Writer:
        """Begin a checkpoint. Refuse by name whatever in `index` the format cannot hold."""
        raise self._read_only(path)

    def delete(self, storage: Storage, path: str) -> None:
        """Delete the checkpoint at `path`, and nothing else."""
        raise self._read_only(path)

    def discard(self, storage: Storage, path: str) -> None:
        """Delete what a save to `path` wrote, whether it is whole, damaged or half written."""
        if storage.kind(self.commit_file(path)):
            self.delete(storage, path)
        staging.delete_stages(storage, path)

    def sweep(self, storage: Storage, path: str) -> None:
        """Delete what killed saves have left beside the checkpoint at `path`."""
        staging.sweep(storage, path)

    def clear_unfinished(self, storage: Storage, path: str) -> None:
        """Delete what is at `path` if it is only what killed first saves left there."""

    def _read_only(self, path: str) -> UnsupportedFormatError:
        return UnsupportedFormatError(f"{self.name} can only be read.").at(path)


@dataclass(frozen=True, slots=True)
class Location:
    """Where a checkpoint is. It can be pickled, with its storage's options, for another process."""

    storage: Storage
    path: str
    format: Format

    def open(self) -> Reader:
        reader = self.format.open(self.storage, self.path)
        reader.location, reader.threads = self, self.storage.threads
        return reader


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


def all_formats() -> list[Format]:
    return list(map(get_format, format_names()))


def default_format() -> Format:
    """Return the format of a target whose ending chooses none."""
    return get_format("native")


def format_named(name: object) -> Format | None:
    return get_format(str(name)) if name in list(_BUILT_IN) or name in format_names() else None


def formats_at(storage: Storage, path: str) -> list[Location]:
    """Return every checkpoint that `path` could mean, asking each format."""

    def ask(names: Iterable[str]) -> list[Location]:
        formats = map(get_format, names)
        return [
            Location(storage, at, each) for each in formats for at in each.locate(storage, path)
        ]

    # Finding entry points reads every installed package's metadata, so they come second.
    return ask(_BUILT_IN) or ask(_plugins())


def format_of_ending(path: str) -> Format | None:
    """Return the format with the longest ending that `path` has. A built-in one comes first."""
    name = os.path.basename(paths.trimmed(path)).lower()

    def ask(names: Iterable[str]) -> Format | None:
        claims = {found: each for each in map(get_format, names) if (found := each.ending_of(name))}
        return claims[max(claims, key=len)] if claims else None

    return (ask(_BUILT_IN) or ask(_plugins())) if "." in name else None


def format_for_target(path: str, name: str | None = None) -> Format:
    """Return the format called `name`, or else the one that the ending of `path` stands for."""
    found = (format_of_ending(path) or default_format()) if name is None else format_named(name)
    if found and found.writable:
        return found
    what = f"{found.name!r}, which this ending stands for" if found and not name else repr(name)
    writable = [each.name for each in all_formats() if each.writable]
    raise UnsupportedFormatError(
        f"this release does not write the format {what}. Choose another ending, or give one of "
        f"these as the format: {', '.join(writable)}."
    ).at(path)


def foreign_ending(path: str) -> str | None:
    """Return the ending of `path`, if other programs would take it for a format of theirs."""
    found = _FOREIGN_ENDING.search(paths.trimmed(path))
    return found[0] if found else None

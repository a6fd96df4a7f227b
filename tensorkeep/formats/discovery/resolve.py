"""Resolve a path to the one checkpoint that it means, by way of any state file or ledger."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

from tensorkeep.errors import (
    AmbiguousError,
    CheckpointError,
    CheckpointNotFoundError,
    CheckpointWarning,
    CorruptCheckpointError,
    FailedPreconditionError,
)
from tensorkeep.formats import Storage, diagnosis
from tensorkeep.formats.discovery import fragments, ledger, state_file
from tensorkeep.formats.discovery.state_file import STATE_FILE, CheckpointState
from tensorkeep.formats.reader import Reader, damage
from tensorkeep.formats.registry import (
    Location,
    format_names,
    format_of_ending,
    formats_at,
    get_format,
)
from tensorkeep.formats.singlefile import shards
from tensorkeep.formats.storage import PathLike, StorageOptions, storage_for
from tensorkeep.text import bullets, natural_order

#: The same weights in several formats, in the order in which Hugging Face's libraries take them.
_MODEL_FILES = (
    *("model.safetensors", "diffusion_pytorch_model.safetensors", "adapter_model.safetensors"),
    *("pytorch_model.bin", "diffusion_pytorch_model.bin", "adapter_model.bin", "tf_model.h5"),
    "flax_model.msgpack",
)
_CONFIG_FILES = ("config.json", "adapter_config.json")
#: Beyond this many files, only those with a checkpoint's ending are looked into.
_MAX_PROBES = 200


def open_reader(
    path: PathLike, options: StorageOptions = None, *, allow_missing: bool = False
) -> Reader:
    """Open the checkpoint that `path` means, and warn of whatever it passes over.

    With `allow_missing`, a checkpoint that has lost some of the shards under its JSON index opens
    without them. Any other damage that keeps it from opening is raised.
    """
    storage, text = storage_for(path, options)
    try:
        with storage.remembering():
            at = find(storage, text)
            reader = at.open()
            reader.notices = [*fragments.notices(storage, reader), *reader.notices]
    except CorruptCheckpointError as error:
        is_data = error.path and os.path.basename(error.path) != STATE_FILE
        better = diagnosis.stand_in(storage, error.path or "", error.keys) if is_data else None
        if allow_missing and (rest := _open_rest(storage, text, better or error)):
            return rest
        if better:
            raise better from error
        raise
    for notice in reader.notices:
        warnings.warn(notice, CheckpointWarning, stacklevel=3)
    return reader


def _open_rest(storage: Storage, path: str, failure: CorruptCheckpointError) -> Reader | None:
    """Open the shards that are left, if `failure` is a shard's under the one index at `path`."""

    def open_shard(shard: str) -> Reader:
        if shard == failure.path and diagnosis.stand_in(storage, shard):
            raise failure
        if storage.kind(shard) != "file":
            raise failure if shard == failure.path else damage(shard, "this shard is missing")
        if not (found := formats_at(storage, shard)):
            raise damage(shard, "this shard is of no known format, so it is cut short or damaged")
        opened.append(found[0])
        return found[0].open()

    opened: list[Location] = []
    files = [path, path + shards.INDEX_SUFFIX]
    if storage.kind(path) == "directory":
        files = [storage.join(path, name) for name in storage.names(path)]
    indexes = []
    for file in files:
        with suppress(CheckpointError):
            if file.endswith(shards.INDEX_ENDINGS) and storage.kind(file) == "file":
                indexes.append(shards.read_index(storage, file))
    if len(naming := [each for each in indexes if failure.path in each.paths()]) != 1:
        return None
    reader = shards.open_sharded(naming[0], open_shard, allow_missing=True)
    reader.threads = storage.threads
    reader.location = replace(opened[0], path=reader.path) if opened else None
    return reader if reader.lost_shards else None


def reopen(at: Location, version: object) -> Reader:
    """Open, in another process, the checkpoint whose reader had this location and version."""
    with at.storage.remembering():
        if not exactly_at(at.storage, at.path):
            raise CheckpointNotFoundError(
                f"{at.path} cannot be seen from every process. Nothing was changed. Put it on "
                "storage that they share.",
                path=at.path,
            )
        if (reader := at.open()).save_version == version:
            return reader
    reader.close()
    raise FailedPreconditionError(
        f"{at.path} is not the checkpoint that was opened: it has been replaced since, or this "
        "machine has another of that name. Nothing was changed. Try again.",
        path=at.path,
    )


def find(storage: Storage, path: str) -> Location:
    found = formats_at(storage, path)
    if storage.kind(path) == "directory":
        if storage.kind(file := storage.join(path, STATE_FILE)) == "file":
            found += _by_state_file(storage, file, found)
        if ledger.is_run(storage, path):
            found.append(ledger.newest(storage, path))
        if not all(each.format.is_last_resort for each in found) or _model_files(storage, path):
            found = [each for each in found if not each.format.is_last_resort]
        if not found and (files := candidates(storage, path)):
            together = storage.join(path, "*")
            return find(storage, _only(path, files, f", or {together!r} for all of them as one"))
    elif not found and _is_state_file(storage, path):
        found = latest(storage, path)
    found = list(dict.fromkeys(found))
    if not found:
        raise _nothing_at(storage, path)
    _only(path, [each.format.unmistakable(storage, each.path) for each in found])
    return found[0]


def is_foreign_run(storage: Storage, directory: str) -> bool:
    """Tell whether a directory holds a training run of TensorFlow's or Orbax's."""
    has_state_file = storage.kind(storage.join(directory, STATE_FILE)) == "file"
    return has_state_file or bool(get_format("orbax").locate(storage, directory))


def _by_state_file(storage: Storage, file: str, found: list[Location]) -> list[Location]:
    if any(each.format.name == "orbax" for each in found):
        return []  # Early Orbax has a file of that name too.
    return formats_at(storage, file) or latest(storage, file)


def _only(path: str, choices: list[str], other: str = "") -> str:
    if len(choices) > 1:
        raise AmbiguousError(
            f"{path} could mean several checkpoints:{bullets(choices)}Pass one of these "
            f"instead{other}.",
            path=path,
            candidates=choices,
        )
    return choices[0]


def _is_state_file(storage: Storage, path: str) -> bool:
    """Tell whether a file is a state file. A damaged one counts if it has the usual name."""
    return storage.kind(path) == "file" and (
        os.path.basename(path) == STATE_FILE
        or state_file.looks_like_state(storage.read(path, 4096))
    )


def exactly_at(storage: Storage, path: str) -> list[Location]:
    """Return the checkpoints whose own path is `path`. An incomplete one does not count."""
    with suppress(CorruptCheckpointError, CheckpointNotFoundError):
        return [each for each in formats_at(storage, path) if each.path == path]
    return []


def _named(storage: Storage, path: str) -> list[Location]:
    """Return the checkpoints that a state file means by `path`: for V1, perhaps a set of shards."""
    with suppress(CorruptCheckpointError, CheckpointNotFoundError):
        found = formats_at(storage, path)
        return [each for each in found if each.path == path or each.format.name == "tf-v1"]
    return []


def _resolve(storage: Storage, directory: str, written: str) -> str | None:
    return state_file.resolve(storage, directory, written, lambda path: bool(_named(storage, path)))


def latest(storage: Storage, file: str) -> list[Location]:
    """Return the checkpoint that a state file names. An older one is never taken in its place."""
    directory = os.path.dirname(file)
    try:
        written = state_file.read_state(storage, file).model_checkpoint_path
    except CorruptCheckpointError as error:
        raise CorruptCheckpointError(f"{error}{_nearby(storage, directory)}", path=file) from error
    if (path := _resolve(storage, directory, written)) is not None:
        if _in_doubt(storage, directory, written, path):
            warnings.warn(
                f"{file!r} names {written!r}, which was taken to mean {path!r}, as in a "
                "directory that was moved or copied. Pass a checkpoint's own path to be sure.",
                CheckpointWarning,
                stacklevel=2,
            )
        return _named(storage, path)
    beside = storage.join(directory, state_file.path_parts(written)[-1])
    # A format that finds part of it there explains what is missing.
    if not formats_at(storage, beside) and storage.kind(beside) == "file":
        raise _nothing_at(storage, beside)
    raise CheckpointNotFoundError(
        f"{file} names {written!r} as the latest checkpoint, but its directory has none of "
        f"that name in a format that this release reads. Copy the files there."
        + _nearby(storage, directory),
        path=file,
    )


def _in_doubt(storage: Storage, directory: str, written: str, path: str) -> bool:
    """Tell whether the state file may well mean another checkpoint than its neighbour `path`."""
    literal = storage.join(directory, written)
    if storage.canonical(literal) == storage.canonical(path):
        return False
    indexes = [get_format("tf-bundle").commit_file(each) for each in (literal, path)]
    with suppress(CheckpointError):
        if all(storage.kind(each) == "file" for each in indexes):
            return len({storage.read(each, 1 << 30) for each in indexes}) > 1
    # "run/model" is usual for a directory called run. Otherwise a sub-folder may have been lost.
    folders = state_file.path_parts(written)[:-1]
    own_name = os.path.basename(os.path.normpath(storage.absolute(directory)))
    return state_file.is_relative(written) and folders[-1:] not in ([], [own_name])


def resolved_state(storage: Storage, file: str) -> CheckpointState:
    """Return a state file's fields, each path leading to its checkpoint if that is still there."""
    directory = os.path.dirname(file)

    def resolve(written: str) -> str:
        path = _resolve(storage, directory, written)
        if path is None and exactly_at(storage, written):
            # As written, it would lead the caller to a checkpoint of some other directory.
            return storage.join(directory, state_file.path_parts(written)[-1])
        return written if path is None else path

    fields = state_file.read_state(storage, file)
    return replace(
        fields,
        model_checkpoint_path=resolve(fields.model_checkpoint_path),
        all_model_checkpoint_paths=list(map(resolve, fields.all_model_checkpoint_paths)),
    )


def _nearby(storage: Storage, directory: str) -> str:
    found = set[str]()
    for name in storage.names(directory)[-200:]:
        child = storage.join(directory, name)
        with suppress(CheckpointError):
            found.update(each.path for each in formats_at(storage, child))
            if storage.kind(storage.join(child, STATE_FILE)) == "file":
                found.add(child)
    listing = bullets(sorted(found, key=natural_order)[-20:]).rstrip()
    return f" You can pass one of these, found nearby:{listing}" if found else ""


def _nothing_at(storage: Storage, path: str) -> CheckpointError:
    kind, known = storage.kind(path), ", ".join(format_names())
    if kind in ("file", "other"):
        return diagnosis.unknown(storage, path, known)
    if kind is None and storage.is_link(path):
        return diagnosis.missing(storage, path, "this file is missing")
    if kind is None and format_of_ending(path) not in (None, get_format("tf-bundle")):
        for ending in (".crdownload", ".part", ".download", ".incomplete"):
            if storage.kind(path + ending):
                problem = f"its download has not finished: only {path + ending} is there"
                return CheckpointNotFoundError(f"{problem}. Download it again.").at(path)
    problem = "the directory holds no checkpoint" if kind else "there is no such checkpoint"
    advice = _nearby(storage, path if kind else os.path.dirname(path))
    advice = advice or f" Check the path. This release reads {known}."
    return CheckpointNotFoundError(f"{problem}.{advice}").at(path)


def candidates(storage: Storage, directory: str) -> list[str]:
    """Return the paths that `directory` could mean. A damaged one counts, lest another be taken."""
    names = [name for name in storage.names(directory) if not name.startswith(".")]
    if found := _model_files(storage, directory):
        return found
    found = checkpoints_among(storage, directory, names)
    usual = [path for path in found if not _is_last_resort(storage, path)]
    if usual or (found and _has_inner_checkpoint(storage, directory, names)):
        found = usual
    has_index = any(path.endswith(shards.INDEX_ENDINGS) for path in found)
    if not has_index and (lone := [path for path in found if _is_shard(storage, path)]):
        raise damage(lone[0], "this is one shard of several, and their JSON index is missing")
    return found


def _model_files(storage: Storage, directory: str) -> list[str]:
    """Return the weights that Hugging Face would load, if this is a model's folder."""
    names = storage.names(directory)
    if any(name in names for name in _CONFIG_FILES):
        for model in _MODEL_FILES:
            if found := [name for name in (model, model + ".index.json") if name in names]:
                return [storage.join(directory, name) for name in found]
    return []


def checkpoints_among(storage: Storage, directory: str, names: Iterable[str]) -> list[str]:
    """Return the checkpoints that these files of a directory make up, whole or damaged."""
    paths = [storage.join(directory, name) for name in names]
    indexes = [path for path in paths if path.endswith(shards.INDEX_ENDINGS)]
    folded = set(indexes)
    for index in indexes:
        try:
            folded.update(shards.read_index(storage, index).paths())
        except CheckpointError:  # Opening it will say what is wrong. These are probably its shards.
            folded.update(path for path in paths if fragments.is_shard_name(storage, path))
    found = list(indexes)
    for path in (path for path in paths if path not in folded):
        expected = format_of_ending(path) is not None
        is_likely = expected or path.endswith(".index") or len(paths) <= _MAX_PROBES
        if is_likely and storage.kind(path) != "directory":
            found += _meanings(storage, path) or [path] * expected
    return list(dict.fromkeys(found))


def _meanings(storage: Storage, path: str) -> list[str]:
    try:
        return [each.path for each in formats_at(storage, path)]
    except ValueError:  # Part of a checkpoint. Opening it will say what is wrong.
        return [path]


def _has_inner_checkpoint(storage: Storage, directory: str, names: list[str]) -> bool:
    for child in (storage.join(directory, name) for name in names[-_MAX_PROBES:]):
        with suppress(CheckpointError):
            if storage.kind(child) == "directory" and (
                formats_at(storage, child) or _model_files(storage, child)
            ):
                return True
    return False


def _is_last_resort(storage: Storage, path: str) -> bool:
    try:
        return any(each.format.is_last_resort for each in formats_at(storage, path))
    except ValueError:  # A damaged one counts, lest another be taken.
        return False


def _is_shard(storage: Storage, path: str) -> bool:
    with suppress(ValueError):
        found = formats_at(storage, path) if fragments.is_shard_name(storage, path) else []
        return any(each.format.name not in fragments.ALWAYS_WHOLE for each in found)
    return False

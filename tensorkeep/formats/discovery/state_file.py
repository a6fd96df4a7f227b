"""The `checkpoint` state file, in which TensorFlow names a directory's latest checkpoint.

Its paths are those of the machine and the moment that wrote it: absolute, Windows paths, relative
to some working directory. They are therefore only ever resolved to files inside the directory.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorkeep import protos
from tensorkeep.errors import AmbiguousError, CorruptCheckpointError
from tensorkeep.formats import Storage
from tensorkeep.text import bullets, decode_edited

STATE_FILE = "checkpoint"
_MAX_BYTES = 64 << 20


@dataclass(frozen=True, slots=True)
class CheckpointState:
    """The fields of a state file, named as TensorFlow names them."""

    model_checkpoint_path: str
    all_model_checkpoint_paths: list[str]
    all_model_checkpoint_timestamps: list[float]
    last_preserved_timestamp: float


def looks_like_state(start: bytes) -> bool:
    field = r"^[ \t]*(all_)?model_checkpoint_paths?\s*:"
    return re.search(field, decode_edited(start, "replace"), re.MULTILINE) is not None


def read_state(storage: Storage, path: str) -> CheckpointState:
    """Return the fields as they are written."""
    try:
        data = storage.read(path, _MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise ValueError("it is over 64 MiB")
        state = protos.parse_text("CheckpointState", decode_edited(data))
        if not state.model_checkpoint_path:
            raise ValueError("it has no model_checkpoint_path")
    except ValueError as error:
        raise CorruptCheckpointError(
            f"{path}: this state file cannot be read ({error}), so the latest checkpoint is "
            "unknown. Mend the file, or pass a checkpoint's prefix.",
            path=path,
        ) from error
    return CheckpointState(
        protos.to_text(state.model_checkpoint_path),
        [protos.to_text(each) for each in state.all_model_checkpoint_paths],
        list(state.all_model_checkpoint_timestamps),
        state.last_preserved_timestamp,
    )


def path_parts(written: str) -> list[str]:
    """Split a path of any system. A prefix that ends in a slash has an empty last part."""
    *folders, name = re.split(r"[\\/]", written)
    return [*(part for part in folders if part not in ("", ".")), "" if name == "." else name]


def is_relative(written: str) -> bool:
    """Tell whether a path, taken as it is written, would stay inside the state file's directory."""
    return re.match(r"[\\/]|[A-Za-z]:", written) is None and ".." not in path_parts(written)


def resolve(
    storage: Storage, directory: str, written: str, exists: Callable[[str], bool]
) -> str | None:
    """Return the checkpoint inside `directory` that its state file means by `written`."""
    parts = path_parts(written)
    tails = []
    for first in range(len(parts) - 1, max(-1, len(parts) - 65), -1):
        if parts[first] == ".." or os.path.splitdrive(parts[first])[0]:
            break
        tails.append(storage.join(directory, *parts[first:]))
    if (
        is_relative(written)
        and len(parts) > 1
        and storage.kind(storage.join(directory, parts[0])) == "directory"
    ):
        tails = tails[-1:]  # It means that folder, whatever else has the same base name.
    found = [tail for tail in tails if exists(tail)]
    if len(found) < 2:
        return found[0] if found else None
    literal = os.path.normpath(storage.absolute(storage.join(directory, written)))
    for tail in found:
        if os.path.normpath(storage.absolute(tail)) == literal:
            return tail
    raise AmbiguousError(
        f"{directory}: its state file names {written!r}, which could be any of:"
        f"{bullets(found)}Pass one of these instead.",
        path=directory,
        candidates=found,
    )


def write_state(storage: Storage, path: str, names: Sequence[str], *, comment: str = "") -> None:
    """Replace a state file with one that lists `names`, files of its directory, the latest last."""
    state = protos.message_class("CheckpointState")(
        model_checkpoint_path=os.fsencode(names[-1]),
        all_model_checkpoint_paths=map(os.fsencode, names),
    )
    storage.replace_file(path, (protos.format_text(state) + comment).encode())

"""Where files live: a local disk or a service behind a URL. `storage_for` chooses by the path."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from tensorkeep.errors import (
    InvalidArgumentError,
    InvalidTypeError,
    UnsupportedFormatError,
)
from tensorkeep.formats.storage import paths
from tensorkeep.formats.storage.base import Storage
from tensorkeep.formats.storage.local import LocalStorage

__all__ = ["PathLike", "Storage", "StorageOptions", "storage_for"]

PathLike = str | bytes | os.PathLike[str] | os.PathLike[bytes]
#: The arguments of an fsspec file system. A local path has no use for them.
StorageOptions = Mapping[str, Any] | None


def storage_for(path: PathLike, options: StorageOptions = None) -> tuple[Storage, str]:
    """Return the storage that holds `path`, and the path as text, less any secrets of a URL."""
    if sys.byteorder != "little":
        raise UnsupportedFormatError("tensorkeep runs on little-endian machines only.")
    if not isinstance(path, str | bytes | os.PathLike):
        raise InvalidTypeError(f"A path must be text, bytes or path-like, not {path!r:.60}.")
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise InvalidArgumentError("A path can neither be empty nor hold a null character.")
    if local := re.match(r"(?i)(?:file|local)://(?:localhost(?=/))?(.+)", text, re.DOTALL):
        text = _of_file_url(local[1])
    elif paths.is_url(text):
        from tensorkeep.formats.storage.remote import remote_storage

        storage = remote_storage(text, options)
        return storage, storage.url.path
    elif (lost := re.match(r"(s3|gs|az|abfss?|hf|https?|memory):/", text)) and not os.path.isdir(
        lost[0]
    ):
        raise InvalidArgumentError(
            f"A URL that begins {lost[0]} has lost a slash, as it does in a pathlib.Path. "
            f"Pass it as text that begins {lost[0]}/."
        )
    return LocalStorage(), paths.native(os.path.expanduser(text))


def _of_file_url(path: str) -> str:
    """Return a file URL's path, whether escaped (as by pathlib) or not (as by fsspec)."""
    from urllib.request import url2pathname

    folder = os.path.dirname(path)
    literal = os.path.lexists(path) or ("%" in folder and os.path.isdir(folder))
    return path if literal or re.search("[?#]|%00", path) else url2pathname(path)

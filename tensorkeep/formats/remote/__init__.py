"""Storage that is reached by a URL, through fsspec. docs/storage.md says what each kind can do."""

from __future__ import annotations

from collections.abc import Mapping

from tensorkeep.errors import InvalidTypeError
from tensorkeep.formats.remote.gcs import GcsObjects
from tensorkeep.formats.remote.http import HttpObjects
from tensorkeep.formats.remote.objects import MemoryObjects, Objects
from tensorkeep.formats.remote.s3 import S3Objects
from tensorkeep.formats.remote.storage import RemoteStorage
from tensorkeep.formats.remote.urls import Url
from tensorkeep.formats.storage import Storage, StorageOptions

__all__: list[str] = []

_KINDS: dict[str, type[Objects]] = {
    **dict.fromkeys(["s3", "s3a"], S3Objects),
    **dict.fromkeys(["gs", "gcs"], GcsObjects),
    **dict.fromkeys(["http", "https"], HttpObjects),
    "memory": MemoryObjects,
}


def remote_storage(text: str, options: StorageOptions) -> tuple[Storage, str]:
    """Return the storage for a URL, and the URL without its secrets, which the storage keeps."""
    if options is not None and not isinstance(options, Mapping):
        raise InvalidTypeError(f"storage_options must be a dict, not {type(options).__name__}.")
    url = Url(text)
    kind = Objects if url.chained else _KINDS.get(url.scheme, Objects)
    return RemoteStorage(kind(url, dict(options or {}))), url.path

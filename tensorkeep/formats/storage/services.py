"""Storage that is reached by a URL, through fsspec. docs/storage.md says what each kind can do."""

from __future__ import annotations

from collections.abc import Mapping

from tensorkeep.errors import InvalidTypeError
from tensorkeep.formats.storage import Storage, StorageOptions
from tensorkeep.formats.storage.gcs import GcsStore
from tensorkeep.formats.storage.http import HttpStore
from tensorkeep.formats.storage.object_store import MemoryStore, ObjectStore
from tensorkeep.formats.storage.remote import RemoteStorage
from tensorkeep.formats.storage.s3 import S3Store
from tensorkeep.formats.storage.url import Url

__all__: list[str] = []

_KINDS: dict[str, type[ObjectStore]] = {
    **dict.fromkeys(["s3", "s3a"], S3Store),
    **dict.fromkeys(["gs", "gcs"], GcsStore),
    **dict.fromkeys(["http", "https"], HttpStore),
    "memory": MemoryStore,
}


def remote_storage(text: str, options: StorageOptions) -> tuple[Storage, str]:
    """Return the storage for a URL, and the URL without its secrets, which the storage keeps."""
    if options is not None and not isinstance(options, Mapping):
        raise InvalidTypeError(f"storage_options must be a dict, not {type(options).__name__}.")
    url = Url(text)
    kind = ObjectStore if url.chained else _KINDS.get(url.scheme, ObjectStore)
    return RemoteStorage(kind(url, dict(options or {}))), url.path

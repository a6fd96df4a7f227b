"""Reach Azure's blob storage through the client that adlfs makes of its URLs and options.

adlfs's own calls would cut a name at a "#", and do not say which version they read.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from tensorkeep.executor import pause
from tensorkeep.formats.storage.base import Stat
from tensorkeep.formats.storage.object_store import (
    ANY,
    CONDITIONAL,
    DIRECTORY,
    MARK,
    PART_BYTES,
    Content,
    ObjectStore,
    ResentError,
    in_parts,
    part_of,
    size_of,
)
from tensorkeep.formats.storage.retries import Setback, setback_of

_T = TypeVar("_T")

#: The client's own retries wait 15 seconds and more, and hide that a write was sent again.
_ONCE = {"retry_total": 0}
_COPY_WAITS = (0.1, 0.3, 1, 2, 4)


class AzureStore(ObjectStore):
    declared = replace(CONDITIONAL, directories=True)  # An account may have a hierarchy.
    requirement = "adlfs"
    resends = True

    def connect(self) -> Any:
        import fsspec

        importlib.import_module("adlfs")
        self._fs = fsspec.core.url_to_fs(self.url.spell(self.url.host), **self.options)[0]
        container = self._fs.service_client.get_container_client(self.url.host.partition("@")[0])
        self.retries.service = container.url.partition("?")[0]
        return container

    def meaning(self, error: Exception) -> Exception:
        status, code = getattr(error, "status_code", None), _code(error)
        if code in ("BlobNotFound", "PathNotFound"):
            return FileNotFoundError(code)
        if code == "ContainerNotFound":
            return OSError(f"there is no container {self.url.host.partition('@')[0]!r}")
        if status == 412 or code == "BlobAlreadyExists":
            return FileExistsError(code)
        # To a caller with no login, a private container is 404 with another code.
        if status in (401, 403, 404) or code == "PublicAccessNotPermitted":
            return PermissionError(f"access is denied ({code or status})")
        return error

    def setback(self, error: Exception) -> Setback | None:
        import aiohttp

        errors = importlib.import_module("azure.core.exceptions")
        lost = (errors.ServiceRequestError, errors.ServiceResponseError, errors.IncompleteReadError)
        if isinstance(error, (*lost, aiohttp.ClientError)):
            return Setback(answered=False)
        if isinstance(error, errors.HttpResponseError) and error.response is not None:
            return setback_of(error.status_code, error.response.headers)
        return super().setback(error)

    def _call(self, request: Callable[[], Coroutine[Any, Any, _T]]) -> _T:
        return self.ask(lambda: self.run(request(), self.retries.timeout()))

    def _blob(self, key: str) -> Any:
        return self.client.get_blob_client(key.partition("/")[2])

    def _listed(self, key: str, limit: int | None = None) -> list[str] | None:
        prefix, container = (name := key.partition("/")[2]) and name + "/", self.client

        async def page(token: str | None) -> tuple[list[str], str | None]:
            pages = container.walk_blobs(prefix or None, results_per_page=limit, **_ONCE).by_page(
                token
            )
            found = [each.name async for each in await anext(pages)]
            return found, pages.continuation_token

        with suppress(PermissionError):
            names, token = self._call(lambda: page(None))
            while token and not (limit and names):
                more, token = self._call(lambda: page(token))  # noqa: B023
                names += more
            return [each.removeprefix(prefix).rstrip("/") for each in names]
        return None

    def _properties(self, key: str) -> tuple[Stat | None, dict[str, str]]:
        """Return what is known of a blob, and its metadata."""
        blob = self._blob(key)
        with suppress(FileNotFoundError):
            found = self._call(lambda: blob.get_blob_properties(**_ONCE))
            return _stat(found, found.size), {
                k.lower(): x for k, x in (found.metadata or {}).items()
            }
        return None, {}

    def _head(self, key: str) -> Stat | None:
        stat, metadata = self._properties(key)
        is_folder = "true" in (metadata.get("hdi_isfolder"), metadata.get("is_directory"))
        return DIRECTORY if is_folder else stat

    def mark_of(self, key: str) -> str | None:
        return self._properties(key)[1].get(MARK)

    def stat(self, key: str) -> Stat | None:
        if "/" not in key:
            return DIRECTORY
        if len(os.fsencode(key)) > 1024 or not key.isprintable():
            return None  # Text from a checkpoint that no blob could be called.
        return self._head(key) or (DIRECTORY if self._listed(key, 1) else None)

    def names(self, key: str) -> list[str] | None:
        return self._listed(key)

    def get(self, key: str, start: int, stop: int, seen: Stat | None = None) -> tuple[bytes, Stat]:
        blob = self._blob(key)

        async def fetch() -> tuple[bytes, Stat]:
            stream = await blob.download_blob(start, stop - start, **_ONCE)
            size = stream.properties.content_range.rpartition("/")[2]
            return await stream.readall(), _stat(stream.properties, int(size))

        try:
            return self._call(fetch)
        except Exception as error:
            if getattr(error, "status_code", None) != 416:
                raise
        if (stat := self._head(key)) is None:
            raise FileNotFoundError(key)
        return b"", stat

    def put(self, key: str, content: Content, expected: Stat | None, mark: str = "") -> None:
        blob, match = self._blob(key), importlib.import_module("azure.core").MatchConditions
        how: dict[str, Any] = {**_ONCE, "metadata": {MARK: mark} if mark else None}
        if expected is None:
            how["match_condition"] = match.IfMissing
        elif expected != ANY:
            how |= {"etag": expected.tag, "match_condition": match.IfNotModified}
        if (size := size_of(content)) <= 2 * PART_BYTES:
            data = part_of(content, 0, size)
            self.send(lambda: self.run(blob.upload_blob(data, overwrite=True, **how)))
            return

        def send(number: int, data: bytes) -> str:
            block = os.urandom(16).hex()  # Uploads to one blob share the names of their blocks.
            self.ask(lambda: self.run(blob.stage_block(block, data, **_ONCE)))
            return block

        blocks = in_parts(content, send)
        try:
            self.send(lambda: self.run(blob.commit_block_list(blocks, **how)))
        except Exception as error:
            if _code(error) == "InvalidBlockList":  # Another's commit has discarded them.
                raise ResentError(key) from None
            raise

    def copy(self, source: str, key: str) -> bool:
        blob, url = self._blob(key), self._blob(source).url
        begun = self._call(lambda: blob.start_copy_from_url(url, **_ONCE))
        status = begun["copy_status"]
        for seconds in _COPY_WAITS:  # Within an account, a copy is usually complete at once.
            if status == "pending" and pause(seconds):
                status = self._call(lambda: blob.get_blob_properties(**_ONCE)).copy.status
        if status == "pending":
            self._call(lambda: blob.abort_copy(begun["copy_id"], **_ONCE))
        return bool(status == "success")

    def delete(self, key: str) -> None:
        blob = self._blob(key)
        self._call(lambda: blob.delete_blob(**_ONCE))

    def remove_directory(self, key: str) -> None:
        if "/" in key and self._head(key) == DIRECTORY and self._listed(key, 1) == []:
            self.delete(key)


def _stat(properties: Any, size: int) -> Stat:
    return Stat("file", size, properties.last_modified.timestamp(), properties.etag)


def _code(error: Exception) -> str:
    """Return Azure's name for a failure."""
    code = getattr(error, "error_code", None)
    return str(getattr(code, "value", code) or "")

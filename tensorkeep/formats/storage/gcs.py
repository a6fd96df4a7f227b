"""Reach Google Cloud Storage through gcsfs."""

from __future__ import annotations

import importlib
import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from tensorkeep.formats.storage.base import Stat
from tensorkeep.formats.storage.file_systems import FileSystemStore
from tensorkeep.formats.storage.object_store import (
    ANY,
    CONDITIONAL,
    DIRECTORY,
    MARK,
    Content,
    HiddenError,
)
from tensorkeep.formats.storage.retries import Setback, setback_of


class GcsStore(FileSystemStore):
    declared = CONDITIONAL
    rooted = True
    requirement = "gcsfs"
    resends = True

    def connect(self) -> Any:
        gcsfs = importlib.import_module("gcsfs")
        if not hasattr(gcsfs.retry, "GenerationMismatchError"):  # It would drop the condition.
            self.declared = replace(CONDITIONAL, compare_and_swap=False)
        fs = gcsfs.GCSFileSystem(**self.options | {"use_listings_cache": False})
        endpoint = self.options.get("endpoint_url") or os.environ.get("STORAGE_EMULATOR_HOST")
        self.retries.service = "gs", endpoint, self.url.host
        # The right to work with objects includes listing them, but not looking at their bucket.
        listing = partial(fs.call, "GET", "b/{}/o", self.url.host, maxResults=1)
        try:
            self.ask(lambda: listing(timeout=self.retries.timeout()))
        except FileNotFoundError:
            raise OSError(f"there is no bucket {self.url.host!r}") from None
        except HiddenError:  # Its objects may still be readable.
            pass
        return fs

    def key(self, inner: str) -> str:
        return inner

    def meaning(self, error: Exception) -> Exception:
        if type(error).__name__ == "GenerationMismatchError":
            return FileExistsError(str(error))
        # Without a login, what is private or missing is 401. With one, it is 403.
        if _status(error) == 401 or (type(error) is OSError and str(error).startswith("Forbidden")):
            return HiddenError(f"access is denied ({' '.join(str(error).split())})")
        return error

    def setback(self, error: Exception) -> Setback | None:
        import aiohttp
        import requests

        if isinstance(error, aiohttp.ClientError | requests.ConnectionError):
            return Setback(answered=False)
        return setback_of(_status(error)) or super().setback(error)

    def stat(self, key: str) -> Stat | None:
        self.client  # noqa: B018 (connecting checks the bucket)
        return super().stat(key) if "/" in key else DIRECTORY

    def _tag(self, info: dict[str, Any]) -> object:
        return info.get("generation")

    def names(self, key: str) -> list[str] | None:
        with suppress(HiddenError):
            return super().names(key)
        return None

    def _range(self, key: str, start: int, stop: int) -> bytes:
        try:
            return super()._range(key, start, stop)
        except Exception as error:
            if _status(error) != 416:
                raise
            return b""

    def fetch(self, key: str, limit: int) -> bytes:
        return self._range(key, 0, limit)

    def put(self, key: str, content: Content, expected: Stat | None, mark: str = "") -> None:
        self.client  # noqa: B018 (connecting settles the guarantees)
        condition: dict[str, Any] = {}
        if expected is None:
            condition = {"mode": "create"}
        elif expected != ANY and self.guarantees.compare_and_swap:
            condition = {"if_generation_match": expected.tag}
        else:
            self.require(key, expected)
        metadata = {MARK: mark} if mark else None
        self.send(partial(self._write, key, content, metadata=metadata, **condition))

    def mark_of(self, key: str) -> str | None:
        with suppress(FileNotFoundError):
            found: dict[str, str] = self.ask(partial(self.client.info, key)).get("metadata") or {}
            return found.get(MARK)
        return None

    def copy(self, source: str, key: str) -> bool:
        self.ask(partial(self.client.cp_file, source, key))
        return True

    def put_unlisted(self, key: str, data: Content) -> None:
        self.put(key, data, ANY)


def _status(error: Exception) -> int | None:
    """Return the HTTP status in one of gcsfs's errors."""
    code = getattr(error, "code", None) if type(error).__name__ == "HttpError" else None
    return int(str(code)) if str(code).isdecimal() else None

"""Read files from a web server, through the session of fsspec's HTTP file system.

Its own reads would take a whole file for the part that was asked for if the server ignores Range,
and would report a server that cannot be reached as a missing file.
"""

from __future__ import annotations

import asyncio
import html
import inspect
import re
import tempfile
import threading
import weakref
from collections.abc import Awaitable, Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urljoin, urlsplit

from tensorkeep.formats.storage.base import Stat
from tensorkeep.formats.storage.object_store import (
    CONTACT_SECONDS,
    DIRECTORY,
    HiddenError,
    ObjectStore,
)
from tensorkeep.formats.storage.url import Url

_T = TypeVar("_T")

#: With no Range, a read that begins later than this keeps a copy of the file instead.
_SKIP_BYTES = 256 << 10
_KEPT_COPIES = 32
_MAX_LISTING_BYTES = 16 << 20
_PAUSES_SECONDS = (0.2, 1.0, None)
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


class HttpStore(ObjectStore):
    rooted = True
    lists_all = False  # Any page can stand where a listing would.
    requirement = "aiohttp"

    def __init__(self, url: Url, options: dict[str, Any]) -> None:
        super().__init__(url, options)
        self._copies: dict[str, _Download] = {}
        self._copying = threading.Lock()
        self._ranges = True
        self._answered = False

    @property
    def read_only(self) -> str:
        return "HTTP can only be read"

    def connect(self) -> Any:
        import aiohttp
        import fsspec

        fs = fsspec.filesystem("http", **self.options)
        self._session = self.run(fs.set_session())
        # The same options may be meant for the other end of a conversion too.
        known = inspect.signature(aiohttp.ClientSession._request).parameters
        self._arguments = {name: value for name, value in fs.kwargs.items() if name in known}
        if "timeout" not in fs.client_kwargs:
            timeout = aiohttp.ClientTimeout(total=None, sock_connect=5, sock_read=30)
            self._arguments.setdefault("timeout", timeout)
        return fs

    def advice(self, error: Exception) -> str:
        if isinstance(error, PermissionError):
            return "Check the URL, and the credentials in it or in the headers of storage_options."
        return super().advice(error)

    def key(self, inner: str) -> str:
        host, slash, path = inner.partition("/")
        # What the user wrote may be escaped already. The names that were joined to it are not.
        path = re.sub("%(?![0-9A-Fa-f]{2})", "%25", path)
        path = quote(path, "/%:@!$&'()*+,;=", errors="surrogateescape")
        return f"{self.url.scheme}://{self.url.userinfo}{host}{slash}{path}"

    def _request(
        self, method: str, key: str, take: Callable[[Any], Awaitable[_T]], **headers: str
    ) -> _T:
        """Send a request, retrying transient failures, and return `take(response)`."""
        self.fs  # noqa: B018 (connects)
        import aiohttp
        import yarl

        query = quote(self.url.tail.partition("#")[0], "?/%:@!$&'()*+,;=[]")
        address = yarl.URL(key + query, encoded=True)
        headers = {**(self._arguments.get("headers") or {}), **headers}
        headers["Accept-Encoding"] = "identity"  # Offsets count the bytes of the file itself.
        arguments = {"allow_redirects": True, **self._arguments, "headers": headers}

        async def attempts() -> _T:
            for pause in _PAUSES_SECONDS:
                try:
                    async with self._session.request(method, address, **arguments) as answer:
                        self._answered = True
                        if pause is None or answer.status not in _TRANSIENT_STATUSES:
                            return await take(answer)
                except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
                    if pause is None or isinstance(error, TimeoutError):
                        raise
                await asyncio.sleep(pause)
            raise AssertionError("the last attempt returns or raises")

        first = method == "HEAD" and not self._answered
        return self.run(attempts(), CONTACT_SECONDS if first else None)

    def stat(self, key: str) -> Stat | None:
        async def head(answer: Any) -> Stat | None:
            if answer.status in (400, 401, 403, 405, 501):  # A signed URL is good for GET alone.
                return None
            return await first_byte(answer)

        async def first_byte(answer: Any) -> Stat | None:
            if answer.status != 416:
                _check(answer)
            # A server sends the client on from a directory's name to the name with a slash.
            if answer.url.path.endswith("/") and answer.content_type == "text/html":
                return DIRECTORY
            return _stat(answer)

        try:
            return (
                self._request("HEAD", key, head)
                or self._request("GET", key, first_byte, Range="bytes=0-0")
                or self._copy(key).stat
            )
        except FileNotFoundError:
            return None

    def names(self, key: str) -> list[str] | None:
        async def links(answer: Any) -> list[str] | None:
            if answer.status != 200 or answer.content_type != "text/html":
                return None
            page = (await _read(answer, _MAX_LISTING_BYTES)).decode(errors="replace")
            here, names = urlsplit(str(answer.url)), []
            folder = unquote(here.path).rstrip("/")
            for _, link in re.findall(r"""href=(["'])([^"'<>]{1,4096})\1""", page, re.IGNORECASE):
                with suppress(ValueError):
                    there = urlsplit(urljoin(str(answer.url), html.unescape(link)))
                    parent, _, name = unquote(there.path).rstrip("/").rpartition("/")
                    if (there.netloc, parent) == (here.netloc, folder):
                        names.append(name)
            return names

        return self._request("GET", key + "/", links)

    def get(self, key: str, start: int, stop: int) -> tuple[bytes, Stat]:
        more, stat = self._get_some(key, start, stop)
        parts = [more]
        while more and (start := start + len(more)) < min(stop, stat.size):
            more, now = self._get_some(key, start, stop)  # Some servers cap a range.
            if now != stat:
                raise OSError("the file changed while it was being read")
            parts.append(more)
        return b"".join(parts), stat

    def _get_some(self, key: str, start: int, stop: int) -> tuple[bytes, Stat]:
        async def part(answer: Any) -> tuple[bytes, Stat] | None:
            stat = _stat(answer)
            if answer.status == 416:
                return b"", stat or Stat("file")
            _check(answer)
            if stat is None:
                return None
            if answer.status == 206:
                if not answer.headers["Content-Range"].startswith(f"bytes {start}-"):
                    raise OSError("the server sent another part of the file than was asked for")
                return await _read(answer, stop - start), stat
            self._ranges = False
            return None if start > _SKIP_BYTES else ((await _read(answer, stop))[start:], stat)

        if key not in self._copies and (self._ranges or start <= _SKIP_BYTES):
            found = self._request("GET", key, part, Range=f"bytes={start}-{stop - 1}")
            if found is not None:
                return found
        return self._copy(key).get(start, stop)

    def _copy(self, key: str) -> _Download:
        """Return the whole file, downloading it unless it is among the last few used."""

        async def download(answer: Any) -> _Download:
            _check(answer)
            copy, size = _Download(), 0
            async for block in answer.content.iter_chunked(1 << 20):
                size += copy.file.write(block)
            copy.stat = _stat(answer) or Stat("file", size)
            return copy

        with self._copying:
            copy = self._copies.pop(key, None) or self._request("GET", key, download)
            self._copies[key] = copy
            for old in list(self._copies)[:-_KEPT_COPIES]:
                del self._copies[old]
        return copy


class _Download:
    """A whole download, in a temporary file that has no name and ends with this object."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.stat = Stat("file")
        self._lock = threading.Lock()
        weakref.finalize(self, self.file.close)

    def get(self, start: int, stop: int) -> tuple[bytes, Stat]:
        with self._lock:
            self.file.seek(start)
            return self.file.read(max(min(stop, self.stat.size) - start, 0)), self.stat


def _check(answer: Any) -> None:
    problem = f"the server answered {answer.status} {answer.reason}"
    if answer.status in (404, 410, 414):
        raise FileNotFoundError(problem)
    if answer.status in (401, 403):
        raise HiddenError(problem)
    if answer.status not in (200, 206):
        raise OSError(problem)


def _stat(answer: Any) -> Stat | None:
    """Return what the headers say of the whole file, unless they leave its size unknown."""
    headers = answer.headers
    size = headers.get("Content-Length" if answer.status == 200 else "Content-Range", "")
    size = size.rpartition("/")[2]
    if not size.isdecimal() or headers.get("Content-Encoding", "identity") != "identity":
        return None
    modified = 0.0
    with suppress(ValueError):
        modified = parsedate_to_datetime(headers.get("Last-Modified", "")).timestamp()
    return Stat("file", int(size), modified, headers.get("ETag", "").removeprefix("W/"))


async def _read(answer: Any, limit: int) -> bytes:
    blocks = []
    while limit and (block := await answer.content.read(min(limit, 1 << 20))):
        blocks.append(block)
        limit -= len(block)
    return b"".join(blocks)

"""Read files from a web server, through the session of fsspec's HTTP file system.

Its own reads would take a whole file for the part that was asked for if the server ignores Range,
and would report a server that cannot be reached as a missing file.
"""

from __future__ import annotations

import asyncio
import html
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
    DIRECTORY,
    Guarantees,
    HiddenError,
    ObjectStore,
)
from tensorkeep.formats.storage.retries import Setback, setback_of
from tensorkeep.formats.storage.url import Url

_T = TypeVar("_T")

#: With no Range, a read that begins later than this keeps a copy of the file instead.
_SKIP_BYTES = 256 << 10
_KEPT_COPIES = 32
_MAX_LISTING_BYTES = 16 << 20
#: How often to ask for the version that was opened, since mirrors may take turns to answer.
_MIRROR_TRIES = 32
#: The same options may be meant for the other end of a conversion too, so no others are passed on.
_REQUEST_OPTIONS = (
    *("headers", "auth", "cookies", "params", "timeout", "allow_redirects", "max_redirects"),
    *("proxy", "proxy_auth", "proxy_headers", "ssl", "ssl_context", "verify_ssl", "fingerprint"),
    *("server_hostname", "skip_auto_headers", "read_bufsize", "trace_request_ctx", "middlewares"),
    *("max_line_size", "max_field_size"),
)
#: Use http_proxy and its kin, and leave alone the signed URL that a redirect gives.
_SESSION_OPTIONS = {"trust_env": True, "requote_redirect_url": False}


class _BusyError(OSError):
    def __init__(self, problem: str, setback: Setback) -> None:
        super().__init__(problem)
        self.setback = setback


class HttpStore(ObjectStore):
    declared = Guarantees(listing=False)  # Any page can stand where a listing would.
    requirement = "aiohttp"
    read_only = "HTTP can only be read"

    def __init__(self, url: Url, options: dict[str, Any]) -> None:
        super().__init__(url, options)
        self._copies: dict[str, _Download] = {}
        self._copying = threading.Lock()
        self._ranges = True

    def connect(self) -> Any:
        import aiohttp
        import fsspec

        session = _SESSION_OPTIONS | (self.options.get("client_kwargs") or {})
        fs = fsspec.filesystem("http", **self.options | {"client_kwargs": session})
        self._arguments = {k: v for k, v in self.options.items() if k in _REQUEST_OPTIONS}
        if "timeout" not in session:
            timeout = aiohttp.ClientTimeout(total=None, sock_connect=5, sock_read=30)
            self._arguments.setdefault("timeout", timeout)
        self._fs = fs  # It closes the session when it is dropped.
        return self.run(fs.set_session())

    def setback(self, error: Exception) -> Setback | None:
        import aiohttp

        if isinstance(error, aiohttp.ClientConnectionError | aiohttp.ClientPayloadError):
            return Setback(answered=False)
        return error.setback if isinstance(error, _BusyError) else super().setback(error)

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

    def _request(self, key: str, take: Callable[[Any], Awaitable[_T]], **headers: str) -> _T:
        """Send a GET, retrying failures that may pass, and return `take(response)`."""
        session = self.client
        import yarl

        query = quote(self.url.tail.partition("#")[0], "?/%:@!$&'()*+,;=[]")
        address = yarl.URL(key + query, encoded=True)
        headers = {**(self._arguments.get("headers") or {}), **headers}
        headers["Accept-Encoding"] = "identity"  # Offsets count the bytes of the file itself.
        arguments = {"allow_redirects": True, **self._arguments, "headers": headers}

        async def attempt() -> _T:
            async with await asyncio.wait_for(
                session.get(address, **arguments), self.retries.timeout()
            ) as answer:
                return await take(answer)

        return self.ask(lambda: self.run(attempt()))

    def stat(self, key: str) -> Stat | None:
        """Ask for the first byte. HEAD may be refused, or be told of another version than GET."""

        async def first_byte(answer: Any) -> Stat | None:
            if answer.status != 416:
                _check(answer)
            # A server sends the client on from a directory's name to the name with a slash.
            if answer.url.path.endswith("/") and answer.content_type == "text/html":
                return DIRECTORY
            await _read(answer, 1)  # With the body read, the connection can serve again.
            return _stat(answer)

        try:
            return self._request(key, first_byte, Range="bytes=0-0") or self._copy(key).stat
        except FileNotFoundError:
            return None

    def names(self, key: str) -> list[str] | None:
        async def links(answer: Any) -> list[str] | None:
            if answer.status != 500 and setback_of(answer.status):  # A listing may be a fault.
                _check(answer)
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

        return self._request(key + "/", links)

    def get(self, key: str, start: int, stop: int, seen: Stat | None = None) -> tuple[bytes, Stat]:
        more, stat = self._get_some(key, start, stop, seen)
        parts = [more]
        while more and (start := start + len(more)) < min(stop, stat.size):
            more, now = self._get_some(key, start, stop, stat)  # Some servers cap a range.
            if now != stat:
                raise OSError("the file changed while it was being read")
            parts.append(more)
        return b"".join(parts), stat

    def _get_some(self, key: str, start: int, stop: int, seen: Stat | None) -> tuple[bytes, Stat]:
        async def part(answer: Any) -> tuple[bytes, Stat] | None:
            stat = _stat(answer, seen)
            if answer.status == 416:
                return b"", stat or Stat("file")
            _check(answer)
            if stat is None:
                return None
            if seen and stat != seen:
                return b"", stat
            if answer.status == 206:
                if not answer.headers["Content-Range"].startswith(f"bytes {start}-"):
                    raise OSError("the server sent another part of the file than was asked for")
                return await _read(answer, stop - start), stat
            self._ranges = False
            return None if start > _SKIP_BYTES else ((await _read(answer, stop))[start:], stat)

        tries = 0
        while True:
            found, tries = None, tries + 1
            if key not in self._copies and (self._ranges or start <= _SKIP_BYTES):
                found = self._request(key, part, Range=f"bytes={start}-{stop - 1}")
            if found is None:
                data, stat = self._copy(key).get(start, stop)
                return data, seen if seen and _is_same(stat, seen) else stat
            if (
                seen is None
                or found[1] == seen
                or found[1].size != seen.size
                or tries == _MIRROR_TRIES
            ):
                return found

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
            copy = self._copies.pop(key, None) or self._request(key, download)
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
    if setback := setback_of(answer.status, answer.headers):
        raise _BusyError(problem, setback)
    if answer.status not in (200, 206):
        raise OSError(problem)


def _is_same(one: Stat, other: Stat) -> bool:
    """Compare two versions by their ETags if both have one, since mirrors differ in time."""
    if one.tag and other.tag:
        return (one.size, one.tag) == (other.size, other.tag)
    return one.size == other.size and (
        one.modified == other.modified or not one.modified * other.modified
    )


def _stat(answer: Any, seen: Stat | None = None) -> Stat | None:
    """Return what the headers say of the whole file, unless they leave its size unknown.

    If that is the version `seen`, return `seen` itself.
    """
    headers = answer.headers
    size = headers.get("Content-Length" if answer.status == 200 else "Content-Range", "")
    size = size.rpartition("/")[2]
    if not size.isdecimal() or headers.get("Content-Encoding", "identity") != "identity":
        return None
    modified = 0.0
    with suppress(ValueError):
        modified = parsedate_to_datetime(headers.get("Last-Modified", "")).timestamp()
    stat = Stat("file", int(size), modified, headers.get("ETag", "").removeprefix("W/"))
    return seen if seen and _is_same(stat, seen) else stat


async def _read(answer: Any, limit: int) -> bytes:
    blocks = []
    while limit and (block := await answer.content.read(min(limit, 1 << 20))):
        blocks.append(block)
        limit -= len(block)
    return b"".join(blocks)

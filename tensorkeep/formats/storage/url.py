"""Split a URL into a path that is safe to show and to join names to, and the rest.

    simplecache:: https:// user:secret@ host/run/model ?token=secret
    -------------- scheme   userinfo    ------------- tail

In zip://model::s3://bucket/runs.zip the first link has the path, and the others are the tail.
"""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from urllib.parse import unquote

_SECRET_OPTION = re.compile(
    "key|secret|token|pass|auth|credential|connection|headers|cookies|sas|params"
)


class Url:
    """The parts of a URL. `path` is the URL without its `userinfo` and `tail`."""

    def __init__(self, text: str) -> None:
        self.written = text
        self._start, rest = text.split("://", 1)
        #: The links before the scheme, such as caches.
        *self.links, self.scheme = self._start.lower().split("::")
        web = self.scheme in ("http", "https")
        version = r"|\?versionId=" if self.scheme in ("s3", "s3a") else ""
        cut = re.search(r"[?#]" if web else r"::(?=[A-Za-z][\w+.-]+(://|::|\Z))" + version, rest)
        rest, self.tail = (rest[: cut.start()], rest[cut.start() :]) if cut else (rest, "")
        self.chained = bool(self.links) or self.tail.startswith("::")
        # Elsewhere a name with no password is no secret, and may be part of the address.
        login = re.match(r"[^/]*@" if web else r"[^/:]*:[^/]*@", rest)
        self.userinfo = login[0] if login and self.scheme != "memory" else ""
        rest = rest[len(self.userinfo) :]
        self.host = rest.split("/")[0]
        self.path = f"{self._start}://{rest}"

    def inner(self, path: str) -> str | None:
        """Return what follows the scheme in `path`, normalised, or None for another scheme.

        os.path leaves fewer than two slashes after the scheme when it splits a URL at the top.
        """
        start, colon = path[: len(self._start)], path[len(self._start) : len(self._start) + 1]
        if (start, colon) != (self._start, ":"):
            return None
        rest = path[len(start) + 1 :].replace(os.sep, "/")
        inner = posixpath.normpath("/" + rest.lstrip("/")).lstrip("/")
        return "/" + inner if self.path.startswith(f"{start}:///") else inner

    def spell(self, inner: str) -> str:
        """Return the full path for what `inner` gave."""
        return f"{self._start}://{inner}"

    def redact(self, text: str, options: Mapping[str, object]) -> str:
        """Take the secrets of this URL, of `options` and of any other URL out of a message."""
        text = re.sub(r"(://)[^/\s]*@", r"\1", text)
        text = re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", text)
        password = self.userinfo[:-1].split(":", 1)[-1]
        secrets = [*_secrets(options), password, unquote(password), self.tail]
        for secret in sorted(secrets, key=len, reverse=True):
            text = text.replace(secret, "***") if len(secret) > 3 else text
        return text


def _secrets(value: object, secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, each in value.items():
            yield from _secrets(each, secret or bool(_SECRET_OPTION.search(str(name).lower())))
    elif isinstance(value, tuple | list):
        for each in value:
            yield from _secrets(each, secret)
    elif secret and isinstance(value, str):
        yield value

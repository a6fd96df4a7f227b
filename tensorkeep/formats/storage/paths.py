"""Join and split the paths of any storage: a URL has slashes even where the disk has backslashes.

os.path's `split`, `dirname` and `basename` are right for both, since Windows takes either.
"""

from __future__ import annotations

import os
import posixpath
import re

_URL = re.compile(r"([A-Za-z][\w+.-]+::)*[A-Za-z][\w+.-]+://")


def is_url(path: str) -> bool:
    return _URL.match(path) is not None


def native(path: str) -> str:
    """Spell a local path with this system's separator alone, so that equal paths are equal text."""
    return path.replace("/", os.sep)


def join(directory: str, *names: str) -> str:
    """Join to a directory some names, which may have slashes."""
    if is_url(directory):
        return posixpath.join(directory, *names)
    return os.path.join(directory, *map(native, names))  # noqa: TID251


def trimmed(path: str) -> str:
    """Return `path` without the separators at its end."""
    return path.rstrip("/" + os.sep)


def parts(path: str) -> list[str]:
    """Return the names that make up `path`."""
    return native(trimmed(path)).split(os.sep)

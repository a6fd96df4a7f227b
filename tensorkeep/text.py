"""Format names, lists and sizes for messages, and decode the text files that people edit."""

from __future__ import annotations

import bisect
import codecs
import difflib
import re
import sys
from collections.abc import Callable, Iterable
from typing import TypeVar

_T = TypeVar("_T")

#: Looking for near names is quadratic, and more suggestions than this would not be read.
_MAX_HINTS = 20
_NEIGHBOURS = 40
#: The extra that installs each package, in a version that is known to work.
_EXTRAS = {
    "adlfs": "azure",
    "aiohttp": "http",
    "distributed": "dask",
    "gcsfs": "gcs",
    "huggingface_hub": "hub",
    "s3fs": "s3",
    **{name: name for name in ("gguf", "jax", "tensorboard", "tflite", "torch")},
}


def decode_edited(data: bytes, errors: str = "strict") -> str:
    """Decode a file that people edit by hand. Windows editors save with a BOM or as UTF-16."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig", errors)


def is_utf8(text: str) -> bool:
    """Tell whether `text` can be encoded, which it cannot if it has a surrogate."""
    return text.isascii() or not re.search("[\ud800-\udfff]", text)


def printable(text: str) -> str:
    """Escape whatever a terminal would act on or could not encode."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def abridged(items: Iterable[_T], limit: int) -> tuple[list[_T], str]:
    """Return the first `limit` items, and "and N more" for the rest, or "" if that is all."""
    items = list(items)
    return items[:limit], f"and {len(items) - limit:,} more" if len(items) > limit else ""


def quoted(items: Iterable[object], limit: int = 8, show: Callable[[object], str] = repr) -> str:
    """Join the first `limit` items with commas, and count the rest: "'a', 'b' and 3 more"."""
    first, more = abridged(items, limit)
    shown = ", ".join(map(show, first))
    return f"{shown} {more}" if more else shown


def _sorted_near(text: str, choices: list[str]) -> list[str]:
    choices = sorted(choices)
    at = bisect.bisect(choices, text)
    return choices[max(at - _NEIGHBOURS, 0) : at + _NEIGHBOURS]


def nearest_hint(text: str, choices: Iterable[str], earlier: int = 0) -> str:
    """Suggest the choices that resemble a misspelt `text`, as " (nearest: ...)", or return "".

    `earlier` is the number of problems before this one in the message. Only the first get hints.
    """
    if earlier >= _MAX_HINTS:
        return ""
    if len(found := list(choices)) > 4 * _NEIGHBOURS:  # Compare only those that begin or end alike.
        backwards = _sorted_near(text[::-1], [each[::-1] for each in found])
        found = list({*_sorted_near(text, found), *(each[::-1] for each in backwards)})
    nearest = difflib.get_close_matches(text, found)
    return f" (nearest: {quoted(nearest)})" if nearest else ""


def bullets(lines: Iterable[str], limit: int = sys.maxsize) -> str:
    """Return the first `limit` lines indented, to follow a heading, and count any others."""
    first, more = abridged(lines, limit)
    return "".join(f"\n  {printable(line)}" for line in first + [more] * bool(more)) + "\n"


def natural_order(text: str) -> list[str]:
    """Return a sort key under which ckpt-90 comes before ckpt-500."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", text)]


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, as in "1 tensor" or "1,200 tensors"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def byte_size(nbytes: int) -> str:
    """Return a size in binary units, as in "1.5 MiB"."""
    size = float(nbytes)
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{nbytes} B" if unit == "B" else f"{size:.1f} {unit}"


def install_hint(package: str) -> str:
    """Say how to install a missing package, by its extra if there is one."""
    if (extra := _EXTRAS.get(package)) is None:
        return f"Run: pip install {package}"
    return f"Run: pip install 'tensorkeep[{extra}]' (or pip install {package})"


def tensors_and_size(count: int, nbytes: int) -> str:
    return f"{counted(count, 'tensor')} ({byte_size(nbytes)})"

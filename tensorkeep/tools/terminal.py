"""Print results and progress. Lines fit a terminal, and stay whole and plain in a pipe."""

from __future__ import annotations

import json
import os
import shutil
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from tensorkeep.text import printable

if TYPE_CHECKING:
    from tensorkeep.tensors import TensorInfo

Style = Literal["", "bold", "faint", "red", "green"]
_CODES = {"bold": 1, "faint": 2, "red": 31, "green": 32}


@dataclass(frozen=True, slots=True)
class Screen:
    """The width, colour and encoding of standard output.

    Its methods escape the text that they are given, so only our own colour codes are printed.
    """

    is_terminal: bool
    width: int
    colour: bool
    unicode: bool

    @staticmethod
    def current() -> Screen:
        is_terminal = sys.stdout is not None and sys.stdout.isatty()
        plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
        return Screen(
            is_terminal,
            width=max(shutil.get_terminal_size().columns, 60),
            colour=is_terminal and not plain,
            unicode=(getattr(sys.stdout, "encoding", "") or "").lower().startswith("utf"),
        )

    def paint(self, text: str, style: Style = "") -> str:
        """Return printable text, in `style` if the screen has colour."""
        text = printable(text)
        return f"\x1b[{_CODES[style]}m{text}\x1b[0m" if self.colour and style and text else text

    def wrapped(self, text: str, style: Style = "", indent: str = "  ") -> Iterator[str]:
        """Give `text` as one line in a pipe, and as lines that fit on a terminal."""
        text = printable(text)
        for line in cut(text, self.width, indent) if self.is_terminal else [text]:
            yield self.paint(line, style)


def columns(text: str) -> int:
    """Return how many columns printable text takes."""
    if text.isascii():
        return len(text)
    wide = sum(unicodedata.east_asian_width(char) in "WF" for char in text)
    return len(text) + wide - sum(unicodedata.combining(char) > 0 for char in text)


def cut(text: str, width: int, indent: str = "") -> Iterator[str]:
    """Break printable text after a space or a slash where there is one. Nothing is left out."""
    while columns(text) > width:
        end = width
        while end > len(indent) + 1 and columns(text[:end]) > width:
            end -= 1
        start = len(indent) + 8
        end = text.rfind(" ", start, end + 1) + 1 or text.rfind("/", start, end) + 1 or end
        yield text[:end].rstrip()
        text = indent + text[end:].lstrip()
    yield text


def kind(info: TensorInfo) -> str:
    """Return a dtype and shape, as in "float32 [6, 3]"."""
    return f"{info.tf_dtype or info.dtype} {list(info.shape)}"


def number(value: float, digits: int = 4) -> str:
    return str(value) if isinstance(value, int) else f"{value:.{digits}g}"


def print_lines(lines: Iterable[str]) -> None:
    print("\n".join(lines))


def print_wrapped(*texts: str, style: Style = "") -> None:
    """Print each text on a line of its own, wrapped if standard output is a terminal."""
    for text in texts:
        print_lines(Screen.current().wrapped(text, style))


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))

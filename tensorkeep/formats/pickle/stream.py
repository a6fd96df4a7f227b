"""Unpickle from a file of any size, by leaving its long strings where they lie."""

from __future__ import annotations

import codecs
import io
from collections.abc import Callable, Iterator
from typing import Any, Literal

from tensorkeep.formats.pytorch.pickles import Budget, EndOfPickleError, InertUnpickler
from tensorkeep.formats.pytorch.strings import EncodedText, LongString
from tensorkeep.formats.singlefile.nested import Window
from tensorkeep.formats.singlefile.sources import ByteSource, as_file

LONG_BYTES = 1024
_CHUNK_BYTES = 64 << 10
#: The opcodes whose string follows its length: the width of that length, and the string's kind.
_COUNTED: dict[str, tuple[int, Literal["bytes", "text", "python 2"]]] = {
    "BINBYTES": (4, "bytes"),
    "BINBYTES8": (8, "bytes"),
    "BYTEARRAY8": (8, "bytes"),
    "BINSTRING": (4, "python 2"),
    "BINUNICODE": (4, "text"),
    "BINUNICODE8": (8, "text"),
}


class FileUnpickler(InertUnpickler):
    """An unpickler that gives a `LongString` for each string of `LONG_BYTES` or more."""

    def __init__(self, source: ByteSource, budget: Budget) -> None:
        super().__init__(as_file(source), source.size, budget)
        self._source = source
        self.is_python_2 = False

    def take(self, size: int) -> LongString:
        """Pass over the next `size` bytes, and return them as a long string."""
        self.skip(size)
        return LongString(Window(self._source, self.position - size, size), "bytes")

    def _argument(self, name: str, read: Callable[[Any], Any]) -> Any:
        self.is_python_2 |= name.endswith("STRING")
        if name in _COUNTED:
            width, kind = _COUNTED[name]
            size = int.from_bytes(self._peek(self._stream.read(width)), "little")
            if size >= LONG_BYTES:
                self.skip(width)
                if kind != "text":
                    return LongString(self.take(size).source, kind)
                return LongString(self._text(size, codecs.utf_8_decode), kind)
        elif name in ("STRING", "UNICODE"):
            start = self._peek(self._stream.readline(LONG_BYTES))
            if len(start) == LONG_BYTES and not start.endswith(b"\n"):
                return self._line(start[:1] if name == "STRING" else b"")
        return super()._argument(name, read)

    def _peek(self, taken: bytes) -> bytes:
        """Put back the bytes that were just taken from the stream, and return them."""
        self._stream.seek(-len(taken), io.SEEK_CUR)
        return taken

    def _line(self, quote: bytes) -> LongString:
        """Pass over a string of protocol 0. Python 2's `str` has a `quote` at each end."""
        length, part = 0, b""
        while not part.endswith(b"\n"):
            if not (part := self._stream.readline(_CHUNK_BYTES)):
                raise EndOfPickleError
            length += len(part)
        self.skip(len(quote))
        decode = codecs.unicode_escape_decode if quote else codecs.raw_unicode_escape_decode
        text = self._text(length - 2 * len(quote) - 1, decode)
        if quote not in b"'\"" or self.read(len(quote) + 1) != quote + b"\n":
            raise ValueError("a string is not in quotes")
        return LongString(text, "python 2" if quote else "text")

    def _text(self, size: int, decode: Any) -> EncodedText:
        start = self.position
        if size > self._size - start:
            raise EndOfPickleError

        def chunks() -> Iterator[bytes]:
            for at in range(0, size, _CHUNK_BYTES):
                yield self._stream.read(min(size - at, _CHUNK_BYTES))

        self.position += size
        return EncodedText(self._source, start, chunks(), decode)

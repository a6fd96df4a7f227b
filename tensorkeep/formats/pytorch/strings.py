"""The long strings of a pickle, which stay in the file because they may be an array's bytes.

Python 3 has no opcode for bytes below protocol 3, and spells them as Latin-1 text. Protocol 0
writes every string with escapes. Such a string has no fixed width, so it is read through an index
of places where decoding can begin.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from tensorkeep.formats.pytorch.pickles import STEP_BYTES, Budget, python_2_string
from tensorkeep.formats.singlefile.nested import Window
from tensorkeep.formats.singlefile.sources import ByteSource, MemorySource, parsing, read_all

#: Given bytes, a policy for errors and whether they are the last, gives text and the bytes used.
Decoder = Callable[[bytes, str, bool], tuple[str, int]]

_CHUNKS_A_READ = 32


class EncodedText:
    """A `ByteSource` whose bytes are the characters of a text that begins at `start` of `source`.

    `chunks` are the text's stored bytes. They are decoded once, for the index, and not kept.
    """

    in_one_pass = False

    def __init__(
        self, source: ByteSource, start: int, chunks: Iterable[bytes], decode: Decoder
    ) -> None:
        self.path, self._source, self._decode = source.path, source, decode
        #: Where each chunk begins and the last one ends, in the source and in the text.
        self._stored, self._decoded = [start], [0]
        rest = b""
        for chunk in chunks:
            text, used = decode(data := rest + chunk, "surrogatepass", False)
            if len(rest := data[used:]) > 10:  # The longest escape is \U0010ffff.
                raise ValueError("a string has an escape that does not end")
            self._stored.append(self._stored[-1] + used)
            self._decoded.append(self._decoded[-1] + len(text))
        if rest:
            raise ValueError("a string ends within a character")
        self.size = self._decoded[-1]

    def text(self, first: int = 0, last: int = -1) -> str:
        """Return the text from the start of the chunk `first` to that of the chunk `last`."""
        data = read_all(self._source, self._stored[first], self._stored[last])
        return self._decode(data, "surrogatepass", True)[0]

    def read_into(self, offset: int, out: memoryview) -> None:
        stop = offset + len(out)
        end = bisect_left(self._decoded, stop)
        for first in range(bisect_right(self._decoded, offset) - 1, end, _CHUNKS_A_READ):
            last, start = min(first + _CHUNKS_A_READ, end), self._decoded[first]
            with parsing(self.path, lambda _: "the text that spells some bytes is damaged"):
                data = memoryview(self.text(first, last).encode("latin-1"))
                low, high = max(offset, start), min(stop, self._decoded[last])
                out[low - offset : high - offset] = data[low - start : high - start]


@dataclass(eq=False, slots=True)
class LongString:
    """A string that was left in the file. One of Python 2 may be either bytes or text."""

    source: Window | EncodedText
    kind: Literal["bytes", "text", "python 2"]
    value: str | bytes | None = None


def loaded(budget: Budget, node: Any) -> Any:
    """Return `node`, or its value if it is a long string, which then counts toward the limits."""
    if not isinstance(node, LongString):
        return node
    if node.value is None:
        budget.count(node.source.size)
        if node.kind == "text" and isinstance(node.source, EncodedText):
            node.value = node.source.text()
        else:
            data = read_all(node.source, 0, node.source.size)
            node.value = data if node.kind == "bytes" else python_2_string(data)
    return node.value


def byte_source(budget: Budget, node: Any) -> ByteSource:
    """Return the bytes of a string of any length. Raises ValueError for anything else."""
    if isinstance(node, LongString) and node.kind != "text":
        return node.source
    if type(node) is str:  # From Python 2.
        budget.spend(len(node) // STEP_BYTES)
        node = node.encode()
    if type(node) is not bytes:
        raise ValueError("an array's data is not bytes")
    return MemorySource(budget.path, node)

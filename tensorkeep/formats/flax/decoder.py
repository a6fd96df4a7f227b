"""Decode a msgpack tree with Flax's extension types, leaving the arrays' bytes in the file.

    1  an array          [shape, dtype name, bytes in C order]
    2  a complex number  [real, imaginary]
    3  a NumPy scalar    as an array
    4  a tuple           a list; only Orbax writes these

An array of over 1 GiB is instead a dict of `_CHUNKED`, its "shape" and its flat "chunks".
The library would load an extension whole, so their headers are parsed here.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgpack  # type: ignore[import-untyped,unused-ignore]

from tensorkeep import dtypes
from tensorkeep.errors import UnsupportedFormatError
from tensorkeep.formats.limits import MAX_HEADER_BYTES, MAX_TENSORS, check_limit
from tensorkeep.formats.singlefile.sources import ByteSource, as_file, parsing
from tensorkeep.formats.singlefile.spans import Span
from tensorkeep.tensors import TensorInfo
from tensorkeep.tree import MAX_DEPTH, Path, key_of

#: How the text begins that Orbax leaves in the place of an array which it stored elsewhere.
ORBAX_PLACEHOLDERS = ("PLACEHOLDER://", "AGGREGATED://")

_ARRAY, _COMPLEX, _SCALAR, _TUPLE = 1, 2, 3, 4
_CHUNKED = "__msgpack_chunked_array__"
_MAX_NODES = 8 * MAX_TENSORS
_MALFORMED = (ValueError, LookupError, TypeError, msgpack.UnpackException)

# The first bytes of msgpack's types.
_MAPS = {*range(0x80, 0x90), 0xDE, 0xDF}
_LISTS = {*range(0x90, 0xA0), 0xDC, 0xDD}
#: With the width of the length that follows.
_BINARIES = {0xC4: 1, 0xC5: 2, 0xC6: 4}
_EXTENSIONS = {0xC7: 1, 0xC8: 2, 0xC9: 4}
#: With the length itself.
_FIXED_EXTENSIONS = {0xD4: 1, 0xD5: 2, 0xD6: 4, 0xD7: 8, 0xD8: 16}


@dataclass(frozen=True, slots=True)
class PackedArray:
    """An array, or a NumPy scalar, whose values lie at `span`."""

    info: TensorInfo
    span: Span
    is_scalar: bool = False


def decode(file: ByteSource) -> Any:
    """Return the tree that fills `file`, with a `PackedArray` for each array."""
    decoder = _MsgpackDecoder(file)
    with parsing(file.path, _describe, _MALFORMED):
        tree = decoder.value(())
        if decoder.stream.tell() != file.size:
            raise ValueError(f"its tree ends at byte {decoder.stream.tell():,} of {file.size:,}")
    return tree


def _describe(error: Exception) -> str:
    detail = f"{error}" if type(error) is ValueError else f"{type(error).__name__}: {error}"
    return f"its msgpack is cut short or malformed ({detail[:200]})"


class _MsgpackDecoder:
    def __init__(self, file: ByteSource) -> None:
        self.stream = as_file(file)
        self._file = file
        self._nodes = 0
        self._plain_bytes = 0

    def value(self, path: Path, depth: int = 0) -> Any:
        """Decode the next value, which is at `path` in the tree."""
        self._nodes += 1
        check_limit(self._file.path, "keys and values", self._nodes, _MAX_NODES)
        check_limit(self._file.path, "levels of nesting", depth, MAX_DEPTH - 1)
        first = self._number(1)
        if first in _EXTENSIONS or first in _FIXED_EXTENSIONS:
            length = _FIXED_EXTENSIONS.get(first) or self._number(_EXTENSIONS[first])
            return self._extension(self._number(1), length, path, depth + 1)
        self.stream.seek(-1, 1)
        if first in _LISTS:
            count = self._unpack(msgpack.Unpacker.read_array_header)
            return [self.value((*path, at), depth + 1) for at in range(count)]
        if first in _MAPS:
            return self._map(path, depth + 1)
        value = self._unpack(msgpack.Unpacker.unpack)
        if isinstance(value, str) and value.startswith("//GDAPlaceholder:"):
            raise self._elsewhere(path)
        return value

    def _number(self, width: int) -> int:
        if len(data := self.stream.read(width)) < width:
            raise ValueError("it ends too early")
        return int.from_bytes(data, "big")

    def _unpack(self, read: Callable[[Any], Any]) -> Any:
        """Call a method of an unpacker, and go back over what that has read ahead."""
        start = self.stream.tell()
        unpacker = msgpack.Unpacker(self.stream, read_size=256, max_buffer_size=MAX_HEADER_BYTES)
        value = read(unpacker)
        self.stream.seek(start + unpacker.tell())
        self._plain_bytes += unpacker.tell()
        check_limit(self._file.path, "bytes outside arrays", self._plain_bytes, MAX_HEADER_BYTES)
        return value

    def _map(self, path: Path, depth: int) -> Any:
        found: dict[Any, Any] = {}
        for _ in range(self._unpack(msgpack.Unpacker.read_map_header)):
            if (name := self.value(path, depth)) in found:
                raise ValueError(f"{key_of((*path, name))!r} occurs twice")
            found[name] = self.value((*path, name), depth)
        if "driver" in found and "kvstore" in found:
            raise self._elsewhere(path)
        return self._joined(found, path) if _CHUNKED in found else found

    def _extension(self, code: int, length: int, path: Path, depth: int) -> Any:
        stop = self.stream.tell() + length
        if stop > self._file.size:
            raise ValueError(f"{key_of(path)!r} needs {stop:,} bytes, of {self._file.size:,}")
        if code in (_ARRAY, _SCALAR):
            value: Any = self._array(path, depth, is_scalar=code == _SCALAR)
        elif code in (_COMPLEX, _TUPLE):
            items = self.value(path, depth)
            value = tuple(items) if code == _TUPLE else complex(*items)
        else:
            raise self._unsupported(path, f"has msgpack's extension type {code}, which is unknown")
        if self.stream.tell() != stop:
            raise ValueError(f"{key_of(path)!r} is not of the length that it declares")
        return value

    def _array(self, path: Path, depth: int, *, is_scalar: bool) -> PackedArray:
        if self._unpack(msgpack.Unpacker.read_array_header) != 3:
            raise ValueError(f"{key_of(path)!r} is not a shape, a dtype and bytes")
        shape, dtype = self.value(path, depth), self.value(path, depth)
        if dtype not in dtypes.ITEM_SIZES:
            raise self._unsupported(path, f"has the dtype {dtype!r:.50}, which is unknown")
        info, nbytes = TensorInfo(dtype, shape), self._number(_BINARIES[self._number(1)])
        if nbytes != info.nbytes:
            raise ValueError(f"{key_of(path)!r} has {nbytes:,} bytes for {dtype} {shape}")
        start = self.stream.seek(nbytes, 1) - nbytes
        return PackedArray(info, Span(self._file, start), is_scalar and not shape)

    def _joined(self, node: dict[Any, Any], path: Path) -> PackedArray:
        """Return the one array that a dict of flat chunks stands for."""
        shape, chunks = (
            [node[part][str(at)] for at in range(len(node[part]))] for part in ("shape", "chunks")
        )
        if not all(isinstance(each, PackedArray) for each in chunks):
            raise ValueError(f"a chunk of {key_of(path)!r} is not an array")
        info, source = TensorInfo(chunks[0].info.dtype, tuple(shape)), _Concatenation(chunks)
        if source.size != info.nbytes or any(each.info.dtype != info.dtype for each in chunks):
            raise ValueError(f"the chunks of {key_of(path)!r} do not make up {info.dtype} {shape}")
        return PackedArray(info, Span(source, 0))

    def _elsewhere(self, path: Path) -> UnsupportedFormatError:
        return self._unsupported(path, "points to an array as T5X or Flax did before Orbax")

    def _unsupported(self, path: Path, problem: str) -> UnsupportedFormatError:
        return UnsupportedFormatError(
            f"{key_of(path)!r} {problem}. Restore it with the program that wrote it, and save it "
            "again."
        ).at(self._file.path, [key_of(path)])


class _Concatenation:
    """A `ByteSource` for the bytes of several arrays, one after another."""

    in_one_pass = False

    def __init__(self, arrays: Sequence[PackedArray]) -> None:
        self._spans = [each.span for each in arrays]
        self._starts = [0, *itertools.accumulate(each.info.nbytes or 0 for each in arrays)]
        self.path, self.size = self._spans[0].source.path, self._starts[-1]

    def read_into(self, offset: int, out: memoryview) -> None:
        while len(out):
            at = bisect.bisect_right(self._starts, offset) - 1
            span, count = self._spans[at], self._starts[at + 1] - offset
            span.source.read_into(span.offset + offset - self._starts[at], out[:count])
            offset, out = offset + count, out[count:]

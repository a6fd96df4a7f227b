"""Parse the header of a GGUF file.

    "GGUF" | u32 version | u64 number of tensors | u64 number of pairs | the pairs | the tensors
    pair:    string key | u32 type | value
    tensor:  string name | u32 rank | u64 each side, innermost first | u32 ggml type | u64 offset
    string:  u64 length | UTF-8
    array:   u32 type | u64 length | the values

All numbers have one byte order, which only the version shows.

`gguf.GGUFReader` cannot serve here. It takes only a local path, which it maps into memory. It makes
an array for every element, so that a vocabulary takes many seconds. And it goes on reading past the
end of the file, so that a damaged length can keep it busy until memory runs out.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any

from tensorkeep.errors import UnsupportedFormatError
from tensorkeep.formats import limits
from tensorkeep.formats.singlefile.sources import PinnedFile, as_file, parsing
from tensorkeep.tensors import MAX_RANK
from tensorkeep.tree import MAX_DEPTH

_VERSIONS = (2, 3)
#: The codes of `struct` for the types of values.
_NUMBERS = {**dict(enumerate("BbHhIif?")), 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
#: Over all arrays. A vocabulary of 262,144 tokens, with scores, types and merges, has 1.3 million.
_MAX_VALUES = 1 << 23
_DEFAULT_ALIGNMENT = 32


@dataclass(frozen=True, slots=True)
class GGUFTensor:
    #: Of the weights, outermost first.
    shape: tuple[int, ...]
    ggml_type: int
    #: From the end of the header's padding.
    offset: int


@dataclass(frozen=True, slots=True)
class GGUFHeader:
    file: PinnedFile
    big_endian: bool
    pairs: dict[str, Any]
    tensors: dict[str, GGUFTensor]
    alignment: int
    #: Without its padding.
    nbytes: int

    def padded(self, offset: int) -> int:
        return offset + -offset % self.alignment


def read_header(file: PinnedFile) -> GGUFHeader:
    with parsing(file.path, lambda error: f"its header is cut short or damaged ({error!s:.200})"):
        return _HeaderParser(file).parse()


class _HeaderParser:
    def __init__(self, file: PinnedFile) -> None:
        self._file, self._stream = file, as_file(file)
        self._limit = min(file.size, limits.MAX_HEADER_BYTES)
        self._position = self._value_count = 0
        self._order = "<"

    def parse(self) -> GGUFHeader:
        start = self._take(8)
        if not start.startswith(b"GGUF"):
            raise ValueError("it does not begin with GGUF")
        self._order = "<" if start[4] else ">"
        if (version := struct.unpack(f"{self._order}4xI", start)[0]) not in _VERSIONS:
            raise UnsupportedFormatError(
                f"it has version {version} of GGUF, and this release reads 2 and 3. Convert the "
                "model to GGUF again, or use the checkpoint from which it was made."
            ).at(self._file.path)
        tensor_count, pair_count = self._numbers("QQ")
        limits.check_limit(self._file.path, "tensors", tensor_count, limits.MAX_TENSORS)
        pairs, tensors = dict[str, Any](), dict[str, GGUFTensor]()
        for _ in range(pair_count):
            key = self._new_name(pairs)
            (pairs[key],) = self._values(self._numbers("I")[0], count=1, depth=0)
        for _ in range(tensor_count):
            key = self._new_name(tensors)
            if (rank := self._numbers("I")[0]) > MAX_RANK:
                raise ValueError(f"{key!r} has rank {rank:,}")
            *sides, ggml_type, offset = self._numbers(f"{rank}QIQ")
            tensors[key] = GGUFTensor(tuple(reversed(sides)), ggml_type, offset)
        alignment = pairs.get("general.alignment", _DEFAULT_ALIGNMENT)
        if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
            raise ValueError("general.alignment is not a power of two")
        return GGUFHeader(self._file, self._order == ">", pairs, tensors, alignment, self._position)

    def _take(self, size: int) -> bytes:
        self._position += size
        if self._position > self._limit:
            raise ValueError(f"it would reach byte {self._position:,} of {self._file.size:,}")
        return self._stream.read(size)

    def _numbers(self, layout: str) -> tuple[Any, ...]:
        layout = self._order + layout
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _string(self) -> str | bytes:
        data = self._take(int.from_bytes(self._take(8), "little" if self._order == "<" else "big"))
        try:
            return data.decode()
        except UnicodeDecodeError:  # Some vocabularies have tokens that are part of a character.
            return data

    def _new_name(self, known: dict[str, Any]) -> str:
        if not isinstance(name := self._string(), str):
            raise ValueError(f"the name {name[:60]!r} is not UTF-8")
        if name in known:
            raise ValueError(f"it has {name[:100]!r} twice")
        return name

    def _values(self, kind: int, count: int, depth: int) -> list[Any]:
        self._value_count += count
        limits.check_limit(self._file.path, "values of metadata", self._value_count, _MAX_VALUES)
        if kind in _NUMBERS:
            return list(self._numbers(f"{count}{_NUMBERS[kind]}"))
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        if kind != _ARRAY:
            raise ValueError(f"a value has the unknown type {kind}")
        if depth >= MAX_DEPTH // 4:
            raise ValueError("its arrays are nested too deep")
        layouts = (self._numbers("IQ") for _ in range(count))
        return [self._values(inner, length, depth + 1) for inner, length in layouts]

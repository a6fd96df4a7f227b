"""Parse and read an array as NumPy stores it, in a `.npy` file or in a member of an npz archive.

    \\x93NUMPY | u8 major | u8 minor | u16 length (u32 from version 2) | a dict as text | values

The values of an array of objects are a pickle.
"""

from __future__ import annotations

import io
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tensorkeep import dtypes
from tensorkeep.executor import Task
from tensorkeep.formats import Index, limits
from tensorkeep.formats.reader import ReadItem, damage, scatter
from tensorkeep.formats.singlefile.sources import ByteSource, blaming, parsing
from tensorkeep.formats.singlefile.spans import Span, SpanReader, c_strides
from tensorkeep.regions import Region, Shape
from tensorkeep.tensors import TensorInfo

#: NumPy's own limit for a header, and the bytes before one.
MAX_NPY_HEADER = 10_000 + 12
DTYPE_ADVICE = (
    "Save it again with arrays of plain numbers or text. A dtype of V2 is usually bfloat16, which "
    "NumPy does not record."
)


@dataclass(slots=True)  # Not frozen, which would treble the cost of making one.
class NpyArray:
    """What an array's header says."""

    source: ByteSource
    #: Where the values begin in the source.
    offset: int
    shape: Shape
    dtype: np.dtype[Any]
    fortran: bool

    @classmethod
    def parse(
        cls, source: ByteSource, peek: Callable[[int], bytes], what: str, position: int = 0
    ) -> NpyArray:
        """Parse the header at `position`, of which `peek` gives up to so many bytes.

        `what` names the array in an error.
        """
        start = peek(256)
        if start[6:7] != b"\1" or int.from_bytes(start[8:10], "little") > 246:
            start = peek(MAX_NPY_HEADER)
        # Python 2 wrote a shape as (3L,), which NumPy would warn of.
        start = re.sub(rb"'shape': \([\dL, ]*", lambda m: m[0].replace(b"L", b" "), start, count=1)
        stream, npy = io.BytesIO(start), np.lib.format
        try:
            major, _ = npy.read_magic(stream)
            parse = npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0
            shape, fortran, dtype = parse(stream)
            shape = TensorInfo("uint8", shape).shape
        except Exception as error:  # NumPy lets through whatever Python's parser raises.
            raise damage(source.path, f"{what} is no NumPy array ({error!s:.100})") from error
        return cls(source, position + stream.tell(), shape, dtype, fortran)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def strides(self) -> Shape:
        return c_strides(self.shape[::-1])[::-1] if self.fortran else c_strides(self.shape)

    @property
    def big_endian(self) -> bool:
        return self.dtype.byteorder == ">"

    def check_size(self, stored: int) -> None:
        """Raise unless the values can take `stored` bytes."""
        if stored != self.nbytes or not limits.can_expand(stored, 8 * math.prod(self.shape)):
            problem = f"{stored:,} bytes cannot be {self.dtype} of shape {self.shape}"
            raise damage(self.source.path, problem)


class NpyReader(SpanReader):
    """Reads `arrays` of numbers or text, and the tensors that lie inside pickles."""

    flat = True

    def __init__(
        self,
        format: str,
        path: str,
        index: Index,
        arrays: Mapping[str, NpyArray],
        pickled: Mapping[str, Span],
    ) -> None:
        spans = {
            key: Span(
                array.source,
                array.offset,
                array.strides if array.fortran else None,
                array.big_endian,
            )
            for key, array in arrays.items()
            if index.tensors[key].itemsize
        }
        super().__init__(format, path, index, {**spans, **pickled})
        self._arrays = arrays

    def nbytes(self, key: str) -> int:
        array = self._arrays.get(key)
        return super().nbytes(key) if array is None else array.nbytes

    def other_tasks(self, items: Sequence[ReadItem]) -> Iterable[Task]:
        for item in items:
            nbytes = self.nbytes(item.key)
            yield Task.of(partial(self._fill_strings, item), nbytes, 3 * nbytes)

    def _fill_strings(self, item: ReadItem) -> None:
        array, data = self._arrays[item.key], bytearray(self.nbytes(item.key))
        with blaming(item.key):
            array.source.read_into(array.offset, memoryview(data))
        with parsing(self.path, lambda e: f"some text is not Unicode ({e})", keys=[item.key]):
            if array.dtype.kind == "U":  # NumPy trusts these to be characters.
                data.decode("utf-32-be" if array.big_endian else "utf-32-le")
            order: Any = "F" if array.fortran else "C"
            values = dtypes.as_strings(np.ndarray(array.shape, array.dtype, data, order=order))
        scatter(values, Region.whole(array.shape), [item])

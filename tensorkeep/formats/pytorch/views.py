"""A tensor as torch stores it: a view of a block of bytes that other tensors may share."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tensorkeep.dtypes import ITEM_SIZES
from tensorkeep.formats.singlefile.sources import ByteSource
from tensorkeep.formats.singlefile.spans import Span, extent
from tensorkeep.regions import Shape
from tensorkeep.tensors import MAX_RANK

#: torch's dtypes that NumPy lacks, and the unsigned integers that hold their bits.
BITS = {
    **dict.fromkeys(("bits8", "bits1x8", "bits2x4", "bits4x2", "float4_e2m1fn_x2"), "uint8"),
    "bits16": "uint16",
    "complex32": "uint32",
    "bcomplex32": "uint32",
}


@dataclass(eq=False, slots=True)
class StorageBlock:
    """The bytes of one torch storage, and where they lie.

    A legacy file says where only after the pickle, so `source` is None until then.
    """

    nbytes: int
    source: ByteSource | None = None
    start: int = 0
    big_endian: bool = False


@dataclass(eq=False, slots=True)
class StorageView:
    """A tensor as a shape, strides and an offset into a storage, checked to fit in it."""

    block: StorageBlock
    dtype: str
    shape: Shape
    strides: Shape
    #: In bytes, from the start of the block.
    offset: int = 0
    #: torch conjugates and negates lazily: it stores the old values and a flag.
    conjugated: bool = False
    negated: bool = False
    #: Python attributes, which may hold more tensors.
    state: Any = None

    def __post_init__(self) -> None:
        self.shape, self.strides = sizes(self.shape), sizes(self.strides)
        if len(self.shape) != len(self.strides):
            raise ValueError("a tensor's shape and strides differ in length")
        if self.stored_bytes and self.offset + self.stored_bytes > self.block.nbytes:
            raise ValueError(f"a tensor of shape {self.shape} does not fit in its storage")

    @property
    def itemsize(self) -> int:
        return itemsize(self.dtype)

    @property
    def stored_bytes(self) -> int:
        return extent(self.shape, self.strides) * self.itemsize

    def span(self) -> Span:
        block = self.block
        assert block.source is not None
        return Span(block.source, block.start + self.offset, self.strides, block.big_endian)

    def identity(self) -> tuple[object, ...]:
        """Return a value that is equal for views which are the same tensor."""
        flags = (self.conjugated, self.negated)
        return (self.block, self.dtype, self.shape, self.strides, self.offset, flags)


def itemsize(dtype: str) -> int:
    return ITEM_SIZES[BITS.get(dtype, dtype)]


def sizes(numbers: Any) -> Shape:
    """Return an unpickled shape or strides as a tuple. Raises ValueError if it is invalid."""
    if not isinstance(numbers, tuple | list) or len(numbers) > MAX_RANK:
        raise ValueError(f"a shape is not a sequence of up to {MAX_RANK} numbers")
    return tuple(map(size, numbers))


def size(number: Any) -> int:
    """Return an unpickled size or offset. Raises ValueError if it is invalid."""
    if type(number) is not int or not 0 <= number < 2**63:
        raise ValueError("a size or an offset is out of range")
    return number

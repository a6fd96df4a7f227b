"""What is known about a tensor without its values."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from tensorkeep import dtypes
from tensorkeep.errors import InvalidArgumentError
from tensorkeep.lazy import np

#: NumPy's limit.
MAX_RANK = 64

#: The string scalar in which TensorFlow keeps the object graph. It travels as any tensor does.
GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"


@dataclass(frozen=True)
class TensorInfo:
    """A tensor's dtype name and shape.

    `tf_dtype` remembers a quantized TensorFlow type such as "qint8", whose values are held in the
    integer type that `dtype` names.
    """

    dtype: str
    shape: tuple[int, ...]
    tf_dtype: str | None = None
    if TYPE_CHECKING:  # They are asked for so often that they are kept, but they are no fields.
        #: The number of elements.
        size: int = field(init=False)
        #: Bytes an element and in all, or None for strings and variants.
        itemsize: int | None = field(init=False)
        nbytes: int | None = field(init=False)

    def __post_init__(self) -> None:
        if self.dtype not in dtypes.ITEM_SIZES and self.dtype not in dtypes.VARIABLE_LENGTH:
            raise InvalidArgumentError(f"{self.dtype!r} is not a known dtype")
        if self.tf_dtype is not None and dtypes.QUANTIZED.get(self.tf_dtype) != self.dtype:
            raise InvalidArgumentError(f"{self.tf_dtype!r} is not held in {self.dtype}")
        shape = tuple(self.shape)
        if len(shape) > MAX_RANK:
            raise InvalidArgumentError(f"rank {len(shape)} is above the limit of {MAX_RANK}")
        if not all(type(side) is int and 0 <= side < 2**63 for side in shape):
            raise InvalidArgumentError(f"{shape!r} is not a shape")
        size, itemsize = math.prod(shape), dtypes.ITEM_SIZES.get(self.dtype)
        nbytes = None if itemsize is None else itemsize * size
        vars(self).update(shape=shape, size=size, itemsize=itemsize, nbytes=nbytes)

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        return dtypes.numpy_dtype(self.dtype)


#: The same, made and checked once for all the tensors that are alike. The shape must be a tuple.
shared_info = lru_cache(maxsize=4096)(TensorInfo)

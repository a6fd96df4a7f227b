"""Convert a whole tensor to bytes and back, as in the packs of small tensors and strings.

fixed-size elements   C order, little-endian
strings and variants  u64 length of each element | the bytes of each
"""

from __future__ import annotations

import itertools

from tensorkeep.dtypes import Array, stored_bytes
from tensorkeep.lazy import np
from tensorkeep.tensors import TensorInfo

LENGTH_BYTES = 8


def to_span(values: Array) -> memoryview:
    """Return a tensor's bytes, which may share its memory."""
    if not values.dtype.hasobject:
        return stored_bytes(values)
    elements = values.ravel().tolist()
    return memoryview(b"".join([np.array(list(map(len, elements)), "<u8").tobytes(), *elements]))


def from_span(span: memoryview, info: TensorInfo) -> Array:
    """Return the tensor in `span`, perhaps in the same memory. Raises ValueError if malformed."""
    if info.itemsize is not None:
        return np.ndarray(info.shape, info.numpy_dtype, span)
    lengths = np.frombuffer(span, "<u8", info.size).tolist()
    bounds = list(itertools.accumulate(lengths, initial=LENGTH_BYTES * info.size))
    if bounds[-1] != len(span):
        raise ValueError("the lengths of its strings do not add up")
    elements = [span[a:b].tobytes() for a, b in itertools.pairwise(bounds)]
    return np.array(elements, object).reshape(info.shape)

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from tensorkeep.regions import BLOCK_BYTES, Region, covers, find_overlap, slab_shape

sides = st.tuples(st.integers(0, 4), st.integers(0, 4))
regions = st.builds(Region, sides, sides)


def mask(region):
    cells = np.zeros((8, 8), int)
    if region is not None:
        region.view(cells)[...] = 1
    return cells


@given(regions, regions, regions)
def test_box_arithmetic_agrees_with_counting_cells(a, b, c):
    assert np.array_equal(mask(a.intersect(b)), mask(a) & mask(b))
    assert (find_overlap([a, b, c]) is None) == ((mask(a) + mask(b) + mask(c)).max() <= 1)
    if a.intersect(b) is None:
        assert covers([a, b], c) == (mask(c) <= mask(a) + mask(b)).all()


@pytest.mark.usefixtures("small_blocks")
@given(array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=9))
def test_slabs_follow_one_another_in_c_order(shape):
    values = np.arange(math.prod(shape)).reshape(shape)
    parts = [slab.view(values).ravel() for slab in Region.whole(shape).slabs(8)]
    assert np.array_equal(np.concatenate(parts), values.ravel())
    assert max(part.size for part in parts) * 8 <= 96


@pytest.mark.parametrize("shape", [(50257, 768), (3, 800_000), (7, 3_000_001), (2**21 + 1,)])
def test_chunks_are_a_few_mebibytes_with_little_padding(shape):
    chunk = slab_shape(shape, 4)
    padded = math.prod(-(-a // b) * b for a, b in zip(shape, chunk, strict=True))
    assert BLOCK_BYTES / 4 < 4 * math.prod(chunk) <= BLOCK_BYTES
    assert padded <= 1.01 * math.prod(shape)

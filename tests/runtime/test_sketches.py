"""Sketches of activations, and the kinds of operations."""

import numpy as np
import pytest

from tensorkeep.runtime.tracing.kinds import kind_of
from tensorkeep.runtime.tracing.sketches import array_errors, sketch_of, value_errors


def errors(first, second):
    ours, theirs = sketch_of(first), sketch_of(second)[None]
    return value_errors(ours, theirs)[0], array_errors(ours, theirs)[0]


@pytest.mark.parametrize("seed", range(20))
def test_a_sketch_tells_equal_arrays_from_equal_values_and_from_other_values(seed):
    random = np.random.default_rng(seed)
    shape = (*random.integers(1, 9, seed % 4), 12, 5)
    array = random.normal(size=shape).astype("float32")
    assert max(errors(array, array.transpose(random.permutation(array.ndim))[None])) < 1e-5
    values, in_order = errors(array, np.roll(array, 1, -2))
    assert values < 1e-6 < 0.1 < in_order
    assert errors(array, random.normal(size=shape).astype("float32"))[0] > 0.01
    noisy = array + 1e-3 * random.normal(size=shape)
    assert 1e-4 < errors(array, noisy)[1] < 1e-2


@pytest.mark.parametrize("values", [[], [0], [1], [2, 2], [1, np.nan], [0, -np.inf]])
def test_what_shows_nothing_has_no_sketch(values):
    assert sketch_of(np.float32(values)) is None


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("move", "unsafe_view ReadVariableOp convert_element_type to_copy"),
        ("slice", "split_with_sizes SplitV StridedSlice unbind"),
        ("product", "addmm baddbmm BatchMatMulV2 dot_general"),
        ("convolution", "convolution Conv2DBackpropInput DepthwiseConv2dNative"),
        ("norm", "native_layer_norm FusedBatchNormV3 rsqrt"),
        ("activation", "gelu Relu6 leaky_relu silu logistic hardswish"),
        ("", "div select_n SelectV2 pow"),
    ],
)
def test_the_frameworks_names_for_one_kind_of_operation(kind, names):
    assert [kind_of(name) for name in names.split()] == [kind] * len(names.split())

"""Checkpoints written by each released format version, which must open for ever."""

from collections import Counter, OrderedDict, namedtuple

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.dtypes import numpy_dtype
from tests.support import DATA, assert_same, assert_tensors, case

# The golden checkpoints name the module that this class was in when they were written.
Moments = namedtuple("Moments", "mean variance", module="tests.formats.test_native_golden")
METADATA = {"run": "golden", 7: (1.5, None)}


def tree_v1():
    ramp = np.arange(7 * 11).reshape(7, 11)
    return {
        "chunked": ramp.astype(np.float32),
        "as bytes": (ramp % 16).astype(numpy_dtype("uint4")),
        "narrow": OrderedDict(b=ramp.astype(numpy_dtype("bfloat16")), a=ramp[0] > 4),
        3: [Moments(np.array(0.5), np.float32(2)), (np.zeros((0, 2), np.int8), Counter(a=1))],
        "strings": [np.array([b"a\0", b"\xff" * 200], object), np.array(["é", "text"])],
        "values": [None, True, -(2**70), 0.1, float("-inf"), 1j, "é", b"\x00\xff"],
    }


@pytest.mark.parametrize("name", ["golden-v1", "golden-v1-zstd"])
def test_version_1_trees(name):
    tk.verify(DATA / name)
    assert_same(tk.load(DATA / name), tree_v1())
    assert_same(tk.open(DATA / name).metadata, METADATA)


def test_version_1_pieces():
    assert_same(tk.load(DATA / "golden-v1-pieces"), {"w": tree_v1()["chunked"]})


def test_version_1_of_a_tensorflow_checkpoint():
    source = case("tf2-tables-iterator")
    assert_tensors(DATA / "golden-v1-objects", source.expected["tensors"])
    assert_same(tk.load(DATA / "golden-v1-objects"), tk.load(source.path))
    assert tk.open(DATA / "golden-v1-objects").graph == tk.open(source.path).graph


def test_version_2():
    compressible = np.repeat(np.arange(3, dtype=np.float32), 700)
    tk.verify(DATA / "golden-v2-blosc")
    assert_same(tk.load(DATA / "golden-v2-blosc"), tree_v1() | {"compressible": compressible})
    assert_same(tk.open(DATA / "golden-v2-blosc").metadata, METADATA)

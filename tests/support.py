"""Reference checkpoints with their right answers, and helpers that several tests share."""

import hashlib
import json
import os
import shutil
import struct
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep import dtypes

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
CORPUS = Path(os.environ.get("TENSORKEEP_CORPUS", ROOT.parent / "shared" / "corpus"))
AT = "/.ATTRIBUTES/VARIABLE_VALUE"
GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
#: What each format's checkpoint is called in a step's folder. Stored runs depend on these names.
RUN_FILES = {
    "native": "",
    "tf-bundle": "model.ckpt",
    "safetensors": "model.safetensors",
    "npz": "model.npz",
    "hdf5": "model.h5",
    "keras-weights-h5": "model.weights.h5",
}


@dataclass
class Case:
    folder: Path

    def __post_init__(self):
        self.expected = json.loads((self.folder / "expected.json").read_text("utf-8"))

    @property
    def path(self):
        return self.folder / self.expected["open"]

    def copied_to(self, folder):
        """Return a copy that may be damaged."""
        shutil.copytree(self.folder, folder, copy_function=shutil.copyfile)
        for path in (folder, *folder.rglob("*")):
            path.chmod(0o755 if path.is_dir() else 0o644)
        return Case(folder)


def case(name):
    return Case(DATA / name)


def corpus_cases(*groups, where=lambda expected: True):
    """Return pytest parameters, or one that skips if the corpus is absent."""
    if not CORPUS.is_dir():
        return [pytest.param(None, marks=pytest.mark.skip(reason="no reference corpus"))]
    found = (Case(p.parent) for g in groups for p in sorted(CORPUS.glob(f"{g}/*/expected.json")))
    cases = [pytest.param(each, id=each.folder.name) for each in found if where(each.expected)]
    assert cases
    return cases


def digest(array):
    if array.dtype.kind in "OS":
        raw = b"".join(struct.pack("<Q", len(x)) + x for x in array.ravel())
    else:
        raw = array.tobytes(order="C")
    return hashlib.sha256(raw).hexdigest()


def assert_tensors(path, expected):
    """Compare every tensor with an expected.json's `tensors`."""
    with tk.open(path) as checkpoint:
        assert set(checkpoint.tensors) == set(expected)
        for key, answer in expected.items():
            info, values = checkpoint.tensors[key], checkpoint.read(key)
            assert (info.dtype, info.tf_dtype) == (answer["dtype"], answer.get("tf_dtype")), key
            assert info.shape == values.shape == tuple(answer["shape"]), key
            assert values.dtype.name == ("object" if info.itemsize is None else info.dtype), key
            assert answer["sha256"] in (None, digest(values)), key


def assert_same(actual, expected):
    """Compare two trees: types, order and every bit."""
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for left, right in zip(actual, expected, strict=True):
            assert_same(left, right)
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind in "OT":
            assert actual.tolist() == expected.tolist()
        else:
            assert actual.tobytes() == expected.tobytes()
    elif type(expected).__module__ == "torch" and hasattr(expected, "numpy"):
        assert_same(actual.numpy(), expected.numpy())
    else:
        assert repr(actual) == repr(expected)


def random_tensor(dtype, shape, seed=0):
    """Return random bit patterns, NaN payloads included."""
    random = np.random.default_rng(seed)
    size = int(np.prod(shape))
    if dtype == "string":
        return np.array([random.bytes(n % 5) for n in range(size)], object).reshape(shape)
    bits = {"bool": 1, "int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "float4": 4, "float6": 6}
    limit = 1 << bits.get(dtype.split("_")[0], 8)
    raw = random.integers(0, limit, size * dtypes.ITEM_SIZES[dtype], np.uint8)
    return raw.view(dtypes.numpy_dtype(dtype)).reshape(shape)


def flip_bit(path, bit):
    data = bytearray(path.read_bytes())
    data[bit // 8] ^= 1 << bit % 8
    path.write_bytes(data)


def snapshot(folder):
    """Return everything under `folder`, to show that a refusal changed nothing."""
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def run_python(*arguments, timeout=120, **options):
    command = [sys.executable, *map(str, arguments)]
    environment = {**os.environ, "PYTHONPATH": str(ROOT), **options.pop("env", {})}
    return subprocess.run(
        command, capture_output=True, text=True, timeout=timeout, env=environment, **options
    )

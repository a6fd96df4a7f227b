import sys
import zipfile
from contextlib import closing
from dataclasses import astuple

import fsspec
import numpy as np
import pytest
import tflite

import tensorkeep as tk
from tensorkeep.formats.discovery.resolve import open_reader
from tensorkeep.formats.singlefile.sources import PinnedFile
from tensorkeep.formats.storage import Storage
from tensorkeep.formats.tflite.model import read_model
from tensorkeep.quantization import Quantization
from tests.formats.conformance import ForeignReader, tensors_at
from tests.formats.tflite.building import ints, model, operator, scales, sparsity, table, tensor
from tests.support import assert_same, assert_tensors, case, random_tensor

FLOATS = np.arange(1, 7, dtype=np.float32)


class TestTFLite(ForeignReader):
    format = "tflite"


@pytest.fixture
def write(tmp_path):
    def write(*arguments, **fields):
        (path := tmp_path / "model").write_bytes(model(*arguments, **fields))
        return path

    return write


def origin_at(path):
    with closing(open_reader(path)) as reader:
        return reader.index.origin


@pytest.mark.parametrize("dtype", ["bool", "bfloat16", "float16", "complex64", "uint16", "int64"])
def test_plain_types(write, dtype):
    values = random_tensor(dtype, (2, 3))
    path = write([tensor("w", dtype.upper(), (2, 3), 1)], [values.tobytes()])
    assert_same(tk.load(path), {"w": values})


@pytest.mark.parametrize(
    ("kind", "data", "values"),
    [
        ("INT4", b"\x21\xf8\x07", [1, 2, -8, -1, 7]),
        (20, b"\x21\xf8\x07", [1, 2, 8, 15, 7]),
        (19, b"\xe4\x01", [0, 1, -2, -1, 1]),
    ],
)
def test_packed_integers_are_read_from_any_position(write, monkeypatch, kind, data, values):
    monkeypatch.setattr("tensorkeep.formats.singlefile.spans._SMALL_BYTES", 0)
    with tk.open(write([tensor("w", kind, (5,), 1)], [data])) as checkpoint:
        for start in range(5):
            for stop in range(start, 6):
                assert checkpoint.read("w", np.s_[start:stop]).tolist() == values[start:stop]


def test_every_constant_has_its_own_key_and_none_is_tied(write):
    first = [tensor("w"), tensor("w", shape=(6,), buffer=1), tensor("", shape=(2, 3), buffer=1)]
    second = [tensor("w", shape=(3, 2), buffer=1), tensor("w#1.0", shape=(1, 6), buffer=1)]
    graphs = [table("SubGraph", Tensors=each) for each in (first, second)]
    path = write([], [FLOATS], Subgraphs=graphs)
    shapes = {key: values.shape for key, values in tk.load(path).items()}
    assert shapes == {"w": (6,), "tensor#0.2": (2, 3), "w#1.0#": (3, 2), "w#1.0": (1, 6)}
    assert not origin_at(path).ties


@pytest.mark.parametrize(
    ("kind", "shape", "stored", "expected"),
    [
        ("INT8", (2, 2), scales([0.5], [3], 1), Quantization(scale=(0.5,), zero_point=(3,))),
        (
            "INT8",
            (2, 2),
            scales([1, 2], [3], 1),
            Quantization(scale=(1, 2), zero_point=(3, 3), axis=1),
        ),
        ("INT16", (2,), scales([1, 2], [], 3), Quantization(scale=(1, 2), zero_point=(0, 0))),
        ("INT8", (2, 2), scales([1, 2], [], 3), Quantization(scheme="tflite:malformed")),
        ("INT8", (4,), scales([1, 2]), Quantization(scheme="tflite:malformed")),
        ("INT8", (4,), scales([np.nan]), Quantization(scheme="tflite:malformed")),
        ("INT8", (4,), scales([1], DetailsType=1), Quantization(scheme="tflite:custom")),
        ("INT8", (4,), scales([], DetailsType=2), Quantization(scheme="tflite:blockwise")),
        ("INT32", (), scales([]), None),
        ("FLOAT32", (), scales([], Min=FLOATS[:1], Max=FLOATS[1:2]), None),
        ("FLOAT32", (), scales([2]), None),
    ],
)
def test_quantization(write, kind, shape, stored, expected):
    path = write([tensor("w", kind, shape, 1, Quantization=stored)], [b"abcd"])
    assert origin_at(path).quantized.get("w") == expected


@pytest.mark.parametrize(
    ("kind", "scheme"), [("FULLY_CONNECTED", "tflite:int8-as-uint8"), ("DEQUANTIZE", "affine")]
)
def test_uint8_weights_of_a_float_layer_are_not_affine(write, kind, scheme):
    tensors = [tensor("w", "UINT8", (2, 2), 1, Quantization=scales([2])), tensor("y")]
    path = write(tensors, [b"abcd"], [operator(0, [0], [1])], [kind])
    assert origin_at(path).quantized["w"].scheme == scheme


def test_operations(write):
    tensors = [tensor("x"), tensor("perm", "INT32", (3,), 1), tensor("y"), tensor("y")]
    codes = [
        "TRANSPOSE",
        table("OperatorCode", BuiltinCode=tflite.BuiltinOperator.BATCH_MATMUL),
        table("OperatorCode", DeprecatedBuiltinCode=127, BuiltinCode=150),
        table("OperatorCode", DeprecatedBuiltinCode=127, BuiltinCode=9999),
    ]
    operators = [
        operator(0, [0, 1], [2]),
        operator(1, [0, 2], [3], BuiltinOptions=table("BatchMatMulOptions", AdjY=True)),
        operator(2, [3, -1], [0]),
        operator(3, [], []),
    ]
    path = write(tensors, [ints(0, -1, 1)], operators, codes)
    found = read_model(PinnedFile.open(Storage(), str(path))).operations
    assert list(map(astuple, found)) == [
        ("TRANSPOSE", "y", ("x", "perm"), ("y",), {"perm": (0, 2, 1)}),
        ("BATCH_MATMUL", "y#0.3", ("x", "y"), ("y#0.3",), {"adj_x": False, "adj_y": True}),
        ("GELU", "x", ("y#0.3", ""), ("x",), {}),
        ("BUILTIN_9999", "", (), (), {}),
    ]


@pytest.mark.parametrize(
    ("layout", "dense"),
    [
        (sparsity([0, 1], [], 2, ([0, 2, 6], [0, 3, 0, 1, 2, 3])), [[1, 0, 0, 2], [3, 4, 5, 6]]),
        (sparsity([1, 0], [], ([0, 3], [0, 1, 3]), 2), [[1, 3, 0, 5], [2, 4, 0, 6]]),
        (sparsity([0, 1, 2], [1], 2, ([0, 1, 3], [1, 0, 1]), 2), [[0, 0, 1, 2], [3, 4, 5, 6]]),
    ],
)
def test_sparse_tensors_are_made_dense(write, layout, dense):
    path = write([tensor("w", shape=(2, 4), buffer=1, Sparsity=layout)], [FLOATS])
    assert tk.load(path)["w"].tolist() == dense


@pytest.mark.parametrize(
    "layout",
    [
        sparsity([0, 1], [], 2, ([0, 2, 6], [0, 4, 0, 1, 2, 3])),
        sparsity([0, 1], [], 2, ([0, 2, 6], [0, 0, 0, 1, 2, 3])),
        sparsity([0, 1], [], 2, ([0, 2, 5], [0, 3, 0, 1, 2])),
        sparsity([0, 1], [], 2, ([0, 2**31 - 1, 6], [0, 3, 0, 1, 2, 3])),
        sparsity([0, 1], [], 2, ([], [])),
        sparsity([0, 0], [], 2, 3),
        sparsity([0, 1], [], 2, 3),
        sparsity([0, 1], [], 2),
        sparsity([0, 1, 2], [1], 2, 1, 3),
        sparsity([0, 1, 2], [5], 2, 2, 0),
    ],
)
def test_a_malformed_sparse_tensor_is_refused(write, layout):
    path = write([tensor("w", shape=(2, 4), buffer=1, Sparsity=layout)], [FLOATS])
    with pytest.raises(tk.CorruptCheckpointError, match="'w'"):
        tk.load(path)


@pytest.mark.parametrize(
    ("kind", "shape", "data"),
    [
        ("FLOAT32", (5,), FLOATS),
        ("FLOAT32", (7,), FLOATS),
        ("INT4", (4,), b"abcd"),
        ("STRING", (2**30,), ints(1, 12, 12)),
        ("STRING", (1,), ints(1, 12, 99)),
        ("STRING", (1,), ints(2, 16, 16, 16)),
    ],
)
def test_a_buffer_must_fit_its_tensor(write, kind, shape, data):
    with pytest.raises(tk.CorruptCheckpointError, match="'w'"):
        tk.load(write([tensor("w", kind, shape, 1)], [data]))


def test_a_buffer_may_lie_far_after_the_flatbuffer(write):
    offset = 5 << 30
    path = write([tensor("w", shape=(6,), buffer=1)], [table("Buffer", Offset=offset, Size=24)])
    with pytest.raises(tk.CorruptCheckpointError, match="cut short"):
        tk.open(path)
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(FLOATS.tobytes())
    assert_same(tk.load(path), {"w": FLOATS})


def test_opening_a_url_leaves_the_weights_unread(monkeypatch):
    values = random_tensor("float32", (1024, 1024))
    data = model([tensor("w", shape=values.shape, buffer=1)], [values.tobytes()])
    fsspec.filesystem("memory").pipe("/tflite/model", data)
    sizes, read = [], PinnedFile.read
    monkeypatch.setattr(PinnedFile, "read", lambda *a: sizes.append(a[2]) or read(*a))
    with tk.open("memory://tflite/model") as checkpoint:
        assert sum(sizes) < len(data) / 50
        assert_same(checkpoint.read("w"), values)
    fsspec.filesystem("memory").rm("/tflite", recursive=True)


def test_an_appended_zip_is_ordinary(tmp_path):
    sample = case("tflite-int8").copied_to(tmp_path / "sample")
    with zipfile.ZipFile(sample.path, "a") as archive:
        archive.writestr("labels.txt", "cat\ndog\n")
    assert_tensors(sample.path, sample.expected["tensors"])


def test_what_cannot_be_read_is_named(write):
    tensors = [
        tensor("w", shape=(6,), buffer=1),
        tensor("elsewhere", ExternalBuffer=1),
        tensor("later", 99, buffer=1),
        tensor("compiled"),
    ]
    custom = operator(0, [], [3], CustomOptions=bytes(1 << 15))
    with pytest.warns(tk.CheckpointWarning) as warned:
        assert list(tensors_at(write(tensors, [FLOATS], [custom], ["CUSTOM"]))) == ["w"]
    assert [str(each.message).split("'")[-2] for each in warned] == [
        "elsewhere",
        "later",
        "compiled",
    ]


@pytest.mark.parametrize(
    "fields", [{"Version": 4}, {"Metadata": [table("Metadata", Name="COMPRESSION_METADATA")]}]
)
def test_other_schemas_and_compressed_weights_are_refused(write, fields):
    with pytest.raises(tk.UnsupportedFormatError, match="model from which"):
        tk.open(write([], [], **fields))


def test_tables_that_repeat_cannot_multiply_the_work(write):
    graph = table("SubGraph", Tensors=[tensor("x")] * 2000)
    with pytest.raises(tk.CorruptCheckpointError, match="too large"):
        tk.open(write([], [], Subgraphs=[graph] * 2000))


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    data = case("tflite-int8").path.read_bytes()
    for size in range(8, len(data) - 4, 97):
        (tmp_path / "model").write_bytes(data[:size])
        with pytest.raises(tk.CorruptCheckpointError, match="cut short"):
            tk.open(tmp_path / "model")


def test_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "tflite", None)
    with pytest.raises(tk.UnsupportedFormatError, match=r"pip install 'tensorkeep\[tflite\]'"):
        tk.open(case("tflite-int8").path)

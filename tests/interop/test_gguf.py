"""The `gguf` package writes, and its reader and its dequantizer have the answers."""

from contextlib import closing

import gguf
import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats.discovery.resolve import open_reader
from tests.formats.gguf.building import blocks, write
from tests.support import random_tensor


@pytest.mark.parametrize("order", gguf.GGUFEndian)
@pytest.mark.parametrize("alignment", [None, 8, 256])
def test_every_type_is_as_its_reader_gives_it(tmp_path, order, alignment):
    plain = ("float16", "float32", "float64", "int8", "int16", "int32", "int64")
    tensors = {name: random_tensor(name, (2, 3, 5)) for name in plain}
    tensors |= {kind.name: blocks(kind) for kind in gguf.GGML_QUANT_SIZES}
    pairs = []
    for kind in gguf.GGUFValueType:
        if kind != gguf.GGUFValueType.ARRAY:
            value = {"STRING": "é", "BOOL": True}.get(kind.name, 100)
            pairs += [(kind.name, value, kind)]
            pairs += [(f"{kind.name}s", [value] * 3, gguf.GGUFValueType.ARRAY, kind)]
    path = write(tmp_path / "m.gguf", tensors, pairs, alignment, endianess=order)
    theirs = gguf.GGUFReader(path)
    with tk.open(path) as ours:
        fields = {k: v.contents() for k, v in theirs.fields.items() if not k.startswith("GGUF.")}
        assert ours.metadata == fields | {"quantization": ours.metadata["quantization"]}
        assert list(ours.tensors) == [tensor.name for tensor in theirs.tensors]
        for tensor in theirs.tensors:
            values, expected = ours.read(tensor.name), np.array(tensor.data)
            if values.dtype.name == "bfloat16":
                values = values.view(np.uint8)
            assert (values.dtype.name, values.shape) == (expected.dtype.name, expected.shape)
            native = expected if expected.dtype.isnative else expected.byteswap()
            assert values.tobytes() == native.tobytes()


@pytest.mark.parametrize("name", ["Q8_0", "Q5_1", "Q4_0"])
def test_the_scheme_leads_back_to_the_weights(tmp_path, name):
    weights = np.random.default_rng(0).uniform(-1, 1, (2, 3, 64)).astype(np.float32)
    kind = gguf.GGMLQuantizationType[name]
    path = write(tmp_path / "m.gguf", {"w": (gguf.quantize(weights, kind), kind)})
    with closing(open_reader(path)) as reader:
        record = reader.index.origin.quantized["w"]
        found = gguf.GGMLQuantizationType[record.scheme.removeprefix("ggml:")]
        assert record.shape == weights.shape
        np.testing.assert_allclose(gguf.dequantize(reader.read("w"), found), weights, atol=0.13)

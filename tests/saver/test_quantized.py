"""Quantized tensors keep their scales, and only a cast makes weights of them."""

import gguf
import numpy as np
import pytest

import tensorkeep as tk
from tests.support import assert_same

WEIGHTS = np.random.default_rng(0).normal(size=(2, 5, 64)).astype("float32")
KINDS = [gguf.GGMLQuantizationType[name] for name in ("Q4_0", "Q5_1", "Q8_0")]


def written(folder, kind=KINDS[0]):
    writer = gguf.GGUFWriter(folder / "m.gguf", "test")
    writer.add_tensor("w", blocks := gguf.quantize(WEIGHTS, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "m.gguf", gguf.dequantize(blocks, kind)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("copy", ["native", "m.safetensors"])
def test_a_cast_dequantizes_even_a_renamed_copy(kind, copy, tmp_path, small_blocks):
    source, expected = written(tmp_path, kind)
    report = tk.convert(source, tmp_path / copy, rules=tk.Rename("w", "v"))
    assert "'v' stay quantized" in report.warnings[0]
    assert tk.open(tmp_path / copy).metadata["quantization"]["v"]["scheme"] == f"ggml:{kind.name}"
    tk.convert(tmp_path / copy, tmp_path / "out", rules=tk.Cast("float16"))
    assert_same(tk.load(tmp_path / "out"), {"v": expected.astype("float16")})
    assert "quantization" not in tk.open(tmp_path / "out").metadata


def test_stored_numbers_are_never_passed_off_as_weights(tmp_path):
    source, expected = written(tmp_path)
    with pytest.warns(tk.CheckpointWarning, match="'w' are quantized"):
        assert tk.load(source)["w"].dtype == "uint8"
    state = {"w": np.zeros_like(WEIGHTS)}
    with pytest.raises(tk.MismatchError, match="quantized"):
        tk.restore(source, state)
    for rules in (
        [tk.Transpose("w")],
        [tk.Transpose("w"), tk.Cast("float32", "w")],
        [tk.Cast("int32", "w")],
    ):
        with pytest.raises(tk.RuleError, match="quantized"):
            tk.convert(source, tmp_path / "out", rules=rules)
    with pytest.raises(tk.CheckpointError, match="quantized"):
        tk.average([source, source], tmp_path / "out")
    tk.restore(source, state, rules=tk.Cast("float32"))
    assert_same(state["w"], expected)


def test_a_diff_compares_stored_numbers_only_under_the_same_scheme(tmp_path):
    source, _ = written(tmp_path)
    assert tk.diff(source, source).equal
    tk.save(tmp_path / "bytes", {"w": tk.open(source).read("w")})
    report = tk.diff(source, tmp_path / "bytes")
    assert not report.equal
    assert "quantized" in report.undecided["w"]

import struct
import sys
from contextlib import closing

import fsspec
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import GGUFEndian, GGUFValueType

import tensorkeep as tk
from tensorkeep.formats.discovery.resolve import open_reader
from tensorkeep.quantization import Quantization
from tests.formats.conformance import ForeignReader
from tests.formats.gguf.building import blocks, write
from tests.support import assert_same, case, random_tensor

TENSORS = {f"w{n}": random_tensor("float32", (3, 8), n) for n in range(5)}


class TestGGUF(ForeignReader):
    format = "gguf"


def string(text):
    return struct.pack("<Q", len(text)) + text


def raw(pairs=(), tensors=(), data=b"", version=3):
    """A tensor is its name, its sides, its type and its offset."""
    header = struct.pack("<4sIQQ", b"GGUF", version, len(tensors), len(pairs)) + b"".join(pairs)
    for name, sides, kind, offset in tensors:
        header += string(name) + struct.pack(f"<I{len(sides)}QIQ", len(sides), *sides, kind, offset)
    return header + bytes(-len(header) % 32) + data


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.gguf"


@pytest.fixture
def parts(path):
    write(path, TENSORS, split_max_tensors=2)
    return sorted(path.parent.iterdir())


@pytest.mark.parametrize(
    ("order", "prefix"), [(GGUFEndian.LITTLE, "ggml:"), (GGUFEndian.BIG, "ggml-big-endian:")]
)
def test_quantized_tensors_are_their_bytes_and_a_scheme(path, order, prefix):
    tensors = {"q": blocks(Type.Q4_K), "half": blocks(Type.BF16), "w": TENSORS["w0"]}
    expected = {"q": Quantization(scheme=f"{prefix}Q4_K", shape=(3, 512))}
    if order == GGUFEndian.BIG:
        expected["half"] = Quantization(scheme=f"{prefix}BF16", shape=(3, 2))
    with closing(open_reader(write(path, tensors, endianess=order))) as reader:
        assert reader.index.origin.quantized == expected
        assert reader.index.origin.framework == "torch"
        assert reader.tensors["half"].dtype == ("uint8" if "half" in expected else "bfloat16")
        assert_same([reader.read("q"), reader.read("w")], [tensors["q"][0], tensors["w"]])


@pytest.mark.parametrize("target", ["native", "m.safetensors"])
def test_metadata_survives_a_conversion(path, target):
    values = {"tokens": ["a", "é", b"\xe2\x96"], "nested": [[1, 2], [3]], "low": -np.inf}
    pairs = [(key, value, GGUFValueType.get_type(value)) for key, value in values.items()]
    write(path, TENSORS, [*pairs, ("large", 2**64 - 1, GGUFValueType.UINT64)])
    tk.convert(path, path.with_name(target))
    expected = {"general.architecture": "test", **values, "large": 2**64 - 1}
    assert tk.open(path).metadata == tk.open(path.with_name(target)).metadata == expected


def test_version_2_a_scalar_an_empty_tensor_and_no_final_padding(path):
    tensors = [(b"empty", (0, 2), Type.F32, 0), (b"one", (), Type.I8, 0)]
    path.write_bytes(raw((), tensors, b"\x07", version=2))
    assert_same(tk.load(path), {"empty": np.zeros((2, 0), "f4"), "one": np.array(7, "i1")})


def test_any_part_opens_the_whole_model(parts):
    assert len(parts) == 3
    for each in parts:
        assert tk.open(each).path == str(parts[0])
        assert_same(tk.load(each), TENSORS)
        assert tk.open(each).metadata == {"general.architecture": "test"}


def test_parts_are_found_at_a_url(parts):
    files = fsspec.filesystem("memory")
    files.pipe({f"/gguf/{part.name}": part.read_bytes() for part in parts})
    assert_same(tk.load(f"memory://gguf/{parts[1].name}"), TENSORS)
    files.rm("/gguf", recursive=True)


@pytest.mark.parametrize("lost", range(3))
def test_a_missing_part_is_named(parts, lost):
    parts.pop(lost).unlink()
    for each in parts:
        with pytest.raises(tk.CorruptCheckpointError, match=f"{lost + 1}-of-00003.gguf: .*missing"):
            tk.open(each)


def test_a_renamed_part_is_not_taken_for_the_whole(parts, path):
    with pytest.raises(tk.CorruptCheckpointError, match="part 1 of 3"):
        tk.open(parts[0].rename(path))


@pytest.mark.parametrize("names", ["abcdef", ["a", "b", "w0", "c", "d"]])
def test_parts_of_two_models_are_refused(parts, tmp_path, names):
    (other := tmp_path / "other").mkdir()
    write(other / "m.gguf", dict.fromkeys(names, TENSORS["w0"]), split_max_tensors=2)
    (other / parts[1].name).replace(parts[1])
    with pytest.raises(tk.CorruptCheckpointError, match="mixture"):
        tk.open(parts[0])


def test_a_whole_model_may_have_the_name_of_a_part(tmp_path):
    write(tmp_path / "m-00001-of-00002.gguf", {"other": TENSORS["w0"]})
    merged = [("split.count", 0, GGUFValueType.UINT16)]
    assert_same(tk.load(write(tmp_path / "m-00002-of-00002.gguf", TENSORS, merged)), TENSORS)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (raw(version=1), "version 1"),
        (raw((), [(b"w", (8,), 999, 0)]), "'w'.*999.*Upgrade gguf"),
        (raw([string(b"k") + struct.pack("<IIQ", 9, 8, 2**40)]), "limit"),
        (raw([string(b"k") + struct.pack("<IIQ", 9, 6, 2**20)]), "cut short"),
        (raw([string(b"k") + struct.pack("<IQ", 8, 2**63)]), "cut short"),
        (raw([string(b"k") + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 5000]), "nested"),
        (raw([string(b"k") + struct.pack("<I", 77)]), "unknown type"),
        (raw([string(b"general.alignment") + struct.pack("<II", 4, 0)]), "power of two"),
        (raw((), [(b"w", (8,), Type.F32, 0)] * 2, bytes(32)), "twice"),
        (raw((), [(b"v", (9,), Type.F32, 0), (b"w", (8,), Type.F32, 32)], bytes(64)), "overlap"),
        (raw((), [(b"w", (2,), Type.F32, 4)], bytes(32)), "aligned"),
        (raw((), [(b"w", (2**40, 2**40), Type.F32, 0)]), "cut short"),
        (raw((), [(b"w", (33,), Type.Q8_0, 0)], bytes(64)), "block size"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_refusals(path, data, message):
    path.write_bytes(data)
    with pytest.raises(tk.CheckpointError, match=message):
        tk.open(path)


@pytest.mark.parametrize(("offset", "place"), [(0, "after its last"), (32, "before 'w'")])
def test_bytes_that_belong_to_no_tensor_are_reported(path, offset, place):
    path.write_bytes(raw((), [(b"w", (8,), Type.F32, offset)], bytes(64)))
    with pytest.warns(tk.CheckpointWarning, match=f"32 bytes {place}"):
        tk.open(path)


def test_a_file_that_is_cut_short_is_refused(path):
    data = write(path, TENSORS).read_bytes()
    for size in range(4, len(data), 7):
        path.write_bytes(data[:size])
        with pytest.raises(tk.CorruptCheckpointError, match="cut short"):
            tk.open(path)


def test_a_text_that_begins_with_the_word_is_not_claimed(path):
    write(path, TENSORS)
    path.with_name("notes").write_text("GGUF files of my model")
    assert_same(tk.load(path.parent), TENSORS)


def test_says_what_to_install(parts, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    for each in (case("gguf-quantized").path, parts[1]):
        with pytest.raises(tk.UnsupportedFormatError, match=r"pip install 'tensorkeep\[gguf\]'"):
            tk.open(each)

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats import Origin, Storage
from tensorkeep.formats.discovery.resolve import open_reader
from tensorkeep.formats.graphdef import reader
from tensorkeep.formats.registry import get_format
from tensorkeep.quantization import Quantization
from tests.formats.conformance import ForeignReader
from tests.formats.wire.building import field, tf_const, tf_node
from tests.support import DATA, case

ONE = np.float32(1).tobytes()


class TestGraphDefReader(ForeignReader):
    format = "tf-graphdef"


@pytest.fixture
def load(tmp_path):
    def load(*nodes):
        (tmp_path / "m").write_bytes(b"".join(nodes))
        return tk.load(tmp_path / "m")

    return load


@pytest.mark.parametrize("format", ["tf-graphdef", "onnx"])
def test_no_other_file_is_claimed(format):
    claimed = [path for path in DATA.rglob("*") if get_format(format).locate(Storage(), str(path))]
    assert all(case(path.parent.name).expected["format"] == format for path in claimed)


def test_the_mapper_is_told_the_operations(monkeypatch):
    given = []
    monkeypatch.setattr(reader, "graph_origin", lambda *each: given.extend(each) or Origin())
    open_reader(case("graphdef-frozen").path)
    by_kind = {each.kind: each for each in given[1]}
    assert "Const" not in by_kind
    assert by_kind["Transpose"].attributes["perm"] == (0, 2, 3, 1)
    assert by_kind["Conv2D"].attributes["data_format"] == "NHWC"
    assert by_kind["Conv2D"].attributes["strides"] == (1, 1, 1, 1)
    assert not any(name.startswith("^") for each in given[1] for name in each.inputs)
    assert given[3] == {"q": Quantization(scale=(float(np.float32(4 / 255)),), zero_point=(64,))}


def test_a_quantized_type_is_marked_whatever_uses_it(tmp_path):
    (tmp_path / "m").write_bytes(tf_const("w", 13, [2]) + tf_const("n", 3, [2]))
    found = open_reader(tmp_path / "m").index.origin.quantized
    assert found == {"w": Quantization(scheme="tensorflow:qint32")}


@pytest.mark.parametrize(
    "nodes",
    [
        tf_const("w", 1, [2], field(4, ONE)),
        tf_const("w", 1, [1], field(5, ONE, ONE)),
        tf_const("w", 1, [2], field(5, ONE[:3])),
        tf_const("w", 3, [1], field(7, b"\1\2")),
        tf_const("w", 3, [2], field(7, b"\1\x82")),
        tf_const("w", 1, [1], field(7, b"\1")),
        tf_const("w", 7, [1], field(8, "a"), field(8, "b")),
        tf_const("w", 7, [2], field(4, b"\1\2ab")),
        tf_const("w", 1, [-1]),
        tf_const("w", 1, []) * 2,
        tf_node("w", "Const"),
    ],
)
def test_values_that_do_not_fit_are_damage(load, nodes):
    with pytest.raises(tk.CorruptCheckpointError, match="'w'"):
        load(nodes)


def test_strings_may_be_packed_as_content(load):
    assert load(tf_const("w", 7, [2], field(4, b"\1\2abc")))["w"].tolist() == [b"a", b"bc"]


@pytest.mark.parametrize(("dtype", "count", "size"), [(1, 1, 2**40), (7, 1, 2**40), (3, 99, 2**22)])
def test_repetition_has_a_limit(load, dtype, count, size):
    with pytest.raises(tk.UnsupportedFormatError, match="not stored"):
        load(*(tf_const(f"w{n}", dtype, [size]) for n in range(count)))


def test_a_file_that_is_cut_short_is_damage(load):
    with pytest.raises(tk.CorruptCheckpointError, match="cut short"):
        load(case("graphdef-frozen").path.read_bytes()[:2000])


@pytest.mark.parametrize(
    ("node", "notice"),
    [
        (tf_node("v", "VariableV2"), "not frozen.*'v'"),
        (tf_node("y", "Relu", field(3, "lost:1")), "does not have.*'lost'"),
        (tf_const("list", 21, []), "variants.*'list'"),
    ],
)
def test_what_is_lacking_is_named(load, node, notice):
    with pytest.warns(tk.CheckpointWarning, match=notice):
        assert list(load(tf_const("w", 1, []), node)) == ["w"]

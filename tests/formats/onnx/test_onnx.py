import shutil

import pytest

import tensorkeep as tk
from tests.formats.conformance import ForeignReader
from tests.formats.wire.building import field, onnx_model, onnx_tensor
from tests.support import assert_tensors, case


class TestOnnxReader(ForeignReader):
    format = "onnx"


@pytest.fixture
def load(tmp_path):
    def load(data):
        (tmp_path / "m").write_bytes(data)
        return tk.load(tmp_path / "m")

    return load


def external(**entries):
    pairs = (field(13, field(1, key), field(2, value)) for key, value in entries.items())
    return onnx_model(onnx_tensor("w", 2, [2], *pairs, field(14, 1)))


@pytest.mark.parametrize(
    "location", ["../data", "a/../../data", "{folder}/data", "a\\data", "C:data", "memory://data"]
)
def test_external_data_may_not_leave_the_folder(load, tmp_path, location):
    (tmp_path / "data").write_bytes(b"ab")
    with pytest.raises(tk.UnsupportedFormatError, match=r"'w'.*outside its folder"):
        load(external(location=location.format(folder=tmp_path)))


def test_external_data_may_be_in_a_sub_folder_and_have_no_length(load, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "data").write_bytes(b"abcd")
    assert load(external(location="./sub/data", offset="1"))["w"].tobytes() == b"bc"


@pytest.mark.parametrize(
    ("entries", "problem"),
    [
        ({"location": "lost"}, "lost: this file, the external data of m, is missing"),
        ({"location": "."}, "is missing"),
        ({"location": "data", "offset": "3"}, "data: it has 4 bytes .* at least 5"),
        ({"location": "data", "offset": "-1"}, "no valid place"),
        ({"location": "data", "offset": "x"}, "damaged"),
        ({"location": "data", "length": "3"}, "3 bytes cannot be"),
        ({}, "no valid place"),
    ],
)
def test_external_data_that_does_not_fit_is_damage(load, tmp_path, entries, problem):
    (tmp_path / "data").write_bytes(b"abcd")
    with pytest.raises(tk.CorruptCheckpointError, match=problem) as caught:
        load(external(**entries))
    assert caught.value.key == "w"


def test_the_links_of_a_hugging_face_cache_are_followed(tmp_path):
    sample, snapshot = case("onnx-external-data"), tmp_path / "snapshot"
    snapshot.mkdir()
    for number, file in enumerate(sample.folder.glob("model.*")):
        (snapshot / file.name).symlink_to(shutil.copy(file, tmp_path / str(number)))
    assert_tensors(snapshot, sample.expected["tensors"])


@pytest.mark.parametrize(
    ("dtype", "shape", "values"),
    [
        (1, [2], field(9, bytes(4))),
        (1, [2], field(4, bytes(12))),
        (1, [2**40], b""),
        (7, [2**40], field(7, b"\1")),
        (7, [1], field(7, b"\1\2")),
        (22, [3], field(9, b"\1")),
        (22, [3], field(5, b"\1\2\3")),
        (8, [2], field(6, "a")),
        (0, [], b""),
    ],
)
def test_values_that_do_not_fit_are_damage(load, dtype, shape, values):
    with pytest.raises(tk.CorruptCheckpointError, match="'w'"):
        load(onnx_model(onnx_tensor("w", dtype, shape, values)))


@pytest.mark.parametrize(("dtype", "rest", "cause"), [(99, b"", "99"), (1, field(3), "segments")])
def test_what_is_not_understood_is_refused(load, dtype, rest, cause):
    with pytest.raises(tk.UnsupportedFormatError, match=f"'w'.*{cause}"):
        load(onnx_model(onnx_tensor("w", dtype, [], rest)))


def test_a_file_that_is_cut_anywhere_is_refused(load):
    data = onnx_model(onnx_tensor("w", 2, [2], field(9, b"ab")))
    for size in range(len(data)):
        with pytest.raises(tk.CheckpointError):
            load(data[:size])


def test_a_long_description_may_come_before_the_graph(load):
    data = onnx_model(onnx_tensor("w", 2, [2], field(9, b"ab")))
    assert list(load(data[:2] + field(2, "me") + field(6, "A line.\n" * 999) + data[2:])) == ["w"]

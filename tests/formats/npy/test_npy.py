"""`.npy` files, with NumPy as the writer."""

import io

import numpy as np
import pytest

import tensorkeep as tk
from tests.formats.conformance import ForeignReader
from tests.support import assert_same, random_tensor

W = random_tensor("float32", (30, 20))


class TestNpy(ForeignReader):
    format = "npy"


def saved(*values):
    buffer = io.BytesIO()
    for each in values:
        np.save(buffer, each)
    return buffer.getvalue()


@pytest.fixture
def written(tmp_path):
    def write(data):
        (path := tmp_path / "fc.w.npy").write_bytes(data)
        return path

    return write


@pytest.mark.parametrize("array", [W, W.T, np.array(3), np.zeros((0, 2), bool)])
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_an_array_is_called_by_the_stem(written, array, version):
    np.lib.format.write_array(buffer := io.BytesIO(), array, version)
    assert_same(tk.load(path := written(buffer.getvalue())), {"fc.w": array})
    assert not tk.verify(path).checksummed


def test_text(written):
    loaded = tk.load(written(saved(np.array([["é", "bc"]]))))
    assert loaded["fc.w"].tolist() == [["é".encode(), b"bc"]]


def test_objects_have_their_own_keys(written):
    ragged = np.array([W, W[0]], object)
    assert_same(tk.load(written(saved({"a": [W], "n": 1}))), {"a": [W], "n": 1})
    assert_same(tk.load(written(saved(ragged))), [W, W[0]])


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_a_pickle_may_be_larger_than_a_header(tmp_path, monkeypatch, save):
    monkeypatch.setattr("tensorkeep.formats.limits.MAX_HEADER_BYTES", 2000)
    tree = {"w": np.arange(3_000_000, dtype="int32") % 7, "b": W}
    with open(tmp_path / "file", "wb") as file:
        save(file, tree)
    assert_same(tk.load(tmp_path / "file"), tree if save is np.save else {"arr_0": tree})


@pytest.mark.parametrize("step", [1, -1])
def test_appended_arrays_are_a_list(written, step):
    values = [W, W.T, np.array(1), {"k": W}][::step]
    assert_same(tk.load(written(saved(*values))), {"fc.w": values})


def test_what_is_passed_over_is_named(written):
    for value in (W, {"k": W}):
        with pytest.warns(tk.CheckpointWarning, match="3 bytes after its last array"):
            tk.open(written(saved(value) + b"abc"))
    with pytest.warns(tk.CheckpointWarning, match=r"placeholders: 'fc\.w/1'"):
        tk.open(written(saved(W, np.zeros(2, "M8[s]"))))


@pytest.mark.parametrize("array", [np.zeros(2, "i4,f4"), random_tensor("bfloat16", (2,))])
def test_other_dtypes_are_refused(written, array):
    with pytest.raises(tk.UnsupportedFormatError, match="its dtype is"):
        tk.open(written(saved(array)))


@pytest.mark.parametrize("values", [[W], [{"k": W}], [W, W], [W, {"k": W}]])
def test_a_cut_file_is_an_error(written, values):
    data = saved(*values)
    for size in (20, len(data) - 1000, len(data) - 1):
        with pytest.raises(tk.CorruptCheckpointError):
            tk.open(written(data[:size]))

"""What is peculiar to npz: pickled members, and keys that become the names of files."""

import io
import os
import pickle
import warnings
import zipfile
from contextlib import suppress

import numpy as np
import pytest

import tensorkeep as tk
from tests.support import assert_same, flip_bit

W = np.arange(6, dtype=np.float32).reshape(2, 3)


def objects(*items):
    array = np.empty(len(items), object)
    for at, item in enumerate(items):
        array[at] = item
    return array


def with_member(path, header, data):
    """Write an archive of `W` and of a member "x" with the given header and data."""
    np.savez(path, w=W)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("x.npy", b"\x93NUMPY\1\0%c\0%b%b" % (len(header), header, data))


def with_pickle(path, data):
    with_member(path, b"{'descr': '|O', 'fortran_order': False, 'shape': ()}", data)


GRID = objects(*range(24)).reshape(2, 3, 4)
PICKLED = {
    "dict": (np.array({"rate": 0.1, "k": W + 1}), {"rate": 0.1, "k": W + 1}),
    "none": (np.array(None), None),
    "ragged": (objects(W[0], W.T, W.astype(">i2")), [W[0], W.T, W.astype("<i2")]),
    "text": (objects("a", b"b"), ["a", b"b"]),
    "empty": (np.empty((2, 0), object), [[], []]),
    "grid": (GRID, GRID.tolist()),
    "fortran": (np.asfortranarray(GRID), GRID.tolist()),
    "transposed": (GRID.transpose(1, 0, 2), GRID.transpose(1, 0, 2).tolist()),
}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize(("member", "expected"), PICKLED.values(), ids=PICKLED)
def test_a_pickled_member_gives_its_values(tmp_path, save, member, expected):
    save(tmp_path / "m.npz", w=W, x=member)
    tk.verify(tmp_path / "m.npz")
    tk.convert(tmp_path / "m.npz", tmp_path / "native")
    for name in ("m.npz", "native"):
        assert_same(tk.load(tmp_path / name), {"w": W, "x": expected})
    tk.convert(tmp_path / "m.npz", tmp_path / "m.ckpt", rules=[tk.Select(["w"])])
    assert_same(tk.load(tmp_path / "m.ckpt"), {"w": W})


def test_a_pickled_member_is_never_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    np.savez(tmp_path / "m.npz", w=W, x=np.array(Payload()))
    loaded = tk.load(tmp_path / "m.npz")
    assert_same(loaded["w"], W)
    assert "mkdir" in loaded["x"]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "data",
    [b"", pickle.dumps(objects(1, 2))[:-9], b"\x80\x02" + b"]" * 5000 + b"a" * 4999 + b"."],
    ids=["empty", "cut", "deep"],
)
def test_an_unreadable_pickle_is_named_and_spares_the_rest(tmp_path, data):
    with_pickle(tmp_path / "m.npz", data)
    with pytest.warns(tk.CheckpointWarning, match="member 'x' was not read"):
        assert_same(tk.load(tmp_path / "m.npz")["w"], W)


def test_a_pickled_member_must_pass_its_checksum(tmp_path):
    np.savez(path := tmp_path / "m.npz", x=np.array({"k": W}))
    flip_bit(path, 8 * path.read_bytes().index(W.tobytes()))
    with pytest.raises(tk.CorruptCheckpointError, match="'x'"):
        tk.load(path)


@pytest.mark.filterwarnings("ignore::tensorkeep.CheckpointWarning")
def test_an_altered_pickle_gives_only_our_errors(tmp_path):
    data, chance = pickle.dumps(np.array({"k": W, "n": objects(1, 2)}), 3), np.random.default_rng(0)
    for at in chance.permutation(len(data))[:150]:
        with_pickle(tmp_path / "m.npz", data[:at] + chance.bytes(1) + data[at + 1 :])
        with suppress(tk.CheckpointError):
            assert_same(tk.load(tmp_path / "m.npz")["w"], W)


@pytest.mark.parametrize("order", [1, -1])
def test_a_tensor_in_a_pickle_takes_no_other_members_key(tmp_path, order):
    members = [("x", np.array({"k": W + 1})), ("x/k", W), ("x/n", np.array(W + 2, object))]
    np.savez(tmp_path / "m.npz", **dict(members[::order]))
    with pytest.warns(tk.CheckpointWarning, match="would share a key"):
        loaded = tk.load(tmp_path / "m.npz")
    assert_same([loaded["x"]["k"], loaded["x/k"]], [W + 1, W])


def test_a_header_of_python_2_is_read_without_touching_the_warning_filters(tmp_path, monkeypatch):
    header = b"{'descr': '<f4', 'fortran_order': False, 'shape': (2L, 3L), }"
    with_member(tmp_path / "m.npz", header, W.tobytes())
    with warnings.catch_warnings(action="error"), monkeypatch.context() as patch:
        patch.delattr(warnings, "catch_warnings")
        assert_same(tk.load(tmp_path / "m.npz"), {"w": W, "x": W})


@pytest.mark.parametrize("key", ["../x", "a/../../x", "/x", "\\x", "..\\x", "C:/x", "C:\\x"])
def test_no_member_name_leads_out_of_the_folder(tmp_path, key):
    with pytest.warns(tk.CheckpointWarning, match="out of the folder"):
        tk.save(tmp_path / "m.npz", {key: W})
    with np.load(io.BytesIO((tmp_path / "m.npz").read_bytes())) as archive:
        ((name, values),) = archive.items()
    assert not set(name) & set("/\\:")
    assert_same(values, W)
    assert_same(tk.load(tmp_path / "m.npz"), {key: W})


def test_harmless_keys_keep_their_names(tmp_path):
    arrays = {key: W + n for n, key in enumerate(["a/b", "w:0", "a..b/c", "..", "%2Fx"])}
    tk.save(tmp_path / "m.npz", arrays)
    with np.load(tmp_path / "m.npz") as archive:
        assert_same(dict(archive), arrays)


def test_an_escaped_name_may_not_be_another_key(tmp_path):
    with pytest.raises(tk.InvalidArgumentError, match="another key"):
        tk.save(tmp_path / "m.npz", {"/x": W, "%2Fx": W})
    assert not os.listdir(tmp_path)

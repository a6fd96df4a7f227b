"""Several checkpoints as one, and what a folder means when nobody asks for that."""

import pickle
import shutil
import zipfile

import numpy as np
import pytest

import tensorkeep as tk
from tests.formats.conformance import ForeignReader
from tests.support import DATA, Case, assert_same, assert_tensors, case, flip_bit


class TestZipReader(ForeignReader):
    format = "zip"


class TestFolderReader(ForeignReader):
    format = "folder"


def sample_of(format):
    cases = (Case(path.parent) for path in sorted(DATA.glob("*/expected.json")))
    return next(each for each in cases if each.expected["format"] == format)


def test_each_member_keeps_its_tree():
    sample = case("folder-accelerate")
    whole = tk.load(sample.path)
    assert sorted(whole) == sorted(file.name for file in sample.path.parent.iterdir())
    for name, tree in whole.items():
        assert_same(tree, tk.load(sample.path.with_name(name)))


def test_a_member_can_be_taken_out(tmp_path):
    source = case("zip-stable-baselines").path
    tk.convert(source, tmp_path / "policy.pt", rules=tk.Reroot("policy.pth"))
    assert_same(dict(tk.load(tmp_path / "policy.pt")), tk.load(source)["policy.pth"])


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize(
    "name",
    ["tf-strings", "tf2-saved-model", "safetensors-sharded", "keras3-zip", "orbax-no-ocdbt"],
)
def test_a_zipped_checkpoint_has_its_values(name, compression, tmp_path):
    sample = case(name)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", compression) as archive:
        for file in sample.folder.rglob("*"):
            archive.write(file, f"top/{file.relative_to(sample.folder)}")
        archive.writestr("__MACOSX/top/._model.pt", b"\0\5\x16\7")
    (scope,) = tk.load(tmp_path / "a.zip")
    answers = sample.expected["tensors"]
    assert_tensors(tmp_path / "a.zip", {f"{scope}/{key}": x for key, x in answers.items()})


def test_a_damaged_member_is_never_left_out(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
        archive.write(case("npz-plain").path, "good.npz")
        archive.write(sample_of("npy").path, "weights.npy")
    flip_bit(path, 8 * path.read_bytes().rindex(b"\x93NUMPY"))
    with pytest.raises(tk.CorruptCheckpointError, match=r"weights\.npy"):
        tk.load(path)


def test_a_folder_of_several_offers_them_as_one():
    with pytest.raises(tk.AmbiguousError, match=r"state/\*' for all of them"):
        tk.open(case("folder-accelerate").path.parent)


def test_exports_and_pickles_beside_a_checkpoint_do_not_change_what_a_folder_means(tmp_path):
    others = ("onnx", "tflite", "gguf", "tf-graphdef", "flax-msgpack", "torchscript", "npy", "zip")
    for format in others:
        shutil.copy(sample_of(format).path, tmp_path / f"other-{format}")
    (tmp_path / "scaler.pkl").write_bytes(pickle.dumps({"mean": np.ones(2)}))
    with pytest.raises(tk.AmbiguousError):
        tk.open(tmp_path)
    tk.save(tmp_path / "model.npz", {"w": np.ones(2)})
    assert tk.open(tmp_path).path == str(tmp_path / "model.npz")


def test_a_stray_pickle_does_not_stand_for_a_folder_of_checkpoints(tmp_path):
    (tmp_path / "scaler.pkl").write_bytes(pickle.dumps({"mean": np.ones(2)}))
    assert tk.open(tmp_path).format == "pickle"
    tk.save(tmp_path / "best", {"w": np.ones(2)})
    with pytest.raises(tk.CheckpointNotFoundError, match="best"):
        tk.open(tmp_path)

"""What people really pass, and what they are told."""

import gzip
import shutil

import numpy as np
import pytest

import tensorkeep as tk
from tests.support import assert_tensors, case

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 9\n"
DATA_FILE = "strings.ckpt.data-00000-of-00001"


@pytest.mark.parametrize(
    ("data", "match"),
    [
        (POINTER, "Git LFS pointer.*git lfs pull"),
        (b"\n<!DOCTYPE html><title>404</title>", "HTML"),
        (b"<?xml version='1.0'?><Error>", "XML page"),
        (b"", "empty"),
        (bytes(5000), "zeros"),
        (gzip.compress(b"x", mtime=0), "Unpack"),
        (b'node {\n  name: "input"', "TensorFlow graph as text"),
        (b"Entry not found", "native, tf-bundle.*safetensors.*orbax"),
    ],
)
@pytest.mark.parametrize("name", ["model.safetensors", "model.h5", "weights"])
def test_a_file_that_is_no_checkpoint_is_named_for_what_it_is(tmp_path, name, data, match):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(tk.UnsupportedFormatError, match=match) as caught:
        tk.open(tmp_path / name)
    assert caught.value.path == str(tmp_path / name)


@pytest.mark.parametrize(
    "name", ["safetensors-dtypes", "npz-plain", "keras2-full-model", "keras3-zip"]
)
def test_half_a_file_is_called_cut_short(tmp_path, name):
    path = case(name).copied_to(tmp_path / "sample").path
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(tk.CorruptCheckpointError, match="cut short"):
        tk.open(path)


class TestBundle:
    @pytest.fixture
    def folder(self, tmp_path):
        return case("tf-strings").copied_to(tmp_path / "sample").folder

    @pytest.mark.parametrize("name", ["strings.ckpt.index", DATA_FILE])
    def test_a_pointer_in_place_of_either_file(self, folder, name):
        (folder / name).write_bytes(POINTER)
        with pytest.raises(tk.CorruptCheckpointError, match=f"{name}: this is a Git LFS pointer"):
            tk.load(folder / "strings.ckpt")

    def test_the_partner_of_a_renamed_index_is_named(self, folder):
        (folder / "strings.ckpt.index").rename(folder / "strings.ckpt (1).index")
        with pytest.raises(tk.CorruptCheckpointError, match=r"'strings.ckpt \(1\).index'"):
            tk.load(folder / "strings.ckpt")
        with pytest.raises(tk.CorruptCheckpointError, match=f"is missing.*'{DATA_FILE}'"):
            tk.load(folder / "strings.ckpt (1).index")


class TestFolders:
    @pytest.fixture
    def sample(self, tmp_path):
        return case("safetensors-sharded").copied_to(tmp_path / "sample")

    def test_a_hugging_face_cache_of_links_opens(self, sample, tmp_path):
        snapshot = tmp_path / "snapshots" / "abc"
        snapshot.mkdir(parents=True)
        for number, file in enumerate(list(sample.folder.glob("model*"))):
            file.rename(sample.folder / f"blob{number}")
            (snapshot / file.name).symlink_to(f"../../sample/blob{number}")
        (snapshot / "config.json").write_text("{}")
        shutil.copy(case("keras2-full-model").path, snapshot / "tf_model.h5")
        assert_tensors(snapshot, sample.expected["tensors"])

    @pytest.mark.parametrize("number", [1, 2])
    def test_a_missing_or_undownloaded_shard_is_named(self, sample, number):
        shard = sample.folder / f"model-0000{number}-of-00003.safetensors"
        shard.rename(shard.with_name(f"{shard.stem} (1).safetensors"))
        with pytest.raises(tk.CorruptCheckpointError, match=rf"{shard.name}: .*missing.* \(1\)"):
            tk.open(sample.path)
        shard.write_bytes(POINTER)
        with pytest.raises(tk.CorruptCheckpointError, match=f"{shard.name}: this is a Git LFS"):
            tk.open(sample.path)

    def test_a_lone_shard_does_not_pass_for_the_model(self, sample):
        for file in sorted(sample.folder.glob("model*"))[1:]:
            file.unlink()
        with pytest.raises(tk.CorruptCheckpointError, match="index is missing"):
            tk.open(sample.folder)

    def test_one_file_is_taken_and_two_are_a_question(self, tmp_path):
        np.savez(tmp_path / "a.npz", w=np.ones(2))
        (tmp_path / "notes.txt").write_text("mine")
        assert tk.open(tmp_path).path == str(tmp_path / "a.npz")
        (tmp_path / "b.safetensors").write_bytes(POINTER)
        with pytest.raises(tk.AmbiguousError, match=r"b\.safetensors"):
            tk.open(tmp_path)

import codecs
import shutil

import numpy as np
import pytest

import tensorkeep as tk
from tests.support import assert_tensors, case


@pytest.fixture
def run(tmp_path):
    return case("tf1-steps-directory").copied_to(tmp_path / "copy").path


@pytest.mark.parametrize(
    "suffix", ["", ".index", ".meta", ".data-00000-of-00001", ".data-?????-of-00001"]
)
def test_any_file_of_a_bundle_stands_for_it(run, suffix):
    (run / "model.ckpt-500.meta").write_bytes(b"\n\x00")
    assert tk.open(f"{run}/model.ckpt-500{suffix}").path == f"{run}/model.ckpt-500"


@pytest.mark.parametrize(
    "name", ["tf1-steps-directory", "tf1-moved-directory", "tf1-windows-state-file"]
)
@pytest.mark.parametrize("suffix", ["", "/", "/checkpoint"])
def test_a_directory_stands_for_what_its_state_file_names(name, suffix):
    sample = case(name)
    assert_tensors(f"{sample.path}{suffix}", sample.expected["tensors"])
    latest = str(sample.folder / sample.expected["resolves_to"])
    assert tk.get_checkpoint_state(sample.path).model_checkpoint_path == latest


@pytest.mark.parametrize(
    "inner", ["", "saved_model.pb", "variables", "variables/variables", "variables/variables.index"]
)
def test_any_part_of_a_saved_model_stands_for_it(inner):
    model = case("tf2-saved-model").path
    checkpoint = tk.open(model / inner)
    assert (checkpoint.format, checkpoint.path) == ("saved-model", f"{model}/variables/variables")


def test_a_saved_model_without_variables_says_so(tmp_path):
    (tmp_path / "saved_model.pb").write_bytes(b"\x08\x01")
    with pytest.raises(tk.CheckpointNotFoundError, match="no variables"):
        tk.open(tmp_path)


@pytest.mark.parametrize("written", ["{run}/model.ckpt-500", "../run/model.ckpt-500"])
def test_a_copied_directory_never_leads_to_the_original(run, written):
    (run / "checkpoint").write_text(f'model_checkpoint_path: "{written.format(run=run)}"\n')
    twin = shutil.copytree(run, run.with_name("twin"))
    assert tk.open(twin).path == f"{twin}/model.ckpt-500"
    for file in twin.glob("model.ckpt-500.*"):
        file.unlink()
    with pytest.raises(tk.CheckpointNotFoundError, match=r"(?s)model\.ckpt-90.*model\.ckpt-1000"):
        tk.open(twin)
    with pytest.raises(tk.CheckpointNotFoundError):
        tk.open(tk.get_checkpoint_state(twin).model_checkpoint_path)


def test_a_relative_path_means_what_it_says_before_its_base_name(run):
    shutil.copytree(run, run.with_name("best")).rename(run / "best")
    (run / "checkpoint").write_text('model_checkpoint_path: "best/model.ckpt-90"\n')
    assert tk.open(run).path == f"{run}/best/model.ckpt-90"
    (run / "checkpoint").write_text('model_checkpoint_path: "/gone/best/model.ckpt-90"\n')
    with pytest.raises(tk.AmbiguousError):
        tk.open(run)


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.replace("é", r"\303\251").encode(),
        lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-16"),
    ],
)
def test_state_files_as_tensorflow_and_editors_write_them(run, encode):
    for file in run.glob("model.ckpt-90.*"):
        file.rename(run / file.name.replace("model", "modélisé"))
    (run / "checkpoint").write_bytes(encode('model_checkpoint_path: "modélisé.ckpt-90"\n'))
    assert tk.open(run).path == f"{run}/modélisé.ckpt-90"


@pytest.mark.parametrize("text", ["", 'model_checkpoint_path: "model.ck', "\x00\x01"])
def test_a_broken_state_file_is_an_error_that_lists_the_choices(run, text):
    (run / "checkpoint").write_text(text)
    with pytest.raises(tk.CorruptCheckpointError, match=r"model\.ckpt-500"):
        tk.open(run)
    with pytest.raises(tk.CorruptCheckpointError):
        tk.get_checkpoint_state(run)


def test_without_a_state_file_only_a_lone_bundle_is_chosen(run):
    (run / "checkpoint").unlink()
    assert tk.get_checkpoint_state(run) is None
    with pytest.raises(tk.AmbiguousError) as caught:
        tk.open(run)
    assert caught.value.candidates == tuple(f"{run}/model.ckpt-{n}" for n in (90, 500, 1000))
    assert all(each in str(caught.value) for each in caught.value.candidates)
    for file in run.glob("model.ckpt-*00.*"):
        file.unlink()
    assert tk.open(run).path == f"{run}/model.ckpt-90"


def test_a_prefix_that_is_a_directory_with_a_slash(run):
    for file in run.glob("model.ckpt-90.*"):
        file.rename(run / file.name.removeprefix("model.ckpt-90"))
    (run / "checkpoint").write_text('model_checkpoint_path: "."\n')
    assert tk.verify(run).path == tk.verify(f"{run}/").path == f"{run}/"


def test_a_bundle_and_a_directory_of_one_name_can_each_be_chosen(run, tmp_path):
    with pytest.raises(tk.CheckpointExistsError, match="tf-bundle checkpoint is there"):
        tk.save(run / "model.ckpt-90", {}, format="native", overwrite=True)
    tk.save(tmp_path / "native", {"w": np.ones(1)})
    (tmp_path / "native").rename(run / "model.ckpt-90")
    with pytest.raises(tk.AmbiguousError) as caught:
        tk.open(run / "model.ckpt-90")
    assert [tk.open(each).format for each in caught.value.candidates] == ["native", "tf-bundle"]


@pytest.mark.parametrize(("inner", "hint"), [("run/model.ckpt", "ckpt-1000$"), (".", "/run$")])
def test_a_near_miss_lists_what_is_nearby(run, inner, hint):
    with pytest.raises(tk.CheckpointNotFoundError, match=hint):
        tk.open(run.parent / inner)


def test_other_files_are_refused(tmp_path):
    (tmp_path / "notes.index").write_text("hello")
    with pytest.raises(tk.UnsupportedFormatError, match="tf-bundle"):
        tk.open(tmp_path / "notes.index")


def test_a_lost_subfolder_is_never_replaced_in_silence(run):
    (run / "checkpoint").write_text('model_checkpoint_path: "best/model.ckpt-90"\n')
    with pytest.warns(tk.CheckpointWarning, match="taken to mean"):
        tk.open(run)
    (run / "best").mkdir()
    with pytest.raises(tk.CheckpointNotFoundError):
        tk.open(run)


def test_a_different_checkpoint_at_the_written_path_is_pointed_out(run, tmp_path):
    tk.save(tmp_path / "model.ckpt-90", {"w": np.ones(1)})
    (run / "checkpoint").write_text(f'model_checkpoint_path: "{tmp_path}/model.ckpt-90"\n')
    with pytest.warns(tk.CheckpointWarning, match="taken to mean"):
        assert tk.open(run).path == f"{run}/model.ckpt-90"

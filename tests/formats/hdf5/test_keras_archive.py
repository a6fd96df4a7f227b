"""Writing `.keras` files, read back by our own reader. tests/interop has Keras's verdict."""

import zipfile

import numpy as np
import pytest

import tensorkeep as tk
from tests.support import assert_same, assert_tensors, case, flip_bit, snapshot

SAMPLE = case("keras3-zip")
WEIGHTS = "model.weights.h5"


def other_members(path):
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
        return {name: archive.read(name) for name in archive.namelist() if name != WEIGHTS}


@pytest.fixture
def template(tmp_path, small_blocks):
    path = SAMPLE.copied_to(tmp_path / "sample").path
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("assets/é/vocabulary.txt", "word\n" * 999, zipfile.ZIP_DEFLATED)
        archive.writestr("assets/empty", "")
    return path


@pytest.mark.filterwarnings("ignore:.*from the template")
def test_a_template_gives_everything_but_the_values(tmp_path, template):
    new = {key: np.asarray(values + 1) for key, values in tk.load(template).items()}
    tk.save(tmp_path / "new", new)
    report = tk.convert(tmp_path / "new", tmp_path / "a.keras", like=template)
    assert report.format == tk.verify(tmp_path / "a.keras").format == "keras-zip"
    assert_same(tk.load(tmp_path / "a.keras"), new)
    assert other_members(tmp_path / "a.keras") == other_members(template)


def test_it_converts_onto_itself_and_by_way_of_a_url(template):
    before = other_members(template)
    tk.convert(template, template, overwrite=True)
    tk.convert(template, "memory://keras-writer/a.keras", overwrite=True)
    tk.convert("memory://keras-writer/a.keras", template, overwrite=True)
    assert_tensors(template, SAMPLE.expected["tensors"])
    assert other_members(template) == before


def test_a_native_copy_has_enough_of_the_model(tmp_path):
    tk.convert(SAMPLE.path, tmp_path / "native")
    tk.convert(tmp_path / "native", tmp_path / "a.keras")
    assert_tensors(tmp_path / "a.keras", SAMPLE.expected["tensors"])
    made, original = map(other_members, (tmp_path / "a.keras", SAMPLE.path))
    assert made["config.json"] == original["config.json"]


def test_weights_without_a_model_are_refused(tmp_path):
    with pytest.raises(tk.InvalidArgumentError, match="--like"):
        tk.save(tmp_path / "a.keras", {"layers/dense/vars/0": np.ones(2)})
    with pytest.raises(tk.InvalidArgumentError, match="--like"):
        tk.convert(case("keras3-bfloat16").path, tmp_path / "a.keras", dry_run=True)
    assert snapshot(tmp_path) == {}


def test_keys_that_the_model_does_not_have_are_refused(tmp_path):
    key = next(key for key in SAMPLE.expected["tensors"] if key.startswith("layers/"))
    for rule in (tk.Drop([key]), tk.Rename(key, "layers/other/vars/0")):
        with pytest.raises(tk.InvalidArgumentError, match="--like") as caught:
            tk.convert(SAMPLE.path, tmp_path / "a.keras", rules=[rule])
        assert key in caught.value.keys


def test_a_dtype_that_keras_would_misread_is_refused(tmp_path):
    with pytest.raises(tk.InvalidArgumentError, match="reads no float8_e5m2"):
        tk.convert(SAMPLE.path, tmp_path / "a.keras", rules=[tk.Cast("float8_e5m2")])


def test_a_damaged_asset_is_not_copied(tmp_path, template):
    with zipfile.ZipFile(template, "a") as archive:
        archive.writestr("assets/more", "precious")
    flip_bit(template, 8 * template.read_bytes().index(b"precious"))
    with pytest.raises(tk.CorruptCheckpointError, match="assets/more"):
        tk.convert(template, tmp_path / "out" / "a.keras")
    assert not (tmp_path / "out").exists()

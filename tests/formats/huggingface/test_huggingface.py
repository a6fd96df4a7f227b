"""Hugging Face folders. tests/interop/test_hugging_face.py has transformers load them."""

import json
import os

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats.safetensors.reader import DTYPES
from tests.formats.conformance import WriterConformance
from tests.support import assert_same, snapshot

WEIGHTS = {"model.embed_tokens.weight": np.ones((4, 2), "float32")}
CONFIG = {"model_type": "llama", "dtype": "float32", "text_config": {"torch_dtype": "float32"}}


@pytest.mark.filterwarnings("ignore:.*there is no config.json", "ignore:.*its keys begin with")
class TestHuggingFaceWriter(WriterConformance):
    format = "huggingface"
    dtypes = (*DTYPES.values(), "string")

    def assert_holds(self, path, arrays):
        assert tk.verify(path).path == os.path.join(path, "model.safetensors")
        assert_same(sorted(tk.load(path).items()), sorted(arrays.items()))


@pytest.fixture
def source(tmp_path):
    tk.save(tmp_path / "source" / "pytorch_model.bin", WEIGHTS)
    (tmp_path / "source" / "config.json").write_text(json.dumps(CONFIG))
    for name in ("tokenizer.json", "spiece.model", "trainer_state.json", "notes.py"):
        (tmp_path / "source" / name).write_text(name)
    return tmp_path / "source"


def test_the_models_files_come_along_with_a_true_dtype(source, tmp_path):
    report = tk.convert(source, tmp_path / "out", format="huggingface", rules=tk.Cast("float16"))
    assert (report.target, report.format) == (str(tmp_path / "out"), "huggingface")
    names = ["config.json", "model.safetensors", "spiece.model", "tokenizer.json"]
    assert sorted(os.listdir(tmp_path / "out")) == names
    expected = json.loads(json.dumps(CONFIG).replace("float32", "float16"))
    assert json.loads((tmp_path / "out" / "config.json").read_text()) == expected


def test_a_folder_converts_in_place_and_at_a_url(source, tmp_path):
    url = f"memory://{tmp_path.name}/out"
    for target in (source, url):
        tk.convert(source, target, format="huggingface")
        assert tk.open(target).path.endswith("/model.safetensors")
    tk.convert(url, tmp_path / "back", format="huggingface")
    assert (tmp_path / "back" / "tokenizer.json").read_text() == "tokenizer.json"


def test_another_models_files_need_overwrite(source, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "tokenizer.json").write_text("mine")
    with pytest.raises(tk.CheckpointExistsError, match=r"tokenizer\.json"):
        tk.convert(source, tmp_path / "out", format="huggingface")
    assert os.listdir(tmp_path / "out") == ["tokenizer.json"]
    tk.convert(source, tmp_path / "out", format="huggingface", overwrite=True)
    assert (tmp_path / "out" / "tokenizer.json").read_text() == "tokenizer.json"


@pytest.mark.parametrize("name", ["adapter_config.json", "chat_template.jinja"])
def test_a_file_that_would_override_the_new_model_is_refused(name, source, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_text("{}")
    with pytest.raises(tk.CheckpointExistsError, match=name):
        tk.convert(source, tmp_path / "out", format="huggingface", overwrite=True)


def test_a_failed_commit_leaves_no_file(source, tmp_path, monkeypatch):
    def full(*arguments, **options):
        raise OSError(28, "No space left")

    before = snapshot(tmp_path)
    monkeypatch.setattr("tensorkeep.formats.storage.staging.Stage.publish", full)
    with pytest.raises(OSError, match="No space"):
        tk.convert(source, tmp_path / "out", format="huggingface")
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "state_dict/", "model.", "net."])
def test_a_prefix_is_named_with_options_that_take_it_off(prefix, source, tmp_path):
    tk.convert(source, source / "wrapped.npz", rules=tk.Rename("*", f"{prefix}*"))
    with pytest.warns(tk.CheckpointWarning, match=f"begin with '{prefix}'.*'{prefix}\\*=\\*'"):
        tk.convert(source / "wrapped.npz", tmp_path / "a", format="huggingface")
    rules = [tk.Select(f"{prefix}*"), tk.Rename(f"{prefix}*", "*")]
    tk.convert(source / "wrapped.npz", tmp_path / "b", format="huggingface", rules=rules)
    assert_same(tk.load(tmp_path / "b"), WEIGHTS)


def test_a_missing_configuration_is_named_and_a_broken_one_refused(source, tmp_path):
    with pytest.warns(tk.CheckpointWarning, match="no config.json"):
        tk.save(tmp_path / "a", WEIGHTS, format="huggingface")
    (source / "config.json").write_text("{,")
    with pytest.raises(tk.CorruptCheckpointError, match=r"source/config\.json.*not valid JSON"):
        tk.convert(source, tmp_path / "b", format="huggingface")

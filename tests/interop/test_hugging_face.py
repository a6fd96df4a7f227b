"""from_pretrained loads the folders that we write, and a merged adapter is peft's own merge."""

import warnings

import gguf
import jax
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers as hf
from torch import nn

import tensorkeep as tk
from tensorkeep.formats.native.reader import NativeReader
from tests.interop.test_dcp import run_job
from tests.support import run_python
from tests.tools.commands import cli

SMALL = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
T5 = {"vocab_size": 40, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
MODELS = {
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SMALL)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(intermediate_size=24, **SMALL)),
    "distilbert": lambda: hf.DistilBertForMaskedLM(hf.DistilBertConfig(hidden_dim=24, **SMALL)),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(intermediate_size=24, **SMALL)),
    "t5": lambda: hf.T5ForConditionalGeneration(hf.T5Config(**T5)),
}
TOKENS = torch.tensor([[3, 9, 4, 1]])


def built(name, seed=0):
    torch.manual_seed(seed)
    return MODELS[name]().eval()


def logits(model):
    more = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model(TOKENS, **more).logits.detach()


def loaded(model, folder):
    new, report = type(model).from_pretrained(folder, dtype="auto", output_loading_info=True)
    assert not any(report.values()), report
    return new


def keys_in(folder):
    return {
        key for file in folder.glob("*.safetensors") for key in safetensors.torch.load_file(file)
    }


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("source", ["torch", "dcp"])
def test_ties_are_stored_as_transformers_stores_them(name, source, tmp_path):
    model = built(name)
    model.save_pretrained(tmp_path / "theirs")
    model.config.save_pretrained(tmp_path / "source")
    if source == "torch":
        torch.save(model.state_dict(), tmp_path / "source" / "pytorch_model.bin")
    else:
        with warnings.catch_warnings(action="ignore"):
            dcp.save(model.state_dict(), checkpoint_id=tmp_path / "source")
    tk.convert(tmp_path / "source", tmp_path / "ours", format="huggingface", max_shard_size=4000)
    assert keys_in(tmp_path / "ours") == keys_in(tmp_path / "theirs")
    assert (tmp_path / "ours" / "model.safetensors.index.json").exists()
    assert torch.equal(logits(loaded(model, tmp_path / "ours")), logits(model))


@pytest.mark.parametrize("name", MODELS)
def test_a_template_gives_its_keys_and_files_and_takes_the_dtype(name, tmp_path):
    model = built(name)
    built(name, 1).save_pretrained(tmp_path / "blank")
    (tmp_path / "vocab.txt").write_text("[UNK]\n[CLS]\n[SEP]\nword\n")
    hf.BertTokenizerFast(tmp_path / "vocab.txt").save_pretrained(tmp_path / "blank")
    tk.save(tmp_path / "run", {"model": model, "step": 3})
    options = {"format": "huggingface", "like": tmp_path / "blank", "rules": tk.Cast("bfloat16")}
    tk.convert(tmp_path / "run", tmp_path / "out", **options)
    new = loaded(model, tmp_path / "out")
    assert new.dtype == torch.bfloat16
    assert torch.equal(logits(new), logits(model.bfloat16()))
    assert hf.AutoTokenizer.from_pretrained(tmp_path / "out")("word").input_ids == [1, 3, 2]


def test_two_ranks_of_dcp_become_a_bfloat16_folder_without_torch(tmp_path):
    (model := built("gpt2")).save_pretrained(tmp_path / "trained")
    built("gpt2", 1).save_pretrained(tmp_path / "blank")
    run_job("saves_a_language_model", tmp_path, 2)
    model.config.save_pretrained(tmp_path)
    expected = logits(model.bfloat16())
    no_torch = "import sys; sys.modules['torch'] = None; import tensorkeep.tools.cli as c; c.main()"
    command = [
        "-c",
        no_torch,
        "convert",
        "step-5",
        "--format",
        "huggingface",
        "--dtype",
        "bfloat16",
    ]
    for target, *options in (
        ("a", "--like", "blank"),
        ("b", "--include", "model/*", "--rename", "model/*=*"),
    ):
        done = run_python(*command, target, *options, cwd=tmp_path)
        assert (done.returncode, done.stderr) == (0, "")
        assert keys_in(tmp_path / target) == keys_in(tmp_path / "trained")
        assert torch.equal(logits(loaded(model, tmp_path / target)), expected)


def test_a_head_that_is_no_longer_tied_survives_loading(tmp_path):
    model = built("gpt2")
    model.lm_head.weight = nn.Parameter(torch.randn(40, 16))
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.warns(tk.CheckpointWarning, match="tie_word_embeddings was set to false"):
        tk.convert(tmp_path, tmp_path / "out", format="huggingface")
    assert torch.equal(logits(loaded(model, tmp_path / "out")), logits(model))
    built("gpt2", 1).save_pretrained(tmp_path / "tied")
    with pytest.raises(tk.InvalidArgumentError, match=r"the template ties 'lm_head\.weight'"):
        tk.convert(tmp_path, tmp_path / "lost", format="huggingface", like=tmp_path / "tied")


GGUF_NAMES = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)


@pytest.mark.parametrize("architecture", ["llama", "gemma"])
def test_gguf_has_its_rotary_rows_put_back_or_is_refused(architecture, tmp_path):
    model, writer = built("llama"), gguf.GGUFWriter(tmp_path / "m.gguf", architecture)
    for key, weight in model.state_dict().items():
        nn.init.normal_(weight, std=0.3)
        if "q_proj" in key or "k_proj" in key:
            weight = weight.reshape(2, 2, 4, 16).swapaxes(1, 2).reshape(16, 16)
        writer.add_tensor(GGUF_NAMES.get_name(key, [".weight"]), weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    built("llama", 1).save_pretrained(tmp_path / "blank")
    options = {"like": tmp_path / "blank", "format": "huggingface"}
    if architecture == "llama":
        tk.convert(tmp_path / "m.gguf", tmp_path / "out", **options)
        assert torch.equal(logits(loaded(model, tmp_path / "out")), logits(model))
    else:
        with pytest.raises(tk.MismatchError, match="converter may have changed"):
            tk.convert(tmp_path / "m.gguf", tmp_path / "out", **options)


def adapted(model, folder, **options):
    """Save an adapter with random values, and return peft's own merge of it."""
    with warnings.catch_warnings(action="ignore"):
        wrapped = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options))
        for weight in (each for each in wrapped.parameters() if each.requires_grad):
            nn.init.normal_(weight, std=0.2)
        wrapped.save_pretrained(folder)
        return wrapped.merge_and_unload().eval()


def assert_merged(path, merged, **tolerance):
    ours, theirs = tk.load(path, framework="torch"), merged.state_dict()
    assert ours
    for key, value in ours.items():
        torch.testing.assert_close(value, theirs[key], **{"atol": 1e-6, "rtol": 0} | tolerance)


PATTERNS = {
    "rank_pattern": {"v_proj": 2, "^model.layers.1.*q_proj": 3},
    "alpha_pattern": {"up_proj": 1},
}


@pytest.mark.filterwarnings("ignore:The adapter changes", "ignore:.*was set to false")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("llama", {"target_modules": "all-linear", "use_rslora": True, **PATTERNS}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"], "modules_to_save": ["norm"]}),
        ("llama", {"modules_to_save": ["lm_head", "embed_tokens"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "bias": "all"}),
        ("gpt2", {"target_modules": r".*attn\.c_proj|.*wte", "lora_dropout": 0.1}),
        ("gpt2", {"modules_to_save": ["wte"]}),
        ("gpt2", {"modules_to_save": ["lm_head"]}),
        ("gpt2", {"target_modules": ["c_attn", "lm_head"]}),
        ("bert", {"bias": "all"}),
        ("bert", {"target_modules": ["query", "dense"], "lora_bias": True}),
        ("t5", {"target_modules": ["q", "o", "wi"], "init_lora_weights": "gaussian"}),
    ],
)
def test_a_merge_is_pefts_own(name, options, tmp_path, small_blocks):
    (model := built(name)).save_pretrained(tmp_path / "base")
    merged = adapted(model, tmp_path / "adapter", **options)
    arguments = [tmp_path / "base", tmp_path / "out", "--merge-lora", tmp_path / "adapter"]
    cli("convert", *arguments, "--format", "huggingface")
    assert_merged(tmp_path / "out", merged)
    torch.testing.assert_close(logits(loaded(merged, tmp_path / "out")), logits(merged))


def test_a_rule_merges_convolutions_and_attention_in_bfloat16(tmp_path, small_blocks):
    layers = {"a": nn.Conv2d(3, 5, 3), "b": nn.Conv1d(4, 4, 1), "c": nn.MultiheadAttention(8, 2)}
    model = nn.ModuleDict(layers).bfloat16()
    torch.save(model.state_dict(), tmp_path / "base.pt")
    merged = adapted(model, tmp_path / "adapter", target_modules=list(layers))
    rule = f"[[rule]]\nop = 'merge_lora'\nadapter = '{tmp_path / 'adapter'}'"
    (tmp_path / "rules.toml").write_text(rule)
    tk.convert(tmp_path / "base.pt", tmp_path / "out.pt", rules=tmp_path / "rules.toml")
    assert_merged(tmp_path / "out.pt", merged, atol=4e-3)


def test_a_base_without_its_head_takes_the_adapters(tmp_path):
    torch.manual_seed(0)
    model = hf.GPT2ForSequenceClassification(hf.GPT2Config(**SMALL))
    model.transformer.save_pretrained(tmp_path / "base")
    merged = adapted(model, tmp_path / "adapter", task_type="SEQ_CLS")
    rule = tk.MergeLora(tmp_path / "adapter")
    tk.convert(tmp_path / "base", tmp_path / "out", rules=rule, format="huggingface")
    torch.testing.assert_close(logits(loaded(merged, tmp_path / "out")), logits(merged))


def test_an_adapter_brings_its_tokenizer_and_its_larger_vocabulary(tmp_path):
    (model := built("gpt2")).save_pretrained(tmp_path / "base")
    (tmp_path / "base" / "tokenizer.json").write_text("old")
    model = type(model).from_pretrained(tmp_path / "base")
    model.resize_token_embeddings(43, mean_resizing=False)
    merged = adapted(model, tmp_path / "adapter")
    (tmp_path / "adapter" / "tokenizer_config.json").write_text("{}")
    rule = tk.MergeLora(tmp_path / "adapter")
    tk.convert(tmp_path / "base", tmp_path / "out", rules=rule, format="huggingface")
    assert [file.name for file in (tmp_path / "out").glob("tok*")] == ["tokenizer_config.json"]
    torch.testing.assert_close(logits(loaded(merged, tmp_path / "out")), logits(merged))


def test_a_restore_merges_on_its_way(tmp_path):
    tk.save(tmp_path / "run", {"model": (model := built("llama"))})
    merged = adapted(model, tmp_path / "adapter", modules_to_save=["lm_head"])
    state = {"model": built("llama", 1)}
    tk.restore(tmp_path / "run", state, rules=tk.MergeLora(tmp_path / "adapter"))
    torch.testing.assert_close(logits(state["model"]), logits(merged))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (peft.LoraConfig(use_dora=True), "use_dora"),
        (peft.LoraConfig(init_lora_weights="pissa"), "pissa"),
        (peft.LoraConfig(trainable_token_indices=[1]), "trainable_token_indices"),
        (peft.IA3Config(), "IA3"),
    ],
)
def test_other_kinds_of_adapter_are_refused_by_name(config, named, tmp_path):
    (model := built("llama")).save_pretrained(tmp_path / "base")
    with warnings.catch_warnings(action="ignore"):
        peft.get_peft_model(model, config).save_pretrained(tmp_path / "adapter")
    with pytest.raises(tk.RuleError, match=named):
        tk.convert(tmp_path / "base", tmp_path / "out", rules=tk.MergeLora(tmp_path / "adapter"))
    assert not (tmp_path / "out").exists()


def test_a_load_gives_a_frameworks_arrays_in_the_memory_that_was_read(tmp_path, monkeypatch):
    model = nn.Sequential(nn.Linear(1024, 1024), nn.BatchNorm1d(4)).bfloat16()
    tk.save(tmp_path / "run", {"model": model, "rng": np.random.default_rng(0), "name": "a"})
    read, real = {}, NativeReader.load
    monkeypatch.setattr(NativeReader, "load", lambda *args: dict(read.update(real(*args)) or read))
    tree = tk.load(tmp_path / "run", framework="torch")
    assert tree["model"]["0.weight"].data_ptr() == read["model/0.weight"].ctypes.data
    assert tree["rng"].random() == np.random.default_rng(0).random()
    new = nn.Sequential(nn.Linear(1024, 1024), nn.BatchNorm1d(4)).bfloat16()
    new.load_state_dict(tree["model"])
    assert torch.equal(new[0].weight, model[0].weight)

    with pytest.raises(tk.InvalidArgumentError, match=r"num_batches_tracked.*jax_enable_x64"):
        tk.load(tmp_path / "run", framework="jax")
    tk.save(tmp_path / "layer", model[0])
    weight = tk.load(tmp_path / "layer", framework="jax")["weight"]
    assert isinstance(weight, jax.Array)
    assert weight.unsafe_buffer_pointer() == read["weight"].ctypes.data

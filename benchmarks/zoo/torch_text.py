"""Pairs of language and speech models in which both sides are torch modules."""

import torch
import torch_custom as custom
import transformers as hf
from pairs import Pair, pair, randomised
from torch import nn
from torch_filling import changed, config_json, filled, fused, noise, renamed, split
from transformers.models.bart import modeling_bart

TOKENS = torch.randint(3, 200, (3, 12), generator=torch.Generator().manual_seed(0))
QKV = ("q_proj", "k_proj", "v_proj")
LLAMA = {"vocab_size": 200, "hidden_size": 64, "intermediate_size": 176, "num_hidden_layers": 3}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "rms_norm_eps": 1e-6}
GPT2 = {"vocab_size": 200, "n_positions": 32, "n_embd": 48, "n_layer": 3, "n_head": 4}
BERT = {"vocab_size": 200, "hidden_size": 48, "intermediate_size": 192, "num_hidden_layers": 3}
BERT |= {"num_attention_heads": 4, "max_position_embeddings": 32}

# Each row is a part of a key in transformers, then in Meta's code, torchtune and litgpt.
LLAMA_NAMES = (
    ("model.embed_tokens", "tok_embeddings", "tok_embeddings", "transformer.wte"),
    ("model.layers", "layers", "layers", "transformer.h"),
    ("self_attn.q_proj", "attention.wq", "attn.q_proj", "attn.q_proj"),
    ("self_attn.k_proj", "attention.wk", "attn.k_proj", "attn.k_proj"),
    ("self_attn.v_proj", "attention.wv", "attn.v_proj", "attn.v_proj"),
    ("self_attn.o_proj", "attention.wo", "attn.output_proj", "attn.proj"),
    ("mlp.gate_proj", "feed_forward.w1", "mlp.w1", "mlp.fc_1"),
    ("mlp.up_proj", "feed_forward.w3", "mlp.w3", "mlp.fc_2"),
    ("mlp.down_proj", "feed_forward.w2", "mlp.w2", "mlp.proj"),
    ("input_layernorm", "attention_norm", "sa_norm", "norm_1"),
    ("post_attention_layernorm", "ffn_norm", "mlp_norm", "norm_2"),
    ("model.norm", "norm", "norm", "transformer.ln_f"),
    ("lm_head", "output", "output", "lm_head"),
)
HF, META, TORCHTUNE, LITGPT = range(4)


def _llama_rules(old, new):
    return [(rf"\b{row[old]}\b", row[new]) for row in LLAMA_NAMES]


def _reordered_heads(state, *axes):
    """Swap the two `axes` that the rows of each query and key head are seen as."""

    def reordered(weight):
        return weight.unflatten(0, (-1, *axes)).transpose(1, 2).flatten(0, 2)

    return changed(state, "[qk]_proj", reordered)


def _language_pair(old, new, **options):
    def logits(model):
        output = model(TOKENS)
        return getattr(output, "logits", output)

    return Pair(old, new, lambda: logits(old), lambda: logits(new), **options)


@pair
def llama_hf_to_meta():
    """Llama to a class of our own with Meta's names and rotary order, with params.json."""
    old = randomised(hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA)))
    state = renamed(_reordered_heads(old.state_dict(), 2, 8), *_llama_rules(HF, META))
    params = {"dim": 64, "n_layers": 3, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 200}
    params |= {"multiple_of": 16, "norm_eps": 1e-6, "rope_theta": 10000.0}
    new = filled(custom.MetaLlama(old.config), state)
    return _language_pair(old, new, beside_new={"params.json": params})


@pair
def llama_meta_to_hf():
    """A class of our own with Meta's names and square kernels to Llama, with config.json."""
    new = hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA | {"num_key_value_heads": 4}))
    old = randomised(custom.MetaLlama(new.config))
    filled(new, _reordered_heads(renamed(old.state_dict(), *_llama_rules(META, HF)), 8, 2))
    return _language_pair(old, new, beside_new=config_json(new))


@pair
def llama_torchtune_to_hf():
    """A class of our own with torchtune's names to Llama, with no file that gives the head size."""
    new = hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA))
    old = randomised(custom.TorchtuneLlama(new.config))
    state = renamed(old.state_dict(), ("scale$", "weight"), *_llama_rules(TORCHTUNE, HF))
    filled(new, _reordered_heads(state, 8, 2))
    return _language_pair(old, new, undecidable=(r"\.[qk]_proj\.",))


@pair
def llama_litgpt_to_hf():
    """A class of our own with litgpt's names and fused qkv to Llama, with config.json."""
    new = hf.LlamaForCausalLM(hf.LlamaConfig(**LLAMA))
    old = randomised(custom.LitGPT(new.config))
    state = split(old.state_dict(), "qkv", QKV, (64, 32, 32))
    filled(new, renamed(state, *_llama_rules(LITGPT, HF)))
    return _language_pair(old, new, beside_new=config_json(new))


@pair
def falcon_fused_to_separate():
    """Falcon, fused by group of heads, to Falcon with attention of our own, with config.json."""
    sizes = {"vocab_size": 200, "hidden_size": 64, "num_hidden_layers": 3}
    config = hf.FalconConfig(
        **sizes, num_attention_heads=8, num_kv_heads=2, new_decoder_architecture=True
    )
    old, new = randomised(hf.FalconForCausalLM(config)), hf.FalconForCausalLM(config)
    for block in new.transformer.h:
        block.self_attention = custom.SeparateAttention(64, 8, 16, bloom=False)
    filled(new, split(old.state_dict(), "query_key_value", QKV, (32, 8, 8), groups=2))
    return _language_pair(old, new, beside_old=config_json(old))


@pair
def bloom_fused_to_separate():
    """BLOOM, fused by head, to BLOOM with attention of our own, with config.json."""
    config = hf.BloomConfig(vocab_size=200, hidden_size=48, n_layer=3, n_head=4)
    old, new = randomised(hf.BloomForCausalLM(config)), hf.BloomForCausalLM(config)
    for block in new.transformer.h:
        block.self_attention = custom.SeparateAttention(48, 12, 48, bloom=True)
    filled(new, split(old.state_dict(), "query_key_value", QKV, groups=4))
    return _language_pair(old, new, beside_old=config_json(old))


@pair
def mistral_to_phi3():
    """Mistral with grouped queries to Phi-3, which fuses qkv, and the gate with the way up."""
    old = randomised(hf.MistralForCausalLM(hf.MistralConfig(**LLAMA)))
    new = hf.Phi3ForCausalLM(hf.Phi3Config(**LLAMA, pad_token_id=0, eos_token_id=2))
    state = fused(old.state_dict(), QKV, "qkv_proj")
    return _language_pair(old, filled(new, fused(state, ("gate_proj", "up_proj"), "gate_up_proj")))


@pair
def gemma2_hf_to_litgpt():
    """Gemma 2, with four norms a block, to a class of our own with litgpt's names, untied."""
    uncapped = {"attn_logit_softcapping": None, "final_logit_softcapping": None}
    config = hf.Gemma2Config(**LLAMA, **uncapped, head_dim=24, query_pre_attn_scalar=24)
    old = randomised(hf.Gemma2ForCausalLM(config))
    state = renamed(
        old.state_dict(),
        ("post_attention_layernorm", "post_attention_norm"),
        ("pre_feedforward_layernorm", "norm_2"),
        ("post_feedforward_layernorm", "post_mlp_norm"),
        *_llama_rules(HF, LITGPT),
    )
    new = filled(custom.LitGPT(config), fused(state, QKV, "qkv"))
    return _language_pair(old, new, beside_old=config_json(old))


@pair
def mixtral_to_granite_moe():
    """Mixtral, with a module for each expert, to Granite MoE, which stacks the experts."""
    sizes = LLAMA | {"intermediate_size": 88, "num_local_experts": 4, "rope_theta": 10000.0}
    old = randomised(hf.MixtralForCausalLM(hf.MixtralConfig(**sizes)))
    new = hf.GraniteMoeForCausalLM(hf.GraniteMoeConfig(**sizes, attention_multiplier=0.25))
    state = changed(fused(old.state_dict(), ("w1", "w3"), "w13"), "experts", lambda w: w[None])
    for kernel, whole in (("w13", "input_linear"), ("w2", "output_linear")):
        state = fused(state, [f"experts.{number}.{kernel}" for number in range(4)], whole)
    return _language_pair(old, filled(new, renamed(state, (r"\.gate\.", ".router.layer."))))


@pair
def transformer_torch_to_bart():
    """torch.nn.Transformer to two stacks of BART's layers, each with a last norm."""
    old = randomised(nn.Transformer(48, 4, 3, 3, 192, batch_first=True))
    sizes = {"ffn_dim": 192, "attention_heads": 4}
    sizes = {f"{side}_{key}": sizes[key] for side in ("encoder", "decoder") for key in sizes}
    config = hf.BartConfig(
        **sizes, d_model=48, activation_function="relu", attn_implementation="eager"
    )

    def stack(kind):
        layers = nn.ModuleList(kind(config, layer_idx=number) for number in range(3))
        return custom.Group(layers=layers, layer_norm=nn.LayerNorm(48))

    new = custom.Group(
        encoder=stack(modeling_bart.BartEncoderLayer), decoder=stack(modeling_bart.BartDecoderLayer)
    )
    state = renamed(
        split(old.state_dict(), "in_proj_", [f"{name}." for name in QKV]),
        ("multihead_attn", "encoder_attn"),
        ("linear", "fc"),
        ("norm1", "self_attn_layer_norm"),
        ("^(decoder.*)norm2", r"\1encoder_attn_layer_norm"),
        ("norm[23]", "final_layer_norm"),
        (r"\.norm\.", ".layer_norm."),
    )
    source, target = noise(2, 16, 48).split((9, 7), 1)

    def run_new():
        memory, x = source, target
        for layer in new.encoder.layers:
            memory = layer(memory, None, None)[0]
        for layer in new.decoder.layers:
            x = layer(x, encoder_hidden_states=new.encoder.layer_norm(memory))[0]
        return new.decoder.layer_norm(x)

    return Pair(old, filled(new, state), lambda: old(source, target), run_new)


@pair
def bert_to_distilbert():
    """BERT's masked language model to DistilBERT's, which drops the token types."""
    old = randomised(hf.BertForMaskedLM(hf.BertConfig(**BERT)))
    old.bert.embeddings.token_type_embeddings.weight.data[0] = 0  # The only type in the input.
    config = hf.DistilBertConfig(200, 32, n_layers=3, n_heads=4, dim=48, hidden_dim=192)
    state = renamed(
        old.state_dict(),
        (r"token_type|predictions\.bias", None),
        ("^bert", "distilbert"),
        ("encoder", "transformer"),
        (r"self\.([qkv])[a-z]+", r"\1_lin"),
        ("attention.output.dense", "attention.out_lin"),
        ("attention.output.LayerNorm", "sa_layer_norm"),
        ("intermediate.dense", "ffn.lin1"),
        ("output.dense", "ffn.lin2"),
        ("output.LayerNorm", "output_layer_norm"),
        ("cls.predictions.transform.dense", "vocab_transform"),
        ("cls.predictions.transform.LayerNorm", "vocab_layer_norm"),
        ("cls.predictions.decoder", "vocab_projector"),
    )
    return _language_pair(old, filled(hf.DistilBertForMaskedLM(config), state))


@pair
def bert_to_torch_encoder():
    """BERT's encoder to torch.nn.TransformerEncoder."""
    old = randomised(hf.BertModel(hf.BertConfig(**BERT)).encoder)
    layer = nn.TransformerEncoderLayer(48, 4, 192, 0, "gelu", 1e-12, batch_first=True)
    state = renamed(
        fused(old.state_dict(), ("self.query.", "self.key.", "self.value."), "in_proj_"),
        ("^layer", "layers"),
        ("attention.output.dense", "attention.out_proj"),
        ("attention.output.LayerNorm", "norm1"),
        ("attention", "self_attn"),
        ("intermediate.dense", "linear1"),
        ("output.dense", "linear2"),
        ("output.LayerNorm", "norm2"),
    )
    new, x = filled(nn.TransformerEncoder(layer, 3), state), noise(2, 9, 48)
    return Pair(old, new, lambda: old(x)[0], lambda: new(x))


@pair
def gpt2_with_masks_to_current():
    """A bare GPT-2 that stores its masks, as early releases did, to today's with a tied head."""
    config = hf.GPT2Config(**GPT2)
    old = randomised(hf.GPT2Model(config))
    for block in old.h:
        block.attn.register_buffer("bias", torch.ones(1, 1, 32, 32, dtype=torch.uint8).tril())
        block.attn.register_buffer("masked_bias", torch.tensor(-1e4))
    state = renamed(old.state_dict(), (r"\.attn\.(masked_)?bias", None), ("^(?=.)", "transformer."))
    new = filled(hf.GPT2LMHeadModel(config), state | {"lm_head.weight": old.wte.weight})
    return Pair(old, new, lambda: old(TOKENS)[0] @ old.wte.weight.T, lambda: new(TOKENS).logits)


@pair
def gpt2_hf_to_nanogpt():
    """GPT-2 to a class of our own with nanoGPT's transposed kernels and stored masks."""
    old = randomised(hf.GPT2LMHeadModel(hf.GPT2Config(**GPT2)))
    new = custom.NanoGPT(old.config)
    state = changed(old.state_dict(), r"\.c_\w+\.weight", torch.t) | dict(new.named_buffers())
    return _language_pair(old, filled(new, state), fresh=(r"\.attn\.bias$",))


@pair
def gpt2_grown():
    """GPT-2 to one with more positions and more tokens, whose added rows have no source."""
    old = randomised(hf.GPT2LMHeadModel(hf.GPT2Config(**GPT2)))
    new = hf.GPT2LMHeadModel(hf.GPT2Config(**GPT2 | {"vocab_size": 208, "n_positions": 64}))
    state, grown = old.state_dict(), randomised(new, seed=1).state_dict()
    filled(new, {key: torch.cat([rows, grown[key][len(rows) :]]) for key, rows in state.items()})
    return Pair(
        old,
        new,
        lambda: old(TOKENS).logits,
        lambda: new(TOKENS).logits[..., :200],
        undecidable=(r"\.wte\.", r"\.wpe\.", "^lm_head"),
    )


def _without_weight_norm(state, length, direction):
    """Multiply out each kernel. Its norm is over the axes along which `length` has one value."""
    state = dict(state)
    for key in [key for key in state if key.endswith(length)]:
        g, v = state.pop(key), state.pop(key.replace(length, direction))
        axes = [axis for axis, size in enumerate(g.shape) if size == 1]
        state[key.replace(length, "weight")] = g * v / v.square().sum(axes, keepdim=True).sqrt()
    return state


@pair
def wav2vec2_weight_norm_to_plain():
    """wav2vec 2.0, whose position kernel has a weight norm on axis 2, to the same without it."""
    sizes = {"num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4}
    config = hf.Wav2Vec2Config(**BERT | {"vocab_size": 32}, **sizes, conv_dim=[32] * 7)
    old, new = randomised(hf.Wav2Vec2ForCTC(config)), hf.Wav2Vec2ForCTC(config)
    nn.utils.parametrize.remove_parametrizations(new.wav2vec2.encoder.pos_conv_embed.conv, "weight")
    parts = [f"parametrizations.weight.original{number}" for number in (0, 1)]
    filled(new, _without_weight_norm(old.state_dict(), *parts))
    sound = noise(2, 4000)
    return Pair(old, new, lambda: old(sound).logits, lambda: new(sound).logits)


@pair
def hifigan_weight_norm_to_hf():
    """A class of our own with HiFi-GAN's names and weight_g, weight_v to SpeechT5's vocoder."""
    sizes = {"upsample_rates": [4, 2], "upsample_kernel_sizes": [8, 4]}
    config = hf.SpeechT5HifiGanConfig(
        **sizes, model_in_dim=20, upsample_initial_channel=32, normalize_before=False
    )
    old, new = randomised(custom.HifiGan(config)), hf.SpeechT5HifiGan(config)
    state = _without_weight_norm(old.state_dict(), "weight_g", "weight_v")
    filled(new, renamed(state, ("^ups", "upsampler")) | dict(new.named_buffers()))
    mel = noise(2, 12, 20)
    return Pair(old, new, lambda: old(mel.mT)[:, 0], lambda: new(mel), fresh=("^(mean|scale)$",))

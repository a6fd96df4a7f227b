"""Pairs of transformers with keras-hub on one side and Hugging Face in torch on the other."""

import importlib

import keras
import numpy as np
import torch
import transformers as hf
from keras.src.backend.common import masking
from keras_filling import array, assign, channels_first, images, to_keras, to_torch
from pairs import Pair, pair, randomised

# keras-hub 0.32 imports these two from a place where Keras 3.16 no longer has them.
keras.src.backend.get_keras_mask = masking.get_keras_mask
keras.src.backend.set_keras_mask = masking.set_keras_mask
hub = importlib.import_module("keras_hub").models

WORDS, LAYERS, HEADS, WIDTH, INNER, LENGTH = 101, 3, 4, 32, 80, 24
HUB = {"vocabulary_size": WORDS, "num_layers": LAYERS, "hidden_dim": WIDTH}
SIZES = {"num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "hidden_size": WIDTH}
DECODER = SIZES | {"vocab_size": WORDS, "intermediate_size": INNER, "num_key_value_heads": 2}
SEQ2SEQ = {"vocab_size": WORDS, "d_model": WIDTH} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", LAYERS), ("attention_heads", HEADS), ("ffn_dim", INNER))
}

IDS, TARGETS = np.random.default_rng(0).integers(3, WORDS, (2, 2, 12))
MASK = np.ones_like(IDS)
TOKENS = {"token_ids": IDS, "padding_mask": MASK}
DECODER_TOKENS = {"decoder_token_ids": TARGETS, "decoder_padding_mask": MASK}
BOTH_TOKENS = {"encoder_token_ids": IDS, "encoder_padding_mask": MASK} | DECODER_TOKENS


def from_hf(old, new, run_old, run_new, **options):
    """Pair the models, with the config that save_pretrained would put beside the source."""
    return Pair(
        old, new, run_old, run_new, beside_old={"config.json": old.config.to_dict()}, **options
    )


def token_pair(old, new):
    return from_hf(old, new, lambda: old(torch.tensor(IDS))[0], lambda: new(TOKENS))


def seq2seq_pair(old, new, source=IDS, inputs=BOTH_TOKENS, **options):
    return from_hf(
        old,
        new,
        lambda: old(torch.tensor(source), decoder_input_ids=torch.tensor(TARGETS))[0],
        lambda: new(inputs)["decoder_sequence_output"],
        **options,
    )


def fill(layer, module, **names):
    """Fill each named attribute of a Keras layer from the torch submodule at the given path."""
    for attribute, path in names.items():
        to_keras(getattr(layer, attribute), module.get_submodule(path))


def fill_attention(layer, module, names=("q_proj", "k_proj", "v_proj", "out_proj")):
    attributes = ("_query_dense", "_key_dense", "_value_dense", "_output_dense")
    fill(layer, module, **dict(zip(attributes, names, strict=True)))


@pair
def hf_gpt2_to_keras_hub():
    config = hf.GPT2Config(WORDS, LENGTH, WIDTH, LAYERS, HEADS)
    old = randomised(hf.GPT2Model(config))
    new = hub.GPT2Backbone(
        **HUB, num_heads=HEADS, intermediate_dim=4 * WIDTH, max_sequence_length=LENGTH
    )
    fill(new, old, token_embedding="wte", position_embedding="wpe", layer_norm="ln_f")
    for layer, block in zip(new.transformer_layers, old.h, strict=True):
        # GPT-2's Conv1D keeps its kernel as Keras does, with the inputs first.
        fill(
            layer,
            block,
            _self_attention_layer_norm="ln_1",
            _feedforward_layer_norm="ln_2",
            _feedforward_intermediate_dense="mlp.c_fc",
            _feedforward_output_dense="mlp.c_proj",
        )
        attention, fused = layer._self_attention_layer, block.attn.c_attn
        denses = attention._query_dense, attention._key_dense, attention._value_dense
        parts = [*zip(denses, fused.weight.chunk(3, 1), fused.bias.chunk(3), strict=True)]
        parts.append((attention._output_dense, block.attn.c_proj.weight, block.attn.c_proj.bias))
        for dense, kernel, bias in parts:
            dense.kernel.assign(array(kernel).reshape(dense.kernel.shape))
            dense.bias.assign(array(bias).reshape(dense.bias.shape))
    return token_pair(old, new)


def gemma_pair(old, norms, **options):
    """Fill a GemmaBackbone, whose attention kernels have the heads first."""
    new = hub.GemmaBackbone(
        **HUB,
        num_query_heads=HEADS,
        num_key_value_heads=old.config.num_key_value_heads,
        intermediate_dim=2 * INNER,
        head_dim=old.config.head_dim,
        **options,
    )
    fill(new, old, token_embedding="embed_tokens", layer_norm="norm")
    for layer, block in zip(new.transformer_layers, old.layers, strict=True):
        fill(layer, block, pre_attention_norm="input_layernorm", **norms)
        fill(layer, block.mlp, gating_ffw="gate_proj", gating_ffw_2="up_proj")
        fill(layer, block.mlp, ffw_linear="down_proj")
        fill(layer.attention, block.self_attn, output_dense="o_proj")
        for name in ("query", "key", "value"):
            weight = array(getattr(block.self_attn, f"{name[0]}_proj").weight)
            kernel = weight.reshape(-1, old.config.head_dim, WIDTH).transpose(0, 2, 1)
            getattr(layer.attention, f"{name}_dense").kernel.assign(kernel)
    return token_pair(old, new)


@pair
def hf_gemma_to_keras_hub():
    """One key and value head, and square queries, as in Gemma 2B."""
    config = hf.GemmaConfig(**DECODER | {"num_key_value_heads": 1}, head_dim=WIDTH // HEADS)
    old = randomised(hf.GemmaModel(config))
    return gemma_pair(old, {"pre_ffw_norm": "post_attention_layernorm"})


@pair
def hf_gemma2_to_keras_hub():
    config = hf.Gemma2Config(
        **DECODER, head_dim=12, query_pre_attn_scalar=12, attn_implementation="eager"
    )
    norms = {
        "post_attention_norm": "post_attention_layernorm",
        "pre_ffw_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    }
    return gemma_pair(
        randomised(hf.Gemma2Model(config)),
        norms,
        use_post_ffw_norm=True,
        use_post_attention_norm=True,
        attention_logit_soft_cap=config.attn_logit_softcapping,
    )


@pair
def keras_hub_mistral_to_hf():
    old = hub.MistralBackbone(
        **HUB, num_query_heads=HEADS, num_key_value_heads=2, intermediate_dim=INNER
    )
    randomised(old)
    new = hf.MistralForCausalLM(hf.MistralConfig(**DECODER)).eval()
    assign(new.model.embed_tokens.weight, old.token_embedding.embeddings.numpy())
    assign(new.lm_head.weight, old.token_embedding.reverse_embeddings.numpy().T)
    to_torch(new.model.norm, old.layer_norm)
    for block, layer in zip(new.model.layers, old.transformer_layers, strict=True):
        to_torch(block.input_layernorm, layer._self_attention_layernorm)
        to_torch(block.post_attention_layernorm, layer._feedforward_layernorm)
        to_torch(block.mlp.gate_proj, layer._feedforward_gate_dense)
        to_torch(block.mlp.up_proj, layer._feedforward_intermediate_dense)
        to_torch(block.mlp.down_proj, layer._feedforward_output_dense)
        for name in ("query", "key", "value", "output"):
            dense = getattr(layer._self_attention_layer, f"_{name}_dense")
            to_torch(getattr(block.self_attn, f"{name[0]}_proj"), dense)
    return Pair(
        old,
        new,
        lambda: old.token_embedding(old(TOKENS), reverse=True),
        lambda: new(torch.tensor(IDS)).logits,
        beside_new={"config.json": new.config.to_dict()},
    )


@pair
def hf_distilbert_to_keras_hub():
    config = hf.DistilBertConfig(
        WORDS, LENGTH, n_layers=LAYERS, n_heads=HEADS, dim=WIDTH, hidden_dim=INNER
    )
    old = randomised(hf.DistilBertModel(config))
    new = hub.DistilBertBackbone(
        **HUB, num_heads=HEADS, intermediate_dim=INNER, max_sequence_length=LENGTH
    )
    fill(
        new.embeddings,
        old.embeddings,
        token_embedding="word_embeddings",
        position_embedding="position_embeddings",
    )
    fill(new, old.embeddings, embeddings_layer_norm="LayerNorm")
    for layer, block in zip(new.transformer_layers, old.transformer.layer, strict=True):
        names = "q_lin", "k_lin", "v_lin", "out_lin"
        fill_attention(layer._self_attention_layer, block.attention, names)
        fill(
            layer,
            block,
            _self_attention_layer_norm="sa_layer_norm",
            _feedforward_intermediate_dense="ffn.lin1",
            _feedforward_output_dense="ffn.lin2",
            _feedforward_layer_norm="output_layer_norm",
        )
    return token_pair(old, new)


def fill_bart_layers(new, old):
    """Fill the encoder and decoder layers, which BART and Whisper name alike."""
    layers = [*new.encoder_transformer_layers, *new.decoder_transformer_layers]
    for layer, block in zip(layers, [*old.encoder.layers, *old.decoder.layers], strict=True):
        fill_attention(layer._self_attention_layer, block.self_attn)
        fill(
            layer,
            block,
            _self_attention_layer_norm="self_attn_layer_norm",
            _feedforward_intermediate_dense="fc1",
            _feedforward_output_dense="fc2",
            _feedforward_layer_norm="final_layer_norm",
        )
        if hasattr(block, "encoder_attn"):
            fill_attention(layer._cross_attention_layer, block.encoder_attn)
            fill(layer, block, _cross_attention_layer_norm="encoder_attn_layer_norm")


@pair
def hf_whisper_to_keras_hub():
    config = hf.WhisperConfig(
        **SEQ2SEQ,
        num_mel_bins=10,
        max_source_positions=15,
        max_target_positions=LENGTH,
        pad_token_id=0,
    )
    old = randomised(hf.WhisperModel(config))
    new = hub.WhisperBackbone(
        **HUB,
        num_heads=HEADS,
        intermediate_dim=INNER,
        num_mels=10,
        max_encoder_sequence_length=30,
        max_decoder_sequence_length=LENGTH,
    )
    fill(
        new,
        old,
        encoder_conv_layer_1="encoder.conv1",
        encoder_conv_layer_2="encoder.conv2",
        encoder_position_embedding="encoder.embed_positions",
        encoder_layer_norm="encoder.layer_norm",
        decoder_layer_norm="decoder.layer_norm",
    )
    fill(
        new.decoder_embeddings,
        old.decoder,
        token_embedding="embed_tokens",
        position_embedding="embed_positions",
    )
    fill_bart_layers(new, old)
    audio = np.random.default_rng(0).normal(size=(2, 10, 30)).astype("float32")
    inputs = {"encoder_features": audio.transpose(0, 2, 1)} | DECODER_TOKENS
    return seq2seq_pair(old, new, audio, inputs)


@pair
def hf_bart_to_keras_hub():
    """Hugging Face's position tables begin with two rows that are never read."""
    old = randomised(hf.BartModel(hf.BartConfig(**SEQ2SEQ, max_position_embeddings=LENGTH)))
    new = hub.BartBackbone(
        **HUB, num_heads=HEADS, intermediate_dim=INNER, max_sequence_length=LENGTH
    )
    fill(
        new,
        old,
        token_embedding="shared",
        encoder_embeddings_layer_norm="encoder.layernorm_embedding",
        decoder_embeddings_layer_norm="decoder.layernorm_embedding",
    )
    new.encoder_position_embedding.set_weights([array(old.encoder.embed_positions.weight)[2:]])
    new.decoder_position_embedding.set_weights([array(old.decoder.embed_positions.weight)[2:]])
    fill_bart_layers(new, old)
    return seq2seq_pair(old, new)


@pair
def hf_vit_to_keras_hub():
    config = hf.ViTConfig(**SIZES, intermediate_size=INNER, image_size=16, patch_size=4)
    old = randomised(hf.ViTModel(config, add_pooling_layer=False))
    new = hub.ViTBackbone(
        (16, 16, 3), 4, LAYERS, HEADS, WIDTH, INNER, layer_norm_epsilon=config.layer_norm_eps
    )
    stem, encoder = new.get_layer("vit_patching_and_embedding"), new.get_layer("vit_encoder")
    stem.class_token.assign(array(old.embeddings.cls_token))
    stem.position_embedding.set_weights([array(old.embeddings.position_embeddings)[0]])
    fill(stem, old.embeddings, patch_embedding="patch_embeddings.projection")
    fill(encoder, old, layer_norm="layernorm")
    for layer, block in zip(encoder.encoder_layers, old.encoder.layer, strict=True):
        names = "attention.query", "attention.key", "attention.value", "output.dense"
        fill_attention(layer.mha, block.attention, names)
        fill(layer, block, layer_norm_1="layernorm_before", layer_norm_2="layernorm_after")
        fill(layer.mlp, block, dense_1="intermediate.dense", dense_2="output.dense")
    x = images(16)
    return from_hf(old, new, lambda: old(channels_first(x))[0], lambda: new(x))


def fill_t5_attention(layer, norm, module):
    attention, source_norm, _ = module.children()
    to_keras(norm, source_norm)
    fill(layer, attention, query_projector="q", key_projector="k", value_projector="v")
    fill(layer, attention, output_projector="o")
    if attention.has_relative_attention_bias:
        layer.relative_attention_bias.assign(array(attention.relative_attention_bias.weight))


def t5_pair(activation, inputs, **options):
    """Pair the T5 whose feed-forward layers have these input projections."""
    gated = len(inputs) == 2
    kind = f"gated-{activation}" if gated else activation
    config = hf.T5Config(
        WORDS, WIDTH, WIDTH // HEADS, INNER, LAYERS, num_heads=HEADS, feed_forward_proj=kind
    )
    config.dense_act_fn = activation  # Hugging Face would otherwise approximate gelu.
    old = randomised(hf.T5Model(config))
    for name, weight in old.named_parameters():
        if name.endswith(".q.weight"):  # T5 has the scale of attention in its weights.
            weight.data *= config.d_kv**-0.5
    new = hub.T5Backbone(
        **HUB,
        num_heads=HEADS,
        intermediate_dim=INNER,
        activation=activation,
        use_gated_activation=gated,
    )
    fill(
        new,
        old,
        token_embedding="shared",
        encoder_layer_norm="encoder.final_layer_norm",
        decoder_layer_norm="decoder.final_layer_norm",
    )
    layers = [*new.encoder_transformer_layers, *new.decoder_transformer_layers]
    for layer, block in zip(layers, [*old.encoder.block, *old.decoder.block], strict=True):
        own, *cross, feedforward = block.layer
        fill_t5_attention(layer.self_attention, layer.self_attention_layer_norm, own)
        if cross:
            fill_t5_attention(layer.cross_attention, layer.cross_attention_layer_norm, *cross)
        fill(layer, feedforward, layer_norm="layer_norm")
        fill(layer, feedforward.DenseReluDense, output_projector="wo", **inputs)
    return seq2seq_pair(old, new, **options)


@pair
def hf_t5_to_keras_hub():
    return t5_pair("relu", {"input_projector": "wi"})


@pair
def hf_gated_t5_to_keras_hub():
    """Against custom, keras-hub's `gate_projector` is the half without the activation."""
    inputs = {"input_projector": "wi_0", "gate_projector": "wi_1"}
    return t5_pair("gelu", inputs, undecidable=(r"/(input|gate)_projector/",))

"""The first held-out set: pairs with Keras on one side, written without sight of tensorkeep.

This imports no other file of pairs, because build.py would count that file's pairs as held out.
"""

import importlib

import keras
import numpy as np
import timm
import torch
import transformers as hf
from keras.src.applications.convnext import ConvNeXt
from keras.src.backend.common import masking
from keras_filling import (
    CLASSES,
    array,
    assign,
    channels_first,
    images,
    narrowed,
    to_keras,
    to_torch,
)
from pairs import Pair, pair, randomised
from torch import nn

# keras-hub 0.32 imports these two from a place where Keras 3.16 no longer has them.
keras.src.backend.get_keras_mask = masking.get_keras_mask
keras.src.backend.set_keras_mask = masking.set_keras_mask
hub = importlib.import_module("keras_hub").models

WORDS, LAYERS, HEADS, WIDTH, INNER, LENGTH = 113, 4, 4, 48, 112, 20
HUB = {"vocabulary_size": WORDS, "num_layers": LAYERS, "hidden_dim": WIDTH}
SIZES = {
    "vocab_size": WORDS,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
}
HEAD = {"weights": None, "classes": CLASSES, "classifier_activation": None}
IDS = np.random.default_rng(1).integers(3, WORDS, (2, 14))
TOKENS = {"token_ids": IDS, "padding_mask": np.ones_like(IDS)}


def config_of(model):
    return {"config.json": model.config.to_dict()}


def matched(layer, module, **paths):
    """Yield each named attribute of a Keras layer, with the torch submodule at the given path."""
    for attribute, path in paths.items():
        yield getattr(layer, attribute), module.get_submodule(path)


def fill_keras(layer, module, **paths):
    for target, source in matched(layer, module, **paths):
        to_keras(target, source)


def fill_torch(module, layer, **paths):
    for source, target in matched(layer, module, **paths):
        to_torch(target, source)


@pair
def hf_albert_to_keras_hub():
    """Four layers share two groups of weights, and the embeddings are narrower than the layers."""
    config = hf.AlbertConfig(
        **SIZES, embedding_size=16, num_hidden_groups=2, max_position_embeddings=LENGTH
    )
    old = randomised(hf.AlbertModel(config))
    new = hub.AlbertBackbone(
        **HUB,
        num_heads=HEADS,
        embedding_dim=16,
        intermediate_dim=INNER,
        num_groups=2,
        max_sequence_length=LENGTH,
    )
    fill_keras(
        new,
        old,
        token_embedding="embeddings.word_embeddings",
        position_embedding="embeddings.position_embeddings",
        segment_embedding="embeddings.token_type_embeddings",
        embeddings_layer_norm="embeddings.LayerNorm",
        embeddings_projection="encoder.embedding_hidden_mapping_in",
        pooled_dense="pooler",
    )
    for (layer,), group in zip(
        new.transformer_layers, old.encoder.albert_layer_groups, strict=True
    ):
        (block,) = group.albert_layers
        fill_keras(
            layer._self_attention_layer,
            block.attention,
            _query_dense="query",
            _key_dense="key",
            _value_dense="value",
            _output_dense="dense",
        )
        fill_keras(
            layer,
            block,
            _self_attention_layer_norm="attention.LayerNorm",
            _feedforward_intermediate_dense="ffn",
            _feedforward_output_dense="ffn_output",
            _feedforward_layer_norm="full_layer_layer_norm",
        )
    return Pair(
        old,
        new,
        lambda: old(torch.tensor(IDS), token_type_ids=torch.tensor(IDS % 2)).pooler_output,
        lambda: new(TOKENS | {"segment_ids": IDS % 2})["pooled_output"],
        beside_old=config_of(old),
    )


@pair
def hf_qwen3_to_keras_hub():
    """Queries and keys have norms of their own, and the output embedding is not tied."""
    old = randomised(
        hf.Qwen3ForCausalLM(hf.Qwen3Config(**SIZES, num_key_value_heads=2, head_dim=16))
    )
    new = hub.Qwen3Backbone(
        **HUB,
        num_query_heads=HEADS,
        num_key_value_heads=2,
        head_dim=16,
        intermediate_dim=INNER,
        tie_word_embeddings=False,
    )
    new.token_embedding.embeddings.assign(array(old.model.embed_tokens.weight))
    new.token_embedding.reverse_embeddings.assign(array(old.lm_head.weight).T)
    to_keras(new.layer_norm, old.model.norm)
    for layer, block in zip(new.transformer_layers, old.model.layers, strict=True):
        fill_keras(
            layer._self_attention_layer,
            block.self_attn,
            _query_dense="q_proj",
            _query_dense_layer_norm="q_norm",
            _key_dense="k_proj",
            _key_dense_layer_norm="k_norm",
            _value_dense="v_proj",
            _output_dense="o_proj",
        )
        fill_keras(
            layer,
            block,
            _self_attention_layernorm="input_layernorm",
            _feedforward_layernorm="post_attention_layernorm",
            _feedforward_gate_dense="mlp.gate_proj",
            _feedforward_intermediate_dense="mlp.up_proj",
            _feedforward_output_dense="mlp.down_proj",
        )
    return Pair(
        old,
        new,
        lambda: old(torch.tensor(IDS)).logits,
        lambda: new.token_embedding(new(TOKENS), reverse=True),
        beside_old=config_of(old),
    )


@pair
def keras_hub_bloom_to_hf():
    """BLOOM fuses the query, the key and the value head by head."""
    old = randomised(hub.BloomBackbone(**HUB, num_heads=HEADS, intermediate_dim=4 * WIDTH))
    new = hf.BloomModel(hf.BloomConfig(WORDS, WIDTH, LAYERS, HEADS)).eval()
    fill_torch(
        new,
        old,
        token_embedding="word_embeddings",
        embeddings_layer_norm="word_embeddings_layernorm",
        layer_norm="ln_f",
    )
    for block, layer in zip(new.h, old.transformer_layers, strict=True):
        fill_torch(
            block,
            layer,
            _pre_attention_layernorm="input_layernorm",
            _post_attention_layernorm="post_attention_layernorm",
            _mlp_intermediate_dense="mlp.dense_h_to_4h",
            _mlp_output_dense="mlp.dense_4h_to_h",
        )
        attention, fused = layer._self_attention_layer, block.self_attention.query_key_value
        to_torch(block.self_attention.dense, attention._output_dense)
        denses = attention._query_dense, attention._key_dense, attention._value_dense
        kernels, biases = zip(*(dense.get_weights() for dense in denses), strict=True)
        assign(fused.weight, np.stack(kernels, 2).reshape(WIDTH, -1).T)
        assign(fused.bias, np.stack(biases, 1).ravel())
    return Pair(
        old, new, lambda: old(TOKENS), lambda: new(torch.tensor(IDS))[0], beside_new=config_of(new)
    )


@pair
def keras_hub_deberta_v3_to_hf():
    old = hub.DebertaV3Backbone(
        **HUB, num_heads=HEADS, intermediate_dim=INNER, max_sequence_length=LENGTH, bucket_size=8
    )
    randomised(old)
    config = hf.DebertaV2Config(
        **SIZES,
        max_position_embeddings=LENGTH,
        relative_attention=True,
        position_buckets=8,
        norm_rel_ebd="layer_norm",
        share_att_key=True,
        pos_att_type=["p2c", "c2p"],
        position_biased_input=False,
    )
    new = hf.DebertaV2Model(config).eval()
    fill_torch(
        new.embeddings, old, token_embedding="word_embeddings", embeddings_layer_norm="LayerNorm"
    )
    assign(new.encoder.rel_embeddings.weight, old.relative_embeddings.rel_embeddings.numpy())
    to_torch(new.encoder.LayerNorm, old.relative_embeddings.layer_norm)
    for block, layer in zip(new.encoder.layer, old.transformer_layers, strict=True):
        attention = layer._self_attention_layer
        for name in ("query", "key", "value"):
            kernel, bias = getattr(attention, f"_{name}_dense").get_weights()
            linear = getattr(block.attention.self, f"{name}_proj")
            assign(linear.weight, kernel.reshape(WIDTH, -1).T)
            assign(linear.bias, bias.ravel())
        to_torch(block.attention.output.dense, attention._output_dense)
        fill_torch(
            block,
            layer,
            _self_attention_layer_norm="attention.output.LayerNorm",
            _feedforward_intermediate_dense="intermediate.dense",
            _feedforward_output_dense="output.dense",
            _feedforward_layer_norm="output.LayerNorm",
        )
    return Pair(
        old, new, lambda: old(TOKENS), lambda: new(torch.tensor(IDS))[0], beside_new=config_of(new)
    )


@pair
def keras_convnext_to_hf():
    """Keras nests the stem and the downsampling, and its depthwise layers are grouped Conv2Ds."""
    x, depths, widths = images(64), [2, 2, 4, 2], [12, 24, 48, 96]
    keras.backend.clear_session()
    old = ConvNeXt(depths, widths, include_preprocessing=False, input_shape=x.shape[1:], **HEAD)
    randomised(old)
    config = hf.ConvNextConfig(
        depths=depths, hidden_sizes=widths, layer_norm_eps=1e-6, num_labels=CLASSES
    )
    new = hf.ConvNextForImageClassification(config).eval()
    to_torch(new.convnext.layernorm, old.get_layer("convnext_head_layernorm"))
    to_torch(new.classifier, old.get_layer("convnext_head_dense"))
    for number, stage in enumerate(new.convnext.encoder.stages):
        if number:
            modules, name = stage.downsampling_layer, f"downsampling_block_{number - 1}"
        else:
            modules, name = new.convnext.embeddings.children(), "stem"
        for module, layer in zip(modules, old.get_layer(f"convnext_{name}").layers, strict=True):
            to_torch(module, layer)
        for index, block in enumerate(stage.layers):
            prefix = f"convnext_stage_{number}_block_{index}"
            kernel, bias = old.get_layer(f"{prefix}_depthwise_conv").get_weights()
            assign(block.dwconv.weight, kernel.transpose(3, 2, 0, 1))
            assign(block.dwconv.bias, bias)
            to_torch(block.layernorm, old.get_layer(f"{prefix}_layernorm"))
            to_torch(block.pwconv1, old.get_layer(f"{prefix}_pointwise_conv_1"))
            to_torch(block.pwconv2, old.get_layer(f"{prefix}_pointwise_conv_2"))
            assign(
                block.layer_scale_parameter, old.get_layer(f"{prefix}_layer_scale").gamma.numpy()
            )
    return Pair(
        old, new, lambda: old(x), lambda: new(channels_first(x)).logits, beside_new=config_of(new)
    )


@pair
def keras_mobilenet_v2_to_hf():
    """Transformers counts the first block as part of the stem."""
    x = images(96, 4)
    keras.backend.clear_session()
    old = randomised(keras.applications.MobileNetV2(x.shape[1:], alpha=0.5, **HEAD))
    # Without the statistics of a batch, the first layers would not reach the output.
    for layer in old.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    old(x, training=True)
    config = hf.MobileNetV2Config(depth_multiplier=0.5, num_labels=CLASSES)
    new = hf.MobileNetV2ForImageClassification(config).eval()
    body = new.mobilenet_v2
    units = [
        (body.conv_stem.first_conv, "Conv1", "bn_Conv1"),
        (body.conv_1x1, "Conv_1", "Conv_1_bn"),
    ]
    steps = {"expand": "expand_1x1", "depthwise": "conv_3x3", "project": "reduce_1x1"}
    for number, block in enumerate([body.conv_stem, *body.layer]):
        prefix = f"block_{number}" if number else "expanded_conv"
        for step, attribute in steps.items():
            if unit := getattr(block, attribute):
                units.append((unit, f"{prefix}_{step}", f"{prefix}_{step}_BN"))
    for unit, conv, norm in units:
        to_torch(unit.convolution, old.get_layer(conv))
        to_torch(unit.normalization, old.get_layer(norm))
    to_torch(new.classifier, old.get_layer("predictions"))
    return Pair(
        old, new, lambda: old(x), lambda: new(channels_first(x)).logits, beside_new=config_of(new)
    )


def narrow_timm_xception(factor):
    """Build timm's Xception, and cut every width but those of the image and the classes."""
    model = timm.create_model("legacy_xception", num_classes=CLASSES)

    def cut(width):
        return width if width % factor else width // factor

    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Conv2d):
            widths = cut(module.in_channels), cut(module.out_channels)
            geometry = module.kernel_size, module.stride, module.padding
            narrow = nn.Conv2d(*widths, *geometry, groups=cut(module.groups), bias=False)
        elif isinstance(module, nn.BatchNorm2d):
            narrow = nn.BatchNorm2d(cut(module.num_features), eps=1e-3, momentum=1.0)
        elif isinstance(module, nn.Linear):
            narrow = nn.Linear(cut(module.in_features), CLASSES)
        else:
            continue
        model.set_submodule(name, narrow)
    return model


@pair
def timm_xception_to_keras():
    """One Keras layer holds both halves of a separable convolution, and shortcuts have no names."""
    x = images(135, 4)  # Every pooled size is odd, so both libraries pad alike.
    old = randomised(narrow_timm_xception(8))
    old.train()(channels_first(x))  # The norms take the statistics of this batch.
    old.eval()
    keras.backend.clear_session()
    with narrowed(8, keras.layers.Conv2D, keras.layers.SeparableConv2D):
        new = keras.applications.Xception(input_shape=x.shape[1:], **HEAD)
    plain = {"block1_conv1": old.conv1, "block1_conv2": old.conv2, "predictions": old.fc}
    plain |= {"block1_conv1_bn": old.bn1, "block1_conv2_bn": old.bn2}
    separable = {"block14_sepconv1": (old.conv3, old.bn3), "block14_sepconv2": (old.conv4, old.bn4)}
    suffixes = iter(["", "_1", "_2", "_3"])
    for number in range(1, 13):
        block = getattr(old, f"block{number}")
        if block.skip:
            suffix = next(suffixes)
            plain |= {f"conv2d{suffix}": block.skip, f"batch_normalization{suffix}": block.skipbn}
        weighted = [module for module in block.rep if list(module.parameters())]
        for step, unit in enumerate(zip(weighted[::2], weighted[1::2], strict=True), 1):
            separable[f"block{number + 1}_sepconv{step}"] = unit
    for name, (conv, norm) in separable.items():
        depthwise = array(conv.conv1.weight).transpose(2, 3, 0, 1)
        pointwise = array(conv.pointwise.weight).transpose(2, 3, 1, 0)
        new.get_layer(name).set_weights([depthwise, pointwise])
        plain[f"{name}_bn"] = norm
    for name, module in plain.items():
        to_keras(new.get_layer(name), module)
    return Pair(old, new, lambda: old(channels_first(x)), lambda: new(x))

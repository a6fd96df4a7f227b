"""The second held-out set: pairs that cross frameworks, written without sight of tensorkeep.

This imports no other file of pairs, because build.py would count that file's pairs as held out.
"""

import importlib

import flax.linen as linen
import jax
import keras
import numpy as np
import tf_keras
import timm
import torch
import torchvision
import transformers as hf
from flax.traverse_util import flatten_dict
from keras.src.backend.common import masking
from keras_filling import CLASSES, array, assign, channels_first, images, narrowed, to_keras
from keras_filling import to_torch as layer_to_torch
from pairs import Pair, pair, randomised
from tf_keras.src.applications.regnet import RegNet
from torch import nn
from torch_filling import config_json, filled, noise, renamed

# keras-hub 0.32 imports these two from a place where Keras 3.16 no longer has them.
keras.src.backend.get_keras_mask = masking.get_keras_mask
keras.src.backend.set_keras_mask = masking.set_keras_mask
hub = importlib.import_module("keras_hub").models

WORDS, LAYERS, HEADS, WIDTH, INNER, LENGTH = 113, 3, 4, 48, 128, 14
SIZES = {"num_hidden_layers": LAYERS, "num_attention_heads": HEADS, "hidden_size": WIDTH}
SIZES |= {"vocab_size": WORDS, "intermediate_size": INNER}
HEAD = {"weights": None, "classes": CLASSES, "classifier_activation": None}
IDS = np.random.default_rng(1).integers(3, WORDS, (2, LENGTH))
TOKENS = {"token_ids": IDS, "padding_mask": np.ones_like(IDS)}


def to_torch(module, layer):
    """Fill a torch layer from a Keras one, which may be a grouped Conv2D."""
    if getattr(layer, "groups", 1) > 1:
        return assign(module.weight, layer.kernel.numpy().transpose(3, 2, 0, 1))
    return layer_to_torch(module, layer)


def fill_keras(layer, module, **paths):
    """Fill each named attribute of a Keras layer from the torch submodule at the given path."""
    for attribute, path in paths.items():
        to_keras(getattr(layer, attribute), module.get_submodule(path))


def fill_torch(module, layer, **paths):
    """Fill the torch submodule at each path from the named attribute of a Keras layer."""
    for attribute, path in paths.items():
        to_torch(module.get_submodule(path), getattr(layer, attribute))


def of_kind(parts, *kinds):
    """Keep the layers or modules of these classes."""
    return [part for part in parts if isinstance(part, kinds)]


def calibrated(model, x):
    """Randomise a Keras model, and fit its norms to a batch so that all layers reach the output."""
    for layer in randomised(model).layers:
        if hasattr(layer, "momentum"):
            layer.momentum = 0.0
    model(x, training=True)
    return model


@pair
def hf_qwen2_moe_to_keras_hub():
    """Keras stacks the experts and fuses their halves, and four different things are a gate."""
    config = hf.Qwen2MoeConfig(**SIZES, num_key_value_heads=HEADS, num_experts=6)
    config.update({"moe_intermediate_size": 32, "shared_expert_intermediate_size": INNER})
    old = randomised(hf.Qwen2MoeForCausalLM(config))
    new = hub.QwenMoeBackbone(WORDS, LAYERS, HEADS, HEADS, WIDTH, INNER, 32, INNER, 6)
    new.token_embedding.embeddings.assign(array(old.model.embed_tokens.weight))
    new.token_embedding.reverse_embeddings.assign(array(old.lm_head.weight).T)
    to_keras(new.layer_norm, old.model.norm)
    projections = {f"{name}_dense": f"{name[0]}_proj" for name in ("query", "key", "value")}
    shared = {"gate": "gate_proj", "intermediate": "up_proj", "output": "down_proj"}
    shared = {f"_feedforward_{name}_dense": path for name, path in shared.items()}
    for layer, block in zip(new.transformer_layers, old.model.layers, strict=True):
        to_keras(layer._self_attention_layernorm, block.input_layernorm)
        to_keras(layer._feedforward_layernorm, block.post_attention_layernorm)
        attention, bank, mlp = layer._self_attention_layer, layer.mlp.expert_bank, block.mlp
        fill_keras(attention, block.self_attn, **projections, _output_dense="o_proj")
        fill_keras(layer.mlp.shared_expert_dense, mlp.shared_expert, **shared)
        to_keras(layer.mlp._sparse_feedforward_gate_dense, mlp.gate)
        to_keras(layer.mlp.shared_expert_gate_dense, mlp.shared_expert_gate)
        gate, up, down = (
            np.stack([array(getattr(expert, path).weight).T for expert in mlp.experts])
            for path in shared.values()
        )
        bank._expert_feedforward_gate_dense.assign(np.concatenate([gate, up], -1))
        bank._expert_feedforward_output_dense.assign(down)
    runs = lambda: old(torch.tensor(IDS))[0], lambda: new.token_embedding(new(TOKENS), reverse=True)
    return Pair(old, new, *runs, beside_old=config_json(old))


@pair
def keras_hub_phi3_to_hf():
    """Transformers fuses projections, and puts the gate first where Keras has it second."""
    old = randomised(hub.Phi3Backbone(WORDS, LAYERS, WIDTH, INNER, HEADS, 2, 1e-5))
    new = hf.Phi3ForCausalLM(hf.Phi3Config(**SIZES, num_key_value_heads=2, pad_token_id=0)).eval()
    assign(new.model.embed_tokens.weight, old.token_embedding.embeddings.numpy())
    assign(new.lm_head.weight, old.token_embedding.reverse_embeddings.numpy().T)
    to_torch(new.model.norm, old.layer_norm)
    for block, layer in zip(new.model.layers, old.transformer_layers, strict=True):
        attention = layer.attention
        to_torch(block.input_layernorm, layer.pre_attention_layernorm)
        to_torch(block.post_attention_layernorm, layer.post_attention_layernorm)
        to_torch(block.self_attn.o_proj, attention.output_dense)
        to_torch(block.mlp.down_proj, layer.feedforward_output_dense)
        inputs = attention.query_dense, attention.key_dense, attention.value_dense
        halves = layer.feedforward_gate_dense, layer.feedforward_intermediate_dense
        for linear, parts in (block.self_attn.qkv_proj, inputs), (block.mlp.gate_up_proj, halves):
            assign(linear.weight, np.hstack([p.kernel.numpy().reshape(WIDTH, -1) for p in parts]).T)
    runs = lambda: old.token_embedding(old(TOKENS), reverse=True), lambda: new(torch.tensor(IDS))[0]
    return Pair(old, new, *runs, beside_new=config_json(new))


@pair
def hf_clip_to_keras_hub():
    """Two towers have the same layers, and only Keras stores the position numbers."""
    x, text = images(32), SIZES | {"max_position_embeddings": LENGTH, "eos_token_id": 2}
    vision = {"hidden_size": 72, "intermediate_size": 288, "num_attention_heads": 6}
    vision |= {"num_hidden_layers": LAYERS, "image_size": 32, "patch_size": 8}
    text["intermediate_size"] = 4 * WIDTH
    old = randomised(hf.CLIPModel(hf.CLIPConfig(text, vision, projection_dim=WIDTH)))
    eye = hub.CLIPVisionEncoder(8, 72, LAYERS, 6, 288, image_shape=x.shape[1:])
    sizes = WORDS, WIDTH, WIDTH, LAYERS, HEADS, 4 * WIDTH
    reader = hub.CLIPTextEncoder(*sizes, max_sequence_length=LENGTH)
    new = hub.CLIPBackbone(eye, reader, WIDTH)
    fill_keras(new, old, vision_projection="visual_projection", text_projection="text_projection")
    new.clip_head.logit_scale.assign(array(old.logit_scale))
    fill_keras(eye, old.vision_model, pre_layer_norm="pre_layrnorm", layer_norm="post_layernorm")
    to_keras(eye.embedding.patch_embedding, old.vision_model.embeddings.patch_embedding)
    eye.embedding.class_embedding.assign(array(old.vision_model.embeddings.class_embedding))
    eye.embedding.position_ids.assign(array(old.vision_model.embeddings.position_ids))
    to_keras(reader.embedding.token_embedding, old.text_model.embeddings.token_embedding)
    to_keras(reader.layer_norm, old.text_model.final_layer_norm)
    names = {f"{n}_dense": f"{n[0]}_proj" for n in ("query", "key", "value")}
    for encoder, tower in (eye, old.vision_model), (reader, old.text_model):
        to_keras(encoder.embedding.position_embedding, tower.embeddings.position_embedding)
        for layer, block in zip(encoder.encoder_layers, tower.encoder.layers, strict=True):
            fill_keras(layer.attention, block.self_attn, **names, output_dense="out_proj")
            fill_keras(layer, block, layer_norm_1="layer_norm1", layer_norm_2="layer_norm2")
            fill_keras(layer, block.mlp, dense_1="fc1", dense_2="fc2")
    return Pair(
        old,
        new,
        lambda: old(torch.tensor(IDS), channels_first(x)).logits_per_text,
        lambda: new({"images": x, "token_ids": IDS})["text_logits"],
        fresh=(r"/clip_vision_embedding/vars/1$",),
        beside_old=config_json(old),
    )


@pair
def timm_dinov2_to_keras_hub():
    """Keras splits the attention's inputs, and keeps the table of positions twice."""
    x, sizes = images(56), {"embed_dim": WIDTH, "depth": LAYERS, "num_heads": HEADS}
    old = randomised(timm.create_model("vit_small_patch14_dinov2", img_size=56, **sizes))
    shapes = {"image_shape": x.shape[1:], "position_embedding_shape": x.shape[1:]}
    new = hub.DINOV2Backbone(14, LAYERS, WIDTH, HEADS, 4 * WIDTH, use_mask_token=False, **shapes)
    new.embeddings.cls_token.assign(array(old.cls_token))
    new.embeddings.position_embeddings.assign(array(old.pos_embed))
    new.embeddings.interpolated_position_embeddings.assign(array(old.pos_embed))
    to_keras(new.embeddings.patch_embeddings.projection, old.patch_embed.proj)
    to_keras(new.layernorm, old.norm)
    for layer, block in zip(new.encoder.layers, old.blocks, strict=True):
        fill_keras(layer, block, norm1="norm1", norm2="norm2")
        fill_keras(layer, block, layer_scale1="ls1", layer_scale2="ls2")
        fill_keras(layer.mlp, block.mlp, fc1="fc1", fc2="fc2")
        attention = layer.attention.attention
        to_keras(attention.output_dense, block.attn.proj)
        thirds = (np.split(array(tensor), 3) for tensor in block.attn.qkv.parameters())
        for name, weight, bias in zip(("query", "key", "value"), *thirds, strict=True):
            values = weight.T.reshape(WIDTH, HEADS, -1), bias.reshape(HEADS, -1)
            getattr(attention, f"{name}_dense").set_weights(values)
    return Pair(old, new, lambda: old.forward_features(channels_first(x)), lambda: new(x))


@pair
def keras_hub_mit_to_hf_segformer():
    """Transformers lists the layers by kind and Keras by stage, and the decoding head is new."""
    x, depths, heads, widths = images(64), [2, 2, 2, 2], [1, 2, 5, 8], [8, 16, 40, 64]
    sizes = depths, 4, heads, [8, 4, 2, 1], 0.1, [7, 3, 3, 3], [4, 2, 2, 2], x.shape[1:], widths
    old = hub.MiTBackbone(*sizes)
    old(x)
    config = hf.SegformerConfig(hidden_sizes=widths, decoder_hidden_size=64, num_labels=CLASSES)
    config.hidden_act = "gelu_pytorch_tanh"  # Keras approximates it so.
    new = hf.SegformerForSemanticSegmentation(config).eval()
    encoder, norms = new.segformer.encoder, randomised(old).layers
    for stage, norm in enumerate(of_kind(norms, keras.layers.LayerNormalization)):
        to_torch(encoder.layer_norm[stage], norm)
        patches = old.get_layer(f"patch_and_embed_{stage}")
        fill_torch(encoder.patch_embeddings[stage], patches, proj="proj", norm="layer_norm")
        for number, block in enumerate(encoder.block[stage]):
            layer = old.get_layer(f"hierarchical_encoder_{stage}_{number}")
            block.layer_norm_1.eps = block.layer_norm_2.eps = layer.norm1.epsilon
            fill_torch(block, layer, norm1="layer_norm_1", norm2="layer_norm_2")
            fill_torch(block.mlp, layer.mlp, fc1="dense1", dwconv="dwconv.dwconv", fc2="dense2")
            reduction = {"sr": "sr", "norm": "layer_norm"} if stage < 3 else {}
            fill_torch(block.attention.self, layer.attn, q="query", k="key", v="value", **reduction)
            to_torch(block.attention.output.dense, layer.attn.proj)
    runs = lambda: old(x), lambda: new.segformer(channels_first(x))[0].permute(0, 2, 3, 1)
    return Pair(old, new, *runs, fresh=("^decode_head",), beside_new=config_json(new))


@pair
def keras_inception_resnet_v2_to_timm():
    """The Keras norms have no scale, and parallel branches of one shape have no names."""
    x = images(139, 4)
    keras.backend.clear_session()
    with narrowed(8, keras.layers.Conv2D, unless=lambda name: name.startswith("block")):
        old = calibrated(keras.applications.InceptionResNetV2(input_shape=x.shape[1:], **HEAD), x)
    new = timm.create_model("inception_resnet_v2", num_classes=CLASSES)
    for name, module in list(new.named_modules()):
        if isinstance(module, nn.Conv2d):
            widths = max(module.in_channels // 8, 3), module.out_channels // 8
            geometry = module.kernel_size, module.stride, module.padding
            new.set_submodule(name, nn.Conv2d(*widths, *geometry, bias=module.bias is not None))
        elif isinstance(module, nn.BatchNorm2d):
            new.set_submodule(name, type(module)(module.num_features // 8))
    new.classif = nn.Linear(new.num_features // 8, CLASSES)
    modules = of_kind(new.eval().modules(), nn.Conv2d, nn.BatchNorm2d, nn.Linear)
    # Both libraries create the layers in one order, and Keras numbers the unnamed ones as it goes.
    named = [layer for layer in old.layers if layer.weights]
    for kind, prefix in (nn.Conv2d, "conv2d"), (nn.BatchNorm2d, "batch_normalization"):
        unnamed = [layer for layer in named if layer.name.startswith(prefix)]
        unnamed.sort(key=lambda layer: int(layer.name[len(prefix) + 1 :] or 0))
        named = [layer for layer in named if layer not in unnamed]
        targets = [m for m in of_kind(modules, kind) if kind is nn.BatchNorm2d or m.bias is None]
        for module, layer in zip(targets[: len(unnamed)], unnamed, strict=True):
            to_torch(module, layer)
            modules.remove(module)
    for module, layer in zip(modules, named, strict=True):
        to_torch(module, layer)
    return Pair(old, new, lambda: old(x), lambda: new(channels_first(x)))


@pair
def torchvision_mobilenet_v3_to_keras():
    """The two linear layers of the head become convolutions."""
    x = images(65, 4)  # Every strided size is odd, so both libraries pad alike.
    old = randomised(torchvision.models.mobilenet_v3_small(num_classes=CLASSES))
    for norm in of_kind(old.modules(), nn.BatchNorm2d):
        norm.momentum = 1.0
    old.train()(channels_first(x))  # The norms take the statistics of this batch.
    keras.backend.clear_session()
    new = keras.applications.MobileNetV3Small(x.shape[1:], include_preprocessing=False, **HEAD)
    modules = of_kind(old.eval().modules(), nn.Conv2d, nn.BatchNorm2d, nn.Linear)
    for layer, module in zip([each for each in new.layers if each.weights], modules, strict=True):
        if isinstance(layer, keras.layers.DepthwiseConv2D):
            layer.set_weights([array(module.weight).transpose(2, 3, 0, 1)])
        else:
            to_keras(layer, module)
    return Pair(old, new, lambda: old(channels_first(x)), lambda: new(x))


@pair
def tf_keras_regnet_y_to_hf():
    """Convolutions are grouped, and transformers calls the squeeze and excitation attention."""
    x, depths, widths = images(65, 4), [1, 2, 4, 2], [16, 24, 48, 104]
    tf_keras.backend.clear_session()
    options = {"include_preprocessing": False, "input_shape": x.shape[1:]}
    old = calibrated(RegNet(depths, widths, 8, "Y", 65, **options, **HEAD), x)
    config = hf.RegNetConfig(hidden_sizes=widths, depths=depths, groups_width=8, num_labels=CLASSES)
    new = hf.RegNetForImageClassification(config).eval()
    to_torch(new.classifier[1], old.layers[-1])
    units = [(new.regnet.embedder.embedder, "regnet_stem_conv", "regnet_stem_bn")]
    for number, stage in enumerate(new.regnet.encoder.stages):
        for index, block in enumerate(stage.layers):
            prefix = f"regnet_Stage_{number}_YBlock_{index}"
            for step, name in (0, "1x1_1"), (1, "3x3"), (3, "1x1_2"):
                conv = f"{prefix}_conv_{name}"
                units.append((block.layer[step], conv, f"{conv}_bn"))
            for step, name in (0, "squeeze"), (2, "excite"):
                layer = old.get_layer(f"{prefix}_squeeze_and_excite_{name}")
                to_torch(block.layer[2].attention[step], layer)
            if not index:
                units.append((block.shortcut, f"{prefix}_skip_1x1", f"{prefix}_skip_bn"))
    for unit, conv, norm in units:
        to_torch(unit.convolution, old.get_layer(conv))
        to_torch(unit.normalization, old.get_layer(norm))
    runs = lambda: old(x), lambda: new(channels_first(x)).logits
    return Pair(old, new, *runs, beside_new=config_json(new))


@pair
def hf_flax_wav2vec2_to_torch():
    """One kernel is a direction and a length, which Flax already keeps in the layout of torch."""
    config = hf.Wav2Vec2Config(**SIZES, do_stable_layer_norm=True, feat_extract_norm="layer")
    config.update({"conv_dim": [24] * 7, "conv_bias": True, "num_conv_pos_embeddings": 8})
    x, model = noise(2, 3200), hf.FlaxWav2Vec2ForCTC(config, _do_init=False)
    old, state = randomised({"params": model.params_shape_tree}), {}
    for key, value in flatten_dict(old["params"], sep=".").items():
        state[key] = torch.tensor(value.T if key.endswith("kernel") else value)
    state = renamed(
        state,
        (r"\.(kernel|scale)$", ".weight"),
        ("weight_g", "parametrizations.weight.original0"),
        ("weight_v", "parametrizations.weight.original1"),
    )
    new = filled(hf.Wav2Vec2ForCTC(config), state)
    runs = lambda: model(array(x), params=old["params"]).logits, lambda: new(x).logits
    return Pair(old, new, *runs, beside_old=config_json(new), beside_new=config_json(new))


class MultiQueryBlock(linen.Module):
    @linen.compact
    def __call__(self, x, _):
        normed, heads = linen.LayerNorm(1e-5)(x), (("query", HEADS), ("key", 1), ("value", 1))
        parts = (linen.DenseGeneral((n, WIDTH // HEADS), name=name)(normed) for name, n in heads)
        mixed = jax.nn.dot_product_attention(*parts, is_causal=True)
        x += linen.DenseGeneral(WIDTH, (-2, -1), name="out")(mixed)
        hidden = linen.gelu(linen.Dense(4 * WIDTH)(linen.LayerNorm(1e-5)(x)))
        return x + linen.Dense(WIDTH)(hidden), None


class ScannedCoder(linen.Module):
    @linen.compact
    def __call__(self, ids):
        embed = linen.Embed(WORDS, WIDTH)
        x = embed(ids) + self.param("pos_embedding", linen.initializers.zeros, (1, LENGTH, WIDTH))
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": LAYERS}
        x, _ = linen.scan(MultiQueryBlock, **axes)(name="blocks")(x, None)
        return embed.attend(linen.LayerNorm(1e-5)(x))


@pair
def hf_gpt_bigcode_to_flax_scanned():
    """A fused projection is cut into unequal parts, the blocks are stacked and the head is tied."""
    config = hf.GPTBigCodeConfig(WORDS, LENGTH, WIDTH, LAYERS, HEADS)
    old, model = randomised(hf.GPTBigCodeForCausalLM(config)), ScannedCoder()

    def params_of(module):
        weight, bias = map(array, module.parameters())
        return {"kernel" if weight.ndim > 1 else "scale": weight.T, "bias": bias}

    def block_params(block):
        paths = {"LayerNorm_0": "ln_1", "LayerNorm_1": "ln_2", "out": "attn.c_proj"}
        paths |= {"Dense_0": "mlp.c_fc", "Dense_1": "mlp.c_proj"}
        params = {name: params_of(block.get_submodule(path)) for name, path in paths.items()}
        for kind, whole in params_of(block.attn.c_attn).items():
            parts = np.split(whole, [WIDTH, WIDTH + WIDTH // HEADS], -1)
            for name, part in zip(("query", "key", "value"), parts, strict=True):
                params.setdefault(name, {})[kind] = part
        return params

    body, shapes = old.transformer, jax.eval_shape(model.init, jax.random.key(0), IDS)
    params = {"Embed_0": {"embedding": array(body.wte.weight)}, "LayerNorm_0": params_of(body.ln_f)}
    params["pos_embedding"] = array(body.wpe.weight)
    params["blocks"] = jax.tree.map(lambda *leaves: np.stack(leaves), *map(block_params, body.h))
    new = jax.tree.map(lambda v, like: v.reshape(like.shape).copy(), {"params": params}, shapes)
    runs = lambda: old(torch.tensor(IDS)).logits, lambda: model.apply(new, IDS)
    return Pair(old, new, *runs, beside_old=config_json(old))


class TorchCrnn(nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(n, 16, 3, padding=1, bias=False) for n in (3, 16, 16))
        self.norms = nn.ModuleList(nn.BatchNorm2d(16) for _ in range(3))
        self.rnn = nn.GRU(16, 24, 2, batch_first=True, bidirectional=True)
        self.head = nn.Sequential(nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, CLASSES))

    def forward(self, x):
        for conv, norm in zip(self.convs, self.norms, strict=True):
            x = nn.functional.max_pool2d(norm(conv(x)).relu(), (1, 2))
        return self.head(self.rnn(x[..., 0].mT)[0])


@pair
def keras_crnn_to_torch():
    """A bias moves into the mean of the norm after it, and the GRUs' gates change their order."""
    x, layers, new = images(8), keras.layers, TorchCrnn().eval()
    keras.backend.clear_session()
    stack = [keras.Input(x.shape[1:])]
    for _ in range(3):
        stack += [layers.Conv2D(16, 3, padding="same"), layers.BatchNormalization()]
        stack += [layers.ReLU(), layers.MaxPooling2D((1, 2))]
    rnns = [layers.Bidirectional(layers.GRU(24, return_sequences=True)) for _ in range(2)]
    stack += [layers.Reshape((8, 16)), *rnns, layers.Dense(48, "relu"), layers.Dense(CLASSES)]
    old = randomised(keras.Sequential(stack))
    for conv, norm, start in zip(new.convs, new.norms, (1, 5, 9), strict=True):
        to_torch(conv, stack[start])
        to_torch(norm, stack[start + 1])
        norm.running_mean -= torch.tensor(stack[start].bias.numpy())
    directions = [half for rnn in rnns for half in (rnn.forward_layer, rnn.backward_layer)]
    for tensors, direction in zip(new.rnn.all_weights, directions, strict=True):
        kernel, recurrent, biases = direction.get_weights()
        for tensor, value in zip(tensors, (kernel.T, recurrent.T, *biases), strict=True):
            update, reset, candidate = np.split(value, 3)
            assign(tensor, np.concatenate([reset, update, candidate]))
    to_torch(new.head[0], stack[-2])
    to_torch(new.head[2], stack[-1])
    return Pair(old, new, lambda: old(x), lambda: new(channels_first(x)))


def review_classifier(library, classes):
    """Build a model of text and numbers with default names, and list its layers as created."""
    layers = library.layers

    class TransformerBlock(layers.Layer):
        def __init__(self):
            super().__init__()
            self.att = layers.MultiHeadAttention(2, WIDTH)
            self.ffn = library.Sequential([layers.Dense(WIDTH, "relu"), layers.Dense(WIDTH)])
            self.layernorm1, self.layernorm2 = (layers.LayerNormalization() for _ in range(2))

        def call(self, x):
            x = self.layernorm1(x + self.att(x, x))
            return self.layernorm2(x + self.ffn(x))

    library.backend.clear_session()
    text = [layers.Embedding(WORDS, WIDTH), TransformerBlock(), TransformerBlock()]
    text += [layers.GlobalAveragePooling1D(), layers.Dense(16, "relu")]
    numbers = [layers.Normalization(), layers.Dense(WIDTH, "relu"), layers.Dense(16, "relu")]
    inputs, ends = [library.Input((LENGTH,), dtype="int32"), library.Input((6,))], []
    for x, branch in zip(inputs, (text, numbers), strict=True):
        for layer in branch:
            x = layer(x)
        ends.append(x)
    top = layers.Dense(16, "relu")
    model = library.Model(inputs, layers.Dense(classes)(top(layers.Concatenate()(ends))))
    return model, library.Model(inputs, top.output), [*text, *numbers, top]


@pair
def tf_keras_review_classifier_to_keras():
    """A user's own blocks have no names, a Normalization has statistics, and the head is new."""
    x = [IDS, array(noise(2, 6))]
    old, old_body, sources = review_classifier(tf_keras, 2)
    new, new_body, targets = review_classifier(keras, 5)
    randomised(old)
    of_kind(sources, tf_keras.layers.Normalization)[0].adapt(array(noise(40, 6)) * 2 + 1)
    for target, source in zip(targets, sources, strict=True):
        target.set_weights(source.get_weights())
    of_kind(targets, keras.layers.Normalization)[0].finalize_state()
    return Pair(old, new, lambda: old_body(x), lambda: new_body(x), fresh=(r"^layers/dense_4/",))

"""Pairs with Flax on at least one side, named as well-known Flax projects name their modules."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import timm
import torch
import torchvision
import transformers as hf
from keras_filling import CLASSES, assign, channels_first, images, narrowed_torch
from pairs import Pair, pair, randomised

WORDS, HEADS, WIDTH, INNER, LENGTH, EXPERTS = 101, 4, 32, 80, 12, 6
HEAD = WIDTH // HEADS
IDS = np.random.default_rng(0).integers(0, WORDS, (4, LENGTH))
DECODER = {
    "vocab_size": WORDS,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_attention_heads": HEADS,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
}


def variables(model, x):
    return randomised(jax.eval_shape(model.init, jax.random.key(0), x))


def stacked(trees, axis=0):
    return jax.tree.map(lambda *leaves: np.stack(leaves, axis), *trees)


def sliced(tree, index, axis=0):
    return jax.tree.map(lambda leaf: np.take(leaf, index, axis), tree)


def restacked(tree, count, axis=0):
    """Randomise a stack slice by slice, so that each has the values of an unstacked module."""
    return stacked([randomised(sliced(tree, 0, axis), seed) for seed in range(count)], axis)


def scanned(block, length, axis=0):
    axes = {"params": axis}
    return nn.scan(block, variable_axes=axes, split_rngs={"params": True}, length=length)


def fill(module, params):
    """Fill a torch layer from the parameters of a Flax one."""
    if isinstance(module, torch.nn.Conv2d):
        assign(module.weight, params["kernel"].transpose(3, 2, 0, 1))
    elif isinstance(module, torch.nn.Linear):
        assign(module.weight, params["kernel"].reshape(module.in_features, -1).T)
    else:
        assign(module.weight, params["scale" if "scale" in params else "embedding"])
    if "bias" in params:
        assign(module.bias, params["bias"].ravel())


def fill_fused(weight, bias, attention):
    parts = [attention[name] for name in ("query", "key", "value")]
    assign(weight, np.concatenate([part["kernel"].reshape(WIDTH, -1).T for part in parts]))
    assign(bias, np.concatenate([part["bias"].ravel() for part in parts]))


class Block(nn.Module):
    """A transformer block with automatic names, and the signature that nn.scan asks for."""

    @nn.compact
    def __call__(self, x, _=None):
        x += nn.MultiHeadDotProductAttention(HEADS)(nn.LayerNorm()(x))
        hidden = nn.relu(nn.Dense(INNER)(nn.LayerNorm()(x)))
        return x + nn.Dense(WIDTH)(hidden), None


class Transformer(nn.Module):
    depth: int
    scan: bool

    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(WORDS, WIDTH, name="embed")(ids)
        x += self.param("pos_embedding", nn.initializers.zeros, (LENGTH, WIDTH))
        if self.scan:
            x, _ = scanned(Block, self.depth)(name="layers")(x, None)
        else:
            for number in range(self.depth):
                x, _ = Block(name=f"layers_{number}")(x)
        return nn.Dense(WORDS, name="head")(nn.LayerNorm(name="final_norm")(x))


@pair
def flax_unrolled_to_scanned():
    """With twelve layers, the order of the names as text is not the order of the layers."""
    unrolled, scan = Transformer(12, scan=False), Transformer(12, scan=True)
    old = variables(unrolled, IDS)
    params = dict(old["params"])
    params["layers"] = stacked([params.pop(f"layers_{number}") for number in range(12)])
    new = {"params": params}
    return Pair(old, new, lambda: unrolled.apply(old, IDS), lambda: scan.apply(new, IDS))


class TorchTransformer(torch.nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.token_embedding = torch.nn.Embedding(WORDS, WIDTH)
        self.position_embedding = torch.nn.Embedding(LENGTH, WIDTH)
        layer = torch.nn.TransformerEncoderLayer(
            WIDTH, HEADS, INNER, layer_norm_eps=1e-6, batch_first=True, norm_first=True
        )
        norm = torch.nn.LayerNorm(WIDTH, 1e-6)
        self.encoder = torch.nn.TransformerEncoder(layer, depth, norm, enable_nested_tensor=False)
        self.lm_head = torch.nn.Linear(WIDTH, WORDS)

    def forward(self, ids):
        x = self.token_embedding(ids) + self.position_embedding.weight
        return self.lm_head(self.encoder(x))


@pair
def flax_scanned_to_torch_transformer():
    """There are as many layers as heads, so sizes do not tell which axis is the stack's."""
    model, new = Transformer(HEADS, scan=True), TorchTransformer(HEADS).eval()
    old = variables(model, IDS)
    params = old["params"]
    params["layers"] = restacked(params["layers"], HEADS)
    fill(new.token_embedding, params["embed"])
    assign(new.position_embedding.weight, params["pos_embedding"])
    fill(new.encoder.norm, params["final_norm"])
    fill(new.lm_head, params["head"])
    for number, layer in enumerate(new.encoder.layers):
        block = sliced(params["layers"], number)
        attention = block["MultiHeadDotProductAttention_0"]
        fill_fused(layer.self_attn.in_proj_weight, layer.self_attn.in_proj_bias, attention)
        fill(layer.self_attn.out_proj, attention["out"])
        fill(layer.norm1, block["LayerNorm_0"])
        fill(layer.norm2, block["LayerNorm_1"])
        fill(layer.linear1, block["Dense_0"])
        fill(layer.linear2, block["Dense_1"])
    return Pair(old, new, lambda: model.apply(old, IDS), lambda: new(torch.tensor(IDS)))


def rotated(x):
    """Apply rotary positions, pairing each feature with the one half a head away."""
    angles = np.arange(LENGTH)[:, None, None] * 10000.0 ** (-np.arange(0, HEAD, 2) / HEAD)
    first, second = jnp.split(x, 2, -1)
    cos, sin = np.cos(angles), np.sin(angles)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


class GroupedAttention(nn.Module):
    @nn.compact
    def __call__(self, x):
        dense = partial(nn.DenseGeneral, use_bias=False)
        query = rotated(dense((HEADS, HEAD), name="query")(x))
        key = rotated(dense((2, HEAD), name="key")(x))
        value = dense((2, HEAD), name="value")(x)
        mixed = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        return dense(WIDTH, (-2, -1), name="out")(mixed)


class GatedMlp(nn.Module):
    @nn.compact
    def __call__(self, x):
        dense = partial(nn.Dense, use_bias=False)
        hidden = nn.silu(dense(INNER, name="wi_0")(x)) * dense(INNER, name="wi_1")(x)
        return dense(WIDTH, name="wo")(hidden)


class Mixture(nn.Module):
    @nn.compact
    def __call__(self, x):
        logits = nn.Dense(EXPERTS, use_bias=False, name="router")(x)
        shares = nn.softmax(logits, where=logits >= jnp.sort(logits)[..., -2:-1])
        experts = nn.vmap(
            GatedMlp, {"params": 0}, {"params": True}, in_axes=None, axis_size=EXPERTS
        )
        return jnp.einsum("ble,ebld->bld", shares, experts(name="experts")(x))


class DecoderLayer(nn.Module):
    sparse: bool = False

    @nn.compact
    def __call__(self, x, _=None):
        normed = nn.RMSNorm(name="pre_self_attention_layer_norm")(x)
        x += GroupedAttention(name="self_attention")(normed)
        normed = nn.RMSNorm(name="post_self_attention_layer_norm")(x)
        return x + (Mixture(name="moe") if self.sparse else GatedMlp(name="mlp"))(normed), None


class Decoder(nn.Module):
    """Dense layers are scanned with the layer axis second, and sparse ones are unrolled."""

    depth: int
    sparse: bool

    @nn.compact
    def __call__(self, x):
        if self.sparse:
            for number in range(self.depth):
                x, _ = DecoderLayer(sparse=True, name=f"layers_{number}")(x)
        else:
            x, _ = scanned(DecoderLayer, self.depth, axis=1)(name="layers")(x, None)
        x = nn.RMSNorm(name="decoder_norm")(x)
        return nn.Dense(WORDS, use_bias=False, name="logits_dense")(x)


class LanguageModel(nn.Module):
    """A Llama or a Mixtral with the names of MaxText."""

    depth: int
    sparse: bool = False

    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(WORDS, WIDTH, name="token_embedder")(ids)
        return Decoder(self.depth, self.sparse, name="decoder")(x)


def language_pair(model, old, new, blocks):
    """Fill all of a Hugging Face decoder but its feed-forward layers, and pair the models."""
    fill(new.model.embed_tokens, old["params"]["token_embedder"])
    fill(new.model.norm, old["params"]["decoder"]["decoder_norm"])
    fill(new.lm_head, old["params"]["decoder"]["logits_dense"])
    for layer, block in zip(new.model.layers, blocks, strict=True):
        fill(layer.input_layernorm, block["pre_self_attention_layer_norm"])
        fill(layer.post_attention_layernorm, block["post_self_attention_layer_norm"])
        for name, params in block["self_attention"].items():
            fill(getattr(layer.self_attn, f"{name[0]}_proj"), params)
    return Pair(
        old,
        new.eval(),
        lambda: model.apply(old, IDS),
        lambda: new(torch.tensor(IDS)).logits,
        beside_new={"config.json": new.config.to_dict()},
    )


@pair
def flax_scanned_on_second_axis_to_hf_llama():
    model = LanguageModel(5)
    old = variables(model, IDS)
    new = hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER, num_hidden_layers=5))
    decoder = old["params"]["decoder"]
    decoder["layers"] = restacked(decoder["layers"], 5, axis=1)
    blocks = [sliced(decoder["layers"], number, axis=1) for number in range(5)]
    for layer, block in zip(new.model.layers, blocks, strict=True):
        fill(layer.mlp.gate_proj, block["mlp"]["wi_0"])
        fill(layer.mlp.up_proj, block["mlp"]["wi_1"])
        fill(layer.mlp.down_proj, block["mlp"]["wo"])
    return language_pair(model, old, new, blocks)


@pair
def flax_vmapped_experts_to_hf_mixtral():
    model = LanguageModel(3, sparse=True)
    old = variables(model, IDS)
    config = hf.MixtralConfig(**DECODER, num_hidden_layers=3, num_local_experts=EXPERTS)
    new = hf.MixtralForCausalLM(config)
    blocks = [old["params"]["decoder"][f"layers_{number}"] for number in range(3)]
    for layer, block in zip(new.model.layers, blocks, strict=True):
        fill(layer.block_sparse_moe.gate, block["moe"]["router"])
        for number, expert in enumerate(layer.block_sparse_moe.experts):
            params = sliced(block["moe"]["experts"], number)
            fill(expert.w1, params["wi_0"])
            fill(expert.w3, params["wi_1"])
            fill(expert.w2, params["wo"])
    return language_pair(model, old, new, blocks)


Conv = partial(nn.Conv, use_bias=False)
Norm = partial(nn.BatchNorm, use_running_average=True)


class BottleneckResNetBlock(nn.Module):
    filters: int
    strides: int

    @nn.compact
    def __call__(self, x):
        y = nn.relu(Norm()(Conv(self.filters, (1, 1))(x)))
        y = nn.relu(Norm()(Conv(self.filters, (3, 3), self.strides)(y)))
        y = Norm()(Conv(4 * self.filters, (1, 1))(y))
        if x.shape != y.shape:
            x = Conv(4 * self.filters, (1, 1), self.strides, name="conv_proj")(x)
            x = Norm(name="norm_proj")(x)
        return nn.relu(x + y)


class ResNet50(nn.Module):
    """The model of Flax's ImageNet example, at an eighth of its width."""

    @nn.compact
    def __call__(self, x):
        x = nn.relu(Norm(name="bn_init")(Conv(8, (7, 7), 2, 3, name="conv_init")(x)))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        for stage, count in enumerate((3, 4, 6, 3)):
            for number in range(count):
                x = BottleneckResNetBlock(8 << stage, 2 if stage and not number else 1)(x)
        return nn.Dense(CLASSES)(x.mean((1, 2)))


@pair
def flax_resnet50_to_torchvision():
    model, x = ResNet50(), images(65)  # At odd sizes, SAME pads as torch does.
    old = variables(model, x)
    with narrowed_torch(8):
        new = torchvision.models.resnet50(num_classes=CLASSES).eval()

    def fill_unit(conv, norm, conv_name, norm_name, block=None):
        params, stats = (
            old[kind][block] if block else old[kind] for kind in ("params", "batch_stats")
        )
        fill(conv, params[conv_name])
        fill(norm, params[norm_name])
        assign(norm.running_mean, stats[norm_name]["mean"])
        assign(norm.running_var, stats[norm_name]["var"])

    fill_unit(new.conv1, new.bn1, "conv_init", "bn_init")
    fill(new.fc, old["params"]["Dense_0"])
    for number, block in enumerate([*new.layer1, *new.layer2, *new.layer3, *new.layer4]):
        name = f"BottleneckResNetBlock_{number}"
        for step in range(3):
            conv, norm = getattr(block, f"conv{step + 1}"), getattr(block, f"bn{step + 1}")
            fill_unit(conv, norm, f"Conv_{step}", f"BatchNorm_{step}", name)
        if block.downsample:
            fill_unit(*block.downsample, "conv_proj", "norm_proj", name)
    return Pair(old, new, lambda: model.apply(old, x), lambda: new(channels_first(x)))


class MlpBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = nn.gelu(nn.Dense(4 * WIDTH)(x), approximate=False)
        return nn.Dense(WIDTH)(hidden)


class EncoderBlock(nn.Module):
    """The released checkpoints number the modules of a block with one counter for all classes."""

    @nn.compact
    def __call__(self, x):
        attention = nn.MultiHeadDotProductAttention(HEADS, name="MultiHeadDotProductAttention_1")
        x += attention(nn.LayerNorm(name="LayerNorm_0")(x))
        return x + MlpBlock(name="MlpBlock_3")(nn.LayerNorm(name="LayerNorm_2")(x))


class AddPositionEmbs(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x + self.param("pos_embedding", nn.initializers.zeros, (1, *x.shape[1:]))


class Encoder(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = AddPositionEmbs(name="posembed_input")(x)
        for number in range(12):
            x = EncoderBlock(name=f"encoderblock_{number}")(x)
        return nn.LayerNorm(name="encoder_norm")(x)


class VisionTransformer(nn.Module):
    """A ViT with the names of Google's vision_transformer."""

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(WIDTH, (4, 4), 4, "VALID", name="embedding")(x).reshape(len(x), -1, WIDTH)
        token = self.param("cls", nn.initializers.zeros, (1, 1, WIDTH))
        x = jnp.concatenate([jnp.tile(token, (len(x), 1, 1)), x], 1)
        return nn.Dense(CLASSES, name="head")(Encoder(name="Transformer")(x)[:, 0])


@pair
def flax_vit_to_timm():
    model, x = VisionTransformer(), images(16)
    old = variables(model, x)
    new = timm.models.VisionTransformer(
        16, 4, num_classes=CLASSES, embed_dim=WIDTH, depth=12, num_heads=HEADS
    ).eval()
    params, encoder = old["params"], old["params"]["Transformer"]
    assign(new.cls_token, params["cls"])
    assign(new.pos_embed, encoder["posembed_input"]["pos_embedding"])
    fill(new.patch_embed.proj, params["embedding"])
    fill(new.norm, encoder["encoder_norm"])
    fill(new.head, params["head"])
    for number, layer in enumerate(new.blocks):
        block = encoder[f"encoderblock_{number}"]
        attention = block["MultiHeadDotProductAttention_1"]
        fill_fused(layer.attn.qkv.weight, layer.attn.qkv.bias, attention)
        fill(layer.attn.proj, attention["out"])
        fill(layer.norm1, block["LayerNorm_0"])
        fill(layer.norm2, block["LayerNorm_2"])
        fill(layer.mlp.fc1, block["MlpBlock_3"]["Dense_0"])
        fill(layer.mlp.fc2, block["MlpBlock_3"]["Dense_1"])
    return Pair(old, new, lambda: model.apply(old, x), lambda: new(channels_first(x)))

"""The first held-out set: pairs with Flax on one side, written without sight of tensorkeep.

This imports no other file of pairs, because build.py would count that file's pairs as held out.
"""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import timm
import torch
import transformers as hf
from flax import nnx
from keras_filling import CLASSES, array, assign, channels_first, images
from pairs import Pair, pair, randomised
from transformers.models.t5.modeling_t5 import T5Attention

WORDS, LAYERS, HEADS, WIDTH, INNER, LENGTH, BUCKETS = 113, 3, 4, 48, 112, 14, 16
HEAD = WIDTH // HEADS
IDS, TARGETS = np.random.default_rng(1).integers(3, WORDS, (2, 2, LENGTH))


def shapes(model, *inputs):
    return jax.eval_shape(model.init, jax.random.key(0), *inputs)


def checked(tree, expected):
    """Return the tree, which must have exactly the expected keys and shapes."""
    assert jax.tree.map(np.shape, tree) == jax.tree.map(np.shape, expected)
    return jax.tree.map(np.array, tree)


def fill(module, params):
    """Fill a torch layer from the parameters of a Flax one."""
    if isinstance(module, torch.nn.ConvTranspose2d):
        # Flax does not mirror the kernel of a transposed convolution, and torch does.
        assign(module.weight, params["kernel"][::-1, ::-1].transpose(2, 3, 0, 1))
    elif isinstance(module, torch.nn.Conv2d):
        assign(module.weight, params["kernel"].transpose(3, 2, 0, 1))
    elif isinstance(module, torch.nn.Linear):
        assign(module.weight, params["kernel"].T)
    else:
        assign(module.weight, params["scale"])
    if "bias" in params:
        assign(module.bias, params["bias"])


def params_of(module):
    """Return the Flax parameters of a torch linear layer, embedding or norm."""
    weight = array(module.weight)
    if isinstance(module, torch.nn.Embedding):
        return {"embedding": weight}
    params = {"kernel": weight.T} if isinstance(module, torch.nn.Linear) else {"scale": weight}
    if getattr(module, "bias", None) is not None:
        params["bias"] = array(module.bias)
    return params


class MlpBlock(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x):
        hidden = nn.gelu(nn.Dense(self.width)(x), approximate=False)
        return nn.Dense(x.shape[-1])(hidden)


class MixerBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        tokens = nn.LayerNorm()(x).swapaxes(1, 2)
        x += MlpBlock(WIDTH // 2, name="token_mixing")(tokens).swapaxes(1, 2)
        return x + MlpBlock(4 * WIDTH, name="channel_mixing")(nn.LayerNorm()(x))


class MlpMixer(nn.Module):
    """An MLP-Mixer with the names of the code that came with its paper."""

    @nn.compact
    def __call__(self, x):
        x = nn.Conv(WIDTH, (8, 8), 8, name="stem")(x).reshape(len(x), -1, WIDTH)
        for _ in range(12):
            x = MixerBlock()(x)
        return nn.Dense(CLASSES, name="head")(nn.LayerNorm(name="pre_head_layer_norm")(x).mean(1))


@pair
def flax_mixer_to_timm():
    x, model = images(32), MlpMixer()
    old = randomised(shapes(model, x))
    new = timm.models.MlpMixer(CLASSES, 32, patch_size=8, num_blocks=12, embed_dim=WIDTH).eval()
    params = old["params"]
    fill(new.stem.proj, params["stem"])
    fill(new.norm, params["pre_head_layer_norm"])
    fill(new.head, params["head"])
    for number, block in enumerate(new.blocks):
        source = params[f"MixerBlock_{number}"]
        fill(block.norm1, source["LayerNorm_0"])
        fill(block.norm2, source["LayerNorm_1"])
        for mlp, name in (block.mlp_tokens, "token_mixing"), (block.mlp_channels, "channel_mixing"):
            fill(mlp.fc1, source[name]["Dense_0"])
            fill(mlp.fc2, source[name]["Dense_1"])
    return Pair(old, new, lambda: model.apply(old, x), lambda: new(channels_first(x)))


Projection = partial(nn.Dense, use_bias=False)


class RelativeBias(nn.Module):
    causal: bool

    @nn.compact
    def __call__(self):
        table = self.param("rel_embedding", nn.initializers.zeros, (HEADS, BUCKETS))
        offsets = torch.arange(LENGTH) - torch.arange(LENGTH)[:, None]
        buckets = T5Attention._relative_position_bucket(offsets, not self.causal, BUCKETS)
        bias = table[:, buckets.numpy()]
        return jnp.where(offsets.numpy() > 0, -1e9, bias) if self.causal else bias


class UnscaledAttention(nn.Module):
    @nn.compact
    def __call__(self, x, memory, bias=0.0):
        query, key, value = (
            Projection(WIDTH, name=name)(source).reshape(len(x), -1, HEADS, HEAD)
            for name, source in (("query", x), ("key", memory), ("value", memory))
        )
        shares = nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", query, key) + bias)
        mixed = jnp.einsum("bhqk,bkhd->bqhd", shares, value)
        return Projection(WIDTH, name="out")(mixed.reshape(x.shape))


class GatedGelu(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = nn.gelu(Projection(INNER, name="wi_0")(x)) * Projection(INNER, name="wi_1")(x)
        return Projection(WIDTH, name="wo")(hidden)


class T5Layer(nn.Module):
    @nn.compact
    def __call__(self, x, bias, memory):
        name = "attention" if memory is None else "self_attention"
        normed = nn.RMSNorm(name=f"pre_{name}_layer_norm")(x)
        x += UnscaledAttention(name=name)(normed, normed, bias)
        if memory is not None:
            normed = nn.RMSNorm(name="pre_cross_attention_layer_norm")(x)
            x += UnscaledAttention(name="encoder_decoder_attention")(normed, memory)
        return x + GatedGelu(name="mlp")(nn.RMSNorm(name="pre_mlp_layer_norm")(x)), None


class T5Stack(nn.Module):
    @nn.compact
    def __call__(self, x, memory=None):
        bias = RelativeBias(memory is not None, name="relpos_bias")()
        layers = nn.scan(
            T5Layer,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=nn.broadcast,
            length=LAYERS,
        )
        x, _ = layers(name="layers")(x, bias, memory)
        x = nn.RMSNorm(name=f"{self.name}_norm")(x)
        return x if memory is None else Projection(WORDS, name="logits_dense")(x)


class ScannedT5(nn.Module):
    """T5 1.1 with the names of T5X, and with both stacks scanned."""

    @nn.compact
    def __call__(self, ids, targets):
        embed = nn.Embed(WORDS, WIDTH, name="token_embedder")
        return T5Stack(name="decoder")(embed(targets), T5Stack(name="encoder")(embed(ids)))


def t5_layer_params(block):
    def attention(module):
        names = "query", "key", "value", "out"
        return {name: params_of(getattr(module, name[0])) for name in names}

    first, *cross, last = block.layer
    name = "self_attention" if cross else "attention"
    mlp = last.DenseReluDense
    params = {
        f"pre_{name}_layer_norm": params_of(first.layer_norm),
        name: attention(first.SelfAttention),
        "pre_mlp_layer_norm": params_of(last.layer_norm),
        "mlp": {part: params_of(getattr(mlp, part)) for part in ("wi_0", "wi_1", "wo")},
    }
    if cross:
        params["pre_cross_attention_layer_norm"] = params_of(cross[0].layer_norm)
        params["encoder_decoder_attention"] = attention(cross[0].EncDecAttention)
    return params


@pair
def hf_t5_to_flax_scanned():
    config = hf.T5Config(
        WORDS,
        WIDTH,
        HEAD,
        INNER,
        LAYERS,
        num_heads=HEADS,
        relative_attention_num_buckets=BUCKETS,
        feed_forward_proj="gated-gelu",
        tie_word_embeddings=False,
    )
    old, model = randomised(hf.T5ForConditionalGeneration(config)), ScannedT5()
    params = {"token_embedder": params_of(old.shared)}
    for name, stack in ("encoder", old.encoder), ("decoder", old.decoder):
        table = stack.block[0].layer[0].SelfAttention.relative_attention_bias.weight
        layers = map(t5_layer_params, stack.block)
        params[name] = {
            "relpos_bias": {"rel_embedding": array(table).T},
            "layers": jax.tree.map(lambda *leaves: np.stack(leaves), *layers),
            f"{name}_norm": params_of(stack.final_layer_norm),
        }
    params["decoder"]["logits_dense"] = params_of(old.lm_head)
    new = checked({"params": params}, shapes(model, IDS, TARGETS))
    return Pair(
        old,
        new,
        lambda: old(torch.tensor(IDS), decoder_input_ids=torch.tensor(TARGETS)).logits,
        lambda: model.apply(new, IDS, TARGETS),
        beside_old={"config.json": config.to_dict()},
    )


class ConvBlock(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x):
        for _ in range(2):
            x = nn.Conv(self.width, (3, 3), use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=True)(x))
        return x


class UNet(nn.Module):
    """A U-Net with automatic names throughout."""

    @nn.compact
    def __call__(self, x):
        skips = []
        for width in (8, 16, 32):
            skips.append(ConvBlock(width)(x))
            x = nn.max_pool(skips[-1], (2, 2), (2, 2))
        x = ConvBlock(64)(x)
        for width in (32, 16, 8):
            x = nn.ConvTranspose(width, (2, 2), (2, 2))(x)
            x = ConvBlock(width)(jnp.concatenate([skips.pop(), x], -1))
        return nn.Conv(5, (1, 1))(x)


def double_conv(inputs, width):
    layers = []
    for channels in (inputs, width):
        conv = torch.nn.Conv2d(channels, width, 3, padding=1, bias=False)
        layers += [conv, torch.nn.BatchNorm2d(width), torch.nn.ReLU()]
    return torch.nn.Sequential(*layers)


class TorchUNet(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.downs = torch.nn.ModuleList(map(double_conv, (3, 8, 16), (8, 16, 32)))
        self.bottleneck = double_conv(32, 64)
        self.ups = torch.nn.ModuleList()
        for width in (32, 16, 8):
            self.ups.append(torch.nn.ConvTranspose2d(2 * width, width, 2, 2))
            self.ups.append(double_conv(2 * width, width))
        self.final_conv = torch.nn.Conv2d(8, 5, 1)

    def forward(self, x):
        skips = []
        for down in self.downs:
            skips.append(down(x))
            x = torch.nn.functional.max_pool2d(skips[-1], 2)
        x = self.bottleneck(x)
        for up, block in zip(self.ups[::2], self.ups[1::2], strict=True):
            x = block(torch.cat([skips.pop(), up(x)], 1))
        return self.final_conv(x)


@pair
def flax_unet_to_torch():
    x, model, new = images(32), UNet(), TorchUNet().eval()
    old = randomised(shapes(model, x))
    params = old["params"]
    for number, block in enumerate([*new.downs, new.bottleneck, *new.ups[1::2]]):
        source, running = (old[kind][f"ConvBlock_{number}"] for kind in ("params", "batch_stats"))
        for step in range(2):
            conv, norm, _ = block[3 * step : 3 * step + 3]
            fill(conv, source[f"Conv_{step}"])
            fill(norm, source[f"BatchNorm_{step}"])
            assign(norm.running_mean, running[f"BatchNorm_{step}"]["mean"])
            assign(norm.running_var, running[f"BatchNorm_{step}"]["var"])
    for number, up in enumerate(new.ups[::2]):
        fill(up, params[f"ConvTranspose_{number}"])
    fill(new.final_conv, params["Conv_0"])
    return Pair(
        old, new, lambda: model.apply(old, x), lambda: new(channels_first(x)).permute(0, 2, 3, 1)
    )


class NnxAttention(nnx.Module):
    def __init__(self, rngs):
        heads = partial(nnx.LinearGeneral, WIDTH, (HEADS, HEAD), use_bias=False, rngs=rngs)
        self.query, self.key, self.value = heads(), heads(), heads()
        self.out = nnx.LinearGeneral((HEADS, HEAD), WIDTH, axis=(-2, -1), rngs=rngs)

    def __call__(self, x):
        parts = self.query(x), self.key(x), self.value(x)
        return self.out(jax.nn.dot_product_attention(*parts, scale=1.0, is_causal=True))


class NnxBlock(nnx.Module):
    def __init__(self, rngs):
        self.attention_norm = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)
        self.attention = NnxAttention(rngs)
        self.mlp_norm = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)
        self.linear1 = nnx.Linear(WIDTH, INNER, rngs=rngs)
        self.linear2 = nnx.Linear(INNER, WIDTH, rngs=rngs)

    def __call__(self, x):
        x += self.attention(self.attention_norm(x))
        hidden = nnx.gelu(self.linear1(self.mlp_norm(x)))
        return x + self.linear2(hidden)


class NnxGpt(nnx.Module):
    def __init__(self, rngs):
        self.token_emb = nnx.Embed(WORDS, WIDTH, rngs=rngs)
        self.pos_emb = nnx.Embed(LENGTH, WIDTH, rngs=rngs)
        self.blocks = nnx.List([NnxBlock(rngs) for _ in range(LAYERS)])
        self.output_norm = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)

    def __call__(self, ids):
        x = self.token_emb(ids) + self.pos_emb(jnp.arange(LENGTH))
        for block in self.blocks:
            x = block(x)
        return self.token_emb.attend(self.output_norm(x))


@pair
def hf_gpt_neo_to_nnx():
    """GPT-Neo declares the key before the query, and gives only the output projection a bias."""
    config = hf.GPTNeoConfig(WORDS, LENGTH, WIDTH, LAYERS, [[["global"], LAYERS]], HEADS, INNER)
    old = randomised(hf.GPTNeoForCausalLM(config))
    body, blocks = old.transformer, {}
    for number, block in enumerate(body.h):
        source = block.attn.attention
        attention = {"out": params_of(source.out_proj)}
        attention["out"]["kernel"] = attention["out"]["kernel"].reshape(HEADS, HEAD, WIDTH)
        for name in ("query", "key", "value"):
            kernel = params_of(getattr(source, f"{name[0]}_proj"))["kernel"]
            attention[name] = {"kernel": kernel.reshape(WIDTH, HEADS, HEAD)}
        blocks[number] = {
            "attention_norm": params_of(block.ln_1),
            "attention": attention,
            "mlp_norm": params_of(block.ln_2),
            "linear1": params_of(block.mlp.c_fc),
            "linear2": params_of(block.mlp.c_proj),
        }
    params = {"token_emb": params_of(body.wte), "pos_emb": params_of(body.wpe)}
    params |= {"blocks": blocks, "output_norm": params_of(body.ln_f)}
    graph, state = nnx.split(NnxGpt(nnx.Rngs(0)))
    new = checked(params, nnx.to_pure_dict(state))

    def run_new():
        nnx.replace_by_pure_dict(state, jax.tree.map(jnp.asarray, new))
        return nnx.merge(graph, state)(IDS)

    return Pair(
        old,
        new,
        lambda: old(torch.tensor(IDS)).logits,
        run_new,
        beside_old={"config.json": config.to_dict()},
    )


class TorchTagger(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.word_embeddings = torch.nn.Embedding(WORDS, 20)
        self.lstm = torch.nn.LSTM(20, WIDTH, 2, batch_first=True)
        self.hidden2tag = torch.nn.Linear(WIDTH, CLASSES)

    def forward(self, ids):
        return self.hidden2tag(self.lstm(self.word_embeddings(ids))[0])


class Tagger(nn.Module):
    @nn.compact
    def __call__(self, ids):
        x = nn.Embed(WORDS, 20)(ids)
        for _ in range(2):
            x = nn.RNN(nn.OptimizedLSTMCell(WIDTH))(x)
        return nn.Dense(CLASSES)(x)


@pair
def torch_lstm_to_flax():
    """Flax keeps each gate apart, and has one bias where torch has two that add up."""
    old, model = randomised(TorchTagger()), Tagger()
    params = {"Embed_0": params_of(old.word_embeddings), "Dense_0": params_of(old.hidden2tag)}
    for number, weights in enumerate(old.lstm.all_weights):
        cell = params[f"OptimizedLSTMCell_{number}"] = {}
        parts = [np.split(array(weight), 4) for weight in weights]
        for gate, inputs, hidden, input_bias, hidden_bias in zip("ifgo", *parts, strict=True):
            cell[f"i{gate}"] = {"kernel": inputs.T}
            cell[f"h{gate}"] = {"kernel": hidden.T, "bias": input_bias + hidden_bias}
    new = checked({"params": params}, shapes(model, IDS))
    return Pair(old, new, lambda: old(torch.tensor(IDS)), lambda: model.apply(new, IDS))

"""Small torch classes with the names, order and layouts of code bases that are hard to install.

The code is this project's own. Only the state dicts imitate the originals.
"""

from collections import OrderedDict
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional


class Group(nn.Module):
    """A module that only holds its members, in the order given."""

    def __init__(self, **members):
        super().__init__()
        for name, member in members.items():
            setattr(self, name, member)


class Scale(nn.Module):
    """An RMS norm whose parameter has the given name, and multiplies by `offset` more."""

    def __init__(self, width, name="weight", offset=0):
        super().__init__()
        self.register_parameter(name, nn.Parameter(torch.ones(width)))
        self.offset = offset

    def forward(self, x):
        (scale,) = self.parameters()
        return functional.rms_norm(x, scale.shape, scale + self.offset, 1e-6)


def _linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def _repeated(count, make):
    return nn.ModuleList(make() for _ in range(count))


def _rotated(x, rotary):
    """Turn features by their position, paired as "neighbours" or across the "halves" of a head."""
    length, size = x.shape[-2:]
    angles = torch.arange(length)[:, None] * 10000 ** (-torch.arange(0, size, 2) / size)
    a, b = (x[..., 0::2], x[..., 1::2]) if rotary == "neighbours" else x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)


def _attended(q, k, v, head, rotary=None, slopes=None):
    """Run causal attention with heads of the size `head`, and ALiBi if there are `slopes`."""
    q, k, v = (each.unflatten(-1, (-1, head)).transpose(1, 2) for each in (q, k, v))
    if rotary:
        q, k = _rotated(q, rotary), _rotated(k, rotary)
    length = q.shape[2]
    mask = torch.full((length, length), -torch.inf).triu(1)
    if slopes is not None:
        mask = mask + slopes[:, None, None] * torch.arange(length)
    mixed = functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    return mixed.transpose(1, 2).flatten(2)


def _swiglu(config):
    width, inner = config.hidden_size, config.intermediate_size
    return Group(w1=_linear(width, inner), w2=_linear(inner, width), w3=_linear(width, inner))


def _projections(config, *names):
    """Make the query, key, value and output projections under the four names."""
    width, shared = config.hidden_size, config.num_key_value_heads * config.head_dim
    sizes = (width, shared, shared, width)
    return Group(**{name: _linear(width, size) for name, size in zip(names, sizes, strict=True)})


class MetaLlama(nn.Module):
    """Llama as Meta's reference code stores it, sized by a transformers config."""

    def __init__(self, config):
        super().__init__()
        self.head = config.head_dim
        self.tok_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = _repeated(config.num_hidden_layers, lambda: self.block(config))
        self.norm = self.rms_norm(config)
        self.output = _linear(config.hidden_size, config.vocab_size)

    def rms_norm(self, config):
        return Scale(config.hidden_size)

    def block(self, config):
        return Group(
            attention=_projections(config, "wq", "wk", "wv", "wo"),
            feed_forward=_swiglu(config),
            attention_norm=self.rms_norm(config),
            ffn_norm=self.rms_norm(config),
        )

    def forward(self, tokens):
        x = self.tok_embeddings(tokens)
        for layer in self.layers:
            attention, mlp, first_norm, second_norm = layer.children()
            *inputs, output = attention.children()
            x = x + output(_attended(*(p(first_norm(x)) for p in inputs), self.head, "neighbours"))
            x = x + mlp.w2(functional.silu(mlp.w1(second_norm(x))) * mlp.w3(second_norm(x)))
        return self.output(self.norm(x))


class TorchtuneLlama(MetaLlama):
    """Llama as torchtune stores it, which is Meta's layout under other names."""

    def rms_norm(self, config):
        return Scale(config.hidden_size, "scale")

    def block(self, config):
        return Group(
            attn=_projections(config, "q_proj", "k_proj", "v_proj", "output_proj"),
            mlp=_swiglu(config),
            sa_norm=self.rms_norm(config),
            mlp_norm=self.rms_norm(config),
        )


class LitGPT(nn.Module):
    """Llama or Gemma 2 as litgpt stores them, with all queries, then keys, then values in `qkv`."""

    def __init__(self, config):
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size
        self.gemma, self.head = config.model_type == "gemma2", config.head_dim
        heads = (config.num_attention_heads, *[config.num_key_value_heads] * 2)
        self.sizes = [count * self.head for count in heads]

        def norm(present=True):
            return Scale(width, offset=int(self.gemma)) if present else nn.Identity()

        def block():
            return Group(
                norm_1=norm(),
                attn=Group(qkv=_linear(width, sum(self.sizes)), proj=_linear(self.sizes[0], width)),
                post_attention_norm=norm(self.gemma),
                norm_2=norm(),
                mlp=Group(
                    fc_1=_linear(width, inner),
                    fc_2=_linear(width, inner),
                    proj=_linear(inner, width),
                ),
                post_mlp_norm=norm(self.gemma),
            )

        self.lm_head = _linear(width, config.vocab_size)
        self.transformer = Group(
            wte=nn.Embedding(config.vocab_size, width),
            h=_repeated(config.num_hidden_layers, block),
            ln_f=norm(),
        )

    def forward(self, tokens):
        x = self.transformer.wte(tokens)
        activation = nn.GELU("tanh") if self.gemma else nn.SiLU()
        if self.gemma:
            x = x * x.shape[-1] ** 0.5
        for block in self.transformer.h:
            qkv = block.attn.qkv(block.norm_1(x)).split(self.sizes, -1)
            x = x + block.post_attention_norm(block.attn.proj(_attended(*qkv, self.head, "halves")))
            mlp, normed = block.mlp, block.norm_2(x)
            x = x + block.post_mlp_norm(mlp.proj(activation(mlp.fc_1(normed)) * mlp.fc_2(normed)))
        return self.lm_head(self.transformer.ln_f(x))


class NanoGPT(nn.Module):
    """GPT-2 as nanoGPT stores it without flash attention: linear layers and a mask a block."""

    def __init__(self, config):
        super().__init__()
        width, length = config.n_embd, config.n_positions
        self.head = width // config.n_head

        def block():
            attn = Group(c_attn=nn.Linear(width, 3 * width), c_proj=nn.Linear(width, width))
            attn.register_buffer("bias", torch.ones(1, 1, length, length).tril())
            mlp = Group(c_fc=nn.Linear(width, 4 * width), c_proj=nn.Linear(4 * width, width))
            return Group(ln_1=nn.LayerNorm(width), attn=attn, ln_2=nn.LayerNorm(width), mlp=mlp)

        self.transformer = Group(
            wte=nn.Embedding(config.vocab_size, width),
            wpe=nn.Embedding(length, width),
            h=_repeated(config.n_layer, block),
            ln_f=nn.LayerNorm(width),
        )
        self.lm_head = _linear(width, config.vocab_size)
        self.transformer.wte.weight = self.lm_head.weight

    def forward(self, tokens):
        x = self.transformer.wte(tokens) + self.transformer.wpe.weight[: tokens.shape[1]]
        for block in self.transformer.h:
            qkv = block.attn.c_attn(block.ln_1(x)).chunk(3, -1)
            x = x + block.attn.c_proj(_attended(*qkv, self.head))
            inner = block.mlp.c_fc(block.ln_2(x))
            x = x + block.mlp.c_proj(functional.gelu(inner, approximate="tanh"))
        return self.lm_head(self.transformer.ln_f(x))


class SeparateAttention(nn.Module):
    """Attention with three input projections, to put into a Falcon or a BLOOM block."""

    def __init__(self, width, head, shared, bloom):
        super().__init__()
        self.head, self.bloom = head, bloom
        self.q_proj = nn.Linear(width, width, bias=bloom)
        self.k_proj = nn.Linear(width, shared, bias=bloom)
        self.v_proj = nn.Linear(width, shared, bias=bloom)
        self.dense = nn.Linear(width, width, bias=bloom)

    def forward(self, x, residual=None, **_):
        qkv = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        if not self.bloom:
            return self.dense(_attended(*qkv, self.head, "halves")), None
        heads = x.shape[-1] // self.head
        slopes = 2 ** (-8 * torch.arange(1, heads + 1) / heads)
        return residual + self.dense(_attended(*qkv, self.head, slopes=slopes)), None


class _ClipTower(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, inner = config.hidden_size, config.intermediate_size

        def block():
            mlp = {"c_fc": nn.Linear(width, inner), "gelu": nn.GELU()}
            return Group(
                ln_1=nn.LayerNorm(width),
                attn=nn.MultiheadAttention(width, config.num_attention_heads, batch_first=True),
                ln_2=nn.LayerNorm(width),
                mlp=nn.Sequential(OrderedDict(mlp, c_proj=nn.Linear(inner, width))),
            )

        self.resblocks = _repeated(config.num_hidden_layers, block)

    def forward(self, x, mask=None):
        for block in self.resblocks:
            x = x + block.attn(*[block.ln_1(x)] * 3, attn_mask=mask)[0]
            x = x + block.mlp(block.ln_2(x))
        return x


class OpenClip(nn.Module):
    """CLIP as open_clip stores it, with projections that multiply from the right."""

    def __init__(self, config):
        super().__init__()
        text, vision = config.text_config, config.vision_config
        width, patch = vision.hidden_size, vision.patch_size

        def zeros(*shape):
            return nn.Parameter(torch.zeros(shape))

        self.visual = Group(
            conv1=nn.Conv2d(3, width, patch, patch, bias=False),
            class_embedding=zeros(width),
            positional_embedding=zeros((vision.image_size // patch) ** 2 + 1, width),
            ln_pre=nn.LayerNorm(width),
            transformer=_ClipTower(vision),
            ln_post=nn.LayerNorm(width),
            proj=zeros(width, config.projection_dim),
        )
        self.transformer = _ClipTower(text)
        self.token_embedding = nn.Embedding(text.vocab_size, text.hidden_size)
        self.positional_embedding = zeros(text.max_position_embeddings, text.hidden_size)
        self.ln_final = nn.LayerNorm(text.hidden_size)
        self.text_projection = zeros(text.hidden_size, config.projection_dim)
        self.logit_scale = zeros()

    def forward(self, tokens, images):
        visual, length = self.visual, tokens.shape[1]
        x = visual.conv1(images).flatten(2).mT
        x = torch.cat([visual.class_embedding.expand(len(x), 1, -1), x], 1)
        x = visual.transformer(visual.ln_pre(x + visual.positional_embedding))
        seen = visual.ln_post(x[:, 0]) @ visual.proj
        x = self.token_embedding(tokens) + self.positional_embedding[:length]
        x = self.ln_final(self.transformer(x, torch.full((length, length), -torch.inf).triu(1)))
        read = x[range(len(x)), tokens.argmax(-1)] @ self.text_projection
        return self.logit_scale.exp() * functional.normalize(seen) @ functional.normalize(read).T


class HifiGan(nn.Module):
    """HiFi-GAN's generator as its authors store it, with weight norm on every convolution."""

    def __init__(self, config):
        super().__init__()
        rates, kernels = config.upsample_rates, config.upsample_kernel_sizes
        widths = [config.upsample_initial_channel >> step for step in range(len(rates) + 1)]

        def conv(inputs, outputs, kernel, dilation=1):
            layer = nn.Conv1d(inputs, outputs, kernel, padding="same", dilation=dilation)
            return nn.utils.weight_norm(layer)

        self.conv_pre = conv(config.model_in_dim, widths[0], 7)
        self.ups = nn.ModuleList(
            nn.utils.weight_norm(nn.ConvTranspose1d(*sides, kernel, rate, (kernel - rate) // 2))
            for sides, kernel, rate in zip(pairwise(widths), kernels, rates, strict=True)
        )
        self.resblocks = nn.ModuleList(
            Group(
                convs1=nn.ModuleList(conv(width, width, kernel, each) for each in (1, 3, 5)),
                convs2=nn.ModuleList(conv(width, width, kernel) for _ in range(3)),
            )
            for width in widths[1:]
            for kernel in config.resblock_kernel_sizes
        )
        self.conv_post = conv(widths[-1], 1, 7)

    def forward(self, x):
        def residual(block, x):
            for first, second in zip(block.convs1, block.convs2, strict=True):
                x = x + second(leaky(first(leaky(x))))
            return x

        leaky, count = nn.LeakyReLU(0.1), len(self.resblocks) // len(self.ups)
        x = self.conv_pre(x)
        for step, up in enumerate(self.ups):
            x = up(leaky(x))
            blocks = self.resblocks[step * count : (step + 1) * count]
            x = sum(residual(block, x) for block in blocks) / count
        return self.conv_post(functional.leaky_relu(x)).tanh()

"""Small models with the parameter names, order and layout of code bases that are not installed."""

import re

import timm
import torch
from torch import nn
from torch.nn import functional
from torch_custom import Group
from torchvision.ops import FrozenBatchNorm2d
from transformers.models.detr.modeling_detr import DetrSinePositionEmbedding
from transformers.models.m2m_100 import modeling_m2m_100


def with_parameters(model, pattern):
    """Turn learnt buffers into parameters, so that `randomised` reaches them. The keys stay."""
    keys = list(model.state_dict())
    for key, buffer in list(model.named_buffers()):
        if re.search(pattern, key):
            owner, _, name = key.rpartition(".")
            setattr(model.get_submodule(owner), name, nn.Parameter(buffer, requires_grad=False))
    assert list(model.state_dict()) == keys
    return model


def _rotated(x, theta):
    """Apply the rotary embedding that pairs each head's first half with its second."""
    length, size = x.shape[-2:]
    angles = torch.outer(torch.arange(length), theta ** (-torch.arange(0, size, 2) / size))
    (first, second), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class OlmoBlock(nn.Module):
    """OLMoSequentialBlock with `norm_after`. In `ff_proj`, the gate is the second half."""

    def __init__(self, config):
        super().__init__()
        width, hidden, eps = config.hidden_size, config.intermediate_size, config.rms_norm_eps
        self.heads, self.theta = config.num_attention_heads, config.rope_theta
        self.k_norm, self.q_norm = nn.RMSNorm(width, eps), nn.RMSNorm(width, eps)
        self.attn_out = nn.Linear(width, width, bias=False)
        self.ff_out = nn.Linear(hidden, width, bias=False)
        self.att_proj = nn.Linear(width, 3 * width, bias=False)
        self.ff_proj = nn.Linear(width, 2 * hidden, bias=False)
        self.attn_norm, self.ff_norm = nn.RMSNorm(width, eps), nn.RMSNorm(width, eps)

    def forward(self, x):
        q, k, v = self.att_proj(x).chunk(3, -1)
        q, k, v = (
            part.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for part in (self.q_norm(q), self.k_norm(k), v)
        )
        q, k = _rotated(q, self.theta), _rotated(k, self.theta)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.attn_norm(self.attn_out(mixed.transpose(1, 2).flatten(2)))
        up, gate = self.ff_proj(x).chunk(2, -1)
        return x + self.ff_norm(self.ff_out(functional.silu(gate) * up))


class Olmo(nn.Module):
    """OLMo 2 as in allenai/OLMo."""

    def __init__(self, config):
        super().__init__()
        self.transformer = Group(
            wte=nn.Embedding(config.vocab_size, config.hidden_size),
            ln_f=nn.RMSNorm(config.hidden_size, config.rms_norm_eps),
            blocks=nn.Sequential(*(OlmoBlock(config) for _ in range(config.num_hidden_layers))),
            ff_out=nn.Linear(config.hidden_size, config.vocab_size, bias=False),
        )

    def forward(self, tokens):
        parts = self.transformer
        return parts.ff_out(parts.ln_f(parts.blocks(parts.wte(tokens))))


class FairseqTransformer(nn.Module):
    """M2M-100 with fairseq's keys: transformers' stacks, plus fairseq's buffers and tied head."""

    def __init__(self, config):
        super().__init__()
        self.encoder = modeling_m2m_100.M2M100Encoder(config)
        self.decoder = modeling_m2m_100.M2M100Decoder(config)
        self.decoder.output_projection = nn.Linear(config.d_model, config.vocab_size, bias=False)
        for tied in (self.decoder.embed_tokens, self.decoder.output_projection):
            tied.weight = self.encoder.embed_tokens.weight
        for stack in (self.encoder, self.decoder):
            stack.register_buffer("version", torch.tensor([3.0]))
            stack.embed_positions.register_buffer("_float_tensor", torch.zeros(1))

    def forward(self, source, target):
        memory = self.encoder(source)[0]
        return self.decoder.output_projection(self.decoder(target, encoder_hidden_states=memory)[0])


class CausalConv(nn.Module):
    """EnCodec's SConv1d, for lengths that its stride divides."""

    def __init__(self, inputs, outputs, kernel, stride=1):
        super().__init__()
        self.padding = kernel - stride
        self.conv = Group(conv=nn.utils.weight_norm(nn.Conv1d(inputs, outputs, kernel, stride)))

    def forward(self, x):
        return self.conv.conv(functional.pad(x, (self.padding, 0), "reflect"))


class CausalUpsampling(nn.Module):
    """EnCodec's SConvTranspose1d."""

    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.stride = stride
        convolution = nn.ConvTranspose1d(inputs, outputs, 2 * stride, stride)
        self.convtr = Group(convtr=nn.utils.weight_norm(convolution))

    def forward(self, x):
        return self.convtr.convtr(x)[..., : -self.stride]


class SeanetBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.block = nn.Sequential(
            nn.ELU(), CausalConv(width, width // 2, 3), nn.ELU(), CausalConv(width // 2, width, 1)
        )
        self.shortcut = CausalConv(width, width, 1)

    def forward(self, x):
        return self.shortcut(x) + self.block(x)


class SkippedLstm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.lstm = nn.LSTM(width, width, 2, batch_first=True)

    def forward(self, x):
        return x + self.lstm(x.mT)[0].mT


class Encodec(nn.Module):
    """EnCodec as in facebookresearch/encodec."""

    def __init__(self, config):
        super().__init__()
        width, latent, codes = config.num_filters, config.hidden_size, config.codebook_size
        down, up = [CausalConv(1, width, 7)], [nn.ELU(), CausalConv(width, 1, 7)]
        for ratio in reversed(config.upsampling_ratios):
            down += [SeanetBlock(width), nn.ELU(), CausalConv(width, 2 * width, 2 * ratio, ratio)]
            up = [nn.ELU(), CausalUpsampling(2 * width, width, ratio), SeanetBlock(width), *up]
            width *= 2
        down += [SkippedLstm(width), nn.ELU(), CausalConv(width, latent, 7)]
        up = [CausalConv(latent, width, 7), SkippedLstm(width), *up]

        def codebook():
            shapes = {"inited": [1], "cluster_size": [codes]}
            shapes |= {"embed": [codes, latent], "embed_avg": [codes, latent]}
            return Group(**{key: nn.Parameter(torch.ones(size)) for key, size in shapes.items()})

        layers = nn.ModuleList(Group(_codebook=codebook()) for _ in range(config.num_quantizers))
        self.encoder = Group(model=nn.Sequential(*down))
        self.quantizer = Group(vq=Group(layers=layers))
        self.decoder = Group(model=nn.Sequential(*up))

    def decode(self, codes):
        layers = zip(self.quantizer.vq.layers, codes, strict=True)
        return self.decoder.model(sum(layer._codebook.embed[code] for layer, code in layers).mT)


class Detr(nn.Module):
    """DETR as in facebookresearch/detr. It returns the boxes."""

    def __init__(self, config):
        super().__init__()
        width = config.d_model
        self.transformer = nn.Transformer(
            width,
            config.encoder_attention_heads,
            config.encoder_layers,
            config.decoder_layers,
            config.encoder_ffn_dim,
            batch_first=True,
        )
        self.transformer.encoder.norm = None
        self.class_embed = nn.Linear(width, 92)
        self.bbox_embed = Group(
            layers=nn.ModuleList(nn.Linear(width, n) for n in (width, width, 4))
        )
        self.query_embed = nn.Embedding(config.num_queries, width)
        channels = config.backbone_kwargs["channels"]
        self.input_proj = nn.Conv2d(channels[-1], width, 1)
        body = timm.create_model(
            config.backbone,
            features_only=True,
            channels=channels,
            norm_layer=lambda size, **_: FrozenBatchNorm2d(size),
        )
        positions = DetrSinePositionEmbedding(width // 2, normalize=True)
        self.backbone = nn.Sequential(Group(body=body), positions)

    def forward(self, images):
        features = self.backbone[0].body(images)[-1]
        places = self.backbone[1](features, torch.ones_like(features[:, 0])).flatten(2).mT
        memory = self.input_proj(features).flatten(2).mT
        for layer in self.transformer.encoder.layers:
            placed = memory + places
            memory = layer.norm1(memory + layer.self_attn(placed, placed, memory)[0])
            memory = layer.norm2(memory + layer.linear2(layer.linear1(memory).relu()))
        queries = self.query_embed.weight.expand(len(images), -1, -1)
        x = torch.zeros_like(queries)
        for layer in self.transformer.decoder.layers:
            x = layer.norm1(x + layer.self_attn(x + queries, x + queries, x)[0])
            x = layer.norm2(x + layer.multihead_attn(x + queries, memory + places, memory)[0])
            x = layer.norm3(x + layer.linear2(layer.linear1(x).relu()))
        first, second, last = self.bbox_embed.layers
        return last(second(first(self.transformer.decoder.norm(x)).relu()).relu()).sigmoid()

"""Small torch models whose layers have meaningless names and are defined in a random order."""

import random
import string

import torch
from torch import nn
from torch.nn import functional

WORDS, WIDTH, HEADS, HEAD = 50, 32, 4, 8
TOKENS = torch.randint(WORDS, (2, 7), generator=torch.Generator().manual_seed(0))
IMAGES = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))


class Scrambled(nn.Module):
    """Holds its members under random names. Its own code and the tests know them by their roles."""

    def __init__(self, seed, **members):
        super().__init__()
        rng, roles = random.Random(f"{seed}{sorted(members)}"), list(members)
        rng.shuffle(roles)
        self.names = {role: "".join(rng.choices(string.ascii_lowercase, k=6)) for role in roles}
        for role, name in self.names.items():
            setattr(self, name, members[role])

    def __getitem__(self, role):
        return getattr(self, self.names[role])

    def by_role(self):
        """Return each tensor by the roles on the way to it."""
        found = {}
        for role in self.names:
            if isinstance(member := self[role], nn.Parameter):
                found[role] = member.detach()
            else:
                own = member.by_role() if isinstance(member, Scrambled) else member.state_dict()
                found |= {f"{role}.{key}": each for key, each in own.items()}
        return found


def trained(model, seed=0):
    """Give every weight and running statistic values of its own."""
    generator = torch.Generator().manual_seed(seed)
    for key, tensor in model.state_dict().items():
        if tensor.is_floating_point() and tensor.dim() > 1:
            tensor.normal_(0, tensor[0].numel() ** -0.5 + 0.05, generator=generator)
        elif tensor.is_floating_point():
            low = -0.3 if key.endswith("mean") or "bias" in key else 0.7
            tensor.uniform_(low, low + 0.6, generator=generator)
    return model


class Bottleneck(Scrambled):
    """Its shortcut has the shape of its first convolution and of its last."""

    def __init__(self, seed, shortcut_first):
        convs = {
            f"conv{n}": nn.Conv2d(8, 8, 3 if n == 2 else 1, 1, "same", bias=False) for n in range(4)
        }
        super().__init__(seed, **convs, **{f"norm{n}": nn.BatchNorm2d(8) for n in range(4)})
        self.shortcut_first = shortcut_first

    def forward(self, x):
        def unit(n, x):
            return self[f"norm{n}"](self[f"conv{n}"](x))

        shortcut = unit(0, x) if self.shortcut_first else None
        y = unit(3, unit(2, unit(1, x).relu_()).relu_())
        y += unit(0, x) if shortcut is None else shortcut
        return y.relu_()


class ResNet(Scrambled):
    def __init__(self, seed, shortcut_first):
        blocks = {f"block{n}": Bottleneck(seed + n, shortcut_first) for n in range(3)}
        super().__init__(seed, stem=nn.Conv2d(3, 8, 3, 2, 1), head=nn.Linear(8, 8), **blocks)

    def forward(self, x):
        x = self["stem"](x)
        for n in range(3):
            x = self[f"block{n}"](x)
        return self["head"](x.mean((2, 3)))


def rotated(x, layout):
    angles = torch.arange(x.shape[-2])[:, None] * 100 ** (-torch.arange(0, HEAD, 2) / HEAD)
    cos, sin = angles.cos().to(x), angles.sin().to(x)
    a, b = (x[..., 0::2], x[..., 1::2]) if layout == "pairs" else x.chunk(2, -1)
    parts = [a * cos - b * sin, b * cos + a * sin]
    return torch.stack(parts, -1).flatten(-2) if layout == "pairs" else torch.cat(parts, -1)


class Block(Scrambled):
    """`projections` is "by head", "in blocks", or the order in which separate ones are called."""

    def __init__(self, seed, projections, rotary, bias):
        names = {"qkv": 3} if " " in projections else dict.fromkeys("qkv", 1)
        names |= {"out": 1, "gate": 1, "up": 1, "down": 1}
        layers = {name: nn.Linear(WIDTH, n * WIDTH, bias) for name, n in names.items()}
        norm = nn.LayerNorm if bias else nn.RMSNorm
        super().__init__(seed, norm1=norm(WIDTH, 1e-5), norm2=norm(WIDTH, 1e-5), **layers)
        self.projections, self.rotary, self.size = projections, rotary, HEAD

    def forward(self, x):
        h = self["norm1"](x)
        if self.projections == "by head":
            q, k, v = self["qkv"](h).unflatten(-1, (HEADS, -1)).transpose(1, 2).chunk(3, -1)
        elif self.projections == "in blocks":
            q, k, v = self["qkv"](h).unflatten(-1, (3, HEADS, HEAD)).permute(2, 0, 3, 1, 4)
        else:
            found = {name: self[name](h) for name in self.projections}
            q, k, v = (found[name].unflatten(-1, (-1, self.size)).transpose(1, 2) for name in "qkv")
        if self.rotary:
            q, k = rotated(q, self.rotary), rotated(k, self.rotary)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=bool(self.rotary))
        x = x + self["out"](mixed.transpose(1, 2).flatten(2))
        h = self["norm2"](x)
        found = {
            name: self[name](h)
            for name in ("gate", "up")[:: -1 if self.projections == "vkq" else 1]
        }
        return x + self["down"](functional.silu(found["gate"]) * found["up"])


class Decoder(Scrambled):
    def __init__(self, seed, projections="qkv", rotary="halves", bias=False):
        blocks = {f"block{n}": Block(seed + n, projections, rotary, bias) for n in range(3)}
        ends = {"table": nn.Embedding(WORDS, WIDTH), "head": nn.Linear(WIDTH, WORDS, False)}
        super().__init__(seed, **ends, **blocks)

    def forward(self, tokens):
        x = self["table"](tokens)
        for n in range(3):
            x = self[f"block{n}"](x)
        return self["head"](x)


class ViT(Scrambled):
    """With `projections` fused it has a convolution for its patches, and else a dense layer."""

    def __init__(self, seed, projections):
        blocks = {f"block{n}": Block(seed + n, projections, None, True) for n in range(2)}
        patches = nn.Conv2d(3, WIDTH, 4, 4) if " " in projections else nn.Linear(48, WIDTH)
        tables = {"token": (1, 1, WIDTH), "places": (1, 17, WIDTH)}
        tables = {role: nn.Parameter(torch.zeros(shape)) for role, shape in tables.items()}
        super().__init__(seed, patches=patches, head=nn.Linear(WIDTH, 5), **tables, **blocks)

    def forward(self, x):
        if isinstance(self["patches"], nn.Conv2d):
            x = self["patches"](x).flatten(2).mT
        else:
            x = x.reshape(-1, 3, 4, 4, 4, 4).permute(0, 2, 4, 3, 5, 1).reshape(-1, 16, 48)
            x = self["patches"](x)
        x = torch.cat([self["token"].expand(len(x), -1, -1), x], 1) + self["places"]
        return self["head"](self["block1"](self["block0"](x))[:, 0])


def plain_cnn(**changes):
    """Return a CNN with ordinary names. `changes` replaces some of its layers."""
    layers = {
        "conv1": nn.Conv2d(3, 6, 3, padding=1),
        "norm1": nn.BatchNorm2d(6),
        "act1": nn.ReLU(),
        "conv2": nn.Conv2d(6, 6, 3, padding=1),
        "act2": nn.GELU(),
        "conv3": nn.Conv2d(6, 6, 3, padding=1),
        "pool": nn.MaxPool2d(4),
        "flatten": nn.Flatten(),
        "dense": nn.Linear(96, 12),
        "norm2": nn.LayerNorm(12),
        "drop": nn.Dropout(0.5),
        "head": nn.Linear(12, 4),
    }
    model = nn.Sequential()
    for name, layer in (layers | changes).items():
        model.add_module(name, layer)
    return model


def copy_of(model):
    return {key: each.clone() for key, each in model.state_dict().items()}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)

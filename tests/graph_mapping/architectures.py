"""Small transformers and residual networks as arrays, under the names of several code bases."""

import numpy as np

from tests.graph_mapping.habits import reader

RANDOM = np.random.default_rng(0)
WIDTH, INNER, VOCABULARY = 8, 12, 20

#: For each part of a decoder, its name in five habits. A `#` stands for the number of a block.
DECODER = {
    "table": ("model.embed_tokens", "tok_embeddings", "transformer.wte", "token_embedding", "emb"),
    "norm 1": (
        "model.layers.#.input_layernorm",
        "layers.#.attention_norm",
        "transformer.h.#.norm_1",
        "block_#.pre_attention_norm",
        "stack.#.attn_ln",
    ),
    **{
        part: (
            f"model.layers.#.self_attn.{part[0]}_proj",
            f"layers.#.attention.{part[0]}_lin",
            f"transformer.h.#.attn.to_{part[0] if part != 'output' else 'out'}",
            f"block_#.attention.{part}_dense",
            f"stack.#.attn.{part[:3] if part == 'output' else part}",
        )
        for part in ("query", "key", "value", "output")
    },
    "norm 2": (
        "model.layers.#.post_attention_layernorm",
        "layers.#.ffn_norm",
        "transformer.h.#.norm_2",
        "block_#.pre_ffw_norm",
        "stack.#.mlp_ln",
    ),
    **{
        part: (
            f"model.layers.#.mlp.{part}_proj",
            f"layers.#.feed_forward.{meta}",
            f"transformer.h.#.mlp.{lit}",
            f"block_#.{hub}",
            f"stack.#.mlp.{t5}",
        )
        for part, meta, lit, hub, t5 in (
            ("gate", "w1", "fc_1", "gating_ffw", "wi_0"),
            ("up", "w3", "fc_2", "gating_ffw_2", "wi_1"),
            ("down", "w2", "proj", "ffw_linear", "wo"),
        )
    },
    "final norm": ("model.norm", "norm", "transformer.ln_f", "final_norm", "ln_post"),
    "head": ("lm_head", "output", "lm_head", "logits", "unembed"),
}
_BATCH_NORM = ("weight", "bias", "running_mean", "running_var")
_SHAPES = {
    "table": (VOCABULARY, WIDTH),
    "head": (VOCABULARY, WIDTH),
    "gate": (INNER, WIDTH),
    "up": (INNER, WIDTH),
    "down": (WIDTH, INNER),
}

#: The same for a network of bottleneck blocks, in three habits. `@` is the number of a stage.
RESIDUAL = {
    "stem": ("conv1", "embedder.convolution", "stem.conv"),
    **{
        f"conv {n}": (
            f"layer@.#.conv{n}",
            f"stages.@.layers.#.layer.{n - 1}.conv",
            f"s@.b#.{name}.0",
        )
        for n, name in ((1, "reduce"), (2, "mix"), (3, "expand"))
    },
    "shortcut": ("layer@.#.downsample.0", "stages.@.layers.#.shortcut.conv", "s@.b#.bypass.0"),
    "head": ("fc", "classifier.1", "head"),
    "squeeze": ("layer@.#.se.fc1", "stages.@.layers.#.se.0", "s@.b#.excite.down"),
    "excite": ("layer@.#.se.fc2", "stages.@.layers.#.se.2", "s@.b#.excite.up"),
    **{
        f"norm {n}": (f"layer@.#.bn{n}", f"stages.@.layers.#.layer.{n - 1}.norm", f"s@.b#.{name}.1")
        for n, name in ((1, "reduce"), (2, "mix"), (3, "expand"))
    },
    "shortcut norm": ("layer@.#.downsample.1", "stages.@.layers.#.shortcut.norm", "s@.b#.bypass.1"),
}


def normal(*shape):
    return RANDOM.normal(size=shape).astype("float32")


def decoder(blocks=3):
    """Return each layer's tensors, by its part, its stage and its block."""
    inner = [part for part, names in DECODER.items() if "#" in names[0]]
    places = [("table", 0, 0), *((part, 0, n) for n in range(blocks) for part in inner)]
    shapes = {part: (WIDTH,) if "norm" in part else (WIDTH, WIDTH) for part in DECODER} | _SHAPES
    places += [("final norm", 0, 0), ("head", 0, 0)]
    return {place: {"weight": normal(*shapes[place[0]])} for place in places}


def residual(stages=3, blocks=2, *, norms=False):
    """In the first block, the shortcut has the third convolution's shape."""
    shapes, width = {("stem", 0, 0): (2, 3, 7, 7)}, 2
    for stage in range(stages):
        inner = 2 << stage
        for block in range(blocks):
            shapes["conv 1", stage, block] = (inner, width, 1, 1)
            shapes["conv 2", stage, block] = (inner, inner, 3, 3)
            shapes["conv 3", stage, block] = (4 * inner, inner, 1, 1)
            if block == 0:
                shapes["shortcut", stage, block] = (4 * inner, width, 1, 1)
            width = 4 * inner
    shapes["head", 0, 0] = (5, width)
    layers = {}
    for (part, *at), shape in shapes.items():
        layers[part, *at] = {"weight": normal(*shape)}
        if norms and part not in ("stem", "head"):
            name = part.replace("conv", "norm").replace("shortcut", "shortcut norm")
            layers[name, *at] = {role: normal(shape[0]) for role in _BATCH_NORM}
        if norms and part == "conv 3":  # Convolutions with no norm, one of them of its width.
            layers["squeeze", *at] = {"weight": normal(3, shape[0], 1, 1), "bias": normal(3)}
            layers["excite", *at] = {"weight": normal(shape[0], 3, 1, 1), "bias": normal(shape[0])}
    return layers


def spelled(layers, names):
    """Return the arrays by key. `names` has one name for each part."""
    return {
        f"{names[part].replace('@', str(stage)).replace('#', str(block))}.{role}": value
        for (part, stage, block), tensors in layers.items()
        for role, value in tensors.items()
    }


def habit(table, number):
    return {part: names[number] for part, names in table.items()}


def torch_file(arrays, **origin):
    return reader(arrays, framework="torch", order=tuple(arrays), **origin)


def safetensors_file(arrays):
    return reader(dict(sorted(arrays.items())), framework="torch")

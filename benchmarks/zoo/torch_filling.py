"""The few steps that the pairs of two torch models fill their new side with."""

import json
import re

import torch


def renamed(state, *rules):
    """Apply each (pattern, replacement) to every key in turn. A replacement of None drops it."""
    for pattern, replacement in rules:
        if replacement is None:
            state = {key: value for key, value in state.items() if not re.search(pattern, key)}
        else:
            after = {re.sub(pattern, replacement, key): value for key, value in state.items()}
            assert len(after) == len(state), f"{pattern} gives two tensors one key"
            state = after
    return state


def changed(state, pattern, change):
    """Pass the tensors whose keys match through `change`."""
    return {
        key: change(value) if re.search(pattern, key) else value for key, value in state.items()
    }


def fused(state, parts, whole):
    """Join the tensors whose keys differ only in `parts` along their first axis."""
    state = dict(state)
    for key in [key for key in state if parts[0] in key]:
        pieces = [state.pop(key.replace(parts[0], part)) for part in parts]
        state[key.replace(parts[0], whole)] = torch.cat(pieces)
    return state


def split(state, whole, parts, sizes=None, groups=1):
    """Undo `fused`. With `groups`, the first axis holds all the parts once for each group."""
    state = dict(state)
    for key in [key for key in state if whole in key]:
        grouped = state.pop(key).unflatten(0, (groups, -1))
        pieces = grouped.split(sizes, 1) if sizes else grouped.chunk(len(parts), 1)
        for part, piece in zip(parts, pieces, strict=True):
            state[key.replace(whole, part)] = piece.flatten(0, 1)
    return state


def filled(model, state):
    """Load a state that has exactly the model's keys, and return the model ready to run."""
    model.load_state_dict(state, strict=True)
    return model.eval()


def config_json(model):
    """Give the config.json that save_pretrained would write."""
    content = json.loads(model.config.to_json_string())
    return {"config.json": content | {"architectures": [type(model).__name__]}}


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))

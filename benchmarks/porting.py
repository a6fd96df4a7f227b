"""Time tk.port on a real language model: python benchmarks/porting.py [float32|bfloat16]

HuggingFaceTB/SmolLM2-135M-Instruct goes from transformers, which rotates the halves of each head,
into a class that rotates neighbouring pairs and has meaningless names in another order. It needs
torch and transformers, and Linux for the memory figure.
"""

import re
import sys
import time
from pathlib import Path

import torch
import transformers
from torch import nn

import tensorkeep as tk

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The weights of a trained model are worth more than the code that made them, because"


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, inner, self.head = config.hidden_size, config.intermediate_size, config.head_dim
        shared = config.num_key_value_heads * self.head
        self.oak = nn.Linear(inner, width, bias=False)
        self.elm, self.fir = (nn.Linear(width, shared, bias=False) for _ in range(2))
        self.ash, self.yew = (nn.RMSNorm(width, config.rms_norm_eps) for _ in range(2))
        self.box, self.bay = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.fig, self.gum = (nn.Linear(width, width, bias=False) for _ in range(2))

    def forward(self, x, turns):
        def rotated(heads):
            pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)))
            return torch.view_as_real(pairs * turns).flatten(3).to(heads.dtype)

        h = self.yew(x)
        v, k, q = (
            each(h).unflatten(-1, (-1, self.head)) for each in (self.elm, self.fir, self.gum)
        )
        q, k, v = (each.transpose(1, 2) for each in (rotated(q), rotated(k), v))
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.fig(mixed.transpose(1, 2).flatten(2))
        h = self.ash(x)
        return x + self.oak(self.box(h) * nn.functional.silu(self.bay(h)))


class PairedLlama(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.head, self.base = config.head_dim, config.rope_theta
        self.rye = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.oat = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.hay = nn.Embedding(config.vocab_size, config.hidden_size)

    def forward(self, tokens):
        rates = self.base ** (-torch.arange(0, self.head, 2) / self.head)
        angles = torch.arange(tokens.shape[1])[:, None, None] * rates
        x, turns = self.hay(tokens), torch.polar(torch.ones_like(angles), angles)
        for block in self.oat:
            x = block(x, turns)
        return self.rye(x) @ self.hay.weight.T


def models(dtype=torch.float32):
    """Return the trained model, the untrained one, and the tokens of the prompt."""
    old = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype)
    tokens = transformers.AutoTokenizer.from_pretrained(NAME)(PROMPT, return_tensors="pt").input_ids
    return old, PairedLlama(old.config).to(dtype), tokens


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def main(dtype="float32"):
    old, new, tokens = models(getattr(torch, dtype))
    size, passes = sum(each.nbytes for each in old.parameters()), []
    for model in (old, new):
        model(tokens)  # So that every weight is in memory.
        model.register_forward_pre_hook(lambda model, args: passes.append(model))
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
    before, started = resident("VmRSS"), time.perf_counter()
    report = tk.port(old, new, (tokens,))
    seconds, more = time.perf_counter() - started, resident("VmHWM") - before
    print(f"{len(report.matches)} weights of {size / 1e6:.0f} MB in {seconds:.0f} s")
    print(f"Passes: {passes.count(old)} of the old model and {passes.count(new)} of the new one")
    print(f"Memory: {more / 1e6:.0f} MB more, so {2 + more / size:.2f} times the model with both")
    print(str(tk.compare(old, new, (tokens,))))


if __name__ == "__main__":
    main(*sys.argv[1:])

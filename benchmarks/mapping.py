"""Time the inference of a mapping as the model grows, and the refusal of a very large one."""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import tensorkeep as tk

#: A block's layers under TensorFlow 1 names and torch's: ten tensors.
LAYERS = {
    "attention/query": "attn.q_proj",
    "attention/key": "attn.k_proj",
    "attention/value": "attn.v_proj",
    "attention/output": "attn.out_proj",
    "dense": "mlp.fc",
}


def renamed(count):
    kernel, bias = np.zeros((4, 4), np.float32), np.zeros(4, np.float32)
    source, template = {}, {}
    for block in range(count // 10):
        for old, new in LAYERS.items():
            source |= {f"net/layer_{block}/{old}/kernel": kernel}
            source |= {f"net/layer_{block}/{old}/bias": bias}
            template |= {f"blocks.{block}.{new}.weight": kernel, f"blocks.{block}.{new}.bias": bias}
    return source, template


def experts(count, names, rows):
    """Give 50 blocks of experts, each with three matrices."""
    return {
        f"layers.{n % 50}.experts.{n // 50}.{name}.weight": np.zeros((rows, 4), np.float32)
        for n in range(-(-count // 3))
        for name in names
    }


def timed(sides, ending, folder, action):
    paths = folder / f"source{ending}", folder / "template.safetensors"
    for path, arrays in zip(paths, sides, strict=True):
        tk.save(path, arrays, overwrite=True)
    times = []
    for _ in range(3):
        start = time.perf_counter()
        action(*paths)
        times.append(time.perf_counter() - start)
    return f"{statistics.median(times):.2f}"


def mapped(source, template):
    assert not tk.infer_mapping(source, template).open


def refused(source, template):
    count = 0
    try:
        tk.convert(source, source.with_name("out.safetensors"), like=template)
    except tk.MismatchError as error:
        count = len(error.mismatches)
    assert count >= 20_000


def main():
    old = experts(20_000, ("oak", "elm", "fir"), 6)
    print("| Work | Seconds |\n| --- | --- |")
    with tempfile.TemporaryDirectory() as name:
        for label, rows in (("cannot be told apart", 6), ("have no source", 7)):
            sides = old, experts(20_000, ("red", "green", "blue"), rows)
            seconds = timed(sides, ".safetensors", Path(name), refused)
            print(f"| Refuse 20,000 keys that {label} | {seconds} |", flush=True)
        for count in (1_000, 10_000, 30_000):
            seconds = timed(renamed(count), ".ckpt", Path(name), mapped)
            print(f"| Map {count:,} tensors | {seconds} |", flush=True)


if __name__ == "__main__":
    main()

"""Time the inference of a mapping, from TensorFlow 1 names to torch's, as the model grows."""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import tensorkeep as tk

#: A block's layers in the two models: ten tensors.
LAYERS = {
    "attention/query": "attn.q_proj",
    "attention/key": "attn.k_proj",
    "attention/value": "attn.v_proj",
    "attention/output": "attn.out_proj",
    "dense": "mlp.fc",
}


def seconds_for(count, folder):
    kernel, bias = np.zeros((4, 4), np.float32), np.zeros(4, np.float32)
    source, template = {}, {}
    for block in range(count // 10):
        for old, new in LAYERS.items():
            source |= {f"net/layer_{block}/{old}/kernel": kernel}
            source |= {f"net/layer_{block}/{old}/bias": bias}
            template |= {f"blocks.{block}.{new}.weight": kernel, f"blocks.{block}.{new}.bias": bias}
    paths = folder / f"{count}.ckpt", folder / f"{count}.safetensors"
    tk.save(paths[0], source)
    tk.save(paths[1], template)
    times = []
    for _ in range(3):
        start = time.perf_counter()
        report = tk.infer_mapping(*paths)
        times.append(time.perf_counter() - start)
        assert len(report.matches) == count
    return statistics.median(times)


def main():
    print("| Tensors | Seconds |\n| --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        for count in (1_000, 10_000, 30_000):
            print(f"| {count:,} | {seconds_for(count, Path(folder)):.2f} |", flush=True)


if __name__ == "__main__":
    main()

"""Time the save and the restore of a GPT-2-shaped torch model on a device, beside safetensors.

    python benchmarks/gpu.py [--device cuda] [--runs 7] [--directory DIR]

Both saves are synced to the disk, and both restores read from the page cache.
"""

import argparse
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

import safetensors.torch
import torch
from peers import gpt2_weights
from timing import show, take_turns, timed

import tensorkeep as tk


def save_safetensors(path: Path, model: torch.nn.Module) -> None:
    safetensors.torch.save_file(model.state_dict(), path)
    with path.open("rb") as file:
        os.fsync(file.fileno())


def restore_safetensors(path: Path, model: torch.nn.Module) -> None:
    model.load_state_dict(safetensors.torch.load_file(path))


LIBRARIES = {
    "tensorkeep": (partial(tk.save, overwrite=True), tk.restore),
    "safetensors": (save_safetensors, restore_safetensors),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--directory", help="a folder on the disk to save to (default: temporary)")
    arguments = parser.parse_args()

    device, weights = arguments.device, list(map(torch.from_numpy, gpt2_weights().values()))
    model = torch.nn.ParameterList(each.clone() for each in weights).requires_grad_(False)
    model.to(device)
    wait = torch.get_device_module(device).synchronize
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    print(f"{len(weights)} tensors, {sum(x.nbytes for x in weights) / 1e6:.0f} MB on {device}")

    with tempfile.TemporaryDirectory(dir=arguments.directory) as folder:

        def save(name: str) -> float:
            os.sync()
            return timed(lambda: LIBRARIES[name][0](Path(folder, name), model))

        def restore(name: str) -> float:
            for each in model:
                each.zero_()
            wait()
            seconds = timed(lambda: (LIBRARIES[name][1](Path(folder, name), model), wait()))
            if not all(torch.equal(a.cpu(), b) for a, b in zip(model, weights, strict=True)):
                sys.exit(f"{name} restored other values than it saved.")
            return seconds

        for title, job in (("Save", save), ("Restore", restore)):
            show(title, take_turns({n: partial(job, n) for n in LIBRARIES}, arguments.runs))


if __name__ == "__main__":
    main()

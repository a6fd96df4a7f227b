"""The weights, and each library's way to save and load them. Every save ends synced."""

import json
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import tensorkeep as tk

Weights = dict[str, np.ndarray]


def gpt2_weights(width: int = 768) -> Weights:
    shapes = {"wte": (50257, width), "wpe": (1024, width)}
    shapes |= {"ln_f.weight": (width,), "ln_f.bias": (width,)}
    block = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }
    for layer in range(12):
        for name, shape in block.items():
            shapes[f"h.{layer}.{name}.weight"] = shape
            shapes[f"h.{layer}.{name}.bias"] = shape[-1:]
    random = np.random.default_rng(0)
    return {key: random.standard_normal(shape, np.float32) for key, shape in shapes.items()}


def small_weights(count: int) -> Weights:
    random = np.random.default_rng(0)
    return {f"layer{n}.weight": random.standard_normal(1024, np.float32) for n in range(count)}


def files_in(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file()]


def sync(folder: Path) -> None:
    for path in [*folder.rglob("*"), folder]:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


#: Given a folder and the weights, which are put in the library's own types before the clock runs.
#: A load returns values in private memory that NumPy can view.
Peer = tuple[Callable[[], Any], Callable[[], dict[str, Any]]]


def tensorkeep(folder: Path, weights: Weights) -> Peer:
    return lambda: tk.save(folder / "w", weights), lambda: tk.load(folder / "w")


def safetensors(folder: Path, weights: Weights) -> Peer:
    from safetensors.numpy import load_file, save_file

    return lambda: (save_file(weights, folder / "w"), sync(folder)), lambda: load_file(folder / "w")


def tensorflow(folder: Path, weights: Weights) -> Peer:
    import tensorflow as tf

    keys, tensors = list(weights), list(map(tf.constant, weights.values()))
    common = {"prefix": str(folder / "w"), "tensor_names": keys}
    common["shape_and_slices"] = [""] * len(keys)

    def load() -> dict[str, Any]:
        values = tf.raw_ops.RestoreV2(**common, dtypes=[tf.float32] * len(keys))
        return dict(zip(keys, values, strict=True))

    return lambda: (tf.raw_ops.SaveV2(**common, tensors=tensors), sync(folder)), load


def orbax(folder: Path, weights: Weights) -> Peer:
    import orbax.checkpoint as ocp

    saver = ocp.PyTreeCheckpointer()
    return lambda: (saver.save(folder / "w", weights), sync(folder)), lambda: saver.restore(
        folder / "w"
    )


def torch_save(folder: Path, weights: Weights) -> Peer:
    import torch

    tensors = {key: torch.from_numpy(value) for key, value in weights.items()}
    return lambda: (torch.save(tensors, folder / "w"), sync(folder)), lambda: torch.load(
        folder / "w"
    )


def torch_distributed(folder: Path, weights: Weights) -> Peer:
    import torch
    import torch.distributed.checkpoint as dcp

    warnings.filterwarnings("ignore", module="torch.distributed")
    tensors = {key: torch.from_numpy(value) for key, value in weights.items()}

    def load() -> dict[str, Any]:
        into = {key: torch.empty_like(value) for key, value in tensors.items()}
        dcp.load(into, checkpoint_id=folder / "w", no_dist=True)
        return into

    return lambda: dcp.save(tensors, checkpoint_id=folder / "w", no_dist=True), load  # It syncs.


def h5py(folder: Path, weights: Weights) -> Peer:
    from h5py import File

    def save() -> None:
        with File(folder / "w", "w") as file:
            for key, value in weights.items():
                file[key] = value
        sync(folder)

    def load() -> dict[str, Any]:
        with File(folder / "w") as file:
            return {key: dataset[...] for key, dataset in file.items()}

    return save, load


def plain(folder: Path, weights: Weights) -> Peer:
    def save() -> None:
        with open(folder / "w", "wb") as file:
            file.write(json.dumps({key: v.shape for key, v in weights.items()}).encode() + b"\n")
            for value in weights.values():
                file.write(value.data)
        sync(folder)

    def load() -> dict[str, Any]:
        with open(folder / "w", "rb") as file:
            found = {
                k: np.empty(shape, np.float32) for k, shape in json.loads(file.readline()).items()
            }
            for value in found.values():
                file.readinto(value.data)
        return found

    return save, load


def reading(peer: Callable[[Path, Weights], Peer]) -> Callable[[Path, Weights], Peer]:
    """Return tensorkeep as the reader of a peer's files."""
    return lambda folder, weights: (peer(folder, weights)[0], lambda: tk.load(folder / "w"))


LIBRARIES = {
    "tensorkeep": tensorkeep,
    "safetensors": safetensors,
    "TensorFlow": tensorflow,
    "Orbax": orbax,
    "torch.save": torch_save,
    "torch DCP": torch_distributed,
    "h5py": h5py,
    "write, readinto": plain,
}

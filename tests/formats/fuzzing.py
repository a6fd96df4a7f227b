"""Damage small checkpoints at random and read them, under caps on memory and CPU time.

    python -m tests.formats.fuzzing FOLDER COUNT SEED SAMPLE...

A sample is one of `SAMPLES` or a folder of tests/data.
Each trial prints a line of JSON before it starts and one after, so a crash names its cause.
"""

import json
import random
import resource
import sys
import traceback
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import h5py
import numpy as np

import tensorkeep as tk
from tests.formats.leaves import changes
from tests.support import assert_same, case, random_tensor

_MEMORY_BYTES = 4 << 30
_TREE = {
    "w": random_tensor("float32", (9, 7)),
    "half": random_tensor("bfloat16", (5,)),
    "words": np.array([b"a", b"bc"], object),
    "run": {"epoch": 3, "betas": (0.9, None)},
}


def _copied(name, folder):
    sample = case(name).copied_to(folder)
    (folder / "expected.json").unlink()
    return sample.path


def _saved(name, folder, without=None, **options):
    tk.save(folder / name, {key: x for key, x in _TREE.items() if key != without}, **options)
    return folder / name


def _converted(name, folder):
    tk.convert(case(name).path, folder / "m.h5")
    return folder / "m.h5"


def _pickled(folder):
    folder.mkdir()
    np.savez(folder / "m.npz", w=_TREE["w"], run=np.array({"rate": 0.1, "k": np.arange(4)}))
    return folder / "m.npz"


def _chunked(libver, folder):
    """Only the latest layout has checksums of its structure as well as of these values."""
    folder.mkdir()
    with h5py.File(folder / "m.h5", "w", libver=libver) as file:
        create = partial(file.create_dataset, data=_TREE["w"], chunks=(4, 4), fletcher32=True)
        create("g/fixed")
        create("g/growing", maxshape=(None, 7), compression="gzip", shuffle=True)
        create("free", maxshape=(None, None), compression="lzf")
        if libver == "earliest":
            file["words"] = np.array(["a", "bc"], h5py.string_dtype())
    return folder / "m.h5"


#: Damage to these must never pass in silence.
CHECKSUMMED = {
    "native": partial(_saved, "m"),
    "native-zstd": partial(_saved, "m", compression="zstd"),
    "own-safetensors": partial(_saved, "m.safetensors"),
    "own-shards": partial(_saved, "m.safetensors", max_shard_size=100),
    "own-npz": partial(_saved, "m.npz"),
    "own-torch": partial(_saved, "m.pt", without="words"),
    "own-hdf5": partial(_saved, "m.h5"),
    "own-keras2": partial(_converted, "keras2-full-model"),
    "own-keras3": partial(_converted, "keras3-bfloat16"),
    "hdf5-latest": partial(_chunked, "latest"),
    "npz-pickled": _pickled,
} | {
    name: partial(_copied, name)
    for name in (
        *("keras3-zip", "npz-compressed", "torch-training-checkpoint"),
        *("tf-strings", "tf2-max-shard-size", "v1-single-file", "orbax-ocdbt-zarr3"),
        *("torchscript-scripted", "zip-stable-baselines"),
    )
}
SAMPLES = (
    CHECKSUMMED
    | {"hdf5-earliest": partial(_chunked, "earliest")}
    | {
        name: partial(_copied, name)
        for name in (
            *("hdf5-gzip-big-endian", "keras2-full-model", "keras3-bfloat16", "keras3-sharded"),
            *("safetensors-dtypes", "torch-legacy", "orbax-no-ocdbt"),
            *("dcp-mesh", "flax-train-state", "gguf-quantized", "graphdef-frozen", "npy-fortran"),
            *("npy-python2-dict", "onnx-external-data", "onnx-typed-fields", "pickle-flax"),
            *("pickle-joblib", "tflite-int8", "tflite-sparse"),
        )
    }
)


def _damaged(data, chance):
    """Return a description and the bytes. HDF5 is mostly zeros, so aim near the other bytes."""
    used = np.flatnonzero(np.frombuffer(data, np.uint8))
    at = min(int(chance.choice(used)) + chance.choice([0, 0, 1, 3, 7]), len(data) - 1)
    match chance.randrange(8):
        case 0:
            return f"cut at {at}", data[:at]
        case 1:
            new = chance.choice([b"\xff\xff\xff\x7f", bytes(4)])[: len(data) - at]
        case _:
            new = bytes([data[at] ^ 1 << chance.randrange(8)])
    return f"{new.hex()} at {at}", data[:at] + new + data[at + len(new) :]


def _load(path):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", tk.CheckpointWarning)
        return tk.load(path), {str(each.message) for each in warned}


def _passes_as_checksummed(path):
    with warnings.catch_warnings(action="ignore"), suppress(tk.CheckpointError):
        return tk.verify(path).checksummed
    return False


def _outcome(path, good, usual_warnings):
    try:
        loaded, warned = _load(path)
    except tk.CheckpointError as error:
        return "refused", str(error)
    except Exception:
        return "raised", traceback.format_exc()
    if new := warned - usual_warnings:
        return "warned", min(new)
    try:
        assert_same(loaded, good)
    except (AssertionError, ValueError):
        return "different", changes(loaded, good)
    return "same", ""


def main(folder, count, seed, *names):
    seconds = 60 + int(count) * len(names) // 10
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    for name in names:
        make = SAMPLES.get(name) or partial(_copied, name)
        path, chance = make(Path(folder, name)), random.Random(f"{name} {seed}")
        good, usual_warnings = _load(path)
        found = Path(folder, name).rglob("*")
        files = sorted(file for file in found if file.is_file() and any(file.read_bytes()))
        for file in chance.choices(files, k=int(count)):
            harm, data = _damaged(original := file.read_bytes(), chance)
            trial = {"sample": name, "file": f"{file.parent.name}/{file.name}", "harm": harm}
            print(json.dumps(trial), flush=True)
            file.write_bytes(data)
            outcome, detail = _outcome(path, good, usual_warnings)
            if outcome == "different" and _passes_as_checksummed(path):
                outcome = "different, but verified"
            file.write_bytes(original)
            print(json.dumps(trial | {"outcome": outcome, "detail": detail}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The parts of run.py on what a training job waits for: restores, steps and compressed weights."""

import argparse
import pickle
import re
from pathlib import Path

import numpy as np
import peers
from timing import MB, Contest, Results, child, show, take_turns, timed

import tensorkeep as tk

#: Real weights, each with the size that it should be compressed to.
MODELS = {"HuggingFaceTB/SmolLM2-135M-Instruct": 0.70, "distilbert/distilgpt2": 0.85}
GPT2 = "import transformers as t; model = t.GPT2LMHeadModel(t.GPT2Config())"


def stored_bytes(folder: Path, *, links: int = 1) -> int:
    found = (file.stat() for file in peers.files_in(folder))
    return sum(each.st_size for each in found if each.st_nlink <= links)


def restore(folder: Path, options: argparse.Namespace) -> Results:
    """Restore GPT-2, whose head is tied, into a model that is already in memory."""
    import torch
    import torch.distributed.checkpoint as dcp
    import transformers
    from safetensors.torch import load_model, save_model

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    saved = {key: value.clone() for key, value in model.state_dict().items()}
    tk.save(folder / "a", model)
    save_model(model, folder / "b")
    dcp.save(model.state_dict(), checkpoint_id=folder / "c", no_dist=True)

    def checked(action: object) -> float:
        for value in model.state_dict().values():
            value.view(-1)[::1000] = 7
        seconds = timed(action)
        assert all(torch.equal(value, saved[key]) for key, value in model.state_dict().items())
        return seconds

    jobs = {
        "tensorkeep": lambda: tk.restore(folder / "a", model),
        "load_model": lambda: load_model(model, folder / "b"),
        "DCP": lambda: dcp.load(model.state_dict(), checkpoint_id=folder / "c", no_dist=True),
    }
    times = take_turns({n: lambda x=x: checked(x) for n, x in jobs.items()}, 3 * options.runs)
    ours, simplest, distributed = show("Restore into a torch model", times).values()
    yield "restore, of load_model", ours / simplest, 2
    yield "restore, of DCP", ours / distributed, 0.5
    script = f"""
{GPT2}
import sys, tensorkeep as tk
open("/proc/self/clear_refs", "w").write("5")
print(open("/proc/self/status").read().replace("VmRSS", "Before"))
tk.restore(sys.argv[1], model)
"""
    _, peak, text = child(script, folder / "a")
    yield "restore, extra MB", peak - int(re.findall(r"Before:\s*(\d+)", text)[0]) * 1024 / MB, 64


def restore_small(folder: Path, options: argparse.Namespace) -> Results:
    import torch

    weights = peers.small_weights(10_000)
    model = torch.nn.Sequential(*(torch.nn.LayerNorm(1024) for _ in range(5_000)))
    trees = {
        "arrays": {key: np.zeros_like(value) for key, value in weights.items()},
        "tensors": {key: torch.zeros(1024) for key in weights},
        "5,000 layers": model,
        "and SGD": {"model": model, "optimizer": torch.optim.SGD(model.parameters())},
    }
    jobs = {"load": lambda: timed(lambda: tk.load(folder / "arrays"))}
    for name, tree in trees.items():
        tk.save(path := folder / name, tree)
        jobs[name] = lambda path=path, tree=tree: timed(lambda: tk.restore(path, tree))
    medians = show("10,000 tensors: load, and restore", take_turns(jobs, 2 * options.runs))
    for name in trees:
        yield f"10,000 tensors, restore ({name}), of load", medians[name] / medians["load"], 3


def incremental(folder: Path, options: argparse.Namespace) -> Results:
    """Change two neighbouring tensors, one of them in part: 1% of the values in all."""
    weights = peers.gpt2_weights()
    tk.save(base := folder / "base", weights)
    weights["h.5.attn.c_proj.weight"] += 1
    weights["h.5.mlp.c_fc.weight"][:214] += 1

    def based(folder: Path, weights: peers.Weights) -> peers.Peer:
        return lambda: tk.save(folder / "w", weights, base=base), lambda: tk.load(folder / "w")

    contest = Contest({"incremental": based, "whole": peers.tensorkeep}, weights, folder)
    step, whole = show(
        "A step in which 1% changed", contest.run(contest.save, options.runs)
    ).values()
    contest.warm_load("incremental")
    yield "a step, of a whole save", step / whole, 0.5
    yield "a step, of the bytes", stored_bytes(folder / "0") / stored_bytes(folder / "1"), 0.03


def compressed(folder: Path, options: argparse.Namespace) -> Results:
    for number, (name, target) in enumerate(MODELS.items()):
        weights, place = tk.load(f"hf://{name}/model.safetensors"), folder / str(number)
        # GPT-2's file also has its attention masks, which would flatter every codec.
        weights = {key: x for key, x in weights.items() if not key.endswith(".attn.bias")}
        libraries = {"blosc": _codec("blosc"), "ZipNN": _zipnn, "zstd": _codec("zstd")}
        contest = Contest(libraries, weights, place)
        show(f"{name}: save", contest.run(contest.save, 3))
        loads = show(f"{name}: load", contest.run(contest.warm_load, options.runs))
        total = sum(value.nbytes for value in weights.values())
        sizes = {x: stored_bytes(place / str(n)) / total for n, x in enumerate(libraries)}
        print("  sizes:", *(f"{library} {size:.3f}" for library, size in sizes.items()))
        yield f"{name}, size with blosc", sizes["blosc"], target
        yield f"{name}, load, of ZipNN", loads["blosc"] / loads["ZipNN"], 1.5


def _codec(name: str) -> object:
    return lambda folder, weights: (
        lambda: tk.save(folder / "w", weights, compression=name),
        lambda: tk.load(folder / "w"),
    )


def _zipnn(folder: Path, weights: peers.Weights) -> peers.Peer:
    """Compress tensor by tensor into one file, as ZipNN's plug-in for safetensors does."""
    from zipnn import ZipNN

    coders = {
        name: ZipNN(bytearray_dtype=name) for name in {v.dtype.name for v in weights.values()}
    }

    def save() -> None:
        with open(folder / "w", "wb") as file:
            for value in weights.values():
                data = bytearray(value.tobytes())  # It works in place.
                pickle.dump(bytes(coders[value.dtype.name].compress(data)), file)
        peers.sync(folder)

    def load() -> peers.Weights:
        with open(folder / "w", "rb") as file:
            found = (
                (k, v, coders[v.dtype.name].decompress(pickle.load(file)))
                for k, v in weights.items()
            )
            return {key: np.frombuffer(data, v.dtype).reshape(v.shape) for key, v, data in found}

    return save, load

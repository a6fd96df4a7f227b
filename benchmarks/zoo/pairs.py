"""What a pair of the zoo is, and how it is proved and written to disk.

A pair is one architecture in two libraries' classes. Its function builds both, gives the old model
random weights, and fills the new one with code of its own that never calls tensorkeep. Equal
outputs prove that this filling is the right answer.
"""

import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

PAIRS = {}


@dataclass
class Pair:
    #: Each is a torch module, a Keras 2 or 3 model, or a Flax dict of variables.
    old: object
    new: object
    #: Run each model on the same input, and return one array in the same layout.
    run_old: Callable
    run_new: Callable
    #: Regular expressions for the keys of `new` that the files cannot decide.
    undecidable: tuple = ()
    #: Regular expressions for the keys of `new` that have no source, such as a new head's.
    fresh: tuple = ()
    #: JSON files to put beside each checkpoint, by name.
    beside_old: dict = field(default_factory=dict)
    beside_new: dict = field(default_factory=dict)


def pair(function):
    PAIRS[function.__name__.replace("_", "-")] = function
    return function


def library_of(model):
    if isinstance(model, dict):
        return "flax"
    modules = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    return next(name for name in ("tf_keras", "keras", "torch") if name in modules)


def _random(name, shape, seed):
    """Vectors are positive, as variances must be, and kernels keep activations near 1."""
    random = np.random.default_rng([seed, zlib.crc32(name.encode())])
    if len(shape) < 2:
        low, high = (-0.3, 0.3) if any(w in name for w in ("bias", "beta", "mean")) else (0.7, 1.3)
        return random.uniform(low, high, shape).astype("float32")
    inputs = np.prod(shape) / max(shape[0], shape[-1])
    return random.normal(0, max(inputs, 4) ** -0.5, shape).astype("float32")


def randomised(model, seed=0):
    """Give every weight and running statistic its own random values, and return the model."""
    library = library_of(model)
    if library == "flax":
        import jax

        return jax.tree_util.tree_map_with_path(
            lambda path, leaf: _random(jax.tree_util.keystr(path), leaf.shape, seed), model
        )
    if library == "torch":
        import torch

        running = [each for each in model.named_buffers() if "running_" in each[0]]
        for name, tensor in (*model.named_parameters(), *running):
            tensor.data.copy_(torch.from_numpy(_random(name, tuple(tensor.shape), seed)))
        return model.eval()
    for number, weight in enumerate(model.weights):
        if "float" in str(weight.dtype):
            weight.assign(_random(f"{number}/{weight.name}", tuple(weight.shape), seed))
    return model


def _save(model, stem):
    """Write the model as its library does, a torch model in both ways. Return the endings."""
    library = library_of(model)
    stem.parent.mkdir(parents=True, exist_ok=True)
    if library == "torch":
        import safetensors.torch
        import torch

        state = model.state_dict()
        torch.save(state, f"{stem}.pt")
        first = {}  # As save_pretrained does, this stores a tied weight under its first key.
        for key, tensor in state.items():
            first.setdefault((tensor.data_ptr(), tensor.shape), key)
        tensors = {key: state[key].contiguous().clone() for key in first.values()}
        safetensors.torch.save_file(tensors, f"{stem}.safetensors", {"format": "pt"})
        return [".pt", ".safetensors"]
    if library == "flax":
        import orbax.checkpoint as ocp

        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(Path(f"{stem}.orbax").absolute(), model)
        return [".orbax"]
    ending = ".h5" if library == "tf_keras" else ".weights.h5"
    model.save_weights(f"{stem}{ending}")
    return [ending]


def array(output):
    return np.asarray(output.detach() if hasattr(output, "detach") else output)


def write(name, folder):
    """Prove a pair, and write its source, its answer and a template with other values."""
    built = PAIRS[name]()
    old, new = array(built.run_old()), array(built.run_new())
    error = float(np.abs(old - new).max() / np.abs(old).max())
    assert old.shape == new.shape, (name, old.shape, new.shape)
    assert error < 1e-4, (name, error)
    sources = _save(built.old, folder / "source/model")
    _save(built.new, folder / "answer/model")
    templates = _save(randomised(built.new, seed=99), folder / "template/model")
    for side, files in (("source", built.beside_old), ("template", built.beside_new)):
        for file, content in files.items():
            (folder / side / file).write_text(json.dumps(content))
    case = {"sources": sources, "templates": templates, "error": error}
    case |= {"undecidable": built.undecidable, "fresh": built.fresh}
    (folder / "case.json").write_text(json.dumps(case))

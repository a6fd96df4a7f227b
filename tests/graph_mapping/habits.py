"""Write one model down as each framework, and the people who use it, would."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from tensorkeep import TensorInfo
from tensorkeep.formats import Index, Origin
from tensorkeep.formats.memory import MemoryReader
from tensorkeep.saver.mapping import plan_mapping

ROLES = {
    "dense": ("kernel", "bias"),
    "conv": ("kernel", "bias"),
    "batch": ("gamma", "beta", "moving_mean", "moving_variance"),
    "norm": ("gamma", "beta"),
    "embedding": ("embeddings",),
}
KERAS = {"conv": "conv2d", "batch": "batch_normalization", "norm": "layer_normalization"}
FLAX = {"dense": "Dense", "conv": "Conv", "batch": "BatchNorm", "norm": "LayerNorm"}
SHORT = {"dense": "fc", "conv": "conv", "batch": "bn", "norm": "ln", "embedding": "emb"}
IN_TORCH = {"beta": "bias", "bias": "bias", "moving_mean": "running_mean"}
IN_FLAX = {
    "embeddings": "embedding",
    "gamma": "scale",
    "beta": "bias",
    "moving_mean": "mean",
    "moving_variance": "var",
}


@dataclass
class Layer:
    kind: str
    shape: tuple
    name: str = ""

    def __post_init__(self):
        self.values = {}

    def fill(self, random):
        for role in ROLES[self.kind]:
            shape = self.shape if role in ("kernel", "embeddings") else self.shape[-1:]
            self.values[role] = random.normal(size=shape).astype("float32")
        return self


def reader(arrays, **origin):
    arrays = {key: np.asarray(value) for key, value in arrays.items()}
    tensors = {key: TensorInfo(value.dtype.name, value.shape) for key, value in arrays.items()}
    return MemoryReader(Index(tensors, origin=Origin(**origin)), {}, arrays)


def counted(layers, spell):
    counts = Counter()
    for layer in layers:
        yield spell(layer.kind, counts[layer.kind])
        counts[layer.kind] += 1


def automatic(layers, start=0):
    return counted(layers, lambda k, n: KERAS.get(k, k) + f"_{n + start}" * bool(n + start))


def names_of(layers, habit):
    if habit == "own":
        return [layer.name for layer in layers]
    if habit == "numbered":
        return list(counted(layers, lambda kind, n: f"{SHORT[kind]}{n + 1}"))
    if habit == "listed":
        return [f"body/{2 * n}" for n in range(len(layers))]
    if habit == "flax":
        return list(counted(layers, lambda kind, n: f"{FLAX.get(kind, 'Embed')}_{n}"))
    return list(automatic(layers, {"automatic": 0, "shifted": 1, "later": 9}[habit]))


def written(layers, framework, habit):
    """Return a reader. Only Keras 2 and torch keep the order; the others' keys are sorted."""
    arrays, layer_names = {}, {}
    for layer, name, group in zip(layers, names_of(layers, habit), automatic(layers), strict=True):
        for number, (role, value) in enumerate(layer.values.items()):
            if framework in ("torch", "safetensors"):
                leaf = "running_var" if role == "moving_variance" else IN_TORCH.get(role, "weight")
                key = f"{name.replace('/', '.')}.{leaf}"
                if role == "kernel":
                    value = value.T if value.ndim == 2 else value.transpose(3, 2, 0, 1)
            elif framework == "keras3":
                key, layer_names[f"layers/{group}"] = (
                    f"layers/{group}/vars/{number}",
                    name.replace("/", "_"),
                )
            elif framework == "keras2":
                flat = name.replace("/", "_")
                key = f"{flat}/{flat}/{role}:0"
                layer_names[key] = flat
            elif framework == "flax":
                collection = "batch_stats" if "moving" in role else "params"
                key = f"{collection}/{name}/{IN_FLAX.get(role, role)}"
            else:
                key = f"tower_0/{name}/{role}"
            arrays[key] = value
    order = tuple(arrays) if framework in ("torch", "keras2") else ()
    known = {"tf1": "tensorflow", "flax": "jax", "safetensors": None, "torch": "torch"}
    origin = {"framework": known.get(framework, "keras"), "layer_names": layer_names}
    return reader(arrays if order else dict(sorted(arrays.items())), order=order, **origin)


def outcome(source, answer, **options):
    """Map onto the keys of `answer`, see that no value is wrong, and return the report."""
    mapped = plan_mapping(source, answer, **options)
    for key, match in mapped.report.matches.items():
        assert np.array_equal(mapped.reader.read(key), answer.read(key)), (key, match)
    return mapped.report

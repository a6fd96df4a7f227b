"""Lay out Keras models under the keys and attributes of the HDF5 file that Keras would write."""

from __future__ import annotations

import json
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from tensorkeep import dtypes
from tensorkeep.dtypes import Array
from tensorkeep.runtime.frameworks import arrays, cuda, jax, tensorflow
from tensorkeep.saveable import Piece, Saveable
from tensorkeep.tensors import TensorInfo
from tensorkeep.text import natural_order

#: The groups of a whole-model file of Keras 2.
_WEIGHTS, _OPTIMIZER = "model_weights", "optimizer_weights/"


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    """A Keras model as its own HDF5 file would hold it."""

    saveables: dict[str, Saveable] = field(default_factory=dict)
    #: The attributes of each group, by path.
    attributes: dict[str, Mapping[str, str | list[str]]] = field(default_factory=dict)
    #: The architecture as JSON, if the model can describe itself.
    config: str = ""
    #: For the keys that are not the model's weights: "optimizer" or "metric".
    extras: dict[str, str] = field(default_factory=dict)
    #: For each optimizer's group, the identities of the variables that its slots are listed for.
    trained: dict[str, list[Hashable]] = field(default_factory=dict)
    #: For each layer's group, the states of its seed generators, which Keras's files leave out.
    seeds: dict[str, list[Any]] = field(default_factory=dict)
    #: Each is called after a restore, with the keys that it changed.
    hooks: list[Callable[[Set[str]], None]] = field(default_factory=list)


def is_version_3(node: object) -> bool:
    return arrays.is_instance(node, "keras.src.saving.keras_saveable", "KerasSaveable")


def is_version_2(node: object) -> bool:
    return not is_version_3(node) and any(
        arrays.is_instance(node, package, "Model") for package in ("tf_keras", "keras")
    )


def saveable_of(variable: Any) -> Saveable | None:
    if not arrays.is_instance(variable, "keras", "Variable"):
        return None
    jax.saveable_of(value := variable.value)  # This refuses an array that several processes hold.
    on_cuda = arrays.is_torch(value) and value.is_cuda
    info = TensorInfo(variable.dtype, tuple(map(int, variable.shape)))

    def read() -> Array:
        values = arrays.from_torch(variable.value) if on_cuda else variable.numpy()
        return np.asarray(values, info.numpy_dtype)

    wait = partial(cuda.wait, value) if on_cuda else None
    piece = Piece(read, variable.assign, copies=bool(info.itemsize), wait=wait)
    return Saveable.whole(info, piece, identity=id(variable), framework="keras")


def seed_of(generator: Any) -> Saveable:
    """Return the state of a `SeedGenerator`, which says nothing of whose model it is beside."""
    saveable = saveable_of(generator.state)
    assert saveable
    return replace(saveable, framework=None)


def _config_of(model: Any) -> str:
    """Return the architecture as JSON, or nothing: a custom layer need not describe itself."""
    with suppress(Exception):
        return str(model.to_json())
    return ""


def layout_3(model: Any) -> Layout:
    """Lay out a Keras 3 model or optimizer."""
    keras, layout = sys.modules["keras"], Layout(config=_config_of(model))
    for path, each in _walk(model, (), set()):
        if not hasattr(each, "save_own_variables"):
            continue
        group = "/".join((*path, "vars"))
        if isinstance(getattr(each, "name", None), str):
            layout.attributes[group] = {"name": each.name}
        if generators := getattr(each, "_seed_generators", None):
            layout.seeds[group] = [generator.state for generator in generators]
        store: dict[str, Any] = {}
        if isinstance(each, keras.Optimizer):  # Its own method would copy every slot at once.
            store = {str(number): variable for number, variable in enumerate(each.variables)}
            layout.trained[group] = list(map(id, each._trainable_variables))
        else:
            each.save_own_variables(store)
        keys = _add_store(layout, group, each, store)
        if each is not model and isinstance(each, keras.Optimizer | keras.Metric):
            kind = "metric" if isinstance(each, keras.Metric) else "optimizer"
            layout.extras.update(dict.fromkeys(keys, kind))
    return layout


def _walk(node: Any, path: tuple[str, ...], seen: set[int]) -> Iterator[tuple[Any, Any]]:
    """Walk as Keras does: by attribute, and in containers by class name and count."""
    if id(node) in seen:
        return
    seen.add(id(node))
    if is_version_3(node):
        yield path, node
        children = list(sys.modules["keras.src.saving.saving_lib"]._walk_saveable(node))
    else:
        children, counts = [], Counter[str]()
        for child in filter(_is_walked, node.values() if isinstance(node, dict) else node):
            name = _snake_case(child) if is_version_3(child) else "container"
            children.append((f"{name}_{counts[name]}" if counts[name] else name, child))
            counts[name] += 1
    for name, child in children:
        if _is_walked(child):
            yield from _walk(child, (*path, name), seen)
    if not is_version_3(node):
        seen.remove(id(node))  # A property's list is short-lived, so its id may come again.


def _is_walked(node: object) -> bool:
    return isinstance(node, list | dict | tuple) or is_version_3(node)


def _snake_case(layer: object) -> str:
    name = re.sub("(.)([A-Z][a-z]+)", r"\1_\2", re.sub(r"\W+", "", type(layer).__name__))
    return re.sub("([a-z])([A-Z])", r"\1_\2", name).lower()


def _add_store(layout: Layout, group: str, layer: Any, store: dict[str, Any]) -> list[str]:
    """Add what a layer saves, which may not be its variables: a kernel may have LoRA merged in."""
    taken: dict[str, Array] = {}

    def computed(name: str) -> Saveable:
        values = np.asarray(sys.modules["keras"].ops.convert_to_numpy(store[name]))
        info = TensorInfo(str(dtypes.dtype_name(values.dtype)), values.shape)
        values = dtypes.as_strings(values) if info.dtype == dtypes.STRING else values
        return Saveable.whole(info, Piece(lambda: values, lambda new: taken.update({name: new})))

    variables = {name: saveable_of(value) for name, value in store.items()}
    saveables = {name: saveable or computed(name) for name, saveable in variables.items()}
    keys = [f"{group}/{name}" for name in saveables]
    layout.saveables.update(zip(keys, saveables.values(), strict=True))

    def load(changed: Set[str]) -> None:
        if not changed.isdisjoint(keys):
            now = {
                n: p.read()
                for n, s in saveables.items()
                if n not in taken
                for p in s.pieces.values()
            }
            layer.load_own_variables(now | taken)

    if not all(variables.values()) or not layer.load_own_variables.__module__.startswith("keras."):
        layout.hooks.append(load)
    return keys


def layout_2(model: Any, *, whole: bool | None, rename: Callable[[str], str] = str) -> Layout:
    """Lay out a Keras 2 model: if `whole`, as `model.save` does, by default if it has slots."""
    package = sys.modules["tf_keras" if arrays.is_instance(model, "tf_keras", "Model") else "keras"]
    state = getattr(model.optimizer, "variables", ())
    state = list(state() if callable(state) else state)
    if whole is None:
        whole = any(variable.shape.rank for variable in state)
    root, layout = f"{_WEIGHTS}/" if whole else "", Layout(config=_config_of(model))
    stamp = {"backend": "tensorflow", "keras_version": str(package.__version__)}

    def add(group: str, weights: Sequence[Any]) -> list[str]:
        names: dict[str, None] = {}
        for weight in weights:
            if not tensorflow.is_variable(weight) or not (
                saveable := tensorflow.saveable_of(weight)
            ):
                raise ValueError(f"{group!r} has state that is not in variables. Use Keras for it")
            name = rename(weight.name)
            name = f"{name}_{len(names)}" if name in names else name  # Keras reads by position.
            names[name], layout.saveables[f"{group}/{name}"] = None, saveable
        layout.attributes[group] = {"weight_names": list(names)}
        return [f"{group}/{name}" for name in names]

    layers = [rename(layer.name) for layer in model.layers]
    layout.attributes[root.rstrip("/")] = {"layer_names": layers, **stamp}
    for name, layer in zip(layers, model.layers, strict=True):
        add(root + name, layer.trainable_weights + layer.non_trainable_weights)
    add(f"{root}top_level_model_weights", model._trainable_weights + model._non_trainable_weights)
    if whole:
        layout.attributes[""] = stamp | _descriptions(package, model)
        if state:
            layout.extras.update(dict.fromkeys(add(_OPTIMIZER.rstrip("/"), state), "optimizer"))
    return layout


def _descriptions(package: Any, model: Any) -> dict[str, str]:
    """Return what `load_model` needs besides the weights, if the model can describe itself."""
    legacy = f"{package.__name__}.src.saving.legacy"
    with suppress(Exception):
        found = sys.modules[f"{legacy}.saving_utils"].model_metadata(model, True)
        default = sys.modules[f"{legacy}.saved_model.json_utils"].get_json_type
        return {k: json.dumps(v, default=default) for k, v in found.items() if isinstance(v, dict)}
    return {}


def layout_2_like(model: Any, stored: Sequence[str], *, with_optimizer: bool) -> Layout:
    """Return the layout with the `stored` keys, if they differ from its own only by chance.

    Keras itself goes by position, so a name is replaced only where the positions agree as well.
    """
    whole = with_optimizer or any(key.startswith(f"{_WEIGHTS}/") for key in stored)
    layout = layout_2(model, whole=whole)
    ours = [key for key in layout.saveables if key not in layout.extras]
    theirs = [key for key in stored if not key.startswith(_OPTIMIZER)]
    rename = _renumbering(model, ours, theirs)
    if ours != theirs and list(map(rename, ours)) == theirs:
        layout = replace(layout_2(model, whole=whole, rename=rename), config="")

    # A slot's name begins with whichever scopes were open when it was made.
    theirs = [key for key in stored if key.startswith(_OPTIMIZER)]
    pairs = list(zip(layout.extras, theirs, strict=False))
    if len(theirs) == len(layout.extras) and all(_same_but_for_scope(*pair) for pair in pairs):
        saveables = [layout.saveables.pop(key) for key in layout.extras]
        layout.saveables.update(zip(theirs, saveables, strict=True))
        if theirs:
            names = [key.removeprefix(_OPTIMIZER) for key in theirs]
            layout.attributes[_OPTIMIZER.rstrip("/")] = {"weight_names": names}
        return replace(layout, extras=dict.fromkeys(theirs, "optimizer"))
    return layout


def _same_but_for_scope(*keys: str) -> bool:
    short, long = sorted((key.removeprefix(_OPTIMIZER) for key in keys), key=len)
    return f"/{long}".endswith(f"/{short}")


def _renumbering(model: Any, own: Iterable[str], stored: Iterable[str]) -> Callable[[str], str]:
    """Return how to give names the automatic numbers that the `stored` keys have.

    Keras 2 counts on from one model to the next, so the same code makes `dense_2` and `dense_3`
    where it made `dense` and `dense_1`. A class's layers are paired in the order of their making.
    """
    classes = {_snake_case(layer) for layer in model._flatten_layers()} | {"model"}
    classes |= {f"{way}_{name}" for name in classes for way in ("forward", "backward")}

    def numbered(keys: Iterable[str]) -> dict[str, list[str]]:
        found = defaultdict(list)
        for part in sorted({part for key in keys for part in key.split("/")}, key=natural_order):
            if (stem := re.sub(r"_\d+\Z", "", part)) in classes:
                found[stem].append(part)
        return found

    theirs, names = numbered(stored), dict[str, str]()
    for stem, ours in numbered(own).items():
        if len(ours) == len(theirs[stem]):
            names.update(zip(ours, theirs[stem], strict=True))
    return lambda name: "/".join(names.get(part, part) for part in name.split("/"))

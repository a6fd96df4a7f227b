"""Keras models, under the keys and attributes of the HDF5 file that each version would write."""

from __future__ import annotations

import json
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from tensorkeep import dtypes
from tensorkeep.dtypes import Array
from tensorkeep.runtime.frameworks import arrays, jax, tensorflow
from tensorkeep.runtime.frameworks.cells import Cell, Layout
from tensorkeep.tensors import TensorInfo
from tensorkeep.text import natural_order

#: The groups of a whole-model file of Keras 2.
_WEIGHTS, _OPTIMIZER = "model_weights", "optimizer_weights/"


def is_version_3(node: object) -> bool:
    return arrays.is_instance(node, "keras.src.saving.keras_saveable", "KerasSaveable")


def is_version_2(node: object) -> bool:
    return not is_version_3(node) and any(
        arrays.is_instance(node, package, "Model") for package in ("tf_keras", "keras")
    )


def cell_of(variable: Any) -> Cell | None:
    if not arrays.is_instance(variable, "keras", "Variable"):
        return None
    jax.cell_of(variable.value)  # This refuses an array that several processes hold.
    info = TensorInfo(variable.dtype, tuple(map(int, variable.shape)))
    return Cell(
        info=info,
        read=lambda: np.asarray(variable.numpy(), info.numpy_dtype),
        store=variable.assign,
        identity=id(variable),
        copies=True,
        framework="keras",
    )


def require_built(model: Any) -> None:
    if hasattr(model, "compile") and not model.built and not model.weights:
        raise ValueError("this model has no weights yet. Build it, or call it once")


def build_optimizer(model: Any) -> None:
    """Give a compiled model's optimizer its slots, as the first step of training would."""
    optimizer: Any = getattr(model, "optimizer", None)
    if is_version_3(optimizer):
        if not optimizer.built:
            optimizer.build(model.trainable_variables)
    elif tensorflow.is_trackable(optimizer):
        build = getattr(optimizer, "_create_all_weights", None) or optimizer.build
        with sys.modules["tensorflow"].name_scope(type(optimizer).__name__):
            build(model.trainable_variables)


def _config_of(model: Any) -> str:
    """Return the architecture as JSON, or nothing: a custom layer need not describe itself."""
    with suppress(Exception):
        return str(model.to_json())
    return ""


def finalize(model: Any) -> None:
    """Let layers such as Normalization work out again what they derive from their weights."""
    for layer in getattr(model, "_flatten_layers", tuple)():
        if hasattr(layer, "finalize_state") and layer.built:
            layer.finalize_state()


def layout_3(model: Any) -> Layout:
    keras, layout = sys.modules["keras"], Layout(config=_config_of(model))
    for path, each in _saveables(model, (), set()):
        if not hasattr(each, "save_own_variables"):
            continue
        group = "/".join((*path, "vars"))
        if isinstance(getattr(each, "name", None), str):
            layout.attributes[group] = {"name": each.name}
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


def _saveables(node: Any, path: tuple[str, ...], seen: set[int]) -> Iterator[tuple[Any, Any]]:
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
            yield from _saveables(child, (*path, name), seen)
    if not is_version_3(node):
        seen.remove(id(node))  # A property's list is short-lived, so its id may come again.


def _is_walked(node: object) -> bool:
    return isinstance(node, list | dict | tuple) or is_version_3(node)


def _snake_case(layer: object) -> str:
    name = re.sub("(.)([A-Z][a-z]+)", r"\1_\2", re.sub(r"\W+", "", type(layer).__name__))
    return re.sub("([a-z])([A-Z])", r"\1_\2", name).lower()


def _add_store(layout: Layout, group: str, layer: Any, store: dict[str, Any]) -> list[str]:
    """A layer may save values that are not its variables, such as a kernel with LoRA merged in."""
    taken: dict[str, Array] = {}

    def computed(name: str) -> Cell:
        values = np.asarray(sys.modules["keras"].ops.convert_to_numpy(store[name]))
        info = TensorInfo(str(dtypes.dtype_name(values.dtype)), values.shape)
        values = dtypes.as_strings(values) if info.dtype == dtypes.STRING else values
        return Cell(info=info, read=lambda: values, store=lambda new: taken.update({name: new}))

    variables = {name: cell_of(value) for name, value in store.items()}
    cells = {name: cell or computed(name) for name, cell in variables.items()}
    keys = [f"{group}/{name}" for name in cells]
    layout.cells.update(zip(keys, cells.values(), strict=True))

    def load(changed: Set[str]) -> None:
        if not changed.isdisjoint(keys):
            now = {n: c.read() for n, c in cells.items() if callable(c.read) and n not in taken}
            layer.load_own_variables(now | taken)

    if not all(variables.values()) or not layer.load_own_variables.__module__.startswith("keras."):
        layout.hooks.append(load)
    return keys


def layout_2(model: Any, *, whole: bool | None, rename: Callable[[str], str] = str) -> Layout:
    """`whole` is the layout of `model.save`, and by default is used if there is optimizer state."""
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
            if not tensorflow.is_variable(weight) or not (cell := tensorflow.cell_of(weight)):
                raise ValueError(f"{group!r} has state that is not in variables. Use Keras for it")
            name = rename(weight.name)
            name = f"{name}_{len(names)}" if name in names else name  # Keras reads by position.
            names[name], layout.cells[f"{group}/{name}"] = None, cell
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


def set_learning_rate(model: Any, training_config: str) -> None:
    """Keras 2 keeps the rate in a file's description of the training, not among its tensors."""
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        rate = json.loads(training_config)["optimizer_config"]["config"]["learning_rate"]
        own = model.optimizer.get_config()["learning_rate"]
        if type(rate) is float and not isinstance(own, dict):  # A dict is a schedule.
            model.optimizer.learning_rate = rate


def layout_2_like(model: Any, stored: Sequence[str], *, with_optimizer: bool) -> Layout:
    """Return the layout with the `stored` keys, if they differ from its own only by chance.

    Keras itself goes by position, so a name is replaced only where the positions agree as well.
    """
    whole = with_optimizer or any(key.startswith(f"{_WEIGHTS}/") for key in stored)
    layout = layout_2(model, whole=whole)
    ours = [key for key in layout.cells if key not in layout.extras]
    theirs = [key for key in stored if not key.startswith(_OPTIMIZER)]
    rename = _renumbering(model, ours, theirs)
    if ours != theirs and list(map(rename, ours)) == theirs:
        layout = replace(layout_2(model, whole=whole, rename=rename), config="")

    # A slot's name begins with whichever scopes were open when it was made.
    theirs = [key for key in stored if key.startswith(_OPTIMIZER)]
    pairs = list(zip(layout.extras, theirs, strict=False))
    if len(theirs) == len(layout.extras) and all(_same_but_for_scope(*pair) for pair in pairs):
        cells = [layout.cells.pop(key) for key in layout.extras]
        layout.cells.update(zip(theirs, cells, strict=True))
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

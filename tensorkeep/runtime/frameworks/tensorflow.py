"""TensorFlow's variables and tensors, and the edges and slots of its trackable objects."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from tensorkeep import dtypes
from tensorkeep.dtypes import Array
from tensorkeep.runtime.frameworks.arrays import is_instance
from tensorkeep.runtime.frameworks.cells import Cell
from tensorkeep.tensors import TensorInfo


def is_trackable(node: object) -> bool:
    return is_instance(node, "tensorflow.python.trackable.base", "Trackable")


def is_variable(node: object) -> bool:
    return is_instance(node, "tensorflow", "Variable")


def cell_of(leaf: Any) -> Cell | None:
    if not is_variable(leaf) and not is_instance(leaf, "tensorflow", "Tensor"):
        return None
    tf = sys.modules["tensorflow"]
    if not tf.executing_eagerly():
        raise ValueError("TensorFlow is building a graph. Save and restore eagerly")
    name = leaf.dtype.name
    held = dtypes.QUANTIZED.get(name, name)
    if held not in dtypes.ITEM_SIZES and held != dtypes.STRING:
        raise ValueError(f"its dtype is {name}. Use tf.train.Checkpoint")
    shape = leaf.shape if leaf.shape.is_fully_defined() else tf.shape(leaf).numpy()
    info = TensorInfo(held, tuple(map(int, shape)), name if held != name else None)

    def read() -> Array:
        values = leaf.numpy()
        return np.array(values, object) if held == dtypes.STRING else _held_as(values, info)

    def tensor(values: Array) -> Any:
        with tf.device(leaf.device or None):
            return tf.identity(tf.constant(values, leaf.dtype))

    if not is_variable(leaf):
        store = "a tf.Tensor cannot change. Use tensorkeep.load(path, like=tree)"
        return Cell(
            info=info, read=read, store=store, make=tensor, copies=True, framework="tensorflow"
        )
    return Cell(
        info=info,
        read=read,
        store=lambda values: leaf.assign(tensor(values)),
        identity=id(leaf),
        copies=True,
        framework="tensorflow",
    )


def _held_as(values: Any, info: TensorInfo) -> Array:
    return np.asarray(values).view(info.numpy_dtype)


def name_of(variable: Any) -> str:
    return str(getattr(variable, "_shared_name", variable.name)).removesuffix(":0")


def edges_of(holder: Any) -> dict[str, object]:
    tf = sys.modules["tensorflow"]
    saveables = sys.modules["tensorflow.python.training.saving.saveable_object_util"]
    if saveables.saveable_objects_from_trackable(holder):
        raise ValueError(
            f"it holds a {type(holder).__name__}, whose state is not in variables. Leave that out, "
            "or use tf.train.Checkpoint"
        )
    if isinstance(holder, tf.train.Checkpoint):
        view = holder._saver._graph_view  # Only this knows the edges of a `root`.
        return {edge.name: edge.ref for edge in view.list_children(view.root)}
    return dict(tf.train.TrackableView.children(holder))


def slots_of(holder: Any, variables: Iterable[object]) -> Iterator[tuple[object, str, object]]:
    """Give the variable, the name and the value of each slot that `holder` has for `variables`."""
    if "get_slot_names" in dir(holder):
        for name in holder.get_slot_names():
            for variable in filter(is_variable, variables):
                with suppress(KeyError, AttributeError):
                    if (slot := holder.get_slot(variable, name)) is not None:
                        yield variable, name, slot

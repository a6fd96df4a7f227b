"""TensorFlow's variables and tensors, and the edges and slots of its trackable objects."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkeep import dtypes
from tensorkeep.dtypes import Array
from tensorkeep.runtime.frameworks.adapter import Adapter
from tensorkeep.runtime.frameworks.arrays import is_instance
from tensorkeep.saveable import Piece, Saveable
from tensorkeep.tensors import TensorInfo

if TYPE_CHECKING:
    from tensorkeep.runtime.tracing.runner import Forward, Runner


def is_trackable(node: object) -> bool:
    return is_instance(node, "tensorflow.python.trackable.base", "Trackable")


def is_variable(node: object) -> bool:
    return is_instance(node, "tensorflow", "Variable")


def saveable_of(leaf: Any) -> Saveable | None:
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

    piece = Piece(read, lambda values: leaf.assign(tensor(values)), copies=bool(info.itemsize))
    if is_variable(leaf):
        return Saveable.whole(info, piece, identity=id(leaf), framework="tensorflow")
    refusal = "a tf.Tensor cannot change. Use tensorkeep.load(path, like=tree)"
    return Saveable.whole(info, piece, make=tensor, cannot_assign=refusal, framework="tensorflow")


def _held_as(values: Any, info: TensorInfo) -> Array:
    return np.asarray(values).view(info.numpy_dtype)


class TensorFlowAdapter(Adapter):
    def saveable(self, leaf: Any) -> Saveable | None:
        return saveable_of(leaf)

    def variable(self, leaf: Any) -> Saveable | None:
        return saveable_of(leaf) if is_variable(leaf) else None

    def runner(self, model: Any, forward: Forward | None) -> Runner | None:
        from tensorkeep.runtime.frameworks.tensorflow_runner import TensorFlowRunner

        is_model = is_trackable(model) and not is_variable(model) and (forward or callable(model))
        return TensorFlowRunner(model, forward) if is_model else None

    def is_object(self, node: Any) -> bool:
        return is_trackable(node)

    def edges(self, holder: Any) -> dict[str, object]:
        tf = sys.modules["tensorflow"]
        saveables = sys.modules["tensorflow.python.training.saving.saveable_object_util"]
        if saveables.saveable_objects_from_trackable(holder):
            raise ValueError(
                f"it holds a {type(holder).__name__}, whose state is not in variables. Leave "
                "that out, or use tf.train.Checkpoint"
            )
        if isinstance(holder, tf.train.Checkpoint):
            view = holder._saver._graph_view  # Only this knows the edges of a `root`.
            return {edge.name: edge.ref for edge in view.list_children(view.root)}
        return dict(tf.train.TrackableView.children(holder))

    def slots(self, holder: Any, others: list[Any]) -> Iterator[tuple[object, str, object]]:
        if "get_slot_names" in dir(holder):
            for name in holder.get_slot_names():
                for variable in filter(is_variable, others):
                    with suppress(KeyError, AttributeError):
                        if (slot := holder.get_slot(variable, name)) is not None:
                            yield variable, name, slot

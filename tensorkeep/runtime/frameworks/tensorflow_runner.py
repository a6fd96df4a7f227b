"""Run TensorFlow's modules eagerly, and record their operations with a callback."""

from __future__ import annotations

import copy
import importlib
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

from tensorkeep.dtypes import Array
from tensorkeep.runtime.frameworks.arrays import is_instance
from tensorkeep.runtime.tracing.runner import Pass, Runner, Scope, TensorLibrary, scoped_calls
from tensorkeep.runtime.tracing.tape import Recorder

_is_variable = partial(is_instance, module="tensorflow", name="Variable")


def _internal(name: str) -> Any:
    return importlib.import_module(f"tensorflow.python.{name}")


class TensorFlowBackend(TensorLibrary):
    def dtype(self, tensor: Any) -> str:
        return str(tensor.dtype.name)

    def array(self, tensor: Any) -> Array:
        return np.asarray(tensor)

    def maker(self, like: Any) -> Callable[[Array], Any]:
        make: Callable[[Array], Any] = sys.modules["tensorflow"].constant
        return make

    @contextmanager
    def inference(self) -> Iterator[None]:
        tf, context = sys.modules["tensorflow"], _internal("eager.context").context()
        with ExitStack() as stack:
            if seeds := getattr(context, "_rng", None):  # It gives each operation its seed.
                stack.callback(setattr, context, "_rng", copy.deepcopy(seeds))
            stack.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
            tf.config.run_functions_eagerly(True)
            yield

    def record(
        self, recorder: Recorder, weights: Mapping[str, Any], run: Pass
    ) -> dict[str, tuple[int | None, Any]]:
        watcher, callbacks = (
            _CallbackWatcher(recorder, weights),
            _internal("framework.op_callbacks"),
        )

        def decline(*args: object) -> None:
            raise _internal("eager.core")._FallbackException

        # The fast path would read a variable without telling the callback.
        with mock.patch.object(_internal("pywrap_tfe"), "TFE_Py_FastPathExecute", decline):
            callbacks.add_op_callback(watcher)
            try:
                outputs = run(weights, recorder.layer)
            finally:
                callbacks.remove_op_callback(watcher)
        return {
            name: (watcher.input_of(each)[0] if hasattr(each, "_id") else None, each)
            for name, each in outputs.items()
        }


class _CallbackWatcher:
    """Reports each operation, with a weight's value in place of the handle of its variable."""

    def __init__(self, recorder: Recorder, weights: Mapping[str, Any]) -> None:
        self._recorder, self._is_busy = recorder, False
        self._values = {each.handle._id: each.read_value() for each in weights.values()}
        self._nodes: dict[int, int | None] = {
            each.handle._id: recorder.weight(key, each) for key, each in weights.items()
        }

    def input_of(self, tensor: Any) -> tuple[int | None, Any]:
        if tensor._id not in self._nodes:
            self._nodes[tensor._id] = self._recorder.outside(tensor)
        return self._nodes[tensor._id], self._values.get(tensor._id, tensor)

    def __call__(
        self,
        name: Any,
        inputs: Any,
        attrs: Any,
        outputs: Any,
        op_name: Any = None,
        graph: Any = None,
    ) -> None:
        if graph is not None or self._is_busy or not outputs:
            return
        name, self._is_busy = name.decode() if isinstance(name, bytes) else name, True
        try:
            run = partial(_run, name, attrs, len(outputs))
            nodes = self._recorder.operation(
                name, run, list(map(self.input_of, inputs)), outputs, attrs or ()
            )
        finally:
            self._is_busy = False
        self._nodes.update(zip((each._id for each in outputs), nodes, strict=True))


def _run(name: str, attrs: Any, count: int, tensors: Sequence[Any]) -> Sequence[Any]:
    if name == "ReadVariableOp":
        return tensors
    if name == "ResourceGather":
        return [sys.modules["tensorflow"].gather(*tensors, batch_dims=attrs[1])]
    context, execute = _internal("eager.context").context(), _internal("eager.execute")
    return list(execute.quick_execute(name, count, list(tensors), attrs, context))


def kept_values(variables: Iterable[Any]) -> ExitStack:
    """Return what puts back the variables that a pass changes. A read shares their memory."""

    def put_back(variable: Any, before: Any) -> None:
        if not np.array_equal(variable.read_value(), before):
            variable.assign(before)

    stack = ExitStack()
    for variable in (each for each in variables if _is_variable(each) and not each.trainable):
        stack.callback(put_back, variable, variable.read_value())
    return stack


class TensorFlowRunner(Runner):
    """Runs a tf.Module, or another trackable object that can be called."""

    backend = TensorFlowBackend()

    def _objects(self) -> Iterable[tuple[str, Any]]:
        """Give the path and the object of all that a checkpoint of the model would reach."""
        view = sys.modules["tensorflow"].train.TrackableView(self.model)
        objects, paths = view._descendants_with_paths()
        return [("/".join(edge.name for edge in paths[each]), each) for each in objects]

    def weights(self, keys: Mapping[Hashable, list[str]]) -> dict[str, Any]:
        found = ((keys.get(id(each)), each) for _, each in self._objects())
        return {key[0]: each if _is_variable(each) else each.value for key, each in found if key}

    def inference(self) -> AbstractContextManager[object]:
        return kept_values(each for _, each in self._objects())

    def call(
        self, args: Any, kwargs: Any, weights: Mapping[str, Any], scope: Scope | None = None
    ) -> Any:
        kinds = ("tensorflow", "Module"), ("keras", "Layer")
        layers = (p for p in self._objects() if any(is_instance(p[1], *kind) for kind in kinds))
        with scoped_calls(layers, scope):
            return self.forward(self.model, *args, **kwargs)

"""Run Keras models: those of Keras 2, and those of Keras 3 on any of its backends."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from tensorkeep.runtime.frameworks.jaxprs import JaxBackend
from tensorkeep.runtime.frameworks.keras_keys import is_version_3
from tensorkeep.runtime.frameworks.tensorflow_runner import TensorFlowBackend, kept_values
from tensorkeep.runtime.frameworks.torch_runner import TorchBackend
from tensorkeep.runtime.tracing.runner import Forward, Runner, Scope, TensorLibrary, scoped_calls

_BACKENDS: dict[str, TensorLibrary] = {
    "tensorflow": TensorFlowBackend(),
    "torch": TorchBackend(),
    "jax": JaxBackend(),
}


class KerasRunner(Runner):
    def __init__(self, model: Any, forward: Forward | None) -> None:
        super().__init__(model, forward or _predict)
        self._is_3 = is_version_3(model)
        name = sys.modules["keras"].backend.backend() if self._is_3 else "tensorflow"
        if name not in _BACKENDS:
            raise ValueError(f"Keras's {name} backend cannot be recorded. Use another backend")
        self.backend = _BACKENDS[name]
        self._variables: dict[str, Any] = {}

    def weights(self, keys: Mapping[Hashable, list[str]]) -> dict[str, Any]:
        self._variables = {keys[id(x)][0]: x for x in self.model.weights if id(x) in keys}
        return {key: x.value if self._is_3 else x for key, x in self._variables.items()}

    def inference(self) -> AbstractContextManager[object]:
        if not self._is_3:
            return kept_values(self.model.variables)
        stack, ops = ExitStack(), sys.modules["keras"].ops

        def put_back(variable: Any, before: Any) -> None:
            if (ops.convert_to_numpy(variable) != before).any():
                variable.assign(before)

        frozen = set(map(id, self.model.weights)) if not self.model.trainable else set()
        for each in self.model.non_trainable_variables:
            if id(each) not in frozen:
                stack.callback(put_back, each, ops.convert_to_numpy(each).copy())
        return stack

    def call(
        self, args: Any, kwargs: Any, weights: Mapping[str, Any], scope: Scope | None = None
    ) -> Any:
        layers = list(self._layers(self.model, ""))
        # Normalization copies its weights into constants, which a recording has to see it do.
        norms = [x for _, x in layers if type(x).__name__ == "Normalization" and x.built and scope]
        with ExitStack() as stack:
            for each in norms:
                stack.callback(vars(each).update, mean=each.mean, variance=each.variance)
            if scope and isinstance(self.backend, JaxBackend):
                tracers = [(self._variables[key], each) for key, each in weights.items()]
                stack.enter_context(sys.modules["keras"].StatelessScope(tracers))
            for each in norms:
                each.finalize_state()
            with scoped_calls(layers, scope):
                return self.forward(self.model, *args, **kwargs)

    def _layers(self, layer: Any, path: str) -> Iterator[tuple[str, Any]]:
        yield (path and self._is_3 and layer.path) or path, layer
        for each in layer._flatten_layers(include_self=False, recursive=False):
            yield from self._layers(each, f"{path}/{each.name}".lstrip("/"))


def _predict(model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a model in inference mode. Keywords that its `call` lacks are its inputs by name."""
    if not args and kwargs.keys().isdisjoint(inspect.signature(model.call).parameters):
        args, kwargs = (kwargs,), {}
    takes_mode = "training" in inspect.signature(model.call).parameters and len(args) < 2
    return model(*args, **{"training": False} | kwargs if takes_mode else kwargs)

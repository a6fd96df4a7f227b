"""Run Flax's models, Linen and NNX. Each pass runs on a copy, so their own state never changes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from typing import Any

from tensorkeep.runtime.frameworks.arrays import is_instance
from tensorkeep.runtime.frameworks.jaxprs import JaxBackend
from tensorkeep.runtime.frameworks.pytrees import Variables, name_of
from tensorkeep.runtime.tracing.runner import Forward, Runner, Scope, scoped_calls
from tensorkeep.tree import key_of


class _PytreeRunner(Runner):
    backend = JaxBackend()

    def weights(self, keys: Mapping[Hashable, list[str]]) -> dict[str, Any]:
        leaves, _ = sys.modules["jax"].tree_util.tree_flatten_with_path(self.model)
        return {_key(path): leaf for path, leaf in leaves if hasattr(leaf, "dtype")}

    def _copy(self, weights: Mapping[str, Any]) -> Any:
        tree_util = sys.modules["jax"].tree_util
        return tree_util.tree_map_with_path(lambda at, x: weights.get(_key(at), x), self.model)


def _key(path: Any) -> str:
    return key_of(tuple(map(name_of, path)))


class NnxRunner(_PytreeRunner):
    def call(
        self, args: Any, kwargs: Any, weights: Mapping[str, Any], scope: Scope | None = None
    ) -> Any:
        model = self._copy(weights)
        model.eval()
        found = sys.modules["flax.nnx"].iter_graph(model)
        layers = [(key_of(at), x) for at, x in found if is_instance(x, "flax.nnx", "Module")]
        with scoped_calls(layers, scope):
            return self.forward(model, *args, **kwargs)


class LinenRunner(_PytreeRunner):
    """Runs a function of a dict of variables, such as a Linen module's `apply`."""

    def __init__(self, variables: Mapping[str, Any], forward: Forward, bound: Any = None) -> None:
        super().__init__(variables, forward)
        if _is_mutable(variables):
            self.state = Variables(variables, bound)
        else:
            self.cannot_fill = "its variables are frozen. Give flax.core.unfreeze(variables)"

    @staticmethod
    def of_bound(module: Any, forward: Forward | None) -> LinenRunner:
        plain = module.clone(_deep_clone=True, _reset_names=True)

        def apply(variables: Any, /, *args: Any, **kwargs: Any) -> Any:
            return plain.apply(variables, *args, **kwargs, method=forward)

        return LinenRunner(module.variables, apply, module)

    def call(
        self, args: Any, kwargs: Any, weights: Mapping[str, Any], scope: Scope | None = None
    ) -> Any:
        def scoped(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            is_bound = context.module.scope is not None
            with scope("/".join(context.module.path)) if scope and is_bound else nullcontext():
                return method(*args, **kwargs)

        linen = sys.modules.get("flax.linen")
        with linen.intercept_methods(scoped) if linen and scope else nullcontext():
            return self.forward(self._copy(weights), *args, **kwargs)


def _is_mutable(node: Any) -> bool:
    if isinstance(node, dict):
        return all(map(_is_mutable, node.values()))
    return not isinstance(node, Mapping)

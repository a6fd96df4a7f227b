"""The arguments of a forward pass, and its results, as NumPy arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkeep import tree
from tensorkeep.dtypes import Array
from tensorkeep.errors import InvalidArgumentError
from tensorkeep.runtime.frameworks.registry import ADAPTERS
from tensorkeep.tree import Path, key_of


@dataclass(frozen=True, slots=True)
class Example:
    """Positional arguments and keywords, with a NumPy array for each tensor."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(example: object) -> Example:
        """Read a tuple of arguments, a dict of keywords, or else the one argument."""
        try:
            found = _mapped(example, lambda leaf: array_of(leaf) if is_tensor(leaf) else leaf)
        except ValueError as error:
            raise InvalidArgumentError(f"An array of the example is no use: {error}.") from error
        if isinstance(found, dict):
            return Example((), found)
        return Example(tuple(found) if isinstance(found, tuple) else (found,), {})

    @property
    def arrays(self) -> list[Array]:
        return [each for _, each in _leaves((self.args, self.kwargs), ())]

    def converted(self, change: Callable[[Array], Any]) -> Example:
        def changed(leaf: Any) -> Any:
            return change(leaf) if isinstance(leaf, np.ndarray) else leaf

        return Example(_mapped(self.args, changed), _mapped(self.kwargs, changed))


def is_tensor(leaf: object) -> bool:
    """Tell whether a leaf is an array of any framework. JAX's random keys do not count."""
    has_type = hasattr(leaf, "shape") and hasattr(leaf, "dtype") and not isinstance(leaf, type)
    return has_type and not str(getattr(leaf, "dtype", "")).startswith("key<")


def array_of(tensor: Any) -> Array:
    """Return a copy of any framework's tensor. Raises ValueError."""
    if not isinstance(tensor, np.ndarray | np.generic):
        for saveable in filter(None, (each.saveable(tensor) for each in ADAPTERS)):
            if saveable.cannot_read:
                raise ValueError(saveable.cannot_read)
            return np.array(next(iter(saveable.pieces.values())).read(), order="C")
    return np.array(tensor, order="C")


def _mapped(node: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(node, Mapping):
        return {name: _mapped(child, change) for name, child in node.items()}
    if tree.is_container(node):
        return tree.rebuild(node, [_mapped(child, change) for child in node])
    return change(node)


def tensors_in(result: object) -> dict[str, Any]:
    """Return the tensors of what a model gave, by their paths. A lone one has the path ""."""
    return {key_of(path): each for path, each in _leaves(result, ())}


def _leaves(node: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    if dataclasses.is_dataclass(node) and not isinstance(node, Mapping | type):
        node = {each.name: getattr(node, each.name) for each in dataclasses.fields(node)}
    if is_tensor(node):
        yield path, node
    elif isinstance(node, Mapping | list | tuple):
        for name, child in tree.children(node):
            yield from _leaves(child, (*path, name))

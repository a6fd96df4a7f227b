"""What an adapter provides so that its models can be run, and their forward passes recorded."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from inspect import getattr_static
from typing import Any
from unittest import mock

from tensorkeep.dtypes import Array
from tensorkeep.runtime.tracing.tape import Recorder

#: Given a layer's path, marks the operations of a block as that layer's.
Scope = Callable[[str], AbstractContextManager[object]]
#: Runs a model with these weights, by key, and gives its output tensors by name.
Pass = Callable[[Mapping[str, Any], Scope], Mapping[str, Any]]
#: Calls a model, which is its first argument.
Forward = Callable[..., Any]


class TensorLibrary(ABC):
    """The library that computes a model's operations: torch, TensorFlow or JAX."""

    @abstractmethod
    def dtype(self, tensor: Any) -> str: ...

    @abstractmethod
    def array(self, tensor: Any) -> Array: ...

    @abstractmethod
    def maker(self, like: Any) -> Callable[[Array], Any]:
        """Return what makes a tensor on the device of `like`, without keeping `like` alive."""

    @abstractmethod
    def record(
        self, recorder: Recorder, weights: Mapping[str, Any], run: Pass
    ) -> dict[str, tuple[int | None, Any]]:
        """Report each operation of `run`, and return the node and the tensor of each output."""

    def inference(self) -> AbstractContextManager[object]:
        """Compute without gradients, and put the library's random state back afterwards."""
        return nullcontext()

    def widened(self) -> TensorLibrary | None:
        """Return a backend that records half precision in float32, which shows smaller faults."""
        return None


class Runner(ABC):
    """Runs one model. `forward`, if there is one, is called in place of the model itself."""

    backend: TensorLibrary

    def __init__(self, model: Any, forward: Forward | None) -> None:
        self.model, self.forward = model, forward or (lambda model, /, *a, **k: model(*a, **k))
        #: What a save or a restore of the model's weights is given.
        self.state = model
        #: Why the weights cannot be changed, if they cannot.
        self.cannot_fill = ""

    @abstractmethod
    def weights(self, keys: Mapping[Hashable, list[str]]) -> dict[str, Any]:
        """Return the backend's tensors by key. `keys` has the keys of each saveable's identity."""

    @abstractmethod
    def call(
        self, args: Any, kwargs: Any, weights: Mapping[str, Any], scope: Scope | None = None
    ) -> Any:
        """Run the model once. `weights` are its own, or JAX's tracers in their place."""

    def inference(self) -> AbstractContextManager[object]:
        """Put the model in inference mode, and afterwards its mode and its state as they were."""
        return nullcontext()

    def owner(self, key: str) -> str:
        """Return the path of the layer that holds a weight, if its key shows that."""
        return ""


@contextmanager
def scoped_calls(layers: Iterable[tuple[str, Any]], scope: Scope | None) -> Iterator[None]:
    """Enter a layer's scope whenever it is called. Of a shared layer's paths, the first counts."""
    found = list(layers) if scope else []
    paths = {id(layer): path for path, layer in reversed(found)}

    def scoped(original: Any) -> Callable[..., Any]:
        def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            with scope(paths[id(self)]) if scope and id(self) in paths else nullcontext():
                return original.__get__(self, type(self))(*args, **kwargs)

        return __call__

    kinds = {type(layer) for _, layer in found if callable(layer)}
    with ExitStack() as stack:
        for kind, original in [(kind, getattr_static(kind, "__call__")) for kind in kinds]:
            stack.enter_context(mock.patch.object(kind, "__call__", scoped(original)))
        yield

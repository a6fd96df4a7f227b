"""A live model of any framework: its weights as a checkpoint, and its forward passes."""

from __future__ import annotations

import inspect
import random
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Set
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorkeep import dtypes
from tensorkeep.dtypes import Array
from tensorkeep.errors import CheckpointError, InvalidArgumentError, InvalidTypeError
from tensorkeep.formats import Index
from tensorkeep.formats.memory import MemoryReader
from tensorkeep.runtime.frameworks.registry import ADAPTERS
from tensorkeep.runtime.tracing.runner import Runner, Scope, TensorLibrary
from tensorkeep.runtime.tracing.tape import Recorder, Tape
from tensorkeep.saveable import wait_for
from tensorkeep.saver.porting.example import Example, array_of, tensors_in
from tensorkeep.saver.porting.outputs import Tolerance, compare_outputs
from tensorkeep.saver.state.tree_view import TreeView

#: A recording changes the settings of a framework, and the classes of its layers, while it lasts.
_RUNNING = threading.RLock()
_MODELS = (
    "Give a torch module, a Keras model, a tf.Module, an NNX module, a Linen module with its "
    "variables as (module, variables), a method of a model, or (model, function)"
)


@dataclass(frozen=True, slots=True)
class Recording:
    """What a model gave for an example, and the tape of how it did so."""

    outputs: dict[str, Array]
    tape: Tape


def runner_of(model: Any) -> Runner | None:
    """Return what runs a model, a method of one, or a pair of a model and a function."""
    forward = None
    if inspect.ismethod(model):
        model, forward = model.__self__, model.__func__
    elif isinstance(model, tuple) and len(model) == 2 and any(map(callable, model)):
        model, forward = model[:: -1 if isinstance(model[1], Mapping) else 1]
    return next(filter(None, (each.runner(model, forward) for each in ADAPTERS)), None)


class Model:
    """A model, which messages call by `name`. `on_pass` is called after each forward pass."""

    def __init__(
        self, model: object, name: str, example: Example, on_pass: Callable[[], object] = tuple
    ) -> None:
        self.name, self.example, self.on_pass = name, example, on_pass
        try:
            runner = runner_of(model)
        except ValueError as error:
            raise InvalidTypeError(f"{name}: {error}.") from error
        if runner is None:
            raise InvalidTypeError(
                f"{name} is no model, but of type {type(model).__name__}. {_MODELS}."
            )
        self.runner = runner
        #: Whether it has the keys of a TensorFlow checkpoint, as `save` gives a Keras 2 model.
        self.as_objects = False
        self.refresh()
        if any(each.prefers_objects for _, each in self._view.all_branches):
            self.as_objects = True
            self.refresh()
        #: How many of its weights' values have each floating-point dtype.
        self.dtypes = Counter[str]()
        for info in (each.info for each in self._view.saveables.values()):
            if dtypes.is_floating(info.dtype) and info.shape:
                self.dtypes[info.dtype] += info.size

    def refresh(self) -> None:
        """Look at its weights again, which a restore may have replaced."""
        view = self._view = TreeView(self.runner.state, self.name, as_objects=self.as_objects)
        view.verb, view.outcome = "run", "Nothing was changed."
        for key, saveable in view.walk().saveables.items():
            if why := "it is sharded. Gather it" if saveable.is_sharded else saveable.cannot_read:
                view.problems[key] = why
        view.raise_problems()

    def reader(self) -> MemoryReader:
        """Return its present weights, under the keys that `save` would write."""
        view = self._view
        tensors = {key: each.info for key, each in view.saveables.items()}
        wait_for(view.saveables.values())
        reader = MemoryReader(Index(tensors, origin=view.origin()), view.saveables)
        reader.path = self.name
        return reader

    @property
    def identities(self) -> Set[Hashable]:
        return self._view.keys_by_identity.keys()

    def outputs(self) -> dict[str, Array]:
        """Run it just as its user would."""
        with self._running() as weights:
            return _arrays(self._pass()(weights, None))

    def record(self) -> Tape:
        """Record a pass, without testing which weights it ignores."""
        with self._running() as weights:
            return self._record(weights, probes=False).tape

    def run(self) -> Recording:
        """Run it twice, refuse it if the outputs differ, and record a third pass."""
        with self._running() as weights:
            first, second = (_arrays(self._pass()(weights, None)) for _ in range(2))
            if not first:
                raise InvalidArgumentError(
                    f"{self.name} returns no tensor. Give (model, function) with a function that "
                    "calls the model and returns its outputs."
                )
            is_finite = all(np.isfinite(each).all() for each in floats_among(first))
            if is_finite and not compare_outputs(first, second, Tolerance.of(self.dtypes)).equal:
                raise InvalidArgumentError(
                    f"{self.name} is not deterministic: two passes over one example gave different "
                    "outputs. Turn off what it draws at random, such as dropout that stays on in "
                    "inference mode, and any state that it keeps from call to call."
                )
            recorded = self._record(weights, probes=True)
        # Half precision is too rough to judge by, where the recorded pass was in float32.
        is_wide = any(x.itemsize > first.get(k, x).itemsize for k, x in recorded.outputs.items())
        return recorded if is_wide and is_finite else Recording(first, recorded.tape)

    def _record(self, weights: Mapping[str, Any], *, probes: bool) -> Recording:
        backend = self.runner.backend
        widened = backend.widened() if self.dtypes.keys() & {"float16", "bfloat16"} else None
        if widened:
            with suppress(Exception):  # Some code insists on its own dtype.
                return self._recorded_by(widened, weights, probes)
        return self._recorded_by(backend, weights, probes)

    def _recorded_by(
        self, backend: TensorLibrary, weights: Mapping[str, Any], probes: bool
    ) -> Recording:
        recorder = Recorder(backend, self._cast_example().arrays, probes=probes)
        found = backend.record(recorder, weights, self._pass())
        recorder.tape.outputs = {name: at for name, (at, _) in found.items() if at is not None}
        return Recording({name: array_of(x) for name, (_, x) in found.items()}, recorder.tape)

    def _pass(self) -> Callable[[Mapping[str, Any], Scope | None], dict[str, Any]]:
        """Return what runs the model once, on a copy of the example that it may change."""
        example = self._cast_example().converted(self._make)

        def run(weights: Mapping[str, Any], scope: Scope | None) -> dict[str, Any]:
            result = self.runner.call(example.args, example.kwargs, weights, scope)
            self.on_pass()
            return tensors_in(result)

        return run

    def _cast_example(self) -> Example:
        """Return a copy of the example, whose floats have the dtype of most of the weights."""
        usual = dtypes.numpy_dtype(next(iter(self.dtypes.most_common()), ["float32"])[0])
        return self.example.converted(
            lambda x: x.astype(usual if dtypes.is_floating(x.dtype.name) else x.dtype)
        )

    @contextmanager
    def _running(self) -> Iterator[dict[str, Any]]:
        """Give the floating-point weights, and afterwards put all modes and state back."""
        runner, backend = self.runner, self.runner.backend
        found = runner.weights(self._view.keys_by_identity)
        weights = {key: x for key, x in found.items() if dtypes.is_floating(backend.dtype(x))}
        if not weights:
            raise InvalidArgumentError(f"{self.name} has no weights. Build it, or call it once.")
        self._make = backend.maker(next(iter(weights.values())))
        with _RUNNING, ExitStack() as stack:
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            stack.enter_context(backend.inference())
            stack.enter_context(runner.inference())
            stack.enter_context(np.errstate(all="ignore"))
            try:
                yield weights
            except CheckpointError:
                raise
            except Exception as error:
                why = " ".join(f"{type(error).__name__}: {error}".split())
                raise InvalidArgumentError(
                    f"{self.name} failed on the example ({why:.600}). An example is a tuple of "
                    "arguments or a dict of keywords. If the two models take it in different "
                    "forms, such as channels first and last, give new_example as well."
                ) from error


def _arrays(tensors: Mapping[str, Any]) -> dict[str, Array]:
    return {name: array_of(each) for name, each in tensors.items()}


def floats_among(outputs: Mapping[str, Array]) -> list[Array]:
    return [
        each for each in outputs.values() if "float" in each.dtype.name or each.dtype.kind == "c"
    ]

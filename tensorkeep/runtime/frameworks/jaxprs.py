"""Record JAX's operations: trace a pass to a jaxpr, and evaluate that with its loops unrolled."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np

from tensorkeep.dtypes import Array
from tensorkeep.runtime.tracing.runner import Pass, TensorLibrary
from tensorkeep.runtime.tracing.tape import Function, Recorder

#: A node of the tape, or None for a constant, with its array.
_Traced = tuple[int | None, Any]
_CALLS = re.compile("p?jit|(closed|core|custom_[jv][vj]p)_call.*|remat2?|checkpoint")
_MARK = "tensorkeep_"


class JaxBackend(TensorLibrary):
    def dtype(self, tensor: Any) -> str:
        return str(tensor.dtype)

    def array(self, tensor: Any) -> Array:
        return np.asarray(tensor)

    def maker(self, like: Any) -> Callable[[Array], Any]:
        make: Callable[[Array], Any] = sys.modules["jax"].device_put
        return make

    def record(
        self, recorder: Recorder, weights: Mapping[str, Any], run: Pass
    ) -> dict[str, tuple[int | None, Any]]:
        names: list[str] = []

        def traced(*tracers: Any) -> list[Any]:
            outputs = run(dict(zip(weights, tracers, strict=True)), _scope)
            names.extend(outputs)
            return list(outputs.values())

        jaxpr = sys.modules["jax"].make_jaxpr(traced)(*weights.values())
        inputs = [(recorder.weight(key, each), each) for key, each in weights.items()]
        return dict(zip(names, _JaxprEvaluation(recorder).of(jaxpr, inputs), strict=True))


def _scope(path: str) -> AbstractContextManager[object]:
    """Write a layer's path into the name stack of the equations that it makes."""
    scope: AbstractContextManager[object] = sys.modules["jax"].named_scope(
        _MARK + path.encode().hex()
    )
    return scope


class _JaxprEvaluation:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def of(self, closed: Any, inputs: Sequence[_Traced], layer: str = "") -> list[_Traced]:
        """Evaluate a jaxpr, and drop each array after its last use."""
        jaxpr = getattr(closed, "jaxpr", closed)
        constants = map(self._outside, getattr(closed, "consts", ()))
        known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *inputs), strict=True))

        def read(atom: Any) -> _Traced:
            return self._outside(atom.val, atom.aval.dtype) if hasattr(atom, "val") else known[atom]

        uses = {id(atom): each for each in jaxpr.eqns for atom in each.invars}
        uses |= dict.fromkeys(map(id, jaxpr.outvars))
        for equation in jaxpr.eqns:
            marks = re.findall(f"{_MARK}([0-9a-f]*)", str(equation.source_info.name_stack))
            path = bytes.fromhex(marks[-1]).decode() if marks else layer
            with self._recorder.layer(path):
                outputs = self._apply(equation, list(map(read, equation.invars)), path)
            known.update(zip(equation.outvars, outputs, strict=True))
            for atom in equation.invars:
                if uses[id(atom)] is equation and not hasattr(atom, "val"):
                    known.pop(atom, None)
        return list(map(read, jaxpr.outvars))

    def _outside(self, value: Any, dtype: Any = None) -> _Traced:
        is_plain = not isinstance(value, sys.modules["jax"].Array)
        array = np.asarray(value, dtype) if is_plain else value
        return self._recorder.outside(array) if array.shape else None, array

    def _apply(self, equation: Any, inputs: list[_Traced], layer: str) -> list[_Traced]:
        name, options = equation.primitive.name, equation.params
        if _CALLS.fullmatch(name):
            inner = options.get("jaxpr") or options.get("call_jaxpr") or options["fun_jaxpr"]
            return self.of(inner, inputs, layer)
        if name == "scan":
            return self._scan(options, inputs, layer)
        if name == "cond":
            return self.of(options["branches"][int(inputs[0][1])], inputs[1:], layer)
        if name == "while":
            tests, steps = (
                options["cond_nconsts"],
                options["cond_nconsts"] + options["body_nconsts"],
            )
            carry = inputs[steps:]
            while self.of(options["cond_jaxpr"], inputs[:tests] + carry, layer)[0][1]:
                carry = self.of(options["body_jaxpr"], inputs[tests:steps] + carry, layer)
            return carry
        return self._run(name, partial(_bind, equation), inputs)

    def _scan(self, options: Any, inputs: list[_Traced], layer: str) -> list[_Traced]:
        jax, start = sys.modules["jax"], options["num_consts"]
        end = start + options["num_carry"]
        carry, rows = inputs[start:end], {}
        for step in range(options["length"])[:: -1 if options["reverse"] else 1]:
            row = [self._run("select", partial(_row, step), [each])[0] for each in inputs[end:]]
            outputs = self.of(options["jaxpr"], [*inputs[:start], *carry, *row], layer)
            carry, rows[step] = outputs[: len(carry)], outputs[len(carry) :]
        columns = zip(*(rows[step] for step in sorted(rows)), strict=True)
        return carry + [self._run("stack", lambda x: [jax.numpy.stack(x)], c)[0] for c in columns]

    def _run(self, name: str, run: Function, inputs: Sequence[_Traced]) -> list[_Traced]:
        outputs = run([array for _, array in inputs])
        return list(zip(self._recorder.operation(name, run, inputs, outputs), outputs, strict=True))


def _row(step: int, arrays: Sequence[Any]) -> list[Any]:
    return [sys.modules["jax"].lax.dynamic_index_in_dim(arrays[0], step, keepdims=False)]


def _bind(equation: Any, arrays: Sequence[Any]) -> list[Any]:
    primitive = equation.primitive
    options = primitive.get_bind_params(equation.params)
    functions, options = options if isinstance(options, tuple) else ((), options)  # Before 0.10.
    result = primitive.bind(*functions, *arrays, **options)
    return list(result) if primitive.multiple_results else [result]

"""Convert the optimizer state that TensorFlow 1 and Keras store in different terms."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tensorkeep.dtypes import Array, is_floating
from tensorkeep.errors import RuleError
from tensorkeep.graph_mapping.values import Computed, Value, stored_in
from tensorkeep.tensors import TensorInfo

_BETAS = (float(np.float32(0.9)), float(np.float32(0.999)))
#: Below this a float32 power has begun to underflow, and no longer counts steps.
_SMALLEST = 1e-30


def _check(inputs: Sequence[Value], least: int, most: int) -> None:
    if not least <= len(inputs) <= most or any(each.info.shape for each in inputs):
        raise ValueError(f"it takes from {least} to {most} scalars")


def _exponent(first: float, second: float) -> int | None:
    """Return n if these are the n-th powers of Adam's usual betas."""
    if not _SMALLEST < second < 1:
        return None
    n = round(math.log(second) / math.log(_BETAS[1]))
    expected = _BETAS[0] ** n
    fits = (
        first < 10 * _SMALLEST
        if expected < _SMALLEST
        else math.isclose(first, expected, rel_tol=1e-3)
    )
    return n if fits else None


def _other_exponent(first: float, second: float) -> int | None:
    """Return n if just one pair of round betas has these as its n-th powers."""
    found = set()
    for beta in (
        (0.9, 0.95, 0.98, 0.99, 0.999) if min(first, second) > _SMALLEST and second < 1 else ()
    ):
        exact = math.log(second) / math.log(np.float32(beta))
        if (n := round(exact)) and abs(exact - n) < 0.01:
            implied = float(np.float32(round(first ** (1 / n), 2)))
            found |= {n} if math.isclose(implied**n, first, rel_tol=1e-4) else set()
    return found.pop() if len(found) == 1 else None


def adam_step(*inputs: Value) -> Value:
    """Return Adam's step count, from beta1_power, beta2_power and, if given, global_step.

    The powers count Adam's own steps, which global_step need not. But they can only be read if the
    betas were the usual ones, and once the first has underflowed nothing shows that they were.
    """
    _check(inputs, 2, 3)

    def function(first: Array, second: Array, step: Array | None = None) -> Array:
        n = _exponent(float(first), float(second))
        if step is not None and (n is None or (float(first) < _SMALLEST and step > 0)):
            return np.array(step, np.int64)
        if (n := n or _other_exponent(float(first), float(second))) is None:
            keys = [each.key for value in inputs for each in stored_in(value)]
            raise RuleError(
                f"Adam's step does not follow from {keys[0]!r} and {keys[1]!r}: its betas were "
                "not round numbers, or the powers have underflowed. Nothing was written. Give the "
                "step with a fill rule whose value is full([], STEP, 'int64').",
                keys=keys,
            )
        return np.array(n - 1, np.int64)

    return Computed(TensorInfo("int64", ()), inputs, function, "adam_step({})")


def beta_power(which: int, *inputs: Value) -> Value:
    """Return TensorFlow 1's beta1_power or beta2_power for a step.

    The inputs are the step, and either two betas or an optimizer's two powers, which begin as its
    betas.
    """
    _check(inputs, 3, 3)
    if which not in (1, 2):
        raise ValueError("the beta is 1 or 2")
    info = inputs[which].info

    def function(step: Array, *powers: Array) -> Array:
        betas = tuple(map(float, powers))
        beta = (_BETAS if _exponent(*betas) else betas)[which - 1]
        return np.array(beta ** (int(step) + 1), info.numpy_dtype)

    return Computed(info, inputs, function, f"beta_power({which}, {{}})")


def velocity(accumulator: Value, rate: Value) -> Value:
    """Convert TensorFlow 1's momentum, a sum of gradients, to Keras's: the same times -rate."""
    return _by_rate(accumulator, rate, np.multiply, "velocity({})")


def accumulator(velocity: Value, rate: Value) -> Value:
    """Convert Keras's momentum to TensorFlow 1's, which undoes `velocity`."""
    return _by_rate(velocity, rate, np.divide, "accumulator({})")


def _by_rate(slot: Value, rate: Value, operation: np.ufunc, description: str) -> Value:
    _check([rate], 1, 1)
    if not is_floating(slot.info.dtype):
        raise ValueError(f"a slot cannot be {slot.info.dtype}")

    def function(array: Array, number: Array) -> Array:
        if not 0 < float(number) < math.inf:
            raise RuleError(
                f"Momentum cannot be carried at the learning rate {number} ({rate}). Nothing was "
                "written. Use --strip-optimizer and --partial to begin it afresh."
            )
        return np.asarray(operation(array, -number), array.dtype)

    return Computed(slot.info, (slot, rate), function, description)

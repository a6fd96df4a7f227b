"""A graph's operations in the order of execution, and the values that are its constants."""

from __future__ import annotations

import graphlib
import re
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorkeep.regions import Shape

#: These pass a constant on with its weights in their order. TensorFlow runs a 1-D convolution as a
#: 2-D one, after ExpandDims.
_SAME = re.compile(r"(?i)identity|readvariableop|cast|dequantize(linear)?|densify|expanddims")
_RESHAPES = re.compile(r"(?i)reshape|expand_dims|(un)?squeeze")


@dataclass(frozen=True, eq=False, slots=True)
class Operation:
    """One node of a TensorFlow, ONNX or TFLite graph."""

    #: As its format spells it: "Conv2D", "Conv" or "CONV_2D".
    kind: str
    name: str
    #: The names of values. A constant's is its key, and an input that is left out is "".
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: Its numbers, texts and short lists of numbers. Every transpose has its "perm" here.
    attributes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def permutation(self) -> Shape | None:
        """The order of axes, if this is a transpose that states one."""
        order = self.attributes.get("perm") if self.kind.lower() == "transpose" else None
        axes = tuple(order) if isinstance(order, Sequence) else ()
        return tuple(map(int, axes)) if axes and {*axes} == {*range(len(axes))} else None


@dataclass(frozen=True, slots=True)
class Constant:
    """A stored tensor with its axes in the order `axes` or, with none, reshaped."""

    key: str
    shape: Shape
    axes: Shape


@dataclass(frozen=True, slots=True)
class Dataflow:
    #: Without those that only pass a constant on.
    operations: Sequence[Operation]
    #: These three are by the name of a value.
    constants: Mapping[str, Constant]
    makers: Mapping[str, Operation]
    readers: Mapping[str, Sequence[Operation]]
    #: The keys of the biases that are all zeros.
    zeros: Container[str]

    @staticmethod
    def of(
        operations: Sequence[Operation], floats: Mapping[str, Shape], zeros: Container[str]
    ) -> Dataflow:
        constants = {k: Constant(k, shape, (*range(len(shape)),)) for k, shape in floats.items()}
        kept, readers = [], defaultdict(list)
        for operation in _in_order([each for each in operations if each.outputs]):
            given = constants.get("".join(operation.inputs[:1]))
            if given and (axes := _passed(operation, given.axes)) is not None:
                constants[operation.outputs[0]] = Constant(given.key, given.shape, axes)
                continue
            kept.append(operation)
            for value in dict.fromkeys(operation.inputs):
                readers[value].append(operation)
        return Dataflow(
            kept, constants, {x: each for each in kept for x in each.outputs}, readers, zeros
        )

    def after(self, operation: Operation) -> Sequence[Operation]:
        """Return the operations that take its output for more than its shape."""
        found = self.readers.get(operation.outputs[0], ())
        return [each for each in found if each.kind.lower() != "shape"]


def _passed(operation: Operation, axes: Shape) -> Shape | None:
    """Return the order of a constant's axes after an operation, or None if that computes."""
    if (order := operation.permutation) is not None:
        return tuple(axes[axis] for axis in order) if len(order) == len(axes) else None
    if _RESHAPES.fullmatch(operation.kind):
        return ()
    return axes if _SAME.fullmatch(operation.kind) else None


def _in_order(operations: Sequence[Operation]) -> Sequence[Operation]:
    """Sort so that each follows its inputs. The edge that closes a TensorFlow loop is left out."""
    makers = {
        value: number
        for number, each in enumerate(operations)
        for value in each.outputs
        if value and each.kind != "NextIteration"
    }
    before = {n: [makers[x] for x in op.inputs if x in makers] for n, op in enumerate(operations)}
    if all(number > other for number in before for other in before[number]):
        return operations
    try:
        return [operations[number] for number in graphlib.TopologicalSorter(before).static_order()]
    except graphlib.CycleError:
        return []

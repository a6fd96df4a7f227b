"""Find the quantized constants of an ONNX model, and how each stands for its weights.

The operators are those of the standard and of onnxruntime's com.microsoft domain.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tensorkeep import dtypes
from tensorkeep.formats.onnx.messages import DTYPES
from tensorkeep.formats.operations.graph import Operation
from tensorkeep.formats.wire.constants import GraphConstant, is_small_integer
from tensorkeep.quantization import AFFINE, Quantization
from tensorkeep.tensors import TensorInfo

#: For each quantized input: its position, those of its scale and zero point, and the axis along
#: which these may vary. A scale that is no input is the tensor X_scale, for an input X_quantized.
_INPUTS: Mapping[str, Sequence[tuple[int, int | None, int, int | None]]] = {
    "DequantizeLinear": [(0, 1, 2, 1)],
    "QLinearConv": [(0, 1, 2, None), (3, 4, 5, 0)],
    "QLinearMatMul": [(0, 1, 2, None), (3, 4, 5, -1)],
    "QLinearAdd": [(0, 1, 2, None), (3, 4, 5, None)],
    "QLinearMul": [(0, 1, 2, None), (3, 4, 5, None)],
    "QGemm": [(0, 1, 2, None), (3, 4, 5, 1)],
    "QAttention": [(1, 4, 7, -1)],
    "MatMulInteger": [(0, None, 2, None), (1, None, 3, -1)],
    "ConvInteger": [(0, None, 2, None), (1, None, 3, 0)],
    "MatMulIntegerToFloat": [(0, 2, 4, None), (1, 3, 5, -1)],
    "DynamicQuantizeMatMul": [(1, 2, 3, -1)],
}
#: The position of an int32 bias, whose scale is the product of the input's and the weight's.
_BIASES = {"QLinearConv": 8, "QLinearConvTranspose": 8, "QGemm": 6}
#: Operators whose small integers are quantized, whether or not their scheme is known.
_QUANTIZED_KIND = re.compile(r"\AQ[A-Z]|(?i:quantize)|Integer|NBits|Bnb4|FpQ4")
#: These only pick and move the elements of their first input, so one scale for all still holds.
_MOVES = ("Gather", "Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split")
_SUFFIX = "_quantized"


def find_quantized(
    operations: Sequence[Operation],
    constants: Mapping[str, GraphConstant],
    keys: Container[str],
    custom: Container[str],
) -> dict[str, Quantization]:
    """Return the scheme of every constant whose numbers are not the weights themselves.

    A scale or zero point is given by its name, unless it is one number and not among `keys`.
    The kinds of operation in `custom` are not standard, so any of them might dequantize.
    """
    finder = _SchemeFinder(constants, keys, custom, {key: (key, False) for key in constants})
    uses, parameters = defaultdict[str, list[Quantization]](list), set[str]()
    for operation in operations:  # ONNX requires that a value is made before it is used.
        finder.follow(operation)
        for key, scheme in finder.schemes(operation):
            uses[key].append(scheme)
        if operation.kind == "QuantizeLinear":
            parameters.update(map(finder.same, operation.inputs[1:]))
        for _, _, zero_point, _ in _INPUTS.get(operation.kind, ()):
            parameters.update(map(finder.same, operation.inputs[zero_point : zero_point + 1]))
    found = {}
    for key, constant in constants.items():
        affine = {each for each in uses[key] if each.scheme == AFFINE}
        if len(affine) == 1:
            found[key] = affine.pop()
        elif affine:
            found[key] = _named("ambiguous")
        elif uses[key] and key not in parameters:
            found[key] = uses[key][0]
        elif key.endswith(_SUFFIX) and "int" in constant.info.dtype:
            found[key] = _named("quantized")
    return found


def _named(name: str) -> Quantization:
    return Quantization(scheme=f"onnx:{name}")


@dataclass(frozen=True, slots=True)
class _SchemeFinder:
    constants: Mapping[str, GraphConstant]
    keys: Container[str]
    custom: Container[str]
    #: For each value that has only a constant's elements: its key, and whether they have moved.
    roots: dict[str, tuple[str, bool]]

    def follow(self, operation: Operation) -> None:
        if operation.inputs and operation.inputs[0] in self.roots:
            key, moved = self.roots[operation.inputs[0]]
            is_same = _cast_to(operation) == self.constants[key].info.dtype
            if operation.kind == "Identity" or is_same or operation.kind in _MOVES:
                root = (key, moved or operation.kind in _MOVES)
                self.roots.update(dict.fromkeys(filter(None, operation.outputs), root))

    def same(self, name: str) -> str:
        """Return the key of the constant that a value is, or else the value's own name."""
        key, moved = self.roots.get(name, (name, False))
        return name if moved else key

    def schemes(self, operation: Operation) -> Iterator[tuple[str, Quantization]]:
        """Give what an operation says of each quantized constant among its inputs."""
        known = {each[0]: each[1:] for each in _INPUTS.get(operation.kind, ())}
        for position, name in enumerate(operation.inputs):
            if name not in self.roots:
                continue
            key, moved = self.roots[name]
            if position in known:
                scheme = self._known(operation, key, moved, *known[position])
                yield key, scheme or _named(operation.kind)
            elif self._is_quantized(operation, position, self.constants[key].info):
                yield key, _named(operation.kind)

    def _is_quantized(self, operation: Operation, position: int, info: TensorInfo) -> bool:
        """Tell whether an input that is not in `_INPUTS` is quantized nonetheless."""
        kind = operation.kind
        if not is_small_integer(info) or info.size <= 1:
            return position == _BIASES.get(kind)
        may_decode = kind in self.custom or dtypes.is_floating(_cast_to(operation))
        return bool(_QUANTIZED_KIND.search(kind)) or (may_decode and len(info.shape) > 1)

    def _known(
        self, operation: Operation, key: str, moved: bool, scale: int | None, zero: int, axis: Any
    ) -> Quantization | None:
        """Apply a row of `_INPUTS` to the constant `key`."""
        inputs, attributes = dict(enumerate(operation.inputs)), operation.attributes
        if scale is not None:
            name = inputs.get(scale, "")
        else:
            name = f"{key.removesuffix(_SUFFIX)}_scale" if key.endswith(_SUFFIX) else ""
        if moved:
            axis = None
        elif operation.kind == "DequantizeLinear":
            axis = attributes.get("axis", axis)
        elif operation.kind == "QGemm" and axis and attributes.get("transB"):
            axis = 0
        return self._affine(key, name, inputs.get(zero, ""), axis, attributes.get("block_size", 0))

    def _affine(
        self, key: str, scale: str, zero_point: str, axis: Any, block: Any
    ) -> Quantization | None:
        """Return the scheme, if its parameters are constants of shapes that fit."""
        names = [self.same(name) for name in (scale, zero_point) if name]
        if not scale or not all(name in self.constants for name in names):
            return None
        shape, infos = self.constants[key].info.shape, [self.constants[n].info for n in names]
        if not dtypes.is_floating(infos[0].dtype):
            return None
        if zero_point and infos[1].dtype != self.constants[key].info.dtype:
            return None
        if all(info.size == 1 for info in infos):
            axis = block = 0
        elif isinstance(axis, int) and -len(shape) <= axis < len(shape) and isinstance(block, int):
            axis %= len(shape)
            fitting = {(shape[axis],), (1,), ()}
            if block:
                fitting = {(*shape[:axis], -(-shape[axis] // block), *shape[axis + 1 :])}
            if not fitting.issuperset(info.shape for info in infos):
                return None
        else:
            return None
        return Quantization(
            scale=self._parameter(names[0], float),
            zero_point=self._parameter(names[1], int) if zero_point else (),
            axis=axis,
            block=block,
        )

    def _parameter(self, name: str, convert: type) -> Any:
        constant = self.constants[name]
        is_inline = name not in self.keys and constant.info.size == 1
        if not is_inline or (convert is int and "int" not in constant.info.dtype):
            return name
        return (convert(constant.values().flat[0]),)


def _cast_to(operation: Operation) -> str:
    """Return the dtype that a Cast gives, and "" for any other operation."""
    to = operation.attributes.get("to")
    return DTYPES.get(to, "") if operation.kind == "Cast" and isinstance(to, int) else ""

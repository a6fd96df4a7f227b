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
from tensorkeep.formats.operations import Operation
from tensorkeep.formats.wire.constants import GraphConstant
from tensorkeep.quantization import AFFINE, Quantization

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
_SMALL_INTEGERS = ("int8", "uint8", "int4", "uint4", "int2", "uint2")
_SUFFIX = "_quantized"


def find_quantized(
    operations: Sequence[Operation], constants: Mapping[str, GraphConstant], keys: Container[str]
) -> dict[str, Quantization]:
    """Return the scheme of every constant whose numbers are not the weights themselves.

    A scale or zero point is given by its name, unless it is one number and not among `keys`.
    """
    finder = _SchemeFinder(constants, keys, {key: (key, False) for key in constants})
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
            found[key] = _named("several scales")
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
        kind, inputs = operation.kind, defaultdict(str, enumerate(operation.inputs))
        known = {position: rest for position, *rest in _INPUTS.get(kind, ())}
        for position, name in enumerate(operation.inputs):
            if name not in self.roots:
                continue
            key, moved = self.roots[name]
            info, stem = self.constants[key].info, key.removesuffix(_SUFFIX)
            is_small = info.dtype in _SMALL_INTEGERS and info.size > 1
            scheme = None
            if position in known:
                at_scale, at_zero, axis = known[position]
                scale = f"{stem}_scale" if at_scale is None else inputs[at_scale]
                if kind == "DequantizeLinear":
                    axis = operation.attributes.get("axis", axis)
                elif kind == "QGemm" and axis and operation.attributes.get("transB"):
                    axis = 0
                block = operation.attributes.get("block_size", 0)
                if at_scale is not None or stem != key:
                    scheme = self._affine(
                        key, scale, inputs[at_zero], None if moved else axis, block
                    )
            elif not (
                position == _BIASES.get(kind)
                or (is_small and _QUANTIZED_KIND.search(kind))
                or (is_small and len(info.shape) > 1 and dtypes.is_floating(_cast_to(operation)))
            ):
                continue
            yield key, scheme or _named(kind)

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

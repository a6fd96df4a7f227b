"""Work out from an exported graph's operations what each of its constants is for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tensorkeep.origin import Origin
from tensorkeep.quantization import Quantization
from tensorkeep.tensors import TensorInfo


@dataclass(frozen=True, slots=True)
class Operation:
    """One node of a TensorFlow, ONNX or TFLite graph."""

    #: As its format spells it: "Conv2D", "Conv" or "CONV_2D".
    kind: str
    name: str
    #: The names of values. A constant's is its key, and an input that is left out is "".
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: Its numbers, texts and short lists of numbers. Every transpose has its "perm" here.
    attributes: Mapping[str, object] = field(default_factory=dict)


def graph_origin(
    format: str,
    operations: Sequence[Operation],
    tensors: Mapping[str, TensorInfo],
    quantized: Mapping[str, Quantization],
) -> Origin:
    """Describe the constants of a graph whose `operations` are in any order."""
    return Origin(format=format, quantized=quantized)

"""Work out from an exported graph's operations what each of its constants is for.

An export renames the weights and lays them out for its own kernels, so only the operation that
takes a constant shows its layer, its role and its axes. A constant that is used in any other way
gets no `Use`, and counts as altered unless its name shows that it is a variable's own value.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorkeep import dtypes
from tensorkeep.formats.operations import flow, naming
from tensorkeep.formats.operations.graph import Dataflow, Operation
from tensorkeep.formats.operations.layers import find_layers
from tensorkeep.origin import Origin, Use
from tensorkeep.quantization import Quantization
from tensorkeep.tensors import TensorInfo

_UNKNOWN = "the export may have computed it from the weights, and its use is not known"


def graph_origin(
    format: str,
    operations: Sequence[Operation],
    tensors: Mapping[str, TensorInfo],
    quantized: Mapping[str, Quantization],
    zeros: Sequence[str] = (),
) -> Origin:
    """Describe the constants of a graph whose `operations` are in any order.

    `zeros` are the biases that an exporter has given to layers that had none, or only zeros.
    """
    floats = {
        k: x.shape for k, x in tensors.items() if dtypes.is_floating(x.dtype) or k in quantized
    }
    graph = Dataflow.of(operations, floats, set(zeros))
    layers = find_layers(graph)
    channels_first = flow.flattens_channels_first(graph, layers)
    names, positions = naming.names(layers), flow.positions(graph, layers)
    channels = flow.map_channels(graph, layers)
    variables = naming.variables(floats, operations)
    uses = {
        key: Use(
            layer=number,
            name=names[number],
            role=role,
            kind=layer.kind,
            position=positions[number],
            axes=layer.axes if role in ("kernel", "table") else (),
            channels_first=channels_first,
            channels=channels.get(layer, 0),
            has_no_bias=layer.has_no_bias,
            is_variable=next(iter(layer.tensors.values())) in variables,
        )
        for number, layer in enumerate(layers)
        for role, key in layer.tensors.items()
    }
    unknown = (k for k, shape in floats.items() if shape and k not in uses and k not in variables)
    altered = dict.fromkeys(unknown, _UNKNOWN) | dict(naming.fused(layers))
    extras = [*zeros, *(key for each in quantized.values() for key in each.keys)]
    return Origin(
        format=format,
        order=tuple(uses),
        transient=tuple(key for key in dict.fromkeys(extras) if key not in uses),
        quantized=quantized,
        uses=uses,
        altered=altered,
    )

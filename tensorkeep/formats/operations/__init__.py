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

__all__ = ["Operation", "graph_origin"]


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
            is_first=flow.is_first(graph, layer),
        )
        for number, layer in enumerate(layers)
        for role, key in layer.tensors.items()
    }
    others = (key for key, shape in floats.items() if shape and key not in uses)
    altered = dict([*naming.fused(layers), *naming.computed(others, operations)])
    return Origin(
        format=format,
        order=tuple(uses),
        transient=tuple(zeros),
        quantized=quantized,
        uses=uses,
        altered=altered,
    )

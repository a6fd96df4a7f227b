"""Work out from an exported graph's operations what each of its constants is for.

An export renames the weights and lays them out for its own kernels, so only the operation that
takes a constant shows its layer, its role and its axes. A constant that is used in any other way
gets no `Use`, and the mapper knows it by its key and shape alone.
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
) -> Origin:
    """Describe the constants of a graph whose `operations` are in any order."""
    floats = {
        k: x.shape for k, x in tensors.items() if dtypes.is_floating(x.dtype) or k in quantized
    }
    graph = Dataflow.of(operations, floats)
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
            is_first=flow.is_first(graph, layer),
        )
        for number, layer in enumerate(layers)
        for role, key in layer.tensors.items()
    }
    altered = dict(naming.fused(layers))
    return Origin(format=format, order=tuple(uses), quantized=quantized, uses=uses, altered=altered)

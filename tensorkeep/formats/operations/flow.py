"""Follow a graph's activations: which layers come before which, and where the channels are."""

from __future__ import annotations

import bisect
import functools
import math
import operator
import re
from collections import defaultdict
from collections.abc import Sequence

from tensorkeep.formats.operations.graph import Dataflow, Operation
from tensorkeep.formats.operations.layers import GraphLayer

_FIRST, _LAST, _MOVED = "first", "last", "moved"
#: The graph's input, once it has been transposed.
_INPUT = "input"
#: A dense layer's output, and that output once it has been made a map with its channels first.
_FLAT, _TURNED = "flat", "turned"
_MAX_STEPS = 32
#: A graph of more layers than this is not ordered, since that takes a bit for each in every value.
_MAX_ORDERED = 20_000
#: Operations after which a map has the channels that it had, though it may be flat.
_KEEPS_CHANNELS = re.compile(
    r"(?i)(max|average|avg)_?pool.*|.*(relu6?|elu|swish)|sigmoid|logistic|tanh|clip|(bias)?add(v2)?"
    r"|mul|.*batchnorm.*|dropout|identity|cast|flatten|reshape|transpose"
)


def positions(graph: Dataflow, layers: Sequence[GraphLayer]) -> list[int]:
    """Number the layers in order, with one number for any of a shape that run side by side.

    An exporter lists branches in an order of its own, which says nothing about the model's.
    """
    numbers = {layer.operation: number for number, layer in enumerate(layers)}
    if len(layers) > _MAX_ORDERED:
        return [0] * len(layers)
    before: dict[str, int] = {}  # For each value, a bit for each layer that reaches it.
    alike: dict[object, int] = defaultdict(int)
    #: For each form, the first layer of each run of layers that share a position.
    starts: dict[object, list[int]] = defaultdict(list)
    for operation in graph.operations:
        bits = functools.reduce(operator.or_, [before.get(x, 0) for x in operation.inputs] or [0])
        if (number := numbers.get(operation)) is not None:
            form = layers[number].kind, layers[number].shape
            beside = alike[form] & ~bits
            starts[form].append(number)
            while beside and starts[form][-1] >= (beside & -beside).bit_length():
                starts[form].pop()
            alike[form] |= 1 << number
            bits |= 1 << number
        before.update(dict.fromkeys(operation.outputs, bits))
    runs = (starts[layer.kind, layer.shape] for layer in layers)
    return [each[bisect.bisect(each, number) - 1] for number, each in enumerate(runs)]


def flattens_channels_first(graph: Dataflow, layers: Sequence[GraphLayer]) -> bool | None:
    """Tell where the channels are wherever feature maps and dense layers meet, if it is one place.

    An export of a Keras model to ONNX runs its convolutions with channels first, but transposes
    the maps back before it flattens them.
    """
    kinds = {layer.operation: layer.kind for layer in layers}
    places: dict[str, str] = {}
    meeting, own, is_turned = set[str](), set[str](), False
    for operation in (each for each in graph.operations if each.kind.lower() != "shape"):
        place = next(filter(None, map(places.get, operation.inputs)), "")
        if "conv" in kinds.get(operation, ""):
            meeting |= {_FLAT: {_place_in(operation)}, _TURNED: {_LAST}}.get(place, set())
            is_turned |= place in (_INPUT, _TURNED) or _place_in(operation) == _LAST
            own.add(place := _place_in(operation))
        elif kinds.get(operation) == "dense":
            meeting |= {place} - {"", _INPUT, _FLAT, _TURNED}
            place = _FLAT
        elif operation.kind.lower() == "transpose":
            place = _transposed(place, operation.permutation or ())
        places.update(dict.fromkeys(operation.outputs, place))
    found = meeting or own
    if is_turned and _FIRST in found:  # A model with its channels last has moved them itself.
        return None
    return {_FIRST: True, _LAST: False}.get(found.pop()) if len(found) == 1 else None


def _before(graph: Dataflow, layer: GraphLayer) -> Operation | None:
    """Return the nearest operation before a layer that may change the channels."""
    found: Operation | None = layer.operation
    for _ in range(_MAX_STEPS):
        found = found and graph.makers.get("".join(found.inputs[:1]))
        if found is None or not _KEEPS_CHANNELS.fullmatch(found.kind):
            break
    return found


def map_channels(graph: Dataflow, layers: Sequence[GraphLayer]) -> dict[GraphLayer, int]:
    """Return for each dense layer that reads one convolution's whole map, the map's channels."""
    widths: dict[Operation | None, int] = {
        layer.operation: math.prod(layer.shape[-1 if layer.kind == "conv" else -2 :])
        for layer in layers
        if layer.kind in ("conv", "depthwise_conv")
    }
    dense = (layer for layer in layers if layer.kind == "dense")
    return {layer: widths.get(_before(graph, layer), 0) for layer in dense}


def _place_in(convolution: Operation) -> str:
    is_onnx = convolution.kind in ("Conv", "ConvTranspose")
    stated = str(convolution.attributes.get("data_format", ""))
    return _FIRST if is_onnx or stated.startswith("NC") else _LAST


def _transposed(place: str, order: Sequence[int]) -> str:
    rank = len(order)
    if place in ("", _INPUT):
        return _INPUT
    if rank > 2 and place == _FIRST and list(order) == [0, *range(2, rank), 1]:
        return _LAST
    if rank > 2 and list(order) == [0, rank - 1, *range(1, rank - 1)]:
        return {_LAST: _FIRST, _FLAT: _TURNED}.get(place, _MOVED)
    return _FLAT if place == _FLAT else _MOVED

"""Split a fused layer, such as `qkv` or `gate_up`, into a unit for each layer that it holds."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from tensorkeep.graph_mapping import customs, words
from tensorkeep.graph_mapping.inference.layers import Layer, shape_of
from tensorkeep.graph_mapping.inference.units import Part, Unit, linear, permute, reshape
from tensorkeep.graph_mapping.table import Item
from tensorkeep.graph_mapping.words import Token
from tensorkeep.regions import Shape

QKV = ("query", "key", "value")
_PURPOSES = (*QKV, "gate", "up")


@lru_cache(maxsize=1 << 12)
def members(name: str) -> tuple[str, ...]:
    """Return the layers that a layer of this name may hold, in order."""
    for row, found in customs.FUSED.items():
        if re.fullmatch(row, name.strip("_"), re.IGNORECASE):
            return found
    label = words.label_of([name])
    distinctive = words.distinctive_words([label]) - words.VAGUE - {"attention", "mlp", "and", "to"}
    found = tuple(token.word for token in label if token.word in distinctive)
    known = tuple(word for word in found if word in _PURPOSES)
    if set(known) == {"gate", "up"} or (len(known) > 1 and set(known) <= set(QKV)):
        return known
    return found if len(set(found)) == len(found) > 1 and not known else ()


def is_customary(names: Sequence[str]) -> bool:
    """Tell whether these members are all attention or feed-forward projections."""
    return bool(names) and set(names) <= set(_PURPOSES)


def _widths(names: Sequence[str], total: int, queries: Iterable[int]) -> Iterator[list[int]]:
    """Give the ways to divide the outputs among `names`. Keys and values may have fewer heads."""
    if "query" in names:
        for width in queries:
            rest, odd = divmod(total - width, len(names) - 1)
            if 0 < rest < width and not odd and width % rest == 0:
                yield [width if name == "query" else rest for name in names]
    if total % len(names) == 0:
        yield [total // len(names)] * len(names)


def side_by_side(
    layer: Layer,
    names: Sequence[str],
    kernel: Item,
    bias: Item | None,
    outputs_first: bool,
    queries: Iterable[int] = (),
) -> Iterator[list[Unit]]:
    """Give the readings of a fused matrix. `queries` are the widths that its queries may have."""
    inputs, total = shape_of(kernel)[:: -1 if outputs_first else 1]
    turn = [permute("transpose", 1, 0)] * outputs_first
    for widths in _widths(names, total, queries):
        units = []
        spans = itertools.pairwise(itertools.accumulate(widths, initial=0))
        for name, (start, stop) in zip(names, spans, strict=True):
            part = Part.of(kernel, *turn, cut=(int(not outputs_first), start, stop))
            own = layer.tensors.get(f"{name} bias")
            share = _share(bias, start, stop) if bias else Part.of(own) if own else None
            units.append(_member(layer, name, part, (inputs, stop - start), share, outputs_first))
        yield units


def _share(bias: Item, start: int, stop: int) -> Part:
    """Return one member's part of a fused bias, which may be stored as (1, outputs)."""
    *ones, _ = shape_of(bias)
    steps = reshape((*ones, stop - start), (stop - start,))
    return Part.of(bias, *steps, cut=(len(ones), start, stop))


def unnamed_parts(whole: Unit, count: int) -> list[Unit]:
    """Split a dense layer into `count` equal units whose purposes are unknown."""
    kernel, bias = whole.layer.tensors.get("kernel"), whole.layer.tensors.get("bias")
    if kernel is None or len(shape_of(kernel)) != 2:
        return []
    names = ("first", "second", "third")[:count]
    parts = next(side_by_side(whole.layer, names, kernel, bias, bool(whole.channels_first)), [])
    for unit in parts:
        unit.purpose, unit.traits = "", unit.traits | (whole.traits & {"unoriented"})
    return parts


def along_an_axis(layer: Layer, names: Sequence[str]) -> list[Unit]:
    """Read Flax's fused kernel of shape (in, members, ...), whose bias is (members, ...)."""
    kernel, bias = layer.tensors["kernel"], layer.tensors.get("bias")
    inputs, count, *rest = shape_of(kernel)
    if count != len(names) or (bias and shape_of(bias) != (count, *rest)):
        return []
    width, units = math.prod(rest), []
    for n, name in enumerate(names):
        part = Part.of(kernel, *reshape((inputs, 1, *rest), (inputs, width)), cut=(1, n, n + 1))
        share = Part.of(bias, *reshape((1, *rest), (width,)), cut=(0, n, n + 1)) if bias else None
        units.append(_member(layer, name, part, (inputs, width), share, False))
    return units


def torch_attention(layer: Layer) -> list[Unit]:
    """Read the input projections of torch's MultiheadAttention as a query, key and value."""
    found = dict(layer.tensors)
    bias = found.pop("in_proj_bias", None)
    if any(len(shape_of(item)) != 2 for item in found.values()):
        return []
    if set(found) == {"in_proj_weight"}:
        return next(side_by_side(layer, QKV, found["in_proj_weight"], bias, True), [])
    if set(found) != {f"{letter}_proj_weight" for letter in "qkv"}:
        return []
    units = []
    for number, tag in enumerate(QKV):
        item = found[f"{tag[0]}_proj_weight"]
        width, inputs = shape_of(item)
        share = Part.of(bias, cut=(0, number * width, (number + 1) * width)) if bias else None
        part = Part.of(item, permute("transpose", 1, 0))
        units.append(_member(layer, tag, part, (inputs, width), share, True))
    return units


def _member(
    layer: Layer, name: str, kernel: Part, shape: Shape, bias: Part | None, outputs_first: bool
) -> Unit:
    """Return the unit for the dense layer `name` within a fused layer."""
    unit = linear(layer, kernel, shape, bias, name * (name in QKV))
    purpose = name if name in _PURPOSES else ""
    return replace(unit, suffix=(Token(name),), purpose=purpose, channels_first=outputs_first)

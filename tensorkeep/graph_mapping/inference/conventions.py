"""Read layers in the neutral form, going by their framework's convention and their own shapes.

A layer can have several readings: a 1x1 convolution may stand for a dense layer, or one kernel for
three. The first that the other side has a use for is taken.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain

from tensorkeep.graph_mapping.inference import recurrent
from tensorkeep.graph_mapping.inference.layers import Layer, shape_of
from tensorkeep.graph_mapping.inference.parts import Part, Unit, permute, reshape
from tensorkeep.graph_mapping.inference.words import Token
from tensorkeep.graph_mapping.table import Item
from tensorkeep.regions import Shape

Reading = list[Unit]
Readings = Iterator[Reading]

QKV = ("query", "key", "value")
_FUSED = re.compile(r"(to_|w)?qkv(_proj)?|c_attn|in_proj", re.IGNORECASE)
_CHANNELS_LAST = ("tensorflow", "keras", "jax")
_NORM_ROLES = {"kernel": "gamma", "bias": "beta"}


class Conventions:
    """How one checkpoint lays out its kernels."""

    def __init__(self, layers: Sequence[Layer], framework: str | None) -> None:
        self._framework = framework
        self._votes: dict[tuple[object, ...], set[bool]] = defaultdict(set)
        self._shapes = {shape_of(item) for layer in layers for item in layer.tensors.values()}
        self._attention: dict[tuple[str, ...], Layer] = {}
        for layer in layers:
            if (shown := _shown_by_bias(layer)) is not None:
                self._votes[layer.spelling,].add(shown)
                self._votes[layer.spelling, _own_words(layer)].add(shown)
            if (
                _projection(layer) == "query"
                or "in_proj_weight" in layer.tensors
                or _is_fused(layer)
            ):
                inner = "in_proj_weight" not in layer.tensors
                scope = layer.path[: len(layer.path) - inner]
                self._attention[scope] = layer
                if scope[-1:] in (("self",), ("attention",)):
                    self._attention.setdefault(scope[:-1], layer)

    def _usual(self, layer: Layer) -> bool | None:
        """Tell whether the framework puts outputs first, or None if nothing says."""
        if self._framework == "torch" or (self._framework is None and layer.spelling == ".weight"):
            return True if layer.spelling in ("weight", ".weight") else None
        if self._framework in _CHANNELS_LAST:
            is_foreign = layer.spelling == ".weight" or (self._framework, layer.spelling) == (
                "jax",
                "weight",
            )
            return None if is_foreign else False
        return False if layer.spelling == "kernel" else None

    def _outputs_first(self, layer: Layer) -> bool | None:
        """A square kernel is taken to lie as the other kernels do, if they all agree."""
        if (shown := _shown_by_bias(layer)) is not None:
            return shown
        likes = [(layer.spelling, _own_words(layer)), (layer.spelling,)]
        may_be_a_table = "bias" not in layer.tensors and self._usual(layer)
        for like in likes[:1] if may_be_a_table else likes:
            if votes := self._votes.get(like):
                return next(iter(votes)) if len(votes) == 1 else None
        # A bare matrix is used as its author's own code pleases.
        is_square = len(set(shape_of(layer.tensors["kernel"]))) == 1
        return None if is_square and layer.spelling in ("w", "matrix", "") else self._usual(layer)

    def _tag(self, layer: Layer) -> str:
        """An attention's output is the layer of such a name beside its query."""
        if tag := _projection(layer):
            return tag
        for depth in (1, 2):
            own = {word for part in layer.path[-depth:] for word in re.split("[_-]", part.lower())}
            scope, names = layer.path[:-depth], {"out", "output", "o", "wo"}
            names |= {"proj", "projection", "dense"} if depth == 1 and scope else set()
            query = self._attention.get(scope)
            if query and own & names and _width(query) in _ends(layer):
                return "attention output"
        return ""

    def readings(self, layer: Layer) -> Iterator[Reading]:
        yield from filter(None, self._readings(layer))
        yield [self._alone(layer, role, item) for role, item in layer.tensors.items()]

    def _readings(self, layer: Layer) -> Iterator[Reading]:
        roles = set(layer.tensors)
        for cell in (
            recurrent.keras_cell,
            recurrent.torch_cell,
            recurrent.flax_cell,
            recurrent.tf1_gru,
        ):
            if unit := cell(layer):
                yield [unit]
        if roles & {"in_proj_weight", "q_proj_weight"}:
            yield _torch_attention(layer)
        elif roles - {"bias"} == {"depthwise_kernel", "pointwise_kernel"}:
            pointwise = _conv(layer, "pointwise_kernel", False)
            depthwise = _depthwise(layer, "depthwise_kernel", with_bias=False)
            for number, unit in enumerate((*depthwise, *pointwise)):
                unit.suffix = (Token("", (number,)),)
                unit.relabel()
            yield depthwise + pointwise if depthwise and pointwise else []
        elif roles - {"bias"} == {"depthwise_kernel"}:
            yield _depthwise(layer, "depthwise_kernel")
        elif roles - {"bias"} == {"kernel"} and len(shape_of(layer.tensors["kernel"])) > 1:
            yield from self._kernel_readings(layer)
        elif len(roles) == 1 and len(shape_of(item := next(iter(layer.tensors.values())))) > 1:
            yield [self._alone(layer, min(roles), item)]
            if roles == {""} and (
                len(shape_of(item)) > 2 or shape_of(item)[::-1] not in self._shapes
            ):
                for reading in self._kernel_readings(replace(layer, tensors={"kernel": item})):
                    yield [replace(unit, layer=layer) for unit in reading]
        if len(roles) > 1:
            yield from _norms(layer)

    def _kernel_readings(self, layer: Layer) -> Iterator[Reading]:
        shape, tag = shape_of(layer.tensors["kernel"]), self._tag(layer)
        bias = shape_of(layer.tensors["bias"]) if "bias" in layer.tensors else None
        first = self._outputs_first(layer) if len(shape) == 2 else self._usual(layer)
        if len(shape) == 2:
            is_tf = self._framework == "tensorflow" and bias is not None
            cells = {"lstm": 4, "rnn_cell": 1} if is_tf else {}
            named = next((n for word, n in cells.items() if word in layer.kind.split("/")[-1]), 0)
            if named and (cell := recurrent.tf1_cell(layer, named)):
                yield [cell]
            if (
                bias is None
                and layer.spelling != "kernel"
                and "embedding" in layer.words
                and not first
            ):
                yield [self._alone(layer, "table", layer.tensors["kernel"])]
            for guess in [first] if first is not None else [False, True]:
                dense = _dense(layer, tag, guess, known=first is not None)
                yield dense
                if dense and _is_fused(layer):
                    yield _thirds(layer, layer.tensors["kernel"], layer.tensors.get("bias"), guess)
            if is_tf and not named and (cell := recurrent.tf1_cell(layer, 4)):
                yield [cell]
            return
        if (len(shape) == 3 and tag and not first and shape[0] > 1) or (bias and len(bias) == 2):
            yield _heads(layer, tag)
        if self._framework == "keras" and layer.spelling == "w":
            return  # Keras 1 does not record its order of axes, nor whether Theano flipped them.
        if first is None and bias is not None and (shape[0] == bias[0]) != (shape[-1] == bias[0]):
            first = shape[0] == bias[0] if self._framework != "mlx" else None
        if first is None and (len(set(shape[:2] + shape[-2:])) == 1 or self._framework == "mlx"):
            return
        if not first and "depthwise" in layer.kind:
            yield _depthwise(layer, "kernel")
        for guess in [first] if first is not None else [False, True]:
            convolution = _conv(layer, "kernel", guess, self._framework == "jax")
            yield convolution
            if convolution and set(convolution[0].shape[:-2]) == {1}:
                yield _as_dense(convolution[0], tag)
        if not first:
            yield _depthwise(layer, "kernel")

    def _alone(self, layer: Layer, role: str, item: Item) -> Unit:
        """Read one tensor with no regard to the others."""
        shape = shape_of(item)
        if role == "kernel" and len(shape) > 1 and len(layer.tensors) > 1:
            for reading in self._kernel_readings(replace(layer, tensors={role: item})):
                if reading:
                    return replace(reading[0], layer=layer)
        if len(shape) == 2 and role in ("table", ""):
            is_table = role == "table" or "embedding" in layer.words
            part = Part.of(item, permute("transpose", 1, 0))  # As torch's, which may be either.
            traits = frozenset({"table"} if is_table else {"unoriented"})
            traits |= {"mirrored"} if shape[::-1] in self._shapes else set()
            return Unit(layer, "matrix", shape, {"kernel": part}, traits=traits)
        squeezed = _squeezed(shape)
        if len(squeezed) == 1:
            tag = {"kernel": "gamma", "bias": "beta", "affine": ""}.get(role, role)
            part = Part.of(item, *reshape(shape, squeezed))
            return Unit(layer, "vector", squeezed, {"value": part}, tag)
        return Unit(layer, "other", shape, {"value": Part.of(item)}, detail=(role,))


def _own_words(layer: Layer) -> str:
    return re.sub(r"[0-9_]", "", "".join(layer.path[-1:]))


def _shown_by_bias(layer: Layer) -> bool | None:
    if set(layer.tensors) != {"kernel", "bias"}:
        return None
    kernel, bias = shape_of(layer.tensors["kernel"]), shape_of(layer.tensors["bias"])
    if len(kernel) != 2 or kernel[0] == kernel[1] or bias not in (kernel[:1], kernel[1:]):
        return None
    return bias == kernel[:1]


def _projection(layer: Layer) -> str:
    """Return "query", "key" or "value" for a layer whose own name says just that."""
    own = re.sub(
        r"(?i)\A(to|attn|attention)_|_?(dense|proj(ection)?|lin(ear)?|layer)\Z",
        "",
        "".join(layer.path[-1:]).strip("_"),
    )
    return next((n for n in QKV if own.lower() in (n, n[0], "w" + n[0], "w_" + n[0])), "")


def _is_fused(layer: Layer) -> bool:
    return "kernel" in layer.tensors and bool(_FUSED.fullmatch("".join(layer.path[-1:])))


def _ends(layer: Layer) -> tuple[int, ...]:
    shape = shape_of(layer.tensors["kernel"]) if "kernel" in layer.tensors else ()
    square = len(shape) > 2 or len(set(shape)) == 1
    return shape[:1] + shape[-1:] if square else ()


def _width(query: Layer) -> int:
    shape = max(map(shape_of, query.tensors.values()), key=len)
    return shape[0] if len(shape) == 3 and shape[0] > 1 else min(shape[-2:])


def _squeezed(shape: Shape) -> Shape:
    return tuple(side for side in shape if side != 1) or (1,)


def _affine(layer: Layer, kernel: Part, shape: Shape, bias: Part | None, tag: str) -> Unit:
    """With no bias it may be an embedding, so it is known by the shape that torch would store."""
    if bias is None:
        return Unit(
            layer, "matrix", shape[::-1], {"kernel": kernel}, tag, traits=frozenset({"dense"})
        )
    return Unit(layer, "dense", shape, {"kernel": kernel, "bias": bias}, tag)


def _bias(layer: Layer, width: int) -> Part | None:
    """Raises ValueError if the layer has a bias that does not fit."""
    if (item := layer.tensors.get("bias")) is None:
        return None
    if math.prod(shape_of(item)) != width:
        raise ValueError
    return Part.of(item, *reshape(shape_of(item), (width,)))


def _dense(layer: Layer, tag: str, outputs_first: bool, *, known: bool) -> Reading:
    item = layer.tensors["kernel"]
    shape = shape_of(item)[:: -1 if outputs_first else 1]
    try:
        bias = _bias(layer, shape[1])
    except ValueError:
        return []
    unit = _affine(
        layer, Part.of(item, *[permute("transpose", 1, 0)] * outputs_first), shape, bias, tag
    )
    unit.channels_first = outputs_first
    if outputs_first and bias is None and not tag:
        unit.traits = frozenset({"dense or table"})
    if not known:
        unit.traits |= {"unoriented"}
    return [unit]


def _heads(layer: Layer, tag: str) -> Reading:
    """Keras and Flax keep the heads as an axis: (in, heads, size), (heads, size, out)."""
    item = layer.tensors["kernel"]
    stored = shape_of(item)
    inputs = math.prod(stored[: 2 if tag == "attention output" else 1])
    shape = (inputs, math.prod(stored) // max(inputs, 1))
    try:
        unit = _affine(
            layer, Part.of(item, *reshape(stored, shape)), shape, _bias(layer, shape[1]), tag
        )
    except ValueError:
        return []
    unit.traits |= {"heads"}
    return [unit]


def _thirds(layer: Layer, kernel: Item, bias: Item | None, outputs_first: bool) -> Reading:
    inputs, total = shape_of(kernel)[:: -1 if outputs_first else 1]
    width, turn = total // 3, [permute("transpose", 1, 0)] * outputs_first
    units = []
    for number, tag in enumerate(QKV if total % 3 == 0 else ()):
        span = (number * width, (number + 1) * width)
        part = Part.of(kernel, *turn, cut=(int(not outputs_first), *span))
        unit = _affine(
            layer, part, (inputs, width), Part.of(bias, cut=(0, *span)) if bias else None, tag
        )
        units.append(replace(unit, suffix=(Token(tag),), channels_first=outputs_first))
    return units


def _torch_attention(layer: Layer) -> Reading:
    found = dict(layer.tensors)
    bias = found.pop("in_proj_bias", None)
    if any(len(shape_of(item)) != 2 for item in found.values()):
        return []
    if set(found) == {"in_proj_weight"}:
        return _thirds(layer, found["in_proj_weight"], bias, True)
    if set(found) != {f"{letter}_proj_weight" for letter in "qkv"}:
        return []
    units = []
    for number, tag in enumerate(QKV):
        item = found[f"{tag[0]}_proj_weight"]
        width, inputs = shape_of(item)
        share = Part.of(bias, cut=(0, number * width, (number + 1) * width)) if bias else None
        unit = _affine(
            layer, Part.of(item, permute("transpose", 1, 0)), (inputs, width), share, tag
        )
        units.append(replace(unit, suffix=(Token(tag),), channels_first=True))
    return units


def _convolution(layer: Layer, kernel: Part, shape: Shape, with_bias: bool = True) -> Unit:
    parts, width = {"kernel": kernel}, 0
    if with_bias and (bias := layer.tensors.get("bias")):
        width = math.prod(shape_of(bias))
        parts["bias"] = Part.of(bias, *reshape(shape_of(bias), (width,)))
    return Unit(layer, "conv", shape, parts, detail=(width,))


def _conv(layer: Layer, role: str, outputs_first: bool, is_flax: bool = False) -> Reading:
    """A transposed convolution has its channels the other way round in Keras and torch alike."""
    item = layer.tensors[role]
    stored = shape_of(item)
    if len(stored) < 3:
        return []
    axes = (*range(2, len(stored)), 1, 0) if outputs_first else tuple(range(len(stored)))
    part = Part.of(item, *[permute("transpose", *axes)] * outputs_first)
    unit = _convolution(layer, part, tuple(stored[axis] for axis in axes))
    if unit.detail[0] not in (0, *unit.shape[-2:]) and not outputs_first:
        return []
    unit.channels_first = outputs_first
    is_named: object = re.search(r"transpose|deconv|up_?conv|conv_?t\b|tconv", layer.kind)
    # Flax's does not show in its shape if it keeps the channels, so less is enough for a doubt.
    if (
        is_flax
        and stored[-1] == stored[-2]
        and not re.fullmatch(r"conv_\d+", layer.kind.split("/")[-1])
    ):
        is_named = is_named or re.search(r"(\b|_)up", layer.kind) or stored[0] % 2 == 0
    is_transposed = bool(is_named) or unit.detail[0] not in (0, unit.shape[-1])
    unit.traits = frozenset(["transposed"] * bool(is_transposed) + ["flax"] * is_flax)
    return [unit]


def _as_dense(convolution: Unit, tag: str) -> Reading:
    (view,), shape = convolution.parts["kernel"].views, convolution.shape
    if convolution.traits & {"transposed"}:
        return []
    part = Part((replace(view, steps=view.steps + reshape(shape, shape[-2:])),))
    unit = _affine(convolution.layer, part, shape[-2:], convolution.parts.get("bias"), tag)
    return [replace(unit, channels_first=convolution.channels_first)]


def _depthwise(layer: Layer, role: str, *, with_bias: bool = True) -> Reading:
    item = layer.tensors[role]
    stored = shape_of(item)
    if len(stored) < 3:
        return []
    shape = (*stored[:-2], 1, stored[-2] * stored[-1])
    unit = _convolution(layer, Part.of(item, *reshape(stored, shape)), shape, with_bias)
    return [unit] if unit.detail[0] in (0, shape[-1]) else []


def _norms(layer: Layer) -> Iterator[Reading]:
    shapes = {shape_of(item) for item in layer.tensors.values()}
    for affine in ("gamma", "beta") if "affine" in layer.tensors else ("",):
        names = _NORM_ROLES | {"affine": affine}
        found = {names.get(role, role): item for role, item in layer.tensors.items()}
        known = set(found) <= {"gamma", "beta", "mean", "variance"}
        if known and len(found) == len(layer.tensors) and len(shapes) == 1:
            (stored,) = shapes
            shape = _squeezed(stored)
            parts = {role: Part.of(item, *reshape(stored, shape)) for role, item in found.items()}
            yield [Unit(layer, "norm", shape, parts, detail=(*sorted(parts),))]


def choose(ours: Sequence[Readings], theirs: Sequence[Readings]) -> tuple[list[Unit], list[Unit]]:
    """Take for each layer of the two sides its first reading that the other side can match."""

    def fits(reading: Reading, known: set[object]) -> bool:
        return all(unit.signature in known for unit in reading)

    def signatures(readings: Iterable[Reading]) -> set[object]:
        return {unit.signature for reading in readings for unit in reading}

    first, second = list(map(next, ours)), list(map(next, theirs))
    known = signatures(first)
    options = [
        [r] if fits(r, known) else [r, *rest] for r, rest in zip(second, theirs, strict=True)
    ]
    # A tensor with no role may also stand for part of a layer that nothing else fits.
    usual, any_way = signatures(second), signatures(chain(*options))
    chosen = []
    for reading, rest in zip(first, ours, strict=True):
        known = any_way if "" in reading[0].layer.tensors else usual
        chosen.append(next((r for r in chain([reading], rest) if fits(r, known)), reading))
    known = signatures(chosen)
    picked = (next((r for r in each if fits(r, known)), each[0]) for each in options)
    return list(chain(*chosen)), list(chain(*picked))

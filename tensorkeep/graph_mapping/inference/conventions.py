"""List the ways to read each layer as units, given its framework's layout and its shapes."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

from tensorkeep.graph_mapping.inference import fusions, kernels, layers, recurrent
from tensorkeep.graph_mapping.inference.evidence import Evidence
from tensorkeep.graph_mapping.inference.fusions import QKV
from tensorkeep.graph_mapping.inference.kernels import Reading
from tensorkeep.graph_mapping.inference.layers import STACKED, Layer, shape_of
from tensorkeep.graph_mapping.inference.units import Part, Unit, permute, reshape
from tensorkeep.graph_mapping.table import Item
from tensorkeep.graph_mapping.words import Token
from tensorkeep.lazy import np
from tensorkeep.regions import Shape

_CHANNELS_LAST = ("tensorflow", "keras", "jax")
_CELLS = (recurrent.keras_cell, recurrent.torch_cell, recurrent.flax_cell, recurrent.tf1_gru)
_NO_COUNT = str.maketrans("", "", "0123456789_")
_OUTPUT_NAMES = frozenset({"out", "output", "o", "wo"})
#: Trained scales are all but always positive. Shifts begin at 0, and go either way.
_LEAST_SHARE_OF_SHIFTS_NOT_POSITIVE = 0.1


class Conventions:
    """Reads the layers of one checkpoint, using what all of them show of its layout."""

    def __init__(self, found: Sequence[Layer], evidence: Evidence) -> None:
        self._layers, self._evidence, self._framework = found, evidence, evidence.framework
        self._shapes = {shape_of(item) for layer in found for item in layer.tensors.values()}
        self._keys = {item.key for layer in found for item in layer.tensors.values()}

    @cached_property
    def _votes(self) -> dict[tuple[object, ...], set[bool]]:
        """Whether outputs come first in kernels whose shapes show it, by spelling and by name."""
        votes: dict[tuple[object, ...], set[bool]] = defaultdict(set)
        downs = {layer.path[:-1]: layer for layer in self._layers if layer.purpose == "down"}
        for layer in self._layers:
            shown = _shown_by_bias(layer)
            shown = _shown_by_halves(layer, downs.get(layer.path[:-1])) if shown is None else shown
            if shown is not None:
                votes[layer.spelling,].add(shown)
                votes[layer.spelling, _own_words(layer)].add(shown)
        return votes

    @cached_property
    def _attention(self) -> dict[tuple[str, ...], Layer]:
        """The layer that holds each attention's query, by the attention's scope."""
        found: dict[tuple[str, ...], Layer] = {}
        for layer in self._layers:
            inner = "in_proj_weight" not in layer.tensors
            if not inner or _projection(layer.own_name) == "query" or "query" in _members(layer):
                scope = layer.path[: len(layer.path) - inner]
                found[scope] = layer
                if scope[-1:] in (("self",), ("attention",)):
                    found.setdefault(scope[:-1], layer)
        return found

    @cached_property
    def _outputs(self) -> dict[Layer, Layer]:
        """The output projection of each attention, by that attention's query."""
        return {query: layer for layer in self._layers if (query := self._query_beside(layer))}

    @cached_property
    def _output_layers(self) -> set[Layer]:
        return set(self._outputs.values())

    def _usual(self, layer: Layer) -> bool | None:
        """Tell whether the framework puts outputs first, or None if nothing says."""
        if layer.spelling == STACKED:
            return None
        if self._framework == "torch" or (self._framework is None and layer.spelling == ".weight"):
            return True if layer.spelling in ("weight", ".weight") else None
        if self._framework in _CHANNELS_LAST:
            foreign = (".weight", "weight") if self._framework == "jax" else (".weight",)
            return None if layer.spelling in foreign else False
        return False if layer.spelling == "kernel" else None

    def _outputs_first(self, layer: Layer) -> bool | None:
        """Tell whether a matrix has its outputs on the first axis, or None if nothing says.

        A square kernel is taken to be oriented as the other kernels are, if they all agree.
        """
        if layer.use is not None and layer.use.axes:
            return layer.use.axes == (1, 0)
        if (shown := _shown_by_bias(layer)) is not None:
            return shown
        likes = [(layer.spelling, _own_words(layer)), (layer.spelling,)] if self._votes else []
        usual = self._usual(layer)
        may_be_a_table = "bias" not in layer.tensors and usual
        for like in likes[:1] if may_be_a_table else likes:
            if votes := self._votes.get(like):
                return next(iter(votes)) if len(votes) == 1 else None
        # A bare matrix is used as its author's own code pleases.
        is_bare = layer.spelling in ("w", "matrix", "")
        return None if is_bare and len(set(shape_of(layer.tensors["kernel"]))) == 1 else usual

    def _query_beside(self, layer: Layer) -> Layer | None:
        """Return the attention's query layer, if `layer` is that attention's output projection."""
        if "kernel" not in layer.tensors or layer.purpose == "down":
            return None
        for depth in (1, 2):
            scope = layer.path[:-depth]
            if (query := self._attention.get(scope)) is None or query is layer:
                continue
            own = {word for part in layer.path[-depth:] for word in re.split("[_-]", part.lower())}
            names = {"proj", "projection", "dense"} if depth == 1 and scope else set()
            is_other = _projection(layer.own_name) or _members(layer)[:1] in (("query",), ("key",))
            if own & (names | _OUTPUT_NAMES) and not is_other and _undoes(layer, query):
                return query
        return None

    def _tag(self, layer: Layer) -> str:
        return _projection(layer.own_name) or "attention output" * (layer in self._output_layers)

    def _width_beside(self, layer: Layer) -> Shape:
        """Return the shape of the output kernel of the attention that a layer is part of."""
        output = self._outputs.get(self._attention.get(layer.path[:-1], layer))
        return shape_of(output.tensors["kernel"]) if output else ()

    @cached_property
    def _lone_weights(self) -> tuple[str, ...]:
        """Return what a batch norm's only weight may be, which Keras 3 does not record."""
        found = [x.tensors["affine"] for x in self._layers if "affine" in x.tensors][:32]
        if self._evidence.read is None:
            return ("beta", "gamma")
        numbers = np.concatenate([self._evidence.read(layers.first_key(i)) for i in found], None)
        if np.mean(numbers <= 0) >= _LEAST_SHARE_OF_SHIFTS_NOT_POSITIVE:
            return ("beta",)
        return ("gamma",) if np.all(numbers == 1) else ("beta", "gamma")

    def readings(self, layer: Layer) -> Iterator[Reading]:
        """Give the ways to read a layer: the usual one first, and last one unit per tensor."""
        is_read = False
        for reading in filter(None, self._readings(layer)):
            is_read = True
            yield reading
        units = [self._alone(layer, role, item) for role, item in layer.tensors.items()]
        for unit in units if is_read else ():
            unit.traits |= {"apart"}
        yield units

    def _readings(self, layer: Layer) -> Iterator[Reading]:
        roles = set(layer.tensors)
        main = roles - {"bias"}
        weights = {role for role in roles if not role.endswith("bias")}
        for cell in _CELLS if len(main) > 1 else ():
            if unit := cell(layer):
                yield [unit]
        if roles & {"in_proj_weight", "q_proj_weight"}:
            yield fusions.torch_attention(layer)
        elif main == {"depthwise_kernel", "pointwise_kernel"}:
            pointwise = kernels.conv(layer, "pointwise_kernel", False)
            depthwise = kernels.depthwise(layer, "depthwise_kernel", with_bias=False)
            units = enumerate(depthwise + pointwise if depthwise and pointwise else [])
            yield [replace(unit, suffix=(Token("", (number,)),)) for number, unit in units]
        elif main == {"depthwise_kernel"}:
            yield kernels.depthwise(layer, "depthwise_kernel")
        elif weights == {"kernel"} and len(shape_of(layer.tensors["kernel"])) > 1:
            yield from self._kernel_readings(layer)
        elif roles == {"table", "kernel"} and layer.spelling == "kernel":
            table, head = (
                self._alone(layer, role, layer.tensors[role]) for role in ("table", "kernel")
            )
            yield [table, replace(head, purpose="head")]
        elif len(roles) == 1 and len(shape_of(item := next(iter(layer.tensors.values())))) > 1:
            yield [alone := self._alone(layer, min(roles), item)]
            if "table" in alone.traits and alone.kind == "matrix" and len(shape_of(item)) == 2:
                yield [kernels.turned(alone)]
            is_mirrored = len(shape_of(item)) == 2 and shape_of(item)[::-1] in self._shapes
            if roles == {""} and not is_mirrored and not layer.purpose.endswith("table"):
                for reading in self._kernel_readings(replace(layer, tensors={"kernel": item})):
                    yield [replace(unit, layer=layer) for unit in reading]
        if len(roles) > 1:
            yield from kernels.norms(layer, self._lone_weights if "affine" in roles else ("",))

    def _kernel_readings(self, layer: Layer) -> Iterator[Reading]:
        shape, tag = shape_of(layer.tensors["kernel"]), self._tag(layer)
        bias = shape_of(layer.tensors["bias"]) if "bias" in layer.tensors else None
        first = self._outputs_first(layer) if len(shape) == 2 else self._usual(layer)
        if len(shape) == 2:
            is_tf = self._framework == "tensorflow" and bias is not None
            own = layer.kind.rpartition("/")[2] if is_tf else ""
            named = 4 if "lstm" in own else int("rnn_cell" in own)
            if named and (cell := recurrent.tf1_cell(layer, named)):
                yield [cell]
            is_embedding = "embedding" in layer.words and layer.spelling != "kernel"
            if is_embedding and bias is None and not first:
                yield [self._alone(layer, "table", layer.tensors["kernel"])]
            for guess in [first] if first is not None else [False, True]:
                dense = kernels.dense(layer, tag, guess, known=first is not None)
                is_customary = fusions.is_customary(_members(layer))
                yield from self._fused(layer, dense[0]) if dense and is_customary else ()
                yield dense
                yield from self._fused(layer, dense[0]) if dense and not is_customary else ()
            if is_tf and not named and (cell := recurrent.tf1_cell(layer, 4)):
                yield [cell]
            return
        if layer.use is not None:
            yield from kernels.exported_convs(layer, layer.use, tag)
            return
        if not first and fusions.is_customary(_members(layer)):
            yield fusions.along_an_axis(layer, _members(layer))
        output = self._width_beside(layer)
        if len(shape) == len(output) == 3 and tag in QKV and shape[0] != output[2] == shape[1]:
            yield kernels.with_heads(layer, tag, heads_first=True)
        if len(shape) == 3 and tag and not first and (shape[0] > 1 or len(output) == 3):
            yield kernels.with_heads(layer, tag) if shape[0] > 1 or output[1] < output[2] else []
        elif bias and len(bias) == 2:
            yield kernels.with_heads(layer, tag)
        if self._framework == "keras" and layer.spelling == "w":
            return  # Keras 1 does not record its order of axes, nor whether Theano flipped them.
        if first is None and bias is not None and (shape[0] == bias[0]) != (shape[-1] == bias[0]):
            first = shape[0] == bias[0] if self._framework != "mlx" else None
        if first is None and (len(set(shape[:2] + shape[-2:])) == 1 or self._framework == "mlx"):
            return
        if not first and "depthwise" in layer.kind:
            yield kernels.depthwise(layer, "kernel")
        for guess in [first] if first is not None else [False, True]:
            convolution = kernels.conv(layer, "kernel", guess, self._framework == "jax")
            yield convolution
            if convolution:
                yield kernels.as_dense(convolution[0], tag)
            if convolution and convolution[0].traits >= {"transposed", "flax"}:
                yield [kernels.turned(convolution[0])]
        if not first:
            yield kernels.depthwise(layer, "kernel")

    def _fused(self, layer: Layer, whole: Unit) -> Iterator[Reading]:
        """Give the ways to split a dense layer whose name says that it fuses several.

        The queries are as wide as the input of the attention's output, or else as the model.
        """
        kernel, bias, names = layer.tensors["kernel"], layer.tensors.get("bias"), _members(layer)
        if not names or whole.is_table or (bias and shape_of(bias)[-1:] != (whole.outputs,)):
            return
        output = self._width_beside(layer)
        queries = [math.prod(output) // max(whole.inputs, 1)] if output else [whole.inputs]
        traits = whole.traits & {"unoriented"}
        traits |= {"interleaved"} if f"{kernel.key}_bias" in self._keys else set()
        found = fusions.side_by_side(
            layer, names, kernel, bias, bool(whole.channels_first), queries
        )
        for reading in found:
            yield [replace(unit, traits=unit.traits | traits) for unit in reading]

    def _alone(self, layer: Layer, role: str, item: Item) -> Unit:
        """Read one tensor with no regard to the others."""
        shape = shape_of(item)
        if role == "kernel" and len(shape) > 1 and len(layer.tensors) > 1:
            for reading in self._kernel_readings(replace(layer, tensors={role: item})):
                if len(reading) == 1:
                    return replace(reading[0], layer=layer)
        is_table = role == "table" or "embedding" in layer.words or layer.purpose.endswith("table")
        squeezed = kernels.squeeze(shape)
        is_batched = (is_table or not role) and len(shape) == 3 and shape[1:] == squeezed
        if (len(shape) == 2 and role in ("table", "")) or is_batched:
            # As torch's, which may be a table or a dense layer.
            part = Part.of(item, *reshape(shape, shape[-2:]), permute("transpose", 1, 0))
            traits = frozenset({"table"} if is_table or is_batched else {"unoriented"})
            traits |= {"mirrored"} if shape[::-1] in self._shapes else set()
            return Unit(layer, "matrix", shape[-2:], {"kernel": part}, traits=traits)
        if len(squeezed) == 1:
            tag = {**kernels.NORM_ROLES, "affine": "", "table": ""}.get(role, role)
            part = Part.of(item, *reshape(shape, squeezed))
            return Unit(layer, "vector", squeezed, {"value": part}, tag)
        return Unit(
            layer,
            "other",
            shape,
            {"value": Part.of(item)},
            detail=(role in kernels.NORM_ROLES and role,),
        )


def _own_words(layer: Layer) -> str:
    return layer.own_name.translate(_NO_COUNT)


def _shown_by_bias(layer: Layer) -> bool | None:
    """Tell whether a matrix has its outputs first, if its bias's length shows that."""
    if layer.tensors.keys() != {"kernel", "bias"}:
        return None
    kernel, bias = shape_of(layer.tensors["kernel"]), shape_of(layer.tensors["bias"])
    if len(kernel) != 2 or kernel[0] == kernel[1] or bias not in (kernel[:1], kernel[1:]):
        return None
    return bias == kernel[:1]


def _shown_by_halves(layer: Layer, down: Layer | None) -> bool | None:
    """Tell whether a fused gate and up projection has its outputs first, if `down` shows that.

    It has twice as many outputs as the down projection has inputs.
    """
    if down is None or set(_members(layer)) != {"gate", "up"} or "kernel" not in down.tensors:
        return None
    fused, (*_, rows, columns) = shape_of(layer.tensors["kernel"]), shape_of(down.tensors["kernel"])
    return {(2 * columns, rows): True, (columns, 2 * rows): False}.get(fused)  # type: ignore[arg-type]


@lru_cache(maxsize=1 << 12)
def _projection(name: str) -> str:
    own = re.sub(
        r"(?i)\A(to|attn|attention|linear)_|_?(dense|proj(ection|ector)?|lin(ear)?|layer)\Z",
        "",
        name.strip("_"),
    )
    return next((n for n in QKV if own.lower() in (n, n[0], "w" + n[0], "w_" + n[0])), "")


def _members(layer: Layer) -> tuple[str, ...]:
    return fusions.members(layer.own_name) if "kernel" in layer.tensors else ()


def _undoes(output: Layer, query: Layer) -> bool:
    """Tell whether a kernel could take an attention's heads back to the width of its input."""
    ours = shape_of(output.tensors["kernel"])
    theirs = max(map(shape_of, query.tensors.values()), key=len)
    if len(ours) < 2 or len(theirs) < 2:
        return False
    if math.prod(ours) == math.prod(theirs):
        return bool({ours[0], ours[-1]} & set(theirs))
    if len(ours) > 2 or len(set(ours)) == 1:
        width = theirs[0] if theirs[0] > 1 and len(theirs) > 2 else min(theirs[-2:])
        return width in (ours[0], ours[-1])
    # Fused queries need not be as wide as the model, but a feed-forward layer's name would say so.
    return "attention" in output.words and "mlp" not in output.words and bool({*ours} & {*theirs})

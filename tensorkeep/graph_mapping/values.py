"""Lazy expressions over stored tensors, whose dtype and shape are known before any read.

Making a value that does not fit its inputs raises ValueError.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from tensorkeep import dtypes
from tensorkeep.dtypes import Array
from tensorkeep.errors import RuleError
from tensorkeep.graph_mapping import dequantize
from tensorkeep.graph_mapping.placements import Placement
from tensorkeep.lazy import np
from tensorkeep.quantization import AFFINE, GGML, Quantization
from tensorkeep.regions import Region, Shape
from tensorkeep.tensors import TensorInfo


@dataclass(frozen=True, slots=True)
class Stored:
    """A tensor of the source or of the template, as it is."""

    info: TensorInfo
    key: str
    #: The name of the checkpoint that it is in. A conversion has a "source" and a "template".
    side: str = "source"
    #: If it is quantized: how, and the tensors that hold its scales, by key.
    quantized: tuple[Quantization, Mapping[str, TensorInfo]] | None = field(
        default=None, compare=False
    )
    #: Its checkpoint's reader, if a rule opened that itself.
    reader: Any = field(default=None, compare=False)

    def __str__(self) -> str:
        if self.reader is not None:
            return f"{self.side}({self.key!r})"
        return repr(self.key) if self.side == "source" else "the template"


@dataclass(frozen=True, slots=True)
class Tiling:
    """How to compute a value a region at a time. All inputs but the first are small, and whole."""

    #: Takes the region, the part of the first input that it needs, and the other inputs.
    make: Callable[..., Array]
    needs: Callable[[Region], Region]


@dataclass(frozen=True, slots=True)
class Computed:
    """A tensor that `function` computes from the arrays of `inputs`."""

    info: TensorInfo
    inputs: tuple[Value, ...]
    function: Callable[..., Array] = field(compare=False)
    #: In the notation that `expressions` reads. Each {} stands for the inputs.
    description: str
    #: Whether any region of the result follows from the same region of each input.
    elementwise: bool = False
    tiling: Tiling | None = field(default=None, compare=False)
    #: If it only moves elements, what gives the places that its inputs go to.
    placements: Callable[[], Sequence[Placement]] | None = field(default=None, compare=False)
    #: Whether it has the elements of its input in the same C order.
    is_reshape: bool = False

    def __str__(self) -> str:
        return self.description.replace("{}", ", ".join(map(_operand, self.inputs)))


Value = Stored | Computed


def _operand(value: Value) -> str:
    if isinstance(value, Stored) and value.side == "template":
        return f"template({value.key!r})"
    return str(value)


def stored_in(value: Value) -> list[Stored]:
    """Return the stored tensors that `value` is made from."""
    if isinstance(value, Stored):
        return [value]
    return [each for inner in value.inputs for each in stored_in(inner)]


def is_local(value: Value) -> bool:
    """Tell whether `value` has the elements of one stored tensor, in their places."""
    if isinstance(value, Stored):
        return True
    return bool(value.elementwise or value.tiling) and is_local(value.inputs[0])


def quantized_in(value: Value) -> list[Stored]:
    """Return the quantized tensors whose stored numbers `value` takes without dequantizing."""
    if isinstance(value, Stored):
        return [value] if value.quantized else []
    return [] if value.tiling else [each for x in value.inputs for each in quantized_in(x)]


def weights_info(value: Value) -> TensorInfo:
    """Return the dtype and the shape of `value`, or of its weights if it is quantized."""
    if isinstance(value, Stored) and value.quantized:
        return TensorInfo("float32", value.quantized[0].shape or value.info.shape)
    return value.info


def tiled(
    info: TensorInfo,
    inputs: tuple[Value, ...],
    make: Callable[..., Array],
    description: str,
    needs: Callable[[Region], Region] = lambda region: region,
) -> Value:
    """Return a value that is computed a region at a time, as `Tiling` describes."""
    whole = partial(make, Region.whole(info.shape))
    return Computed(info, inputs, whole, description, tiling=Tiling(make, needs))


def evaluate(value: Value, read: Callable[[Stored], Array]) -> Array:
    if isinstance(value, Stored):
        return read(value)
    return value.function(*(evaluate(inner, read) for inner in value.inputs))


def zero(info: TensorInfo) -> Value:
    return Computed(info, (), lambda: np.zeros(info.shape, info.numpy_dtype), "0")


def full(info: TensorInfo, number: float) -> Value:
    description = f"full({list(info.shape)}, {number}, {info.dtype!r})"
    return Computed(info, (), lambda: np.full(info.shape, number, info.numpy_dtype), description)


def combined(operation: Literal["add", "subtract", "multiply"], terms: Sequence[Value]) -> Value:
    info = terms[0].info
    if len(terms) != 2 or terms[1].info != info or info.itemsize is None:
        raise ValueError(f"{operation} takes two numeric tensors of one shape and dtype")

    def function(a: Array, b: Array) -> Array:
        return np.asarray(getattr(np, operation)(a, b), a.dtype)

    return Computed(info, tuple(terms), function, f"{operation}({{}})")


def checked_axis(axis: int, info: TensorInfo) -> int:
    """Return `axis` as a number from 0 up. Raises ValueError if the shape has no such axis."""
    if not -len(info.shape) <= axis < len(info.shape):
        raise ValueError(f"its shape {info.shape} has no axis {axis}")
    return axis % len(info.shape)


def _resized(info: TensorInfo, axis: int, length: int) -> TensorInfo:
    return replace(info, shape=(*info.shape[:axis], length, *info.shape[axis + 1 :]))


def _moved(
    info: TensorInfo,
    inputs: Sequence[Value],
    function: Callable[..., Array],
    description: str,
    placements: Callable[[], Sequence[Placement]],
) -> Value:
    return Computed(info, tuple(inputs), function, description, placements=placements)


def _whole_as(value: Value, axes: Sequence[int], flips: Sequence[int] = ()) -> list[Placement]:
    whole = Region.whole(value.info.shape)
    return [Placement(0, whole, whole.start, axes, flips)]


def _along(axis: int, rank: int, offset: int) -> Shape:
    return tuple(offset * (each == axis) for each in range(rank))


def transposed(value: Value, axes: Sequence[int] | None = None) -> Value:
    shape = value.info.shape
    axes = range(len(shape))[::-1] if axes is None else axes
    order = [checked_axis(axis, value.info) for axis in axes]
    if sorted(order) != list(range(len(shape))):
        raise ValueError(f"{order} is not an order of the axes of its shape {shape}")
    info = replace(value.info, shape=tuple(shape[axis] for axis in order))
    description, placements = f"transpose({{}}, {order})", partial(_whole_as, value, order)
    return _moved(info, [value], lambda x: x.transpose(order), description, placements)


def flipped(value: Value, axes: Sequence[int]) -> Value:
    found = sorted({checked_axis(axis, value.info) for axis in axes})
    description = f"flip({{}}, {found})"
    placements = partial(_whole_as, value, range(len(value.info.shape)), found)
    return _moved(value.info, [value], lambda x: np.flip(x, (*found,)), description, placements)


def reshaped(value: Value, shape: Sequence[int]) -> Value:
    known = math.prod(side for side in shape if side != -1)
    sides = tuple(value.info.size // max(known, 1) if side == -1 else side for side in shape)
    if list(shape).count(-1) > 1 or min((*sides, 0)) < 0 or math.prod(sides) != value.info.size:
        raise ValueError(f"its shape {value.info.shape} cannot become {tuple(shape)}")
    info = replace(value.info, shape=sides)
    description = f"reshape({{}}, {list(sides)})"
    return Computed(info, (value,), lambda x: x.reshape(sides), description, is_reshape=True)


def with_shape(value: Value, shape: tuple[int, ...]) -> Value:
    """Reshape `value`, unless it has that shape already."""
    return value if value.info.shape == shape else reshaped(value, shape)


def split(value: Value, axis: int, count: int, sizes: Sequence[int] | None) -> list[Value]:
    axis = checked_axis(axis, value.info)
    total = value.info.shape[axis]
    lengths = [total // count] * count if sizes is None else list(sizes)
    if len(lengths) != count or sum(lengths) != total or min(lengths) < 0:
        parts = f"{count} equal parts" if sizes is None else f"{count} parts of sizes {lengths}"
        raise ValueError(f"axis {axis} of its shape {value.info.shape} does not make {parts}")
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    return [cut(value, axis, start, stop) for start, stop in bounds]


def _slab(value: Value, axis: int, start: int, stop: int) -> Region:
    starts = _along(axis, len(value.info.shape), start)
    return Region(starts, _resized(value.info, axis, stop - start).shape)


def cut(value: Value, axis: int, start: int, stop: int) -> Value:
    """Return the range from `start` to `stop` along `axis`."""
    return boxed(value, _slab(value, checked_axis(axis, value.info), start, stop))


def boxed(value: Value, region: Region) -> Value:
    """Return one region of `value`."""
    if not region.fits(value.info.shape):
        raise ValueError(f"{region} is outside its shape {value.info.shape}")
    info, rank = replace(value.info, shape=region.shape), len(region.shape)

    def placements() -> list[Placement]:
        return [Placement(0, region, (0,) * rank, range(rank))]

    return _moved(info, [value], region.view, f"{{}}{region}", placements)


def concatenated(values: Sequence[Value], axis: int) -> Value:
    axis = checked_axis(axis, values[0].info)
    ranks = {len(each.info.shape) for each in values}
    if len(ranks) > 1 or len({_resized(each.info, axis, 0) for each in values}) > 1:
        found = ", ".join(f"{each.info.dtype} {each.info.shape}" for each in values)
        raise ValueError(f"{found} cannot be joined along axis {axis}")
    info = _resized(values[0].info, axis, sum(each.info.shape[axis] for each in values))
    description = f"concatenate({{}}, axis={axis})"

    def placements() -> list[Placement]:
        rank, shapes = len(info.shape), [each.info.shape for each in values]
        offsets = itertools.accumulate((shape[axis] for shape in shapes), initial=0)
        return [
            Placement(number, Region.whole(shape), _along(axis, rank, offset), range(rank))
            for number, (shape, offset) in enumerate(zip(shapes, offsets, strict=False))
        ]

    return _moved(info, values, lambda *x: np.concatenate(x, axis), description, placements)


def stacked(values: Sequence[Value], axis: int) -> Value:
    if len({each.info for each in values}) > 1:
        found = ", ".join(dict.fromkeys(f"{each.info.dtype} {each.info.shape}" for each in values))
        raise ValueError(f"{found} cannot be stacked")
    info = values[0].info
    axis = checked_axis(axis, replace(info, shape=(*info.shape, 1)))
    info = replace(info, shape=(*info.shape[:axis], len(values), *info.shape[axis:]))

    def placements() -> list[Placement]:
        whole, rank = Region.whole(values[0].info.shape), len(info.shape)
        axes = [*range(axis), None, *range(axis, rank - 1)]
        return [Placement(n, whole, _along(axis, rank, n), axes) for n in range(len(values))]

    description = f"stack({{}}, axis={axis})"
    return _moved(info, values, lambda *x: np.stack(x, axis), description, placements)


def indexed(value: Value, axis: int, index: int) -> Value:
    """Return one slice of a stack, without the axis."""
    axis, shape = checked_axis(axis, value.info), value.info.shape
    if not 0 <= index < shape[axis]:
        raise ValueError(f"{index} is outside axis {axis} of its shape {shape}")
    info = replace(value.info, shape=shape[:axis] + shape[axis + 1 :])
    description = f"{{}}[{':, ' * axis}{index}]"
    part = _slab(value, axis, index, index + 1)

    def placements() -> list[Placement]:
        axes = [each for each in range(len(shape)) if each != axis]
        return [Placement(0, part, (0,) * len(axes), axes)]

    return _moved(info, [value], lambda x: part.view(x).squeeze(axis), description, placements)


def reordered(value: Value, axis: int, order: Sequence[int]) -> Value:
    """Cut `axis` into equal blocks, and put block `order[i]` at position i."""
    if not order or sorted(order) != list(range(len(order))):
        raise ValueError(f"{list(order)} does not list each block from 0 up once")
    split(value, axis, len(order), None)

    def function(array: Array) -> Array:
        blocks = np.split(array, len(order), axis)
        return np.concatenate([blocks[number] for number in order], axis)

    def placements() -> list[Placement]:
        at, rank = checked_axis(axis, value.info), len(value.info.shape)
        size = value.info.shape[at] // len(order)
        sources = (_slab(value, at, number * size, (number + 1) * size) for number in order)
        return [
            Placement(0, source, _along(at, rank, place * size), range(rank))
            for place, source in enumerate(sources)
        ]

    description = f"reorder({{}}, {list(order)}, axis={axis})"
    return _moved(value.info, [value], function, description, placements)


def cast(value: Value, dtype: str, where: str) -> Value:
    """Return `value` in another dtype. A quantized tensor is dequantized.

    If it turns out not to fit once it is read, the error begins with `where`.
    """
    if quantized_in(value):
        value = _dequantized(value, dtype)
    if value.info.dtype == dtype:
        return value
    if value.info.itemsize is None or ("complex" in value.info.dtype and "complex" not in dtype):
        raise ValueError(f"{value.info.dtype} cannot be cast to {dtype}")

    def function(array: Array) -> Array:
        try:
            return dtypes.cast(array, dtype)
        except ValueError as error:
            raise RuleError(
                f"{where}: the cast overflows or changes a value: {error}. Nothing was written. "
                "Choose a wider dtype, or leave this tensor out of the cast.",
                keys=(each.key for each in stored_in(value)),
            ) from error

    return Computed(TensorInfo(dtype, value.info.shape), (value,), function, f"{dtype}({{}})", True)


def _dequantized(value: Value, dtype: str) -> Value:
    """Return the weights that a quantized tensor stands for, in float32."""
    if not isinstance(value, Stored) or not dtypes.is_floating(dtype):
        raise ValueError("it is quantized, so cast it to a floating type before any other change")
    assert value.quantized is not None
    how, infos = value.quantized
    stored, info = value.info.shape, weights_info(value)
    if how.scheme.startswith(GGML):
        kind = dequantize.ggml_type(how.scheme.removeprefix(GGML), stored, info.shape)

        def rows(shape: Shape, region: Region) -> Region:
            return Region((*region.start[:-1], 0), (*region.shape[:-1], shape[-1]))

        def decode(region: Region, blocks: Array) -> Array:
            return region.view(dequantize.ggml(kind, blocks), rows(info.shape, region))

        return tiled(info, (value,), decode, "float32({})", partial(rows, stored))
    if how.scheme != AFFINE or info.shape != stored or infos.keys() != set(how.keys):
        raise ValueError(f"it is quantized as {how.scheme!r}, which cannot be dequantized here")

    def numbers(given: Sequence[float] | str) -> Value:
        if isinstance(given, str):
            found: Value = Stored(infos[given], given, value.side)
        else:
            listed = TensorInfo("float64", (len(given),))
            found = Computed(listed, (), partial(np.array, given, np.float64), "")
        dequantize.check_affine(how, stored, found.info.shape)
        return found

    inputs = (value, numbers(how.scale), numbers(how.zero_point or (0,)))
    return tiled(info, inputs, partial(dequantize.affine, how), f"float32({_operand(value)})")

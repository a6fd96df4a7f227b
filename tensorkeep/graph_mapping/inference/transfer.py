"""Build the recipes that turn a source unit into a target unit, or say why that is uncertain."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tensorkeep.graph_mapping import values
from tensorkeep.graph_mapping.inference import answers
from tensorkeep.graph_mapping.inference.flattening import Flattening
from tensorkeep.graph_mapping.inference.layers import is_rearranged, shape_of
from tensorkeep.graph_mapping.inference.units import Cut, Part, Piece, Unit, without_shared_steps
from tensorkeep.graph_mapping.table import Getter, Recipe
from tensorkeep.graph_mapping.values import Value

#: A change to a part's canonical value between reading and writing it.
Change = Callable[[Value], Value]


def obstacle(source: Unit, target: Unit, name: str) -> str:
    """Return why it is uncertain how to convert the part `name`, or "" if it is certain."""
    traits, one_sided = source.traits | target.traits, source.traits ^ target.traits
    if source.kind == target.kind == "vector" and len({source.tag, target.tag} - {""}) > 1:
        return f"one is a {source.tag} and the other a {target.tag}"
    if "unknown reset" in one_sided:
        return "a GRU with no bias does not show whether it has reset_after"
    if (
        "scale or shift" in one_sided
        and source.detail != target.detail
        and name in ("gamma", "beta")
    ):
        return "nothing shows whether the norm's only weight is its scale or its shift"
    if "interleaved" in one_sided:
        return "the fused layers may take turns row by row"
    if name != "kernel":
        return ""
    if "turned" in traits and "table" in traits:
        return "the table lies the other way round"
    if {"table", "dense"} <= traits and "tied" not in traits:
        return "one is an embedding and the other a dense layer"
    if "unoriented" in traits and not _is_table(source, target):
        is_alike = "unoriented" not in one_sided and source.layer.spelling == target.layer.spelling
        has_no_role = "" in source.layer.tensors | target.layer.tensors
        is_square = any(len(set(shape_of(u.parts[name].items[0]))) == 1 for u in (source, target))
        # Its shape tells, unless its side also has that shape reversed, for another purpose.
        is_shown = (has_no_role and "mirrored" not in traits) or (
            source.purpose == target.purpose != "" and not is_square
        )
        if not (is_alike or is_shown):
            return "nothing shows which of the kernel's axes is its input"
    if "transposed" in traits and "flax" in one_sided:
        return "Flax flips a transposed convolution's window, unless transpose_kernel was set"
    if "heads" in traits - one_sided:
        ours, theirs = (sorted(shape_of(u.parts[name].items[0])) for u in (source, target))
        return "the two have different numbers of heads" * (ours != theirs)
    return ""


def _is_table(source: Unit, target: Unit) -> bool:
    traits = source.traits | target.traits
    named = "dense or table" in traits and "embedding" in source.words | target.words
    return (source.is_table or target.is_table or named) and "dense" not in traits


def pieces(
    source: Unit, target: Unit, name: str, change: Change | None = None
) -> dict[Piece, Recipe]:
    """Return how each view of the target's part is made. A plain copy is of the whole tensor."""
    ours, theirs = source.parts[name], target.parts[name]
    if change is None and ours.has_form_of(theirs):
        copies = zip(theirs.pieces, ours.items, strict=True)
        return {place: Recipe((item,), "") for place, item in copies}
    if len(ours.items) == len(theirs.items) == 1 and change is None:
        (item,), (wanted,) = ours.items, theirs.items
        # What a rule has rearranged is taken to lie as the template's does, if it has that shape.
        fits = item.value is not None and item.value.info.shape == shape_of(wanted)
        if fits and (is_rearranged(item) or (name == "kernel" and _is_table(source, target))):
            return {theirs.pieces[0]: Recipe((item,), "")}
    if change is None:
        ours, theirs = without_shared_steps(ours, theirs)
    folds = name == "bias" and "folded biases" in target.traits - source.traits
    extra = source.parts["recurrent_bias"] if folds else None

    def canonical(get: Getter) -> Value:
        value = ours.read(get) if extra is None else _folded(ours, extra, get)
        return value if change is None else change(value)

    return written(theirs, Recipe((*ours.items, *(extra.items if extra else ())), "", canonical))


def written(part: Part, canonical: Recipe) -> dict[Piece, Recipe]:
    """Return how each view of `part` is made from a recipe for its canonical value."""

    def build(number: int, get: Getter) -> Value:
        return list(part.write(canonical.value(get), get))[number]

    return {
        place: replace(canonical, build=partial(build, n)) for n, place in enumerate(part.pieces)
    }


def _folded(bias: Part, recurrent: Part, get: Getter) -> Value:
    """Return a Flax GRU's bias: for its two gates, the sum of the input and recurrent biases."""
    first, second = (values.split(part.read(get), 0, 3, None) for part in (bias, recurrent))
    sums = [values.combined("add", [first[gate], second[gate]]) for gate in (0, 1)]
    return values.concatenated([*sums, first[2]], 0)


def joined(cuts: Sequence[Cut], found: Sequence[Recipe]) -> Recipe:
    """Join the recipes for the cuts of one tensor, which are in order."""

    def cut_out(recipe: Recipe, cut: Cut) -> Recipe:
        if recipe.build is not None:
            return recipe
        return replace(recipe, build=lambda get: values.cut(recipe.value(get), *cut))

    join = partial(values.concatenated, axis=cuts[0][0])
    whole = answers.joined(join, list(map(cut_out, found, cuts)))
    is_copy = len(whole.items) == 1 and all(each.build is None for each in found)
    return replace(whole, build=None) if is_copy else whole


def _of_flax(source: Unit, target: Unit, name: str) -> list[Change | None]:
    """Return the changes that a transposed convolution may need, to or from Flax.

    By default Flax's transposed convolution has its window flipped and its channels swapped.
    """
    *window, a, b = range(len(target.shape))

    def flipped(value: Value) -> Value:
        return values.flipped(value, window)

    if name != "kernel":
        return [None]
    if "turned" in source.traits | target.traits:
        return [flipped]
    return [lambda value: flipped(values.transposed(value, (*window, b, a))), None]


def alternatives(
    source: Unit, target: Unit, name: str, flattened: Mapping[Unit, Flattening]
) -> Iterator[Change | None]:
    """Give the ways in which a part that is in doubt might carry over."""
    flattening, traits = flattened.get(target), source.traits | target.traits
    if flattening is None or name not in flattening.axes:
        if "transposed" in traits and "flax" in source.traits ^ target.traits:
            yield from _of_flax(source, target, name)
            return
        yield None
        square = name == "kernel" and len(target.shape) == 2 and len(set(target.shape)) == 1
        if square and "unoriented" in traits:
            yield values.transposed
        return
    axis, channels = flattening.axes[name], flattening.channels

    def moved(value: Value) -> Value:
        shape = value.info.shape
        sides = [channels, -1] if flattening.source_has_channels_first else [-1, channels]
        order = [*range(len(shape) + 1)]
        order[axis : axis + 2] = axis + 1, axis
        split = values.reshaped(value, [*shape[:axis], *sides, *shape[axis + 1 :]])
        return values.reshaped(values.transposed(split, order), shape)

    yield from [moved, None] if channels else [None]

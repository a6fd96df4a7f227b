"""From a pair of units to the recipes of the template's tensors, or to the reason why not."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tensorkeep.graph_mapping import values
from tensorkeep.graph_mapping.inference.layers import shape_of
from tensorkeep.graph_mapping.inference.parts import Cut, Part, Unit, without_shared_steps
from tensorkeep.graph_mapping.inference.spatial import Flattening
from tensorkeep.graph_mapping.table import Getter, Item, Recipe
from tensorkeep.graph_mapping.values import Value

#: Changes a part's neutral value on its way.
Change = Callable[[Value], Value]


@dataclass(frozen=True, slots=True)
class Share:
    """What one pair gives to a tensor: all of it, or the cuts of it that `build` returns."""

    items: tuple[Item, ...]
    build: Callable[[Getter], list[tuple[Cut | None, Value]]] | None = None


def obstacle(source: Unit, target: Unit, name: str) -> str:
    """Return why the files do not say how the part `name` carries over, if they do not."""
    traits, one_sided = source.traits | target.traits, source.traits ^ target.traits
    if source.kind == "vector" and len({source.tag, target.tag} - {""}) > 1:
        return f"one is a {source.tag} and the other a {target.tag}"
    if "unknown reset" in one_sided:
        return "a GRU with no bias does not show whether it has reset_after"
    if name != "kernel":
        return ""
    if {"table", "dense"} <= traits:
        return "one is an embedding and the other a dense layer"
    if "unoriented" in traits and not _is_table(source, target):
        is_alike = "unoriented" not in one_sided and source.layer.spelling == target.layer.spelling
        has_no_role = "" in source.layer.tensors | target.layer.tensors
        # The shape of a matrix with no role tells, unless its side also has that shape reversed.
        if not is_alike and (not has_no_role or "mirrored" in traits):
            return "nothing shows which of the kernel's axes is its input"
    if "transposed" in traits and "flax" in one_sided:
        return "Flax flips a transposed convolution's window, unless transpose_kernel was set"
    if (
        "heads" in traits - one_sided
        and len({shape_of(u.parts[name].items[0]) for u in (source, target)}) > 1
    ):
        return "the two have different numbers of heads"
    return ""


def _is_table(source: Unit, target: Unit) -> bool:
    traits = source.traits | target.traits
    named = "dense or table" in traits and "embedding" in source.words | target.words
    return "table" in traits or (named and "dense" not in traits)


def is_rearranged(item: Item) -> bool:
    return item.value is not None and not values.is_local(item.value)


def shares(
    source: Unit, target: Unit, name: str, change: Change | None = None
) -> Iterator[tuple[Item, Share]]:
    ours, theirs = source.parts[name], target.parts[name]
    folds = name == "bias" and "folded biases" in target.traits - source.traits
    if len(ours.items) == len(theirs.items) == 1 and change is None:
        (item,), (wanted,) = ours.items, theirs.items
        # What a rule has rearranged is taken to lie as the template's does, if it has that shape.
        fits = item.value is not None and item.value.info.shape == shape_of(wanted)
        if fits and (is_rearranged(item) or (name == "kernel" and _is_table(source, target))):
            yield wanted, Share((item,))
            return
    if ours.has_form_of(theirs) and change is None:
        yield from ((b, Share((a,))) for a, b in zip(ours.items, theirs.items, strict=True))
        return
    if change is None:
        ours, theirs = without_shared_steps(ours, theirs)
    extra = source.parts["recurrent_bias"] if folds else None

    def neutral(get: Getter) -> Value:
        value = ours.read(get) if extra is None else _folded(ours, extra, get)
        return value if change is None else change(value)

    def share(wanted: Item) -> Share:
        items = (*ours.items, *(extra.items if extra else ()))
        return Share(
            items,
            lambda get: [(c, v) for i, c, v in theirs.write(neutral(get), get) if i is wanted],
        )

    yield from ((wanted, share(wanted)) for wanted in dict.fromkeys(theirs.items))


def _folded(bias: Part, recurrent: Part, get: Getter) -> Value:
    """Flax's GRU has one bias for each of its two gates, which is the sum of the others' two."""
    first, second = (values.split(part.read(get), 0, 3, None) for part in (bias, recurrent))
    return values.concatenated(
        [*map(values.added, zip(first[:2], second[:2], strict=True)), first[2]], 0
    )


def joined(found: Sequence[Share], reason: str) -> Recipe:
    """Join the shares of one tensor."""
    items = tuple(dict.fromkeys(item for share in found for item in share.items))
    builds = [share.build for share in found if share.build is not None]
    if not builds and len(items) == 1:
        return Recipe(items, reason)

    def build(get: Getter) -> Value:
        if len(builds) < len(found):
            raise ValueError("its parts are stored in different ways")
        pieces = sorted((piece for each in builds for piece in each(get)), key=lambda p: p[0] or ())
        cut = pieces[0][0]
        return pieces[0][1] if cut is None else values.concatenated([v for _, v in pieces], cut[0])

    return Recipe(items, reason, build)


def alternatives(
    source: Unit, target: Unit, name: str, flattened: Mapping[Unit, Flattening]
) -> list[Change | None]:
    """Return the ways in which a part that is in doubt might carry over."""
    flattening = flattened.get(target)
    if flattening is None or name not in flattening.axes:
        square = name == "kernel" and len(target.shape) == 2 and len(set(target.shape)) == 1
        unoriented = square and "unoriented" in source.traits | target.traits
        return [None, lambda value: values.transposed(value, None)] if unoriented else [None]
    axis, channels = flattening.axes[name], flattening.channels

    def moved(value: Value) -> Value:
        shape = value.info.shape
        sides = [channels, -1] if flattening.source_has_channels_first else [-1, channels]
        order = [*range(len(shape) + 1)]
        order[axis : axis + 2] = axis + 1, axis
        split = values.reshaped(value, [*shape[:axis], *sides, *shape[axis + 1 :]])
        return values.reshaped(values.transposed(split, order), shape)

    return [moved, None] if channels else [None]

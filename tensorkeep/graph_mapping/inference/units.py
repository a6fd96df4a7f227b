"""Units: layers in a canonical layout, with the reversible steps from their stored tensors.

A dense kernel is (in, out), a convolution's (*window, in / groups, out), and a recurrent one's
(in, gates * units). One side's steps forwards and the other's backwards give any transform.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Literal

from tensorkeep.graph_mapping import values
from tensorkeep.graph_mapping.inference.layers import NAME_LABELS, Layer, shape_of
from tensorkeep.graph_mapping.table import Getter, Item
from tensorkeep.graph_mapping.values import Value
from tensorkeep.graph_mapping.words import Label
from tensorkeep.regions import Shape

#: An axis, and where a cut along it starts and stops.
Cut = tuple[int, int, int]
#: A tensor, and the cut of it that one view of a part takes up.
Piece = tuple[Item, Cut | None]
_DENSE = frozenset({"dense"})


@dataclass(frozen=True, slots=True)
class Step:
    """A reversible change of layout."""

    op: Literal["transpose", "reshape", "reorder", "offset"]
    #: The axes, the shape, the order of the last axis's blocks, or what is added.
    forward: tuple[int, ...]
    backward: tuple[int, ...]

    def apply(self, value: Value, get: Getter, *, undo: bool = False) -> Value:
        argument = self.backward if undo else self.forward
        if self.op == "transpose":
            return values.transposed(value, argument)
        if self.op == "reshape":
            return values.with_shape(value, argument)
        if self.op == "reorder":
            return values.reordered(value, len(value.info.shape) - 1, argument)
        if get.of_slots:
            return value
        return values.combined("add", [value, values.full(value.info, argument[0])])


@cache
def permute(op: Literal["transpose", "reorder"], *order: int) -> Step:
    """Return the step that permutes axes ("transpose") or the last axis's blocks ("reorder")."""
    return Step(op, order, tuple(order.index(n) for n in range(len(order))))


def reshape(stored: Shape, canonical: Shape) -> tuple[Step, ...]:
    return () if stored == canonical else (Step("reshape", canonical, stored),)


@dataclass(slots=True)  # Not frozen, which would treble the cost of making one.
class View:
    """A tensor, or a cut of it, after `steps`. With no item it is `width` zeros."""

    item: Item | None
    steps: tuple[Step, ...] = ()
    cut: Cut | None = None
    #: The length of its last axis, where it is one of several that are joined.
    width: int = 0


@dataclass(slots=True)
class Part:
    """One canonical tensor: its views joined along the last axis or, if `summed`, added up."""

    views: tuple[View, ...]
    summed: bool = False

    @staticmethod
    def of(item: Item, *steps: Step, cut: Cut | None = None) -> Part:
        """Return the part that has a single view."""
        return Part((View(item, steps, cut),))

    @property
    def items(self) -> list[Item]:
        return [view.item for view in self.views if view.item is not None]

    @property
    def pieces(self) -> list[Piece]:
        return [(view.item, view.cut) for view in self.views if view.item is not None]

    def has_form_of(self, other: Part) -> bool:
        """Tell whether both parts are stored in the same way, so that a plain copy will do."""
        if self.summed != other.summed or len(self.views) != len(other.views):
            return False
        for a, b in zip(self.views, other.views, strict=True):
            shapes = a.item and shape_of(a.item), b.item and shape_of(b.item)
            if shapes[0] != shapes[1] or a.cut != b.cut or a.steps != b.steps:
                return False
        return True

    def read(self, get: Getter) -> Value:
        """Return the canonical tensor, made from the stored ones."""
        found = [None if v.item is None else _read(v, get(v.item), get) for v in self.views]
        like = next(value.info for value in found if value is not None)
        joined = [
            values.full(replace(like, shape=(view.width,)), 0) if value is None else value
            for view, value in zip(self.views, found, strict=True)
        ]
        if len(joined) == 1:
            return joined[0]
        return values.combined("add", joined) if self.summed else values.concatenated(joined, -1)

    def write(self, value: Value, get: Getter) -> Iterator[Value]:
        """Undo `read`: give the canonical `value` as it is stored, for each view with an item."""
        shares = [value, *[values.full(value.info, 0)] * (len(self.views) - 1)]
        if len(self.views) > 1 and not self.summed:
            shares = values.split(value, -1, len(self.views), [view.width for view in self.views])
        for view, share in zip(self.views, shares, strict=True):
            if view.item is not None:
                for step in reversed(view.steps):
                    share = step.apply(share, get, undo=True)
                yield share


def _read(view: View, value: Value, get: Getter) -> Value:
    if view.cut is not None:
        value = values.cut(value, *view.cut)
    for step in view.steps:
        value = step.apply(value, get)
    return value


def without_shared_steps(source: Part, target: Part) -> tuple[Part, Part]:
    """Drop the last steps of both while they are equal, as one would only undo the other."""
    if len(source.views) > 1 or len(target.views) > 1:
        return source, target
    ours, theirs = source.views[0], target.views[0]
    while ours.steps and ours.steps[-1:] == theirs.steps[-1:]:
        ours, theirs = (replace(view, steps=view.steps[:-1]) for view in (ours, theirs))
    return Part((ours,)), Part((theirs,))


@dataclass(eq=False, slots=True)
class Unit:
    """The thing that is matched: a layer, or one of the layers that a fused kernel holds.

    Two units can be paired only if their `form` is equal.
    """

    layer: Layer
    kind: str
    #: The shape of its main part.
    shape: Shape
    parts: dict[str, Part]
    #: What it is for, where that is certain: an attention's "query", or a "backward" direction.
    tag: str = ""
    #: Added to the layer's labels, to tell it from the others that the layer fuses.
    suffix: Label = ()
    #: Whatever else must be equal.
    detail: tuple[object, ...] = ()
    #: None stands for a graph that moves its channels about.
    channels_first: bool | None = False
    #: Facts that only matter between frameworks: "unoriented", "table", "transposed" and the like.
    traits: frozenset[str] = frozenset()
    #: What it is for by its tag, its place in a fused layer or its layer's name.
    purpose: str = ""
    labels: Mapping[str, Label] = field(init=False)
    words: frozenset[str] = field(init=False)
    items: list[Item] = field(init=False)
    #: What two units must share even if one lacks a bias, a scale or a shift.
    form: tuple[object, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.labels, self.words = self.layer.labels, self.layer.words
        if self.suffix:
            self.labels = {name: label + self.suffix for name, label in self.labels.items()}
        if self.is_fused:
            self.words = (self.words - self.layer.own_words) | {self.suffix[0].word}
        self.purpose = self.purpose or (self.kind != "vector" and self.tag) or self.layer.purpose
        self.items = list({v.item: None for p in self.parts.values() for v in p.views if v.item})
        self.form = self._form()

    def _form(self) -> tuple[object, ...]:
        if self.kind in ("dense", "matrix"):
            return "linear", self.shape if self.kind == "dense" else self.shape[::-1]
        if self.is_norm:
            return "batch norm" if "mean" in self.parts else "norm", self.shape
        return (self.kind, self.shape) if self.kind == "conv" else self.signature

    @property
    def inputs(self) -> int:
        """Return how many features a dense layer or a convolution takes."""
        return self.shape[-1 if self.kind == "matrix" or "transposed" in self.traits else -2]

    @property
    def outputs(self) -> int:
        return self.shape[-2 if self.kind == "matrix" or "transposed" in self.traits else -1]

    @property
    def is_linear(self) -> bool:
        """Whether it is a dense layer or an embedding table."""
        return self.form[0] == "linear"

    @property
    def is_dense(self) -> bool:
        return self.is_linear and not self.is_table

    @property
    def is_norm(self) -> bool:
        """Whether it is a norm, or a lone vector such as a norm with only a scale has."""
        return self.kind in ("norm", "vector")

    @property
    def is_fused(self) -> bool:
        """Whether it is one of several layers that lie side by side in one kernel."""
        return bool(self.suffix and self.suffix[0].word)

    @property
    def says_norm(self) -> bool:
        """Whether its name ends in a word for a norm."""
        labels = (self.labels.get(ordering, ()) for ordering in NAME_LABELS)
        return any(token.word == "norm" for label in labels for token in label[-2:])

    @property
    def is_table(self) -> bool:
        return "table" in self.traits or self.purpose.endswith("table")

    @property
    def signature(self) -> tuple[object, ...]:
        """Like `form`, but it differs if only one of two units has a bias, scale or shift."""
        return self.kind, self.shape, self.detail

    @property
    def key(self) -> str:
        """Return the key of its main tensor, for messages."""
        return self.items[0].key


def linear(layer: Layer, kernel: Part, shape: Shape, bias: Part | None, tag: str) -> Unit:
    """Return a dense layer of shape (in, out).

    With no bias it may be an embedding, so it is known by the shape that torch would store.
    """
    if bias is None:
        return Unit(layer, "matrix", shape[::-1], {"kernel": kernel}, tag, traits=_DENSE)
    return Unit(layer, "dense", shape, {"kernel": kernel, "bias": bias}, tag)

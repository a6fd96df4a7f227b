"""The result of inference for one of the template's tensors: a recipe, a doubt, or None."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace

from tensorkeep.graph_mapping import values
from tensorkeep.graph_mapping.table import Item, Recipe
from tensorkeep.graph_mapping.values import Value
from tensorkeep.regions import Shape

#: The candidate that keeps the template's own value.
KEPT = Recipe((), "")


@dataclass(frozen=True, slots=True)
class Doubt:
    """Why a tensor is left open, and recipes that would each settle it, the likeliest first."""

    why: str
    candidates: tuple[Recipe, ...] = ()
    #: Whether it is only that one side has more layers of its shape than the other.
    is_uneven: bool = False
    #: Doubts of one topic are one question: a rule that picks a candidate of one picks for all.
    topic: Hashable = None


#: None means that the source has nothing for it.
Answer = Recipe | Doubt | None


def mapped(answer: Answer, change: Callable[[Recipe], Recipe]) -> Answer:
    """Change a recipe, or each candidate of a doubt, unless it keeps the template's value."""

    def changed(recipe: Recipe) -> Recipe:
        return recipe if recipe is KEPT else change(recipe)

    if isinstance(answer, Doubt):
        return replace(answer, candidates=tuple(map(changed, answer.candidates)))
    return answer and changed(answer)


def combined(pieces: Sequence[Answer], join: Callable[[Sequence[Recipe]], Recipe]) -> Answer:
    """Join the answers for a tensor's pieces into one. It is a doubt if any of them is."""
    doubts = [piece for piece in pieces if isinstance(piece, Doubt)]
    if None in pieces:
        return Doubt(doubts[0].why, is_uneven=doubts[0].is_uneven) if doubts else None
    length = min((len(doubt.candidates) for doubt in doubts), default=1)
    rows = [p.candidates if isinstance(p, Doubt) else (p,) * length for p in pieces if p]
    options = list(zip(*rows, strict=False))
    # An option that takes one source for several pieces is implausible beside one that does not.
    counts = [len({item for recipe in each for item in recipe.items}) for each in options]
    found = [
        KEPT if KEPT in each else join(each)
        for each, count in zip(options, counts, strict=True)
        if KEPT in each or count == max(counts)
    ]
    return replace(doubts[0], candidates=tuple(found)) if doubts else found[0]


def joined(join: Callable[[Sequence[Value]], Value], pieces: Sequence[Recipe]) -> Recipe:
    """Return the recipe that joins the values of several."""
    items = dict.fromkeys(item for piece in pieces for item in piece.items)
    reason = ", ".join(dict.fromkeys(r for piece in pieces for r in piece.reason.split(", ") if r))
    return Recipe(tuple(items), reason, lambda get: join([piece.value(get) for piece in pieces]))


def reshaped(item: Item, shape: Shape, reason: str = "") -> Recipe:
    """Return the recipe that gives a tensor's elements this shape, if they do not have it."""
    if item.value and item.value.info.shape == shape:
        return Recipe((item,), reason)
    return Recipe((item,), reason, lambda get: values.reshaped(get(item), shape))

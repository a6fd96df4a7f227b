"""Check the recipes for a template's keys, and say of each key whether it is filled, and how."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING

from tensorkeep.errors import Mismatch
from tensorkeep.graph_mapping.names import object_path
from tensorkeep.graph_mapping.roles import is_optional
from tensorkeep.graph_mapping.rules.expressions import KEEP
from tensorkeep.graph_mapping.table import Item, Recipe, Table, Values
from tensorkeep.graph_mapping.template.questions import Question, questions
from tensorkeep.graph_mapping.values import quantized_in
from tensorkeep.text import counted, nearest_hint, quoted

if TYPE_CHECKING:
    from tensorkeep.graph_mapping.inference.answers import Doubt

FRESH = "bookkeeping with no source"


@dataclass
class Outcome:
    """What became of a template's keys. Each is in one of `matches`, `kept` and `open`."""

    #: The source's keys, how the value is made from them, and why.
    matches: dict[str, tuple[tuple[str, ...], str, str]] = field(default_factory=dict)
    kept: dict[str, str] = field(default_factory=dict)
    open: dict[str, Mismatch] = field(default_factory=dict)
    #: For open keys, the values of `fill` rules that would each settle it.
    candidates: dict[str, tuple[str, ...]] = field(default_factory=dict)
    questions: list[Question] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    #: The matches that rest on little but order or shape.
    weak: list[str] = field(default_factory=list)


class Recipes:
    """Tries recipes on a source and a template, reading no values."""

    def __init__(self, source: Table, template: Table) -> None:
        self._source, self._template = source, template
        self.get = Values(template)

    def misfit(self, item: Item, recipe: Recipe) -> Mismatch | None:
        keys = tuple(each.key for each in recipe.items)
        ours = item.value and item.value.info
        packed = [i.key for i in recipe.items if i.value and quantized_in(i.value)]
        if packed and item.value and not quantized_in(item.value) and not self._dequantizes(recipe):
            message = (
                f"{_label(item)} would come from {quoted(packed)}, which is quantized. Dequantize "
                f"it with a cast (--dtype {item.value.info.dtype})"
            )
            return Mismatch("dtype", name_of(item), keys, message)
        try:
            theirs = None if _is_leaf(recipe) else recipe.value(self.get).info
        except ValueError as error:
            message = f"{_label(item)} cannot be made from {quoted(keys)}: {error}"
            return Mismatch("shape", name_of(item), keys, message)
        if ours == theirs:
            return None
        told = [
            f"{i.tf_dtype or i.dtype} {i.shape}" if i else "not a tensor" for i in (ours, theirs)
        ]
        message = f"{_label(item)} is {told[0]}, but its source {quoted(keys)} is {told[1]}"
        is_shape = ours and theirs and ours.shape != theirs.shape
        return Mismatch("shape" if is_shape else "dtype", name_of(item), keys, message)

    def _dequantizes(self, recipe: Recipe) -> bool:
        with suppress(ValueError):
            return not quantized_in(recipe.value(self.get))
        return False

    def text(self, recipe: Recipe) -> str:
        """Return the recipe as the value of a `fill` rule."""
        if recipe.keeps:
            return KEEP
        return repr(recipe.items[0].key) if _is_leaf(recipe) else str(recipe.value(self.get))

    def offered(self, item: Item, recipe: Recipe) -> str | None:
        """Return the value of the `fill` rule for a candidate, or None if it does not fit."""
        if recipe.keeps or _is_leaf(recipe):
            return self.text(recipe) if recipe.keeps or item.value is None else None
        try:
            value = recipe.value(self.get)
        except ValueError:
            return None
        return str(value) if item.value and item.value.info.shape == value.info.shape else None

    def apply(
        self,
        answers: Mapping[Item, Recipe | Doubt],
        layers: Sequence[Sequence[Item]],
        *,
        infer: bool,
    ) -> Outcome:
        """Give the template's items their values. Those that are not filled keep their own.

        `layers` has the tensors of each of the template's layers, the main one first.
        """
        result, filled, reasons = Outcome(), {}, dict[str, str]()
        used = {i for each in answers.values() if isinstance(each, Recipe) for i in each.items}
        unused = [name_of(item) for item in self._source.items if item not in used]
        present = set(self._source.items)
        for item in self._template.items:
            answer = answers.get(item) or (Recipe((), FRESH) if is_optional(item) else None)
            if not isinstance(answer, Recipe):
                self._leave_open(item, answer, present, unused, result)
                reasons[item.key] = _without_digits(answer.why) if answer else ""
            elif answer.keeps:
                result.kept[item.key] = answer.reason
            elif (problem := self.misfit(item, answer)) is None:
                keys = tuple(each.key for each in answer.items)
                result.matches[item.key] = keys, self.text(answer), answer.reason
                filled[item] = answer
            elif problem.kind == "shape" and infer and is_optional(item):
                result.kept[item.key] = "bookkeeping of another shape"
            else:
                result.open[item.key], reasons[item.key] = problem, problem.kind
        if reasons:
            result.questions = self._questions(result, reasons, layers)
        for item in self._template.items:
            if (recipe := filled.get(item)) is None:
                item.value = item.value and self.get.template(item.key)
            elif item.value is None:
                item.leaf = recipe.items[0].leaf
            else:
                item.value = recipe.value(self.get)
        return result

    def _leave_open(
        self, item: Item, doubt: Doubt | None, present: set[Item], unused: list[str], to: Outcome
    ) -> None:
        choices = [r for r in (doubt.candidates if doubt else ()) if present.issuperset(r.items)]
        keys = tuple({each.key: None for recipe in choices for each in recipe.items})
        if offers := tuple({text: None for r in choices if (text := self.offered(item, r))}):
            to.candidates[item.key] = offers
        if doubt and keys:
            message = f"{_label(item)} could come from {quoted(keys)}, but {doubt.why}"
            to.open[item.key] = Mismatch("ambiguous", name_of(item), keys, message)
        else:
            hint = f": {doubt.why}" if doubt else nearest_hint(name_of(item), unused, len(to.open))
            message = f"{_label(item)} has no source{hint}"
            to.open[item.key] = Mismatch("missing", name_of(item), (item.key,), message)

    def _questions(
        self, result: Outcome, reasons: Mapping[str, str], layers: Sequence[Sequence[Item]]
    ) -> list[Question]:
        followers = {
            item.key: main.key
            for main, *others in layers
            for item in others
            if item is not main and main.key in reasons
            if reasons.get(item.key) == reasons[main.key]
        }
        misfits = {key: () for key, each in result.open.items() if each.kind in ("shape", "dtype")}
        names = self._source.names, self._template.names
        return questions(reasons, followers, result.candidates | misfits, *names)


def lost_slots(count: int, *, has_slots: bool) -> list[str]:
    """Return the warning, if `count` is not 0, for optimizer state that has no place to go."""
    cause = "" if has_slots else ": the template has no slots for them"
    return [f"{counted(count, 'tensor')} of optimizer state cannot be carried{cause}."] * bool(
        count
    )


@lru_cache(maxsize=1 << 8)
def _without_digits(text: str) -> str:
    return re.sub("[0-9]+", "", text)


def _is_leaf(recipe: Recipe) -> bool:
    """Tell whether a recipe copies a leaf of a tree that is not a tensor."""
    return recipe.build is None and recipe.items[0].value is None


def name_of(item: Item) -> str:
    return item.name or object_path(item.key)


def _label(item: Item) -> str:
    if item.name in ("", item.key):
        return repr(item.key)
    return f"{object_path(item.key)!r} (named {item.name!r})"

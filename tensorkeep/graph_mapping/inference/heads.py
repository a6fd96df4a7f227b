"""Reorder the rows of attention layers that the two models lay out differently by head.

Rotary embeddings turn either neighbouring rows of each head or its two halves, and a fused
projection holds its queries, keys and values either in three blocks or head by head. Names suggest
which. The size of a head, which no matrix shows, must come from a configuration file or a rule.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tensorkeep.graph_mapping import customs
from tensorkeep.graph_mapping.grouping import grouped
from tensorkeep.graph_mapping.inference import answers, layers
from tensorkeep.graph_mapping.inference.answers import Answer, Doubt
from tensorkeep.graph_mapping.inference.evidence import Evidence
from tensorkeep.graph_mapping.inference.units import Unit
from tensorkeep.graph_mapping.rules import head_rows
from tensorkeep.graph_mapping.table import Getter, Item, Recipe
from tensorkeep.graph_mapping.values import Value
from tensorkeep.origin import ROTARY_PAIRS

REASON = "heads from"
_ROTATED = ("query", "key", "query norm", "key norm")
_USUAL_HEAD_SIZE = 96
_ROTARY = "one model's names suggest that it rotates neighbouring rows of each head, not its halves"
_FUSED = "the names suggest that the fused layer's rows lie head by head"


@dataclass(frozen=True, slots=True)
class _HeadLayout:
    """How a tensor's rows differ from the canonical layout.

    That has all queries, then all keys, then all values, and rotates the halves of each head.
    """

    #: Given the size of a head, changes the source's tensor to that, or that to the template's.
    change: Callable[[int, Value], Value]
    why: str
    #: The model's width, the widths of the queries and keys, and the size for which it is a copy.
    inputs: int
    widths: tuple[int, ...]
    trivial: int
    #: Whether both sides' names leave no doubt but for the size.
    is_sure: bool
    unusual: tuple[str, ...]


def rearranged(
    found: Mapping[Item, Answer],
    sides: Sequence[Sequence[Unit]],
    evidence: Sequence[Evidence],
) -> Iterator[tuple[Item, Answer]]:
    """Give new answers for the tensors that come from, or go to, a layout that depends on heads."""
    every = (*_rotary(sides, evidence), *_fused(sides, evidence))
    layouts = grouped((item, layout) for item, layout in every if not layers.is_rearranged(item))
    if not layouts:
        return
    settings = {path: each for side in evidence for path, each in side.settings().items()}
    shown = {inputs: size for units in sides for inputs, size in _sizes_shown(units)}
    for item, answer in found.items():
        first = next(iter(answer.candidates), None) if isinstance(answer, Doubt) else answer
        involved = [x for i in (*(first.items if first else ()), item) for x in layouts.get(i, ())]
        if not involved or not (sizes := _sizes(involved)):
            continue
        size, note = _head_size(involved, settings, shown)
        at = partial(_at_size, layouts, item)
        if isinstance(answer, Doubt):
            why = f"{answer.why}, and {involved[0].why}"
            yield item, answers.mapped(replace(answer, why=why), partial(at, size or sizes[0]))
        elif answer and size and all(each.is_sure for each in involved):
            yield item, replace(at(size, answer), reason=f"{answer.reason}, {note}")
        elif answer:
            sizes.sort(key=lambda each: each != size)
            hint = "Nothing shows how the other's lie" if size else note
            why = f"{involved[0].why}. {hint}"
            candidates = (*(at(each, answer) for each in sizes), answer)
            yield item, Doubt(why, candidates, topic=(involved[0].inputs, *sizes))


def _sizes_shown(units: Sequence[Unit]) -> Iterator[tuple[int, int]]:
    """Give a model's width and the size of its heads, from an axis or a norm for each head."""
    widths = _widths(units)
    for unit in units:
        if unit.purpose == "query" and "heads" in unit.traits:
            yield unit.inputs, layers.shape_of(unit.items[0])[-1]
        elif unit.purpose == "query norm" and len(widths) == 1:
            ((inputs, (queries, _)),) = widths.items()
            yield from [(inputs, unit.shape[-1])] * (unit.shape[-1] < queries)


def _any_key_matches(units: Sequence[Unit], pattern: str) -> bool:
    """Tell whether the stored key of any unit matches a pattern."""
    return any(re.search(pattern, f"/{layers.first_key(unit.items[0])}") for unit in units)


def _axis(unit: Unit, item: Item) -> int:
    return 0 if unit.channels_first else len(layers.shape_of(item)) - 1


def _widths(units: Sequence[Unit]) -> dict[int, tuple[int, ...]]:
    """Return, for each width of a model, those of its queries and its keys."""
    found: dict[int, dict[str, int]] = defaultdict(dict)
    for unit in units:
        if unit.purpose in ("query", "key") and unit.is_linear:
            found[unit.inputs][unit.purpose] = unit.outputs
    return {inputs: (each["query"], each["key"]) for inputs, each in found.items() if len(each) > 1}


def _rotary(
    sides: Sequence[Sequence[Unit]], evidence: Sequence[Evidence]
) -> Iterator[tuple[Item, _HeadLayout]]:
    """Give the tensors of the side that rotates neighbouring rows, if only one side does."""
    has_pairs = [
        _any_key_matches(units, customs.ROTARY_PAIRS) or ROTARY_PAIRS in each.altered.values()
        for units, each in zip(sides, evidence, strict=True)
    ]
    if has_pairs[0] == has_pairs[1]:
        return
    units, others = sides[:: 1 if has_pairs[0] else -1]
    purposes = {unit.purpose for unit in (*units, *others)}
    has_bias = any(unit.purpose == "query" and "bias" in unit.parts for unit in units)
    if "gate" not in purposes and (has_bias or "position table" in purposes):
        return  # It is an older kind of model, which has no rotary embedding.
    function = head_rows.rotary_halves if has_pairs[0] else head_rows.rotary_pairs

    def change(axis: int, size: int, value: Value) -> Value:
        return function(value, value.info.shape[axis] // size, axis)

    is_sure, widths = _any_key_matches(others, customs.ROTARY_HALVES), _widths(units)
    for unit in (each for each in units if each.purpose in _ROTATED and not each.suffix and widths):
        inputs = unit.inputs if unit.is_linear else max(widths)
        facts = _ROTARY, inputs, widths.get(inputs, ()), 2, is_sure, customs.UNUSUAL_ROTARY
        for item in unit.items:
            yield item, _HeadLayout(partial(change, _axis(unit, item)), *facts)


def _fused(
    sides: Sequence[Sequence[Unit]], evidence: Sequence[Evidence]
) -> Iterator[tuple[Item, _HeadLayout]]:
    """Give the fused projections that are interleaved by head, if only one side has such."""
    queries = [[u for u in side if u.purpose == "query" and u.suffix] for side in sides]
    by_head = [
        found
        if found and _any_key_matches(side, customs.SHARDED)
        else [
            u for u in found if _any_key_matches([u], f"{customs.BY_HEAD}|{customs.MAYBE_BY_HEAD}")
        ]
        for side, found in zip(sides, queries, strict=True)
    ]
    if not any(by_head):
        by_head = [
            found if found and _is_set_by_head(each) else []
            for found, each in zip(queries, evidence, strict=True)
        ]
    if bool(by_head[0]) == bool(by_head[1]):
        return
    function = head_rows.qkv_in_blocks if by_head[0] else head_rows.qkv_by_head

    def change(axis: int, widths: tuple[int, int], size: int, value: Value) -> Value:
        return function(value, widths[0] // size, widths[1] // size, axis)

    for unit in (u for u in by_head[0] or by_head[1] if len(layers.shape_of(u.items[0])) == 2):
        total = layers.shape_of(unit.items[0])[_axis(unit, unit.items[0])]
        widths = unit.outputs, (total - unit.outputs) // 2
        is_sure = _any_key_matches([unit], customs.BY_HEAD)
        facts = _FUSED, unit.inputs, widths, widths[1], is_sure, customs.UNUSUAL_FUSION
        for item in unit.items:
            yield item, _HeadLayout(partial(change, _axis(unit, item), widths), *facts)


def _is_set_by_head(evidence: Evidence) -> bool:
    return any(each.get(customs.MULTI_QUERY) is False for each in evidence.settings().values())


def _sizes(layouts: Sequence[_HeadLayout]) -> list[int]:
    """Return the sizes that a head can have and that move any row, the likeliest first."""
    most = math.gcd(*(width for each in layouts for width in each.widths))
    is_rotary = any(each.why == _ROTARY for each in layouts)
    found = [
        size
        for size in range(2, most + 1, 2 if is_rotary else 1)
        if most % size == 0 and any(size != each.trivial for each in layouts)
    ]
    return sorted(found, key=lambda size: (abs(math.log(size / _USUAL_HEAD_SIZE)), size))


def _head_size(
    layouts: Sequence[_HeadLayout],
    settings: Mapping[str, Mapping[str, Any]],
    shown: Mapping[int, int],
) -> tuple[int | None, str]:
    """Return the size of a head and where it comes from, or None and why it is not known."""
    first = layouts[0]
    found = {shown[first.inputs]: "the tensors' shapes"} if first.inputs in shown else {}
    for path, entries in settings.items():
        width, count, size = (
            next((entries[n] for n in names if type(entries.get(n)) is int and entries[n] > 0), 0)
            for names in (customs.WIDTH, customs.HEAD_COUNT, customs.HEAD_SIZE)
        )
        if not (count or size):
            continue
        size = size or first.widths[0] / count
        fits = all(each % size == 0 for each in first.widths) and size == int(size)
        if width not in (0, first.inputs) or not fits or count not in (0, first.widths[0] / size):
            return None, f"The heads in {path} do not fit these tensors"
        for name in (name for each in layouts for name in each.unusual):
            if entries.get(name) is True or entries.get(name) not in (None, False, 1, size):
                return None, f"With {name} in {path}, they may lie in yet another way"
        found[int(size)] = path
    if len(found) == 1:
        return next((size, f"{REASON} {where}") for size, where in found.items())
    if found:
        return None, f"The number of heads differs between {' and '.join(found.values())}"
    files = " or ".join(customs.SETTINGS_FILES)
    return None, (
        f"Put a readable {files} with the number of heads beside either file, or give that number "
        "in one rule, which settles all such keys"
    )


def _at_size(
    layouts: Mapping[Item, Sequence[_HeadLayout]], target: Item, size: int, recipe: Recipe
) -> Recipe:
    """Return `recipe` with its inputs and its result reordered for heads of this size."""

    def changed(item: Item, value: Value) -> Value:
        for layout in layouts.get(item, ()):
            value = value if size == layout.trivial else layout.change(size, value)
        return value

    def build(get: Getter) -> Value:
        inner = get.with_source(lambda i: changed(i, get(i)) if i in recipe.items else get(i))
        return changed(target, recipe.value(inner))

    return replace(recipe, build=build)

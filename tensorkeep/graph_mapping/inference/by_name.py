"""Split a group by what its own units show: their parts, their purposes and their names.

A name is proof if nothing in it is left unexplained. One shared word is a guess, which counts only
where other evidence agrees.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace

from tensorkeep.graph_mapping import words
from tensorkeep.graph_mapping.inference import groups
from tensorkeep.graph_mapping.inference.groups import (
    Group,
    merged,
    parts_if_split,
    split,
    split_by,
    without,
)
from tensorkeep.graph_mapping.inference.layers import NAME_LABELS
from tensorkeep.graph_mapping.inference.units import Unit

_CONFLICT = "names and order disagree"
#: Purposes that a name only hints at, since `head` or `output` need not be the last layer.
_LOOSE = ("", "head", "table")


def by_parts(group: Group, *, is_last_resort: bool = False) -> list[Group] | None:
    """Separate layers with a bias from those without, if the two models agree on how many."""
    marks = {unit: unit.signature for unit in group.units}
    found, rest = split(group, marks if len(set(marks.values())) > 1 else {}, "")
    return (
        parts_if_split(found, rest)
        if is_last_resort or not rest.sources or not rest.targets
        else None
    )


def by_purpose(group: Group) -> list[Group] | None:
    """Split by what the units are for: by purpose, or else by tag, or else tables from the rest."""
    units = group.units
    return (
        split_by(group, {u: u.purpose for u in units if u.purpose not in _LOOSE}, "role")
        or split_by(group, {u: u.tag for u in units if u.tag}, "role")
        or split_by(group, {u: True for u in units if u.is_table}, "role")
    )


def differ_in_purpose(source: Unit, target: Unit) -> bool:
    """Tell whether both units have known purposes that rule out pairing them."""
    if not (source.purpose and target.purpose):
        return False
    purposes = {source.purpose, target.purpose}
    if "tied" in source.traits | target.traits or purposes == {"widening", "up"}:
        return False
    return len(purposes) > 1 and not ("table" in purposes and source.is_table and target.is_table)


def by_whole_name(group: Group) -> list[Group] | None:
    """Split by the layers' own names, if people chose them and both sides have them all.

    Such names, numbers included, outweigh any ordering.
    """
    if not group.is_balanced:
        return None
    options = [
        [[unit.layer.chosen.get(ordering) for unit in side] for ordering in NAME_LABELS]
        for side in group.sides
    ]
    for ours, theirs in itertools.product(*options):
        if None not in ours and len(set(ours)) > 1 and set(ours) == set(theirs):
            found, rest = split(group, dict(zip(group.units, ours + theirs, strict=True)), "name")
            if not rest.units:
                return without_crossed(found, group)
    return None


def by_words(group: Group, background: Set[str]) -> list[Group] | None:
    """Split by the words that both sides have. `background` words say nothing of any one layer."""
    said = _words_of(group, background)
    had = [frozenset().union(*map(said.__getitem__, side)) for side in group.sides]
    if had[0] & had[1] <= frozenset.intersection(*said.values()):
        return None
    ours, theirs = (Counter(word for unit in side for word in said[unit]) for side in group.sides)
    shared = {w for w in ours.keys() & theirs.keys() if ours[w] + theirs[w] < len(group.units)}
    common = [
        {word for word, count in counts.items() if count == len(side) > 1}
        for counts, side in zip((ours, theirs), group.sides, strict=True)
    ]
    balanced = {word for word in shared if ours[word] == theirs[word]}
    for vocabulary in (shared, shared - words.VAGUE, balanced - words.VAGUE):
        marks = {unit: said[unit] & vocabulary for unit in group.units if said[unit] & vocabulary}
        found, rest = split(group, marks, "name")
        if rest.targets and any(marks[each.targets[0]] <= words.VAGUE for each in found):
            continue
        odd = {part: _unexplained(part, said, common) for part in (*found, rest)}
        is_complete = len(found) > 1 and not (rest.sources and rest.targets)
        # Names may permute the layers that they name, but a lone name may also match by chance.
        is_all_named = not rest.targets or not odd[rest] or not group.is_balanced
        agrees = None if is_all_named and not any(odd.values()) else groups.agrees(group, rest)
        found = [
            part
            for part in found
            if not odd[part] & words.QUALIFIERS
            and (not odd[part] or is_complete or agrees or len(marks[part.targets[0]]) > 1)
        ]
        if parts := parts_if_split(found, without(group, found)):
            is_contradicted = not is_all_named and agrees is False
            return [replace(group, doubt=_CONFLICT)] if is_contradicted else parts
    return None


def _words_of(group: Group, background: Set[str]) -> dict[Unit, frozenset[str]]:
    """Return the words by which to compare each unit.

    If `customs` positions every norm, the words that it used for that are not counted again.
    """
    is_placed = all(u.form[0] == "norm" and u.layer.is_placed for u in group.units)
    said = {}
    for unit in group.units:
        own = words.distinctive_words([unit.labels["custom"]]) if is_placed else unit.words
        said[unit] = (own | {"embedding"} if unit.is_table else own) - background
    return said


def _unexplained(
    part: Group, said: Mapping[Unit, frozenset[str]], common: Sequence[Set[str]]
) -> frozenset[str]:
    """Return the words that set `part` apart on one side, and that it lacks on the other."""
    if not (part.sources and part.targets):
        return frozenset()
    ours, theirs = ([said[unit] for unit in side] for side in part.sides)
    left = frozenset.intersection(*ours) - common[0] - frozenset().union(*theirs)
    right = frozenset.intersection(*theirs) - common[1] - frozenset().union(*ours)
    # A word that ends in a number, as `w1` does, is not explained by the same word with another.
    own = [
        {unit.labels["path"][-1][:2] for unit in side if "path" in unit.labels}
        for side in part.sides
    ]
    numbered = {word for word, numbers in own[0] ^ own[1] if numbers}
    return ((left | right) - words.VAGUE) | (ours[0] & theirs[0] & numbered)


def background_of(sources: Sequence[Unit], targets: Sequence[Unit]) -> set[str]:
    """Return the words, such as a model's name, that most of one side has and the other lacks."""
    ours, theirs = (Counter(w for unit in side for w in unit.words) for side in (sources, targets))
    return {
        word
        for counts, other, side in ((ours, theirs, sources), (theirs, ours, targets))
        for word, count in counts.items()
        if 2 * count > len(side) > 2 and word not in other and word not in words.QUALIFIERS
    }


def without_crossed(parts: list[Group], whole: Group) -> list[Group]:
    """Undo a match if both layers' names point to other layers."""
    ours, theirs = (set[str]().union(*(u.words for u in side)) for side in whole.sides)
    shared, result, crossed = ours & theirs, list[Group](), list[Group]()
    for part in parts:
        is_crossed = False
        if part.is_pair and not all(unit.layer.is_placed for unit in part.units):
            left, right = (unit.words & shared for unit in part.units)
            is_crossed = bool(left - right and right - left)
        (crossed if is_crossed else result).append(part)
    return result + [merged(crossed, _CONFLICT)] * bool(crossed)

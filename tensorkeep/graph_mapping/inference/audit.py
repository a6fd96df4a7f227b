"""Withdraw the pairs that rest on the two models being the same, at the places where they are not.

Shapes and orders are evidence only because both files are taken to hold one architecture.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from functools import cached_property
from itertools import islice

from tensorkeep.graph_mapping.inference.by_name import differ_in_purpose
from tensorkeep.graph_mapping.inference.by_neighbours import Scopes
from tensorkeep.graph_mapping.inference.groups import Group
from tensorkeep.graph_mapping.inference.parts import Unit

#: The reasons of the pairs that were certain before matching began.
GIVEN = (("rule",), ("key",))


class Audit:
    def __init__(
        self, groups: Sequence[Group], scopes: Callable[[], Scopes], background: Set[str]
    ) -> None:
        self._groups, self._scopes, self._background = groups, scopes, background
        self._pairs = [group for group in groups if group.is_pair]
        self._named = sum(map(_is_named, self._pairs))
        # A layer that is repeated in many blocks is still one unknown layer.
        unknown = (unit for group in groups if not group.sources for unit in group.targets)
        self._unknown = len({(unit.form, unit.words) for unit in unknown})
        self._has_layers = self._named or any(
            len(g.targets[0].items) > 1 or g.targets[0].traits & {"table", "dense"}
            for g in self._pairs
        )
        strangers = (u for g in groups if not g.is_balanced for u in max(g.sides, key=len))
        self._read_by_strangers = {unit.inputs for unit in strangers if _is_dense(unit)}
        targets = (unit for group in groups for unit in group.targets)
        self._read = {u.inputs for u in targets if _is_dense(u) or u.kind == "conv"}

    def groups(self) -> list[Group]:
        return [
            self._judged(g) if g.is_pair and g.reasons not in GIVEN else g for g in self._groups
        ]

    def _judged(self, pair: Group) -> Group:
        source, target = pair.units
        if differ_in_purpose(source, target):
            why = f"one is named as a {source.purpose} and the other as a {target.purpose}"
            return replace(pair, doubt=why)
        if self._is_astray(pair):
            return replace(pair, doubt="the other layers of its block go to another block")
        if _is_named(pair):
            return pair
        are_bare = "" in source.layer.tensors and "" in target.layer.tensors
        if (are_bare and not self._has_layers) or self._unknown > len(self._pairs):
            return replace(pair, doubt="only its shape fits, and the two models differ")
        ours, theirs = (unit.words - self._background for unit in pair.units)
        is_head = _is_dense(target) and target.outputs not in self._read
        if is_head and ours and theirs and not (source.purpose and target.purpose):
            if target.inputs in self._read_by_strangers and not pair.reasons:
                return replace(pair, doubt="only its shape fits, and the models' heads differ")
            # Where all else kept its name, a head that did not may well be a new one.
            return replace(pair, is_thin=pair.is_thin or self._named == len(self._pairs) - 1 > 0)
        return pair

    @cached_property
    def _settled(self) -> dict[int, set[int]]:
        return {scope: set(found) for scope, found in self._scopes().settled(self._pairs).items()}

    def _is_astray(self, pair: Group) -> bool:
        """Tell whether both layers lie in numbered blocks that have no other pair in common."""
        blocks = []
        for unit in pair.units:
            label = unit.labels.get("path", ())[:-1]
            depths = [depth for depth, token in enumerate(label) if token.numbers]
            if not depths:
                return False
            blocks.append(self._settled[self._scopes().around[unit]["path"][depths[-1]]])
        smaller, larger = sorted(blocks, key=len)
        shared = islice(filter(larger.__contains__, smaller), 2)
        return len(smaller) > 2 and len(list(shared)) == 1


def _is_dense(unit: Unit) -> bool:
    return unit.form[0] == "linear" and not unit.is_table


def _is_named(pair: Group) -> bool:
    if pair.reasons in GIVEN or "name" in pair.reasons:
        return True
    ours, theirs = (
        {unit.labels[name][-1][:2] for name in ("path", "name") if name in unit.labels}
        for unit in pair.units
    )
    return bool(ours & theirs)

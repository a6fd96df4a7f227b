"""Put in doubt the pairs that assume equal architectures, where the two models visibly differ.

Shapes and orders are evidence only because both files are taken to hold one architecture.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from dataclasses import replace
from functools import cache
from itertools import islice

from tensorkeep.graph_mapping.inference.by_name import differ_in_purpose
from tensorkeep.graph_mapping.inference.by_neighbours import Scopes
from tensorkeep.graph_mapping.inference.groups import Group
from tensorkeep.graph_mapping.inference.layers import NAME_LABELS

#: The reasons of the pairs that were certain before matching began.
_GIVEN = (("rule",), ("key",))


def audited(
    groups: Sequence[Group], scopes: Callable[[], Scopes], background: Set[str]
) -> list[Group]:
    """Return `groups`, with a doubt on each inferred pair that the rest of the match undermines."""
    pairs = [group for group in groups if group.is_pair]
    named = sum(map(_is_named, pairs))
    # A layer that is repeated in many blocks is still one unknown layer.
    unknown = {(u.form, u.words) for group in groups if not group.sources for u in group.targets}
    has_layers = named or any(
        len(g.targets[0].items) > 1 or g.targets[0].traits & {"table", "dense"} for g in pairs
    )
    unmatched = (u for g in groups if not g.is_balanced for u in max(g.sides, key=len))
    unmatched_inputs = {unit.inputs for unit in unmatched if unit.is_dense}
    targets = (unit for group in groups for unit in group.targets)
    inputs = {unit.inputs for unit in targets if unit.is_dense or unit.kind == "conv"}

    @cache
    def pairs_by_scope() -> dict[int, set[int]]:
        return {scope: set(found) for scope, found in scopes().settled(pairs).items()}

    def crosses_blocks(pair: Group) -> bool:
        """Tell whether both layers lie in numbered blocks that have no other pair in common."""
        blocks = []
        for unit in pair.units:
            label = unit.labels.get("path", ())[:-1]
            depths = [depth for depth, token in enumerate(label) if token.numbers]
            if not depths:
                return False
            blocks.append(pairs_by_scope()[scopes().around[unit]["path"][depths[-1]]])
        smaller, larger = sorted(blocks, key=len)
        shared = islice(filter(larger.__contains__, smaller), 2)
        return len(smaller) > 2 and len(list(shared)) == 1

    def judged(pair: Group) -> Group:
        source, target = pair.units
        if differ_in_purpose(source, target):
            why = f"one is named as a {source.purpose} and the other as a {target.purpose}"
            return replace(pair, doubt=why)
        if crosses_blocks(pair):
            return replace(pair, doubt="the other layers of its block go to another block")
        if _is_named(pair):
            return pair
        are_bare = "" in source.layer.tensors and "" in target.layer.tensors
        if (are_bare and not has_layers) or len(unknown) > len(pairs):
            return replace(pair, doubt="only its shape fits, and the two models differ")
        ours, theirs = (unit.words - background for unit in pair.units)
        is_head = target.is_dense and target.outputs not in inputs
        if is_head and ours and theirs and not (source.purpose and target.purpose):
            if target.inputs in unmatched_inputs and not pair.reasons:
                return replace(pair, doubt="only its shape fits, and the models' heads differ")
            # Where all else kept its name, a head that did not may well be a new one.
            return replace(pair, is_weak=pair.is_weak or named == len(pairs) - 1 > 0)
        return pair

    return [judged(g) if g.is_pair and g.reasons not in _GIVEN else g for g in groups]


def _is_named(pair: Group) -> bool:
    """Tell whether a pair rests on a rule, a key or names, or its layers' own names are equal."""
    if pair.reasons in _GIVEN or "name" in pair.reasons:
        return True
    ours, theirs = (
        {unit.labels[name][-1][:2] for name in NAME_LABELS if name in unit.labels}
        for unit in pair.units
    )
    return bool(ours & theirs)

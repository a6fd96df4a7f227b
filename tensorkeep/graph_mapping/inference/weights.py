"""Decide the recipe of each of the template's weights that no rule or sure key has filled."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tensorkeep.graph_mapping.inference import conventions, matching, spatial, transfer
from tensorkeep.graph_mapping.inference.groups import Group
from tensorkeep.graph_mapping.inference.parts import Unit
from tensorkeep.graph_mapping.inference.sides import Side
from tensorkeep.graph_mapping.inference.transfer import Share
from tensorkeep.graph_mapping.table import Item, Recipe
from tensorkeep.text import counted

_MAX_CANDIDATES = 4


@dataclass(frozen=True, slots=True)
class Doubt:
    """Why a tensor is left open, and recipes that would each settle it."""

    why: str
    candidates: tuple[Recipe, ...] = ()
    #: Whether it is only that one side has more layers of its shape than the other.
    is_uneven: bool = False


@dataclass
class Weights:
    recipes: dict[Item, Recipe] = field(default_factory=dict)
    doubts: dict[Item, Doubt] = field(default_factory=dict)
    sources: list[Unit] = field(default_factory=list)
    targets: list[Unit] = field(default_factory=list)
    pairs: list[Group] = field(default_factory=list)

    @cached_property
    def with_bias(self) -> set[Item]:
        """The template's tensors in dense layers, whose bias shows how the kernel lies."""
        return {item for unit in self.targets if unit.kind == "dense" for item in unit.items}

    @property
    def partners(self) -> dict[Unit, Unit]:
        return {a: b for pair in self.pairs for a, b in (pair.units, pair.units[::-1])}


def infer(source: Side, template: Side, pinned: Mapping[Item, Recipe]) -> Weights:
    """The tensors in `pinned` tie their layers together, and take them out of the question."""
    result = Weights()
    result.sources, result.targets = conventions.choose(source.readings(), template.readings())
    given, settled = _given(result, pinned)
    sources, targets = (
        [u for u in side if u not in settled] for side in (result.sources, result.targets)
    )
    dropped = {unit for unit in sources if not source.present.intersection(unit.items)}
    sources = _without_surplus(sources, targets, dropped, whole=True)
    sources = _without_surplus(sources, targets, _aliases(source, sources))
    targets = _without_surplus(targets, sources, _aliases(template, targets))
    groups = matching.match(sources, targets, given)
    result.pairs = [group for group in groups if group.is_pair]
    only_pools = source.evidence.only_pools or template.evidence.only_pools
    flattened = spatial.flattenings(result.pairs, only_pools=only_pools)
    shares: dict[Item, list[Share]] = defaultdict(list)
    reasons: dict[Item, dict[str, None]] = defaultdict(dict)
    unfilled = {item for unit in result.targets for item in unit.items if unit in settled}
    unfilled -= {item for pair in result.pairs for item in pair.targets[0].items}
    for group in groups:
        for target in group.targets:
            for name, part in target.parts.items():
                doubt = _doubt(group, target, name, flattened) if group.sources else None
                if doubt is not None:
                    result.doubts.update(dict.fromkeys(part.items, doubt))
                elif group.is_pair and name in group.sources[0].parts:
                    for item, share in transfer.shares(group.sources[0], target, name):
                        shares[item].append(share)
                        reasons[item].update(
                            dict.fromkeys(group.reasons or ["the only one that fits"])
                        )
                else:
                    unfilled.update(part.items)
    for item, found in shares.items():
        recipe = transfer.joined(found, ", ".join(reasons[item]))
        if (
            item not in result.doubts
            and item not in unfilled
            and source.present.issuperset(recipe.items)
        ):
            result.recipes[item] = recipe
    return result


def _given(units: Weights, pinned: Mapping[Item, Recipe]) -> tuple[list[Group], set[Unit]]:
    holders = defaultdict(list)
    for unit in units.sources:
        for item in unit.items:
            holders[item].append(unit)
    pairs, settled = [], set[Unit]()
    for target in units.targets:
        recipes = [pinned[item] for item in target.items if item in pinned]
        touched = list({u: None for r in recipes for item in r.items for u in holders[item]})
        if len(touched) > 1:
            touched_alike = [
                u for u in touched if (u.tag, u.signature) == (target.tag, target.signature)
            ]
        else:
            touched_alike = [
                u
                for u in touched
                if u.signature == target.signature or _both_have_kernels(u, target)
            ]
        if len(touched_alike) == 1:
            reason = "key" if all(r.reason.startswith("equal") for r in recipes) else "rule"
            pairs.append(Group((touched_alike[0],), (target,), (reason,)))
        if any(recipe.items for recipe in recipes) or len(recipes) == len(target.items):
            settled.update((target, *touched))
    return pairs, settled


def _both_have_kernels(one: Unit, other: Unit) -> bool:
    """One may have a bias that the other lacks."""
    sizes = [sorted(unit.shape) for unit in (one, other)]
    return sizes[0] == sizes[1] and "kernel" in one.parts and "kernel" in other.parts


def _aliases(side: Side, units: Sequence[Unit]) -> set[Unit]:
    later = {item for tie in side.ties for item in tie[1:]}
    return {unit for unit in units if later.issuperset(unit.items)}


def _without_surplus(
    units: list[Unit], others: Sequence[Unit], optional: set[Unit], *, whole: bool = False
) -> list[Unit]:
    """Keep the `optional` units only where the other side has as many of their signature."""
    have, wanted = (Counter(unit.signature for unit in side) for side in (units, others))

    def stays(unit: Unit) -> bool:
        surplus = have[unit.signature] - wanted[unit.signature]
        return unit not in optional or (surplus == 0 if whole else surplus <= 0)

    return list(filter(stays, units))


def _doubt(
    group: Group, target: Unit, name: str, flattened: Mapping[Unit, spatial.Flattening]
) -> Doubt | None:
    if not group.is_pair:
        count = len(group.sources)
        why = group.doubt or f"nothing tells {count} layers of its shape apart"
        if not group.doubt and not group.is_balanced:
            why = f"the source has {count} of its shape for the template's {len(group.targets)}"
            why += (
                " (a select rule or --include chooses among copies)"
                if count > len(group.targets)
                else ""
            )
    elif name not in group.sources[0].parts:
        return None
    elif name in getattr(flattened.get(target), "axes", ()):
        why = "it is next to a flattened feature map, whose channels may come first or last"
    elif not (why := transfer.obstacle(group.sources[0], target, name)):
        return None
    candidates = tuple(_candidates(group.sources[:_MAX_CANDIDATES], target, name, flattened))
    return Doubt(why, candidates, is_uneven=not group.doubt and not group.is_balanced)


def _candidates(
    sources: Sequence[Unit], target: Unit, name: str, flattened: Mapping[Unit, spatial.Flattening]
) -> Iterator[Recipe]:
    for source in (unit for unit in sources if name in unit.parts):
        for change in transfer.alternatives(source, target, name, flattened):
            _, share = next(transfer.shares(source, target, name, change))
            yield transfer.joined([share], "")


def warnings(pairs: Sequence[Group], source: Side, template: Side) -> Iterator[str]:
    """Give what must agree between the two models although no tensor holds it."""
    kinds = {pair.targets[0].kind for pair in pairs}
    traits = {trait for pair in pairs for trait in pair.sources[0].traits ^ pair.targets[0].traits}
    spellings = [
        {u.layer.spelling for p in pairs for u in (p.sources, p.targets)[n]} for n in (0, 1)
    ]
    crossing = any(len({unit.channels_first for unit in pair.units}) > 1 for pair in pairs)
    frameworks = {side.evidence.framework for side in (source, template)}
    foreign = crossing or (
        spellings[0] != spellings[1] and not frameworks <= {"keras", "tensorflow"}
    )
    if by_order := [p for p in pairs if any("order" in r or "number" in r for r in p.reasons)]:
        yield (
            f"{counted(len(by_order), 'layer')} of like shapes were paired by their order. Check "
            "that both models list them alike, above all where branches run side by side."
        )
    if spellings[0] == spellings[1] == {".weight"}:
        return
    if "norm" in kinds and foreign:
        yield "Make each norm's epsilon equal: the default is 1e-3 in Keras, and 1e-5 in torch."
    if "conv" in kinds and crossing:
        yield (
            "Make padding and strides equal: with a stride, TensorFlow's 'same' pads unevenly, "
            "and torch's padding does not."
        )
    if kinds & {"lstm", "gru"} and foreign:
        yield "Make the gates' activation equal: it was hard_sigmoid by default before Keras 2.3."
    if "forget bias" in traits:
        yield "The TensorFlow 1 LSTM cell was taken to have its default forget_bias of 1."

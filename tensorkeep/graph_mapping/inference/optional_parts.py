"""Handle the tensors that only one layer of a pair has: a bias, a scale, or anything else."""

from __future__ import annotations

import bisect
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace

from tensorkeep.graph_mapping import customs, values
from tensorkeep.graph_mapping.grouping import grouped
from tensorkeep.graph_mapping.inference import answers, layers
from tensorkeep.graph_mapping.inference.answers import KEPT, Answer, Doubt
from tensorkeep.graph_mapping.inference.groups import Group, partners_of
from tensorkeep.graph_mapping.inference.units import Unit
from tensorkeep.graph_mapping.table import Item, Recipe
from tensorkeep.text import quoted

#: The value with which each part does nothing.
_IDENTITY = {"bias": 0, "beta": 0, "gamma": 1}
_AFFINE = ("conv", "dense")
_MAX_LOOKED_AT = 64


class OptionalParts:
    """Fills in, moves or folds away the biases and scales that only one side has.

    `producers` has for each norm, on either side, the layer whose output it takes.
    """

    def __init__(self, groups: Sequence[Group], producers: Mapping[Unit, Unit]) -> None:
        self._groups = groups
        self._partners = partners_of(groups)
        self._norms = {
            producer: norm for norm, producer in producers.items() if "mean" in norm.parts
        }
        self._producers = {norm: producer for producer, norm in self._norms.items()}
        paired = (group.sources[0] for group in groups if group.is_pair)
        self._present = {self._family(unit, name) for unit in paired for name in unit.parts}
        unpaired = (unit for group in groups if not group.is_pair for unit in group.sources)
        self._spare = grouped((unit.shape, unit) for unit in unpaired if unit.kind == "vector")

    def _family(self, source: Unit, name: str) -> tuple[object, ...]:
        """Return a key that is equal for layers that have or lack a part for the same reason."""
        return source.form[0], name, source.purpose == "key", self._is_before_norm(source)

    def _is_before_norm(self, source: Unit) -> bool:
        return source in self._norms or self._partners[source] in self._norms

    def missing(self, source: Unit, target: Unit, name: str) -> Answer:
        """Return the answer, in canonical layout, for a part that the source lacks.

        Leaving it out is usual only for a batch norm's scale, a bias before a batch norm and an
        attention's key bias. Any other may have been lost, so its identity value is only offered.
        """
        if name not in _IDENTITY or len(target.parts[name].items) > 1:
            return None
        part = target.parts[name]
        shape = target.shape if target.kind == "norm" else (target.outputs,)
        assert part.items[0].stored is not None
        info = replace(part.items[0].stored, shape=shape)
        why = f"the source's layer has no {name}"
        recipe = Recipe(
            (), why, lambda get: values.full(info, 0 if get.of_slots else _IDENTITY[name])
        )
        if name == "bias" and source.layer.use:
            is_zero = source.layer.use.has_no_bias and not self._spare[shape]
            return recipe if is_zero else Doubt(why, (recipe, KEPT))
        if name == "bias":
            is_usual = target.purpose == "key" or self._is_before_norm(source)
        else:
            is_usual = "mean" in source.parts or (name == "gamma" and source.says_norm)
        is_usual &= self._family(source, name) not in self._present and not self._spare[shape]
        return recipe if is_usual else Doubt(why, (recipe, KEPT))

    def moved_biases(
        self, targets: Sequence[Unit], found: Mapping[Item, Answer]
    ) -> Iterator[tuple[Item, Recipe]]:
        """Give a head the one bias of its width that the source keeps outside any layer."""
        heads = [u for u in targets if u.kind == "dense" and len(u.parts["bias"].items) == 1]
        widths = Counter(unit.outputs for unit in heads)
        for unit in (each for each in heads if widths[each.outputs] == 1):
            (item,), spare = unit.parts["bias"].items, self._spare[unit.outputs,]
            if len(spare) == 1 and spare[0].tag == "beta" and not isinstance(found[item], Recipe):
                yield item, Recipe((*spare[0].items,), "the only bias left on either side")

    def folded(self, found: Mapping[Item, Answer]) -> dict[Item, Answer]:
        """Subtract each bias that the template lacks from the next norm's running mean."""
        result: dict[Item, Answer] = {}
        unsure: dict[int, str] = {}
        for group in (g for g in self._groups if any("bias" not in u.parts for u in g.targets)):
            for unit in (u for u in group.sources if "bias" in u.parts and u.kind in _AFFINE):
                norm = self._norm_after(unit) if group.is_pair else None
                if norm is None:
                    unsure[unit.outputs] = unit.key
                    continue
                (mean,), bias = norm.parts["mean"].items, unit.parts["bias"]
                if len(layers.shape_of(mean)) == 1 and mean in found:
                    less = Recipe((*bias.items,), "less the bias before it", bias.read)
                    result[mean] = answers.combined([found[mean], less], _subtracted)
        for group in self._groups if unsure else ():
            for norm in (u for u in group.targets if "mean" in u.parts and u.shape[0] in unsure):
                (mean,), producer = norm.parts["mean"].items, self._producer_of(norm)
                answer = result.get(mean) or found.get(mean)
                if isinstance(answer, Recipe) and producer not in self._partners:
                    why = f"the bias beside {unsure[norm.shape[0]]!r} may have to be taken off it"
                    result[mean] = Doubt(why, (answer,))
        return result

    def _producer_of(self, norm: Unit) -> Unit | None:
        return self._producers.get(norm) or self._producers.get(self._partners.get(norm, norm))

    def _norm_after(self, source: Unit) -> Unit | None:
        """Return the template's norm that follows the layer, if neither side says otherwise."""
        ours, theirs = self._norms.get(source), self._norms.get(self._partners[source])
        if ours is None:
            return theirs if theirs in self._partners else None
        return self._partners.get(ours) if theirs in (None, self._partners.get(ours)) else None


def _subtracted(terms: Sequence[Recipe]) -> Recipe:
    return answers.joined(lambda found: values.combined("subtract", found), terms)


def leftovers(
    pairs: Sequence[Group],
    found: Mapping[Item, Answer],
    labels: Mapping[Item, str],
    spare: Set[Item],
) -> Iterator[tuple[Item, Doubt]]:
    """Put in doubt each layer whose source holds a `spare` tensor, which may change its output."""
    texts = sorted(labels[item] for item in spare)
    for pair in (each for each in pairs if texts and each.reasons != ("rule",)):
        source, target = pair.units
        left = [labels[item] for item in source.items if item in spare]
        main = labels.get(source.items[0], source.key).replace(f"{customs.WRAPPED}.", "")
        leaf = re.split("[/.]", main)[-1]
        scope = main.removesuffix(leaf)
        if scope and source.kind != "vector" and not source.is_table:
            start = bisect.bisect_left(texts, scope)
            inside = (x for x in texts[start : start + _MAX_LOOKED_AT] if x.startswith(scope))
            left += [text for text in inside if _is_of_layer(text.removeprefix(scope), leaf)]
        for item in target.items if left else ():
            if isinstance(answer := found.get(item), Recipe):
                why = f"its layer also holds {quoted(dict.fromkeys(left), 3)}, which has no place"
                yield (
                    item,
                    Doubt(f"{why}. Exclude that if it changes nothing", (answer,), topic=target),
                )


def _is_of_layer(name: str, leaf: str) -> bool:
    """Tell whether a tensor in the scope of a layer's main tensor, `leaf`, is part of it."""
    first, *rest = re.split("[/.]", name)
    if rest:
        return bool(re.search(customs.ADAPTERS, first))
    return layers.is_role(leaf) or layers.is_role(name) or leaf.isdigit()


def with_parts_of(unit: Unit, other: Unit) -> Unit:
    """Name a lone vector's part as the norm that it is paired with does."""
    if unit.kind != "vector" or other.kind == "vector":
        return unit
    name = unit.tag or "gamma" * unit.says_norm
    return replace(unit, parts={name: unit.parts["value"]})

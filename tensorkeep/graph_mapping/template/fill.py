"""Fill a template's keys with a source's values: by rule, by equal keys, and then by inference."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from functools import partial

from tensorkeep.errors import RuleError
from tensorkeep.graph_mapping.inference import cautions, layers, training, weights
from tensorkeep.graph_mapping.inference.answers import KEPT, Doubt, reshaped
from tensorkeep.graph_mapping.inference.sides import Side, counters
from tensorkeep.graph_mapping.inference.training_state import STEP
from tensorkeep.graph_mapping.match import Equals
from tensorkeep.graph_mapping.roles import is_optional
from tensorkeep.graph_mapping.rules import fills
from tensorkeep.graph_mapping.table import Item, Recipe
from tensorkeep.graph_mapping.template.equal_keys import Numbering
from tensorkeep.graph_mapping.template.outcome import FRESH, Outcome, Recipes, lost_slots, name_of
from tensorkeep.graph_mapping.values import Stored, cast
from tensorkeep.regions import Shape

_UNLINKED = "nothing shows which state of which variable it is"
_NUMBERED = ". Keras 3 only numbers slots: save that model with tensorkeep.save, which lists them"


def fill_template(
    source: Side, template: Side, *, infer: bool, where: str, taken: Set[str] = frozenset()
) -> Outcome:
    """Give the template's items their values. Those that have no source keep their own."""
    source.refresh()
    return _Mapper(source, template, where, infer).run(taken)


class _Mapper:
    def __init__(self, source: Side, template: Side, where: str, infer: bool) -> None:
        self._source, self._template, self._where, self._infer = source, template, where, infer
        self._try = Recipes(source.table, template.table)
        self._recipes: dict[Item, Recipe] = {}
        self._doubts: dict[Item, Doubt] = {}
        self._warnings: list[str] = []
        self._labels = template.table.labels()
        named = source.table
        if source.evidence.uses and not template.evidence.uses:
            # An export's shared zeros have the key of only one of the layers that they serve.
            named = replace(named, items=[item for item in named.items if not item.is_transient])
        self._equals = Equals.between(named, template.table)
        self._equal = {item: self._equals.of(item) for item in template.table.items}
        self._ruled: set[Item] = set()
        self._weights = weights.Weights({})

    def run(self, taken: Set[str]) -> Outcome:
        self._cast_where_needed()
        self._follow_rules()
        self._ruled = set(self._recipes)
        self._fill_weights()
        self._fill_others()
        self._fill_optimizers()
        return self._outcome(taken)

    def _cast_where_needed(self) -> None:
        """Cast a counter or setting after all, if its place has the dtype that a cast gave."""
        uncast = self._source.table.uncast
        for item, found in self._equal.items() if uncast else ():
            for each in found:
                dtype = item.value and item.value.info.dtype
                if dtype and each.value and uncast.get(each) == dtype != each.value.info.dtype:
                    each.value = cast(each.value, dtype, repr(each.key))
                    self._warnings.append(
                        f"{each.key!r}, a counter or setting, was cast to {dtype}."
                    )

    def _follow_rules(self) -> None:
        """Apply the `fill` rules. The first for a key counts; a later one for it alone is wrong."""
        for filling in self._source.table.fills:
            try:
                found = fills.recipes(filling, self._template.table.names, self._recipes)
                for item, recipe in found.items():
                    if not recipe.keeps and (problem := self._try.misfit(item, recipe)):
                        raise ValueError(problem.message)
                    self._recipes[item] = replace(recipe, reason=f"rule: {recipe.reason}")
            except ValueError as error:
                raise RuleError(
                    f"{filling.place}: {error}. Nothing was written. Correct or remove this rule."
                ).at(self._where) from error

    def _take_equal(self, candidates: dict[Item, list[Item]]) -> None:
        """Give the items that are still open their one candidate, or else a doubt."""
        for item, found in self._equals.settle(candidates):
            if item in self._recipes:
                continue
            if isinstance(found, Recipe):
                self._recipes[item] = found
                self._doubts.pop(item, None)
            else:
                self._doubts[item] = Doubt(found, tuple(Recipe((i,), "") for i in candidates[item]))

    def _fill_weights(self) -> None:
        source, template = self._source, self._template
        items = list(filter(template.is_weight, template.table.items))
        is_same = self._is_same_model(items)
        if is_same and not (source.renamed or self._ruled or template.optimizers or self._spare()):
            self._take_equal({item: self._equal[item] for item in items})
            return
        numbering = Numbering(*(partial(_shapes, side) for side in (source, template)))

        def sure(item: Item) -> list[Item]:
            if (
                is_same
                or not self._equal[item]
                or any(each in source.renamed for each in self._equal[item])
            ):
                return self._equal[item]
            is_one = (
                len(self._equals.names.get(item, ())) == 1
            )  # Layers may still tell several apart.
            return self._equals.of(
                item,
                numbering.is_proof(self._labels[item]),
                is_one and numbering.is_proof(item.called),
            )

        self._take_equal({item: sure(item) for item in items})
        pins = set(self._recipes)
        self._weights = found = self._inferred(items)
        # If equal keys hold some kernels the other way round, the square ones are in question too.
        is_turned = any(self._is_turned(item, found) for item in items)
        for item in items:
            answer = found.answers.get(item)
            if item in self._ruled or item in self._doubts:
                continue
            if item in found.overruled and not self._infer and item in self._recipes:
                continue
            if answer and (item in found.overruled or (is_turned and item in found.paired)):
                self._recipes.pop(item, None)
            pinned = self._recipes.get(item)
            if pinned is None and isinstance(answer, Recipe):
                self._recipes[item] = answer
            elif isinstance(answer, Doubt) and (pinned is None or item not in found.paired):
                self._recipes.pop(item, None)
                self._doubts[item] = answer
            elif pinned and isinstance(answer, Recipe) and pinned.items[0] in source.renamed:
                self._reconcile(item, pinned, answer)
        self._follow_topics()
        self._fill_leftovers(items, numbering)
        for tie in found.ties:
            self._follow_tie(tie, is_pinned=not pins.isdisjoint(tie))

    def _spare(self) -> set[Item]:
        """Return what no key of the template takes, though it could be part of a layer."""
        extras = filter(self._source.could_be_in_a_layer, self._source.table.items)
        return set(extras).difference(*self._equal.values()) if self._infer else set()

    def _follow_tie(self, tie: Sequence[Item], *, is_pinned: bool) -> None:
        """Give every name of one variable the recipe, or else the doubt, that any of them has."""
        for item in tie if is_pinned and not self._infer else ():
            if item in self._recipes and not self._is_exact(item, self._recipes[item]):
                del self._recipes[item]
        if first := next((item for item in tie if item in self._recipes), None):
            tied = replace(self._recipes[first], reason=f"tied to {first.key!r}")
            self._recipes.update((item, tied) for item in tie if item not in self._recipes)
        elif doubt := next(filter(None, map(self._doubts.get, tie)), None):
            self._doubts.update((item, doubt) for item in tie if item not in self._doubts)

    def _inferred(self, items: list[Item]) -> weights.Weights:
        """Infer from the source as the rules left it, and then what is open from it as stored.

        So rules give what they would in a command of their own, and lose no evidence.
        """
        source, template = self._source, self._template.description()

        def recipes(found: weights.Weights) -> dict[Item, Recipe]:
            return {
                item: answer
                for item, answer in found.answers.items()
                if isinstance(answer, Recipe) and source.present.issuperset(answer.items)
            }

        found = weights.infer(source.description(), template, self._recipes)
        if source.is_edited and not (known := recipes(found) | self._recipes).keys() >= set(items):
            again = recipes(weights.infer(source.description(as_stored=True), template, known))
            more = {i: r for i, r in again.items() if i not in known and i not in found.overruled}
            return replace(found, answers={**found.answers, **more})
        return found

    def _follow_topics(self) -> None:
        """Repeat a rule's choice for one doubt in the other doubts of its topic."""
        picks: dict[object, dict[int, Item]] = defaultdict(dict)
        for item in self._ruled:
            if isinstance(doubt := self._weights.answers.get(item), Doubt) and doubt.topic:
                texts = [self._try.offered(item, each) for each in doubt.candidates]
                if (text := self._try.offered(item, self._recipes[item])) in texts:
                    picks[doubt.topic][texts.index(text)] = item
        for main, *others in self._weights.layers:
            if main in self._ruled and self._recipes[main].keeps:
                for item in (each for each in others if each not in self._recipes):
                    self._recipes[item] = Recipe((), f"as the rule for {main.key!r} has it")
                    self._doubts.pop(item, None)
        for item, doubt in list(self._doubts.items()):
            for number, ruled in picks[doubt.topic].items() if len(picks[doubt.topic]) == 1 else ():
                reason = f"as the rule for {ruled.key!r} has it"
                self._recipes[item] = replace(doubt.candidates[number], reason=reason)
                del self._doubts[item]

    def _is_turned(self, item: Item, found: weights.Weights) -> bool:
        pinned, derived = self._recipes.get(item), found.answers.get(item)
        if pinned is None or not isinstance(derived, Recipe) or derived.build is None:
            return False
        if item in self._ruled or pinned.items[0] in self._source.renamed:
            return False
        is_own = item in found.with_bias
        return (
            is_own and bool(self._try.misfit(item, pinned)) and not self._try.misfit(item, derived)
        )

    def _is_same_model(self, items: list[Item]) -> bool:
        """Tell whether the two agree in every key, name and order."""

        def described(side: Side, found: list[Item]) -> object:
            keys = {item.key for item in found}
            order = [key for key in side.evidence.order if key in keys]
            return {i.key: (i.name, i.stored) for i in found}, order, side.evidence.layer_names

        theirs = list(filter(self._source.is_weight, self._source.table.items))
        return described(self._source, theirs) == described(self._template, items)

    def _reconcile(self, item: Item, pinned: Recipe, derived: Recipe) -> None:
        """Decide whether a tensor that a rule renamed still needs a transpose."""
        if derived.items != pinned.items or derived.build is None:
            return
        if self._try.misfit(item, pinned):
            self._recipes[item] = replace(derived, reason="renamed by a rule")
        elif not layers.is_rearranged(pinned.items[0]) and not isinstance(
            derived.value(self._try.get), Stored
        ):
            del self._recipes[item]
            why = "a rule renames it, and its shape fits with or without the change of layout"
            self._doubts[item] = Doubt(why, (derived, pinned))

    def _fill_leftovers(self, items: list[Item], numbering: Numbering) -> None:
        """Take equal keys between models that differ, where their neighbours are equal too."""
        used = {each for recipe in self._recipes.values() for each in recipe.items}
        candidates = {}
        for item in items:
            doubt = self._doubts.get(item)
            if item in self._recipes or not self._equal[item] or (doubt and not doubt.is_uneven):
                continue
            found = self._equals.of(
                item,
                numbering.is_unchanged(self._labels[item]),
                numbering.is_unchanged(item.called),
            )
            if not found and not doubt:  # Only to report that it has another shape.
                found = [
                    each
                    for each in self._equal[item]
                    if self._try.misfit(item, Recipe((each,), ""))
                ]
            candidates[item] = [each for each in found if each not in used]
        self._take_equal(candidates)

    def _fill_others(self) -> None:
        template = self._template
        others = [
            i
            for i in template.table.items
            if not (template.is_weight(i) or i in template.state or i.owner)
        ]
        for item, stored in list(counters(self._source, template, self._recipes)):
            recipe = training.counted_as(item, stored, "with its layer")
            if self._equal[item] != list(recipe.items) and not self._try.misfit(item, recipe):
                self._recipes.setdefault(item, recipe)
        self._take_equal({item: self._equal[item] for item in others})
        singles = (i for i in template.table.items if template.is_weight(i) and _shape(i) == (1,))
        unfilled = [i for i in singles if i not in self._recipes and i not in self._doubts]
        self._fill_moved([item for item in others if not self._equal[item]] + unfilled)
        ours, theirs = training.global_step(template), training.global_step(self._source)
        steps = [each.scalars[STEP] for each in self._source.optimizers if STEP in each.scalars]
        theirs = theirs or (
            steps[0] if len(steps) == 1 and steps[0] in self._source.present else None
        )
        if ours and theirs and ours not in self._recipes:
            self._recipes[ours] = training.counted_as(ours, theirs, "the count of steps")

    def _fill_moved(self, items: list[Item]) -> None:
        """Match a scalar or an integer table whose scope has changed, by its own name alone.

        If the name differs too, the only one of its kind that is left is offered.
        """
        source, used = self._source, {each for r in self._recipes.values() for each in r.items}
        spare = [i for i in source.table.items if not (i in used or i in source.state or i.owner)]
        found: dict[tuple[str, object], tuple[list[Item], ...]] = defaultdict(lambda: ([], []))
        for side, group in enumerate((spare, items) if items and self._weights.pairs else ()):
            for item in group:
                own = re.split("[/.]", name_of(item))[-1].removesuffix(":0")
                if item.value and not is_optional(item):
                    shape = () if _shape(item) == (1,) else _shape(item)
                    for name in {"", "" if re.match(r"Variable|\d", own) else own}:
                        found[name, replace(item.value.info, shape=shape)][side].append(item)
        for (name, _), (ours, theirs) in found.items():
            if len(ours) == len(theirs) == 1:
                recipe = reshaped(ours[0], _shape(theirs[0]), "name")
                if name:
                    self._recipes.setdefault(theirs[0], recipe)
                elif self._infer:
                    self._doubts.setdefault(theirs[0], Doubt("only its shape fits", (recipe, KEPT)))

    def _fill_optimizers(self) -> None:
        source, template, found = self._source, self._template, self._weights
        partners = found.partners
        for side, units in ((source, found.sources), (template, found.targets)):
            for optimizer in side.optimizers:
                training.link_numbered(optimizer, units, partners)
        carrier = training.Training(source, self._recipes, self._equal)
        # State that is known only by its position means the same only if no weight has moved.
        unmoved = all(
            (recipe := self._recipes.get(item))
            and recipe.build is None
            and list(recipe.items) == self._equal[item]
            for item in filter(template.is_weight, template.table.items)
        )
        is_unlisted = any(
            each.is_numbered and each.unlinked and not each.trains
            for each in (*source.optimizers, *template.optimizers)
        )
        kinds = {(len(each.items), each.name) for each in source.optimizers}
        for optimizer in template.optimizers:
            carried = dict(carrier.carry(optimizer))
            size, is_intact = len(optimizer.items), unmoved and _same_order(source, template)
            is_same = is_intact and (size, optimizer.name) in kinds
            # A Keras file that was loaded and saved as a tree has kept nothing but its keys.
            is_bare = optimizer.is_numbered and not source.evidence.layer_names
            if is_intact and not is_same and is_bare and (size, "") in kinds:
                is_same = True
                self._warnings.append("Make sure that the optimizers are of one kind.")
            for item in (each for each in optimizer.items if each not in self._ruled):
                result = carried.get(item)
                is_scalar = item in optimizer.scalars.values()
                if isinstance(result, Recipe):
                    self._recipes[item] = result
                elif self._equal[item] and (is_same or (is_scalar and not optimizer.is_numbered)):
                    self._take_equal({item: self._equal[item]})
                elif (
                    is_scalar
                    and (
                        item is not optimizer.scalars.get(STEP)
                        or not (optimizer.slots or optimizer.unlinked)
                    )
                    and "_power" not in item.key
                ):
                    self._recipes[item] = Recipe((), FRESH)
                elif source.state & source.present:
                    why = "no one optimizer's slots were carried" if is_scalar else _UNLINKED
                    self._doubts[item] = Doubt((result or why) + _NUMBERED * is_unlisted)
        self._take_equal(
            {i: self._equal[i] for i in template.table.items if i.owner and i not in template.state}
        )
        self._warnings += carrier.warnings

    def _is_exact(self, item: Item, recipe: Recipe) -> bool:
        is_copy = bool(recipe.items) and (
            recipe.build is None
            or self._try.text(recipe) == self._try.text(Recipe(recipe.items[:1], ""))
        )
        follows = (item.owner in self._ruled) or recipe.reason.startswith(("tied", "rule"))
        return (
            item in self._ruled
            or follows
            or (is_copy and set(recipe.items) <= set(self._equal[item]))
        )

    def _outcome(self, taken: Set[str]) -> Outcome:
        answers: dict[Item, Recipe | Doubt] = {**self._doubts, **self._recipes}
        for item, recipe in () if self._infer else self._recipes.items():
            is_sure = recipe.keeps or self._try.misfit(item, recipe) or self._is_exact(item, recipe)
            if not is_sure:
                doubt = Doubt("it has no exact match. Pass infer=True to use that", (recipe,))
                answers[item] = Recipe((), FRESH) if is_optional(item) else doubt
        warnings = list(self._cautions(taken))
        result = self._try.apply(answers, self._weights.layers, infer=self._infer)
        weak = {item.key for item in self._weights.weak - self._ruled}
        return replace(result, warnings=warnings, weak=[k for k in result.matches if k in weak])

    def _cautions(self, taken: Set[str]) -> Iterator[str]:
        source, template = self._source, self._template
        if self._infer:
            yield from cautions.of_pairs(self._weights.pairs, source.evidence, template.evidence)
            yield from cautions.of_recipes(self._recipes, (source.ties, template.ties))
        yield from self._warnings
        used = {each for recipe in self._recipes.values() for each in recipe.items}
        lost = (source.state & source.present) - used
        slots = [i for i in lost if i.value and i.value.info.shape and i.key not in taken]
        yield from lost_slots(len(slots), has_slots=any(each.slots for each in template.optimizers))


def _shape(item: Item) -> Shape:
    return item.value.info.shape if item.value else ()


def _shapes(side: Side) -> dict[str, Shape]:
    labels = side.table.labels()
    weights = filter(side.is_weight, side.table.items)
    return {text: _shape(item) for item in weights for text in (labels[item], item.name) if text}


def _same_order(source: Side, template: Side) -> bool:
    ours, theirs = (list(side.evidence.order) for side in (source, template))
    shared = set(ours) & set(theirs)
    return [key for key in ours if key in shared] == [key for key in theirs if key in shared]

"""Map optimizer state: each slot as its variable is mapped, and the step with the slots."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial

from tensorkeep.graph_mapping import builder, optimizers, values, words
from tensorkeep.graph_mapping.grouping import grouped
from tensorkeep.graph_mapping.inference import groups, layers
from tensorkeep.graph_mapping.inference.sides import Side
from tensorkeep.graph_mapping.inference.training_state import STEP, Optimizer
from tensorkeep.graph_mapping.inference.units import Unit
from tensorkeep.graph_mapping.rules import optimizer_values
from tensorkeep.graph_mapping.table import Getter, Item, Recipe
from tensorkeep.graph_mapping.values import Value
from tensorkeep.regions import Shape

_POWERS = ("beta1_power", "beta2_power")
#: The slots that Keras 3 makes for each variable, in order.
_NUMBERED_SLOTS = {
    "adam": ("momentum", "velocity"),
    "sgd": ("momentum",),
    "rmsprop": ("velocity",),
    "adagrad": ("accumulator",),
    "adadelta": ("accumulated_grad", "accumulated_delta_var"),
    "ftrl": ("accumulator", "linear"),
}
_WITHIN_LAYER = ("", "backward", "query", "key", "value", "attention output")
_KERAS_OWN = re.compile("_?(query|key|value|output)_dense|(for|back)ward_layer")


def link_numbered(
    optimizer: Optimizer, units: Sequence[Unit], partners: Mapping[Unit, Unit]
) -> None:
    """Link the slots of a Keras 3 optimizer to their variables.

    Its file only numbers them, in the order of the trainable variables.
    """
    shapes = [item.value.info.shape for item in optimizer.unlinked if item.value]
    each = _NUMBERED_SLOTS.get(optimizer.name, ())
    if (
        not optimizer.is_numbered
        or not each
        or shapes[:: len(each)] != shapes[len(each) - 1 :: len(each)]
    ):
        return
    groups = [optimizer.unlinked[at : at + len(each)] for at in range(0, len(shapes), len(each))]
    if not optimizer.trains:
        owned = list(_by_shape_and_order(groups, units, partners))
    elif len(optimizer.trains) == len(groups):
        owned = [(v, group) for v, group in zip(optimizer.trains, groups, strict=True) if v]
    else:
        return  # It keeps more than these slots.
    if any(_shape(variable) != _shape(group[0]) for variable, group in owned):
        return
    for variable, group in owned:
        optimizer.slots.update((s, (variable, n)) for s, n in zip(group, each, strict=True))
    optimizer.unlinked = [item for item in optimizer.unlinked if item not in optimizer.slots]


def _shape(item: Item) -> Shape:
    """Return the shape before any rule changed it."""
    info = item.stored or (item.value and item.value.info)
    return info.shape if info else ()


def _by_shape_and_order(
    groups: Sequence[list[Item]], units: Sequence[Unit], partners: Mapping[Unit, Unit]
) -> Iterator[tuple[Item, list[Item]]]:
    slots = grouped((_shape(group[0]), group) for group in groups)
    variables: dict[Shape, dict[Item, Unit]] = defaultdict(dict)
    for unit in units:
        for role, item in unit.layer.tensors.items():
            if role not in ("mean", "variance") and item in unit.items:
                variables[layers.shape_of(item)][item] = unit
    if any(len(found) > len(variables[shape]) for shape, found in slots.items()):
        return  # It keeps more than these slots.
    for shape, found in slots.items():
        owners = variables[shape]
        ranks = _ranks(list(dict.fromkeys(owners.values())), partners)
        if len(found) == len(owners) and ranks:
            yield from zip(sorted(owners, key=lambda v: ranks[owners[v]]), found, strict=True)


def _ranks(units: Sequence[Unit], partners: Mapping[Unit, Unit]) -> dict[Unit, int] | None:
    """Put units in the order of their model's variables, if anything shows it."""
    stored = {unit: unit.labels.get("stored", ()) for unit in units}
    if len(set(stored.values()) - {()}) < len(units) and _differ_by_attribute(units):
        return None
    if ranks := _by_labels(stored):
        return ranks
    if ranks := _by_labels({unit: unit.labels["path"] for unit in units}):
        return ranks
    # The file orders only the layers of one class. The other model may, if it agrees with that.
    if not set(units) <= set(partners):
        return None
    ranks = _by_labels({unit: partners[unit].labels.get("stored", ()) for unit in units})
    order = groups.total_order([partners[unit] for unit in units]) or []
    if not (ranks := ranks or {partners[unit]: rank for rank, unit in enumerate(order)}):
        return None
    paths = (unit.labels["path"] for unit in sorted(units, key=ranks.__getitem__))
    classes = grouped((tuple(t.word for t in path), [t.numbers for t in path]) for path in paths)
    return ranks if all(found == sorted(found) for found in classes.values()) else None


def _differ_by_attribute(units: Sequence[Unit]) -> bool:
    """Tell whether units lie under different attributes of a subclassed model.

    Variables follow the order in which a subclass assigned its layers, which no file shows.
    """
    branches = defaultdict(set)
    for unit in units:
        for depth, name in enumerate(path := unit.layer.path):
            branches[path[:depth]].add(name)
    return any(
        len(names) > 1 and above[-1:] != ("layers",) and not all(map(_KERAS_OWN.fullmatch, names))
        for above, names in branches.items()
    )


def _by_labels(labels: Mapping[Unit, words.Label]) -> dict[Unit, int] | None:
    order = []
    for run in words.in_order(list(labels), labels.__getitem__):
        tags, scopes = {unit.tag for unit in run} - {""}, {unit.layer.path[:-1] for unit in run}
        if len(run) > 1 and (len(tags) < len(run) or len(scopes) > 1):
            return None
        order += sorted(run, key=lambda unit: (*_WITHIN_LAYER, unit.tag).index(unit.tag))
    return {unit: rank for rank, unit in enumerate(order)}


def _slot_getter(slots: Mapping[Item, Item], keys: Mapping[str, str], get: Getter) -> Getter:
    """Return a getter with which a variable's recipe makes that variable's slot.

    `slots` goes from the source's variables to their slots, and `keys` likewise in the template.
    """
    return Getter(lambda i: get(slots[i]), lambda k: get.template(keys.get(k, k)), of_slots=True)


class Training:
    """Makes the recipes for a template's optimizer state, from those for its weights."""

    def __init__(
        self, source: Side, recipes: Mapping[Item, Recipe], equal: Mapping[Item, list[Item]]
    ) -> None:
        self.warnings: list[str] = []
        self._source = source
        self._recipes = recipes
        self._equal = equal

    @cached_property
    def _slots(self) -> Mapping[tuple[Item, str], list[tuple[Item, Optimizer]]]:
        """The source's slots with their optimizers, by their variable and their meaning."""
        return grouped(
            (meaning, (slot, optimizer))
            for optimizer in self._source.optimizers
            for slot, meaning in optimizer.meanings().items()
            if slot in self._source.present
        )

    def carry(self, target: Optimizer) -> Iterator[tuple[Item, Recipe | str]]:
        """Give a recipe for the state that has one, and for other slots the reason why not."""
        origins: dict[Optimizer, None] = {}
        meanings = target.meanings()
        for slot, (variable, meaning) in meanings.items():
            recipe = self._recipes.get(variable)
            if recipe is not None and not recipe.items:  # A new variable's slots are new too.
                yield slot, Recipe((), f"a slot of {variable.key!r}, which is new")
                continue
            if recipe is None:
                yield slot, f"it is a slot of {variable.key!r}, which takes nothing from the source"
                continue
            found = {item: self._slot_of(item, meaning, slot) for item in recipe.items}
            chosen = {item: each for item, each in found.items() if each is not None}
            if len(chosen) == len(found):
                origin = next(iter(chosen.values()))[1]
                origins |= {origin: None} if meaning != optimizers.AVERAGE else {}
                slots = {item: each[0] for item, each in chosen.items()}
                getter = partial(_slot_getter, slots, {variable.key: slot.key})
                yield slot, self._follow(recipe, getter, slots, meaning, origin, target)
            elif (
                meaning == "rmsprop momentum"
                and STEP not in target.scalars
                and self._slot_of(recipe.items[0], "rmsprop rms", slot)
            ):
                yield slot, Recipe((), "TensorFlow 1 keeps this slot even with no momentum")
            else:
                yield slot, f"{recipe.items[0].key!r} has no slot {meaning!r}, or has several"
        if not meanings and not target.unlinked:
            origins = {
                each: None
                for each in self._source.optimizers
                if set(each.scalars.values()) == set(each.items)
            }
        if len(origins) == 1:
            yield from self._scalars(next(iter(origins)), target)

    def _slot_of(self, item: Item, meaning: str, slot: Item) -> tuple[Item, Optimizer] | None:
        found = self._slots.get((item, meaning), [])
        if len(found) > 1:  # Several optimizers train it.
            found = [each for each in found if each[0] in self._equal.get(slot, ())]
        return found[0] if len(found) == 1 else None

    def _follow(
        self,
        recipe: Recipe,
        getter: Callable[[Getter], Getter],
        slots: dict[Item, Item],
        meaning: str,
        origin: Optimizer,
        target: Optimizer,
    ) -> Recipe | str:
        """Return a slot's recipe (its variable's, applied to slots), or why there is none."""
        items, reason = tuple(slots.values()), f"{meaning}, following its variable"
        to_keras, from_keras = (STEP in each.scalars for each in (target, origin))
        if meaning != "sgd momentum" or to_keras == from_keras:
            build = None if recipe.build is None else lambda get: recipe.value(getter(get))
            return Recipe(items, reason, build)
        rate = (target if to_keras else origin).scalars.get("learning_rate")
        if rate is None:
            return (
                "momentum is in other units in Keras, and no learning rate is stored to convert it"
            )
        self._warn(f"Momentum was converted with the learning rate {rate.key!r}: keep that rate.")

        def convert(get: Getter) -> Value:
            slot = recipe.value(getter(get))
            if to_keras:
                return optimizer_values.velocity(slot, get.template(rate.key))
            return optimizer_values.accumulator(slot, get(rate))

        return Recipe(items if to_keras else (*items, rate), reason, convert)

    def _shares_slots(self) -> bool:
        """Tell whether the source has several Adams whose slots cannot be told apart.

        TensorFlow 1 numbers slots for each variable, but powers for each optimizer.
        """
        powers = sum(_POWERS[0] in item.key for item in self._source.state)
        return powers > sum(
            bool(o.slots and _POWERS[0] in o.scalars) for o in self._source.optimizers
        )

    def _warn(self, text: str) -> None:
        if text not in self.warnings:
            self.warnings.append(text)

    def _scalars(self, origin: Optimizer, target: Optimizer) -> Iterator[tuple[Item, Recipe | str]]:
        theirs = {
            name: item for name, item in origin.scalars.items() if item in self._source.present
        }
        counter = global_step(self._source)
        for name, item in target.scalars.items():
            reason = f"the optimizer's {name}"
            if name in theirs and (name == STEP or origin.family() == target.family()):
                yield item, counted_as(item, theirs[name], reason)
            elif name == STEP and set(_POWERS) <= set(theirs) and self._shares_slots():
                yield item, "the source has several Adams, and does not say whose powers are whose"
            elif name == STEP and set(_POWERS) <= set(theirs):
                inputs = (*(theirs[each] for each in _POWERS), *filter(None, [counter]))
                yield item, Recipe(inputs, reason, partial(_step_from_powers, item, inputs))
                if counter is None:
                    self._warn("With no global_step, Adam's step is worked out from its powers.")
            elif name == STEP and counter is not None:
                yield item, counted_as(item, counter, reason)
            elif name == STEP:
                yield item, Recipe((), "the source's optimizer counts no steps")
            elif name in _POWERS and STEP in theirs and set(_POWERS) <= set(target.scalars):
                yield item, _power(_POWERS.index(name) + 1, theirs, target, reason)
        if set(origin.scalars) != set(target.scalars):
            self._warn("Make the optimizers' settings equal: learning rate, betas and epsilon.")


def _as(target: Item, value: Value) -> Value:
    """Cast an integer `value` to the integer dtype of `target`. Leave any other as it is."""
    assert target.value is not None
    is_count = "int" in value.info.dtype and "int" in target.value.info.dtype
    return values.cast(value, target.value.info.dtype, repr(target.key)) if is_count else value


def counted_as(target: Item, source: Item, reason: str) -> Recipe:
    """Return the recipe that copies a scalar. A count may change its type of integer."""
    if source.value and _as(target, source.value) is not source.value:
        return Recipe((source,), reason, lambda get: _as(target, get(source)))
    return Recipe((source,), reason)


def _step_from_powers(target: Item, inputs: Sequence[Item], get: Getter) -> Value:
    return _as(target, optimizer_values.adam_step(*map(get, inputs)))


def _power(which: int, theirs: Mapping[str, Item], target: Optimizer, reason: str) -> Recipe:
    stored = tuple(theirs[name] for name in ("beta_1", "beta_2") if name in theirs)

    def build(get: Getter) -> Value:
        own = [get.template(target.scalars[name].key) for name in _POWERS]
        return optimizer_values.beta_power(
            which, get(theirs[STEP]), *(map(get, stored) if len(stored) == 2 else own)
        )

    return Recipe((theirs[STEP], *stored), reason, build)


def global_step(side: Side) -> Item | None:
    """Return the side's count of steps outside any optimizer, if it has exactly one."""
    found = []
    for item in (each for each in side.table.items if each not in side.state):
        if item.value and "int" in item.value.info.dtype and not item.value.info.shape:
            spellings = (item.name, item.key.partition(builder.ATTRIBUTES)[0])
            if any(re.search(r"(\A|/)global_step\Z|\Astep\Z", each) for each in spellings):
                found.append(item)
    return found[0] if len(found) == 1 else None

"""Let tensors that are not stored stand in for those that are, so that layers look alike.

A slice stands in for its part of a stack (Flax's scan and vmap, or experts along an axis), and a
plain weight for the factors of a weight norm. Matching sees only the stand-ins. Afterwards each
recipe is rewritten in terms of the stored tensors.
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from tensorkeep.graph_mapping import customs, values
from tensorkeep.graph_mapping.inference import answers, layers
from tensorkeep.graph_mapping.inference.answers import Answer, Doubt
from tensorkeep.graph_mapping.inference.layers import Layer, shape_of
from tensorkeep.graph_mapping.rules import factors, weight_values
from tensorkeep.graph_mapping.table import Getter, Item, Recipe, Values
from tensorkeep.graph_mapping.values import Stored, Value
from tensorkeep.regions import Shape

_FACTORS = frozenset(customs.FACTORS.values())
Scope = tuple[str, ...]


@dataclass(frozen=True, slots=True)
class _Through:
    """Gives a stand-in's value from the stored tensors."""

    get: Getter
    made: Mapping[Item, Recipe]

    @property
    def of_slots(self) -> bool:
        return self.get.of_slots

    def __call__(self, item: Item) -> Value:
        return self.made[item].value(self) if item in self.made else self.get(item)

    def template(self, key: str) -> Value:
        return self.get.template(key)


class StandIns:
    """The layers of both sides as matching is to see them: `sources` and `targets`."""

    def __init__(self, sources: Sequence[Layer], targets: Sequence[Layer]) -> None:
        self._made: dict[Item, Recipe] = {}
        self._factors: dict[Item, dict[str, Item]] = {}
        self._stacks: dict[Item, tuple[int, list[Item]]] = {}
        self.sources, self.targets = (list(map(self._merged, side)) for side in (sources, targets))
        for _ in range(2):  # Experts may be stacked within stacked blocks.
            ours, theirs = _stacks(self.sources, self.targets), _stacks(self.targets, self.sources)
            self.sources = list(self._unstacked(self.sources, ours))
            self.targets = list(self._unstacked(self.targets, theirs))
            if not (ours or theirs):
                break

    def _stand_in(self, like: Item, shape: Shape, recipe: Recipe) -> Item:
        assert like.stored is not None
        info = replace(like.stored, shape=shape)
        item = Item(like.key, Stored(info, layers.first_key(like)), stored=info)
        self._made[item] = recipe
        return item

    def _merged(self, layer: Layer) -> Layer:
        found = {role: item for role, item in layer.tensors.items() if role in _FACTORS}
        if not found or "kernel" in layer.tensors or not (recipe := factors.product(found)):
            return layer
        kernel = self._stand_in(recipe.items[0], shape_of(recipe.items[0]), recipe)
        self._factors[kernel] = found
        others = {role: item for role, item in layer.tensors.items() if role not in found}
        return replace(layer, tensors={"kernel": kernel, **others})

    def _unstacked(
        self, found: Sequence[Layer], stacks: Mapping[Layer, tuple[int, int]]
    ) -> Iterator[Layer]:
        for layer in found:
            if layer not in stacks:
                yield layer
                continue
            depth, axis = stacks[layer]
            slices = {role: self._slices(item, axis) for role, item in layer.tensors.items()}
            for number, items in enumerate(zip(*slices.values(), strict=True)):
                path = (*layer.path[:depth], str(number), *layer.path[depth:])
                yield layers.sliced(layer, path, dict(zip(slices, items, strict=True)))

    def _slices(self, item: Item, axis: int) -> list[Item]:
        def take(number: int, get: Getter) -> Value:
            return values.indexed(get(item), axis, number)

        shape = shape_of(item)
        recipes = (Recipe((item,), "", partial(take, n)) for n in range(shape[axis]))
        found = [self._stand_in(item, shape[:axis] + shape[axis + 1 :], each) for each in recipes]
        self._stacks[item] = axis, found
        return found

    def stored(self, item: Item) -> list[Item]:
        """Return the stored tensors that `item` stands in for, or itself."""
        made = self._made.get(item)
        return [each for inner in made.items for each in self.stored(inner)] if made else [item]

    def all_stored(self, items: Iterable[Item]) -> frozenset[Item]:
        return frozenset(each for item in items for each in self.stored(item))

    def resolved(self, found: Mapping[Item, Answer]) -> dict[Item, Answer]:
        """Rewrite the answers so that they are for, and are made from, stored tensors."""
        result = dict(found)
        if not self._made:
            return result
        for kernel, parts in self._factors.items():
            if kernel in result:
                result.update(self._factored(parts, result.pop(kernel)))
        for item, (axis, slices) in reversed(self._stacks.items()):
            if any(each in result for each in slices):
                join = partial(answers.joined, partial(values.stacked, axis=axis))
                result[item] = answers.combined([result.pop(each, None) for each in slices], join)
        return {item: answers.mapped(answer, self._rewritten) for item, answer in result.items()}

    def _factored(self, parts: Mapping[str, Item], answer: Answer) -> Iterator[tuple[Item, Answer]]:
        """Copy factors from their like. Those of weight norm also follow from a plain weight."""
        if isinstance(answer, Recipe) and (alike := self._from_factors(parts, answer)):
            yield from alike.items()
        elif isinstance(answer, Recipe) and not self._factors.keys().isdisjoint(answer.items):
            theirs = self._factors[next(each for each in answer.items if each in self._factors)]
            for role, item in parts.items():
                found = [answers.reshaped(theirs[role], shape_of(item))] if role in theirs else []
                yield item, Doubt("the two weights are computed in different ways", (*found,))
        elif set(parts) == {"g", "v"}:
            yield parts["v"], answer
            yield parts["g"], answers.mapped(answer, partial(_magnitude, parts["g"]))
        elif isinstance(answer, Doubt):
            options = [*filter(None, (self._from_factors(parts, x) for x in answer.candidates))]
            for item in parts.values():
                yield item, Doubt(answer.why, tuple(each[item] for each in options))

    def _from_factors(self, parts: Mapping[str, Item], recipe: Recipe) -> dict[Item, Recipe]:
        """Treat each of the source's factors as the weight is treated, if it then fits."""
        theirs = self._factors.get(recipe.items[0], {}) if len(recipe.items) == 1 else {}
        found = {}
        for role, item in parts.items() if theirs.keys() == parts.keys() else ():
            made = {recipe.items[0]: Recipe((theirs[role],), "")}
            each = through(recipe, made, (theirs[role],))
            found[item] = each if recipe.build else replace(each, build=None)
            try:
                if each.value(Values()).info.shape != shape_of(item):
                    return {}
            except ValueError:
                return {}
        return found

    def _rewritten(self, recipe: Recipe) -> Recipe:
        if not any(item in self._made for item in recipe.items):
            return recipe
        items = dict.fromkeys(each for item in recipe.items for each in self.stored(item))
        return through(recipe, self._made, tuple(items))


def through(recipe: Recipe, made: Mapping[Item, Recipe], items: tuple[Item, ...]) -> Recipe:
    return Recipe(items, recipe.reason, lambda get: recipe.value(_Through(get, made)))


def _magnitude(like: Item, recipe: Recipe) -> Recipe:
    def build(get: Getter) -> Value:
        if get.of_slots:
            raise ValueError("the slots of a weight do not give those of its factors")
        return weight_values.magnitude(recipe.value(get), get.template(like.key))

    return replace(recipe, build=build)


def _size(layer: Layer) -> int:
    return sum(math.prod(shape_of(item)) for item in layer.tensors.values())


def _series(found: Sequence[Layer]) -> set[tuple[int, int]]:
    """Return the length of each numbered series of scopes, with the size of a typical one."""
    sizes: dict[Scope, int] = defaultdict(int)
    for layer in found:
        size = _size(layer)
        for depth in range(len(layer.path)):
            sizes[layer.path[: depth + 1]] += size
    series: dict[Scope, list[int]] = defaultdict(list)
    for scope, size in sizes.items():
        series[(*scope[:-1], re.sub(r"[_-]?[0-9]+", "", scope[-1]))].append(size)
    return {
        (length, size)
        for each in series.values()
        for size, count in Counter(each).items()
        for length in (len(each), count)
        if count > 1 and count >= length - 1
    }


def _stacks(ours: Sequence[Layer], theirs: Sequence[Layer]) -> dict[Layer, tuple[int, int]]:
    """Find the scopes that hold, along one axis, as much as a numbered series of the other side.

    Returns for each of their layers the length of the scope's path, and the axis.
    """
    distinct = {shape_of(item) for layer in theirs for item in layer.tensors.values()}
    known = {tuple(sorted(shape)) for shape in distinct}

    def is_foreign(layer: Layer) -> bool:
        shapes = map(shape_of, layer.tensors.values())
        return any(len(shape) > 2 and tuple(sorted(shape)) not in known for shape in shapes)

    wanted = {x.path[: n + 1] for x in filter(is_foreign, ours) for n in range(len(x.path))}
    if not wanted or not (series := _series(theirs)):
        return {}
    scopes: dict[Scope, list[Layer]] = defaultdict(list)
    for layer in ours:
        for scope in wanted.intersection(layer.path[: n + 1] for n in range(len(layer.path))):
            scopes[scope].append(layer)
    result: dict[Layer, tuple[int, int]] = {}
    for scope in sorted(scopes, key=len):
        # A router may share the experts' scope.
        tests: tuple[Callable[[Layer], bool], ...] = (bool, _has_three_axes)
        for found in (list(filter(test, scopes[scope])) for test in tests):
            axes = [axis for axis in (0, 1) if found and _is_stack(found, axis, series)]
            if len(axes) == 1 and not any(layer in result for layer in found):
                # The number goes after the last scope that holds nothing else.
                depth = max(len(scope), len(_shared(x.path[:-1] for x in found)))
                result.update(dict.fromkeys(found, (depth, axes[0])))
    return result


def _has_three_axes(layer: Layer) -> bool:
    return any(len(shape_of(item)) > 2 for item in layer.tensors.values())


def _shared(paths: Iterator[Scope]) -> Scope:
    columns = list(zip(*paths, strict=False))
    count = next((n for n, column in enumerate(columns) if len(set(column)) > 1), len(columns))
    return tuple(column[0] for column in columns[:count])


def _is_stack(found: Sequence[Layer], axis: int, series: set[tuple[int, int]]) -> bool:
    items = [item for layer in found for item in layer.tensors.values()]
    sides = {shape_of(item)[axis : axis + 1] for item in items}
    if len(sides) > 1 or not min(sides) or any(map(layers.is_rearranged, items)):
        return False
    ((count,),) = sides
    size = sum(map(_size, found)) // max(count, 1)
    return any(map(_has_three_axes, found)) and count > 1 and (count, size) in series

"""Replace stacked and factored weights with stand-ins, so that both sides' layers look alike.

A slice stands in for its part of a stack (Flax's scan and vmap, or experts along an axis), and a
plain weight for the factors of a weight norm. Matching sees only the stand-ins. Afterwards each
recipe is rewritten in terms of the stored tensors.
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from tensorkeep.graph_mapping import customs, values, words
from tensorkeep.graph_mapping.grouping import grouped
from tensorkeep.graph_mapping.inference import answers, layers
from tensorkeep.graph_mapping.inference.answers import Answer, Doubt
from tensorkeep.graph_mapping.inference.layers import Layer, shape_of
from tensorkeep.graph_mapping.rules import factors
from tensorkeep.graph_mapping.table import Getter, Item, Recipe, Values
from tensorkeep.graph_mapping.values import Stored, Value
from tensorkeep.regions import Shape

_FACTORS = frozenset(customs.FACTORS.values())
Scope = tuple[str, ...]


class StandIns:
    """Makes stand-in tensors, and remembers how each is computed from stored ones."""

    def __init__(self) -> None:
        self._made: dict[Item, Recipe] = {}
        self._factors: dict[Item, dict[str, Item]] = {}
        self._stacks: dict[Item, tuple[int, list[Item]]] = {}

    def substitute(
        self, sources: Sequence[Layer], targets: Sequence[Layer]
    ) -> tuple[list[Layer], list[Layer]]:
        """Return both sides' layers with their factors merged and their stacks sliced."""
        sources, targets = (list(map(self._merged, side)) for side in (sources, targets))
        for _ in range(2):  # Experts may be stacked within stacked blocks.
            ours, theirs = _stacks(sources, targets), _stacks(targets, sources)
            sources = list(self._unstacked(sources, ours))
            targets = list(self._unstacked(targets, theirs))
            if not (ours or theirs):
                break
        return sources, targets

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
        """Give the answers for a target's factors, from the answer for their product.

        Factors are copied from factors of the same kind. Those of weight norm also follow from a
        plain weight.
        """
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
            each = _through(recipe, made, (theirs[role],))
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
        return _through(recipe, self._made, tuple(items))


def _through(recipe: Recipe, made: Mapping[Item, Recipe], items: tuple[Item, ...]) -> Recipe:
    """Return `recipe` as a recipe over `items`, from which `made` computes its own inputs."""
    return Recipe(items, recipe.reason, lambda get: recipe.value(_resolving(get, made)))


def _resolving(get: Getter, made: Mapping[Item, Recipe]) -> Getter:
    return get.with_source(lambda i: made[i].value(_resolving(get, made)) if i in made else get(i))


def _magnitude(like: Item, recipe: Recipe) -> Recipe:
    def build(get: Getter) -> Value:
        if get.of_slots:
            raise ValueError("the slots of a weight do not give those of its factors")
        return factors.magnitude(recipe.value(get), get.template(like.key))

    return replace(recipe, build=build)


def _scopes_of(layer: Layer) -> Iterator[Scope]:
    return (layer.path[: depth + 1] for depth in range(len(layer.path)))


def _size(layer: Layer) -> int:
    return sum(math.prod(shape_of(item)) for item in layer.tensors.values())


def _series(found: Sequence[Layer]) -> set[tuple[int, int]]:
    """Return the length of each numbered series of scopes, with the size of a typical one."""
    sizes: dict[Scope, int] = defaultdict(int)
    for layer in found:
        size = _size(layer)
        for scope in _scopes_of(layer):
            sizes[scope] += size
    series = grouped(((*s[:-1], re.sub(r"[_-]?[0-9]+", "", s[-1])), n) for s, n in sizes.items())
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

    wanted = {scope for layer in filter(is_foreign, ours) for scope in _scopes_of(layer)}
    if not wanted or not (series := _series(theirs)):
        return {}
    scopes = grouped((scope, x) for x in ours for scope in wanted.intersection(_scopes_of(x)))
    result: dict[Layer, tuple[int, int]] = {}
    for scope in sorted(scopes, key=len):
        # A router may share the experts' scope.
        tests: tuple[Callable[[Layer], bool], ...] = (bool, _has_three_axes)
        for found in (list(filter(test, scopes[scope])) for test in tests):
            axes = [axis for axis in (0, 1) if found and _is_stack(found, axis, series)]
            if len(axes) == 1 and not any(layer in result for layer in found):
                # The number goes after the last scope that holds nothing else.
                depth = max(len(scope), words.shared_length([x.path[:-1] for x in found]))
                result.update(dict.fromkeys(found, (depth, axes[0])))
    return result


def _has_three_axes(layer: Layer) -> bool:
    return any(len(shape_of(item)) > 2 for item in layer.tensors.values())


def _is_stack(found: Sequence[Layer], axis: int, series: set[tuple[int, int]]) -> bool:
    items = [item for layer in found for item in layer.tensors.values()]
    sides = {shape_of(item)[axis : axis + 1] for item in items}
    if len(sides) > 1 or not min(sides) or any(map(layers.is_rearranged, items)):
        return False
    ((count,),) = sides
    size = sum(map(_size, found)) // max(count, 1)
    return any(map(_has_three_axes, found)) and count > 1 and (count, size) in series

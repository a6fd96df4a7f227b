"""Fill a template by equal keys alone, and tell whether anything speaks against that."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from itertools import accumulate

from tensorkeep.graph_mapping import roles
from tensorkeep.graph_mapping.match import Equals
from tensorkeep.graph_mapping.numbering import Numbering, renumbered
from tensorkeep.graph_mapping.table import Item, Recipe, Table
from tensorkeep.origin import Origin
from tensorkeep.regions import Shape


def equal_recipes(source: Table, template: Table, origin: Origin) -> dict[Item, Recipe]:
    """Return a recipe for each item that has one equal, or is tied to an item that has."""
    equals = Equals.between(source, template)
    settled = equals.settle({item: equals.of(item) for item in template.items})
    recipes = {item: found for item, found in settled if isinstance(found, Recipe)}
    by_key = {item.key: item for item in template.items}
    for tie in ([by_key[key] for key in tie if key in by_key] for tie in origin.ties):
        if first := next(filter(recipes.__contains__, tie), None):
            tied = Recipe(recipes[first].items, f"tied to {first.key!r}")
            recipes |= {item: tied for item in tie if not equals.of(item)}
    return recipes


def is_proof(
    recipes: Mapping[Item, Recipe], tables: tuple[Table, Table], origins: tuple[Origin, Origin]
) -> bool:
    """Tell whether equal keys can be believed. `tables` and `origins` have the source's first.

    A weight's key that a person chose is proof. A key with a position or an automatic number in it
    counts only if both sides number alike, and give their layers the same names in the same order.
    """
    pairs = [(r.items[0], item) for item, r in recipes.items() if r.reason.startswith("equal")]
    sides = [[pair[side] for pair in pairs] for side in (0, 1)]
    names = [_names(items, origin) for items, origin in zip(sides, origins, strict=True)]
    places = [{key: n for n, key in enumerate(origin.order)} for origin in origins]
    orders = [sorted(pairs, key=lambda pair: places[s].get(pair[s].key, -1)) for s in (0, 1)]
    is_alike = names[0] == names[1] and orders[0] == orders[1]
    if is_alike and len(pairs) == sum(bool(item.value) for item in tables[0].items):
        return True
    purposes = [roles.classify(table) for table in tables]
    labels = tables[1].labels()

    def numbering(is_weight: bool) -> Numbering:
        chosen = (
            [i for i, of in p.items() if (of.role == "weight") == is_weight] for p in purposes
        )
        return Numbering(*(partial(_shapes, *each) for each in zip(tables, chosen, strict=True)))

    weights, others = numbering(True), numbering(False)
    for number, (_, item) in enumerate(pairs):
        text = item.called if recipes[item].reason == "equal name" else labels[item]
        is_named_alike = names[0][number] == names[1][number]
        if purposes[1][item].role != "weight":
            is_sure = is_named_alike and others.is_unchanged(text)
        else:
            is_sure = weights.is_proof(text) or (is_alike and weights.is_unchanged(text))
        if not is_sure:
            return False
    return True


def _names(items: list[Item], origin: Origin) -> list[tuple[object, ...]]:
    """Return each item's variable name and layer name, less the start of their numbering."""

    def layer(key: str) -> str:
        scopes = [*accumulate(key.split("/"), "{}/{}".format)] if origin.layer_names else []
        return next(filter(None, map(origin.layer_names.get, reversed(scopes))), "")

    return renumbered([f"{layer(i.key)}/{i.name}" for i in items])


def _shapes(table: Table, items: list[Item]) -> dict[str, Shape]:
    labels = table.labels()
    return {t: i.value.info.shape for i in items if i.value for t in (labels[i], i.name) if t}

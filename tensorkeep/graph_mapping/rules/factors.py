"""Recognise a weight that is stored as the tensors it is computed from, as under weight norm."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from tensorkeep.graph_mapping import customs, values
from tensorkeep.graph_mapping.rules import weight_values
from tensorkeep.graph_mapping.table import Getter, Item, Recipe
from tensorkeep.graph_mapping.values import Value

#: For the factors of each kind, in the order in which it takes them, what computes the weight.
_PRODUCTS: dict[tuple[str, ...], Callable[..., Value]] = {
    ("v", "g"): weight_values.weight_norm,
    ("original", "u", "v"): weight_values.spectral_norm,
    ("original", "mask"): lambda *found: values.combined("multiply", found),
}
_ENDINGS = frozenset(key.rpartition(".")[2] for key in customs.FACTORS)


def factor_of(parts: Sequence[str]) -> tuple[tuple[str, ...], str] | None:
    """Return the layer's path and the factor, if the parts of a key end as a factor's do."""
    for length in (4, 3, 1) if parts and parts[-1] in _ENDINGS else ():
        if factor := customs.FACTORS.get(".".join(parts[-length:])):
            return tuple(parts[:-length]), factor
    return None


def product(found: Mapping[str, Item]) -> Recipe | None:
    """Return how the weight is computed from these factors, if they are all those of one kind."""
    kind = next((kind for kind in _PRODUCTS if set(kind) == set(found)), None)
    if kind is None:
        return None
    items = tuple(found[factor] for factor in kind)

    def build(get: Getter) -> Value:
        if get.of_slots:
            raise ValueError("the slots of a weight's factors do not give the weight's own")
        return _PRODUCTS[kind](*map(get, items))

    return Recipe(items, "", build)

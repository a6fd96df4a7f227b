"""Rules that change a checkpoint on its way through a conversion. docs/key-mapping.md is the guide.

Rules apply in order, each to the result of the last. One that matches nothing is an error.
"""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, fields

from tensorkeep import dtypes
from tensorkeep.errors import RuleError
from tensorkeep.graph_mapping import builder, optimizers, roles, slot_links, values
from tensorkeep.graph_mapping.builder import DraftNode
from tensorkeep.graph_mapping.patterns import Pattern
from tensorkeep.graph_mapping.rules import factors, lora
from tensorkeep.graph_mapping.rules.averages import averaged_copies
from tensorkeep.graph_mapping.table import Filling, Item, Table, Values
from tensorkeep.graph_mapping.values import Value
from tensorkeep.text import nearest_hint


def _is_list(value: object, kind: type) -> bool:
    return isinstance(value, list | tuple) and all(type(each) is kind for each in value)


#: For each annotation that the rules use, its check and its description.
_KINDS: dict[str, tuple[Callable[[object], bool], str]] = {
    "str": (lambda value: isinstance(value, str), "text"),
    "int": (lambda value: type(value) is int, "an integer"),
    "Sequence[int]": (lambda value: _is_list(value, int), "a list of integers"),
    "Sequence[str]": (lambda value: _is_list(value, str) and bool(value), "a list of texts"),
    "None": (lambda value: value is None, ""),
}


@dataclass(frozen=True)
class Rule(ABC):
    """Base of the rules. `place` says in errors where the rule was written."""

    place: str = field(default="", compare=False, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        for each in (each for each in fields(self) if each.compare or each.name == "place"):
            kinds = [_KINDS[kind] for kind in str(each.type).split(" | ")]
            value = getattr(self, each.name)
            if not any(check(value) for check, _ in kinds):
                wanted = " or ".join(text for _, text in kinds if text)
                raise RuleError(f"{self}: {each.name} must be {wanted}, not {value!r}.")

    def __str__(self) -> str:
        return self.place or repr(self)

    @abstractmethod
    def _apply(self, table: Table) -> None:
        """Change `table`, or raise ValueError with the cause. For `apply_rules` only."""


class NoMatchError(ValueError):
    """A pattern matches nothing. The table has not been changed."""


def note_exact(table: Table) -> None:
    """Remember the counters and settings, which a cast of every float must skip."""
    table.exact.update(item for item, purpose in roles.classify(table).items() if purpose.is_exact)


def _no_match(table: Table, text: str) -> ValueError:
    labels = [*table.labels().values(), *filter(None, (item.name for item in table.items))]
    if any(item.name == text for item in table.items):
        return NoMatchError(f"{text!r} is a variable's name, and this rule needs its object path")
    steps = len(re.findall("[/.]", text.rstrip("/."))) + 1
    scopes = {"".join(re.split("([/.])", each)[: 2 * steps - 1]) for each in labels}
    return NoMatchError(f"{text!r} matches nothing{nearest_hint(text, sorted(scopes))}")


def _matching(table: Table, patterns: str | Sequence[str]) -> list[Item]:
    found: dict[Item, None] = {}
    for text in [patterns] if isinstance(patterns, str) else patterns:
        items = table.matching(Pattern(text))
        if not items:
            raise _no_match(table, text)
        found.update(dict.fromkeys(items))
    return list(found)


def _labelled_tensors(table: Table, pattern: Pattern) -> dict[Item, str]:
    """Return the tensors whose key or object path matches, each with that text."""
    labels = table.labels().items()
    found = {item: text for item, text in labels if item.value and pattern.matches(text)}
    if not found:
        raise _no_match(table, pattern.text)
    return found


def _transform(table: Table, items: Iterable[Item], change: Callable[[Item, Value], Value]) -> None:
    """Change some tensors and, so that training can resume, their slots with them."""
    tensors = [item for item in items if item.value is not None]
    if not tensors:
        raise ValueError("it matches no tensor")
    for item in dict.fromkeys([*tensors, *slot_links.slots_following(table, tensors)]):
        assert item.value is not None
        try:
            item.value = change(item, item.value)
        except ValueError as error:
            raise ValueError(f"it cannot be applied to {item.key!r}: {error}") from error


@dataclass(frozen=True)
class Select(Rule):
    """Keep only what matches, and `save_counter`."""

    match: str | Sequence[str]

    def _apply(self, table: Table) -> None:
        kept = set(_matching(table, self.match))
        counter = table.root and table.root.children.get(builder.COUNTER)
        table.remove(
            i for i in table.items if i not in kept and (not counter or i.node is not counter)
        )


@dataclass(frozen=True)
class Drop(Rule):
    """Leave out what matches, and with a variable its slots."""

    match: str | Sequence[str]

    def _apply(self, table: Table) -> None:
        items = _matching(table, self.match)
        patterns = list(map(Pattern, [self.match] if isinstance(self.match, str) else self.match))
        for node, path in table.paths().items():
            if node.slots and any(pattern.matches(path) for pattern in patterns):
                node.slots = {}  # Their keys begin with their variables' paths, not with this one.
                table.rewire()
        chosen = set(items)
        table.remove(item for item in table.items if item in chosen or item.owner in chosen)


@dataclass(frozen=True)
class Rename(Rule):
    """Replace what matches in keys or, with an object graph, in its paths and variable names."""

    match: str
    to: str

    def _apply(self, table: Table) -> None:
        if not table.rename(Pattern(self.match), self.to):
            raise _no_match(table, self.match)


@dataclass(frozen=True)
class Reroot(Rule):
    """Keep only the subtree at `path`, and make it the root."""

    path: str

    def _apply(self, table: Table) -> None:
        path = self.path[:-1] if self.path.endswith(("/", ".")) else self.path
        scopes = (f"{path}/", f"{path}.") if path == self.path else self.path
        node = table.root
        for edge in builder.split_path(path):
            node = node and node.children.get(edge)
        loose = [item for item in table.items if item.node is None and item.key.startswith(scopes)]
        if not loose and not (node and node.children):
            raise _no_match(table, self.path)
        table.items = [item for item in table.items if item.node is not None] + loose
        for item in loose:
            item.key = item.key[len(path) + 1 :]
        if table.root is not None:
            table.root = node or DraftNode()
            table.rewire()


@dataclass(frozen=True)
class Transpose(Rule):
    """Put the axes in the order `axes`, by default the reverse one."""

    match: str | Sequence[str]
    axes: Sequence[int] | None = None

    def _apply(self, table: Table) -> None:
        items = _matching(table, self.match)
        _transform(table, items, lambda _, v: values.transposed(v, self.axes))


@dataclass(frozen=True)
class Reshape(Rule):
    """Give the same elements, in C order, another shape. One side may be -1."""

    match: str | Sequence[str]
    shape: Sequence[int]

    def _apply(self, table: Table) -> None:
        _transform(table, _matching(table, self.match), lambda _, v: values.reshaped(v, self.shape))


@dataclass(frozen=True)
class Reorder(Rule):
    """Cut `axis` into equal blocks, such as an LSTM's gates, and put block `order[i]` at i."""

    match: str | Sequence[str]
    order: Sequence[int]
    axis: int = 0

    def _apply(self, table: Table) -> None:
        items = _matching(table, self.match)
        _transform(table, items, lambda _, v: values.reordered(v, self.axis, self.order))


@dataclass(frozen=True)
class Cast(Rule):
    """Cast what matches or, with no pattern, every float but counters and settings.

    It may only round. A quantized tensor counts as a float, and is dequantized.
    """

    dtype: str
    match: str | Sequence[str] | None = None

    def _apply(self, table: Table) -> None:
        if self.dtype not in dtypes.ITEM_SIZES:
            raise ValueError(f"{self.dtype!r} is not one of {', '.join(dtypes.ITEM_SIZES)}")
        if self.match is None:
            note_exact(table)
            floats = [
                i
                for i in table.items
                if i.value and dtypes.is_floating(values.weights_info(i.value).dtype)
            ]
            items = [item for item in floats if item not in table.exact]
            table.uncast |= dict.fromkeys(table.exact.intersection(floats), self.dtype)
            if floats and not items:
                return
        else:
            items = _matching(table, self.match)
        _transform(table, items, lambda i, v: values.cast(v, self.dtype, f"{self}: {i.key!r}"))


@dataclass(frozen=True)
class Split(Rule):
    """Cut a tensor along `axis` into the keys `into`: equal parts, or parts of `sizes`."""

    match: str
    into: Sequence[str]
    axis: int = 0
    sizes: Sequence[int] | None = None

    def _apply(self, table: Table) -> None:
        def change(found: Sequence[Value]) -> Sequence[Value]:
            return values.split(found[0], self.axis, len(self.into), self.sizes)

        if not slot_links.regroup(table, [self.match], self.into, change):
            raise _no_match(table, self.match)


@dataclass(frozen=True)
class Concatenate(Rule):
    """Join the tensors `match`, in that order, along `axis` into the key `to`."""

    match: Sequence[str]
    to: str
    axis: int = 0

    def _apply(self, table: Table) -> None:
        def change(found: Sequence[Value]) -> Sequence[Value]:
            return [values.concatenated(found, self.axis)]

        if not slot_links.regroup(table, self.match, [self.to], change):
            raise _no_match(table, self.match[0])


@dataclass(frozen=True)
class Stack(Rule):
    """Stack tensors along a new `axis` into the key `to`. The last star of `match` numbers them."""

    match: str
    to: str
    axis: int = 0

    def _apply(self, table: Table) -> None:
        pattern = Pattern(self.match)
        stacks: dict[str, dict[int, Item]] = defaultdict(dict)
        for item, label in _labelled_tensors(table, pattern).items():
            number = "".join(pattern.captures(label)[-1:])
            found = stacks[pattern.replace(label, self.to)]
            if not number.isdecimal() or found.setdefault(int(number), item) is not item:
                raise ValueError(f"its last star gives {label!r} no number of its own")
        for key, found in stacks.items():
            if max(found) - min(found) >= len(found):
                raise ValueError(f"the numbers of the tensors for {key!r} have a gap")
        groups = [([found[n] for n in sorted(found)], [key]) for key, found in stacks.items()]
        slot_links.replace_groups(table, groups, lambda found: [values.stacked(found, self.axis)])


@dataclass(frozen=True)
class Unstack(Rule):
    """Make a key of each slice along `axis`. `to` has one more star than `match`: its number."""

    match: str
    to: str
    axis: int = 0

    def _apply(self, table: Table) -> None:
        def slices(found: Sequence[Value]) -> Sequence[Value]:
            count = found[0].info.shape[values.checked_axis(self.axis, found[0].info)]
            return [values.indexed(found[0], self.axis, n) for n in range(count)]

        before, star, after = self.to.rpartition("*")
        if not star:
            raise ValueError(f"{self.to!r} needs a star where each slice's number goes")
        pattern, groups = Pattern(self.match), []
        for item, label in _labelled_tensors(table, pattern).items():
            numbers = range(len(slices([Values()(item)])))
            keys = [pattern.replace(label, f"{before}{n}{after}") for n in numbers]
            groups.append(([item], keys))
        slot_links.replace_groups(table, groups, slices)


@dataclass(frozen=True)
class MergeWeights(Rule):
    """Compute each plain weight that torch's weight norm, spectral norm or pruning stands for."""

    def _apply(self, table: Table) -> None:
        layers: dict[tuple[str, ...], dict[str, Item]] = defaultdict(dict)
        for item in table.items:
            if item.value is not None and (found := factors.factor_of(item.key.split("."))):
                layers[found[0]][found[1]] = item
        recipes = {path: r for path, each in layers.items() if (r := factors.product(each))}
        if not recipes:
            raise ValueError("there are no computed weights that it recognises")
        for path, recipe in recipes.items():
            first = recipe.items[0]
            first.key, first.value = ".".join((*path, "weight")), recipe.value(Values())
        table.remove(item for recipe in recipes.values() for item in recipe.items[1:])


@dataclass(frozen=True)
class MergeLora(Rule):
    """Add the LoRA adapter in the peft folder `adapter` to the weights of its base model."""

    adapter: str
    #: Opens it. `rules_of` supplies this, since no file is opened here.
    _opener: Callable[[str], lora.LoraAdapter] | None = field(
        default=None, compare=False, repr=False, kw_only=True
    )

    def __post_init__(self) -> None:
        if isinstance(self.adapter, os.PathLike):
            object.__setattr__(self, "adapter", os.fspath(self.adapter))
        super().__post_init__()

    def _apply(self, table: Table) -> None:
        assert self._opener is not None
        lora.merge(table, self._opener(self.adapter))


@dataclass(frozen=True)
class Fill(Rule):
    """Give the template's keys that match `target` the `value`, an expression over the source's."""

    target: str
    value: str

    def _apply(self, table: Table) -> None:
        table.fills.append(Filling(self.target, self.value, self.place or "a rule", table.names))


@dataclass(frozen=True)
class StripOptimizer(Rule):
    """Leave out optimizers' slots, counters and settings. Weights and the global step stay."""

    def _apply(self, table: Table) -> None:
        before = len(table.items)
        state = [item for item, purpose in roles.classify(table).items() if purpose.of_optimizer]
        if table.root is not None:
            self._strip_graph(table, table.root)
        table.remove(state)
        if len(table.items) == before:
            raise ValueError("there is no optimizer state that it recognises")

    @staticmethod
    def _strip_graph(table: Table, root: DraftNode) -> None:
        """Remove the edges that are known to be state, and no more: a model can look alike."""
        found = optimizers.optimizer_nodes(root)
        outside = builder.edge_paths(root, found)
        for node in found:
            # Saved without its model, a Keras 3 optimizer holds the only path to the weights.
            weights = node.children.get("_trainable_variables", DraftNode())
            weights.children = {k: v for k, v in weights.children.items() if v not in outside}
            edges = node.children.items()
            node.children = {k: v for k, v in edges if not optimizers.is_own_state(node, k)}
            node.slots = {}
        table.rewire()


@dataclass(frozen=True)
class UseEma(Rule):
    """Put each variable's moving average in its place, and leave the average's own key out."""

    def _apply(self, table: Table) -> None:
        present = set(table.items)
        found: dict[Item, Item | None] = {
            i: i.owner
            for i in table.items
            if i.slot == optimizers.AVERAGE and i.owner and i.owner in present
        }
        found = found or averaged_copies(table.labels(), roles.classify(table))
        averages = {average: variable for average, variable in found.items() if variable}
        if not averages:
            raise ValueError("there are no moving averages that it recognises")
        if len(set(averages.values())) < len(averages):
            raise ValueError("some variables have several moving averages")
        for average, variable in averages.items():
            variable.value = average.value
        table.remove(found)

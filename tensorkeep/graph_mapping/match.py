"""Match tensors by equal keys, object paths or names, and refuse what does not match.

`Saver`, `Checkpoint`, `restore`, `diff` and templates all match here. Nothing here is inferred.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, TypeVar

from tensorkeep.errors import Mismatch, MismatchError, MissingVariablesError
from tensorkeep.graph_mapping import optimizers, slot_links
from tensorkeep.graph_mapping.builder import DraftNode
from tensorkeep.graph_mapping.grouping import grouped
from tensorkeep.graph_mapping.table import Item, Recipe, Table
from tensorkeep.tensors import GRAPH_KEY, TensorInfo
from tensorkeep.text import bullets, counted, nearest_hint, quoted

_L = TypeVar("_L")
_R = TypeVar("_R", bound=Hashable)


@dataclass(frozen=True, slots=True)
class KeyMatch:
    """The one stored key of each name that has one, and the reasons why the others have none."""

    keys: Mapping[str, str]
    mismatches: Sequence[Mismatch]
    #: What no name asked for, by its own name where it has one.
    unused: Sequence[str]

    def require(self, path: str, advice: str, others: Sequence[Mismatch] = ()) -> None:
        """Raise if there are mismatches, here or in `others`, with `advice` on what to do."""
        if found := [*others, *self.mismatches]:
            count = counted(len({each.name for each in found}), "variable")
            unused = self.unused if any(each.kind == "missing" for each in found) else ()
            advice = f"Nothing was restored. {advice}"
            raise refusal(path, f"{count} cannot be restored", found, advice, unused)


def match_keys(
    wanted: Mapping[str, TensorInfo | None],
    candidates: Mapping[str, Sequence[str]],
    stored: Mapping[str, TensorInfo] | None = None,
    *,
    reshape: bool = False,
) -> KeyMatch:
    """Give each wanted name its one key among `candidates`, or say why it has none.

    With `stored`, that tensor must be there, and have the wanted dtype and shape or, with
    `reshape`, as many elements.
    """
    known = stored or dict.fromkeys(key for keys in candidates.values() for key in keys)
    asked = {key for name in wanted for key in candidates.get(name, ())} | {GRAPH_KEY}
    labels = {keys[0]: name for name, keys in candidates.items() if len(keys) == 1}
    unused = [label for key in known if key not in asked and (label := labels.get(key, key))]
    matches, mismatches = {}, list[Mismatch]()
    for name, info in wanted.items():
        keys = tuple(candidates.get(name, ()))
        if len(keys) > 1:
            message = f"{name!r} is ambiguous: it could be any of the keys {quoted(keys, 20)}"
            mismatches.append(Mismatch("ambiguous", name, keys, message))
        elif not keys or (stored is not None and keys[0] not in stored):
            hint = nearest_hint(name, unused, len(mismatches))
            message = f"{name!r} is missing from the checkpoint{hint}"
            mismatches.append(Mismatch("missing", name, keys or (name,), message))
        elif stored and info and (found := _misfits(name, keys[0], stored[keys[0]], info, reshape)):
            mismatches += found
        else:
            matches[name] = keys[0]
    return KeyMatch(matches, mismatches, unused)


def _misfits(
    name: str, key: str, stored: TensorInfo, wanted: TensorInfo, reshape: bool
) -> list[Mismatch]:
    if reshape and stored.size == wanted.size:
        stored = replace(stored, shape=wanted.shape)
    label = repr(name) if name == key else f"{name!r} (key {key!r})"
    kinds: tuple[Literal["shape", "dtype"], ...] = ("shape", "dtype")
    return [
        Mismatch(kind, name, (key,), f"{label} is stored with {kind} {a}, but the variable has {b}")
        for kind in kinds
        if (a := getattr(stored, kind)) != (b := getattr(wanted, kind))
    ]


def refusal(
    path: str,
    heading: str,
    mismatches: Sequence[Mismatch],
    advice: str,
    unused: Sequence[str] = (),
    *,
    lines: Sequence[str] | None = None,
    is_missing: bool | None = None,
) -> MismatchError:
    """Return the error that lists `mismatches`, or else the `lines` that sum them up."""
    if is_missing is None:
        is_missing = any(each.kind == "missing" for each in mismatches)
    listed = bullets(lines or [each.message for each in mismatches])
    spare = f"\nUnused in the checkpoint: {quoted(unused, 20)}." if unused else ""
    return (MissingVariablesError if is_missing else MismatchError)(
        f"{path}: {heading}:{listed}{advice}{spare}", path=path, mismatches=mismatches
    )


def walk_together(
    starts: Iterable[tuple[_L, _R]],
    left_edges: Callable[[_L], Mapping[str, _L]],
    right_edges: Callable[[_R], Iterable[tuple[str, _R]]],
) -> list[tuple[_L, _R]]:
    """Return `starts` and the pairs of nodes that the same edges lead to in two graphs."""
    pairs = list(starts)
    seen = {(id(left), right) for left, right in pairs}
    for left, right in pairs:
        edges = left_edges(left)
        for name, child in right_edges(right):
            if name in edges and (id(edges[name]), child) not in seen:
                seen.add((id(edges[name]), child))
                pairs.append((edges[name], child))
    return pairs


@dataclass(frozen=True, slots=True)
class Equals:
    """For each item of a template, the source's items that have its path, and its name."""

    paths: Mapping[Item, list[Item]]
    names: Mapping[Item, list[Item]]

    @staticmethod
    def between(source: Table, template: Table) -> Equals:
        return Equals(_by_path(source, template), _by_name(source, template))

    def of(self, item: Item, by_path: bool = True, by_name: bool = True) -> list[Item]:
        """Return an item's candidates. Where a path and a name both give one, they must agree."""
        paths = self.paths.get(item, []) if by_path else []
        named = self.names.get(item, []) if by_name else []
        # A name that several carry is no evidence, but it does not speak against a path.
        return paths if paths and len(named) > 1 else list(dict.fromkeys(paths + named))

    def settle(self, candidates: Mapping[Item, list[Item]]) -> Iterator[tuple[Item, Recipe | str]]:
        """Give each item that has candidates its recipe, or else the reason for doubt."""
        takers = grouped((each, item) for item, found in candidates.items() for each in found)
        for item, found in ((item, found) for item, found in candidates.items() if found):
            rivals = [each for each in takers[found[0]] if each is not item]
            if len(found) > 1:
                yield item, "its path and its name do not lead to one tensor"
            elif rivals and any(self.paths.get(each) != found for each in takers[found[0]]):
                yield item, f"that also fits {quoted(each.key for each in rivals)}"
            else:
                way = "path" if found == self.paths.get(item) else "name"
                yield (
                    item,
                    Recipe((found[0],), f"equal {'key' if item.key == found[0].key else way}"),
                )


def _by_path(source: Table, template: Table) -> dict[Item, list[Item]]:
    found: dict[Item, list[Item]] = defaultdict(list)
    if source.root is not None and template.root is not None:
        roots = template.root, source.root
        at = grouped(((item.node, item.attribute, item.suffix), item) for item in source.items)

        def matches(skip: Container[DraftNode]) -> Iterator[tuple[Item, Item]]:
            counterparts = _counterparts(*roots, skip)
            for item in template.items:
                for node in counterparts.get(item.node, []) if item.node else []:
                    yield from ((item, each) for each in at[node, item.attribute, item.suffix])

        # A place in an optimizer's list depends on which layers were frozen, and on its version.
        holders = optimizers.optimizer_nodes(template.root)
        lists = {
            n for each in holders for e, n in each.children.items() if e[:1] == "_" and n.children
        }
        for item, each in matches(lists):
            found[item].append(each)
        for table in (source, template):
            slot_links.link_slots(table)
        for item, each in matches(()):
            same_slot = item.owner and item.slot == each.slot and each.owner in found[item.owner]
            if each not in found[item] and (
                same_slot or (item.name == each.name and not item.owner)
            ):
                found[item].append(each)
    # Without two graphs to walk, a key is compared with a key or a path as text.
    texts = defaultdict(list)
    for item, label in source.labels().items():
        for text in {label, item.key}:
            texts[text].append(item)
    for item, label in template.labels().items():
        others = (each for text in (label, item.key) for each in texts.get(text, []))
        found[item] += dict.fromkeys(each for each in others if not (each.node and item.node))
    return found


def _counterparts(
    ours: DraftNode, theirs: DraftNode, skip: Container[DraftNode]
) -> dict[DraftNode, list[DraftNode]]:
    """Return, for each of our nodes, their nodes that the same edges and slots lead to."""
    pairs = walk_together(
        [(theirs, ours)],
        lambda node: node.children,
        lambda node: (edge for edge in node.children.items() if edge[1] not in skip),
    )
    found = grouped((left, right) for right, left in pairs)
    for right, left in pairs:
        for (variable, name), slot in left.slots.items():
            others = (right.slots.get((each, name)) for each in found.get(variable, []))
            found[slot] += filter(None, others)
    return found


def _by_name(source: Table, template: Table) -> dict[Item, list[Item]]:
    def name_of(item: Item) -> str:
        if item.node is None:
            return item.key
        # Every unnamed variable is called Variable.
        return (
            "" if re.fullmatch(r"(.*/)?Variable(_\d+)?", item.name) and both_graphs else item.name
        )

    both_graphs = source.root is not None and template.root is not None
    holders = grouped((name_of(item), item) for item in source.items)
    counts = Counter(map(name_of, template.items))
    return {
        item: holders[name]
        for item in template.items
        if (name := name_of(item)) and not (both_graphs and counts[name] > 1)
    }

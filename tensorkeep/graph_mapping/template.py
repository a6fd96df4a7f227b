"""Fill a template's keys with a source's values, matched by variable name or by object path.

Where both kinds of evidence exist they must agree: automatic names shift between models, and
positions between library versions, so either alone can point at the wrong tensor.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Container, Iterator
from dataclasses import replace

from tensorkeep.errors import Mismatch, MismatchError, MissingVariablesError
from tensorkeep.graph_mapping import optimizers, regrouping
from tensorkeep.graph_mapping.drafts import DraftNode
from tensorkeep.graph_mapping.names import object_path
from tensorkeep.graph_mapping.table import Item, Table
from tensorkeep.graph_mapping.values import Stored
from tensorkeep.text import bullets, counted, nearest_hint, quoted

#: State that a new model may as well begin afresh, known by the end of its path or name.
_BOOKKEEPING = re.compile(
    r"(\A|[/.])(save_counter|num_batches_tracked|_?learning_rate|lr|OBJECT_CONFIG_JSON"
    r"|seed_generator_state|_state_var|StateVar|rng_state)\Z"
)


def fill_template(source: Table, template: Table, *, partial: bool, where: str) -> dict[str, str]:
    """Give `template`'s items the source's values. Return why each that kept its own did so."""
    by_path, by_name = _by_path(source, template), _by_name(source, template)
    candidates = {}
    for item in template.items:
        paths, named = by_path.get(item, []), by_name.get(item, [])
        # A name that several carry is no evidence, but it does not speak against a path.
        candidates[item] = paths if paths and len(named) > 1 else list(dict.fromkeys(paths + named))
    takers = defaultdict(list)
    for item, found in candidates.items():
        for each in found:
            takers[each].append(item)
    unused = [item.name or object_path(item.key) for item in source.items if item not in takers]

    kept, refused = dict[str, str](), list[Mismatch]()
    for item, found in candidates.items():
        rivals = takers[found[0]] if found else []
        tied = all(by_path.get(rival) == found for rival in rivals)
        problem = _problem(item, found, [] if tied else rivals, unused, len(refused))
        if problem is None:
            item.value, item.leaf = found[0].value, found[0].leaf
            continue
        if not found and any(map(_BOOKKEEPING.search, (object_path(item.key), item.name))):
            kept[item.key] = "bookkeeping with no source"
        elif partial and problem.kind in ("missing", "ambiguous"):
            kept[item.key] = problem.message
        else:
            refused.append(problem)
        if isinstance(item.value, Stored):
            item.value = replace(item.value, side="template")
    if refused:
        raise _refusal(refused, unused, where)
    return kept


def _by_path(source: Table, template: Table) -> dict[Item, list[Item]]:
    found: dict[Item, list[Item]] = defaultdict(list)
    if source.root is not None and template.root is not None:
        roots, at = (template.root, source.root), defaultdict(list)
        for item in source.items:
            at[item.node, item.attribute, item.suffix].append(item)

        def matches(skip: Container[DraftNode]) -> Iterator[tuple[Item, Item]]:
            counterparts = _walk_together(*roots, skip)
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
            regrouping.link_slots(table)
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


def _walk_together(
    ours: DraftNode, theirs: DraftNode, skip: Container[DraftNode]
) -> dict[DraftNode, list[DraftNode]]:
    """Return, for each of our nodes, their nodes that the same edges and slots lead to."""
    pairs = [(ours, theirs)]
    seen = set(pairs)
    for left, right in pairs:
        for edge, child in left.children.items():
            if (
                child not in skip
                and edge in right.children
                and (pair := (child, right.children[edge])) not in seen
            ):
                seen.add(pair)
                pairs.append(pair)
    found = defaultdict(list)
    for left, right in pairs:
        found[left].append(right)
    for left, right in pairs:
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
    holders = defaultdict(list)
    for item in source.items:
        holders[name_of(item)].append(item)
    counts = Counter(map(name_of, template.items))
    return {
        item: holders[name]
        for item in template.items
        if (name := name_of(item)) and not (both_graphs and counts[name] > 1)
    }


def _problem(
    item: Item, found: list[Item], rivals: list[Item], unused: list[str], earlier: int
) -> Mismatch | None:
    name = item.name or object_path(item.key)
    label = (
        repr(item.key)
        if item.name in ("", item.key)
        else f"{object_path(item.key)!r} (named {name!r})"
    )
    keys = tuple(each.key for each in found)
    if not found:
        hint = nearest_hint(name, unused, earlier)
        return Mismatch("missing", name, (item.key,), f"{label} has no source{hint}")
    if len(found) > 1:
        return Mismatch("ambiguous", name, keys, f"{label} could come from any of {quoted(keys)}")
    if len(rivals) > 1:
        others = quoted(rival.key for rival in rivals if rival is not item)
        message = f"{label} would take {keys[0]!r}, which also fits {others}"
        return Mismatch("ambiguous", name, keys, message)
    ours, theirs = (each.value.info if each.value else None for each in (item, found[0]))
    if ours == theirs:
        return None
    described = [
        f"{i.tf_dtype or i.dtype} {i.shape}" if i else "not a tensor" for i in (ours, theirs)
    ]
    message = f"{label} is {described[0]}, but its source {keys[0]!r} is {described[1]}"
    return Mismatch(
        "shape" if ours and theirs and ours.shape != theirs.shape else "dtype", name, keys, message
    )


def _refusal(refused: list[Mismatch], unused: list[str], where: str) -> MismatchError:
    missing = any(each.kind == "missing" for each in refused)
    spare = f"\nUnused in the source: {quoted(unused, 20)}." if unused else ""
    return (MissingVariablesError if missing else MismatchError)(
        f"{where}: {counted(len(refused), 'key')} of the template cannot be filled:"
        f"{bullets(each.message for each in refused)}Nothing was written. Use rules to rename, "
        "transform or exclude the source's tensors. With --partial, a key with no source or no "
        f"certain one keeps the template's value.{spare}",
        path=where,
        mismatches=refused,
    )

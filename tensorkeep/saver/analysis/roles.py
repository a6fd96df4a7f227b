"""Tell a checkpoint's weights from its optimizer state, averages and bookkeeping, and find ties.

Only the index and the object graph are used. Outside a graph, the usual names are all there is.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from tensorkeep import dtypes
from tensorkeep.formats import Index
from tensorkeep.graph_mapping import ObjectGraph, drafts, optimizers, regrouping
from tensorkeep.graph_mapping.drafts import VARIABLE, DraftNode
from tensorkeep.graph_mapping.table import Item, Table
from tensorkeep.tensors import TensorInfo

Role = Literal["weights", "optimizer", "averages", "tied", "other"]
ROLES: tuple[Role, ...] = ("weights", "optimizer", "averages", "tied", "other")
#: Listing a whole group for each of its members would be quadratic.
_MOST_TIES = 64

_OPTIMIZER = re.compile(
    r"(\A|[/.])(\w+_)?(optimizers?|optim|opt_states?|optimizer_\w+)[/.]"
    r"|(\A|/)state/[^/]+/(exp_avg|exp_avg_sq|max_exp_avg_sq|exp_inf|momentum_buffer|square_avg)\Z"
    r"|(\A|/)state/\d+/(step|sum|acc_delta|grad_avg|ax|eta|mu|mu_product|prev|step_size)\Z"
)
#: Optax keeps these beside a `count`, in a scope that may be called anything.
_OPTAX = re.compile(r"((?:.*?/)??)(?:count\Z|(mu|nu)(?:/|\Z))", re.DOTALL)
_AVERAGE = r"(?:ema|swa)(?:_\w+)?|\w+_(?:ema|swa)|averaged?_(?:model|params)|shadow_params"
#: Deeper in a model, a scope called ema is more likely a layer.
_AVERAGES = re.compile(rf"(?:[^/.]+[/.])?(?:{_AVERAGE})[/.]|.*/ExponentialMovingAverage\Z")
_AVERAGES_OF_OPTIMIZER = re.compile(rf"[/.](?:{_AVERAGE}|{optimizers.AVERAGE})[/.]")
_BOOKKEEPING = re.compile(
    r"(\A|[/.])(save_counter|(global_|training_)?step|epoch|num_batches_tracked|_state_var|rngs?"
    r"|\w*rng_state|seed_generator_state)(:0)?\Z"
    r"|(\A|/)(seed_generator|keras_api/metrics|_?metrics)/",
    re.IGNORECASE,
)
#: Keras lists every layer and variable again under edges like these, which tie nothing.
_LISTING = re.compile(r"(\A|/)(_[^/]*|[^/]*(variables|weights|losses)|layers|metrics)(/\d+)*\Z")


@dataclass(frozen=True, slots=True, kw_only=True)
class Entry:
    """A tensor and its place in the model."""

    key: str
    info: TensorInfo
    #: Its object path, which for a weight never leads through an optimizer, or else its key.
    path: str
    #: Its variable's name in the object graph.
    name: str | None = None
    role: Role = "other"
    #: For a slot or an average, the key of its variable, where that is known.
    slot_of: str | None = None
    #: The other keys or object paths that are the same variable.
    tied_to: tuple[str, ...] = ()


def describe(index: Index, graph: ObjectGraph | None) -> dict[str, Entry]:
    """Return every tensor's entry, in stored order."""
    table = Table(index.tensors, graph, {})
    regrouping.link_slots(table)
    labels = table.labels()
    states = _optimizer_items(table)
    ties = _graph_ties(table, labels)
    repeats = set[str]()
    for group in index.origin.ties:
        ties |= {key: tuple(other for other in group[:_MOST_TIES] if other != key) for key in group}
        repeats.update([key for key in group if key in index.tensors][1:])
    entries = {key: Entry(key=key, info=info, path=key) for key, info in index.tensors.items()}
    for item in table.items:
        info = index.tensors[item.key]
        role = _role(item, labels[item], info, states)
        entries[item.key] = Entry(
            key=item.key,
            info=info,
            path=labels[item],
            name=item.name or None,
            role="tied" if item.key in repeats else role,
            slot_of=item.owner.key if item.owner else None,
            tied_to=ties.get(item.key, ()),
        )
    return entries


def _role(item: Item, path: str, info: TensorInfo, states: Container[Item]) -> Role:
    if info.itemsize is None or item.attribute != VARIABLE:
        return "other"
    if item.owner is not None:
        return "averages" if item.slot == optimizers.AVERAGE else "optimizer"
    if item in states:
        return "averages" if _AVERAGES_OF_OPTIMIZER.search(path) else "optimizer"
    is_real = dtypes.is_floating(info.dtype) or "complex" in info.dtype
    if _BOOKKEEPING.search(path) or not (is_real or info.shape):
        return "other"
    return "averages" if _AVERAGES.match(path) else "weights"


def _optimizer_items(table: Table) -> set[Item]:
    loose = [item for item in table.items if item.node is None]
    found = set(regrouping.loose_states(table))
    found.update(i for i in loose if optimizers.is_in_optimizer_tree(i.key))
    found.update(i for i in loose if _OPTIMIZER.search(i.key))
    optax = {item: match for item in loose if (match := _OPTAX.match(item.key))}
    with_count, with_moments = (
        {match[1] for match in optax.values() if bool(match[2]) is moment}
        for moment in (False, True)
    )
    scopes = with_count & with_moments
    found.update(item for item, match in optax.items() if match[1] in scopes)
    if table.root is not None:
        holders = optimizers.optimizer_nodes(table.root)
        state, weights = set[DraftNode](), set(drafts.edge_paths(table.root, holders))
        for holder in holders:
            # Saved without its model, a Keras 3 optimizer holds the only path to the weights.
            listed = holder.children.get("_trainable_variables", DraftNode())
            weights.update(listed.children.values())
            for edge, child in holder.children.items():
                if optimizers.is_own_state(holder, edge):
                    state.update(drafts.edge_paths(child, weights))
        found.update(i for i in table.items if i.node in state and i.node not in weights)
    return found


def _graph_ties(table: Table, labels: Mapping[Item, str]) -> dict[str, tuple[str, ...]]:
    """Return the other paths of each variable that several objects hold, or whose layer they do."""
    if table.root is None:
        return {}
    paths = drafts.edge_paths(table.root, optimizers.optimizer_nodes(table.root))
    holders: dict[str, dict[str, str]] = defaultdict(dict)
    for parent, at in paths.items():
        is_list = all(map(str.isdigit, parent.children))
        if at.endswith("keras_api") or (is_list and _LISTING.search(at)):
            continue
        for edge, child in parent.children.items():
            leads_back = child is table.root or f"{at}/".startswith(f"{paths.get(child)}/")
            if child in paths and not leads_back and not edge.startswith("capture_"):
                alias = drafts.join_path(None if parent is table.root else at, edge)
                holders[paths[child]].setdefault(at, alias)
    shared = {path: list(found.values()) for path, found in holders.items() if len(found) > 1}

    def aliases(label: str) -> Iterator[str]:
        for scope in itertools.accumulate(label.split("/"), "{}/{}".format):
            yield from (o + label[len(scope) :] for o in shared.get(scope, ()) if o != scope)

    variables = (item for item in table.items if shared and item.node in paths)
    return {item.key: tuple(aliases(labels[item])) for item in variables}

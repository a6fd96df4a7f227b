"""Describe each optimizer in one form, whichever of Keras's or TensorFlow's layouts it has."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

from tensorkeep.graph_mapping import builder, optimizers, roles
from tensorkeep.graph_mapping.inference.evidence import KERAS_3_KEY, Evidence
from tensorkeep.graph_mapping.table import Item, Table

STEP = "step"

_NAME = re.compile(
    r"((?i:adamax|nadam|adam|rm_?sprop|sgd|adagrad|adadelta|ftrl|lion|lamb|adafactor)|Momentum)"
    r"(_?[wW])?(_\d+)?"
)
#: Stands in for the scope that an optimizer's state lacks if it was built before training.
_UNNAMED = "Ftrl_0/"
_SLOT_NAMES = {
    "adam": {"momentum": "m", "velocity": "v", "velocity_hat": "vhat"},
    "sgd": {"m": "momentum"},
    "rmsprop": {"velocity": "rms", "average_gradient": "mg"},
    "adadelta": {
        **dict.fromkeys(("accum", "accumulated_grad"), "accum_grad"),
        **dict.fromkeys(("accum_update", "accumulated_delta_var"), "accum_var"),
    },
    "ftrl": {"accum": "accumulator"},
}


@dataclass(eq=False)
class Optimizer:
    """The items that hold one optimizer's state."""

    name: str = ""
    #: Each slot with its variable and its name in the file.
    slots: dict[Item, tuple[Item, str]] = field(default_factory=dict)
    scalars: dict[str, Item] = field(default_factory=dict)
    #: State whose variable is not known. In a Keras 3 file that is all slots, in order.
    unlinked: list[Item] = field(default_factory=list)
    is_numbered: bool = False
    #: The variables for which it numbers slots, if the file lists them.
    trains: list[Item | None] = field(default_factory=list)

    @property
    def items(self) -> list[Item]:
        return [*self.slots, *self.scalars.values(), *self.unlinked]

    def family(self) -> str:
        """Return the algorithm, such as "adam", from its name or its slots' names, or ""."""
        names = [name for _, name in self.slots.values() if name != optimizers.AVERAGE]
        if self.name:
            return "sgd" if self.name == "momentum" else self.name
        if "rms" in names or names[:1] == ["velocity"]:
            return "rmsprop"
        if set(names) in ({"m"}, {"momentum"}):
            return "sgd"
        return "adam" if {"m", "v"} <= set(names) else ""

    def meanings(self) -> dict[Item, tuple[Item, str]]:
        """Return each slot's variable, and a name for the slot that is the same in every layout."""
        family = self.family()
        names = _SLOT_NAMES.get(family, {})

        def meaning(name: str) -> str:
            is_average = name == optimizers.AVERAGE
            return name if is_average else f"{family} {names.get(name, name)}".strip()

        return {slot: (of, meaning(name)) for slot, (of, name) in self.slots.items()}

    def add(self, item: Item, name: str, variable: Item | None) -> None:
        """Record an item as a slot of `variable`, as a named scalar, or else as unlinked."""
        name = name.lstrip("_")
        name = STEP if name in ("iter", "iteration", "iterations") else name
        if variable is not None:
            self.slots[item] = variable, name
        elif name and item.value and not item.value.info.shape and name not in self.scalars:
            self.scalars[name] = item
        else:
            self.unlinked.append(item)

    def learn_name(self, text: str) -> None:
        """Take the optimizer's name from a variable's name or scope, if it has none yet."""
        parts = re.split("[/ ]", text)
        for match in filter(None, map(_NAME.fullmatch, (*parts[:2], *parts[-2:]))):
            self.name = self.name or match[1].lower().replace("_", "")


def _in_graph(table: Table) -> Iterator[Optimizer]:
    if table.root is None:
        return
    items = {item.node: item for item in table.items if item.attribute == builder.VARIABLE}
    found = optimizers.optimizer_nodes(table.root)
    outside = builder.edge_paths(table.root, found)
    for holder in (node for node in builder.edge_paths(table.root) if node in found or node.slots):
        optimizer = Optimizer()
        own = [(e, n) for e, n in holder.children.items() if optimizers.is_own_state(holder, e)]
        listed = [("", n) for _, node in own for n in node.children.values() if n not in outside]
        nodes = {node: edge for edge, node in (*listed, *own)} | dict.fromkeys(
            holder.slots.values(), ""
        )
        for node, edge in nodes.items():
            if (item := items.get(node)) is not None:
                optimizer.add(item, item.slot or edge, item.owner)
                optimizer.learn_name(item.name)
        yield optimizer


def _by_name(table: Table, evidence: Evidence) -> Iterator[Optimizer]:
    names = {}
    for item in (item for item in table.items if item.node is None and item.value):
        name = item.key
        if evidence.framework == "keras" and re.search(r":[0-9]+\Z", name):
            layer = evidence.layer_names.get(name, "optimizer_weights")
            name = name.rpartition(":")[0].partition(layer + "/")[2]
            if layer == "optimizer_weights" and not _NAME.search(name):
                name = _UNNAMED + name
        names[name] = item
    shapes = {name: item.value.info.shape for name, item in names.items() if item.value}
    states = optimizers.states_by_name(shapes)
    scopes = roles.scopes_of(table)
    found: dict[str, Optimizer] = defaultdict(Optimizer)
    for name, item in names.items():
        state, tree = states.get(name), scopes.get(item)
        numbered = KERAS_3_KEY.fullmatch(item.key)
        if state is None and tree is None:
            continue
        optimizer = found[tree if tree is not None else state.optimizer if state else ""]
        if state is not None:
            optimizer.add(item, state.name, names.get(state.variable or ""))
            optimizer.learn_name(state.optimizer if not name.startswith(_UNNAMED) else "")
        elif numbered and tree and numbered[1] == tree:
            optimizer.add(item, {"0": STEP, "1": "learning_rate"}.get(numbered[2], ""), None)
            if not re.search(r'"use_ema": ?true', evidence.config):  # Averages look like slots.
                optimizer.learn_name(evidence.layer_names.get(tree, ""))
            optimizer.is_numbered = True
        else:
            optimizer.add(item, "", None)
    by_key = {item.key: item for item in table.items}
    for scope, optimizer in found.items():
        if optimizer.is_numbered:
            optimizer.trains = list(map(by_key.get, evidence.trained.get(f"{scope}/vars", ())))
            optimizer.unlinked.sort(key=lambda item: int(item.key.rpartition("/")[2]))
        yield optimizer


def optimizers_of(table: Table, evidence: Evidence) -> list[Optimizer]:
    return [each for each in (*_in_graph(table), *_by_name(table, evidence)) if each.items]

"""Say what each tensor of a checkpoint is for. No values are read.

    weight     part of the model, trained or not
    slot       an optimizer's state for one weight, such as a moment
    average    a moving average of a weight
    counter    a count of steps, batches or saves, or a power that stands for one
    setting    a learning rate, a loss scale or another option
    buffer     anything else: random state, metrics, tables, text

The object graph decides where there is one. Otherwise the usual names are all there is.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from tensorkeep import dtypes
from tensorkeep.graph_mapping import builder, customs, optimizers, slot_links
from tensorkeep.graph_mapping.builder import VARIABLE, DraftNode
from tensorkeep.graph_mapping.names import object_path
from tensorkeep.graph_mapping.optimizers import TORCH_MOMENTS, optimizer_scopes
from tensorkeep.graph_mapping.table import Item, Table

Role = Literal["weight", "slot", "average", "counter", "setting", "buffer"]

_START = r"(?:\A|[/.])"
_COUNTER = re.compile(
    rf"(?i){_START}_?(?:(?:(?:global|train|training|total|current|num)_?)?"
    r"(?:step|epoch|iter|iteration)s?|count|save_counter|num_batches_tracked|num_updates"
    r"|n_averaged|step_count(?:er)?|beta[12]_power(?:_\d+)?|m?u_product|momentum_cache)"
    r"(?::0)?\Z"
)
_SETTING = re.compile(
    rf"{_START}(?:_?learning_rate|lr|weight_decay|\w*loss_scale|scaler/_?scale"
    r"|(?:dynamic|loss)_scale/\w+|(?:base_lrs|_last_lr)/\d+)(?::0)?\Z"
    r"|\A(?:callbacks|(?:lr_)?schedulers?)/(?!.*(?:weight|bias)\Z)"
)
#: State that a new model can begin afresh. Search it in a key with a slash put in front.
_OPTIONAL = re.compile(
    r"[/.](?:save_counter|num_batches_tracked|OBJECT_CONFIG_JSON"
    r"|seed_generator_state|_state_var|StateVar|rng_state|rngs/.*(?:count|key)(?:/value)?"
    r"|_?seed_generator(?:_\d+)?/(?:state|vars/0)|_?(?:compile_)?metrics/.*|_loss_tracker/.*"
    rf"|{customs.BUFFERS})\Z"
)
_MASK = re.compile(rf"{_START}{customs.SQUARE_BUFFERS}\Z")
_RATE = re.compile(rf"{_START}(?:_?learning_rate|lr)\Z")
_RANDOM = re.compile(rf"(?i){_START}(?:rngs?|\w*rng_state)(?::0)?\Z|(?:\A|/)seed_generator/")
_METRIC = re.compile(
    r"(?<![a-z])metric(?!.*(?:weight|bias|kernel)\Z)[^/.]*[/.]"
    r"|\A(?:best_)?(?:(?:train|val)_)?(?:loss|acc|accuracy)\Z"
)
_MOMENT = re.compile(rf"[/.](?:{TORCH_MOMENTS}|sum|ax|prev)\Z|(?:\A|/)(?:m|v|mu|nu|trace)/")
_AVERAGE = r"(?:ema|swa)(?:_\w+)?|\w+_(?:ema|swa)|averaged?_(?:model|params)|shadow_params"
#: Deeper in a model, a scope called ema is more likely a layer.
AVERAGE_SCOPE = re.compile(rf"(?:[^/.]+[/.])??(?:{_AVERAGE})[/.]")
_AVERAGE_OF_OPTIMIZER = re.compile(rf"[/.](?:{_AVERAGE}|{optimizers.AVERAGE})[/.]|_average\Z")
#: Such a scope is no layer if it is an entry at the top of a tree, or speaks of a whole model.
_SURE_AVERAGE = re.compile(
    rf"\A(?:{_AVERAGE})/|(?:ema|swa)[_/.](?:model|module|_orig_mod|shadow)|model_(?:ema|swa)"
    r"|params_ema|(?:ema|shadow|averaged?)_(?:model|params)"
)


@dataclass(frozen=True, slots=True)
class Purpose:
    """A tensor's role, and whether it belongs to an optimizer."""

    role: Role
    #: Whether it is part of an optimizer.
    of_optimizer: bool = False

    @property
    def is_exact(self) -> bool:
        """Whether rounding it would change how training goes on, and save no room."""
        return self.role in ("counter", "setting")


def classify(table: Table) -> dict[Item, Purpose]:
    """Return the purpose of every item, and link each slot to its variable."""
    slot_links.link_slots(table)
    labels = table.labels()
    scoped = set(scopes_of(table))
    held = set[DraftNode]()
    if table.root is not None:
        own, held = _optimizer_nodes(table.root)
        scoped.update(item for item in table.items if item.node in own)
    states = scoped | slot_links.loose_states(table).keys()
    found = {}
    for item in table.items:
        path = labels[item]
        if item.owner is not None and item.slot != optimizers.AVERAGE:
            found[item] = Purpose("slot", True)
        elif item.owner is not None or path.endswith("/ExponentialMovingAverage"):
            found[item] = Purpose("average", item in scoped)
        elif item in states:
            found[item] = Purpose(_role_in_optimizer(item, path), True)
        elif item.node in held and _is_single(item):
            found[item] = Purpose("counter" if _counts(item, path) else "setting")
        else:
            found[item] = Purpose(_role_in_model(item, path))
    return found | dict.fromkeys(_false_averages(found, labels), Purpose("weight"))


def _false_averages(found: Mapping[Item, Purpose], labels: Mapping[Item, str]) -> list[Item]:
    """Return the items that look like averages only because a layer is called ema or swa."""
    scopes: dict[str, dict[str, Item]] = defaultdict(dict)
    for item in (
        i for i, purpose in found.items() if purpose == Purpose("average") and not i.owner
    ):
        if scope := AVERAGE_SCOPE.match(labels[item]):
            scopes[scope[0]][labels[item][scope.end() :]] = item
    weights = {labels[item] for item, purpose in found.items() if purpose.role == "weight"}
    false = list[Item]()
    for name, copy in scopes.items():
        first = next(iter(copy))
        if weights and not _SURE_AVERAGE.search(name + first):
            starts = (each.removesuffix(first) for each in weights if each.endswith(first))
            if not any(all(start + rest in weights for rest in copy) for start in starts):
                false += copy.values()
    return false


def scopes_of(table: Table) -> dict[Item, str]:
    """Return the optimizer's scope for each item outside the graph that lies in one."""
    loose = {item.key: item for item in table.items if item.node is None}
    infos = {key: item.value.info if item.value else None for key, item in loose.items()}
    return {loose[key]: scope for key, scope in optimizer_scopes(infos).items()}


def is_optional(item: Item) -> bool:
    """Tell whether a model can keep its own value for this item when the source has none."""
    texts = (object_path(item.key), item.name) if item.name else (object_path(item.key),)
    if any(_OPTIONAL.search(f"/{text}") for text in texts):
        return True
    if _is_single(item) and any(map(_RATE.search, texts)):
        return True
    shape = item.value.info.shape if item.value and texts[0].endswith(("bias", "mask")) else ()
    is_square = len(shape) > 1 and shape[-1] == shape[-2] and set(shape[:-2]) <= {1}
    return is_square and bool(_MASK.search(texts[0]))


def _is_single(item: Item) -> bool:
    return item.value is None or item.value.info.size == 1


def _is_real(item: Item) -> bool:
    dtype = item.value.info.dtype if item.value else ""
    return "complex" in dtype or dtypes.is_floating(dtype)


def _counts(item: Item, path: str) -> bool:
    is_integer = item.value is not None and "int" in item.value.info.dtype
    return bool(_COUNTER.search(path)) or is_integer


def _role_in_optimizer(item: Item, path: str) -> Role:
    if item.value is None or re.search(r"(\A|[/.])(param_groups|hyperparams)[/.]", path):
        return "setting"
    if _AVERAGE_OF_OPTIMIZER.search(path):
        return "average"
    if not _is_single(item) or _MOMENT.search(path):
        return "slot"
    if item.value.info.shape and not (_COUNTER.search(path) or _SETTING.search(path)):
        return "slot"
    return "counter" if _counts(item, path) else "setting"


def _role_in_model(item: Item, path: str) -> Role:
    if item.value is None:
        return "counter" if _COUNTER.search(path) else "setting"
    info = item.value.info
    if info.itemsize is None or item.attribute != VARIABLE or item.is_transient:
        return "buffer"
    if info.size == 1:
        if _COUNTER.search(path):
            return "counter"
        if _SETTING.search(path):
            return "setting"
    if is_optional(item) or _RANDOM.search(path) or _METRIC.search(path):
        return "buffer"
    if not (_is_real(item) or info.shape):
        return "counter" if _counts(item, path) else "buffer"
    if (scope := AVERAGE_SCOPE.match(path)) and not path.startswith("online_model.", scope.end()):
        return "setting" if path[scope.end() :] in ("decay", "beta") else "average"
    return "weight"


def _optimizer_nodes(root: DraftNode) -> tuple[set[DraftNode], set[DraftNode]]:
    """Return the nodes that are surely optimizers' state, and all that only optimizers hold."""
    holders = optimizers.optimizer_nodes(root)
    own, weights = set[DraftNode](), set(builder.edge_paths(root, holders))
    for holder in holders:
        # Saved without its model, a Keras 3 optimizer holds the only path to the weights.
        weights.update(holder.children.get("_trainable_variables", DraftNode()).children.values())
    for holder in holders:
        for edge, child in holder.children.items():
            if optimizers.is_own_state(holder, edge):
                own.update(builder.edge_paths(child, weights))
    named = (n.children["optimizer"] for n in builder.edge_paths(root) if "optimizer" in n.children)
    held = {node for optimizer in named for node in builder.edge_paths(optimizer, weights)}
    return own - weights, held - weights

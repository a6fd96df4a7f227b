"""Find an adapter's base model in a table, and put in the modules that the adapter saved whole."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from tensorkeep import dtypes, tied_heads
from tensorkeep.graph_mapping import values
from tensorkeep.graph_mapping.table import Item, Table
from tensorkeep.graph_mapping.values import Value
from tensorkeep.text import quoted

_WEIGHTS = ("weight", "in_proj_weight")
#: The tables of the language models whose head is known to be called lm_head.
_PLAIN_TABLES = ("model.embed_tokens.weight", "transformer.wte.weight")
_MAX_WAYS = 64


def _weight_of(items: Mapping[str, Item], layer: str) -> Item | None:
    return next(filter(None, (items.get(f"{layer}.{name}") for name in _WEIGHTS)), None)


def _module_name(key: str) -> str:
    """Spell a key as transformers does once it has loaded it."""
    key = re.sub(r"(?<=LayerNorm\.)gamma\Z", "weight", key)
    return re.sub(r"(?<=LayerNorm\.)beta\Z", "bias", key)


@dataclass(slots=True)
class BaseModel:
    """The base's tensors, by the names that the adapter has for them."""

    table: Table
    #: What only the base's keys begin with.
    prefix: str
    items: dict[str, Item]
    #: For each tensor that is tied, all those that are one variable with it.
    ties: dict[Item, list[Item]]

    @staticmethod
    def find(table: Table, layers: Collection[str], saved: Collection[str]) -> BaseModel:
        """Find the one model that has all of `layers`.

        It may lie inside a training checkpoint, or lack the first part of the names, as a model
        without its head does. Such a base takes that part if the adapter brings a head.
        """
        items = {_module_name(item.key): item for item in table.items if item.value is not None}
        stored = [x for x in layers if not tied_heads.HEAD.fullmatch(f"{x}.weight")] or [*layers]
        longest = max(stored, key=len)
        first, _, rest = longest.partition(".")
        ways = [
            (key.removesuffix(ending), lacking)
            for tail, lacking in ((longest, ""), (rest, f"{first}."))
            for ending in (f"{tail}.{name}" for name in _WEIGHTS)
            for key in items
            if key == ending
            or key.endswith(f"/{ending}")
            or (key.endswith(f".{ending}") and not lacking)
        ]
        named = {
            (extra, lacking): {
                lacking + k.removeprefix(extra): x for k, x in items.items() if k.startswith(extra)
            }
            for extra, lacking in ways[:_MAX_WAYS]
        }
        missing = {way: [x for x in stored if not _weight_of(named[way], x)] for way in named}
        if not (fitting := [way for way in named if not missing[way]]):
            raise _no_weights(min(missing.values(), key=len, default=stored))
        fitting = (
            [w for w in fitting if w == ("", "")] or [w for w in fitting if not w[1]] or fitting
        )
        if len(fitting) > 1:
            raise ValueError(
                f"the adapter fits the models under {quoted(extra for extra, _ in fitting)}. Keep "
                "only one of them first"
            )
        (extra, lacking), found = fitting[0], named[fitting[0]]
        for item in found.values() if any(not x.startswith(lacking) for x in saved) else ():
            item.key = extra + lacking + item.key.removeprefix(extra)
        by_key = {x.key: i for i in table.items if i.value for x in values.stored_in(i.value)[:1]}
        groups = ([by_key[key] for key in tie if key in by_key] for tie in table.ties)
        base = BaseModel(table, extra, found, {item: group for group in groups for item in group})
        for name in (*saved, *(f"{layer}.weight" for layer in layers)):
            base._add_tied(name)
        return base

    def _add(self, name: str, value: Value | None) -> Item:
        self.table.items.append(
            item := self.items.setdefault(name, Item(self.prefix + name, value))
        )
        return item

    def _add_tied(self, name: str) -> None:
        """Give a key to a tensor that the base has not stored, since it is tied to another."""
        other = name not in self.items and (
            tied_heads.table_for(name, self.items) or tied_heads.bias_twin(name)
        )
        if other and (first := self.items.get(other)):
            group = self.ties.setdefault(first, [first])
            group.append(added := self._add(name, first.value))
            self.ties[added] = group

    def weight_of(self, layer: str) -> Item:
        if (item := _weight_of(self.items, layer)) is None:
            raise _no_weights([layer])
        return item

    def assign(self, item: Item, value: Value) -> None:
        for each in self.ties.get(item, [item]):
            each.value = value

    def replace(self, name: str, value: Value, config: Mapping[str, Any]) -> None:
        """Put a tensor that the adapter saved whole in the place of the base's.

        peft trains a copy of each of its modules_to_save, which is tied to nothing.
        """
        is_copy = any(f"{module}." in name for module in config.get("modules_to_save") or ())
        if name not in self.items and not is_copy:
            raise ValueError(f"the adapter's tensor {name!r} has no place in the source")
        item = self.items.get(name) or self._add(name, value)
        assert item.value is not None
        if dtypes.is_floating(item.value.info.dtype) and dtypes.is_floating(value.info.dtype):
            value = values.cast(value, item.value.info.dtype, repr(name))
        if is_copy and not config.get("ensure_weight_tying") and not tied_heads.bias_twin(name):
            if self.hides_head(name, config):
                if name not in _PLAIN_TABLES:
                    raise ValueError(
                        f"the adapter has its own {name!r}, and the layers that the base ties to "
                        "that have kept the old one. Merge it with peft's merge_and_unload"
                    )
                self._add_tied("lm_head.weight")
            self.ties.pop(item, [item]).remove(item)
        self.assign(item, value)

    def hides_head(self, name: str, config: Mapping[str, Any]) -> bool:
        """Tell whether `name` is the table of a language model whose head is not stored."""
        kind = config.get("task_type") or config.get("auto_mapping")
        is_language_model = re.search(r"LM\b|LMHead|Generation", str(kind))
        has_head = any(map(tied_heads.HEAD.fullmatch, self.items))
        return bool(is_language_model and tied_heads.TABLE.fullmatch(name)) and not has_head


def _no_weights(layers: Collection[str]) -> ValueError:
    return ValueError(
        f"the source has no weights for the adapter's layers {quoted(layers)}. If it is the right "
        "model, give its keys those names with a rename rule before this one"
    )

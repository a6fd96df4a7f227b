"""The metadata that inference uses besides keys and shapes, such as a Keras configuration."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tensorkeep.dtypes import Array
from tensorkeep.origin import Use

KERAS_3_KEY = re.compile(r"(?:(.*)/)?vars/([0-9]{1,9})", re.DOTALL)

_ARITHMETIC = ("add", "subtract", "multiply", "divide", "true_divide")


@dataclass(frozen=True)
class Evidence:
    """What a checkpoint and the files beside it say about its tensors."""

    framework: str | None = None
    order: Sequence[str] = ()
    layer_names: Mapping[str, str] = field(default_factory=dict)
    ties: Sequence[Sequence[str]] = ()
    #: A Keras model's configuration, as JSON.
    config: str = ""
    #: The groups of a Keras file, among which are its layers without weights.
    groups: Sequence[str] = ()
    #: For the group of a Keras 3 optimizer, the keys of the variables that it trains, in order.
    trained: Mapping[str, Sequence[str]] = field(default_factory=dict)
    #: Returns the configuration files beside the checkpoint, parsed, by path. Called on demand.
    settings: Callable[[], Mapping[str, Mapping[str, Any]]] = dict
    #: Returns a stored tensor, for the two questions that only values answer: whether tables are
    #: copies of one, and whether a norm's only vector is a scale or a shift.
    read: Callable[[str], Array] | None = None
    #: What an exported graph does with its constants, and which tensors an exporter changed.
    uses: Mapping[str, Use] = field(default_factory=dict)
    altered: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def configured(self) -> dict[str, tuple[int, str]]:
        """The position and the class, in snake case, of each Keras layer whose name is unique."""
        try:
            layers = list(_layers(json.loads(self.config)))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return {}
        counts = Counter(name for name, _ in layers)
        return {name: (n, kind) for n, (name, kind) in enumerate(layers) if counts[name] == 1}

    @cached_property
    def kinds(self) -> list[str]:
        """The class of every layer of a Keras model in snake case, or none if some are unknown."""
        kinds = [kind for _, kind in self.configured.values()]
        if not kinds and all("/layers/" in f"/{g}/" for g in self.groups if _holds_a_layer(g)):
            kinds = [g.rpartition("/")[2] for g in self.groups if re.search(r"layers/[^/]+\Z", g)]
        return kinds

    def _reshapes(self, pattern: str) -> bool:
        reshaping = re.compile(f"{pattern}|permute|lambda|transpose(_\\d+)?\\Z")
        return any(reshaping.search(kind) for kind in self.kinds if "conv" not in kind)

    @cached_property
    def only_pools(self) -> bool:
        """Whether every layer is known, and feature maps end in global pooling and nothing else."""
        pooled = any(kind.startswith("global_") for kind in self.kinds)
        return pooled and not self._reshapes("flatten|reshape")

    @cached_property
    def shows_flattening(self) -> bool:
        """Whether feature maps are known to be flattened in the order of their own layout."""
        if self.uses:
            return all(use.channels_first is not None for use in self.uses.values())
        is_flattened = any(kind.startswith("flatten") for kind in self.kinds)
        return (
            is_flattened and not self._reshapes("reshape") and "channels_first" not in self.config
        )


def _holds_a_layer(group: str) -> bool:
    return group.endswith("/vars") and not re.search(r"(\A|/)(optimizer|_?metrics?)\b", group)


def _layers(node: Any) -> Iterator[tuple[str, str]]:
    config = node["config"]
    for layer in config if isinstance(config, list) else config.get("layers", ()):
        kind = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", layer["class_name"])
        if kind.lower() in _ARITHMETIC and _takes_a_number(layer):
            kind = f"scalar_{kind}"
        yield str(layer["config"].get("name") or layer["name"]), kind.lower()
        yield from _layers(layer)


def _takes_a_number(operation: Any) -> bool:
    """Tell whether one of Keras 3's operations is given a constant, and not only activations."""
    nodes = (each for each in operation.get("inbound_nodes", ()) if isinstance(each, dict))
    return any("__keras_tensor__" not in str(x) for each in nodes for x in each.get("args", ()))

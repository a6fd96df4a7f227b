"""Everything about a checkpoint except its values: what a reader finds and a writer declares."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from tensorkeep.tensors import TensorInfo
from tensorkeep.tree import Skeleton


@dataclass(frozen=True, slots=True, kw_only=True)
class Origin:
    """What the file that first held the tensors said about them, as evidence for mapping keys."""

    format: str | None = None
    framework: str | None = None
    #: Keys in the order of the model's layers, where the file records one.
    order: tuple[str, ...] = ()
    #: From a key, or a prefix of keys, to the name of its layer.
    layer_names: Mapping[str, str] = field(default_factory=dict)
    #: Groups of keys that are one variable.
    ties: tuple[tuple[str, ...], ...] = ()


@dataclass(frozen=True, slots=True)
class Index:
    """The tensors in stored order, with the tree around them and the user's metadata.

    `tree` holds one skeleton, or is empty where the checkpoint is a flat table of keys.
    `metadata` is the skeleton of a dict, or None.
    """

    tensors: Mapping[str, TensorInfo]
    tree: tuple[Skeleton, ...] = ()
    metadata: Skeleton = None
    origin: Origin = field(default_factory=Origin)

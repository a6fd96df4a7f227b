"""Everything about a checkpoint except its values: what a reader finds and a writer declares."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from tensorkeep.tensors import TensorInfo
from tensorkeep.tree import Skeleton, check_skeleton, other_leaves

_OPTIONAL = ("config", "attributes", "transient", "versions", "trained")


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
    #: The model's architecture as JSON text, where a file of its own holds that.
    config: str = ""
    #: For HDF5, the attributes of every group and of the datasets that have any, by path.
    attributes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    #: The tensors of a whole pickled module that its state_dict would leave out.
    transient: tuple[str, ...] = ()
    #: By key prefix, the version of each torch model, and of those of its layers that are not at 1.
    versions: Mapping[str, int] = field(default_factory=dict)
    #: By a torch optimizer's key prefix, the keys of its parameters in order, or "" where unknown.
    trained: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def rekeyed(self, keys: Mapping[str, str]) -> Origin:
        """Keep only what is said of the old keys in `keys`, under their new ones."""
        ties = (tuple(keys[key] for key in tie if key in keys) for tie in self.ties)
        unmoved = all(old == new for old, new in keys.items())
        names = {keys[key]: name for key, name in self.layer_names.items() if key in keys}
        return replace(
            self,
            order=tuple(keys[key] for key in self.order if key in keys),
            layer_names=self.layer_names if unmoved else names,
            ties=tuple(tie for tie in ties if len(tie) > 1),
            transient=tuple(keys[key] for key in self.transient if key in keys),
            versions=self.versions if unmoved else {},
            trained={
                _moved(prefix, keys): tuple(keys.get(key, key) for key in parameters)
                for prefix, parameters in self.trained.items()
            },
        )


def _moved(prefix: str, keys: Mapping[str, str]) -> str:
    """Return what an optimizer's key prefix has become."""
    old = next((key for key in keys if key.startswith(f"{prefix}state/")), None)
    return prefix if old is None else keys[old].removesuffix(old.removeprefix(prefix))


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

    def other_leaves(self) -> dict[str, Skeleton]:
        """Return the leaves of the tree that are not tensors, by key."""
        return {k: leaf for skeleton in self.tree for k, leaf in other_leaves(skeleton).items()}

    def notes(self) -> dict[str, Any]:
        """Return the metadata and the origin as JSON data, for a format to keep where it can."""
        origin = {k: v for k, v in asdict(self.origin).items() if v or k not in _OPTIONAL}
        return {"metadata": self.metadata, "origin": origin}

    def with_notes(self, notes: Any) -> Index:
        """Add what `notes` gave. Raises ValueError, LookupError or TypeError if it is malformed."""
        metadata, entry = notes["metadata"], notes["origin"]
        check_skeleton(metadata, {})
        origin = Origin(
            format=entry["format"],
            framework=entry["framework"],
            order=tuple(entry["order"]),
            layer_names=dict(entry["layer_names"]),
            ties=tuple(map(tuple, entry["ties"])),
            config=entry.get("config", ""),
            attributes={
                path: dict(found) for path, found in dict(entry.get("attributes", ())).items()
            },
            transient=tuple(entry.get("transient", ())),
            versions={prefix: int(n) for prefix, n in dict(entry.get("versions", ())).items()},
            trained={prefix: tuple(ks) for prefix, ks in dict(entry.get("trained", ())).items()},
        )
        texts = [origin.format or "", origin.framework or "", origin.config, *origin.order]
        texts += [*origin.layer_names.values(), *(key for tie in origin.ties for key in tie)]
        texts += [*origin.transient, *(key for keys in origin.trained.values() for key in keys)]
        if not all(type(text) is str for text in texts):
            raise ValueError("its origin is not all text")
        if metadata is not None and not (isinstance(metadata, dict) and "dict" in metadata):
            raise ValueError("its metadata is not a dict")
        return replace(self, metadata=metadata, origin=origin)

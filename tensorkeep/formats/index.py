"""Everything about a checkpoint except its values: what a reader finds and a writer declares."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeVar

from tensorkeep.origin import Origin, Use
from tensorkeep.quantization import Quantization
from tensorkeep.skeletons import check_skeleton, other_leaves
from tensorkeep.tensors import TensorInfo
from tensorkeep.tree import Skeleton, unflatten

_REQUIRED = ("format", "framework", "order", "layer_names", "ties")
_R = TypeVar("_R", Quantization, Use)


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

    def shown_metadata(self) -> dict[Any, Any]:
        """Return the user's metadata and, as "quantization", the scales of quantized tensors."""
        schemes = {key: asdict(how) for key, how in self.origin.quantized.items()}
        found = dict(unflatten(self.metadata, {}) or {})
        return {"quantization": schemes, **found} if schemes else found

    def notes(self) -> dict[str, Any]:
        """Return the metadata and the origin as JSON data, for a format to keep where it can."""
        origin = {k: v for k, v in asdict(self.origin).items() if v or k in _REQUIRED}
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
            quantized=_records(Quantization, entry.get("quantized", ())),
            uses=_records(Use, entry.get("uses", ())),
            altered={key: str(how) for key, how in dict(entry.get("altered", ())).items()},
        )
        texts = [origin.format or "", origin.framework or "", origin.config, *origin.order]
        texts += [*origin.layer_names.values(), *(key for tie in origin.ties for key in tie)]
        texts += [*origin.transient, *(key for keys in origin.trained.values() for key in keys)]
        if not all(type(text) is str for text in texts):
            raise ValueError("its origin is not all text")
        if metadata is not None and not (isinstance(metadata, dict) and "dict" in metadata):
            raise ValueError("its metadata is not a dict")
        return replace(self, metadata=metadata, origin=origin)


def _records(kind: type[_R], entries: Any) -> dict[str, _R]:
    """Rebuild records by key from JSON, which has made lists of their tuples."""
    return {
        key: kind(**{name: tuple(x) if type(x) is list else x for name, x in dict(fields).items()})  # type: ignore[arg-type]
        for key, fields in dict(entries).items()
    }

"""Carry what an Orbax tree says beyond its leaves, and what it has no room for.

A typed random key is stored as integers, with its generator in array_metadatas and its devices in
_sharding. Both travel in the origin's attributes, so the key is typed again in the next Orbax tree.
The origin itself goes in a file that Orbax ignores, since the weights may be in another
framework's layout.
"""

from __future__ import annotations

import base64
import json
from dataclasses import replace
from typing import Any

from tensorkeep.formats import Index, Storage
from tensorkeep.formats.orbax import files, locate
from tensorkeep.formats.orbax.structure import MALFORMED
from tensorkeep.formats.singlefile.sources import PinnedFile, parsing
from tensorkeep.keras_layout import texts
from tensorkeep.origin import RANDOM_KEY

_SHARDING = "sharding"


def sharding_label(name: str) -> str:
    """Return the entry of _sharding for the array `name`."""
    return base64.urlsafe_b64encode(name.encode()).decode()


def random_key(index: Index, key: str) -> tuple[str, str]:
    """Return the generator and the sharding of a typed random key. Either is "" if unknown."""
    attributes = index.origin.attributes if index.tensors[key].dtype == "uint32" else {}
    impl = "".join(texts(attributes, key, RANDOM_KEY))
    return impl, impl and "".join(texts(attributes, key, _SHARDING))


def array_metadata(name: str, chunk_shape: tuple[int, ...], impl: str) -> dict[str, Any]:
    """Return the entry of array_metadatas for a typed random key."""
    shapes = {"write_shape": chunk_shape, "chunk_shape": chunk_shape}
    return {"array_metadata": {"param_name": name, **shapes, "ext_metadata": {RANDOM_KEY: impl}}}


def with_notes(storage: Storage, folder: str, index: Index) -> Index:
    """Add the notes in `folder` to the index of its tree."""

    def load(name: str) -> Any:
        if not locate.has_file(storage, folder, name):
            return {}
        file = PinnedFile.open(storage, storage.join(folder, name))
        with parsing(file.path, lambda error: f"it is not JSON ({error})", MALFORMED):
            return json.loads(file.read_small())

    with parsing(folder, lambda error: f"its notes are malformed ({error!r:.200})", MALFORMED):
        if notes := load(files.NOTES_FILE):
            return index.with_notes(notes)
        # Only the tree tells a dot in a name from a slash.
        keys = {k.replace("/", "."): k for k, x in index.tensors.items() if x.dtype == "uint32"}
        attributes, shardings = {}, None
        for entry in load(files.ARRAYS_FILE).get("array_metadatas", ()) if keys else ():
            name, extra = map(entry["array_metadata"].get, ("param_name", "ext_metadata"))
            if extra and RANDOM_KEY in extra and (key := keys.get(name.replace("/", "."))):
                shardings = shardings or load(files.SHARDING_FILE)
                found = {
                    RANDOM_KEY: extra[RANDOM_KEY],
                    _SHARDING: shardings.get(sharding_label(name), ""),
                }
                attributes[key] = {label: ["text", [], [str(x)]] for label, x in found.items()}
    return replace(index, origin=replace(index.origin, attributes=attributes))

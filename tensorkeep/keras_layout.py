"""Tell which Keras layout an HDF5 file has, and read its layer names and weight order.

An attribute is kept as JSON: [kind, shape, values]. The kind is "text" (UTF-8, or of variable
length), "bytes" (other strings, as Latin-1) or a NumPy type string, whose values are one run of hex
digits.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tensorkeep.origin import Origin

PLAIN, KERAS_2, KERAS_3 = "hdf5", "keras-h5", "keras-weights-h5"
#: A `.keras` file, whose weights have the layout `KERAS_3` whichever Keras wrote it.
KERAS_ZIP = "keras-zip"

Attributes = Mapping[str, Mapping[str, Any]]
#: The attribute in which a Keras 3 optimizer's group lists the keys of the variables it trains.
TRAINED = "tensorkeep_trains"


def layout_of(keys: Collection[str], attributes: Attributes) -> str:
    """Return `KERAS_2`, `KERAS_3` or `PLAIN` for a file with these keys and attributes."""
    if _weights_group(attributes) is not None:
        return KERAS_2
    numbered = any(re.search(r"(\A|/)vars/\d+\Z", key) for key in keys)
    return KERAS_3 if ("vars" in attributes or numbered) and all(map(is_in_vars, keys)) else PLAIN


def is_in_vars(key: str) -> bool:
    """Tell whether a key is where Keras 3 looks for a variable."""
    return re.search(r"(\A|/)vars/[^/]+\Z", key) is not None


def _weights_group(attributes: Attributes) -> str | None:
    for group in ("model_weights", ""):
        if {"layer_names", "layer_names0"} & attributes.get(group, {}).keys():
            return group
    return None


def texts(attributes: Attributes, path: str, name: str) -> list[str]:
    """Return the strings in the attribute `name` of the group at `path`.

    Keras splits a long list over the attributes name0, name1 and so on.
    """
    found = attributes.get(path, {})
    pieces = itertools.takewhile(found.__contains__, (f"{name}{n}" for n in itertools.count()))
    result = []
    for kind, _, values in (found[each] for each in ([name] if name in found else pieces)):
        if kind == "text":
            result += values
        elif kind == "bytes":
            result += (value.encode("latin-1").decode("utf-8", "replace") for value in values)
    return result


def trained(attributes: Attributes, group: str) -> list[str]:
    """Return the keys of the variables that an optimizer trains, with "" for one that has none.

    The list is empty for Keras's own files, which do not say.
    """
    try:
        keys = json.loads("".join(texts(attributes, group, TRAINED)))
    except (ValueError, TypeError, AttributeError, RecursionError):
        return []
    return [key if isinstance(key, str) else "" for key in keys] if isinstance(keys, list) else []


def _join(*parts: str) -> str:
    return "/".join(part for part in "/".join(parts).split("/") if part)


def listed_weights(attributes: Attributes) -> Iterator[tuple[str, str]]:
    """Give each key that a Keras 2 file lists, in order, with its layer. The optimizer's is ""."""
    root = _weights_group(attributes) or ""
    for layer in (*texts(attributes, root, "layer_names"), "top_level_model_weights"):
        for weight in texts(attributes, _join(root, layer), "weight_names"):
            yield _join(root, layer, weight), layer
    for weight in texts(attributes, "optimizer_weights", "weight_names") if root else ():
        yield _join("optimizer_weights", weight), ""


def origin_of(keys: Collection[str], attributes: Attributes) -> Origin:
    """Return the `Origin` of an HDF5 file: its layout, weight order and layer names."""
    layout = layout_of(keys, attributes)
    order, names = dict[str, str](), dict[str, str]()
    if layout == KERAS_2:
        order = dict(listed_weights(attributes))
        names = {key: layer for key, layer in order.items() if layer}
    elif layout == KERAS_3:
        groups = (path for path in attributes if path.endswith("/vars"))
        names = {g.removesuffix("/vars"): n for g in groups for n in texts(attributes, g, "name")}
    return Origin(
        format=layout,
        framework=None if layout == PLAIN else "keras",
        order=tuple(order),
        layer_names=names,
        attributes=attributes,
    )

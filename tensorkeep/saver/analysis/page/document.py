"""Put a page together from its data, its scripts and the style that all pages share.

A checkpoint's text reaches a page only as JSON, which the scripts put into text nodes. Should that
ever fail, the page's content security policy still allows no other script and no request.
"""

from __future__ import annotations

import base64
import hashlib
import html
import json
from collections.abc import Hashable, Mapping
from importlib import resources
from string import Template
from typing import Any

from tensorkeep.saver.analysis.describe import TensorReport
from tensorkeep.saver.analysis.outline import Scope, folded, outline
from tensorkeep.text import printable

_SHARED_SCRIPTS = ("common", "search", "tree", "details")
#: A few numbered tensors, such as a Keras layer's vars/0 to vars/3, are no repeats of one another.
_MOST_UNFOLDED = 8


def document(name: str, title: str, data: Mapping[str, Any], *scripts: str) -> str:
    """Return one self-contained page, whose body is NAME.html and whose last script is NAME.js."""

    def asset(file: str) -> str:
        return resources.files(__package__).joinpath(file).read_text("utf-8")

    parts = (asset(f"{each}.js") for each in (*_SHARED_SCRIPTS, *scripts, name))
    script, style = "\n".join(['"use strict";', *parts]), asset("page.css")
    text = json.dumps(_printable(data), separators=(",", ":"), allow_nan=False)
    return Template(asset("page.html")).substitute(
        title=html.escape(printable(title)),
        body=asset(f"{name}.html"),
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        data=text.replace("<", "\\u003c"),
    )


def _hash(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _printable(data: Any) -> Any:
    """Escape the characters that would be invisible, or would reorder the text around them."""
    if isinstance(data, dict):
        return {name: _printable(value) for name, value in data.items()}
    if isinstance(data, list | tuple):
        return list(map(_printable, data))
    return printable(data) if isinstance(data, str) else data


def tree_data(
    tensors: Mapping[str, TensorReport],
    extras: Mapping[str, Mapping[str, Any]],
    marks: Mapping[str, Hashable] | None = None,
) -> dict[str, Any]:
    """Return what tree.js draws. `extras` has more fields for some keys.

    With `marks`, blocks that repeat can be folded if their tensors' marks agree.
    """
    numbers = {key: number for number, key in enumerate(tensors)}

    def scope(node: Scope) -> list[Any]:
        groups = [] if marks is None else folded(node.children, marks)
        places = {child: at for at, child in enumerate(node.children)}
        folds = [
            [name, [places[each] for each in group]]
            for name, group in groups
            if len(group) > (1 if group[0].children else _MOST_UNFOLDED)
        ]
        below = [list(map(scope, node.children)), folds] if node.children else []
        return [node.name, numbers[node.tensor.key] if node.tensor else -1, *below]

    return {
        "tensors": [{**_tensor(each), **extras.get(key, {})} for key, each in tensors.items()],
        "tree": scope(outline(tensors.values())),
    }


def _tensor(tensor: TensorReport) -> dict[str, Any]:
    stats = tensor.stats and tensor.stats.to_json()
    if stats and isinstance(stats["min"], int):  # JavaScript would round the largest.
        stats |= {"min": str(stats["min"]), "max": str(stats["max"])}
    optional = {
        "path": tensor.path != tensor.key and tensor.path,
        "name": tensor.name,
        "shared": tensor.shared_bytes,
        "slot": tensor.slot,
        "slotOf": tensor.slot_of,
        "optimizer": tensor.optimizer,
        "tiedTo": tensor.tied_to,
        "otherPaths": tensor.other_paths,
        "hasMorePaths": tensor.has_more_paths,
        "stats": stats,
    }
    return {
        "key": tensor.key,
        "dtype": tensor.info.tf_dtype or tensor.info.dtype,
        "shape": str(list(tensor.info.shape)),
        "size": tensor.info.size,
        "bytes": tensor.own_bytes,
        "role": tensor.role,
        **{name: value for name, value in optional.items() if value},
    }

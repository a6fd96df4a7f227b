"""Render a checkpoint as HTML: the page of `inspect --html`, and the table for notebooks.

A checkpoint's text reaches the page only as JSON, which the script puts into text nodes. Should
that ever fail, the page's content security policy still allows no other script and no request.
"""

from __future__ import annotations

import base64
import hashlib
import html
import json
from collections import defaultdict
from collections.abc import Mapping
from importlib import resources
from string import Template
from typing import Any

from tensorkeep.formats import Reader
from tensorkeep.graph_mapping import ObjectGraph
from tensorkeep.graph_mapping.builder import leading_to
from tensorkeep.saver.analysis.describe import TensorReport
from tensorkeep.saver.analysis.outline import Scope, outline
from tensorkeep.text import abridged, byte_size, printable, tensors_and_size

_SCRIPTS = ("common.js", "tree.js", "treemap.js", "graph.js", "main.js")
_NOTEBOOK_ROWS = 12


def render(
    report: Mapping[str, Any],
    tensors: Mapping[str, TensorReport],
    graph: ObjectGraph | None,
    left_out: int,
) -> str:
    """Return one self-contained page. `report` is the result of `InspectReport.to_json`."""

    def asset(name: str) -> str:
        return resources.files(__name__).joinpath(name).read_text("utf-8")

    script, style = '"use strict";\n' + "\n".join(map(asset, _SCRIPTS)), asset("page.css")
    numbers = {key: number for number, key in enumerate(tensors)}
    shown = _data(report, tensors, numbers)
    shown |= {"leftOut": left_out, "graph": graph and _graph(graph, numbers)}
    data = json.dumps(shown, separators=(",", ":"), allow_nan=False)
    return Template(asset("page.html")).substitute(
        title=_text(report["path"]),
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        data=data.replace("<", "\\u003c"),
    )


def _hash(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _text(text: str) -> str:
    return html.escape(printable(text))


def _data(
    report: Mapping[str, Any], tensors: Mapping[str, TensorReport], numbers: Mapping[str, int]
) -> dict[str, Any]:
    problems = {key: each["problem"] for each in report["damage"] for key in each["keys"]}

    def scope(node: Scope) -> list[Any]:
        number = numbers[node.tensor.key] if node.tensor else -1
        return [printable(node.name), number, *map(scope, node.children)]

    def listed(values: Mapping[str, Any]) -> list[list[str]]:
        return [[printable(key), printable(str(value))[:2000]] for key, value in values.items()]

    return {
        "path": printable(report["path"]),
        "format": report["format"],
        "parameters": report["parameters"],
        "roles": report["roles"],
        "tensors": [_tensor(each, problems.get(key)) for key, each in tensors.items()],
        "tree": scope(outline(tensors.values())),
        "metadata": listed(report["metadata"]),
        "values": listed(report["values"]),
    }


def _tensor(tensor: TensorReport, problem: str | None) -> dict[str, Any]:
    stats = tensor.stats and tensor.stats.to_json()
    if stats and isinstance(stats["min"], int):  # JavaScript would round the largest.
        stats |= {"min": str(stats["min"]), "max": str(stats["max"])}
    found = {
        "key": printable(tensor.key),
        "path": printable(tensor.path) if tensor.path != tensor.key else None,
        "name": tensor.name and printable(tensor.name),
        "dtype": tensor.info.tf_dtype or tensor.info.dtype,
        "shape": str(list(tensor.info.shape)),
        "size": tensor.info.size,
        "bytes": tensor.nbytes,
        "role": tensor.role,
        "slotOf": tensor.slot_of and printable(tensor.slot_of),
        "tiedTo": list(map(printable, tensor.tied_to)) or None,
        "stats": stats,
        "damage": problem and printable(problem),
    }
    return {name: value for name, value in found.items() if value is not None}


def _graph(graph: ObjectGraph, numbers: Mapping[str, int]) -> list[Any]:
    """Return each node's edges and tensors, without the edges that lead to no tensor."""
    edges = [list(node.children.items()) for node in graph.nodes]
    for node in graph.nodes:
        for slot in node.slots:
            edges[slot.variable].append((f"slot {slot.name}", slot.node))
    parents = defaultdict(list)
    for number, found in enumerate(edges):
        for _, child in found:
            parents[child].append(number)
    kept = leading_to((n for n, node in enumerate(graph.nodes) if node.attributes), parents)
    return [
        [
            [[printable(name), child] for name, child in found if child in kept],
            [numbers[each.key] for each in node.attributes if each.key in numbers],
        ]
        for node, found in zip(graph.nodes, edges, strict=True)
    ]


def short_table(reader: Reader, names: Mapping[str, str]) -> str:
    """Return a table of the first few tensors. `names` goes from keys to variable names."""

    def row(tag: str, key: str, name: str, *others: str) -> str:
        cells = [key, name, *others] if names else [key, *others]
        line = "".join(f'<{tag} style="text-align:left">{_text(c)}</{tag}>' for c in cells)
        return f"<tr>{line}</tr>"

    rows = [row("th", "key", "variable name", "dtype", "shape", "size")]
    first, more = abridged(reader.tensors.items(), _NOTEBOOK_ROWS)
    for key, info in first:
        dtype, size = info.tf_dtype or info.dtype, byte_size(reader.nbytes(key))
        rows.append(row("td", key, names.get(key, ""), dtype, str(list(info.shape)), size))
    amount = tensors_and_size(len(reader.tensors), sum(map(reader.nbytes, reader.tensors)))
    # These classes keep MathJax from reading a key with dollar signs as a formula.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{_text(reader.path)}</b> '
        f"({_text(reader.format)}): {amount}</p><table>{''.join(rows)}</table>"
        + (f"<p>{more}</p>" if more else "")
        + "</div>"
    )

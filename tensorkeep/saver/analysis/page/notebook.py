"""The short table that an open checkpoint shows in a notebook."""

from __future__ import annotations

import html
from collections.abc import Mapping

from tensorkeep.formats import Reader
from tensorkeep.text import abridged, byte_size, printable, tensors_and_size

_NOTEBOOK_ROWS = 12


def _text(text: str) -> str:
    return html.escape(printable(text))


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

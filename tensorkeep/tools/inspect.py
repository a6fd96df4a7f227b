"""`tensorkeep inspect`: show what a checkpoint holds."""

import sys
from typing import Any

import click

import tensorkeep as tk
from tensorkeep.saver.progress import progress_bar
from tensorkeep.text import tensors_and_size
from tensorkeep.tools import options
from tensorkeep.tools.terminal import (
    Screen,
    kind,
    print_json,
    print_lines,
    print_wrapped,
)

#: The most elements that are printed in full: of a tensor, of a slice, and as JSON.
_TENSOR_LIMIT, _SLICE_LIMIT, _JSON_LIMIT = 1000, 100_000, 1_000_000


@click.command("inspect")
@click.argument("path")
@click.option(
    "--tree/--flat",
    default=None,
    help="A tree, as on a terminal, or a line for each key, as in a pipe.",
)
@click.option("--depth", type=click.IntRange(1), metavar="N", help="Show N levels of the tree.")
@click.option("--expand", is_flag=True, help="Do not fold repeated blocks.")
@options.include
@options.exclude
@options.role
@click.option(
    "--sort",
    type=click.Choice(["stored", "name", "size"]),
    default="stored",
    show_default=True,
    help="The order of the tensors.",
)
@click.option("--stats", is_flag=True, help="Add min, max, mean, deviation, zeros, NaN and inf.")
@click.option("--tensor", metavar="KEY", help="Print the values of this key, path or name.")
@click.option("--slice", "index", metavar="INDEX", help="A part of that tensor, as in '0, 2:5'.")
@options.html
@options.as_json
@options.storage
def command(
    path: str,
    tree: bool | None,
    depth: int | None,
    expand: bool,
    sort: Any,
    stats: bool,
    tensor: str | None,
    index: str | None,
    html: str | None,
    as_json: bool,
    storage_options: options.Storage,
    **filters: Any,
) -> None:
    """Show what a checkpoint holds, and what takes its room.

    PATH is its file, prefix, directory or URL. Only --stats, --html and --tensor read values.

    \b
    Example: tensorkeep inspect run/model.ckpt-1000
             tensorkeep inspect model.safetensors --stats --include encoder
             tensorkeep inspect run --tensor dense/kernel --slice '0, :8'
    """
    from tensorkeep.saver.analysis.verify import damage_error
    from tensorkeep.tools import listing

    if tensor is not None:
        if html or stats or any(filters.values()):
            raise click.BadParameter(
                "it prints values only. For one tensor's statistics use --include KEY --stats.",
                param_hint="--tensor",
            )
        _print_values(path, tensor, index, as_json, storage_options)
        return
    if index is not None:
        raise click.BadParameter("say which tensor, with --tensor", param_hint="--slice")
    screen = Screen.current()
    with progress_bar("Reading", wanted=stats or bool(html)) as progress:
        report = tk.inspect(
            path,
            sort=sort,
            stats=stats,
            histograms=bool(html),
            progress=progress,
            storage_options=storage_options,
            **filters,
        )
    if html is not None:
        options.write_page(html, report.to_html(), storage_options)
    if as_json:
        print_json(report.to_json())
    elif html is not None:
        amount = tensors_and_size(len(report.tensors), report.totals()["bytes"])
        print_wrapped(f"Wrote {html}, a page of {amount}.")
    elif tree or (tree is None and (screen.is_terminal or depth or expand)):
        drawing = listing.TreeListing(
            screen, depth=depth, fold=not (expand or stats), by_size=sort == "size"
        )
        print_lines(listing.listing(report, drawing.lines(report), screen))
    else:
        print_lines(listing.listing(report, listing.table(report, screen, stats=stats), screen))
    if report.damage:
        whole = set(report.tensors).difference(*(each.keys for each in report.damage))
        raise damage_error(report.path, report.damage, is_salvageable=bool(whole))


def _parse_index(text: str) -> tuple[Any, ...]:
    def part(word: str) -> Any:
        if word == "...":
            return ...
        if ":" not in word:
            return int(word)
        return slice(*(int(each) if each.strip() else None for each in word.split(":")))

    try:
        words = text.strip().removeprefix("[").removesuffix("]").removesuffix(",").split(",")
        return tuple(part(word.strip()) for word in words)
    except (TypeError, ValueError):
        raise click.BadParameter("write it as in NumPy: '0, 2:5'", param_hint="--slice") from None


def _print_values(
    path: str, name: str, text: str | None, as_json: bool, storage: options.Storage
) -> None:
    import numpy as np

    from tensorkeep import dtypes
    from tensorkeep.saver.analysis.excerpt import EDGE, excerpt
    from tensorkeep.saver.analysis.inspect import as_json as strict

    index = () if text is None else _parse_index(text)
    limit = _JSON_LIMIT if as_json else _SLICE_LIMIT if index else _TENSOR_LIMIT
    found = excerpt(path, name, index, limit=limit, storage_options=storage)
    values, info = found.values, found.info
    if info.itemsize and info.dtype not in dtypes.NUMPY:
        values = values.astype(np.float32 if dtypes.is_floating(info.dtype) else np.int8)
    if as_json:
        if found.abridged:
            raise tk.InvalidArgumentError(
                f"{path}: {found.key!r} has more than {limit:,} elements there, too many for JSON. "
                "Choose fewer with --slice, or convert it to .npz.",
                path=path,
                keys=[found.key],
            )
        data = {"key": found.key, "dtype": info.dtype, "shape": list(found.shape)}
        print_json({**data, "values": strict(values.tolist())})
        return
    part = f", of which [{text.strip(' []')}]" if text else ""
    print_wrapped(f"{found.key}  {kind(info)}{part}", style="bold")
    threshold = 0 if found.abridged and values.ndim else sys.maxsize
    width = Screen.current().width
    print(np.array2string(values, width, separator=", ", threshold=threshold, edgeitems=EDGE))

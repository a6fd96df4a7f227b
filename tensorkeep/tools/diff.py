"""`tensorkeep diff`: compare two checkpoints."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import click

import tensorkeep as tk
from tensorkeep.saver.progress import progress_bar
from tensorkeep.text import counted, quoted
from tensorkeep.tools import options
from tensorkeep.tools.terminal import (
    Screen,
    Style,
    columns,
    kind,
    number,
    print_json,
    print_lines,
)

_tolerance = partial(click.option, type=click.FloatRange(0), default=0.0, metavar="NUMBER")


@click.command("diff")
@click.argument("a")
@click.argument("b")
@_tolerance("--atol", help="Allow elements to differ by this much.")
@_tolerance("--rtol", help="And by this share of B's element.")
@click.option("--ignore-dtype", is_flag=True, help="Let values alone decide where dtypes differ.")
@options.include
@options.exclude
@options.role
@click.option(
    "--match",
    type=click.Choice(["auto", "keys", "mapper"]),
    default="auto",
    show_default=True,
    help="Pair tensors by equal keys, or by way of the mapper.",
)
@click.option("--rules", metavar="FILE", help="Apply the rules of a TOML file to A first.")
@options.html
@options.as_json
@options.storage
def command(
    a: str, b: str, atol: float, rtol: float, html: str | None, as_json: bool, **arguments: Any
) -> None:
    """Compare two checkpoints, across formats and naming schemes.

    The exit status is 0 if they are equal, and 1 if they differ or cannot be read.

    Example: tensorkeep diff run/ckpt-1 model.safetensors --atol 1e-6
    """
    with progress_bar("Comparing") as progress:
        report = tk.diff(a, b, rtol=rtol, atol=atol, progress=progress, **arguments)
    if html is not None:
        from tensorkeep.saver.analysis.page.comparison import diff_page

        storage = arguments["storage_options"]
        sides = (tk.inspect(each, storage_options=storage) for each in (a, b))
        is_filtered = any(arguments[name] for name in ("include", "exclude", "role"))
        page = diff_page(report, *sides, tolerant=bool(rtol or atol), is_filtered=is_filtered)
        options.write_page(html, page, storage)
    if as_json:
        print_json(report.to_json())
    else:
        screen, verdict = Screen.current(), _verdict(report, tolerant=bool(rtol or atol))
        print_lines(
            [
                *(screen.wrapped(f"Wrote {html}.") if html else _diff_lines(report, screen)),
                *screen.wrapped(verdict, "bold"),
            ]
        )
    sys.exit(0 if report.equal else 1)


def _differences(report: "tk.DiffReport") -> Iterator[tuple[str, str, str, Style]]:
    """Yield each difference's kind, key, detail and colour."""
    yield from (("added", key, kind(info), "green") for key, info in report.added.items())
    yield from (("removed", key, kind(info), "red") for key, info in report.removed.items())
    for key, (old, new) in report.reshaped.items():
        yield "reshaped", key, f"{kind(old)} -> {kind(new)}", ""
    yield from (("undecided", key, why, "") for key, why in report.undecided.items())
    for key, change in report.changed.items():
        detail = f"{change.count:,} of {change.size:,} differ"
        if change.max_abs is not None and change.mean_abs is not None:
            detail = f"max {number(change.max_abs)}, mean {number(change.mean_abs)}, {detail}"
        yield "changed", key, detail, ""
    for key, both in report.values.items():
        yield "value", key, " -> ".join("absent" if v is None else f"{v!r:.60}" for v in both), ""


def _diff_lines(report: "tk.DiffReport", screen: Screen) -> Iterator[str]:
    from tensorkeep.graph_mapping.names import object_path

    rows = list(_differences(report))
    if screen.is_terminal:
        rows = [(what, object_path(key), detail, style) for what, key, detail, style in rows]
    width = min(32, max((len(row[1]) for row in rows), default=0))
    for what, key, detail, style in rows:
        line = f"{what:<10}{key:<{width}}  {detail}"
        fits = not screen.is_terminal or columns(line) <= screen.width
        for text in [line] if fits else [f"{what:<10}{key}", f"{'':12}{detail}"]:
            yield from screen.wrapped(text, style, " " * 12)
    notes = []
    if report.matched:
        count = counted(len(report.matched), "tensor")
        notes += [f"The mapper paired {count} with other keys of A, which --json lists."]
    elif report.added and report.removed:
        notes += ["If some were only renamed, --rules or --match mapper may pair them."]
    if any(old.shape == new.shape for old, new in report.reshaped.values()):
        notes += ["To let values alone decide where dtypes differ, add --ignore-dtype."]
    if report.ignored:
        notes += [f"Not compared: {quoted(map(object_path, report.ignored), 4)}."]
    yield from [""] * bool(rows)
    yield from (line for note in notes for line in screen.wrapped(note, "faint"))


def _verdict(report: "tk.DiffReport", *, tolerant: bool) -> str:
    same = "within tolerance" if tolerant else "identical"
    counts = {
        "added": report.added,
        "removed": report.removed,
        "reshaped": report.reshaped,
        "undecided": report.undecided,
        "changed": report.changed,
        "other values": report.values,
        same: report.unchanged,
    }
    if report.equal:
        return f"Equal: {counted(len(report.unchanged), 'tensor')} {same}."
    return f"Different: {', '.join(f'{len(v):,} {what}' for what, v in counts.items() if v)}."

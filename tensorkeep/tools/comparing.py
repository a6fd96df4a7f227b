"""The commands that take several checkpoints of one model."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import click

import tensorkeep as tk
from tensorkeep.text import byte_size, counted, quoted
from tensorkeep.tools import options
from tensorkeep.tools.progress import progress_bar
from tensorkeep.tools.reporting import reporting
from tensorkeep.tools.terminal import (
    Screen,
    Style,
    columns,
    kind,
    number,
    print_json,
    print_lines,
)


@click.command()
@click.argument("a")
@click.argument("b")
@click.option(
    "--atol",
    type=click.FloatRange(0),
    default=0.0,
    metavar="NUMBER",
    help="Allow elements to differ by this much.",
)
@click.option(
    "--rtol",
    type=click.FloatRange(0),
    default=0.0,
    metavar="NUMBER",
    help="And by this share of B's element.",
)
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
@options.as_json
@options.storage
def diff(
    a: str,
    b: str,
    atol: float,
    rtol: float,
    ignore_dtype: bool,
    include: Sequence[str],
    exclude: Sequence[str],
    role: Any,
    match: Any,
    rules: str | None,
    as_json: bool,
    storage: options.Storage,
) -> None:
    """Compare two checkpoints, across formats and naming schemes.

    The exit status is 0 if they are equal, and 1 if they differ or cannot be read.

    Example: tensorkeep diff run/ckpt-1 model.safetensors --atol 1e-6
    """
    with reporting(), progress_bar("Comparing") as progress:
        report = tk.diff(
            a,
            b,
            rtol=rtol,
            atol=atol,
            ignore_dtype=ignore_dtype,
            include=include or None,
            exclude=exclude or None,
            role=role or None,
            match=match,
            rules=rules,
            progress=progress,
            storage_options=storage,
        )
    if as_json:
        print_json(report.to_json())
    else:
        print_lines(_diff_lines(report, Screen.current(), tolerant=bool(rtol or atol)))
    sys.exit(0 if report.equal else 1)


def _differences(report: "tk.DiffReport") -> Iterator[tuple[str, str, str, Style]]:
    """Give each difference's kind, key, detail and colour."""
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


def _diff_lines(report: "tk.DiffReport", screen: Screen, *, tolerant: bool) -> Iterator[str]:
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
    verdict = "Different: " + ", ".join(f"{len(v):,} {what}" for what, v in counts.items() if v)
    if report.equal:
        verdict = f"Equal: {counted(len(report.unchanged), 'tensor')} {same}"
    yield from [""] * bool(rows)
    yield from (line for note in notes for line in screen.wrapped(note, "faint"))
    yield from screen.wrapped(f"{verdict}.", "bold")


@click.command()
@click.argument("paths", nargs=-1, required=True)
@click.option("--out", required=True, metavar="TARGET", help="Where to write the mean.")
@click.option("--weights", metavar="W,W,...", help="A weight for each, in any scale.")
@click.option(
    "--last", type=click.IntRange(1), metavar="N", help="Take the run's newest N, oldest first."
)
@options.format
@options.overwrite
@options.compression
@options.max_shard_size
@options.as_json
@options.storage
@options.target_storage
def average(
    paths: Sequence[str],
    out: str,
    weights: str | None,
    last: int | None,
    format: str | None,
    overwrite: bool,
    compression: str | None,
    max_shard_size: str | None,
    as_json: bool,
    storage: options.Storage,
    target_storage: options.Storage,
) -> None:
    """Write the mean of several checkpoints.

    PATHS are the checkpoints or, with --last, a run's directory. Integers, strings and the object
    graph come from the newest.

    \b
    Example: tensorkeep average run --last 5 --out mean/model.ckpt
             tensorkeep average a.pt b.pt --weights 1,3 --out mean.safetensors
    """
    try:
        factors = None if weights is None else [float(each) for each in weights.split(",")]
    except ValueError:
        raise click.BadParameter("write them as 1,2,3", param_hint="--weights") from None
    with reporting(), progress_bar("Averaging") as progress:
        report = tk.average(
            paths,
            out,
            weights=factors,
            last=last,
            format=format,
            overwrite=overwrite,
            compression=compression,
            max_shard_size=max_shard_size,
            progress=progress,
            storage_options=storage,
            target_storage_options=target_storage,
        )
    if as_json:
        print_json(report.to_json())
        return
    lines = [f"{w:<7.4g} {path}" for w, path in zip(report.weights, report.sources, strict=True)]
    if report.copied:
        lines += [f"Taken from the newest, {report.newest}: {quoted(report.copied, 4)}."]
    amount = f"{counted(len(report.averaged), 'tensor')} to {report.target}"
    lines += [f"Wrote the mean of {amount} ({report.format}, {byte_size(report.nbytes)})."]
    print_lines(part for line in lines for part in Screen.current().wrapped(line))


COMMANDS = [diff, average]

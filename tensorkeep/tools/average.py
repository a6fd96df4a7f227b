"""`tensorkeep average`: write the mean of several checkpoints."""

from collections.abc import Sequence
from typing import Any

import click

import tensorkeep as tk
from tensorkeep.saver.progress import progress_bar
from tensorkeep.text import byte_size, counted, quoted
from tensorkeep.tools import options
from tensorkeep.tools.terminal import print_json, print_wrapped


@click.command("average")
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
def command(
    paths: Sequence[str], out: str, weights: str | None, as_json: bool, **arguments: Any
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
    with progress_bar("Averaging") as progress:
        report = tk.average(paths, out, weights=factors, progress=progress, **arguments)
    if as_json:
        print_json(report.to_json())
        return
    lines = [f"{w:<7.4g} {path}" for w, path in zip(report.weights, report.sources, strict=True)]
    if report.copied:
        lines += [f"Taken from the newest, {report.newest}: {quoted(report.copied, 4)}."]
    amount = f"{counted(len(report.averaged), 'tensor')} to {report.target}"
    lines += [f"Wrote the mean of {amount} ({report.format}, {byte_size(report.nbytes)})."]
    print_wrapped(*lines)

"""`tensorkeep list`: show a run's checkpoints, in the table that `prune` prints too."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from tensorkeep.text import byte_size, counted, printable
from tensorkeep.tools import options
from tensorkeep.tools.terminal import print_json, print_lines

if TYPE_CHECKING:
    from tensorkeep.saver.training.runs import RunCheckpoint


@click.command("list")
@click.argument("directory")
@options.as_json
@options.storage
def command(directory: str, as_json: bool, storage_options: options.Storage) -> None:
    """Show a training run's checkpoints, and why each is kept. The run may be in progress.

    Example: tensorkeep list runs/gpt
    """
    from tensorkeep.saver.training.runs import checkpoints_of

    found = checkpoints_of(directory, storage_options, damaged=True)
    total = f"Total: {count_and_size(found)}."
    print_checkpoints(found, "until the next save", total, as_json=as_json)


def print_checkpoints(
    found: Sequence["RunCheckpoint"], unkept: str, total: str, *, as_json: bool
) -> None:
    """Print JSON, or a table and `total`. `unkept` is shown where no reason keeps a checkpoint."""
    if as_json:
        print_json(_json(found))
    else:
        print_lines([*_table(found, unkept), total])


def count_and_size(found: Sequence["RunCheckpoint"]) -> str:
    return f"{counted(len(found), 'checkpoint')} ({byte_size(sum(c.nbytes for c in found))})"


def _json(found: Sequence["RunCheckpoint"]) -> dict[str, Any]:
    from tensorkeep.formats.discovery.ledger import metrics_json

    rows = [
        {
            "step": each.step,
            "path": each.path,
            "time": each.time,
            "bytes": each.nbytes,
            "metrics": metrics_json(each.metrics),
            "kept": each.kept,
            "damaged": each.damaged,
        }
        for each in found
    ]
    return {"checkpoints": rows}


def _table(found: Sequence["RunCheckpoint"], unkept: str) -> Iterator[str]:
    rows = [("STEP", "TIME", "SIZE", "METRICS", "KEPT")]
    rows += [
        (
            str(each.step),
            _date(each.time),
            byte_size(each.nbytes),
            printable(" ".join(f"{name}={value:.6g}" for name, value in each.metrics.items())),
            (", ".join(each.kept) or unkept) + " (damaged or missing)" * each.damaged,
        )
        for each in found
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, "><><<", widths, strict=True)
        yield "  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip()
    yield ""


def _date(seconds: float) -> str:
    with suppress(ValueError, OverflowError, OSError):
        return datetime.fromtimestamp(seconds).isoformat(" ", "seconds")
    return f"{seconds:g}"

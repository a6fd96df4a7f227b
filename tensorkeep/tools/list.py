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
    added = [each.added_bytes for each in found if each.added_bytes is not None]
    total = f"Total: {count_and_size(found)}."
    total += f" Together they add {byte_size(sum(added))}." * bool(added)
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
            **({} if each.added_bytes is None else {"added_bytes": each.added_bytes}),
            "metrics": metrics_json(each.metrics),
            "kept": each.kept,
            "damaged": each.damaged,
        }
        for each in found
    ]
    return {"checkpoints": rows}


def _table(found: Sequence["RunCheckpoint"], unkept: str) -> Iterator[str]:
    rows = [("STEP", "TIME", "SIZE", "ADDED", "METRICS", "KEPT")]
    rows += [
        (
            str(each.step),
            _date(each.time),
            byte_size(each.nbytes),
            byte_size(each.added_bytes or 0),
            printable(" ".join(f"{name}={value:.6g}" for name, value in each.metrics.items())),
            (", ".join(each.kept) or unkept) + " (damaged or missing)" * each.damaged,
        )
        for each in found
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    has_added = any(each.added_bytes is not None for each in found)
    for row in rows:
        cells = zip(rows[0], row, "><>><<", widths, strict=True)
        shown = (f"{x:{side}{n}}" for title, x, side, n in cells if has_added or title != "ADDED")
        yield "  ".join(shown).rstrip()
    yield ""


def _date(seconds: float) -> str:
    with suppress(ValueError, OverflowError, OSError):
        return datetime.fromtimestamp(seconds).isoformat(" ", "seconds")
    return f"{seconds:g}"

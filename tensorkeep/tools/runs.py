"""The commands that list and prune a run's checkpoints."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from tensorkeep.text import byte_size, counted, printable
from tensorkeep.tools import options
from tensorkeep.tools.reporting import reporting

if TYPE_CHECKING:
    from tensorkeep.saver.training.runs import RunCheckpoint


@click.command("list")
@click.argument("directory")
@options.as_json
@options.storage
def list_run(directory: str, as_json: bool, storage: options.Storage) -> None:
    """Show a training run's checkpoints, and why each is kept. The run may be in progress.

    Example: tensorkeep list runs/gpt
    """
    from tensorkeep.saver.training.runs import checkpoints_of

    with reporting():
        found = checkpoints_of(directory, storage, damaged=True)
    total = f"Total: {_amount(found)}."
    print(_json(found) if as_json else "\n".join([*_table(found, "until the next save"), total]))


@click.command()
@click.argument("directory")
@click.option("--keep", type=click.IntRange(0), metavar="N", help="Keep the latest N. 0 keeps all.")
@click.option(
    "--keep-every-hours",
    type=float,
    metavar="N",
    help="Also keep one for each N hours. 0 for none.",
)
@click.option(
    "--keep-best", type=click.IntRange(0), metavar="N", help="Also keep the best N by the metric."
)
@click.option("--metric", help="The metric for --keep-best.")
@click.option(
    "--mode", type=click.Choice(["min", "max"]), help="Whether its min or its max is best."
)
@click.option("--dry-run", is_flag=True, help="Print the plan, and delete nothing.")
@click.option("--take-over", is_flag=True, help="With no locks, as on S3: the trainer is dead.")
@options.as_json
@options.storage
def prune(
    directory: str,
    keep: int | None,
    keep_every_hours: float | None,
    keep_best: int | None,
    metric: str | None,
    mode: Any,
    dry_run: bool,
    take_over: bool,
    as_json: bool,
    storage: options.Storage,
) -> None:
    """Delete the checkpoints of a run that a policy does not keep.

    What is not given is as in the run's last policy. Pinned steps stay, and so does the newest
    checkpoint that verifies.

    Example: tensorkeep prune runs/gpt --keep 2 --dry-run
    """
    from tensorkeep.saver.training.prune import prune as prune_run

    if keep_every_hours is not None and not keep_every_hours >= 0:
        raise click.BadParameter("give 0 or more", param_hint="--keep-every-hours")
    given = {
        "max_checkpoints_to_keep": keep,
        "keep_best": keep_best,
        "best_metric": metric,
        "best_mode": mode,
    }
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if keep_every_hours is not None:
        changes["keep_checkpoint_every_n_hours"] = keep_every_hours or None
    if keep_best == 0:
        changes["best_metric"] = None
    with reporting():
        found = prune_run(
            directory, changes, dry_run=dry_run, take_over=take_over, storage_options=storage
        )
    gone, left = [c for c in found if not c.kept], [c for c in found if c.kept]
    verb = "Would delete" if dry_run else "Deleted"
    total = f"{verb} {_amount(gone)}, leaving {_amount(left)}."
    print(_json(found) if as_json else "\n".join([*_table(found, f"no: {verb.lower()}"), total]))


def _amount(found: Sequence["RunCheckpoint"]) -> str:
    return f"{counted(len(found), 'checkpoint')} ({byte_size(sum(c.nbytes for c in found))})"


def _json(found: Sequence["RunCheckpoint"]) -> str:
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
    return json.dumps({"checkpoints": rows}, indent=2)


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


COMMANDS = [list_run, prune]

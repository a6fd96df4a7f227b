"""The commands that list and prune a run's checkpoints."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorkeep.text import byte_size, counted, printable
from tensorkeep.tools.common import StorageOption, reporting, storage_options

if TYPE_CHECKING:
    from tensorkeep.saver.training.runs import RunCheckpoint

Directory = Annotated[str, typer.Argument(help="The directory or URL of a CheckpointManager.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class Mode(StrEnum):
    min = "min"
    max = "max"


def list_run(
    directory: Directory, as_json: AsJson = False, storage_option: StorageOption = None
) -> None:
    """Show a training run's checkpoints, and why each is kept. The run may be in progress.

    Example: tensorkeep list runs/gpt
    """
    from tensorkeep.saver.training.runs import checkpoints_of

    with reporting():
        found = checkpoints_of(directory, storage_options(storage_option), damaged=True)
    total = f"Total: {_amount(found)}."
    print(_json(found) if as_json else "\n".join([*_table(found, "until the next save"), total]))


def prune(
    directory: Directory,
    keep: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Keep the latest N. 0 keeps all.")
    ] = None,
    keep_every_hours: Annotated[
        float | None, typer.Option(metavar="N", help="Also keep one for each N hours. 0 for none.")
    ] = None,
    keep_best: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Also keep the best N by the metric.")
    ] = None,
    metric: Annotated[str | None, typer.Option(help="The metric for --keep-best.")] = None,
    mode: Annotated[Mode | None, typer.Option(help="Whether its min or its max is best.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan, and delete nothing.")
    ] = False,
    take_over: Annotated[
        bool, typer.Option("--take-over", help="With no locks, as on S3: the trainer is dead.")
    ] = False,
    as_json: AsJson = False,
    storage_option: StorageOption = None,
) -> None:
    """Delete the checkpoints of a run that a policy does not keep.

    What is not given is as in the run's last policy. Pinned steps stay, and so does the newest
    checkpoint that verifies.

    Example: tensorkeep prune runs/gpt --keep 2 --dry-run
    """
    from tensorkeep.saver.training import pruning

    if keep_every_hours is not None and not keep_every_hours >= 0:
        raise typer.BadParameter("give 0 or more", param_hint="--keep-every-hours")
    given = {
        "max_checkpoints_to_keep": keep,
        "keep_best": keep_best,
        "best_metric": metric,
        "best_mode": mode and mode.value,
    }
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if keep_every_hours is not None:
        changes["keep_checkpoint_every_n_hours"] = keep_every_hours or None
    if keep_best == 0:
        changes["best_metric"] = None
    with reporting():
        options = storage_options(storage_option)
        found = pruning.prune(
            directory, changes, dry_run=dry_run, take_over=take_over, storage_options=options
        )
    gone, left = [c for c in found if not c.kept], [c for c in found if c.kept]
    verb = "Would delete" if dry_run else "Deleted"
    total = f"{verb} {_amount(gone)}, leaving {_amount(left)}."
    print(_json(found) if as_json else "\n".join([*_table(found, f"no: {verb.lower()}"), total]))


def _amount(found: Sequence["RunCheckpoint"]) -> str:
    return f"{counted(len(found), 'checkpoint')} ({byte_size(sum(c.nbytes for c in found))})"


def _json(found: Sequence["RunCheckpoint"]) -> str:
    from tensorkeep.formats.ledger import metrics_json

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


COMMANDS: dict[str, Callable[..., None]] = {"list": list_run, "prune": prune}

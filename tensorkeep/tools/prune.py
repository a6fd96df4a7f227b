"""`tensorkeep prune`: delete the checkpoints of a run that a policy does not keep."""

from typing import Any

import click

from tensorkeep.tools import options
from tensorkeep.tools.list import count_and_size, print_checkpoints


@click.command("prune")
@click.argument("directory")
@click.option(
    "--keep",
    "max_checkpoints_to_keep",
    type=click.IntRange(0),
    metavar="N",
    help="Keep the latest N. 0 keeps all.",
)
@click.option(
    "--keep-every-hours",
    type=float,
    metavar="N",
    help="Also keep one for each N hours. 0 for none.",
)
@click.option(
    "--keep-best", type=click.IntRange(0), metavar="N", help="Also keep the best N by the metric."
)
@click.option("--metric", "best_metric", help="The metric for --keep-best.")
@click.option(
    "--mode",
    "best_mode",
    type=click.Choice(["min", "max"]),
    help="Whether its min or its max is best.",
)
@click.option("--dry-run", is_flag=True, help="Print the plan, and delete nothing.")
@click.option("--take-over", is_flag=True, help="With no locks, as on S3: the trainer is dead.")
@options.as_json
@options.storage
def command(
    directory: str,
    keep_every_hours: float | None,
    dry_run: bool,
    take_over: bool,
    as_json: bool,
    storage_options: options.Storage,
    **retention: Any,
) -> None:
    """Delete the checkpoints of a run that a policy does not keep.

    What is not given is as in the run's last policy. Pinned steps stay, and so does the newest
    checkpoint that verifies.

    Example: tensorkeep prune runs/gpt --keep 2 --dry-run
    """
    from tensorkeep.saver.training.prune import prune

    if keep_every_hours is not None and not keep_every_hours >= 0:
        raise click.BadParameter("give 0 or more", param_hint="--keep-every-hours")
    changes = {name: value for name, value in retention.items() if value is not None}
    if keep_every_hours is not None:
        changes["keep_checkpoint_every_n_hours"] = keep_every_hours or None
    if retention["keep_best"] == 0:
        changes["best_metric"] = None
    found = prune(
        directory, changes, dry_run=dry_run, take_over=take_over, storage_options=storage_options
    )
    gone, left = [c for c in found if not c.kept], [c for c in found if c.kept]
    verb = "Would delete" if dry_run else "Deleted"
    total = f"{verb} {count_and_size(gone)}, leaving {count_and_size(left)}."
    if gone and gone[0].added_bytes is not None:
        total += " On a disk, what they share with the others is not freed."
    print_checkpoints(found, f"no: {verb.lower()}", total, as_json=as_json)

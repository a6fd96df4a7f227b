"""The commands.

Exit status: 0 for success, 1 for damage or a refusal, 2 for wrong usage. Results go to standard
output, progress and errors to standard error.
"""

import io
import json
import os
import sys
from typing import Annotated

import typer

import tensorkeep as tk
from tensorkeep.text import printable, tensors_and_size
from tensorkeep.tools import converting, runs, sessions
from tensorkeep.tools.common import WHERE, StorageOption, reporting, storage_options
from tensorkeep.tools.progress import progress_bar

app = typer.Typer(
    help="Open, check and convert checkpoints, with no ML framework installed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tensorkeep {tk.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print it.")
    ] = False,
) -> None:
    pass


@app.command()
def inspect(
    path: Annotated[str, typer.Argument(help=WHERE)],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    storage_option: StorageOption = None,
) -> None:
    """List the tensors of a checkpoint, without reading their values.

    Example: tensorkeep inspect run/model.ckpt-1000
    """
    from tensorkeep.graph_mapping.names import variable_names
    from tensorkeep.tools import listing

    with reporting(), tk.open(path, storage_options=storage_options(storage_option)) as checkpoint:
        names: dict[str, str] = {}
        try:
            if checkpoint.graph is not None:
                names = variable_names(checkpoint.graph)
        finally:  # The index is worth seeing even if the graph's data is damaged or missing.
            found = listing.describe(checkpoint, names)
            print(json.dumps(found, indent=2) if as_json else "\n".join(listing.table(found)))


@app.command()
def verify(
    path: Annotated[str, typer.Argument(help=WHERE)], storage_option: StorageOption = None
) -> None:
    """Read a whole checkpoint and check every checksum.

    Example: tensorkeep verify out/model
    """
    with reporting(), progress_bar("Verifying") as progress:
        report = tk.verify(path, progress=progress, storage_options=storage_options(storage_option))
    amount = tensors_and_size(report.tensor_count, report.nbytes)
    verdict = "is whole" if report.checksummed else "can be read"
    print(printable(f"OK: {report.path} ({report.format}) {verdict}: {amount}."))
    if not report.checksummed:
        print("It has no checksums for its values, so damage to them cannot be ruled out.")


for _name, _command in {**converting.COMMANDS, **runs.COMMANDS, **sessions.COMMANDS}.items():
    app.command(_name)(_command)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A key must not fail to print because the terminal's encoding lacks one of its letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            app(prog_name="tensorkeep")
        finally:
            if sys.stdout is not None:
                sys.stdout.flush()
    except OSError as error:  # Ours have been reported by now, so this is the output itself.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python would flush again as it exits.
        sys.exit(1 if isinstance(error, BrokenPipeError) else f"error: could not print: {error}")

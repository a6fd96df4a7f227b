"""The commands.

Exit status: 0 for success, 1 for damage or a refusal, 2 for wrong usage. Results go to standard
output, progress and errors to standard error.
"""

import io
import json
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Annotated, Any

import typer

import tensorkeep as tk
from tensorkeep.text import byte_size, counted, printable
from tensorkeep.tools.progress import progress_bar

app = typer.Typer(
    help="Open, check and convert checkpoints, with no ML framework installed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_WHERE = "A checkpoint: its prefix, any of its files, or its directory."


class Keys(StrEnum):
    names = "names"


class Ambiguous(StrEnum):
    refuse = "refuse"
    paths = "paths"


class Compression(StrEnum):
    zstd = "zstd"


@contextmanager
def _reporting() -> Iterator[None]:
    """Print our errors and warnings as messages, with no traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
        try:
            yield
        except tk.CheckpointError as error:
            print(f"error: {error}", file=sys.stderr)
            raise typer.Exit(1) from None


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
    path: Annotated[str, typer.Argument(help=_WHERE)],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """List the tensors of a checkpoint, without reading their values.

    Example: tensorkeep inspect run/model.ckpt-1000
    """
    from tensorkeep.graph_mapping.names import variable_names
    from tensorkeep.tools import listing

    with _reporting(), tk.open(path) as checkpoint:
        names: dict[str, str] = {}
        try:
            if checkpoint.graph is not None:
                names = variable_names(checkpoint.graph)
        finally:  # The index is worth seeing even if the graph's data is damaged or missing.
            found = listing.describe(checkpoint, names)
            print(json.dumps(found, indent=2) if as_json else "\n".join(listing.table(found)))


@app.command()
def convert(
    source: Annotated[str, typer.Argument(help=_WHERE)],
    target: Annotated[str, typer.Argument(help="Where to write the copy.")],
    format: Annotated[
        str | None, typer.Option(help="The format to write. By default TARGET's ending decides.")
    ] = None,
    keys: Annotated[
        Keys | None, typer.Option(help="Key tensors by variable name, and drop the object graph.")
    ] = None,
    ambiguous: Annotated[
        Ambiguous,
        typer.Option(help="Where tensors share a name: refuse, or give them their object paths."),
    ] = Ambiguous.refuse,
    compression: Annotated[Compression | None, typer.Option(help="Compress the data.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a checkpoint that is at TARGET.")
    ] = False,
) -> None:
    """Copy a checkpoint to another format or other keys, checking it on the way.

    Example: tensorkeep convert run/ckpt-1 out/model --keys names
    """
    choices: dict[str, Any] = {"keys": keys, "ambiguous": ambiguous, "compression": compression}
    with _reporting(), progress_bar("Converting") as progress:
        report = tk.convert(
            source, target, format=format, overwrite=overwrite, progress=progress, **choices
        )
    amount = _amount(report.tensor_count, report.nbytes)
    print(printable(f"Wrote {amount} from {report.source} to {report.target} ({report.format})."))


@app.command()
def verify(path: Annotated[str, typer.Argument(help=_WHERE)]) -> None:
    """Read a whole checkpoint and check every checksum.

    Example: tensorkeep verify out/model
    """
    with _reporting(), progress_bar("Verifying") as progress:
        report = tk.verify(path, progress=progress)
    amount = _amount(report.tensor_count, report.nbytes)
    print(printable(f"OK: {report.path} ({report.format}) is whole: {amount}."))


def _amount(tensor_count: int, nbytes: int) -> str:
    return f"{counted(tensor_count, 'tensor')} ({byte_size(nbytes)})"


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A key must not fail to print because the terminal's encoding lacks one of its letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="tensorkeep")

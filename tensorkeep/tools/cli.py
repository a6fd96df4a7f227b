"""The commands.

Exit status: 0 for success, 1 for damage or a refusal, 2 for wrong usage. Results go to standard
output, progress and errors to standard error.
"""

import io
import json
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Annotated, Any

import typer

import tensorkeep as tk
from tensorkeep.text import printable, tensors_and_size
from tensorkeep.tools.progress import progress_bar

app = typer.Typer(
    help="Open, check and convert checkpoints, with no ML framework installed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

_WHERE = "A checkpoint's path or URL: its file, its prefix or its directory."
_Options = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=VALUE", help="An fsspec option for URLs. Repeatable."),
]


class Keys(StrEnum):
    names = "names"
    objects = "objects"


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


def _storage(options: list[str] | None) -> dict[str, Any] | None:
    """Values are text, except for true, false and JSON objects: a key may well be all digits."""
    if not options:
        return None
    parsed: dict[str, Any] = {}
    for key, equals, value in (option.partition("=") for option in options):
        try:
            if not key or not equals:
                raise ValueError
            is_json = value.startswith("{") or value.lower() in ("true", "false")
            parsed[key] = (
                json.loads(value if value[:1] == "{" else value.lower()) if is_json else value
            )
        except ValueError:
            raise typer.BadParameter("write a storage option as KEY=VALUE") from None
    return parsed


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
    storage_option: _Options = None,
) -> None:
    """List the tensors of a checkpoint, without reading their values.

    Example: tensorkeep inspect run/model.ckpt-1000
    """
    from tensorkeep.graph_mapping.names import variable_names
    from tensorkeep.tools import listing

    with _reporting(), tk.open(path, storage_options=_storage(storage_option)) as checkpoint:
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
        Keys | None,
        typer.Option(help="Key by variable name and drop the graph, or build a graph from names."),
    ] = None,
    like: Annotated[
        str | None, typer.Option(metavar="TEMPLATE", help="Write this checkpoint's keys and graph.")
    ] = None,
    partial: Annotated[
        bool, typer.Option("--partial", help="Let a key with no source keep the template's value.")
    ] = False,
    save_counter: Annotated[
        bool, typer.Option("--save-counter", help="Add the counter that Checkpoint.restore wants.")
    ] = False,
    use_ema: Annotated[
        bool, typer.Option("--use-ema", help="Put moving averages in their variables' places.")
    ] = False,
    strip_optimizer: Annotated[
        bool, typer.Option("--strip-optimizer", help="Leave out the optimizer's state.")
    ] = False,
    include: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Keep only this. Repeatable.")
    ] = None,
    exclude: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="Leave this out. Repeatable.")
    ] = None,
    rules: Annotated[
        str | None, typer.Option(metavar="FILE", help="Apply the rules of a TOML file.")
    ] = None,
    rename: Annotated[
        list[str] | None, typer.Option(metavar="OLD=NEW", help="Rename by pattern. Repeatable.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="Cast every floating-point tensor.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the plan, and write nothing.")
    ] = False,
    ambiguous: Annotated[
        Ambiguous,
        typer.Option(help="Where tensors share a name: refuse, or give them their object paths."),
    ] = Ambiguous.refuse,
    compression: Annotated[Compression | None, typer.Option(help="Compress the data.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a checkpoint that is at TARGET.")
    ] = False,
    max_shard_size: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Cut safetensors into shards, as in 5GB.")
    ] = None,
    storage_option: _Options = None,
    target_storage_option: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="The same for TARGET alone, where it differs."),
    ] = None,
) -> None:
    """Copy a checkpoint to another format or other keys, checking it on the way.

    A pattern is a key, a scope or a variable name, in which * stands for any text; or re: and a
    regular expression. The options from --use-ema to --dtype apply in the order listed.

    Example: tensorkeep convert run/ckpt-1 out/model.ckpt --keys names --strip-optimizer
    """
    from tensorkeep.tools import listing

    if not all("=" in each for each in rename or ()):
        raise typer.BadParameter("write it as OLD=NEW", param_hint="--rename")
    choices: dict[str, Any] = {"keys": keys, "ambiguous": ambiguous, "compression": compression}
    with _reporting(), progress_bar("Converting") as progress:
        chosen: list[tk.Rule] = [
            *([tk.UseEma(place="--use-ema")] if use_ema else ()),
            *([tk.StripOptimizer(place="--strip-optimizer")] if strip_optimizer else ()),
            *([tk.Select(include, place="--include")] if include else ()),
            *([tk.Drop(exclude, place="--exclude")] if exclude else ()),
            *(() if rules is None else tk.load_rules(rules)),
            *(tk.Rename(*each.rsplit("=", 1), place=f"--rename {each}") for each in rename or ()),
            *(() if dtype is None else [tk.Cast(dtype, place="--dtype")]),
        ]
        report = tk.convert(
            source,
            target,
            format=format,
            like=like,
            rules=chosen,
            partial=partial,
            save_counter=save_counter,
            overwrite=overwrite,
            dry_run=dry_run,
            progress=progress,
            max_shard_size=max_shard_size,
            storage_options=_storage(storage_option),
            target_storage_options=_storage(target_storage_option),
            **choices,
        )
    print("\n".join(listing.conversion(report, dry_run=dry_run)))


@app.command()
def verify(
    path: Annotated[str, typer.Argument(help=_WHERE)], storage_option: _Options = None
) -> None:
    """Read a whole checkpoint and check every checksum.

    Example: tensorkeep verify out/model
    """
    with _reporting(), progress_bar("Verifying") as progress:
        report = tk.verify(path, progress=progress, storage_options=_storage(storage_option))
    amount = tensors_and_size(report.tensor_count, report.nbytes)
    verdict = "is whole" if report.checksummed else "can be read"
    print(printable(f"OK: {report.path} ({report.format}) {verdict}: {amount}."))
    if not report.checksummed:
        print("It has no checksums for its values, so damage to them cannot be ruled out.")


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

"""The commands that convert and map."""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict
from enum import StrEnum
from typing import Annotated, Any

import typer

import tensorkeep as tk
from tensorkeep.text import counted, printable, quoted, tensors_and_size
from tensorkeep.tools.common import WHERE, StorageOption, reporting, storage_options
from tensorkeep.tools.progress import progress_bar


class Keys(StrEnum):
    names = "names"
    objects = "objects"


class Ambiguous(StrEnum):
    refuse = "refuse"
    paths = "paths"


class Compression(StrEnum):
    zstd = "zstd"


def convert(
    source: Annotated[str, typer.Argument(help=WHERE)],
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
    skip_damaged: Annotated[
        bool, typer.Option("--skip-damaged", help="Leave out damaged tensors, and list them.")
    ] = False,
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
    storage_option: StorageOption = None,
    target_storage_option: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="The same for TARGET alone, where it differs."),
    ] = None,
    scheduler: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Let this Dask scheduler's workers do the copying."),
    ] = None,
) -> None:
    """Copy a checkpoint to another format or other keys, checking it on the way.

    A pattern is a key, a scope or a variable name, in which * stands for any text; or re: and a
    regular expression. The options from --use-ema to --dtype apply in the order listed.

    Example: tensorkeep convert run/ckpt-1 out/model.ckpt --keys names --strip-optimizer
    """
    if not all("=" in each for each in rename or ()):
        raise typer.BadParameter("write it as OLD=NEW", param_hint="--rename")
    choices: dict[str, Any] = {"keys": keys, "ambiguous": ambiguous, "compression": compression}
    with reporting(), progress_bar("Converting") as progress:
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
            skip_damaged=skip_damaged,
            progress=progress,
            max_shard_size=max_shard_size,
            storage_options=storage_options(storage_option),
            target_storage_options=storage_options(target_storage_option),
            scheduler=scheduler,
            **choices,
        )
    print("\n".join(_lines(report, dry_run=dry_run)))


def _lines(report: "tk.ConvertReport", *, dry_run: bool) -> Iterator[str]:
    if dry_run:
        for key, how in report.plan.items():
            info = report.tensors[key]
            yield printable(f"{key}  {info.dtype} {list(info.shape)}  <-  {how}")
    for key, reason in report.kept.items():
        yield printable(f"Kept the template's value of {key!r}: {reason}.")
    for key, problem in report.skipped.items():
        yield printable(f"Left out {key!r}, which is damaged: {problem}.")
    yield from (printable(f"Warning: {text}") for text in report.warnings)
    if report.unused:
        unused = quoted(report.unused, len(report.unused) if dry_run else 8)
        yield printable(f"Left out {counted(len(report.unused), 'key')} of the source: {unused}.")
    amount = tensors_and_size(report.tensor_count, report.nbytes)
    verb = "Would write" if dry_run else "Wrote"
    yield printable(f"{verb} {amount} from {report.source} to {report.target} ({report.format}).")


def map_keys(
    source: Annotated[str, typer.Argument(help=WHERE)],
    like: Annotated[
        str, typer.Option(metavar="TEMPLATE", help="A checkpoint of the new model, untrained.")
    ],
    rules: Annotated[
        str | None, typer.Option(metavar="FILE", help="Apply the rules of a TOML file first.")
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="RULES", help="Write the mapping as a rules file to edit.")
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a file at RULES.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    storage_option: StorageOption = None,
) -> None:
    """Show where each key of a template would get its value, and why. Exits with 1 if any is open.

    Example: tensorkeep map old/model.ckpt --like untrained.weights.h5 --out rules.toml
    """
    from tensorkeep.saver.rule_sources import write_rules

    with reporting():
        options = storage_options(storage_option)
        report = tk.infer_mapping(source, like, rules=rules, storage_options=options)
        if out is not None:
            write_rules(out, report.to_toml(), overwrite=overwrite)
    print(json.dumps(asdict(report), indent=2) if as_json else report)
    raise typer.Exit(1 if report.open else 0)


COMMANDS: dict[str, Callable[..., None]] = {"convert": convert, "map": map_keys}

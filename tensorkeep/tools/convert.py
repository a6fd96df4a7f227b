"""`tensorkeep convert`: copy a checkpoint to another format or other keys."""

from collections.abc import Iterator, Sequence
from typing import Any

import click

import tensorkeep as tk
from tensorkeep.saver.progress import progress_bar
from tensorkeep.text import counted, printable, quoted, tensors_and_size
from tensorkeep.tools import options
from tensorkeep.tools.terminal import print_lines


@click.command("convert")
@click.argument("source")
@click.argument("target")
@options.format
@click.option(
    "--keys",
    type=click.Choice(["names", "objects"]),
    help="Key by variable name and drop the graph, or build a graph from names.",
)
@click.option("--like", metavar="TEMPLATE", help="Write this checkpoint's keys and graph.")
@click.option("--partial", is_flag=True, help="Let a key with no source keep the template's value.")
@click.option("--save-counter", is_flag=True, help="Add the counter that Checkpoint.restore wants.")
@click.option("--use-ema", is_flag=True, help="Put moving averages in their variables' places.")
@click.option("--strip-optimizer", is_flag=True, help="Leave out the optimizer's state.")
@click.option(
    "--merge-lora", multiple=True, metavar="ADAPTER", help="Add this peft adapter to the weights."
)
@click.option("--include", multiple=True, metavar="PATTERN", help="Keep only this. Repeatable.")
@click.option("--exclude", multiple=True, metavar="PATTERN", help="Leave this out. Repeatable.")
@click.option("--rules", metavar="FILE", help="Apply the rules of a TOML file.")
@click.option("--rename", multiple=True, metavar="OLD=NEW", help="Rename by pattern. Repeatable.")
@click.option("--dtype", help="Cast every float but counters and settings, and dequantize.")
@click.option("--skip-damaged", is_flag=True, help="Leave out damaged tensors, and list them.")
@click.option("--dry-run", is_flag=True, help="Print the plan, and write nothing.")
@click.option(
    "--ambiguous",
    type=click.Choice(["refuse", "paths"]),
    default="refuse",
    show_default=True,
    help="Where tensors share a name: refuse, or give them their object paths.",
)
@options.compression
@options.overwrite
@options.max_shard_size
@options.storage
@options.target_storage
@click.option(
    "--scheduler", metavar="ADDRESS", help="Let this Dask scheduler's workers do the copying."
)
def command(
    source: str,
    target: str,
    use_ema: bool,
    strip_optimizer: bool,
    merge_lora: Sequence[str],
    include: Sequence[str],
    exclude: Sequence[str],
    rules: str | None,
    rename: Sequence[str],
    dtype: str | None,
    dry_run: bool,
    **arguments: Any,
) -> None:
    """Copy a checkpoint to another format or other keys, checking it on the way.

    SOURCE is its file, prefix, directory or URL.

    A pattern is a key, a scope or a variable name, in which * stands for any text; or re: and a
    regular expression. The options from --use-ema to --dtype apply in the order listed.

    \b
    Example: tensorkeep convert run/ckpt-1 model.safetensors --keys names
             tensorkeep convert old.h5 new.weights.h5 --like blank.weights.h5
    """
    if not all("=" in each for each in rename):
        raise click.BadParameter("write it as OLD=NEW", param_hint="--rename")
    with progress_bar("Converting") as progress:
        chosen: list[tk.Rule] = [
            *([tk.UseEma(place="--use-ema")] if use_ema else ()),
            *([tk.StripOptimizer(place="--strip-optimizer")] if strip_optimizer else ()),
            *(tk.MergeLora(each, place=f"--merge-lora {each}") for each in merge_lora),
            *([tk.Select(include, place="--include")] if include else ()),
            *([tk.Drop(exclude, place="--exclude")] if exclude else ()),
            *(() if rules is None else tk.load_rules(rules)),
            *(tk.Rename(*each.rsplit("=", 1), place=f"--rename {each}") for each in rename),
            *(() if dtype is None else [tk.Cast(dtype, place="--dtype")]),
        ]
        report = tk.convert(
            source, target, rules=chosen, dry_run=dry_run, progress=progress, **arguments
        )
    print_lines(map(printable, _lines(report, dry_run=dry_run)))


def _lines(report: "tk.ConvertReport", *, dry_run: bool) -> Iterator[str]:
    if dry_run:
        for key, how in report.plan.items():
            info = report.tensors[key]
            yield f"{key}  {info.dtype} {list(info.shape)}  <-  {how}"
    for key, reason in report.kept.items():
        yield f"Kept the template's value of {key!r}: {reason}."
    for key, problem in report.skipped.items():
        yield f"Left out {key!r}, which is damaged: {problem}."
    yield from (f"Warning: {text}" for text in report.warnings)
    if report.unused:
        unused = quoted(report.unused, len(report.unused) if dry_run else 8)
        yield f"Left out {counted(len(report.unused), 'key')} of the source: {unused}."
    amount = tensors_and_size(report.tensor_count, report.nbytes)
    verb = "Would write" if dry_run else "Wrote"
    yield f"{verb} {amount} from {report.source} to {report.target} ({report.format})."

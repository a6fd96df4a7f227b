"""`tensorkeep map`: show how a checkpoint's keys map onto a template's."""

import sys
from dataclasses import asdict

import click

import tensorkeep as tk
from tensorkeep.tools import options
from tensorkeep.tools.terminal import print_json, print_wrapped


@click.command("map")
@click.argument("source")
@click.option(
    "--like", required=True, metavar="TEMPLATE", help="A checkpoint of the new model, untrained."
)
@click.option("--rules", metavar="FILE", help="Apply the rules of a TOML file first.")
@click.option("--out", metavar="RULES", help="Write the mapping as a rules file to edit.")
@click.option("--overwrite", is_flag=True, help="Replace a file at RULES.")
@options.html
@options.as_json
@options.storage
def command(
    source: str,
    like: str,
    rules: str | None,
    out: str | None,
    overwrite: bool,
    html: str | None,
    as_json: bool,
    storage_options: options.Storage,
) -> None:
    """Show where each key of a template would get its value, and why. Exits with 1 if any is open.

    Example: tensorkeep map old.ckpt --like blank.weights.h5 --out rules.toml
    """
    from tensorkeep.saver.load_rules import write_rules
    from tensorkeep.saver.mapping import map_files

    mapped = map_files(source, like, rules, storage_options)
    report = mapped.report
    if out is not None:
        write_rules(out, report.to_toml(), overwrite=overwrite)
    if html is not None:
        from tensorkeep.saver.analysis.page.comparison import map_page

        sides = (tk.inspect(each, storage_options=storage_options) for each in (source, like))
        options.write_page(html, map_page(mapped, *sides), storage_options)
    if as_json:
        print_json({name: x for name, x in asdict(report).items() if not name.startswith("_")})
    elif html is not None:
        print_wrapped(f"Wrote {html}. {str(report).splitlines()[-1]}")
    else:
        print(report)
    sys.exit(1 if report.open else 0)

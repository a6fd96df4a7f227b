"""The options that several commands take.

Each is named for the keyword argument of the library that it sets, so a command can pass it on.
"""

import json
from collections.abc import Sequence
from typing import Any

import click

Storage = dict[str, Any] | None

_ROLES = ["weights", "optimizer", "averages", "tied", "other"]


def _parse_storage(_: click.Context, __: click.Parameter, options: Sequence[str]) -> Storage:
    """Parse KEY=VALUE pairs into fsspec options.

    Values stay text, except for true, false and JSON objects: an access key may be all digits.
    """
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
            raise click.BadParameter("write it as KEY=VALUE") from None
    return parsed or None


_PAIRS: dict[str, Any] = {"multiple": True, "metavar": "KEY=VALUE", "callback": _parse_storage}
storage = click.option(
    "--storage-option", "storage_options", help="An fsspec option for URLs. Repeatable.", **_PAIRS
)
target_storage = click.option(
    "--target-storage-option",
    "target_storage_options",
    help="The same for TARGET alone, where it differs.",
    **_PAIRS,
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
format = click.option("--format", help="The format to write. By default TARGET's ending decides.")
overwrite = click.option(
    "--overwrite", is_flag=True, help="Replace a checkpoint that is at TARGET."
)
compression = click.option(
    "--compression", type=click.Choice(["zstd", "blosc"]), help="Compress the data."
)
max_shard_size = click.option(
    "--max-shard-size", metavar="SIZE", help="Cut safetensors into shards, as in 5GB."
)
include = click.option(
    "--include",
    multiple=True,
    metavar="PATTERN",
    help="Only this key, scope or name; * is any text. Repeatable.",
)
exclude = click.option(
    "--exclude", multiple=True, metavar="PATTERN", help="Leave this out. Repeatable."
)
role = click.option(
    "--role",
    type=click.Choice(_ROLES),
    multiple=True,
    metavar="ROLE",
    help=f"Only these: {', '.join(_ROLES)}. Repeatable.",
)

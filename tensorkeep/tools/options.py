"""The options that several commands take.

Each is named for the keyword argument of the library that it sets, so a command can pass it on.
"""

import json
import os
from collections.abc import Sequence
from typing import Any

import click

import tensorkeep as tk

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


def _check_page(_: click.Context, __: click.Parameter, file: str | None) -> str | None:
    """Refuse to replace anything but a page, lest swapped arguments overwrite a checkpoint."""
    if file is None:
        return None
    if os.path.isdir(file) or not os.path.basename(file):
        raise click.BadParameter("give a file's name, such as page.html")
    if os.path.lexists(file) and not file.lower().endswith((".html", ".htm")):
        raise tk.CheckpointExistsError(
            f"{file} is there already, and only an .html file is replaced. Choose another name.",
            path=file,
        )
    return file


def write_page(file: str, page: str, given: Storage) -> None:
    """Write the page that --html asked for, to a path or a URL."""
    from tensorkeep.formats.storage import storage_for

    storage, path = storage_for(file, given if "://" in file else None)
    storage.make_directories(os.path.dirname(path))
    storage.replace_file(path, page.encode())


html = click.option(
    "--html", metavar="FILE", callback=_check_page, help="Write a self-contained page."
)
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

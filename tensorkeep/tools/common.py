"""What the commands share."""

import json
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

import tensorkeep as tk

WHERE = "A checkpoint's path or URL: its file, its prefix or its directory."
StorageOption = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=VALUE", help="An fsspec option for URLs. Repeatable."),
]


@contextmanager
def reporting() -> Iterator[None]:
    """Print our errors and warnings as messages, with no traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
        try:
            yield
        except tk.CheckpointError as error:
            print(f"error: {error}", file=sys.stderr)
            raise typer.Exit(1) from None


def storage_options(options: list[str] | None) -> dict[str, Any] | None:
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

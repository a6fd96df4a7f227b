"""`tensorkeep config`: print a session's settings, or write them as a ConfigProto."""

import os
import textwrap
import tomllib
from collections.abc import Sequence
from typing import Any

import click

import tensorkeep as tk
from tensorkeep.text import printable


@click.command("config")
@click.argument("file", required=False)
@click.option(
    "--set", "changes", multiple=True, metavar="NAME=VALUE", help="Change a setting. Repeatable."
)
@click.option(
    "--format",
    type=click.Choice(["toml", "text", "hex", "java", "binary"]),
    help="toml lists every setting. The others are the ConfigProto itself.",
)
@click.option("--out", metavar="FILE", help="Write here: binary, unless it ends .toml or .pbtxt.")
@click.option("--overwrite", is_flag=True, help="Replace the --out file.")
def command(
    file: str | None, changes: Sequence[str], format: Any, out: str | None, overwrite: bool
) -> None:
    """Print a session's settings with their defaults, or make TensorFlow's ConfigProto of them.

    FILE has settings in TOML or JSON, or is a text or binary ConfigProto.

    Example: tensorkeep config --set device_count.GPU=0 --format java
    """
    from tensorkeep.runtime.config import config_files, session_config, toml_writer

    chosen = format or ("toml" if out is None else config_files.form_of(out) or "binary")
    if chosen == "json":
        raise click.BadParameter("JSON is only read. Use .toml, .pbtxt or .pb", param_hint="--out")
    if chosen == "binary" and out is None:
        raise click.BadParameter("binary needs --out FILE", param_hint="--format")
    settings = [_setting(each) for each in changes]
    found = tk.SessionConfig() if file is None else tk.SessionConfig.from_file(file)
    for each in settings:
        found = session_config.updated(found, each)
    data = found.to_bytes()
    text = {
        "toml": "\n".join(toml_writer.as_toml(found)),
        "text": found.to_text().rstrip("\n"),
        "java": _java(data),
    }.get(chosen, data.hex())
    if out is None:
        print(text)
    else:
        _write(out, data if chosen == "binary" else f"{text}\n".encode(), overwrite)
        print(printable(f"Wrote {out} ({chosen})."))


def _setting(text: str) -> dict[str, Any]:
    """Parse the NAME=VALUE of --set into a nested dict."""
    name, equals, value = (part.strip() for part in text.partition("="))
    if not name or not equals:
        raise click.BadParameter("write it as NAME=VALUE", param_hint="--set")
    if name.endswith("visible_device_list"):  # It is text, although it may look like a number.
        found: Any = value.strip("'\"")
    else:
        try:
            spelt = value.lower() if value in ("True", "False") else value
            found = tomllib.loads(f"value = {spelt}")["value"]
        except (ValueError, RecursionError):
            found = value
    for part in reversed(name.split(".")[1:]):
        found = {part: found}
    return {name.partition(".")[0]: found}


def _java(data: bytes) -> str:
    """Return a Java array literal. Its bytes are signed: a value above 127 does not compile."""
    numbers = ", ".join(str(byte - 256 * (byte > 127)) for byte in data)
    return textwrap.fill(f"byte[] config = {{{numbers}}};", 100, subsequent_indent="    ")


def _write(path: str, data: bytes, overwrite: bool) -> None:
    if os.path.lexists(path) and not overwrite:
        raise tk.CheckpointExistsError(f"{path} exists. Replace it with --overwrite.", path=path)
    try:
        with open(path, "wb") as file:
            file.write(data)
    except OSError as error:
        message = f"{path}: could not write: {error.strerror}. Check the path."
        raise tk.StorageError(message, path=path, errno=error.errno) from error

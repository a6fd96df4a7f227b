"""The commands that configure sessions and start tasks."""

import os
import textwrap
import tomllib
from collections.abc import Sequence
from typing import Any

import click

import tensorkeep as tk
from tensorkeep.text import printable
from tensorkeep.tools.reporting import reporting


@click.command()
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
def config(
    file: str | None, changes: Sequence[str], format: Any, out: str | None, overwrite: bool
) -> None:
    """Print a session's settings with their defaults, or make TensorFlow's ConfigProto of them.

    FILE has settings in TOML or JSON, or is a text or binary ConfigProto.

    Example: tensorkeep config --set device_count.GPU=0 --format java
    """
    from tensorkeep.runtime.config import config_files

    chosen = format or ("toml" if out is None else config_files.form_of(out) or "binary")
    if chosen == "json":
        raise click.BadParameter("JSON is only read. Use .toml, .pbtxt or .pb", param_hint="--out")
    if chosen == "binary" and out is None:
        raise click.BadParameter("binary needs --out FILE", param_hint="--format")
    settings = [_setting(each) for each in changes]
    with reporting():
        found = tk.SessionConfig() if file is None else tk.SessionConfig.from_file(file)
        for each in settings:
            found = config_files.updated(found, each)
        data = found.to_bytes()
        text = {
            "toml": "\n".join(config_files.as_toml(found)),
            "text": found.to_text().rstrip("\n"),
            "java": _java(data),
        }.get(chosen, data.hex())
        if out is None:
            print(text)
        else:
            _write(out, data if chosen == "binary" else f"{text}\n".encode(), overwrite)
            print(printable(f"Wrote {out} ({chosen})."))


def _setting(text: str) -> dict[str, Any]:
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
    """Java's bytes are signed, so a literal above 127 does not compile."""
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


@click.command()
@click.argument("config", required=False)
@click.option("--job", help="Its job. By default, TF_CONFIG's.")
@click.option("--index", type=int, help="Its index in the job. By default, TF_CONFIG's.")
@click.option("--host", help="Where to listen. Needed for any address but loopback.")
@click.option(
    "--scheduler", metavar="ADDRESS", help="Join this Dask scheduler, not the first task's."
)
@click.option(
    "--memory-limit", type=float, metavar="MB", help="What a session's variables may take here."
)
def task(
    config: str | None,
    job: str | None,
    index: int | None,
    host: str | None,
    scheduler: str | None,
    memory_limit: float | None,
) -> None:
    """Run one task of a cluster, a Dask worker at its address, until it is interrupted.

    CONFIG is a file of a session's settings, with a cluster_def. Without it, TF_CONFIG is read.

    The task runs any code that it is sent. For TLS, use Dask's distributed.comm.tls settings.

    Example: tensorkeep task cluster.toml --job ps --index 0
    """
    from tensorkeep.runtime.cluster.tasks import serve_task

    with reporting():
        if config is None:
            cluster: tk.ClusterConfig | None = tk.ClusterConfig.from_tf_config()
        else:
            cluster = tk.SessionConfig.from_file(config).cluster_def
        if cluster is None or not cluster.jobs:
            raise click.BadParameter("give a file that has a cluster_def, or set TF_CONFIG")
        own_job, own_index = cluster.task or (None, None)
        job, index = job or own_job, own_index if index is None else index
        if job is None or index is None:
            raise click.BadParameter("say which task this is, with --job and --index")
        serve_task(
            cluster,
            job,
            index,
            host=host,
            scheduler=scheduler,
            memory_limit=memory_limit,
            tell=lambda text: print(printable(text), flush=True),
        )


COMMANDS = [config, task]

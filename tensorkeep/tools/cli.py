"""The entry point of the command line. It finds the command, and reports errors and signals.

Exit status: 0 for success, 1 for a difference, damage or a refusal, 2 for wrong usage, and 128
plus the signal's number for an interruption. Results go to standard output, progress and errors to
standard error.
"""

import importlib
import io
import os
import signal
import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import click

import tensorkeep as tk

#: Each is the function `command` in the module of that name.
_COMMANDS = (
    "inspect",
    "verify",
    "diff",
    "average",
    "convert",
    "map",
    "list",
    "prune",
    "config",
    "task",
)
#: For this long after a signal, another is ignored: it would cut the cleanup short.
_CLEANUP_SECONDS = 5


class _Commands(Mapping[str, click.Command]):
    """The commands by name. Each is imported when it is looked up, to keep start-up short."""

    def __getitem__(self, name: str) -> click.Command:
        if name not in _COMMANDS:
            raise KeyError(name)
        found: click.Command = importlib.import_module(f"tensorkeep.tools.{name}").command
        return found

    def __iter__(self) -> Iterator[str]:
        return iter(_COMMANDS)

    def __len__(self) -> int:
        return len(_COMMANDS)


class _ReportingGroup(click.Group):
    """Turns the errors and warnings of every command into messages and an exit status.

    No warning is shown twice. The context's `obj` is the set of those that have been shown.
    """

    def invoke(self, context: click.Context) -> Any:
        shown = context.obj = set[str]()

        def show(message: object, *_: object, **__: object) -> None:
            if str(message) not in shown:
                shown.add(str(message))
                print(f"warning: {message}", file=sys.stderr)

        with warnings.catch_warnings():
            warnings.showwarning = show
            try:
                return super().invoke(context)
            except tk.CheckpointError as error:
                print(f"error: {error}", file=sys.stderr)
                sys.exit(1)
            except KeyboardInterrupt:  # Click would make that a failure like any other.
                sys.exit(130)


def _show_completion(context: click.Context, _: click.Parameter, shell: str | None) -> None:
    if shell is None or context.resilient_parsing:
        return
    from click.shell_completion import get_completion_class

    shell = shell or os.path.basename(os.environ.get("SHELL", ""))
    if (completion := get_completion_class(shell)) is None:
        raise click.BadParameter("name the shell: bash, zsh or fish")
    print(completion(app, {}, "tensorkeep", "_TENSORKEEP_COMPLETE").source())
    context.exit()


@click.group(
    cls=_ReportingGroup,
    commands=_Commands(),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(tk.__version__, message="tensorkeep %(version)s")
@click.option(
    "--show-completion",
    metavar="[SHELL]",
    is_flag=False,
    flag_value="",
    expose_value=False,
    callback=_show_completion,
    help="Print a script that sets up completion in bash, zsh or fish.",
)
def app() -> None:
    """Open, check and convert checkpoints, with no ML framework installed.

    Example: tensorkeep inspect run/model.ckpt-1000
    """


class _SignalHandler:
    """Turns SIGINT and SIGTERM into KeyboardInterrupt, so that a writer deletes its files."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._ignore_until = 0.0

    def install(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._stop)

    def _stop(self, number: int, frame: object) -> None:
        if time.monotonic() >= self._ignore_until:
            self.signal, self._ignore_until = number, time.monotonic() + _CLEANUP_SECONDS
            raise KeyboardInterrupt


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A key must not fail to print because the terminal's encoding lacks one of its letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = _SignalHandler()
    handler.install()
    try:
        _run()
    except BaseException as error:  # An interrupted import or library may raise anything.
        if handler.signal is None or (isinstance(error, SystemExit) and not error.code):
            raise
        print("Interrupted.", file=sys.stderr)
        sys.exit(128 + handler.signal)


def _run() -> None:
    try:
        try:
            app(prog_name="tensorkeep", windows_expand_args=False)
        finally:
            if sys.stdout is not None:
                sys.stdout.flush()
    except OSError as error:  # Ours have been reported by now, so this is the output itself.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python would flush again as it exits.
        sys.exit(1 if isinstance(error, BrokenPipeError) else f"error: could not print: {error}")

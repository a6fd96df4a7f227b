"""The commands.

Exit status: 0 for success, 1 for a difference, damage or a refusal, 2 for wrong usage, and 128
plus the signal's number for an interruption. Results go to standard output, progress and errors to
standard error.
"""

import io
import os
import signal
import sys
import time
from typing import Annotated

import typer

import tensorkeep as tk
from tensorkeep.tools import comparing, converting, inspecting, runs, sessions

#: For this long after a signal, another is ignored: it would cut the cleaning up short.
_CLEANING_SECONDS = 5

app = typer.Typer(
    help="Open, check and convert checkpoints, with no ML framework installed.\n\n"
    "Example: tensorkeep inspect run/model.ckpt-1000",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tensorkeep {tk.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    pass


for _module in (inspecting, comparing, converting, runs, sessions):
    for _name, _command in _module.COMMANDS.items():
        app.command(_name)(_command)


class _Stopper:
    """Turns Ctrl-C and `kill` into KeyboardInterrupt, so that a writer takes back what it wrote."""

    def __init__(self) -> None:
        self.signal: int | None = None
        self._deaf_until = 0.0
        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, self._stop)

    def _stop(self, number: int, frame: object) -> None:
        if time.monotonic() >= self._deaf_until:
            self.signal, self._deaf_until = number, time.monotonic() + _CLEANING_SECONDS
            raise KeyboardInterrupt


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A key must not fail to print because the terminal's encoding lacks one of its letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    stopper = _Stopper()
    try:
        _run()
    except BaseException as error:  # An interrupted import or library may raise anything.
        if stopper.signal is None or (isinstance(error, SystemExit) and not error.code):
            raise
        print("Interrupted.", file=sys.stderr)
        sys.exit(128 + stopper.signal)


def _run() -> None:
    try:
        try:
            app(prog_name="tensorkeep")
        finally:
            if sys.stdout is not None:
                sys.stdout.flush()
    except OSError as error:  # Ours have been reported by now, so this is the output itself.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python would flush again as it exits.
        sys.exit(1 if isinstance(error, BrokenPipeError) else f"error: could not print: {error}")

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

import click

import tensorkeep as tk
from tensorkeep.tools import comparing, converting, inspecting, runs, sessions, verifying

#: For this long after a signal, another is ignored: it would cut the cleaning up short.
_CLEANING_SECONDS = 5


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
    commands=[
        command
        for module in (inspecting, verifying, comparing, converting, runs, sessions)
        for command in module.COMMANDS
    ],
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
            app(prog_name="tensorkeep", windows_expand_args=False)
        finally:
            if sys.stdout is not None:
                sys.stdout.flush()
    except OSError as error:  # Ours have been reported by now, so this is the output itself.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python would flush again as it exits.
        sys.exit(1 if isinstance(error, BrokenPipeError) else f"error: could not print: {error}")

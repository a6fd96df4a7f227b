"""Run the command line: within this process, which is quick, or as a process of its own."""

import contextlib
import os
import subprocess
import sys

from click.testing import CliRunner

from tensorkeep.tools.cli import app
from tests.support import ROOT, run_python


def cli(*arguments, status=0):
    result = CliRunner().invoke(
        app, list(map(str, arguments)), catch_exceptions=False, env={"COLUMNS": "80"}
    )
    assert result.exit_code == status, result.output
    return result


def process(*arguments, status=0, **options):
    result = run_python("-m", "tensorkeep", *arguments, **options)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result


def on_terminal(*arguments, **variables):
    """Return what an 80-column terminal is sent as standard output."""
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "tensorkeep", *map(str, arguments)]
    environment = {**os.environ, "TERM": "xterm", "COLUMNS": "80", "NO_COLOR": ""}
    environment |= {"PYTHONPATH": str(ROOT), "PYTHONUTF8": "1", **variables}
    shown = b""
    with subprocess.Popen(command, stdout=theirs, env=environment), contextlib.suppress(OSError):
        os.close(theirs)
        while data := os.read(ours, 4096):
            shown += data
    os.close(ours)
    return shown.decode().replace("\r\n", "\n")

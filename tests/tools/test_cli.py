import contextlib
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.tools.cli import app
from tests.support import AT, ROOT, case, flip_bit, run_python, snapshot
from tests.tools.commands import cli, process

OBJECTS = case("pair-mlp-objects")


def test_inspect_shows_keys_names_dtypes_shapes_sizes_and_totals():
    lines = [" ".join(line.split()) for line in cli("inspect", OBJECTS.folder).stdout.splitlines()]
    assert f"model/layer_with_weights-0/kernel{AT} hidden1/kernel float32 [6, 6] 144 B" in lines
    assert lines[-1].startswith("Total: 23 tensors")


def test_inspect_as_json():
    listing = json.loads(cli("inspect", OBJECTS.path, "--json").stdout)
    assert (listing["format"], listing["totals"]["tensors"]) == ("tf-bundle", 23)
    assert listing["tensors"][f"step{AT}"] == {
        "name": "global_step",
        "dtype": "int64",
        "shape": [],
        "bytes": 8,
        "role": "other",
        "object_path": "step",
    }


def test_keys_stay_text_in_any_terminal(tmp_path):
    tk.save(tmp_path, {"\x1b[2J[red]é\n\udcff": np.ones(1)})
    output = process("inspect", tmp_path, env={"PYTHONIOENCODING": "ascii"}).stdout
    assert r"\x1b[2J[red]\xe9\n\udcff" in output


def test_inspect_lists_the_index_even_without_the_data(tmp_path):
    source = OBJECTS.copied_to(tmp_path / "source")
    for file in source.folder.glob("*.data-*"):
        file.unlink()
    result = cli("inspect", source.path, status=1)
    assert f"step{AT}" in result.stdout
    assert "data file is missing" in result.stderr


def test_convert_then_verify(tmp_path):
    target = tmp_path / "out" / "mlp"
    result = cli("convert", OBJECTS.path, target, "--keys", "names", "--compression", "zstd")
    assert ("22 tensors" in result.stdout, result.stderr) == (True, "")
    assert "hidden1/kernel" in tk.load(target)
    assert "--overwrite" in cli("convert", OBJECTS.path, target, status=1).stderr
    cli("convert", OBJECTS.path, target, "--overwrite")
    assert cli("verify", target).stdout.startswith("OK")
    flip_bit(next(target.rglob("c.0")), 1000)
    result = cli("verify", target, status=1)
    assert (result.stdout, "c.0" in result.stderr) == ("", True)


def test_refusals_exit_with_1_and_wrong_usage_with_2(tmp_path):
    ambiguous = ("convert", case("tf2-tied-cycle-unnamed").path, tmp_path, "--keys", "names")
    assert "--ambiguous paths" in cli(*ambiguous, status=1).stderr
    cli(*ambiguous, "--ambiguous", "paths")
    cli("inspect", tmp_path / "absent", status=1)
    cli("convert", "a", "b", "--keys", "nonsense", status=2)
    assert tk.__version__ in cli("--version").stdout


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_progress_bar(tmp_path):
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "tensorkeep", "convert", OBJECTS.path, tmp_path]
    environment = {**os.environ, "TERM": "xterm", "PYTHONPATH": str(ROOT)}
    shown = b""
    with subprocess.Popen(command, stderr=theirs, env=environment), contextlib.suppress(OSError):
        os.close(theirs)
        while data := os.read(ours, 4096):
            shown += data
    os.close(ours)
    assert b"Converting" in shown
    assert b"100%" in shown


def test_shorthands_and_a_dry_run(tmp_path):
    target = tmp_path / "m.ckpt"
    options = [
        "--strip-optimizer",
        "--include",
        "hidden*",
        "--exclude",
        "*/bias",
        "--keys",
        "names",
    ]
    options += ["--rename", "hidden*/kernel=w*", "--dtype", "float16"]
    plan = cli("convert", OBJECTS.path, target, *options, "--dry-run").stdout
    assert f"w1  float16 [6, 6]  <-  float16('model/layer_with_weights-0/kernel{AT}')" in plan
    assert ("Left out 19 keys" in plan, os.listdir(tmp_path)) == (True, [])
    cli("convert", OBJECTS.path, target, *options)
    assert list(tk.load(target)) == ["save_counter", "w1", "w2"]
    assert "--overwrite" in cli("convert", OBJECTS.path, target, "--dry-run", status=1).stderr
    assert "--use-ema" in cli("convert", OBJECTS.path, "x", "--use-ema", status=1).stderr
    cli("convert", OBJECTS.path, "x", "--rename", "no-equals", status=2)


def test_what_a_template_keeps_is_reported(tmp_path):
    result = cli("convert", case("pair-mlp-names").path, tmp_path, "--like", OBJECTS.path)
    assert f"Kept the template's value of 'save_counter{AT}'" in result.stdout


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(("redirection", "status"), [("2>&-", 0), (">/dev/full", 1)])
def test_closed_and_full_streams(redirection, status):
    command = f'"{sys.executable}" -m tensorkeep verify "{OBJECTS.path}" {redirection}'
    result = subprocess.run(command, shell=True, capture_output=True, text=True, cwd=ROOT)
    assert (result.returncode, "Traceback" in result.stderr) == (status, False)


def test_every_command_has_an_example_and_a_place_in_the_manual():
    manual = (ROOT / "docs" / "cli.md").read_text("utf-8")
    for name in app.commands:
        text = cli(name, "--help").stdout
        assert "Example" in text
        assert f"tensorkeep {name}" in text.partition("Example")[2]
        assert max(map(len, text.splitlines())) <= 80
        assert f"`{name}`" in manual


def test_the_shell_can_complete_commands_and_options():
    def offers(line):
        asking = {"_TENSORKEEP_COMPLETE": "bash_complete", "COMP_WORDS": line}
        return process(env={**asking, "COMP_CWORD": str(line.count(" "))}).stdout.split()

    assert offers("tensorkeep av") == ["plain,average"]
    assert offers("tensorkeep inspect x --sta") == ["plain,--stats"]
    assert "_TENSORKEEP_COMPLETE=bash_complete" in cli("--show-completion", "bash").stdout
    assert "#compdef" in process("--show-completion", env={"SHELL": "/bin/zsh"}).stdout
    cli("--show-completion", "sh", status=2)


@pytest.mark.parametrize("name", ["pair-mlp-names", "pair-mlp-objects", "golden-v1"])
def test_a_listing_loads_nothing_heavy(name):
    command = ["-X", "importtime", "-m", "tensorkeep", "inspect", ROOT / "tests/data" / name]
    lines = run_python(*command, "--tree").stderr.splitlines()
    loaded = {line.split()[-1].partition(".")[0] for line in lines}
    assert ("numpy" in loaded) == ("objects" in name)  # The object graph is a tensor.
    assert not loaded & {"ml_dtypes", "tensorstore", "h5py", "fsspec", "rich"}


def test_a_reader_may_stop_early(tmp_path):
    tk.save(tmp_path, {f"{n:0100}": np.ones(1) for n in range(1500)})
    command = f'"{sys.executable}" -m tensorkeep inspect "{tmp_path}" | head -1'
    result = subprocess.run(command, shell=True, capture_output=True, text=True, cwd=ROOT)
    assert (result.stdout, result.stderr) == (f"{tmp_path} (native)\n", "")


#: The command line, which signals itself twice once some of the target has been written.
INTERRUPTING = """
import os, signal, sys
from tensorkeep.formats import Writer
from tensorkeep.tools.cli import main

def then_signal(method):
    def wrapped(*arguments):
        method(*arguments)
        os.kill(os.getpid(), number)
    return wrapped

def after_signal(method):
    return lambda self: (os.kill(os.getpid(), number), method(self))

number = int(sys.argv.pop(1))
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job begins without it.
Writer.write, Writer.abort = then_signal(Writer.write), after_signal(Writer.abort)
main()
"""


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize(
    ("number", "arguments"),
    [
        (signal.SIGINT, ["average", OBJECTS.path, OBJECTS.path, "--out", "old", "--overwrite"]),
        (signal.SIGINT, ["convert", OBJECTS.path, "new/m.safetensors"]),
        (signal.SIGTERM, ["convert", OBJECTS.path, "m.ckpt"]),
    ],
)
@pytest.mark.slow
def test_an_interruption_leaves_nothing_half_written(tmp_path, number, arguments):
    tk.save(tmp_path / "old", {"w": np.ones(1)})
    before = snapshot(tmp_path)
    result = run_python("-c", INTERRUPTING, int(number), *arguments, cwd=tmp_path)
    assert (result.returncode, result.stderr.strip()) == (128 + number, "Interrupted.")
    assert snapshot(tmp_path) == before

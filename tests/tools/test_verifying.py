"""`verify` says what it left out, `--all` leaves nothing out, and the advice of both works."""

import json
import re
import shlex
import shutil
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats.discovery import ledger
from tests.saver.analysis.test_verify import TENSORS, spoil
from tests.saver.training.test_resumer import train
from tests.support import AT, RUN_FILES, assert_same, case, flip_bit
from tests.tools.commands import cli

NAMES = ["m", "m.ckpt", "m.safetensors", "m.npz", "m.h5"]
FEW = {key: TENSORS[key] for key in ("w00", "w01", "w02")}


def verify_all(path, status=0):
    """Return each checkpoint's verdict by its path within `path`, and the unchecked paths."""
    report = json.loads(cli("verify", "--all", "--json", path, status=status).stdout)
    assert report["ok"] == (status == 0)
    verdicts = {each["path"].removeprefix(f"{path}/"): each["ok"] for each in report["checkpoints"]}
    return verdicts, report["unchecked"]


@pytest.mark.parametrize("format", RUN_FILES)
@pytest.mark.slow
def test_only_all_checks_the_older_steps_of_a_run(tmp_path, format):
    train(tmp_path, [1, 2, 3], format=format)
    steps = [f"step-{n}/{RUN_FILES[format]}".rstrip("/") for n in (1, 2, 3)]
    assert verify_all(tmp_path) == (dict.fromkeys(steps, True), [])
    shutil.rmtree(tmp_path / "step-1")
    needle = np.full(40, 2, np.float32).tobytes()
    (file,) = (p for p in tmp_path.rglob("*") if p.is_file() and needle in p.read_bytes())
    flip_bit(file, 8 * file.read_bytes().index(needle))
    (unchecked,) = tk.verify(tmp_path).unchecked
    assert f"{steps[0]!r}, {steps[1]!r}" in unchecked
    assert "--all" in cli("verify", tmp_path).stdout
    assert verify_all(tmp_path, 1)[0] == dict(zip(steps, [False, False, True], strict=True))


@pytest.mark.parametrize("broken", NAMES)
def test_all_finds_a_checkpoint_that_no_longer_looks_like_one(tmp_path, broken):
    for name in NAMES:
        tk.save(tmp_path / "deep" / name, FEW)
    (tmp_path / "notes.txt").write_text("mine")
    whole = {f"deep/{name}": True for name in NAMES}
    assert verify_all(tmp_path) == (whole, [str(tmp_path / "notes.txt")])
    index = {"m": "m/tensorkeep.json", "m.ckpt": "m.ckpt.index"}.get(broken, broken)
    (tmp_path / "deep" / index).write_bytes(b"")
    verdicts, _ = verify_all(tmp_path, 1)
    assert {name for name in verdicts if verdicts[name]} == whole.keys() - {f"deep/{broken}"}


def test_all_fails_for_a_damaged_ledger_and_for_an_empty_folder(tmp_path):
    assert "holds no checkpoint" in cli("verify", "--all", tmp_path, status=1).stderr
    train(tmp_path, [1])
    flip_bit(tmp_path / ledger.LEDGER, 900)
    assert verify_all(tmp_path, 1)[0] == {ledger.LEDGER: False, "step-1": True}


@pytest.mark.parametrize("inside", ["", "checkpoint"])
def test_all_takes_tensorflows_run_by_its_folder_or_its_state_file(inside):
    path = case("tf1-steps-directory").path / inside
    assert "2 other checkpoints" in tk.verify(path).unchecked[0]
    assert list(verify_all(path)[0].values()) == [True] * 3


@pytest.mark.parametrize(
    ("name", "words"), [("tf2-saved-model", "saved_model.pb"), ("orbax-manager", "JSON items")]
)
def test_verify_names_the_parts_that_it_does_not_read(name, words):
    assert words in " ".join(tk.verify(case(name).path).unchecked)


def salvage(source, target):
    """Do as `verify` advises, and check the copy."""
    (advice,) = re.findall("`(.*)`", cli("verify", source, status=1).stderr)
    cli(*shlex.split(advice), source, target)
    cli("verify", target)
    return tk.load(target)


@pytest.mark.parametrize("name", NAMES)
def test_the_advice_gives_a_copy_that_verifies_in_the_same_format(tmp_path, name):
    tk.save(tmp_path / "old" / name, FEW)
    spoil(tmp_path, "w01")
    rest = {key: FEW[key] for key in ("w00", "w02")}
    assert_same(salvage(tmp_path / "old" / name, tmp_path / name), rest)


@pytest.mark.parametrize("name", NAMES)
def test_the_advice_cuts_a_variable_with_no_tensor_out_of_the_graph(tmp_path, name):
    tensors = tk.load(case("pair-mlp-objects").path)
    del tensors[f"step{AT}"]
    tk.save(tmp_path / "short.ckpt", tensors)
    assert salvage(tmp_path / "short.ckpt", tmp_path / name).keys() == tensors.keys()


@pytest.mark.parametrize("command", [["verify"], ["inspect", "--stats"]])
def test_no_salvage_is_advised_where_nothing_is_left(tmp_path, command):
    tk.save(tmp_path / "m.npz", {"w00": TENSORS["w00"]})
    spoil(tmp_path, "w00")
    message = cli(*command, tmp_path / "m.npz", status=1).stderr
    assert ("'w00'" in message, "--skip-damaged" in message) == (True, False)


def test_no_call_touches_the_warning_filters_even_for_a_moment(tmp_path):
    foreign = ["npz-plain", "torch-legacy", "keras3-zip", "orbax-no-ocdbt", "v1-single-file"]
    paths = [*(case(name).path for name in foreign), *(tmp_path / name for name in NAMES)]

    def use(path):
        if path.parent == tmp_path:
            tk.save(path, FEW, overwrite=True)
        tk.load(path)
        tk.inspect(path, stats=True)
        return tk.verify(path).tensor_count

    def watched(path):
        sys.setprofile(lambda *_: seen.add(id(warnings.filters)))
        return use(path)

    filters, seen = list(warnings.filters), set()
    counts = list(map(use, paths))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(watched, paths)) == counts
    assert (warnings.filters, seen) == (filters, {id(warnings.filters)})


def test_all_names_a_checkpoint_that_a_state_file_lists_but_is_gone(tmp_path):
    saver = tk.Saver([tk.Variable(1.0, name="w")])
    for step in (1, 2):
        saver.save(None, tmp_path / "m.ckpt", global_step=step)
    for file in tmp_path.glob("m.ckpt-1.*"):
        file.unlink()
    assert verify_all(tmp_path) == ({"m.ckpt-2": True}, ["m.ckpt-1"])

"""A restore reads local files twice, the second time straight into the tensors."""

import copy
import os
import shutil
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorkeep as tk
from tensorkeep.formats.storage.held_files import HeldFiles
from tensorkeep.saver.engine.read import ReadGroup
from tensorkeep.saver.state import fill_tree
from tests.support import assert_same, flip_bit, random_tensor, run_python

pytestmark = [
    pytest.mark.skipif(not HeldFiles.is_possible, reason="files cannot be held open here"),
    pytest.mark.usefixtures("quick"),
]
SAVED = {f"w{n}": random_tensor("float32", (512, 1024), n) for n in range(6)} | {"b": np.arange(3)}
FILES = ["native", "a.safetensors", "a.ckpt", "a.pt"]


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr("tensorkeep.regions.BLOCK_BYTES", 256 << 10)
    monkeypatch.setattr("tensorkeep.executor._default_threads", lambda: 2)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(params=["exact", "planned"])
def _both_ways(request, monkeypatch):
    if request.param == "planned":
        monkeypatch.setattr(fill_tree, "restore_exactly", lambda *_: None)


def blank():
    return {key: np.zeros_like(values) for key, values in SAVED.items()}


def between_the_passes(monkeypatch, action):
    real = ReadGroup.check

    def check(self, reader, work, *rest):
        steps = real(self, reader, work, *rest)
        if work:
            action()
        return steps

    monkeypatch.setattr(ReadGroup, "check", check)


def peak_of(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", FILES)
@pytest.mark.usefixtures("_both_ways")
@pytest.mark.slow
def test_no_copy_is_held_and_files_that_go_after_the_check_are_still_read(
    tmp_path, monkeypatch, name
):
    tk.save(path := tmp_path / "folder" / name, SAVED)
    tk.restore(path, blank())  # Imports take memory too.
    between_the_passes(monkeypatch, lambda: shutil.rmtree(tmp_path / "folder"))
    into, descriptors = blank(), len(os.listdir("/dev/fd"))
    assert peak_of(lambda: tk.restore(path, into)) < 4 << 20
    assert_same(into, SAVED)
    assert len(os.listdir("/dev/fd")) == descriptors


@pytest.mark.parametrize("compression", [None, "blosc"])
@pytest.mark.usefixtures("_both_ways")
def test_damage_in_any_tensor_changes_none(tmp_path, compression):
    tk.save(tmp_path, SAVED, compression=compression)
    for chunk in tmp_path.glob("*/*/c.[07]*"):
        flip_bit(chunk, 8 * 20)
        with pytest.raises(tk.CorruptCheckpointError):
            tk.restore(tmp_path, into := blank())
        assert_same(into, blank())
        flip_bit(chunk, 8 * 20)


def test_damage_that_comes_after_the_check_is_never_silent(tmp_path, monkeypatch):
    tk.save(tmp_path, SAVED)
    between_the_passes(monkeypatch, lambda: flip_bit(next(tmp_path.glob("*/3/c.1.0")), 9))
    with pytest.raises(tk.InterruptedRestoreError, match="only partly") as caught:
        tk.restore(tmp_path, blank())
    assert "w3" in caught.value.changed


def test_with_too_few_descriptors_the_values_wait_in_memory(tmp_path):
    script = """
import resource, shutil, numpy as np, tensorkeep as tk
from tensorkeep.saver.engine.read import ReadGroup
tk.save("a", saved := [np.full(1 << 16, n, "f4") for n in range(60)])
resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
ReadGroup.agree = lambda *_: shutil.rmtree("a")
tk.restore("a", into := [np.ones_like(each) for each in saved])
assert np.array_equal(into, saved)
"""
    result = run_python("-c", script, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def test_strided_swapped_and_transformed_tensors(tmp_path):
    tk.save(tmp_path, SAVED)
    around = np.zeros((512, 2048), np.float32)
    into = blank() | {"w0": around[:, ::2], "w1": np.zeros((512, 1024), ">f4")}
    into |= {"w2": np.zeros((1024, 512), np.float32), "w3": np.zeros((512, 1024), "f4", order="F")}
    tk.restore(tmp_path, into, rules=[tk.Transpose("w2")])
    into["w1"] = into["w1"].view(">u4").astype("<u4").view("f4")
    assert_same(into, SAVED | {"w2": SAVED["w2"].T})
    assert not around[:, 1::2].any()


@pytest.mark.parametrize("name", ["native", "a.safetensors"])
def test_tied_tensors_are_compared_without_being_held(tmp_path, name):
    large = np.ones((2048, 1024), np.float32)
    tk.save(tmp_path / name, {"a": large, "b": large})
    into = dict.fromkeys("ab", np.zeros_like(large))
    assert peak_of(lambda: tk.restore(tmp_path / name, into)) < 4 << 20
    assert into["b"].all()
    tk.save(tmp_path / name, {"a": 2 * large, "b": 3 * large}, overwrite=True)
    with pytest.raises(tk.MismatchError, match="one tensor here"):
        tk.restore(tmp_path / name, into)


_LEAVES = st.one_of(
    st.builds(random_tensor, st.sampled_from(["float32", "bfloat16"]), st.sampled_from([(), (3,)])),
    st.sampled_from([0, 1.5, True, "text", None]),
)
_NAMES = st.sampled_from(["a", "dense_1", "params", "0", 0, "a/0"])
_TREES = st.dictionaries(
    _NAMES,
    st.recursive(
        _LEAVES, lambda x: st.lists(x, max_size=2) | st.dictionaries(_NAMES, x), max_leaves=3
    ),
    max_size=3,
)


@given(saved=_TREES, other=_TREES, is_alike=st.booleans())
@pytest.mark.filterwarnings("ignore::tensorkeep.CheckpointWarning")
def test_the_shortcut_does_just_what_a_plan_would(tmp_path, saved, other, is_alike):
    def outcome(into):
        try:
            report = tk.restore(tmp_path, into)
        except tk.CheckpointError as error:
            return str(error)
        return into, sorted(report.restored), str(report), str(report.mapping), report.unused

    try:
        tk.save(tmp_path, saved | {"w": np.ones(2), "step": 3}, overwrite=True)
    except tk.InvalidArgumentError:  # Two leaves have one key.
        return
    live = (saved if is_alike else saved | other) | {"w": np.zeros(2), "step": 0}
    short = outcome(copy.deepcopy(live))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fill_tree, "restore_exactly", lambda *_: None)
        assert_same(short, outcome(copy.deepcopy(live)))

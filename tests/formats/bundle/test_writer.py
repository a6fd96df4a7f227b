import os

import numpy as np
import pytest

import tensorkeep as tk
from tests.support import assert_same, case, random_tensor, run_python, snapshot

FILES = ["checkpoint", "m.ckpt.data-00000-of-00001", "m.ckpt.index"]

KILLED_AT_EVERY_STEP = """
import itertools, os, numpy as np, tensorkeep as tk
for step in itertools.count():
    tk.save("m.ckpt", {"a": np.zeros(3), "b": np.zeros(3)}, overwrite=True)
    assert len(os.listdir()) == 3, os.listdir()
    if os.fork() == 0:
        calls = itertools.count()
        for name in ("mkdir", "fsync", "replace", "link", "unlink", "rmdir"):
            def call(*a, real=getattr(os, name)):
                return os.kill(os.getpid(), 9) if next(calls) == step else real(*a)
            setattr(os, name, call)
        tk.save("m.ckpt", {"a": np.ones(3), "b": np.ones(3)}, overwrite=True)
        os._exit(0)
    killed = os.wait()[1]
    print(int(sum(tk.load(".").values()).sum()), flush=True)
    if not killed:
        break
"""


@pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")
@pytest.mark.slow
def test_an_overwrite_killed_at_any_step_leaves_the_old_or_the_new(tmp_path):
    result = run_python("-c", KILLED_AT_EVERY_STEP, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    sums = result.stdout.split()
    assert (sums, set(sums)) == (sorted(sums), {"0", "6"})
    assert sorted(os.listdir(tmp_path)) == FILES


def test_without_hard_links_an_overwrite_keeps_one_empty_shard(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    for value, shards in [(0, 1), (1, 2), (2, 1)]:
        tk.save(tmp_path / "m.ckpt", {"w": np.array(value)}, overwrite=True)
        assert (tk.load(tmp_path), len(list(tmp_path.glob("*.data-*")))) == ({"w": value}, shards)


def test_what_a_bundle_cannot_hold_is_refused_by_name(tmp_path):
    tree = {
        "epoch": 3,
        "narrow": random_tensor("float6_e2m3fn", (2,)),
        "": np.ones(1),
        "w": np.ones(1),
    }
    with pytest.raises(tk.InvalidArgumentError) as caught:
        tk.save(tmp_path / "m.ckpt", tree)
    assert set(caught.value.keys) == {"epoch", "narrow", ""}
    with pytest.raises(tk.InvalidArgumentError, match="compression"):
        tk.save(tmp_path / "m.ckpt", {}, compression="zstd")
    assert snapshot(tmp_path) == {}


def test_a_tree_becomes_flat_and_keeps_its_metadata(tmp_path):
    tk.save(tmp_path / "m.ckpt", {"a": [np.ones(2)]}, metadata={"run": "é"})
    assert_same(tk.load(tmp_path), {"a/0": np.ones(2)})
    assert tk.open(tmp_path).metadata == {"run": "é"}


@pytest.mark.parametrize("name", ["m.ckpt", "m.ckpt.index"])
def test_other_files_are_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(tk.CheckpointExistsError):
        tk.save(tmp_path / "m.ckpt", {}, overwrite=True)
    assert list(snapshot(tmp_path).values()) == [b"mine"]


def test_the_state_file_follows_our_writes_and_never_redirects_a_run(tmp_path):
    for name in ("a.ckpt", "b.ckpt"):
        tk.save(tmp_path / name, {})
        assert tk.latest_checkpoint(tmp_path) == str(tmp_path / name)
    run = case("tf1-steps-directory").copied_to(tmp_path / "copy").path
    tk.convert(run, run / "small.ckpt", rules=tk.StripOptimizer())
    assert tk.latest_checkpoint(run) == str(run / "model.ckpt-1000")

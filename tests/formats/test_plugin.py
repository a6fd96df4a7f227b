"""A format from another package serves wherever a built-in one does."""

import os

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats import registry
from tests.support import assert_same


@pytest.fixture
def installed(tmp_path_factory, monkeypatch):
    """Declare the entry point as pip would."""
    info = tmp_path_factory.mktemp("site") / "raw_format-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: raw-format\nVersion: 1\n")
    entry = "[tensorkeep.formats]\nraw = tests.formats.raw_format:RAW\n"
    (info / "entry_points.txt").write_text(entry)
    monkeypatch.syspath_prepend(info.parent)
    registry._plugins.cache_clear()
    yield info
    registry._plugins.cache_clear()


def state(step):
    return {"w": np.full((3, 2), step, np.float32), "step": np.array(step)}


@pytest.mark.usefixtures("installed")
def test_it_claims_its_ending(tmp_path):
    tk.save(tmp_path / "a.raw", state(1))
    assert (tmp_path / "a.raw").read_bytes().startswith(b"RAW1")
    assert tk.convert(tmp_path / "a.raw", tmp_path / "b.RAW").format == "raw"
    assert_same(tk.load(tmp_path / "b.RAW"), state(1))
    for option in ({"compression": "zstd"}, {"max_shard_size": 10}):
        with pytest.raises(tk.InvalidArgumentError, match="raw"):
            tk.save(tmp_path / "c.raw", state(1), **option)


@pytest.mark.usefixtures("installed")
@pytest.mark.parametrize("asynchronous", [False, True])
def test_it_serves_a_manager(tmp_path, asynchronous):
    policy = tk.StepBasedCheckpoints(1, max_checkpoints_to_keep=2)
    with tk.CheckpointManager(tmp_path, policy, format="raw", asynchronous=asynchronous) as run:
        for step in (1, 2, 3):
            run.save(step, state(step))
    assert [os.listdir(each) for each in sorted(tmp_path.glob("step-*"))] == [["weights.raw"]] * 2
    assert_same(tk.load(tmp_path), state(3))

    newest = tmp_path / "step-3" / "weights.raw"
    newest.write_bytes(newest.read_bytes()[:-4])
    with pytest.warns(tk.CheckpointWarning, match="took step 2"):
        tk.CheckpointManager(tmp_path).restore(into := state(0))
    assert_same(into, state(2))

    (tmp_path / "tensorkeep-run.json").unlink()
    with pytest.warns(tk.CheckpointWarning, match="from its folders"):
        assert tk.CheckpointManager(tmp_path).steps() == [2, 3]


def test_without_it_its_run_is_refused_and_kept(tmp_path, installed):
    with tk.CheckpointManager(tmp_path, format="raw") as run:
        run.save(1, state(1))
    (installed / "entry_points.txt").unlink()
    registry._plugins.cache_clear()
    with pytest.raises(tk.UnsupportedFormatError, match=r"'raw'.*plug-in"):
        tk.CheckpointManager(tmp_path).save(2, state(2))
    assert (tmp_path / "step-1" / "weights.raw").exists()

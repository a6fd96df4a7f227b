"""Saves that share the chunks of a base: what they write, and that each stands alone."""

import errno
import itertools
import json
import os
import shutil
from contextlib import suppress

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats.checksums import crc32c
from tests.formats.native.test_native import array_of, manifest_of, open_with_tensorstore
from tests.saver.faults import Fault, Killed, watching
from tests.support import assert_same, flip_bit, random_tensor, snapshot
from tests.tools.commands import cli

pytestmark = pytest.mark.usefixtures("quick")
every_codec = pytest.mark.parametrize("compression", [None, "zstd", "blosc"])


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr("tensorkeep.regions.BLOCK_BYTES", 4096)
    monkeypatch.setattr("tensorkeep.formats.native.writer.PACK_BELOW_BYTES", 128)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def state(step):
    """Return four chunks, of which one changes with the step, a padded array and a pack."""
    weights = random_tensor("float32", (4, 1024))
    weights[2, 5] = step
    frozen = random_tensor("int8", (4097,), seed=1)
    return {"w": weights, "frozen": frozen, "small": np.arange(5), "step": step}


def colliding(values):
    """Return other values with the same CRC-32C, by adding its polynomial."""
    other = values.copy()
    other.reshape(-1).view(np.uint8)[8:13] ^= np.frombuffer(
        (0x105EC76F1).to_bytes(5, "little"), "u1"
    )
    assert crc32c(other.tobytes()) == crc32c(values.tobytes())
    return other


def written(path):
    """Return the names of the chunks that no other checkpoint has."""
    return sorted(file.name for file in path.glob("*/*/c.*") if file.stat().st_nlink == 1)


@every_codec
def test_only_what_changed_is_written_and_each_checkpoint_stands_alone(tmp_path, compression):
    a, b, copy = (tmp_path / name for name in ("a", "b", "copy"))
    tk.save(a, state(1), compression=compression)
    before = snapshot(a)
    tk.save(b, state(2), base=a, compression=compression)
    assert (written(b), snapshot(a)) == (["c.2.0"], before)
    assert manifest_of(b)["version"] == (2 if compression == "blosc" else 1)
    shutil.copytree(b, copy)
    tk.save(a, {}, overwrite=True)
    for path in (b, copy):
        tk.verify(path)
        assert_same(tk.load(path), state(2))
        assert_same(open_with_tensorstore(array_of(path, "w")[0]).read().result(), state(2)["w"])


def test_chunks_are_found_under_other_keys_and_in_the_checkpoint_that_is_replaced(tmp_path):
    tk.save(tmp_path, state(1))
    before = {file.stat().st_ino for file in tmp_path.glob("*/*/c.*")}
    moved = {"new": np.ones(200), "model": state(1)}
    tk.save(tmp_path, moved, base=tmp_path, overwrite=True)
    assert before < {file.stat().st_ino for file in tmp_path.glob("*/*/c.*")}
    assert_same(tk.load(tmp_path), moved)


@every_codec
@pytest.mark.parametrize("size", [20, 1000])
@pytest.mark.parametrize("remote", [False, True])
def test_an_equal_checksum_proves_nothing(tmp_path, compression, size, remote):
    root = f"memory://{tmp_path.name}" if remote else tmp_path
    old = random_tensor("float32", (size,))
    tk.save(f"{root}/a", old, compression=compression, overwrite=True)
    tk.save(f"{root}/b", colliding(old), base=f"{root}/a", compression=compression, overwrite=True)
    assert_same([tk.load(f"{root}/{name}") for name in "ab"], [old, colliding(old)])


@every_codec
@pytest.mark.parametrize("harm", ["flip", "trailer", "cut", "grow", "remove", "swap", "manifest"])
def test_damage_in_the_base_is_named_and_not_inherited(tmp_path, compression, harm):
    tk.save(tmp_path / "a", state(1), compression=compression)
    chunk = array_of(tmp_path / "a", "w")[0] / "c.0.0"
    data = chunk.read_bytes()
    {
        "flip": lambda: flip_bit(chunk, 999),
        "trailer": lambda: flip_bit(chunk, 8 * len(data) - 1),
        "cut": lambda: chunk.write_bytes(data[:-9]),
        "grow": lambda: chunk.write_bytes(data + b"\0"),
        "remove": chunk.unlink,
        "swap": lambda: shutil.copyfile(chunk.with_name("c.1.0"), chunk),
        "manifest": lambda: flip_bit(tmp_path / "a" / "tensorkeep.json", 999),
    }[harm]()
    with pytest.warns(tk.CheckpointWarning, match=r"is whole.*(c\.0\.0|tensorkeep\.json)"):
        tk.save(tmp_path / "b", state(1), base=tmp_path / "a", compression=compression)
    tk.verify(tmp_path / "b")
    assert_same(tk.load(tmp_path / "b"), state(1))


def test_a_chunk_that_is_a_symbolic_link_is_written_anew(tmp_path):
    tk.save(tmp_path / "a", state(1))
    chunk = array_of(tmp_path / "a", "w")[0] / "c.0.0"
    chunk.rename(tmp_path / "cache")
    chunk.symlink_to(tmp_path / "cache")
    tk.save(tmp_path / "b", state(1), base=tmp_path / "a")
    (tmp_path / "cache").unlink()
    assert_same(tk.load(tmp_path / "b"), state(1))


def test_an_overwrite_leaves_the_permissions_of_the_base_alone(tmp_path):
    tk.save(tmp_path / "a", state(1))
    tk.save(tmp_path / "b", {})
    (tmp_path / "b" / "tensorkeep.json").chmod(0o600)
    modes = {file: file.stat().st_mode for file in (tmp_path / "a").rglob("*")}
    tk.save(tmp_path / "b", state(2), base=tmp_path / "a", overwrite=True)
    assert modes == {file: file.stat().st_mode for file in modes}


def test_where_nothing_can_be_shared_all_is_written_with_a_warning(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EXDEV, "Invalid cross-device link")

    tk.save(tmp_path / "a", state(1))
    monkeypatch.setattr(os, "link", refuse)
    for target in (tmp_path / "b", f"memory://{tmp_path.name}/b"):
        with pytest.warns(tk.CheckpointWarning, match="written in full"):
            tk.save(target, state(2), base=tmp_path / "a", overwrite=True)
        assert_same(tk.load(target), state(2))


def test_a_base_or_a_format_that_cannot_serve_is_refused(tmp_path):
    tk.save(tmp_path / "a", state(1))
    tk.save(tmp_path / "a.safetensors", state(1))
    before = snapshot(tmp_path)
    with pytest.raises(tk.CheckpointNotFoundError, match="absent"):
        tk.save(tmp_path / "b", state(2), base=tmp_path / "absent")
    for target, base in (("b", "a.safetensors"), ("b.safetensors", "a")):
        with pytest.raises(tk.InvalidArgumentError, match="cannot share"):
            tk.save(tmp_path / target, state(2), base=tmp_path / base)
    with pytest.raises(tk.InvalidArgumentError, match="native"):
        tk.CheckpointManager(tmp_path / "run", format="npz", incremental=True)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("kind", Fault.KINDS)
@pytest.mark.filterwarnings("ignore::tensorkeep.CheckpointWarning")
@pytest.mark.slow
def test_a_failure_at_any_step_harms_neither_checkpoint(tmp_path, kind):
    tk.save(base := tmp_path / "base", state(1))
    before = snapshot(base)
    for at in itertools.count():
        with watching(fault := Fault(kind, at)), suppress(tk.StorageError, Killed):
            tk.save(tmp_path / str(at), state(2), base=base)
        assert snapshot(base) == before
        if (tmp_path / str(at) / "tensorkeep.json").exists():
            assert_same(tk.load(tmp_path / str(at)), state(2))
        if not fault.struck:
            break
    assert at > 20


def test_a_background_save_may_have_the_one_before_it_as_its_base(tmp_path):
    tk.save_async(tmp_path / "a", state(1))
    tk.save_async(tmp_path / "b", state(2), base=tmp_path / "a").result()
    assert written(tmp_path / "b") == ["c.2.0"]


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_run_shares_across_restarts_and_lists_what_each_step_adds(tmp_path, asynchronous):
    def added():
        rows = json.loads(cli("list", tmp_path, "--json").output)["checkpoints"]
        sizes = {
            f.stat().st_ino: f.stat().st_size for f in tmp_path.glob("step-*/**/*") if f.is_file()
        }
        assert sum(row["added_bytes"] for row in rows) == sum(sizes.values())
        return {row["step"]: row["added_bytes"] // 4096 for row in rows}

    for steps in ((1, 2), (3, 4, 5)):
        policy = tk.StepBasedCheckpoints(1, 3)
        options = {"incremental": True, "asynchronous": asynchronous}
        with tk.CheckpointManager(tmp_path, policy, **options) as manager:
            for step in steps:
                manager.save(step, state(step))
    assert added() == {3: 5, 4: 1, 5: 1}
    assert cli("list", tmp_path).output.split()[:4] == ["STEP", "TIME", "SIZE", "ADDED"]
    with tk.CheckpointManager(tmp_path, incremental=True) as manager:
        manager.save(5, state(6), force=True)
        manager.delete(3)
        assert_same([manager.load(4), manager.load(5)], [state(4), state(6)])
    assert added() == {4: 5, 5: 1}


def test_a_run_at_a_url_lists_what_each_step_uploaded(tmp_path):
    url = f"memory://{tmp_path.name}/run"
    with tk.CheckpointManager(url, tk.StepBasedCheckpoints(1), incremental=True) as manager:
        for step in (1, 2):
            manager.save(step, state(step))
    first, second = json.loads(cli("list", url, "--json").output)["checkpoints"]
    assert (first["added_bytes"] // 4096, second["added_bytes"]) == (5, 4096 + 4)

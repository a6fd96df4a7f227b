from contextlib import closing

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.executor import Executor
from tensorkeep.formats.discovery.resolve import open_reader
from tensorkeep.saver.analysis.verify import damaged_keys
from tests.support import AT, GRAPH, assert_same, case, flip_bit

TENSORS = {f"w{n:02}": np.full(40, n + 0.5, np.float32) for n in range(60)}


def spoil(folder, *keys):
    for key in keys:
        needle = TENSORS[key].tobytes()
        (file,) = (p for p in folder.rglob("*") if p.is_file() and needle in p.read_bytes())
        flip_bit(file, 8 * file.read_bytes().index(needle) + 3)


def unreadable(path):
    with closing(open_reader(path)) as reader:
        return damaged_keys(reader, Executor())


@pytest.mark.parametrize("name", ["m", "m.ckpt", "m.safetensors", "m.npz", "m.h5"])
def test_every_damaged_tensor_is_named_and_no_other(tmp_path, name):
    tk.save(tmp_path / name, TENSORS)
    assert unreadable(tmp_path / name) == {}
    spoiled = [key for key in TENSORS if key not in ("w07", "w31")]
    spoil(tmp_path, *spoiled)
    assert list(unreadable(tmp_path / name)) == spoiled
    with pytest.raises(tk.CorruptCheckpointError) as caught:
        tk.verify(tmp_path / name)
    assert list(caught.value.keys) == spoiled
    assert all(repr(key) in str(caught.value) for key in spoiled)
    report = tk.verify(tmp_path / name, raises=False)
    assert sorted({key for each in report.damage for key in each.keys}) == spoiled


@pytest.mark.parametrize("harm", ["flip", "remove"])
def test_every_file_of_a_sliced_tensor_is_named(tmp_path, harm):
    source = case("tf2-max-shard-size").copied_to(tmp_path / "source")
    files = sorted(source.folder.glob("*.data-*"))
    assert len(files) > 2
    for file in files:
        flip_bit(file, 8 * file.stat().st_size - 1) if harm == "flip" else file.unlink()
    report = tk.verify(source.path, raises=False)
    assert {each.file for each in report.damage} == set(map(str, files))


@pytest.mark.usefixtures("small_blocks")
def test_every_missing_chunk_is_named(tmp_path):
    tk.save(tmp_path, {"w": np.arange(96, dtype=np.float32)})
    chunks = sorted(tmp_path.rglob("c.*"))
    chunks[0].unlink()
    flip_bit(chunks[2], 9)
    named = {each.file for each in tk.verify(tmp_path, raises=False).damage}
    assert named == {str(chunks[0]), str(chunks[2])}


def test_the_graph_is_checked_against_the_tensors(tmp_path):
    tensors = tk.load(case("pair-mlp-objects").path)
    tk.save(tmp_path / "extra.ckpt", {**tensors, "stray": np.ones(2)})
    assert tk.verify(tmp_path / "extra.ckpt").outside_graph == ("stray",)
    assert tk.verify(case("tf2-tables-iterator").path).outside_graph == ()
    del tensors[f"step{AT}"]
    tk.save(tmp_path / "short.ckpt", tensors)
    with pytest.raises(tk.CorruptCheckpointError, match="have no tensor") as caught:
        tk.verify(tmp_path / "short.ckpt")
    assert caught.value.keys == (f"step{AT}",)
    np.savez(tmp_path / "garbled.npz", **{"w": np.ones(2), GRAPH: np.array(b"\xff\xff")})
    assert list(unreadable(tmp_path / "garbled.npz")) == [GRAPH]


def test_every_lost_shard_is_named_with_its_keys(tmp_path):
    tensors = {key: TENSORS[key] for key in ("w00", "w01", "w02", "w03")}
    tk.save(tmp_path / "m.safetensors", tensors, max_shard_size=200)
    missing, cut, flipped, _ = sorted(tmp_path.glob("m-*.safetensors"))
    missing.unlink()
    cut.write_bytes(cut.read_bytes()[:20])
    spoil(tmp_path, "w02")
    report = tk.verify(tmp_path / "m.safetensors", raises=False)
    assert [(each.file, each.keys) for each in report.damage] == [
        (str(file), (key,)) for file, key in zip((missing, cut, flipped), tensors, strict=False)
    ]


def test_the_other_shards_are_salvaged_when_one_is_lost(tmp_path):
    tensors = {key: TENSORS[key] for key in ("w00", "w01", "w02")}
    tk.save(tmp_path / "m.safetensors", tensors, max_shard_size=200)
    sorted(tmp_path.glob("m-*.safetensors"))[1].unlink()
    report = tk.convert(tmp_path / "m.safetensors", tmp_path / "rest", skip_damaged=True)
    assert list(report.skipped) == ["w01"]
    del tensors["w01"]
    assert_same(tk.load(tmp_path / "rest"), tensors)


def test_damage_between_the_tensors_of_a_pack_costs_none_of_them(tmp_path):
    tk.save(tmp_path / "m", TENSORS)
    (pack,) = (tmp_path / "m").rglob("c.*")
    flip_bit(pack, 8 * pack.stat().st_size - 1)
    assert tk.verify(tmp_path / "m", raises=False).damage
    assert not tk.convert(tmp_path / "m", tmp_path / "all", skip_damaged=True).skipped
    assert_same(tk.load(tmp_path / "all"), TENSORS)

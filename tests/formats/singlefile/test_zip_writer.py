"""The one writer of zip archives, judged by zipfile."""

import random
import zipfile

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats import Storage
from tensorkeep.formats.singlefile.zip_writer import ZipBuilder
from tensorkeep.formats.storage.staging import Stage


@pytest.fixture
def stage(tmp_path):
    stage = Stage(Storage(), str(tmp_path / "a.zip"))
    stage.open(like=())
    stage.local.create(stage.file(0)).close()
    yield stage
    stage.close()


@pytest.mark.parametrize("alignment", [1, 64])
def test_parts_may_come_in_any_order_and_by_either_way(stage, small_blocks, alignment):
    chance, builder = random.Random(0), ZipBuilder(stage, alignment)
    contents = {"é" * n: chance.randbytes(chance.choice([0, 5, 3000])) for n in range(1, 70)}
    parts = []
    for name, data in contents.items():
        member = builder.add(name, data[:3], len(data[3:]))
        assert (member.start - len(member.head)) % alignment == 0
        step = chance.randrange(1, 900)
        parts += [
            (member.start + at, data[3:][at : at + step]) for at in range(0, member.size, step)
        ]
    with stage.local.edit(stage.file(0)) as file:
        for offset, part in chance.sample(parts, len(parts)):
            if chance.random() < 0.7:
                builder.write(file, offset, part)
            else:
                file.seek(offset)
                file.write(part)
    builder.finish()
    with zipfile.ZipFile(stage.file(0)) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == contents


def test_members_beyond_the_limit_get_zip64_fields(tmp_path, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    tk.save(tmp_path / "a.pt", {"a": np.arange(99), "b": np.arange(3)})
    assert b"PK\x06\x06" in (tmp_path / "a.pt").read_bytes()
    assert tk.load(tmp_path / "a.pt")["b"].tolist() == [0, 1, 2]


def test_numpy_lists_strings_in_their_place(tmp_path):
    tk.save(tmp_path / "a.npz", {"s": np.array([b"x"]), "w": np.ones(2)})
    with np.load(tmp_path / "a.npz") as archive:
        assert [(key, each.tolist()) for key, each in archive.items()] == [
            ("s", [b"x"]),
            ("w", [1, 1]),
        ]

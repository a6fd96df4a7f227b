import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats import Storage
from tests.support import run_python, snapshot

PLUGIN = """
from tensorkeep import TensorInfo
from tensorkeep.formats import Format, Index, Reader, Task

class Raw(Format):
    name = "raw"
    def locate(self, storage, path):
        return [path] if storage.kind(path) == "file" and storage.read(path, 3) == b"RAW" else []
    def open(self, storage, path):
        reader = RawReader("raw", path, Index({"data": TensorInfo("uint8", (2,))}))
        reader.data = list(storage.read(path, 5)[3:])
        return reader

class RawReader(Reader):
    def read_tasks(self, items):
        return [Task.of(lambda item=item: item.out.put([0, 1], self.data)) for item in items]

RAW = Raw()
"""


def test_an_entry_point_adds_a_format(tmp_path):
    (tmp_path / "raw_format.py").write_text(PLUGIN)
    info = tmp_path / "raw_format-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: raw-format\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[tensorkeep.formats]\nraw = raw_format:RAW\n")
    (tmp_path / "file").write_bytes(b"RAW\x07\x09")
    result = run_python("-m", "tensorkeep", "convert", "file", "native", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert tk.load(tmp_path / "native")["data"].tolist() == [7, 9]


@pytest.mark.parametrize(("name", "format"), [("a", "saved-model"), ("a", "nonsense")])
def test_a_format_that_cannot_be_written_is_refused(tmp_path, name, format):
    with pytest.raises(tk.UnsupportedFormatError, match="native"):
        tk.save(tmp_path / name, {}, format=format)
    assert snapshot(tmp_path) == {}


def test_the_format_argument_beats_the_ending(tmp_path):
    tk.save(tmp_path / "a.pt", {}, format="native")
    assert tk.open(tmp_path / "a.pt").format == "native"


def test_storage_itself_and_a_subclass_of_it_are_the_local_disk(tmp_path):
    class Counting(Storage):
        opened = 0

        def open(self, path):
            self.opened += 1
            return super().open(path)

    (tmp_path / "file").write_bytes(b"abc")
    counting = Counting()
    assert Storage().read(str(tmp_path / "file"), 2) == b"ab"
    assert (counting.read(str(tmp_path / "file"), 9), counting.opened) == (b"abc", 1)


def test_a_damaged_zip_is_not_blamed_on_an_error_that_is_being_handled(tmp_path):
    tk.save(path := tmp_path / "a.npz", {"a": np.ones(9)})
    path.write_bytes(path.read_bytes()[:100])
    try:
        tk.open(tmp_path / "absent")
    except tk.CheckpointNotFoundError:
        with pytest.raises(tk.CorruptCheckpointError, match="zip"):
            tk.open(path)

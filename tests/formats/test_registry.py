import pytest

import tensorkeep as tk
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


@pytest.mark.parametrize(
    ("name", "format"),
    [("a.pt", None), ("a.keras", None), ("a.PTH", None), ("a", "saved-model"), ("a", "nonsense")],
)
def test_a_format_that_cannot_be_written_is_refused(tmp_path, name, format):
    with pytest.raises(tk.UnsupportedFormatError, match="native"):
        tk.save(tmp_path / name, {}, format=format)
    assert snapshot(tmp_path) == {}


def test_the_format_argument_beats_the_ending(tmp_path):
    tk.save(tmp_path / "a.pt", {}, format="native")
    assert tk.open(tmp_path / "a.pt").format == "native"

"""TorchScript archives, without torch."""

import zipfile
from contextlib import closing

import pytest

import tensorkeep as tk
from tensorkeep.formats.discovery.resolve import open_reader
from tests.formats.conformance import ForeignReader
from tests.support import assert_same, case

SCRIPTED = case("torchscript-scripted").path


class TestTorchScript(ForeignReader):
    format = "torchscript"


def members():
    with zipfile.ZipFile(SCRIPTED) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.fixture
def zipped(tmp_path):
    def write(files, compression=zipfile.ZIP_STORED):
        with zipfile.ZipFile(path := tmp_path / "file", "w", compression) as archive:
            for name, data in files.items():
                archive.writestr(name, data)
        return path

    return write


def test_origin_and_extra_files_survive_conversion(tmp_path):
    tk.convert(SCRIPTED, tmp_path / "native")
    for path in (SCRIPTED, tmp_path / "native"):
        assert tk.open(path).metadata == {"config.json": '{"width": 4}'}
        with closing(open_reader(path)) as reader:
            origin = reader.index.origin
        assert (origin.format, origin.framework) == ("torchscript", "torch")
        assert origin.order == tuple(case("torchscript-scripted").expected["tensors"])
        assert origin.ties == (("first.weight", "second.weight"),)
        assert origin.transient == ("first.table",)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("first", ["model/data.pkl", "model/version", "model/constants.pkl"])
def test_members_may_be_in_any_order(zipped, first, compression):
    path = zipped({first: b""} | members(), compression)
    assert tk.open(path).format == "torchscript"
    assert_same(tk.load(path), tk.load(SCRIPTED))


def test_members_that_are_passed_over_are_named(zipped, monkeypatch):
    monkeypatch.setattr("tensorkeep.formats.torchscript.reader._MAX_EXTRA_BYTES", 5)
    with pytest.warns(tk.CheckpointWarning, match=r"extra/config\.json', 'model/data/99'"):
        tk.open(zipped(members() | {"model/data/99": b"1234"}))


@pytest.mark.parametrize("lost", ["/code/", "/data/1"])
def test_a_missing_member_is_damage(zipped, lost):
    with pytest.raises(tk.CorruptCheckpointError, match="missing"):
        tk.open(zipped({name: data for name, data in members().items() if lost not in name}))


@pytest.mark.parametrize("name", ["torchscript-scripted", "torchscript-frozen"])
def test_a_cut_file_is_an_error(tmp_path, name):
    (path := tmp_path / "file").write_bytes(case(name).path.read_bytes()[:-30])
    with pytest.raises(tk.CorruptCheckpointError, match="cut short"):
        tk.open(path)


@pytest.mark.parametrize(
    ("names", "what"),
    [
        (["m/data/weights/weight_0", "m/archive_format"], r"torch\.export"),
        (["serialized_exported_program.json", "serialized_state_dict.pt"], r"torch\.export"),
        (["m/version", "m/tensors/0", "m/model.json"], r"torch 1\.2"),
    ],
)
def test_other_programs_are_refused_by_name(zipped, names, what):
    with pytest.raises(tk.UnsupportedFormatError, match=f"{what}.*state_dict"):
        tk.open(zipped(dict.fromkeys(names, b"1")))

import importlib
import itertools

import pytest

import tensorkeep as tk
from tensorkeep.formats.bundle.entries import DTYPE_NUMBERS
from tensorkeep.formats.registry import format_names, get_format
from tensorkeep.formats.safetensors.reader import DTYPES
from tests.formats.conformance import (
    ChecksumConformance,
    ForeignReader,
    ReaderConformance,
    WriterConformance,
)
from tests.support import ROOT, case

SAMPLES = ["tf-all-dtypes", "tf-strings", "tf2-max-shard-size", "tf2-tables-iterator"]


class TestBundleReader(ChecksumConformance):
    format = "tf-bundle"

    @pytest.fixture(params=[*SAMPLES, "tf1-adam-partitioned", "tf-odd-shapes-and-names"])
    def sample(self, request, tmp_path):
        return case(request.param).copied_to(tmp_path / "sample")

    def checked_files(self, sample):
        return sorted([*sample.folder.rglob("*.index"), *sample.folder.rglob("*.data-*")])


class TestSavedModelReader(TestBundleReader):
    format = "saved-model"

    @pytest.fixture
    def sample(self, tmp_path):
        return case("tf2-saved-model").copied_to(tmp_path / "sample")


class TestNativeReader(ChecksumConformance):
    format = "native"

    @pytest.fixture(params=[*((name, None) for name in SAMPLES), ("tf2-max-shard-size", "zstd")])
    def sample(self, request, tmp_path, small_blocks):
        name, compression = request.param
        sample = case(name).copied_to(tmp_path / "sample")
        tk.convert(sample.path, sample.folder / "native", compression=compression)
        sample.expected["open"] = "native"
        return sample

    def checked_files(self, sample):
        return sorted(path for path in sample.path.rglob("*") if path.is_file())


class TestNativeWriter(WriterConformance):
    format = "native"


class TestBundleWriter(WriterConformance):
    format = "tf-bundle"
    dtypes = tuple(name for name in WriterConformance.dtypes if name in DTYPE_NUMBERS)


class TestCompressedNativeWriter(TestNativeWriter):
    compression = "zstd"


class TestV1Reader(ForeignReader):
    format = "tf-v1"


class TestSafetensorsReader(ForeignReader):
    format = "safetensors"


class TestNpzReader(ForeignReader):
    format = "npz"


class TestHdf5Reader(ForeignReader):
    format = "hdf5"


class TestKeras2Reader(ForeignReader):
    format = "keras-h5"


class TestKeras3Reader(ForeignReader):
    format = "keras-weights-h5"


class TestKerasZipReader(ForeignReader):
    format = "keras-zip"


class TestTorchReader(ForeignReader):
    format = "torch"


class TestOrbaxReader(ForeignReader):
    format = "orbax"


class TestSealedReader(ReaderConformance):
    """The files that we write in other formats, with strings, variants and a graph in them."""

    @pytest.fixture(params=itertools.product(SAMPLES[1:], ["safetensors", "npz", "hdf5"]), ids=str)
    def sample(self, request, tmp_path, small_blocks):
        name, self.format = request.param
        sample = case(name).copied_to(tmp_path / "sample")
        tk.convert(sample.path, sample.folder / "file", format=self.format)
        sample.expected["open"] = "file"
        return sample


class TestSafetensorsWriter(WriterConformance):
    format = "safetensors"
    dtypes = (*DTYPES.values(), "string")


class TestNpzWriter(WriterConformance):
    format = "npz"


class TestHdf5Writer(WriterConformance):
    format = "hdf5"
    keys = tuple(key for key in WriterConformance.keys if key != "/root")


def test_every_format_inherits_the_suite():
    def covered(suite):
        return {getattr(suite, "format", None)}.union(*map(covered, suite.__subclasses__()))

    for file in (ROOT / "tests" / "formats").glob("*/test_*.py"):
        importlib.import_module(f"tests.formats.{file.parent.name}.{file.stem}")
    # A Hugging Face folder is read as the safetensors in it.
    assert set(format_names()) - {"huggingface"} <= covered(ReaderConformance)
    # The layouts of Keras are written by the HDF5 writer, and only from a template.
    writers = {name for name in format_names() if get_format(name).writable}
    assert writers - {"keras-h5", "keras-weights-h5", "keras-zip"} <= covered(WriterConformance)

import pytest

import tensorkeep as tk
from tensorkeep.formats.bundle.entries import DTYPE_NUMBERS
from tensorkeep.formats.registry import format_names, get_format
from tests.formats.conformance import ReaderConformance, WriterConformance
from tests.support import case

SAMPLES = ["tf-all-dtypes", "tf-strings", "tf2-max-shard-size", "tf2-tables-iterator"]


class TestBundleReader(ReaderConformance):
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


class TestNativeReader(ReaderConformance):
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


def test_every_format_inherits_the_suite():
    def covered(suite):
        classes = (each for each in globals().values() if isinstance(each, type))
        return {getattr(each, "format", None) for each in classes if issubclass(each, suite)}

    assert set(format_names()) <= covered(ReaderConformance)
    assert {n for n in format_names() if get_format(n).writable} <= covered(WriterConformance)

"""The suites of conformance.py for every format, with the checkpoint at a URL.

Readers need a fixture `mirror`: a function that makes a local folder's present files available
and returns their URL. Writers need `root`: the URL of an empty place.
"""

import itertools
import os
from functools import cache

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tensorkeep as tk
from tensorkeep.formats import Index, WriteOptions
from tensorkeep.formats.registry import format_names, get_format
from tensorkeep.formats.storage import storage_for
from tensorkeep.formats.storage.remote import RemoteStorage
from tests.formats import conformance, test_conformance
from tests.formats.stores import files_under
from tests.support import DATA, Case, assert_same, random_tensor, snapshot

_CHECKED = ["tf-bundle", "saved-model", "native", "native zstd"]
_WRITERS = {
    name.removeprefix("Test"): each
    for name, each in vars(test_conformance).items()
    if name.startswith("Test") and issubclass(each, conformance.WriterConformance)
}


@cache
def _sample_of(format):
    """The sample with the most files, as those are what a storage has to find."""
    cases = (Case(path.parent) for path in sorted(DATA.glob("*/expected.json")))
    found = [each for each in cases if each.expected["format"] == format]
    return max(found, key=lambda each: len(list(each.folder.rglob("*"))))


def mirroring(root):
    """Return a `mirror` that uploads to `root` whatever has changed."""
    storage, sent = storage_for(root)[0], {}

    def mirror(folder):
        files = {path: data for path, data in snapshot(folder).items() if data is not False}
        for path in sent.keys() - files.keys():
            storage.remove(f"{root}/{path.as_posix()}")
        for path, data in files.items() - sent.items():
            storage.replace_file(f"{root}/{path.as_posix()}", data)
        sent.clear()
        sent.update(files)
        return root

    return mirror


class _Mirrored:
    """A `Case` whose path is a URL, and shows any damage that was done to the local files."""

    def __init__(self, local, mirror):
        self.folder, self.expected, self._mirror = local.folder, local.expected, mirror

    @property
    def path(self):
        return f"{self._mirror(self.folder)}/{self.expected['open']}"


class _FewBlocks:
    @pytest.fixture
    def small_blocks(self, monkeypatch):
        """Larger than on a disk, since each block is a request."""
        monkeypatch.setattr("tensorkeep.formats.native.writer.PACK_BELOW_BYTES", 500)
        monkeypatch.setattr("tensorkeep.regions.BLOCK_BYTES", 2048)


class RemoteReaders(_FewBlocks, conformance.ReaderConformance):
    samples = tuple(name for name in format_names() if name not in (*_CHECKED, "huggingface"))

    def pytest_generate_tests(self, metafunc):
        metafunc.parametrize("sample", self.samples, indirect=True)

    def make_sample(self, name, tmp_path, mirror):
        self.format, _, compression = name.partition(" ")
        native = self.format == "native"
        sample = _sample_of("tf-bundle" if native else self.format).copied_to(tmp_path / "sample")
        if native:
            tk.convert(sample.path, sample.folder / "native", compression=compression or None)
            sample.expected["open"] = "native"
        return _Mirrored(sample, mirror)

    @pytest.fixture
    def sample(self, request, tmp_path, mirror, small_blocks):
        return self.make_sample(request.param, tmp_path, mirror)

    @settings(max_examples=6, suppress_health_check=list(HealthCheck))
    @given(data=st.data())
    def test_a_region_is_what_numpy_would_give(self, sample, data):
        super().test_a_region_is_what_numpy_would_give.hypothesis.inner_test(self, sample, data)

    def test_takes_bytes_and_survives_a_change_of_directory(self, sample, monkeypatch):
        checkpoint = tk.open(os.fsencode(sample.path))
        monkeypatch.chdir(os.sep)
        found = {key: checkpoint.read(key) for key in checkpoint.tensors}
        assert_same(found, conformance.tensors_at(sample.folder / sample.expected["open"]))


class RemoteCheckedReaders(RemoteReaders, conformance.ChecksumConformance):
    samples = _CHECKED

    def checked_files(self, sample):
        if self.format == "native":
            return sorted(path for path in sample.folder.glob("native/**/*") if path.is_file())
        path = tk.open(sample.folder / sample.expected["open"]).path
        return sorted(file for file in sample.folder.rglob("*") if str(file).startswith(f"{path}."))


class RemoteWriters(_FewBlocks, conformance.WriterConformance):
    writers = tuple(_WRITERS)

    def pytest_generate_tests(self, metafunc):
        metafunc.parametrize("path", self.writers, indirect=True)

    @pytest.fixture
    def path(self, request, root, monkeypatch):
        for name in ("format", "dtypes", "compression", "keys"):
            setattr(self, name, getattr(_WRITERS[request.param], name))
        read = storage_for(root)[0].read
        monkeypatch.setattr(
            conformance, "snapshot", lambda _: {f: read(f, 1 << 30) for f in files_under(root)}
        )
        return f"{root}/new/model"

    def create(self, path, tensors, **options):
        options = WriteOptions(compression=self.compression, **options)
        return get_format(self.format).create(*storage_for(path), Index(tensors), options)

    @pytest.mark.filterwarnings("ignore:.*when unzipped")
    def test_any_text_is_a_key_and_none_is_a_file_name(self, path, root):
        arrays = {key: random_tensor("int32", (40,), n) for n, key in enumerate(self.keys)}
        self.save(path, arrays)
        self.assert_holds(path, arrays)
        assert storage_for(root)[0].names(root) == ["new"]

    def test_delete_removes_only_its_own_files(self, path, root):
        self.save(path, {"w": random_tensor("int64", (300,))})
        storage, _ = storage_for(path)
        storage.replace_file(f"{path}.notes", b"mine")
        get_format(self.format).delete(storage, path)
        assert set(files_under(root)) - {f"{root}/new/checkpoint"} == {f"{path}.notes"}

    @pytest.mark.parametrize("error", [tk.StorageError("lost"), KeyboardInterrupt()], ids=repr)
    def test_a_failure_at_any_step_leaves_the_old_or_the_new(self, path, monkeypatch, error):
        """Each change fails in turn, first before it takes effect and then after."""
        old, new = {"b": np.arange(2)}, {"b": np.arange(3)}
        calls, fail_at = itertools.count(), None

        def faulty(real):
            def call(*arguments, **options):
                if next(calls) != fail_at:
                    real(*arguments, **options)
                    if next(calls) != fail_at:
                        return
                raise error

            return call

        for name in ("_put", "_commit", "remove"):
            monkeypatch.setattr(RemoteStorage, name, faulty(getattr(RemoteStorage, name)))
        outcomes = set()
        for step in itertools.count():
            fail_at, target = None, f"{path}{step}/m"
            self.save(target, old)
            calls, fail_at = itertools.count(), step
            try:
                self.save(target, new, overwrite=True)
            except (tk.StorageError, tk.CheckpointWarning, KeyboardInterrupt):
                loaded = tk.load(target)
                assert_same(loaded, new if loaded["b"].size == 3 else old)
                outcomes.add(loaded["b"].size)
            else:
                assert_same(tk.load(target), new)
                if next(calls) <= step:
                    break
        assert outcomes == {2, 3}

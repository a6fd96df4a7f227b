"""TensorFlow's tensor bundles: checkpoints since 2016, and the variables of a SavedModel."""

from __future__ import annotations

from tensorkeep.formats.bundle import locate
from tensorkeep.formats.reader import Reader
from tensorkeep.formats.registry import Format
from tensorkeep.formats.storage import Storage

__all__: list[str] = []


class _Bundle(Format):
    name = "tf-bundle"

    def locate(self, storage: Storage, path: str) -> list[str]:
        prefixes = locate.prefixes(storage, path)
        return [prefix for prefix in prefixes if locate.format_name(storage, prefix) == self.name]

    def unmistakable(self, storage: Storage, path: str) -> str:
        return locate.index_path(path) if storage.kind(path) else path

    def open(self, storage: Storage, path: str) -> Reader:
        from tensorkeep.formats.bundle.reader import BundleReader

        return BundleReader(self.name, storage, path)


class _SavedModel(_Bundle):
    name = "saved-model"


BUNDLE = _Bundle()
SAVED_MODEL = _SavedModel()

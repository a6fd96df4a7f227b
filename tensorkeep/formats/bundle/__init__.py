"""TensorFlow's tensor bundles: checkpoints since 2016, and the variables of a SavedModel."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from tensorkeep.formats import Format, Index, Reader, Storage, WriteOptions, Writer
from tensorkeep.formats.bundle import locate
from tensorkeep.formats.discovery import state_file

__all__: list[str] = []

_FOLLOWING = "# tensorkeep points this file at the last bundle that it wrote here.\n"


class _SavedModel(Format):
    name = "saved-model"
    can_read_twice = True

    def locate(self, storage: Storage, path: str) -> list[str]:
        prefixes = locate.prefixes(storage, path)
        return [prefix for prefix in prefixes if locate.format_name(storage, prefix) == self.name]

    def unmistakable(self, storage: Storage, path: str) -> str:
        return locate.index_path(path) if storage.kind(path) else path

    def commit_file(self, path: str) -> str:
        return locate.index_path(path)

    def unchecked(self, storage: Storage, path: str, *, is_inside: bool) -> Sequence[str]:
        return ["Only its variables were checked, and not saved_model.pb or its assets."]

    def open(self, storage: Storage, path: str) -> Reader:
        from tensorkeep.formats.bundle.reader import open_bundle

        return open_bundle(self.name, storage, path)


class _Bundle(_SavedModel):
    """The same files anywhere else. Writing one can replace a SavedModel's variables too."""

    name = "tf-bundle"
    writable = True
    endings = (".ckpt",)
    run_file = "model.ckpt"
    compressions = ()
    key_style = "objects"

    def ending_of(self, path: str) -> str:
        return super().ending_of(re.sub(r"-\d+\Z", "", path))  # As in model.ckpt-1000.

    def unchecked(self, storage: Storage, path: str, *, is_inside: bool) -> Sequence[str]:
        return unchecked_graph(storage, path)

    def why_one_writer(self, storage: Storage) -> str | None:
        return "a bundle at a URL is made on one machine" if storage.remote else None

    def discard(self, storage: Storage, path: str) -> None:
        from tensorkeep.formats.bundle.writer import data_files

        for file in (locate.index_path(path), *data_files(storage, path)):
            storage.remove(file)
        super().discard(storage, path)

    def sweep(self, storage: Storage, path: str) -> None:
        from tensorkeep.formats.bundle.writer import delete_stale

        delete_stale(storage, path)
        super().sweep(storage, path)

    def check(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> None:
        from tensorkeep.formats.bundle.writer import check

        check(storage, path, index, options)

    def create(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> Writer:
        from tensorkeep.formats.bundle.writer import BundleWriter

        self.check(storage, path, index, options)
        return BundleWriter(storage, path, index, options).begin()

    def delete(self, storage: Storage, path: str) -> None:
        from tensorkeep.formats.bundle.writer import delete

        delete(storage, path)

    def announce(self, storage: Storage, path: str) -> None:
        """Write a state file, unless that would change what a training run resumes from."""
        directory, name = os.path.split(path)
        file = storage.join(directory, state_file.STATE_FILE)
        if storage.kind(file) == "file":
            ours = storage.read(file, 1 << 16).endswith(_FOLLOWING.encode())
        else:
            ours = storage.kind(file) is None and len(locate.listed(storage, directory)) == 1
        if (
            ours
            and name != state_file.STATE_FILE
            and locate.format_name(storage, path) == self.name
        ):
            state_file.write_state(storage, file, [name], comment=_FOLLOWING)


def unchecked_graph(storage: Storage, prefix: str) -> list[str]:
    """Return a sentence on any graph that TensorFlow 1 saved beside a checkpoint."""
    graph = f"{prefix}.meta"
    return [f"Its graph, {graph}, was not checked."] if storage.kind(graph) else []


BUNDLE = _Bundle()
SAVED_MODEL = _SavedModel()

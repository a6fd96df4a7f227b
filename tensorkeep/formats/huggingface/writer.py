"""Write the weights and the side files of a Hugging Face folder. The weights commit it.

New side files go in before them, so a new folder is whole once it has weights. One that replaces
another follows them, so a failed save leaves the old model with its own configuration.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from tensorkeep.errors import CheckpointError, CheckpointExistsError
from tensorkeep.formats import Index, Storage, WriteOptions
from tensorkeep.formats.huggingface.side_files import (
    ADAPTER_CONFIG,
    is_tokenizer_file,
    weights_name,
)
from tensorkeep.formats.safetensors import writer as safetensors
from tensorkeep.text import quoted


def _differing(storage: Storage, path: str, options: WriteOptions) -> list[str]:
    """Return the side files that are in the folder already, with other contents."""
    return [
        name
        for name, data in options.side_files.items()
        if storage.kind(file := storage.join(path, name))
        and (storage.kind(file) != "file" or storage.read(file, len(data) + 1) != data)
    ]


def check(storage: Storage, path: str, index: Index, options: WriteOptions) -> None:
    """Raise if `index` cannot be written to the folder `path`."""
    if storage.kind(path) not in (None, "directory"):
        raise CheckpointExistsError(
            "this is a file, and huggingface is a folder. Nothing was changed. Choose another path."
        ).at(path)
    safetensors.check(storage, storage.join(path, weights_name(options.side_files)), index, options)
    files = options.side_files
    has_tokenizer = any(map(is_tokenizer_file, files))
    strays = (name for name in storage.names(path) if name not in files)
    if stale := [
        x for x in strays if x == ADAPTER_CONFIG or (has_tokenizer and is_tokenizer_file(x))
    ]:
        raise CheckpointExistsError(
            f"the folder has {quoted(stale)} of another model, which from_pretrained would use "
            "with this one. Nothing was changed. Remove that, or choose another path."
        ).at(path)
    if not options.overwrite and (others := _differing(storage, path, options)):
        raise CheckpointExistsError(
            f"the folder has another {quoted(others)}. Nothing was changed. Choose another path, "
            "or replace that with overwrite=True (--overwrite)."
        ).at(path)


class FolderWriter(safetensors.SafetensorsWriter):
    def __init__(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> None:
        limit = options.max_shard_bytes or safetensors.DEFAULT_SHARD_BYTES
        file = storage.join(path, weights_name(options.side_files))
        super().__init__(storage, file, index, replace(options, max_shard_bytes=limit))
        self._folder = path

    def _commit(self) -> None:
        storage, folder, files = self._storage, self._folder, self.options.side_files
        changed = _differing(storage, folder, self.options)
        new = [name for name in files if not storage.kind(storage.join(folder, name))]
        before = storage.version(self.path)
        try:
            for name in new:
                storage.replace_file(storage.join(folder, name), files[name])
            super()._commit()
        except BaseException:
            with suppress(CheckpointError):
                is_undone = not self._stage.is_sent and storage.version(self.path) == before
                for name in new if is_undone else ():
                    storage.remove(storage.join(folder, name))
            raise
        for name in changed:
            storage.replace_file(storage.join(folder, name), files[name])
        self.path = folder

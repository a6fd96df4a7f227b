"""Write a Hugging Face folder: safetensors, with the model's configuration and tokenizer files.

Such a folder is read as the safetensors that it holds, so this format finds nothing itself.
"""

from __future__ import annotations

from tensorkeep.formats import Format, Index, Reader, Storage, WriteOptions, Writer
from tensorkeep.formats.safetensors import SAFETENSORS

__all__: list[str] = []


class _HuggingFace(Format):
    name = "huggingface"
    writable = True
    compressions = ()
    has_shards = True
    is_model_folder = True

    def locate(self, storage: Storage, path: str) -> list[str]:
        return []

    def open(self, storage: Storage, path: str) -> Reader:
        return SAFETENSORS.open(storage, path)

    def plan(self, reader: Reader, path: str, options: WriteOptions) -> WriteOptions:
        from tensorkeep.formats.huggingface.contents import plan

        return plan(reader, path, options)

    def check(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> None:
        from tensorkeep.formats.huggingface.writer import check

        check(storage, path, index, options)

    def create(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> Writer:
        from tensorkeep.formats.huggingface.writer import FolderWriter

        self.check(storage, path, index, options)
        return FolderWriter(storage, path, index, options).begin()

    def delete(self, storage: Storage, path: str) -> None:
        from tensorkeep.formats.huggingface.side_files import WEIGHT_FILES

        for name in WEIGHT_FILES:
            SAFETENSORS.delete(storage, storage.join(path, name))
        storage.remove_if_empty(path)


HUGGING_FACE = _HuggingFace()

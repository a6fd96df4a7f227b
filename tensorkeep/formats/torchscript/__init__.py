"""Read the weights of what torch.jit.save writes. The archive's code is only searched as text."""

from __future__ import annotations

from tensorkeep.errors import UnsupportedFormatError
from tensorkeep.formats import Reader, Storage
from tensorkeep.formats.pytorch import archive_kind
from tensorkeep.formats.singlefile.format import HEAD_BYTES, FileFormat
from tensorkeep.formats.singlefile.sources import PinnedFile

__all__: list[str] = []

#: torch's other programs, which are recognised only to be refused: what each is, and its loader.
_REFUSED = {
    "export": ("a program of torch.export (.pt2)", "torch.export.load(path).state_dict"),
    "flatbuffer": ("TorchScript as a flatbuffer", "torch.jit.load(path).state_dict()"),
    "early torchscript": (
        "TorchScript from torch 1.2 or earlier",
        "torch.jit.load(path).state_dict()",
    ),
}


def _kind(storage: Storage, path: str, head: bytes) -> str | None:
    return "flatbuffer" if head[4:8] == b"PTMF" else archive_kind(storage, path, head)


class _TorchScript(FileFormat):
    name = "torchscript"
    is_last_resort = True

    def recognises(self, storage: Storage, path: str, head: bytes) -> bool:
        return _kind(storage, path, head) in ("torchscript", *_REFUSED)

    def open_file(self, file: PinnedFile) -> Reader:
        from tensorkeep.formats.torchscript.reader import open_file

        kind = _kind(file.storage, file.path, file.read(0, min(file.size, HEAD_BYTES)))
        if kind in _REFUSED:
            what, weights = _REFUSED[kind]
            raise UnsupportedFormatError(
                f"this is {what}, which this release does not read. If you trust it, save its "
                f"weights with torch.save({weights}, new_path)."
            ).at(file.path)
        return open_file(file)


TORCHSCRIPT = _TorchScript()

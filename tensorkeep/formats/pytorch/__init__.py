"""Read what torch.save writes, without torch and without running anything in the file.

`layouts` finds the pickle and the storages, `pickles` turns the pickle into inert records,
`allow_list` picks out the tensors and plain values, and `trees` gives them their keys. The other
formats that hold pickles are built on the same modules.
"""

from __future__ import annotations

import re
from contextlib import suppress

from tensorkeep.errors import CorruptCheckpointError, UnsupportedFormatError
from tensorkeep.formats import Index, Storage, WriteOptions, Writer
from tensorkeep.formats.reader import Reader, damage
from tensorkeep.formats.singlefile.format import HEAD_BYTES, FileFormat
from tensorkeep.formats.singlefile.sources import PinnedFile, first_zip_member

__all__: list[str] = []

_MAGIC = 0x1950A86A20F9469CFC6C
#: That number as pickle protocols 2 and 3, 4 and 5, and 0 and 1 write it.
_LEGACY = re.compile(
    rb"\x80.(\x95.{8})?\x8a\x0a%b|L%d" % (re.escape(_MAGIC.to_bytes(10, "little")), _MAGIC),
    re.DOTALL,
)
#: By the name of a member, the kinds of archive that torch writes. The first that fits is meant.
_ARCHIVES = {
    "export": r"(?m)^([^/\n]*/archive_format|serialized_exported_program\.json)$",
    "torchscript": r"(?m)^[^/\n]*/constants\.pkl$",
    "save": r"(?m)^[^/\n]*/data\.pkl$",
    "early torchscript": r"(?m)\A[^/\n]*/version$(?s:.*)^[^/\n]*/model\.json$",
}
_FIRST_MEMBER = re.compile(rb"[^/]*/(?:data\.pkl|version|byteorder|data/\d+|(code|extra)/.*)")


def archive_kind(storage: Storage, path: str, head: bytes) -> str | None:
    """Return which of torch's zip archives a file is, whole or damaged, as `_ARCHIVES` names it."""
    first = first_zip_member(head) or b""
    if first.endswith(b".npy") or not (b"/" in first or first.startswith(b"serialized_")):
        return None
    # torch.save begins with its pickle, uncompressed. TorchScript's classes are in __torch__.
    if first.partition(b"/")[2] == b"data.pkl" and head[8] == 0 and b"c__torch__" not in head:
        return "save"
    from tensorkeep.formats.singlefile.zips import member_names

    with suppress(CorruptCheckpointError, UnsupportedFormatError):
        names = "\n".join(member_names(PinnedFile.open(storage, path)))
        return next((kind for kind, mark in _ARCHIVES.items() if re.search(mark, names)), None)
    found = _FIRST_MEMBER.fullmatch(first)
    return found and ("torchscript" if found[1] else "save")


def layout_of(head: bytes) -> str | None:
    """Return the layout that a torch file with these first bytes would have."""
    if head.startswith(b"PK\x03\x04"):
        return "zip"
    if _LEGACY.match(head):
        return "legacy"
    # The first member of the tar may come after an extended header.
    if head[257:262] == b"ustar" and b"sys_info\0" in (head[:9], head[1024:1033]):
        return "tar"
    return None


class TorchFormat(FileFormat):
    name = "torch"
    can_read_twice = True
    endings = (".pt", ".pth", ".bin")
    writable = True
    needs_tree = True

    def recognises(self, storage: Storage, path: str, head: bytes) -> bool:
        if path.endswith(".distcp"):  # Many torch files in a row, which torch-dcp reads.
            return False
        if (layout := layout_of(head)) != "zip":
            return layout is not None
        return archive_kind(storage, path, head) == "save"

    def open_file(self, file: PinnedFile) -> Reader:
        from tensorkeep.formats.pytorch.reader import open_file

        if (layout := layout_of(file.read(0, min(file.size, HEAD_BYTES)))) is None:
            raise damage(file.path, "it does not begin as a torch file does")
        return open_file(file, layout)

    def check(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> None:
        from tensorkeep.formats.pytorch.writer import check

        check(storage, path, index, options)

    def create(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> Writer:
        from tensorkeep.formats.pytorch.writer import TorchWriter

        self.check(storage, path, index, options)
        return TorchWriter(storage, path, index, options).begin()


TORCH = TorchFormat()

"""Read what torch.save writes, without torch and without running anything in the file.

`layouts` finds the pickle and the storages, `pickles` turns the pickle into inert records,
`allow_list` picks out the tensors and plain values, and `trees` gives them their keys.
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
_FIRST_MEMBER = re.compile(rb"[^/]*/(data\.pkl|version|byteorder|data/\d+)")


def _layout(head: bytes) -> str | None:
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
    endings = (".pt", ".pth", ".bin")
    writable = True
    needs_tree = True

    def recognises(self, storage: Storage, path: str, head: bytes) -> bool:
        if path.endswith(".distcp"):  # Many torch files in a row, which torch-dcp reads.
            return False
        if (layout := _layout(head)) != "zip":
            return layout is not None
        first = first_zip_member(head) or b""
        if b"/" not in first or first.endswith(b".npy"):
            return False
        if first.partition(b"/")[2] != b"data.pkl":  # An early writer's order, or zipped again.
            from tensorkeep.formats.singlefile.zips import member_names

            with suppress(CorruptCheckpointError, UnsupportedFormatError):
                names = member_names(PinnedFile.open(storage, path))
                return any(name.partition("/")[2] == "data.pkl" for name in names)
        return _FIRST_MEMBER.fullmatch(first) is not None

    def open_file(self, file: PinnedFile) -> Reader:
        from tensorkeep.formats.pytorch.reader import open_file

        if (layout := _layout(file.read(0, min(file.size, HEAD_BYTES)))) is None:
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

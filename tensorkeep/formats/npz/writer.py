"""Write an npz archive: a `.npy` member for each tensor, and the seal before the directory."""

from __future__ import annotations

import io
import warnings

import numpy as np

from tensorkeep import dtypes
from tensorkeep.dtypes import Array
from tensorkeep.errors import CheckpointWarning
from tensorkeep.formats import Index, Storage
from tensorkeep.formats.npz.reader import COMMENT, member_name
from tensorkeep.formats.singlefile import seal
from tensorkeep.formats.singlefile.writer import FileWriter, check_file
from tensorkeep.formats.singlefile.zip_writer import ZipBuilder
from tensorkeep.formats.storage.local_files import OutputFile
from tensorkeep.formats.writer import WriteOptions, refuse_contents
from tensorkeep.regions import Shape
from tensorkeep.skeletons import other_leaves
from tensorkeep.text import is_utf8, quoted


def check(storage: Storage, path: str, index: Index, options: WriteOptions) -> None:
    """Raise if `index` cannot be written to `path` as an npz archive."""
    problems = {}
    for key in index.tensors:
        if "\0" in key or not is_utf8(key) or len(key.encode()) > 4000:
            problems[key] = "it cannot be a name in a zip archive. Rename it."
        elif (name := member_name(key).removesuffix(".npy")) != key and name in index.tensors:
            problems[key] = f"it would be stored as {name!r}, which is another key. Rename it."
        elif key.endswith(".npy") and key.removesuffix(".npy") in index.tensors:
            problems[key] = "NumPy would take it for the key without the ending. Rename it."
    check_file(storage, path, "npz", options, problems)


class NpzWriter(FileWriter):
    """Writes numbers straight into their members. Strings, whose sizes come late, lie last."""

    def __init__(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> None:
        super().__init__(storage, path, index, options)
        self._archive = ZipBuilder(self._stage)

    def _create_files(self) -> None:
        super()._create_files()
        self._place(0, ())
        for key, info in self.index.tensors.items():
            if info.nbytes is not None:
                descr = info.numpy_dtype.str if info.dtype in dtypes.NUMPY else f"|V{info.itemsize}"
                head = _npy_header(descr, info.shape)
                self._places[key] = 0, self._archive.add(member_name(key), head, info.nbytes).start

    def _store(self, key: str, file: OutputFile, offset: int, data: memoryview) -> int:
        return self._archive.write(file, offset, data)

    def _commit(self) -> None:
        infos, carried = self.index.tensors, {}
        for key in filter(self._strings.__contains__, infos):
            values = self._strings[key]
            if infos[key].dtype == dtypes.STRING and _fits_fixed_width(values):
                self._add_strings(key, np.array(values.ravel().tolist(), "S"))
            else:
                carried[key] = values
        if names := [member_name(key) for key in infos if key not in carried]:
            entries = seal.Seal(self.index, self._tiles, carried).entries()
            text = entries[seal.TEXT].encode()
            place = (self._archive.end, len(text), entries[seal.CHECKSUM].encode())
            self._archive.finish(names, text, COMMENT % place)
        elif infos or self.index.metadata or any(map(other_leaves, self.index.tree)):
            problem = "NumPy opens no archive that has this and no array. Add an array."
            refuse_contents(self.path, "npz", dict.fromkeys(infos or ["the tree"], problem))
        else:
            self._archive.finish()
        self._publish(0, self.path)
        self._finish()
        if escaped := [name for key in infos if (name := member_name(key)[:-4]) != key]:
            warnings.warn(
                f"{self.path!r}: some keys would lead out of the folder when unzipped, so other "
                f"programs see them as {quoted(escaped, 3)}. Rename them to avoid that.",
                CheckpointWarning,
                stacklevel=2,
            )

    def _add_strings(self, key: str, padded: Array) -> None:
        head = _npy_header(padded.dtype.str, self.index.tensors[key].shape)
        start = self._archive.add(member_name(key), head, padded.nbytes).start
        with self._stage.local.edit(self._stage.file(0)) as file:
            self._archive.write(file, start, padded.tobytes())


def _npy_header(descr: str, shape: Shape) -> bytes:
    out = io.BytesIO()
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(out, header)
    return out.getvalue()


def _fits_fixed_width(values: Array) -> bool:
    """Tell whether strings can be stored as a NumPy array of fixed width.

    NumPy pads with NULs, so it would lose any at the end, and one long string pads all.
    """
    lengths = [len(element) for element in values.flat]
    modest = max(lengths, default=0) * len(lengths) <= max(1 << 20, 16 * sum(lengths))
    return modest and not any(element.endswith(b"\0") for element in values.flat)

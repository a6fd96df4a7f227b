"""A writable format that uses only the public interface, as another package would define it.

b"RAW1" | u32 length of the header | the header, as JSON | each tensor's bytes, in order
"""

import json
import os

import numpy as np

import tensorkeep as tk
from tensorkeep.formats import Format, Index, Reader, Task, Writer


class Raw(Format):
    name = "raw"
    writable = True
    endings = (".raw",)
    run_file = "weights.raw"
    compressions = ()

    def locate(self, storage, path):
        return [path] if storage.kind(path) == "file" and storage.read(path, 4) == b"RAW1" else []

    def open(self, storage, path):
        data = storage.read(path, 1 << 30)
        offset, arrays = 8 + int.from_bytes(data[4:8], "little"), {}
        try:
            for key, dtype, shape in json.loads(data[8:offset]):
                arrays[key] = np.ndarray(shape, dtype, data, offset)
                offset += arrays[key].nbytes
        except (TypeError, ValueError) as error:
            raise tk.CorruptCheckpointError(f"{path} is cut short.", path=path) from error
        return RawReader(path, arrays)

    def check(self, storage, path, index, options):
        if storage.kind(path) and not options.overwrite:
            raise tk.CheckpointExistsError(f"{path} exists.", path=path)

    def create(self, storage, path, index, options):
        self.check(storage, path, index, options)
        return RawWriter(storage, path, index, options)

    def delete(self, storage, path):
        storage.remove(path)


class RawReader(Reader):
    checksummed = False

    def __init__(self, path, arrays):
        tensors = {key: tk.TensorInfo(a.dtype.name, a.shape) for key, a in arrays.items()}
        super().__init__("raw", path, Index(tensors))
        self.arrays = arrays

    def read_tasks(self, items):
        return [Task.of(lambda item=item: self.fetch(item)) for item in items]

    def fetch(self, item):
        item.out[...] = item.region.view(self.arrays[item.key])


class RawWriter(Writer):
    def __init__(self, storage, path, index, options):
        super().__init__(path, index, options)
        self.storage = storage
        self.arrays = {key: np.empty(i.shape, i.dtype) for key, i in index.tensors.items()}

    def _write(self, blocks):
        for block in blocks:
            block.region.view(self.arrays[block.key])[...] = block.values

    def _commit(self):
        header = json.dumps([[k, a.dtype.name, a.shape] for k, a in self.arrays.items()]).encode()
        parts = [b"RAW1", len(header).to_bytes(4, "little"), header]
        self.storage.make_directories(os.path.dirname(self.path) or os.curdir)
        self.storage.replace_file(
            self.path, b"".join(parts + [a.tobytes() for a in self.arrays.values()])
        )

    def _abort(self):
        pass


RAW = Raw()

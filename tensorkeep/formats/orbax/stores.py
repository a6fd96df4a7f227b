"""The key-value store that holds Orbax's arrays: plain files, or an OCDBT database.

The B-tree names the files that hold its values. tensorstore is shown one node at a time, in memory,
so that every such name is known to lie inside the folder before anything is read from it, and
every value's size is known before it is decoded. Nodes have checksums; values outside them do not.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any
from urllib.parse import unquote

from tensorkeep import protos
from tensorkeep.errors import InvalidArgumentError, UnsupportedFormatError
from tensorkeep.formats import Storage
from tensorkeep.formats.limits import MAX_HEADER_BYTES, MAX_TENSORS, check_limit
from tensorkeep.formats.orbax.locate import MANIFEST_FILE
from tensorkeep.formats.orbax.tensorstore import reason, tensorstore_for
from tensorkeep.formats.reader import damage
from tensorkeep.formats.singlefile.sources import PinnedFile, parsing
from tensorkeep.formats.storage import paths
from tensorkeep.formats.storage.local_files import failure

#: Each chunk has a key.
_MAX_KEYS = 10 * MAX_TENSORS


def _path_inside(folder: str, name: str) -> str:
    """Return the path of a file that the checkpoint names, or refuse one that would lead out."""
    parts = re.split(r"[\\/]", unquote(name))  # A web server would take %2e%2e for "..".
    if not parts[0] or ".." in parts or os.path.splitdrive(name)[0] or "\0" in name:
        raise UnsupportedFormatError(
            f"it refers to {name!r}, which is not inside this folder and was not read. Restore it "
            "with Orbax and save it again under plain names."
        ).at(folder)
    return paths.join(folder, name)


class FileStore:
    """A key-value store in which each key is the file of that name in `folder`."""

    def __init__(self, storage: Storage, folder: str) -> None:
        self.storage = storage
        self.folder = folder

    @cached_property
    def total_bytes(self) -> int:
        """The size of all the values."""
        total, paths = 0, [self.folder]
        for path in paths:
            if self.storage.kind(path) != "directory":
                total += self.storage.size(path) or 0
            elif path == self.folder or not self.storage.is_link(path):
                paths += (self.storage.join(path, name) for name in self.storage.names(path))
        return total

    def path(self, key: str) -> str:
        """Return the file to name in an error about `key`."""
        return _path_inside(self.folder, key)

    def size(self, key: str) -> int | None:
        """Return the size of a value, or None if the key is absent."""
        return self.storage.size(self.path(key))

    def read(self, key: str) -> bytes:
        file = PinnedFile.open(self.storage, self.path(key))
        return file.read(0, file.size)

    def spec(self, name: str) -> dict[str, Any] | None:
        """Return a tensorstore spec for the keys under `name`, or None if there can be none."""
        return self.storage.kvstore(self.path(name))


@dataclass(frozen=True, slots=True)
class _FileRange:
    path: str
    offset: int
    size: int


#: Opens each file once, so that all reads are of the same version of it.
_Opener = Callable[[str], PinnedFile]
_Values = dict[str, bytes | _FileRange]


class OcdbtStore(FileStore):
    """A key-value store whose values lie in the nodes of a B-tree, or in files that it names."""

    def __init__(
        self, storage: Storage, folder: str, values: _Values, file: _Opener, base: Any
    ) -> None:
        super().__init__(storage, folder)
        self._values = values
        self._file = file
        #: How tensorstore reaches the folder, or None if it cannot.
        self._base = base
        self.total_bytes = sum(
            each.size if isinstance(each, _FileRange) else len(each) for each in values.values()
        )

    @classmethod
    def open(cls, storage: Storage, folder: str) -> OcdbtStore:
        """Read the manifest and the B-tree of the database's latest version."""
        file, base = cache(partial(PinnedFile.open, storage)), storage.kvstore(folder)
        manifest = file(storage.join(folder, MANIFEST_FILE))
        versions = _parse(folder, manifest.path, MANIFEST_FILE, manifest.read_small()).get(
            "versions"
        )
        if versions is None:
            raise UnsupportedFormatError(
                "this database has numbered manifests, which this release does not read. Restore "
                "it with Orbax and save it again on a local disk."
            ).at(manifest.path)
        root = versions and versions[-1]["root"].get("location")
        return cls(storage, folder, _read_btree(folder, root, file) if root else {}, file, base)

    def path(self, key: str) -> str:
        value = self._values.get(key)
        return (
            value.path if isinstance(value, _FileRange) else paths.join(self.folder, MANIFEST_FILE)
        )

    def size(self, key: str) -> int | None:
        value = self._values.get(key)
        if not isinstance(value, _FileRange):
            return None if value is None else len(value)
        if (size := self._file(value.path).size) < value.offset + value.size:
            raise damage(value.path, f"it has {size:,} bytes, so it is cut short")
        return value.size

    def read(self, key: str) -> bytes:
        value = self._values[key]
        if isinstance(value, _FileRange):
            return self._file(value.path).read(value.offset, value.size)
        return value

    def spec(self, name: str) -> dict[str, Any] | None:
        if self._base is None:
            return None
        return {
            "driver": "ocdbt",
            "base": self._base,
            "path": name,
            "cache_pool": "cache_pool#nodes",
        }


class NewDatabase:
    """Fills an OCDBT database in a local folder, from any threads. The caller syncs its files."""

    def __init__(self, local: Storage, folder: str, target: str) -> None:
        self._target = target
        self._tensorstore = tensorstore_for(target)
        if (base := local.kvstore(folder)) is None:
            raise InvalidArgumentError(
                "tensorstore cannot write to a path that has a backslash or is not UTF-8. Nothing "
                "was written. Choose another."
            ).at(target)
        # Each commit writes the nodes that it changes anew, so they are kept small.
        config = {"max_decoded_node_bytes": 1 << 17, "max_inline_value_bytes": 1024}
        context = self._tensorstore.Context({"file_io_sync": False})
        spec = {"driver": "ocdbt", "base": base, "config": config}
        self._store = self._tensorstore.KvStore.open(spec, context=context).result()

    def put(self, values: Iterable[tuple[str, bytes]]) -> None:
        """Store keys with their values in one commit, and wait for it."""
        transaction = self._tensorstore.Transaction(atomic=True)
        store = self._store.with_transaction(transaction)
        for key, value in values:
            store[key] = value
        try:
            transaction.commit_sync()
        except ValueError as error:
            code = re.search(r"os_error_code='(\d+)'", str(error))
            cause = OSError(int(code[1]), os.strerror(int(code[1]))) if code else None
            raise failure("write", self._target, cause or OSError(reason(error))) from error
        except KeyboardInterrupt:  # The commit goes on, and would make files after the clean-up.
            transaction.future.exception()
            raise


def _read_btree(folder: str, root: str, file: _Opener) -> _Values:
    """Return every key under the node at `root`, with its value or where that is stored."""
    values: _Values = {}
    pending, seen = [(b"", root)], set[_FileRange]()
    for prefix, location in pending:
        span = _file_range(folder, location)
        if span in seen:
            raise damage(span.path, "a node of the database is its own child or has two parents")
        seen.add(span)
        check_limit(span.path, "bytes of metadata", span.size, MAX_HEADER_BYTES)
        data = file(span.path).read(span.offset, span.size)
        # The names in a node are relative to the base of the node's own name.
        base = location.split(":")[1]
        in_memory = f"btreenode:{base}:node:0:{span.size}"
        node = _parse(folder, span.path, f"{unquote(base)}node", data, in_memory)
        for entry in node["entries"]:
            if node["height"]:
                pending.append((prefix + entry["subtree_common_prefix"], entry["location"]))
            else:
                outside = entry.get("indirect_value")
                value = _file_range(folder, outside) if outside else entry["inline_value"]
                values[protos.to_text(prefix + entry["key"])] = value
        check_limit(span.path, "keys", len(values) + len(pending), _MAX_KEYS)
    return values


def _parse(folder: str, path: str, name: str, data: bytes, location: str | None = None) -> Any:
    """Have tensorstore decode a manifest, or the node at `location`, from memory under `name`."""
    tensorstore = tensorstore_for(folder)
    memory = tensorstore.KvStore.open("memory://").result()
    with parsing(path, lambda error: f"the database is damaged ({reason(error)})"):
        memory[name] = data
        return tensorstore.ocdbt.dump(memory, location).result()


def _file_range(folder: str, location: str) -> _FileRange:
    """Parse "kind:base:name:offset:size"."""
    _, base, name, offset, size = location.split(":")
    return _FileRange(_path_inside(folder, unquote(base + name)), int(offset), int(size))

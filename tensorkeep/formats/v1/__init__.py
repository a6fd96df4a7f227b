"""TensorFlow's checkpoints from before the bundle: one sorted table for each shard.

A set of shards is known by its pattern, such as model.ckpt-?????-of-00002, as in state files.
"""

from __future__ import annotations

import os
import re

from tensorkeep.formats import Format, Reader, Storage
from tensorkeep.formats.bundle import unchecked_graph
from tensorkeep.formats.bundle.locate import index_path

__all__: list[str] = []

_ANY = "?????"
_SHARD = re.compile(r"(.*)-([0-9]{5}|\?{5})-of-([0-9]{5}|\?{5})", re.DOTALL)

_VARINT = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
#: A table's first entry has the empty key. Its value opens with field 1 as a message, where a
#: bundle's index has a number. Snappy puts a length and the tag of a literal before all that.
_START = re.compile(rb"(?s)(?:%b(?:.|\xf0.|\xf4..))??\x00\x00%b\n" % (_VARINT, _VARINT))
#: What follows in a file that has tensors: the first one's entry, and its name.
_FIRST_TENSOR = re.compile(rb"%b\n%b\n" % (_VARINT, _VARINT))


def _is_v1(storage: Storage, path: str) -> bool:
    """Tell whether a file is a V1 checkpoint, even one that was cut short."""
    if storage.kind(path) != "file":
        return False
    head = storage.read(path, 4096)
    if (start := _START.match(head)) is None:
        return False
    from tensorkeep.formats.bundle.table import has_magic

    with storage.open(path) as file:
        return bool(_FIRST_TENSOR.match(head, start.end())) or has_magic(file)


def _set_of(path: str) -> str:
    """Return the pattern of the set that the file belongs to, or its own path if it is alone."""
    match = _SHARD.fullmatch(path)
    if match and "?" not in match[2] + match[3] and int(match[3]) > max(int(match[2]), 1):
        return f"{match[1]}-{_ANY}-of-{match[3]}"
    return path


def _files(storage: Storage, path: str) -> list[str]:
    match = _SHARD.fullmatch(path)
    if match is None or match[2] != _ANY or match[3] == _ANY or storage.kind(path):
        return [path]
    return [f"{match[1]}-{shard:05d}-of-{match[3]}" for shard in range(int(match[3]))]


def _sets_with_prefix(storage: Storage, prefix: str) -> list[str]:
    folder, base = os.path.split(prefix)
    found: list[str] = []
    for name in storage.names(folder):
        if (match := _SHARD.fullmatch(name)) and match[1] == base:
            file = storage.join(folder, name)
            if _set_of(file) not in found and _is_v1(storage, file):
                found.append(_set_of(file))
    return found


class _V1(Format):
    name = "tf-v1"

    def locate(self, storage: Storage, path: str) -> list[str]:
        if _is_v1(storage, path):
            return [_set_of(path)]
        kind = storage.kind(path)
        if kind == "file" and path.endswith(".meta"):
            prefix = path.removesuffix(".meta")
            return [] if storage.kind(index_path(prefix)) else self.locate(storage, prefix)
        # As in TensorFlow, a prefix means the bundle if there is one.
        if kind is not None or storage.kind(index_path(path)):
            return []
        match = _SHARD.fullmatch(path)
        if match is None or match[3] == _ANY:
            return _sets_with_prefix(storage, match[1] if match else path)
        pattern = _set_of(path)
        if any(_is_v1(storage, file) for file in _files(storage, pattern)[:2]):
            return [pattern]
        return [each for each in _sets_with_prefix(storage, match[1]) if each == pattern]

    def unchecked(self, storage: Storage, path: str, *, is_inside: bool) -> list[str]:
        return unchecked_graph(storage, path)

    def saved_at(self, storage: Storage, path: str) -> float:
        return max(map(storage.modified, _files(storage, path)))

    def open(self, storage: Storage, path: str) -> Reader:
        from tensorkeep.formats.v1.reader import open_shards

        return open_shards(self.name, storage, path, _files(storage, path))


V1 = _V1()

"""Write safetensors. The header's length is known beforehand, so values go straight to their place.

Strings travel in the first header, whose length is then not known: that file's values are spooled.
Shards never overwrite those that the present index names. They take names of their own, the index
switches to them, and where files can be linked it then switches again, to the usual names.
"""

from __future__ import annotations

import json
import os
import re
import warnings
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from tensorkeep.errors import CheckpointError, CheckpointWarning
from tensorkeep.executor import batches
from tensorkeep.formats import Index, Origin
from tensorkeep.formats.safetensors.reader import DTYPES, METADATA, plain_metadata
from tensorkeep.formats.singlefile import shards
from tensorkeep.formats.singlefile.format import files_of
from tensorkeep.formats.singlefile.seal import Seal, Shard
from tensorkeep.formats.singlefile.shards import INDEX_SUFFIX
from tensorkeep.formats.singlefile.writer import FileWriter, check_file
from tensorkeep.formats.storage import Storage, staging
from tensorkeep.formats.writer import WriteOptions, refuse_contents
from tensorkeep.text import is_utf8

_CODES = {name: code for code, name in DTYPES.items()}
#: The safetensors library reads no longer header.
_MAX_HEADER_BYTES = 100_000_000
DEFAULT_SHARD_BYTES = 5_000_000_000


def check(storage: Storage, path: str, index: Index, options: WriteOptions) -> None:
    """Raise if `index` cannot be written to `path` as safetensors."""
    problems = {}
    for key, info in index.tensors.items():
        if info.itemsize is not None and info.dtype not in _CODES:
            problems[key] = f"safetensors cannot store {info.dtype}. Cast it."
        elif key == METADATA or not is_utf8(key):
            problems[key] = "it cannot be a safetensors key. Rename it."
    single = path.removesuffix(INDEX_SUFFIX)
    check_file(storage, single, "safetensors", options, problems)
    check_file(storage, single + INDEX_SUFFIX, "safetensors", options, {})


class SafetensorsWriter(FileWriter):
    """Writes one file, or shards and their index."""

    def __init__(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> None:
        self._single = path.removesuffix(INDEX_SUFFIX)
        self._stem = self._single.removesuffix(".safetensors")
        wants_index = path != self._single
        limit = options.max_shard_bytes or (DEFAULT_SHARD_BYTES if wants_index else 1 << 63)
        sizes = {k: size for k, v in index.tensors.items() if (size := v.nbytes) is not None}
        # The widest elements come first, which keeps each of them aligned.
        self._groups = [
            sorted(keys, key=lambda key: -(index.tensors[key].itemsize or 0))
            for keys, _ in batches(sizes, sizes.__getitem__, limit)
        ] or [[]]
        sharded = bool(sizes) and (wants_index or len(self._groups) > 1)
        self._save = os.urandom(8).hex() if sharded else None
        self._spools = len(sizes) < len(index.tensors)
        self._placed: list[str] = []
        # Accelerate and Transformers 4 refuse metadata that lacks this, and ours has the seal.
        self._labels = {} if "format" in plain_metadata(index) else {"format": "pt"}
        super().__init__(storage, self._single + INDEX_SUFFIX * sharded, index, options)

    def _create_files(self) -> None:
        super()._create_files()
        for number, keys in enumerate(self._groups):
            if number == 0 and self._spools:
                self._place("spool", keys)
                self._place(0, ())
            else:
                self._place(number, keys, len(self._header(number)))

    def _seal(self, number: int) -> Seal:
        index, ours = self.index, set(self._groups[number])
        carried = self._strings if number == 0 else {}
        if self._save is None:
            return Seal(index, self._tiles, carried, labels=self._labels)
        tensors = {k: info for k, info in index.tensors.items() if k in ours or k in carried}
        shard = Shard(self._save, len(self._groups), [] if number else list(index.tensors))
        if number:
            index = Index({}, (), index.metadata, Origin(framework=index.origin.framework))
        return Seal(replace(index, tensors=tensors), self._tiles, carried, shard, self._labels)

    def _header(self, number: int) -> bytes:
        entries = self._labels | plain_metadata(self.index) | self._seal(number).entries()
        header: dict[str, Any] = {METADATA: entries}
        offset = 0
        for key in self._groups[number]:
            info = self.index.tensors[key]
            bounds = [offset, offset := offset + (info.nbytes or 0)]
            header[key] = {"dtype": _CODES[info.dtype], "shape": info.shape, "data_offsets": bounds}
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        text += b" " * (-len(text) % 8)
        if len(text) > _MAX_HEADER_BYTES:
            problem = "the header, which holds strings too, would be over the limit of 100 MB."
            culprits = list(self._strings) or [METADATA]
            refuse_contents(self.path, "safetensors", dict.fromkeys(culprits, problem))
        return len(text).to_bytes(8, "little") + text

    def _nbytes(self, keys: Sequence[str]) -> int:
        return sum(self.index.tensors[key].nbytes or 0 for key in keys)

    def _commit(self) -> None:
        storage, stage = self._storage, self._stage
        for number, keys in enumerate(self._groups):
            with stage.local.edit(stage.file(number)) as file:
                file.write(self._header(number))
                if number == 0 and self._spools:
                    for data in self._spooled(0, self._nbytes(keys)):
                        file.write(data)
        with storage.lock(os.path.dirname(self.path), wait=True) as alone:
            check(storage, self.path, Index({}), self.options)
            old = self._present_files()
            self._keep_permissions(old)
            if alone:
                old += [path for path in self._leftovers(old) if path not in old]
            if (alone or storage.remote) and (old or self._save):
                new = [*self._usual_paths(), *self._usual_paths(f".{self._save}")]
                stage.journal([*old, *(path for path in new if not storage.kind(path))])
            # With no lock, another save may put a file of its own under one of these names.
            versions = {path: storage.version(path) for path in old if not alone}
            if self._save is None:
                self._publish(0, self.path)
            else:
                self._publish_shards()
                storage.remove(self._single)  # Until it goes, the path still means that file.
                storage.sync([os.path.dirname(self.path)])
            try:
                if self._placed and self._placed != self._usual_paths():
                    old += self._take_usual_names(old)
                old += self._leftovers(old) if storage.remote else []
                kept = _names([self.path, *self._placed])
                for path in (path for path in old if os.path.basename(path) not in kept):
                    if path not in versions or storage.version(path) == versions[path]:
                        storage.remove(path)
                stage.settle()
            except CheckpointError as error:
                message = f"{self.path} was saved, but some old files remain: {error}"
                warnings.warn(message, CheckpointWarning, stacklevel=2)
            self._finish()

    def _keep_permissions(self, old: Sequence[str]) -> None:
        """Give the new files the permissions of the file or shard that they replace.

        The names may differ, so publishing alone would not do it.
        """
        self._like = old[-1] if old and not self._storage.kind(self._single) else self._single
        for number in range(len(self._groups)):
            self._storage.copy_permissions(self._like, self._stage.file(number))

    def _leftovers(self, old: Sequence[str]) -> list[str]:
        """Return the files that killed saves left behind.

        A shard with a save's id in its name can only be one of them.
        """
        storage, (folder, stem) = self._storage, os.path.split(self._stem)
        marked = re.compile(re.escape(stem) + r"-\d{5,}-of-\d{5,}\.[0-9a-f]{16}\.safetensors")
        # A bucket's folder may take long to list, so a lone file goes by the journals.
        names = (
            storage.names(folder or os.curdir) if old or self._save or not storage.remote else []
        )
        found = [storage.join(folder, name) for name in filter(marked.fullmatch, names)]
        found = [path for path in found if not storage.remote or storage.is_stale(path)]
        return list(dict.fromkeys(found + staging.leftovers(storage, self._single)))

    def _present_files(self) -> list[str]:
        """Return the index that is at the path, and those of its shards that are named after it."""
        index, stem = self._single + INDEX_SUFFIX, os.path.basename(self._stem) + "-"
        if self._storage.kind(index) != "file":
            return []
        with suppress(ValueError):  # A damaged index is replaced like any other.
            named = files_of(self._storage, index)[1:]
            beside = (f for f in named if os.path.dirname(f) == os.path.dirname(index))
            return [index, *(f for f in beside if os.path.basename(f).startswith(stem))]
        return [index]

    def _usual_paths(self, mark: str = "") -> list[str]:
        (folder, stem), count = os.path.split(self._stem), len(self._groups)
        names = (f"{stem}-{n + 1:05d}-of-{count:05d}{mark}.safetensors" for n in range(count))
        return [self._storage.join(folder, name) for name in names]

    def _publish_shards(self) -> None:
        storage, usual, marked = (
            self._storage,
            self._usual_paths(),
            self._usual_paths(f".{self._save}"),
        )
        for number, path in enumerate(marked if any(map(storage.kind, usual)) else usual):
            if storage.remote:  # It is this save's only once the service has said so.
                try:
                    self._stage.publish(number, path, replace=False)
                except FileExistsError:
                    self._stage.publish(number, path := marked[number], replace=True)
                self._placed.append(path)
            else:
                self._placed.append(path)
                self._stage.publish(number, path, replace=True)
        staging.require_kept(storage, self._placed[0], self.path)
        self._stage_index(self._placed)
        self._publish("index", self.path)

    def _take_usual_names(self, old: Sequence[str]) -> list[str]:
        """Link the shards to their usual names and switch the index to those, if possible.

        Returns the names that are no longer needed.
        """
        storage, usual, link = self._storage, self._usual_paths(), self._stage.file("link")
        if any(storage.kind(path) and path not in old for path in usual):
            return []
        for placed, path in zip(self._placed, usual, strict=True):
            if not storage.link(placed, link):
                return []
            storage.publish(link, path, replace=True)
        self._stage_index(usual)
        self._stage.publish("index", self.path, replace=True)  # The index there is this save's.
        unneeded, self._placed = self._placed, usual
        return unneeded

    def _stage_index(self, paths: Sequence[str]) -> None:
        names = map(os.path.basename, paths)
        files = {key: name for keys, name in zip(self._groups, names, strict=True) for key in keys}
        metadata = {"total_size": self._nbytes(list(files)), shards.SAVE_ID: self._save}
        text = json.dumps({"metadata": metadata, "weight_map": files}, indent=2) + "\n"
        with self._stage.local.create(self._stage.file("index")) as file:
            file.write(text.encode())
        self._storage.copy_permissions(self._like, file.path)

    def _abort(self) -> None:
        with closing(self._stage), suppress(CheckpointError):
            if self._stage.is_sent:
                return
            named = _names(self._present_files() if self._placed else [])
            for path in self._placed:
                if os.path.basename(path) not in named:
                    self._storage.remove(path)
            self._stage.settle()


def _names(files: Sequence[str]) -> set[str]:
    """Return the names of files in one folder, which its spelling cannot make unequal."""
    return set(map(os.path.basename, files))

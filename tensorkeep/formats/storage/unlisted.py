"""Tell what lies at the user's URL where nothing can be listed.

Such a service may give one answer for a missing file and a forbidden one. That is taken to mean
"missing" only while something else at the URL can be read.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress

from tensorkeep.executor import side_by_side
from tensorkeep.formats.storage.object_store import HiddenError, ObjectStore

#: These files show that the URL is a directory.
_LANDMARKS = (
    "tensorkeep-run.json",
    *("tensorkeep.json", "checkpoint", "saved_model.pb", "variables/variables.index"),
    *("model.safetensors", "model.safetensors.index.json"),
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "_METADATA", "default/_METADATA"),
    *(".metadata", "flax_model.msgpack", "flax_model.msgpack.index.json"),
)
#: How long a trial write is believed, which spares one for each question of a save.
_TRIAL_SECONDS = 10


class Unlisted:
    def __init__(self, objects: ObjectStore, entry: str, threads: int) -> None:
        self._objects, self._entry, self._threads = objects, entry, threads
        #: Whether the caller means to write there, so that a file may be written and read back.
        self.may_write = False
        self._landmarks: list[str] = []
        self._witness: str | None = None
        self._trusted_until = 0.0

    def landmarks(self) -> list[str]:
        """Return the well-known files that are in the URL's directory."""
        self._landmarks = self._landmarks or self._search()
        return self._landmarks

    def _search(self) -> list[str]:
        files = [f"{self._entry}/{name}" for name in _LANDMARKS]
        there = side_by_side(self._is_readable, files, self._threads)
        return [name for name, found in zip(_LANDMARKS, there, strict=True) if found]

    def is_admitted(self) -> bool:
        """Tell whether the URL can be read at present. Credentials expire, so this asks anew."""
        if time.monotonic() < self._trusted_until:
            return True
        files = (self._witness, self._entry, f"{self._entry}.index")
        if any(self._is_readable(each) for each in files if each):
            return True
        self._landmarks = self._search()
        if self._landmarks:
            return True
        # Rights may be granted for the folder around the URL, or for the URL's own.
        if self.may_write and any(self._reads_back(self._entry + each) for each in (".", "/.")):
            self._trusted_until = time.monotonic() + _TRIAL_SECONDS
            return True
        return False

    def _is_readable(self, inner: str) -> bool:
        with suppress(HiddenError):
            stat = self._objects.contains(inner) and self._objects.stat(self._objects.key(inner))
            if stat and stat.kind == "file":
                self._witness = inner
                return True
        return False

    def _reads_back(self, start: str) -> bool:
        objects, inner = self._objects, f"{start}tensorkeep-trial-{os.urandom(8).hex()}"
        if objects.contains(inner):
            with suppress(PermissionError):
                objects.put_unlisted(key := objects.key(inner), b"")
                try:
                    return objects.stat(key) is not None
                finally:
                    with suppress(PermissionError):
                        objects.delete(key)
        return False

"""Tell which blocks of tied tensors need storing.

An origin only claims that keys are tied: a conversion may since have given them different values.
So the bytes decide, by a digest too long to collide.
"""

from __future__ import annotations

import hashlib
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Literal

from tensorkeep.formats.index import Index
from tensorkeep.regions import Region


class Ties:
    def __init__(self, index: Index, pieces: Callable[[str], Sequence[Region]]) -> None:
        #: From each key that may share its storage, to the key under whose number that is kept.
        self.leaders: dict[str, str] = {}
        #: For each key, the regions in which it differs from what its group has stored.
        self.differences: dict[str, set[Region]] = defaultdict(set)
        self._digests: dict[tuple[str, Region], bytes] = {}
        self._lock = threading.Lock()
        for tie in index.origin.ties:
            keys = [key for key in tie if key in index.tensors and key not in self.leaders]
            forms = {key: (index.tensors[key], pieces(key)) for key in keys}
            if len(forms) > 1 and all(form == forms[keys[0]] for form in forms.values()):
                self.leaders |= dict.fromkeys(keys, keys[0])

    def compare(self, key: str, region: Region, data: memoryview) -> Literal["new", "same", "own"]:
        """Say whether these are the group's first bytes for the region, the same, or others."""
        if key not in self.leaders:
            return "new"
        digest, place = hashlib.sha256(data).digest(), (self.leaders[key], region)
        with self._lock:
            if place not in self._digests:
                self._digests[place] = digest
                return "new"
            if self._digests[place] == digest:
                return "same"
            self.differences[key].add(region)
            return "own"

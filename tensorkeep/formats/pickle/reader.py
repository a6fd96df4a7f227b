"""Read a file of one pickle, or of several in a row, which load as a list."""

from __future__ import annotations

from dataclasses import replace

from tensorkeep.errors import CheckpointError
from tensorkeep.formats.pickle import DEFLATED, begins_pickle
from tensorkeep.formats.pickle.inflating import inflated
from tensorkeep.formats.pickle.objects import PickleLoader
from tensorkeep.formats.pytorch.layouts import Contents
from tensorkeep.formats.pytorch.pickles import MALFORMED, Budget
from tensorkeep.formats.pytorch.reader import open_pickled
from tensorkeep.formats.reader import Reader, unread_bytes
from tensorkeep.formats.singlefile.format import HEAD_BYTES
from tensorkeep.formats.singlefile.sources import PinnedFile, read_all


def open_file(file: PinnedFile) -> Reader:
    return open_pickled("pickle", file, _read, plain_objects=True)


def _read(file: PinnedFile, budget: Budget) -> Contents:
    is_deflated = bool(DEFLATED.match(file.read(0, min(file.size, 3))))
    source = inflated(file) if is_deflated else file
    loader = PickleLoader(source, budget)
    roots = [loader.load(0)]
    while (end := loader.position) < source.size:
        try:
            roots.append(loader.load(end))
        except MALFORMED as error:
            head = read_all(source, end, min(end + HEAD_BYTES, source.size))
            if isinstance(error, CheckpointError) or begins_pickle(head):
                raise
            break
    notices = unread_bytes(file.path, end, source.size, "after its last pickle")
    contents = loader.contents(roots if len(roots) > 1 else roots[0], notices)
    return replace(contents, checksummed=is_deflated)

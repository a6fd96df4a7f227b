"""List every checkpoint in a folder and beneath it, whole or damaged. No tensors are read."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import dataclass, field

from tensorkeep.errors import CheckpointError
from tensorkeep.formats import Storage
from tensorkeep.formats.discovery import ledger, resolve
from tensorkeep.formats.discovery.state_file import STATE_FILE
from tensorkeep.formats.registry import all_formats
from tensorkeep.formats.singlefile import shards

#: A sharded V1 checkpoint's path has question marks for this number.
_V1_SHARD = re.compile(r"-\d{5}(?=-of-\d{5}\Z)")


@dataclass(slots=True)
class Listing:
    #: Paths that open. One that a ledger lists is here even if it is gone.
    checkpoints: list[str] = field(default_factory=list)
    #: By path, what is wrong with a ledger, a state file or a folder.
    failures: dict[str, CheckpointError] = field(default_factory=dict)
    #: Unfinished saves, files of no checkpoint, and what a state file lists though it is gone.
    others: list[str] = field(default_factory=list)


def contents_of(storage: Storage, directory: str) -> Listing:
    """Walk `directory`, following each link once. Hidden folders are left out."""
    found, seen, waiting = Listing(), set[str](), [directory]
    while waiting:
        folder = waiting.pop()
        if (place := storage.canonical(folder)) in seen:
            continue
        seen.add(place)
        try:
            with storage.remembering():
                waiting += reversed(_visit(storage, folder, found))
        except CheckpointError as error:
            found.failures[folder] = error
    found.checkpoints = list(dict.fromkeys(found.checkpoints))
    return found


def _visit(storage: Storage, folder: str, found: Listing) -> list[str]:
    """Add what is directly in `folder`, and return its sub-folders that are yet to be seen."""
    names = [name for name in storage.names(folder) if not name.startswith(".")]
    formats = all_formats()
    if any(f.unfinished_mark and f.unfinished_mark in os.path.basename(folder) for f in formats):
        found.others.append(folder)
        return []
    if known := {name for each in formats for name in each.own_entries(storage, folder)}:
        found.checkpoints.append(folder)
    if ledger.LEDGER in names:
        known |= {ledger.LEDGER, *_visit_run(storage, folder, found)}
    state_file = storage.join(folder, STATE_FILE)
    if STATE_FILE not in known and storage.kind(state_file) == "file":
        known.add(STATE_FILE)
        try:
            found.checkpoints.append(resolve.find(storage, state_file).path)
            listed = resolve.resolved_state(storage, state_file).all_model_checkpoint_paths
            found.others += (path for path in listed if not resolve.exactly_at(storage, path))
        except CheckpointError as error:
            found.failures[state_file] = error
    paths = {name: storage.join(folder, name) for name in names if name not in known}
    inner = {name for name, path in paths.items() if storage.kind(path) == "directory"}
    files = [name for name in paths if name not in inner]
    here = resolve.checkpoints_among(storage, folder, files)
    found.checkpoints += here
    parts = set(here)
    for index in (path for path in here if path.endswith(shards.INDEX_ENDINGS)):
        with suppress(CheckpointError):
            parts.update(shards.read_index(storage, index).paths())
    for path in (paths[name] for name in files):
        stem, _, ending = path.rpartition(".")
        is_of_bundle = stem in parts and ending.startswith(("index", "data-"))
        if not is_of_bundle and parts.isdisjoint([path, _V1_SHARD.sub("-?????", path)]):
            found.others.append(path)
    return [path for name, path in paths.items() if name in inner]


def _visit_run(storage: Storage, folder: str, found: Listing) -> list[str]:
    """Add the steps that a run's ledger knows of, and return the names of their folders."""
    try:
        run = ledger.read(storage, folder) or ledger.Ledger()
    except CheckpointError as error:
        found.failures[storage.join(folder, ledger.LEDGER)] = error
        return []
    found.checkpoints += (ledger.path_of(storage, folder, entry) for entry in run.entries)
    unfinished = (ledger.step_folder(storage, folder, entry.step) for entry in run.pending_delete)
    found.others += filter(storage.kind, unfinished)
    return [f"step-{entry.step}" for entry in (*run.entries, *run.pending_delete)]

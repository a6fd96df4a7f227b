"""The directory of a training run: a folder for each step, and the ledger that lists them.

    run/tensorkeep-run.json    {"crc32c":"XXXXXXXX","run":{...}}, the checksum being of the rest
    run/step-1000/             a native checkpoint, or a folder that holds one of another format

A checkpoint belongs to the run once the ledger lists it. The ledger holds no paths, only steps, so
a run can be moved, and nothing outside it can be reached. Every checkpoint opens without it.
"""

from __future__ import annotations

import json
import math
import operator
import re
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any

from tensorkeep.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CheckpointWarning,
    CorruptCheckpointError,
    LaterReleaseError,
    StorageError,
)
from tensorkeep.formats import Storage
from tensorkeep.formats.checksums import crc32c
from tensorkeep.formats.limits import MAX_HEADER_BYTES
from tensorkeep.formats.reader import needs_upgrade
from tensorkeep.formats.registry import (
    Format,
    Location,
    format_named,
    format_names,
    formats_at,
    get_format,
)
from tensorkeep.text import quoted

LEDGER = "tensorkeep-run.json"
VERSION = 1
MAX_STEP = 2**63 - 1

_STEP_FOLDER = re.compile(r"step-(0|[1-9][0-9]{0,18})")


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One step of a run."""

    step: int
    format: str = "native"
    #: When it was saved, in seconds since 1970.
    time: float = 0.0
    #: The size of its values, or 0 if that is not known.
    nbytes: int = 0
    metrics: Mapping[str, float] = field(default_factory=dict)
    pinned: bool = False
    #: Spared for good by `keep_checkpoint_every_n_hours`.
    periodic: bool = False
    #: It failed its checks when it was last read.
    damaged: bool = False
    #: It may share files with other steps.
    incremental: bool = False

    @cached_property
    def text(self) -> bytes:
        """Its JSON. It is kept, since each save writes every entry of the ledger twice."""
        found = {each.name: getattr(self, each.name) for each in fields(self)}
        if not self.incremental:
            del found["incremental"]
        return _dumps(found | {"metrics": metrics_json(self.metrics)})


class _Joiner:
    """Joins the JSON of entries, carrying on from the last result if they begin with its."""

    _last: tuple[tuple[Entry, ...], bytes] = ((), b"")

    def join(self, entries: tuple[Entry, ...]) -> bytes:
        known, text = self._last
        if len(known) > len(entries) or not all(map(operator.is_, known, entries)):
            known, text = (), b""
        text = b",".join([*filter(None, [text]), *(each.text for each in entries[len(known) :])])
        self._last = entries, text
        return text


_JOINER = _Joiner()


@dataclass(frozen=True, kw_only=True)
class Ledger:
    """The list of a run's steps."""

    #: In order of their steps.
    entries: tuple[Entry, ...] = ()
    #: Being written or being deleted. Nothing is ever deleted that was not first noted here.
    pending_delete: tuple[Entry, ...] = ()
    #: From when `keep_checkpoint_every_n_hours` counts.
    began: float = 0.0
    #: The last writer's retention settings.
    policy: Mapping[str, Any] = field(default_factory=dict)
    #: A random name for the writer that last took the run, and has not closed it.
    writer: str = ""

    @cached_property
    def text(self) -> bytes:
        """The contents of its file."""
        entries, unwanted = _JOINER.join(self.entries), _Joiner().join(self.pending_delete)
        rest = _dumps({"began": self.began, "policy": self.policy, "writer": self.writer})[1:]
        body = b'{"version":%d,"entries":[%s],"unwanted":[%s],%s}\n' % (
            VERSION,
            entries,
            unwanted,
            rest,
        )
        return _envelope(body) + body


def step_folder(storage: Storage, directory: str, step: int) -> str:
    return storage.join(directory, f"step-{step}")


def location_of(storage: Storage, directory: str, entry: Entry) -> Location:
    folder, format = step_folder(storage, directory, entry.step), get_format(entry.format)
    path = storage.join(folder, format.run_file) if format.run_file else folder
    return Location(storage, path, format)


def path_of(storage: Storage, directory: str, entry: Entry) -> str:
    return location_of(storage, directory, entry).path


def run_format(name: object) -> Format | None:
    """Return the format of that name, if there is one and a run can be kept in it."""
    found = format_named(name)
    return found if found and found.run_file is not None else None


def is_run(storage: Storage, directory: str) -> bool:
    return storage.kind(storage.join(directory, LEDGER)) == "file"


def version(storage: Storage, directory: str) -> object:
    """Return a value that changes with the ledger. Take it before reading that."""
    return storage.version(storage.join(directory, LEDGER))


def write(storage: Storage, directory: str, ledger: Ledger, replaced: object) -> None:
    """Replace the ledger whose `version` is `replaced`, or raise FileExistsError."""
    storage.swap_file(storage.join(directory, LEDGER), ledger.text, replaced)


def _dumps(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode()


def metrics_json(metrics: Mapping[str, float]) -> dict[str, float | str]:
    """Return metrics for JSON, with NaN and infinity as text."""
    return {name: x if math.isfinite(x) else repr(x) for name, x in metrics.items()}


def _envelope(body: bytes) -> bytes:
    return b'{"crc32c":"%08x","run":' % crc32c(body)


def read(storage: Storage, directory: str, expected: Ledger | None = None) -> Ledger | None:
    """Return the ledger, or None if there is none. Raises `CorruptCheckpointError`.

    If the file holds the `expected` ledger, it need not be parsed.
    """
    file = storage.join(directory, LEDGER)
    start = len(_envelope(b""))
    try:
        data = storage.read(file, MAX_HEADER_BYTES)
        if expected is not None and data == expected.text:
            return expected
        if data[:start] != _envelope(data[start:]):
            raise ValueError("it fails its checksum")
        document = json.loads(data)["run"]
        if (version := document["version"]) != VERSION:
            problem = f"it has version {version!r}, and this release reads version {VERSION}"
            raise needs_upgrade(file, problem)
        for entry in (*document["entries"], *document["unwanted"]):
            if not run_format(name := entry["format"]):
                problem = f"a step has the unknown format {name!r:.60}, which may be a plug-in's"
                raise needs_upgrade(file, problem)
        return _ledger(document)
    except FileNotFoundError:
        return None
    except LaterReleaseError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, EOFError) as error:
        raise CorruptCheckpointError(f"{file} is damaged: {error}.", path=file) from error


def _ledger(document: Any) -> Ledger:
    entries, pending_delete = (
        tuple(map(_entry, document[name])) for name in ("entries", "unwanted")
    )
    steps = [each.step for each in entries]
    if steps != sorted(set(steps) - {each.step for each in pending_delete}):
        raise ValueError("its steps are repeated or out of order")
    return Ledger(
        entries=entries,
        pending_delete=pending_delete,
        began=_seconds(document["began"]),
        policy=dict(document["policy"]),
        writer=str(document["writer"]),
    )


def _entry(stored: Any) -> Entry:
    counts = {name: stored[name] for name in ("step", "nbytes")}
    if not all(type(count) is int and 0 <= count <= MAX_STEP for count in counts.values()):
        raise ValueError("a step or a size is out of range")
    return Entry(
        format=stored["format"],
        time=_seconds(stored["time"]),
        metrics={name: float(value) for name, value in stored["metrics"].items()},
        incremental=bool(stored.get("incremental")),
        **counts,
        **{flag: bool(stored[flag]) for flag in ("pinned", "periodic", "damaged")},
    )


def _seconds(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError("a time is out of range")
    return float(value)


def read_or_rebuild(storage: Storage, directory: str) -> Ledger | None:
    """Return the ledger or, with a warning if it is lost or damaged, one made from the folders.

    Nothing then says who wrote them or what was pinned, so all of them are pinned.
    """
    try:
        if (ledger := read(storage, directory)) is not None:
            return ledger
        problem = f"{storage.join(directory, LEDGER)} is missing."
        if not (entries := _scan(storage, directory, step_folders(storage, directory))):
            return None
        if (ledger := read(storage, directory)) is not None:  # A writer has just begun.
            return ledger
    except CorruptCheckpointError as error:
        problem = str(error)
        if not (entries := _scan(storage, directory, step_folders(storage, directory))):
            raise CorruptCheckpointError(
                f"{error} No checkpoint was found beside it. To begin afresh, delete it.",
                path=error.path,
            ) from error
    warnings.warn(
        f"{problem} The run's steps were taken from its folders instead. Their metrics are not "
        "known, and they stay pinned until you unpin them.",
        CheckpointWarning,
        stacklevel=2,
    )
    return Ledger(entries=entries, began=max(each.time for each in entries))


def step_folders(storage: Storage, directory: str) -> list[int]:
    """Return the steps that have a folder, in order, whatever the ledger says."""
    matches = filter(None, map(_STEP_FOLDER.fullmatch, storage.names(directory)))
    return sorted(int(match[1]) for match in matches if int(match[1]) <= MAX_STEP)


def has_lookalikes(storage: Storage, directory: str) -> bool:
    """Tell whether a run holds names that a step's path could be the prefix of, as step-1.index."""
    names = storage.names(directory)
    return any(name.startswith("step-") and not _STEP_FOLDER.fullmatch(name) for name in names)


def _scan(storage: Storage, directory: str, steps: Iterable[int]) -> tuple[Entry, ...]:
    """Return a pinned entry for each of the steps whose folder has a checkpoint, even a damaged."""
    entries = []
    for step in steps:
        time = storage.modified(step_folder(storage, directory, step))
        names = filter(run_format, format_names())
        guesses = (Entry(step=step, format=name, time=time, pinned=True) for name in names)
        with storage.remembering():
            entries += [e for e in guesses if _exists(location_of(storage, directory, e))][:1]
    return tuple(entries)


def _exists(at: Location) -> bool:
    try:
        return bool(
            at.storage.kind(at.format.commit_file(at.path)) or at.format.locate(at.storage, at.path)
        )
    except CheckpointError as error:
        return isinstance(error, CorruptCheckpointError)


def mark_missing(storage: Storage, directory: str, entries: Iterable[Entry]) -> list[Entry]:
    """Return the entries, with those whose folders are gone marked as damaged."""
    steps = set(step_folders(storage, directory))
    if storage.remote and not steps:  # A web server may not list its files.
        return list(entries)
    return [each if each.step in steps else replace(each, damaged=True) for each in entries]


def warn_of_newer(storage: Storage, directory: str, run: Ledger) -> None:
    """Name the steps after the run's last that are in its directory and not in its ledger."""

    def beyond(known: Ledger, steps: Iterable[int]) -> list[int]:
        last = known.entries[-1].step if known.entries else -1
        pending_delete = {each.step for each in known.pending_delete}
        return [step for step in steps if step > last and step not in pending_delete]

    newer = []
    with suppress(StorageError, CorruptCheckpointError):  # Not everyone who can read may list.
        if steps := beyond(run, step_folders(storage, directory)):
            # A trainer notes a step before it makes the folder, and may have done both since.
            steps = beyond(read(storage, directory) or run, steps)
            newer = [n for n in steps if storage.names(step_folder(storage, directory, n))]
    if not newer:
        return
    problem = "steps that are newer than its ledger"
    advice = f"To make them part of the run, delete {LEDGER}, which loses the run's metrics"
    if not is_run(storage, directory):
        problem, advice = (
            f"no {LEDGER} that lists its steps",
            "If a CheckpointManager wrote them, a new one takes them up again",
        )
    warnings.warn(
        f"{directory!r} has {problem}, which were passed over: {quoted(reversed(newer))}. "
        f"Open such a step by its own folder. {advice}.",
        CheckpointWarning,
        stacklevel=3,
    )


def newest(storage: Storage, directory: str) -> Location:
    """Return the run's newest checkpoint, passing over only those that it notes as damaged."""
    run = read_or_rebuild(storage, directory) or Ledger()
    warn_of_newer(storage, directory, run)
    if not (entries := run.entries):
        raise CheckpointNotFoundError(
            "this run has no checkpoint yet. Wait for its first save."
        ).at(directory)
    entry = next((each for each in reversed(entries) if not each.damaged), entries[-1])
    path = path_of(storage, directory, entry)
    if entry is not entries[-1]:
        message = f"{directory}: step {entries[-1].step} is damaged, so {path} was taken instead."
        warnings.warn(message, CheckpointWarning, stacklevel=2)
    if not (found := formats_at(storage, path)):
        raise CheckpointNotFoundError(
            "this is the run's newest checkpoint, but it is gone. Open the run again, or pass an "
            "earlier step's folder."
        ).at(path)
    return found[0]


def delete_step(storage: Storage, directory: str, entry: Entry) -> None:
    """Delete what saving `entry` writes, whole, damaged or half written. Anything else stays."""
    folder, at = step_folder(storage, directory, entry.step), location_of(storage, directory, entry)
    if storage.is_link(folder) or storage.kind(folder) == "file":
        return
    at.format.discard(storage, at.path)
    storage.remove_if_empty(folder)
    if not storage.remote and storage.kind(folder) and not storage.names(folder):
        raise StorageError("could not delete this empty folder.").at(folder)

"""Say what a file is when it is not the checkpoint that was expected, and what to do about it."""

from __future__ import annotations

import difflib
import os
import re
from contextlib import suppress

from tensorkeep.errors import CheckpointError, CorruptCheckpointError, UnsupportedFormatError
from tensorkeep.formats.reader import damage
from tensorkeep.formats.storage import Storage
from tensorkeep.text import quoted

_AGAIN = "Download it again."
#: What a failed download leaves: how it begins, what it is, and the next step.
_STAND_INS = (
    (rb"\Z", "this file is empty, as after a failed download or save", _AGAIN),
    (
        rb"version https://(git-lfs|hawser)\.",
        "this is a Git LFS pointer, not the file that it points to",
        "Run `git lfs install` and `git lfs pull` in its repository.",
    ),
    (
        rb"(\.\./)*(\.git)?/annex/objects/",
        "this is a git-annex pointer, not the file that it points to",
        "Run `git annex get` on it.",
    ),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)",
        "this is an HTML or XML page, such as an error, login or preview page",
        "Download it again from the link to the raw file, signed in if the site asks for that.",
    ),
    (rb"\0{512}", "this file begins with zeros, like a download that has not finished", _AGAIN),
)
_UNPACK = "Unpack it, and pass what is inside."
_OTHER_KINDS = (
    (
        rb"\x1f\x8b|BZh\d|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!|\x04\x22M\x18|\]\0\0|ZF0x",
        "a compressed file",
        _UNPACK,
    ),
    (rb"PK\x03\x04", "a zip archive of other files", _UNPACK),
    (rb".{257}ustar", "a tar archive", _UNPACK),
    (rb"\x80[\x02-\x05]", "a damaged Python pickle, by the look of it", _AGAIN),
    (rb"node \{\s+name:", "a TensorFlow graph as text", "Save the frozen graph in binary."),
)
#: What browsers and file managers add to a name.
_ADDED = re.compile(r"(?i) ?\(\d+\)|( -)? copy( \d+)?|\.(crdownload|part|download|incomplete)\Z")


def _head(storage: Storage, path: str) -> bytes | None:
    with suppress(FileNotFoundError, CheckpointError):
        return storage.read(path, 1024)
    return None


def stand_in(storage: Storage, path: str, keys: tuple[str, ...] = ()) -> NotDownloadedError | None:
    """Return the error for a file that is only what a failed download left, if it is."""
    head = _head(storage, path)
    for pattern, problem, advice in _STAND_INS if head is not None else ():
        if re.match(pattern, head or b""):
            message = f"{path}: {problem}. {advice}"
            return NotDownloadedError(message, path=path, keys=keys, problem=problem)
    return None


class NotDownloadedError(CorruptCheckpointError, UnsupportedFormatError):
    """Such a file is both damaged and of no format, so a handler of either catches this."""


def unknown(storage: Storage, path: str, known: str) -> CheckpointError:
    """Return the error for a file that no format recognises."""
    head = _head(storage, path) or b""
    kinds = (each[1:] for each in _OTHER_KINDS if re.match(each[0], head, re.DOTALL))
    kind, advice = next(kinds, (None, "Check that it is the file you meant, and that it is whole."))
    return stand_in(storage, path) or UnsupportedFormatError(
        f"this is {f'{kind}, and ' if kind else ''}not a checkpoint in a format that this release "
        f"reads ({known}). {advice}"
    ).at(path)


def missing(storage: Storage, path: str, problem: str, *keys: str) -> CorruptCheckpointError:
    """Return the error for an absent file of a checkpoint, naming any that may be it, renamed."""
    folder, name = os.path.split(path)
    if storage.is_link(path):
        problem += " (it is a symbolic link to a file that is not there)"
    elif partners := _partners(name, storage.names(folder or os.curdir)):
        problem += f" (if {quoted(partners, 3)} belongs with it, rename the files to match)"
    return damage(path, problem, keys)


def _partners(name: str, names: list[str]) -> list[str]:
    plain = _ADDED.sub("", name)
    if renamed := [other for other in names if other != name and _ADDED.sub("", other) == plain]:
        return renamed
    # Half of a bundle: the other halves that have no partner of their own, and renamed siblings.
    halves = [(m[1], m[2], m[0]) for n in names if (m := re.fullmatch(r"(.*)\.(index|data-.*)", n))]
    ours = re.fullmatch(r"(.*)\.(index|data-.*)", name)
    if ours is None:
        return []
    paired = {s for s, half, _ in halves if half == "index"}
    paired &= {s for s, half, _ in halves if half != "index"}
    lone = [n for s, half, n in halves if half == ours[2] and s not in paired]
    same = _ADDED.sub("", ours[1])
    siblings = [n for s, _, n in halves if s != ours[1] and _ADDED.sub("", s) == same]
    return siblings + difflib.get_close_matches(name, set(lone) - set(siblings), cutoff=0)

"""Every error and warning of tensorkeep.

Each error is a `CheckpointError` and also the fitting builtin. Its message names the file, the
key, the cause and the next step; its attributes hold the same facts for programs.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Self

from tensorkeep.text import printable


class CheckpointError(Exception):
    """The base of our errors. `path` is the file at fault, and `keys` the tensors concerned."""

    def __init__(self, message: str, *, path: str | None = None, keys: Iterable[str] = ()) -> None:
        super().__init__("\n".join(map(printable, message.split("\n"))))
        self.path = path
        self.keys = tuple(keys)

    def at(self, path: str, keys: Iterable[str] = ()) -> Self:
        """Name the file at fault, in `path` and at the head of the message, and any `keys`.

        This is for tensorkeep's own use, and is not public.
        """
        self.path, self.keys = path, tuple(keys) or self.keys
        self.args = (f"{printable(path)}: {self}",)
        return self

    @property
    def key(self) -> str | None:
        """The first of `keys`, if there is one."""
        return self.keys[0] if self.keys else None

    def __str__(self) -> str:
        # KeyError would quote the message, and OSError would rewrite it.
        return str(self.args[0])


class CheckpointNotFoundError(CheckpointError, FileNotFoundError, ValueError):
    """No checkpoint is at the path. Also a ValueError, which TensorFlow's Saver raises."""


class CheckpointExistsError(CheckpointError, FileExistsError):
    """The target path holds something that may not be replaced."""


class CorruptCheckpointError(CheckpointError, ValueError):
    """A file of a checkpoint is damaged, cut short, missing or from another save.

    `problem` is what is wrong with the file at `path`, without the keys or the advice.
    """

    def __init__(
        self,
        message: str,
        *,
        path: str | None = None,
        keys: Iterable[str] = (),
        problem: str | None = None,
    ) -> None:
        super().__init__(message, path=path, keys=keys)
        self.problem = problem or message


class UnsupportedFormatError(CheckpointError, ValueError):
    """A format, a format version or a feature of one that this release cannot read or write."""


class LaterReleaseError(UnsupportedFormatError):
    """A checkpoint is intact, but needs a later release of tensorkeep.

    A `CheckpointManager` never treats this as damage.
    """


class UnintelligibleError(CorruptCheckpointError, LaterReleaseError):
    """An index passes its checksum but cannot be parsed.

    It was written that way, so it may be from a faulty writer or from a later release.
    """


class AmbiguousError(CheckpointError, ValueError):
    """A path or a name could mean several things, which `candidates` lists."""

    def __init__(
        self,
        message: str,
        *,
        path: str | None = None,
        keys: Iterable[str] = (),
        candidates: Iterable[str] = (),
    ) -> None:
        super().__init__(message, path=path, keys=keys)
        self.candidates = tuple(candidates)


class MissingKeyError(CheckpointError, KeyError):
    """The checkpoint does not hold what was asked for."""


class NoObjectGraphError(MissingKeyError, ValueError):
    """An object-based checkpoint was needed, and this one is name-based."""


@dataclass(frozen=True, slots=True)
class Mismatch:
    """One reason why one variable cannot be restored."""

    kind: Literal["missing", "ambiguous", "shape", "dtype", "outputs"]
    name: str
    keys: tuple[str, ...]
    message: str


class MismatchError(CheckpointError, ValueError):
    """The variables do not fit the checkpoint; `mismatches` has every reason. None was changed."""

    def __init__(
        self, message: str, *, path: str | None = None, mismatches: Iterable[Mismatch] = ()
    ) -> None:
        self.mismatches = tuple(mismatches)
        super().__init__(message, path=path, keys=(k for m in self.mismatches for k in m.keys))


class MissingVariablesError(MismatchError, MissingKeyError):
    """A `MismatchError` in which at least one variable has no stored value."""


class InterruptedRestoreError(CheckpointError, RuntimeError):
    """A restore failed after its checks had passed; `changed` names the variables that it set."""

    def __init__(
        self, message: str, *, path: str | None = None, changed: Iterable[str] = ()
    ) -> None:
        super().__init__(message, path=path)
        self.changed = tuple(changed)


class RestoreAssertionError(CheckpointError, AssertionError):
    """A restore matched less than the caller asserted."""


class InvalidArgumentError(CheckpointError, ValueError):
    """An argument has a value that cannot be honoured."""


class InvalidTypeError(InvalidArgumentError, TypeError):
    """An argument, or a leaf of a tree, has a type that cannot be used."""


class RuleError(InvalidArgumentError):
    """A rule is malformed, matches nothing, collides or cannot be applied."""


class FailedPreconditionError(CheckpointError, RuntimeError):
    """The call is valid, but not in the present state, such as after the session is closed."""


class ResourceExhaustedError(CheckpointError, MemoryError):
    """There is not enough memory. If a device's limit is the cause, `device` names it."""

    def __init__(
        self,
        message: str,
        *,
        path: str | None = None,
        keys: Iterable[str] = (),
        device: str | None = None,
        needed_bytes: int | None = None,
        limit_bytes: int | None = None,
    ) -> None:
        super().__init__(message, path=path, keys=keys)
        self.device = device
        self.needed_bytes = needed_bytes
        self.limit_bytes = limit_bytes


class DeadlineExceededError(CheckpointError, TimeoutError):
    """A save or a restore outlasted its session's timeout, and was stopped with nothing changed."""


class StorageError(CheckpointError, OSError):
    """The file system refused: a full disk, no permission, an I/O error. `errno` tells which."""

    def __init__(self, message: str, *, path: str | None = None, errno: int | None = None) -> None:
        super().__init__(message, path=path)
        self.errno = errno


class CheckpointWarning(UserWarning):
    """The base of our warnings."""

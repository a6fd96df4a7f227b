"""The filters that `inspect` and `diff` share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tensorkeep.errors import InvalidArgumentError
from tensorkeep.graph_mapping.patterns import Pattern
from tensorkeep.saver.analysis.roles import ROLES, Entry, Role
from tensorkeep.text import nearest_hint, quoted

Patterns = str | Iterable[str] | None


class Selection:
    """A pattern may fit a key, an object path or a name. A scope ends at a slash or a dot."""

    def __init__(self, include: Patterns, exclude: Patterns, role: Role | Iterable[Role] | None):
        self._include = {text: _forms(text) for text in _listed(include)}
        self._exclude = [form for text in _listed(exclude) for form in _forms(text)]
        self._roles = _listed(role) or ROLES
        if not set(self._roles) <= set(ROLES):
            raise InvalidArgumentError(f"role is {role!r}, and must be among {quoted(ROLES)}.")

    def check(self, entries: Sequence[Entry], where: str) -> None:
        """Refuse an `include` that matches nothing, which would look like a clean result."""
        for text, forms in self._include.items():
            if not _fits(forms, entries):
                hint = nearest_hint(text, {t for e in entries for t in (e.path, e.name) if t})
                raise InvalidArgumentError(
                    f"{where}: {text!r} matches no key, scope or name{hint}. "
                    "To match a part of one, put * around it.",
                    path=where,
                )

    def takes(self, *entries: Entry) -> bool:
        """Judge one tensor, which has several entries where checkpoints call it differently."""
        return (
            any(entry.role in self._roles for entry in entries)
            and not _fits(self._exclude, entries)
            and (not self._include or any(_fits(f, entries) for f in self._include.values()))
        )


def _listed(texts: Patterns) -> Sequence[str]:
    return [texts] if isinstance(texts, str) else list(texts or ())


def _forms(text: str) -> list[Pattern]:
    try:
        dotted = [] if text.startswith("re:") else [Pattern(f"{text.removesuffix('.')}.*")]
        return [Pattern(text), *dotted]
    except ValueError as error:
        raise InvalidArgumentError(f"{error}. Mend the pattern.") from error


def _fits(forms: Sequence[Pattern], entries: Sequence[Entry]) -> bool:
    return any(f.matches(t) for f in forms for e in entries for t in (e.key, e.path, e.name) if t)

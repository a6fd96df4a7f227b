"""Filter tensors by pattern and role, for `inspect` and `diff`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tensorkeep.errors import InvalidArgumentError
from tensorkeep.graph_mapping.patterns import Pattern
from tensorkeep.saver.analysis.describe import ROLES, Role, TensorEntry
from tensorkeep.text import nearest_hint, quoted

Patterns = str | Iterable[str] | None


class Selection:
    """Chooses tensors by role, and by the same patterns that rules use."""

    def __init__(self, include: Patterns, exclude: Patterns, role: Role | Iterable[Role] | None):
        try:
            self._include = list(map(Pattern, _listed(include)))
            self._exclude = list(map(Pattern, _listed(exclude)))
        except ValueError as error:
            raise InvalidArgumentError(f"{error}. Mend the pattern.") from error
        #: The patterns that select no scope, path or name, and so are matched against raw keys.
        self._by_key: set[Pattern] = set()
        self._roles = _listed(role) or ROLES
        if not set(self._roles) <= set(ROLES):
            raise InvalidArgumentError(f"role is {role!r}, and must be among {quoted(ROLES)}.")

    def check(self, entries: Sequence[TensorEntry], where: str) -> None:
        """Resolve the patterns against all the entries. Call this before `takes`.

        An `include` that matches nothing raises: an empty result would look like a clean one.
        """
        self._by_key = {p for p in self._include + self._exclude if not self._matches([p], entries)}
        for pattern in self._include:
            if not self._includes(pattern, entries):
                known = {text for e in entries for text in (e.path, e.name, *e.tied_to) if text}
                hint = nearest_hint(pattern.text, known)
                raise InvalidArgumentError(
                    f"{pattern.text!r} matches no key, scope or name{hint}. To match a part of "
                    "one, put * around it."
                ).at(where)

    def _matches(self, patterns: Sequence[Pattern], entries: Sequence[TensorEntry]) -> bool:
        return any(
            p.matches(e.key) if p in self._by_key else p.selects(e.key, e.path, e.name)
            for p in patterns
            for e in entries
        )

    def _includes(self, pattern: Pattern, entries: Sequence[TensorEntry]) -> bool:
        """Match as `_matches` does, or by a tied path, or as a last resort by any other path.

        `exclude` must not: an optimizer lists every weight, and a diff would then compare none.
        """
        paths = (
            path
            for entry in entries
            for path in entry.other_paths
            if pattern in self._by_key or path in entry.tied_to
        )
        return self._matches([pattern], entries) or any(map(pattern.matches, paths))

    def takes(self, *entries: TensorEntry) -> bool:
        """Tell whether a tensor is chosen. In a diff, pass its entry from each checkpoint."""
        return (
            any(entry.role in self._roles for entry in entries)
            and not self._matches(self._exclude, entries)
            and (not self._include or any(self._includes(p, entries) for p in self._include))
        )


def _listed(texts: Patterns) -> Sequence[str]:
    return [texts] if isinstance(texts, str) else list(texts or ())

"""The patterns by which rules choose keys, object paths and names."""

from __future__ import annotations

import re

from tensorkeep.graph_mapping.names import object_path

_REGEX = "re:"


class Pattern:
    """Matches a whole text or a scope of it: `dense` matches `dense/kernel`, not `dense_1`.

    `*` stands for any text, slashes included. After the prefix `re:` comes a regular expression
    instead, which may match anywhere. Raises ValueError if it is malformed.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self._is_regex = text.startswith(_REGEX)
        if self._is_regex:
            source = text.removeprefix(_REGEX)
        else:
            source = "(.*?)".join(map(re.escape, _plain(text).split("*")))
            source = rf"\A{source}(?=/|\Z)"
        try:
            self._regex = re.compile(source, re.DOTALL)
        except re.error as error:
            raise ValueError(f"{source!r} is not a regular expression ({error})") from error

    def matches(self, text: str) -> bool:
        return self._regex.search(text) is not None

    def replace(self, text: str, replacement: str) -> str:
        """Replace what matches. Each `*` of `replacement` is what the same `*` here stood for."""
        if self._is_regex:
            try:
                return self._regex.sub(replacement, text)
            except (re.error, IndexError) as error:
                raise ValueError(f"{replacement!r} is not a valid replacement ({error})") from error
        first, *others = _plain(replacement).split("*")
        if len(others) > self._regex.groups:
            raise ValueError(f"{replacement!r} has more stars than {self.text!r}")
        match = self._regex.match(text)
        if match is None:
            return text
        start = first + "".join(a + b for a, b in zip(match.groups(), others, strict=False))
        rest = text[match.end() :]
        return start + rest if start else rest.removeprefix("/")


def _plain(text: str) -> str:
    """People paste whole keys, and write scopes with a slash at the end."""
    return object_path(text).removesuffix("/")

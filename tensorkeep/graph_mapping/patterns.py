"""The patterns by which rules choose keys, object paths and names."""

from __future__ import annotations

import re

from tensorkeep.graph_mapping.names import object_path

_REGEX = "re:"


#: The plain characters with which an anchored regular expression begins, less any that may repeat.
_LITERAL_START = re.compile(r"(?:\^|\\A)((?:(?:[\w/-]|\\\W)(?![?*{]))*)")


def prefix_of(text: str) -> str:
    """Return what every key, path or name begins with that the pattern `text` matches."""
    if not text.startswith(_REGEX):
        return object_path(text).partition("*")[0].rstrip("/.")
    start = None if "|" in text else _LITERAL_START.match(text, len(_REGEX))
    return re.sub(r"(?s)\\(.)", r"\1", start[1]) if start else ""


class Pattern:
    """Matches a whole text or a scope of it: `dense` matches `dense/kernel` and `dense.weight`.

    It does not match `dense_1`. With a slash or a dot at its end, only that may follow the scope.
    `*` stands for any text, slashes included. After the prefix `re:` comes a regular expression
    instead, which may match anywhere. Raises ValueError if it is malformed.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self._is_regex = text.startswith(_REGEX)
        if self._is_regex:
            sources = [text.removeprefix(_REGEX)]
        else:
            # People paste whole keys. The slash comes first so that a star takes in any dots.
            plain = object_path(text)
            scopes = [(plain.removesuffix("/"), r"/|\Z"), (plain.removesuffix("."), r"\.")]
            sources = [
                rf"\A{'(.*?)'.join(map(re.escape, scope.split('*')))}(?={end})"
                for scope, end in scopes[: 1 if plain.endswith("/") else 2]
            ]
        try:
            self._regexes = [re.compile(source, re.DOTALL) for source in sources]
        except re.error as error:
            raise ValueError(f"{sources[0]!r} is not a regular expression ({error})") from error

    def _match(self, text: str) -> re.Match[str] | None:
        return self._regexes[0].search(text) or self._regexes[-1].match(text)

    def matches(self, text: str) -> bool:
        return self._match(text) is not None

    def captures(self, text: str) -> tuple[str, ...]:
        """Return what each star, or each group of a regular expression, matches in `text`."""
        return match.groups("") if (match := self._match(text)) else ()

    def selects(self, key: str, path: str, name: str | None) -> bool:
        """Tell whether this selects a tensor, by its object path, its name or its whole key.

        Only a pattern that selects nothing is tried on the scopes of keys too: Keras 3 stores a
        model's weights under its optimizer's keys.
        """
        is_key = object_path(key) == object_path(self.text)
        return is_key or self.matches(path) or bool(name and self.matches(name))

    def replace(self, text: str, replacement: str) -> str:
        """Return `text` with the matching part replaced.

        Each `*` of `replacement` is what the same `*` of the pattern matched.
        """
        if self._is_regex:
            try:
                return self._regexes[0].sub(replacement, text)
            except (re.error, IndexError) as error:
                raise ValueError(f"{replacement!r} is not a valid replacement ({error})") from error
        plain = object_path(replacement)
        separator = plain[-1] if plain.endswith(("/", ".")) else ""
        first, *others = plain.removesuffix(separator).split("*")
        if len(others) > self._regexes[0].groups:
            raise ValueError(f"{replacement!r} has more stars than {self.text!r}")
        if (match := self._match(text)) is None:
            return text
        start = first + "".join(a + b for a, b in zip(match.groups(), others, strict=False))
        rest = text[match.end() :]
        if not start:
            return re.sub(r"\A(/|\.\.?)", "", rest)  # An object path doubles its dots.
        return start + (separator + rest[1:] if separator and rest else rest)

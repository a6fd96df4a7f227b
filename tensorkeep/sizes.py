"""Sizes in bytes, as people write them."""

from __future__ import annotations

import re

from tensorkeep.errors import InvalidArgumentError


def parse_size(size: object, name: str) -> int:
    """Return the bytes in 5_000_000, "5MB" or "5MiB". `name` is the argument's, for the error."""
    match = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) *(?:([KMGT])(I?))?B?", str(size).strip().upper())
    nbytes = 0
    if match:
        unit = (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ")
        nbytes = round(float(match[1]) * unit)
    if nbytes < 1:
        raise InvalidArgumentError(
            f"{name} is {size!r:.60}. Give bytes above 0, or text such as 5GB or 200MiB."
        )
    return nbytes

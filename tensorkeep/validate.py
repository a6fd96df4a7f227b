"""Check the values of settings, naming the setting at fault."""

from __future__ import annotations

import numbers
import operator
import re
from typing import Any

from tensorkeep.errors import InvalidArgumentError, InvalidTypeError
from tensorkeep.lazy import np

INT32 = 2**31 - 1
#: The most threads, and the most devices of a type.
MAX_COUNT = 10_000


def integer(name: str, value: Any, least: int = -INT32 - 1, most: int = INT32) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InvalidTypeError(f"{name} must be an integer, not {value!r:.60}.")
    if not least <= (whole := operator.index(value)) <= most:
        raise InvalidArgumentError(f"{name} is {whole}, and must be {least} to {most}.")
    return whole


def number(name: str, value: Any, *, zero: bool) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise InvalidTypeError(f"{name} must be a number, not {value!r:.60}.")
    amount: Any = value
    if not 0 <= amount <= 2**43 or (amount == 0 and not zero):
        least = "0 or more" if zero else "above 0"
        raise InvalidArgumentError(f"{name} is {value}, and must be finite and {least}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidTypeError(f"{name} must be True or False, not {value!r:.60}.")
    return bool(value)


def listed(name: str, value: Any) -> list[Any]:
    if not isinstance(value, list | tuple):
        raise InvalidTypeError(f"{name} must be a list, not {value!r:.60}.")
    return list(value)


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

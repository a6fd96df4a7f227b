"""Check the types and values of arguments. Each error names the argument at fault."""

from __future__ import annotations

import numbers
import operator
import re
from collections.abc import Collection
from typing import Any

from tensorkeep.errors import InvalidArgumentError, InvalidTypeError
from tensorkeep.lazy import np

INT32 = 2**31 - 1
#: The most threads, and the most devices of a type.
MAX_COUNT = 10_000


def instance(name: str, value: object, kind: Any, wanted: str) -> None:
    """Require an instance of `kind`, a type or a union. `wanted` describes it, as in "a dict"."""
    if not isinstance(value, kind):
        raise _wrong_type(name, value, wanted)


def choice(name: str, value: object, choices: Collection[object]) -> None:
    """Require one of `choices`, which the error lists."""
    if value not in list(choices):  # A set or a dict would raise for an unhashable value.
        *others, last = map(repr, choices)
        listing = f"{', '.join(others)} or {last}" if others else last
        raise InvalidArgumentError(f"{name} is {value!r:.60}, and must be {listing}.")


def integer(name: str, value: Any, least: int = -INT32 - 1, most: int = INT32) -> int:
    """Return an integer from `least` to `most` as an int."""
    if not _is_number(value, numbers.Integral):
        raise _wrong_type(name, value, "an integer")
    if not least <= (whole := operator.index(value)) <= most:
        raise InvalidArgumentError(f"{name} is {whole}, and must be {least} to {most}.")
    return whole


def count(name: str, value: Any, least: int = 0) -> int:
    """Return an integer of `least` or more as an int. It has no upper limit."""
    if not _is_number(value, numbers.Integral) or int(value) < least:
        raise InvalidArgumentError(f"{name} is {value!r:.60}. Give an integer of {least} or more.")
    return int(value)


def seconds(name: str, value: Any) -> None:
    """Require a duration of 0 or more. Infinity is allowed, and means never."""
    if not (_is_number(value, numbers.Real) and float(value) >= 0):
        raise InvalidArgumentError(f"{name} is {value!r:.60}. Give a number of 0 or more.")


def number(name: str, value: Any, *, zero: bool) -> float:
    """Return a finite, positive number as a float. With `zero` it may also be 0."""
    if not _is_number(value, numbers.Real):
        raise _wrong_type(name, value, "a number")
    if not 0 <= value <= 2**43 or (value == 0 and not zero):
        least = "0 or more" if zero else "above 0"
        raise InvalidArgumentError(f"{name} is {value}, and must be finite and {least}.")
    return float(value)


def flag(name: str, value: Any) -> bool:
    """Return Python's or NumPy's boolean as a bool."""
    instance(name, value, bool | np.bool_, "True or False")
    return bool(value)


def listed(name: str, value: Any) -> list[Any]:
    """Return a list or a tuple as a new list."""
    instance(name, value, list | tuple, "a list")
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


def _is_number(value: object, kind: type) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def _wrong_type(name: str, value: object, wanted: str) -> InvalidTypeError:
    given = f"the class {value.__name__}" if isinstance(value, type) else f"{value!r:.60}"
    return InvalidTypeError(f"{name} must be {wanted}, not {given}.")

"""Rules written as TOML: a `[[rule]]` table for each, with an `op` and that rule's fields."""

from __future__ import annotations

import json
import re
import tomllib
from dataclasses import MISSING, fields
from typing import Any

from tensorkeep.errors import RuleError
from tensorkeep.graph_mapping.rules.operations import Rule
from tensorkeep.text import decode_edited, printable, quoted

_OPS: dict[str, Any] = {
    re.sub(r"(?<!^)(?=[A-Z])", "_", kind.__name__).lower(): kind for kind in Rule.__subclasses__()
}
_HEADER = re.compile(r"""\s*\[\[\s*["']?rule["']?\s*\]\]""")


def parse_rules(data: bytes, path: str) -> list[Rule]:
    """Parse the contents of a rules file. Raises RuleError.

    Windows editors save with a BOM, with CRLF or as UTF-16, and all of those are accepted.
    """
    try:
        text = re.sub(r"\r\n?", "\n", decode_edited(data))
        document = tomllib.loads(text)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise RuleError(
            f"{path}, line {line}: this is not UTF-8. Save it so.", path=path
        ) from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise RuleError(
            f"this is not valid TOML: {error}. Use plain spaces and straight quotes, single ones "
            "around a backslash."
        ).at(path) from error
    tables = document.pop("rule", None)
    if not document and tables is None and "\n# [[rule]]" in text:
        return []  # As `map` writes it when every key is open.
    if document or not tables or not isinstance(tables, list):
        found = f"{quoted(document)} is not understood" if document else "it has no rules"
        raise RuleError(f"{found}. Begin each rule with the line [[rule]].").at(path)
    lines = [n for n, line in enumerate(text.split("\n"), 1) if _HEADER.match(line)]
    known = [f", line {n}" for n in lines] if len(lines) == len(tables) else [""] * len(tables)
    numbered = enumerate(zip(tables, known, strict=True), 1)
    return [_rule(table, f"{path}{line} (rule {number})") for number, (table, line) in numbered]


def _rule(table: Any, place: str) -> Rule:
    op = table.pop("op", None) if isinstance(table, dict) else None
    if not isinstance(op, str) or op not in _OPS:
        raise RuleError(f"{place}: op is {op!r}, and must be one of {', '.join(_OPS)}.")
    allowed = {each.name: each.default is MISSING for each in fields(_OPS[op]) if not each.kw_only}
    unknown = [name for name in table if name not in allowed]
    missing = [name for name, required in allowed.items() if required and name not in table]
    if unknown or missing:
        problem = f"has no field {quoted(unknown)}" if unknown else f"needs {quoted(missing)}"
        raise RuleError(f"{place}: {op} {problem}. Its fields are: {', '.join(['op', *allowed])}.")
    rule: Rule = _OPS[op](**table, place=place)
    return rule


def toml_string(text: str) -> str:
    """Quote `text` so that it reads back the same and does nothing to a terminal."""
    quoted_text = json.dumps(text, ensure_ascii=False)
    return "".join(c if printable(c) == c else f"\\U{ord(c):08x}" for c in quoted_text)


def fill_rule(target: str, value: str) -> list[str]:
    """Return the lines of TOML for one `fill` rule."""
    lines = ["[[rule]]", 'op = "fill"', f"target = {toml_string(target)}"]
    return [*lines, f"value = {toml_string(value)}"]

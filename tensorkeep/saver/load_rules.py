"""Read and write rules files."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from tensorkeep.errors import CheckpointExistsError, InvalidTypeError, RuleError
from tensorkeep.formats.storage import PathLike, StorageOptions, storage_for
from tensorkeep.graph_mapping.rules.operations import MergeLora, Rule
from tensorkeep.graph_mapping.rules.rule_file import parse_rules
from tensorkeep.saver.lora import open_adapter

Rules = PathLike | Rule | Iterable[Rule]

_MAX_RULES_BYTES = 64 << 20


def load_rules(path: PathLike, *, storage_options: StorageOptions = None) -> list[Rule]:
    """Read a TOML rules file."""
    storage, text = storage_for(path, storage_options)
    try:
        data = storage.read(text, _MAX_RULES_BYTES + 1)
    except FileNotFoundError as error:
        raise RuleError("there is no such rules file. Check the path.").at(text) from error
    if len(data) > _MAX_RULES_BYTES:
        raise RuleError("this is over 64 MiB, so no rules file. Check the path.").at(text)
    return parse_rules(data, text)


def write_rules(path: PathLike, text: str, *, overwrite: bool) -> None:
    """Write a rules file. One that differs may hold a person's edits, so it needs `overwrite`."""
    storage, where = storage_for(path)
    data = text.encode()
    if storage.kind(where) and not overwrite:
        if storage.kind(where) == "file" and storage.read(where, len(data) + 1) == data:
            return
        raise CheckpointExistsError(
            f"{where} exists. Choose another path, or replace it with --overwrite.", path=where
        )
    storage.make_directories(os.path.dirname(where))
    storage.replace_file(where, data)


def rules_of(rules: Rules | None, options: StorageOptions = None) -> list[Rule]:
    """Return the rules of a `rules` argument: a path or a URL, a rule, or several."""
    if isinstance(rules, str | bytes | os.PathLike):
        rules = load_rules(rules, storage_options=options)
    found = [] if rules is None else list(rules) if isinstance(rules, Iterable) else [rules]
    if wrong := [each for each in found if not isinstance(each, Rule)]:
        raise InvalidTypeError(f"rules must be a path or a list of rules, not {wrong[0]!r:.60}.")
    opener = partial(open_adapter, options=options)
    return [
        replace(each, _opener=opener) if isinstance(each, MergeLora) and not each._opener else each
        for each in found
    ]

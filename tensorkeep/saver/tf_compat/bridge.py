"""A name-based saver for an object-based checkpoint."""

from __future__ import annotations

import copy
from collections.abc import Mapping

from tensorkeep.errors import InvalidArgumentError, InvalidTypeError
from tensorkeep.formats.storage import PathLike, StorageOptions, storage_for
from tensorkeep.graph_mapping import KeyMapping
from tensorkeep.runtime.session import current_session
from tensorkeep.saver.engine.read import RestorePlan, refusal, unresolved
from tensorkeep.saver.engine.strategy import BaseSaverBuilder
from tensorkeep.saver.open import read_key_mapping
from tensorkeep.saver.tf_compat.saver import ADVICE, Saver, strategy_of
from tensorkeep.saver.tf_compat.var_list import Named, VarList, by_name
from tensorkeep.text import quoted


def saver_from_object_based_checkpoint(
    checkpoint_path: PathLike,
    var_list: VarList | None = None,
    builder: BaseSaverBuilder | None = None,
    names_to_keys: Mapping[str, str] | None = None,
    cached_saver: Saver | None = None,
    *,
    storage_options: StorageOptions = None,
) -> Saver:
    """Return a `Saver` that finds the named variables of `var_list` under their object keys.

    `var_list` defaults to the variables of the present session. `names_to_keys` replaces the
    mapping in the checkpoint, which is then not opened. `cached_saver` is returned if it already
    has these very keys, variables and builder, and otherwise only lends its other settings.

    Unlike TensorFlow this uses `builder`, refuses an ambiguous name, and gives a saver that refuses
    a checkpoint in which one of these names has moved to another key.
    """
    _, where = storage_for(checkpoint_path, storage_options)
    if cached_saver is not None and not isinstance(cached_saver, Saver):
        raise InvalidTypeError(f"cached_saver must be a Saver, not {cached_saver!r:.60}.")
    mapping = names_to_keys
    if mapping is None:
        _, mapping = read_key_mapping(checkpoint_path, storage_options)
    if not isinstance(mapping, Mapping):
        raise InvalidTypeError(f"names_to_keys must be a dict, not {mapping!r:.60}.")
    if var_list is None:
        session = current_session()
        var_list = [] if session is None else session.list_variables()
    named = by_name(var_list)

    ambiguous = mapping.ambiguous if isinstance(mapping, KeyMapping) else {}
    unused = tuple(name for name in mapping if name and name not in named)
    problems = [name for name in named if name not in mapping or name in ambiguous]
    if problems:
        mismatches = tuple(
            unresolved(
                name, ambiguous[name] if name in ambiguous and name in mapping else (), unused, n
            )
            for n, name in enumerate(problems)
        )
        advice = f"{len(named) - len(problems)} of {len(named)} names matched. {ADVICE}"
        raise refusal(where, RestorePlan((), mismatches, unused), advice)
    by_key = {mapping[name]: [each.variable for each in found] for name, found in named.items()}
    if len(by_key) < len(named):
        keys = [mapping[name] for name in named]
        shared = [name for name in named if keys.count(mapping[name]) > 1]
        raise InvalidArgumentError(
            f"{where}: the names {quoted(shared)} map to the same keys. Give each its own.",
            path=where,
            keys=shared,
        )

    saver = Saver(by_key, builder=builder, storage_options=storage_options)
    if isinstance(mapping, KeyMapping):
        saver._looked_up = {mapping[name]: name for name in named if name not in mapping.chosen}
    if cached_saver is None:
        return saver
    strategy = strategy_of(builder, cached_saver._strategy)
    if _identities(cached_saver._named) == _identities(saver._named) and (
        strategy == cached_saver._strategy
    ):
        cached_saver._looked_up = saver._looked_up
        return cached_saver
    other = copy.copy(cached_saver)
    other._named, other._looked_up, other._strategy = saver._named, saver._looked_up, strategy
    other._history = copy.copy(other._history)
    other.recover_last_checkpoints([])
    return other


def _identities(named: Named | None) -> dict[str, set[int]]:
    return {key: {id(each.variable) for each in found} for key, found in (named or {}).items()}

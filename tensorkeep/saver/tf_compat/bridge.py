"""Make a name-based saver for an object-based checkpoint."""

from __future__ import annotations

from collections.abc import Mapping

from tensorkeep import validate
from tensorkeep.errors import InvalidArgumentError
from tensorkeep.formats.storage import PathLike, StorageOptions, storage_for
from tensorkeep.graph_mapping import KeyMapping
from tensorkeep.graph_mapping.match import match_keys
from tensorkeep.runtime.session import current_store
from tensorkeep.saver.open import read_key_mapping
from tensorkeep.saver.tf_compat.saver import ADVICE, BaseSaverBuilder, Saver
from tensorkeep.saver.tf_compat.var_list import VarList, by_name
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
    validate.instance("cached_saver", cached_saver, Saver | None, "a Saver")
    mapping = names_to_keys
    if mapping is None:
        _, mapping = read_key_mapping(checkpoint_path, storage_options)
    validate.instance("names_to_keys", mapping, Mapping, "a dict")
    if var_list is None:
        var_list = store.listed() if (store := current_store()) else []
    named = by_name(var_list)

    ambiguous = mapping.ambiguous if isinstance(mapping, KeyMapping) else {}
    found = match_keys(dict.fromkeys(named), {n: ambiguous.get(n, [k]) for n, k in mapping.items()})
    found.require(where, f"{len(found.keys)} of {len(named)} names matched. {ADVICE}")
    by_key = {mapping[name]: parts for name, parts in named.items()}
    if len(by_key) < len(named):
        keys = [mapping[name] for name in named]
        shared = [name for name in named if keys.count(mapping[name]) > 1]
        raise InvalidArgumentError(
            f"{where}: the names {quoted(shared)} map to the same keys. Give each its own.",
            path=where,
            keys=shared,
        )

    names = named.keys() - mapping.chosen if isinstance(mapping, KeyMapping) else ()
    looked_up = {mapping[name]: name for name in named if name in names}
    saver = cached_saver or Saver(by_key, builder=builder, storage_options=storage_options)
    return saver.with_keys(by_key, looked_up, builder)

"""Restore live models in place."""

from __future__ import annotations

from tensorkeep.errors import InvalidArgumentError
from tensorkeep.formats.storage import PathLike, StorageOptions
from tensorkeep.saver.load_rules import Rules
from tensorkeep.saver.state.fill_tree import RestoreReport, fill_tree

__all__ = ["RestoreReport", "restore"]


def restore(
    path: PathLike,
    into: object,
    *,
    rules: Rules | None = None,
    partial: bool = False,
    infer: bool = False,
    check: tuple[object, object] | None = None,
    group: object = None,
    storage_options: StorageOptions = None,
) -> RestoreReport:
    """Restore `into` in place, all or nothing, from a checkpoint of any format.

    `into` is a torch, Keras or TensorFlow model, an optimizer, anything with `state_dict` and
    `load_state_dict`, a variable, a module, an array, or a tree of these. Numbers and text in its
    dicts and lists are replaced.

    `rules` apply to the checkpoint first. Then every value needs its own key with its own shape and
    dtype, and every stored weight of a model must have a counterpart in `into`. Otherwise this
    refuses and shows the mapping that it would infer, which `infer` applies. With `partial`,
    whatever has no certain source stays as it is, and the report lists it.

    `check` is (example, outputs): what the model is known to give for an example, which is as for
    `compare`. If the restored model gives anything else, the restore is undone and raises. With
    `infer`, the candidates for open keys are tried too, if they are few.

    Objects load in the tree's order, and their own load code runs as it would in their framework.

    If `into` has a `PerRank` or is sharded over a job, every process must make this call, and with
    `group` (as for `save`) its processes must. Each reads its own shards, and none changes anything
    until all have checked theirs. A stored weight then needs a counterpart in only one process.
    """
    if check is not None:
        if group is not None:
            raise InvalidArgumentError("check= runs the model in one process. Leave out group=.")
        from tensorkeep.saver.porting.check import checked_restore

        return checked_restore(path, into, rules, partial, infer, storage_options, check)
    return fill_tree(path, into, rules, partial, infer, storage_options, group, in_place=True)[1]()

"""Restore a session's variables by name, as tf.compat.v1.train.Saver does."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import closing

from tensorkeep.errors import InvalidArgumentError, InvalidTypeError
from tensorkeep.executor import Executor
from tensorkeep.formats.bundle import locate
from tensorkeep.formats.bundle.state import STATE_FILE, CheckpointState
from tensorkeep.formats.registry import open_reader
from tensorkeep.formats.storage import PathLike, storage_for
from tensorkeep.graph_mapping.names import keys_by_name
from tensorkeep.runtime import Session, Variable
from tensorkeep.runtime.variable import VariableSaveable
from tensorkeep.saver.opened import read_graph
from tensorkeep.saver.restoring import plan_restore, run_restore
from tensorkeep.text import quoted

VarList = Mapping[str, Variable] | Iterable[Variable]


class Saver:
    """Restores the variables of `var_list`: a list, a dict by name or key, or None for all.

    Unlike TensorFlow's, it refuses a name that several keys carry, never lets a variable take
    another shape, and keeps nothing from one checkpoint that could mislead it about the next.
    """

    def __init__(self, var_list: VarList | None = None) -> None:
        self._variables = None if var_list is None else _by_name(var_list)

    def restore(self, sess: Session | None, save_path: PathLike) -> None:
        """Set every variable from a name-based or object-based checkpoint, or else set none.

        `sess` may be None if `var_list` was given. Tensors that no variable asks for are ignored.
        """
        variables = self._variables_in(sess)
        with closing(open_reader(save_path)) as reader:
            names = keys_by_name(read_graph(reader), reader.tensors)
            targets = [(name, VariableSaveable(each)) for name, each in variables.items()]
            run_restore(reader, plan_restore(reader.tensors, names, targets), Executor())

    def _variables_in(self, sess: Session | None) -> dict[str, Variable]:
        if sess is None and self._variables is not None:
            return self._variables
        if not isinstance(sess, Session):
            raise InvalidTypeError(
                f"sess must be a Session (or None, if the Saver has a var_list), not {sess!r:.60}."
            )
        members = sess.list_variables()
        if self._variables is None:
            return _by_name(members)
        known = set(map(id, members))
        if strangers := [v.name for v in self._variables.values() if id(v) not in known]:
            raise InvalidArgumentError(
                f"{quoted(strangers)} were not made in this session. Make them inside its `with` "
                "block, or pass None as the session."
            )
        return self._variables


def _by_name(var_list: VarList) -> dict[str, Variable]:
    if not isinstance(var_list, Iterable):
        raise InvalidTypeError(f"var_list must be a list or a dict, not {var_list!r:.60}.")
    variables = list(var_list.values() if isinstance(var_list, Mapping) else var_list)
    if strangers := [each for each in variables if not isinstance(each, Variable)]:
        raise InvalidTypeError(f"var_list holds {strangers[0]!r:.60}, which is not a Variable.")
    if not variables:
        raise InvalidArgumentError(
            "There are no variables. Make them inside the session's `with` block, or list them."
        )
    if isinstance(var_list, Mapping):
        names = list(var_list)
        if not all(isinstance(name, str) for name in names):
            raise InvalidTypeError("The keys of var_list must be text.")
        uses = Counter(map(id, variables))
        repeated = [name for name, each in var_list.items() if uses[id(each)] > 1]
        problem = "give one variable several keys. Keep one key for each"
    else:
        variables = list({id(each): each for each in variables}.values())
        names = [each.name.removesuffix(":0") for each in variables]
        repeated = [name for name, count in Counter(names).items() if count > 1]
        problem = "each name several variables. Rename them, or pass var_list={key: variable}"
    if repeated:
        raise InvalidArgumentError(f"{quoted(repeated)} {problem}.", keys=repeated)
    return dict(zip(names, variables, strict=True))


def get_checkpoint_state(
    checkpoint_dir: PathLike, latest_filename: str | None = None
) -> CheckpointState | None:
    """Return the fields of a directory's `checkpoint` state file, or None if it has none.

    A path whose checkpoint is in the directory leads to it, wherever the file was written; any
    other is given as written. Unlike TensorFlow, a file that cannot be parsed is an error.
    """
    storage, path = storage_for(checkpoint_dir)
    if storage.kind(path) != "file":
        path = os.path.join(path, latest_filename or STATE_FILE)
    return locate.resolved_state(storage, path) if storage.kind(path) == "file" else None

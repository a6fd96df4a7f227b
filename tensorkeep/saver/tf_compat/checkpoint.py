"""Save and restore a graph of objects, as tf.train.Checkpoint does."""

from __future__ import annotations

import contextvars
import os
import warnings
from dataclasses import replace

import numpy as np

from tensorkeep import tree
from tensorkeep.errors import CheckpointWarning, InvalidArgumentError, InvalidTypeError
from tensorkeep.formats.discovery.state_file import write_state
from tensorkeep.formats.storage import PathLike, StorageOptions
from tensorkeep.graph_mapping.builder import COUNTER
from tensorkeep.runtime import Variable
from tensorkeep.runtime.partitioned import saveable_of
from tensorkeep.saver.engine.strategy import BULK
from tensorkeep.saver.engine.write import Target
from tensorkeep.saver.tf_compat.history import clear_killed_saves, state_file_for
from tensorkeep.saver.tf_compat.module import Leaf, Module, Structure, catch_up, is_tracked
from tensorkeep.saver.tf_compat.restore_status import RestoreStatus, begin_restore
from tensorkeep.saver.tf_compat.var_list import write_variables


def _holds_array(node: object) -> bool:
    """Tell whether plain containers hold an array. One in a module may well be a constant."""
    found = tree.leaves(node, lambda each: isinstance(each, dict | list | tuple))
    return any(isinstance(leaf, np.ndarray) for leaf in found)


def structure_of(holder: object) -> Structure:
    """Return an object's edges, which for a `Checkpoint` include those of its `root`."""
    if isinstance(holder, Checkpoint) and "root" in vars(holder):
        return Structure(vars(holder)["root"], holder)
    return Structure(holder)


class Checkpoint(Module):
    """Saves `objects` under their keyword names, and `root`'s own attributes beside them.

    Pair `save` with `restore`, which count saves in `save_counter`, and `write` with `read`, which
    do not. A path's ending chooses the format unless `format` does: `model.ckpt` is a bundle.
    """

    def __init__(self, root: object = None, **objects: object) -> None:
        super().__init__()
        if root is not None:
            if isinstance(root, Leaf):
                raise InvalidTypeError(
                    "root cannot be a variable. Give it a name: Checkpoint(w=w)."
                )
            objects["root"] = root
        for name, value in sorted(objects.items()):
            if not is_tracked(value):
                raise InvalidTypeError(
                    f"{name!r} is a {type(value).__name__}, which a Checkpoint cannot track. Give "
                    "a Variable, a Module, or a list, tuple or dict of them."
                )
            if hasattr(Checkpoint, name) and name not in ("name", "variables", COUNTER):
                raise InvalidArgumentError(f"{name!r} is a method of Checkpoint. Use another name.")
            if _holds_array(value):
                warnings.warn(
                    f"{name!r} holds a NumPy array, which a Checkpoint neither saves nor restores. "
                    "Make it a Variable, or use tensorkeep.save and tensorkeep.restore.",
                    CheckpointWarning,
                    stacklevel=2,
                )
            vars(self)[name] = value

    @property
    def save_counter(self) -> Variable:
        """The number of calls to `save`, which is saved and restored with the objects."""
        if COUNTER not in vars(self):
            # In an empty context it joins no session, whose savers would then meet it.
            counter = contextvars.Context().run(Variable, np.int64(0), name=COUNTER)
            structure = structure_of(self)
            vars(self)[COUNTER] = structure.edges(structure.root).get(COUNTER, counter)
        found: Variable = vars(self)[COUNTER]
        return found

    def write(
        self,
        file_prefix: PathLike,
        *,
        format: str | None = None,
        storage_options: StorageOptions = None,
    ) -> str:
        """Save at exactly this path, replacing any checkpoint there, and return the path."""
        return self._write(Target.at(file_prefix, format, storage_options))

    def _write(self, target: Target) -> str:
        for each in structure_of(self).walk().found:
            if isinstance(each, Module):
                catch_up(each)
        walk = structure_of(self).walk()
        saveables = walk.finish(lambda each: saveable_of(each) if isinstance(each, Leaf) else None)
        write_variables(saveables, target, BULK)
        return target.path

    def save(
        self,
        file_prefix: PathLike,
        *,
        format: str | None = None,
        storage_options: StorageOptions = None,
    ) -> str:
        """Save at `file_prefix-N` for the next count N, note it in the state file and return it."""
        target = Target.at(file_prefix, format, storage_options)
        count = self.save_counter.numpy()
        target = replace(target, path=f"{target.path}-{count + 1}")
        state_file = state_file_for(target)
        self.save_counter.assign(count + 1)
        try:
            self._write(target)
        except BaseException:
            self.save_counter.assign(count)
            raise
        clear_killed_saves(target)
        write_state(target.storage, state_file, [os.path.basename(target.path)])
        return target.path

    def read(
        self, save_path: PathLike | None, *, storage_options: StorageOptions = None
    ) -> RestoreStatus:
        """Restore every variable that has a counterpart, or on any mismatch or damage none.

        Objects are matched by walking the graph, or by variable name if the checkpoint has none.
        A variable that is attached later gets its value then. With None, nothing is restored.
        """
        return begin_restore(structure_of(self), save_path, storage_options)

    def restore(
        self, save_path: PathLike | None, *, storage_options: StorageOptions = None
    ) -> RestoreStatus:
        """Restore as `read` does, and `save_counter` too."""
        self.save_counter  # noqa: B018
        return self.read(save_path, storage_options=storage_options)

"""Save and restore variables by name, as tf.compat.v1.train.Saver does."""

from __future__ import annotations

import copy
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from tensorkeep import validate
from tensorkeep.errors import InvalidArgumentError, InvalidTypeError, Mismatch
from tensorkeep.executor import bounded
from tensorkeep.formats.discovery.resolve import open_reader
from tensorkeep.formats.storage import PathLike, StorageOptions, paths, storage_for
from tensorkeep.graph_mapping import KeyMapping
from tensorkeep.graph_mapping.match import match_keys
from tensorkeep.graph_mapping.names import keys_by_name, variable_names
from tensorkeep.runtime import Session, Variable
from tensorkeep.runtime.session import current_store
from tensorkeep.saveable import limits_of
from tensorkeep.saver.distributed.tasks import TASKS
from tensorkeep.saver.engine.computed import read_graph
from tensorkeep.saver.engine.read import assign_all, assignments_of
from tensorkeep.saver.engine.strategy import BULK, Strategy
from tensorkeep.saver.engine.write import Target
from tensorkeep.saver.open import read_key_mapping
from tensorkeep.saver.tf_compat.history import History, clear_killed_saves, state_file_for
from tensorkeep.saver.tf_compat.var_list import Named, VarList, by_name, joined, write_variables
from tensorkeep.text import quoted

ADVICE = (
    "Change these variables or leave them out of var_list. To choose a variable's key yourself, "
    "pass var_list={key: variable}."
)


class BaseSaverBuilder:
    """Moves one tensor at a time, for the least memory.

    A restore is still all or nothing, so it reads twice: once to check, and once to assign.
    """

    _strategy: ClassVar[Strategy] = Strategy(threads=1, staging_bytes=0)


class BulkSaverBuilder(BaseSaverBuilder):
    """Moves everything in one batched plan, on all threads. This is the default."""

    _strategy = BULK


def _strategy_of(builder: BaseSaverBuilder | None, default: Strategy) -> Strategy:
    wanted = "BaseSaverBuilder() or BulkSaverBuilder()"
    validate.instance("builder", builder, BaseSaverBuilder | None, wanted)
    return default if builder is None else builder._strategy


class Saver:
    """Saves and restores `var_list`: a list, a dict by name or key, or None for all of a session's.

    `reshape` lets a tensor restore into another shape of as many elements. `sharded` gives each
    device a data file. The last `max_to_keep` checkpoints are kept (None or 0 keeps all), and so is
    one for each `keep_checkpoint_every_n_hours`, as measured by `clock`. The state file's paths
    are relative whatever `save_relative_paths` says, so that the directory can be moved.

    Unlike TensorFlow's, it refuses a name that several keys carry, never lets a variable take
    another shape, and keeps nothing from one checkpoint that could mislead it about the next.
    """

    _default_strategy = BULK

    def __init__(
        self,
        var_list: VarList | None = None,
        reshape: bool = False,
        sharded: bool = False,
        max_to_keep: int | None = 5,
        keep_checkpoint_every_n_hours: float | None = 10000.0,
        *,
        builder: BaseSaverBuilder | None = None,
        allow_empty: bool = False,
        pad_step_number: bool = False,
        save_relative_paths: bool = True,
        format: str | None = None,
        clock: Callable[[], float] = time.time,
        storage_options: StorageOptions = None,
    ) -> None:
        keep, hours = max_to_keep or 0, keep_checkpoint_every_n_hours
        if not isinstance(keep, int | np.integer) or keep < 0:
            raise InvalidArgumentError(f"max_to_keep is {keep!r}. Give None, or 0 or more.")
        if hours is not None and not (isinstance(hours, int | float) and hours > 0):
            raise InvalidArgumentError(f"keep_checkpoint_every_n_hours is {hours!r}, not above 0.")
        self._reshape = reshape
        self._sharded = sharded
        self._strategy = _strategy_of(builder, self._default_strategy)
        self._allow_empty = allow_empty
        self._pad_step_number = pad_step_number
        self._format = format
        self._clock = clock
        self._storage_options = storage_options
        self._history = History(keep=keep, every_seconds=(hours or np.inf) * 3600, now=clock())
        self._named = None if var_list is None else self._checked(var_list)
        #: For keys that were looked up in some checkpoint's graph, the names that led to them.
        self._looked_up: dict[str, str] = {}

    @property
    def last_checkpoints(self) -> list[str]:
        """The checkpoints that `max_to_keep` counts, oldest first."""
        return self._history.paths()

    def recover_last_checkpoints(self, checkpoint_paths: Iterable[PathLike]) -> None:
        """Take over earlier checkpoints, oldest first, so that later saves may delete them."""
        if isinstance(checkpoint_paths, str | bytes | os.PathLike):
            raise InvalidTypeError("checkpoint_paths must be a list of paths.")
        self._history.recover(checkpoint_paths, self._storage_options)

    def save(
        self,
        sess: Session | None,
        save_path: PathLike,
        global_step: int | Variable | None = None,
        latest_filename: str | None = None,
        *,
        write_meta_graph: bool = False,
        write_state: bool = True,
        format: str | None = None,
    ) -> str | None:
        """Save, replacing any checkpoint at the path, and return the path with its step added.

        Without a `format`, here or in the constructor, the ending of `save_path` decides:
        `model.ckpt` is a TensorFlow bundle. With no variables and `allow_empty` it returns None.
        """
        if write_meta_graph:
            raise InvalidArgumentError("There is no operation graph: leave write_meta_graph off.")
        named = self._variables_in(sess)
        if not named:
            return None
        target = Target.at(save_path, format or self._format, self._storage_options)
        path = target.path
        if global_step is not None:
            path += f"-{_step(global_step):0{8 if self._pad_step_number else 1}d}"
        target = replace(target, path=paths.trimmed(path) or path)
        state_file = state_file_for(target, latest_filename) if write_state else None
        storage = target.storage
        if not storage.remote and storage.kind(os.path.dirname(target.path)) != "directory":
            raise InvalidArgumentError("its parent directory does not exist. Make it first.").at(
                path
            )
        saveables = {name: joined(parts) for name, parts in named.items()}
        write_variables(saveables, target, self._strategy, sharded=self._sharded)
        if global_step is not None:
            clear_killed_saves(target)
        if state_file is not None:
            self._history.record(target, state_file, self._clock())
        return target.path

    def restore(self, sess: Session | None, save_path: PathLike) -> None:
        """Set every variable from a name-based or object-based checkpoint, or else set none.

        `sess` may be None if `var_list` was given. Tensors that no variable asks for are ignored.
        """
        saveables = {name: joined(parts) for name, parts in self._variables_in(sess).items()}
        _, where = storage_for(save_path, self._storage_options)
        with (
            bounded(limits_of(saveables.values()), where, "restore"),
            closing(open_reader(save_path, self._storage_options)) as reader,
        ):
            graph = read_graph(reader)
            names = keys_by_name(graph, reader.tensors)
            wanted = {name: each.info for name, each in saveables.items()}
            found = match_keys(wanted, names, reader.tensors, reshape=self._reshape)
            moved = self._moved(names, {} if graph is None else variable_names(graph))
            found.require(reader.path, ADVICE, list(moved))
            work = [
                a for n, key in found.keys.items() for a in assignments_of(n, key, saveables[n])
            ]
            assign_all(reader, work, TASKS, self._strategy)

    def _with_keys(
        self, named: Named, looked_up: dict[str, str], builder: BaseSaverBuilder | None
    ) -> Saver:
        """Return this saver if it has these keys, variables and builder, or else such a copy."""
        named, strategy = self._checked(named), _strategy_of(builder, self._strategy)
        changes: dict[str, object] = {"_looked_up": looked_up}
        is_same = (
            _identities(self._named or {}) == _identities(named) and strategy == self._strategy
        )
        if not is_same:
            changes |= {"_named": named, "_strategy": strategy, "_history": self._history.emptied()}
        vars(saver := self if is_same else copy.copy(self)).update(changes)
        return saver

    def _moved(self, keys: Mapping[str, list[str]], names: Mapping[str, str]) -> Iterator[Mismatch]:
        """Find the keys that in this checkpoint belong to other names than they were chosen for."""
        for key, name in self._looked_up.items():
            if key not in keys.get(name, [] if key in names else [key]):
                here = (
                    f"it is at {quoted(keys[name])}" if name in keys else f"that is {names[key]!r}"
                )
                message = (
                    f"{name!r} was at the key {key!r} in the checkpoint that this saver was made"
                )
                yield Mismatch("ambiguous", name, (key,), f"{message} for, but here {here}")

    def _checked(self, var_list: VarList) -> Named:
        named = by_name(var_list)
        if not named and not self._allow_empty:
            raise InvalidArgumentError(
                "There are no variables. Make them inside the session's `with` block, or list them."
            )
        return named

    def _variables_in(self, sess: Session | None) -> Named:
        if sess is None and self._named is not None:
            return self._named
        if not isinstance(sess, Session):
            raise InvalidTypeError(
                f"sess must be a Session (or None, if the Saver has a var_list), not {sess!r:.60}."
            )
        members = sess.list_variables()
        if self._named is None:
            return self._checked(members)
        known = set(map(id, members))
        listed = (each for found in self._named.values() for each in found)
        if foreign := [each.name for each in listed if id(each) not in known]:
            raise InvalidArgumentError(
                f"{quoted(foreign)} were not made in this session. Make them inside its `with` "
                "block, or pass None as the session."
            )
        return self._named


def _identities(named: Named) -> dict[str, set[int]]:
    return {key: set(map(id, found)) for key, found in named.items()}


class MultiDeviceSaver(Saver):
    """A `Saver` that gives each device's share a thread of its own and, in a bundle, a data file.

    TensorFlow's groups by task, so that two CPU devices share one file; this one does not.
    With a `var_list` the session may be left out, as in TensorFlow: `save(path)`, `restore(path)`.
    """

    _default_strategy = Strategy(per_device=True)

    def save(self, *arguments: Any, **options: Any) -> str | None:
        return super().save(*_with_session(arguments), **options)

    def restore(self, *arguments: Any, **options: Any) -> None:
        super().restore(*_with_session(arguments), **options)


def _with_session(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    begins_with_path = arguments and isinstance(arguments[0], str | bytes | os.PathLike)
    return (None, *arguments) if begins_with_path else arguments


def _step(global_step: Any) -> int:
    step = np.asarray(global_step)
    if step.size != 1 or step.dtype.kind not in "iu":
        raise InvalidTypeError("global_step must be an integer, or a variable that holds one.")
    return int(step.item())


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
            f"the names {quoted(shared)} map to the same keys. Give each its own."
        ).at(where, shared)

    names = named.keys() - mapping.chosen if isinstance(mapping, KeyMapping) else ()
    looked_up = {mapping[name]: name for name in named if name in names}
    saver = cached_saver or Saver(by_key, builder=builder, storage_options=storage_options)
    return saver._with_keys(by_key, looked_up, builder)  # noqa: SLF001

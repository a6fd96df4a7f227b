"""The adapter for what else a job resumes from: random generators, dataclasses and the like."""

from __future__ import annotations

import random
import sys
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tensorkeep import tree
from tensorkeep.records import kinds
from tensorkeep.runtime.frameworks import keras_keys, tensorflow
from tensorkeep.runtime.frameworks.adapter import Adapter, Branch
from tensorkeep.runtime.frameworks.restoring import Restoring
from tensorkeep.runtime.frameworks.stored import ABSENT, Holder
from tensorkeep.tree import Path, key_of

_KERAS_GENERATOR = "global_seed_generator"


class GlobalRandomState(Holder):
    """Stands in a tree for the global random generators, which `restore` sets in place.

    They are those of Python and NumPy and, where this process uses them, of torch, its current
    GPU, Keras 3 and `tf.random.get_global_generator`.
    """

    def __repr__(self) -> str:
        return "GlobalRandomState()"


class PerRank(Holder):
    """A subtree of which each process of a job saves its own, and gets its own back.

    A restore changes `value` in place. A number or a text is replaced, so read it from `.value`.
    """

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"


class RecordAdapter(Adapter):
    def branch(
        self, node: Any, path: Path, as_objects: bool, restoring: Restoring | None
    ) -> Branch | None:
        if isinstance(node, GlobalRandomState):
            return _global_state(path, restoring)
        if (kind := kinds.kind_of(node)) is None or (own := kinds.record_of(node)) is None:
            return None
        branch = Branch(children=dict(own), header=own.header, build=partial(kind.rebuild, node))
        if kind.form != "fields":
            branch.load = partial(kind.fill, node)
            branch.back_up = lambda: partial(kind.fill, node, own)
        elif not kind.is_frozen(node):
            branch.refill = partial(kind.fill, node)
        if restoring is not None and kind.form != "state":
            stored = restoring.stored.subtree(path)
            if kind.form == "items":
                branch.children = _items(restoring, branch.children, stored, path)
            elif isinstance(stored, dict):
                # A namespace has any names, and a dataclass may have fields that are not set yet.
                fields = getattr(node, "__dataclass_fields__", stored)
                more = {name: x for name, x in stored.items() if name in fields and name not in own}
                branch.children |= restoring.shaped({}, more, path)
        return branch


def _items(restoring: Restoring, own: dict[Any, Any], stored: Any, path: Path) -> Any:
    """Return the children of a deque or a defaultdict, which has what is stored and no more."""
    key = key_of(path)
    if not isinstance(stored, dict | list | tuple):
        restoring.mismatch("missing", key, f"{key!r}: the checkpoint has no items for it")
        return own
    restoring.taken.append(key)
    return restoring.shaped(own, dict(tree.children(stored)), path, shrink=True)


def _global_state(path: Path, restoring: Restoring | None) -> Branch:
    stored = restoring.stored.subtree(path) if restoring else ABSENT
    names = set(stored) if isinstance(stored, dict) else set()
    # These functions are methods of the hidden generators.
    hidden: list[Any] = [random.getstate, np.random.get_state]
    found = {"python": hidden[0].__self__, "numpy": hidden[1].__self__}
    if torch := sys.modules.get("torch"):
        found["torch"] = torch.default_generator
        if torch.cuda.is_initialized() or ("cuda" in names and torch.cuda.is_available()):
            device = torch.cuda.current_device()  # This initializes it.
            found["cuda"] = torch.cuda.default_generators[device]
    # These two make their generators at first use, and a save must not be that.
    seeds = sys.modules.get("keras.src.random.seed_generator")
    if seeds and ("keras" in names or seeds.global_state.get_global_attribute(_KERAS_GENERATOR)):
        found["keras"] = keras_keys.seed_of(seeds.global_seed_generator())
    ops = sys.modules.get("tensorflow.python.ops.stateful_random_ops")
    if ops and ("tensorflow" in names or ops.global_generator is not None):
        state: Any = tensorflow.saveable_of(ops.get_global_generator().state)
        found["tensorflow"] = replace(state, framework=None)
    for name in found.keys() - names if restoring and "python" in names else ():
        assert restoring
        restoring.optional[key_of((*path, name))] = "the job that saved it did not use this"
        del found[name]
    return Branch(children=found)


def per_rank(
    node: PerRank, path: Path, place: tuple[int, int], restoring: Restoring | None
) -> Branch:
    """Open a `PerRank` as a dict with one name, such as "rank-0-of-2". `place` is those numbers."""
    name, key = "rank-{}-of-{}".format(*place), key_of(path)
    stored = restoring.stored.subtree(path) if restoring else ABSENT
    if restoring and isinstance(stored, dict) and name not in stored:
        for other in [str(each) for each in stored if str(each).startswith("rank-")][:1]:
            restoring.mismatch(
                "missing",
                key,
                f"{key!r} is a PerRank that was saved by {other.rpartition('-')[2]:.20} ranks, and "
                f"has nothing for rank {place[0]} of {place[1]}. Resume on as many ranks as saved "
                "it, or take it out of the tree (or pass partial=True) and set it yourself. "
                "tensorkeep.load gives every rank's",
            )
            return Branch(children={}, build=lambda new: node)
    if restoring and isinstance(stored, dict):
        restoring.others += [key_of((*path, each)) for each in stored if each != name]
    return Branch(
        children={name: node.value},
        build=lambda new: PerRank(new[name]),
        refill=lambda new: setattr(node, "value", new[name]),
    )

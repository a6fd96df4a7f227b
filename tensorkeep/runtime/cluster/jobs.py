"""Find the processes that make a call together, from its `group` argument or from its tree."""

from __future__ import annotations

import sys
import weakref
from functools import cache
from typing import Any

from tensorkeep import tree
from tensorkeep.errors import FailedPreconditionError, InvalidTypeError
from tensorkeep.records import kinds
from tensorkeep.runtime.cluster.channels import GlooChannel, GlooConnections, JaxChannel
from tensorkeep.runtime.cluster.process_groups import ProcessGroup
from tensorkeep.runtime.frameworks import dtensor, jax, torch
from tensorkeep.runtime.frameworks.adapter import has_state_dict
from tensorkeep.runtime.frameworks.arrays import is_instance
from tensorkeep.runtime.frameworks.records import PerRank

#: By torch's group. The connections last as long as that does.
_GROUPS: weakref.WeakKeyDictionary[Any, ProcessGroup] = weakref.WeakKeyDictionary()


def _torch_group(group: Any = None) -> ProcessGroup | None:
    dist: Any = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized()):
        return None
    if (group := group or dist.group.WORLD) not in _GROUPS:
        connections = GlooConnections(group)
        channels = [GlooChannel(connections, number) for number in range(2)]
        _GROUPS[group] = ProcessGroup(group.rank(), group.size(), channels)
    return _GROUPS[group]


def _jax_group() -> ProcessGroup | None:
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if state is None or state.client is None:
        return None
    return _jax_job(state, state.process_id, state.num_processes)


@cache
def _jax_job(state: Any, rank: int, size: int) -> ProcessGroup:
    return ProcessGroup(rank, size, [JaxChannel(state, number) for number in range(2)])


def process_group(group: Any) -> ProcessGroup | None:
    """Return the processes that a `group` argument names. Nothing is sent yet."""
    if group is None or isinstance(group, ProcessGroup):
        return group
    if isinstance(group, str) and group == "world":
        found = _torch_group() or _jax_group()
    elif is_instance(group, "torch.distributed", "ProcessGroup"):
        found = _torch_group(group)
    elif is_instance(group, "torch.distributed.device_mesh", "DeviceMesh") and group.ndim == 1:
        found = _torch_group(group.get_group())
    else:
        raise InvalidTypeError(
            'group must be "world", a torch process group that has this process, or a DeviceMesh '
            f"of one dimension, not {group!r:.60}."
        )
    if found is None:
        raise FailedPreconditionError(
            "A group was given, but no job is running. Call torch.distributed.init_process_group "
            "or jax.distributed.initialize first, or pass group=None."
        )
    return found


def process_group_of(root: object) -> ProcessGroup | None:
    """Return the whole job if a tree has a `PerRank`, or tensors that are sharded over processes.

    This raises nothing about the tree, so that a process whose tree is refused can tell the others.
    """
    of_torch, of_jax = _torch_group(), _jax_group()
    waiting = [root] if of_torch or of_jax else []
    seen = set()
    for each in waiting:
        for node in tree.leaves(each, lambda node: isinstance(node, dict | list | tuple)):
            if of_torch and (dtensor.is_dtensor(node) or isinstance(node, PerRank)):
                return of_torch
            if of_jax and (jax.is_spread(node) or isinstance(node, PerRank)):
                return of_jax
            if torch.is_module(node) and any(map(dtensor.is_dtensor, node.parameters())):
                return of_torch
            if id(node) not in seen and not isinstance(node, type):
                seen.add(id(node))
                waiting.append(_contents(node))
    return None


def _contents(node: Any) -> object:
    if torch.is_optimizer(node):  # A new one has no state yet.
        return node.param_groups
    if has_state_dict(node):
        return node.state_dict()
    return kinds.record_of(node) or jax.tree_leaves(node)

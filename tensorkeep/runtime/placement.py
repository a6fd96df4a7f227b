"""Decide which device a new variable asks for. The session then checks that it exists."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tensorkeep import validate
from tensorkeep.errors import InvalidArgumentError
from tensorkeep.runtime.config.cluster_config import ClusterConfig
from tensorkeep.runtime.config.settings import LogicalDevice
from tensorkeep.runtime.devices.spec import Device, DeviceSpec

_VARIABLE_OPS = ("Variable", "VariableV2", "VarHandleOp")


@dataclass(frozen=True, slots=True)
class Request:
    """A new variable, as a device function sees it. `device` is its placement so far."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    device: str = ""


DeviceFunction = Callable[[Request], str | Device | None]

_SCOPES: ContextVar[tuple[DeviceSpec | DeviceFunction, ...]] = ContextVar("devices", default=())


def _parse(name: str | Device | LogicalDevice | None) -> DeviceSpec:
    return DeviceSpec.parse(name.name if isinstance(name, LogicalDevice) else name)


def device(
    device_name: str | Device | LogicalDevice | DeviceFunction | None,
) -> AbstractContextManager[None]:
    """Place the variables that this thread makes in a `with` block.

    Blocks merge field by field: an inner one wins, and a variable's own `device` wins over all.
    None sets the outer blocks aside. A function is given each variable's `name`, `shape`, `dtype`
    and `device` so far, and returns its device.
    """
    if device_name is None:
        return _scope(None)
    return _scope(device_name if callable(device_name) else _parse(device_name))


@contextmanager
def _scope(rule: DeviceSpec | DeviceFunction | None) -> Iterator[None]:
    token = _SCOPES.set(() if rule is None else (rule, *_SCOPES.get()))
    try:
        yield
    finally:
        _SCOPES.reset(token)


def requested_device(own: str | Device | LogicalDevice | None, request: Request) -> DeviceSpec:
    """Merge a variable's `own` device with the enclosing `device` blocks, innermost first."""
    spec = _parse(own)
    for rule in _SCOPES.get():
        if isinstance(rule, DeviceSpec):
            spec = rule.merged(spec)
        elif (answer := rule(replace(request, device=str(spec)))) is not None:
            spec = _parse(answer)
    return spec


def replica_device_setter(
    ps_tasks: int = 0,
    ps_device: str = "/job:ps",
    worker_device: str = "/job:worker",
    merge_devices: bool = True,
    cluster: Any = None,
    ps_ops: Collection[str] | None = None,
    ps_strategy: Callable[[Request], int] | None = None,
) -> DeviceFunction | None:
    """Return a function for `device` that assigns variables to the ps tasks in round-robin order.

    With no ps tasks it returns None. `cluster` overrides `ps_tasks`, and `ps_strategy` chooses each
    task in place of the round robin.
    What a variable has already asked for wins; without `merge_devices` it is left as it is.
    Variables go to `worker_device` only if `ps_ops` is given and names no kind of variable.

    Unlike TensorFlow's, this uses the indices that a sparse job has, not 0, 1 and so on.
    """
    ps, worker = _parse(ps_device), _parse(worker_device)
    tasks = list(range(validate.integer("ps_tasks", ps_tasks, 0, validate.MAX_COUNT)))
    if cluster is not None:
        known = ClusterConfig(cluster)
        tasks = known.task_indices(ps.job) if ps.job and ps.job in known.jobs else []
    if not tasks:
        return None
    round_robin = itertools.cycle(tasks)
    on_ps = ps_ops is None or any(each in ps_ops for each in _VARIABLE_OPS)

    def choose(request: Request) -> str:
        asked = DeviceSpec.parse(request.device)
        if request.device and not merge_devices:
            return request.device
        if not on_ps:
            return str(worker.merged(asked))
        if ps.job is None or asked.job not in (None, ps.job):
            return str(ps.merged(asked))
        task = next(round_robin) if ps_strategy is None else ps_strategy(request)
        if task not in tasks:
            raise InvalidArgumentError(
                f"ps_strategy chose task {task!r} for {request.name!r}. Return one of {tasks}."
            )
        return str(replace(ps, task=int(task)).merged(asked))

    return choose

"""Devices in other processes. For each session, a task lays out devices and holds real variables.

The functions that take a `WorkerState` run in the task.
"""

from __future__ import annotations

import itertools
import threading
from dataclasses import replace
from typing import Any

import numpy as np

from tensorkeep.dtypes import Array
from tensorkeep.errors import InvalidArgumentError
from tensorkeep.executor import Limits
from tensorkeep.runtime.cluster.rpc import Link, WorkerState
from tensorkeep.runtime.config.session_config import SessionConfig
from tensorkeep.runtime.devices.backends import Backend, Blocks
from tensorkeep.runtime.devices.memory import Site
from tensorkeep.runtime.devices.spec import Device, DeviceSpec
from tensorkeep.runtime.layout import DeviceLayout
from tensorkeep.runtime.variable import Variable

_NUMBERS = itertools.count()


class Handle:
    """Stands for something that a task keeps, which is freed by the next call after this is."""

    def __init__(self, link: Link) -> None:
        self.link, self.number = link, next(_NUMBERS)

    def __del__(self) -> None:
        self.link.unwanted.append(self.number)


class _Remote(Backend):
    """A unit is the number of one of the task's devices, and what is held is a `Handle`."""

    name = "cluster"
    remote = True
    in_place = True  # The task finds room for any passing copy.

    def __init__(self, link: Link, unit: int) -> None:
        self._link, self._unit = link, unit
        self._refusals: dict[np.dtype[Any], str | None] = {}

    def refusal(self, dtype: np.dtype[Any]) -> str | None:
        if dtype not in self._refusals:
            self._refusals[dtype] = self._link.call(_refusal, self._unit, dtype)
        return self._refusals[dtype]

    def put(self, array: Array, unit: Any) -> Handle:
        held = Handle(self._link)
        self._link.call(_put, held.number, unit, array)
        return held

    def get(self, held: Handle) -> Array:
        return self._link.call(_get, held.number)

    def fill(self, held: Handle, blocks: Blocks, unit: Any) -> Handle:
        ((_, whole),) = blocks  # A restore does not come this way.
        self._link.call(_assign, held.number, whole)
        return held

    def lend(self, held: Handle) -> Array:
        values = self.get(held)
        values.flags.writeable = False
        return values


class Tasks:
    """A session's view of its cluster. A task is first contacted when its devices are needed."""

    def __init__(self, config: SessionConfig, backend: str | None, bounds: Limits | None) -> None:
        assert config.cluster_def is not None
        self._cluster = cluster = config.cluster_def
        if "localhost" in cluster.jobs:
            raise InvalidArgumentError(
                "A session's own devices are the job 'localhost'. Give the cluster's another name."
            )
        self._links = {
            each: Link(f"/job:{each.job}/task:{each.task}", address)
            for each in cluster.devices()
            for address in [cluster.task_address(each.job, each.task)]
        }
        self._settings = replace(config, cluster_def=None).to_bytes(), backend
        self._bounds = bounds
        self._sites: dict[Device, list[Site]] = {}
        self._lock = threading.Lock()

    def devices(self) -> list[Device]:
        """Return each task's first CPU, without contacting any."""
        return list(self._links)

    def sites(self, spec: DeviceSpec) -> list[Site]:
        """Return every device of the tasks that `spec` allows."""
        tasks = replace(spec, device_type=None, index=None).matching(self._links)
        with self._lock:
            for task in tasks:
                if task not in self._sites:
                    self._sites[task] = self._lay_out(task)
            return [site for task in tasks for site in self._sites[task]]

    def _lay_out(self, task: Device) -> list[Site]:
        link = self._links[task]
        return [
            Site(replace(d, job=task.job, task=task.task), _Remote(link, n), n, p, self._bounds)
            for n, (d, p) in enumerate(link.call(_open, *self._settings))
        ]


def _open(guest: WorkerState, config: bytes, backend: str | None) -> list[tuple[Device, int]]:
    layout = DeviceLayout.start("a Session connected", SessionConfig.from_bytes(config), backend)
    guest["sites"] = layout.sites()
    return [(site.device, site.priority) for site in guest["sites"]]


def _refusal(guest: WorkerState, unit: int, dtype: np.dtype[Any]) -> str | None:
    site: Site = guest["sites"][unit]
    return site.backend.refusal(dtype)


def _put(guest: WorkerState, number: int, unit: int, value: Array) -> None:
    guest[number] = Variable._at(guest["sites"][unit], value)


def _get(guest: WorkerState, number: int) -> Array:
    variable: Variable = guest[number]
    return variable._read()


def _assign(guest: WorkerState, number: int, value: Array) -> None:
    guest[number]._write(value)

"""The devices of a cluster's tasks. For each session, a task lays out devices and holds buffers."""

from __future__ import annotations

import threading
from dataclasses import replace
from typing import Any

import numpy as np

from tensorkeep.dtypes import Array
from tensorkeep.errors import InvalidArgumentError
from tensorkeep.runtime.cluster.rpc import Handle, Link
from tensorkeep.runtime.config.session_config import SessionConfig
from tensorkeep.runtime.devices.backends import Backend, Blocks
from tensorkeep.runtime.devices.buffer import Buffer
from tensorkeep.runtime.devices.memory import Site
from tensorkeep.runtime.devices.spec import Device, DeviceSpec
from tensorkeep.runtime.layout import DeviceLayout, session_limits


class _Remote(Backend):
    """The backend of one device in a task. What it holds is the handle of a buffer there."""

    name = "cluster"
    remote = True
    in_place = True  # The task finds room for any passing copy.

    def __init__(self, sites: Handle, number: int) -> None:
        self._link, self._site = sites.link, (sites, number)
        self._refusals: dict[np.dtype[Any], str | None] = {}

    def refusal(self, dtype: np.dtype[Any]) -> str | None:
        if dtype not in self._refusals:
            self._refusals[dtype] = self._link.call(_refusal, *self._site, dtype)
        return self._refusals[dtype]

    def put(self, array: Array, unit: Any) -> Handle:
        return self._link.keep(_put, *self._site, array)

    def get(self, held: Handle) -> Array:
        return self._link.call(Buffer.read, held)

    def fill(self, held: Handle, blocks: Blocks, unit: Any) -> Handle:
        ((_, whole),) = blocks  # A restore does not come this way.
        self._link.call(Buffer.assign, held, whole)
        return held

    def lend(self, held: Handle) -> Array:
        values = self.get(held)
        values.flags.writeable = False
        return values


class TaskDevices:
    """A session's view of its cluster. A task is first contacted when its devices are needed."""

    def __init__(self, links: dict[Device, Link], config: SessionConfig, backend: str | None):
        self._links, self._limits = links, session_limits(config)
        self._settings = replace(config, cluster_def=None).to_bytes(), backend
        self._sites: dict[Device, list[Site]] = {}
        self._lock = threading.Lock()

    @classmethod
    def of(cls, config: SessionConfig, backend: str | None) -> TaskDevices:
        cluster = config.cluster_def
        assert cluster is not None
        if "localhost" in cluster.jobs:
            raise InvalidArgumentError(
                "A session's own devices are the job 'localhost'. Give the cluster's another name."
            )
        links = {
            each: Link(
                f"/job:{each.job}/task:{each.task}", cluster.task_address(each.job, each.task)
            )
            for each in cluster.devices()
        }
        return cls(links, config, backend)

    def devices(self) -> list[Device]:
        return list(self._links)

    def sites(self, spec: DeviceSpec) -> list[Site]:
        tasks = replace(spec, device_type=None, index=None).matching(self._links)
        with self._lock:
            for task in tasks:
                if task not in self._sites:
                    self._sites[task] = self._lay_out(task)
            return [site for task in tasks for site in self._sites[task]]

    def _lay_out(self, task: Device) -> list[Site]:
        link = self._links[task]
        sites = link.keep(_open, *self._settings)
        return [
            Site(replace(device, job=task.job, task=task.task), backend, None, rank, self._limits)
            for number, (device, rank) in enumerate(link.call(_described, sites))
            for backend in [_Remote(sites, number)]
        ]


# These run in the task.


def _open(config: bytes, backend: str | None) -> list[Site]:
    settings = SessionConfig.from_bytes(config)
    return DeviceLayout.start("a Session connected", settings, backend).sites()


def _described(sites: list[Site]) -> list[tuple[Device, int]]:
    return [(site.device, site.priority) for site in sites]


def _refusal(sites: list[Site], number: int, dtype: np.dtype[Any]) -> str | None:
    return sites[number].backend.refusal(dtype)


def _put(sites: list[Site], number: int, values: Array) -> Buffer:
    return Buffer.holding(values, sites[number], "Variable")

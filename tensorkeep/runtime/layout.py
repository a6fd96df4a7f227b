"""Lay out a session's devices by its settings and the process's, and choose one for a value."""

from __future__ import annotations

import sys
from collections import Counter
from dataclasses import replace
from typing import Any, Protocol

from tensorkeep.dtypes import Array
from tensorkeep.errors import FailedPreconditionError, InvalidArgumentError, InvalidTypeError
from tensorkeep.executor import Limits, process_limits
from tensorkeep.runtime.config import settings
from tensorkeep.runtime.config.session_config import SessionConfig
from tensorkeep.runtime.config.settings import CPU, LogicalDeviceConfiguration, physical
from tensorkeep.runtime.devices import backends
from tensorkeep.runtime.devices.memory import MB, Site, size_of
from tensorkeep.runtime.devices.spec import Device, DeviceSpec
from tensorkeep.text import printable, quoted

#: The share of a GPU that is taken at once when growth has been turned off and no limit is set.
_WHOLE_GPU = 0.9
_Shares = list[LogicalDeviceConfiguration]


class RemoteDevices(Protocol):
    """The devices of a cluster's tasks."""

    def devices(self) -> list[Device]:
        """Return each task's first CPU, without contacting any."""

    def sites(self, spec: DeviceSpec) -> list[Site]:
        """Return every device of the tasks that `spec` allows."""


class DeviceLayout:
    """A session's devices. GPUs are looked for only on request, since that imports a framework."""

    def __init__(
        self,
        config: SessionConfig,
        backend: backends.Backend | None,
        limits: Limits | None,
        tasks: RemoteDevices | None,
    ) -> None:
        self._config, self._backend, self._limits, self._tasks = config, backend, limits, tasks
        self._process = settings.PROCESS
        self._cpus: list[Site] = []
        self._gpus: list[Site] | None = None

    @staticmethod
    def start(
        cause: str,
        config: SessionConfig | None,
        backend: str | None = None,
        tasks: RemoteDevices | None = None,
    ) -> DeviceLayout:
        """Lay out devices and, if that succeeds, fix the process's settings for good.

        Without a `config`, saves and restores follow whatever limits the process has by then.
        """
        with settings.LOCK:
            chosen = None if backend is None else backends.backend_named(backend)
            limits = session_limits(config) if config else None
            layout = DeviceLayout(config or SessionConfig(), chosen, limits, tasks)
            layout._lay_out()
            settings.PROCESS.started_by = settings.PROCESS.started_by or cause
        return layout

    @staticmethod
    def of_process(cause: str) -> DeviceLayout:
        """Return the devices of the variables that are made outside any session."""
        with settings.LOCK:
            if settings.PROCESS.layout is None:
                settings.PROCESS.layout = DeviceLayout.start(cause, None)
            layout: DeviceLayout = settings.PROCESS.layout
        return layout

    def _lay_out(self) -> None:
        self._cpus = self._cpu_sites()
        if self._tasks:
            return  # The GPU options may be meant for the tasks alone.
        options = self._config.gpu_options
        if (
            options.visible_device_list
            or options.experimental.virtual_devices
            or options.unified
            or self._process.growth
            or self._process.logical.keys() - {CPU}
        ):
            self.sites()  # What cannot be honoured is refused now.

    def sites(self) -> list[Site]:
        with settings.LOCK:
            if self._gpus is None:
                self._gpus = self._gpu_sites()
        return self._cpus + self._gpus

    def all_sites(self) -> list[Site]:
        """Return this process's devices, followed by those of every task."""
        return self.sites() + (self._tasks.sites(DeviceSpec()) if self._tasks else [])

    def choose(self, spec: DeviceSpec, value: Array, name: str) -> Site:
        """Return the first device with the most free memory, among those that `spec` allows."""
        soft = self._config.allow_soft_placement
        known = self._tasks.sites(spec) if self._tasks and spec.job else []
        known = known or (self.sites() if spec.device_type == "GPU" else self._cpus)
        sites = {site.device: site for site in known}
        found = [sites[each] for each in spec.candidates(sites, soft=soft)]
        if not found and spec.job not in (None, *(each.job for each in sites)):
            tasks = quoted(map(str, self._tasks.devices())) if self._tasks else ""
            raise InvalidArgumentError(
                f"Variable {name!r} asks for the device {str(spec)!r}, but there is only "
                f"{quoted(each.name for each in sites)}{tasks and ' and the tasks '}{tasks}. "
                "Choose one of those, or give the Session a cluster_def that has that task."
            )
        if not found:
            raise InvalidArgumentError(
                f"Variable {name!r} asks for the device {str(spec)!r}, but there is only "
                f"{quoted(each.name for each in sites)}. Choose one of those, or make the variable "
                "in a Session with SessionConfig(device_count={'CPU': N}) for more CPU devices, or "
                "with allow_soft_placement=True to fall back within a task."
            )
        on_cpu = found[0].device.device_type == "CPU"
        if value.dtype == object:
            refusal = None if on_cpu else "only a CPU holds strings"
        else:
            refusal = found[0].backend.refusal(value.dtype)
        if refusal and soft and not on_cpu:
            return self.choose(replace(spec, device_type="CPU", index=None), value, name)
        if refusal:
            raise InvalidTypeError(f"Variable {name!r} cannot be on {found[0].device}: {refusal}.")
        nbytes = size_of(value)
        roomy = [site for site in found if site.free_bytes >= nbytes]
        return min(roomy or found, key=lambda s: (s.priority if roomy else 0, -s.free_bytes))

    def announce(self, name: str, value: Array, device: Device) -> None:
        if self._config.log_device_placement:
            line = f"{name}: ({value.dtype}, {list(value.shape)}): {device}"
            print(printable(line), file=sys.stderr)

    def _cpu_sites(self) -> list[Site]:
        if CPU in self._process.hidden:
            raise FailedPreconditionError(
                "The CPU has been hidden, and nothing can run without it. Give "
                "tk.config.set_visible_devices the device type too: (gpus, 'GPU')."
            )
        limits = [_limit(each) for each in self._process.logical.get(CPU, ())] or [None]
        count = self._config.device_count.get("CPU", len(limits))
        if count > len(limits) and any(limit is not None for limit in limits):
            raise InvalidArgumentError(
                f"device_count asks for {count} CPU devices, but tk.config has memory limits for "
                f"{len(limits)}. Configure a logical device for each."
            )
        backend = self._backend or backends.NUMPY
        limits += [None] * (count - len(limits))
        return [
            Site(Device("CPU", n, memory_limit_bytes=limits[n]), backend, unit, 0, self._limits)
            for n, unit in enumerate(backend.cpus(count))
        ]

    def _gpu_sites(self) -> list[Site]:
        options, ceiling = self._config.gpu_options, self._config.device_count.get("GPU")
        if ceiling == 0:
            return []
        backend = self._backend or backends.gpu_backend()
        gpus = backend.gpus()
        visible = self._visible(len(gpus), backend.name)[:ceiling]
        growths = {self._process.growth.get(physical("GPU", n)) for n in visible}
        if len(growths) > 1:
            raise InvalidArgumentError("Memory growth must be set alike for every visible GPU.")
        growth = options.allow_growth or next(iter(growths), None)
        found: list[tuple[int, int, int, Any]] = []
        reserved = Counter[int]()
        for number, shares in zip(visible, self._shares(visible), strict=True):
            unit, total = gpus[number]
            fraction = options.per_process_gpu_memory_fraction
            limits = [_limit(each) or 0 for each in shares] or [int(total * (fraction or 1))]
            if sum(limits) > total and not options.unified:
                raise InvalidArgumentError(
                    f"GPU {number} has {total // MB} MB, and its virtual devices ask for "
                    f"{sum(limits) // MB} MB. Lower their memory limits."
                )
            if not growth and (shares or fraction):
                reserved[number] = sum(limits)
            elif growth is False:
                reserved[number] = int(total * _WHOLE_GPU)
            for each, limit in zip(shares or [LogicalDeviceConfiguration()], limits, strict=True):
                order = each.experimental_device_ordinal or 0
                found.append((order, each.experimental_priority or 0, limit, unit))
        for number in visible:
            unit, total = gpus[number]
            whole = Site(Device("GPU", number, memory_limit_bytes=total), backend)
            with whole.allocating("the memory that is reserved without growth", reserved[number]):
                backend.prepare(
                    unit,
                    growth=bool(growth),
                    reserve_bytes=reserved[number],
                    unified=options.unified,
                )
        return [
            Site(Device("GPU", n, memory_limit_bytes=limit), backend, unit, priority, self._limits)
            for n, (_, priority, limit, unit) in enumerate(sorted(found, key=lambda each: each[0]))
        ]

    def _visible(self, count: int, backend: str) -> list[int]:
        options = self._config.gpu_options
        there = f"{backend} has {count}" if count else "there is no GPU that torch or JAX can use"
        if self._backend is backends.NUMPY:
            there = "the numpy backend has no GPU"
        if options.unified and not count:
            raise InvalidArgumentError(
                f"Unified memory needs a GPU, and {there}. Turn use_unified_memory off, and keep "
                "per_process_gpu_memory_fraction at most 1."
            )
        if any(number >= count for number in options.visible):
            raise InvalidArgumentError(
                f"visible_device_list is {options.visible_device_list!r}, but {there}. Name only "
                "GPUs that exist, or set device_count={'GPU': 0}."
            )
        hidden = self._process.hidden
        return options.visible or [n for n in range(count) if physical("GPU", n) not in hidden]

    def _shares(self, visible: list[int]) -> list[_Shares]:
        """Return each GPU's virtual devices, the session's or else the process's. None is whole."""
        options = self._config.gpu_options
        virtual = options.experimental.virtual_devices
        if virtual and len(virtual) != len(visible):
            raise InvalidArgumentError(
                f"virtual_devices has {len(virtual)} entries, and needs one for each visible GPU, "
                f"of which there are {len(visible)}."
            )
        shares = [each.shares() for each in virtual] or [
            self._process.logical.get(physical("GPU", n), []) for n in visible
        ]
        if options.per_process_gpu_memory_fraction and (virtual or any(shares)):
            raise InvalidArgumentError(
                "per_process_gpu_memory_fraction cannot be combined with virtual devices, which "
                "have limits of their own. Leave one out."
            )
        return shares


def _limit(share: LogicalDeviceConfiguration) -> int | None:
    return None if share.memory_limit is None else int(share.memory_limit * MB)


def session_limits(config: SessionConfig) -> Limits:
    """Return the bounds on the threads and the time of a session's saves and restores."""
    inter = config.inter_op_parallelism_threads or process_limits().inter_op
    intra = config.intra_op_parallelism_threads or process_limits().intra_op
    if inter < 0:  # TensorFlow's way to ask for the caller's thread.
        inter = intra = 1
    return Limits(inter, intra, config.operation_timeout_in_ms)

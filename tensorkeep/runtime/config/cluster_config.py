"""The jobs of a cluster and the addresses of their tasks. Nothing here opens a connection."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tensorkeep import validate
from tensorkeep.errors import InvalidArgumentError, InvalidTypeError
from tensorkeep.runtime.config import config_proto
from tensorkeep.runtime.devices.spec import JOB_NAME, Device
from tensorkeep.text import is_utf8, quoted


def _index(value: Any) -> int:
    """Check a task's index. It may be text, since JSON and TOML have only text for keys."""
    is_digits = isinstance(value, str) and re.fullmatch(r"\d{1,10}", value, re.ASCII)
    return validate.integer("A task's index", int(value) if is_digits else value, 0)


@dataclass(frozen=True, slots=True, init=False)
class JobConfig:
    """A job's tasks: a list of addresses (dense), or a dict from index to address (sparse)."""

    tasks: Mapping[int, str]

    def __init__(self, tasks: JobConfig | Sequence[str] | Mapping[Any, str]) -> None:
        tasks = tasks.tasks if isinstance(tasks, JobConfig) else tasks
        wanted = "a list of addresses, or a dict of them by index"
        validate.instance("A job", tasks, Mapping | list | tuple, wanted)
        pairs = tasks.items() if isinstance(tasks, Mapping) else enumerate(tasks)
        found = {_index(index): address for index, address in pairs}
        if len(found) < len(tasks):
            raise InvalidArgumentError(f"The tasks {quoted(tasks)} repeat an index.")
        for address in found.values():
            if not isinstance(address, str) or not is_utf8(address):
                raise InvalidTypeError(f"An address is text like 'host:2222', not {address!r:.60}.")
        object.__setattr__(self, "tasks", dict(sorted(found.items())))

    @property
    def is_dense(self) -> bool:
        return list(self.tasks) == list(range(len(self.tasks)))


@dataclass(frozen=True, slots=True, init=False)
class ClusterConfig:
    """The jobs of a cluster, by name.

    Make one from a dict, the bytes of a ClusterDef, or TensorFlow's own ClusterSpec or ClusterDef.
    `task` is this process's job and index, if `from_tf_config` found them.
    """

    jobs: Mapping[str, JobConfig]
    task: tuple[str, int] | None = field(default=None, compare=False)

    def __init__(self, jobs: Any, task: tuple[str, int] | None = None) -> None:
        if isinstance(jobs, ClusterConfig):
            jobs, task = jobs.jobs, task or jobs.task
        elif not isinstance(jobs, Mapping):
            jobs = jobs.as_dict() if hasattr(jobs, "as_dict") else _jobs_in(jobs)
        for name in jobs:
            validate.instance("A job's name", name, str, "text")
            if not re.fullmatch(JOB_NAME, name, re.ASCII):
                raise InvalidArgumentError(
                    f"{name!r:.60} cannot name a job. Use letters, digits, '_', '.' and '-'."
                )
        object.__setattr__(self, "jobs", {name: JobConfig(jobs[name]) for name in sorted(jobs)})
        object.__setattr__(self, "task", task)

    @staticmethod
    def from_bytes(data: bytes) -> ClusterConfig:
        """Parse a ClusterDef."""
        return ClusterConfig(_jobs_in(data))

    @staticmethod
    def from_tf_config(value: str | Mapping[str, Any] | None = None) -> ClusterConfig:
        """Parse `value`, or else the TF_CONFIG variable. If that is unset, there are no jobs."""
        value = os.environ.get("TF_CONFIG", "{}") if value is None else value
        try:
            found = json.loads(value) if isinstance(value, str) else value
            if not isinstance(found, Mapping):
                raise ValueError("it is not a JSON object")
            jobs, task = found.get("cluster", {}), found.get("task", {})
            if not isinstance(jobs, Mapping) or not isinstance(task, Mapping):
                raise ValueError("its cluster and its task must be objects")
            own = (str(task["type"]), _index(task.get("index", 0))) if "type" in task else None
            return ClusterConfig(jobs, own)
        except (ValueError, RecursionError) as error:
            raise InvalidArgumentError(
                f"TF_CONFIG cannot be read: {str(error).rstrip('.')}. Write it as "
                '{"cluster": {"ps": ["host:2222"]}, "task": {"type": "ps", "index": 0}}.'
            ) from error

    def to_bytes(self) -> bytes:
        """Return a ClusterDef."""
        message = config_proto.new("ClusterDef")
        for name, job in self.jobs.items():
            message.job.add(name=name, tasks=job.tasks)
        data: bytes = message.SerializeToString(deterministic=True)
        return data

    def as_dict(self) -> dict[str, list[str] | dict[int, str]]:
        """Return the jobs by name: a dense one as a list, a sparse or an empty one as a dict."""
        return {
            name: list(job.tasks.values()) if job.tasks and job.is_dense else dict(job.tasks)
            for name, job in self.jobs.items()
        }

    def num_tasks(self, job: str) -> int:
        return len(self._tasks(job))

    def task_indices(self, job: str) -> list[int]:
        return list(self._tasks(job))

    def job_tasks(self, job: str) -> list[str | None]:
        """Return the addresses by index, with None in any gaps."""
        tasks = self._tasks(job)
        return [tasks.get(index) for index in range(max(tasks, default=-1) + 1)]

    def task_address(self, job: str, index: int) -> str:
        tasks = self._tasks(job)
        if index not in tasks:
            raise InvalidArgumentError(f"Job {job!r} has no task {index!r}, only {quoted(tasks)}.")
        return tasks[index]

    def devices(self) -> list[Device]:
        """Return each task's first CPU device."""
        return [Device("CPU", 0, name, 0, n) for name, job in self.jobs.items() for n in job.tasks]

    def _tasks(self, job: str) -> Mapping[int, str]:
        if job not in self.jobs:
            raise InvalidArgumentError(f"The cluster has no job {job!r}, only {list(self.jobs)}.")
        return self.jobs[job].tasks


def _jobs_in(data: object) -> dict[str, Any]:
    advice = "a dict such as {'ps': ['host:2222']}"
    message = config_proto.parse_argument("ClusterDef", data, "cluster", advice)
    jobs = {job.name: dict(job.tasks) for job in message.job}
    if len(jobs) < len(message.job):
        raise InvalidArgumentError("The cluster has two jobs of one name. Join or rename them.")
    return jobs

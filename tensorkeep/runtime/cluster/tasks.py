"""Start the tasks of a cluster: one in this process, or all of them on this machine.

Every server is given its host. By default Dask listens on all interfaces and probes the network.
"""

from __future__ import annotations

import asyncio
import ipaddress
import json
import logging
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, suppress
from typing import Any, Self

from tensorkeep import validate
from tensorkeep.errors import FailedPreconditionError, InvalidArgumentError, InvalidTypeError
from tensorkeep.runtime.cluster import rpc
from tensorkeep.runtime.cluster.rpc import LOOPBACK, dask, endpoint
from tensorkeep.runtime.config import settings
from tensorkeep.runtime.config.cluster_config import ClusterConfig

#: Dask always starts an HTTP server. This one is on loopback, and has no pages.
_NO_PAGES = {f"distributed.{each}.http.routes": () for each in ("scheduler", "worker")}
_NO_DASHBOARD = {"dashboard": False, "dashboard_address": f"{LOOPBACK}:0"}
_START_SECONDS = 120
_LOG = logging.getLogger("distributed")
_CHILD = "from tensorkeep.runtime.cluster.tasks import _child; _child()"


def _configure(memory_limit: float | None) -> None:
    dask()
    dask("dask.config").set(_NO_PAGES)
    _LOG.setLevel(logging.ERROR)
    if memory_limit is not None:
        share = settings.LogicalDeviceConfiguration(memory_limit)
        settings.PROCESS.logical[settings.CPU] = [share]


def _scheduler(protocol: str, host: str) -> Any:
    return dask().Scheduler(protocol=protocol, host=host, port=0, **_NO_DASHBOARD)


def _worker(scheduler: str, protocol: str, host: str, port: int, **options: Any) -> Any:
    # With a limit Dask would pause the worker, for memory that it cannot spill.
    options |= {"memory_limit": 0, "death_timeout": _START_SECONDS, **_NO_DASHBOARD}
    return dask().Worker(scheduler, protocol=protocol, host=host, port=port, **options)


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return False


def serve_task(
    cluster: ClusterConfig,
    job: str,
    index: int,
    *,
    host: str | None,
    scheduler: str | None,
    memory_limit: float | None,
    log: Callable[[str], None],
) -> None:
    """Run one task until interrupted. Without `scheduler`, the job's first task starts one."""
    address, name = cluster.task_address(job, index), f"/job:{job}/task:{index}"
    protocol, known_as, port = endpoint(address)
    bound = host or known_as
    if host is None and not _is_loopback(bound):
        raise InvalidArgumentError(
            f"{name} is at {address}, which is not on loopback. A task runs any code that it is "
            "sent, so say where it may listen with --host, on a trusted network or with TLS."
        )
    first = cluster.task_indices(job)[0]
    _configure(memory_limit)
    _LOG.setLevel(logging.CRITICAL)  # A failure to start is reported below, with no traceback.

    async def main() -> None:
        async with AsyncExitStack() as servers:
            if scheduler is not None:
                found = "{}://{}:{}".format(*endpoint(scheduler))
                await rpc.ask(found, "worker", op="identity")  # This fails sooner, and says why.
            elif index == first:
                own = await servers.enter_async_context(_scheduler(protocol, bound))
                found = f"{protocol}://{known_as}:{own.port}"
            else:
                found = await _scheduler_of(cluster.task_address(job, first), log)
            contact = f"{protocol}://{known_as}:{port}" if host else None
            worker = _worker(found, protocol, bound, port, name=name, contact_address=contact)
            await servers.enter_async_context(worker)
            _LOG.setLevel(logging.ERROR)
            log(f"{name} is listening at {worker.listen_address}. Its scheduler is {found}.")
            await worker.finished()

    try:
        asyncio.run(main())
    except (OSError, RuntimeError) as error:
        raise FailedPreconditionError(
            f"{name} could not start at {address}: {error.__cause__ or error}. Check the addresses "
            "and Dask's TLS settings."
        ) from error
    raise FailedPreconditionError(f"{name} has lost its scheduler, or was shut down by it.")


async def _scheduler_of(address: str, log: Callable[[str], None]) -> str:
    log(f"Waiting for the job's first task, at {address}.")
    while True:
        try:
            found: str = (await rpc.ask(address, "worker", op="identity"))["scheduler"]
        except dask().comm.core.FatalCommClosedError:
            raise
        except OSError:
            await asyncio.sleep(1)
        else:
            return found


class LocalCluster:
    """Starts a process for each task, on loopback: `LocalCluster({"ps": 2})`.

    `config` is the `ClusterConfig` for a session's `cluster_def`, `scheduler` is the address for
    `convert`, and `pids` has each job's process ids. `memory_limit` is each task's, in MB. The
    processes end at `close`, at the end of a `with` block, or with this process.
    """

    def __init__(self, jobs: Mapping[str, int], *, memory_limit: float | None = None) -> None:
        if not isinstance(jobs, Mapping) or not jobs:
            raise InvalidTypeError(f"jobs must be a dict such as {{'ps': 2}}, not {jobs!r:.60}.")
        counts = {j: validate.integer(f"The size of {j!r}", n, 1, 1024) for j, n in jobs.items()}
        ClusterConfig(dict.fromkeys(jobs, ()))  # Check the jobs' names before starting anything.
        limit = memory_limit
        if memory_limit is not None:
            limit = validate.number("memory_limit", memory_limit, zero=False)
        protocol, _, _ = endpoint(f"{LOOPBACK}:0")
        self._children: list[subprocess.Popen[str]] = []
        self._stop = weakref.finalize(self, _stop, self._children, os.getpid())
        try:
            scheduler = self._spawn()
            tasks = {job: [self._spawn() for _ in range(count)] for job, count in counts.items()}
            _send_arguments(scheduler, protocol)
            self.scheduler = _read_address(scheduler)
            for job, children in tasks.items():
                for index, child in enumerate(children):
                    _send_arguments(
                        child, protocol, self.scheduler, f"/job:{job}/task:{index}", limit
                    )
            self.config = ClusterConfig({j: list(map(_read_address, c)) for j, c in tasks.items()})
        except BaseException:
            self.close()
            raise
        self.pids = {job: [child.pid for child in children] for job, children in tasks.items()}

    def _spawn(self) -> subprocess.Popen[str]:
        config = dask("dask.config")
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "DASK_INTERNAL_INHERIT_CONFIG": config.serialize(
                {"distributed": {"comm": config.get("distributed.comm")}}
            ),
        }
        # In a session of its own it outlives Ctrl-C, so that the caller can still save.
        child = subprocess.Popen(
            [sys.executable, "-c", _CHILD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            text=True,
            start_new_session=True,
        )
        self._children.append(child)
        return child

    def close(self) -> None:
        """Kill the processes, and wait for them."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _send_arguments(child: subprocess.Popen[str], *arguments: object) -> None:
    with suppress(OSError):  # If it has died, it gives no address either.
        print(json.dumps(arguments), file=child.stdin, flush=True)


def _read_address(child: subprocess.Popen[str]) -> str:
    for line in child.stdout or ():
        if line.startswith(("tcp://", "tls://")):
            return line.strip()
    raise FailedPreconditionError(
        "A process of the local cluster did not start. Its own error is on standard error."
    )


def _stop(children: list[subprocess.Popen[str]], owner: int) -> None:
    for child in reversed(children) if owner == os.getpid() else ():
        child.kill()
        with suppress(OSError), child:
            pass


def _child() -> None:
    """Run the scheduler or a task, as the first line of stdin says, until stdin is closed."""
    dask()
    protocol, *task = json.loads(sys.stdin.readline())
    _configure(task[2] if task else None)

    def watch() -> None:
        sys.stdin.read()
        os._exit(0)

    async def main() -> None:
        if task:
            server = await _worker(task[0], protocol, LOOPBACK, 0, name=task[1])
        else:
            server = await _scheduler(protocol, LOOPBACK)
        print(server.address, flush=True)
        os.dup2(2, 1)  # Nobody reads the pipe from now on.
        await server.finished()

    threading.Thread(target=watch, daemon=True).start()
    asyncio.run(main())
    os._exit(1)

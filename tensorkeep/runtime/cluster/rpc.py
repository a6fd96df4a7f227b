"""Call functions in Dask workers, over one of Dask's own connections to each.

Dask's futures would wait for a lost worker to come back, or move its work to another. Neither will
do for variables that live in one process, so calls go straight to the worker. What they leave there
belongs to the connection, and is freed when that ends.

The client sends a call, and perhaps STOP. The worker sends ALIVE each second, and when the call is
over READY and its outcome.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import itertools
import os
import pickle
import threading
import time
import weakref
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import Any, TypeVar

from tensorkeep.errors import FailedPreconditionError, InvalidArgumentError
from tensorkeep.executor import Limits, current_limits, limited
from tensorkeep.lazy import require
from tensorkeep.runtime.cluster.failures import arisen_in, portable

_T = TypeVar("_T")
LOOPBACK = "127.0.0.1"
_HANDLER = "tensorkeep"
_ALIVE, _READY, _STOP = "alive", "ready", "stop"
#: How long a call that was told to stop is waited for.
_GRACE_SECONDS = 2

#: In a worker, the objects that the calling connection keeps there, by their handles' numbers.
_WORKER_STATE: ContextVar[dict[int, Any]] = ContextVar("worker_state")
_NUMBERS = itertools.count()
Call = tuple["Link", Callable[..., Any], tuple[Any, ...]]


class LostError(FailedPreconditionError):
    """A worker cannot be reached."""


class _StoppedError(FailedPreconditionError):
    """A call gave up because another had failed."""


def dask(module: str = "distributed") -> Any:
    return require(module, "A cluster")


def endpoint(address: str) -> tuple[str, str, int]:
    """Return the protocol, host and port. Without a protocol, Dask's TLS settings decide."""
    security = dask().Security()
    protocol, _, rest = address.rpartition("://")
    host, _, port = rest.rpartition(":")
    if protocol not in ("", "tcp", "tls") or not host or not port.isdecimal() or int(port) >> 16:
        raise InvalidArgumentError(f"{address!r} is not an address. Write it as 'host:2222'.")
    secure = security.require_encryption or security.tls_ca_file
    if protocol == "tcp" and security.require_encryption:
        raise InvalidArgumentError(f"{address}: Dask's settings require TLS. Write it as tls://.")
    if protocol == "tls" and not security.tls_ca_file:
        raise InvalidArgumentError(f"{address} needs Dask's distributed.comm.tls settings.")
    host = LOOPBACK if host == "localhost" else host  # Both ends must take it for the same.
    return protocol or ("tls" if secure else "tcp"), host, int(port)


async def connect(address: str, role: str = "client") -> Any:
    arguments = dask().Security().get_connection_args(role)
    return await dask().comm.connect("{}://{}:{}".format(*endpoint(address)), **arguments)


async def ask(address: str, role: str = "client", **message: Any) -> Any:
    comm = await connect(address, role)
    try:
        return await dask().core.send_recv(comm, **message)
    finally:
        comm.abort()


@cache
def _loop(process: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="tensorkeep-links", daemon=True).start()
    return loop


def _start(work: Coroutine[Any, Any, _T]) -> concurrent.futures.Future[_T]:
    return asyncio.run_coroutine_threadsafe(work, _loop(os.getpid()))


def _unreachable(name: str, error: BaseException) -> LostError:
    # Dask's text begins with an object's repr.
    cause = str(error.__cause__ or error).rpartition(">: ")[2] or "it did not answer in time"
    return LostError(
        f"{name} cannot be reached: {cause}. Check that it is running, and that both ends have the "
        "same TLS settings."
    )


def workers_of(scheduler: str) -> list[str]:
    """Return the addresses of a Dask scheduler's workers."""
    endpoint(scheduler)
    try:
        if _start(ask(scheduler, op="identity")).result().get("type") != "Scheduler":
            raise InvalidArgumentError(f"{scheduler} is a worker. Give its scheduler's address.")
        return sorted(_start(ask(scheduler, op="ncores")).result())
    except OSError as error:
        raise _unreachable(f"The scheduler at {scheduler}", error) from None


class Link:
    """A connection to one worker, made at the first call. Once lost, it stays lost."""

    def __init__(self, name: str, address: str) -> None:
        endpoint(address)
        self.name = f"{name} at {address}"
        #: The numbers of freed handles. The garbage collector appends here, at any moment.
        self.freed: list[int] = []
        self._connection = _ClientEnd(self.name, address)
        self._open_another = partial(Link, name, address)
        self._process = os.getpid()
        self.close = weakref.finalize(self, self._connection.close, _loop(self._process))

    @cached_property
    def background(self) -> Link:
        """A second connection, whose long calls do not hold up those on this one."""
        return self._open_another()

    def call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        result: _T = call_all([(self, function, arguments)])[0]
        return result

    def keep(self, function: Callable[..., object], *arguments: Any) -> Handle:
        """Call a function in the worker, and leave its result there."""
        handle = Handle(self)
        call_all([handle.call_to_set(function, *arguments)])
        return handle

    def begin(self, call: Call, stop: threading.Event) -> concurrent.futures.Future[Any]:
        if self._process != os.getpid():
            raise FailedPreconditionError(f"A forked process cannot reach {self.name}.")
        limits = current_limits()
        bounds = limits.inter_op, limits.intra_op, limits.timeout_ms
        spent = time.monotonic() - limits.started
        freed = [self.freed.pop() for _ in range(len(self.freed))]
        return _start(self._connection.call(pickle.dumps((*call[1:], freed, bounds, spent)), stop))


class Handle:
    """Stands for an object that a worker keeps. In a call to that worker, it arrives as the object.

    The object is freed by the first call after its handle is.
    """

    def __init__(self, link: Link) -> None:
        self.link, self._number = link, next(_NUMBERS)

    def call_to_set(self, function: Callable[..., object], *arguments: Any) -> Call:
        """Return the call that makes this stand for the result of `function`."""
        return self.link, _keep, (self._number, function, *arguments)

    def free(self) -> None:
        self.link.freed.append(self._number)

    __del__ = free

    def __reduce__(self) -> tuple[Any, ...]:
        return _kept, (self._number,)


def _keep(number: int, function: Callable[..., object], *arguments: Any) -> None:
    _WORKER_STATE.get()[number] = function(*arguments)


def _kept(number: int) -> Any:
    return _WORKER_STATE.get()[number]


def outcomes(calls: Sequence[Call], on_done: Callable[[int], None] | None = None) -> list[Any]:
    """Make the calls side by side, and return each one's result or exception.

    After a failure the others are stopped, and are waited for: none is still writing when the
    caller clears up. They run under the current limits.
    """
    limits, stop = current_limits(), threading.Event()
    futures = [call[0].begin(call, stop) for call in calls]
    waiting = set(futures)
    try:
        while waiting:
            done, waiting = concurrent.futures.wait(waiting, 0.25, "FIRST_COMPLETED")
            for future in done:
                if future.exception() is not None:
                    stop.set()
                elif on_done is not None:
                    on_done(futures.index(future))
            if waiting:
                limits.check_deadline()
    except BaseException:
        stop.set()
        concurrent.futures.wait(waiting, _GRACE_SECONDS)
        raise
    return [future.exception() or future.result() for future in futures]


def call_all(calls: Sequence[Call], on_done: Callable[[int], None] | None = None) -> list[Any]:
    """Make the calls side by side and return their results, or raise the first failure."""
    results = outcomes(calls, on_done)
    if errors := [each for each in results if isinstance(each, BaseException)]:
        raise min(errors, key=lambda error: isinstance(error, _StoppedError))
    return results


class _ClientEnd:
    """The client's end of a link. It lives on the event loop, and does not keep the link alive."""

    def __init__(self, name: str, address: str) -> None:
        self._name, self._address = name, address
        self._turn = asyncio.Lock()
        self._comm: Any = None
        self._listener: asyncio.Task[None] | None = None
        self._reply: asyncio.Future[bytes] | None = None
        #: Counted in waits rather than read from a clock, since this process may be suspended.
        self._silent_seconds = 0.0
        timeout = dask("dask.config").get("distributed.comm.timeouts.tcp")
        self._patience = dask("dask.utils").parse_timedelta(timeout)

    async def _open(self) -> None:
        try:
            comm = await connect(self._address)
        except OSError as error:
            raise _unreachable(self._name, error) from None
        try:
            greeting = dask().core.send_recv(comm, op="run", function=pickle.dumps(_install))
            reply = await asyncio.wait_for(greeting, self._patience)
            if not (reply and reply.get("result")):
                raise ValueError("it is not a worker")
            await comm.write({"op": _HANDLER, "reply": False})
        except Exception as error:
            comm.abort()
            raise LostError(
                f"{self._name} does not answer as a Dask worker that has tensorkeep installed "
                f"({str(error) or 'no answer':.200}). Start it with `tensorkeep task`."
            ) from None
        self._comm, self._listener = comm, asyncio.create_task(self._listen(comm))

    async def _listen(self, comm: Any) -> None:
        with suppress(OSError):
            while True:
                message = await comm.read()
                # Nothing else can be heard while a large result arrives.
                self._silent_seconds = -float("inf") if message == _READY else 0
                if isinstance(message, dict) and self._reply is not None:
                    self._reply.set_result(message["data"])

    async def call(self, data: bytes, stop: threading.Event) -> Any:
        async with self._turn:
            if self._comm is None:
                await self._open()
            assert self._listener is not None
            reply = self._reply = asyncio.get_running_loop().create_future()
            self._silent_seconds, stopped = 0, False
            with suppress(OSError):
                await self._comm.write(_enclosed(data))
                while not (reply.done() or self._listener.done()):
                    if self._silent_seconds > self._patience:
                        break
                    if stop.is_set() and not stopped:
                        stopped = True
                        await self._comm.write(_STOP)
                    either = [reply, self._listener]
                    await asyncio.wait(either, timeout=0.1, return_when="FIRST_COMPLETED")
                    self._silent_seconds += 0.1
            self._reply = None
            if not reply.done():
                self._comm.abort()
                raise LostError(
                    f"{self._name} was lost, with any variables that it held. Start it again, "
                    "make a new session, and restore the last checkpoint."
                )
        failed, result = pickle.loads(reply.result())
        if failed:
            raise arisen_in(self._name, result)
        return result

    def close(self, loop: asyncio.AbstractEventLoop) -> None:
        if self._comm is not None and loop is _loop(os.getpid()):
            loop.call_soon_threadsafe(self._comm.abort)


def _enclosed(data: bytes) -> dict[str, Any]:
    """Wrap `data` as a message with a frame of its own, which has no limit of size."""
    return {"data": dask().protocol.to_serialize(data)}


@dataclass(frozen=True, slots=True)
class _Stoppable(Limits):
    """Limits that also stop work on request, at the same points as for a deadline."""

    stop: threading.Event = field(default_factory=threading.Event)

    def check_deadline(self) -> None:
        if self.stop.is_set():
            raise _StoppedError("The call was stopped.")
        Limits.check_deadline(self)


def _install(dask_worker: Any = None) -> bool:
    if dask_worker is not None:
        dask_worker.handlers[_HANDLER] = _serve
    return dask_worker is not None


async def _serve(comm: Any) -> None:
    """Answer one connection's calls in the worker, until it closes."""
    state: dict[int, Any] = {}
    stop = threading.Event()

    async def beat() -> None:
        with suppress(OSError):
            while True:
                await asyncio.sleep(1)
                await comm.write(_ALIVE)

    async def answer(data: bytes, stop: threading.Event) -> None:
        reply = await asyncio.to_thread(_run_call, state, data, stop)
        with suppress(OSError):
            await comm.write(_READY)
            await comm.write(_enclosed(reply))

    running = {"beat": asyncio.create_task(beat())}
    try:
        with suppress(OSError):
            while True:
                if (message := await comm.read()) == _STOP:
                    stop.set()
                else:
                    stop = threading.Event()
                    running["call"] = asyncio.create_task(answer(message.pop("data"), stop))
    finally:
        stop.set()
        state.clear()
        for task in running.values():
            task.cancel()


def _run_call(state: dict[int, Any], data: bytes, stop: threading.Event) -> bytes:
    _WORKER_STATE.set(state)
    try:
        function, arguments, freed, (inter, intra, timeout), spent = pickle.loads(data)
        for key in freed:
            state.pop(key, None)
        with limited(_Stoppable(inter, intra, timeout, time.monotonic() - spent, stop)):
            return pickle.dumps((False, function(*arguments)))
    except BaseException as error:
        return pickle.dumps((True, portable(error)))

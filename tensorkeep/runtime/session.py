"""A session: a set of devices and the variables that live on them."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Self

from tensorkeep import tree
from tensorkeep.errors import FailedPreconditionError, InvalidArgumentError
from tensorkeep.runtime.config.session_config import SessionConfig, as_config
from tensorkeep.runtime.devices.spec import Device
from tensorkeep.runtime.layout import DeviceLayout

if TYPE_CHECKING:
    from tensorkeep.runtime.variable import Variable

_ENTERED: ContextVar[tuple[VariableStore, ...]] = ContextVar("sessions", default=())


def current_store() -> VariableStore | None:
    """Return the variables of the innermost session that this thread has entered, if any."""
    entered = _ENTERED.get()
    return entered[-1].require_open() if entered else None


class VariableStore:
    """The variables of one session, and the devices on which new ones are placed."""

    def __init__(self, layout: DeviceLayout) -> None:
        self.layout = layout
        #: By id, in the order of their making.
        self.variables: dict[int, Variable] = {}
        self.closed = False
        self._names: set[str] = set()
        self._automatic = (f"Variable_{n}" if n else "Variable" for n in itertools.count())
        self._lock = threading.Lock()

    def require_open(self) -> Self:
        if self.closed:
            raise FailedPreconditionError("This session is closed. Make a new one.")
        return self

    def listed(self) -> list[Variable]:
        with self._lock:
            return list(self.require_open().variables.values())

    def add(self, variable: Variable, name: str | None) -> str:
        """Take in a new variable, and return its name.

        Unnamed variables are numbered as in TensorFlow 1. A name that was given is never altered,
        because the altered name could match another variable's stored value.
        """
        with self._lock:
            if name is None:
                name = next(each for each in self._automatic if each not in self._names)
            self._names.add(name)
            self.require_open().variables[id(variable)] = variable
        return name

    def remove(self, variable: Variable) -> None:
        with self._lock:
            self.variables.pop(id(variable), None)


class Session:
    """Owns the variables that are made inside its `with` block, and closes at the block's end.

    `config` is a `SessionConfig`, or the bytes of a ConfigProto. `backend` is what holds the
    values: "numpy", "torch" or "jax". By default NumPy holds them on CPUs, and torch or else JAX
    on GPUs.

    Sessions share no state. A variable keeps its value after its session has closed.
    """

    def __init__(
        self, *, config: SessionConfig | bytes | None = None, backend: str | None = None
    ) -> None:
        self.config = as_config(config)
        tasks = None
        if self.config.cluster_def is not None:
            from tensorkeep.runtime.cluster.remote_devices import TaskDevices

            tasks = TaskDevices.of(self.config, backend)
        layout = DeviceLayout.start("a Session was made", self.config, backend, tasks)
        self._store = VariableStore(layout)

    def list_devices(self) -> list[Device]:
        """Return the CPU devices, and then any GPUs: this process's, and then each task's."""
        return [site.device for site in self._store.layout.all_sites()]

    def memory_in_use(self) -> dict[str, int]:
        """Return the bytes that this session's variables hold, for each device's name."""
        return {site.device.name: site.used_bytes for site in self._store.layout.all_sites()}

    def list_variables(self) -> list[Variable]:
        """Return this session's variables, in the order in which they were made."""
        return self._store.listed()

    def run(self, fetches: Any) -> Any:
        """Return a copy of a variable's value, or of each in nested lists, tuples and dicts."""
        own = self._store.require_open().variables
        if isinstance(fetches, Mapping):
            return {name: self.run(each) for name, each in fetches.items()}
        if isinstance(fetches, list | tuple):
            return tree.rebuild(fetches, map(self.run, fetches))
        if not all(id(part) in own for part in getattr(fetches, "parts", [fetches])):
            raise InvalidArgumentError(
                f"{fetches!r:.100} is not a variable of this session. "
                "Make variables inside the session's `with` block."
            )
        return fetches.numpy()

    def close(self) -> None:
        self._store.closed, self._store.variables = True, {}

    def __enter__(self) -> Self:
        _ENTERED.set((*_ENTERED.get(), self._store.require_open()))
        return self

    def __exit__(self, *_: object) -> None:
        _ENTERED.set(tuple(each for each in _ENTERED.get() if each is not self._store))
        self.close()

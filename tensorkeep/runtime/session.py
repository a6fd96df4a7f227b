"""A session: a set of devices and the variables that live on them."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Self

from tensorkeep.errors import FailedPreconditionError, InvalidArgumentError
from tensorkeep.runtime.config.session_config import SessionConfig, as_config
from tensorkeep.runtime.devices.spec import Device
from tensorkeep.runtime.layout import DeviceLayout

if TYPE_CHECKING:
    from tensorkeep.runtime.variable import Variable

_ENTERED: ContextVar[tuple[Session, ...]] = ContextVar("sessions", default=())


def current_session() -> Session | None:
    """Return the innermost session that this thread has entered."""
    entered = _ENTERED.get()
    return entered[-1] if entered else None


def current_layout() -> DeviceLayout:
    """Return the devices on which a new variable would be placed."""
    session = current_session()
    return DeviceLayout.of_process("a Variable was made") if session is None else session._layout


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
        self._layout = DeviceLayout.start("a Session was made", self.config, backend)
        self._variables: dict[int, Variable] = {}
        self._names: set[str] = set()
        self._automatic = (f"Variable_{n}" if n else "Variable" for n in itertools.count())
        self._lock = threading.Lock()
        self._closed = False

    def list_devices(self) -> list[Device]:
        """Return the CPU devices, and then any GPUs: this process's, and then each task's."""
        return [site.device for site in self._layout.all_sites()]

    def memory_in_use(self) -> dict[str, int]:
        """Return the bytes that this session's variables hold, for each device's name."""
        return {site.device.name: site.used_bytes for site in self._layout.all_sites()}

    def list_variables(self) -> list[Variable]:
        """Return this session's variables, in the order in which they were made."""
        self._require_open()
        with self._lock:
            return list(self._variables.values())

    def run(self, fetches: Any) -> Any:
        """Return a copy of a variable's value, or of each in nested lists, tuples and dicts."""
        self._require_open()
        if isinstance(fetches, Mapping):
            return {name: self.run(each) for name, each in fetches.items()}
        if isinstance(fetches, list | tuple):
            values = map(self.run, fetches)
            return getattr(type(fetches), "_make", type(fetches))(values)
        if not all(id(part) in self._variables for part in getattr(fetches, "parts", [fetches])):
            raise InvalidArgumentError(
                f"{fetches!r:.100} is not a variable of this session. "
                "Make variables inside the session's `with` block."
            )
        return fetches.numpy()

    def close(self) -> None:
        self._closed = True
        self._variables = {}

    def __enter__(self) -> Self:
        self._require_open()
        _ENTERED.set((*_ENTERED.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _ENTERED.set(tuple(each for each in _ENTERED.get() if each is not self))
        self.close()

    def _adopt(self, variable: Variable, name: str | None) -> str:
        """Take in a new variable, and return its name.

        Unnamed variables are numbered as in TensorFlow 1. A name that was given is never altered,
        because the altered name could match another variable's stored value.
        """
        self._require_open()
        with self._lock:
            if name is None:
                name = next(each for each in self._automatic if each not in self._names)
            self._names.add(name)
            self._variables[id(variable)] = variable
        return name

    def _disown(self, variable: Variable) -> None:
        with self._lock:
            self._variables.pop(id(variable), None)

    def _require_open(self) -> None:
        if self._closed:
            raise FailedPreconditionError("This session is closed. Make a new one.")

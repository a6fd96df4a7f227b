"""A session: a set of devices and the variables that live on them."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Self

from tensorkeep.errors import FailedPreconditionError, InvalidArgumentError, InvalidTypeError
from tensorkeep.runtime.devices import Device
from tensorkeep.runtime.session_config import SessionConfig, devices_of

if TYPE_CHECKING:
    from tensorkeep.runtime.variable import Variable

_ENTERED: ContextVar[tuple[Session, ...]] = ContextVar("sessions", default=())


def current_session() -> Session | None:
    """Return the innermost session that this thread has entered."""
    entered = _ENTERED.get()
    return entered[-1] if entered else None


class Session:
    """Owns the variables that are made inside its `with` block, and closes at the block's end.

    Sessions share no state. A variable keeps its value after its session has closed.
    """

    def __init__(self, *, config: SessionConfig | None = None) -> None:
        if config is not None and not isinstance(config, SessionConfig):
            raise InvalidTypeError(f"config must be a SessionConfig, not {type(config).__name__}.")
        self.config = config or SessionConfig()
        self._devices = devices_of(self.config)
        self._variables: dict[int, Variable] = {}
        self._names: set[str] = set()
        self._automatic = (f"Variable_{n}" if n else "Variable" for n in itertools.count())
        self._lock = threading.Lock()
        self._closed = False

    def list_devices(self) -> list[Device]:
        return list(self._devices)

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

    def _require_open(self) -> None:
        if self._closed:
            raise FailedPreconditionError("This session is closed. Make a new one.")

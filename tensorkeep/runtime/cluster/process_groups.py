"""The processes of a torch.distributed or JAX job, and how they come to one decision.

In each round every process sends the first a message or its failure, and gets back an answer or
the first failure. So all go on or all raise, and none waits for one that has given up.
"""

from __future__ import annotations

import itertools
import pickle
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

from tensorkeep import tree
from tensorkeep.errors import FailedPreconditionError
from tensorkeep.runtime.cluster.failures import arisen_in, portable
from tensorkeep.runtime.frameworks import dtensor, jax, torch
from tensorkeep.runtime.frameworks.adapter import has_state_dict

#: JAX has no timeout of its own to follow. This is torch's default.
JAX_TIMEOUT_MS = 30 * 60 * 1000


class ProcessGroup(ABC):
    """The ranks of one job, which decide together in rounds.

    As a context manager, it tells the others at their next round of a failure in the block.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self._over = False

    @abstractmethod
    def _gather(self, message: bytes) -> list[bytes]:
        """Return every message to the first process, and nothing to the others."""

    @abstractmethod
    def _scatter(self, answers: list[bytes]) -> bytes:
        """Return this process's answer, from those that the first gives."""

    def round(
        self, message: Any = None, decide: Callable[[list[Any]], Sequence[Any]] = list
    ) -> Any:
        """Return this process's place in `decide(messages)`, which only the first process calls."""
        return self._round((None, message), decide)

    def _round(self, sent: tuple[Any, Any], decide: Callable[[list[Any]], Sequence[Any]]) -> Any:
        data = pickle.dumps(sent)
        self._over = True  # After a failed round, nobody comes to another.
        messages = self._carry(self._gather, data)
        answers, own = [], None
        if messages:
            try:
                failures, received = zip(*map(pickle.loads, messages), strict=True)
                failure = next(filter(None, failures), None)
                replies = [None] * self.size if failure else decide(list(received))
                answers = [pickle.dumps((failure, each)) for each in replies]
            except BaseException as error:
                own, answers = error, [pickle.dumps(((0, portable(error)), None))] * self.size
        failure, answer = pickle.loads(self._carry(self._scatter, answers))
        if own is not None:
            raise own
        if failure and sent[0] is None:
            raise arisen_in(f"process {failure[0]}", failure[1])
        self._over = bool(failure)
        return answer

    def _carry(self, exchange: Callable[[Any], Any], data: Any) -> Any:
        try:
            return exchange(data)
        except Exception as error:
            raise FailedPreconditionError(
                f"Another process of the job has died, or did not make this call in time "
                f"({str(error).strip():.200}). With sharded tensors, every process must make it."
            ) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # To wait after Ctrl-C would make the process deaf to it. Its exit tells the others.
        if isinstance(error, Exception) and not self._over:
            try:
                self._round(((self.rank, portable(error)), None), list)
            except FailedPreconditionError as other:
                error.add_note(str(other))


class TorchGroup(ProcessGroup):
    """The default process group, whose timeout bounds every wait."""

    def __init__(self) -> None:
        self._dist: Any = sys.modules["torch.distributed"]
        super().__init__(self._dist.get_rank(), self._dist.get_world_size())

    @staticmethod
    def is_running() -> bool:
        dist: Any = sys.modules.get("torch.distributed")
        return bool(dist and dist.is_available() and dist.is_initialized())

    def _gather(self, message: bytes) -> list[bytes]:
        found = [b""] * self.size if self.rank == 0 else None
        self._dist.gather_object(message, found, dst=0)
        return found or []

    def _scatter(self, answers: list[bytes]) -> bytes:
        own = [b""]
        self._dist.scatter_object_list(own, answers or None, src=0)
        return own[0]


class JaxGroup(ProcessGroup):
    """A JAX job's processes. They meet in its key-value store, which has a timeout."""

    _rounds = itertools.count()

    def __init__(self) -> None:
        state = sys.modules["jax._src.distributed"].global_state
        self._store = state.client
        self._prefix = ""
        super().__init__(state.process_id, state.num_processes)

    @staticmethod
    def is_running() -> bool:
        module: Any = sys.modules.get("jax._src.distributed")
        return bool(module and module.global_state.client is not None)

    def _take(self, key: str) -> bytes:
        data: bytes = self._store.blocking_key_value_get_bytes(self._prefix + key, JAX_TIMEOUT_MS)
        self._store.key_value_delete(self._prefix + key)
        return data

    def _gather(self, message: bytes) -> list[bytes]:
        self._prefix = f"tensorkeep/{next(self._rounds)}/"
        if self.rank == 0:
            return [message, *(self._take(f"from-{n}") for n in range(1, self.size))]
        self._store.key_value_set_bytes(f"{self._prefix}from-{self.rank}", message)
        return []

    def _scatter(self, answers: list[bytes]) -> bytes:
        for rank in range(1, len(answers)):
            self._store.key_value_set_bytes(f"{self._prefix}to-{rank}", answers[rank])
        return answers[0] if answers else self._take(f"to-{self.rank}")


def process_group_of(root: object) -> ProcessGroup | None:
    """Return the job's processes if a tree has tensors that are sharded over them.

    This raises nothing about the tree, so that a process whose tree is refused can tell the others.
    """
    waiting = [root] if TorchGroup.is_running() or JaxGroup.is_running() else []
    seen = set()
    for each in waiting:
        for node in tree.leaves(each, lambda node: isinstance(node, dict | list | tuple)):
            if dtensor.is_dtensor(node) and TorchGroup.is_running():
                return TorchGroup()
            if jax.is_spread(node) and JaxGroup.is_running():
                return JaxGroup()
            if id(node) not in seen and not isinstance(node, type):
                seen.add(id(node))
                waiting.append(_contents(node))
    return None


def _contents(node: Any) -> object:
    if torch.is_optimizer(node):  # A new one has no state yet.
        return node.param_groups
    return node.state_dict() if has_state_dict(node) else jax.tree_leaves(node)

"""The random generators of Python, NumPy and torch, as records of their states."""

from __future__ import annotations

import copy
from contextlib import suppress
from typing import Any

from tensorkeep.lazy import loaded, np
from tensorkeep.records.base import Children, Header, Kind

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


class _Generator(Kind):
    form = "state"

    def copy(self, node: Any) -> Any:
        return copy.deepcopy(node)


class PythonGenerator(_Generator):
    name = "random.Random"

    def has(self, node: Any) -> bool:
        kind = loaded("random", "Random")
        return bool(kind) and isinstance(node, kind) and type(node).getstate is kind.getstate

    def children(self, node: Any) -> Children:
        version, words, gauss = node.getstate()
        return {"version": version, "state": np.array(words, np.uint32), "gauss": gauss}

    def blank(self, header: Header, names: tuple[Any, ...]) -> Any:
        import random

        return random.Random(0)

    def fill(self, node: Any, children: Children) -> None:
        node.setstate((children["version"], tuple(children["state"].tolist()), children["gauss"]))


class BitGenerator(_Generator):
    name = "numpy.BitGenerator"

    def has(self, node: Any) -> bool:
        return isinstance(node, loaded("numpy.random", self.name.removeprefix("numpy.")) or ())

    def children(self, node: Any) -> Children:
        return dict(node.state)

    def options(self, node: Any) -> Header:
        return {"bits": self.children(node)["bit_generator"]}

    def blank(self, header: Header, names: tuple[Any, ...]) -> Any:
        return getattr(np.random, header["bits"])(0) if header["bits"] in _BIT_GENERATORS else None

    def fill(self, node: Any, children: Children) -> None:
        node.state = _checked(children)


class NumPyGenerator(BitGenerator):
    name = "numpy.Generator"

    def children(self, node: Any) -> Children:
        return super().children(node.bit_generator)

    def blank(self, header: Header, names: tuple[Any, ...]) -> Any:
        return (bits := super().blank(header, names)) and np.random.Generator(bits)

    def fill(self, node: Any, children: Children) -> None:
        super().fill(node.bit_generator, children)


class LegacyGenerator(BitGenerator):
    name = "numpy.RandomState"

    def children(self, node: Any) -> Children:
        return dict(node.get_state(legacy=False))

    def blank(self, header: Header, names: tuple[Any, ...]) -> Any:
        return (bits := super().blank(header, names)) and np.random.RandomState(bits)

    def fill(self, node: Any, children: Children) -> None:
        node.set_state(_checked(children))


def _checked(state: Children) -> dict[str, Any]:
    """Refuse a position that NumPy would take on trust, and read memory at."""
    if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("the generator's position is out of range")
    return dict(state)


class TorchGenerator(_Generator):
    name = "torch.Generator"

    def has(self, node: Any) -> bool:
        return isinstance(node, loaded("torch", "Generator") or ())

    def children(self, node: Any) -> Children:
        return {"state": node.get_state().numpy()}

    def options(self, node: Any) -> Header:
        return {"device": node.device.type}

    def blank(self, header: Header, names: tuple[Any, ...]) -> Any:
        if kind := loaded("torch", "Generator"):
            with suppress(RuntimeError):  # There is no such device here.
                return kind(header["device"])
        return None

    def copy(self, node: Any) -> Any:
        return type(node)(node.device)

    def fill(self, node: Any, children: Children) -> None:
        try:
            node.set_state(loaded("torch", "from_numpy")(np.array(children["state"])))
        except RuntimeError as error:
            raise ValueError(str(error)) from error

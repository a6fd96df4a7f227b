"""Find what the classes in a TorchScript archive's code declare, by searching it as text.

torch prints the class `__torch__.a.B` into code/__torch__/a.py, always in this form:

    class B(Module):
      __parameters__ = ["weight", "bias", ]
      __buffers__ = []
      weight : Tensor
      def forward(self: __torch__.a.B, ...
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

_SETSTATE = re.compile(
    r"(?m)^  def __setstate__\((\w+): .*,\n    (\w+): .*:\n((?:    .*\n)*?)    return None$"
)


@dataclass(frozen=True, slots=True)
class ModuleClass:
    """What a module's class says of its attributes."""

    parameters: tuple[str, ...]
    buffers: tuple[str, ...]
    #: Whether a `__setstate__` makes the attributes from what is pickled.
    has_setstate: bool
    #: If that only assigns the items of a tuple, each attribute's index in the tuple.
    slots: Mapping[str, int] | None


def classes_in(code: str) -> dict[str, ModuleClass | None]:
    """Return the classes of one file by name. Those that are not modules are None."""
    found: dict[str, ModuleClass | None] = {}
    for block in re.split(r"(?m)^(?=class |def )", code):
        if heading := re.match(r"class ([^(:\n]+)(\(Module\):)?", block):
            found[heading[1]] = _module_class(block) if heading[2] else None
    return found


def _module_class(block: str) -> ModuleClass:
    def listed(what: str) -> tuple[str, ...]:
        line = re.search(rf"(?m)^  __{what}__ = \[(.*)\]$", block)
        return tuple(name[1:] for name in line[1].split('", ')[:-1]) if line else ()

    setstate = block.find("\n  def __setstate__(")
    slots = _slots(_SETSTATE.match(block, setstate + 1)) if setstate >= 0 else None
    # A state_dict leaves out an optional buffer, even if it has a value.
    optional = set(re.findall(r"(?m)^  (\w+) : Optional\[", block))
    buffers = tuple(name for name in listed("buffers") if name not in optional)
    return ModuleClass(listed("parameters"), buffers, setstate >= 0, slots)


def _slots(method: re.Match[str] | None) -> dict[str, int] | None:
    if method is None:
        return None
    slots = {}
    for line in method[3].splitlines():
        found = re.fullmatch(r"    (\w+)\.(\w+) = \((\w+)\)\[(\d{1,6})\]", line)
        if not found or (found[1], found[3]) != (method[1], method[2]):
            return None
        slots[found[2]] = int(found[4])
    return slots

"""Read a TorchScript archive, which has these members in one folder.

data.pkl, data/            The module, with all its attributes, and their storages.
constants.pkl, constants/  The tensors that the code calls CONSTANTS.c0 and so on.
code/                      The classes, which say what is a parameter and what a buffer.
extra/                     The `_extra_files` of torch.jit.save, which become the metadata.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from tensorkeep.formats.pytorch.allow_list import AllowList
from tensorkeep.formats.pytorch.layouts import Contents, TorchArchive
from tensorkeep.formats.pytorch.pickles import DICT, Budget, Record, is_dict, python_2_string
from tensorkeep.formats.pytorch.reader import open_pickled
from tensorkeep.formats.reader import Reader, damage
from tensorkeep.formats.singlefile.sources import PinnedFile
from tensorkeep.formats.singlefile.zips import Archive, Member
from tensorkeep.formats.torchscript.classes import ModuleClass, classes_in
from tensorkeep.text import quoted
from tensorkeep.tree import flatten_values

#: The program, also as the lite interpreter has it, and the example with which it was traced.
_PROGRAM = re.compile(
    r"code/.*|constants(\.pkl|/\d+\.storage)|(bytecode|traced_inputs)(\.pkl|/.*)|\w*debug\w*\.pkl"
)
#: Calls that only tag their first argument with a type.
_TAGS = re.compile(r"torch\.jit\._pickle\.(restore_type_tag|build_\w+list)")
#: For all the extra files together. Every copy of the checkpoint carries them in its index.
_MAX_EXTRA_BYTES = 8 << 20


def open_file(file: PinnedFile) -> Reader:
    return open_pickled("torchscript", file, _read)


def _read(file: PinnedFile, budget: Budget) -> Contents:
    zipped = Archive.open(file)
    archive = TorchArchive(zipped, budget)
    members = {name.removeprefix(archive.folder): each for name, each in zipped.members.items()}
    allowed = _ScriptAllowList(budget, members)
    root = archive.unpickle("data", allowed)
    constants = archive.unpickle("constants", allowed)
    if not allowed.is_module(root) or type(constants) is not tuple:
        raise ValueError("it does not hold a module and a tuple of constants")
    root.state.pairs += [(f"CONSTANTS.c{at}", value) for at, value in enumerate(constants)]
    known = {each.name for name, each in members.items() if _PROGRAM.fullmatch(name)}
    extras, room = {}, _MAX_EXTRA_BYTES
    for name, member in members.items():
        if name.startswith("extra/") and member.size <= room:
            extras[name.removeprefix("extra/")] = python_2_string(member.read())
            known.add(member.name)
            room -= member.size
    contents = archive.contents(root, allowed, known)
    metadata = flatten_values(extras, where="metadata") if extras else None
    return replace(contents, metadata=metadata, notices=[*contents.notices, *allowed.notices()])


class _ScriptAllowList(AllowList):
    """Gives each scripted module the attributes of a torch.nn.Module, so that it gets its keys."""

    def __init__(self, budget: Budget, members: dict[str, Member]) -> None:
        super().__init__(budget)
        self._members = members
        self._files: dict[str, dict[str, ModuleClass | None]] = {}
        self._modules: set[Record] = set()
        self._computed: dict[str, None] = {}

    def is_module(self, node: Any) -> bool:
        return isinstance(node, Record) and node in self._modules

    def notices(self) -> list[str]:
        notice = (
            f"{self._budget.path!r}: the parameters and buffers of {quoted(self._computed)} are "
            "computed by its __setstate__, which is not run. What that would be given is under "
            "the module's 'state'."
        )
        return [notice] if self._computed else []

    def call(self, name: str, args: tuple[Any, ...]) -> Any:
        return args[0] if _TAGS.fullmatch(name) else super().call(name, args)

    def built(self, record: Record) -> None:
        if (kind := self._class(record.name)) is None:
            return
        pairs = self._attributes(record, kind)
        self._budget.spend(len(pairs) + len(kind.parameters) + len(kind.buffers))
        values = {name: value for name, value in pairs if type(name) is str}
        parts = {
            "_parameters": [(n, values.pop(n)) for n in kind.parameters if n in values],
            "_buffers": [(n, values.pop(n)) for n in kind.buffers if n in values],
            "_modules": [(n, values.pop(n)) for n in list(values) if self.is_module(values[n])],
        }
        own = [(part, Record(DICT, pairs=found)) for part, found in parts.items()]
        record.state = Record(DICT, pairs=[*values.items(), *own])
        self._modules.add(record)

    def _attributes(self, record: Record, kind: ModuleClass) -> list[tuple[Any, Any]]:
        state = record.state
        if not kind.has_setstate:
            if not is_dict(state):
                raise ValueError("a module's state is not a dict")
            return state.pairs  # type: ignore[no-any-return]
        if kind.slots is not None and type(state) is tuple:
            unused = sorted(set(range(len(state))) - set(kind.slots.values()))
            self._budget.spend(len(state))
            named = [(name, state[at]) for name, at in kind.slots.items()]
            return [*named, *((f"state/{at}", state[at]) for at in unused)]
        if kind.parameters or kind.buffers:
            self._computed[record.name] = None
        return [("state", state)]

    def _class(self, name: str) -> ModuleClass | None:
        """Return the class called `name`, if it is a module's."""
        if not name.startswith("__torch__.") or name.startswith("__torch__.torch.classes."):
            return None  # Those are written in C++, such as packed quantized weights.
        module, _, own = name.rpartition(".")
        if module not in self._files:
            self._files[module] = {}
            if member := self._members.get(f"code/{module.replace('.', '/')}.py"):
                self._budget.count(member.size)
                self._files[module] = classes_in(member.read().decode(errors="replace"))
        if own not in self._files[module]:
            raise damage(self._budget.path, f"the code of its class {name!r} is missing")
        return self._files[module][own]

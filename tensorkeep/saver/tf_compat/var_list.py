"""Turn a `var_list` into named tensors, and write those as TensorFlow's savers do."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tensorkeep.errors import InvalidArgumentError, InvalidTypeError
from tensorkeep.formats import Index
from tensorkeep.formats.memory import MemoryReader
from tensorkeep.regions import Region, find_overlap
from tensorkeep.runtime import PartitionedVariable, Variable
from tensorkeep.runtime.partitioned import saveable_of
from tensorkeep.saveable import Saveable
from tensorkeep.saver.distributed.tasks import TASKS
from tensorkeep.saver.engine.strategy import Strategy
from tensorkeep.saver.engine.write import Target, write
from tensorkeep.text import quoted

_Entry = Variable | Iterable[Variable]
VarList = Mapping[str, _Entry] | Iterable[_Entry]
#: Each name with its variable, or with parts of one partitioned variable.
Named = dict[str, list[Variable]]


def parts_of(entry: object) -> list[Variable]:
    """Return a variable alone, or the parts of a partitioned variable or in a list."""
    found: list[Any] = (
        [*entry] if isinstance(entry, PartitionedVariable | list | tuple) else [entry]
    )
    if not found or not all(isinstance(each, Variable) for each in found):
        raise InvalidTypeError(f"var_list holds {entry!r:.60}, which is not a Variable.")
    return found


def whole_of(variable: Variable) -> Variable | PartitionedVariable:
    return variable._part_of[0] if variable._part_of else variable


def by_name(var_list: VarList) -> Named:
    """Return the variables of a list under their own names, or of a dict under its keys."""
    named: Named = defaultdict(list)
    if isinstance(var_list, Mapping):
        if not all(isinstance(name, str) for name in var_list):
            raise InvalidTypeError("The keys of var_list must be text.")
        named.update((name, parts_of(entry)) for name, entry in var_list.items())
    elif isinstance(var_list, Iterable):
        for each in {id(part): part for entry in var_list for part in parts_of(entry)}.values():
            named[whole_of(each).name.removesuffix(":0")].append(each)
        # A set has no order of its own, and the stored order should not depend on chance.
        named = dict(sorted(named.items()))
    else:
        raise InvalidTypeError(f"var_list must be a list or a dict, not {var_list!r:.60}.")
    uses = Counter(id(each) for found in named.values() for each in found)
    if repeated := [name for name, found in named.items() if any(uses[id(v)] > 1 for v in found)]:
        raise InvalidArgumentError(
            f"{quoted(repeated)} give one variable several keys. Keep one key for each.",
            keys=repeated,
        )
    if shared := [name for name, found in named.items() if not _are_parts(found)]:
        raise InvalidArgumentError(
            f"{quoted(shared)} each name several variables. Rename them, or pass "
            "var_list={key: variable}.",
            keys=shared,
        )
    return dict(named)


def _are_parts(variables: list[Variable]) -> bool:
    if len(variables) == 1:
        return True
    found = list(map(saveable_of, variables))
    regions = [region for each in found for region in each.pieces]
    alike = len({each.info for each in found}) == 1 and all(region.size for region in regions)
    return alike and not find_overlap(regions)


def joined(parts: Sequence[Variable]) -> Saveable:
    """Return the parts of one name as one tensor."""
    found = list(map(saveable_of, parts))
    return replace(found[0], pieces={at: p for each in found for at, p in each.pieces.items()})


def write_variables(
    saveables: Mapping[str, Saveable], target: Target, strategy: Strategy, *, sharded: bool = False
) -> None:
    """Store each partition as a slice. With `sharded`, each device gets a data file of its own.

    If some variables live in tasks, each process gets a data file instead.
    """
    pieces = {
        key: list(each.pieces)
        for key, each in saveables.items()
        if Region.whole(each.info.shape) not in each.pieces
    }
    places = {(k, at): p.device for k, each in saveables.items() for at, p in each.pieces.items()}
    devices = sorted(set(places.values()) - {""}) if sharded or strategy.per_device else []
    shards = {place: devices.index(device) for place, device in places.items() if device in devices}
    options = replace(target.options, pieces=pieces, shards=shards)
    reader = MemoryReader.lending(Index({k: each.info for k, each in saveables.items()}), saveables)
    write(reader, replace(target, options=options, is_alone=False), strategy, TASKS)

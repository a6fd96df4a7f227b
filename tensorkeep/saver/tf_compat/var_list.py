"""The forms of a `var_list`, brought to one: each name with the parts of its tensor."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

from tensorkeep.errors import InvalidArgumentError, InvalidTypeError
from tensorkeep.regions import find_overlap
from tensorkeep.runtime import PartitionedVariable, Variable
from tensorkeep.runtime.variable import VariableSaveable
from tensorkeep.text import quoted

_Entry = Variable | Iterable[Variable]
VarList = Mapping[str, _Entry] | Iterable[_Entry]
Named = dict[str, list[VariableSaveable]]


def saveables_of(entry: object) -> list[VariableSaveable]:
    """Return a variable's saveable, or those of a partitioned variable or a list of parts."""
    variables = list(entry) if isinstance(entry, PartitionedVariable | list | tuple) else [entry]
    found = [VariableSaveable(each) for each in variables if isinstance(each, Variable)]
    if not found or len(found) != len(variables):
        raise InvalidTypeError(f"var_list holds {entry!r:.60}, which is not a Variable.")
    return found


def by_name(var_list: VarList) -> Named:
    named: Named = defaultdict(list)
    if isinstance(var_list, Mapping):
        if not all(isinstance(name, str) for name in var_list):
            raise InvalidTypeError("The keys of var_list must be text.")
        named.update((name, saveables_of(entry)) for name, entry in var_list.items())
    elif isinstance(var_list, Iterable):
        # A set has no order of its own, and the stored order should not depend on chance.
        unique = {id(s.variable): s for entry in var_list for s in saveables_of(entry)}
        for each in sorted(unique.values(), key=lambda each: each.name):
            named[each.name].append(each)
    else:
        raise InvalidTypeError(f"var_list must be a list or a dict, not {var_list!r:.60}.")

    uses = Counter(id(each.variable) for found in named.values() for each in found)
    if repeated := [
        n for n, found in named.items() if any(uses[id(s.variable)] > 1 for s in found)
    ]:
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


def _are_parts(found: list[VariableSaveable]) -> bool:
    if len(found) == 1:
        return True
    regions = [each.region for each in found]
    alike = len({each.info for each in found}) == 1 and all(region.size for region in regions)
    return alike and not find_overlap(regions)

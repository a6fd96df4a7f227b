"""Arrange tensors as a tree of scopes, and find the blocks that repeat."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tensorkeep.saver.analysis.describe import TensorReport
from tensorkeep.text import natural_order

_MAX_DEPTH = 40
#: Each part keeps the separator before it, so that a/b and a.b stay apart.
_AT_SLASHES = re.compile(r"(?<=.)(?=/)", re.DOTALL)
_AT_DOTS_TOO = re.compile(r"(?<=.)(?=/)|(?<=[^/.])(?=\.[^/.])", re.DOTALL)
_NUMBERED = re.compile(r"(.*?)([_-]?)(0|[1-9][0-9]{0,8})([^0-9]*)", re.DOTALL)


@dataclass(eq=False, slots=True)
class Scope:
    """A node of the tree: a tensor, a scope of others, or both. Totals include descendants."""

    name: str
    tensor: TensorReport | None = None
    children: list[Scope] = field(default_factory=list)
    count: int = 0
    elements: int = 0
    nbytes: int = 0


def outline(tensors: Iterable[TensorReport]) -> Scope:
    """Build the tree of scopes and return its root. Siblings keep the order of their tensors."""
    tensors = list(tensors)
    if (keys := [tensor.key for tensor in tensors]) == sorted(keys):  # That puts 10 before 2.
        tensors.sort(key=lambda tensor: natural_order(tensor.path))
    root = Scope("")
    known: dict[tuple[Scope, str], Scope] = {}
    for tensor in tensors:
        pattern = _AT_DOTS_TOO if tensor.path == tensor.key else _AT_SLASHES
        *scopes, last = pattern.split(tensor.path, _MAX_DEPTH)
        ancestors = [root]
        for depth, part in enumerate([*scopes, last]):
            found = known.get((ancestors[-1], part))
            if found is None or (depth == len(scopes) and found.tensor is not None):
                found = known[ancestors[-1], part] = Scope(part)
                ancestors[-1].children.append(found)
            ancestors.append(found)
        ancestors[-1].tensor = tensor
        for scope in ancestors:
            scope.count += 1
            scope.elements += tensor.info.size
            scope.nbytes += tensor.own_bytes
    for child in root.children:
        _collapse(child, top=True)
    return root


def _collapse(scope: Scope, *, top: bool = False) -> None:
    """Join a scope to its only child, and drop the separator before its name."""
    while scope.tensor is None and len(scope.children) == 1:
        (only,) = scope.children
        scope.name += only.name
        scope.tensor, scope.children = only.tensor, only.children
    if not top:
        scope.name = scope.name[1:] or scope.name
    for child in scope.children:
        _collapse(child)


def folded(
    scopes: Sequence[Scope], marks: Mapping[str, Hashable] | None = None
) -> list[tuple[str, list[Scope]]]:
    """Group siblings that differ only in a number, and give each group a name such as h{0..11}.

    `marks` has, by key, anything else in which their tensors must agree.
    """
    groups: dict[Hashable, list[Scope]] = defaultdict(list)
    for scope in scopes:
        before, _, _, after = _parts(scope.name)
        groups[before, after, _structure(scope, marks or {})].append(scope)
    leaders = {
        members[0]: members
        for members in groups.values()
        if len(members) > (1 if members[0].children else 2)
    }
    hidden = {scope for members in leaders.values() for scope in members[1:]}
    shown = (leaders.get(scope, [scope]) for scope in scopes if scope not in hidden)
    return [(_group_name(members), members) for members in shown]


def _parts(name: str) -> tuple[str, str, str, str]:
    """Split a name at its last number. Keras files say a layer's name twice, as dense_1/dense_1."""
    first, slash, rest = name.partition("/")
    if slash and f"{rest}/".startswith(f"{first}/"):
        name = rest
    match = _NUMBERED.fullmatch(name)
    return (match[1], match[2], match[3], match[4]) if match else (name, "", "", "")


def _structure(scope: Scope, marks: Mapping[str, Hashable]) -> Hashable:
    """Return a value that is equal for scopes with the same contents, whatever their own names."""
    tensor = scope.tensor
    own = tensor and (tensor.info, tensor.role, tensor.tied_to, marks.get(tensor.key))
    return own, frozenset((child.name, _structure(child, marks)) for child in scope.children)


def _group_name(members: Sequence[Scope]) -> str:
    if len(members) == 1:
        return members[0].name
    parts = [_parts(scope.name) for scope in members]
    before, after = parts[0][0], parts[0][3]
    names = []
    for separator in sorted({each[1] for each in parts}):
        numbers = sorted(int(each[2]) for each in parts if each[1] == separator and each[2])
        spans = []
        for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
            first, *others = (number for _, number in run)
            spans.append(f"{first}..{others[-1]}" if others else str(first))
        if spans:
            listed = spans[0] if len(numbers) == 1 else f"{{{','.join(spans)}}}"
            names.append(f"{before}{separator}{listed}{after}")
    return ", ".join([*(each[0] for each in parts if not each[2]), *names])

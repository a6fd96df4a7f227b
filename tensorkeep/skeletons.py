"""Look into the skeleton of a tree and edit it, without building the tree."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any

from tensorkeep.records.kinds import Fields
from tensorkeep.tree import (
    MAPPINGS,
    MAX_DEPTH,
    SEQUENCES,
    TENSOR_TAGS,
    Path,
    Skeleton,
    is_atom_node,
    key_of,
    only_tensors,
    unflatten,
    value_node,
)

_NAMED_RECORDS = ("namespace", "dataclass", "defaultdict")


def _skeleton_leaves(skeleton: Skeleton, keys: list[str]) -> Iterator[tuple[Path, str, Skeleton]]:
    """Give the path, the tag and the node of each leaf. Plain tensors may only join `keys`."""
    pending: list[tuple[Skeleton, Path]] = [(skeleton, ())]
    for node, path in pending:
        ((tag, body),) = node.items() if isinstance(node, dict) else (("", node),)
        if len(path) > MAX_DEPTH:
            raise ValueError("its tree is nested too deep")
        if tag in SEQUENCES:
            pending.extend((child, (*path, i)) for i, child in enumerate(body))
        elif tag in MAPPINGS and len(path) < MAX_DEPTH and (found := only_tensors(body)):
            keys += found.values()
        elif tag in MAPPINGS or (tag == "named_tuple" and not is_atom_node(node)):
            items = body["items"] if tag == "named_tuple" else body
            pending.extend((child, (*path, unflatten(name, {}))) for name, child in items)
        else:
            yield path, tag, node


def other_leaves(skeleton: Skeleton) -> dict[str, Skeleton]:
    """Return the leaves that are not tensors, which only a tree can hold, by key."""
    found = (
        (path, node) for path, tag, node in _skeleton_leaves(skeleton, []) if tag not in TENSOR_TAGS
    )
    return {key_of(path): node for path, node in found}


def parts(node: Skeleton) -> dict[Any, Skeleton] | None:
    """Return the children of a skeleton's node by name, or None if it is a leaf."""
    ((tag, body),) = node.items() if isinstance(node, dict) else (("", node),)
    if tag in SEQUENCES:
        return dict(enumerate(body))
    if tag in MAPPINGS or (tag == "named_tuple" and not is_atom_node(node)):
        items = body["items"] if tag == "named_tuple" else body
        return {name if type(name) is str else unflatten(name, {}): x for name, x in items}
    return None


def with_parts(node: Skeleton, new: Mapping[Any, Skeleton]) -> Skeleton:
    """Return a node of the same kind with other children."""
    ((tag, body),) = node.items()
    if tag in SEQUENCES:
        return {tag: list(new.values())}
    items = [[value_node(name), child] for name, child in new.items()]
    return {tag: {**body, "items": items} if tag == "named_tuple" else items}


def is_mapping(node: Skeleton) -> bool:
    """Tell whether a container's children keep their keys when others come or go."""
    return (
        not MAPPINGS.keys().isdisjoint(node)
        or node.get("named_tuple", {}).get("kind") in _NAMED_RECORDS
    )


def _key_in(node: Skeleton) -> str | None:
    """Return the key of a node that is a tensor."""
    ((tag, body),) = node.items() if isinstance(node, dict) else (("", node),)
    return (body[0] if tag == "strings" else body) if tag in TENSOR_TAGS else None


def tensor_keys(skeleton: Skeleton) -> list[str]:
    keys: list[str] = []
    others = [_key_in(node) for _, _, node in _skeleton_leaves(skeleton, keys)]
    return keys + [key for key in others if key is not None]


def array_keys(node: Skeleton) -> Iterator[str]:
    """Give the keys of the tensors that load as arrays: no scalars, and no generator's state."""
    if (found := parts(node)) is None:
        yield from [node["tensor"]] if isinstance(node, dict) and "tensor" in node else ()
    elif getattr(Fields.kind_in(node.get("named_tuple", {})), "form", None) != "state":
        for child in found.values():
            yield from array_keys(child)


def rekeyed(node: Skeleton, keys: Mapping[str, str]) -> Skeleton:
    """Return a skeleton whose tensors have other keys."""
    if (found := parts(node)) is not None:
        return with_parts(node, {name: rekeyed(child, keys) for name, child in found.items()})
    if (key := _key_in(node)) is None:
        return node
    ((tag, body),) = node.items()
    return {tag: [keys[key], body[1]] if tag == "strings" else keys[key]}


def edited(
    skeleton: Skeleton, keys: Container[str], others: Mapping[str, Skeleton]
) -> tuple[Skeleton, ...]:
    """Return the skeleton with only the tensors `keys`, and with `others` as its other leaves.

    The result is empty if nothing is left, or if a sequence would lose some items but not all,
    which would move the rest to other keys.
    """

    def visit(node: Skeleton, path: Path) -> list[Skeleton]:
        if (key := _key_in(node)) is not None:
            return [node] if key in keys else []
        if (before := parts(node)) is None:
            return [others[key]] if (key := key_of(path)) in others else []
        after = {name: x for name, child in before.items() for x in visit(child, (*path, name))}
        if before and not after:
            return []
        if len(after) != len(before) and not is_mapping(node):
            raise IndexError
        return [with_parts(node, after)]

    try:
        return tuple(visit(skeleton, ()))
    except IndexError:
        return ()


def regrown(skeleton: Skeleton, leaves: Mapping[str, Skeleton]) -> Skeleton:
    """Return a tree of `leaves`, by key, with as many of the skeleton's containers as still fit.

    A key that is new to it is a path, whose steps are joined by slashes.
    """
    old: dict[str, Path] = {}
    pending: list[tuple[Skeleton, Path]] = [(skeleton, ())]
    for node, path in pending:
        old[key_of(path)] = path
        pending += [(child, (*path, name)) for name, child in (parts(node) or {}).items()]

    def path_of(key: str) -> Path:
        scope, slash, name = key.rpartition("/")
        return old.get(key) or ((*path_of(scope), name) if slash else (key,))

    def grow(node: Skeleton, found: list[tuple[Path, Skeleton]]) -> Skeleton:
        before, groups = parts(node), dict[Any, list[tuple[Path, Skeleton]]]()
        for path, leaf in found:
            if not path:
                if len(found) > 1:
                    raise IndexError
                return leaf
            groups.setdefault(path[0], []).append((path[1:], leaf))
        # Empty containers stay with their neighbours, and do not join a subtree that has moved up.
        stayed = before if before and groups.keys() & before else {}
        empty = {name: child for name, child in stayed.items() if parts(child) == {}}
        after = empty | {name: grow((before or {}).get(name), x) for name, x in groups.items()}
        if before is not None and after.keys() == before.keys():
            return with_parts(node, {name: after[name] for name in before})
        return with_parts(node if before and is_mapping(node) else {"dict": []}, after)

    if any(key.count("/") >= MAX_DEPTH - 1 for key in leaves):
        return flat_dict((), leaves)
    try:
        return grow(skeleton, [(path_of(key), leaf) for key, leaf in leaves.items()])
    except IndexError:  # One key is another's scope.
        return flat_dict((), leaves)


def without(node: Skeleton, keys: Container[str | None]) -> Skeleton:
    """Return a skeleton whose mappings have lost these tensors. Other containers stay whole."""
    if (found := parts(node)) is None:
        return node
    gone = {name for name, child in found.items() if _key_in(child) in keys and is_mapping(node)}
    return with_parts(node, {n: without(x, keys) for n, x in found.items() if n not in gone})


def flat_dict(keys: Iterable[str], others: Mapping[str, Skeleton]) -> Skeleton:
    """Return the skeleton of one dict that holds the tensors `keys` and the leaves `others`."""
    return {"dict": [*([key, {"tensor": key}] for key in keys), *map(list, others.items())]}


def check_skeleton(skeleton: Skeleton, keys: Container[str]) -> None:
    """Raise if a skeleton from a file is malformed, or needs a tensor that is not in `keys`."""
    needed: list[str] = []
    for _, tag, node in _skeleton_leaves(skeleton, needed):
        if tag in TENSOR_TAGS:
            needed.append(node[tag][0] if tag == "strings" else node[tag])
        else:
            unflatten(node, {})
    if absent := [key for key in needed if key not in keys]:
        raise ValueError(f"its tree needs {absent[0]!r}, which is not among its tensors")

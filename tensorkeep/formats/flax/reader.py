"""Read a Flax msgpack file: give its arrays their keys, and read each where it lies."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorkeep import tree
from tensorkeep.errors import InvalidArgumentError, UnsupportedFormatError
from tensorkeep.formats import Index, Origin, Reader
from tensorkeep.formats.flax.decoder import ORBAX_PLACEHOLDERS, PackedArray, decode
from tensorkeep.formats.limits import MAX_TENSORS, check_limit
from tensorkeep.formats.singlefile.sources import PinnedFile
from tensorkeep.formats.singlefile.spans import SpanReader
from tensorkeep.text import quoted


def open_file(format: str, file: PinnedFile) -> Reader:
    """Read the tree of one file, and none of its arrays."""
    root = decode(file)
    if any(type(x) is str and x.startswith(ORBAX_PLACEHOLDERS) for x in tree.leaves(root)):
        raise UnsupportedFormatError(
            "this is only the tree of an Orbax checkpoint, whose arrays are in other files. Put "
            "it back in their folder under the name `checkpoint`, and pass that folder."
        ).at(file.path)
    skeleton, keys, arrays = flatten_packed(file.path, root)
    tensors = {key: arrays[key].info for key in keys}
    index = Index(tensors, (skeleton,), None, Origin(format=format, framework="jax"))
    reader = SpanReader(format, file.path, index, {key: arrays[key].span for key in keys})
    reader.checksummed = False
    return reader


def flatten_packed(
    path: str, root: Any
) -> tuple[tree.Skeleton, list[str], Mapping[str, PackedArray]]:
    """Return a tree's skeleton, the keys of all its tensors, and the `PackedArray`s among them."""
    arrays = {}

    def stand_in(node: Any, steps: tree.Path) -> Any:
        if isinstance(node, PackedArray):
            arrays[tree.key_of(steps)] = node
            return np.int8(0) if node.is_scalar else np.empty(0)
        if not tree.is_container(node):
            return node
        return tree.rebuild(node, [stand_in(x, (*steps, n)) for n, x in tree.children(node)])

    try:
        skeleton, leaves = tree.flatten(stand_in(root, ()), where=path)
    except InvalidArgumentError as error:
        raise UnsupportedFormatError(
            f"{quoted(error.keys)} cannot be given a key or a type of its own. Restore it with "
            "the program that wrote it, and save it again with other names or types."
        ).at(path, error.keys) from error
    check_limit(path, "tensors", len(leaves), MAX_TENSORS)
    return skeleton, list(leaves), arrays

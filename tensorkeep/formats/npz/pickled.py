"""Read the arrays of objects in an npz archive, which are pickles, without running them."""

from __future__ import annotations

import io
from collections.abc import Mapping
from dataclasses import replace

from tensorkeep.errors import CorruptCheckpointError
from tensorkeep.formats.index import Index
from tensorkeep.formats.limits import MAX_HEADER_BYTES
from tensorkeep.formats.pytorch.allow_list import AllowList
from tensorkeep.formats.pytorch.arrays import ARRAY
from tensorkeep.formats.pytorch.pickles import DICT, MALFORMED, Budget, InertUnpickler, Record
from tensorkeep.formats.pytorch.trees import TreeBuilder
from tensorkeep.formats.singlefile.sources import PinnedFile, blaming
from tensorkeep.formats.singlefile.spans import Span
from tensorkeep.formats.singlefile.zips import Member
from tensorkeep.tensors import TensorInfo
from tensorkeep.tree import flat_dict


def with_pickled(
    file: PinnedFile, plain: Index, members: Mapping[str, tuple[Member, int]]
) -> tuple[Index, dict[str, Span], list[str]]:
    """Add the pickles, each at an offset of a member, to the index of the other arrays.

    Returns the index, where the arrays inside the pickles lie, and notices of what was left out.
    """
    items, tensors = flat_dict(plain.tensors, {})["dict"], dict(plain.tensors)
    spans, notices = {}, []
    budget = Budget(file.path, file.size)
    for key, (member, offset) in members.items():
        allowed = AllowList(budget)
        try:
            if member.size > MAX_HEADER_BYTES - budget.pickle_bytes:
                raise ValueError("it is too long")
            with blaming(key):
                data = member.read()[offset:]
            root = InertUnpickler(io.BytesIO(data), len(data), budget).load(
                allowed.call, allowed.built
            )
            builder = TreeBuilder(budget, tensors)
            skeleton, views = builder.build(Record(DICT, pairs=[(key, root)]))
        except CorruptCheckpointError:
            raise
        except MALFORMED as error:
            notices += [f"{file.path!r}: the pickled member {key!r} was not read ({error!s:.200})."]
            items.append([key, f"<{ARRAY}, not loaded>"])
            continue
        items += skeleton["dict"]
        notices += builder.notices(allowed.tensors)
        for name, view in views.items():
            tensors[name], spans[name] = TensorInfo(view.dtype, view.shape), view.span()
    return replace(plain, tensors=tensors, tree=({"dict": items},)), spans, notices

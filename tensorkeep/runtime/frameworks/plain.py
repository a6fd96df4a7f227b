"""List the tensors of a tree that holds only plain memory on the host, without describing each.

That is containers of NumPy arrays, torch tensors, numbers and text, and torch modules with no load
code of their own. The adapters give the same keys for it, at ten times the cost for each tensor.
"""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorkeep import tree
from tensorkeep.runtime.frameworks import keras_keys, numpy, torch, torch_modules
from tensorkeep.saveable import Piece
from tensorkeep.tensors import TensorInfo


@dataclass
class PlainTree:
    """The leaves of a tree by key. Each tensor is contiguous, and begins at its address."""

    tensors: dict[str, TensorInfo] = field(default_factory=dict)
    pieces: list[Piece] = field(default_factory=list)
    addresses: list[int] = field(default_factory=list)
    #: The keys of the tensors that are torch's.
    order: list[str] = field(default_factory=list)
    #: The numbers and the text, each as its dict and its name there.
    values: dict[str, tuple[dict[Any, Any], Any]] = field(default_factory=dict)

    @staticmethod
    def of(root: object) -> PlainTree | None:
        """Return None for a tree that has anything else, or in which two leaves have one key."""
        found = PlainTree()
        is_plain = found._add(root, "", 0) and len(found.tensors) == len(found.pieces)
        return found if is_plain and found.tensors.keys().isdisjoint(found.values) else None

    def _add(self, node: Any, prefix: str, depth: int) -> bool:
        if torch.is_module(node) and not keras_keys.is_version_3(node):
            node, holds_values = torch_modules.plain_state(node), False
        else:
            holds_values = isinstance(node, dict)
        if type(node) not in (dict, OrderedDict, list, tuple) or depth + 1 >= tree.MAX_DEPTH:
            return False
        for name, child in tree.children(node):
            if type(name) is not str and type(name) is not int:
                return False
            key = f"{prefix}{name}"
            if type(child) is np.ndarray:
                info, flags = numpy.plain_info(child.dtype, child.shape), child.flags
                if info is None or not (flags.c_contiguous and flags.writeable):
                    return False
                self.pieces.append(numpy.ArrayPiece(child, child))
                self.addresses.append(child.ctypes.data)
            elif found := torch.host_memory(child):
                if not child.is_contiguous():
                    return False
                info = found[0]
                self.pieces.append(torch.ContiguousPiece(child, *found))
                self.addresses.append(found[1])
                self.order.append(key)
            elif type(child) in (bool, int, float, str) and holds_values and key not in self.values:
                self.values[key] = node, name
                continue
            elif self._add(child, f"{key}/", depth + 1):
                continue
            else:
                return False
            self.tensors[key] = info
        return bool(node)

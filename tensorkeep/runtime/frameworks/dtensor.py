"""torch's DTensors, of which each process holds one region. Nothing here communicates."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from tensorkeep.regions import Region
from tensorkeep.runtime.frameworks import arrays


def is_dtensor(value: object) -> bool:
    return arrays.is_instance(value, "torch.distributed.tensor", "DTensor")


def local(tensor: Any) -> Any:
    """Return the plain tensor that holds this process's region."""
    found = tensor._local_tensor  # `to_local` gives the same without gradients, far more slowly.
    return found.wait() if hasattr(found, "wait") else found


_REGIONS: weakref.WeakKeyDictionary[Any, dict[object, Region]] = weakref.WeakKeyDictionary()
_RANKS: weakref.WeakKeyDictionary[Any, frozenset[int]] = weakref.WeakKeyDictionary()


def ranks_of(mesh: Any) -> frozenset[int]:
    if mesh not in _RANKS:
        _RANKS[mesh] = frozenset(mesh.mesh.flatten().tolist())
    return _RANKS[mesh]


def region_of(tensor: Any) -> Region:
    mesh, shape = tensor.device_mesh, tuple(local(tensor).shape)
    if (place := mesh.get_coordinate()) is None:
        raise ValueError("this process is not in its mesh. Leave it out of this process's tree")
    # A model has few layouts, and many tensors of each.
    known = _REGIONS.setdefault(mesh, {})
    if (layout := (tensor.shape, tensor.placements, shape, tuple(place))) not in known:
        known[layout] = _region(tensor, place, shape)
    return known[layout]


def _region(tensor: Any, place: Any, shape: tuple[int, ...]) -> Region:
    module, mesh = sys.modules["torch.distributed.tensor"], tensor.device_mesh
    if any(each.is_partial() for each in tensor.placements):
        raise ValueError("it is a partial result that is yet to be reduced. Redistribute it first")
    start, sides = [], []
    for axis, length in enumerate(tensor.shape):
        cuts = {
            number: each
            for number, each in enumerate(tensor.placements)
            if not each.is_replicate() and each.dim % tensor.ndim == axis
        }
        held = range(length)
        if all(type(each) is module.Shard for each in cuts.values()):
            for number in cuts:  # As torch.chunk cuts.
                step = -(-len(held) // mesh.size(number))
                held = held[place[number] * step : (place[number] + 1) * step]
        else:
            held = _held(tensor, place, axis, cuts)
        start.append(min(held.start, length))
        sides.append(len(held))
    if tuple(sides) != shape:
        raise ValueError(
            f"its shard here has shape {shape}, and its placements imply {tuple(sides)}. Give "
            "DTensor.from_local the whole shape and stride, and cut as torch.chunk does"
        )
    return Region(tuple(start), shape)


def _held(tensor: Any, place: Any, axis: int, cuts: dict[int, Any]) -> range:
    """Return the indices of an axis that this process holds, by letting torch shard them."""
    shape = [side if each == axis else 1 for each, side in enumerate(tensor.shape)]
    cut = sys.modules["torch"].arange(shape[axis], device="cpu").reshape(shape)
    # `distribute_tensor` would use the mesh's device and, in torch 2.6 and before, communicate.
    for number, each in cuts.items():
        try:
            parts, _ = each._split_tensor(cut, tensor.device_mesh.size(number), with_padding=False)
        except AssertionError as error:
            raise ValueError("this torch cannot tell its uneven shards. Upgrade torch") from error
        cut = parts[place[number]]
    indices = cut.flatten().tolist()
    held = range(indices[0], indices[-1] + 1) if indices else range(0)
    if indices != list(held):
        raise ValueError("its shard here is not one block. Redistribute it with Shard first")
    return held


def around(shard: Any, like: Any) -> Any:
    """Return a DTensor that is laid out as `like`, and has `shard`, wherever that lies."""
    kind, mesh = sys.modules["torch.distributed.tensor"].DTensor, like.device_mesh
    stride = sys.modules["torch"].empty(like.shape, device="meta").stride()
    # `from_local` moves any shard but a meta one to the mesh's device, even if it is offloaded.
    described = kind.from_local(
        shard.to("meta"), mesh, like.placements, run_check=False, shape=like.shape, stride=stride
    )
    return kind(shard, described._spec, requires_grad=False)

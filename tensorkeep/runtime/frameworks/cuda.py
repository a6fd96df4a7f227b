"""Order torch's copies on CUDA streams, and pass those to and from the host through pinned memory.

The current stream belongs to a thread, so a copy on one of our threads would not wait for the
caller's work. The caller's thread therefore calls `wait` before other threads read a tensor. A
`copy` to or from the host blocks, so it is complete on whichever stream it ran.
"""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any

from tensorkeep.regions import Region


def wait(tensor: Any) -> None:
    """Finish the work that this thread has queued on a tensor's device, if that is a CUDA one."""
    if tensor.is_cuda:
        sys.modules["torch"].cuda.current_stream(tensor.device).synchronize()


def is_subclass(tensor: Any) -> bool:
    """Tell whether a tensor has operations of its own, and so need not be plain memory."""
    return type(tensor).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def copy(target: Any, source: Any) -> Any:
    """Do `target.copy_(source)`, in slabs through a pinned buffer if just one is on CUDA."""
    if target.is_cuda == source.is_cuda or (buffer := _pinned_buffer(target, source)) is None:
        return target.copy_(source)
    for slab in _slabs(source):
        staged = buffer[: slab.size].view(slab.shape)
        part: Any = slab.view(target)
        part.copy_(staged.copy_(slab.view(source)))
    return target


def _slabs(tensor: Any) -> list[Region]:
    return Region.whole(tuple(tensor.shape)).slabs(tensor.element_size())


def _pinned_buffer(target: Any, source: Any) -> Any:
    """Return room for the first and largest slab, or None if the copy has to do without.

    torch's allocator keeps pinned memory that is freed, so the next copy gets the same again.
    """
    if target.shape != source.shape or is_subclass(target) or is_subclass(source):
        return None
    with suppress(RuntimeError):  # The system may limit how much can be pinned.
        size = _slabs(source)[0].size
        return sys.modules["torch"].empty(size, dtype=source.dtype, device="cpu", pin_memory=True)
    return None


def moved(tensor: Any, device: Any) -> Any:
    """Return `tensor.to(device)` for a tensor without gradients, by way of `copy`."""
    torch = sys.modules["torch"]
    if tensor.is_cuda == (torch.device(device).type == "cuda") or is_subclass(tensor):
        return tensor.to(device)
    return copy(torch.empty(tensor.shape, dtype=tensor.dtype, device=device), tensor)

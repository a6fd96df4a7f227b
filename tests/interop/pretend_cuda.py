"""A pretended CUDA device for real torch, with CUDA's rules for streams.

Its tensors are host memory that says it is on "cuda:0". Each thread has a current stream of its
own. Work within the device is only queued there, and runs when that very stream is synchronised,
as it is by a copy to or from the host.
"""

import threading

import torch

DEVICE = torch.device("cuda", 0)
_local = threading.local()
#: The direction and the size of each copy to or from the host, and whether that side was pinned.
transfers = []


class Stream:
    def __init__(self):
        self.queued = []

    def synchronize(self):
        while self.queued:
            self.queued.pop(0)()


def current_stream(device=DEVICE):
    assert device == DEVICE
    return vars(_local).setdefault("stream", Stream())


def memory_of(tensor):
    """Return what is in a tensor's memory now, without waiting for any stream."""
    return tensor.as_subclass(torch.Tensor).detach()


class Pinned(torch.Tensor):
    def copy_(self, source):
        assert source.is_cuda or not isinstance(source, Pinned)
        return _copy(self, source)


class OnDevice(torch.Tensor):
    device, is_cuda, is_cpu = DEVICE, True, False

    def copy_(self, source):
        return _copy(self, source)

    def cpu(self):
        return _copy(torch.empty(self.shape, dtype=self.dtype), self)

    def __deepcopy__(self, memo):
        return on_device(torch.empty(self.shape, dtype=self.dtype)).copy_(self)

    def numpy(self):
        raise TypeError("can't convert cuda:0 device type tensor to numpy")

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is torch.Tensor.copy_:
            return _copy(*args)
        return super().__torch_function__(function, types, args, kwargs)


def _copy(target, source):
    into, values = memory_of(target), memory_of(source)
    current_stream().queued.append(lambda: into.copy_(values))
    if target.is_cuda != source.is_cuda:
        current_stream().synchronize()
        pinned = isinstance(source if target.is_cuda else target, Pinned)
        transfers.append(("in" if target.is_cuda else "out", values.nbytes, pinned))
    elif not target.is_cuda:
        current_stream().queued.pop()()
    return target


def on_device(tensor):
    return tensor.as_subclass(OnDevice)


def install(monkeypatch, *, can_pin=True):
    real_empty = torch.empty

    def empty(*shape, device=None, pin_memory=False, **options):
        if pin_memory and not can_pin:
            raise RuntimeError("CUDA error: out of memory")
        if device is not None and torch.device(device).type == "cuda":
            return on_device(real_empty(*shape, **options))
        made = real_empty(*shape, device=device, **options)
        return made.as_subclass(Pinned) if pin_memory else made

    monkeypatch.setattr(torch, "empty", empty)
    monkeypatch.setattr(torch.cuda, "current_stream", current_stream)
    vars(_local).clear()
    transfers.clear()

"""A backend with two pretended GPUs, for the logic around the hardware."""

from tensorkeep.runtime.devices import backends
from tensorkeep.runtime.devices.memory import MB


class TwoGpus(backends.Backend):
    name = "pretend"

    def __init__(self, monkeypatch, *, in_place=True):
        self.in_place, self.prepared, self.blocks = in_place, {}, []
        monkeypatch.setattr(backends, "gpu_backend", lambda: self)

    def gpus(self):
        return [("gpu0", 8 * MB), ("gpu1", 16 * MB)]

    def prepare(self, unit, *, growth, reserve_bytes, unified):
        self.prepared[unit] = (growth, reserve_bytes // MB, unified)

    def put(self, array, unit):
        return unit, array

    def get(self, held):
        return held[1].copy()

    def fill(self, held, blocks, unit):
        for region, values in blocks:
            self.blocks.append(values.nbytes)
            region.view(held[1])[...] = values
        return held

from tensorkeep.formats import Format


class _StubNPY(Format):
    name = "npy"

    def locate(self, storage, path):
        return []

    def open(self, storage, path):
        raise NotImplementedError


NPY = _StubNPY()

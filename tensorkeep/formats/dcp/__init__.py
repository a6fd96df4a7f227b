from tensorkeep.formats import Format


class _StubDCP(Format):
    name = "torch-dcp"

    def locate(self, storage, path):
        return []

    def open(self, storage, path):
        raise NotImplementedError


DCP = _StubDCP()

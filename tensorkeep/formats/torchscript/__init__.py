from tensorkeep.formats import Format


class _StubTORCHSCRIPT(Format):
    name = "torchscript"

    def locate(self, storage, path):
        return []

    def open(self, storage, path):
        raise NotImplementedError


TORCHSCRIPT = _StubTORCHSCRIPT()

from tensorkeep.formats import Format


class _StubGRAPHDEF(Format):
    name = "tf-graphdef"

    def locate(self, storage, path):
        return []

    def open(self, storage, path):
        raise NotImplementedError


GRAPHDEF = _StubGRAPHDEF()

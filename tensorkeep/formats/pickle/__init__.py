from tensorkeep.formats import Format


class _StubPICKLE(Format):
    name = "pickle"

    def locate(self, storage, path):
        return []

    def open(self, storage, path):
        raise NotImplementedError


PICKLE = _StubPICKLE()

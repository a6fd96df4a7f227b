from tensorkeep.formats import Format


class _StubGGUF(Format):
    name = "gguf"

    def locate(self, storage, path):
        return []

    def open(self, storage, path):
        raise NotImplementedError


GGUF = _StubGGUF()

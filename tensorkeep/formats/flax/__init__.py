from tensorkeep.formats import Format


class _StubFLAX(Format):
    name = "flax-msgpack"

    def locate(self, storage, path):
        return []

    def open(self, storage, path):
        raise NotImplementedError


FLAX = _StubFLAX()

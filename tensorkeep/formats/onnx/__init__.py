from tensorkeep.formats import Format


class _StubONNX(Format):
    name = "onnx"

    def locate(self, storage, path):
        return []

    def open(self, storage, path):
        raise NotImplementedError


ONNX = _StubONNX()

from tensorkeep.formats import Format


class _StubTFLITE(Format):
    name = "tflite"

    def locate(self, storage, path):
        return []

    def open(self, storage, path):
        raise NotImplementedError


TFLITE = _StubTFLITE()

import tracemalloc

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.formats.bundle.table import varint
from tensorkeep.formats.storage.local_files import InputFile
from tests.formats.wire.building import field, onnx_model, onnx_tensor, tf_const
from tests.support import assert_same

MODELS = {
    "content": lambda data: tf_const("w", 1, [len(data) // 4], field(4, data)),
    "float_val": lambda data: tf_const("w", 1, [len(data) // 4], field(5, data)),
    "raw": lambda data: onnx_model(onnx_tensor("w", 1, [len(data) // 4], field(9, data))),
    "int32_data": lambda data: onnx_model(onnx_tensor("w", 3, [len(data)], field(5, data))),
    "int4": lambda data: onnx_model(onnx_tensor("w", 22, [2 * len(data)], field(9, data))),
}


@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
@pytest.mark.slow
def test_a_large_array_stays_in_the_file(tmp_path, build):
    (tmp_path / "small").write_bytes(build(bytes(4)))
    tk.load(tmp_path / "small")  # Its imports would count otherwise.
    (tmp_path / "m").write_bytes(build(bytes(48 << 20)))
    tracemalloc.start()
    try:
        assert not tk.open(tmp_path / "m").read("w", np.s_[-9:]).any()
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


def test_many_small_fields_share_a_read(tmp_path, monkeypatch):
    (tmp_path / "m").write_bytes(b"".join(tf_const(f"c{n}", 3, []) for n in range(3000)))
    reads, real = [], InputFile.read_into
    monkeypatch.setattr(InputFile, "read_into", lambda *given: reads.append(1) or real(*given))
    assert len(tk.load(tmp_path / "m")) == 3000
    assert len(reads) < 50


def test_the_parts_of_a_field_are_joined_in_order(tmp_path):
    data = np.arange(602, dtype="f4").tobytes()
    lone = varint(5 << 3 | 5)
    parts = [lone + data[:4], field(5, data[4:2000]), lone + data[2000:2004], field(5, data[2004:])]
    (tmp_path / "m").write_bytes(tf_const("w", 1, [602], *parts))
    assert tk.load(tmp_path / "m")["w"].tobytes() == data


def test_varints_are_read_across_their_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("tensorkeep.formats.wire.fields.RUN_BYTES", 16)
    values = np.arange(-400, 400) ** 3
    data = b"".join(varint(each % 2**64) for each in values.tolist())
    (tmp_path / "m").write_bytes(onnx_model(onnx_tensor("w", 7, [800], field(7, data))))
    assert_same(tk.load(tmp_path / "m")["w"], values)
    assert_same(tk.open(tmp_path / "m").read("w", np.s_[333:700]), values[333:700])


def test_endless_nesting_is_damage(tmp_path):
    graph = onnx_tensor("w", 2, [2000], field(9, bytes(2000)))
    for _ in range(1000):
        graph = field(1, field(5, field(6, graph)))
    (tmp_path / "m").write_bytes(onnx_model(graph))
    with pytest.raises(tk.CorruptCheckpointError):
        tk.open(tmp_path / "m")

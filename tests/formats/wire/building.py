"""Build small GraphDef and ONNX files by hand, including those that no library would write."""

from tensorkeep.formats.bundle.table import varint


def field(number, *values):
    """Encode an integer, or else the joined `values` as text or a message."""
    if values and isinstance(values[0], int):
        return varint(number << 3) + varint(values[0] % 2**64)
    data = b"".join(each.encode() if isinstance(each, str) else each for each in values)
    return varint(number << 3 | 2) + varint(len(data)) + data


def tf_node(name, op, *rest):
    return field(1, field(1, name), field(2, op), *rest)


def tf_const(name, dtype, shape, *values):
    dims = field(2, *(field(2, field(1, side)) for side in shape))
    tensor = field(8, field(1, dtype), dims, *values)
    return tf_node(name, "Const", field(5, field(1, "value"), field(2, tensor)))


def onnx_tensor(name, dtype, shape, *values):
    return field(5, *(field(1, side) for side in shape), field(2, dtype), field(8, name), *values)


def onnx_model(*graph):
    return field(1, 8) + field(7, *graph) + field(8, field(2, 17))

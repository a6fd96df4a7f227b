"""Write small files with the `gguf` package."""

import gguf

from tests.support import random_tensor


def write(path, tensors, pairs=(), alignment=None, **options):
    """A tensor is an array, or bytes and a type. A pair is the arguments of `add_key_value`."""
    writer = gguf.GGUFWriter(path, "test", **options)
    if alignment:
        writer.add_custom_alignment(alignment)
    for pair in pairs:
        writer.add_key_value(*pair)
    for key, each in tensors.items():
        values, kind = each if isinstance(each, tuple) else (each, None)
        writer.add_tensor(key, values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def blocks(kind, rows=3):
    """Return random bytes for rows of two blocks, with their type."""
    return random_tensor("uint8", (rows, 2 * gguf.GGML_QUANT_SIZES[kind][1])), kind

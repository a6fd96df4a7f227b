"""Read the tensors of a GGUF model as they are stored: a quantized one is its blocks' bytes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Any

import gguf

from tensorkeep import tree
from tensorkeep.errors import UnsupportedFormatError
from tensorkeep.formats import Index, Origin
from tensorkeep.formats.gguf.header import GGUFHeader, GGUFTensor
from tensorkeep.formats.gguf.splits import SPLIT_KEYS, read_parts
from tensorkeep.formats.reader import Reader, damage, unread_bytes
from tensorkeep.formats.singlefile.sources import PinnedFile, parsing
from tensorkeep.formats.singlefile.spans import Span, SpanReader
from tensorkeep.origin import ROTARY_PAIRS
from tensorkeep.quantization import GGML, Quantization
from tensorkeep.tensors import TensorInfo, shared_info
from tensorkeep.text import quoted

_PLAIN = {
    "BF16": "bfloat16",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
}
#: In a big-endian file the numbers inside blocks, and BF16 values, may be in either order: gguf's
#: writer leaves them as they are, and its script that converts a file swaps them.
_BIG_ENDIAN = "ggml-big-endian:"
#: The architectures whose numbers llama.cpp's converter leaves as they are. For others it reorders
#: rows, adds 1 to norms, or takes exponentials.
_COPIED = re.compile(
    r"qwen|qwen[23](vl|moe)?|phi[23]|starcoder2?|mpt|stablelm|command-r|cohere2|olmo2|olmoe|exaone4?"
    r"|t5|t5encoder|gpt2|bert"
)


def open_file(file: PinnedFile) -> Reader:
    """Read the header of a model, or of all its parts if `file` is one of them."""
    parts = read_parts(file)
    tensors, spans, quantized, notices = dict[str, TensorInfo](), {}, {}, []
    for part in parts:
        _check_types(part)
        for key, tensor in part.tensors.items():
            with parsing(part.file.path, lambda e: f"a shape is damaged ({e})", keys=[key]):
                tensors[key], quantization = _describe(tensor, part.big_endian)
            if quantization:
                quantized[key] = quantization
            offset = part.padded(part.nbytes) + tensor.offset
            spans[key] = Span(part.file, offset, big_endian=part.big_endian and not quantization)
        notices += _check_layout(part, tensors)
    pairs = [[k, _skeleton(v)] for k, v in parts[0].pairs.items() if k not in SPLIT_KEYS]
    altered = dict(_altered(parts[0].pairs.get("general.architecture"), tensors))
    # Converters keep the order of their source's files, or sort by name: neither is the model's.
    origin = Origin(format="gguf", framework="torch", quantized=quantized, altered=altered)
    index = Index(tensors, (), {"dict": pairs} if pairs else None, origin)
    reader = SpanReader("gguf", parts[0].file.path, index, spans)
    reader.flat, reader.checksummed, reader.notices = True, False, notices
    reader.stored_paths = [part.file.path for part in parts]
    return reader


def _altered(architecture: object, keys: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Give the tensors that llama.cpp's converter has changed, or may have."""
    for key in () if _COPIED.fullmatch(str(architecture)) else keys:
        if architecture == "llama":
            yield from [(key, ROTARY_PAIRS)] * bool(re.match(r"blk\.\d+\.attn_[qk]\.", key))
        elif key.startswith(("blk.", "output_norm.")):
            yield key, f"llama.cpp's converter may have changed it, for {architecture!r:.40}"


def _skeleton(value: Any) -> tree.Skeleton:
    """Do what `tree.flatten_values` would, several times faster on a vocabulary."""
    if type(value) is list:
        return {"list": [each if type(each) is str else _skeleton(each) for each in value]}
    return tree.value_node(value)


def _check_types(part: GGUFHeader) -> None:
    types = {key: tensor.ggml_type for key, tensor in part.tensors.items()}
    if unknown := {key: code for key, code in types.items() if code not in gguf.GGML_QUANT_SIZES}:
        raise UnsupportedFormatError(
            f"{quoted(unknown)} have ggml types that the gguf package does not know "
            f"({quoted(sorted(set(unknown.values())))}). Upgrade gguf, or if the file is from a "
            "fork of llama.cpp, use the checkpoint from which it was made."
        ).at(part.file.path, unknown)


def _describe(tensor: GGUFTensor, big_endian: bool) -> tuple[TensorInfo, Quantization | None]:
    kind = gguf.GGMLQuantizationType(tensor.ggml_type)
    if kind.name in _PLAIN and not (big_endian and kind.name == "BF16"):
        return shared_info(_PLAIN[kind.name], tensor.shape), None
    info = shared_info("uint8", gguf.quant_shape_to_byte_shape(tensor.shape or (1,), kind))
    scheme = (_BIG_ENDIAN if big_endian else GGML) + kind.name
    return info, Quantization(scheme=scheme, shape=tensor.shape)


def _check_layout(part: GGUFHeader, tensors: dict[str, TensorInfo]) -> list[str]:
    """Check that the tensors lie apart and within the file. Return notices of any other bytes."""
    path, size, start = part.file.path, part.file.size, part.padded(part.nbytes)
    bounds = sorted(
        (start + tensor.offset, start + tensor.offset + nbytes, key)
        for key, tensor in part.tensors.items()
        if (nbytes := tensors[key].nbytes)
    )
    if lost := [key for _, stop, key in bounds if stop > size]:
        problem = f"it has {size:,} bytes and should have {max(b[1] for b in bounds):,}"
        raise damage(path, f"{problem}, so it is cut short or damaged", lost)
    position, notices = start, []
    for low, high, key in bounds:
        if low < position or low != part.padded(low):
            raise damage(path, "its tensors overlap or are not aligned", [key])
        notices += unread_bytes(path, position, low, f"before {key!r}")
        position = part.padded(high)
    return notices[:1] + unread_bytes(path, position, size, "after its last tensor")

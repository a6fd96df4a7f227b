"""Read one safetensors file, holding it to the same rules as the safetensors library does."""

from __future__ import annotations

import json
import re
from collections import Counter
from dataclasses import replace
from typing import Any

from tensorkeep import tree
from tensorkeep.errors import UnsupportedFormatError
from tensorkeep.formats import Index, Origin, limits
from tensorkeep.formats.reader import Reader, damage
from tensorkeep.formats.singlefile import seal
from tensorkeep.formats.singlefile.sources import PinnedFile, parsing
from tensorkeep.formats.singlefile.spans import Span, SpanReader
from tensorkeep.tensors import TensorInfo, shared_info
from tensorkeep.text import is_utf8, quoted

METADATA = "__metadata__"
DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
#: The types that are read and never written, with the bits of an element.
_NARROW = {
    "F4": ("float4_e2m1fn", 4),
    "F6_E2M3": ("float6_e2m3fn", 6),
    "F6_E3M2": ("float6_e3m2fn", 6),
}
#: By the metadata entry "format".
_FRAMEWORKS = {"pt": "torch", "tf": "tensorflow", "flax": "jax", "mlx": "mlx"}


def plain_metadata(index: Index) -> dict[str, str]:
    """Return the text metadata to write for other programs, with format "pt" if from torch."""
    entries = {"format": "pt"} if index.origin.framework == "torch" else {}
    for name, value in (tree.unflatten(index.metadata, {}) or {}).items():
        is_text = isinstance(name, str) and isinstance(value, str)
        if is_text and name not in (seal.TEXT, seal.CHECKSUM) and is_utf8(name + value):
            entries[name] = value
    return entries


def open_file(file: PinnedFile) -> Reader:
    """Read the header of one safetensors file, and check it against the seal if there is one."""
    header, start = _header(file)
    metadata = header.pop(METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(type(v) is str for v in metadata.values()):
        raise damage(file.path, "its metadata is not all text")
    sealed = seal.parse_seal(metadata, file.path)  # It tells a later release's dtype from damage.
    limits.check_limit(file.path, "tensors", len(header), limits.MAX_TENSORS)
    tensors, spans = _tensors(file, header, start)
    # The library sorts by dtype and name, so the stored order says nothing of the model.
    origin = Origin(format="safetensors", framework=_FRAMEWORKS.get(metadata.get("format", "")))
    metadata = {k: v for k, v in metadata.items() if k not in (seal.TEXT, seal.CHECKSUM)}
    index = Index(tensors, (), _skeleton(metadata), origin)
    reader = SpanReader("safetensors", file.path, index, spans)
    reader.flat, reader.checksummed = True, False
    if re.search(r'"saved_offsets": ?\[[0, ]*[1-9]', metadata.get("DCP_SHARDING_INFO", "")):
        reader.notices = [
            f"{file.path!r} holds one rank's slices of larger tensors. Consolidate the files of "
            "all ranks with torch.distributed.checkpoint first."
        ]
    if sealed is None:
        return reader
    index, written = sealed.index, {**sealed.labels, **plain_metadata(sealed.index)}
    if not written.items() <= metadata.items():
        raise seal.changed(file.path, "its metadata is not what was saved")
    if added := {name: value for name, value in metadata.items() if name not in written}:
        saved = tree.unflatten(index.metadata, {}) or {}
        index = replace(index, metadata=_skeleton(saved | added))
    if "format" not in sealed.labels:
        framework = index.origin.framework or origin.framework
        index = replace(index, origin=replace(index.origin, framework=framework))
    # The tree of a sharded save is the whole save's, and returns once the shards are joined.
    alone = replace(index, tree=()) if sealed.shard else index
    return seal.SealedReader(reader, replace(sealed, index=index), alone)


def _skeleton(metadata: dict[Any, Any]) -> tree.Skeleton:
    return tree.flatten_values(metadata, where="this metadata") if metadata else None


def _header(file: PinnedFile) -> tuple[dict[str, Any], int]:
    """Return the parsed header, and the offset at which the values begin."""
    length = int.from_bytes(file.read(0, 8), "little")
    if 8 + length > file.size:
        problem = f"it has {file.size:,} bytes but declares a header of {length:,}"
        raise damage(file.path, f"{problem}, so it is cut short or damaged")
    limits.check_limit(file.path, "bytes of header", length, limits.MAX_HEADER_BYTES)
    data = file.read(8, length)
    with parsing(file.path, lambda e: f"its header is damaged ({e})", (ValueError, RecursionError)):
        header = json.loads(data.decode(), object_pairs_hook=_without_repeats)
        if not isinstance(header, dict):
            raise ValueError("it is no JSON object")
    return header, 8 + length


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError(f"it has {Counter(k for k, _ in pairs).most_common(1)[0][0]!r} twice")
    return found


def _tensors(
    file: PinnedFile, header: dict[str, Any], start: int
) -> tuple[dict[str, TensorInfo], dict[str, Span]]:
    """Return each tensor and where it lies, checking that they fill the file exactly."""
    tensors, bounds, unknown, narrow = {}, [], {}, {}
    for key, entry in header.items():
        try:
            code, shape, (low, high) = entry["dtype"], entry["shape"], entry["data_offsets"]
            if code in DTYPES:
                info = shared_info(DTYPES[code], tuple(shape))
                bits = 8 * (info.nbytes or 0)
            elif code in _NARROW:
                name, narrow[key] = _NARROW[code]
                info = shared_info(name, tuple(shape))
                bits = info.size * narrow[key]
            else:
                unknown[key] = code
                continue
            tensors[key] = info
            if {type(low), type(high), type(shape)} != {int, list} or 8 * (high - low) != bits:
                raise ValueError(f"the bytes {low}:{high} cannot be {code} of shape {shape}")
        except (ValueError, LookupError, TypeError) as error:
            raise damage(file.path, f"its header is damaged ({error!s:.200})", [key]) from error
        bounds.append((low, high, key))
    if unknown:
        raise UnsupportedFormatError(
            f"{quoted(unknown)} have dtypes that this release does not read "
            f"({quoted(dict.fromkeys(unknown.values()))}). Upgrade tensorkeep, or cast them."
        ).at(file.path, unknown)
    position = 0
    for low, high, key in sorted(bounds):
        if low != position:
            raise damage(file.path, "its tensors overlap or leave a gap", [key])
        position = high
    if start + position != file.size:
        lost = [key for _, high, key in bounds if start + high > file.size]
        cause = "cut short, as by a download that did not finish" if lost else "damaged"
        problem = f"it has {file.size:,} bytes and should have {start + position:,}"
        raise damage(file.path, f"{problem}, so it is {cause}", lost)
    spans = {key: Span(file, start + low) for low, _, key in bounds}
    for low, high, key in (each for each in bounds if each[2] in narrow):
        from tensorkeep.formats.safetensors.narrow import unpacked

        spans[key] = Span(unpacked(file, start + low, start + high, narrow[key], key), 0)
    return tensors, spans

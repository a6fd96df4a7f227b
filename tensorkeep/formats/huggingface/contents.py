"""Decide what a Hugging Face folder holds, so that from_pretrained loads what was given."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from tensorkeep import tied_heads
from tensorkeep.dtypes import stored_bytes
from tensorkeep.errors import CheckpointWarning, InvalidArgumentError
from tensorkeep.formats import Reader, WriteOptions
from tensorkeep.formats.huggingface import prefixes, side_files
from tensorkeep.formats.huggingface.side_files import ADAPTER_CONFIG, CONFIG, is_tokenizer_file
from tensorkeep.regions import Region
from tensorkeep.tensors import TensorInfo
from tensorkeep.text import quoted

_TIED = "tie_word_embeddings"
_CLASSIFIERS = ("classifier.weight", "classifier.out_proj.weight", "score.weight")
#: Entries in which two saves of one model may differ.
_INCIDENTAL = (*side_files.DTYPE_ENTRIES, "transformers_version", "architectures", "use_cache")


def plan(reader: Reader, path: str, options: WriteOptions) -> WriteOptions:
    """Add the side files and the tied keys to leave out, and warn of any trap."""
    files, notes = _side_files(reader, options)
    given = side_files.parse(files.get(CONFIG, b"{}"))
    config = side_files.with_true_dtype(given, reader.tensors)
    omitted: list[str] = []
    if options.adapter is not None:
        config |= _resized(config, reader.tensors)
    if ADAPTER_CONFIG not in files:
        notes += filter(None, [prefixes.warning_for(list(reader.tensors), config)])
        pairs = dict(_twins(reader.tensors, reader.tensors)) if _ties(config) else {}
        omitted = [key for key, kept in pairs.items() if _are_equal(reader, key, reader, kept)]
        if untied := [key for key in pairs if key not in omitted and CONFIG in files]:
            note, omitted = f"{quoted(untied)} is not the same as {pairs[untied[0]]!r}", []
            if config.get("is_encoder_decoder"):  # There the entry also rescales the outputs.
                notes.append(f"{note}, but {CONFIG} ties them, so from_pretrained may lose it")
            else:
                notes.append(f"{note}, so {_TIED} was set to false in {CONFIG}")
                config[_TIED] = False
    if options.left_out is not None and (lost := _lost(options.left_out, reader, config, path)):
        notes.append(
            f"the template has no place for the weights {quoted(lost)}, which were left out"
        )
    for note in notes:
        warnings.warn(f"{path!r}: {note}.", CheckpointWarning, stacklevel=2)
    if config != given:
        files[CONFIG] = (json.dumps(config, indent=2) + "\n").encode()
    return replace(options, side_files=files, omitted=frozenset(omitted))


def _side_files(reader: Reader, options: WriteOptions) -> tuple[dict[str, bytes], list[str]]:
    """Return the template's files or else the source's, with a merged adapter's tokenizer."""
    own, notes = side_files.collect(reader.location), []
    files = (options.model != reader.location and side_files.collect(options.model)) or own
    if not files:
        notes.append(
            f"there is no {CONFIG} beside the source, and from_pretrained needs one. Put it and "
            "the tokenizer's files there, or give the model's folder as --like"
        )
    ours, theirs = (side_files.parse(each.get(CONFIG, b"{}")) for each in (own, files))
    differing = [x for x in ours if theirs.get(x, ours[x]) != ours[x] and x[:1] != "_"]
    differing += ["id2label"] * ("id2label" in ours and "id2label" not in theirs)
    differing = [name for name in differing if name not in _INCIDENTAL]
    if differing and ours.get("model_type") == theirs.get("model_type"):
        notes.append(f"{CONFIG} is the template's, and the source's differs in {quoted(differing)}")
    trained = {n: x for n, x in side_files.collect(options.adapter).items() if is_tokenizer_file(n)}
    if "tokenizer_config.json" in trained:
        files = {name: data for name, data in files.items() if not is_tokenizer_file(name)}
    return files | trained, notes


def _resized(config: Mapping[str, Any], tensors: Mapping[str, TensorInfo]) -> dict[str, Any]:
    """Return the entries for a vocabulary or a set of labels whose size an adapter has changed."""
    found: dict[str, Any] = {}
    rows = {x.shape[0] for k, x in tensors.items() if x.shape and tied_heads.TABLE.fullmatch(k)}
    if len(rows) == 1 and "vocab_size" in config:
        found["vocab_size"] = rows.pop()
    for shape in (tensors[key].shape for key in _CLASSIFIERS if key in tensors and config):
        if len(shape) == 2 and shape[0] != len(config.get("id2label") or range(2)):
            found["id2label"] = {str(n): f"LABEL_{n}" for n in range(shape[0])}
            found["label2id"] = {f"LABEL_{n}": n for n in range(shape[0])}
    return found


def _ties(config: Mapping[str, Any]) -> bool:
    scopes = [config, *(config.get(name) for name in ("text_config", "decoder"))]
    return not any(isinstance(each, dict) and each.get(_TIED) is False for each in scopes)


def _twins(
    keys: Mapping[str, TensorInfo], stored: Mapping[str, TensorInfo]
) -> Iterator[tuple[str, str]]:
    """Give each of `keys` that transformers may tie to one of `stored`, with that one."""
    tables = list(filter(tied_heads.TABLE.fullmatch, stored))
    for key, info in keys.items():
        other = tied_heads.table_for(key, tables) or tied_heads.bias_twin(key)
        if other and other in stored and stored[other].shape == info.shape:
            yield key, other


def _lost(left_out: Reader, result: Reader, config: Mapping[str, Any], path: str) -> list[str]:
    """Return the weights that the template drops. Raise for a head that its tie would replace."""
    pairs = dict(_twins(left_out.tensors, result.tensors))
    heads = [key for key, kept in pairs.items() if not _are_equal(left_out, key, result, kept)]
    has_head = re.search("LM|Generation|PreTraining", str(config.get("architectures")))
    if heads and has_head and _ties(config):
        raise InvalidArgumentError(
            f"the template ties {quoted(heads)} to {pairs[heads[0]]!r}, and the source's differ. "
            "Nothing was written. Give a template that is not tied, or convert without --like."
        ).at(path, heads)
    return [key for key in left_out.tensors if key not in pairs or key in heads]


def _are_equal(one: Reader, key: str, other: Reader, other_key: str) -> bool:
    """Tell whether two tensors are tied or, as DCP stores a tie, copies of each other."""
    info = one.tensors[key]
    if any({key, other_key} <= set(tie) for tie in one.index.origin.ties):
        return True
    slabs = Region.whole(info.shape).slabs(info.itemsize)
    pairs = zip(one.stream(key, slabs), other.stream(other_key, slabs), strict=True)
    is_alike = info == other.tensors[other_key] and info.itemsize is not None
    return is_alike and all(bytes(stored_bytes(a)) == bytes(stored_bytes(b)) for a, b in pairs)

"""Decide what a Hugging Face folder holds, so that from_pretrained loads what was given."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from tensorkeep.dtypes import stored_bytes
from tensorkeep.errors import CheckpointWarning
from tensorkeep.formats import Reader
from tensorkeep.formats.huggingface import side_files
from tensorkeep.formats.huggingface.side_files import ADAPTER_CONFIG, CONFIG
from tensorkeep.regions import Region
from tensorkeep.text import quoted

_TIED = "tie_word_embeddings"
#: transformers stores the first of these that a model has, and ties the others to it on loading.
_TABLES = ("shared", "decoder.embed_tokens", "embed_tokens", "wte", "word_embeddings", "embed_in")
_HEAD = re.compile(
    r"(.*\.)?(lm_head(\.decoder)?|predictions\.decoder|generator_lm_head|vocab_projector"
    r"|embed_out|proj_out|output_projection)\.weight"
)
#: What torch's and peft's wrappers, and a tree's containers, put into a key.
_WRAPPER = re.compile(r".*/|(module|base_model\.model)\.|(.*\.)?(_orig_mod|_\w+_wrapped_module)\.")
#: What a whole model begins with, so that any scope around it is a wrapper's.
_INSIDE = re.compile(r"\w+\.(lm_head\.|model\.|transformer\.(h|wte)\.|\w+\.embeddings\.word_)")
_USUAL_SCOPES = ("model", "transformer", "encoder", "decoder", "backbone", "roberta", "gpt_neox")


def fit(
    reader: Reader, path: str, files: Mapping[str, bytes]
) -> tuple[frozenset[str], Mapping[str, bytes]]:
    """Return the tied keys to leave out and the side files to write, and warn of any trap."""
    given = side_files.parse(files.get(CONFIG, b"{}"))
    config = side_files.with_true_dtype(given, reader.tensors)
    notes, omitted = [], set()
    if not files:
        notes.append(
            f"there is no {CONFIG} beside the source, and from_pretrained needs one. Put it and "
            "the tokenizer's files there, or give the model's folder as --like"
        )
    if ADAPTER_CONFIG not in files:
        if prefix := _foreign_prefix(list(reader.tensors), config):
            notes.append(
                f"its keys begin with {prefix!r}. Unless the model's own do, from_pretrained will "
                "pass over them and leave random weights. Give the model's folder as --like, or "
                f"take the prefix off with --include '{prefix}*' --rename '{prefix}*=*'"
            )
        pairs = dict(_tied_on_loading(reader, config))
        omitted = {key for key, kept in pairs.items() if _are_equal(reader, key, kept)}
        if untied := [key for key in pairs if key not in omitted and CONFIG in files]:
            note = f"{quoted(untied)} is not the same as {pairs[untied[0]]!r}"
            if config.get("is_encoder_decoder"):  # There the entry also rescales the outputs.
                notes.append(f"{note}, but {CONFIG} ties them, so from_pretrained will lose it")
            else:
                notes.append(f"{note}, so {_TIED} was set to false in {CONFIG}")
                config[_TIED] = False
            omitted = set()
    for note in notes:
        warnings.warn(f"{path!r}: {note}.", CheckpointWarning, stacklevel=2)
    if config != given:
        files = {**files, CONFIG: (json.dumps(config, indent=2) + "\n").encode()}
    return frozenset(omitted), files


def _foreign_prefix(keys: list[str], config: Mapping[str, Any]) -> str:
    """Return a prefix that the keys of a transformers model would not have, or ""."""
    for match in filter(None, map(_WRAPPER.match, keys)):
        return match[0]
    scopes = {key.partition(".")[0] for key in keys}
    if len(scopes) != 1 or not all(key.count(".") > 1 for key in keys):
        return ""
    (scope,), kind = scopes, str(config.get("model_type", "")).replace("-", "_")
    is_usual = not kind or scope in _USUAL_SCOPES or scope.removesuffix("_model") in kind
    return f"{scope}." if any(map(_INSIDE.match, keys)) or not is_usual else ""


def _tied_on_loading(reader: Reader, config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Give each key that transformers would fill from another, with that other."""
    inner = config.get("text_config")
    if False in (config.get(_TIED), (isinstance(inner, dict) and inner.get(_TIED, True)) or None):
        return
    tensors = reader.tensors
    tables = [key for name in _TABLES for key in tensors if f".{key}".endswith(f".{name}.weight")]
    for key, info in tensors.items():
        table = next((each for each in tables if tensors[each] == info), key)
        is_shared = key in tables and table.endswith("shared.weight")
        if table != key and (_HEAD.fullmatch(key) or is_shared):
            yield key, table
            bias = key.removesuffix("decoder.weight")  # BERT's head has its bias twice.
            if {f"{bias}decoder.bias", f"{bias}bias"} <= tensors.keys():
                yield f"{bias}decoder.bias", f"{bias}bias"


def _are_equal(reader: Reader, one: str, other: str) -> bool:
    """Tell whether two tensors are tied or, as DCP stores a tie, copies of each other."""
    info = reader.tensors[one]
    if any({one, other} <= set(tie) for tie in reader.index.origin.ties):
        return True
    slabs = Region.whole(info.shape).slabs(info.itemsize)
    pairs = zip(reader.stream(one, slabs), reader.stream(other, slabs), strict=True)
    is_alike = info == reader.tensors[other] and info.itemsize is not None
    return is_alike and all(bytes(stored_bytes(a)) == bytes(stored_bytes(b)) for a, b in pairs)

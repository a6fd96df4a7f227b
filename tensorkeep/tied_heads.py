"""The keys of the token tables and output heads that transformers ties, and stores only once."""

from __future__ import annotations

import re
from collections.abc import Iterable

TABLE = re.compile(
    r"(.*\.)?(shared|embed_tokens|wte|word_embeddings?|embed_in|tok_embeddings)\.weight"
    r"|backbone\.embeddings\.weight"
)
HEAD = re.compile(
    r"(.*\.)?(lm_head(\.decoder)?|predictions\.decoder|generator_lm_head|vocab_projector|lm_loss"
    r"|embed_out|proj_out|output_projection)\.weight|decoder\.weight"
)


def table_for(key: str, keys: Iterable[str]) -> str | None:
    """Return the table among `keys` that a head or an encoder's or decoder's table is tied to."""
    tables = [each for each in keys if each != key and TABLE.fullmatch(each)]
    shared = next((each for each in tables if each.endswith("shared.weight")), None)
    if shared or not HEAD.fullmatch(key):
        return shared if HEAD.fullmatch(key) or TABLE.fullmatch(key) else None
    return max(tables, key=lambda each: "decoder" in each, default=None)


def bias_twin(key: str) -> str | None:
    """Return the other name of a bias that BERT's head has twice, if `key` is the second."""
    return key.removesuffix("decoder.bias") + "bias" if key.endswith(".decoder.bias") else None

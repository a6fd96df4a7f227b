"""How the stored numbers of a quantized tensor stand for its weights."""

from __future__ import annotations

from dataclasses import dataclass

AFFINE = "affine"
GGML = "ggml:"


@dataclass(frozen=True, slots=True, kw_only=True)
class Quantization:
    """The scheme of one tensor.

    With "affine", weight = (stored - zero_point) * scale. With "ggml:" and a type such as Q4_K, the
    last axis is the bytes of blocks that have their scales inside. Any other scheme is only named,
    and cannot be dequantized.
    """

    scheme: str = AFFINE
    #: One number, or one for each index of `axis`; or the key of a tensor that holds them.
    scale: tuple[float, ...] | str = ()
    zero_point: tuple[int, ...] | str = ()
    axis: int = 0
    #: If not 0, the scales have the weights' rank, and each serves this many indices of `axis`.
    block: int = 0
    #: The shape of the weights, if it is not that of the stored tensor.
    shape: tuple[int, ...] | None = None

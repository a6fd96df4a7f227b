"""How the stored numbers of a quantized tensor stand for its weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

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

    @property
    def keys(self) -> list[str]:
        """The tensors that hold its scales and zero points."""
        return [each for each in (self.scale, self.zero_point) if isinstance(each, str)]

    def rekeyed(self, keys: Mapping[str, str]) -> Quantization:
        """Follow those tensors to their new keys. Without them, the weights cannot be had."""
        if not all(key in keys for key in self.keys):
            return Quantization(scheme="affine, without its scales", shape=self.shape)
        scale, zero = self.scale, self.zero_point
        return replace(
            self,
            scale=keys[scale] if isinstance(scale, str) else scale,
            zero_point=keys[zero] if isinstance(zero, str) else zero,
        )

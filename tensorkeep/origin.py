"""What a checkpoint records about the model that its tensors came from."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from tensorkeep.quantization import Quantization

#: In `Origin.attributes`, as in Orbax: the generator of a tensor that holds typed random keys.
RANDOM_KEY = "random_key_impl"
#: In `Origin.altered`, a change that the mapper can undo if it knows the size of a head.
ROTARY_PAIRS = "its exporter has reordered the rows of each head, to rotate them in pairs"


@dataclass(frozen=True, slots=True, kw_only=True)
class Use:
    """What an exported graph does with one of its constants."""

    #: A number that the tensors of one layer share, and the layer's name if that can be believed.
    layer: int
    name: str = ""
    #: Such as "kernel", "bias" or "gamma"; and the layer's, such as "dense" or "conv_transpose".
    role: str
    kind: str
    #: The layer's place in the forward pass. Like layers that run side by side have one place.
    position: int = 0
    #: For a kernel, the order of its axes that gives Keras's layout.
    axes: tuple[int, ...] = ()
    #: Whether the graph flattens its feature maps with their channels first, if that is known.
    channels_first: bool | None = None
    #: For a dense layer that reads nothing but one convolution's flattened map, its channels.
    channels: int = 0
    #: Whether the graph adds no bias, or only zeros, to the kernel's product.
    has_no_bias: bool = False
    #: Whether the name of the layer's main tensor shows that the exporter has left it as it was.
    is_variable: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Origin:
    """What the file that first held the tensors said about them, as evidence for mapping keys."""

    format: str | None = None
    framework: str | None = None
    #: Keys in the order of the model's layers, where the file records one.
    order: tuple[str, ...] = ()
    #: From a key, or a prefix of keys, to the name of its layer.
    layer_names: Mapping[str, str] = field(default_factory=dict)
    #: Groups of keys that are one variable.
    ties: tuple[tuple[str, ...], ...] = ()
    #: The model's architecture as JSON text, where a file of its own holds that.
    config: str = ""
    #: For HDF5, the attributes of every group and of the datasets that have any, by path.
    attributes: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    #: The tensors that are no part of the model's state: those of a whole pickled module that its
    #: state_dict would leave out, and the scales and the biases of zeros that an export has added.
    transient: tuple[str, ...] = ()
    #: By key prefix, the version of each torch model, and of those of its layers that are not at 1.
    versions: Mapping[str, int] = field(default_factory=dict)
    #: By a torch optimizer's key prefix, the keys of its parameters in order, or "" where unknown.
    trained: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: The tensors whose stored numbers are not the weights themselves.
    quantized: Mapping[str, Quantization] = field(default_factory=dict)
    #: For an exported graph, the constants that are a layer's weights.
    uses: Mapping[str, Use] = field(default_factory=dict)
    #: The tensors that their exporter changed, or may have, each with a clause that says how.
    altered: Mapping[str, str] = field(default_factory=dict)

    def tie_leaders(self, keys: Container[str]) -> dict[str, str]:
        """Return, for each of `keys` that is tied, the first of its group among them."""
        groups = ([key for key in tie if key in keys] for tie in self.ties)
        return {key: group[0] for group in groups for key in group}

    def rekeyed(self, keys: Mapping[str, str]) -> Origin:
        """Keep only what is said of the old keys in `keys`, under their new ones."""
        ties = (tuple(keys[key] for key in tie if key in keys) for tie in self.ties)
        unmoved = all(old == new for old, new in keys.items())
        names = {keys[key]: name for key, name in self.layer_names.items() if key in keys}
        return replace(
            self,
            order=tuple(keys[key] for key in self.order if key in keys),
            layer_names=self.layer_names if unmoved else names,
            ties=tuple(tie for tie in ties if len(tie) > 1),
            transient=tuple(keys[key] for key in self.transient if key in keys),
            versions=self.versions if unmoved else {},
            quantized={
                keys[k]: how.rekeyed(keys) for k, how in self.quantized.items() if k in keys
            },
            uses={keys[key]: use for key, use in self.uses.items() if key in keys},
            altered={keys[key]: how for key, how in self.altered.items() if key in keys},
            trained={
                _moved(prefix, keys): tuple(keys.get(key, key) for key in parameters)
                for prefix, parameters in self.trained.items()
            },
        )


def _moved(prefix: str, keys: Mapping[str, str]) -> str:
    """Return what an optimizer's key prefix has become."""
    old = next((key for key in keys if key.startswith(f"{prefix}state/")), None)
    return prefix if old is None else keys[old].removesuffix(old.removeprefix(prefix))

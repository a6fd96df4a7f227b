"""The adapters in the order in which they are asked, their arrays, and the origin of a mix."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensorkeep.dtypes import Array
from tensorkeep.lazy import require
from tensorkeep.origin import RANDOM_KEY, Origin
from tensorkeep.runtime.frameworks import arrays
from tensorkeep.runtime.frameworks.jax import JaxAdapter
from tensorkeep.runtime.frameworks.keras import KerasAdapter
from tensorkeep.runtime.frameworks.records import RecordAdapter
from tensorkeep.runtime.frameworks.state_dicts import TorchAdapter
from tensorkeep.runtime.frameworks.tensorflow import TensorFlowAdapter
from tensorkeep.saveable import Saveable
from tensorkeep.tensors import GRAPH_KEY

#: A Keras model may also be a torch module or a TensorFlow object, and anything a JAX pytree.
#: A dataclass may be any of them.
ADAPTERS = (KerasAdapter(), TensorFlowAdapter(), TorchAdapter(), JaxAdapter(), RecordAdapter())


def array_maker(framework: str) -> Callable[[Array], Any]:
    """Import "torch" or "jax", and return what makes one of its arrays of a NumPy array."""
    require(framework, f"framework={framework!r}")
    return arrays.to_torch if framework == "torch" else arrays.to_jax


def joined_origin(
    saveables: Mapping[str, Saveable], parts: Sequence[Origin], ties: tuple[tuple[str, ...], ...]
) -> Origin:
    """Join the origins of a tree's branches. A framework is named only if it has every tensor."""
    files = [each for each in parts if each.format]
    frameworks = {each.framework for each in saveables.values()} - {None}
    if (
        frameworks
        and GRAPH_KEY in saveables
        and frameworks <= {"keras", "tensorflow"}
        and not files
    ):
        frameworks = {"tensorflow"}
    framework = frameworks.pop() if len(frameworks) == 1 else None
    formats = {"torch"} if framework == "torch" else {each.format for each in files}
    order = [key for key, each in saveables.items() if each.framework == "torch"]
    keys = {
        key: {RANDOM_KEY: ["text", [], [each.generator]]}
        for key, each in saveables.items()
        if each.generator
    }
    return Origin(
        format=formats.pop() if framework and len(formats) == 1 else None,
        framework=framework,
        order=(*order, *(key for each in parts for key in each.order)),
        layer_names={key: name for each in parts for key, name in each.layer_names.items()},
        ties=ties,
        config=files[0].config if len(files) == 1 else "",
        attributes={key: found for each in parts for key, found in each.attributes.items()} | keys,
        versions={key: number for each in parts for key, number in each.versions.items()},
        trained={key: found for each in parts for key, found in each.trained.items()},
    )

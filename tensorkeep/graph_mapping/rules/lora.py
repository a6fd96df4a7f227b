"""Add a peft LoRA adapter to the weights of its base model, as peft's merge_and_unload does.

weight += scaling * B @ A        scaling = alpha / rank, or alpha / sqrt(rank) with rsLoRA
"""

from __future__ import annotations

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tensorkeep.dtypes import Array
from tensorkeep.errors import CheckpointWarning
from tensorkeep.graph_mapping import values
from tensorkeep.graph_mapping.rules.lora_base import BaseModel
from tensorkeep.graph_mapping.table import Item, Table
from tensorkeep.graph_mapping.values import Value
from tensorkeep.lazy import np
from tensorkeep.regions import Region
from tensorkeep.text import quoted

#: The entries of adapter_config.json that are followed, or that have no effect on a merge.
#: Any other that is set may stand for different arithmetic.
_UNDERSTOOD = frozenset(
    """peft_type r lora_alpha use_rslora rank_pattern alpha_pattern fan_in_fan_out bias lora_bias
    modules_to_save init_lora_weights task_type auto_mapping peft_version base_model_name_or_path
    revision inference_mode target_modules exclude_modules lora_dropout layers_to_transform
    layers_pattern megatron_core qalora_group_size eva_config ensure_weight_tying runtime_config
    merge_weights""".split()  # noqa: SIM905
)
#: The initialisations that leave the base model's weights as they were.
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")
_FACTOR = re.compile(r"(.+)\.lora_(embedding_[AB]|[AB]\.weight|B\.bias)")


@dataclass(frozen=True, slots=True)
class LoraAdapter:
    """An adapter's configuration, and its tensors by key."""

    config: Mapping[str, Any]
    tensors: Mapping[str, Value]


def merge(table: Table, adapter: LoraAdapter) -> None:
    """Change `table` to the merged model. Raises ValueError unless all of the adapter is used."""
    _check_kind(adapter.config)
    layers: dict[str, dict[str, Value]] = defaultdict(dict)
    saved = {}
    for key, value in adapter.tensors.items():
        name = key.removeprefix("base_model.model.").replace(".base_layer.", ".")
        if match := _FACTOR.fullmatch(name):
            layers[match[1]][match[2]] = value
        elif "lora" in name.lower():
            raise ValueError(f"the adapter's tensor {key!r} is of a kind that it does not know")
        else:
            saved[name] = value
    if not layers:
        raise ValueError("the adapter has no lora_A and lora_B tensors")
    base = BaseModel.find(table, layers, saved)
    for name, value in saved.items():
        base.replace(name, value, adapter.config)
    shown = dict(_orientations(base.items, layers))
    for layer, factors in layers.items():
        item, bias = base.weight_of(layer), base.items.get(f"{layer}.bias")
        tie = base.ties.get(item, [item])
        if adapter.config.get("ensure_weight_tying") and len(tie) > 1:
            raise ValueError(
                f"the adapter ties its own factors at {layer!r} (ensure_weight_tying). Merge it "
                "with peft's merge_and_unload"
            )
        try:
            base.assign(item, _merged(item, bias, layer, factors, adapter.config, shown))
        except ValueError as error:
            raise ValueError(f"the adapter does not fit {item.key!r}: {error}") from error
        if len(tie) > 1 or base.hides_head(f"{layer}.weight", adapter.config):
            warnings.warn(
                f"The adapter changes {item.key!r}. What the model ties to that changes too, as "
                "in peft's merge, so the outputs differ from those of the unmerged model.",
                CheckpointWarning,
                stacklevel=2,
            )


def _check_kind(config: Mapping[str, Any]) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        unknown = [f"peft_type = {kind!r}"]
    else:
        unknown = [name for name, value in config.items() if value and name not in _UNDERSTOOD]
        if (start := config.get("init_lora_weights")) not in _PLAIN_STARTS:
            unknown.append(f"init_lora_weights = {start!r}")
    if unknown:
        raise ValueError(
            f"it merges only plain LoRA and rsLoRA, and this adapter has {quoted(unknown, 8, str)}"
            ". Merge it with peft's merge_and_unload"
        )


def _orientations(
    base: Mapping[str, Item], layers: Mapping[str, Mapping[str, Value]]
) -> Iterable[tuple[str, bool]]:
    """Give each layer whose shapes show whether it has its inputs first, as GPT-2's Conv1D has."""
    for name, item in base.items():
        layer, shape = name.removesuffix(".weight"), item.value.info.shape if item.value else ()
        bias = base.get(f"{layer}.bias")
        outputs = layers.get(layer, {}).get("B.weight") or (bias and bias.value)
        if outputs and len(set(shape)) == len(shape) == 2 and outputs.info.shape[:1]:
            yield layer, outputs.info.shape[0] == shape[1]


def _has_inputs_first(layer: str, config: Mapping[str, Any], shown: Mapping[str, bool]) -> bool:
    """Tell how a layer's weight lies: as the nearest layers that show it do, or else as is said.

    peft goes by each layer's class, and its fan_in_fan_out records only the last layer's.
    """
    if layer in shown:
        return shown[layer]
    parts, said = layer.split("."), bool(config.get("fan_in_fan_out"))
    for depth in range(len(parts) - 1, -1, -1):
        scope = "".join(f"{part}." for part in parts[:depth])
        near = {each for name, each in shown.items() if name.startswith(scope)}
        near |= set() if depth else {said}
        if len(near) == 1:
            return near.pop()
        if near:
            break
    raise ValueError("it is square, and the layers around it lie both ways round")


def _setting(config: Mapping[str, Any], name: str, patterns: str, layer: str) -> float:
    """Return a layer's rank or alpha: that of the first pattern that ends its name, if any does."""
    try:
        listed = (config.get(patterns) or {}).items()
        found = (value for key, value in listed if re.match(rf"(.*\.)?({key})$", layer))
        number: Any = next(found, config.get(name))
    except (re.error, AttributeError) as error:
        raise ValueError(f"its {patterns} is malformed ({error})") from error
    if type(number) not in (int, float) or not math.isfinite(number):
        raise ValueError(f"its {name} is {number!r:.40}, and no number")
    return float(number)


def _merged(
    weight: Item,
    bias: Item | None,
    layer: str,
    factors: Mapping[str, Value],
    config: Mapping[str, Any],
    shown: Mapping[str, bool],
) -> Value:
    """Return the layer's new weight, and add the adapter's bias to the layer's."""
    assert weight.value is not None
    is_table = "embedding_A" in factors
    names = ("embedding_A", "embedding_B") if is_table else ("A.weight", "B.weight")
    if factors.keys() - {"B.bias"} != set(names):
        raise ValueError(f"it has the factors {quoted(factors)}")
    down, up = (factors[name] for name in names)
    rank = _setting(config, "r", "rank_pattern", layer)
    if not rank or down.info.shape[:1] != (rank,) or math.prod(up.info.shape[1:]) != rank:
        raise ValueError(f"its rank is {rank:g}, but its factors are of another, {down.info.shape}")
    alpha = _setting(config, "lora_alpha", "alpha_pattern", layer)
    scaling = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    shape, made = weight.value.info.shape, (up.info.shape[0], *down.info.shape[1:])
    if shape not in (made, made[::-1]) or (len(made) != 2 and shape != made):
        raise ValueError(f"its factors make {made}, and the weight has the shape {shape}")
    turned = is_table or (len(shape) == 2 and _has_inputs_first(layer, config, shown))
    if shape != (made[::-1] if turned else made):
        raise ValueError(f"its factors make the transpose of the weight's shape {shape}")

    def product(region: Region, b: Array, a: Array) -> Array:
        b, a = b.reshape(len(b), -1), a.reshape(len(a), -1)
        left, right = (a.T, b.T) if turned else (b, a)
        rows = left[region.start[0] : region.stop[0]] @ right
        within = Region((region.start[0], *[0] * (len(shape) - 1)), (len(rows), *shape[1:]))
        return region.view(rows.reshape(within.shape), within)

    if extra := factors.get("B.bias"):
        if not (bias and bias.value) or bias.value.info.shape != extra.info.shape:
            raise ValueError("it has a bias, and the layer has none to add it to")
        bias.value = _added(bias.value, (extra,), Region.view, scaling)
    return _added(weight.value, (up, down), product, scaling)


def _added(
    base: Value, factors: tuple[Value, ...], delta: Callable[..., Array], scaling: float
) -> Value:
    """Return base + scaling * delta(region, *factors), rounded once to the base's dtype."""
    dtype = base.info.dtype
    if dtype not in ("bfloat16", "float16", "float32", "float64"):
        raise ValueError(f"it is {dtype}, and so quantized. Merge into weights that are not")
    wide: Any = np.float64 if dtype == "float64" else np.float32

    def make(region: Region, weights: Array, *arrays: Array) -> Array:
        change = delta(region, *(each.astype(wide) for each in arrays))
        return np.asarray(weights.astype(wide) + change * wide(scaling))

    info = replace(base.info, dtype=np.dtype(wide).name)
    summed = values.tiled(info, (base, *factors), make, f"lora({{}}, {scaling!r})")
    return values.cast(summed, dtype, str(base))

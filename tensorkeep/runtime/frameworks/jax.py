"""JAX arrays, their descriptions and pytrees. Keys are those that Orbax gives."""

from __future__ import annotations

import collections
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tensorkeep import dtypes
from tensorkeep.dtypes import Array
from tensorkeep.regions import Region
from tensorkeep.runtime.frameworks import arrays
from tensorkeep.runtime.frameworks.adapter import Adapter, Branch
from tensorkeep.runtime.frameworks.pytrees import Variables, name_of
from tensorkeep.runtime.frameworks.restoring import Restoring
from tensorkeep.saveable import Piece, Saveable
from tensorkeep.tensors import TensorInfo
from tensorkeep.tree import Path

if TYPE_CHECKING:
    from tensorkeep.runtime.tracing.runner import Forward, Runner


def saveable_of(leaf: Any) -> Saveable | None:
    abstract = arrays.is_instance(leaf, "jax", "ShapeDtypeStruct")
    if not abstract and (not arrays.is_jax(leaf) or is_variable(leaf)):
        return None
    jax = sys.modules["jax"]
    if isinstance(leaf, jax.core.Tracer):
        raise ValueError("it is being traced. Save and load outside jit")
    placement, kind = leaf.sharding, None
    if isinstance(getattr(placement, "mesh", None), jax.sharding.AbstractMesh):
        kind = placement.memory_kind  # A spec is laid on the current mesh, and names no memory.
        placement = placement.spec if placement.mesh.axis_names else None
    if not abstract and not leaf.committed and placement.device_set == {jax.local_devices()[0]}:
        placement = None  # Once committed, it could no longer follow the other inputs of a jit.
    data, impl = leaf, None
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        data, impl = _key_form(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype))
    name = dtypes.dtype_name(np.dtype(data.dtype))
    if name not in dtypes.ITEM_SIZES:
        raise ValueError(f"its dtype is {leaf.dtype}. Cast it to a numeric type")

    def fetch() -> Array:
        return arrays.from_jax(leaf if impl is None else jax.random.key_data(leaf))

    def make(values: Array) -> Any:
        made = _put(values, placement, impl)
        return jax.device_put(made, made.sharding.with_memory_kind(kind)) if kind else made

    saveable = Saveable.whole(
        TensorInfo(name, tuple(map(int, data.shape))),
        Piece(fetch, copies=abstract or [d.platform for d in leaf.sharding.device_set] != ["cpu"]),
        make=make if jax.dtypes.canonicalize_dtype(data.dtype) == data.dtype else None,
        cannot_make=f"JAX would narrow {name}. Turn on jax_enable_x64",
        cannot_assign="a JAX array cannot change. Use tensorkeep.load(path, like=tree)",
        framework="jax",
        generator=impl if isinstance(impl, str) else "",
    )
    if abstract or leaf.is_deleted():
        saveable.cannot_read = (
            "it has no values: it only describes an array, or was donated. Give a real array"
        )
    elif len(leaf.sharding.device_set) > 1:
        # JAX lists them at first use and keeps the list. Threads that race to it make duplicates.
        _ = leaf.addressable_shards
    return _sharded(saveable, leaf, impl) if is_spread(leaf) else saveable


def _put(values: Array, placement: Any, impl: Any) -> Any:
    """Return an array on a sharding or, with their generator `impl`, typed random keys."""
    if impl is None:
        return arrays.to_jax(values, placement)
    jax = sys.modules["jax"]
    return jax.device_put(jax.random.wrap_key_data(values, impl=impl), placement)


def is_spread(leaf: Any) -> bool:
    """Tell whether it is an array, or describes one, on devices of other processes too."""
    is_array = arrays.is_jax(leaf) and not is_variable(leaf)
    if not is_array and not arrays.is_instance(leaf, "jax", "ShapeDtypeStruct"):
        return False
    sharding = getattr(leaf, "sharding", None)
    if isinstance(getattr(sharding, "mesh", None), sys.modules["jax"].sharding.AbstractMesh):
        return False
    return sharding is not None and not sharding.is_fully_addressable


def _sharded(whole: Saveable, leaf: Any, impl: Any) -> Saveable:
    jax, sharding, shape = sys.modules["jax"], leaf.sharding, whole.info.shape
    regions = {}
    for device, index in sharding.addressable_devices_indices_map(leaf.shape).items():
        # The integers behind a random key add axes, which are never cut.
        cuts = [
            range(n)[index[axis] if axis < len(index) else slice(n)] for axis, n in enumerate(shape)
        ]
        regions[device] = Region(tuple(cut.start for cut in cuts), tuple(map(len, cuts)))
    if not regions:
        raise ValueError("this process is not in its mesh. Leave it out of this process's tree")

    def fetch(device: Any) -> Array:
        (data,) = (each.data for each in leaf.addressable_shards if each.device == device)
        return arrays.from_jax_shard(data if impl is None else jax.random.key_data(data))

    pieces = {region: Piece(partial(fetch, d), copies=True) for d, region in regions.items()}

    def make(*shards: Array) -> Any:
        values = dict(zip(pieces, shards, strict=True))
        alone = partial(jax.sharding.SingleDeviceSharding, memory_kind=sharding.memory_kind)
        parts = [_put(values[region], alone(device), impl) for device, region in regions.items()]
        return jax.make_array_from_single_device_arrays(leaf.shape, sharding, parts)

    owner = frozenset(device.process_index for device in sharding.device_set)
    return replace(whole, pieces=pieces, make=whole.make and make, is_sharded=True, owner=owner)


def _key_form(keys: Any) -> tuple[Any, Any]:
    """Return the shape and dtype of the integers behind typed random keys, and their generator."""
    jax, impls = sys.modules["jax"], []

    def data_of(traced: Any) -> Any:
        impls.append(jax.random.key_impl(traced))
        return jax.random.key_data(traced)

    return jax.eval_shape(data_of, keys), impls[0]


def is_variable(node: object) -> bool:
    return arrays.is_instance(node, "flax.nnx", "Variable")


def tree_leaves(node: object) -> list[Any]:
    """Return the leaves of a pytree, or none if JAX is not loaded."""
    return sys.modules["jax.tree_util"].tree_leaves(node) if "jax.tree_util" in sys.modules else []


def _branch_of(node: Any) -> Branch | None:
    """Open one level of a registered pytree."""
    tree_util = sys.modules.get("jax.tree_util")
    if tree_util is None or isinstance(node, collections.defaultdict):
        return None
    pairs, treedef = tree_util.tree_flatten_with_path(node, is_leaf=lambda each: each is not node)
    if pairs and not pairs[0][0]:
        return None
    children = {name_of(path[0]): child for path, child in pairs}
    if len(children) != len(pairs):
        raise ValueError("several of its children have one name. Register it with distinct keys")

    def build(new: Mapping[Any, Any]) -> Any:
        return treedef.unflatten([new[name] for name in children])

    def load(new: Mapping[Any, Any]) -> None:
        node.update_from_state(build(new))

    is_model = any(arrays.is_instance(node, "flax.nnx", name) for name in ("Module", "Optimizer"))
    return Branch(
        children=children,
        build=build,
        load=load if is_variable(node) else None,
        is_model=is_model,
        has_optimizer=is_model and hasattr(node, "opt_state"),
    )


class JaxAdapter(Adapter):
    def saveable(self, leaf: Any) -> Saveable | None:
        return saveable_of(leaf)

    def branch(
        self, node: Any, path: Path, as_objects: bool, restoring: Restoring | None
    ) -> Branch | None:
        if isinstance(node, Variables):
            children = sys.modules["jax"].tree_util.tree_map(lambda leaf: leaf, node.tree)
            return Branch(children=children, load=node.load, is_model=True)
        return _branch_of(node)

    def runner(self, model: Any, forward: Forward | None) -> Runner | None:
        from tensorkeep.runtime.frameworks.flax_runner import LinenRunner, NnxRunner

        if arrays.is_instance(model, "flax.nnx", "Module"):
            return NnxRunner(model, forward)
        if arrays.is_instance(model, "flax.linen", "Module"):
            if model.scope is None:
                raise ValueError("a Linen module has no weights. Give (module, variables)")
            return LinenRunner.of_bound(model, forward)
        if isinstance(model, Mapping) and forward and "jax" in sys.modules:
            is_linen = arrays.is_instance(forward, "flax.linen", "Module")
            return LinenRunner(model, getattr(forward, "apply" if is_linen else "__call__"))
        return None

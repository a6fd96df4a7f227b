"""torch tensors, modules and optimizers."""

from __future__ import annotations

import copy
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from tensorkeep.dtypes import Array
from tensorkeep.regions import Region
from tensorkeep.runtime.frameworks import arrays, dtensor
from tensorkeep.runtime.frameworks.cells import SPREAD, Branch, Cell
from tensorkeep.tensors import TensorInfo
from tensorkeep.text import quoted

#: The state that has a value for each element of its parameter.
_ELEMENTWISE = frozenset(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf", "momentum_buffer", "square_avg"}
    | {"grad_avg", "acc_delta", "sum", "ax", "prev", "step_size", "variance"}
)
#: Options that torch has added over time, or that a scheduler adds, so that a file may lack them.
_OPTIONAL = frozenset(
    {"maximize", "foreach", "capturable", "differentiable", "fused", "decoupled_weight_decay"}
    | {"initial_lr", "param_names"}
)


def is_module(node: object) -> bool:
    return arrays.is_instance(node, "torch.nn", "Module")


def is_optimizer(node: object) -> bool:
    return arrays.is_instance(node, "torch.optim", "Optimizer")


def cell_of(tensor: Any) -> Cell | None:
    if not arrays.is_torch(tensor):
        return None
    return _sharded_cell(tensor) if dtensor.is_dtensor(tensor) else _plain_cell(tensor)


def _plain_cell(tensor: Any) -> Cell:
    info = arrays.torch_info(tensor)
    read: Callable[[], Array] | str = partial(arrays.from_torch, tensor)
    store: Callable[[Array], None] | str = partial(_store, tensor)
    if tensor.is_meta:
        read = store = "it is on the meta device, and has no values. Call to_empty(device=...)"
    elif any(n > 1 and not step for n, step in zip(info.shape, tensor.stride(), strict=True)):
        store = "it is expanded, so its elements share memory. Give a contiguous copy"
    return Cell(
        info=info,
        read=read,
        store=store,
        make=partial(_like, tensor),
        identity=identity(tensor),
        copies=tensor.device.type != "cpu",
        framework="torch",
    )


def _sharded_cell(tensor: Any) -> Cell:
    region, local = dtensor.region_of(tensor), dtensor.local(tensor)
    own = _plain_cell(local)

    def store(values: Mapping[Region, Array]) -> None:
        _store(local, values[region])

    def make(values: Mapping[Region, Array]) -> Any:
        shard = arrays.to_torch(values[region], None if local.is_meta else local.device)
        return _as_trainable(tensor, dtensor.around(shard, tensor))

    return replace(
        own,
        info=TensorInfo(own.info.dtype, tuple(tensor.shape)),
        read=SPREAD if callable(own.read) else own.read,
        store=store if callable(own.store) else own.store,
        make=make,
        identity=identity(tensor),
        shards={region: partial(arrays.from_torch, local)},
    )


def sharded_state(
    optimizer: Any, stored: Any, own: Mapping[Any, Any]
) -> Iterator[tuple[Any, str, Cell | None]]:
    """Give the number, the name and a cell for each stored tensor that belongs to a DTensor.

    It is laid out as the optimizer's `own` state has it, or else as its parameter. If neither can
    tell, the cell is None.
    """
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    numbers = [each for group in stored["param_groups"] for each in group.get("params", ())]
    for place, (number, parameter) in enumerate(zip(numbers, parameters, strict=True)):
        state = stored.get("state", {}).get(number, {}) if dtensor.is_dtensor(parameter) else {}
        for name, cell in state.items():
            if not isinstance(cell, Cell) or name == "step":
                continue
            known = (own.get(place, {}).get(name), parameter)
            like = next(
                (t for t in known if arrays.is_torch(t) and t.shape == cell.info.shape), None
            )
            if dtensor.is_dtensor(like):
                found = _sharded_cell(like.detach())  # type: ignore[union-attr]
                yield number, name, replace(cell, make=found.make, shards=found.shards)
            elif like is None and cell.info.shape:
                yield number, name, None


def identity(tensor: Any) -> object:
    if dtensor.is_dtensor(tensor):
        return identity(dtensor.local(tensor)), tensor.shape, tensor.placements
    if tensor.is_meta or not tensor.numel():
        return id(tensor)
    form = (tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
    return tensor.device, tensor.data_ptr(), form


def _store(tensor: Any, values: Array) -> None:
    torch = sys.modules["torch"]
    with torch.inference_mode() if tensor.is_inference() else torch.no_grad():
        tensor.copy_(arrays.to_torch(values))


def _like(tensor: Any, values: Array) -> Any:
    return _as_trainable(tensor, arrays.to_torch(values, None if tensor.is_meta else tensor.device))


def _as_trainable(tensor: Any, made: Any) -> Any:
    if arrays.is_instance(tensor, "torch.nn", "Parameter"):
        return sys.modules["torch.nn"].Parameter(made, tensor.requires_grad)
    return made.requires_grad_(tensor.requires_grad)


def branch_of(module: Any) -> Branch:
    """Parameters and buffers change in place. What else the module saves, it loads itself."""
    state = module.state_dict(keep_vars=True)
    own = set(map(id, itertools.chain(module.parameters(), module.buffers())))
    rest = [name for name, value in state.items() if id(value) not in own]
    children = dict(state)
    for name in state.keys() - rest:
        try:
            children[name] = replace(cell_of(state[name]), make="it is a parameter")  # type: ignore[type-var]
        except ValueError:
            continue  # It is refused under its own key.

    def load(new: Mapping[str, Any]) -> None:
        whole = copy.copy(state)  # This keeps the versions of the layers, in `_metadata`.
        whole.update((name, new[name]) for name in rest)
        module.load_state_dict(whole, strict=False)

    return Branch(children=children, load=load if rest else None)


def without_tensors(option: Any) -> Any:
    """An option that is a tensor is replaced whole by `load_state_dict`, as a number is."""
    if type(option) is tuple:
        return tuple(map(without_tensors, option))
    return None if arrays.is_torch(option) else option


def optimizer_problems(
    optimizer: Any, stored: Any, shape_of: Callable[[object], tuple[int, ...] | None]
) -> Iterator[str]:
    """Say why a stored state_dict, whose state goes by position, is not this optimizer's."""
    groups = stored.get("param_groups") if isinstance(stored, dict) else None
    if not isinstance(groups, list) or not all(
        isinstance(group, dict) and isinstance(group.get("params", []), list) for group in groups
    ):
        yield "what is stored there is not the state of a torch optimizer"
        return
    sizes = [[len(g.get("params", ())) for g in each] for each in (groups, optimizer.param_groups)]
    if sizes[0] != sizes[1]:
        yield f"the stored groups have {sizes[0]} parameters, and this optimizer's {sizes[1]}"
        return
    for theirs, ours in zip(groups, optimizer.param_groups, strict=True):
        if lacking := sorted(optimizer.defaults.keys() - theirs.keys() - _OPTIONAL):
            kind = type(optimizer).__name__
            yield f"the stored optimizer has no {quoted(lacking)}, so it is no {kind}"
            return
        names = theirs.get("param_names"), ours.get("param_names")
        if all(names) and names[0] != names[1]:
            yield f"the stored state is for {quoted(names[0])}, not for {quoted(names[1])}"
        for number, parameter in zip(theirs.get("params", ()), ours["params"], strict=True):
            for name, value in stored.get("state", {}).get(number, {}).items():
                if name in _ELEMENTWISE and shape_of(value) not in (None, tuple(parameter.shape)):
                    yield (
                        f"the stored {name!r} of parameter {number} has shape {shape_of(value)}, "
                        f"but the parameter has {tuple(parameter.shape)}"
                    )

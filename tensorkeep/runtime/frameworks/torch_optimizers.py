"""Check a stored state_dict against a torch optimizer, and lay it out for that optimizer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tensorkeep.runtime.frameworks import arrays, dtensor, torch
from tensorkeep.saveable import Saveable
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


def is_stock(stateful: Any) -> bool:
    """Tell whether it is an optimizer, scheduler or scaler of torch's own, with no load hooks."""
    hooks = (f"_optimizer_load_state_dict_{when}_hooks" for when in ("pre", "post"))
    is_torchs = type(stateful).__module__.startswith(("torch.optim.", "torch.amp."))
    return is_torchs and not any(getattr(stateful, name, None) for name in hooks)


def parameters_of(optimizer: Any) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def without_tensors(option: Any) -> Any:
    """Return an option with None for any tensor, which `load_state_dict` replaces whole."""
    if type(option) is tuple:
        return tuple(map(without_tensors, option))
    return None if arrays.is_torch(option) else option


def groups_of(stored: Any) -> list[dict[Any, Any]] | None:
    """Return the parameter groups, if `stored` is the state_dict of a torch optimizer."""
    groups = stored.get("param_groups") if isinstance(stored, dict) else None
    if not isinstance(groups, list) or not all(
        isinstance(group, dict) and isinstance(group.get("params", []), list) for group in groups
    ):
        return None
    return groups


def held_by(stateful: Any, state: Any) -> dict[tuple[Any, ...], Any]:
    """Return the optimizer that an object is or wraps, by the path of its state in `state`."""
    if torch.is_optimizer(stateful):
        return {(): stateful}
    held = list(filter(torch.is_optimizer, getattr(stateful, "__dict__", {}).values()))
    inner = {(name,): each for name, each in state.items()} if isinstance(state, dict) else {}
    places = [path for path, each in {(): state, **inner}.items() if groups_of(each)]
    return {places[0]: held[0]} if len(places) == len(held) == 1 else {}


def reordered(stored: Any, orders: Sequence[Sequence[int]] | None) -> Any:
    """Return a state_dict with each group's parameters in a new order. torch pairs by position."""
    if not orders:
        return stored
    groups = [dict(group) for group in stored["param_groups"]]
    for group, places in zip(groups, orders, strict=True):
        for name in ("params", "param_names"):
            if isinstance(group.get(name), list) and len(group[name]) == len(places):
                group[name] = [group[name][place] for place in places]
    return {**stored, "param_groups": groups}


def problems(optimizer: Any, stored: Any) -> Iterator[str]:
    """Say why a stored state_dict, whose state goes by position, is not this optimizer's."""
    if (groups := groups_of(stored)) is None:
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
        names = theirs.get("param_names", ()), ours.get("param_names", ())
        if all(names) and names[0] != names[1]:
            yield f"the stored state is for {quoted(names[0])}, not for {quoted(names[1])}"
        for number, parameter in zip(theirs.get("params", ()), ours["params"], strict=True):
            state = {} if torch.is_lazy(parameter) else stored.get("state", {}).get(number, {})
            for name, value in state.items():
                shape = value.info.shape if isinstance(value, Saveable) else None
                if name in _ELEMENTWISE and shape not in (None, tuple(parameter.shape)):
                    yield (
                        f"the stored {name!r} of parameter {number} has shape {shape}, "
                        f"but the parameter has {tuple(parameter.shape)}"
                    )


def sharded_state(
    optimizer: Any, stored: Any, own: Mapping[Any, Any]
) -> Iterator[tuple[Any, str, Saveable | None]]:
    """Give the number, the name and a saveable for each stored tensor that belongs to a DTensor.

    It is laid out as the optimizer's `own` state has it, or else as its parameter. If neither can
    tell, the saveable is None.
    """
    parameters = parameters_of(optimizer)
    numbers = [each for group in stored["param_groups"] for each in group.get("params", ())]
    for place, (number, parameter) in enumerate(zip(numbers, parameters, strict=True)):
        state = stored.get("state", {}).get(number, {}) if dtensor.is_dtensor(parameter) else {}
        for name, saveable in state.items():
            if not isinstance(saveable, Saveable) or name == "step":
                continue
            known = (own.get(place, {}).get(name), parameter)
            like = next(
                (t for t in known if arrays.is_torch(t) and t.shape == saveable.info.shape), None
            )
            if dtensor.is_dtensor(like):
                found = torch.saveable_of(like.detach())  # type: ignore[union-attr]
                yield (
                    number,
                    name,
                    replace(saveable, make=found.make, pieces=found.pieces, is_sharded=True),
                )
            elif like is None and saveable.info.shape:
                yield number, name, None

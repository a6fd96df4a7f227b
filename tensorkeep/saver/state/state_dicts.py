"""Give the objects that load a state_dict themselves a state of the form that is stored."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from tensorkeep.runtime.frameworks import torch, torch_optimizers
from tensorkeep.runtime.frameworks.cells import Branch, Cell
from tensorkeep.runtime.frameworks.torch_modules import ModuleState
from tensorkeep.saver.state.source import ABSENT, shaped
from tensorkeep.saver.state.tree_view import TreeView
from tensorkeep.tree import Path, Ref, key_of

if TYPE_CHECKING:
    from tensorkeep.saver.state.restore_view import RestoreView


def module_branch(view: RestoreView, module: ModuleState, path: Path) -> Branch:
    """Open a torch module. With `other_keys`, its own load code gets the keys that are stored."""
    branch = module.branch(restoring=True)
    if not (view.reading.other_shapes and branch.load):
        return branch
    children, scopes = branch.children, module.converting_scopes
    stored = view.source.names_in(path)
    for name in children.keys() - module.tensors.keys():
        if (state := view.source.subtree((*path, name))) is not ABSENT:
            children[name] = shaped(children[name], state, (*path, name), view.stand_in)
    if view.reading.other_keys and stored:
        for name in (n for n in stored if n not in children and n.startswith(scopes)):
            children[name] = view.stand_in(Ref(name), (*path, name))
            view.converted.append(key_of((*path, name)))
        for name in module.tensors.keys() - set(stored):
            if name.startswith(scopes) and module.tensors[name].is_floating_point():
                view.optional[key := key_of((*path, name))] = "its module's own code sets it"
                view.taken.append(key)
                view.converted.append(key)
                module.unfitting[name] = None
    return branch


def stateful_branch(view: RestoreView, stateful: Any, own: Any, path: Path) -> Branch:
    """Open an object that has `state_dict` and `load_state_dict`."""
    is_optimizer = torch.is_optimizer(stateful)
    stored, key, kind = view.source.subtree(path), key_of(path), type(stateful).__name__
    if stored is ABSENT and (own or is_optimizer):
        view.mismatch("missing", key, f"{key!r}: the checkpoint has no state for this {kind}")
        state = {}
    elif is_optimizer:
        state = _optimizer_state(view, stateful, own, stored, path)
    else:
        state = _object_state(view, own, {} if stored is ABSENT else stored, path)

    def back_up() -> Callable[[], object]:
        # An optimizer takes new tensors, but another object may load into those that it has.
        return partial(stateful.load_state_dict, own if is_optimizer else copy.deepcopy(own))

    def load(new: Any) -> None:
        for at, orders in view.reading.orders.items():
            if at == path:
                new = torch_optimizers.reordered(new, orders)
            elif at and at[:-1] == path and at not in view.branches:
                new = {**new, at[-1]: torch_optimizers.reordered(new[at[-1]], orders)}
        if view.reading.other_shapes and not is_optimizer:
            _load_other_form(stateful, own, new, view.where)
        else:
            stateful.load_state_dict(new)

    is_custom = not torch_optimizers.is_stock(stateful)
    return Branch(children=state, load=load, back_up=back_up, is_custom=is_custom)


def _object_state(view: RestoreView, own: Any, stored: Any, path: Path) -> Any:
    """Return the state_dict in the form that is stored, which `load_state_dict` will get."""
    state = shaped(own, stored, path, view.stand_in, view.reading.other_keys)
    if not isinstance(own, Mapping) or not isinstance(state, dict):
        return state
    for name in own.keys() - state.keys():
        state[name] = own[name]
        if str(name).startswith("_"):
            view.optional[key_of((*path, name))] = "private state that is not stored"
    return state


def _optimizer_state(view: RestoreView, optimizer: Any, own: Any, stored: Any, path: Path) -> Any:
    key = key_of(path)
    groups = [{**group, "params": []} for group in own["param_groups"]]
    blank = [{n: torch_optimizers.without_tensors(x) for n, x in g.items()} for g in groups]
    state = shaped({"state": {}, "param_groups": blank}, stored, path, view.stand_in)
    paired = torch_optimizers.reordered(state, view.reading.orders.get(path))
    problems = list(torch_optimizers.problems(optimizer, paired, _shape_of))
    for problem in problems:
        view.mismatch("shape", key, f"{key!r}: {problem}" if key else problem)
    if problems:
        return {}
    sharded = torch_optimizers.sharded_state(optimizer, paired, own["state"])
    for number, name, cell in list(sharded):
        if cell is None:
            why = f"how to shard {name!r} is not known. Let the optimizer take a step first"
            view.mismatch("shape", key, f"{key!r}: {why}")
            return {}
        state["state"][number][name] = cell
    for at, (group, ours) in enumerate(zip(state["param_groups"], groups, strict=True)):
        for name in ours.keys() - group.keys():
            group[name] = ours[name]
            view.optional[key_of((*path, "param_groups", at, name))] = "it is not stored"
    return {"state": {}} | state


def resize(view: RestoreView, key: str, cell: Cell, path: Path) -> None:
    """Expect the stored shape of a tensor that an object's own code loads."""
    stored = view.source.tensors.get(key)
    above = (view.branches.get(path[:length]) for length in range(len(path)))
    if not stored or stored.shape == cell.info.shape or cell.shards:
        return
    if (module := view.modules.get(path[:-1])) and (name := str(path[-1])) in module.tensors:
        if name.startswith(module.converting_scopes):
            module.unfitting[name] = stored.shape
            view.cells[key] = replace(cell, info=stored, memory=None)
    elif any(branch and branch.is_custom for branch in above):
        view.cells[key] = replace(cell, info=stored, memory=None, identity=None)


def _load_other_form(stateful: Any, own: Any, new: Any, where: str) -> None:
    """Load a state, and check that the object has not broadcast or passed over what differs."""
    before, given = (TreeView(each, where).cells for each in (own, new))
    stateful.load_state_dict(new)
    after = TreeView(stateful, where).cells
    for name, cell in before.items():
        wanted, found = (each[name].info if name in each else None for each in (given, after))
        if cell.info != wanted != found:
            raise ValueError(f"its {name!r} did not take the stored form")


def _shape_of(leaf: Any) -> tuple[int, ...] | None:
    return leaf.info.shape if isinstance(leaf, Cell) else None

"""The adapter for torch, and for any object that has `state_dict` and `load_state_dict`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from tensorkeep.origin import Origin
from tensorkeep.runtime.frameworks import arrays, torch, torch_optimizers
from tensorkeep.runtime.frameworks.adapter import Adapter, Branch, has_state_dict
from tensorkeep.runtime.frameworks.restoring import Matching, Restoring
from tensorkeep.runtime.frameworks.stored import ABSENT
from tensorkeep.runtime.frameworks.torch_modules import ModuleBranch
from tensorkeep.runtime.frameworks.torch_optimizers import ParameterOrder
from tensorkeep.saveable import Saveable
from tensorkeep.tree import Path, key_of

if TYPE_CHECKING:
    from tensorkeep.runtime.tracing.runner import Forward, Runner


class TorchAdapter(Adapter):
    def saveable(self, leaf: Any) -> Saveable | None:
        return torch.saveable_of(leaf) if arrays.is_torch(leaf) else None

    def runner(self, model: Any, forward: Forward | None) -> Runner | None:
        from tensorkeep.runtime.frameworks.torch_runner import TorchRunner

        return TorchRunner(model, forward) if torch.is_module(model) else None

    def branch(
        self, node: Any, path: Path, as_objects: bool, restoring: Restoring | None
    ) -> Branch | None:
        if torch.is_module(node):
            return ModuleBranch.of(node, path, restoring)
        if not has_state_dict(node):
            return None
        state = node.state_dict()
        branch = StateDictBranch(children=state, optimizers=torch_optimizers.held_by(node, state))
        if restoring is not None:
            restoring.torch_paths.update((*path, *at) for at in branch.optimizers)
            branch.take_stored_form(node, path, restoring)
        return branch


@dataclass(kw_only=True, eq=False)
class StateDictBranch(Branch):
    """An object that loads its state itself, such as an optimizer or a scheduler."""

    #: The torch optimizer that it is or wraps, by the path of that one's state in its own.
    optimizers: Mapping[Path, Any]

    def origin(self, prefix: str, key_of: Callable[[Hashable], str]) -> Origin:
        trained = {}
        for at, optimizer in self.optimizers.items():
            identities = map(torch.identity, torch_optimizers.parameters_of(optimizer))
            if any(keys := tuple(map(key_of, identities))):
                trained[prefix + "".join(f"{step}/" for step in at)] = keys
        return Origin(trained=trained)

    def review(self, path: Path, matching: Matching) -> None:
        for at, optimizer in self.optimizers.items():
            ParameterOrder(matching, (*path, *at), optimizer).pair()

    def take_stored_form(self, stateful: Any, path: Path, restoring: Restoring) -> None:
        """Replace `children` by a state of the form that is stored, for `load_state_dict`."""
        own, is_optimizer = self.children, torch.is_optimizer(stateful)
        stored, key, kind = restoring.stored.subtree(path), key_of(path), type(stateful).__name__
        if stored is ABSENT and (own or is_optimizer):
            restoring.mismatch(
                "missing", key, f"{key!r}: the checkpoint has no state for this {kind}"
            )
            self.children = {}
        elif is_optimizer:
            self.children = _optimizer_state(restoring, stateful, own, stored, path)
        else:
            self.children = _object_state(restoring, own, {} if stored is ABSENT else stored, path)

        def back_up() -> Callable[[], object]:
            # An optimizer takes new tensors, but another object may load into those that it has.
            return partial(stateful.load_state_dict, own if is_optimizer else copy.deepcopy(own))

        def load(new: Any) -> None:
            for at in self.optimizers:
                if orders := restoring.attempt.orders.get((*path, *at)):
                    moved = torch_optimizers.reordered(new[at[0]] if at else new, orders)
                    new = {**new, at[0]: moved} if at else moved
            if restoring.attempt.other_shapes and not is_optimizer:
                _load_other_form(restoring, stateful, own, new)
            else:
                stateful.load_state_dict(new)

        self.load, self.back_up = load, back_up
        self.is_custom = not torch_optimizers.is_stock(stateful)


def _object_state(restoring: Restoring, own: Any, stored: Any, path: Path) -> Any:
    """Return the state_dict in the form that is stored, which `load_state_dict` will get."""
    state = restoring.shaped(own, stored, path, restoring.attempt.other_keys)
    if not isinstance(own, Mapping) or not isinstance(state, dict):
        return state
    for name in own.keys() - state.keys():
        state[name] = own[name]
        if str(name).startswith("_"):
            restoring.optional[key_of((*path, name))] = "private state that is not stored"
    return state


def _optimizer_state(
    restoring: Restoring, optimizer: Any, own: Any, stored: Any, path: Path
) -> Any:
    key = key_of(path)
    groups = [{**group, "params": []} for group in own["param_groups"]]
    blank = [{n: torch_optimizers.without_tensors(x) for n, x in g.items()} for g in groups]
    state = restoring.shaped({"state": {}, "param_groups": blank}, stored, path)
    if (found := torch_optimizers.groups_of(state)) and isinstance(state.get("state"), dict):
        # DCP turns the keys of "state" into text, and torch would then pair none with a parameter.
        numbers = {str(number): number for group in found for number in group.get("params", ())}
        state["state"] = {numbers.get(name, name): x for name, x in state["state"].items()}
    paired = torch_optimizers.reordered(state, restoring.attempt.orders.get(path))
    problems = list(torch_optimizers.problems(optimizer, paired))
    for problem in problems:
        restoring.mismatch("shape", key, f"{key!r}: {problem}" if key else problem)
    if problems:
        return {}
    sharded = torch_optimizers.sharded_state(optimizer, paired, own["state"])
    for number, name, saveable in list(sharded):
        if saveable is None:
            why = f"how to shard {name!r} is not known. Let the optimizer take a step first"
            restoring.mismatch("shape", key, f"{key!r}: {why}")
            return {}
        state["state"][number][name] = saveable
    for at, (group, ours) in enumerate(zip(state["param_groups"], groups, strict=True)):
        for name in ours.keys() - group.keys():
            group[name] = ours[name]
            restoring.optional[key_of((*path, "param_groups", at, name))] = "it is not stored"
    return {"state": {}} | state


def _load_other_form(restoring: Restoring, stateful: Any, own: Any, new: Any) -> None:
    """Load a state, and check that the object has not broadcast or passed over what differs."""
    before, given = map(restoring.saveables_in, (own, new))
    stateful.load_state_dict(new)
    after = restoring.saveables_in(stateful)
    for name, saveable in before.items():
        wanted, found = (each[name].info if name in each else None for each in (given, after))
        if saveable.info != wanted != found:
            raise ValueError(f"its {name!r} did not take the stored form")

"""Keep a torch optimizer's state with its parameters, although torch stores it by position."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from tensorkeep.runtime.frameworks import torch, torch_optimizers
from tensorkeep.runtime.frameworks.restoring import Matching
from tensorkeep.runtime.frameworks.stored import shaped
from tensorkeep.runtime.frameworks.torch_modules import ModuleBranch
from tensorkeep.tree import Path, key_of


@dataclass
class ParameterOrder:
    """Pairs one torch optimizer's parameters with the stored ones, by their names."""

    matching: Matching
    path: Path
    optimizer: Any

    def pair(self) -> None:
        """Note in `matching` a new order of the parameters, or why they cannot be paired."""
        path, optimizer = self.path, self.optimizer
        stored = shaped({}, self.matching.stored.subtree(path), path, lambda ref, _: ref)
        groups = torch_optimizers.groups_of(stored) or []
        ours = [group["params"] for group in optimizer.param_groups]
        if [len(group.get("params", ())) for group in groups] != list(map(len, ours)):
            return  # The view refuses this.
        if keys := self._stored_keys(groups):
            remaining = iter(keys)
            orders = [self._order([next(remaining) for _ in own], own) for own in ours]
        elif all("param_names" in group for group in (*groups, *optimizer.param_groups)):
            pairs = zip(groups, optimizer.param_groups, strict=True)
            orders = [
                _same_names(theirs["param_names"], own["param_names"]) for theirs, own in pairs
            ]
        else:
            if stored.get("state"):
                self._check_unnamed(ours)
            return
        if any(order != sorted(order) for order in orders):
            self.matching.orders[path] = orders

    def _stored_keys(self, groups: list[dict[Any, Any]]) -> Sequence[str]:
        """Return the stored key of each parameter, "" where it is unknown, or nothing."""
        source, prefix = self.matching.stored, key_of((*self.path, ""))
        count = sum(len(group.get("params", ())) for group in groups)
        for key in itertools.islice(source.keys_under((*self.path, "param_groups")), 1):
            prefix = source.stored_keys.get(key, key).removesuffix(key.removeprefix(prefix))
        keys = source.origin.trained.get(prefix, ())
        if len(keys) == count and any(map(self._tensors_of, keys)):
            return keys
        # torch.distributed has names for numbers, and named_parameters() gives "param_names".
        names = [n for group in groups for n in group.get("param_names", group.get("params", ()))]
        if len(names) == count and all(type(name) is str for name in names):
            own = set(map(torch.identity, torch_optimizers.parameters_of(self.optimizer)))
            scopes = {
                key[: key.rfind("/") + 1]
                for key, into in self.matching.takers.items()
                if into & own
            }
            for scope in sorted(scopes):
                if all(scope + name in self.matching.takers for name in names):
                    return [scope + name for name in names]
        return keys if len(keys) == count else ()

    def _tensors_of(self, key: str) -> set[Hashable]:
        """Return where a stored weight goes, or else what has its key, such as its average."""
        saveable = self.matching.saveables.get(key)
        return self.matching.takers.get(key) or (
            {saveable.identity} - {None} if saveable else set()
        )

    def _order(self, keys: list[str], parameters: list[Any]) -> list[int]:
        """Return the stored place of each parameter of one group."""
        identities = list(map(torch.identity, parameters))
        places = {identity: place for place, identity in enumerate(identities)}
        order: dict[int, int] = {}
        for stored, key in enumerate(keys):
            if tensors := self._tensors_of(key):
                free = [places[each] for each in tensors if each in places]
                if not (free := [place for place in free if place not in order]):
                    return self._refuse(key, "which that group does not train here")
                order[stored if stored in free else min(free)] = stored
        taken = set(order.values())
        left = (stored for stored in range(len(keys)) if stored not in taken)
        for place, identity in enumerate(identities):
            if place not in order:
                order[place] = stored = next(left)
                for own in self.matching.keys_by_identity.get(identity, ()) if keys[stored] else ():
                    if self.matching.sources.get(own) == (own,):
                        return self._refuse(keys[stored], f"and here it trains {own!r}")
        return [order[place] for place in range(len(keys))]

    def _refuse(self, stored: str, clause: str) -> list[int]:
        key = key_of(self.path)
        why = (
            f"{key!r} was saved with a group that trained {stored!r}, {clause}. Give it the "
            "parameters that it had, or restore the model alone"
        )
        self.matching.conflict(key, [stored], why)
        return []

    def _check_unnamed(self, groups: list[list[Any]]) -> None:
        """Check that parameters with no stored names come in the order in which they were saved."""
        key = key_of(self.path)
        places = {key: place for place, key in enumerate(self.matching.stored.origin.order)}
        for group in groups:
            wanted, found = set(map(torch.identity, group)), []
            for name, saveable in self.matching.saveables.items():
                if saveable.identity in wanted and (sources := self.matching.sources.get(name)):
                    wanted.remove(saveable.identity)
                    found += [each for each in sources if each in places]
            for first, second in itertools.pairwise(found):
                siblings = first.rpartition("/")[0] == second.rpartition("/")[0]
                if siblings and places[first] > places[second]:
                    why = (
                        f"{key!r} keeps its state by position, and {first!r} came after {second!r} "
                        "when it was saved. Restore the model alone, or declare them in that order"
                    )
                    self.matching.conflict(key, [first, second], why)
                    break
        trained = {torch.identity(each) for group in groups for each in group}
        for module in (each for each in self.matching.branches if isinstance(each, ModuleBranch)):
            own = set(map(torch.identity, module.parameters()))
            if own & trained and own - trained:
                self.matching.warnings.append(
                    f"{key!r} trains only part of its model, and the checkpoint does not name the "
                    "part that it trained. Its state was taken by position."
                )
                break


def _same_names(stored: Any, own: list[str]) -> list[int]:
    """Return the stored place of each name. The view refuses other names."""
    places = {str(name): place for place, name in enumerate(stored)} if type(stored) is list else {}
    same = places.keys() == set(own) and len(places) == len(own) == len(stored)
    return [places[name] for name in own] if same else list(range(len(own)))

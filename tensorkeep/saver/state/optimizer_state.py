"""Keep an optimizer's state with its parameters, although frameworks store it by position."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from tensorkeep import keras_layout
from tensorkeep.errors import Mismatch
from tensorkeep.runtime.frameworks import torch, torch_optimizers
from tensorkeep.saver.mapping import MapReport
from tensorkeep.saver.state.restore_view import RestoreView
from tensorkeep.saver.state.source import shaped
from tensorkeep.tree import Path, key_of


class TorchOrders:
    """Pairs the parameters of a tree's torch optimizers with the stored ones, by their names."""

    def __init__(self, view: RestoreView, report: MapReport) -> None:
        self._view, self._report = view, report
        #: As `Reading.orders`, for the optimizers whose parameters have moved.
        self.orders: dict[Path, list[list[int]]] = {}
        self.conflicts: list[Mismatch] = []
        self.warnings: list[str] = []
        if not view.optimizers:
            return
        #: The tensors of the tree that each stored key goes into.
        self._takers: dict[str, set[Hashable]] = defaultdict(set)
        tied = {key: tie for tie in view.source.reader.index.origin.ties for key in tie}
        for key, match in report.matches.items():
            if (identity := view.cells[key].identity) is not None:
                for source in (each for one in match.sources for each in tied.get(one, [one])):
                    self._takers[source].add(identity)
        for path, optimizer in view.optimizers.items():
            self._pair(path, optimizer)

    def _pair(self, path: Path, optimizer: Any) -> None:
        stored = shaped({}, self._view.source.subtree(path), path, lambda ref, _: ref)
        groups = torch_optimizers.groups_of(stored) or []
        ours = [group["params"] for group in optimizer.param_groups]
        if [len(group.get("params", ())) for group in groups] != list(map(len, ours)):
            return  # The view refuses this.
        if keys := self._stored_keys(path, groups):
            remaining = iter(keys)
            orders = [self._order(path, [next(remaining) for _ in own], own) for own in ours]
        elif all("param_names" in group for group in (*groups, *optimizer.param_groups)):
            pairs = zip(groups, optimizer.param_groups, strict=True)
            orders = [
                _same_names(theirs["param_names"], own["param_names"]) for theirs, own in pairs
            ]
        else:
            if stored.get("state"):
                self._check_unnamed(path, ours)
            return
        if any(order != sorted(order) for order in orders):
            self.orders[path] = orders

    def _stored_keys(self, path: Path, groups: list[dict[Any, Any]]) -> Sequence[str]:
        """Return the stored key of each parameter, "" where it is unknown, or nothing."""
        source, prefix = self._view.source, key_of((*path, ""))
        count = sum(len(group.get("params", ())) for group in groups)
        for key in itertools.islice(source.keys_under((*path, "param_groups")), 1):
            prefix = source.stored_keys.get(key, key).removesuffix(key.removeprefix(prefix))
        keys = source.reader.index.origin.trained.get(prefix, ())
        if len(keys) == count and any(map(self._tensors_of, keys)):
            return keys
        # torch.distributed has names for numbers, and named_parameters() gives "param_names".
        names = [n for group in groups for n in group.get("param_names", group.get("params", ()))]
        if len(names) == count and all(type(name) is str for name in names):
            own = set(
                map(torch.identity, torch_optimizers.parameters_of(self._view.optimizers[path]))
            )
            scopes = {key[: key.rfind("/") + 1] for key, into in self._takers.items() if into & own}
            for scope in sorted(scopes):
                if all(scope + name in self._takers for name in names):
                    return [scope + name for name in names]
        return keys if len(keys) == count else ()

    def _tensors_of(self, key: str) -> set[Hashable]:
        """Return where a stored weight goes, or else what has its key, such as its average."""
        cell = self._view.cells.get(key)
        return self._takers.get(key) or ({cell.identity} - {None} if cell else set())

    def _order(self, path: Path, keys: list[str], parameters: list[Any]) -> list[int]:
        """Return the stored place of each parameter of one group."""
        identities = list(map(torch.identity, parameters))
        places = {identity: place for place, identity in enumerate(identities)}
        order: dict[int, int] = {}
        for stored, key in enumerate(keys):
            if tensors := self._tensors_of(key):
                free = [places[each] for each in tensors if each in places]
                if not (free := [place for place in free if place not in order]):
                    return self._refuse(path, key, "which that group does not train here")
                order[stored if stored in free else min(free)] = stored
        taken = set(order.values())
        left = (stored for stored in range(len(keys)) if stored not in taken)
        for place, identity in enumerate(identities):
            if place not in order:
                order[place] = stored = next(left)
                for own in self._view.keys_by_identity.get(identity, ()) if keys[stored] else ():
                    if (match := self._report.matches.get(own)) and match.sources == (own,):
                        return self._refuse(path, keys[stored], f"and here it trains {own!r}")
        return [order[place] for place in range(len(keys))]

    def _refuse(self, path: Path, stored: str, clause: str) -> list[int]:
        key = key_of(path)
        why = (
            f"{key!r} was saved with a group that trained {stored!r}, {clause}. Give it the "
            "parameters that it had, or restore the model alone"
        )
        self.conflicts.append(Mismatch("ambiguous", key, (stored,), why))
        return []

    def _check_unnamed(self, path: Path, groups: list[list[Any]]) -> None:
        """With no names stored, the parameters must come in the order in which they were saved."""
        view, key = self._view, key_of(path)
        places = {key: place for place, key in enumerate(view.source.reader.index.origin.order)}
        for group in groups:
            wanted, found = set(map(torch.identity, group)), []
            for name, cell in view.cells.items():
                if cell.identity in wanted and (match := self._report.matches.get(name)):
                    wanted.remove(cell.identity)
                    found += [each for each in match.sources if each in places]
            for first, second in itertools.pairwise(found):
                siblings = first.rpartition("/")[0] == second.rpartition("/")[0]
                if siblings and places[first] > places[second]:
                    why = (
                        f"{key!r} keeps its state by position, and {first!r} came after {second!r} "
                        "when it was saved. Restore the model alone, or declare them in that order"
                    )
                    self.conflicts.append(Mismatch("ambiguous", key, (first, second), why))
                    break
        trained = {torch.identity(each) for group in groups for each in group}
        for module in view.modules.values():
            own = set(map(torch.identity, module.parameters()))
            if own & trained and own - trained:
                self.warnings.append(
                    f"{key!r} trains only part of its model, and the checkpoint does not name the "
                    "part that it trained. Its state was taken by position."
                )
                break


def _same_names(stored: Any, own: list[str]) -> list[int]:
    """Return the stored place of each name. The view refuses other names."""
    places = {str(name): place for place, name in enumerate(stored)} if type(stored) is list else {}
    same = places.keys() == set(own) and len(places) == len(own) == len(stored)
    return [places[name] for name in own] if same else list(range(len(own)))


def keras_conflicts(view: RestoreView, report: MapReport) -> Iterator[Mismatch]:
    """A Keras 3 optimizer's slots go by position, so it must train the variables that it did."""
    for group, keys in view.trained().items():
        stored = keras_layout.trained(view.source.reader.index.origin.attributes, group)
        slots = (
            k for k in report.matches if k.startswith(f"{group}/") and view.cells[k].info.shape
        )
        if not any(report.matches[key].sources == (key,) for key in slots):
            continue
        for key, theirs in zip(keys, stored, strict=False):
            if (
                theirs
                and key
                and key in report.matches
                and theirs not in report.matches[key].sources
            ):
                why = (
                    f"{group!r} keeps its slots by position, and those of {theirs!r} would go to "
                    f"{key!r}. Freeze the layers that were frozen, or restore before compiling"
                )
                yield Mismatch("ambiguous", group, (group,), why)
                break

"""Match a moving-average copy of a model, such as `model_ema`, with the model's variables."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping

from tensorkeep.graph_mapping.roles import AVERAGE_SCOPE, Purpose
from tensorkeep.graph_mapping.table import Item
from tensorkeep.text import quoted

#: What the classes that keep such a copy put around its keys.
_WRAPPER = re.compile(r"\A(?:(?:module|ema_model|shadow|_orig_mod)[/.])+")


def averaged_copies(
    labels: Mapping[Item, str], purposes: Mapping[Item, Purpose]
) -> dict[Item, Item | None]:
    """Return each average's variable, and None for the counters and settings beside the averages.

    Raises ValueError unless exactly one scope has a variable of the same shape for every average.
    """
    copies: dict[str, dict[str, Item]] = defaultdict(dict)
    model = {}
    for item, label in labels.items():
        if purposes[item].of_optimizer:
            continue
        if (scope := AVERAGE_SCOPE.match(label)) and purposes[item].role != "weight":
            copies[scope[0]][_WRAPPER.sub("", label[scope.end() :])] = item
        elif item.value is not None:
            model[label] = item
    found: dict[Item, Item | None] = {}
    for name, copy in copies.items():
        if averages := [rest for rest, item in copy.items() if purposes[item].role == "average"]:
            prefix = _prefix_of_model(name, {rest: copy[rest] for rest in averages}, model)
            for rest, item in copy.items():
                variable = model.get(prefix + rest)
                # The copy's own count of steps is not the model's.
                is_own = purposes[item].is_exact and not re.search("[/.]", rest)
                found[item] = variable if item.has_shape_of(variable) and not is_own else None
    return found


def _prefix_of_model(scope: str, averages: Mapping[str, Item], model: Mapping[str, Item]) -> str:
    first = next(iter(averages))
    starts = (label.removesuffix(first) for label in model if label.endswith(first))
    fitting = [
        start
        for start in starts
        if start[-1:] in ("", "/", ".")
        and all(item.has_shape_of(model.get(start + rest)) for rest, item in averages.items())
    ]
    # G_ema is the average of G, whatever else has the same layers.
    plain = re.sub(r"_(?:ema|swa)(?=[/.]\Z)|(?:ema|swa)_(?=\w+[/.]\Z)", "", scope)
    if len(fitting) == 1 or plain in fitting:
        return plain if plain in fitting else fitting[0]
    cause = f"could be those of {quoted(fitting)}" if fitting else "fit no model's keys and shapes"
    raise ValueError(f"the averages under {scope!r} {cause}. Use a reroot or rename rule instead")

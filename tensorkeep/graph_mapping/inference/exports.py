"""Put in doubt the weights that an exporter has changed, or may have."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from tensorkeep.graph_mapping.inference import heads, layers
from tensorkeep.graph_mapping.inference.answers import Answer, Doubt
from tensorkeep.graph_mapping.inference.evidence import Evidence
from tensorkeep.graph_mapping.table import Item, Recipe

#: Keras layers that may scale or shift. TFLite folds that into a layer, and leaves no sign of it.
_SCALING = re.compile("rescal|lambda|scalar_|tf\\.math")


def altered(
    found: Mapping[Item, Answer], source: Evidence, template: Evidence
) -> Iterator[tuple[Item, Doubt]]:
    """Give a doubt for each tensor that was changed on one side only."""
    changed, layer_kinds = dict(source.altered), template.kinds or template.groups
    for kind in [*filter(_SCALING.search, layer_kinds)][:1] if source.uses else ():
        why = f"the export may have fused the template's {kind!r} layer into it"
        changed |= {
            key: why for key, use in source.uses.items() if use.axes and not use.is_variable
        }
    for item, answer in found.items() if changed or template.altered else ():
        if isinstance(answer, Recipe) and answer.items and heads.REASON not in answer.reason:
            ours = {changed.get(layers.first_key(each)) for each in answer.items}
            for why in sorted(filter(None, ours ^ {template.altered.get(item.key)}))[:1]:
                yield item, Doubt(why, (answer,), topic=why)

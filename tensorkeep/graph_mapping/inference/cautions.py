"""Write a mapping's warnings: about weakly supported pairs, and settings that no tensor holds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from tensorkeep.graph_mapping import customs
from tensorkeep.graph_mapping.inference import heads
from tensorkeep.graph_mapping.inference.evidence import Evidence
from tensorkeep.graph_mapping.inference.groups import Group
from tensorkeep.graph_mapping.names import object_path
from tensorkeep.graph_mapping.table import Item, Recipe
from tensorkeep.text import counted, natural_order, quoted

_MAX_PAIRS_NAMED = 4
_TYPE = customs.MODEL_TYPE


def of_recipes(
    recipes: Mapping[Item, Recipe], ties: Sequence[Sequence[Sequence[Item]]]
) -> Iterator[str]:
    """Warn about rows that were reordered by head, and tied tensors with different sources.

    `ties` has the source's ties and then the template's.
    """
    if moved := [item.key for item, recipe in recipes.items() if heads.REASON in recipe.reason]:
        yield (
            f"The rows of {counted(len(moved), 'tensor')}, such as {moved[0]!r}, were moved "
            "head by head, since the names suggest that the models lay out attention differently."
        )
    firsts = {item: tie[0] for tie in ties[0] for item in tie}
    for tie in ties[1]:
        found = (each for item in tie if item in recipes for each in recipes[item].items[:1])
        sources = dict.fromkeys(firsts.get(each, each).key for each in found)
        if len(sources) > 1:
            yield (
                f"The template ties {quoted(item.key for item in tie)}, which come from "
                f"{quoted(sources)}. If those differ, untie the model, or it will load only one."
            )


def of_pairs(pairs: Sequence[Group], source: Evidence, template: Evidence) -> Iterator[str]:
    """Warn about weakly supported pairs, and about defaults that differ between frameworks."""
    weak = [[object_path(unit.key) for unit in pair.units] for pair in pairs if pair.is_weak]
    if weak:
        weak.sort(key=lambda keys: natural_order(keys[1]))
        named = quoted((f"{ours!r} to {theirs!r}" for ours, theirs in weak), _MAX_PAIRS_NAMED, str)
        grounds = "order" if any(pair.is_weak and pair.reasons for pair in pairs) else "shape"
        yield f"Little but their {grounds} pairs {named}. Check that these are the same."
    if any(pair.targets[0].purpose == "query" for pair in pairs):
        settings = [side.settings().values() for side in (source, template)]
        ours, theirs = ({repr(x[_TYPE]) for x in each if _TYPE in x} for each in settings)
        if ours and theirs and ours.isdisjoint(theirs):
            yield (
                f"The files of settings name different models, {min(ours)} and {min(theirs)}. No "
                "tensor shows whether they rotate, fuse and scale alike, so compare their outputs."
            )
    if any(use.axes and not use.is_variable for use in source.uses.values()):
        yield (
            "An exporter folds a constant factor or shift into the layer beside it. If the model's "
            "own code has one, such as x / 255, compare the outputs."
        )
    kinds = {pair.targets[0].kind for pair in pairs}
    traits = {trait for pair in pairs for trait in pair.sources[0].traits ^ pair.targets[0].traits}
    spellings = [{pair.units[side].layer.spelling for pair in pairs} for side in (0, 1)]
    crossing = any(len({unit.channels_first for unit in pair.units}) > 1 for pair in pairs)
    frameworks = {source.framework, template.framework}
    foreign = crossing or (
        spellings[0] != spellings[1] and not frameworks <= {"keras", "tensorflow"}
    )
    if spellings[0] == spellings[1] == {".weight"} or frameworks == {"torch"}:
        return
    if "norm" in kinds and foreign:
        yield "Make each norm's epsilon equal: the default is 1e-3 in Keras, and 1e-5 in torch."
    convs = (pair for pair in pairs if pair.targets[0].kind == "conv")
    if any(len({unit.channels_first for unit in pair.units}) > 1 for pair in convs):
        yield (
            "Make padding and strides equal: with a stride, TensorFlow's 'same' pads unevenly, "
            "and torch's padding does not."
        )
    if kinds & {"lstm", "gru"} and foreign:
        yield "Make the gates' activation equal: it was hard_sigmoid by default before Keras 2.3."
    if "forget bias" in traits:
        yield "The TensorFlow 1 LSTM cell was taken to have its default forget_bias of 1."

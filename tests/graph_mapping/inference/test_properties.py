"""However layers are renamed, shuffled and removed, no tensor is given a wrong value."""

import itertools
import re
from functools import partial

import numpy as np
import pytest

from tests.graph_mapping.architectures import (
    DECODER,
    RESIDUAL,
    decoder,
    habit,
    residual,
    safetensors_file,
    spelled,
    torch_file,
)
from tests.graph_mapping.habits import outcome

pytestmark = pytest.mark.slow
MODELS = {
    "decoder": (decoder, DECODER, 5),
    "residual": (residual, RESIDUAL, 3),
    "normed": (partial(residual, norms=True), RESIDUAL, 3),
}
FILES = (torch_file, safetensors_file)
NONSENSE = [a + b for a in ("oak", "elm", "fir", "yew", "ash") for b in ("wood", "leaf", "bark")]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("files", [*itertools.product(FILES, repeat=2)], ids=range(4))
def test_every_habit_maps_whole_to_every_other(name, files):
    build, table, count = MODELS[name]
    layers = build()
    for numbers in itertools.product(range(count), repeat=2):
        sides = (
            file(spelled(layers, habit(table, n))) for file, n in zip(files, numbers, strict=True)
        )
        report = outcome(*sides)
        assert not report.open, numbers
        assert not [each for each in report.warnings if "order" in each], numbers


def mutated(random, layers, names, words, *, shuffles, removes):
    """Rename some parts in every block, store the layers in another order, and leave some out."""
    for part in random.choice(list(names), random.integers(4), replace=False):
        names = names | {part: re.sub(r"[^.]*\Z", words.pop(), names[part], count=1)}
    places = list(layers)
    if shuffles and random.random() < 0.5:
        ranks = dict(zip(names, random.permutation(len(names)), strict=True))
        places.sort(key=lambda place: (*place[1:], ranks[place[0]]))
    elif shuffles:
        places = [places[n] for n in random.permutation(len(places))]
    for _ in range(removes):
        gone = places[random.integers(len(places))]
        width = random.choice([1, 3])  # A part in every block, or one layer.
        places = [place for place in places if place[:width] != gone[:width]]
    return FILES[random.integers(2)](spelled({place: layers[place] for place in places}, names))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("seed", range(10))
def test_no_change_of_names_order_or_layers_makes_a_tensor_wrong(name, seed):
    build, table, count = MODELS[name]
    random = np.random.default_rng(seed)
    for _ in range(12):
        layers, words = build(int(random.integers(1, 4))), list(random.permutation(NONSENSE))
        removes = random.permutation([0, random.integers(3)])
        sides = [
            mutated(
                random,
                layers,
                habit(table, random.integers(count)),
                words,
                shuffles=random.random() < 0.5,
                removes=each,
            )
            for each in removes
        ]
        outcome(*sides)

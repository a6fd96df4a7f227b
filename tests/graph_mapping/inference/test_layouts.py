"""The layouts, shuffles and arrangements that a forward pass chooses from, against NumPy."""

import itertools

import numpy as np
import pytest

from tensorkeep.graph_mapping.inference.arrangements import arrangements
from tensorkeep.graph_mapping.inference.layouts import Shuffle, layouts, shuffles
from tensorkeep.graph_mapping.rules.expressions import parse
from tensorkeep.graph_mapping.table import Table, Values
from tensorkeep.graph_mapping.values import Stored, evaluate
from tensorkeep.tensors import TensorInfo


def numbered(*shape, start=0):
    return np.arange(start, start + np.prod(shape), dtype="float32").reshape(shape)


def stored(arrays, side="source"):
    return [Stored(TensorInfo("float32", x.shape), key, side) for key, x in arrays.items()]


def by_its_rule(value, arrays):
    """Evaluate a value as a rules file would, from its text."""
    table = Table.of({each.key: each.info for each in stored(arrays)}, None, {})
    return evaluate(parse(str(value), table.names, "").value(Values()), lambda x: arrays[x.key])


@pytest.mark.parametrize(
    ("shape", "change"),
    [
        ((6, 6), np.transpose),
        ((3, 3, 4, 4), lambda x: x.transpose(3, 2, 0, 1)),
        ((1, 1, 4, 5), lambda x: x.transpose(3, 2, 0, 1)),
        ((3, 3, 4, 2), lambda x: x.transpose(2, 3, 0, 1).reshape(8, 1, 3, 3)),
        ((5, 3, 2, 2), lambda x: x.transpose(2, 3, 1, 0).reshape(12, 5)),
        ((6, 6), lambda x: x.reshape(2, 3, 6).transpose(0, 2, 1)),
        ((7,), lambda x: x.reshape(7, 1, 1)),
    ],
)
def test_each_usual_layout_is_offered_once(shape, change):
    arrays = {"w": numbered(*shape)}
    (source,), wanted = stored(arrays), change(arrays["w"])
    found = [
        by_its_rule(x.apply(source, wanted.shape), arrays) for x in layouts(shape, wanted.shape)
    ]
    assert sum(np.array_equal(each, wanted) for each in found) == 1
    assert len({each.tobytes() for each in found}) == len(found)


@pytest.mark.parametrize("axis", [0, -1])
def test_a_shuffle_moves_what_it_says(axis):
    arrays = {"w": numbered(48, 48)}
    found = shuffles({48}, {3, 6, 12})
    assert {Shuffle(12, 2, 6), Shuffle(12, 3, 2), Shuffle(48, 4, 3, 4)} <= set(found)
    for each in found:
        period, rows, columns, run = each
        order = np.arange(48).reshape(-1, period)
        span = order[:, : rows * columns * run]
        span[:] = span.reshape(-1, rows, columns, run).swapaxes(1, 2).reshape(span.shape)
        value = each.apply(*stored(arrays), axis)
        assert np.array_equal(by_its_rule(value, arrays), arrays["w"].take(order.ravel(), axis))


A, B, U, V = numbered(2, 3), numbered(2, 3, start=10), numbered(5, start=1), numbered(5) ** 2


@pytest.mark.parametrize(
    ("sources", "wanted", "is_exact"),
    [
        ({"a": A, "b": B}, [B.T, A.T], True),
        ({"a": A, "b": B}, [np.concatenate([B, A]).T], True),
        ({"ab": np.stack([A, B])}, [A.T, B.T], True),
        ({"u": U, "v": V}, [V - U], False),
        ({"u": U}, [np.ones(5), U], False),
        ({"u": U}, [U + 1], False),
        ({"a": A}, [A[1:]], False),
    ],
)
def test_an_arrangement_is_offered_and_then_comes_first(sources, wanted, is_exact):
    def offered(habits, exact):
        found = arrangements(stored(own, "template"), stored(sources), habits, exact=exact)
        for each in itertools.islice(found, 200):
            arrays = [evaluate(x, lambda x: (sources | own)[x.key]) for x in each.values]
            yield all(map(np.array_equal, arrays, wanted)), each.labels

    own = {str(n): np.full(each.shape, -1, "float32") for n, each in enumerate(wanted)}
    assert any(is_right for is_right, _ in offered({}, True)) == is_exact
    labels = next(labels for is_right, labels in offered({}, is_exact) if is_right)
    first = itertools.islice(offered(dict.fromkeys(labels, 1), is_exact), 3)
    assert any(is_right for is_right, _ in first)

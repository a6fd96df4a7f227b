"""The mechanism under every save by several processes, with one process playing all the parts."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorkeep as tk
from tensorkeep.formats import Index
from tensorkeep.formats.memory import MemoryReader
from tensorkeep.formats.storage.local import LocalStorage
from tensorkeep.saveable import Piece, Saveable
from tensorkeep.saver.engine.coordinator import coordinating, write_plan
from tensorkeep.saver.engine.strategy import BULK
from tensorkeep.saver.engine.write import Target
from tests.support import assert_same, random_tensor, snapshot


def save_in_shares(path, arrays, owners, withheld=None):
    index = Index({key: tk.TensorInfo(a.dtype.name, a.shape) for key, a in arrays.items()})
    target = Target.at(path, None, None)
    holders = {key: {r: [owner] for r, owner in found.items()} for key, found in owners.items()}
    with coordinating(target, index, holders) as coordinator:
        results = {}
        sent, plans = pickle.loads(pickle.dumps((target, coordinator.plans)))
        for process, plan in plans.items():
            own = {
                key: Saveable(
                    info=index.tensors[key],
                    pieces={r: Piece.of(r.view(arrays[key])) for r in found if found[r] == process},
                )
                for key, found in owners.items()
            }
            results[process] = write_plan(plan, MemoryReader(index, own), sent, BULK)
        results.pop(withheld, None)
        coordinator.commit(results)


@pytest.mark.parametrize("name", ["model", "model.ckpt"])
@given(data=st.data())
@pytest.mark.slow
def test_any_pieces_among_any_processes_make_the_checkpoint(tmp_path, small_blocks, name, data):
    arrays, owners = {}, {}
    for number in range(data.draw(st.integers(1, 3))):
        shape = tuple(data.draw(st.lists(st.integers(0, 9), max_size=3)))
        whole = tk.Region.whole(shape)
        pieces = list(whole.tiles(tuple(data.draw(st.integers(3, 9)) for _ in shape))) or [whole]
        arrays[f"t{number}"] = random_tensor("float32", shape, number)
        owners[f"t{number}"] = {each: data.draw(st.sampled_from([0, 2, 5])) for each in pieces}
    save_in_shares(tmp_path / name, arrays, owners)
    tk.verify(tmp_path / name)
    assert_same(tk.load(tmp_path / name), arrays)


@pytest.mark.parametrize("name", ["model", "model.ckpt"])
def test_nothing_is_committed_without_every_receipt_and_every_region(tmp_path, name):
    halves = {tk.Region((0,), (2,)): 0, tk.Region((2,), (2,)): 1}
    save_in_shares(tmp_path / name, {"w": np.arange(4)}, {"w": halves})
    before = snapshot(tmp_path)
    with pytest.raises(tk.FailedPreconditionError, match="cannot commit"):
        save_in_shares(tmp_path / name, {"w": np.ones(4)}, {"w": halves}, withheld=1)
    with pytest.raises(tk.InvalidArgumentError, match="do not make up"):
        save_in_shares(tmp_path / name, {"w": np.ones(5)}, {"w": halves})
    assert snapshot(tmp_path) == before


def test_each_share_is_synced_by_its_own_writer(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(LocalStorage, "_sync", lambda self, path, **_: synced.append(path))
    halves = {tk.Region((0,), (2,)): 0, tk.Region((2,), (2,)): 1}
    save_in_shares(tmp_path / "a", {"w": np.arange(4)}, {"w": halves})
    assert {str(each) for each in tmp_path.glob("a/data-*/**/*")} <= set(synced)

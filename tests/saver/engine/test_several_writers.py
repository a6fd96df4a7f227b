"""The mechanism under every save by several processes, with one process playing all the parts."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tensorkeep as tk
from tensorkeep.formats import Index, Storage, WriteOptions
from tensorkeep.formats.memory import MemoryReader
from tensorkeep.saver.distributed.sharing import coordinating, write_share
from tensorkeep.saver.engine.write import Target
from tests.support import assert_same, random_tensor, snapshot


def save_in_shares(path, arrays, owners, withheld=None):
    index = Index({key: tk.TensorInfo(a.dtype.name, a.shape) for key, a in arrays.items()})
    target = Target.at(path, None, WriteOptions(overwrite=True), None)
    with coordinating(target, index, owners) as plan:
        receipts = {}
        for process, share in pickle.loads(pickle.dumps(plan.shares)).items():
            own = {
                key: [(r, r.view(arrays[key])) for r, owner in found.items() if owner == process]
                for key, found in owners.items()
            }
            receipts[process] = write_share(Storage(), str(path), share, MemoryReader(index, own))
        receipts.pop(withheld, None)
        plan.commit(receipts)


@pytest.mark.parametrize("name", ["model", "model.ckpt"])
@given(data=st.data())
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
    monkeypatch.setattr(Storage, "_sync", lambda self, path, **_: synced.append(path))
    halves = {tk.Region((0,), (2,)): 0, tk.Region((2,), (2,)): 1}
    save_in_shares(tmp_path / "a", {"w": np.arange(4)}, {"w": halves})
    assert {str(each) for each in tmp_path.glob("a/data-*/**/*")} <= set(synced)

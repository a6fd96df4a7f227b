"""A restore straight into torch's memory must be what `copy_` would have done."""

import copy
import os
import tracemalloc

import pytest
import torch
from torch import nn

import tensorkeep as tk
from tensorkeep.saver.engine.read import ReadGroup
from tensorkeep.saver.state import fill_tree
from tests.support import flip_bit


@pytest.fixture(autouse=True, params=["exact", "planned"])
def _both_ways(request, monkeypatch):
    monkeypatch.setattr("tensorkeep.regions.BLOCK_BYTES", 64 << 10)
    monkeypatch.setattr("tensorkeep.executor._default_threads", lambda: 2)
    monkeypatch.setattr("tensorkeep.formats.singlefile.zips._STEP_BYTES", 64 << 10)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    if request.param == "planned":
        monkeypatch.setattr(fill_tree, "restore_exactly", lambda *_: None)


def same(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def tied_model(dtype):
    model = nn.Sequential(nn.Embedding(4096, 256), nn.BatchNorm1d(256), nn.Linear(256, 4096))
    model[2].weight = model[0].weight
    return model.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["native", "a.safetensors", "a.pt"])
def test_a_model_is_filled_without_a_copy_and_keeps_its_memory(tmp_path, dtype, name):
    tk.save(tmp_path / name, saved := tied_model(dtype))
    tk.restore(tmp_path / name, tied_model(dtype))
    model = tied_model(dtype)
    address = model[0].weight.data_ptr()
    tracemalloc.start()
    tk.restore(tmp_path / name, nn.DataParallel(model))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    same(model.state_dict(), saved.state_dict())
    assert (peak < 1 << 20, model[2].weight.data_ptr()) == (True, address)
    assert model[0].weight.untyped_storage().resizable()


def test_autograd_notices(tmp_path):
    tk.save(tmp_path, nn.Linear(256, 256))
    loss = (model := nn.Linear(256, 256))(torch.ones(256, requires_grad=True)).sum()
    tk.restore(tmp_path, model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_views_of_every_kind_get_their_values_and_no_more(tmp_path):
    def views(fill):
        around, numbers = fill(300, 400), fill(200, 200, dtype=torch.complex64)
        with torch.inference_mode():
            frozen = fill(200, 200)
        return around, {
            "part": around[10:200:2, 7:],
            "last": fill(8, 16, 16, 16).to(memory_format=torch.channels_last),
            "conjugate": numbers.conj(),
            "negative": fill(200, 200, dtype=torch.complex64).conj().imag,
            "inference": frozen,
            "empty": fill(0, 3),
            "scalar": fill(()),
        }

    tk.save(tmp_path, saved := views(torch.randn)[1])
    around, into = views(torch.zeros)
    tk.restore(tmp_path, into)
    same(into, saved)
    assert around.count_nonzero() == saved["part"].count_nonzero()


def test_a_lazy_clone_keeps_its_own_values(tmp_path):
    tk.save(tmp_path, {"w": torch.ones(200, 200)})
    twin = (weight := torch.zeros(200, 200))._lazy_clone()
    tk.restore(tmp_path, {"w": weight})
    assert (weight.all(), twin.any()) == (True, False)


def test_a_training_state_resumes_from_an_incremental_step(tmp_path):
    def start():
        model = tied_model(torch.float32)
        model[0].requires_grad_(False)
        optimizer = torch.optim.Adam(model[1].parameters())
        return {"model": model, "optimizer": optimizer}

    def step(state):
        state["optimizer"].zero_grad()
        state["model"](torch.arange(4)).square().mean().backward()
        state["optimizer"].step()

    state = start()
    with tk.CheckpointManager(tmp_path, tk.StepBasedCheckpoints(1), incremental=True) as manager:
        for number in (1, 2):
            step(state)
            manager.save(number, state)
        sizes = {1: 0, 2: 0}
        for file in tmp_path.glob("step-2/*/*/c.*"):
            sizes[file.stat().st_nlink] += file.stat().st_size
        assert sizes[1] < sizes[2] / 100
        manager.delete(1)
        manager.restore(resumed := start())
    expected = copy.deepcopy(state)
    for each in (expected, resumed):
        step(each)
    same(resumed["model"].state_dict(), expected["model"].state_dict())


def test_a_bit_that_flips_unseen_after_the_check_of_torchs_own_file_is_noticed(
    tmp_path, monkeypatch
):
    def check(self, reader, work, *rest):
        steps = real(self, reader, work, *rest)
        if work:
            before = path.stat()
            flip_bit(path, 4 * before.st_size)
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        return steps

    torch.save({"w": torch.ones(300, 300)}, path := tmp_path / "a.pt")
    real = ReadGroup.check
    monkeypatch.setattr(ReadGroup, "check", check)
    with pytest.raises(tk.InterruptedRestoreError, match="checksum"):
        tk.restore(path, {"w": torch.zeros(300, 300)})

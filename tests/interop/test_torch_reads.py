"""The real torch and Lightning load the files that we write, and resume from them."""

import collections
import zipfile

import lightning
import numpy as np
import pytest
import torch

import tensorkeep as tk
from tensorkeep.formats.pytorch.pickler import DTYPES
from tests.support import random_tensor

X = torch.linspace(-1, 1, 32).reshape(8, 4)


def bits(tensor):
    return tensor.reshape(-1).view(torch.uint8).numpy().tobytes()


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("zip64", [False, True])
def test_every_dtype_and_shape(tmp_path, small_blocks, monkeypatch, mmap, zip64):
    shapes = [(), (0, 3), (3, 0), (5,), (7, 19)]
    arrays = {f"{d}/{s}": random_tensor(d, s) for d in DTYPES for s in shapes}
    if zip64:
        monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    tk.save(tmp_path / "a.pt", arrays)
    loaded = torch.load(tmp_path / "a.pt", weights_only=True, mmap=mmap)
    assert list(loaded) == list(arrays)
    for key, array in arrays.items():
        tensor = loaded[key]
        assert (str(tensor.dtype), tensor.shape) == (f"torch.{array.dtype}", array.shape)
        assert (tensor.is_contiguous(), tensor.data_ptr() % 64) == (True, 0)
        assert not array.size or bits(tensor) == array.tobytes()


def test_values_keep_their_types(tmp_path):
    tree = {
        "plain": [None, True, 2**100, -1, 0.5, 1j, "é", b"", b"\xff", (), {4: (1,)}],
        "torch": [torch.bfloat16, torch.Size([2, 3]), torch.device("cuda:1")],
        "others": [{1, (2, "a")}, collections.Counter("aab"), collections.OrderedDict(b=1, a=2)],
    }
    tk.save(tmp_path / "a.pt", {**tree, "scalars": [np.float64(0.1), np.int8(-3)]})
    loaded = torch.load(tmp_path / "a.pt", weights_only=True)
    tree["scalars"] = [0.1, -3]
    assert loaded == tree
    assert all(list(map(type, loaded[name])) == list(map(type, tree[name])) for name in tree)


def test_a_dtype_that_was_read_as_text_is_named(tmp_path):
    torch.save({"w": X, "kind": torch.float16}, tmp_path / "a.pt")
    with pytest.warns(tk.CheckpointWarning, match="'kind'"):
        tk.convert(tmp_path / "a.pt", tmp_path / "b.pt")


def network():
    nn = torch.nn
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Sequential(nn.Linear(4, 4)))
    net[2][0].weight = net[0].weight
    return net


def job(seed):
    torch.manual_seed(seed)
    model = network()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 9))
    noise = torch.Generator().manual_seed(seed)
    return {"model": model, "optimizer": optimizer, "schedule": schedule, "noise": noise}


def train(model, optimizer, schedule, noise):
    for _ in range(3):
        optimizer.zero_grad()
        model(X + torch.rand(4, generator=noise)).square().mean().backward()
        optimizer.step()
        schedule.step()


def test_a_job_resumes_bit_for_bit(tmp_path):
    first, by_torch, by_us = job(0), job(1), job(2)
    train(**first)
    tk.save(tmp_path / "a.pt", {**first, "step": 3})
    loaded = torch.load(tmp_path / "a.pt", weights_only=True, mmap=True)
    assert loaded["step"] == 3
    assert loaded["model"]["0.weight"].data_ptr() == loaded["model"]["2.0.weight"].data_ptr()
    for name in ("model", "optimizer", "schedule"):
        by_torch[name].load_state_dict(loaded[name])
    by_torch["noise"].set_state(loaded["noise"]["state"].clone())
    tk.restore(tmp_path / "a.pt", {**by_us, "step": 0})
    for each in (first, by_torch, by_us):
        train(**each)
        assert_equal(each["model"].state_dict(), first["model"].state_dict())


def test_a_state_dict_has_its_versions(tmp_path):
    model = network()
    torch.save({"net": model.state_dict()}, tmp_path / "torch.pt")
    tk.convert(tmp_path / "torch.pt", tmp_path / "nested.pt")
    tk.save(tmp_path / "alone.pt", model)
    for state in (torch.load(tmp_path / "nested.pt")["net"], torch.load(tmp_path / "alone.pt")):
        assert type(state) is collections.OrderedDict
        assert state._metadata == model.state_dict()._metadata
        network().load_state_dict(state)


class Lit(lightning.LightningModule):
    def __init__(self, rate=0.1, sizes=(4, 4)):
        super().__init__()
        self.save_hyperparameters()
        self.net = network()

    def training_step(self, batch):
        return self.net(batch).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), self.hparams.rate)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2])]


def fit(folder, epochs, path=None):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=epochs, default_root_dir=folder, **quiet)
    trainer.fit(model := Lit(0.01), torch.utils.data.DataLoader(X, 4), ckpt_path=path)
    return model.state_dict(), trainer.checkpoint_callback.best_model_path


def test_lightning_takes_its_checkpoint_back(tmp_path):
    def converted(source, name, *rules):
        tk.convert(source, tmp_path / name, format="torch", rules=rules)
        return tmp_path / name

    weights, original = fit(tmp_path, 1)
    tk.convert(original, tmp_path / "native")
    copy = converted(tmp_path / "native", "copy.ckpt")
    assert_equal(fit(tmp_path / "a", 3, copy)[0], fit(tmp_path / "b", 3, original)[0])
    for path in (copy, converted(original, "small.ckpt", tk.StripOptimizer())):
        model = Lit.load_from_checkpoint(path)
        assert dict(model.hparams) == {"rate": 0.01, "sizes": (4, 4)}
        assert_equal(model.state_dict(), weights)
    moved = converted(original, "moved.ckpt", tk.Rename("state_dict/net.*", "state_dict/old.*"))
    back = converted(moved, "back.ckpt", tk.Rename("state_dict/old.*", "state_dict/net.*"))
    assert_equal(Lit.load_from_checkpoint(back).state_dict(), weights)
    assert_equal(fit(tmp_path / "d", 3, back)[0], fit(tmp_path / "e", 3, original)[0])
    half = converted(original, "half.ckpt", tk.Cast("bfloat16"))
    weight = Lit.load_from_checkpoint(half).net[0].weight.detach()
    assert_equal(weight, weights["net.0.weight"].bfloat16().float())
    fit(tmp_path / "c", 2, half)

"""What torch.jit.save and pickle.dump write of real models, against their own loaders."""

import pickle
from contextlib import closing

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax.training.train_state import TrainState
from torch import nn

import tensorkeep as tk
from tensorkeep.formats.discovery.resolve import open_reader
from tests.support import assert_same

pytestmark = [
    pytest.mark.filterwarnings("ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
    pytest.mark.filterwarnings("ignore::UserWarning:torch"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
]


class Block(nn.Module):
    maybe: torch.Tensor | None

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(2, 2, bias=False)
        self.register_buffer("count", torch.arange(2).to(torch.uint16))
        self.register_buffer("unsaved", torch.rand(2), persistent=False)
        self.register_buffer("maybe", torch.rand(2))
        self.scale = nn.Parameter(torch.rand(2, 2).T)
        self.table = torch.rand(2)
        self.tables = {"a": [torch.rand(2)]}

    def forward(self, x):
        return self.linear(x) @ self.scale + self.table


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(Block(), nn.BatchNorm1d(2))
        self.again = self.body[0]
        self.head = nn.Linear(2, 2)
        self.head.weight = self.again.linear.weight
        self.lstm = nn.LSTM(2, 2)
        self.named = nn.ModuleDict({"é-a": nn.PReLU()})

    def forward(self, x):
        return self.lstm(self.head(self.again(self.body(x))))[0]


class Assigning(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.rand(2))
        self.register_buffer("b", torch.rand(2))

    @torch.jit.export
    def __getstate__(self):
        return self.b, self.w, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[torch.Tensor, torch.Tensor, bool]):
        self.b = state[0]
        self.w = state[1]
        self.training = state[2]


class Computing(Assigning):
    @torch.jit.export
    def __setstate__(self, state: tuple[torch.Tensor, torch.Tensor, bool]):
        self.b = state[0]
        self.w = state[1] * 2
        self.training = state[2]


def origin_of(path):
    with closing(open_reader(path)) as reader:
        return reader.index.origin


def arrays(state):
    return {key: np.asarray(value.detach()) for key, value in state.items()}


def traced(model):
    return torch.jit.trace(model, torch.rand(3, 2))


WAYS = {
    "scripted": lambda path: torch.jit.script(Model()).save(path),
    "traced": lambda path: traced(Model().eval()).save(path),
    "lite": lambda path: traced(Model().eval())._save_for_lite_interpreter(path),
    "setstate": lambda path: torch.jit.script(nn.ModuleList([Assigning()])).save(path),
}


@pytest.mark.parametrize("way", WAYS)
def test_torchscript_gives_its_state_dict(tmp_path, way):
    WAYS[way](path := str(tmp_path / "model.pt"))
    origin, loaded = origin_of(path), tk.load(path)
    kept = {key: loaded[key] for key in origin.order if key not in origin.transient}
    assert_same(kept, arrays(torch.jit.load(path).state_dict()))
    if way != "setstate":
        assert ("body.0.linear.weight", "again.linear.weight", "head.weight") in origin.ties


def test_other_tensors_are_transient(tmp_path):
    torch.jit.script(block := Block()).save(path := tmp_path / "model.pt")
    assert origin_of(path).transient == ("maybe", "table", "tables/a/0")
    assert_same(tk.load(path)["tables"], {"a": [block.tables["a"][0].numpy()]})
    torch.jit.freeze(torch.jit.script(block.eval())).save(path)
    constants = torch.jit.load(path).code_with_constants[1].const_mapping
    assert_same(tk.load(path), {f"CONSTANTS.{k}": v for k, v in arrays(constants).items()})
    assert len(origin_of(path).transient) == len(constants) > 0


def test_a_computed_parameter_is_not_guessed(tmp_path):
    torch.jit.script(Computing()).save(path := tmp_path / "model.pt")
    with pytest.warns(tk.CheckpointWarning, match="Computing.*__setstate__"):
        assert list(tk.open(path).tensors) == ["state/0", "state/1"]


def test_packed_weights_are_their_parts(tmp_path):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2)))
    torch.jit.script(model).save(path := tmp_path / "model.pt")
    weight, bias = tk.load(path)["0._packed_params._packed_params"]["state"]
    assert_same(weight["int_repr"], model[0].weight().int_repr().numpy())
    assert weight["quantizer"][1:] == (model[0].weight().q_scale(), 0)
    assert_same(bias, model[0].bias().detach().numpy())


def test_other_programs_are_refused_by_name(tmp_path):
    layer = nn.Linear(2, 2)
    torch.export.save(torch.export.export(layer, (torch.rand(2),)), tmp_path / "a.pt2")
    traced(layer)._save_for_lite_interpreter(str(tmp_path / "a.ptl"), _use_flatbuffer=True)
    for name, what in (("a.pt2", "torch.export"), ("a.ptl", "flatbuffer")):
        with pytest.raises(tk.UnsupportedFormatError, match=what):
            tk.open(tmp_path / name)


@pytest.mark.parametrize("protocol", range(6))
def test_pickled_torch_tensors(tmp_path, protocol):
    model, base = nn.Sequential(nn.Linear(40, 30), nn.BatchNorm1d(30)), torch.rand(50, 60)
    views = {"view": base[3:, ::2].T, "flag": base > 0.5, "empty": base[:0]}
    tree = {"model": model, "state": model.state_dict(), **views}
    (path := tmp_path / "model.pkl").write_bytes(pickle.dumps(tree, protocol))
    state = arrays(model.state_dict())
    assert_same(tk.load(path), {"model": state, "state": state, **arrays(views)})
    assert origin_of(path).framework == "torch"


@pytest.mark.parametrize("protocol", [2, 5])
def test_pickled_train_state(tmp_path, protocol):
    kernel = jax.random.normal(jax.random.key(0), (40, 30), jnp.bfloat16)
    params = flax.core.freeze({"dense": {"kernel": kernel}})
    state = TrainState.create(apply_fn=None, params=params, tx=optax.adam(0.1))
    state = state.apply_gradients(grads=params).replace(tx=None)
    (path := tmp_path / "state.pkl").write_bytes(pickle.dumps(state, protocol))
    count, first, second = state.opt_state[0]
    expected = {
        "params/dense/kernel": state.params["dense"]["kernel"],
        "opt_state/0/0": count,
        "opt_state/0/1/dense/kernel": first["dense"]["kernel"],
        "opt_state/0/2/dense/kernel": second["dense"]["kernel"],
    }
    with tk.open(path) as checkpoint:
        found = {key: checkpoint.read(key) for key in checkpoint.tensors}
    assert_same(found, {key: np.asarray(value) for key, value in expected.items()})
    assert (tk.load(path)["step"], origin_of(path).framework) == (1, "jax")

"""tk.compare, tk.trace and a restore's check, with torch models."""

import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn

import tensorkeep as tk
from tests.interop.porting.models import (
    HEADS,
    IMAGES,
    TOKENS,
    Decoder,
    assert_same,
    copy_of,
    plain_cnn,
    trained,
)
from tests.support import ROOT


def path_of(model, *roles):
    names = []
    for role in roles:
        names.append(model.names[role])
        model = model[role]
    return ".".join(names)


def test_equal_models_are_equal():
    report = tk.compare(trained(plain_cnn()), trained(plain_cnn()), (IMAGES,))
    assert report
    assert (report.equal, report.first_difference, report.error) == (True, None, 0)
    assert [each.path for each in report.layers][:3] == ["conv1", "norm1", "act1"]
    assert str(report).endswith("The outputs are equal, to 0.0e+00 of their largest value.")
    assert pickle.loads(pickle.dumps(report)) == report


@pytest.mark.parametrize(
    ("layer", "changed", "cause"),
    [
        ("norm1", nn.BatchNorm2d(6, 1e-3), "epsilon"),
        ("norm2", nn.LayerNorm(12, 1e-3), "epsilon"),
        ("conv1", nn.Conv2d(3, 6, 3, padding=1, padding_mode="replicate"), "padding"),
        ("conv2", nn.Conv2d(6, 6, 3, padding=2), "padding"),
        ("conv3", nn.Conv2d(6, 6, 3, padding=2, dilation=2), "padding"),
        ("pool", nn.MaxPool2d(5, 4, 1), "padding"),
        ("act1", nn.LeakyReLU(), "activation"),
        ("act2", nn.ReLU(), "activation"),
        ("act2", nn.GELU("tanh"), "activation"),
    ],
)
def test_a_planted_fault_is_located(layer, changed, cause):
    report = tk.compare(trained(plain_cnn()), trained(plain_cnn(**{layer: changed})), (IMAGES,))
    assert not report
    assert (report.first_difference, report.cause) == (layer, cause)
    (marked,) = (line for line in str(report).splitlines() if "<- first difference" in line)
    assert marked.startswith(layer)
    assert len(str(report).splitlines()) < 16


def test_a_missing_activation_shows_at_the_next_layer():
    report = tk.compare(trained(plain_cnn()), trained(plain_cnn(act1=nn.Identity())), (IMAGES,))
    assert (report.first_difference, report.cause) == ("conv2", "activation")
    assert "none, where the old model has relu" in report.explanation


@pytest.mark.parametrize(
    "pair", [("q", "k"), ("k", "v"), ("gate", "up"), ("norm1", "norm2"), ("out", "down")]
)
def test_a_swapped_pair_is_located_at_its_first_layer(pair):
    old, new = trained(Decoder(1)), trained(Decoder(1))
    first, second = (new["block1"][role].weight for role in pair)
    first.data, second.data = second.data, first.data
    report = tk.compare(old, new, (TOKENS,))
    assert (report.first_difference, report.cause) == (path_of(new, "block1", pair[0]), "weight")
    assert f"in '{path_of(new, 'block1', pair[1])}.weight', so the two may be" in report.explanation


def test_a_transposed_kernel_and_a_rotary_layout_are_orders_of_channels():
    old, new = trained(Decoder(1)), trained(Decoder(1))
    new["block2"]["up"].weight.data = new["block2"]["up"].weight.data.T.clone()
    report = tk.compare(old, new, (TOKENS,))
    assert (report.first_difference, report.cause) == (
        path_of(new, "block2", "up"),
        "channel order",
    )
    report = tk.compare(old, trained(Decoder(1, rotary="pairs")), (TOKENS,))
    assert (report.first_difference, report.cause) == (path_of(new, "block0", "q"), "channel order")
    assert f"heads={HEADS}" in report.explanation


def test_a_wrong_number_of_heads_is_located():
    old, new = (trained(Decoder(1, rotary=None)) for _ in range(2))
    new["block1"].size = 4
    report = tk.compare(old, new, (TOKENS,))
    assert (report.first_difference, report.cause) == (path_of(new, "block1"), "attention")


def test_a_wrong_weight_of_a_layer_that_is_never_called_is_located():
    def model():
        return trained(nn.Sequential(nn.TransformerEncoderLayer(16, 2, 24, batch_first=True)))

    new = model()
    new[0].self_attn.out_proj.bias.data.zero_()
    report = tk.compare(model(), new, (IMAGES[0],))
    assert (report.first_difference, report.cause) == ("0.self_attn.out_proj", "weight")


def test_a_difference_that_a_later_layer_undoes_is_none():
    old, new = trained(Decoder(1)), trained(Decoder(1))
    order = torch.arange(32).reshape(HEADS, -1).roll(1, 0).flatten()
    for role in "qkv":
        new["block0"][role].weight.data = new["block0"][role].weight.data[order]
    new["block0"]["out"].weight.data = new["block0"]["out"].weight.data[:, order]
    new["block1"]["v"].weight.data *= 2
    new["block1"]["out"].weight.data /= 2
    report = tk.compare(old, new, (TOKENS,))
    assert (report.equal, report.first_difference) == (True, None)
    assert {"equal", "reordered", "differs"} == {each.verdict for each in report.layers}
    new["block2"]["norm1"].eps = 0.05
    assert tk.compare(old, new, (TOKENS,)).first_difference == path_of(new, "block2", "norm1")


def test_outputs_are_paired_by_name_or_in_order_and_a_mask_sets_no_scale():
    model = trained(plain_cnn())

    def compared(old, new, **options):
        return tk.compare(
            (model, lambda m, x: old(m(x))), (model, lambda m, x: new(m(x))), IMAGES, **options
        )

    assert compared(lambda y: {"a": y, "b": -y}, lambda y: {"b": -y, "a": y})
    assert compared(lambda y: {"loss": y.sum(), "logits": y}, lambda y: y).notes
    assert not compared(lambda y: (y, -y), lambda y: (-y, y))
    assert not compared(lambda y: y, lambda y: y.flip(1))
    assert "has the shape (2, 3)" in str(compared(lambda y: y, lambda y: y[:, :3]))
    mask = torch.tensor([True, False, False, False])
    assert not compared(
        lambda y: y.masked_fill(mask, -1e9), lambda y: (y + 0.1).masked_fill(mask, -1e9)
    )
    assert compared(lambda y: y.masked_fill(mask, -np.inf), lambda y: y.masked_fill(mask, -np.inf))
    assert not compared(lambda y: y, lambda y: y * np.nan)
    assert compared(lambda y: y, lambda y: y + 0.01, atol=0.02)
    assert not compared(lambda y: y, lambda y: y + 1e-6, rtol=0, atol=0)


class Noisy(nn.Linear):
    def forward(self, x):
        return nn.functional.dropout(super().forward(x), 0.5)


@pytest.mark.parametrize("call", [tk.compare, tk.port])
def test_what_proves_nothing_is_refused(call):
    x, plain = IMAGES[0, 0], nn.Linear(16, 9, False)
    for old, new, example, why in [
        (plain, plain, x * np.nan, "old has NaN"),
        (plain, plain, x * 0, "outputs of old do not depend on its weights"),
        ((plain, lambda m, x: m(x) * 0 + x[:, :9]), plain, x, "do not depend on its weights"),
        ((plain, lambda m, x: m(x).argmax(1)), plain, x, "no floating-point outputs"),
        (Noisy(16, 9), plain, x, "old is not deterministic"),
        (nn.Linear(16, 9), Noisy(16, 9), x, "new is not deterministic"),
        (plain, nn.Linear(5, 9), x, "new failed on the example .*new_example"),
        (plain, plain.state_dict(), x, "new is no model, but of type OrderedDict"),
        (plain, nn.Linear(16, 9, device="meta"), x, "meta device"),
    ]:
        with pytest.raises(tk.InvalidArgumentError, match=why):
            call(old, new, (example,))


@pytest.mark.parametrize("call", [tk.compare, tk.port])
def test_modes_hooks_buffers_random_state_and_the_example_stay_as_they_were(call):
    def draws(module, inputs):
        random.random(), np.random.rand(), torch.rand(1), inputs[0].mul_(2)
        module.norm1.num_batches_tracked += 1

    def state():
        modules = [*old.modules(), *new.modules()]
        own = [
            (x.training, len(x._forward_hooks), len(x._forward_pre_hooks), set(vars(x)))
            for x in modules
        ]
        generators = (
            random.getstate(),
            np.random.get_state()[1:3][1],
            torch.get_rng_state().tolist(),
        )
        flags = (
            torch.is_grad_enabled(),
            torch.backends.mkldnn.enabled,
            torch.backends.mha.get_fastpath_enabled(),
        )
        return own, generators, flags, [set(vars(type(x))) for x in modules], example.tolist()

    old, new, example = trained(plain_cnn()), trained(plain_cnn()), IMAGES.clone()
    old.conv2.eval()
    for model in (old, new):
        model.register_forward_pre_hook(draws)
    before, weights = state(), copy_of(old)
    assert call(old, new, (example,))
    assert state() == before
    assert_same([old.state_dict(), new.state_dict()], [weights] * 2)


@pytest.mark.parametrize("name", ["trace", "trace.safetensors", "trace.npz"])
def test_a_trace_stands_in_for_the_old_model(name, tmp_path):
    old, new = trained(Decoder(1, "by head")), Decoder(20, "by head", "pairs")
    tk.trace(old, {"tokens": TOKENS}, path := tmp_path / name)
    assert tk.verify(path).checksummed
    key, weight = next(iter(old.state_dict().items()))
    with tk.open(path) as stored:
        assert np.array_equal(stored.read(key), weight)
    assert not tk.compare(path, new)
    expected = tk.port(old, other := Decoder(20, "by head", "pairs"), (TOKENS,)).matches
    assert tk.port(path, new, (TOKENS.numpy(),)).matches == expected
    assert_same(new.state_dict(), other.state_dict())
    new["block1"]["norm2"].eps = 0.01
    report = tk.compare(str(path), new, (TOKENS,))
    assert (report.first_difference, report.cause) == (path_of(new, "block1", "norm2"), "epsilon")


def test_a_trace_refuses_another_example_and_a_plain_checkpoint_is_no_trace(tmp_path):
    model = trained(plain_cnn())
    tk.trace(model, IMAGES, tmp_path / "trace")
    with pytest.raises(tk.CheckpointExistsError):
        tk.trace(model, IMAGES, tmp_path / "trace")
    with pytest.raises(tk.InvalidArgumentError, match="traced with another example"):
        tk.compare(tmp_path / "trace", model, IMAGES + 1)
    tk.save(tmp_path / "plain", model)
    with pytest.raises(tk.InvalidArgumentError, match=r"has no forward pass.*check="):
        tk.compare(tmp_path / "plain", model, IMAGES)
    tk.convert(tmp_path / "trace", tmp_path / "cut", rules=tk.Drop("_trace/sketches"))
    with pytest.raises(tk.CheckpointError, match="_trace/sketches"):
        tk.compare(tmp_path / "cut", model)


def test_a_stored_trace_of_version_1_still_ports():
    new = Decoder(20, "vkq", "pairs")
    report = tk.port(ROOT / "tests/data/golden-trace-v1", new)
    outputs = tk.load(ROOT / "tests/data/golden-trace-v1")["_trace/outputs/0"]
    np.testing.assert_allclose(new(TOKENS).detach(), outputs, atol=1e-4)
    assert not report.unproved


def test_a_failed_check_undoes_the_whole_restore(tmp_path):
    old, new = trained(plain_cnn()).eval(), plain_cnn(act2=nn.SiLU())
    optimizer = torch.optim.Adam(old.parameters())
    old(IMAGES).sum().backward()
    optimizer.step()
    tk.save(tmp_path / "old", {"model": old, "optimizer": optimizer, "step": 1})
    state = {"model": new, "optimizer": torch.optim.Adam(new.parameters()), "step": 0}
    before, answer = copy_of(new), old(IMAGES).tolist()
    with pytest.raises(tk.MismatchError, match=r"fails the check.*Nothing was restored"):
        tk.restore(tmp_path / "old", state, check=(IMAGES, answer))
    assert_same(new.state_dict(), before)
    assert (state["step"], len(state["optimizer"].state)) == (0, 0)
    new.act2 = nn.GELU()
    tk.restore(tmp_path / "old", state, check=(IMAGES, np.float32(answer)))
    assert_same(new.state_dict(), old.state_dict())
    assert state["step"] == 1


class Heads(nn.Module):
    def __init__(self, *names):
        super().__init__()
        self.heads = nn.ModuleDict({name: nn.Linear(16, 3) for name in names})

    def forward(self, x):
        first, second = self.heads.values()
        return first(x), second(x)


def test_a_check_tells_twin_heads_apart_or_says_that_it_cannot(tmp_path):
    old, new, x = trained(Heads("tone", "topic")), Heads("mood", "genre"), IMAGES[0, 0]
    tk.save(path := tmp_path / "old.npz", {k: x.numpy() for k, x in old.state_dict().items()})
    tk.restore(path, new, infer=True, check=(x, old(x)[::-1]))
    assert_same(new.heads["mood"].weight, old.heads["topic"].weight)
    before = copy_of(trained(new, 1))
    with pytest.raises(tk.MismatchError, match=r"2 ways to fill .* all give the known outputs"):
        tk.restore(path, (new, lambda m, x: sum(m(x))), infer=True, check=(x, sum(old(x))))
    with pytest.raises(tk.MismatchError, match="in the best of 2 ways"):
        tk.restore(path, new, infer=True, check=(x, old(-x)))
    with pytest.raises(tk.InvalidArgumentError, match="the answer has NaN"):
        tk.restore(path, new, infer=True, check=(x, old(x * np.nan)))
    assert_same(new.state_dict(), before)


def test_a_mask_does_not_hide_where_the_models_part():
    def masked(model, x):
        return model(x).masked_fill(torch.arange(4) == 3, -1e9)

    old, new = trained(plain_cnn()), trained(plain_cnn(act1=nn.Tanh()))
    report = tk.compare((old, masked), (new, masked), IMAGES)
    assert (report.first_difference, report.cause) == ("act1", "activation")


def test_large_outputs_do_not_hide_a_fault_in_the_small_ones_beside_them():
    def detector(heat):
        def run(model, x):
            boxes, scores = model(x).split([4, 80], 1)
            return torch.cat([1e4 * boxes.sigmoid(), (heat * scores).softmax(1)], 1)

        return trained(nn.Linear(16, 84)), run

    assert tk.compare(detector(1), detector(1), IMAGES[0, 0])
    assert not tk.compare(detector(1), detector(1.2), IMAGES[0, 0])

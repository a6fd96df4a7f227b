"""tk.port between torch models. The right weights are worked out here, by each layer's role."""

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import tensorkeep as tk
from tests.interop.porting.models import (
    HEAD,
    HEADS,
    IMAGES,
    TOKENS,
    WIDTH,
    Decoder,
    ResNet,
    Scrambled,
    ViT,
    assert_same,
    copy_of,
    plain_cnn,
    trained,
)


def with_rotary(state, layout):
    sides = (2, HEAD // 2) if layout == "pairs" else (HEAD // 2, 2)

    def moved(rows):
        return rows.unflatten(0, (HEADS, *sides)).transpose(1, 2).flatten(0, 2)

    return {key: moved(x) if ".q." in key or ".k." in key else x for key, x in state.items()}


def unfused(state, by_head):
    found = {key: each for key, each in state.items() if ".qkv." not in key}
    for key in state.keys() - found.keys():
        parts = state[key].unflatten(0, (HEADS if by_head else 1, 3, -1)).unbind(1)
        found |= {key.replace("qkv", n): x.flatten(0, 1) for n, x in zip("qkv", parts, strict=True)}
    return found


@pytest.mark.parametrize("first", [True, False])
def test_a_resnet_with_its_shortcuts_in_the_other_order(first):
    old, new = trained(ResNet(1, first)), ResNet(20, not first)
    report = tk.port(old, new, (IMAGES,))
    assert_same(new.by_role(), old.by_role())
    assert not report.unproved


@pytest.mark.parametrize("order", ["qkv", "vkq", "kvq"])
@pytest.mark.parametrize(("ours", "theirs"), [("halves", "pairs"), ("pairs", "halves")])
def test_a_llama_between_the_rotary_layouts(ours, theirs, order):
    old, new = trained(Decoder(1, rotary=ours)), Decoder(20, order, theirs)
    tk.port(old, new, (TOKENS,))
    assert_same(new.by_role(), with_rotary(old.by_role(), theirs))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("by head", "vkq"), ("kvq", "by head"), ("by head", "in blocks"), ("in blocks", "by head")],
)
def test_neox_with_fused_heads(ours, theirs):
    old, new = trained(Decoder(1, ours, bias=True)), Decoder(20, theirs, bias=True)
    tk.port(old, new, (TOKENS,))
    expected = unfused(old.by_role(), ours == "by head")
    assert_same(unfused(new.by_role(), theirs == "by head"), expected)


def test_fused_heads_and_another_rotary_layout_at_once():
    old, new = trained(Decoder(1, "vkq", "halves", True)), Decoder(20, "by head", "pairs", True)
    tk.port(old, new, (TOKENS,))
    assert_same(unfused(new.by_role(), True), with_rotary(old.by_role(), "pairs"))


def test_a_vit_whose_patches_go_through_a_dense_layer():
    old, new = trained(ViT(1, "in blocks")), ViT(20, "kvq")
    tk.port(old, new, (IMAGES.numpy(),))
    expected = unfused(old.by_role(), False)
    expected["patches.weight"] = expected["patches.weight"].permute(0, 2, 3, 1).flatten(1)
    assert_same(new.by_role(), expected)


class Cells(Scrambled):
    """A bidirectional LSTM of two cells, the backward one first, with the gates as i, g, f, o."""

    def __init__(self, seed):
        layers = {f"{way}{side}": nn.Linear(6, 24) for way in "fb" for side in "ih"}
        super().__init__(seed, **layers)

    def run(self, way, steps):
        h = c = torch.zeros(len(steps[0]), 6)
        for x in steps:
            i, g, f, o = (self[f"{way}i"](x) + self[f"{way}h"](h)).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            yield (h := o.sigmoid() * c.tanh())

    def forward(self, x):
        backward = torch.stack([*self.run("b", x.flip(1).unbind(1))], 1).flip(1)
        return torch.cat([torch.stack([*self.run("f", x.unbind(1))], 1), backward], 2)


def test_a_bidirectional_lstm_with_another_order_of_gates():
    old, new = trained(nn.LSTM(6, 6, batch_first=True, bidirectional=True)), Cells(0)
    report = tk.port(old, new, (IMAGES[0, :, :5, :6],))
    for way, ending in (("f", ""), ("b", "_reverse")):
        for side, name in ((side, name) for side in "ih" for name in ("weight", "bias")):
            i, f, g, o = getattr(old, f"{name}_{side}h_l0{ending}").chunk(4)
            assert_same(getattr(new[way + side], name), torch.cat([i, g, f, o]))
    assert "Only the old model has the outputs '1/0', '1/1'." in report.warnings


def test_a_pixel_shuffle_with_its_channels_last():
    class DepthToSpace(nn.Module):
        def forward(self, x):
            x = x.unflatten(1, (2, 2, -1)).permute(0, 3, 4, 1, 5, 2)
            return x.flatten(4).flatten(2, 3)

    def model(shuffle):
        return nn.Sequential(nn.Conv2d(3, 20, 3), nn.PReLU(20), shuffle, nn.Conv2d(5, 3, 3))

    old, new = trained(model(nn.PixelShuffle(2))), model(DepthToSpace())
    tk.port(old, new, (IMAGES,))
    expected = {
        key: x if key[0] == "3" else x.unflatten(0, (5, 4)).transpose(0, 1).flatten(0, 1)
        for key, x in old.state_dict().items()
    }
    assert_same(new.state_dict(), expected)


class Branches(nn.Module):
    def __init__(self, *order):
        super().__init__()
        self.a, self.b, self.spare, self.idle = (nn.Linear(6, 6) for _ in range(4))
        self.order = order

    def forward(self, x):
        first, second = (getattr(self, name) for name in self.order)
        return nn.functional.linear(first(x).tanh(), second.weight, second.bias)


def test_equal_names_that_mislead_are_overruled_and_a_weight_read_from_outside_is_seen():
    old, new = trained(Branches("a", "b")), Branches("b", "a")
    before = copy_of(new)
    report = tk.port(old, new, (IMAGES[0, 0, :, :6],))
    assert_same(new.a.state_dict(), old.b.state_dict())
    assert_same(new.b.state_dict(), old.a.state_dict())
    unreached = {f"{layer}.{name}" for layer in ("spare", "idle") for name in ("weight", "bias")}
    assert set(report.unproved) == set(report.kept) == unreached
    assert_same(new.spare.weight, before["spare.weight"])
    assert "Unproved: spare.weight  (the example never reached it)" in str(report)


def test_weights_that_the_example_never_reaches_follow_names_that_have_held():
    old, new = trained(Branches("a", "b")), Branches("a", "b")
    report = tk.port(old, new, (IMAGES[0, 0, :, :6],))
    assert_same(new.state_dict(), old.state_dict())
    assert {key.partition(".")[0] for key in report.unproved} == {"spare", "idle"}


@pytest.mark.parametrize("projections", ["qkv", "in blocks"])
def test_one_token_does_not_prove_queries_and_keys(projections):
    old, new = trained(Decoder(1, projections)), Decoder(1, projections, "pairs")
    report = tk.port(old, new, (TOKENS[:, :1],))
    roles = ["q", "k"] if projections == "qkv" else ["qkv"]
    blocks = [(new.names[f"block{n}"], new[f"block{n}"]) for n in range(3)]
    assert set(report.unproved) == {f"{n}.{x.names[r]}.weight" for n, x in blocks for r in roles}


@pytest.mark.parametrize(
    ("layer", "changed", "cause"),
    [
        ("norm2", nn.LayerNorm(12, 1e-2), "epsilon"),
        ("conv2", nn.Conv2d(6, 6, 3, padding=1, padding_mode="reflect"), "padding"),
        ("act2", nn.SiLU(), "activation"),
    ],
)
def test_a_model_that_computes_something_else_is_refused_and_left_as_it_was(layer, changed, cause):
    old, new = trained(plain_cnn()), trained(plain_cnn(**{layer: changed}), 1)
    before = copy_of(new)
    with pytest.raises(tk.MismatchError, match=f"(?s)from '{layer}' on.*cause: {cause}") as raised:
        tk.port(old, new, (IMAGES,))
    assert [each.name for each in raised.value.mismatches] == [layer]
    assert_same(new.state_dict(), before)


def test_a_fault_in_the_last_block_of_a_scrambled_model_is_located():
    old, new = trained(Decoder(1)), Decoder(20, "vkq", "pairs")
    new["block2"]["norm2"].eps = 0.1
    with pytest.raises(
        tk.MismatchError, match=r"epsilon is 0.1, and the old model's is 1e-05"
    ) as raised:
        tk.port(old, new, (TOKENS,))
    assert (
        raised.value.mismatches[0].name == f"{new.names['block2']}.{new['block2'].names['norm2']}"
    )


def test_a_wider_tolerance_lets_a_near_activation_pass():
    old, new = trained(plain_cnn()), plain_cnn(act2=nn.GELU("tanh"))
    with pytest.raises(tk.MismatchError, match="activation"):
        tk.port(old, new, (IMAGES,))
    tk.port(old, new, (IMAGES,), rtol=1e-2)
    assert_same(new.state_dict(), old.state_dict())


def test_the_rules_convert_another_checkpoint_with_no_framework(tmp_path):
    old, new = trained(Decoder(1, "by head", bias=True)), Decoder(20, "vkq", "pairs", True)
    (tmp_path / "rules.toml").write_text(tk.port(old, new, (TOKENS,)).to_toml())
    torch.save(trained(old, seed=5).state_dict(), tmp_path / "later.pt")
    safetensors.torch.save_file(new.state_dict(), tmp_path / "template.safetensors")
    tk.convert(
        tmp_path / "later.pt",
        tmp_path / "out.safetensors",
        like=tmp_path / "template.safetensors",
        rules=tmp_path / "rules.toml",
    )
    new.load_state_dict(safetensors.torch.load_file(tmp_path / "out.safetensors"))
    assert_same(new.by_role(), with_rotary(unfused(old.by_role(), True), "pairs"))


@pytest.mark.parametrize("tied", ["old", "new", "both"])
def test_a_head_that_is_tied_on_one_side_or_both(tied, tmp_path):
    old, new = trained(Decoder(1)), Decoder(20)
    old["head"].weight.data = old["table"].weight.data.clone()
    for model in {"old": [old], "new": [new], "both": [old, new]}[tied]:
        model["head"].weight = model["table"].weight
    report = tk.port(old, new, (TOKENS,))
    assert_same(new.by_role(), old.by_role())
    (tmp_path / "rules.toml").write_text(report.to_toml())
    torch.save(old.state_dict(), tmp_path / "old.pt")
    safetensors.torch.save_model(new, tmp_path / "once.safetensors")
    found = tk.infer_mapping(
        tmp_path / "old.pt", tmp_path / "once.safetensors", rules=tmp_path / "rules.toml"
    )
    assert not found.open


def test_rules_give_what_no_layout_does():
    def model():
        return nn.Sequential(nn.Linear(6, 6, False), nn.Tanh(), nn.Linear(6, 2))

    old, new, x = trained(model()), model(), IMAGES[0, 0, :, :6]
    new[0].register_forward_hook(lambda layer, inputs, output: output / 4)
    with pytest.raises(tk.MismatchError):
        tk.port(old, new, (x,))
    rule = tk.Fill("0.weight", "multiply('0.weight', full([6, 6], 4, 'float32'))")
    report = tk.port(old, new, (x,), rules=[rule])
    assert_same(new[0].weight, 4 * old[0].weight)
    assert report.matches["0.weight"].reason.startswith("rule")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("bfloat16", "bfloat16"),
        ("float32", "bfloat16"),
        ("float16", "float32"),
        ("float64", "float64"),
    ],
)
def test_other_dtypes(ours, theirs):
    old = trained(Decoder(1)).to(getattr(torch, ours))
    new = Decoder(20, "vkq", "pairs").to(dtype := getattr(torch, theirs))
    tk.port(old, new, (TOKENS,))
    expected = with_rotary(old.by_role(), "pairs")
    assert_same(new.by_role(), {key: each.to(dtype) for key, each in expected.items()})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_does_not_hide_a_layout_that_changes_little(dtype):
    old, new = trained(Decoder(1)).to(dtype), Decoder(1, rotary="pairs").to(dtype)
    for n in range(3):
        old[f"block{n}"]["q"].weight.data /= 256
    new.load_state_dict(old.state_dict())
    torch.testing.assert_close(new(TOKENS), old(TOKENS), atol=0.3, rtol=0)
    assert tk.compare(old, new, (TOKENS,)).cause == "channel order"
    assert not tk.port(old, new, (TOKENS,)).warnings
    assert_same(new.by_role(), with_rotary(old.by_role(), "pairs"))


def test_models_that_share_weights_are_refused():
    old, new = trained(Branches("a", "b")), Branches("b", "a")
    new.a = old.a
    with pytest.raises(tk.InvalidArgumentError, match="share 2 weights"):
        tk.port(old, new, (IMAGES[0, 0, :, :6],))


def test_untrained_norms_are_paired_by_their_place_and_warned_of():
    torch.manual_seed(0)
    old, new = ResNet(1, True), ResNet(20, False)
    report = tk.port(old, new, (IMAGES,))
    assert "hold one value throughout" in report.warnings[-1]
    source = trained(old).state_dict()
    new.load_state_dict({key: source[x.sources[0]] for key, x in report.matches.items()})
    assert_same(new.by_role(), old.by_role())


def test_a_new_model_of_nans_is_filled():
    old, new = trained(ViT(1, "qkv")), ViT(20, "qkv")
    for each in new.state_dict().values():
        each.fill_(np.nan)
    tk.port(old, new, (IMAGES,))
    assert_same(new.by_role(), old.by_role())


def test_experts_that_are_chosen_by_a_router():
    class Mixture(Scrambled):
        def __init__(self, seed):
            experts = {f"expert{n}": nn.Linear(WIDTH, WIDTH) for n in range(3)}
            super().__init__(seed, router=nn.Linear(WIDTH, 3), **experts)

        def forward(self, x):
            share, chosen = self["router"](x).softmax(-1).max(-1)
            result = x.clone()
            for n in chosen.unique().tolist():
                result[chosen == n] += self[f"expert{n}"](x[chosen == n]) * share[chosen == n, None]
            return result

    old, new = (nn.Sequential(Mixture(seed), Mixture(seed + 1)) for seed in (1, 20))
    tk.port(trained(old), new, (IMAGES.reshape(-1, WIDTH),))
    assert_same([each.by_role() for each in new], [each.by_role() for each in old])


def test_a_norm_between_a_flatten_and_its_dense_layer_is_reordered_too():
    class ChannelsLast(nn.Module):
        def forward(self, x):
            return x.movedim(1, -1).flatten(1)

    def model(flatten):
        return nn.Sequential(nn.Conv2d(3, 5, 4, 4), flatten, nn.BatchNorm1d(80), nn.Linear(80, 3))

    old, new = trained(model(nn.Flatten())), model(ChannelsLast())
    tk.port(old, new, (IMAGES,))
    order = torch.arange(80).reshape(5, 16).T.flatten()
    state = old.state_dict().items()
    assert_same(new.state_dict(), {k: x[..., order] if 80 in x.shape else x for k, x in state})


class Joined(Scrambled):
    """Two layers on one input, which `join` makes into the outputs."""

    def __init__(self, seed, sizes, join):
        a, b = (nn.Linear(16, size) for size in sizes)
        super().__init__(seed, a=a, b=b, head=nn.Linear(sum(sizes), 3))
        self.join = join

    def forward(self, x):
        return self.join(self["a"](x).tanh(), self["b"](x).sigmoid(), self["head"])


@pytest.mark.parametrize("sizes", [(4, 4), (3, 7)])
def test_a_concatenation_in_the_other_order(sizes):
    old = trained(Joined(1, sizes, lambda a, b, head: head(torch.cat([a, b], 1))))
    new = Joined(20, sizes, lambda a, b, head: head(torch.cat([b, a], 1)))
    tk.port(old, new, (IMAGES[0, 0],))
    expected = old.by_role() | {"head.weight": old["head"].weight.roll(sizes[1], 1)}
    assert_same(new.by_role(), expected)


def test_an_output_that_only_the_old_model_has_is_passed_over():
    old, new = (
        trained(Joined(1, (4, 4), lambda a, b, _: (a, b))),
        Joined(20, (4, 4), lambda a, b, _: b),
    )
    report = tk.port(old, new, (IMAGES[0, 0],))
    assert_same(new["b"].state_dict(), old["b"].state_dict())
    assert "Only the old model has the outputs '0'." in report.warnings


def test_twin_heads_that_are_returned_in_the_other_order_are_warned_of():
    old, new = trained(Branches()), Branches()
    report = tk.port(
        (old, lambda m, x: (m.a(x), m.b(x))),
        (new, lambda m, x: (m.b(x), m.a(x))),
        IMAGES[0, 0, :, :6],
    )
    assert_same(new.a.weight, old.b.weight)
    assert any("return their outputs in the same order" in each for each in report.warnings)


def test_a_state_that_is_read_and_then_overwritten():
    class Shifting(Scrambled):
        def __init__(self, seed):
            super().__init__(seed, **{role: nn.Linear(16, 16) for role in "abc"})

        def forward(self, x):
            state = torch.ones(len(x), 16)
            for role in "abc":
                x = self[role](x * state).tanh()
                state[:] = x + 2
            return x

    old, new = trained(Shifting(1)), Shifting(20)
    tk.port(old, new, (IMAGES[0, 0],))
    assert_same(new.by_role(), old.by_role())

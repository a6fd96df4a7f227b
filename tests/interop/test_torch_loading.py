"""A restore into torch's objects, against their own load_state_dict."""

import copy
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import tensorkeep as tk

FILES = ["native", "a.safetensors", "a.pt"]


def save(path, tree):
    if path.suffix != ".pt":
        return tk.save(path, tree)
    plain = (
        tree.state_dict()
        if isinstance(tree, nn.Module)
        else {k: v.state_dict() for k, v in tree.items()}
    )
    return torch.save(plain, path)


def same(a, b):
    a, b = (each.state_dict() if isinstance(each, nn.Module) else each for each in (a, b))
    torch.testing.assert_close(a, b, rtol=0, atol=0)


def linear():
    return nn.Linear(4, 4)


def hooked():
    def halve(module, state, prefix, *_):
        state[f"{prefix}bias"] = state[f"{prefix}bias"] / 2

    def note(module, _):
        module.seen = [*getattr(module, "seen", []), module.weight.sum().item()]

    layer = linear()
    layer.register_load_state_dict_pre_hook(halve)
    layer.register_load_state_dict_post_hook(note)
    return nn.Sequential(linear(), layer)


@pytest.mark.parametrize("name", FILES)
def test_hooks_run_once_as_in_torchs_own_load(tmp_path, name):
    save(tmp_path / name, old := hooked())
    tk.restore(tmp_path / name, ours := hooked())
    (theirs := hooked()).load_state_dict(old.state_dict())
    same(ours, theirs)
    assert ours[1].seen == theirs[1].seen


def test_an_optimizers_hook_sees_the_restored_model(tmp_path):
    def build():
        model, seen = linear(), []
        optimizer = torch.optim.SGD(model.parameters())
        optimizer.register_load_state_dict_post_hook(lambda _: seen.append(model.bias.tolist()))
        return {"model": model, "optimizer": optimizer}, seen

    (old, _), (new, seen) = build(), build()
    tk.save(tmp_path, old)
    tk.restore(tmp_path, new)
    assert seen == [old["model"].bias.tolist()]


def test_a_hook_that_raises_changes_nothing(tmp_path):
    def build():
        return {"plain": linear(), "hooked": hooked()}

    tk.save(tmp_path, build())
    before = copy.deepcopy(new := build())
    new["hooked"].register_load_state_dict_post_hook(lambda *_: 1 / 0)
    with pytest.raises(tk.InvalidArgumentError, match="'hooked' did not accept"):
        tk.restore(tmp_path, new)
    for key, model in new.items():
        same(model, before[key])


class Old(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)


class New(Old):
    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata["version"] < 2:
            state[f"{prefix}bias"] = -state[f"{prefix}bias"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("kind", [Old, New])
def test_a_layer_is_told_the_version_that_was_saved(tmp_path, name, kind):
    save(tmp_path / name, {"old": (old := nn.Sequential(kind()))})
    ours, theirs = nn.Sequential(New()), nn.Sequential(New())
    tk.restore(tmp_path / name, {"new": ours}, rules=[tk.Rename("old/**", "new/**")])
    theirs.load_state_dict(old.state_dict())
    same(ours, theirs)


def observer(used):
    found = torch.ao.quantization.PerChannelMinMaxObserver()
    if used:
        found(torch.randn(3, 4))
    return nn.Sequential(linear(), found)


def legacy_norm(old):
    with warnings.catch_warnings(action="ignore"):
        return (nn.utils if old else nn.utils.parametrizations).weight_norm(linear())


def lazy(used):
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    if used:
        model(torch.randn(5, 2))
    return model


class Extra(Old):
    def __init__(self, used):
        super().__init__()
        self.extra = torch.arange(7 * used, dtype=torch.uint8)

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("build", [observer, legacy_norm, lazy, Extra])
@pytest.mark.parametrize("alone", [False, True])
def test_a_module_converts_shapes_and_keys_as_in_torchs_own_load(tmp_path, name, build, alone):
    old, ours, theirs = build(True), build(False), build(False)
    save(tmp_path / name, {"model": old, "opt": torch.optim.SGD(old.parameters())})
    tk.restore(tmp_path / name, ours if alone else {"model": ours})
    theirs.load_state_dict(old.state_dict())
    same(ours, theirs)


class Tolerant(nn.Sequential):
    def load_state_dict(self, state):
        own = self.state_dict()
        own.update({k: v for k, v in state.items() if k in own and own[k].shape == v.shape})
        super().load_state_dict(own)


@pytest.mark.parametrize("layers", [[(4, 4), (4, 2)], [(4, 4)]])
def test_a_loader_that_passes_over_what_does_not_fit_is_no_success(tmp_path, layers):
    tk.save(tmp_path, nn.Sequential(*(nn.Linear(*sizes) for sizes in layers)))
    before = copy.deepcopy(model := Tolerant(linear(), linear()))
    with pytest.raises(tk.MismatchError, match=r"1\.weight"):
        tk.restore(tmp_path, model)
    same(model, before)


def test_a_partial_restore_hands_over_only_what_is_stored(tmp_path):
    tk.save(tmp_path, old := nn.Sequential(linear()))
    before = copy.deepcopy(model := Tolerant(linear(), linear()))
    assert set(tk.restore(tmp_path, model, partial=True).kept) == {"1.weight", "1.bias"}
    same(model, nn.Sequential(old[0], before[1]))


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.stride = linear(), torch.rand(2)
        self.register_buffer("grid", torch.rand(2), persistent=False)


def test_a_whole_pickled_module_restores_into_its_class(tmp_path):
    torch.save(old := nn.Sequential(Detector()), tmp_path / "a.pt")
    tk.restore(tmp_path / "a.pt", new := nn.Sequential(Detector()))
    same(new, old)


def job(names, declared="abc", named=False):
    model = nn.ModuleDict({name: nn.Linear(4, 4 + (name == "c")) for name in declared})
    found = [each for name in names for each in model[name].named_parameters(name)]
    optimizer = torch.optim.AdamW(found if named else [each for _, each in found])
    return {"model": model, "optimizer": optimizer}


def stepped(state):
    for each in state["model"].parameters():
        each.grad = torch.randn_like(each)
    state["optimizer"].step()
    return state


def moments(state):
    found = state["optimizer"].state
    return {name: found[x] for name, x in state["model"].named_parameters() if x in found}


@pytest.mark.parametrize("way", ["native", "shards", "converted", "param_names", "both", "ids"])
@pytest.mark.parametrize("declared", ["abc", "cba"])
def test_optimizer_state_follows_its_parameters_name(tmp_path, way, declared):
    old, path = stepped(job("abc", named=way in ("param_names", "both"))), tmp_path / "a.pt"
    if way == "native":
        tk.save(path := tmp_path / "a", old)
    elif way == "shards":
        tk.save(path := tmp_path / "a.safetensors", old, max_shard_size=200)
    elif way == "converted":
        tk.save(tmp_path / "a", {"net": old["model"], "adam": old["optimizer"]})
        rules = [tk.Rename("net/**", "model/**"), tk.Rename("adam/**", "optimizer/**")]
        tk.convert(tmp_path / "a", path := tmp_path / "b", rules=rules)
    elif way == "ids":
        named = get_optimizer_state_dict(*old.values())
        torch.save({"model": old["model"].state_dict(), "optimizer": named}, path)
    else:
        save(path, old)
    report = tk.restore(path, new := job("bca", declared, named=way == "both"))
    assert not report.warnings
    same(moments(new), moments(old))


def test_optimizer_state_of_other_parameters_is_refused(tmp_path):
    tk.save(tmp_path / "a", stepped(job("a")))
    with pytest.raises(tk.MismatchError, match=r"trained 'model/a\.weight'"):
        tk.restore(tmp_path / "a", job("b"), partial=True)

    first, second = stepped(job("a")), job("a")
    tk.save(tmp_path / "b", {"g": first["model"], "d": second["model"], "opt": first["optimizer"]})
    with pytest.raises(tk.MismatchError, match=r"trained 'g/a\.weight'"):
        tk.restore(tmp_path / "b", {"d": second["model"], "opt": second["optimizer"]})


def test_optimizer_state_with_no_names_goes_by_position_and_says_so(tmp_path):
    save(tmp_path / "a.pt", old := stepped(job("ab")))
    with pytest.raises(tk.MismatchError, match="position"):
        tk.restore(tmp_path / "a.pt", job("ba", "bac"))
    report = tk.restore(tmp_path / "a.pt", new := job("ab"))
    assert "only part of its model" in str(report)
    same(moments(new), moments(old))


def test_an_optimizer_resumes_beside_averaged_weights(tmp_path):
    old, average = stepped(job("abc")), job("abc")["model"]
    tk.save(tmp_path, old | {"ema": average})
    rules = [tk.Drop("model/**"), tk.Rename("ema/**", "model/**")]
    tk.restore(tmp_path, new := job("cab"), rules=rules)
    same(new["model"], average)
    same(moments(new), moments(old))


def test_tensors_that_overlap_are_refused_also_across_libraries(tmp_path):
    tk.save(tmp_path, [torch.ones(2, 2), torch.full((2, 2), 2.0)])
    weight = torch.zeros(2, 2)
    for other in (weight.t(), weight.numpy()):
        with pytest.raises(tk.MismatchError, match="overlaps"):
            tk.restore(tmp_path, [weight, other])
    assert not weight.any()


def test_tensors_with_no_storage_are_not_tied(tmp_path):
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    tk.save(tmp_path, [torch.full((4,), value).to("lazy") for value in (1.0, 2.0)])
    np.testing.assert_array_equal(tk.load(tmp_path), [[1] * 4, [2] * 4])
    tk.restore(tmp_path, into := [torch.zeros(4).to("lazy") for _ in range(2)])
    assert [each.cpu().tolist() for each in into] == [[1] * 4, [2] * 4]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tensor_that_wraps_others_is_refused_by_its_key(tmp_path):
    masked = torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False]))
    with pytest.raises(tk.InvalidTypeError, match="'x': this MaskedTensor"):
        tk.save(tmp_path / "a", {"x": masked})


@pytest.mark.parametrize("inside", [False, True])
def test_a_wrapped_optimizers_state_follows_names_too(tmp_path, inside):
    class Warmup:
        def __init__(self, optimizer):
            self.optimizer = optimizer

        def state_dict(self):
            state = self.optimizer.state_dict()
            return {"inner": state, "steps": 3} if inside else state

        def load_state_dict(self, state):
            self.optimizer.load_state_dict(state["inner"] if inside else state)

    def wrapped(state):
        return state | {"optimizer": Warmup(state["optimizer"])}

    tk.save(tmp_path, wrapped(old := stepped(job("ab"))))
    tk.restore(tmp_path, wrapped(new := job("ba")))
    same(moments(new), moments(old))
    with pytest.raises(tk.MismatchError, match="trained"):
        tk.restore(tmp_path, wrapped(job("a") | {"optimizer": job("ab")["optimizer"]}))


def test_a_tensor_that_a_hook_renames_away_is_still_restored(tmp_path):
    tk.save(tmp_path, old := linear())
    new = linear()
    new.register_load_state_dict_pre_hook(lambda _, state, *rest: state.update(b=state.pop("bias")))
    tk.restore(tmp_path, new)
    same(new, old)


def test_what_a_module_leaves_out_on_purpose_is_reported(tmp_path):
    class Headless(Old):
        def load_state_dict(self, state):
            super().load_state_dict({"weight": state["weight"]}, strict=False)

    tk.save(tmp_path, old := Old())
    bias = (new := Headless()).bias.clone()
    with pytest.warns(tk.CheckpointWarning, match="'bias' as it was"):
        report = tk.restore(tmp_path, new)
    assert (report.restored, list(report.kept)) == (("weight",), ["bias"])
    same(new, {"weight": old.weight.detach(), "bias": bias.detach()})


def test_a_module_that_saves_what_it_does_not_load_is_refused(tmp_path):
    class Inner(nn.Sequential):
        def state_dict(self):
            return self[0].state_dict()

    class Both(Inner):
        def load_state_dict(self, state):
            self[0].load_state_dict(state)

    tk.save(tmp_path, old := Inner(linear()))
    with pytest.raises(tk.InvalidArgumentError, match="does not load"):
        tk.restore(tmp_path, Inner(linear()))
    tk.restore(tmp_path, new := Both(linear()))
    same(new, old)

"""The real torch writes, and its own reading of the file is the answer."""

import argparse
import collections
import io
import pathlib
import sys
import zipfile

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import tensorkeep as tk
from tensorkeep.formats.discovery.resolve import open_reader
from tests.formats.pytorch.test_torch import tar_file
from tests.support import assert_same

Point = collections.namedtuple("Point", "x y")


class Marked(torch.Tensor):
    pass


class Settings(dict):
    pass


class Averager:
    def __init__(self, shadow):
        self.decay = 0.5
        self.shadow = shadow
        self.owner = self


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 4)
        self.body = nn.Sequential(nn.Conv1d(4, 4, 1, bias=False), nn.BatchNorm1d(4), nn.ReLU())
        self.again = self.body
        self.rnn = nn.LSTM(4, 3)
        self.head = nn.Linear(4, 5)
        self.head.weight = self.embed.weight
        self.scale = nn.Parameter(torch.rand(1))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[(True, 2), (False, 2), (True, 5), (False, 4)], ids=str)
def saved(request, tmp_path):
    """Saves in the zip and the legacy layout, with the default and a newer pickle protocol."""
    zipped, protocol = request.param

    def save(tree):
        path = tmp_path / "model.pt"
        torch.save(tree, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
        return path

    return save


def plain(tree):
    if isinstance(tree, torch.Tensor):
        tensor = tree.detach().resolve_conj().resolve_neg()
        name = str(tensor.dtype).removeprefix("torch.")
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.reshape(-1))
        data = flat.view(torch.uint8).numpy().tobytes()
        return np.frombuffer(data, getattr(ml_dtypes, name, name)).reshape(tensor.shape)
    if isinstance(tree, dict):
        return {name: plain(child) for name, child in tree.items()}
    return type(tree)(map(plain, tree)) if type(tree) in (list, tuple) else tree


def assert_loads(path, expected):
    assert_same(tk.load(path), expected)
    tk.verify(path)
    tk.convert(path, path.parent / "native", overwrite=True)
    assert_same(tk.load(path.parent / "native"), expected)


def test_training_checkpoint(saved):
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5])
    sum(p.sum() for p in model.parameters()).backward()
    optimizer.step()
    tree = {
        "epoch": 3,
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "schedule": schedule.state_dict(),
        "rng": torch.get_rng_state(),
        "odd": [None, float("inf"), 2**70, 1j, b"\xff\0", b"", "é\ud800", (), {}],
    }
    assert_loads(path := saved(tree), plain(tree))
    origin = open_reader(path).index.origin
    assert (origin.format, origin.framework) == ("torch", "torch")
    assert origin.order[:3] == ("model/scale", "model/embed.weight", "model/body.0.weight")
    assert ("model/embed.weight", "model/head.weight") in origin.ties


def test_every_dtype(saved):
    names = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 "
    names += "float64 complex64 complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz "
    names += "float8_e5m2fnuz float8_e8m0fnu"
    tree = {name: (torch.rand(3, 4) * 9).to(getattr(torch, name))[1:].T for name in names.split()}
    assert_loads(saved(tree), plain(tree))


@pytest.mark.usefixtures("small_blocks")
def test_views_whole_and_by_region(saved):
    base, wave = torch.rand(40, 30, 20), torch.rand(150, 70, dtype=torch.complex64)
    tree = {
        "base": base,
        "permuted": base.permute(2, 0, 1),
        "strided": base[3::7, 1:, ::3],
        "expanded": base[1, :, :1].expand(4, 30, 9),
        "overlapping": base.flatten()[:50].unfold(0, 10, 3),
        "conjugated": wave.conj(),
        "negated": wave.clone().conj().imag,
        "both": torch._neg_view(wave.conj()).T,
        "integers": torch._neg_view(torch.arange(12).reshape(4, 3)),
    }
    assert_loads(path := saved(tree), expected := plain(tree))
    with tk.open(path) as checkpoint:
        for key, array in expected.items():
            region = (slice(1, 3),) * array.ndim
            assert_same(checkpoint.read(key, region), array[region])
    assert not open_reader(path).index.origin.ties


def test_bare_tensor_and_storage(saved):
    tensor = torch.rand(2, 3)
    assert_loads(saved(tensor), plain(tensor))
    assert_loads(saved([tensor.untyped_storage()]), [plain(tensor.flatten().view(torch.uint8))])


def test_parameters_and_subclasses(saved):
    noted = nn.Parameter(torch.rand(2))
    noted.note, noted.scale = "text", torch.rand(1)
    tree = {"p": nn.Parameter(torch.rand(2)), "m": torch.rand(3).as_subclass(Marked), "n": noted}
    expected = {key: plain(torch.Tensor(value.data)) for key, value in tree.items()}
    assert_loads(saved(tree), expected | {"n.scale": plain(noted.scale)})
    with pytest.warns(tk.CheckpointWarning, match="left out"):
        tk.open(saved([noted]))


def test_numpy_values(saved):
    cube = np.arange(24, dtype=np.int16).reshape(2, 3, 4)
    arrays = {
        "rng": np.random.RandomState(0).get_state(),
        "orders": [cube, cube.T, cube.transpose(1, 2, 0), cube[:, ::2], np.zeros((0, 2))],
        "narrow": np.arange(3).astype(ml_dtypes.bfloat16),
        "rank 0": np.array(True),
    }
    others = [np.float32(0.1), np.int64(-4), np.bool_(True), np.str_("é"), np.str_("")]
    others += [np.array(["cat", "ox"]), np.array([1, "a"], object), np.dtype("f2")]
    others += [np.arange(2, dtype=">f4")]
    expected = [float(np.float32(0.1)), -4, True, "é", "", ["cat", "ox"], [1, "a"], "float16"]
    expected += [np.arange(2, dtype="f4")]
    assert_loads(saved([arrays, others]), [arrays, expected])


def test_values_of_types_that_a_tree_lacks(saved):
    tensor = torch.rand(2)
    pairs = [
        (torch.Size([2, 3]), (2, 3)),
        (torch.bfloat16, "torch.bfloat16"),
        (torch.device("cuda", 1), "cuda:1"),
        (torch.device("cpu"), "cpu"),
        ({3}, [3]),
        (frozenset("a"), ["a"]),
        (bytearray(b"\x80"), b"\x80"),
        (collections.deque([1, 2], 5), [1, 2]),
        (collections.defaultdict(list, a=[1]), {"a": [1]}),
        (Settings(w=tensor), {"w": plain(tensor)}),
        ({0.5: 1, (1, "a"): 2, None: 3}, {"0.5": 1, "(1, 'a')": 2, "None": 3}),
        (argparse.Namespace(lr=0.1), "<argparse.Namespace, not loaded>"),
        (nn.ReLU, "<torch.nn.modules.activation.ReLU, not loaded>"),
        (
            Point(tensor, 1),
            {"__class__": f"<{__name__}.Point, not loaded>", 0: plain(tensor), 1: 1},
        ),
    ]
    assert_loads(saved([given for given, _ in pairs]), [expected for _, expected in pairs])
    assert tk.load(saved([pathlib.Path("x")]))[0].endswith("Path, not loaded>")


@pytest.mark.filterwarnings("ignore:Couldn't retrieve source")
def test_whole_module_gives_its_state_dict(saved):
    model = Net()
    assert_loads(saved(model), plain(model.state_dict()))
    traced = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2)))
    assert_loads(saved(traced), plain(traced.state_dict()))
    model.head.register_buffer("mask", torch.ones(2), persistent=False)
    model.head.table, model.head.parents = torch.rand(3), [model]
    loaded = tk.load(saved({"model": model}))["model"]
    assert_same(loaded.pop("head.mask"), plain(model.head.mask))
    assert_same(loaded.pop("head.table"), plain(model.head.table))
    assert_same(loaded, plain(model.state_dict()))


def test_tensors_inside_other_objects_are_kept(saved):
    weight = nn.Parameter(torch.rand(2))
    weight.grad = torch.rand(2)
    (optimizer := torch.optim.SGD([weight], momentum=0.5)).step()
    path = saved({"ema": Averager([weight]), "optimizer": optimizer})
    loaded = tk.load(path)
    assert loaded["ema"]["__class__"] == f"<{__name__}.Averager, not loaded>"
    assert_same(loaded["ema"]["shadow"], [plain(weight)])
    momentum = tk.open(path).read("optimizer/state/<key 0>/momentum_buffer")
    assert_same(momentum, plain(optimizer.state[weight]["momentum_buffer"]))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sparse_and_quantized_tensors_come_as_their_parts(saved):
    dense = torch.rand(3, 4).round()
    coo, csr = dense.to_sparse(), dense.to_sparse_csr()
    whole = torch.quantize_per_tensor(dense, 0.25, 3, torch.qint8)
    rows = torch.quantize_per_channel(dense, torch.rand(3), torch.arange(3), 0, torch.quint8)
    halves = torch.rand(4).half().view(torch.complex32)
    path = saved({"w": dense, "coo": coo, "csr": csr, "q": whole, "rows": rows, "c": halves})
    with tk.open(path) as checkpoint:
        assert not {"coo", "csr", "q", "rows", "c"} & set(checkpoint.tensors)
        for key, tensor in {
            "w": dense,
            "coo/indices": coo.indices(),
            "coo/values": coo.values(),
            "csr/compressed_indices": csr.crow_indices(),
            "csr/plain_indices": csr.col_indices(),
            "csr/values": csr.values(),
            "q/int_repr": whole.int_repr(),
            "rows/int_repr": rows.int_repr(),
            "rows/quantizer/1": rows.q_per_channel_scales(),
            "c/bits": halves.view(torch.uint32),
        }.items():
            assert_same(checkpoint.read(key), plain(tensor))
    loaded = tk.load(path)
    assert loaded["q"]["quantizer"] == ("torch.per_tensor_affine", 0.25, 3)
    assert (loaded["csr"]["layout"], loaded["csr"]["size"]) == ("torch.sparse_csr", (3, 4))


def test_what_has_no_array_is_named(saved):
    path = saved({"m": torch.empty(3, device="meta"), "when": np.zeros(2, "M8[s]"), "n": 1})
    with pytest.warns(tk.CheckpointWarning, match="'m', 'when'"):
        assert tk.load(path)["m"] == "<meta tensor, not loaded>"


def test_storages_tagged_as_cuda(saved, monkeypatch):
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
    path = saved(tree := {"w": torch.rand(3)})
    assert b"cuda:3" in path.read_bytes()
    assert_loads(path, plain(tree))


def test_archive_without_checksums(tmp_path):
    tree, path = {"w": torch.rand(3)}, tmp_path / "model.pt"
    torch.save(tree, path)
    assert open_reader(path).checksummed
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(tree, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert not open_reader(path).checksummed
    assert_loads(path, plain(tree))


def test_archive_whose_data_was_skipped_is_not_zeros(tmp_path):
    with torch.serialization.skip_data():
        torch.save({"w": torch.rand(3)}, tmp_path / "model.pt")
    with pytest.raises(tk.CorruptCheckpointError, match="'w'"):
        tk.load(tmp_path / "model.pt")


def test_big_endian_record(tmp_path, monkeypatch):
    kinds = (torch.float32, torch.bfloat16, torch.int64, torch.complex64)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "byteorder", "big")
        torch.save([(torch.rand(2, 3) * 9).to(kind).T for kind in kinds], tmp_path / "big.pt")
    assert_loads(tmp_path / "big.pt", plain(torch.load(tmp_path / "big.pt")))


def test_archive_that_was_zipped_again(tmp_path):
    torch.save(tree := {"w": torch.rand(30, 2).T}, buffer := io.BytesIO())
    path = tmp_path / "again.bin"
    with zipfile.ZipFile(buffer) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in sorted(old.namelist()):
            new.writestr(name, old.read(name))
    assert_loads(path, plain(tree))


def test_tar_layout_as_torch_reads_it(tmp_path):
    (path := tmp_path / "old.pth").write_bytes(tar_file())
    assert_loads(path, plain(torch.load(path, weights_only=False)))

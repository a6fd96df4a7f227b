"""Checkpoints that torch.distributed.checkpoint wrote, against torch's own reading of them."""

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.utils._pytree import tree_map_only

import tensorkeep as tk
from tensorkeep import dtypes
from tensorkeep.formats.discovery.resolve import open_reader
from tests.interop import dcp_ranks, ranks, test_sharded
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:torch")
DTYPES = ("bfloat16", "float8_e4m3fn", "float8_e5m2", "complex64", "bool", "uint16", "float64")


def as_array(tensor):
    bits = tensor.resolve_conj().reshape(-1).view(torch.uint8).numpy()
    return bits.view(dtypes.numpy_dtype(str(tensor.dtype)[6:])).reshape(tensor.shape)


def assert_as_torch_reads(folder):
    dcp_to_torch_save(folder, file := folder.with_suffix(".pt"))
    expected = tree_map_only(torch.Tensor, as_array, torch.load(file, weights_only=False))
    assert_same(tk.load(folder), expected)


def run_job(scenario, folder, size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(test_sharded, "ranks", dcp_ranks)
        test_sharded.run_job(scenario, folder, size)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    run_job("saves", folder := tmp_path_factory.mktemp("dcp"), 2)
    return folder


@pytest.mark.parametrize("name", ["state", "threads", "files", "pipeline"])
def test_two_ranks_give_what_torch_gives(saved, name):
    assert_as_torch_reads(saved / name)


def test_a_model_and_its_optimizer_restore_in_a_plain_process(saved):
    state = ranks.training_state(2)
    tk.restore(saved / "state", state)
    ranks.assert_as_saved(state, saved)
    ranks.train(state)


def test_a_model_and_its_optimizer_restore_on_three_ranks(saved):
    run_job("restores", saved, 3)


def test_the_order_is_given_only_if_one_rank_had_every_tensor(saved):
    order = open_reader(saved / "threads").index.origin.order
    assert order == ("rows", "columns", "copies", "few")
    assert open_reader(saved / "pipeline").index.origin.order == ()


def test_metadata_for_each_rank_is_refused_by_name(saved):
    for path in (saved / "uncoordinated", saved / "uncoordinated/__1.metadata"):
        with pytest.raises(tk.UnsupportedFormatError, match="use_collectives=False"):
            tk.open(path)


@pytest.mark.parametrize("flatten", [True, False])
@pytest.mark.usefixtures("small_blocks")
def test_every_kind_of_value(tmp_path, flatten):
    values = torch.rand(5, 8, generator=torch.Generator().manual_seed(0))
    tree = {name: values.to(getattr(torch, name)) for name in DTYPES}
    tree |= {"scalar": torch.tensor(2.5), "empty": torch.ones(0, 3), "turned": values.t()}
    tree |= {"conjugate": (values * 1j).conj(), "numpy": np.arange(60).reshape(6, 10).T}
    tree |= {"layers": [{"w": values}, [1, values]], "by.number": {3: "x"}, "none": None}
    tree |= {"tuple": (values, {"step": 3}), "bytes": b"\0", "list": [1, 2.5]}
    planner = dcp.DefaultSavePlanner(flatten, flatten)
    dcp.save(tree, checkpoint_id=tmp_path / "dcp", planner=planner, no_dist=True)
    assert_as_torch_reads(tmp_path / "dcp")
    tk.convert(tmp_path / "dcp", tmp_path / "native")
    assert_same(tk.load(tmp_path / "native"), tk.load(tmp_path / "dcp"))


def test_a_dtype_that_numpy_lacks_gives_its_bits(tmp_path):
    bits = torch.arange(4, dtype=torch.uint8)
    dcp.save({"w": bits.view(torch.float4_e2m1fn_x2)}, checkpoint_id=tmp_path, no_dist=True)
    assert_same(tk.open(tmp_path).read("w/bits"), bits.numpy())


def test_the_safetensors_serialization_is_refused_by_name(tmp_path):
    writer = dcp.FileSystemWriter(tmp_path, serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save({"w": torch.ones(3), "step": 1}, storage_writer=writer, no_dist=True)
    with pytest.raises(tk.UnsupportedFormatError, match="SAFETENSORS"):
        tk.open(tmp_path)


def test_integer_keys_that_dcp_made_text_are_restored_as_integers(tmp_path):
    saved, state = ranks.training_state(1), ranks.training_state(2)
    for at, each in enumerate((saved, state)):
        each["schedule"] = torch.optim.lr_scheduler.MultiStepLR(each["optimizer"], [3 + at])
    ranks.train(saved)
    dcp.save(saved, checkpoint_id=tmp_path, no_dist=True)
    tk.restore(tmp_path, state)
    assert_same(ranks.gathered(state), ranks.gathered(saved))
    assert state["schedule"].milestones == {3: 1}

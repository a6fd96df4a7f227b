"""One rank of a DCP job: `python -m tests.interop.dcp_ranks SCENARIO FOLDER RANK SIZE`."""

import os
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import tensorkeep as tk
from tests.interop.ranks import assert_as_saved, gathered, join_torch, train, training_state


def as_dcp_takes_it(state):
    model, optimizer = get_state_dict(state["model"], state["optimizer"])
    return {"model": model, "optimizer": optimizer, "step": state["step"]}


def saves(folder, rank, size):
    mesh = join_torch(folder, rank, size)[2]
    state = training_state(1, mesh)
    train(state)
    dcp.save(as_dcp_takes_it(state), checkpoint_id=folder / "state")
    expected = gathered(state)
    if rank == 0:
        np.savez(folder / "expected.npz", **expected)

    table = torch.arange(35.0).reshape(5, 7)
    placements = {"rows": Shard(0), "columns": Shard(1), "copies": Replicate()}
    tree = {key: distribute_tensor(table, mesh, [each]) for key, each in placements.items()}
    tree |= {"few": distribute_tensor(table[:1], mesh, [Shard(0)]), "own": {rank: [rank]}}
    for name, options in {
        "threads": {"thread_count": 3},
        "files": {"single_file_per_rank": False},
    }.items():
        dcp.save(tree, storage_writer=dcp.FileSystemWriter(folder / name, **options))
    dcp.save({f"stage{rank}": table}, checkpoint_id=folder / "pipeline")
    dcp.save(tree, checkpoint_id=folder / "uncoordinated", use_collectives=False)


def restores(folder, rank, size):
    mesh = join_torch(folder, rank, size)[2]
    state = training_state(2, mesh)
    tk.restore(folder / "state", state)
    assert_as_saved(state, folder)
    train(state)  # This fails if the optimizer's state is not sharded as its parameters are.

    state = training_state(3, mesh)
    found = tk.load(folder / "state", like=as_dcp_takes_it(state))
    set_state_dict(
        state["model"],
        state["optimizer"],
        model_state_dict=found["model"],
        optim_state_dict=found["optimizer"],
    )
    assert_as_saved(state | {"step": found["step"]}, folder)


def saves_a_language_model(folder, rank, size):
    from torch.distributed.fsdp import fully_shard
    from transformers import GPT2LMHeadModel

    model = GPT2LMHeadModel.from_pretrained(folder / "trained")
    fully_shard(model, mesh=join_torch(folder, rank, size)[2])
    state = {"model": model, "optimizer": torch.optim.AdamW(model.parameters()), "step": 5}
    dcp.save(as_dcp_takes_it(state), checkpoint_id=folder / "step-5")


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]), *map(int, sys.argv[3:]))
    os._exit(0)  # As in ranks.py.

"""Train a small torch model, in a way that can be killed at any moment and run again.

    python examples/train.py out/run [--steps 2000]

However often it is interrupted, it ends with the same bits as a run that never was. For that the
state holds everything that the next step depends on: here the weights, the optimizer, the
learning-rate schedule, and the random generator that draws the batches and the dropout masks.
"""

import argparse

import torch

import tensorkeep as tk

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("directory")
parser.add_argument("--steps", type=int, default=2000)
arguments = parser.parse_args()

torch.set_num_threads(1)
torch.manual_seed(0)
inputs = torch.randn(1024, 8)
targets = inputs.sin().sum(1, keepdim=True)
model = torch.nn.Sequential(
    torch.nn.Linear(8, 64),
    torch.nn.BatchNorm1d(64),
    torch.nn.ReLU(),
    torch.nn.Dropout(0.1),
    torch.nn.Linear(64, 1),
)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.steps)
state = {"model": model, "optimizer": optimizer, "schedule": schedule, "rng": torch.get_rng_state()}

with tk.CheckpointManager(
    arguments.directory,
    tk.StepBasedCheckpoints(100, max_checkpoints_to_keep=2, keep_best=1, best_metric="loss"),
    asynchronous=True,
    save_on_sigterm=True,
    summaries=tk.StepBasedSummaries(50, histograms=True),
) as manager:
    done = manager.latest_step()
    if done is not None:
        manager.restore(state)
        torch.set_rng_state(state["rng"])
        print(f"Resumed from step {done}", flush=True)

    for step in range((done or 0) + 1, arguments.steps + 1):
        batch = torch.randint(len(inputs), (32,))
        loss = torch.nn.functional.mse_loss(model(inputs[batch]), targets[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        state["rng"] = torch.get_rng_state()
        if manager.save(step, state, {"loss": loss}, force=step == arguments.steps):
            print(f"Step {step}: loss {loss.item():.4f}", flush=True)

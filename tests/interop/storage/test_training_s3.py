"""A training run on a real MinIO server, on loopback."""

import json

import numpy as np
import pytest

import tensorkeep as tk
from tensorkeep.saver.training.runs import checkpoints_of
from tests.interop.storage.test_s3 import admin, environment, port, root  # noqa: F401
from tests.servers import s3_options
from tests.support import run_python

# ruff: noqa: F811

KEEP_TWO = tk.StepBasedCheckpoints(1, 2)


def test_a_run_is_kept_resumed_and_taken_over(root, port, admin):
    url, options = f"{root}/run", {"storage_options": s3_options(port)}
    older = tk.CheckpointManager(url, KEEP_TWO, summaries=tk.StepBasedSummaries(1), **options)
    for step in (1, 2, 3):
        older.save(step, np.full(3, step), {"loss": step})
    assert (admin.find(f"{url}/step-1"), len(admin.glob(f"{url}/*tfevents*"))) == ([], 1)
    admin.rm(admin.glob(f"{url}/step-3/*/0/c.0"))
    with tk.CheckpointManager(url, KEEP_TWO, asynchronous=True, **options) as newer:
        with pytest.warns(tk.CheckpointWarning, match="took step 2"):
            assert newer.load().tolist() == [2] * 3
        assert newer.save(3, np.full(3, 30))
        newer.wait()
        with pytest.raises(tk.FailedPreconditionError, match="taken this run over"):
            older.save(4, 4)
    assert [each.step for each in checkpoints_of(url, s3_options(port))] == [2, 3]
    assert tk.load(url, **options).tolist() == [30] * 3


def test_exit_waits_for_an_upload(root, port):
    script = """
import json, sys, numpy, tensorkeep as tk
options = json.loads(sys.argv[2])
tk.CheckpointManager(sys.argv[1], asynchronous=True, storage_options=options).save(1, numpy.ones(3))
tk.save_async(sys.argv[1] + "-one.npz", {"w": numpy.ones(3)}, storage_options=options)
"""
    options = s3_options(port)
    result = run_python("-c", script, f"{root}/run", json.dumps(options))
    assert result.stderr == ""
    assert tk.load(f"{root}/run", storage_options=options).sum() == 3
    assert tk.load(f"{root}/run-one.npz", storage_options=options)["w"].sum() == 3

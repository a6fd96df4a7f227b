"""Real jobs of several processes, on loopback. What each process checks is in ranks.py."""

import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack

import numpy as np
import pytest

import tensorkeep as tk
from tests.interop import ranks
from tests.servers import free_port
from tests.support import ROOT, assert_same


def run_job(scenario, folder, size, *more):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "JAX_PLATFORMS": "cpu"}
    environment = {k: v for k, v in environment.items() if not k.lower().endswith("_proxy")}
    with ExitStack() as stack:
        log, processes = stack.enter_context(tempfile.TemporaryFile("w+")), []
        for rank in range(size):
            command = [sys.executable, "-m", ranks.__name__, scenario, folder, rank, size, *more]
            process = subprocess.Popen(map(str, command), cwd=ROOT, env=environment, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)
            processes.append(process)
        statuses = [process.wait(300) for process in processes]
        log.seek(0)
        assert statuses == [0] * size, log.read()


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_job("torch_saves", folder, 2)
    return folder


def test_two_ranks_write_their_own_shards_and_fail_together(saved):
    for name in ("tables", "tables.ckpt"):
        tk.verify(saved / name)
        tables = tk.load(saved / name)
        assert len(tables) == 4
        for each in tables.values():
            assert_same(each, ranks.TABLE)
    assert tk.load(saved / "alone")["w"].tolist() == [1, 1]


def test_a_model_from_two_ranks_restores_in_a_plain_process(saved):
    state = ranks.training_state(2)
    tk.restore(saved / "state", state)
    ranks.assert_as_saved(state, saved)


def test_a_model_from_two_ranks_restores_on_three(saved):
    run_job("torch_restores", saved, 3)


def test_two_jax_processes_save_on_four_devices_and_load_on_two(tmp_path):
    run_job("jax_saves_and_loads", tmp_path, 2, free_port())
    loaded = tk.load(tmp_path / "jax")
    assert_same([loaded["blocks"], loaded["columns"]], [ranks.TABLE] * 2)
    assert_same(tk.load(tmp_path / "alone")["w"], np.ones(2, np.float32))


def test_one_jax_process_saves_on_four_devices_and_loads_on_two(tmp_path):
    run_job("jax_in_one_process", tmp_path, 1)

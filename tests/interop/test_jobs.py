"""Training jobs of several real processes, on loopback. What each checks is in jobs.py."""

import json
import os
import subprocess
import sys

import pytest

import tensorkeep as tk
from tests.interop.storage.conftest import no_settings  # noqa: F401
from tests.interop.storage.test_s3 import admin, environment, port, root  # noqa: F401
from tests.servers import free_port, s3_options
from tests.support import ROOT, assert_same

# ruff: noqa: F811


def job_environment(**more):
    found = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    return found | {"GLOO_SOCKET_IFNAME": "lo", "JAX_PLATFORMS": "cpu", **more}


def run_scenario(*arguments, **more):
    command = [sys.executable, "-m", "tests.interop.jobs", *map(str, arguments)]
    options = {"capture_output": True, "text": True, "timeout": 900}
    result = subprocess.run(command, cwd=ROOT, env=job_environment(**more), **options)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_killed_job_ends_as_an_unbroken_one_and_resumes_on_other_sizes(
    framework, tmp_path, root, port
):
    storage = json.dumps(s3_options(port))
    run_scenario(framework, tmp_path, tmp_path / "run", f"{root}/run", JOB_STORAGE=storage)


@pytest.mark.parametrize("scenario", ["preempted", "stages", "layouts", "late"])
def test_torch_ranks(scenario, tmp_path):
    run_scenario(scenario, tmp_path)


def test_the_torchrun_example_is_preempted_and_ends_with_the_bits_of_an_unbroken_run(tmp_path):
    def start(name, ranks=2, steps=100):
        command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        command += [ROOT / "examples/torchrun_job.py", tmp_path / name, f"--steps={steps}"]
        options = {"env": job_environment(PYTHONPATH=str(ROOT)), "text": True}
        return subprocess.Popen(command, stdout=subprocess.PIPE, **options)

    def finish(*arguments):
        with start(*arguments) as job:
            output = job.communicate()[0]
        assert job.returncode == 0
        return output

    with start("broken") as job:
        assert any(line.startswith("Step 20") for line in job.stdout)
        job.terminate()
        last = job.communicate()[0]
    step = tk.CheckpointManager(tmp_path / "broken").latest_step()
    assert 20 <= step < 100, last
    assert f"Resumed from step {step}\n" in finish("broken")
    finish("unbroken")
    broken, unbroken = (tk.load(tmp_path / name) for name in ("broken", "unbroken"))
    for name in ("model", "optimizer", "schedule"):
        assert_same(broken[name], unbroken[name])
    assert "Resumed from step 100\nStep 101" in finish("broken", 1, 101)

import dataclasses
import json

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import tensorkeep as tk
from tensorkeep.tools.cli import app

VECTOR = "0a070a03475055100028ffffffffffffffffff01"
SETTINGS = {
    "device_count": {"CPU": 2, "GPU": 0},
    "intra_op_parallelism_threads": 3,
    "inter_op_parallelism_threads": 4,
    "allow_soft_placement": True,
    "log_device_placement": True,
    "operation_timeout_in_ms": 2**40,
    "gpu_options": {
        "allow_growth": True,
        "per_process_gpu_memory_fraction": 0.3,
        "visible_device_list": "2,0",
        "experimental": {
            "use_unified_memory": True,
            "virtual_devices": [{"memory_limit_mb": [0.1, 2], "priority": [-1, 0]}, {}],
        },
    },
    "cluster_def": {"worker": ["a:1", "b:1"], "ps": {3: "c:1"}},
}
FULL = tk.SessionConfig(**SETTINGS)


def run(*arguments, status=0):
    result = CliRunner().invoke(app, ["config", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def test_bytes_are_tensorflows():
    config = tk.SessionConfig(device_count={"GPU": 0}, inter_op_parallelism_threads=-1)
    assert config.to_bytes().hex() == VECTOR
    assert tk.Session(config=bytes.fromhex(VECTOR)).config == config
    assert tk.SessionConfig().to_bytes() == b""


@pytest.mark.parametrize("name", ["a.toml", "a.pbtxt", "a.pb"])
@pytest.mark.parametrize("config", [FULL, tk.SessionConfig(inter_op_parallelism_threads=32)])
def test_every_form_gives_back_the_same_settings(tmp_path, name, config):
    (tmp_path / "first").write_bytes(config.to_bytes())
    run(tmp_path / "first", "--out", tmp_path / name)
    assert tk.SessionConfig.from_file(tmp_path / name) == config
    assert tk.SessionConfig.from_file((tmp_path / name).rename(tmp_path / "plain")) == config


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_is_read_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "a").write_text(json.dumps(SETTINGS, indent=1), encoding, newline="\r\n")
    assert tk.SessionConfig.from_file(tmp_path / "a") == FULL


def test_unknown_fields_survive_edits_and_text():
    future = bytes.fromhex("b83e07")  # Field 999, here and within gpu_options.
    data = tk.SessionConfig.from_text("graph_options { infer_shapes: true }").to_bytes()
    config = tk.SessionConfig.from_bytes(b"\x32\x03" + future + data + future)
    edited = dataclasses.replace(config, gpu_options={"allow_growth": True})
    expected = b"\x32\x05\x20\x01" + future + data + future
    assert edited.to_bytes() == tk.SessionConfig.from_text(edited.to_text()).to_bytes() == expected


@given(st.integers(0, len(FULL.to_bytes()) - 1), st.binary(max_size=3))
def test_damaged_bytes_are_read_or_refused(position, patch):
    data = FULL.to_bytes()
    try:
        config = tk.SessionConfig.from_bytes(data[:position] + patch + data[position + 1 :])
    except tk.InvalidArgumentError:
        return
    assert tk.SessionConfig.from_bytes(config.to_bytes()) == config


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.toml", "allow_soft_placment = true", "nearest: 'allow_soft_placement'"),
        ("a.toml", "allow_soft_placement = 'no'", "true or false"),
        ("a.toml", "gpu_options.visible_device_list = 0", "text in quotes"),
        ("a.toml", "gpu_options.per_process_gpu_memory_fraction = nan", "fraction"),
        ("a.toml", "gpu_options = []", "table"),
        ("a.toml", "device_count.cpu = 2", "'CPU'"),
        ("a.json", '{"intra_op_parallelism_threads": 1.5}', "an integer"),
        ("a.json", '{"device_count": {"CPU": 1, "CPU": 2}}', "twice"),
        ("a.json", "[]", "object"),
        ("a.pb", "allow_growth: true", "1:1.*allow_growth"),
        ("a.pb", "\x0a\x07", "not a valid ConfigProto"),
    ],
)
def test_a_wrong_file_is_refused_with_its_name_and_the_cause(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(tk.InvalidArgumentError, match=f"{name}: .*{cause}"):
        tk.SessionConfig.from_file(tmp_path / name)


def test_the_command_prints_defaults_hex_and_java(tmp_path):
    given = ["--set", "device_count.GPU=0", "--set", "inter_op_parallelism_threads=-1"]
    lines = run(*given).splitlines()
    assert {"device_count.GPU = 0", "allow_soft_placement = false  # default"} <= set(lines)
    assert run(*given, "--format", "hex") == f"{VECTOR}\n"
    assert run(*given[2:], "--format", "java") == f"byte[] config = {{40, {'-1, ' * 9}1}};\n"
    assert "CPU = 2\ndevice_count.GPU = 0" in run(*given, "--set", "device_count.CPU=2")
    assert "no effect" in run("--set", "graph_options.optimizer_options.global_jit_level=ON_1")
    (tmp_path / "mine").write_text("mine")
    assert "--overwrite" in run("--out", tmp_path / "mine", status=1)
    assert "could not read" in run(tmp_path / "absent", status=1)
    run("--set", "allow_soft_placement", status=2)


def test_a_cluster_is_dense_or_sparse(monkeypatch):
    jobs = {"worker": ["a:1", "b:1"], "ps": {"2": "c:1", "0": "d:1"}, "idle": []}
    task = {"type": "ps", "index": "2"}
    monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": jobs, "task": task}))
    cluster = tk.ClusterConfig.from_tf_config()
    assert cluster == tk.ClusterConfig(jobs) == tk.ClusterConfig.from_bytes(cluster.to_bytes())
    assert cluster.as_dict() == {"idle": {}, "ps": {0: "d:1", 2: "c:1"}, "worker": ["a:1", "b:1"]}
    assert (cluster.num_tasks("ps"), cluster.job_tasks("ps")) == (2, ["d:1", None, "c:1"])
    assert (cluster.task, cluster.task_address(*cluster.task)) == (("ps", 2), "c:1")
    assert cluster.jobs["worker"] == tk.JobConfig({1: "b:1", 0: "a:1"})
    monkeypatch.delenv("TF_CONFIG")
    assert not tk.ClusterConfig.from_tf_config().jobs
    for wrong in (
        lambda: cluster.task_address("ps", 1),
        lambda: cluster.num_tasks("chief"),
        lambda: tk.ClusterConfig.from_tf_config(""),
        *(lambda job=job: tk.JobConfig(job) for job in ("a:1", [1], {-1: "a"}, {0: "a", "0": "b"})),
        *(lambda jobs=jobs: tk.ClusterConfig(jobs) for jobs in (["a:1"], {"a/b": []}, b"\xff")),
    ):
        with pytest.raises(tk.InvalidArgumentError):
            wrong()

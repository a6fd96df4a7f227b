"""huggingface_hub against a stand-in for the Hub on loopback."""

import base64
import hashlib
import json
import pickle
import re

import fsspec
import huggingface_hub.constants
import numpy as np
import pytest
import safetensors.numpy
import torch

import tensorkeep as tk
from tests import servers
from tests.formats.remotely import RemoteCheckedReaders, RemoteReaders
from tests.formats.stores import unguaranteed
from tests.servers import CUT, Answer, first
from tests.support import assert_same, run_python, snapshot

WEIGHTS = {"weight": np.arange(6, dtype="f4").reshape(2, 3), "bias": np.ones(2, "f4")}


def as_json(value, status=200, **headers):
    return Answer(
        status, json.dumps(value).encode(), {"Content-Type": "application/json", **headers}
    )


def missing(code, status=404):
    return as_json({"error": code}, status, **{"X-Error-Code": code})


class Hub:
    """The repository org/model. Large files are at another host, behind addresses that expire."""

    def __init__(self):
        self.commits, self.branches = {}, {}
        self.token, self.is_gated, self.signature = None, False, "one"

    def commit(self, files, branch="main"):
        self.branches[branch] = name = f"{len(self.commits):040x}"
        self.commits[name] = files
        return name

    def content(self, request):
        assert "Authorization" not in request.headers
        if request.query["signature"] != self.signature:
            return Answer(403)
        _, commit, name = request.path.split("/", 2)
        return servers.ranged(request, self.commits[commit][name])

    def __call__(self, request):
        pattern = r"(?:/api/models)?/org/model(?:/(\w+)/(refs/pr/\d+|[^/]+)/?(.*))?"
        found = re.fullmatch(pattern, request.path, re.DOTALL)
        is_known = not self.token or request.headers["Authorization"] == f"Bearer {self.token}"
        if not found or not (is_known or self.is_gated):
            return missing("RepoNotFound", 401)
        action, revision, path = found[1], found[2] or "main", found[3]
        if (files := self.commits.get(commit := self.branches.get(revision, revision))) is None:
            return missing("RevisionNotFound")
        if action == "tree":
            return self.tree(
                files, path and path + "/", request.query["recursive"].lower() == "true"
            )
        if action == "resolve":
            if not is_known:
                return missing("GatedRepo", 401)
            if len(files[path]) < 1000:
                return servers.ranged(request, files[path])
            rest = request.target.partition("/resolve/")[2]
            return Answer(
                302, headers={"Location": f"{self.cdn.url}/{rest}?signature={self.signature}"}
            )
        if action == "preupload":
            asked = json.loads(request.body)["files"]
            return as_json(
                {"files": [x | {"uploadMode": "regular", "shouldIgnore": False} for x in asked]}
            )
        if action == "commit":
            return self.change(files, revision, map(json.loads, request.body.splitlines()))
        return as_json({"id": "org/model", "sha": commit})

    def tree(self, files, prefix, recursive):
        rows = {}
        for name in (name for name in files if name.startswith(prefix)):
            parts = name.removeprefix(prefix).split("/")
            for depth in range(1, len(parts) + 1 if recursive else 2):
                rows[prefix + "/".join(parts[:depth])] = {"type": "directory", "oid": "0" * 40}
            if name in rows:
                oid = hashlib.sha1(files[name]).hexdigest()
                rows[name] = {"type": "file", "oid": oid, "size": len(files[name])}
        found = [{"path": path, **row} for path, row in rows.items()]
        return as_json(found) if found or not prefix else missing("EntryNotFound")

    def change(self, files, branch, lines):
        files = dict(files)
        for line in lines:
            if line["key"] == "file":
                files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del files[line["value"]["path"]]
        commit = self.commit(files, branch)
        return as_json({"commitOid": commit, "commitUrl": f"org/model/commit/{commit}"})

    @property
    def calls(self):
        return [each.path for each in self.server.requests if each.path.startswith("/api/")]


@pytest.fixture
def hub(monkeypatch):
    hub = Hub()
    with servers.gateway(hook=hub) as hub.server, servers.gateway(hook=hub.content) as hub.cdn:
        monkeypatch.setitem(fsspec.config.conf, "hf", {"endpoint": hub.server.url, "token": False})
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_XET", True, raising=False)
        hub.commit({"config.json": b"{}", "model.safetensors": safetensors.numpy.save(WEIGHTS)})
        yield hub


def files_of(folder):
    return {path.as_posix(): data for path, data in snapshot(folder).items() if data is not False}


@pytest.fixture
def mirror(hub):
    return lambda folder: hub.commit(files_of(folder)) and "hf://org/model"


class TestReaders(RemoteReaders):
    samples = ("safetensors", "torch", "orbax")


class TestCheckedReaders(RemoteCheckedReaders):
    samples = ("native", "tf-bundle")


@pytest.mark.parametrize("format", ["huggingface", "native"])
@pytest.mark.filterwarnings("ignore:.*there is no config.json")
def test_a_model_takes_a_handful_of_calls_and_only_its_ranges(hub, tmp_path, format):
    arrays = {f"l{n}": np.full(300_000, n, "u1") for n in range(100)}
    tk.save(
        tmp_path / "m", arrays, format=format, max_shard_size="8MB" if format != "native" else None
    )
    hub.commit(files_of(tmp_path / "m"))
    assert_same(tk.load("hf://org/model"), arrays)
    assert len(hub.calls) == 3
    assert len(hub.server.requests) < (12 if format == "huggingface" else 110)
    hub.cdn.reset(hub.content)
    assert_same(tk.open("hf://org/model").read("l7"), arrays["l7"])
    assert hub.cdn.downloaded < 400_000


def test_every_command_takes_a_repository(hub, tmp_path):
    model = torch.nn.Linear(3, 2)
    tk.restore("hf://org/model", model)
    assert_same(model.weight.detach().numpy(), WEIGHTS["weight"])
    tk.convert("hf://org/model", tmp_path / "m.npz")
    tk.convert(tmp_path / "m.npz", tmp_path / "out", like="hf://org/model", format="huggingface")
    assert_same(
        safetensors.numpy.load_file(tmp_path / "out/model.safetensors")["bias"], WEIGHTS["bias"]
    )
    assert (tmp_path / "out/config.json").exists()
    option = f"endpoint={hub.server.url}"
    arguments = (
        "inspect",
        "hf://org/model",
        "--storage-option",
        option,
        "--storage-option",
        "token=false",
    )
    assert "weight" in run_python("-m", "tensorkeep", *arguments).stdout
    assert len(hub.calls) == 4 * 3


def test_a_reader_and_its_copies_stay_at_one_commit(hub):
    with tk.open("hf://org/model/model.safetensors") as checkpoint:
        hub.commit(
            {"model.safetensors": safetensors.numpy.save({k: -x for k, x in WEIGHTS.items()})}
        )
        assert_same(checkpoint.read("bias"), WEIGHTS["bias"])
        elsewhere = pickle.loads(pickle.dumps(checkpoint._reader.location))
        assert_same(elsewhere.open().read("bias"), WEIGHTS["bias"])
    assert_same(tk.load("hf://org/model")["bias"], -WEIGHTS["bias"])


@pytest.mark.parametrize("revision", ["v1", "refs/pr/3", "refs%2Fpr%2F3"])
def test_a_revision_follows_an_at_sign(hub, revision):
    hub.commit(
        {"a/m.safetensors": safetensors.numpy.save({"w": np.ones(1)})}, revision.replace("%2F", "/")
    )
    assert_same(tk.load(f"hf://org/model@{revision}/a"), {"w": np.ones(1)})
    with pytest.raises(tk.StorageError, match="no such revision"):
        tk.load("hf://org/model@v2")
    with pytest.raises(tk.CheckpointNotFoundError):
        tk.load(f"hf://org/model@{revision}/b/c")


@pytest.mark.parametrize("is_gated", [False, True])
@pytest.mark.parametrize("end", ["", "/model.safetensors"])
def test_a_missing_login_is_no_missing_checkpoint(hub, is_gated, end):
    hub.token, hub.is_gated = "hf_sesame", is_gated
    with pytest.raises(tk.StorageError, match=r"private.*HF_TOKEN"):
        tk.load(f"hf://org/model{end}")
    assert (
        tk.load(f"hf://org/model{end}", storage_options={"token": hub.token}).keys()
        == WEIGHTS.keys()
    )


def test_an_address_that_has_expired_is_asked_for_again(hub):
    hub.commit({"m.safetensors": safetensors.numpy.save({"w": np.arange(100_000)})})
    with tk.open("hf://org/model") as checkpoint:
        hub.signature = "two"
        hub.cdn.reset(lambda request: cut(request) or hub.content(request))
        cut = first(2, bool, lambda _: CUT)
        assert_same(checkpoint.read("w"), np.arange(100_000))


def test_a_rate_limit_is_waited_for_or_named(hub):
    def limit(seconds):
        refuse = first(
            1, bool, lambda _: Answer(429, headers={"RateLimit": f'"api";r=0;t={seconds}'})
        )
        hub.server.reset(lambda request: refuse(request) or hub(request))

    limit(0)
    assert tk.load("hf://org/model").keys() == WEIGHTS.keys()
    limit(200)
    with pytest.raises(tk.StorageError, match=r"in 200 s.*retry_seconds"):
        tk.load("hf://org/model")


@unguaranteed
@pytest.mark.parametrize("name", ["m.safetensors", "native"])
def test_a_save_is_committed_to_the_branch(hub, name):
    for value in (1, 2):
        tk.save(f"hf://org/model/{name}", {"w": np.array(value)}, overwrite=True)
    assert tk.load(f"hf://org/model/{name}") == {"w": 2}
    assert len(hub.commits[hub.branches["main"]]) == 2 + (3 if name == "native" else 1)

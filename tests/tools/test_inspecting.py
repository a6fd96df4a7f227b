import json
import os
import re

import fsspec
import numpy as np
import pytest

import tensorkeep as tk
from tests.formats.conformance import partly_written
from tests.support import AT, GRAPH, case, flip_bit
from tests.tools.commands import cli, on_terminal

NAMES, OBJECTS = case("pair-mlp-names"), case("pair-mlp-objects")
HOSTILE = "\x1b]0;title\x07\x9b2J\x7f\u202e</script>"
FORMATS = [
    *("tf2-saved-model", "tf-all-dtypes", "tf-odd-shapes-and-names", "v1-single-file"),
    *("keras2-full-model", "keras3-zip", "hdf5-gzip-big-endian", "safetensors-sharded"),
    *("npz-compressed", "torch-training-checkpoint", "orbax-manager"),
]


def as_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout, parse_constant=pytest.fail)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.filterwarnings("default:.*the average has NaN")
@partly_written
@pytest.mark.slow
def test_every_command_on_every_format(name, tmp_path):
    sample = case(name)
    path, tensors = sample.path, sample.expected["tensors"]
    listed = as_json("inspect", path, "--stats")["tensors"]
    assert {k: v["shape"] for k, v in listed.items()} == {k: v["shape"] for k, v in tensors.items()}
    piped = cli("inspect", path, "--stats").stdout
    assert all(f"\n{key} " in piped for key in tensors if key.isprintable())
    for options in ([], ["--stats", "--sort", "size"]):
        lines = cli("inspect", path, "--tree", *options).stdout.splitlines()
        assert max(map(len, lines[1 : lines.index("", 2)])) <= 80
    for key, answer in tensors.items():
        assert as_json("inspect", path, f"--tensor={key}")["shape"] == answer["shape"]
        assert cli("inspect", path, f"--tensor={key}").stdout.count("\n") > 1
    cli("inspect", path, "--html", tmp_path / "new" / "page.html")
    assert (tmp_path / "new" / "page.html").read_text("utf-8").startswith("<!DOCTYPE html>")
    assert as_json("verify", path)["ok"]
    mean = as_json("average", path, path, "--weights", "1,3", "--out", tmp_path / "mean")
    assert (mean["weights"], {*mean["averaged"], *mean["copied"]}) == ([0.25, 0.75], set(tensors))
    page = cli("diff", path, tmp_path / "mean", "--html", tmp_path / "diff.html")
    assert "The checkpoints are equal" in (tmp_path / "diff.html").read_text("utf-8")
    assert page.stdout.splitlines()[-1].startswith("Equal")


def test_every_command_by_url(tmp_path):
    url = f"memory://{tmp_path.name}"
    cli("convert", NAMES.path, f"{url}/a.ckpt")
    cli("average", f"{url}/a.ckpt", NAMES.path, "--out", f"{url}/mean")
    cli("diff", f"{url}/mean", f"{url}/a.ckpt")
    cli("verify", f"{url}/mean")
    assert "No NaN" in cli("inspect", f"{url}/mean", "--stats").stdout
    fsspec.filesystem("memory").rm(url, recursive=True)


def test_the_tree_folds_blocks_and_slots():
    def rows(*options):
        return [
            " ".join(x.split()) for x in cli("inspect", OBJECTS.path, *options).stdout.split("\n")
        ]

    assert "├ layer_with_weights-{0..1} x2 12 tensors 252 1008 B" in rows("--tree")
    assert "└ kernel (logits/kernel) float32 [6, 3] +2 slots 54 216 B" in rows("--tree")
    assert "weights 6 tensors 105 parameters 420 B 10.1%" in rows("--tree")
    assert any("(hidden2/bias/Adam_1)" in row for row in rows("--expand"))
    assert not any("layer" in row for row in rows("--depth", "1"))


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_terminal_gets_80_columns_and_none_of_a_checkpoints_control_characters(tmp_path):
    tree = {HOSTILE: np.array([np.nan]), "長い名前" * 30: np.ones((1,) * 30), "note": HOSTILE}
    tk.save(tmp_path / "a", {"block": tree}, metadata={HOSTILE: HOSTILE})
    coloured = on_terminal("inspect", tmp_path / "a", "--stats")
    plain = on_terminal("inspect", tmp_path / "a", "--stats", NO_COLOR="1")
    assert coloured != plain == re.sub(r"\x1b\[\d+m", "", coloured)
    assert ("└ " in plain, "NaN 1" in plain) == (True, True)
    tk.save(tmp_path / "b", {"block": {HOSTILE: np.array([HOSTILE]), "note": "x"}})
    plain += on_terminal("diff", tmp_path / "a", tmp_path / "b", NO_COLOR="1")
    assert max(len(line) + len(re.findall("[長い名前]", line)) for line in plain.split("\n")) <= 80
    for options in (["--json"], ["--tensor", f"block/{HOSTILE}"], []):
        plain += cli("inspect", tmp_path / "b", *options).stdout
    assert plain.replace("\n", "").isprintable()


def test_a_tensor_by_name_and_a_slice_of_it():
    kernel = tk.load(NAMES.path)["hidden1/kernel"]
    found = as_json("inspect", OBJECTS.path, "--tensor", "hidden1/kernel", "--slice", "[-1, ::-2]")
    assert found["key"] == f"model/layer_with_weights-0/kernel{AT}"
    assert found["values"] == kernel[-1, ::-2].tolist()
    text = cli("inspect", NAMES.path, "--tensor", "hidden1/kernel", "--slice", "2,3").stdout
    assert np.float32(text.split()[-1]) == kernel[2, 3]
    assert "nearest" in cli("inspect", NAMES.path, "--tensor", "hiden1/bias", status=1).stderr
    unnamed = case("tf2-tied-cycle-unnamed").path
    assert "several" in cli("inspect", unnamed, "--tensor", "Variable", status=1).stderr
    for index, status in [("9", 1), ("0,0,0", 1), ("::0", 1), ("x", 2), ("1:2:3:4", 2), ("", 2)]:
        cli("inspect", NAMES.path, "--tensor", "hidden1/kernel", "--slice", index, status=status)
    cli("inspect", NAMES.path, "--slice", "0", status=2)


def test_statistics_have_enough_digits_to_differ(tmp_path):
    tk.save(tmp_path, {"w": np.array([1 - 1e-5, 1 + 1e-5])})
    assert "min 0.99999  max 1.00001" in cli("inspect", tmp_path, "--stats", "--tree").stdout


def test_a_page_never_replaces_a_checkpoint(tmp_path):
    tk.save(tmp_path / "m.npz", {"w": np.ones(1)})
    cli("inspect", NAMES.path, "--html", tmp_path / "m.npz", status=1)
    cli("inspect", NAMES.path, "--html", tmp_path, status=2)
    for other in (["diff", NAMES.path], ["map", "--like", NAMES.path]):
        assert (
            "only an .html"
            in cli(*other, NAMES.path, "--html", tmp_path / "m.npz", status=1).stderr
        )
    assert list(tk.load(tmp_path / "m.npz")) == ["w"]


def test_diff_lists_the_largest_change_first(tmp_path):
    tensors = tk.load(NAMES.path)
    tensors["hidden1/bias"][0] += 0.5
    tensors["logits/bias"] += 2
    tk.save(tmp_path, tensors)
    lines = cli("diff", NAMES.path, tmp_path, status=1).stdout.splitlines()
    assert " ".join(lines[0].split()) == "changed logits/bias max 2, mean 2, 3 of 3 differ"
    assert lines[-1] == "Different: 2 changed, 19 identical."
    assert list(as_json("diff", NAMES.path, tmp_path, "--atol", "1", status=1)["changed"]) == [
        "logits/bias"
    ]
    cli("diff", NAMES.path, tmp_path, "--role", "optimizer")
    cli("diff", NAMES.path, tmp_path, "--atol", "-1", status=2)
    assert as_json("diff", NAMES.path, OBJECTS.path)["equal"]


def test_verify_says_when_there_are_no_checksums():
    assert "no checksums" in cli("verify", case("safetensors-dtypes").path).stdout
    assert not as_json("verify", case("safetensors-dtypes").path)["checksummed"]


def test_verify_as_json_when_the_index_is_damaged(tmp_path):
    source = NAMES.copied_to(tmp_path / "source")
    (index,) = source.folder.glob("*.index")
    flip_bit(index, 80)
    assert as_json("verify", source.path, status=1)["damage"][0]["file"] == str(index)


def spoil(folder, values):
    (file,) = (p for p in folder.rglob("*") if p.is_file() and values in p.read_bytes())
    flip_bit(file, 8 * file.read_bytes().index(values))


@pytest.mark.parametrize("name", ["m", "m.ckpt", "m.safetensors"])
def test_what_verify_spares_is_salvaged(tmp_path, name):
    source, rescued = tmp_path / "source" / name, tmp_path / "rescued.ckpt"
    tk.convert(OBJECTS.path, source)
    tensors = tk.load(OBJECTS.path)
    lost = [f"model/layer_with_weights-{n}/kernel/.OPTIMIZER_SLOT/optimizer/m{AT}" for n in (0, 2)]
    lost.insert(1, f"model/layer_with_weights-1/kernel{AT}")
    for key in lost:
        spoil(source.parent, tensors[key].tobytes())
    damage = as_json("verify", source, status=1)["damage"]
    assert sorted(key for each in damage for key in each["keys"]) == lost
    cli("convert", source, rescued, status=1)
    output = cli("convert", source, rescued, "--skip-damaged").output
    assert all(key in output for key in lost)
    cli("verify", rescued)
    found = tk.load(rescued)
    assert {key for key in tensors if "weights-1/kernel" not in key} - set(lost) <= set(found)
    assert all(np.array_equal(found[k], tensors[k]) for k in found if k != GRAPH)
    assert list(tk.convert(source, tmp_path / "again", skip_damaged=True).skipped) == lost


def test_salvage_without_the_graph(tmp_path):
    source = OBJECTS.copied_to(tmp_path / "source")
    spoil(source.folder, b"VARIABLE_VALUE\x12")
    assert GRAPH in cli("convert", source.path, tmp_path / "m", "--skip-damaged").output
    assert len(tk.load(tmp_path / "m")) == 22

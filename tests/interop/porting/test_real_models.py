"""Ports of real architectures, from the zoo, and of a real language model."""

import re
import runpy
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tensorkeep as tk
from tests.interop.porting.models import assert_same
from tests.support import ROOT

ZOO = ROOT / "benchmarks/zoo"


def test_nine_in_ten_of_the_zoo_port_exactly_with_no_names_and_none_wrongly(monkeypatch):
    def scored(modules):
        command = [sys.executable, ZOO / "score_port.py", *modules]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    files = sorted(x.stem for x in ZOO.glob("*.py") if "\n@pair\n" in x.read_text("utf-8"))
    slow = [each for each in files if re.search("mixed|_keras|hub", each)]  # Half of the time.
    halves = slow, [each for each in files if each not in slow]
    with ThreadPoolExecutor() as pool:
        output = "".join(pool.map(scored, halves))
    verdicts = Counter(re.findall(r"^\S+: (\w+) in ", output, re.MULTILINE))
    assert verdicts.total() == 134
    assert not verdicts["wrong"], output
    assert verdicts["exact"] >= 0.9 * verdicts.total(), output


def test_smollm2_ports_to_the_other_rotary_layout_under_other_names():
    old, new, tokens = runpy.run_path(str(ROOT / "benchmarks/porting.py"))["models"]()
    assert not tk.port(old, new, (tokens,)).unproved
    for ours, theirs in zip(new.oat, old.model.layers, strict=True):
        for found, layer in (
            (ours.gum, theirs.self_attn.q_proj),
            (ours.fir, theirs.self_attn.k_proj),
        ):
            pairs = layer.weight.unflatten(0, (-1, 2, 32)).transpose(1, 2).flatten(0, 2)
            assert_same(found.weight, pairs)
    with torch.no_grad():
        other = tokens.flip(1).repeat(1, 3)
        torch.testing.assert_close(new(other), old(other).logits, rtol=0, atol=1e-3)


def test_a_check_chooses_the_size_of_the_heads_that_no_file_shows(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ZOO)
    import pairs
    import torch_text

    pair = torch_text.llama_torchtune_to_hf()
    answer = {key: each.clone() for key, each in pair.new.state_dict().items()}
    torch.save(pair.old.state_dict(), path := tmp_path / "old.pt")
    with pytest.raises(tk.MismatchError, match=r"tensorkeep\.port.*check="):
        tk.restore(path, pairs.randomised(pair.new, 1), infer=True)
    report = tk.restore(path, pair.new, infer=True, check=((torch_text.TOKENS,), pair.run_old()))
    assert_same(pair.new.state_dict(), answer)
    assert not report.mapping.unproved

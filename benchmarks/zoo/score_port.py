"""Score tk.port on the zoo: python benchmarks/zoo/score_port.py [--named|--flat] MODULE[:PART]...

Each pair is built, its new model gets other weights, and both get meaningless names in a random
order (unless --named). --flat also hides names such as `bias` in torch and Flax. A port is exact if
every weight then has the value that the pair's own code gave it, or has no source at all.
"""

import importlib
import re
import sys
import tempfile
import time
from contextlib import ExitStack
from typing import NamedTuple
from unittest import mock

import numpy as np
import pairs
import scrambling

import tensorkeep as tk


class Score(NamedTuple):
    #: "exact", "incomplete" (it left weights that the example never reached), "refused" or "wrong".
    verdict: str
    seconds: float
    detail: str = ""


def _example(run):
    """Return the arrays that a pair's function gives to the outermost layers that it calls."""
    found, depth = [], [0]

    def note(value):
        if isinstance(value, dict | list | tuple):
            for each in value.values() if isinstance(value, dict) else value:
                note(each)
        elif hasattr(value, "shape"):
            found.append(pairs.array(value))

    def spy(original, skipped):
        def call(*args, **kwargs):
            note((args[skipped:], kwargs) if not depth[0] else ())
            depth[0] += 1
            try:
                return original(*args, **kwargs)
            finally:
                depth[0] -= 1

        return call

    calls = [("torch.nn", "Module", "__call__", 1), ("flax.linen", "Module", "apply", 2)]
    calls += [(f"{each}.layers", "Layer", "__call__", 1) for each in ("keras", "tf_keras")]
    with ExitStack() as stack:
        for module, kind, method, skipped in calls:
            kind = getattr(importlib.import_module(module), kind)
            stack.enter_context(
                mock.patch.object(kind, method, spy(getattr(kind, method), skipped))
            )
        run()
    return tuple(found)


def _prepared(model, run, seed, named, flat):
    library = pairs.library_of(model)
    if named and library != "flax":
        return model, lambda model, *example: run()
    scramble = {"torch": scrambling.of_torch, "flax": scrambling.of_flax}.get(library)
    return (scramble or scrambling.of_keras)(model, lambda *example: run(), seed, flat)


def _weights(holder, folder):
    tk.save(folder, holder, overwrite=True)
    with tk.open(folder) as stored:
        found = {key: stored.read(key) for key in stored.tensors}
    return {key: each for key, each in found.items() if each.dtype.kind == "f"}


def score(name, folder, *, named=False, flat=False, seed=0):
    pair = pairs.PAIRS[name]()
    own = _weights(pair.new, folder).items() if pair.fresh else ()
    fresh = {x.tobytes() for key, x in own if any(re.search(each, key) for each in pair.fresh)}
    examples = _example(pair.run_old), _example(pair.run_new)
    old = _prepared(pair.old, pair.run_old, 2 * seed + 1, named, flat)
    new = _prepared(pair.new, pair.run_new, 2 * seed + 2, named, flat)
    answer = _weights(new[0], folder)
    if isinstance(pair.new, dict):
        new[0].update(pairs.randomised(new[0], seed=99))
    else:
        pairs.randomised(pair.new, seed=99)
    blank, started = _weights(new[0], folder), time.perf_counter()
    try:
        report = tk.port(old, new, examples[0], new_example=examples[1])
    except tk.MismatchError as error:
        return Score("refused", time.perf_counter() - started, str(error))
    seconds, wrong, left = time.perf_counter() - started, [], []
    for key, values in _weights(new[0], folder).items():
        is_right = np.isclose(values, answer[key], rtol=1e-4, atol=1e-6)
        if "template(" in str(report.matches.get(key)):  # A grown table's last rows have no source.
            is_right |= values == blank[key]
        if key in report.kept and key in report.unproved:
            left += [key] * (not is_right.all() and answer[key].tobytes() not in fresh)
        elif not is_right.all():
            wrong.append(f"{key}: {report.matches.get(key)}")
    verdict = "wrong" if wrong else "incomplete" if left else "exact"
    return Score(verdict, seconds, "\n".join(wrong[:4] or left[:4]))


def main(*arguments):
    options = {each[2:]: True for each in arguments if each in ("--named", "--flat")}
    verdicts = []
    for module, _, part in (each.partition(":") for each in arguments if each[0] != "-"):
        importlib.import_module(module)
        names = [name for name, build in pairs.PAIRS.items() if build.__module__ == module]
        for name in (name for name in names if re.search(part, name)):
            with tempfile.TemporaryDirectory() as folder:
                verdict, seconds, detail = score(name, f"{folder}/weights", **options)
            verdicts.append(verdict)
            print(f"{name}: {verdict} in {seconds:.1f} s", flush=True)
            if verdict != "exact":
                print("    " + detail.replace("\n", "\n    ")[:1500], flush=True)
    print(", ".join(f"{verdicts.count(each)} {each}" for each in dict.fromkeys(verdicts)))


if __name__ == "__main__":
    main(*sys.argv[1:])

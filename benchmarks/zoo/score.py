"""Score the mapper on a built zoo: python benchmarks/zoo/score.py FOLDER [-v] [PART OF A NAME]...

It needs no framework. A torch model is tried both as .pt and as safetensors, so a pair makes up to
four conversions. Each is then finished with rules that its refusal offers, chosen by the answer.
"""

import itertools
import json
import re
import statistics
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import tensorkeep as tk

MOST_RULES = 12
#: Even a partial conversion refuses these keys.
MISFIT = ", but its source|cannot be made from"


@dataclass
class Score:
    name: str
    right: int
    decidable: int
    wrong: dict
    open: dict
    #: How many rules finished it, or None if those on offer did not.
    rules: int | None


def flat(path):
    with tk.open(path) as checkpoint:
        return {key: checkpoint.read(key) for key in checkpoint.tensors}


class Conversion:
    def __init__(self, folder, source, template, out):
        case = json.loads((folder / "case.json").read_text())
        self.name = f"{folder.name} ({source[1:]} to {template[1:]})"
        self.paths = folder / f"source/model{source}", folder / f"template/model{template}"
        self.out = out
        self.answer, blank = flat(folder / f"answer/model{template}"), flat(self.paths[1])

        def matching(field):
            return {key for key in blank if any(re.search(each, key) for each in case[field])}

        self.fresh = matching("fresh")
        self.answer |= {key: blank[key] for key in self.fresh}
        self.scored = {k for k, v in blank.items() if v.dtype.kind == "f"} - self.fresh
        self.undecidable = matching("undecidable")
        # A grown table's last rows are the template's, and not the answer's.
        self.grown = {key: blank[key] for key in self.undecidable}

    def is_right(self, key, value):
        close = np.isclose(value, self.answer[key], rtol=1e-4, atol=1e-6)
        if key in self.grown and not close.all() and close[0].all():
            close |= value == self.grown[key]
        return bool(close.all())

    def run(self, rules):
        report = tk.infer_mapping(*self.paths, rules=rules)
        misfits = [key for key, why in report.open.items() if re.search(MISFIT, why)]
        rules = [*rules, *(tk.Fill(key, "template") for key in misfits)]
        options = {"like": self.paths[1], "partial": True, "overwrite": True, "rules": rules}
        tk.convert(self.paths[0], self.out, **options)
        values = flat(self.out)
        keys = (self.scored | self.fresh) - set(report.open)
        return report, [key for key in keys if not self.is_right(key, values[key])]

    def rules_needed(self, report):
        """Take, for the first question that has one, the offered rule that makes nothing wrong."""
        rules = []
        while report.open and len(rules) < MOST_RULES:
            for rule in (rule for question in report.questions for rule in question.rules):
                tried, wrong = self.run([*rules, tk.Fill(*rule)])
                if not wrong and len(tried.open) < len(report.open):
                    report, rules = tried, [*rules, tk.Fill(*rule)]
                    break
            else:
                return None
        return None if report.open else len(rules)

    def score(self, *, finish):
        report, wrong = self.run([])
        decidable = self.scored - self.undecidable
        return Score(
            self.name,
            len(decidable - set(report.open) - set(wrong)),
            len(decidable),
            {key: report.matches.get(key) or report.kept[key] for key in wrong},
            {key: why for key, why in report.open.items() if key in decidable},
            self.rules_needed(report) if finish and not wrong else None,
        )


def scores(root, names, finish):
    for file in sorted(Path(root).glob("**/case.json")):
        case = json.loads(file.read_text())
        if not names or any(name in str(file) for name in names):
            for ends in itertools.product(case["sources"], case["templates"]):
                with tempfile.TemporaryDirectory() as folder:
                    out = Path(folder, "out.npz")
                    yield file.parent.name, Conversion(file.parent, *ends, out).score(finish=finish)


def explain(score):
    seen = set()
    for label, found in (("wrong", score.wrong), ("open", score.open)):
        for key, why in sorted(found.items(), reverse=True):
            if (pattern := re.sub(r"\d+|\.\w+\Z", "", key)) not in seen:
                seen.add(pattern)
                print(f"    {label}: {key if label == 'wrong' else ''} {why}"[:320])


def main(root, *arguments):
    warnings.simplefilter("ignore", tk.CheckpointWarning)
    finish, shares, wrong, rules = "--no-rules" not in arguments, {}, 0, []
    names = [each for each in arguments if not each.startswith("-")]
    for pair, score in scores(root, names, finish):
        shares.setdefault(pair, []).append(score.right / score.decidable)
        wrong += len(score.wrong)
        rules.append(score.rules)
        if score.wrong or score.open or (finish and score.rules != 0):
            line = (
                f"{score.name}: {score.right} of {score.decidable} right, {len(score.wrong)} wrong"
            )
            print(line + f", rules to finish: {score.rules}" * finish, flush=True)
            if "-v" in arguments:
                explain(score)
    mean = statistics.mean(map(statistics.mean, shares.values()))
    print(f"{len(shares)} pairs, {len(rules)} conversions: {wrong} tensors wrong, {mean:.1%} right")
    if finish:
        few = sum(count is not None and count <= 5 for count in rules)
        print(f"{rules.count(0)} needed no rule, and {few} at most five")


if __name__ == "__main__":
    main(*sys.argv[1:])

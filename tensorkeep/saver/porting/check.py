"""Restore a model, and keep the result only if it gives a known answer."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np

from tensorkeep import dtypes, tree
from tensorkeep.dtypes import Array
from tensorkeep.errors import InvalidArgumentError, InvalidTypeError, Mismatch, MismatchError
from tensorkeep.formats import Reader
from tensorkeep.formats.discovery.resolve import open_reader
from tensorkeep.formats.storage import PathLike, StorageOptions
from tensorkeep.graph_mapping.rules.expressions import KEEP
from tensorkeep.graph_mapping.rules.operations import Fill, Rule
from tensorkeep.saver.load_rules import Rules, rules_of
from tensorkeep.saver.porting.compare import unproved
from tensorkeep.saver.porting.example import Example, array_of, tensors_in
from tensorkeep.saver.porting.flow import Flow
from tensorkeep.saver.porting.model import Model, runner_of
from tensorkeep.saver.porting.outputs import Agreement, Tolerance, compare_outputs
from tensorkeep.saver.porting.reference import require_numbers, require_proof
from tensorkeep.saver.porting.undo import undone_on_failure
from tensorkeep.saver.progress import progress_bar
from tensorkeep.saver.state.fill_tree import RestoreReport, fill_tree
from tensorkeep.saver.state.plan import fit
from tensorkeep.saver.state.source import Source
from tensorkeep.text import counted, quoted

#: The most ways to settle the open keys that are tried, with a restore and a pass for each.
MAX_CHOICES = 32


def checked_restore(
    path: PathLike,
    into: object,
    rules: Rules | None,
    partial: bool,
    infer: bool,
    options: StorageOptions,
    check: Any,
) -> RestoreReport:
    if not isinstance(check, tuple | list) or len(check) != 2:
        raise InvalidTypeError("check must be a pair: (example, outputs).")
    expected, found = _expected(check[1]), _model_in(into)
    model = Model(found, "the model", Example.of(check[0]))
    if why := model.runner.cannot_fill:
        raise InvalidArgumentError(f"The model cannot be restored: {why}.")
    root, given = model.runner.state if found is into else into, rules_of(rules, options)
    floats = (x.dtype.name for x in expected.values() if dtypes.is_floating(x.dtype.name))
    tolerance = Tolerance.of([*model.dtypes, *floats])
    with closing(open_reader(path, options)) as reader:
        where = reader.path
        choices = _choices(reader, root, given, partial) if infer else [given]

    def attempt(choice: list[Rule]) -> tuple[RestoreReport, Agreement]:
        report = fill_tree(path, root, choice, partial, infer, options, in_place=True)[1]()
        model.refresh()
        return report, compare_outputs(expected, model.outputs(), tolerance)

    with progress_bar("Checking", of_bytes=False) as progress, undone_on_failure(root) as undo:
        passed, nearest = dict[bytes, list[Rule]](), np.inf
        for number, choice in enumerate(choices if choices[1:] else ()):
            agreement = attempt(choice)[1]
            nearest = min(nearest, agreement.error)
            passed |= {_digest(model.reader()): choice} if agreement.equal else {}
            undo()
            if progress:
                progress(number + 1, len(choices))
        if len(passed) > 1:
            raise _undecided(where, list(passed.values()))
        report, agreement = attempt(next(iter(passed.values()), choices[0]))
        run = model.run()
        if not agreement.equal:
            raise _wrong(where, agreement, min(nearest, agreement.error), len(choices))
        require_proof(
            model.name, {x: run.outputs[x] for x in agreement.errors}, flow := Flow(run.tape)
        )
    left = unproved(flow, agreement.errors)
    warnings = [f"The example did not prove {quoted(left)}."] * bool(left)
    return replace(
        report,
        warnings=(*report.warnings, *agreement.notes, *warnings),
        mapping=replace(report.mapping, unproved=left),
    )


def _expected(outputs: Any) -> dict[str, Array]:
    found = tensors_in(outputs)
    if not found:  # Plain numbers, as from a file of JSON.
        found = dict(outputs) if isinstance(outputs, Mapping) else {"": outputs}
    try:
        arrays = {name: array_of(each) for name, each in found.items()}
    except ValueError as error:
        raise InvalidArgumentError(f"The outputs of check are no arrays: {error}") from error
    require_numbers("the answer", arrays)
    return arrays


def _model_in(into: object) -> object:
    """Return `into` if it is a model, and else the one model in that tree."""
    if not tree.is_container(into) or (isinstance(into, tuple) and runner_of(into)):
        return into
    found = [leaf for leaf in tree.leaves(into) if callable(leaf) and runner_of(leaf)]
    if len(found) != 1:
        raise InvalidArgumentError(
            f"check needs one model to run, and this tree has {len(found)}. Restore the model on "
            "its own. A Linen model is (module, variables)."
        )
    return found[0]


def _choices(reader: Reader, root: object, rules: list[Rule], partial: bool) -> list[list[Rule]]:
    """Return the rules with each way to settle the open keys, or just them if those are many."""
    done, pending = list[list[Rule]](), [rules]
    for _ in range(4 * MAX_CHOICES):
        if not pending or len(done) + len(pending) > MAX_CHOICES:
            break
        choice = pending.pop()
        try:
            report = fit(
                Source.of(reader, choice), root, in_place=True, partial=True, infer=True
            ).report
        except MismatchError:
            return [rules]  # The restore itself says so.
        asked = (x for x in report.questions if x.keys[0] in report.candidates)
        offers = ([r for r in x.rules if partial or r[1] != KEEP] for x in asked)
        found = next(filter(None, offers), [])
        pending += ([*choice, Fill(*rule, place="chosen by the check")] for rule in found[::-1])
        done += [choice] * (not found)
    return [rules] if pending else done


def _digest(reader: Reader) -> bytes:
    digest = hashlib.sha256()
    for key in (key for key, info in reader.tensors.items() if info.itemsize):
        digest.update(dtypes.stored_bytes(reader.borrow([key])[0]))
    return digest.digest()


def _undecided(where: str, choices: list[list[Rule]]) -> MismatchError:
    pairs = itertools.zip_longest(*choices[:2])
    keys = [
        each.target
        for pair in pairs
        if pair[0] != pair[1]
        for each in pair
        if isinstance(each, Fill)
    ]
    why = f"{len(choices)} ways to fill {quoted(dict.fromkeys(keys))} all give the known outputs"
    return MismatchError(
        f"{why}. Nothing was restored. Give an example that tells them apart, or a rule.",
        mismatches=[Mismatch("ambiguous", keys[0], (), why)],
    ).at(where)


def _wrong(where: str, agreement: Agreement, error: float, tried: int) -> MismatchError:
    why = agreement.misfit or f"the outputs differ by {error:.1e} of their largest value"
    ways = f" in the best of {counted(tried, 'way')} to settle the open keys" * (tried > 1)
    return MismatchError(
        f"the restored model fails the check: {why}{ways}. Nothing was restored. If the old model "
        "still runs, tensorkeep.port finds the layer at fault, from it or from its trace.",
        mismatches=[Mismatch("outputs", "", (), why)],
    ).at(where)

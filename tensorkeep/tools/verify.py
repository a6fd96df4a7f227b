"""`tensorkeep verify`: check one checkpoint for damage, or all of those in a folder."""

from collections.abc import Iterator, Set
from typing import Any

import click

import tensorkeep as tk
from tensorkeep.saver.progress import progress_bar
from tensorkeep.text import counted, quoted, tensors_and_size
from tensorkeep.tools import options
from tensorkeep.tools.terminal import print_json, print_wrapped


@click.command("verify")
@click.argument("path")
@click.option(
    "--all", "every", is_flag=True, help="Check every step of a run, or all under a folder."
)
@options.as_json
@options.storage
@click.pass_obj
def command(
    warned: Set[str], path: str, every: bool, as_json: bool, storage_options: options.Storage
) -> None:
    """Read a whole checkpoint, and name every damaged tensor and file.

    It checks every checksum, and the object graph against the tensors, and says what it left out.

    \b
    Example: tensorkeep verify out/model
             tensorkeep verify runs/gpt --all
    """
    (_verify_all if every else _verify_one)(path, as_json, storage_options, warned)


def _verify_one(path: str, as_json: bool, storage: options.Storage, warned: Set[str]) -> None:
    from tensorkeep.saver.analysis.verify import report_error

    try:
        with progress_bar("Verifying") as progress:
            report = tk.verify(path, raises=False, progress=progress, storage_options=storage)
    except tk.CorruptCheckpointError as error:
        if as_json:  # Not even its index can be read.
            print_json(_json(path, error))
        raise
    if as_json:
        print_json(report.to_json())
    else:
        print_wrapped(*_lines(report, warned))
    if report.damage:
        raise report_error(report)


def _verify_all(path: str, as_json: bool, storage: options.Storage, warned: Set[str]) -> None:
    from tensorkeep.saver.analysis.verify import report_error, verify_all

    with progress_bar("Verifying") as progress:
        results, others = verify_all(path, progress=progress, storage_options=storage)
    errors = {
        at: result if isinstance(result, Exception) else report_error(result)
        for at, result in results.items()
        if isinstance(result, Exception) or result.damage
    }
    if as_json:
        found = [_json(at, result) for at, result in results.items()]
        print_json({"ok": not errors, "checkpoints": found, "unchecked": others})
    else:
        reports = (each for each in results.values() if not isinstance(each, Exception))
        print_wrapped(*(line for report in reports for line in _lines(report, warned)))
        if others:
            print_wrapped(f"Not checked, being no finished checkpoint: {quoted(others, 20)}.")
        if not errors:
            print_wrapped(f"Checked {counted(len(results), 'checkpoint')}, and found no damage.")
    if errors:
        causes = "\n".join(map(str, errors.values()))
        raise tk.CheckpointError(f"{len(errors):,} of {len(results):,} did not pass.\n{causes}")


def _json(path: str, result: "tk.VerifyReport | tk.CheckpointError") -> dict[str, Any]:
    from tensorkeep.saver.analysis.verify import findings

    if not isinstance(result, Exception):
        return result.to_json()
    if isinstance(result, tk.CorruptCheckpointError):
        return {"path": path, "ok": False, "damage": [d.to_json() for d in findings([result])]}
    return {"path": path, "ok": False, "damage": [], "error": str(result)}


def _lines(report: "tk.VerifyReport", warned: Set[str]) -> Iterator[str]:
    if not report.damage:
        amount = tensors_and_size(report.tensor_count, report.nbytes)
        is_whole = report.checksummed and warned.isdisjoint(report.unchecked)
        verdict = "is whole" if is_whole else "can be read"
        yield f"OK: {report.path} ({report.format}) {verdict}: {amount}."
        if not report.checksummed:
            yield "It has no checksums for its values, so damage to them cannot be ruled out."
        if out := report.outside_graph:
            yield f"Its object graph leaves out {counted(len(out), 'tensor')}: {quoted(out)}."
    yield from (text for text in report.unchecked if text not in warned)

"""Write the weighted mean of several checkpoints."""

from __future__ import annotations

import math
import numbers
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tensorkeep.dtypes import Array
from tensorkeep.errors import (
    CheckpointNotFoundError,
    CheckpointWarning,
    InvalidArgumentError,
    InvalidTypeError,
    Mismatch,
    MismatchError,
)
from tensorkeep.executor import Progress
from tensorkeep.formats import Reader
from tensorkeep.formats.discovery import ledger
from tensorkeep.formats.discovery.resolve import exactly_at, open_reader, resolved_state
from tensorkeep.formats.discovery.state_file import STATE_FILE
from tensorkeep.formats.storage import PathLike, StorageOptions, storage_for
from tensorkeep.graph_mapping import roles
from tensorkeep.graph_mapping.names import object_path
from tensorkeep.graph_mapping.values import Computed, Stored, Value
from tensorkeep.saver.analysis.arithmetic import is_exact, runs
from tensorkeep.saver.analysis.inspect import plain_values
from tensorkeep.saver.engine.computed import ComputedReader, table_of
from tensorkeep.saver.engine.strategy import Strategy
from tensorkeep.saver.engine.write import Target, write
from tensorkeep.text import bullets, counted, quoted

#: What a count of training steps is called, the most telling first.
_STEP_KEYS = (
    *("global_step", "step", "optimizer/_iterations", "optimizer/iter"),
    *("iteration", "epoch", "save_counter"),
)


@dataclass(frozen=True, slots=True, kw_only=True)
class AverageReport:
    """What `average` wrote. `weights` go with `sources`, and add up to 1."""

    sources: tuple[str, ...]
    weights: tuple[float, ...]
    #: The source of everything that was not averaged.
    newest: str
    target: str
    format: str
    nbytes: int
    averaged: tuple[str, ...]
    copied: tuple[str, ...]

    def to_json(self) -> dict[str, Any]:
        return {
            "sources": list(self.sources),
            "weights": list(self.weights),
            "newest": self.newest,
            "target": self.target,
            "format": self.format,
            "bytes": self.nbytes,
            "averaged": list(self.averaged),
            "copied": list(self.copied),
        }


def average(
    sources: PathLike | Iterable[PathLike],
    target: PathLike,
    *,
    weights: Iterable[float] | None = None,
    last: int | None = None,
    format: str | None = None,
    overwrite: bool = False,
    compression: str | None = None,
    max_shard_size: int | str | None = None,
    progress: Progress | None = None,
    storage_options: StorageOptions = None,
    target_storage_options: StorageOptions = None,
) -> AverageReport:
    """Write the mean of `sources` or, with `last`, of that many of one run's checkpoints.

    `weights` has a number for each, and is scaled to add up to 1. Floating-point and complex
    tensors are summed in higher precision and rounded once. Counters and all else are the newest's:
    the one with the highest stored step, or else the highest number in its path, or else the
    last. A failure changes nothing.
    """
    paths = _paths(sources, last, storage_options)
    if target_storage_options is None:
        target_storage_options = storage_options
    destination = Target.at(
        target, format, target_storage_options, overwrite, compression, max_shard_size
    )
    with ExitStack() as stack:
        readers, spellings = list[Reader](), dict[str, PathLike]()
        for path in paths:
            reader = stack.enter_context(closing(open_reader(path, storage_options)))
            # A shell's ckpt-* names each of a bundle's files, and means the checkpoint once.
            if spellings.setdefault(reader.path, path) == path:
                readers.append(reader)
        if len(readers) < 2 and last is None:
            raise InvalidArgumentError(
                "An average needs at least two checkpoints. Give more, or give a run's directory "
                "and --last N (last=N)."
            )
        factors = _factors(weights, len(readers))
        newest = readers[-1] if last else _newest(readers)
        averaged = _averaged_keys(newest)
        _check_alike(readers, newest)
        for reader in (each for each in readers if each.index.origin.quantized):
            raise InvalidArgumentError(
                f"{quoted(keys := reader.index.origin.quantized)} are quantized. Nothing was "
                "written. Dequantize them first, with `tensorkeep convert --dtype float32`."
            ).at(reader.path, keys)
        # A weight of 0 leaves a checkpoint out, even where 0 times its infinity would be NaN.
        counting = [reader for reader, factor in zip(readers, factors, strict=True) if factor]
        mean = _Mean([factor for factor in factors if factor])
        inputs = {"newest": newest} | {str(number): each for number, each in enumerate(counting)}
        values: dict[str, Value] = {}
        for key, info in newest.tensors.items():
            terms = tuple(Stored(info, key, side) for side in list(inputs)[1:])
            of_all = Computed(info, terms, partial(mean.of, key), "mean({})", elementwise=True)
            values[key] = of_all if key in averaged else Stored(info, key, "newest")
        origin = newest.index.origin  # Tensors stay tied only if they are in every source.
        ties = tuple(t for t in origin.ties if all(t in r.index.origin.ties for r in counting))
        index = replace(newest.index, origin=replace(origin, ties=ties))
        result = ComputedReader(index, values, inputs)
        written = write(result, destination, Strategy(progress=progress))
    if mean.with_nan:
        message = f"{written!r}: the average has NaN in {quoted(sorted(mean.with_nan))}. "
        advice = "Find the source of it with `inspect --stats`."
        warnings.warn(message + advice, CheckpointWarning, stacklevel=2)
    return AverageReport(
        sources=tuple(reader.path for reader in readers),
        weights=tuple(factor / math.fsum(factors) for factor in factors),
        newest=newest.path,
        target=written,
        format=destination.format.name_for(newest.index),
        nbytes=sum(map(newest.nbytes, newest.tensors)),
        averaged=tuple(averaged),
        copied=tuple(key for key in newest.tensors if key not in averaged),
    )


def _paths(sources: Any, last: int | None, options: StorageOptions) -> list[PathLike]:
    single = isinstance(sources, str | bytes | os.PathLike)
    if not single and not isinstance(sources, Iterable):
        raise InvalidTypeError(f"sources must be a list of paths, not {sources!r:.60}.")
    paths = [sources] if single else list(sources)
    if last is None:
        return paths
    if not isinstance(last, numbers.Integral) or last < 1 or len(paths) != 1:
        raise InvalidArgumentError("--last (last=) takes a count from 1 up, and one run to search.")
    where, found = _run(paths[0], options)
    if len(found) < last:
        raise InvalidArgumentError(
            f"{where} has {counted(len(found), 'checkpoint')}, so not a last {last}:"
            f"{bullets(found)}Nothing was written. Ask for fewer.",
            path=where,
        )
    return list(found[-last:])


def _run(directory: PathLike, options: StorageOptions) -> tuple[str, list[str]]:
    """Return a run's path and its checkpoints, oldest first."""
    storage, path = storage_for(directory, options)
    if (run := ledger.read_or_rebuild(storage, path)) is not None:
        ledger.warn_of_newer(storage, path, run)
        entries = ledger.mark_missing(storage, path, run.entries)
        return path, [ledger.path_of(storage, path, each) for each in entries if not each.damaged]
    if storage.kind(state_file := storage.join(path, STATE_FILE)) == "file":
        state = resolved_state(storage, state_file)
        listed = [p for p in state.all_model_checkpoint_paths if p != state.model_checkpoint_path]
        return path, [p for p in [*listed, state.model_checkpoint_path] if exactly_at(storage, p)]
    # Orbax's manager calls each checkpoint by its step.
    steps = sorted(filter(str.isdecimal, storage.names(path)), key=int)
    if not steps:
        raise CheckpointNotFoundError(
            f"{path} is not the directory of a training run. Pass one, or list the checkpoints "
            "and leave out --last.",
            path=path,
        )
    return path, [storage.join(path, step) for step in steps]


def _factors(weights: Iterable[float] | None, count: int) -> list[float]:
    """Return the weights, scaled by a power of two so that no sum of products overflows."""
    try:
        found = [1.0] * count if weights is None else [float(each) for each in weights]
    except (TypeError, ValueError) as error:
        raise InvalidTypeError(f"weights must be a list of numbers ({error}).") from error
    if len(found) != count:
        raise InvalidArgumentError(
            f"There are {counted(count, 'checkpoint')} and {counted(len(found), 'weight')}. "
            "Give one weight for each."
        )
    if not any(found) or not all(0 <= each < math.inf for each in found):
        raise InvalidArgumentError(f"The weights {found} must be 0 or more, and not all 0.")
    exponent = math.frexp(max(found))[1] + count.bit_length()
    return [math.ldexp(each, -exponent) for each in found]


def _newest(readers: Sequence[Reader]) -> Reader:
    """Return the newest checkpoint. A shell lists ckpt-10 before ckpt-9, so order counts last."""
    counters = [dict(_counters(reader)) for reader in readers]
    ranks: list[Any] = [[] for _ in readers]
    for name in (name for name in _STEP_KEYS if all(name in each for each in counters)):
        for rank, each in zip(ranks, counters, strict=True):
            rank.append(each[name])
    if len({re.sub(r"\d+", "0", reader.path) for reader in readers}) == 1:
        for rank, reader in zip(ranks, readers, strict=True):
            rank += map(int, re.findall(r"\d+", reader.path))
    return readers[max(range(len(readers)), key=lambda number: (ranks[number], number))]


def _counters(reader: Reader) -> Iterator[tuple[str, int]]:
    yield from ((k, v) for k, v in plain_values(reader.index).items() if type(v) is int)
    for key, info in reader.tensors.items():
        if object_path(key) in _STEP_KEYS and info.size == 1 and is_exact(info.dtype):
            yield object_path(key), int(reader.read(key).item())


def _averaged_keys(reader: Reader) -> dict[str, None]:
    """Return the float tensors, less counters and the values of lookup tables."""
    counters = {
        item.key
        for item, purpose in roles.classify(table_of(reader)).items()
        # Inside a model, a float that is called "step" may well be trained.
        if purpose.role == "counter"
        and (purpose.of_optimizer or not re.search("[/.]", object_path(item.key)))
    }
    return {
        key: None
        for key, info in reader.tensors.items()
        if info.itemsize is not None
        and not is_exact(info.dtype)
        and key not in counters
        and not (key.endswith("-values") and f"{key[:-7]}-keys" in reader.tensors)
    }


def _check_alike(readers: Sequence[Reader], newest: Reader) -> None:
    mismatches, wanted = [], _averaged_keys(newest)
    for reader in readers:
        for key in wanted | _averaged_keys(reader):
            ours, theirs = newest.tensors.get(key), reader.tensors.get(key)
            if ours is None or theirs is None:
                lacking = newest if ours is None else reader
                mismatches += [
                    Mismatch("missing", key, (key,), f"{key!r} is not in {lacking.path}")
                ]
            elif ours != theirs:
                message = (
                    f"{key!r} is {theirs.dtype} {list(theirs.shape)} in {reader.path}, but "
                    f"{ours.dtype} {list(ours.shape)} in {newest.path}"
                )
                same_shape = ours.shape == theirs.shape
                mismatches += [Mismatch("dtype" if same_shape else "shape", key, (key,), message)]
    if mismatches := list(dict.fromkeys(mismatches)):
        lines = bullets((each.message for each in mismatches), 30)
        raise MismatchError(
            f"These checkpoints do not hold the same tensors:{lines}Nothing was written. "
            "Give them the same keys and dtypes first, with `convert --like`.",
            path=newest.path,
            mismatches=mismatches,
        )


class _Mean:
    def __init__(self, factors: Sequence[float]) -> None:
        self.with_nan: set[str] = set()
        self._factors = factors

    def of(self, key: str, *blocks: Array) -> Array:
        if len(blocks) == 1:
            return blocks[0]
        out = np.empty(blocks[0].shape, blocks[0].dtype.newbyteorder("="))
        wider = {"float64": np.longdouble, "complex64": complex, "complex128": np.clongdouble}
        wide: Any = wider.get(out.dtype.name, float)
        with np.errstate(all="ignore"):
            for part, *terms in zip(runs(out), *map(runs, blocks), strict=True):
                part[...] = self._of_run(key, terms, wide)
        return out

    def _of_run(self, key: str, terms: Sequence[Array], wide: Any) -> Array:
        # As pairs of real numbers, since a complex product would turn an infinity into NaN.
        real = np.empty(0, wide).real.dtype
        total: Array = terms[0].astype(wide).view(real)
        total *= self._factors[0]
        for factor, values in zip(self._factors[1:], terms[1:], strict=True):
            term = values.astype(wide).view(real)
            term *= factor
            total += term
        total /= np.array(self._factors, real).sum()
        if np.isnan(total).any():
            self.with_nan.add(key)
        mean: Array = total.view(wide)
        return mean

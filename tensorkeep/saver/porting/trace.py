"""Store a model's weights and one forward pass as a checkpoint, which stands in for the model.

The weights have their own keys. The rest is under `_trace/`:

    tape           JSON, as bytes: the version, the example's form, the operations and the splits
    sketches       a row for each operation that has a sketch, in order
    example/N      the example's arrays
    outputs/N      the outputs
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from tensorkeep import tree
from tensorkeep.errors import InvalidArgumentError, LaterReleaseError
from tensorkeep.formats import Index, Reader
from tensorkeep.formats.discovery.resolve import open_reader
from tensorkeep.formats.memory import MemoryReader
from tensorkeep.formats.reader import damage
from tensorkeep.formats.storage import PathLike, StorageOptions
from tensorkeep.graph_mapping.values import Stored
from tensorkeep.runtime.frameworks.numpy import info_of
from tensorkeep.runtime.tracing import sketches
from tensorkeep.runtime.tracing.tape import Tape, TapeNode
from tensorkeep.saver.engine.computed import ComputedReader
from tensorkeep.saver.engine.write import Target, write
from tensorkeep.saver.porting.example import Example
from tensorkeep.saver.porting.flow import Flow
from tensorkeep.saver.porting.model import Model
from tensorkeep.saver.porting.pieces import Cut
from tensorkeep.saver.porting.reference import Reference
from tensorkeep.saver.porting.splits import WeightSplit

VERSION = 1
_PREFIX = "_trace/"
_TAPE, _SKETCHES = f"{_PREFIX}tape", f"{_PREFIX}sketches"
#: What is stored of each node, before whether it has a sketch.
_FIELDS = (
    "name",
    "shape",
    "dtype",
    "layer",
    "inputs",
    "key",
    "is_activation",
    "from_weights",
    "epsilon",
)


def trace(
    model: object,
    example: object,
    path: PathLike,
    *,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
) -> None:
    """Store a model's weights, an example, its outputs and a small summary of each activation.

    `compare` and `port` take the path in place of `old`, so the two models need not share an
    environment. The model and the example are as for `compare`.
    """
    target = Target.at(path, None, storage_options, overwrite)
    live = Model(model, "model", Example.of(example))
    form, given = tree.flatten([live.example.args, live.example.kwargs], where="the example")
    found, weights = Reference.of(live), live.reader()
    nodes = found.flow.nodes
    tape = {
        "version": VERSION,
        "example": [form, list(given)],
        "outputs": [[name, found.flow.tape.outputs.get(name)] for name in found.outputs],
        "nodes": [[*(getattr(x, name) for name in _FIELDS), x.sketch is not None] for x in nodes],
        "splits": [[at, x.pieces, list(x.held.items())] for at, x in found.flow.splits.items()],
    }
    rows = [node.sketch for node in nodes if node.sketch is not None]
    arrays = {
        _TAPE: np.frombuffer(json.dumps(tape).encode(), np.uint8),
        _SKETCHES: np.array(rows).reshape(-1, sketches.LENGTH),
        **{f"{_PREFIX}example/{n}": each for n, each in enumerate(given.values())},
        **{f"{_PREFIX}outputs/{n}": each for n, each in enumerate(found.outputs.values())},
    }
    tensors = {**weights.tensors, **{key: info_of(x.dtype, x.shape) for key, x in arrays.items()}}
    write(MemoryReader(replace(weights.index, tensors=tensors), weights.saveables, arrays), target)


@contextmanager
def open_trace(
    path: PathLike, example: Example | None, options: StorageOptions
) -> Iterator[Reference]:
    """Give the model that a trace stands for. An `example` has to have the values of its own."""
    with closing(open_reader(path, options)) as reader:
        if _TAPE not in reader.tensors:
            raise InvalidArgumentError(
                "this checkpoint has no forward pass. Write one with tensorkeep.trace where the "
                "old model runs, or use tensorkeep.restore(path, model, infer=True, check=...)."
            ).at(reader.path)
        try:
            found = _read(reader, json.loads(reader.read(_TAPE).tobytes()))
        except LaterReleaseError:
            raise
        except (ValueError, LookupError, TypeError, RecursionError, StopIteration) as error:
            raise damage(
                reader.path, f"its forward pass is invalid: {error!r:.200}", [_TAPE]
            ) from error
        if example is not None and _values(example) != _values(found.example):
            raise InvalidArgumentError(
                "it was traced with another example. Leave the example out to use the stored one, "
                "and give new_example if the new model takes that in another form."
            ).at(reader.path)
        yield found


def _values(example: Example) -> list[bytes]:
    """Return what is equal for two examples that differ only in layout and dtype."""
    arrays = (
        x.astype(np.float32) if x.dtype.kind not in "OSU" else x.astype(bytes)
        for x in example.arrays
    )
    return sorted(np.sort(each, None).tobytes() for each in arrays)


def _read(reader: Reader, stored: Any) -> Reference:
    if stored["version"] != VERSION:
        raise LaterReleaseError("a later tensorkeep wrote this trace. Upgrade.").at(reader.path)
    rows, nodes = iter(reader.read(_SKETCHES).reshape(-1, sketches.LENGTH)), list[TapeNode]()
    for *facts, has_sketch in stored["nodes"]:
        facts = [tuple(each) if isinstance(each, list) else each for each in facts]
        node = TapeNode(
            **dict(zip(_FIELDS, facts, strict=True)), sketch=next(rows) if has_sketch else None
        )
        if not all(0 <= at < len(nodes) for at in node.inputs):
            raise ValueError("an operation takes what is not yet computed")
        if node.key and reader.tensors[node.key].shape != node.shape:
            raise ValueError(f"{node.key!r} has another shape than it was run with")
        if node.key:
            node.dtype = reader.tensors[node.key].dtype
        nodes.append(node)
    form, keys = stored["example"]
    given = {key: reader.read(f"{_PREFIX}example/{n}") for n, key in enumerate(keys)}
    names = dict(stored["outputs"])
    outputs = {name: reader.read(f"{_PREFIX}outputs/{n}") for n, name in enumerate(names)}
    splits = {
        at: WeightSplit([tuple(Cut(*cut) for cut in piece) for piece in pieces], dict(held))
        for at, pieces, held in stored["splits"]
    }
    tape = Tape(nodes, {name: at for name, at in names.items() if at is not None})
    flow = Flow(tape, splits)
    if sum(piece.info.size for piece in flow.pieces) != sum(x.size for x in nodes if x.key):
        raise ValueError("the pieces do not make up the weights")
    if not set(tape.outputs.values()) <= set(range(len(nodes))):
        raise ValueError("an output is the result of no operation")
    values = {k: Stored(info, k) for k, info in reader.tensors.items() if not k.startswith(_PREFIX)}
    index = Index({key: each.info for key, each in values.items()}, origin=reader.index.origin)
    weights = ComputedReader(index, values, {"source": reader})
    return Reference(weights, Example(*tree.unflatten(form, given)), outputs, flow)

"""Load a checkpoint as a new tree."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING, Any, Literal

from tensorkeep import validate
from tensorkeep.dtypes import Array
from tensorkeep.errors import CheckpointWarning, InvalidArgumentError
from tensorkeep.executor import Executor
from tensorkeep.formats.discovery.resolve import open_reader
from tensorkeep.formats.reader import stored_tree
from tensorkeep.formats.storage import PathLike, StorageOptions
from tensorkeep.saver.engine.strategy import threads_for
from tensorkeep.skeletons import array_keys, flat_dict, other_leaves
from tensorkeep.text import quoted

if TYPE_CHECKING:
    from tensorkeep.saver.load_rules import Rules


def load(
    path: PathLike,
    *,
    framework: Literal["numpy", "torch", "jax"] = "numpy",
    like: object = None,
    rules: Rules | None = None,
    partial: bool = False,
    infer: bool = False,
    group: object = None,
    storage_options: StorageOptions = None,
) -> Any:
    """Return the tree as it was saved, or {key: array} from a flat format.

    The tensors are the arrays of `framework`, which share the memory that they were read into.

    With `like`, a tree of NumPy, torch or JAX arrays (or of `jax.ShapeDtypeStruct`), the result is
    a new tree with its containers, array types, devices and shardings. `rules`, `partial`,
    `infer` and `group` are then as for `restore`, and so is a tree that spans several processes.

    Every checksum is checked, and the arrays are the caller's own.
    """
    if like is None and (rules is not None or partial or infer or group is not None):
        raise InvalidArgumentError(
            "rules, partial, infer and group are about a tree to fit: add like=."
        )
    validate.choice("framework", framework, ("numpy", "torch", "jax"))
    if like is not None and framework != "numpy":
        raise InvalidArgumentError("like decides the type of each array: leave framework out.")
    if like is not None:
        # A plain load matches no keys.
        from tensorkeep.saver.state.fill_tree import fill_tree

        return fill_tree(path, like, rules, partial, infer, storage_options, group, in_place=False)[
            0
        ]
    with closing(open_reader(path, storage_options)) as reader:
        convert = None if framework == "numpy" else _converter(framework)
        arrays = reader.load(Executor(threads=threads_for(reader, reader.threads)))
    if quantized := reader.index.origin.quantized:
        warnings.warn(
            f"{reader.path!r}: {quoted(quantized)} are quantized, and load as the stored numbers, "
            "which are not the weights. Dequantize them with `tensorkeep convert --dtype float32`.",
            CheckpointWarning,
            stacklevel=2,
        )
    skeleton = reader.index.tree[0] if reader.index.tree else None
    if reader.index.tree and reader.flat:
        skeleton = flat_dict(arrays, other_leaves(skeleton))
    if convert is not None:
        for key in set(array_keys(skeleton)) if reader.index.tree else list(arrays):
            try:
                if arrays[key].dtype != object:
                    arrays[key] = convert(arrays[key])
            except ValueError as error:
                raise InvalidArgumentError(
                    f"{key!r} cannot be an array of {framework}: {error}."
                ).at(reader.path, [key]) from error
    return stored_tree(reader.path, skeleton, arrays) if reader.index.tree else arrays


def _converter(framework: str) -> Callable[[Array], Any]:
    from tensorkeep.runtime.frameworks.registry import array_maker

    return array_maker(framework)

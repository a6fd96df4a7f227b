"""Parse the notation in which values print, such as transpose('dense/kernel', [1, 0]).

It is parsed as Python but never run: only these functions, keys, lists and numbers mean anything.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from tensorkeep import dtypes
from tensorkeep.graph_mapping import values
from tensorkeep.graph_mapping.rules import factors, head_rows, optimizer_values
from tensorkeep.graph_mapping.table import Getter, Item, Names, Recipe
from tensorkeep.graph_mapping.values import Computed, Stored, Value
from tensorkeep.regions import Region
from tensorkeep.tensors import TensorInfo

KEEP = "template"

_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "transpose": values.transposed,
    "reshape": values.reshaped,
    "flip": values.flipped,
    "concatenate": lambda *found, axis=0: values.concatenated(found, axis),
    "reorder": lambda value, order, axis=0: values.reordered(value, axis, order),
    "stack": lambda *found, axis=0: values.stacked(found, axis),
    "add": lambda *found: values.combined("add", found),
    "subtract": lambda *found: values.combined("subtract", found),
    "multiply": lambda *found: values.combined("multiply", found),
    "weight_norm": factors.weight_norm,
    "magnitude": factors.magnitude,
    "spectral_norm": factors.spectral_norm,
    "rotary_halves": head_rows.rotary_halves,
    "rotary_pairs": head_rows.rotary_pairs,
    "qkv_in_blocks": head_rows.qkv_in_blocks,
    "qkv_by_head": head_rows.qkv_by_head,
    "adam_step": optimizer_values.adam_step,
    "beta_power": optimizer_values.beta_power,
    "velocity": optimizer_values.velocity,
    "accumulator": optimizer_values.accumulator,
}
_LITERAL_ARGUMENTS = ("full", "template")


def parse(text: str, source: Names, place: str) -> Recipe:
    """Return the recipe for an expression. Raises ValueError, now or when the recipe is used."""
    try:
        tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(f"{text!r} is no expression. Put each key in quotes: \"'a/b'\"") from error
    if isinstance(tree, ast.Name) and tree.id == KEEP:
        return Recipe((), place)
    items = {key: source.named(key) for key in _keys(tree)}
    if isinstance(tree, ast.Constant) and items:
        return Recipe((*items.values(),), place)

    def build(get: Getter) -> Value:
        try:
            value = _Evaluation(items, get, place).of(tree)
        except (TypeError, AttributeError, LookupError, ArithmeticError, RecursionError) as error:
            raise ValueError(f"{text!r} gives a function the wrong arguments") from error
        if not isinstance(value, Stored | Computed):
            raise ValueError(f"{text!r} is not a tensor")
        return value

    return Recipe((*items.values(),), place, build)


def _keys(tree: ast.AST) -> list[str]:
    """Return the source's keys in an expression, and check that it uses only known functions."""
    keys, pending = [], [tree]
    for node in pending:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            keys.append(node.value)
        elif isinstance(node, ast.Name | ast.BinOp | ast.Attribute):
            raise ValueError(f"{ast.unparse(node)!r} means nothing here. Put each key in quotes")
        elif isinstance(node, ast.Call):
            name = ast.unparse(node.func)
            if name not in (*_FUNCTIONS, *_LITERAL_ARGUMENTS, *dtypes.ITEM_SIZES):
                known = ", ".join((*_FUNCTIONS, *_LITERAL_ARGUMENTS))
                raise ValueError(f"{name!r} is neither a dtype nor one of {known}")
            pending += [] if name in _LITERAL_ARGUMENTS else [*node.args, *node.keywords]
        else:
            pending += ast.iter_child_nodes(node)
    return keys


class _Evaluation:
    """Turns a parsed expression into a `Value`."""

    def __init__(self, items: dict[str, Item], get: Getter, place: str) -> None:
        self._items = items
        self._get = get
        self._place = place

    def of(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            return self._get(self._items[node.value])
        if isinstance(node, ast.Subscript):
            return self._boxed(self.of(node.value), node.slice)
        if not isinstance(node, ast.Call):
            return ast.literal_eval(node)
        name = ast.unparse(node.func)
        if name == "template":
            return self._get.template(*map(ast.literal_eval, node.args))
        if name == "full":
            shape, number, dtype = map(ast.literal_eval, node.args)
            info = TensorInfo(dtype, shape)
            if info.itemsize is None or type(number) not in (int, float):
                raise TypeError
            return values.full(info, 0 if self._get.of_slots else number)
        arguments = list(map(self.of, node.args))
        if name in dtypes.ITEM_SIZES:
            (value,) = arguments
            return values.cast(value, name, self._place)
        return _FUNCTIONS[name](*arguments, **{str(k.arg): self.of(k.value) for k in node.keywords})

    def _boxed(self, value: Value, index: ast.expr) -> Value:
        shape, parts = value.info.shape, index.elts if isinstance(index, ast.Tuple) else [index]
        for axis, part in enumerate(parts):
            if isinstance(part, ast.Constant) and type(part.value) is int:
                rest = ast.Tuple([*parts[:axis], *parts[axis + 1 :]])
                value = values.indexed(value, axis, part.value)
                is_whole = all(ast.unparse(each) == ":" for each in rest.elts)
                return value if is_whole else self._boxed(value, rest)
        bounds = [(0, side) for side in shape]
        for axis, part in enumerate(parts):
            if not isinstance(part, ast.Slice) or part.step is not None:
                raise ValueError("an index is a range or a number for each axis, as in [0:3, :]")
            low, high = (ast.literal_eval(x) if x else None for x in (part.lower, part.upper))
            bounds[axis] = (low or 0, shape[axis] if high is None else high)
        starts, sides = tuple(a for a, _ in bounds), tuple(b - a for a, b in bounds)
        if min((*starts, *sides, 0)) < 0:
            raise ValueError("a range counts up, from 0 or more")
        return values.boxed(value, Region(starts, sides))

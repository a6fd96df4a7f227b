"""Group one side's weights into layers, and give each tensor its role, whatever the framework."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

from tensorkeep.graph_mapping import builder, customs, values, words
from tensorkeep.graph_mapping.builder import DraftNode
from tensorkeep.graph_mapping.grouping import grouped
from tensorkeep.graph_mapping.inference.evidence import KERAS_3_KEY, Evidence
from tensorkeep.graph_mapping.rules import factors
from tensorkeep.graph_mapping.table import Item, Table
from tensorkeep.graph_mapping.words import Label
from tensorkeep.origin import Use
from tensorkeep.regions import Shape

_ROLES = words.by_spelling(customs.TENSORS)
_SPELLINGS = "|".join(sorted(_ROLES, key=len, reverse=True))
#: A role with the layer's name before or after it: conv1_w, W_conv1, b1.
_AFFIXED = re.compile(rf"(?i)(?:(.+?)_)??({_SPELLINGS})(?:(_.+|[0-9]+))?")
_TORCH_RECURRENT = re.compile(r"((?:weight|bias)_(?:ih|hh|hr))(?:_(l[0-9]+(?:_reverse)?))?")
_SERIES = re.compile(r"layer(_[0-9]+)?")
_UNNAMED = re.compile(r"(?:Variable|arr|param)(?:_([0-9]{1,9}))?")
#: The sub-layers that are one recurrent cell: Flax's gates, and those of TensorFlow 1's GRU.
_GATES = re.compile(r"[ih][ifgorzn]|gates|candidate")
_LETTERS: dict[tuple[str, ...], str] = {("q",): "query", ("k",): "key", ("v",): "value"}
#: The spelling of a kernel that was sliced out of a stack, whose orientation is unknown.
STACKED = "stacked"
#: The labels that come from text: a layer's key or object path, and its variables' name.
NAME_LABELS = ("path", "name")
_COLLECTIONS = ("params", "batch_stats", "model_weights")


@dataclass(eq=False, slots=True)
class Layer:
    """The tensors of one layer, with what its name and position say about it.

    `tensors` is keyed by role, such as "kernel". A tensor with no known role is alone in its layer,
    under the role "".
    """

    tensors: dict[str, Item]
    #: Its label in each ordering of the layers: its "path" and "name", its "stored" position and,
    #: in Keras, its place in the order of creation ("counter") and of execution ("run").
    labels: dict[str, Label]
    path: tuple[str, ...]
    #: How its kernel's key is spelled, which tells the convention where the file does not.
    spelling: str = ""
    #: Its class in snake case, or failing that its name.
    kind: str = ""
    words: frozenset[str] = field(default_factory=frozenset)
    #: The last part of its "path" and of its "name", where a person chose that.
    chosen: Mapping[str, tuple[object, ...]] = field(default_factory=dict)
    #: What it is for, if `customs` knows its name: "gate", "shortcut", "position table".
    purpose: str = ""
    #: Whether `customs` explains all of its name within its block, as for `post_attention_norm`.
    is_placed: bool = False
    #: For a layer of an exported graph, what that does with its main tensor.
    use: Use | None = None

    @property
    def own_name(self) -> str:
        """The last part of its path."""
        return "".join(self.path[-1:])

    @property
    def own_words(self) -> frozenset[str]:
        """The distinctive words of the last part of its path."""
        return words.distinctive_words([words.label_of(self.path[-1:])])


def shape_of(item: Item) -> Shape:
    """Return the shape with which the tensor is stored, which rules do not change."""
    assert item.stored is not None
    return item.stored.shape


def first_key(item: Item) -> str:
    """Return the key under which the tensor is stored, whatever rules have called it since."""
    found = values.stored_in(item.value) if item.value else []
    return found[0].key if found and found[0].reader is None else item.key


def is_rearranged(item: Item) -> bool:
    """Tell whether a rule has moved the tensor's elements."""
    return item.value is not None and not values.is_local(item.value)


def is_role(leaf: str) -> bool:
    """Tell whether the last part of a key only says what a tensor is for, as `bias` does."""
    return re.sub(r":[0-9]+\Z", "", leaf).lstrip("_").lower() in _ROLES


@dataclass(slots=True)
class _ParsedKey:
    """A tensor, with the layer (`scope`) and the role that its key or name gives it."""

    item: Item
    scope: tuple[str, ...]
    role: str
    spelling: str = ""
    name: tuple[str, ...] = ()


def _split(parts: Sequence[str]) -> tuple[tuple[str, ...], str, str]:
    """Return the layer's path, the role and its spelling."""
    if len(parts) > 1 and parts[-1] == "value" and parts[-2] in _ROLES:
        parts = parts[:-1]  # Flax's NNX wraps each variable.
    scope = tuple(parts[:-1])
    own, role, spelling = _leaf(parts[-1] if parts else "", bool(scope))
    return scope + own, role, spelling


@lru_cache(maxsize=1 << 14)
def _leaf(leaf: str, has_scope: bool) -> tuple[tuple[str, ...], str, str]:
    """Return what the last part of a key adds to the layer's path, the role and its spelling."""
    leaf = re.sub(r":[0-9]+\Z", "", leaf).lstrip("_")
    if match := _TORCH_RECURRENT.fullmatch(leaf):
        return (*filter(None, [match[2]]),), match[1], "weight"
    if match := _AFFIXED.fullmatch(leaf):
        role = _ROLES[match[2].lower()]
        if role == "table" and leaf.lower() != match[2].lower():
            return (leaf,), role, leaf
        # TensorFlow 1 makes w, w_1 and so on, which count as layers of those names would.
        after = f"layer{match[3] or ''}" if not match[1] else (match[3] or "")
        own = (each for each in (match[1], after if match[3] or not has_scope else "") if each)
        return (*own,), role, match[2].lower()
    return (leaf,), "", leaf


def _plain(text: str, evidence: Evidence) -> list[str]:
    """Split a key into parts, leaving out those that a framework or a wrapper adds."""
    parts = [part for part in words.components(text.removesuffix(":0")) if part != customs.WRAPPED]
    if evidence.framework != "torch":
        parts = [p for p in parts[:-1] if p not in _COLLECTIONS] + parts[-1:]
    if evidence.framework == "keras":  # A layer's group, and then its name again.
        parts = [p for n, p in enumerate(parts) if not n or p != parts[n - 1] or p.isdigit()]
    return parts


def _parsed_keys(items: Sequence[Item], table: Table, evidence: Evidence) -> Iterator[_ParsedKey]:
    labels, counts = table.labels(), Counter(item.name for item in items)
    parts = {item: _plain(item.key, evidence) for item in items if item.node is None}
    factored = {item: found for item in parts if (found := factors.factor_of(parts[item]))}
    # A lone weight_v is more likely an attention's values.
    computed = {scope for scope, factor in factored.values() if factor in ("g", "original")}
    for item in items:
        if item in factored and factored[item][0] in computed:
            yield _ParsedKey(item, *factored[item], "weight")
            continue
        if item.node is None:
            yield _ParsedKey(item, *_split(parts[item]))
            continue
        by_path = _split(builder.split_path(labels[item]))
        by_name = _split(words.components(item.name))
        if by_name[2] == "kernel" == by_path[1]:
            by_path = (*by_path[:2], "kernel")
        named = by_name[0] if counts[item.name] == 1 else ()
        yield _ParsedKey(
            item, *(by_name if named and by_name[1] and not by_path[1] else by_path), named
        )


def _by_layer(members: Sequence[_ParsedKey]) -> dict[tuple[str, ...], dict[str, _ParsedKey]]:
    """Group tensors by their layer's path, and then by role."""
    scopes = {parsed.scope for parsed in members}
    found: dict[tuple[str, ...], dict[str, _ParsedKey]] = defaultdict(dict)
    for parsed in members:
        scope, role = parsed.scope, parsed.role
        if role and (*scope, "layer_1") in scopes:
            scope = (*scope, "layer")  # The first of the series w, w_1.
        elif role == "bias" and scope[-1:] in _LETTERS and (*scope[:-1], "qkv") in scopes:
            scope, role = (*scope[:-1], "qkv"), f"{_LETTERS[scope[-1:]]} bias"  # q_bias beside qkv
        elif role and scope and _GATES.fullmatch(scope[-1]):
            cell = (("gates", "candidate"), ("ii", "hi"), ("ir", "hr"))
            if any(all((*scope[:-1], gate) in scopes for gate in gates) for gates in cell):
                scope, role = scope[:-1], f"{scope[-1]}/{role}"
        while scope in found and (role in found[scope] or not role or "" in found[scope]):
            scope = (*scope, parsed.spelling)
        found[scope][role] = parsed
    _split_skewed_series(found)
    _pair_unnamed(found)
    return found


def _split_skewed_series(found: dict[tuple[str, ...], dict[str, _ParsedKey]]) -> None:
    """Give each tensor of a series (w, w_1, b, b_1) its own layer, if some lack a role.

    Each spelling is numbered on its own, so one missing bias shifts the rest.
    """
    series: dict[tuple[str, ...], list[tuple[str, ...]]] = defaultdict(list)
    for scope, members in found.items():
        if scope and _SERIES.fullmatch(scope[-1]):
            spelled = (words.components(parsed.item.called) for parsed in members.values())
            series[scope[:-1]] += [scope] * (scope[-1] not in itertools.chain(*spelled))
    for scopes in series.values():
        if len({frozenset(found[scope]) for scope in scopes}) > 1:
            for scope in scopes:
                for role, parsed in found.pop(scope).items():
                    found[(*scope[:-1], role, scope[-1])] = {role: parsed}


def _pair_unnamed(found: dict[tuple[str, ...], dict[str, _ParsedKey]]) -> None:
    """Join unnamed variables into layers, if kernels and their biases alternate."""
    series = defaultdict(list)
    for scope, members in found.items():
        if "" in members and (match := _UNNAMED.fullmatch(members[""].spelling)):
            series[scope[:-1]].append((int(match[1] or 0), scope))
    for numbered in series.values():
        scopes = [scope for _, scope in sorted(numbered)]
        shapes = [shape_of(found[scope][""].item) for scope in scopes]
        pairs = list(zip(shapes[::2], shapes[1::2], strict=False))
        if len(scopes) % 2 == 0 and all(len(w) > 1 and b in (w[-1:], w[:1]) for w, b in pairs):
            for kernel, bias in zip(scopes[::2], scopes[1::2], strict=True):
                found[kernel] = {
                    "kernel": replace(found[kernel][""], spelling=""),
                    "bias": found.pop(bias)[""],
                }


def _graph_positions(table: Table) -> dict[DraftNode, Label]:
    """Return each node's position in the order in which attributes were set, if that is known.

    A Checkpoint sorts its keywords, so their order shows nothing.
    """
    if table.root is None:
        return {}
    paths = table.paths()
    if all(list(node.children) == sorted(node.children) for node in paths):
        return {}
    positions: dict[DraftNode, Label] = {table.root: ()}
    queue = [table.root]
    for node in queue:
        edges = [edge for edge in node.children if edge != builder.COUNTER]
        is_sorted = node is table.root and edges == sorted(edges)
        for number, (edge, child) in enumerate(node.children.items()):
            path = builder.join_path(None if node is table.root else paths[node], edge)
            if child not in positions and paths.get(child) == path:
                step = words.label_of([edge]) if is_sorted else words.ranked(number)
                positions[child] = positions[node] + step
                queue.append(child)
    return positions


def _counter(name: Sequence[str]) -> Label:
    """Return the label of an automatic name, which Keras numbers by class across the process."""
    for at, part in enumerate(name):
        if words.is_automatic(part) and not part.startswith(("sequential", "functional")):
            return words.label_of(name[at:])
    return ()


def _chosen(path: Sequence[str], name: Sequence[str]) -> Mapping[str, tuple[object, ...]]:
    """Return the last part of the path and of the name as tokens, unless it is automatic."""
    return _chosen_of("".join(path[-1:]), "".join(name[-1:]))


@lru_cache(maxsize=1 << 14)
def _chosen_of(path: str, name: str) -> Mapping[str, tuple[object, ...]]:
    return {
        ordering: tuple(token[:2] for token in words.label_of([part]))
        for ordering, part in (("path", path), ("name", name))
        if re.search(r"[^\W\d_]", part) and not words.is_automatic(part)
    }


def _configured(name: Sequence[str], evidence: Evidence) -> tuple[Label, str]:
    """Return a layer's position and class in the Keras configuration, if it is there."""
    for at in reversed(range(len(name) if evidence.configured else 0)):
        if name[at] in evidence.configured:
            position, kind = evidence.configured[name[at]]
            inner = words.label_of(name[at + 1 :])
            return words.ranked(position) + inner, "" if inner else kind
    return (), ""


def _named_layers(items: Sequence[Item], table: Table, evidence: Evidence) -> Iterator[Layer]:
    positions = _graph_positions(table)
    ranks = _stored_ranks(evidence)
    series = evidence.framework in ("tensorflow", "keras") or table.root is not None
    for scope, members in _by_layer(list(_parsed_keys(items, table, evidence))).items():
        main = members.get("kernel") or next(iter(members.values()))
        item, name = main.item, main.name if main.item.node else scope
        labels = {"path": words.label_of(scope, series=series)}
        stored, kind = _configured(name, evidence)
        if item.node is not None:
            labels["name"] = words.label_of(name)
            stored = positions.get(item.node, ())
        elif not stored and ranks:
            stored = min(ranks.get(parsed.item.key, ()) for parsed in members.values())
        labels["stored"] = stored
        if stored and (
            any(part.startswith(("layer_with_weights-", "_operations")) for part in scope)
            or (evidence.framework == "keras" and (kind or len(scope) == 1))
        ):
            labels["run"] = stored
        if item.node is not None or evidence.framework == "keras":
            labels["counter"] = _counter(name)
        dotted = main.spelling == "weight" and "." in item.key.rpartition("/")[2] and not item.node
        yield Layer(
            {role: parsed.item for role, parsed in members.items()},
            labels,
            scope,
            ".weight" if dotted else main.spelling,
            kind or "/".join(name[-2:] or scope[-1:]).lower(),
            chosen=_chosen(scope, name),
        )


def _stored_ranks(evidence: Evidence) -> dict[str, Label]:
    """Return each key's position in the file, or nothing if the keys were merely sorted.

    Keras 2 lists a nested model's frozen layers last, so the keys of one top-level layer share a
    position.
    """
    first: dict[str, int] = {}
    keys = [] if evidence.uses else list(evidence.order)
    if not evidence.layer_names and len(keys) > 8 and keys == sorted(keys):
        return {}  # Its keys were sorted on the way, as safetensors sorts them.
    return {
        key: words.ranked(first.setdefault(evidence.layer_names.get(key, key), rank))
        for rank, key in enumerate(keys)
    }


def _keras_3_roles(kind: str, shapes: Sequence[Shape]) -> Sequence[str] | None:
    """Infer the roles of a Keras 3 layer's numbered variables from its class and shapes.

    "affine" is a lone gamma or beta.
    """
    ranks = tuple(map(len, shapes))
    if len(set(shapes)) == 1 and (ranks[0] == 1 or "norm" in kind):
        is_norm = re.search(r"norm|(\b|_)(bn|ln)", kind)
        if len(shapes) == 4 or (len(shapes) == 3 and is_norm):
            return (*(("gamma", "beta") if len(shapes) == 4 else ("affine",)), "mean", "variance")
        if len(shapes) == 2 and is_norm:
            has_statistics = re.search(r"batch|\bnormal|bn", kind)
            return ("mean", "variance") if has_statistics else ("gamma", "beta")
        return None
    if ranks == (2,):
        is_dense = re.search(customs.DENSE, kind)
        return ("table",) if "embedding" in kind else ("kernel",) if is_dense else None
    if ranks == (2, 2) and "embedding" in kind and shapes[0] == shapes[1][::-1]:
        return ("table", "kernel")  # The table, and a head of its own that reads the words back.
    is_cell = ranks[:2] == (2, 2) or ("lstm" in kind and len(set(ranks[:2])) == 1 < len(ranks))
    if is_cell and len(ranks) < 4 and shapes[0][-1] == shapes[1][-1]:
        return ("kernel", "recurrent_kernel", "bias")
    if ranks[:2] in ((3, 3), (4, 4)) and len(ranks) < 4 and set(shapes[1][:-2]) == {1}:
        return ("depthwise_kernel", "pointwise_kernel", "bias")
    if ranks[0] > 1 and len(ranks) < 3 and ranks[0] > sum(ranks[1:]):
        return ("depthwise_kernel" if "depthwise" in kind else "kernel", "bias")
    return None


def _keras_3_layers(items: Mapping[Item, re.Match[str]], evidence: Evidence) -> Iterator[Layer]:
    groups = grouped((match[1] or "", (int(match[2]), item)) for item, match in items.items())
    for group, numbered in groups.items():
        path = tuple(filter(None, group.split("/")))
        prefixes = ("/".join(path[: n + 1]) for n in range(len(path)))
        name = [evidence.layer_names[each] for each in prefixes if each in evidence.layer_names]
        stored, kind = _configured(name, evidence)
        classes = [part for part in (*path[-1:], *name[-1:]) if words.is_automatic(part)]
        kind = kind or next(iter(classes), "/".join((*path[-1:], *name[-1:]))).lower()
        labels = {"path": words.label_of(path), "name": words.label_of(name)}
        labels |= {"stored": stored, "counter": _counter(name)}
        labels["run"] = stored or (labels["path"] if path[-2:-1] == ("layers",) else ())
        variables = [item for _, item in sorted(numbered, key=lambda pair: pair[0])]
        cell = "".join(path[-2:-1]) if path[-1:] == ("cell",) else ""
        roles = _keras_3_roles(cell + kind, list(map(shape_of, variables)))
        if roles is not None or (len(variables) == 1 and path):
            tensors = dict(zip(roles or [""], variables, strict=False))
            yield Layer(
                tensors, labels, path, "kernel" * bool(roles), kind, chosen=_chosen(path, name)
            )
            continue
        for number, item in enumerate(variables):
            own = {k: v + words.ranked(number) * bool(v) for k, v in labels.items()}
            yield Layer({"": item}, own, (*path, str(number)), "", kind)


def _graph_layers(items: Sequence[Item], evidence: Evidence) -> Iterator[Layer]:
    """Give the layers of an exported graph, whose operations show what the keys do not."""
    uses = {item: evidence.uses[item.key] for item in items}
    for members in grouped((use.layer, item) for item, use in uses.items()).values():
        use = next((uses[item] for item in members if uses[item].axes), uses[members[0]])
        path = tuple(words.components(use.name)) if use.name else ()
        place = words.ranked(use.position)
        yield Layer(
            {uses[item].role: item for item in members},
            {"path": words.label_of(path, series=True), "stored": place, "run": place},
            path,
            "kernel" if use.role == "kernel" else "",
            use.kind,
            chosen=_chosen(path, ()),
            use=use,
        )


def layers_of(items: Sequence[Item], table: Table, evidence: Evidence) -> list[Layer]:
    """Group `items` into layers."""
    numbered = {i: m for i in items if (m := KERAS_3_KEY.fullmatch(i.called))}
    exported = dict.fromkeys(i for i in items if i.key in evidence.uses and i not in numbered)
    named = [item for item in items if item not in numbered and item not in exported]
    layers = [
        *_keras_3_layers(numbered, evidence),
        *_graph_layers(list(exported), evidence),
        *_named_layers(named, table, evidence),
    ]
    counters = [layer.labels.get("counter") for layer in layers]
    repeated = any(count > 1 for each, count in Counter(counters).items() if each)
    for layer in layers:
        layer.labels = {
            k: v for k, v in layer.labels.items() if v and not (repeated and k == "counter")
        }
        layer.words = words.distinctive_words(layer.labels.get(k, ()) for k in NAME_LABELS)
    return layers


def renamed(layer: Layer, ordering: str, text: str) -> Layer:
    """Return the layer after a rule gave one of its tensors a new key ("path") or "name"."""
    match = KERAS_3_KEY.fullmatch(text)
    scope = words.components(match[1] or "") if match else _split(words.components(text))[0]
    is_graph = any(item.node for item in layer.tensors.values())
    kept = ("stored", "path", "name") if is_graph else ("stored",)
    labels = {k: v for k, v in layer.labels.items() if k in kept}
    labels = {k: v for k, v in (labels | {ordering: words.label_of(scope)}).items() if v}
    return replace(
        layer,
        labels=labels,
        path=tuple(scope) if ordering == "path" else layer.path,
        chosen=_chosen(scope, ()),
        words=words.distinctive_words(labels.get(k, ()) for k in NAME_LABELS),
    )


def sliced(stack: Layer, path: tuple[str, ...], tensors: dict[str, Item]) -> Layer:
    """Return one layer of a stack. A matrix with no role is a kernel of unknown orientation."""
    layer = replace(stack, tensors=tensors, path=path, labels={"path": words.label_of(path)})
    if "" in tensors and len(shape_of(tensors[""])) == 2:
        return replace(layer, tensors={"kernel": tensors[""]}, spelling=STACKED)
    return layer

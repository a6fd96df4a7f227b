"""Write a `.keras` file: a zip of a model's config.json, metadata.json and assets, and its weights.

Keras builds the model from config.json, and casts each stored weight to its variable's dtype.
"""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tensorkeep import dtypes, regions
from tensorkeep.errors import CheckpointWarning, InvalidArgumentError
from tensorkeep.formats import Index, Storage, WriteOptions
from tensorkeep.formats.hdf5 import writer
from tensorkeep.formats.hdf5.reader import CONFIG, WEIGHTS, weights_index
from tensorkeep.formats.registry import Location
from tensorkeep.formats.singlefile.sources import PinnedFile, parsing
from tensorkeep.formats.singlefile.zip_writer import ZipBuilder
from tensorkeep.formats.singlefile.zips import Archive, Member
from tensorkeep.formats.storage.local_files import OutputFile
from tensorkeep.formats.writer import refuse_contents
from tensorkeep.keras_layout import KERAS_ZIP
from tensorkeep.text import quoted

_METADATA = "metadata.json"
#: The groups of what `compile` adds to a model.
_COMPILED = re.compile(r"(optimizer|_?(compile_)?metrics|_loss_tracker|_compile_loss)/")


@dataclass(frozen=True, slots=True)
class KerasModel:
    """What a `.keras` file needs besides the values of its weights."""

    #: The weights that the model has, and the groups and attributes of their file.
    index: Index
    #: Every member but the weights.
    members: Mapping[str, Member | bytes]
    is_keras_2: bool


def model_for(storage: Storage, path: str, index: Index, options: WriteOptions) -> KerasModel:
    """Return the model that `index` has the weights of. Raise if Keras would not load them."""
    if options.model is not None and options.model.format.name == KERAS_ZIP:
        model = _stored_model(PinnedFile.open(options.model.storage, options.model.path), index)
    else:
        model = _described_model(path, index)
    _check_keys(path, index, model)
    readable = {*dtypes.NUMPY, dtypes.STRING, *(() if model.is_keras_2 else ("bfloat16",))}
    problems = {
        key: f"Keras {2 if model.is_keras_2 else 3} reads no {info.dtype}. Cast it to float16."
        for key, info in index.tensors.items()
        if info.dtype not in readable
    }
    refuse_contents(path, KERAS_ZIP, problems)
    writer.check(storage, path, KERAS_ZIP, index, options)
    return model


def warn_of_assets(template: Location, source: Location | None) -> None:
    """Warn if the template brings vocabularies that the source does not show to be its own."""

    def assets(at: Location | None) -> set[tuple[str, int]]:
        if at is None or at.format.name != KERAS_ZIP:
            return set()
        members = Archive.open(PinnedFile.open(at.storage, at.path)).members
        return {(name, x.checksum) for name, x in members.items() if name.startswith("assets/")}

    if own := sorted(name for name, _ in assets(template) - assets(source)):
        warnings.warn(
            f"The result takes {quoted(own)} from the template {template.path!r}. A vocabulary "
            "must be the one with which the weights were trained, or the outputs will be wrong.",
            CheckpointWarning,
            stacklevel=2,
        )


def _stored_model(file: PinnedFile, index: Index) -> KerasModel:
    """Read a `.keras` file. If `index` lacks its optimizer, the model is no longer compiled."""
    archive = Archive.open(file)
    members: dict[str, Member | bytes] = {n: m for n, m in archive.members.items() if n != WEIGHTS}
    malformed = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
    with parsing(file.path, lambda error: f"it describes no Keras model ({error!r})", malformed):
        own = weights_index(archive)
        metadata = json.loads(archive.members[_METADATA].read()) if _METADATA in members else {}
        config = json.loads(archive.members[CONFIG].read())
        if any(key.startswith("optimizer/") for key in own.tensors.keys() - index.tensors):
            config.pop("compile_config", None)
            members[CONFIG] = json.dumps(config).encode()
            kept = (key for key in own.tensors if key in index.tensors or not _COMPILED.match(key))
            own = replace(own, tensors={key: own.tensors[key] for key in kept})
        return KerasModel(own, members, metadata.get("keras_version", "").startswith("2"))


def _described_model(path: str, index: Index) -> KerasModel:
    """Make do with the architecture that the origin records, if it is sure to be the whole."""
    origin = index.origin
    try:
        objects = list(_objects_in(json.loads(origin.config)))
    except (ValueError, RecursionError):
        objects = []
    # Rules that change the keys drop the attributes, and a model inside a tree has a prefix.
    if not objects or "vars" not in origin.attributes:
        raise _needs_template(path, "these weights do not come with one that has their keys")
    # Unlike a saved configuration, that of `to_json` does not mark a layer that models share.
    layers: set[str] = set()
    for each in objects:
        kind, module, settings = each["class_name"], str(each.get("module")), each["config"]
        is_custom = not re.fullmatch(r"None|(tf_)?keras(\..*)?", module)
        is_custom |= module == "None" and not str(kind).startswith("__")
        if is_custom or ("vocabulary_size" in settings and not settings.get("vocabulary")):
            raise _needs_template(path, f"its {kind} may need files, such as a vocabulary")
        is_layer = "build_config" in each and origin.format != KERAS_ZIP
        if is_layer and (name := str(settings.get("name"))) in layers:
            raise _needs_template(path, f"its layer {name!r} may be shared by nested models")
        layers.update([name] if is_layer else ())
    is_keras_2 = "name" not in origin.attributes["vars"]
    metadata = json.dumps({"keras_version": "2" if is_keras_2 else "3"})
    members = {_METADATA: metadata.encode(), CONFIG: origin.config.encode()}
    return KerasModel(index, members, is_keras_2)


def _objects_in(node: Any) -> Iterator[dict[str, Any]]:
    """Give every object that a configuration describes."""
    if isinstance(node, dict) and "class_name" in node and isinstance(node.get("config"), dict):
        yield node
    for child in node.values() if isinstance(node, dict) else node if type(node) is list else ():
        yield from _objects_in(child)


def _check_keys(path: str, index: Index, model: KerasModel) -> None:
    ours, theirs = ({(k, v.shape) for k, v in x.tensors.items()} for x in (index, model.index))
    if wrong := sorted({key for key, _ in ours ^ theirs}):
        problem = f"the source's model differs from these weights at {quoted(wrong)}"
        raise _needs_template(path, problem, wrong)


def _needs_template(path: str, problem: str, keys: Iterable[str] = ()) -> InvalidArgumentError:
    return InvalidArgumentError(
        f"a .keras file holds a whole model, and {problem}. Nothing was written. Call "
        "save('model.keras') on the untrained model and give that file as --like, or end the path "
        "with .weights.h5."
    ).at(path, keys)


class KerasZipWriter(writer.Hdf5Writer):
    """Copies the model's other members, and writes the HDF5 file in place as the last."""

    def __init__(self, storage: Storage, path: str, index: Index, options: WriteOptions) -> None:
        self._model = model = model_for(storage, path, index, options)
        # Keras 2 needs the groups of layers without weights too.
        attributes = index.origin.attributes or model.index.origin.attributes
        origin = replace(index.origin, attributes=attributes)
        super().__init__(storage, path, replace(index, origin=origin), options)
        self._archive = ZipBuilder(self._stage)

    def _begin_file(self) -> int:
        for name, member in self._model.members.items():
            if isinstance(member, bytes):
                self._archive.add(name, member)
            else:
                self._copy(member, self._archive.add(name, size=member.size).start)
        self._weights = self._archive.add(WEIGHTS)
        return self._weights.start

    def _copy(self, member: Member, start: int) -> None:
        with self._stage.local.edit(self._stage.file(0)) as file:
            for at in range(0, member.size, regions.BLOCK_BYTES):
                block = memoryview(bytearray(min(regions.BLOCK_BYTES, member.size - at)))
                member.read_into(at, block)
                self._archive.write(file, start + at, block)

    def _store(self, key: str, file: OutputFile, offset: int, data: memoryview) -> int:
        return self._archive.write(file, offset, data)

    def _end_file(self, size: int) -> None:
        self._weights.size = size
        self._archive.finish()

"""Declare, parse and print the protobuf messages of TensorFlow's files.

They are declared in a private descriptor pool, so that tensorkeep and TensorFlow import together,
and built on first use, so that no generated code ties us to a protobuf version.
"""

from __future__ import annotations

from functools import cache
from typing import Any

# message: its fields as "number [repeated] type name"
_SCHEMA = {
    "Dim": ["1 int64 size"],
    "Shape": ["2 repeated Dim dim", "3 bool unknown_rank"],
    "Extent": ["1 int64 start", "2 int64 length"],
    "Slice": ["1 repeated Extent extent"],
    "Versions": ["1 int32 producer", "2 int32 min_consumer", "3 repeated int32 bad_consumers"],
    "BundleHeader": [
        "1 int32 num_shards",
        "2 int32 endianness",
        "3 Versions version",
        "74107 bytes tensorkeep_notes",  # Ours, numbered far from TensorFlow's fields.
    ],
    "BundleEntry": [
        "1 int32 dtype",
        "2 Shape shape",
        "3 int32 shard_id",
        "4 int64 offset",
        "5 int64 size",
        "6 fixed32 crc32c",
        "7 repeated Slice slices",
    ],
    "V1Tensor": ["1 bytes name", "2 Shape shape", "3 int32 dtype", "4 repeated Slice slices"],
    "V1Tensors": ["1 repeated V1Tensor tensors", "2 Versions version"],
    "V1Header": ["1 V1Tensors meta"],
    # Text is declared as bytes, because protobuf's backends disagree about invalid UTF-8.
    "CheckpointState": [
        "1 bytes model_checkpoint_path",
        "2 repeated bytes all_model_checkpoint_paths",
        "3 repeated double all_model_checkpoint_timestamps",
        "4 double last_preserved_timestamp",
    ],
    "Edge": ["1 int32 node_id", "2 bytes local_name"],
    "Attribute": ["1 bytes name", "2 bytes full_name", "3 bytes checkpoint_key"],
    "Slot": ["1 int32 original_node_id", "2 bytes slot_name", "3 int32 slot_node_id"],
    "Node": [
        "1 repeated Edge children",
        "2 repeated Attribute attributes",
        "3 repeated Slot slot_variables",
        "4 bytes registered_saver",  # A message, which we only carry.
    ],
    "ObjectGraph": ["1 repeated Node nodes"],
}


_SCHEMAS = [_SCHEMA]


def declare(schema: dict[str, list[str]]) -> None:
    """Register more message types, which may refer only to one another.

    Beside "repeated" a field may be "packed", and its type "map<key,value>". An enum is a list of
    "NAME=number".
    """
    _SCHEMAS.append(schema)


@cache
def _pool(position: int) -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool

    schema = _SCHEMAS[position]
    kinds: Any = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="tensorkeep.proto", package="tensorkeep")

    def add_field(message: Any, declaration: str) -> None:
        number, *repeated, kind, name = declaration.split()
        label = kinds.LABEL_REPEATED if repeated or "<" in kind else kinds.LABEL_OPTIONAL
        field = message.field.add(name=name, number=int(number), label=label)
        if repeated == ["packed"]:
            field.options.packed = True
        if kind.startswith("map<"):
            entry = message.nested_type.add(name=f"{name.title().replace('_', '')}Entry")
            entry.options.map_entry = True
            key, value = kind[4:-1].split(",")
            add_field(entry, f"1 {key} key")
            add_field(entry, f"2 {value} value")
            field.type = kinds.TYPE_MESSAGE
            field.type_name = f".tensorkeep.{message.name}.{entry.name}"
        elif kind not in schema:
            field.type = getattr(kinds, f"TYPE_{kind.upper()}")
        elif "=" in schema[kind][0]:
            field.type, field.type_name = kinds.TYPE_ENUM, f".tensorkeep.{kind}.{kind}"
        else:
            field.type, field.type_name = kinds.TYPE_MESSAGE, f".tensorkeep.{kind}"

    for message_name, fields in schema.items():
        message = file.message_type.add(name=message_name)
        if "=" in fields[0]:  # Within a message of its own, so that enums may share names.
            enum = message.enum_type.add(name=message_name)
            for name, number in (each.split("=") for each in fields):
                enum.value.add(name=name, number=int(number))
        else:
            for declaration in fields:
                add_field(message, declaration)
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return pool


@cache
def message_class(name: str) -> Any:
    """Return the class of the declared message `name`."""
    from google.protobuf import message_factory

    pool = _pool(next(n for n, schema in enumerate(_SCHEMAS) if name in schema))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(f"tensorkeep.{name}"))


@cache
def _decode_error() -> type[Exception]:
    from google.protobuf.message import DecodeError

    return DecodeError


def parse(name: str, data: bytes) -> Any:
    """Parse a binary message. Raises ValueError if `data` is not one."""
    try:
        return message_class(name).FromString(data)
    except _decode_error() as error:
        raise ValueError(f"it is not a valid {name} message") from error


def parse_text(name: str, text: str, *, repeats: bool = True) -> Any:
    """Parse a text message. Raises ValueError, with the line and column, if `text` is not one."""
    from google.protobuf import text_format

    try:
        return (text_format.Merge if repeats else text_format.Parse)(text, message_class(name)())
    except text_format.ParseError as error:
        raise ValueError(str(error)[:300]) from error


def format_text(message: Any) -> str:
    """Return a message in protobuf's text format, in ASCII."""
    from google.protobuf import text_format

    return text_format.MessageToString(message, as_utf8=False)


def to_text(data: bytes) -> str:
    """Decode a name. TensorFlow allows any bytes in one, so those outside UTF-8 are kept too."""
    return data.decode("utf-8", "surrogateescape")


def from_text(text: str) -> bytes:
    """Encode a name: the inverse of `to_text`."""
    return text.encode("utf-8", "surrogateescape")


def survives(text: str) -> bool:
    """Tell whether `text` comes back the same from being stored as bytes."""
    try:
        return to_text(from_text(text)) == text
    except UnicodeEncodeError:
        return False

"""Bytes to tensors and back. A format is one module behind `Reader`, `Writer` and `Format`."""

from tensorkeep.executor import Task
from tensorkeep.formats.index import Index
from tensorkeep.formats.reader import Reader, ReadItem
from tensorkeep.formats.registry import Format
from tensorkeep.formats.storage import Storage
from tensorkeep.formats.writer import Block, WriteOptions, Writer
from tensorkeep.origin import Origin

__all__ = [
    "Block",
    "Format",
    "Index",
    "Origin",
    "ReadItem",
    "Reader",
    "Storage",
    "Task",
    "WriteOptions",
    "Writer",
]

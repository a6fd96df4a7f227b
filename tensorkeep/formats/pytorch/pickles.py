"""Turn a pickle into inert records. Nothing that it names is imported, called or hashed.

The standard unpickler is not used even with `find_class` replaced: it allocates whatever a length
or a memo index declares, and hashes keys that may be nested without end. pickletools decodes the
opcodes, and this module gives them their meaning.
"""

from __future__ import annotations

import codecs
import pickletools
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

from tensorkeep.errors import UnsupportedFormatError
from tensorkeep.formats import limits

#: A step is an opcode, a node of the tree, or `STEP_BYTES` of text. A tensor takes about 50.
MAX_STEPS = 30_000_000
STEP_BYTES = 16
_FREE_STEPS = 500_000
_STEPS_A_BYTE = 4
#: A pickle that was deflated to less than this fraction earns no more steps for it.
_COMPRESSION = 4
#: Lists and dicts are filled 1,000 items at a time, so only a tuple needs more.
_MAX_STACK = 1_000_000

#: A pickle may put any value in any place. pickletools warns of a bad escape, which can be raised.
MALFORMED = (ValueError, TypeError, LookupError, OverflowError, struct.error, DeprecationWarning)
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"),
    *("SHORT_BINBYTES", "BINBYTES", "BINBYTES8", "BYTEARRAY8"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING"),
}
_OPCODES = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


@dataclass(frozen=True, slots=True)
class Name:
    """A class, a function or a constant, as "module.name"."""

    text: str


@dataclass(eq=False, slots=True)
class Record:
    """A dict, or all that the pickle says of an object which was not built."""

    name: str
    args: tuple[Any, ...] = ()
    pairs: list[tuple[Any, Any]] = field(default_factory=list)
    items: list[Any] = field(default_factory=list)
    state: Any = None
    #: What it turned out to be once it had its state. The memo still refers to the record.
    value: Any = None


DICT = "dict"
#: The value of a record that turned out to be None.
NONE = Name("None")


def resolved(node: Any) -> Any:
    """Return the value that a record turned out to have, or else `node` itself."""
    if not isinstance(node, Record) or node.value is None:
        return node
    return None if node.value is NONE else node.value


def is_dict(node: Any) -> bool:
    return isinstance(node, Record) and node.name == DICT


class EndOfPickleError(ValueError):
    """The bytes ran out before the pickle's last opcode."""

    def __init__(self) -> None:
        super().__init__("it ends too early")


class Budget:
    """Limits the work of unpickling and of building the tree, in proportion to the pickle's size.

    A small pickle could otherwise take any time, by referring to one part again and again.
    """

    def __init__(self, path: str, file_bytes: int) -> None:
        self.path = path
        self._file_bytes = file_bytes
        self.pickle_bytes = 0
        self._spent = 0

    def spend(self, steps: int) -> None:
        """Count `steps` of work, and raise if the total is over the limit."""
        self._spent += steps
        if self._spent > _FREE_STEPS:
            earned = min(self.pickle_bytes, _COMPRESSION * self._file_bytes)
            limit = min(MAX_STEPS, _FREE_STEPS + _STEPS_A_BYTE * earned)
            if self._spent > limit:
                raise self.exceeded(f"unfolds to more than {limit:,} parts")

    def count(self, size: int) -> None:
        """Count `size` bytes that are about to be held in memory, and raise if over the limit."""
        self.pickle_bytes += size
        if self.pickle_bytes > limits.MAX_HEADER_BYTES:
            raise self.exceeded(f"is longer than {limits.MAX_HEADER_BYTES:,} bytes")

    def exceeded(self, problem: str) -> UnsupportedFormatError:
        """Return the error for a pickle that is over one of the limits."""
        return UnsupportedFormatError(
            f"its pickle {problem}, which is the limit. If you trust the file, load it in Python "
            "and save a plain dict of its tensors."
        ).at(self.path)


class InertUnpickler:
    """Loads pickles one after another from a stream of `size` bytes, running none of them.

    Other data may lie between them, for `read` and `skip`.
    """

    def __init__(self, stream: IO[bytes], size: int, budget: Budget) -> None:
        self._stream = stream
        self._size = size
        self._budget = budget
        self.position = 0

    def read(self, size: int) -> bytes:
        if not 0 <= size <= self._size - self.position:
            raise EndOfPickleError
        self._budget.count(size)
        self.position += size
        return self._stream.read(size)

    def readline(self) -> bytes:
        line = self._stream.readline(1 << 20)
        self._budget.count(len(line))
        self.position += len(line)
        if self.position == self._size and not line.endswith(b"\n"):
            raise EndOfPickleError
        return line

    def skip(self, size: int) -> None:
        if not 0 <= size <= self._size - self.position:
            raise EndOfPickleError
        self.position = self._stream.seek(self.position + size)

    def _argument(self, name: str, read: Callable[[Any], Any]) -> Any:
        """Return the argument of the opcode `name`, for which pickletools has `read`."""
        match name:
            case "STRING":  # pickletools takes only ASCII.
                escaped = pickletools.read_stringnl(self, decode=False)  # type: ignore[arg-type]
                return python_2_string(codecs.escape_decode(escaped)[0])
            case "BINSTRING" | "SHORT_BINSTRING":
                return python_2_string(read(self).encode("latin-1"))
            case "BYTEARRAY8":
                return bytes(read(self))
        return read(self)

    def _operations(self) -> Iterator[tuple[str, Any]]:
        """Give the name and the argument of each opcode, up to the end of one pickle."""
        name = ""
        while name != "STOP":
            if (opcode := _OPCODES.get(code := self.read(1))) is None:
                raise ValueError(f"{code!r}, at byte {self.position - 1:,}, is no opcode")
            name = opcode.name
            yield name, opcode.arg and self._argument(name, opcode.arg.reader)

    def load(
        self,
        call: Callable[[str, tuple[Any, ...]], Any] = Record,
        built: Callable[[Record], None] = lambda record: None,
        persistent: Callable[[Any], Any] = lambda identity: None,
    ) -> Any:
        """Return the next pickle. Raises ValueError, TypeError or LookupError if it is malformed.

        `call` is given each name that would be called, with the arguments, and returns what
        stands for the result. `built` is told of each record that has received its state.
        """
        stack: list[Any] = []
        marks: list[int] = []
        memo: dict[int, Any] = {}

        def since(start: int) -> list[Any]:
            if not 0 <= start <= len(stack):
                raise ValueError("an opcode lacks its arguments")
            taken = stack[start:]
            del stack[start:]
            return taken

        def called(function: Any, args: Any, *hidden: Any) -> Any:
            if type(args) is not tuple:
                raise ValueError("the arguments of a call are not a tuple")
            if isinstance(function, Name) and not hidden:
                return call(function.text, args)
            self._budget.spend(len(args))
            name = function.text if isinstance(function, Name) else "object"
            return Record(name, (*args, *hidden, function))

        for count, (name, argument) in enumerate(self._operations(), 1):
            if not count % 1024:
                self._budget.spend(1024)
                if len(stack) + len(marks) > _MAX_STACK:
                    raise self._budget.exceeded(f"has more than {_MAX_STACK:,} parts open at once")
            if name in _LITERALS:
                stack.append(argument)
                continue
            match name:
                case "BINPUT" | "LONG_BINPUT" | "PUT":
                    if not 0 <= argument < 2**32:
                        raise ValueError("a memo index is out of range")
                    memo[argument] = stack[-1]
                case "BINGET" | "LONG_BINGET" | "GET":
                    stack.append(memo[argument])
                case "MEMOIZE":
                    memo[len(memo)] = stack[-1]
                case "MARK":
                    marks.append(len(stack))
                case "TUPLE":
                    stack.append(tuple(since(marks.pop())))
                case "TUPLE1" | "TUPLE2" | "TUPLE3":
                    stack.append(tuple(since(len(stack) - int(name[-1]))))
                case "NONE" | "NEWTRUE" | "NEWFALSE" | "EMPTY_TUPLE":
                    stack.append(_CONSTANTS[name])
                case "REDUCE" | "NEWOBJ":
                    stack.append(called(*since(len(stack) - 2)))
                case "NEWOBJ_EX":
                    stack.append(called(*since(len(stack) - 3)))
                case "BINPERSID":
                    stack.append(persistent(stack.pop()))
                case "PERSID":
                    stack.append(persistent(argument))
                case "EMPTY_LIST" | "EMPTY_SET":
                    stack.append([])
                case "LIST" | "FROZENSET":
                    stack.append(since(marks.pop()))
                case "EMPTY_DICT":
                    stack.append(Record(DICT))
                case "DICT":
                    stack.append(Record(DICT, pairs=_paired(since(marks.pop()))))
                case "APPEND" | "APPENDS" | "ADDITEMS":
                    items = since(len(stack) - 1 if name == "APPEND" else marks.pop())
                    (stack[-1] if type(stack[-1]) is list else _record(stack).items).extend(items)
                case "SETITEM" | "SETITEMS":
                    items = since(len(stack) - 2 if name == "SETITEM" else marks.pop())
                    _record(stack).pairs.extend(_paired(items))
                case "BUILD":
                    state = stack.pop()
                    _record(stack).state = state
                    built(stack[-1])
                case "GLOBAL":
                    stack.append(_name(*argument.split(" ", 1)))
                case "STACK_GLOBAL":
                    stack.append(_name(*since(len(stack) - 2)))
                case "INST":
                    stack.append(called(_name(*argument.split(" ", 1)), tuple(since(marks.pop()))))
                case "OBJ":
                    function, *args = since(marks.pop())
                    stack.append(called(function, tuple(args)))
                case "EXT1" | "EXT2" | "EXT4":
                    stack.append(Name(f"extension {argument}"))
                case "POP" if marks and marks[-1] == len(stack):
                    marks.pop()
                case "POP":
                    stack.pop()
                case "POP_MARK":
                    since(marks.pop())
                case "DUP":
                    stack.append(stack[-1])
                case "STOP":
                    self._budget.spend(count % 1024)
                case "PROTO" | "FRAME":
                    pass
                case _:
                    raise ValueError(f"it needs data from outside the file, for {name}")
        if len(stack) != 1 or marks:
            raise ValueError("it stops with parts left over")
        return stack[0]


def _record(stack: list[Any]) -> Record:
    if not isinstance(top := stack[-1], Record):
        raise ValueError("it fills something that is not a container")
    return top


def _paired(items: list[Any]) -> list[tuple[Any, Any]]:
    return list(zip(items[::2], items[1::2], strict=True))


def _name(module: Any, name: Any) -> Name:
    if type(module) is not str or type(name) is not str:
        raise ValueError("a name is not text")
    module = {"__builtin__": "builtins", "copy_reg": "copyreg"}.get(module, module)
    return Name(f"{module[:200]}.{name[:200]}")


def python_2_string(data: bytes) -> str | bytes:
    """Decode a Python 2 `str`, which held text or bytes, as UTF-8 if possible, as torch does."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data

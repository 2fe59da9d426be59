"""Reading a pickle as a description: nothing that it names is imported, called or built.

A restricted `pickle.Unpickler` does not serve. It allocates what a length or a memo index claims,
and it hashes keys, which for a deep or much-shared tuple overflows the C stack or never ends.
Here pickletools decodes the arguments, and no value from the file is hashed, compared or printed
before its type is known. Those who use the result must keep to that.
"""

import io
import mmap
import pickletools
from collections.abc import Callable
from typing import Any

from akg_compare.verify.formats.tensors import UnreadableError

MAX_STEPS = 5_000_000
_MAX_LINE = 10_000
_MAX_NAME = 200
DICT, SET = "builtins.dict", "builtins.set"
# Where Python 2 and NumPy 1 had them.
_MOVED = {
    "__builtin__": "builtins",
    "copy_reg": "copyreg",
    "numpy.core.multiarray": "numpy._core.multiarray",
    "numpy.core.numeric": "numpy._core.numeric",
}
Stream = io.BytesIO | mmap.mmap
# What `read_pickle` gives, or a part of it. The file chooses its type, so check that before use.
Pickled = Any
Call = Callable[[object, tuple[Pickled, ...]], object]
Hook = Callable[[Pickled], object]


class Name:
    """Stands for a class, a function or a constant, such as `torch.float32`."""

    __slots__ = ("text",)

    def __init__(self, module: str, name: str) -> None:
        module = module[-_MAX_NAME:]
        self.text = f"{_MOVED.get(module, module)}.{name[:_MAX_NAME]}"


class Placeholder:
    """Stands for an object, a dict or a set: what would make it, and what would be put in it."""

    __slots__ = ("args", "items", "kind", "pairs", "states")

    def __init__(self, kind: str, args: tuple[Pickled, ...] = ()) -> None:
        self.kind, self.args = kind, args
        # Each becomes a list when it gets an entry. Most never do.
        self.items: Pickled = ()
        self.pairs: Pickled = ()
        self.states: Pickled = ()

    @classmethod
    def of_call(cls, callee: object, args: tuple[Pickled, ...]) -> "Placeholder":
        if isinstance(callee, Name):
            return cls(callee.text, args)
        made = cls("builtins.object", args)
        made.add("states", [callee])
        return made

    @classmethod
    def holding(cls, kind: str, part: str, entries: Pickled) -> "Placeholder":
        made = cls(kind)
        setattr(made, part, entries)
        return made

    def add(self, part: str, entries: list[Pickled]) -> None:
        if held := getattr(self, part):
            held.extend(entries)
        else:
            setattr(self, part, entries)


def read_pickle(stream: Stream, size: int, call: Call, persistent: Hook, group: Hook) -> Pickled:
    """Read the next pickle of a stream of `size` bytes, or raise `ValueError`.

    The result is made of None, numbers, text, bytes, tuples, lists, names and placeholders. The
    hooks give what stands for a call, a persistent id and a tuple. None may walk its arguments.
    """
    machine, bounded, read = _Machine(call, persistent, group), _Bounded(stream, size), stream.read
    steps = {
        code: (action, reader, stream if is_short else bounded)
        for code, (action, reader, is_short) in _OPCODES.items()
    }
    try:
        for _ in range(MAX_STEPS):
            if not (step := steps.get(code := read(1))):
                if code == b".":
                    return machine.stack.pop()
                raise ValueError(_REFUSED.get(code, f"its pickle has the unknown opcode {code!r}"))
            action, reader, origin = step
            action(machine, reader and reader(origin))
    except (IndexError, KeyError):
        raise ValueError("its pickle uses a value that it never made") from None
    cause = f"has a pickle of over {MAX_STEPS:,} opcodes"
    raise UnreadableError(f"{cause}; save the state dict alone, or in parts")


class _Bounded:
    """A stream that refuses a wrong length before anything is allocated for it."""

    def __init__(self, stream: Stream, size: int) -> None:
        self._stream, self._size = stream, size

    def read(self, count: int) -> bytes:
        if count > self._size - self._stream.tell():
            raise ValueError(f"a value of {count:,} bytes runs past the end of its pickle")
        return self._stream.read(count)

    def readline(self) -> bytes:
        start = self._stream.tell()
        line, end, _ = self._stream.read(_MAX_LINE).partition(b"\n")
        self._stream.seek(start + len(line + end))
        return line + end


class _Machine:
    """Pickle's stack machine. Each method takes the argument of its opcode."""

    def __init__(self, call: Call, persistent: Hook, group: Hook) -> None:
        self.stack: list[Pickled] = []
        self.outer: list[list[Pickled]] = []
        self.memo: dict[int, Pickled] = {}
        self.call, self.persistent, self.group = call, persistent, group

    def push(self, value: object) -> None:
        self.stack.append(value)

    def push_old_text(self, value: str) -> None:
        """Python 2 had one type for text and bytes."""
        content = value.encode("latin-1")
        try:
            self.stack.append(content.decode())
        except UnicodeError:
            self.stack.append(content)

    def mark(self, _: None) -> None:
        self.outer.append(self.stack)
        self.stack = []

    def marked(self, _: None = None) -> list[Pickled]:
        values, self.stack = self.stack, self.outer.pop()
        return values

    def last(self, count: int) -> list[Pickled]:
        if len(self.stack) < count:
            raise IndexError
        values = self.stack[-count:]
        del self.stack[-count:]
        return values

    def put(self, index: int | None) -> None:
        if index is None:
            index = len(self.memo)
        elif not 0 <= index <= MAX_STEPS:
            raise ValueError("its pickle has an impossible memo index")
        self.memo[index] = self.stack[-1]

    def get(self, index: int) -> None:
        self.stack.append(self.memo[index])

    def name(self, module: object, name: object) -> Name:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise ValueError("its pickle has a name that is not text")
        return Name(module, name)

    def reduce(self, _: None) -> None:
        args = self.stack.pop()
        if type(args) is not tuple:
            raise ValueError("its pickle has arguments that are not a tuple")
        self.stack[-1] = self.call(self.stack[-1], args)

    def reduce_with_keywords(self, _: None) -> None:
        keywords = self.stack.pop()
        self.reduce(None)
        self.add("states", [keywords])

    def instantiate(self, name: tuple[str, str] | None) -> None:
        values = self.marked()
        callee = Name(*name) if name else values.pop(0)
        self.push(self.call(callee, tuple(values)))

    def add(self, part: str, entries: list[Pickled]) -> None:
        target = self.stack[-1]
        if type(target) is Placeholder:
            target.add(part, entries)
        elif type(target) is list and part == "items":
            target.extend(entries)
        else:
            raise ValueError(f"its pickle puts {part} into a value that cannot hold them")


def _pairs(values: list[Pickled]) -> list[tuple[Pickled, Pickled]]:
    if len(values) % 2:
        raise ValueError("its pickle has a key without a value")
    return list(zip(values[::2], values[1::2], strict=True))


def _two_lines(stream: _Bounded) -> tuple[str, str]:
    """pickletools takes only ASCII here, and Python's names may be any text."""
    return stream.readline()[:-1].decode(), stream.readline()[:-1].decode()


_Action = Callable[[_Machine, Pickled], object]
_ACTIONS: dict[str, _Action] = {
    "INT BININT BININT1 BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT NONE": _Machine.push,
    "BINUNICODE SHORT_BINUNICODE BINUNICODE8 BINBYTES SHORT_BINBYTES BINBYTES8": _Machine.push,
    "BYTEARRAY8": lambda m, content: m.push(bytes(content)),
    "BINSTRING SHORT_BINSTRING": _Machine.push_old_text,
    "NEWTRUE": lambda m, _: m.stack.append(True),
    "NEWFALSE": lambda m, _: m.stack.append(False),
    "EMPTY_TUPLE": lambda m, _: m.stack.append(()),
    "EMPTY_LIST": lambda m, _: m.stack.append([]),
    "EMPTY_DICT": lambda m, _: m.stack.append(Placeholder(DICT)),
    "EMPTY_SET": lambda m, _: m.stack.append(Placeholder(SET)),
    "TUPLE1": lambda m, _: m.stack.append((m.stack.pop(),)),
    "TUPLE2": lambda m, _: m.stack.append(tuple(m.last(2))),
    "TUPLE3": lambda m, _: m.stack.append(tuple(m.last(3))),
    "TUPLE": lambda m, _: m.push(m.group(tuple(m.marked()))),
    "LIST": lambda m, _: m.push(m.marked()),
    "DICT": lambda m, _: m.push(Placeholder.holding(DICT, "pairs", _pairs(m.marked()))),
    "FROZENSET": lambda m, _: m.push(Placeholder.holding(SET, "items", m.marked())),
    "APPEND": lambda m, _: m.add("items", m.last(1)),
    "APPENDS ADDITEMS": lambda m, _: m.add("items", m.marked()),
    "SETITEM": lambda m, _: m.add("pairs", _pairs(m.last(2))),
    "SETITEMS": lambda m, _: m.add("pairs", _pairs(m.marked())),
    "BUILD": lambda m, _: m.add("states", m.last(1)),
    "MARK": _Machine.mark,
    "POP_MARK": _Machine.marked,
    "POP": lambda m, _: m.stack.pop() if m.stack else m.marked(),
    "DUP": lambda m, _: m.push(m.stack[-1]),
    "PUT BINPUT LONG_BINPUT MEMOIZE": _Machine.put,
    "GET BINGET LONG_BINGET": _Machine.get,
    "GLOBAL": lambda m, name: m.push(Name(*name)),
    "STACK_GLOBAL": lambda m, _: m.push(m.name(*m.last(2))),
    "REDUCE NEWOBJ": _Machine.reduce,
    "NEWOBJ_EX": _Machine.reduce_with_keywords,
    "INST OBJ": _Machine.instantiate,
    "BINPERSID": lambda m, _: m.push(m.persistent(m.stack.pop())),
    "PROTO FRAME": lambda m, _: None,
}
_REFUSED = {
    b"": "its pickle ends early",
    **dict.fromkeys((b"P", b"S", b"V"), "its pickle has protocol 0, which cannot hold tensors"),
    **dict.fromkeys((b"\x82", b"\x83", b"\x84"), "its pickle uses an extension code of copyreg"),
    **dict.fromkeys((b"\x97", b"\x98"), "its pickle refers to a buffer outside the file"),
}
# For each opcode: its action, what reads its argument, and whether that has a fixed size.
_OPCODES: dict[bytes, tuple[_Action, Any, bool]] = {
    opcode.code.encode("latin-1"): (
        action,
        _two_lines if opcode.name in ("GLOBAL", "INST") else opcode.arg and opcode.arg.reader,
        not opcode.arg or opcode.arg.n >= 0,
    )
    for opcode in pickletools.opcodes
    for names, action in _ACTIONS.items()
    if opcode.name in names.split()
}

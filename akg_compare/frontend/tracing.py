"""The state of one trace: what it is specialised on, and why it may have to be run again."""

from __future__ import annotations

import contextlib
import contextvars
import enum
import functools
import weakref
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import ShapeError, TraceError, UndeterminedError
from akg_compare.frontend import bytecode
from akg_compare.frontend.captures import MAX_BYTES, contents
from akg_compare.frontend.table import words
from akg_compare.interop import kinds
from akg_compare.interop.adapter import Place
from akg_compare.interop.columns.labels import Meeting
from akg_compare.interop.cupy_arrays import CuPy
from akg_compare.interop.kinds import Listed
from akg_compare.ir.inference import NodeShapes
from akg_compare.ir.nodes import Node, in_order
from akg_compare.ir.operands import argument, kind_of
from akg_compare.ir.shapes import sizes
from akg_compare.ir.shapes.dims import Dim, Shape, Size, dim

# An array or a scalar of any supported library. These have no common base class.
Array: TypeAlias = Any
# A function that is traced: it takes and returns containers of arrays and numbers.
UserFunction: TypeAlias = Callable[..., Any]

MAX_OPERATIONS = 1000
# From this many elements, an array that goes through NumPy is worth a warning.
LARGE = 1 << 16

ALIASED = (
    "an argument is also a variable that the function captures, and the function writes to it or "
    "tests it with `is`; use one name for it, or pass a copy"
)

current_trace: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("trace", default=None)


class Writability(enum.Enum):
    """Whether an argument can be written. A scalar cannot, and `+=` replaces it."""

    WRITABLE, READ_ONLY, SCALAR, NO_MEMORY = enum.auto(), enum.auto(), enum.auto(), enum.auto()
    # A tensor that needs a gradient can be written only under `torch.no_grad`.
    WITHOUT_GRADIENT = enum.auto()
    # The function also captures it, and would not see a write under that name.
    SHARED = enum.auto()


class OperandLibrary(NamedTuple):
    """Whose operators a value has. It has no name for a scalar, or for any other like NumPy's."""

    name: str = ""
    # Whether JAX lets the other operand decide the precision.
    is_weak: bool = False
    # The class of a parameter, or of an array or a tensor of the user's own.
    subclass: type | None = None

    @classmethod
    def of(cls, value: Array) -> OperandLibrary:
        if type(value) in _PLAIN:
            return cls("numpy" * (type(value) is np.ndarray))
        name = _NAMES.get(type(kinds.adapter_of(value)), "numpy" * isinstance(value, np.ndarray))
        name = "foreign" if has_own_operators(value.__class__) else name
        is_users = bytecode.package_of(value) not in bytecode.LIBRARIES
        is_special = name in ("numpy", "torch") and (
            is_users or type(value).__name__ == "Parameter"
        )
        is_weak = name == "jax" and getattr(value, "weak_type", False)
        return cls(name, is_weak, type(value) if is_special else None)


_NAMES = {type(kinds.TORCH): "torch", type(kinds.JAX): "jax", kinds.Dask: "dask"}
_NAMES[CuPy] = "cupy"
_PLAIN = {np.ndarray, *dtypes.WEAK_TYPES}
_OPERATORS = words("__add__ __mul__ __truediv__ __lt__ __gt__ __array_ufunc__ sum mean max min")


@functools.lru_cache(maxsize=1024)
def has_own_operators(kind: type) -> bool:
    """Say whether an array's class, or a base of it, has operators that we cannot trace."""
    known = (*bytecode.LIBRARIES, "jaxlib", "dask")
    others = (n for n in kind.__mro__ if n is np.matrix or bytecode.package_of(n) not in known)
    is_array = hasattr(kind, "__array__") or hasattr(kind, "__dlpack__")
    return is_array and any(not _OPERATORS.isdisjoint(vars(base)) for base in others)


class Facts(NamedTuple):
    """What a trace may depend on, beside dtypes, ranks and guards. It is part of its key."""

    # Each operand's library, unless all are like NumPy's; and the device of torch's.
    libraries: tuple[OperandLibrary, ...] = ()
    device: str = "cpu"
    # Those of the libraries' settings that decide dtypes and errors.
    settings: tuple[object, ...] = ()
    # Whether there are only specs, which nothing can write to or be captured beside.
    is_compiled: bool = False
    is_on_host: bool = True
    # Whether the call's values come later, from a framework's graph or a lazy array.
    is_lazy: bool = False
    # If the function compares objects: for each operand, the first that is that very one.
    same: tuple[int, ...] | None = None
    # For the operands that the function is known to change: by position, what that does, the
    # others that are the very same array, and those that overlap it otherwise.
    access: tuple[tuple[int, Writability, tuple[int, ...], tuple[int, ...]], ...] = ()
    # Each operand's strides, if the function is known to write through a reshape.
    strides: tuple[tuple[int, ...], ...] | None = None


class RetraceReason(enum.Enum):
    """What a function can turn out to need. It is then traced again, with that as a hint."""

    # Of an argument, by name: its value; its items or one of its columns; its `Writability`.
    VALUE, ITEMS, COLUMN, ACCESS = enum.auto(), enum.auto(), enum.auto(), enum.auto()
    STRIDES = enum.auto()
    # Stand-ins for the functions that NumPy does not hand over, such as `np.zeros` and `len`.
    OVERLAY = enum.auto()
    # With those: real arrays from `np.arange` and its kin, and real captured arrays.
    REAL_RANGES, REAL_CAPTURES = enum.auto(), enum.auto()
    # Traced arrays from `np.array([...])`, `TABLE.copy()` and their kin, which it writes to.
    BUFFERS = enum.auto()
    # Which of its arguments are one object.
    IDENTITY = enum.auto()
    # That an argument, perhaps one by name, shares memory with an array that it captures.
    SHARED = enum.auto()
    # Python's own integers for sizes.
    REAL_SIZES = enum.auto()
    # That a result needs one of the trace's `unknown` arrays, by number, so its step is refused.
    UNKNOWN = enum.auto()


# A reason alone, or in a tuple with the name of the argument, and of the column, that it is about.
Hint: TypeAlias = RetraceReason | tuple[Any, ...]


class Retrace(BaseException):
    """Ends a run early. Not an `Exception`, so that the function's own handlers let it pass."""

    def __init__(self, *hints: Hint, error: BaseException | None = None) -> None:
        # The error is the one to show, if these hints do not help either.
        self.hints, self.error = hints, error


class Trace:
    """One run of a function on traced values. Captured arrays become further arguments."""

    def __init__(
        self,
        operands: Mapping[Node, str],
        shapes: Sequence[Shape],
        facts: Facts,
        hints: Collection[Hint],
    ) -> None:
        self.hints = frozenset(hints)
        self.names, self.shapes, self.facts = list(operands.values()), list(shapes), facts
        # Those of the operands, and then of the captured arrays.
        self.positions = {node: position for position, node in enumerate(operands)}
        self.captured: list[Array] = []
        self.guards: dict[str, sizes.Guard] = {}
        # The memory of each argument, by position.
        self.storages: list[Any] = []
        self.overlay: Any = None
        # Weak references to its traced values, none of which may outlive it.
        self.values: list[weakref.ref[Any]] = []
        self.has_real_sizes = RetraceReason.REAL_SIZES in hints and not facts.is_compiled
        # If the function may write to large arrays that it captures: their checksums when read.
        self.checksums: list[tuple[Array, int]] | None = None
        self.has_permuted = self.has_written_to_capture = False
        # The labelled axes that meet.
        self.meetings: dict[object, Meeting] = {}
        # The names and constants that the function compares with `is`.
        self.identities: set[str] = set()
        # How many rules of the table are running. Inside one, every spelling is NumPy's.
        self.depth = 0
        # The library whose function is being traced under NumPy's name, if any.
        self.library = ""
        # NumPy's C code swallows or replaces exceptions, so the last of each kind is noted.
        self.need: Retrace | None = None
        self.refusal: TraceError | None = None
        # The first error of ours that reached the function. Catching it does not undo it.
        self.failure: Exception | None = None
        # Whether the function may try an attribute or a step, and go another way if that fails.
        self.probes = False
        # The operands of the step that was refused.
        self.suspects: list[Node] = []
        # What stands for an array that no kernel gives, such as a whole sort, and its refusal.
        self.unknown: dict[Node, tuple[Hint, str]] = {}
        self._operations = 0
        self._captures: dict[object, Node] = {}
        self._held: list[Array] = []
        self._given = sizes.of_arguments(shapes)
        own = (
            [dim(sizes.of_argument(at, n)) for n in range(len(s))] for at, s in enumerate(shapes)
        )
        self.symbolic = [tuple(each) for each in own]
        self._shapes = NodeShapes(self.symbolic, self.names, lambda size: self.value_of(size, size))

    def capture(self, array: Array, name: str) -> Node:
        """Return the node of an array. Unless it is large, later writes to it change nothing."""
        is_copied = isinstance(array, np.ndarray) and array.size < LARGE
        is_copied &= not isinstance(array, np.ma.MaskedArray)
        key = id(array), is_copied and contents(array)
        if key not in self._captures:
            kind = kind_of(array, name)
            is_scalar = getattr(array, "weak_type", False) is True and not array.shape
            if is_scalar and self.positions and kinds.place_of(array) is Place.TRACED:
                # `jax.jit` has made this of a Python scalar, and it counts as one if it is passed.
                kind = kind_of(np.zeros((), array.dtype).item())
            node = self._captures[key] = argument(len(self.shapes), kind)
            self.positions[node] = len(self.names)
            if is_copied:
                self._held.append(array)
                is_small = isinstance(array, Listed) or array.nbytes <= MAX_BYTES
                array = np.array(array).view(Listed if is_small else np.ndarray)
            elif self.checksums is not None and isinstance(array, np.ndarray):
                self.checksums.append((array, checksum(array)))
            self.captured.append(array)
            self.names.append("a captured array")
            self.shapes.append(tuple(array.shape))
            self.symbolic.append(self.shapes[-1])
        return self._captures[key]

    def close(self) -> None:
        """Let go of large arrays now: the trace itself waits for the garbage collector."""
        self.captured, self._held, self.overlay, self.checksums = [], [], None, None

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Make this the thread's trace, if it is in none."""
        token = current_trace.set(current_trace.get() or self)
        try:
            yield
        finally:
            current_trace.reset(token)

    def count(self) -> None:
        self._operations += 1
        if self._operations > MAX_OPERATIONS:
            raise TraceError(
                f"the fused function has more than {MAX_OPERATIONS} operations; split it into "
                "several, or put a loop's values in an array and use ac.any or ac.count along it"
            )

    def ask(self, *hints: Hint) -> NoReturn:
        self.need = self.need or Retrace(*hints)
        raise self.need

    def inner(self, function: Any) -> Any:
        """Return a fused function's own function, or a module, as a part of this trace."""
        return self.overlay(function) if self.overlay else function

    def ask_for_overlay(self) -> None:
        if RetraceReason.OVERLAY not in self.hints:
            self.ask(RetraceReason.OVERLAY)

    def refuse(self, message: str, suspects: Iterable[Node] = ()) -> NoReturn:
        self.suspects, self.refusal = [*suspects] or self.suspects, TraceError(message)
        self.failure = self.failure or (None if self.depth else self.refusal)
        raise self.refusal

    @property
    def is_staged(self) -> bool:
        """Whether every result must be an array, since no Python runs after the kernels."""
        return self.facts.is_compiled or self.facts.is_lazy

    def arguments_under(self, nodes: Iterable[Node]) -> list[int]:
        return [self.positions[node] for node in in_order(nodes) if node in self.positions]

    def shape_of(self, node: Node) -> Shape:
        """Return a shape in terms of the arguments' sizes, and of lengths that the data decides."""
        return self._shapes.of(node)

    def note_shape(self, node: Node, like: Node) -> None:
        self._shapes.note(node, self.shape_of(like))

    def is_found(self, size: Size) -> bool:
        return isinstance(size, Dim) and not size.symbols <= self._given.keys()

    def value_of(self, size: Size, assumed: int | None = None) -> int:
        """Return a size in this call. The trace then serves only the calls that agree."""
        if not isinstance(size, Dim):
            return size
        value = size if self.is_found(size) else sizes.substituted(size, self._given)
        if not isinstance(value, Dim):
            self.guards[str(size)] = size, value
            return value
        if assumed is not None:
            return assumed
        if self.is_found(size):
            self.refuse(
                "Python needs a length that the data decides; return the selection, and go on "
                "with it after the call"
            )
        return self._proved(value)

    def likely(self, size: Size, assumed: int) -> int:
        """Return `value_of` a size, for a choice that changes the speed and not the result."""
        if known := self.guards.get(str(size)):
            return int(known[1])
        value = self.value_of(size, assumed)
        if str(size) in self.guards:
            self.guards[str(size)] = size, sizes.Preferred(value)
        return value

    def _proved(self, value: Dim) -> int:
        # A slice's length may be decided by the assumptions alone.
        with contextlib.suppress(UndeterminedError, ShapeError):
            if value.operator == "min" and value.operands[1] == 1:
                return int(bool(value == 1))
        names = " and ".join(sorted(value.symbols))
        self.refuse(f"Python needs the value of the size {names}; give a number for it in the spec")


def checksum(array: Array) -> int:
    return zlib.crc32(np.ascontiguousarray(array.ravel("K")).view(np.uint8).data)


def trace() -> Trace:
    found = current_trace.get()
    assert found is not None
    return found

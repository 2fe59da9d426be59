"""Traced values: what a fused function sees in place of its arguments."""

from __future__ import annotations

import functools
import math
import operator
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn, SupportsIndex, TypeAlias

import numpy as np
import numpy.typing as npt

from akg_compare import dtypes
from akg_compare.errors import DTypeError, Error, TraceError
from akg_compare.frontend import bytecode, table
from akg_compare.frontend.pytrees import PyTree
from akg_compare.frontend.storage import Derived, Path, Storage
from akg_compare.frontend.table import ADVICE, SPELLINGS
from akg_compare.frontend.tracing import (
    Array,
    OperandLibrary,
    RetraceReason,
    Trace,
    current_trace,
    trace,
)
from akg_compare.interop.columns import reading
from akg_compare.interop.kinds import Listed, take
from akg_compare.ir import comparing, nodes, operators
from akg_compare.ir.conversions import convert, widen
from akg_compare.ir.nodes import Node
from akg_compare.ir.operands import scalar
from akg_compare.ir.ops import COMPARISONS, Fault
from akg_compare.ir.shapes.dims import Dim, Size
from akg_compare.ir.shapes.views import Viewing

# What a traced step gives: usually a `Traced`, but perhaps a tuple of them or a Python value.
Result: TypeAlias = Any

_NO_TRUTH = (
    "a traced value has no truth value, so `if`, `and`, `or`, `not`, `max` and `a < x < b` cannot "
    "take it; write (a < x) & (x < b), use | and ~, or call ac.where, ac.maximum or ac.minimum"
)
_NO_NUMBER = (
    "a traced value has no data yet; convert it with .astype(dtype), use NumPy's function in place "
    "of math's, or work the number out before the call and pass it in"
)
_NO_INDEX = (
    "an axis, a flag, a count or a slice's bound cannot come from the data; pass it as an "
    "argument, or return it and slice after the call"
)
_NO_ARRAY = (
    "a traced value was handed to code that needs its data; use NumPy's functions or the ac "
    "functions on it, and call other libraries before or after the fused function. To index an "
    "array that an object holds, write np.take(table, index, axis=0)"
)
_NO_TEXT = "a traced value has no text yet; return it, and format or print it after the call"
_NO_KEY = "a traced value cannot be a key or be in a set; look it up in an array, as in table[x]"
_NOT_OWNED = (
    "a fused function cannot write to an array that it does not own; pass it as an argument, or "
    "make it with np.zeros_like or .copy()"
)
_BEFORE_OR_AFTER = "compute it before or after the call, outside the fused function"
# A compiled kernel holds a constant array of up to this many elements in its code.
_WRITTEN_OUT = 64
# After each of the user's steps, `explain` is told the nodes of its results and operands.
step_listener = ContextVar[Callable[[list[Node]], None] | None]("step_listener", default=None)


def _syntax(name: str, is_reflected: bool = False) -> Callable[..., Result]:
    def method(self: Traced, *others: object) -> Result:
        operands = (*others, self) if is_reflected else (self, *others)
        return self._call("._operator", name, *operands)

    return method


def _forms(name: str) -> tuple[Callable[..., Result], ...]:
    """Return an operator's method, its reflected one and its augmented one."""

    def augmented(self: Traced, other: object) -> Result:
        return self._call("._augmented", name, self, other)

    return _syntax(name), _syntax(name, True), augmented


def _method(name: str) -> Callable[..., Result]:
    return lambda self, *arguments: self._call(name, self, *arguments)


def _conversion(to: Callable[..., object], refusal: str = _NO_NUMBER) -> Callable[..., Result]:
    return lambda self: to(self._converted(refusal))


class Traced:
    """An array inside a fused function. It has a dtype, a rank and sizes, but no data."""

    __slots__ = (
        "__weakref__",
        "_is_flat",
        "_is_weak",
        "_label",
        "_labels",
        "_library",
        "_origin",
        "_path",
        "_seen",
        "_since",
        "_storage",
        "_trace",
    )
    # Makes operands on the left defer to the reflected operators here.
    __array_priority__, __pandas_priority__ = 10000, 10000

    def __init__(self, storage: Storage, path: Path = ()) -> None:
        self._trace, self._storage, self._path = storage.trace, storage, path
        self._trace.values.append(weakref.ref(self))
        self._since = storage.node
        self._seen: tuple[Node, Node] | None = None
        # For the indices that `nonzero` gave: its mask, and their axis.
        self._origin: tuple[Node, int] | None = None
        # The library of a column with labels, whose methods may mean something else.
        self._label = ""
        # Whose labels it has: an argument's, by name, or those of a captured column.
        self._labels: Any = None
        # Whose operators and methods it has, if not NumPy's; and whether JAX types it weakly.
        self._library, self._is_weak = "", False
        self._is_flat = False

    @property
    def _node(self) -> Node:
        whole = self._storage.node
        if self._seen is None or self._seen[0] is not whole or self._storage.spoiled:
            self._seen = whole, self._storage.read(self._path, self._since)
        return self._seen[1]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """To the user's own `isinstance` and `match`, it is what it would be with no decorator."""
        is_users = current_trace.get() is self._trace and not self._trace.depth
        # C code that took it for a real tensor would read memory that it does not have.
        if is_users and bytecode.is_at_type_test(sys._getframe(1)):
            return SPELLINGS["._class"].rule(self)
        return type(self)

    def _viewed(self, viewing: Viewing) -> Traced:
        self._trace.count()
        storage = self._storage
        if storage.is_scalar:
            # A scalar has no memory to share.
            storage = Storage(self._trace, storage.node)
            storage.is_scalar = False
        return Traced(storage, (*self._path, viewing))

    def _call(self, name: str, *arguments: PyTree, **keywords: PyTree) -> Result:
        return call(self._trace, name, arguments, keywords)

    def _known(self, refusal: str) -> Result:
        """Return its value, or have the function traced again with the value of its arguments."""
        node, own = self._node, self._trace
        given = own.arguments_under([node])
        if node.is_weak and given:
            own.ask(*((RetraceReason.VALUE, own.names[each]) for each in given))
        own.refuse(refusal, [node])

    def _converted(self, refusal: str) -> Result:
        self._trace.ask_for_overlay()
        return self._known(refusal)

    __lt__, __le__ = _syntax("less"), _syntax("less_equal")
    __gt__, __ge__ = _syntax("greater"), _syntax("greater_equal")
    __eq__, __ne__ = _syntax("equal"), _syntax("not_equal")
    __add__, __radd__, __iadd__ = _forms("add")
    __sub__, __rsub__, __isub__ = _forms("subtract")
    __mul__, __rmul__, __imul__ = _forms("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _forms("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _forms("floor_divide")
    __mod__, __rmod__, __imod__ = _forms("remainder")
    __pow__, __rpow__, __ipow__ = _forms("power")
    __matmul__, __rmatmul__, __imatmul__ = _forms("matmul")
    __and__, __rand__, __iand__ = _forms("bitwise_and")
    __or__, __ror__, __ior__ = _forms("bitwise_or")
    __xor__, __rxor__, __ixor__ = _forms("bitwise_xor")
    __lshift__, __rlshift__, __ilshift__ = _forms("left_shift")
    __rshift__, __rrshift__, __irshift__ = _forms("right_shift")
    __invert__, __neg__, __abs__ = _syntax("invert"), _syntax("negative"), _syntax("abs")
    __pos__, __round__ = _method("._positive"), _method("._round")
    __getitem__, __setitem__ = _method("._item"), _method("._set_item")
    __bool__, __trunc__ = _conversion(bool, _NO_TRUTH), _conversion(math.trunc)
    __int__, __float__, __complex__ = map(_conversion, (int, float, complex))
    __copy__ = __deepcopy__ = lambda self, *_: self._call("._positive", self)

    def __hash__(self) -> int:
        return hash(plain(self) if self._has_value else self._known(_NO_KEY))

    def __divmod__(self, other: object) -> Result:
        return self // other, self % other

    def __rdivmod__(self, other: object) -> Result:
        return other // self, other % self

    def __format__(self, form: str) -> str:
        if not form:
            return self._text(format)
        return format(plain(self) if self._has_value else self._known(_NO_NUMBER), form)

    def __str__(self) -> str:
        return self._text(str)

    def __repr__(self) -> str:
        # A debugger may show it.
        is_debugged = sys.gettrace() and not self._trace.probes
        return self._as_text(repr) if is_debugged else self._text(repr)

    def _text(self, write: Callable[[object], str]) -> str:
        text, own = self._as_text(write), self._trace
        if "<traced " in text and current_trace.get() is own and not own.depth:
            own.refuse(_NO_TEXT, contents(self))
        return text

    def __index__(self) -> int:
        if isinstance(self, Number) or self._node.rank or self._node not in self._trace.positions:
            self._trace.ask_for_overlay()
        return operator.index(plain(self))

    def __array__(self, dtype: DTypeLike = None, copy: bool | None = None) -> Result:
        return np.array(self._converted(_NO_ARRAY), dtype)

    def __len__(self) -> int:
        self._trace.ask_for_overlay()
        return plain(self._call("._length", self))

    def __iter__(self) -> Iterator[Result]:
        return iter(self._call("._rows", self))

    def __contains__(self, value: object) -> NoReturn:
        cause = "`in` needs a truth value, which a traced value does not have"
        self._trace.refuse(f"{cause}; write (x == value).any()", [self._node])

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: PyTree, **options: PyTree
    ) -> Result:
        if not options and bytecode.is_at_operator(sys._getframe(1)):
            # This is `array * x`, which without the decorator is the reflected operator of `x`.
            left, right = inputs
            is_boxed = type(left) is np.ndarray and not left.ndim
            return self._call("._operator", ufunc.__name__, left[()] if is_boxed else left, right)
        return call_numpy(self._trace, ufunc, method, inputs, options)

    def __array_function__(
        self, function: Any, _: object, arguments: PyTree, keywords: PyTree
    ) -> Result:
        return call_numpy(self._trace, function, "__call__", arguments, keywords)

    @classmethod
    def __torch_function__(
        cls, function: Any, _: object, arguments: PyTree = (), named: PyTree = None
    ) -> Result:
        own = next(traced_in([arguments, named]))._trace
        with own.entered():
            return SPELLINGS["._from_torch"].rule(function, arguments, named or {})

    def __cupy_override_elementwise_kernel__(
        self, kernel: object, *given: PyTree, **named: PyTree
    ) -> Result:
        with self._trace.entered():
            return SPELLINGS["._from_cupy"].rule(kernel, given, named)

    def __getattr__(self, name: str) -> Result:
        if name == "__array_namespace__" and bytecode.is_users_frame(sys._getframe(1)):
            return SPELLINGS["._namespace"].rule(self)
        if name.startswith("_"):
            raise AttributeError(f"a traced value has no attribute {name!r}")
        return self._call("._attribute", self, name)

    def __setattr__(self, name: str, value: object) -> None:
        if not name.startswith("_"):
            fix = "use .reshape, .view or x[...] = value"
            self._trace.refuse(f"setting .{name} cannot be traced; {fix}", [self._node])
        object.__setattr__(self, name, value)

    @property
    def _has_value(self) -> bool:
        """Whether it is a number that the arguments decide with no kernel."""
        node, own = self._node, self._trace
        is_given = own.positions.get(node, math.inf) < len(own.storages)
        return node.is_weak or (is_given and not node.rank)

    def _as_text(self, write: Callable[[object], str]) -> str:
        own = self._trace
        is_users = current_trace.get() is own and not (own.depth or own.facts.is_compiled)
        if is_users and self._has_value:
            return write(plain(self))
        return f"<traced {self._node.dtype} of rank {self._node.rank}>"


class Number(Traced):
    """A Python number that only the call knows: a size, or one that the data decides.

    Its node is a bool, an int64 or a float64, but it promotes as a Python number does.
    """

    __slots__ = ("_length_of", "_recipe", "_size", "_work_out")

    def __init__(
        self, node: Node, size: Size | None = None, work_out: Callable[[], Result] | None = None
    ) -> None:
        super().__init__(Storage(trace(), node))
        self._size, self._work_out = size, work_out
        # For a length that the data decides: an array of one axis that has it.
        self._length_of: Node | None = None
        # The function and the operands by which Python can work it out exactly, after the kernels.
        self._recipe: tuple[Callable[..., Result], tuple[object, ...]] | None = None

    def _known(self, refusal: str) -> Result:
        if self._size is not None:
            value = self._trace.value_of(self._size)
            return bool(value) if self._node.dtype == "bool" else value
        return self._work_out() if self._work_out else super()._known(refusal)

    def __bool__(self) -> bool:
        if self._size is None:
            return super().__bool__()
        return bool((self if self._node.dtype == "bool" else self != 0)._known(_NO_TRUTH))

    @property
    def _has_value(self) -> bool:
        if self._size is None:
            return self._work_out is not None
        return not self._trace.is_found(self._size)


class Composite(Traced):
    """It has no memory of its own. Used whole, it is a new array."""

    __slots__ = ()

    def __init__(self, trace: Trace) -> None:
        self._trace, self._origin, self._label, self._labels = trace, None, "", None
        self._library, self._is_weak = "", False


# An operand as the user gives it: a traced value, an array, a scalar, or nested lists of these.
Operand: TypeAlias = "Traced | npt.ArrayLike | Sequence[Operand]"
# An integer argument, such as one axis or a count. It may be a traced `Number`; see `plain`.
Integer: TypeAlias = SupportsIndex
# The `axis` argument of a reduction: one axis, several, or None for all.
AxisLike: TypeAlias = Integer | Sequence[Integer] | None
# A shape argument: one size or several.
ShapeLike: TypeAlias = Integer | Sequence[Integer]
# A `dtype` argument, where None asks for the default.
DTypeLike: TypeAlias = npt.DTypeLike | None


class MissingAttributeError(TraceError, AttributeError):
    """Also an AttributeError, so that `hasattr` keeps working."""


def traced_in(value: PyTree, depth: int = 4) -> Iterator[Traced]:
    """Yield the traced values among some arguments, and in their lists and slices."""
    if isinstance(value, Traced):
        yield value
    elif isinstance(value, slice):
        yield from traced_in([value.start, value.stop, value.step], depth)
    elif isinstance(value, dict | list | tuple) and depth:
        items = value.values() if isinstance(value, dict) else value
        if not set(map(type, items)) <= dtypes.WEAK_TYPES.keys():
            for each in items:
                yield from traced_in(each, depth - 1)


def has_traced(*values: PyTree) -> bool:
    return next(traced_in(values), None) is not None


def call(
    own: Trace, name: str, arguments: Sequence[PyTree], keywords: Mapping[str, PyTree]
) -> Result:
    """Apply a row of the table, in this trace if the thread is in none."""
    token = current_trace.set(current_trace.get() or own)
    own.depth += 1
    try:
        if name not in SPELLINGS:
            raise TraceError(refusal_of(name))
        signature, given, keywords = table.signature_of(name), keywords, dict(keywords)
        out = None if "out" in signature.parameters else keywords.pop("out", None)
        try:
            signature.bind(*arguments, **keywords)
        except TypeError as error:
            taken = ", ".join(signature.parameters)
            raise TraceError(f"{name} is traced with ({taken}), but {error}; use those") from None
        if isinstance(out, Composite) or (out is not None and reading.may_be_annotated(out)):
            raise TraceError("out= is traced for a plain array only; assign the result to a name")
        result = (SPELLINGS["._step"].rule if own.depth == 1 else run)(name, arguments, keywords)
        if own.depth == 1:
            result = SPELLINGS["._dry_run"].rule(name, arguments, given, result)
        result = result if out is None else SPELLINGS["._into"].rule(out, result)
        if own.depth == 1 and (listener := step_listener.get()):
            listener([*contents([result, arguments])])
        return result
    except Error as error:
        if isinstance(error, TraceError | DTypeError) and error is not own.refusal:
            own.suspects = [*contents([arguments, keywords])]
        if own.depth == 1 and (own.probes or not isinstance(error, MissingAttributeError)):
            own.failure = own.failure or error
        raise
    finally:
        own.depth -= 1
        current_trace.reset(token)


def run(name: str, arguments: Sequence[PyTree], keywords: Mapping[str, PyTree]) -> Result:
    """Apply a row's rule, by way of the rules for whatever its operands carry."""
    return SPELLINGS["._annotated"].rule(name, arguments, keywords)


def contents(values: PyTree) -> Iterator[Node]:
    for each in traced_in(values):
        if hasattr(each, "_storage"):
            yield each._storage.node
        else:
            yield from contents([getattr(each, "_items", ()), getattr(each, "_values", ())])


def call_numpy(
    own: Trace, function: Any, method: str, arguments: PyTree, keywords: PyTree
) -> Result:
    """Apply a function of NumPy's, or a method of a ufunc."""
    if name := table.name_in_numpy(function):
        if method in ("__call__", "__getitem__"):
            return call(own, name, arguments, keywords)
        return call(own, "._ufunc_method", (function, method, arguments, keywords), {})
    module = getattr(function, "__module__", None) or "numpy"
    name = f"{module.replace('numpy', 'np', 1)}.{function.__name__}"
    if all(isinstance(each, Number) for each in traced_in([arguments, keywords])):
        # Such as the logarithm of a size.
        return getattr(function, method)(*plain(arguments, refusal_of(name)), **keywords)
    own.refuse(refusal_of(name), contents([arguments, keywords]))


def refusal_of(name: str) -> str:
    advice = ADVICE.get(name.rpartition(".")[2].rstrip("_"), _BEFORE_OR_AFTER)
    return f"{name} cannot be traced; {advice}"


def fresh(node: Node, is_in_c_order: bool = False) -> Traced:
    """Return a new array, which shares its memory with no other."""
    trace().count()
    storage = Storage(trace(), node)
    storage.is_in_c_order = is_in_c_order
    return Traced(storage)


def derived(
    source: Traced, read: Callable[[], Result], write: Callable[[Traced], None] | None
) -> Traced:
    """Return a view that is traced as a copy: it is made again after each write to its source."""
    own, again = trace(), functools.partial(call, trace(), "._again", keywords={})
    own.count()
    store: Callable[[Node], None] | None = write and (lambda node: again([write, fresh(node)]))
    return Traced(Derived(own, lambda: source._node, lambda: lift(again([read])), store))


table.spelled("", "._again")(lambda rule, *arguments: rule(*arguments))


def number(size: Size) -> Result:
    return Number(nodes.size(size), size) if isinstance(size, Dim) else size


def lift(value: Array, name: str = "an operand") -> Node:
    """Return the node of any operand. A Python scalar's is weak."""
    own = trace()
    if isinstance(value, Traced):
        if value._trace is not own:
            raise TraceError(f"{name} was traced in another call; return it instead of keeping it")
        return value._node
    if found := scalar(value, name):
        return found
    if reading.may_be_annotated(value) and not isinstance(value, list | tuple):
        value = np.asanyarray(reading.numbers_of(value, name))
    if isinstance(value, list | tuple) and has_traced(value):
        return lift(SPELLINGS["np.stack"].rule(value))
    if not (hasattr(value, "dtype") and hasattr(value, "shape")):
        taken = take(value, name)
        value = taken.view(Listed) if isinstance(value, list | tuple | range) else taken
    if isinstance(value, Listed) and own.facts.is_compiled and 0 < value.size <= _WRITTEN_OUT:
        return chosen([lift(each, name) for each in value.flat], value.shape)
    return own.capture(value, name)


def chosen(scalars: Sequence[Node], shape: tuple[int, ...]) -> Node:
    """Return an array of these elements, of one dtype, that takes no memory and no pass."""
    index = nodes.position(nodes.blank(shape), range(len(shape)))
    columns = []
    for first, *rest in zip(*map(nodes.parts, scalars), strict=True):
        for at, each in enumerate(rest, 1):
            first = nodes.select(index.equals(at), each, first)
        columns.append(nodes.spread(first, index))
    return nodes.join(*columns) if len(columns) > 1 else columns[0]


def array(value: object, name: str = "an operand") -> Traced:
    """Return any operand as a traced array, as `np.asarray` would."""
    node = lift(value, name)
    if type(value) is Traced and not node.is_weak:
        return value
    made = fresh(widen(node) if node.is_weak else node)
    made._library, made._is_weak, _ = library_of(value)
    if not isinstance(value, Traced | list | tuple | np.generic | int | float | complex):
        made._storage.is_scalar = False
        made._storage.is_captured, made._storage.lock = True, _NOT_OWNED
    return made


def library_of(value: object) -> OperandLibrary:
    if isinstance(value, Traced):
        return OperandLibrary(value._library, value._is_weak)
    return OperandLibrary.of(value)


def constant(values: PyTree) -> Traced:
    """Return a new array of values that the trace has worked out."""
    return array(np.asarray(values).view(Listed)).copy()


def type_of(value: object) -> str:
    """Return the dtype, or the weak type, as which an operand promotes."""
    node = lift(value)
    return _WEAK[node.dtype] if isinstance(value, Number) else node.dtype


_WEAK = {default: weak for weak, default in dtypes.WEAK_DEFAULT.items()}


def is_python(value: object) -> bool:
    """Say whether the function, undecorated, would have a Python number here."""
    if isinstance(value, Traced) and not isinstance(value, Composite):
        return isinstance(value, Number) or value._node.is_weak
    return type(value) in dtypes.WEAK_TYPES


def as_dtype(value: object, dtype: str) -> Node:
    """Convert an operand as assignment does: an array wraps, and a Python integer must fit."""
    node = lift(value)
    converted = convert(node, dtype)
    if isinstance(value, Number) and node.dtype == "int64" != dtype and dtype in dtypes.INTEGERS:
        return nodes.checked(converted, comparing.not_equal(converted, node), Fault.SCALAR_OVERFLOW)
    return converted


@table.spelled("", "._apply")
def apply(name: str, operands: Mapping[str, PyTree], **options: PyTree) -> Result:
    """Apply a row of the operator table."""
    lifted = {key: lift(value, key) for key, value in operands.items()}
    row = operators.OPERATORS.get(name) or operators.SYNTAX_ONLY[name]
    met = {key: operands[key] for key in row.parameters if key in operands and key != "mask"}
    if row.is_elementwise and any(isinstance(each, Number) for each in met.values()):
        dtype = dtypes.promote(*map(type_of, met.values()))
        # Integers are compared and divided exactly, whether or not they fit.
        if dtypes.is_inexact(dtype) or name not in (*COMPARISONS, "divide", "isclose"):
            lifted |= {k: as_dtype(v, dtype) for k, v in met.items() if isinstance(v, Number)}
    options |= {"sizes": trace()} if row.needs_sizes else {}
    built = operators.build(name, lifted, **{key: plain(each) for key, each in options.items()})
    return tuple(map(fresh, built)) if isinstance(built, tuple) else fresh(built)


def operate(name: str, *operands: object, **options: PyTree) -> Result:
    """Apply a row of the operator table to its usual operands."""
    row = operators.OPERATORS.get(name) or operators.SYNTAX_ONLY[name]
    return apply(name, dict(zip(row.parameters, operands, strict=True)), **options)


def plain(option: PyTree, refusal: str = _NO_INDEX) -> Result:
    """Return an option such as `axis`, which must be known while tracing."""
    if isinstance(option, tuple | list):
        return tuple(plain(each, refusal) for each in option)
    if not isinstance(option, Traced):
        return option
    if (items := getattr(option, "_items", None)) is not None:
        return plain(items, refusal)
    own, node = option._trace, option._node
    if own.positions.get(node, math.inf) < len(own.storages):
        own.ask((RetraceReason.VALUE, own.names[own.positions[node]]))
    return option._known(refusal)

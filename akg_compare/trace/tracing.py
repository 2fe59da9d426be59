"""Traced values: what a fused function sees in place of its arguments."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from akg_compare import dtypes
from akg_compare.errors import TraceError
from akg_compare.interop.kinds import Listed, take
from akg_compare.ir import operators, scalars
from akg_compare.ir.nodes import Node
from akg_compare.ir.operands import argument, kind_of, scalar

MAX_OPERATIONS = 1000

current_trace: contextvars.ContextVar[Trace | None] = contextvars.ContextVar("trace", default=None)

_OUR_NAMES = {
    "absolute": "abs",
    "true_divide": "divide",
    "count_nonzero": "count",
    "amax": "max",
    "amin": "min",
}


class NeedsValue(BaseException):
    """An argument was used as an option, so the function must be traced again with its value.

    Not an `Exception`, so that the function's own handlers let it pass.
    """

    def __init__(self, position: int) -> None:
        self.position = position


class Trace:
    """One run of a fused function. Arrays that it captures become further arguments."""

    def __init__(self, arguments: Sequence[Node]) -> None:
        self.arguments = list(arguments)
        self.captured: list[Any] = []
        self._operations = 0

    def lift(self, value: Any, name: str) -> Node:
        if isinstance(value, Traced):
            if value._trace is not self:
                cause = f"{name} was traced in another call"
                raise TraceError(f"{cause}; return it instead of keeping it")
            return value._node
        if constant := scalar(value, name):
            return constant
        if not (hasattr(value, "dtype") and hasattr(value, "shape")):
            array = take(value, name)
            value = array.view(Listed) if isinstance(value, list | tuple | range) else array
        self.captured.append(value)
        position = len(self.arguments) + len(self.captured) - 1
        return argument(position, kind_of(value, name))

    def apply(self, name: str, operands: dict[str, Any], **options: Any) -> Any:
        lifted = {key: self.lift(value, key) for key, value in operands.items()}
        options = {key: plain(value) for key, value in options.items()}
        built = operators.build(name, lifted, **options)
        return tuple(map(self.result, built)) if isinstance(built, tuple) else self.result(built)

    def result(self, node: Node) -> Traced:
        self._operations += 1
        if self._operations > MAX_OPERATIONS:
            raise TraceError(
                f"the fused function has more than {MAX_OPERATIONS} operations; split it into "
                "several, or put a loop's values in an array and use ac.any or ac.count along it"
            )
        return Traced(node, self)


def plain(option: Any) -> Any:
    """Return an option such as `axis`, which must be known while tracing."""
    if isinstance(option, tuple | list):
        return tuple(map(plain, option))
    if not isinstance(option, Traced):
        return option
    if option._node in option._trace.arguments:
        raise NeedsValue(option._trace.arguments.index(option._node))
    raise TraceError("an axis, a flag or a count cannot be computed here; pass it as an argument")


def _syntax(name: str, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Traced, *others: Any) -> Traced:
        return self._operate(name, (*others, self) if is_reflected else (self, *others))

    return method


def _refuse(message: str) -> Callable[..., NoReturn]:
    def method(*_: Any, **__: Any) -> NoReturn:
        raise TraceError(message)

    return method


class Traced:
    """A value inside a fused function. It has a dtype and a rank, but no data and no sizes."""

    __slots__ = ("_node", "_trace")
    # Makes torch and NumPy operands on the left defer to the reflected operators here.
    __array_priority__ = 10000

    def __init__(self, node: Node, trace: Trace) -> None:
        self._node = node
        self._trace = trace

    @property
    def dtype(self) -> np.dtype[Any]:
        return dtypes.to_numpy(dtypes.promote(self._node.dtype))

    @property
    def ndim(self) -> int:
        return self._node.rank

    def astype(self, dtype: Any) -> Traced:
        """Return the value converted to `dtype`."""
        return self._trace.apply("astype", {"input1": self}, to=dtype)

    def _operate(self, name: str, operands: Sequence[Any]) -> Traced:
        trace = self._trace
        lifted = [trace.lift(each, f"an operand of {name}") for each in operands]
        if name in scalars.PYTHON_OPERATORS and all(each.is_weak for each in lifted):
            return trace.result(scalars.python_node(name, *lifted))
        row = operators.OPERATORS.get(name) or operators.SYNTAX_ONLY.get(name)
        if row is None:
            raise TraceError("% is not available on arrays; write x - x // y * y for integers")
        return trace.result(operators.build(name, dict(zip(row.parameters, lifted, strict=True))))

    __lt__, __le__ = _syntax("less"), _syntax("less_equal")
    __gt__, __ge__ = _syntax("greater"), _syntax("greater_equal")
    __eq__, __ne__ = _syntax("equal"), _syntax("not_equal")
    __add__, __radd__ = _syntax("add"), _syntax("add", True)
    __sub__, __rsub__ = _syntax("subtract"), _syntax("subtract", True)
    __mul__, __rmul__ = _syntax("multiply"), _syntax("multiply", True)
    __truediv__, __rtruediv__ = _syntax("divide"), _syntax("divide", True)
    __floordiv__, __rfloordiv__ = _syntax("floor_divide"), _syntax("floor_divide", True)
    __mod__, __rmod__ = _syntax("remainder"), _syntax("remainder", True)
    __and__, __rand__ = _syntax("bitwise_and"), _syntax("bitwise_and", True)
    __or__, __ror__ = _syntax("bitwise_or"), _syntax("bitwise_or", True)
    __xor__, __rxor__ = _syntax("bitwise_xor"), _syntax("bitwise_xor", True)
    __invert__, __neg__, __abs__ = _syntax("invert"), _syntax("negative"), _syntax("abs")

    __bool__ = _refuse(
        "a traced value has no truth value, so `if`, `and`, `or`, `not`, `max` and `a < x < b` "
        "cannot take it; write (a < x) & (x < b), use | and ~, "
        "or call ac.where, ac.maximum or ac.minimum"
    )
    __float__ = __int__ = __complex__ = _refuse(
        "a traced value has no data yet; convert it with .astype(dtype), or work the number out "
        "before the call and pass it in"
    )
    __pow__ = __rpow__ = _refuse("** cannot be traced; write x * x, or pass the power in")
    __getitem__ = __setitem__ = __iter__ = __len__ = _refuse(
        "a traced value cannot be indexed or measured; slice the array before the call, which "
        "copies nothing, or write ac.filter(x, mask) or ac.where"
    )
    __array__ = _refuse(
        "a traced value cannot become a NumPy array; use the ac functions and Python's operators "
        "inside a fused function, and call NumPy before or after it"
    )
    __hash__ = None  # type: ignore[assignment]

    def __pos__(self) -> Traced:
        return self

    def __index__(self) -> int:
        return plain(self)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Traced:
        # NumPy sends `array < traced` here as np.less, so the ufuncs that are ours must work.
        name = _OUR_NAMES.get(ufunc.__name__, ufunc.__name__)
        row = operators.OPERATORS.get(name) or operators.SYNTAX_ONLY.get(name)
        if method != "__call__" or options or row is None:
            raise TraceError(_refusal("np", ufunc.__name__))
        return self._trace.apply(name, dict(zip(row.parameters, inputs, strict=True)))

    def __array_function__(self, function: Any, *_: Any) -> NoReturn:
        raise TraceError(_refusal("np", function.__name__))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced value has no attribute {name!r}")
        raise _NoSuchMethodError(_refusal("", name))

    def __repr__(self) -> str:
        return f"<traced {self._node.dtype} of rank {self.ndim}>"


class _NoSuchMethodError(TraceError, AttributeError):
    """Also an AttributeError, so that `hasattr` keeps working."""


def _refusal(owner: str, numpy_name: str) -> str:
    name = numpy_name if numpy_name in operators.OPERATORS else _OUR_NAMES.get(numpy_name)
    cause = f"{owner}.{numpy_name} cannot be traced"
    if name in operators.OPERATORS:
        return f"{cause}; write ac.{name}(...) instead"
    return f"{cause}; work it out before or after the fused function, or build it from ac functions"

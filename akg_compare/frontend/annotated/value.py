"""The traced value of a `Column`, and a step of the table as the rules here see it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np

from akg_compare.errors import DTypeError
from akg_compare.frontend.spellings.common import cast, dtype_of, failing
from akg_compare.frontend.table import words
from akg_compare.frontend.tracing import trace
from akg_compare.frontend.values import (
    Composite,
    Number,
    Traced,
    array,
    fresh,
    has_traced,
    lift,
    run,
)
from akg_compare.interop.columns.column import ColumnForm, Meaning, Nulls, Opaque, Time, Unit
from akg_compare.interop.columns.libraries import Label
from akg_compare.ir import lookups
from akg_compare.ir.nodes import Node
from akg_compare.ir.operators import OPERATORS, SYNTAX_ONLY
from akg_compare.ir.ops import Fault


class AnnotatedArray(Composite):
    """Plain values, the mask of those that are not null, and what the values stand for."""

    __slots__ = ("_is_shared", "_meaning", "_source", "_truths", "_valid", "_values")
    _has_value = False

    def __init__(
        self, values: object, valid: Traced | None = None, meaning: Meaning = None
    ) -> None:
        super().__init__(trace())
        self._values = array(values)
        self._valid: Any = valid
        self._meaning: Any = meaning
        # Where it is surely true and surely false, if it came of three-valued logic.
        self._truths: tuple[Traced, Traced] | None = None
        # Whether it is an argument or has views. Nulls cannot be written through those.
        self._is_shared = False
        # For text and other opaque values: the caller's column, and the numbers of the kept rows.
        self._source: tuple[object, Traced | None] | None = None

    @classmethod
    def of(cls, form: ColumnForm, arrays: Sequence[object], source: object) -> AnnotatedArray:
        """Put together the operands that a chunk gives."""
        *bitmaps, values = map(array, arrays)
        valid = None
        if form.nulls is Nulls.BYTES:
            valid = ~bitmaps[0]
        elif form.nulls is Nulls.BITS:
            valid = fresh(lookups.bits(*map(lift, (*bitmaps[:2], values))))
        if form.is_packed:
            values = fresh(lookups.bits(*map(lift, (*bitmaps[-2:], values))))
        if isinstance(form.meaning, Time) and dtype_of(values) != "int64":
            values = cast(values, "int64")
        made = cls(values, valid, form.meaning)
        made._is_shared, made._source = True, (source, None)
        return made

    @property
    def _mask(self) -> object:
        """The functions of `np.ma` look for this."""
        is_read = self._valid is not None and self._label in ("", Label.MASKED, Label.OURS)
        return self._call("._attribute", self, "mask") if is_read else np.ma.nomask

    @property
    def _node(self) -> Node:
        """A step with no row in `operations` gets here. It may drop a unit, but nothing else."""
        is_numbers = isinstance(self._meaning, Unit | None) or getattr(
            self._meaning, "has_values", 0
        )
        if self._valid is not None or not is_numbers:
            self._refuse("this step")
        return lift(self._values)

    @property
    def _name(self) -> str:
        """The name of the last argument that it depends on."""
        positions = self._trace.arguments_under([lift(self._values)])
        return self._trace.names[positions[-1]] if positions else "an operand"

    def _refuse(self, step: str) -> NoReturn:
        name, meaning = self._name, self._meaning
        self._trace.suspects = [lift(self._values)]
        cause = f"is {meaning}"
        fix = "subtract a date and divide by a duration, as in np.timedelta64(1, 's'), for numbers"
        if isinstance(meaning, Opaque) and not meaning.has_values:
            cause = f"is a {meaning.name} column"
            fix = "only ac.filter does, so compare it in its own library and pass the mask in"
        elif self._valid is not None:
            cause = "has nulls"
            fix = "fill them first, by x.filled(v) with a v that suits the step, or filter them out"
        raise DTypeError(f"{name} {cause}, which {step} does not take; {fix}")

    def _known(self, refusal: str) -> NoReturn:
        self._trace.refuse(refusal, [lift(self._values)])

    def _as_text(self, write: Callable[[object], str]) -> str:
        nulls = " with nulls" * (self._valid is not None)
        return f"<traced {self._meaning or self._values.dtype} of rank {self._values.ndim}{nulls}>"


class NullableScalar(AnnotatedArray):
    """A scalar that a library's column gave, and that may be its null: None, NA or masked."""

    __slots__ = ("_is_python", "_plain_label")
    _is_python: bool
    # The label of a time once it is known not to be null.
    _plain_label: str

    def _settled(self) -> Traced:
        """Return it as a scalar of its library. The call then raises if it is null."""
        own = self._values
        own = own if self._valid is None else failing(own, ~self._valid, Fault.EMPTY)
        if self._meaning:
            time = AnnotatedArray(own, None, self._meaning)
            time._label = self._plain_label
            return time
        if self._is_python and dtype_of(own) == "uint64":
            own = failing(cast(own, "int64"), own >= 2**63, Fault.SCALAR_OVERFLOW)
        return Number(lift(own)) if self._is_python else own

    @property
    def _node(self) -> Node:
        return lift(self._settled())


class NotImitatedError(Exception):
    """A library's step has no rule for these operands. Its text completes "is not traced"."""


def decline(cause: str = "for these operands") -> NoReturn:
    raise NotImitatedError(cause)


def become(target: AnnotatedArray, result: Traced) -> AnnotatedArray:
    """Give a value new contents, which all its names then see."""
    target._values, target._valid = values_of(result), valid_of(result)
    target._meaning, target._truths = meaning_of(result), getattr(result, "_truths", None)
    target._source = None
    return target


def carrying(values: Traced, valid: Traced | None = None, meaning: Meaning = None) -> Traced:
    return values if valid is None and not meaning else AnnotatedArray(values, valid, meaning)


def meaning_of(value: object) -> Any:
    return value._meaning if isinstance(value, AnnotatedArray) else None


def valid_of(value: object) -> Any:
    return value._valid if isinstance(value, AnnotatedArray) else None


def values_of(value: object) -> Any:
    return value._values if isinstance(value, AnnotatedArray) else value


def is_opaque(value: object) -> bool:
    return isinstance(meaning_of(value), Opaque)


def traced_label(value: object) -> str:
    """Return the `Label` of a traced column, or "" for any other operand."""
    return getattr(value, "_label", "")


def all_valid(*operands: object) -> Traced | None:
    """Return where no operand is null, or None if none can be."""
    masks = [valid for each in operands if (valid := valid_of(each)) is not None]
    return functools.reduce(operator.and_, masks) if masks else None


def is_view(result: object, source: object) -> bool:
    is_annotated = isinstance(source, AnnotatedArray)
    return is_annotated and values_of(result)._storage is values_of(source)._storage


def is_untyped_and_empty(value: object) -> bool:
    """Say whether an operand is bare numbers, and is known before the kernel to have none."""
    if meaning_of(value) or isinstance(value, str):
        return False
    is_empty = array(values_of(value)).size == 0
    return getattr(is_empty, "_has_value", True) and bool(is_empty)


def mapped(change: Callable[[Any], object], value: Any, depth: int = 2) -> Any:
    """Apply a change to an operand, or to each in a list of them."""
    if depth and type(value) in (list, tuple) and has_traced(*value):
        return type(value)(mapped(change, each, depth - 1) for each in value)
    return change(value)


def leaves(value: object) -> Iterator[Any]:
    found: list[object] = []
    mapped(found.append, value)
    return iter(found)


class TracedStep(NamedTuple):
    """A row of the table, or an operator, with its operands by position or keyword."""

    name: str
    # The same for all spellings, as in "sum".
    op: str
    operands: dict[Any, Any]
    options: dict[str, Any]

    @classmethod
    def of(cls, name: str, arguments: Sequence[Any], keywords: Mapping[str, object]) -> TracedStep:
        if name == "._apply":
            return cls(name, arguments[0], dict(arguments[1]), dict(keywords))
        if name == "._operator":
            return cls(name, arguments[0], dict(enumerate(arguments[1:])), {})
        op = name.rpartition(".")[2]
        return cls(name, _SAME.get(op, op), dict(enumerate(arguments)) | dict(keywords), {})

    @property
    def given(self) -> list[Any]:
        return [*self.operands.values()]

    def option(self, name: str, default: object = None, at: int | None = None) -> Any:
        """Return an argument that is given by this keyword, or at this position."""
        return self.options.get(name, self.operands.get(name, self.operands.get(at, default)))

    def each(self, change: Callable[[Any], Any]) -> TracedStep:
        """Return the step with a change to each operand."""
        return self._replace(operands={k: mapped(change, n) for k, n in self.operands.items()})

    def on(self, *first: object, **named: object) -> TracedStep:
        """Return the step with its first operands, and these keywords, replaced."""
        return self._replace(
            operands=self.operands | dict(zip(self.operands, first, strict=False)) | named
        )

    def split(self) -> tuple[list[Any], dict[str, Any]]:
        """Return the operands that are given by position, and those by keyword."""
        named = {key: each for key, each in self.operands.items() if isinstance(key, str)}
        return [each for key, each in self.operands.items() if key not in named], named

    def run(self, run: Callable[..., Any] = run) -> Any:
        if self.name == "._apply":
            return run(self.name, (self.op, self.operands), self.options)
        arguments, named = self.split()
        return run(self.name, [self.op] * (self.name == "._operator") + arguments, named)

    def as_truth(self, found: Traced) -> Traced:
        """NumPy's `allclose` and `array_equal` give Python's bool, and ours give NumPy's."""
        return found if self.name == "._apply" else Number(lift(found))

    def refuse(self) -> NoReturn:
        found = (each for each in leaves(self.given) if isinstance(each, AnnotatedArray))
        next(found)._refuse(self.op.strip("_").replace("set_item", "an assignment"))


_SAME = {"amax": "max", "amin": "min", "absolute": "abs", "count_nonzero": "count"}
_SAME |= {"around": "round", "_round": "round", "_positive": "copy", "true_divide": "divide"}

ELEMENTWISE = words("""round positive real imag conj nan_to_num isposinf isneginf fix deg2rad
    rad2deg radians degrees isnat view""")
ELEMENTWISE |= {name for name, row in (OPERATORS | SYNTAX_ONLY).items() if row.is_elementwise}
COMPARING = words("less less_equal greater greater_equal equal not_equal")
SIZES = {"shape", "ndim", "size", "_length", "itemsize", "nbytes"}
# These move the elements of their first operand, or of each in that list, and change none.
MOVING = words("""_item take take_along_axis filter T mT transpose permute_dims swapaxes moveaxis
    reshape ravel flatten squeeze expand_dims flip fliplr flipud rot90 roll repeat tile broadcast_to
    diagonal atleast_1d atleast_2d atleast_3d sliding_window_view copy array ascontiguousarray""")
JOINING = words("concatenate stack hstack vstack dstack column_stack")

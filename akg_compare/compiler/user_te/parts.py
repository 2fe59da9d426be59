"""A user's function as plain data: its arrays, and the parts that write them in turn.

Sizes are in terms of symbols: the inputs' sizes, the scalars, and the lengths that parts find.
"""

from collections.abc import Iterator
from typing import NamedTuple

from akg_compare.errors import ShapeError
from akg_compare.frontend.signatures import Call
from akg_compare.ir.plan.commands import Status
from akg_compare.ir.plan.layout import SHORT_AXIS_FROM
from akg_compare.ir.plan.strided import View
from akg_compare.ir.program import Program
from akg_compare.ir.shapes.dims import ARITHMETIC, Dim, Shape, Size, SizeExpr, symbols_in
from akg_compare.ir.shapes.sizes import substituted
from akg_compare.ir.shapes.spec import Spec


class Operand(NamedTuple):
    """An array as a kernel sweeps it. Each index is a factor for each axis, then a constant."""

    array: int
    dtype: str
    extents: Shape
    indices: tuple[Shape, ...]

    def view(self, strides: Shape) -> View:
        """Return it for an array of these strides. An axis that it ignores has the size 1."""
        columns = [[index[axis] for index in self.indices] for axis in range(len(self.extents))]
        moves = (any(type(n) is not int or n for n in column) for column in columns)
        shape = tuple(n if move else 1 for n, move in zip(self.extents, moves, strict=True))
        return View(self.dtype, shape, tuple(_dot(column, strides) for column in columns))

    def start(self, strides: Shape) -> SizeExpr:
        return _dot([index[-1] for index in self.indices], strides)


def _dot(factors: list[SizeExpr], strides: Shape) -> SizeExpr:
    return sum(factor * stride for factor, stride in zip(factors, strides, strict=True))


class Ours(NamedTuple):
    """Blocks that our rules know. A selection names the `length` that it finds."""

    program: Program
    operands: tuple[Operand, ...]
    result: int
    length: str | None = None


class Theirs(NamedTuple):
    """Blocks for TVM to build: a function, as text, of these arrays and then these numbers.

    If it `raises`, it takes a flag for the status first.
    """

    text: str
    arrays: tuple[int, ...]
    numbers: Shape
    raises: tuple[Status, ...]


class Length(NamedTuple):
    """Gives a symbol the value in an array."""

    length: str
    array: int


class Requirement(NamedTuple):
    """The call ends with `status` if `slack` is negative."""

    slack: Size
    status: Status = Status.BAD_SIZE


class UserFunction(NamedTuple):
    """An input is the number of an array, or the symbol of a scalar. `program` has the scalars."""

    name: str
    program: Program
    ports: tuple[Spec | str, ...]
    inputs: tuple[int | str, ...]
    outputs: tuple[int, ...]
    arrays: tuple[Spec, ...]
    parts: tuple[Ours | Theirs | Length, ...]
    requirements: tuple[Requirement, ...]
    broadcasts: tuple[tuple[Size, Size], ...]
    # From any samples: the strides of arrays, and the numbers of scalars.
    strides: dict[int, Shape]
    samples: dict[str, int]

    @property
    def can_fail(self) -> bool:
        """Whether the data can end a call."""
        return any(
            part.raises if isinstance(part, Theirs) else part.length or part.program.faults  # type: ignore[union-attr]
            for part in self.parts
        )

    def likely(self, operand: Operand) -> View:
        """Return an operand as it would be if each symbolic extent were long."""

        def value(size: Size) -> int:
            long = dict.fromkeys(symbols_in([size]), SHORT_AXIS_FROM)
            return substituted(size, long, ARITHMETIC | {"broadcast": max})

        # Rows that are only swept in part keep a gap between them.
        swept = {value(n): SHORT_AXIS_FROM for n in operand.extents if isinstance(n, Dim)}
        shape = self.arrays[operand.array].shape
        sizes = [swept.get(value(n), 3 * SHORT_AXIS_FROM) if type(n) is Dim else n for n in shape]
        strides = self.strides.get(operand.array) or View.dense(operand.dtype, sizes).strides
        indices = tuple(tuple(map(value, index)) for index in operand.indices)
        return operand._replace(indices=indices).view(strides)

    def calls(self) -> Iterator[tuple[Call, list[View]]]:
        """Yield each part that our rules schedule as a call of its own, for the tuner."""
        for name, port in zip(self.program.names, self.ports, strict=True):
            if isinstance(port, Spec) and symbols_in(port.shape):
                cause = f"{name} is {port}, and a named size cannot be timed"
                raise ShapeError(
                    f"{cause}; give an array or a spec of a typical size for each input"
                )
        fixed = self._replace(arrays=tuple(map(self._sampled, self.arrays)))
        for part in substituted(self.parts, self.samples):
            if isinstance(part, Ours) and not symbols_in(part):
                views = [fixed.likely(each) for each in part.operands]
                specs = tuple(Spec(each.shape, each.dtype) for each in views)
                yield Call(part.program, False, specs, {}), views

    def _sampled(self, array: Spec) -> Spec:
        return Spec(substituted(array.shape, self.samples), array.dtype)

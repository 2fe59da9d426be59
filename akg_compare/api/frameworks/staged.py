"""A call that a framework has recorded, to be run later on the arrays that it then has."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from akg_compare import dtypes
from akg_compare.errors import DTypeError, ShapeError, TraceError
from akg_compare.frontend.dispatch.function import CAPTURED, Function, Results, Specialised
from akg_compare.frontend.dispatch.runner import Runner
from akg_compare.frontend.tracing import Array
from akg_compare.ir import batching, inference
from akg_compare.ir.operands import Kind
from akg_compare.ir.ops import Op
from akg_compare.ir.program import Program, Term
from akg_compare.ir.shapes import sizes
from akg_compare.ir.shapes.dims import Dim, Shape, Size, evaluate, symbols_in

_Symbolic = TypeVar("_Symbolic")


class Slot(NamedTuple):
    """An operand. With no `constant` it is one of the framework's arrays, even if it is weak."""

    kind: Kind
    constant: Array = None


class Staged(NamedTuple):
    program: Program
    slots: tuple[Slot, ...]
    guards: tuple[sizes.Guard, ...]
    # Batches that the program has no axis for, the outermost first: which arrays have each.
    loops: tuple[tuple[bool, ...], ...] = ()

    @property
    def dtypes(self) -> list[str]:
        return [self.program.terms[at].dtype for at in self.program.results]

    def shapes(self, given: Sequence[Shape]) -> list[Shape]:
        """Return the results' shapes for the arrays'. Data-decided lengths are new symbols."""
        batch, given = self._peeled(given)
        found = self._term_shapes(given)
        return [(*batch, *found[at]) for at in self.program.results]

    def require_fixed(self, given: Sequence[Shape], tracer: str) -> None:
        """Refuse results whose length the data decides."""
        if symbols_in(itertools.chain(*self.shapes(given))) - symbols_in(itertools.chain(*given)):
            raise TraceError(
                f"the data decides the length of a result of {', '.join(self.program.names)}, but "
                f"{tracer} needs fixed sizes; reduce the selection inside a fused function, or "
                "return its mask"
            )

    def batched(self, given: Sequence[Shape], is_mapped: Sequence[bool]) -> Staged:
        """Return the call for a first axis on some arrays, given their shapes without it."""
        self.require_fixed(given, "vmap")
        places = (at for at, slot in enumerate(self.slots) if slot.constant is None)
        mapped = [*itertools.compress(places, is_mapped)]
        ranks = [slot.kind[1] or 0 for slot in self.slots]
        program = not self.loops and batching.batched(
            self.program, self._term_shapes(given), ranks, mapped
        )
        if not program:
            return self._replace(loops=(tuple(is_mapped), *self.loops))
        slots = (
            Slot((slot.kind[0], ranks[at] + 1)) if at in mapped else slot
            for at, slot in enumerate(self.slots)
        )
        guards = sizes.substituted(self.guards, batching.moved_sizes(ranks, mapped))
        return Staged(program, tuple(slots), guards)

    def _peeled(self, given: Sequence[Shape]) -> tuple[list[Any], Sequence[Shape]]:
        batch = []
        for loop in self.loops:
            batch.append(given[loop.index(True)][0])
            given = [shape[has:] for shape, has in zip(given, loop, strict=True)]
        return batch, given

    def _term_shapes(self, given: Sequence[Shape]) -> inference.Shapes:
        rest = iter(given)
        shapes = [
            next(rest) if constant is None else getattr(constant, "shape", ())
            for _, constant in self.slots
        ]
        # Whether two shapes are one may be unknown, but the answer is one bool either way.
        answer = Term(Op.LITERAL, (), "bool", 0)
        terms = (answer if term.op is Op.IF_SAME_SHAPE else term for term in self.program.terms)
        return inference.resolve(self.program._replace(terms=tuple(terms)), shapes)[1]


def stage(
    function: Function,
    options: Hashable,
    operands: Sequence[Array],
    describe: Callable[[Array, str], tuple[Slot, Shape]],
) -> tuple[Results, Staged, dict[int, Array]]:
    """Trace a call. Also returns, by position, the operands that the framework must pass."""
    described = [*map(describe, operands, function.names(options, len(operands)))]
    kinds, shapes = tuple(slot.kind for slot, _ in described), [shape for _, shape in described]
    results, runner = function.traced(options, kinds, shapes)
    slots = [slot for slot, _ in described] + [describe(n, CAPTURED)[0] for n in results.captured]
    every = enumerate([*operands, *results.captured])
    passed = {at: each for at, each in every if slots[at].constant is None}
    # An exported graph must serve all of a dynamic size's range.
    guards = tuple(each for each in results.guards if not isinstance(each[1], sizes.Preferred))
    return results, Staged(runner.program, tuple(slots), guards), passed


class Replay(Function):
    """Runs a staged call. A framework's graph may be given other arrays than it was traced on."""

    def __init__(self, staged: Staged) -> None:
        super().__init__()
        self.staged, self._is_tuple = staged, len(staged.program.results) > 1
        runner = Runner(staged.program, self._is_tuple, staged.guards)
        self._only = Specialised(Results((), self._is_tuple), runner)

    def names(self, options: Hashable, count: int) -> Sequence[str]:
        return self.staged.program.names

    def traced(
        self, options: Hashable, kinds: tuple[Kind, ...], shapes: Sequence[Shape] = ()
    ) -> Specialised:
        names, given = self.staged.program.names, sizes.of_arguments(shapes)
        for name, slot, (dtype, rank) in zip(names, self.staged.slots, kinds, strict=True):
            if (dtype, rank) != slot.kind:
                raise DTypeError(
                    f"{name} is {dtype} of rank {rank}, but the graph was traced for "
                    f"{slot.kind[0]} of rank {slot.kind[1]}; trace it again"
                )
        if any(evaluate(size, given) != value for size, value in self.staged.guards):
            cause = f"the function's Python code was traced for other sizes than {shapes}"
            raise ShapeError(f"{cause}; trace it again")
        return self._only

    def run(self, arrays: Sequence[Array]) -> Sequence[Array]:
        """Return the results of one turn of the loops."""
        rest, operands = iter(arrays), []
        for (dtype, _), constant in self.staged.slots:
            each = next(rest) if constant is None else constant
            is_boxed = constant is None and dtype in dtypes.WEAK_DEFAULT
            operands.append(each.item() if is_boxed else each)
        result = self.call(None, None, *operands)
        return result if self._is_tuple else [result]

    def turns(self, arrays: Sequence[Array]) -> Iterator[tuple[tuple[int, ...], list[Array]]]:
        """Yield the index of each turn of the loops, with its part of each array."""
        loops = self.staged.loops
        batch, _ = self.staged._peeled([each.shape for each in arrays])
        for index in itertools.product(*map(range, batch)):
            own = (itertools.compress(index, has) for has in zip(*loops, strict=True))
            yield index, [each[(*at, ...)] for each, at in zip(arrays, own, strict=True)]


def evaluated(
    size: Size,
    value_of: Callable[[str], _Symbolic],
    operators: Mapping[str, Callable[..., _Symbolic]],
) -> _Symbolic | int:
    """Return a size in a framework's own symbols and arithmetic."""
    if not isinstance(size, Dim):
        return size
    if size.name:
        return value_of(size.name)
    return operators[size.operator](*(evaluated(n, value_of, operators) for n in size.operands))

"""The commands of a user's function: allocate each array, and run each part in turn."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from akg_compare import dtypes
from akg_compare.compiler.user_te.parts import Length, Operand, Ours, Theirs, UserFunction
from akg_compare.ir.operands import argument
from akg_compare.ir.plan import calls, commands, launching, variants
from akg_compare.ir.plan.commands import (
    Code,
    Command,
    Found,
    Listed,
    Number,
    Numbers,
    Status,
    at_most,
    compute,
    negation,
    require,
)
from akg_compare.ir.plan.launching import Buffers, Launchable
from akg_compare.ir.plan.steps import Plan, Step
from akg_compare.ir.plan.strided import View
from akg_compare.ir.program import finish
from akg_compare.ir.shapes.dims import dim, symbols_in
from akg_compare.ir.shapes.sizes import map_dims

# Gives the commands of a part that TVM builds, from the addresses and numbers that it takes.
Foreign = Callable[[Theirs, Numbers], Iterable[Listed]]


class Assembly:
    """`memory` and `given` number the inputs by position, and then the outputs."""

    def __init__(
        self,
        function: UserFunction,
        given: Sequence[View],
        symbols: Mapping[str, Number],
        memory: Buffers,
        is_cuda: bool,
    ) -> None:
        self._function, self._is_cuda, self._known = function, is_cuda, set(symbols)
        found = (getattr(part, "length", None) for part in function.parts)
        self._symbols = {**symbols, **{name: Command() for name in found if name}}
        self._sizes = variants.Sizes(self._symbols)
        self._views = [*map(self._sizes.dense, function.arrays)]
        self._addresses = [Command() for _ in function.arrays]
        self._sources: dict[int, Number] = {}
        self._makers: dict[int, Number] = {}
        for at, array in enumerate((*function.inputs, *function.outputs)):
            if isinstance(array, int) and at in memory.makers:
                self._makers[array] = memory.makers[at]
            elif isinstance(array, int):
                self._sources[array] = memory.given[at]
                if at < len(given):
                    self._views[array] = self._views[array]._replace(strides=given[at].strides)
        ours = [part for part in function.parts if isinstance(part, Ours)]
        self._plans = [*map(self._planned, ours)]
        self.steps = [step for plan in self._plans for step in plan.steps]
        self._checks = [
            (symbols_in([slack]), require(at_most(0, self._sizes(slack)), status))
            for slack, status in function.requirements
        ]
        for each in (each for part in ours for each in part.operands):
            needs = symbols_in([each, function.arrays[each.array].shape])
            self._checks.append((needs, require(self._is_inside(each), Status.BAD_INDEX)))
        self._placed: set[int] = set()
        self._dense: dict[int, Number] = {}
        self._fallbacks: list[Number] = []

    def commands(
        self, kernels: Sequence[Launchable], build: Callable[[Step], Launchable], foreign: Foreign
    ) -> Iterator[Listed]:
        """Yield the commands, given a kernel for each of `steps`. Call it once."""
        plans, left = iter(self._plans), iter(kernels)
        yield from self._checked()
        for part in self._function.parts:
            if isinstance(part, Ours):
                plan = next(plans)
                yield from self._ours(part, plan, [next(left) for _ in plan.steps])
            elif isinstance(part, Length):
                value = commands.read(self._addresses[part.array], "int64")
                yield from self._found(part.length, value)
            else:
                yield from self._place(part.arrays)
                for array in (each for each in part.arrays if each not in self._dense):
                    yield from self._made_dense(array, build)
                frame = [
                    *map(self._dense.__getitem__, part.arrays),
                    *map(self._sizes, part.numbers),
                ]
                yield from foreign(part, frame)
        yield from self._place(self._function.outputs)
        yield require(negation(sum(self._fallbacks)), Status.NO_ROOM)

    def _numbered(self, operand: Operand) -> Operand:
        return operand._replace(indices=map_dims(operand.indices, self._sizes))

    def _planned(self, part: Ours) -> Plan:
        views = [self._numbered(n).view(self._views[n.array].strides) for n in part.operands]
        likely = {at: self._function.likely(each).strides for at, each in enumerate(part.operands)}
        return calls.plan(part.program, views, None, True, self._is_cuda, self._symbols, likely)

    def _is_inside(self, operand: Operand) -> Number:
        """Say whether all that is read is in the array. TVM would not check."""
        extents, holds = [*map(self._sizes, operand.extents)], list[Number]()
        pairs = zip(self._numbered(operand).indices, self._views[operand.array].shape, strict=True)
        for (*factors, start), size in pairs:
            moves = [(f, n) for f, n in zip(factors, extents, strict=True) if f != 0]
            if (start, moves) != (0, [(1, size)]):
                low, high = (
                    start + sum(compute(code, factor * (n - 1), 0) for factor, n in moves)
                    for code in (Code.MINIMUM, Code.MAXIMUM)
                )
                holds += at_most(0, low), compute(Code.LESS, high, size)
        return commands.implies(math.prod(extents), math.prod(holds)) if holds else 1

    def _checked(self) -> Iterator[Number]:
        """Yield each check as soon as its symbols are known."""
        yield from (check for needs, check in self._checks if needs <= self._known)
        self._checks = [each for each in self._checks if not each[0] <= self._known]

    def _found(self, name: str, value: Number) -> Iterator[Listed]:
        placeholder = self._symbols[name]
        assert isinstance(placeholder, Command)
        yield Found(placeholder, value)
        self._known.add(name)
        yield from self._checked()

    def _place(self, arrays: Iterable[int]) -> Iterator[Listed]:
        for array in (each for each in arrays if each not in self._placed):
            view, maker = self._views[array], self._makers.get(array)
            number = self._function.outputs.index(array) if maker else 0
            address = self._sources.get(array) or commands.allocate(number, view, maker)
            if maker:
                # With no room the call goes on in memory of its own, to find the other lengths too.
                self._fallbacks.append(commands.scratch(view.nbytes * negation(address)))
                address += self._fallbacks[-1]
            self._placed.add(array)
            yield Found(self._addresses[array], address)

    def _ours(self, part: Ours, plan: Plan, kernels: list[Launchable]) -> Iterator[Listed]:
        yield from self._place(each.array for each in part.operands)
        yield from self._place([] if part.length else [part.result])
        given: dict[int, Number] = {plan.split.results[0]: self._addresses[part.result]}
        for at, each in enumerate(map(self._numbered, part.operands)):
            start = each.start(self._views[each.array].byte_strides)
            given[at] = self._addresses[each.array] + start
        for step in launching.commands_for(plan, kernels, Buffers(given), {}, self._is_cuda):
            yield step
            if part.length and isinstance(step, Found):
                yield from self._found(part.length, step.placeholder)
                yield from self._place([part.result])

    def _made_dense(self, array: int, build: Callable[[Step], Launchable]) -> Iterator[Listed]:
        """TVM's kernels take dense arrays, so an input with other strides is copied."""
        view = self._views[array]
        self._dense[array] = address = self._addresses[array]
        if array not in self._function.inputs or not view.shape:
            return
        dense = View.dense(view.dtype, view.shape)
        pairs = zip(view.strides, dense.strides, strict=True)
        has_gaps = negation(math.prod(compute(Code.EQUAL, *pair) for pair in pairs))
        # Every array of one rank and width shares the kernel.
        bits, sizes = f"uint{8 * dtypes.itemsize(view.dtype)}", dict(enumerate(view.shape))
        program = finish([argument(0, (bits, len(sizes)))], ["an input"])
        source = View(bits, tuple(dim(f"size{axis}") for axis in sizes), view.strides)
        symbols = {f"size{axis}": size for axis, size in sizes.items()}
        plan = calls.plan(program, [source], on_gpu=self._is_cuda, symbols=symbols)
        step = plan.steps[1]._replace(condition=has_gaps)
        yield Found(copy := Command(), commands.scratch(view.nbytes * has_gaps))
        yield from launching.run(step, build(step), [address, copy], [view.size], [], self._is_cuda)
        self._dense[array] = compute(Code.SELECT, has_gaps, copy, address)

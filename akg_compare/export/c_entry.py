"""An export's entry in C: it picks each pass's kernel by the strides, and launches it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from akg_compare import dtypes
from akg_compare.export import c_expressions
from akg_compare.export.interface import Interface
from akg_compare.plan import layout
from akg_compare.plan import steps as planning
from akg_compare.plan.layout import Loops, Operand
from akg_compare.plan.steps import View
from akg_compare.plan.variants import Design, Variants
from akg_compare.runtime import cpu
from akg_compare.shapes.dims import Dim, Size, dim, same_size


def kernel_name(number: int, is_dense: bool) -> str:
    return f"akg_kernel_{'dense' if is_dense else 'general'}{number}"


def entry(
    interface: Interface, design: Design, notes: dict[str, dict[str, Any]], is_cuda: bool
) -> str:
    """Return the definition of `akg_entry`. `notes` holds each kernel's, by its name."""
    lines = (_CudaEntry if is_cuda else _CpuEntry)(interface, design, notes).lines()
    body = "".join(f"  {line}\n" for line in lines)
    return (
        f"AKG_PUBLIC int32_t akg_entry(int64_t *frame, int64_t task, int64_t tasks) {{\n{body}}}\n"
    )


class _Entry:
    def __init__(
        self, interface: Interface, design: Design, notes: dict[str, dict[str, Any]]
    ) -> None:
        self.design, self.notes = design, notes
        self.words = iter(f"frame[{position}]" for position in range(1 << 30))
        results = design.split.results
        self.pointers = {array: next(self.words) for array in (*interface.arrays, *results)}
        self.temporaries = range(results[-1] + 1, len(design.arrays))
        self.pointers |= {array: f"temporary{array}" for array in self.temporaries}
        used = sorted({each for work in design.split.passes for each in work.scalars})
        self.scalars = {position: next(self.words) for position in used}
        self.names = {name: next(self.words) for name in interface.size_names}
        self.views = {
            n: View.dense(dtype, shape)
            for n, (shape, dtype) in enumerate(design.arrays)
            if n in self.pointers
        }
        for array, spec in interface.arrays.items():
            self.views[array] = self.views[array]._replace(
                strides=tuple(self.named(next(self.words)) for _ in spec.shape)
            )

    def named(self, text: str) -> Dim:
        """Return a symbol that stands for a piece of C."""
        name = f"c{len(self.names)}"
        while name in self.names:
            name += "_"
        self.names[name] = f"({text})"
        return dim(name)

    def c(self, size: Size) -> str:
        return c_expressions.of_size(size, self.names)

    def bytes_of(self, array: int) -> str:
        shape, dtype = self.design.arrays[array]
        return f"akg_own_bytes({self.c(math.prod(shape) * dtypes.itemsize(dtype))})"

    def lines(self) -> Iterator[str]:
        yield "int status = AKG_OK;"
        yield from self.prologue()
        for array in self.temporaries:
            yield f"int64_t {self.pointers[array]} = 0;"
            yield f"if (!status) {self.allocate(self.pointers[array], self.bytes_of(array))}"
        for number, variants in enumerate(self.design.variants):
            yield from self._pass(number, variants)
        for flag in self.design.split.faults:
            yield f"if (!status) {self.check_flag(self.pointers[flag])}"
        for array in self.temporaries:
            yield f"if ({self.pointers[array]}) {self.free(self.pointers[array])}"
        yield "return status;"

    def _pass(self, number: int, variants: Variants) -> Iterator[str]:
        work, views = variants.work, dict(self.views)
        for array in work.inputs:
            view = views[array]
            full = work.shape[len(work.shape) - len(view.shape) :]
            # A size that turns out to be 1 is broadcast.
            strides = (
                s
                if same_size(n, f) or same_size(n, 1)
                else self.named(f"{self.c(n)} == {self.c(f)} ? {self.c(s)} : 0")
                for n, f, s in zip(view.shape, full, view.strides, strict=True)
            )
            views[array] = view._replace(strides=tuple(strides))
        seen, elements = planning.seen_by(work, views), self.c(math.prod(work.shape))
        yield f"if (!status && {elements} > {planning.MAX_ELEMENTS}ll) status = AKG_OUT_OF_MEMORY;"
        for array, sink in zip(work.outputs, work.expression.sinks, strict=True):
            if condition := self.needs_fill(sink.op, array, elements):
                filled = self.fill(
                    self.pointers[array], planning.identity(sink.op), self.bytes_of(array)
                )
                yield f"if (!status && ({condition})) {filled}"
        fits = " && ".join(
            f"{self.c(a)} == {self.c(b)}"
            for a, b in _requirements(variants.dense, work.shape, seen)
        )
        for opening, loops in (
            (f"if (!status && {elements} && {fits or 1})", variants.dense),
            (f"else if (!status && {elements})", variants.general),
        ):
            name = kernel_name(number, loops is variants.dense)
            words = [self.pointers[each] for each in work.inputs + work.outputs]
            words += [self.scalars[each] for each in work.scalars]
            words += [f"(int64_t){self.c(each)}" for each in loops.words(work.shape, seen)]
            yield f"{opening} {{ {self.launch(name, words, elements, variants.traffic)} }}"

    def prologue(self) -> Sequence[str]:
        return ()

    def allocate(self, pointer: str, size: str) -> str:
        raise NotImplementedError

    def free(self, pointer: str) -> str:
        raise NotImplementedError

    def needs_fill(self, op: str, array: int, elements: str) -> str | None:
        raise NotImplementedError

    def fill(self, pointer: str, byte: int, size: str) -> str:
        raise NotImplementedError

    def launch(self, name: str, words: list[str], elements: str, traffic: int) -> str:
        raise NotImplementedError

    def check_flag(self, pointer: str) -> str:
        raise NotImplementedError


class _CpuEntry(_Entry):
    def allocate(self, pointer: str, size: str) -> str:
        return f"status = ({pointer} = (intptr_t)malloc({size} + 1)) ? AKG_OK : AKG_OUT_OF_MEMORY;"

    def free(self, pointer: str) -> str:
        return f"free((void *){pointer});"

    def needs_fill(self, op: str, array: int, elements: str) -> str | None:
        if op in ("store", "packbits"):
            return "1" if op == "packbits" else None
        size = self.c(math.prod(self.design.arrays[array].shape))
        return f"!{elements} || {size} <= {planning.SHARED_RESULT_ELEMENTS}"

    def fill(self, pointer: str, byte: int, size: str) -> str:
        return f"memset((void *){pointer}, {byte}, {size});"

    def launch(self, name: str, words: list[str], elements: str, traffic: int) -> str:
        work, grain = f"(akg_own_int){elements} * {traffic}", self.notes[name]["grain"]
        tasks = f"akg_own_tasks({work}, {grain}, {cpu.MAX_TASKS})"
        return f"int64_t words[] = {{{', '.join(words)}}}; akg_runner({name}, words, {tasks});"

    def check_flag(self, pointer: str) -> str:
        return f"status = *(uint8_t *){pointer} ? AKG_DIVISION_BY_ZERO : AKG_OK;"


class _CudaEntry(_Entry):
    def prologue(self) -> Sequence[str]:
        return (
            f"const akg_queue queue = {{{next(self.words)}, {next(self.words)}}};",
            "uint8_t flag;",
        )

    def allocate(self, pointer: str, size: str) -> str:
        return f"status = akg_own_status(akg_cuda_allocate(&queue, {size}, &{pointer}));"

    def free(self, pointer: str) -> str:
        return f"akg_cuda_free(&queue, {pointer});"

    def needs_fill(self, op: str, array: int, elements: str) -> str | None:
        return None if op in ("store", "packbits") else "1"

    def fill(self, pointer: str, byte: int, size: str) -> str:
        return f"status = akg_own_status(akg_cuda_fill(&queue, {pointer}, {byte}, {size}));"

    def launch(self, name: str, words: list[str], elements: str, traffic: int) -> str:
        notes = self.notes[name]
        each = notes["block_elements"]
        blocks = f"akg_own_tasks({elements} + {each - 1}, {each}, {notes['most_blocks']})"
        launch = f"akg_own_launch(&queue, &{name}, {notes['threads']}, words, {len(words) + 1})"
        return f"int64_t words[] = {{{', '.join([*words, blocks])}}}; status = {launch};"

    def check_flag(self, pointer: str) -> str:
        read = f"akg_own_status(akg_cuda_read(&queue, {pointer}, 1, &flag))"
        return f"if (!(status = {read}) && flag) status = AKG_DIVISION_BY_ZERO;"


def _requirements(
    loops: Loops, shape: Sequence[Size], operands: Sequence[Operand]
) -> Iterator[tuple[Size, Size]]:
    """Yield the pairs that must be equal for operands to fit a layout."""
    extents = loops.extents(shape)
    for operand, access in zip(operands, loops.layout.accesses, strict=True):
        dense = layout.dense_strides(extents, range(len(extents)), operand.width)
        for group, fixed, gapless in zip(loops.groups, access.strides, dense, strict=True):
            for outer, inner in itertools.pairwise(group):
                yield operand.strides[outer], operand.strides[inner] * shape[inner]
            if group and (fixed is not None or access.is_dense):
                yield operand.strides[group[-1]], gapless if fixed is None else fixed

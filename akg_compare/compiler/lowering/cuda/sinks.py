"""What a CUDA kernel does with each element of a result that it does not simply store."""

from collections.abc import Callable

from tvm import tirx

from akg_compare.compiler.lowering.cuda.block import ThreadBlock
from akg_compare.compiler.lowering.cuda.groups import Group, Visit
from akg_compare.te.inlined.memory import Memory
from akg_compare.te.inlined.reducers import Reducer
from akg_compare.te.tir.buffers import load, store
from akg_compare.te.tir.expressions import Expr, int64
from akg_compare.te.tir.statements import Statement, repeat, when

# Given a step of a strip and an element of its group, returns the index in a tensor.
Locate = Callable[[Memory, Expr, Expr], Expr]


class GroupSink:
    """The hooks, from the outside in: the kernel, a thread's strip, a group, and one element.

    Every thread of a block runs the kernel's hooks. The others are for elements that exist.
    """

    def __init__(self, block: ThreadBlock, name: str) -> None:
        self.block, self.nest, self.name = block, block.nest, name
        self.place = block.nest.definition.memory[name]
        self.array = block.nest.array(name)

    def take(self, group: Group, step: Expr, element: Expr, value: Expr) -> Statement:
        raise NotImplementedError

    def revisit(self, group: Group, elements: Callable[[Visit], Statement]) -> Statement | None:
        """`elements` computes the last group once more, and visits each of this sink's values."""

    def start_kernel(self) -> Statement | None: ...
    def start_strip(self) -> Statement | None: ...
    def start_group(self, group: Group) -> Statement | None: ...
    def end_group(self, group: Group) -> Statement | None: ...
    def end_strip(self, locate: Locate) -> Statement | None: ...
    def end_kernel(self) -> Statement | None: ...


class PackedBits(GroupSink):
    """Packs a group's elements, which are neighbours, into whole bytes."""

    def __init__(self, block: ThreadBlock, name: str, reducer: Reducer) -> None:
        super().__init__(block, name)
        self.bits = self.nest.allocate("bits", "uint32")
        # A table, in a number: each element's bit is one hexadecimal digit.
        self.order = int64(sum(bit << 4 * element for element, bit in enumerate(reducer.bits)))

    def start_group(self, group: Group) -> Statement:
        return store(self.bits, tirx.const(0, "uint32"))

    def take(self, group: Group, step: Expr, element: Expr, value: Expr) -> Statement:
        place = (element & int64(-8)) + ((self.order >> (element & int64(7)) * 4) & int64(7))
        bit = value.astype("uint32") << place.astype("uint32")
        return store(self.bits, load(self.bits) | bit)

    def end_group(self, group: Group) -> Statement:
        first = group.index(self.place) >> int64(3)

        def one(byte: Expr) -> Statement:
            value = (load(self.bits) >> (byte * 8).astype("uint32")).astype("uint8")
            return when(group.has_lane(byte * 8), store(self.array, value, first + byte))

        return repeat("byte", group.size // 8, one, unroll=True)

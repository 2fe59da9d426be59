"""What the threads of a CUDA block do together, and what blocks tell each other."""

import functools
from collections.abc import Callable

from tvm import tirx

from akg_compare import dtypes
from akg_compare.compiler.lowering.nest import Nest
from akg_compare.ir.plan.commands import ZEROED
from akg_compare.te.tir.buffers import Buffer, address, load, pointer_type, store, view
from akg_compare.te.tir.expressions import Expr, int32, int64
from akg_compare.te.tir.statements import Statement, rolled, sequence, when

WARP = 32
ALL_LANES = tirx.const(2**WARP - 1, "uint32")
BARRIER = tirx.Evaluate(tirx.call_extern("int32", "__syncthreads"))
_FENCE = tirx.Evaluate(tirx.call_extern("int32", "__threadfence"))
BREAK = tirx.Evaluate(tirx.break_loop())


class ThreadBlock:
    """One of a grid's `blocks`, as its thread number `thread` sees it. All three are int64."""

    def __init__(self, nest: Nest, threads: int) -> None:
        self.nest, self.threads = nest, threads
        self.thread, self.number, self.blocks = (
            tirx.Var(name, "int64") for name in ("thread", "block", "blocks")
        )
        self.workspace = tirx.Var("workspace", pointer_type("uint8"))
        self.declarations: list[Statement] = []
        self.parameters: list[Expr] = []
        self._zeroed = 0
        # Shared memory by name, dtype and size: a kernel's shapes of tile use the same.
        self.shared = functools.cache(functools.partial(nest.allocate, scope="shared"))

    def number_given(self, name: str) -> Expr:
        """Add a parameter after those of the definition, and return it."""
        self.parameters.append(tirx.Var(name, "int64"))
        return self.parameters[-1]

    def turns(self, count: Expr, take: Callable[[Expr], Statement]) -> Statement:
        """Return a grid-stride loop over `count` tasks, so that any grid does them all."""
        return self.strided("task", self.number, count, self.blocks, take)

    def among_threads(self, count: Expr, take: Callable[[Expr], Statement]) -> Statement:
        """Return a loop over `count` tasks, each of which is one thread's."""
        first = self.number * self.threads + self.thread
        return self.strided("task", first, count, self.blocks * self.threads, take)

    def shared_out(self, count: Expr, act: Callable[[Expr], Statement]) -> Statement:
        """Return a loop over `count` items that the block's threads share."""
        return self.strided("item", self.thread, count, self.threads, act)

    @staticmethod
    def strided(
        name: str, start: Expr, end: Expr, step: Expr, body: Callable[[Expr], Statement]
    ) -> Statement:
        """Return a strided loop, which needs no division to find its trip count."""
        return rolled(name, int64(start), int64(end), body, int64(step))

    def zeroed(self, name: str, dtype: str, size: int = 1) -> Buffer:
        """Return global memory that is zero at the launch. The kernel must leave it so."""
        start, self._zeroed = self._zeroed, self._zeroed + _padded(dtype, size)
        assert self._zeroed <= ZEROED
        self.nest.workspace_bytes = max(self.nest.workspace_bytes, ZEROED)
        return self._in_workspace(name, dtype, start)

    def scratch(self, name: str, dtype: str, size: int) -> Buffer:
        """Return global memory for this launch alone."""
        start = max(self.nest.workspace_bytes, ZEROED)
        self.nest.workspace_bytes = start + _padded(dtype, size)
        return self._in_workspace(name, dtype, start)

    def if_last(self, counters: Buffer, index: Expr, count: Expr, then: Statement) -> Statement:
        """Count a task as done, in `zeroed` uint32. The last of `count` sees what all wrote.

        It must read that with `uncached`. Every thread of the block comes here.
        """
        before = self.nest.allocate("before", "int64", 1, "shared")
        counted = atomic("Add", address(counters, index), tirx.const(1, "uint32"))
        cleared = store(counters, tirx.const(0, "uint32"), index)
        is_first = self.thread == 0
        return sequence(
            _FENCE,
            BARRIER,
            when(is_first, sequence(store(before, counted.astype("int64")), _FENCE)),
            BARRIER,
            when(load(before) == count - 1, sequence(when(is_first, cleared), then)),
        )

    def view(self, name: str, dtype: str, at: Expr) -> Buffer:
        """Return a buffer for the whole kernel, which starts at an address."""
        buffer, declared = view(f"{name}_{len(self.declarations)}", dtype, at)
        self.declarations.append(declared)
        return buffer

    def _in_workspace(self, name: str, dtype: str, start: int) -> Buffer:
        return self.view(name, dtype, tirx.handle_add_byte_offset(self.workspace, int64(start)))


def atomic(name: str, pointer: Expr, *values: Expr, dtype: str | None = None) -> Expr:
    """Call `atomicAdd` or its kin, by default on unsigned bits. Returns what the memory held."""
    dtype = dtype or f"uint{values[0].ty.dtype.bits}"
    arguments = tirx.reinterpret(pointer_type(dtype), pointer), *(n.astype(dtype) for n in values)
    return tirx.call_extern(dtype, f"atomic{name}", *arguments)


def atomic_add(buffer: Buffer, index: Expr, value: Expr) -> Statement:
    return tirx.Evaluate(atomic("Add", address(buffer, index), value))


def uncached(buffer: Buffer, index: Expr) -> Expr:
    """Return an element that another block may be writing."""
    return tirx.call_extern(str(buffer.dtype), "__ldcv", address(buffer, index))


def shuffle(name: str, value: Expr, lane: Expr) -> Expr:
    """Return another lane's value, by `__shfl_xor_sync` or its kin. The whole warp takes part."""
    dtype = str(value.ty.dtype)
    wide = dtype if dtypes.itemsize(dtype) >= 4 else "int32"
    return tirx.call_extern(wide, name, ALL_LANES, value.astype(wide), int32(lane)).astype(dtype)


def _padded(dtype: str, size: int) -> int:
    """The bytes of whole cache lines."""
    return -(-size * dtypes.itemsize(dtype) // 128) * 128

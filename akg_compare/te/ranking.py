"""The extern stage that finds the key at a rank, a byte at a time."""

from collections.abc import Sequence

from tvm import te, tirx

from akg_compare import dtypes
from akg_compare.ir.reductions import Form
from akg_compare.te.broadcasting import common_shape, copy, size_of
from akg_compare.te.externs import At, extern, over
from akg_compare.te.routines import Locals
from akg_compare.te.tir.buffers import Buffer, load, local, store
from akg_compare.te.tir.expressions import ZERO, Expr, int64, product
from akg_compare.te.tir.statements import Statement, repeat, sequence, when

_BINS = 256


def ranked(keys: te.Tensor, ranks: te.Tensor, axes: Sequence[int]) -> te.Tensor:
    """Return the keys at these ranks along `axes`. Each size of the two is the other's, or 1."""
    full = common_shape([keys.shape, ranks.shape])
    shape = [1 if axis in axes else size for axis, size in enumerate(full)]
    sizes = [int64(full[axis]).astype("int64") for axis in axes]
    # Threads share the outermost loop, so that is one over the lines if there are any.
    order = sorted(range(len(shape)), key=lambda axis: (str(shape[axis]) == "1", not axis))

    def body(inputs: list[Buffer], out: Buffer) -> Statement:
        def result(counters: At) -> Statement:
            at = dict(sorted(zip(order, counters, strict=True)))
            scope, counts = Locals(), local("counts", "int64", _BINS)
            asked, given = scope.named("given", _element(inputs[1], at | dict.fromkeys(axes, ZERO)))
            measured, length = scope.named("length", product(sizes))
            clamped, wanted = scope.named("wanted", tirx.max(tirx.min(given, length - 1), ZERO))
            copied, rank = scope.named("rank", wanted)
            topmost, shift = scope.named("shift", int64(8 * dtypes.itemsize(str(keys.dtype))))
            started, first = scope.named("first", int64(-_BINS // 2))
            rewound, digit = scope.named("digit", ZERO)

            def count(along: At) -> Statement:
                key = _element(inputs[0], at | dict(zip(axes, along, strict=True)))
                read, high = scope.named("high", key.astype("int64") >> shift)
                counted = store(counts, load(counts, high - first) + 1, high - first)
                is_inside = tirx.all(high >= first, high <= first + (_BINS - 1))
                return sequence(read, when(is_inside, counted))

            passed = store(rank.source, rank - load(counts, digit)), store(digit.source, digit + 1)
            one_byte = sequence(
                store(shift.source, shift - 8),
                repeat("bin", _BINS, lambda each: store(counts, ZERO, each)),
                over(sizes, count),
                rewound,
                tirx.While(
                    tirx.all(digit < _BINS - 1, rank >= load(counts, digit)), sequence(*passed)
                ),
                store(first.source, first + digit),
                when(shift >= 8, store(first.source, first * _BINS)),
            )
            found = tirx.BufferStore(out, first.astype(str(keys.dtype)), [*at.values()])
            steps = asked, measured, clamped, copied, topmost, started
            each_byte = tirx.While(shift >= 8, one_byte)
            return scope.around(tirx.AllocBuffer(counts), *steps, each_byte, found)

        return over([shape[axis] for axis in order], result)

    words = [copy(each, "word") for each in (keys, ranks)]
    return extern("ranked", shape, str(keys.dtype), words, body, Form.RANKED)


def _element(buffer: Buffer, at: dict[int, Expr]) -> Expr:
    sizes = map(str, map(size_of, buffer.shape))
    return tirx.BufferLoad(buffer, [ZERO if n == "1" else at[a] for a, n in enumerate(sizes)])

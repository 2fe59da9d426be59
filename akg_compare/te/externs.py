"""The stages that are `te.extern`: those that look in a table, or whose data says where to write.

Each is written as plain loops. A schedule takes the statements of one element from those, or for
`SCATTERS` the form of the result, and shares the work among threads.
"""

from collections.abc import Callable, Sequence

from tvm import te, tirx

from akg_compare.ir.ops import Detail
from akg_compare.ir.reductions import Form
from akg_compare.ir.shapes.dims import SizeExpr
from akg_compare.te import routines
from akg_compare.te.broadcasting import copy, size_of
from akg_compare.te.routines import Locals, LookupTable
from akg_compare.te.tir.buffers import Buffer, load, local, store
from akg_compare.te.tir.expressions import ZERO, Expr, int64
from akg_compare.te.tir.statements import Statement, repeat, sequence, when

# The attribute that names a result's `Form`, and the one around an element's statements.
SCATTERS, ROUTINE = "akg.scatters", "akg.routine"
# The attribute of a stage whose elements do not depend on each other.
INDEPENDENT = "akg.independent"
# That of a scan whose totals depend on how its elements are grouped.
KEEPS_ORDER = "akg.keeps_order"

At = tuple[Expr, ...]
# Returns what to do if the length that the caller gave is not the one that the data needs.
Refusal = Callable[[], Statement] | None


def lookup(
    name: Detail, table: te.Tensor, of: str, x: te.Tensor, dtype: str, *numbers: te.Tensor
) -> te.Tensor:
    """Return a routine's result for each element of `x`. The table's elements are `of` a dtype."""
    routine = name if isinstance(name, str) else "is_listed"

    def body(inputs: list[Buffer], out: Buffer) -> Statement:
        def element(at: At) -> Statement:
            scope, key = Locals(), tirx.BufferLoad(inputs[1], at)
            rest = (tirx.BufferLoad(each, [ZERO] * len(each.shape)) for each in inputs[2:])
            given = rest if isinstance(name, str) else (name, inputs[2])
            steps, result = routines.LOOKUPS[routine](
                scope, LookupTable(inputs[0], of), key, *given
            )
            return _routine(scope, sequence(steps, tirx.BufferStore(out, result, at)))

        return over(x.shape, element)

    return extern(routine, x.shape, dtype, [table, x, *numbers], body)


def set_of(
    members: Sequence[te.Tensor], length: SizeExpr, dtype: str, is_shared: bool
) -> te.Tensor:
    """Return the table of `isin`, from the tensors that `routines.add_to_set` takes."""

    def body(inputs: list[Buffer], out: Buffer) -> Statement:
        def element(at: At) -> Statement:
            scope, member = Locals(is_shared), (tirx.BufferLoad(each, at) for each in inputs)
            return _routine(scope, routines.add_to_set(scope, LookupTable(out, dtype), *member))

        return sequence(cleared(out), over(members[0].shape, element))

    return extern("set", [length], dtype, members, body, Form.SET)


def ordered(
    name: str,
    words: Sequence[te.Tensor],
    length: SizeExpr,
    dtype: str,
    *base: te.Tensor,
    axis: int | None = None,
) -> te.Tensor:
    """Return a flat array, which may start as a `base`, after `routines.update` of each element.

    A scan may name its `axis`, and its lines can then be shared among threads.
    """
    copies = [copy(each, "word") for each in words]

    def body(inputs: list[Buffer], out: Buffer) -> Statement:
        def element(at: At) -> Statement:
            given = (tirx.BufferLoad(each, at) for each in inputs[: len(words)])
            return _routine(Locals(), routines.update(name, LookupTable(out, dtype), *given))

        def line(at: At) -> Statement:
            steps = over([shape[axis]], lambda step: element((*at[:axis], *step, *at[axis:])))
            return _routine(Locals(), steps)

        if axis is not None:
            return over([*shape[:axis], *shape[axis + 1 :]], line)
        start = base and over(out.shape, lambda at: store(out, load(inputs[-1], *at), *at))
        return sequence(start or None, over(shape, element))

    shape, form = words[0].shape, Form.ORDERED if axis is None else None
    return extern("ordered", [length], str(words[0].dtype), [*copies, *base], body, form)


def bins(
    index: te.Tensor,
    length: SizeExpr,
    *needed: te.Tensor,
    refuse: Refusal = None,
    counted: Sequence[te.Tensor] = (),
) -> te.Tensor:
    """Return how often each index from 0 to `length` comes. Others are left out.

    What was `counted` on a guess of the length is copied instead, if it is long enough.
    """

    def body(inputs: list[Buffer], out: Buffer) -> Statement:
        def element(at: At) -> Statement:
            own = tirx.BufferLoad(inputs[0], at).astype("int64")
            return when(tirx.all(own >= 0, own < length), store(out, load(out, own) + 1, own))

        check = refuse and when(tirx.BufferLoad(inputs[1], []) > length, refuse())
        counting = sequence(check, cleared(out), over(index.shape, element))
        if not counted:
            return counting
        copied = over(out.shape, lambda at: store(out, load(inputs[-1], *at), *at))
        return when(length <= inputs[-1].shape[0], copied, counting)

    return extern("bincount", [length], "int64", [index, *needed, *counted], body, Form.BINS)


def ranks(counts: te.Tensor) -> te.Tensor:
    """Return the total of some counts, and after it their running totals."""

    def body(inputs: list[Buffer], out: Buffer) -> Statement:
        def element(at: At) -> Statement:
            added = store(out, load(out) + tirx.BufferLoad(inputs[0], at))
            return sequence(added, store(out, load(out), at[0] + 1))

        return sequence(cleared(out), over(counts.shape, element))

    return extern("ranks", [counts.shape[0] + 2], "int64", [counts], body, Form.RANKS)


def selection(
    inputs: Sequence[te.Tensor],
    leading: int,
    is_kept: Callable[[list[Buffer], At], Expr],
    refuse: Refusal = None,
) -> te.Tensor:
    """Return the rows of the first input that are kept. Its first size is a new variable."""
    values, length = inputs[0], te.var("selected", "int64")

    def body(buffers: list[Buffer], out: Buffer) -> Statement:
        kept = local("kept", "int64")

        def row(at: At) -> Statement:
            def copy(rest: At) -> Statement:
                value = tirx.BufferLoad(buffers[0], [*at, *rest])
                return tirx.BufferStore(out, value, [load(kept), *rest])

            copied = when(load(kept) < length, over(values.shape[leading:], copy))
            return when(is_kept(buffers, at), sequence(copied, store(kept, load(kept) + 1)))

        rows = over(values.shape[:leading], row)
        check = refuse and when(load(kept) != length, refuse())
        return sequence(tirx.AllocBuffer(kept), store(kept, ZERO), rows, check)

    shape = [length, *values.shape[leading:]]
    return extern("filter", shape, str(values.dtype), inputs, body, Form.SELECTION)


def extern(
    name: str,
    shape: Sequence[SizeExpr],
    dtype: str,
    inputs: Sequence[te.Tensor],
    body: Callable[[list[Buffer], Buffer], Statement],
    form: Form | None = None,
    *marks: str,
) -> te.Tensor:
    shape = [int64(size_of(size)) for size in shape]
    return te.extern(
        [shape],
        list(inputs),
        lambda given, outs: body(given, outs[0]),
        name,
        in_buffers=[tirx.decl_buffer(n.shape, n.dtype, n.op.name, layout=None) for n in inputs],
        out_buffers=[tirx.decl_buffer(shape, dtype, name, layout=None)],
        attrs={SCATTERS: form.name, **dict.fromkeys(marks, 1)} if form else {INDEPENDENT: 1},
    )


def over(shape: Sequence[SizeExpr], element: Callable[[At], Statement], at: At = ()) -> Statement:
    if len(at) == len(shape):
        return element(at)
    size = int64(size_of(shape[len(at)])).astype("int64")
    return repeat(f"i{len(at)}", size, lambda index: over(shape, element, (*at, index)))


def _routine(scope: Locals, steps: Statement) -> Statement:
    return scope.around(tirx.AttrStmt(0, ROUTINE, 1, steps))


def cleared(out: Buffer) -> Statement:
    return over(out.shape, lambda at: store(out, tirx.const(0, str(out.dtype)), *at))

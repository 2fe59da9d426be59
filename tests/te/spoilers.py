"""Faults to plant in the TE stages. They run in the compiler's process."""

import contextlib
import pkgutil
from unittest import mock

import tvm_ffi
from tvm import te, tirx

from akg_compare.compiler import pipeline
from akg_compare.compiler.lowering.cuda import counting
from akg_compare.errors import TargetError
from akg_compare.ir.ops import Op
from akg_compare.ir.reductions import Form
from akg_compare.runtime.targets import Target
from akg_compare.schedules.choices import Choices
from akg_compare.te import broadcasting, elements, externs, parallel, reductions, routines
from akg_compare.te.rules import applied

follow, one_or_zero = broadcasting._follow, elements.one_or_zero


def _second_element(index, size, full):
    return tirx.const(1, "int64") if broadcasting._same(size, 1) else follow(index, size, full)


def _doubled(rule, *operands):
    """Spoils the stage that finishes a sum, which alone takes one word."""
    return (
        applied(lambda word: rule(word + word), *operands)
        if len(operands) == 1
        else applied(rule, *operands)
    )


def _emptied(form, extern=te.extern):
    def emptied(shape, inputs, body, *rest, attrs, **options):
        if attrs.get(externs.SCATTERS) == form.name:
            return extern(shape, inputs, lambda *_: tirx.Evaluate(0), *rest, attrs=attrs, **options)
        return extern(shape, inputs, body, *rest, attrs=attrs, **options)

    return emptied


_TO_THE_RIGHT = {f"{n}_left": routines.LOOKUPS[f"{n}_right"] for n in ("search", "bisect")}
SPOILERS = {
    **{f"empty {form.name}": (te, "extern", _emptied(form)) for form in Form if form.is_scatter},
    "broadcast index": (broadcasting, "_follow", _second_element),
    "select": (elements, "one_or_zero", lambda op, dtype, a, b: one_or_zero(op, dtype, b, a)),
    "reducer": (reductions, "_combine", lambda name, operand, a, b: tirx.BitwiseXor(a, b)),
    "argmax": (reductions, "_first", tirx.Max),
    "fold": (reductions, "applied", _doubled),
    "lookup": (routines, "LOOKUPS", _TO_THE_RIGHT),
    "mark": (parallel, "_bit", lambda value: 1 - value.astype("int64")),
    "count": (parallel, "_counted", lambda count, dtype: (count * 2).astype(dtype)),
    "merge": (parallel, "_BARE", parallel._BARE | {Op.ADD: tirx.BitwiseXor}),
    # No fault: it takes the way of AVX-512 on any CPU.
    "wide": (Target, "vector_bytes", 64),
    # No fault: a GPU's threads flush their counts after each tile, as they do after 2**31 elements.
    "early flush": (counting, "_MOST_UNFLUSHED", 1),
    "bit order": (reductions, "_weighted", lambda value, bit: value << (7 - bit)),
}


def answer(spoiler, function, *arguments):
    with mock.patch.object(*SPOILERS[spoiler]):
        return pkgutil.resolve_name(function)(*arguments)


def ignored_stores(form, signatures, target, extern=te.extern):
    """Flip a bit in each store of a form's stages in turn. Returns all, and those of no effect."""
    stores, ignored = [], []

    def lowered(signature, spoilt):
        def flipped(store):
            stores.append(store.buffer.name)
            if len(stores) - 1 != spoilt:
                return store
            dtype = str(store.value.ty.dtype)
            value = tirx.Not(store.value) if dtype == "bool" else store.value ^ tirx.const(1, dtype)
            return tirx.BufferStore(store.buffer, value, store.indices)

        def planted(shape, inputs, body, *rest, attrs, **options):
            def changed(*buffers):
                return tvm_ffi.structural_map(body(*buffers), (tirx.BufferStore, flipped))

            is_spoilt = attrs.get(externs.SCATTERS) == form.name
            text = changed if is_spoilt else body
            return extern(shape, inputs, text, *rest, attrs=attrs, **options)

        stores.clear()
        with mock.patch.object(te, "extern", planted):
            return pipeline.run(signature, pipeline.Options(target, Choices({}, target)), "loops")

    found = []
    for signature in signatures:
        plain = lowered(signature, None).func
        found += stores
        for number, name in enumerate([*stores]):
            with contextlib.suppress(TargetError):
                if tvm_ffi.structural_equal(lowered(signature, number).func, plain, True):
                    ignored.append(name)
        assert tvm_ffi.structural_equal(lowered(signature, None).func, plain, True)
    return found, ignored

"""What each primitive means for one element, in TIR, with every workaround and its reason.

These expressions are also handed to users, whose own pipeline simplifies them. So they must be
right under TVM's simplifier, which takes floats for reals and integers for unbounded, and under
its LLVM back end, which marks all 32- and 64-bit arithmetic as unable to wrap, unsigned included.

A user may also inline them into each other. TVM's time then multiplies with each repeat of an
operand, each cast to int32 or int64, and most of all each operand in a Select's condition. So
the rules avoid all three where they can.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from functools import partial

from tvm import ir, tirx

from akg_compare import dtypes
from akg_compare.ir.conversions import NARROW_FLOATS
from akg_compare.ir.ops import Op
from akg_compare.te.tir.expressions import Expr, is_call

_is_for_cuda = contextvars.ContextVar("is_for_cuda", default=False)
_is_for_cpu = contextvars.ContextVar("is_for_cpu", default=False)

_RELATIONS = {
    Op.LESS: tirx.LT,
    Op.LESS_EQUAL: tirx.LE,
    Op.GREATER: tirx.GT,
    Op.GREATER_EQUAL: tirx.GE,
    Op.EQUAL: tirx.EQ,
    Op.NOT_EQUAL: tirx.EQ,
}
# The TIR node of each operation, for where the simplifier and overflow can do no harm.
BARE = {Op.ADD: tirx.Add, Op.SUBTRACT: tirx.Sub, Op.MULTIPLY: tirx.Mul}
BARE |= {Op.MAXIMUM: tirx.Max, Op.MINIMUM: tirx.Min}
BARE |= {Op.AND: tirx.BitwiseAnd, Op.OR: tirx.BitwiseOr, Op.XOR: tirx.BitwiseXor}
# Mantissa bits, exponent bias, the largest finite code, and the code of an overflow.
_FLOAT8 = {"float8_e4m3fn": (3, 7, 0x7E, 0x7F), "float8_e5m2": (2, 15, 0x7B, 0x7C)}


def carrier(dtype: str) -> str:
    """Return the TIR dtype that holds ours: bits for narrow floats, which TVM mishandles."""
    return _unsigned(dtype) if dtype in NARROW_FLOATS else dtype


def literal(value: float, dtype: str) -> Expr:
    """Return a constant. A float is given by its bits, which no code generator can round."""
    if dtype in ("float32", "float64"):
        bits = dtypes.bits_of(value, dtype) % 256 ** dtypes.itemsize(dtype)
        return reinterpret(dtype, tirx.const(bits, _unsigned(dtype)))
    return tirx.const(bool(value) if dtype == "bool" else value, dtype)


def one_or_zero(op: Op, dtype: str, left: Expr, right: Expr) -> Expr:
    """Return a comparison as a Select of 1 and 0."""
    one, zero = tirx.const(1, "int8"), tirx.const(0, "int8")
    is_true = _RELATIONS[op](*_hide_pair(dtype, left, right))
    # TVM turns both `a != b` and `not a == b` into a test that is false on NaN.
    return tirx.Select(is_true, *((zero, one) if op is Op.NOT_EQUAL else (one, zero)))


def evaluate(op: Op, source: str, result: str, *operands: Expr) -> Expr:
    """Return a primitive of some operands. `source` is the first one's dtype."""
    if op in _RELATIONS:
        return holds(op, source, *operands)
    if op is Op.CAST:
        return _cast(source, result, *operands)
    if op is Op.BITCAST:
        return reinterpret(carrier(result), *operands)
    if op is Op.SELECT:
        return tirx.Select(*operands)
    family = "bool" if source == "bool" else "float" if source in dtypes.FLOATS else "integer"
    own = _ON_CUDA.get(source, {}) if _is_for_cuda.get() else {}
    return own.get(op, _RULES[family][op])(source, *operands)


@contextlib.contextmanager
def for_target(kind: str) -> Iterator[None]:
    """Use a target's own instructions, for stages that only our pipeline will build."""
    before = _is_for_cuda.set(kind == "cuda"), _is_for_cpu.set(kind == "cpu")
    try:
        yield
    finally:
        _is_for_cuda.reset(before[0])
        _is_for_cpu.reset(before[1])


def reinterpret(dtype: str, value: Expr) -> Expr:
    """Return the same bits as another TIR dtype."""
    if str(value.ty.dtype) == dtype:
        return value
    if str(value.ty.dtype) in dtypes.INTEGERS and not _is_plain(value):
        # The LLVM back end takes the reinterpretation of a plain zero for a null pointer.
        value = tirx.BitwiseNot(tirx.BitwiseNot(value))
    return tirx.reinterpret(dtype, value)


def with_folded_bits(call: Expr) -> Expr:
    """Work out the bits of a constant float: TVM's CUDA C would take the literal's address."""
    if not (is_call(call, "tirx.reinterpret") and isinstance(call.args[0], tirx.FloatImm)):
        return call
    dtype = str(call.args[0].ty.dtype)
    bits = dtypes.bits_of(call.args[0].value, dtype) % 256 ** dtypes.itemsize(dtype)
    return reinterpret(str(call.ty.dtype), tirx.const(bits, _unsigned(dtype)))


def _hide(dtype: str, value: Expr) -> Expr:
    """Return `value` in a form that the simplifier cannot see into, and that costs nothing."""
    if dtype in dtypes.FLOATS:
        return reinterpret(dtype, _bits(dtype, value))
    if dtype == "int32" and isinstance(value, tirx.IntImm) and value.value == -(2**31):
        # In CUDA C this literal is a long, and `max` of that and an int is ambiguous.
        value = tirx.Cast(dtype, tirx.const(value.value, "int64"))
    return value if dtype == "bool" or _is_plain(value) else tirx.BitwiseNot(tirx.BitwiseNot(value))


def _is_plain(value: Expr) -> bool:
    """No simplifier sees our CUDA kernels, and NVRTC does not always cancel the hiding."""
    return _is_for_cuda.get() and value.ty.dtype.bits >= 32 and not isinstance(value, tirx.IntImm)


def _hide_pair(dtype: str, left: Expr, right: Expr) -> tuple[Expr, Expr]:
    """Hide two operands in different ways, or `x - x` and `x == x` would still be folded."""
    if dtype in dtypes.FLOATS:
        signed = tirx.reinterpret(_unsigned(dtype)[1:], right)
        return _hide(dtype, left), reinterpret(dtype, signed)
    return _hide(dtype, left), _hide(dtype, _hide(dtype, right))


def _unsigned(dtype: str) -> str:
    return f"uint{8 * dtypes.itemsize(dtype)}"


def _bits(dtype: str, value: Expr) -> Expr:
    return tirx.reinterpret(_unsigned(dtype), value)


def _sign_bit(dtype: str) -> Expr:
    return tirx.const(1 << (8 * dtypes.itemsize(dtype) - 1), _unsigned(dtype))


def _other_bits(dtype: str) -> Expr:
    return tirx.const((1 << (8 * dtypes.itemsize(dtype) - 1)) - 1, _unsigned(dtype))


def holds(op: Op, dtype: str, left: Expr, right: Expr) -> Expr:
    """Return a comparison that the simplifier cannot combine with another or negate."""
    return tirx.Cast("bool", one_or_zero(op, dtype, left, right))


def _u32(value: int) -> Expr:
    return tirx.const(value, "uint32")


def _cast(source: str, result: str, value: Expr) -> Expr:
    if source in NARROW_FLOATS:
        return _widen(source, value)
    if result in NARROW_FLOATS:
        return _narrow(result, _hide("float32", value))
    if source == "bool":
        return tirx.Select(value, literal(1, result), literal(0, result))
    return tirx.Cast(result, _hide(source, value))


def _widen(dtype: str, bits: Expr) -> Expr:
    if dtype == "bfloat16":
        return reinterpret("float32", tirx.Cast("uint32", bits) << _u32(16))
    if dtype == "float16":
        return tirx.Cast("float32", reinterpret("float16", bits))
    wide, shift = tirx.Cast("uint16", bits), tirx.const(8, "uint16")
    if dtype == "float8_e5m2":
        return _widen("float16", wide << shift)
    # Placed in a float16, the fields of e4m3 give 1/256 of its value, subnormals included.
    size = wide & tirx.const(0x7F, "uint16")
    half = ((wide ^ size) << shift) | (size << tirx.const(7, "uint16"))
    is_nan = holds(Op.EQUAL, "uint16", size, tirx.const(0x7F, "uint16"))
    half = tirx.Select(is_nan, tirx.const(0x7E00, "uint16"), half)
    return _widen("float16", half) * literal(256, "float32")


def _narrow(dtype: str, value: Expr) -> Expr:
    """Round a float32 to the nearest narrow float, ties to even."""
    if dtype == "float16":
        return _bits(dtype, tirx.Cast("float16", value))
    bits, width = _bits("float32", value), 8 * dtypes.itemsize(dtype)
    size = bits & _other_bits("float32")
    sign = (bits & _sign_bit("float32")) >> _u32(32 - width)
    if dtype == "bfloat16":
        quiet_bit = tirx.Cast("uint32", size > _u32(0x7F800000)) << _u32(6)
        code = _round_off(tirx.Min(size, _u32(0x7FC00000)), 16) | quiet_bit
    else:
        mantissa, bias, largest, overflow = _FLOAT8[dtype]
        lowest_normal = _u32((128 - bias) << 23)
        rebased = tirx.Max(size, lowest_normal) - _u32((127 - bias) << 23)
        # Adding a number whose last place is the smallest subnormal does the rounding.
        anchor = literal(2.0 ** (24 - bias - mantissa), "float32")
        subnormal = _bits("float32", reinterpret("float32", size) + anchor) & _u32(0xFF)
        code = tirx.Select(size < lowest_normal, subnormal, _round_off(rebased, 23 - mantissa))
        code = tirx.Select(code > _u32(largest), _u32(overflow), code)
        code = tirx.Select(tirx.isnan(value), _u32(0x7F), code)
    return tirx.Cast(_unsigned(dtype), sign | code)


def _round_off(size: Expr, dropped: int) -> Expr:
    is_odd = (size >> _u32(dropped)) & _u32(1)
    return (size + _u32((1 << (dropped - 1)) - 1) + is_odd) >> _u32(dropped)


def _round_to_odd(dtype: str, value: Expr) -> Expr:
    """Truncate a float64 to float32 and set the last bit if any was lost."""
    near = tirx.Cast("float32", _hide(dtype, value))
    size, near_size = _absolute(dtype, value), _absolute(dtype, tirx.Cast(dtype, near))
    went_up = holds(Op.GREATER, dtype, near_size, size)
    went_down = holds(Op.LESS, dtype, near_size, size)
    truncated = _bits("float32", near) - tirx.Cast("uint32", went_up)
    return reinterpret("float32", truncated | tirx.Cast("uint32", tirx.Or(went_up, went_down)))


def _absolute(dtype: str, value: Expr) -> Expr:
    return reinterpret(dtype, _bits(dtype, value) & _other_bits(dtype))


def _rounded(dtype: str, product: Expr) -> Expr:
    """Keep LLVM from fusing a product into the sum that uses it.

    The minimum changes one bit pattern alone, a NaN, into another NaN.
    """
    signed = _unsigned(dtype)[1:]
    almost_highest = tirx.const(dtypes.integer_range(signed)[1] - 1, signed)
    return reinterpret(dtype, tirx.Min(tirx.reinterpret(signed, product), almost_highest))


def _divide_floats(dtype: str, left: Expr, right: Expr) -> Expr:
    quotient = tirx.Div(*_hide_pair(dtype, left, right))
    # LLVM turns division by a constant power of two into a product.
    is_load = isinstance(right, ir.Call) and right.op.name == "te.tensor_load"
    return quotient if is_load else _rounded(dtype, quotient)


def _extreme_float(op: Op, dtype: str, left: Expr, right: Expr) -> Expr:
    # TVM's max drops a NaN on the left, and takes the two zeros for one.
    pair, one = _hide_pair(dtype, left, right), _bits(dtype, left)
    # One instruction on x86. It gives the right operand unless the left one wins outright.
    best = _bits(dtype, tirx.Select(_RELATIONS[op](*pair), *pair))
    # Equal operands differ at most in the sign of zero.
    tie = tirx.Cast(_unsigned(dtype), tirx.EQ(*pair)) * all_ones(_unsigned(dtype))
    best = best & (one | ~tie) if op is Op.GREATER else best | (one & tie)
    return reinterpret(dtype, tirx.Select(tirx.isnan(pair[0]), one, best))


def _from_libm(name: str, dtype: str, *operands: Expr) -> Expr:
    """TVM has no exact `fmod` or `fma` of its own, but every target has C's."""
    return tirx.call_pure_extern(dtype, f"{name}f" if dtype == "float32" else name, *operands)


def _wrapping(op: Op, dtype: str, left: Expr, right: Expr) -> Expr:
    unsigned = _unsigned(dtype)
    left, right = _hide_pair(unsigned, *(reinterpret(unsigned, each) for each in (left, right)))
    if _is_for_cuda.get() and dtypes.itemsize(dtype) >= 4:
        # In CUDA C unsigned integers wrap, unless they are promoted to int.
        return reinterpret(dtype, BARE[op](left, right))
    if unsigned == "uint64":
        return reinterpret(dtype, _WRAPPING_64[op](left, right))
    # In twice the width nothing overflows, and LLVM narrows the operation again.
    wide = "uint64" if unsigned == "uint32" else "uint32"
    left, right = tirx.Cast(wide, left), tirx.Cast(wide, right)
    if op is Op.SUBTRACT:
        left = left | tirx.const(1 << 8 * dtypes.itemsize(dtype), wide)
    return reinterpret(dtype, tirx.Cast(unsigned, _hide(wide, BARE[op](left, right))))


def _add_64(left: Expr, right: Expr) -> Expr:
    top, rest = _sign_bit("uint64"), _other_bits("uint64")
    return ((left & rest) + (right & rest)) ^ ((left ^ right) & top)


def _subtract_64(left: Expr, right: Expr) -> Expr:
    top, rest = _sign_bit("uint64"), _other_bits("uint64")
    return ((left | top) - (right & rest)) ^ ((left ^ right ^ top) & top)


def _multiply_64(left: Expr, right: Expr) -> Expr:
    low, shift = tirx.const(2**32 - 1, "uint64"), tirx.const(32, "uint64")
    base = (left & low) * (right & low)
    crossed = ((left >> shift) * (right & low) & low) + ((left & low) * (right >> shift) & low)
    return (((base >> shift) + crossed) << shift) | (base & low)


_WRAPPING_64 = {Op.ADD: _add_64, Op.SUBTRACT: _subtract_64, Op.MULTIPLY: _multiply_64}


def _divide_integers(dtype: str, left: Expr, right: Expr) -> Expr:
    """Truncate. The caller has ruled out a zero divisor and the lowest value over -1."""
    left, right = _hide_pair(dtype, left, right)
    if dtypes.itemsize(dtype) == 8:
        return tirx.Div(left, right)
    # No CPU divides vectors of integers, and a float of twice the width truncates to the same.
    real = "float64" if dtypes.itemsize(dtype) == 4 else "float32"
    pair = _hide_pair(real, tirx.Cast(real, left), tirx.Cast(real, right))
    return tirx.Cast(dtype, tirx.Div(*pair))


def _shift(node: Callable[..., Expr], dtype: str, value: Expr, count: Expr) -> Expr:
    """The caller has put the count below the width."""
    # CUDA C shifts a narrow integer as an int, and a negative one not at all to the left.
    own = _unsigned(dtype) if node is tirx.shift_left else dtype
    promoted = dtypes.promote(own, "int32" if own in dtypes.SIGNED else "uint32")
    wide = own if _is_for_cpu.get() else promoted
    pair = (tirx.Cast(wide, _hide(own, reinterpret(own, each))) for each in (value, count))
    return reinterpret(dtype, tirx.Cast(own, _hide(wide, node(*_hide_pair(wide, *pair)))))


def _copysign(dtype: str, size: Expr, sign: Expr) -> Expr:
    magnitude = _bits(dtype, size) & _other_bits(dtype)
    return reinterpret(dtype, magnitude | (_bits(dtype, sign) & _sign_bit(dtype)))


def _plain(node: Callable[..., Expr]) -> Callable[..., Expr]:
    def rule(dtype: str, *operands: Expr) -> Expr:
        if len(operands) == 1:
            return node(_hide(dtype, *operands))
        return node(*_hide_pair(dtype, *operands))

    return rule


def all_ones(dtype: str) -> Expr:
    return tirx.const(-1 if dtype in dtypes.SIGNED else dtypes.integer_range(dtype)[1], dtype)


_IN_LIBM = (Op.FMOD, Op.POW, Op.HYPOT, Op.DIV_FULL, Op.SQRT_APPROX, Op.RCP_APPROX, Op.FABS)
_RULES: dict[str, dict[Op, Callable[..., Expr]]] = {
    "bool": {
        Op.AND: _plain(tirx.And),
        Op.OR: _plain(tirx.Or),
        Op.XOR: _plain(lambda left, right: tirx.Cast("int8", left) != tirx.Cast("int8", right)),
        Op.NOT: _plain(tirx.Not),
    },
    "integer": {
        **{op: _plain(node) for op, node in BARE.items()},
        **{op: partial(_wrapping, op) for op in _WRAPPING_64},
        Op.DIVIDE: _divide_integers,
        Op.NEGATIVE: lambda dtype, value: _wrapping(Op.SUBTRACT, dtype, literal(0, dtype), value),
        Op.SHIFT_LEFT: partial(_shift, tirx.shift_left),
        Op.SHIFT_RIGHT: partial(_shift, tirx.shift_right),
        Op.POPCOUNT: _plain(tirx.popcount),
        # In CUDA C, `~` of a narrow unsigned integer is a negative int.
        Op.NOT: lambda dtype, value: tirx.BitwiseXor(_hide(dtype, value), all_ones(dtype)),
    },
    "float": {
        Op.ADD: _plain(tirx.Add),
        Op.SUBTRACT: _plain(tirx.Sub),
        Op.MULTIPLY: lambda dtype, *pair: _rounded(dtype, tirx.Mul(*_hide_pair(dtype, *pair))),
        Op.PRODUCT: _plain(tirx.Mul),
        Op.DIVIDE: _divide_floats,
        Op.NEGATIVE: lambda dtype, each: reinterpret(dtype, _bits(dtype, each) ^ _sign_bit(dtype)),
        Op.ABS: _absolute,
        Op.COPYSIGN: _copysign,
        Op.MAXIMUM: partial(_extreme_float, Op.GREATER),
        Op.MINIMUM: partial(_extreme_float, Op.LESS),
        Op.ISNAN: _plain(tirx.isnan),
        Op.FLOOR: _plain(tirx.floor),
        Op.CEIL: _plain(tirx.ceil),
        Op.RINT: _plain(tirx.nearbyint),
        Op.TRUNC: _plain(tirx.trunc),
        Op.SQRT: _plain(tirx.sqrt),
        **{op: partial(_from_libm, op.value) for op in _IN_LIBM},
        # With a constant zero to add, LLVM makes this a plain product.
        Op.FMA: lambda dtype, *three: _rounded(dtype, _from_libm("fma", dtype, *three)),
        Op.ROUND_TO_ODD: _round_to_odd,
    },
}

# Our flags for CUDA forbid contraction, so nothing needs `_rounded`.
_UNFUSED = {Op.MULTIPLY: _plain(tirx.Mul), Op.DIVIDE: _plain(tirx.Div)}
_UNFUSED[Op.FMA] = partial(_from_libm, "fma")
_KEEP_NAN = {Op.MAXIMUM: partial(_from_libm, "max_nan"), Op.MINIMUM: partial(_from_libm, "min_nan")}
_ON_CUDA = {"float32": _UNFUSED | _KEEP_NAN, "float64": _UNFUSED}

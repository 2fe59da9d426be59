"""Moves the lanes of a vector whose bits are set to its front, in a register, and stores it whole.

Compressing straight to memory is slow on some processors, and AVX2 has only permutations.
"""

from tvm import ir, tirx

from akg_compare.te.tir.expressions import Expr
from akg_compare.te.tir.statements import Statement

_FUNCTION = """
define void @compress{bits}(ptr %to, ptr %from, i64 %mask) {{
  %loaded = load <{lanes} x i{bits}>, ptr %from, align 1
  %values = {widen} <{lanes} x i{bits}> %loaded to {wide}
  {moved}
  %stored = {narrow} {wide} %moved to <{lanes} x i{bits}>
  store <{lanes} x i{bits}> %stored, ptr %to, align 1
  ret void
}}
"""
# TVM would mark the subtraction as one that never wraps.
_WITHOUT_LOWEST = """define i64 @without_lowest(i64 %bits) {
  %less = sub i64 %bits, 1
  %rest = and i64 %bits, %less
  ret i64 %rest
}"""
_BY_INSTRUCTION = """%low = trunc i64 %mask to i{lanes}
  %kept = bitcast i{lanes} %low to <{lanes} x i1>
  %moved = call {wide} @llvm.experimental.vector.compress.v{lanes}i{width}(
    {wide} %values, <{lanes} x i1> %kept, {wide} zeroinitializer)"""
_BY_TABLE = """%row = and i64 %mask, {last}
  %at = getelementptr i64, ptr @orders{width}, i64 %row
  %bytes = load <8 x i8>, ptr %at, align 8
  %order = zext <8 x i8> %bytes to <8 x i32>
  %words = bitcast {wide} %values to <8 x i32>
  %permuted = call <8 x i32> @llvm.x86.avx2.permd(<8 x i32> %words, <8 x i32> %order)
  %moved = bitcast <8 x i32> %permuted to {wide}"""


def lanes_of(vector_bytes: int, bits: int) -> int:
    """Return how many elements one call takes. Narrow ones are widened to 32 bits."""
    return 8 * vector_bytes // max(bits, 32)


def compressed(bits: int, to: Expr, source: Expr, mask: Expr) -> Statement:
    return tirx.Evaluate(tirx.call_extern("void", f"compress{bits}", to, source, mask))


def provided_to(body: Statement, vector_bytes: int, sizes: set[int]) -> Statement:
    """Return `body` with the functions for elements of these bits defined, to be inlined."""
    widths = sorted({max(bits, 32) for bits in sizes})
    texts = [_WITHOUT_LOWEST, *(_orders(width) for width in widths if vector_bytes < 64)]
    for bits in sorted(sizes):
        width, lanes = max(bits, 32), lanes_of(vector_bytes, bits)
        casts = ("zext", "trunc") if bits < width else ("bitcast", "bitcast")
        names = {"bits": bits, "width": width, "lanes": lanes, "wide": f"<{lanes} x i{width}>"}
        way = (_BY_TABLE if vector_bytes < 64 else _BY_INSTRUCTION).format(
            last=2**lanes - 1, **names
        )
        texts.append(_FUNCTION.format(moved=way, widen=casts[0], narrow=casts[1], **names))
    return tirx.AttrStmt(0, "pragma_import_llvm", ir.StringImm("\n".join(texts)), body)


def _orders(width: int) -> str:
    """Return, for each mask, the eight 32-bit words to take: one in each byte of a number."""
    step, rows = width // 32, []
    for mask in range(2 ** (8 // step)):
        words = bytes(word for word in range(8) if mask >> word // step & 1)
        rows.append(f"i64 {int.from_bytes(words, 'little')}")
    return f"@orders{width} = private constant [{len(rows)} x i64] [{', '.join(rows)}]"

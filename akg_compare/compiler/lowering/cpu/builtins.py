"""Functions in LLVM IR for what TIR lacks on the CPU: atomics, streaming stores and compression."""

from tvm import ir, tirx

from akg_compare.te.tir.buffers import Buffer, address
from akg_compare.te.tir.expressions import Expr
from akg_compare.te.tir.statements import Statement

# A processor joins streamed pieces into cache lines, and NumPy's arrays are aligned to no more.
STREAMED_BYTES = 16

# Each returns what the integer held before.
_ATOMICS = {
    "add": "(ptr %at, {0} %a) {{ %old = atomicrmw add ptr %at, {0} %a monotonic",
    "arrive": "(ptr %at, {0} %a) {{ %old = atomicrmw add ptr %at, {0} %a acq_rel",
    "max": "(ptr %at, {0} %a) {{ %old = atomicrmw max ptr %at, {0} %a monotonic",
    "or": "(ptr %at, {0} %a) {{ %old = atomicrmw or ptr %at, {0} %a monotonic",
    "swap": "(ptr %at, {0} %a) {{ %old = atomicrmw xchg ptr %at, {0} %a acq_rel",
    "read": "(ptr %at) {{ %old = load atomic {0}, ptr %at acquire, align {1}",
    "compare_and_swap": "(ptr %at, {0} %a, {0} %b) {{"
    " %pair = cmpxchg ptr %at, {0} %a, {0} %b monotonic monotonic"
    " %old = extractvalue {{{0}, i1}} %pair, 0",
}
_FUNCTIONS = {
    "stream": """(ptr %to, ptr %from) {
      %piece = load <2 x i64>, ptr %from, align 16
      store <2 x i64> %piece, ptr %to, align 16, !nontemporal !{i32 1}
      ret void }""",
    "end_streams": "() { fence seq_cst ret void }",
    # TVM would mark the subtraction as one that never wraps.
    "without_lowest": """(i64 %bits) {
      %less = sub i64 %bits, 1
      %rest = and i64 %bits, %less
      ret i64 %rest }""",
}
_SIGNS = """(ptr %from) {{
  %values = load <{1} x i{0}>, ptr %from, align 1
  %signs = icmp slt <{1} x i{0}> %values, zeroinitializer
  %bits = bitcast <{1} x i1> %signs to i{1}
  %wide = zext i{1} %bits to i128
  %mask = trunc i128 %wide to i64
  ret i64 %mask }}"""
# Moves the lanes whose bits are set to the front of a register, and stores that whole. Compressing
# straight to memory is slow on some processors, and AVX2 has only permutations.
_COMPRESS = """(ptr %to, ptr %from, i64 %mask) {{
  %loaded = load <{lanes} x i{bits}>, ptr %from, align 1
  %values = {widen} <{lanes} x i{bits}> %loaded to {wide}
  {moved}
  %stored = {narrow} {wide} %moved to <{lanes} x i{bits}>
  store <{lanes} x i{bits}> %stored, ptr %to, align 1
  ret void }}"""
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


def call(name: str, *arguments: Expr) -> Statement:
    return tirx.Evaluate(tirx.call_extern("void", name, *arguments))


def atomic(name: str, pointer: Expr, *values: Expr) -> Expr:
    """Apply an atomic operation to an integer, and return what that held."""
    dtype = values[0].ty.dtype
    return tirx.call_extern(str(dtype), f"atomic_{name}.{dtype.bits}", pointer, *values)


def update(name: str, buffer: Buffer, index: Expr, value: Expr) -> Statement:
    return tirx.Evaluate(atomic(name, address(buffer, index), value))


def is_last(buffer: Buffer, index: Expr, tasks: Expr) -> Expr:
    """Count this task as done. The last to be counted sees all that the others wrote."""
    return atomic("arrive", address(buffer, index), tirx.const(1, "int64")) == tasks - 1


def read(pointer: Expr, dtype: str) -> Expr:
    """Return an integer that another thread may be writing."""
    return tirx.call_extern(dtype, f"atomic_read.{ir.PrimType(dtype).dtype.bits}", pointer)


def definitions(symbol: str) -> list[str]:
    """Return the LLVM IR that a call needs. A symbol ends in any bits and lanes, after dots."""
    name, *sizes = symbol.split(".")
    if name in _FUNCTIONS:
        result = "i64" if name == "without_lowest" else "void"
        return [f"define {result} @{symbol}{_FUNCTIONS[name]}"]
    if name == "signs":
        return [f"define i64 @{symbol}{_SIGNS.format(*sizes)}"]
    if name == "compress":
        return _compress(symbol, *map(int, sizes))
    if name.startswith("wrapping_"):
        own, op = "<{1} x i{0}>".format(*sizes), name.removeprefix("wrapping_")
        return [
            f"define {own} @{symbol}({own} %a, {own} %b) {{ %c = {op} {own} %a, %b ret {own} %c }}"
        ]
    if not name.startswith("atomic_"):
        return []
    (bits,) = map(int, sizes)
    text = _ATOMICS[name.removeprefix("atomic_")].format(f"i{bits}", bits // 8)
    return [f"define i{bits} @{symbol}{text} ret i{bits} %old }}"]


def _compress(symbol: str, bits: int, lanes: int) -> list[str]:
    """Narrow elements are widened to 32 bits."""
    width = max(bits, 32)
    is_avx2 = width * lanes < 512
    widen, narrow = ("zext", "trunc") if bits < width else ("bitcast", "bitcast")
    names = {"bits": bits, "width": width, "lanes": lanes, "wide": f"<{lanes} x i{width}>"}
    moved = (_BY_TABLE if is_avx2 else _BY_INSTRUCTION).format(last=2**lanes - 1, **names)
    text = _COMPRESS.format(moved=moved, widen=widen, narrow=narrow, **names)
    return [_orders(width) if is_avx2 else "", f"define void @{symbol}{text}"]


def _orders(width: int) -> str:
    """Return, for each mask, the eight 32-bit words to take: one in each byte of a number."""
    step, rows = width // 32, []
    for mask in range(2 ** (8 // step)):
        words = bytes(word for word in range(8) if mask >> word // step & 1)
        rows.append(f"i64 {int.from_bytes(words, 'little')}")
    return f"@orders{width} = private constant [{len(rows)} x i64] [{', '.join(rows)}]"

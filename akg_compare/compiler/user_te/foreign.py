"""Has TVM build the blocks that our rules do not know, as kernels for our own launcher."""

import json
import math
from collections.abc import Callable, Iterator

import tvm
import tvm_ffi
from tvm import ir, tirx
from tvm.runtime import Module

from akg_compare import dtypes
from akg_compare.compiler import pipeline
from akg_compare.compiler.codegen import nvrtc
from akg_compare.compiler.user_te import fallback, loops
from akg_compare.compiler.user_te.lifting import from_bits
from akg_compare.compiler.user_te.parts import Theirs
from akg_compare.compiler.user_te.ports import is_buffer, is_packed
from akg_compare.compiler.user_te.symbols import Symbols
from akg_compare.errors import DTypeError, TargetError
from akg_compare.ir.plan import commands, variants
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
from akg_compare.runtime.targets import Target
from akg_compare.te import elements
from akg_compare.te.broadcasting import unravel
from akg_compare.te.checks import RAISE
from akg_compare.te.tir.buffers import flat, load, pointer_type
from akg_compare.te.tir.expressions import ZERO, Expr, all_of, product, substitute
from akg_compare.te.tir.statements import Statement, sequence

# Takes what generates a kernel under a name, and gives that kernel's address.
Define = Callable[[Callable[[str], Module]], Number]

_STACK_BYTES = 1 << 18
_SKIPPED = ["MakePackedAPI", "FP8ComputeLegalize", "FP8StorageLegalize", "BF16StorageLegalize"]
_ON_TWO = [getattr(tirx, n) for n in "Add Sub Mul Div Min Max EQ NE LT LE GT GE".split()]  # noqa: SIM905
_AXES = [[f"{kind}Idx.{axis}" for axis in "zyx"] for kind in ("block", "thread")]


def status_of(error: str) -> Status:
    """Return the status of an error of `te/checks.py`."""
    return Status.__members__.get(error.upper(), Status.BAD_SIZE)


def self_contained(func: tirx.PrimFunc) -> tuple[tirx.PrimFunc, tuple[Status, ...]]:
    """Return a function that takes only integers, and sets a flag where it raised; and to what."""
    flag, raises = flat("status", "int32"), dict[Status, None]()
    for node in all_of(func.body, (tirx.Cast, tirx.FloatImm, *_ON_TWO)):
        values = node, getattr(node, "value", node), getattr(node, "a", node)
        if any("float8" in str(each.ty.dtype) for each in values if isinstance(each, ir.Expr)):
            cause = "function computes in float8, which TVM converts wrongly"
            raise DTypeError(f"{cause}; convert to and from it with ac.astype")

    def flagged(call: ir.Call) -> Expr:
        if not is_packed(call):
            return call
        raises[status := status_of(call.args[0].value.removeprefix(RAISE))] = None
        return tirx.call_extern("int32", "akg_own_fail", flag.data, int(status))

    wide = ("int32", "int64")
    others = (n for n in func.params if not is_buffer(n) and str(n.ty.dtype) not in wide)
    bits = {var: tirx.Var(var.name, "int64") for var in others}
    body = substitute(func.body, {n: from_bits(own, str(n.ty.dtype)) for n, own in bits.items()})
    body = tvm_ffi.structural_map(body, (ir.Call, flagged))
    parameters = [flag] * bool(raises) + [bits.get(each, each) for each in func.params]
    return tirx.PrimFunc(parameters, body, attrs=func.attrs), tuple(raises)


def launches(part: Theirs, frame: Numbers, target: Target, define: Define) -> Iterator[Listed]:
    """Yield a part's commands. `frame` has the addresses and the numbers that it takes."""
    module, flag = _lowered(_scheduled(part, target), target), Command()
    if part.raises:
        yield from (Found(flag, commands.scratch(4)), commands.fill(flag, 1, "int32", 0))
        frame = [flag, *frame]
    if target.kind == "cuda":
        yield from _Host(module, frame, define).run(module["main"].body)
    else:
        yield commands.call(define(lambda name: _on_cpu(module, name)), _STACK_BYTES, frame)
    status = commands.read(flag, "int32")
    yield from (require(negation(compute(Code.EQUAL, status, n)), n) for n in part.raises)


def source(part: Theirs, target: Target, form: str) -> str:
    """Return a part as text, as it is at the stage of one of our own passes."""
    if form in ("te", "inline"):
        return tvm.ir.load_json(part.text).script()
    if form == "schedule":
        return _scheduled(part, target).script()
    module = _lowered(_scheduled(part, target), target)
    if form in ("llvm", "asm"):
        return _on_cpu(module, "kernel").inspect_source("ll" if form == "llvm" else "s")
    if form not in ("cuda", "ptx"):
        return module.script()
    kernels = (func for name, func in module.functions.items() if name.name_hint != "main")
    texts = (nvrtc.source_of(_on_gpu(func, "kernel")) for func in kernels)
    return "\n".join(
        n if form == "cuda" else nvrtc.compile_source(n, target.name).ptx for n in texts
    )


def _scheduled(part: Theirs, target: Target) -> tirx.PrimFunc:
    func = tvm.ir.load_json(part.text).with_attr("global_symbol", "main")
    if target.kind == "cpu" and loops.is_on_gpu(func.body):
        cause = "function has loops that are bound to a GPU's threads"
        raise TargetError(f'{cause}; pass target="cuda", or write those stages for the CPU')
    if func.attrs.get("tirx.is_scheduled"):
        return func
    return fallback.schedule(func, target.kind == "cuda")


def _lowered(func: tirx.PrimFunc, target: Target) -> tvm.IRModule:
    """Run TVM's passes, short of the entry that its runtime would call."""
    own = tvm.target.Target(json.loads(target.options))
    func = func.with_attr("target", own.with_host(own if target.kind == "cpu" else "llvm"))
    # A GPU's vectors need an alignment that a view may lack, and TVM miscompiles those of bools.
    config = {"tirx.disable_cse_tir": True, "tirx.disable_vectorize": target.kind == "cuda"}
    try:
        with (
            own,
            tvm.transform.PassContext(config=config, disabled_pass=[f"tirx.{n}" for n in _SKIPPED]),
        ):
            return tirx.get_tir_pipeline("s_tir")[0](tvm.IRModule({"main": func}))
    except (RuntimeError, ValueError) as error:
        cause = f"TVM cannot build the function for {target.name}: {str(error).strip()[:300]}"
        raise TargetError(f"{cause}; check that any schedule of it is for that target") from None


def _finished(func: tirx.PrimFunc, passes: tvm.transform.Pass) -> tirx.PrimFunc:
    """Hold narrow floats as bits, which TVM does only for a CPU, and then run these passes."""
    own, target = tirx.transform, func.attrs["target"]
    steps = own.BF16ComputeLegalize(), own.FP8StorageLegalize()
    legalize = tvm.transform.Sequential([own.SkipAssert(), *steps, own.BF16StorageLegalize()])
    module = legalize(tvm.IRModule({"main": func.with_attr("target", tvm.target.Target("llvm"))}))
    return passes(tvm.IRModule({"main": module["main"].with_attr("target", target)}))["main"]


def _on_cpu(module: tvm.IRModule, name: str) -> Module:
    """Return `int32 name(int64 *frame, ...)`. `export.c` gives it threads and memory."""
    func, frame = module["main"], flat("arguments", "int64")
    pointer = tirx.Var("frame", pointer_type("int64"))
    unpack = [tirx.DeclBuffer(frame, data=pointer)]
    for place, var in enumerate(func.params):
        if is_buffer(var):
            address = tirx.reinterpret(pointer_type(str(var.dtype)), load(frame, place))
            unpack.append(tirx.DeclBuffer(var, data=address))
        else:
            unpack.append(tirx.Bind(var, load(frame, place).astype(var.ty.dtype)))

    def counted(loop: tirx.For) -> Statement:
        if loop.kind != tirx.ForKind.PARALLEL:
            return loop
        tasks = tirx.call_extern("int32", "akg_own_split", loop.extent.astype("int64"))
        return sequence(tirx.Evaluate(tasks), loop)

    body = sequence(*unpack, tvm_ffi.structural_map(func.body, (tirx.For, counted)))
    for key, value in (("device_id", 0), ("device_type", 1)):
        body = tirx.AttrStmt("default", key, value, body)
    attributes = {"global_symbol": name, "target": func.attrs["target"], "tirx.noalias": True}
    kernel = tirx.PrimFunc([pointer], body, ir.PrimType("int32")).with_attr(attributes)
    return pipeline.emitted(_finished(kernel, tirx.get_tir_pipeline("s_tir")[1]()))


def _on_gpu(func: tirx.PrimFunc, name: str) -> Module:
    """Return a kernel whose blocks and threads each have one axis, as our launcher's do."""
    func = _finished(func, tirx.transform.LowerWarpMemory())
    func = func.with_body(tvm_ffi.structural_map(func.body, (ir.Expr, _in_float32)))
    func = _finished(func, tirx.transform.LowerIntrin())
    func = func.with_body(tvm_ffi.structural_map(func.body, (ir.Call, elements.with_folded_bits)))
    axes: dict[str, tuple[tirx.Var, Expr]] = {}

    def unbound(scope: tirx.AttrStmt) -> Statement:
        if scope.attr_key != "thread_extent":
            return scope
        var, _ = axes.setdefault(scope.node.thread_tag, (scope.node.var, scope.value))
        return substitute(scope.body, {scope.node.var: var})

    body = tvm_ffi.structural_map(func.body, (tirx.AttrStmt, unbound))
    for tags in _AXES[::-1]:
        own = [axes[tag] for tag in tags if tag in axes]
        extents, index = [n.astype("int64") for _, n in own], tirx.Var("index", "int64")
        places = zip(own, unravel(index, extents), strict=True)
        body = sequence(*(tirx.Bind(n, at.astype(n.ty.dtype)) for (n, _), at in places), body)
        axis = tirx.IterVar(ir.Range(ZERO, product(extents)), index, 1, tags[-1])
        body = tirx.AttrStmt(axis, "thread_extent", product(extents), body)
    attributes = {"global_symbol": name, "tirx.kernel_launch_params": [n[-1] for n in _AXES]}
    return pipeline.emitted(func.with_body(body).with_attr(attributes))


def _in_float32(node: Expr) -> Expr:
    """Do a step on float16 in float32, and round it: our CUDA C has only those conversions."""

    def is_half(value: Expr) -> bool:
        return str(getattr(getattr(value, "ty", None), "dtype", "")) == "float16"

    def wide(value: Expr) -> Expr:
        return tirx.Cast("float32", value) if is_half(value) else value

    if isinstance(node, tirx.FloatImm) and is_half(node):
        made = tirx.const(node.value, "float32")
    elif isinstance(node, tirx.Cast) and (is_half(node) or is_half(node.value)):
        made = tirx.Cast("float32", node.value)
    elif isinstance(node, ir.Call) and is_half(node) and node.op.name != "tirx.reinterpret":
        made = tirx.call_intrin("float32", node.op.name, *map(wide, node.args))
    elif is_half(getattr(node, "b", None)):
        made = type(node)(wide(node.a), wide(node.b))
    else:
        return node
    return made if made.ty.dtype == node.ty.dtype else tirx.Cast(node.ty.dtype, made)


class _Host:
    """Restates as commands what TVM's function does on the host: allocate, and launch."""

    def __init__(self, module: tvm.IRModule, frame: Numbers, define: Define) -> None:
        self._module, self._define, self._symbols = module, define, Symbols()
        self._numbers: dict[str, Number] = {}
        for var, number in zip(module["main"].params, frame, strict=True):
            self._bind(var, number)

    def _bind(self, var: tirx.Var, number: Number) -> None:
        self._symbols.known[var] = symbol = self._symbols.fresh(var.name)
        self._numbers[str(symbol)] = number

    def _number(self, value: Expr) -> Number:
        if isinstance(value.ty, ir.PointerType | tirx.BufferType):
            *_, buffer = all_of(value, ir.Var)
            return self._numbers[str(self._symbols.known[buffer])]
        return variants.Sizes(self._numbers)(self._symbols.number(value))

    def run(self, body: Statement, when: Number = 1) -> Iterator[Listed]:
        for step in tirx.stmt_list(body):
            if isinstance(step, tirx.AllocBuffer):
                count = math.prod(map(self._number, step.buffer.shape))
                nbytes = count * dtypes.itemsize(str(step.buffer.dtype)) * when
                yield Found(address := Command(), commands.scratch(nbytes))
                self._bind(step.buffer, address)
            elif isinstance(step, tirx.DeclBuffer):
                self._bind(step.buffer, self._number(step.data))
            elif isinstance(step, tirx.Bind):
                self._bind(step.var, self._number(step.value))
            elif isinstance(step, tirx.AttrStmt) and step.attr_key.startswith("pragma_"):
                yield from self.run(step.body, when)
            elif isinstance(step, tirx.IfThenElse):
                holds = self._number(step.condition)
                yield from self.run(step.then_case, when * holds)
                yield from self.run(sequence(step.else_case), when * negation(holds))
            elif isinstance(step, tirx.Evaluate) and isinstance(step.value, ir.Call):
                yield from self._launch(step.value, when)
            elif not isinstance(step, tirx.Evaluate):
                cause = f"function has a {type(step).__name__} outside its CUDA kernels"
                raise TargetError(f"{cause}; schedule it for a GPU, or pass it unscheduled")

    def _launch(self, call: ir.Call, when: Number) -> Iterator[Number]:
        func, given = self._module[call.args[0].value], [*map(self._number, call.args[1:])]
        frame, tags = given[: len(func.params)], func.attrs["tirx.kernel_launch_params"]
        extents: dict[str, Number] = dict(zip(map(str, tags), given[len(frame) :], strict=True))
        blocks, threads = (math.prod(extents.pop(tag, 1) for tag in own) for own in _AXES)
        if extents:
            cause = f"a kernel of the function needs {', '.join(extents)} at its launch"
            raise TargetError(f'{cause}; use only blocks, threads and the scope "shared"')
        blocks *= compute(Code.LESS, 0, threads) * when
        yield require(at_most(blocks, 2**31 - 1), Status.BAD_SIZE)
        kernel = self._define(lambda name: _on_gpu(func, name))
        yield commands.launch(kernel, 0, compute(Code.MAXIMUM, blocks, 0), threads, frame)

"""Builds functions of TE tensors as a user of TVM would, and runs them on NumPy arrays."""

import collections
import math
import os
import re
from unittest import mock

import numpy as np
import tvm
import tvm_ffi
from tvm import te

import akg_compare as ac
from akg_compare.compiler.codegen import nvrtc
from akg_compare.runtime import driver
from akg_compare.te.tir.expressions import all_of, substitute
from tests import oracle

HOST = {"kind": "llvm", "mcpu": tvm.target.codegen.llvm_get_system_cpu()}


def unscheduled(function):
    return tvm.tirx.build(function, target="llvm")


def inlined(function):
    """Inlines stages, so that TVM and LLVM see several steps at once."""
    return tvm.tirx.build(inline(function).mod, target=HOST)


def fully_inlined(function):
    return tvm.tirx.build(inline(function, math.inf).mod, target=HOST)


def vectorised(function):
    sch = inline(function)
    for block in sch.get_child_blocks(sch.get_sblock("root")):
        for column in list(sch.get_loops(block))[-1:]:
            sch.vectorize(sch.split(column, [None, 8])[1])
    return tvm.tirx.build(sch.mod, target=HOST)


def node_count(root):
    nodes = []
    tvm_ffi.structural_walk(root, (tvm.ir.Expr, nodes.append))
    return len(nodes)


def inline(function, most_nodes=100):
    """Stops at stages of `most_nodes`, since TVM simplifies deep expressions very slowly."""
    sch = tvm.s_tir.Schedule(function)
    root = sch.get_sblock("root")
    outputs = {sch.get(each).name_hint for each in sch.get_output_blocks(root)}
    for block in sch.get_child_blocks(root):
        statement = sch.get(block)
        is_inner = statement.name_hint not in outputs and statement.init is None
        if is_inner and node_count(statement.body) <= most_nodes:
            sch.compute_inline(block)
    return sch


def placeholder(operand, name):
    if oracle.is_python(operand) or isinstance(operand, np.generic):
        return operand
    if operand.dtype.kind == "c":
        return ac.Complex(placeholder(operand.real, name), placeholder(operand.imag, name + "i"))
    return te.placeholder(operand.shape, operand.dtype.name, name)


def _parts(values):
    for each in values:
        if isinstance(each, te.Tensor):
            yield each
        elif isinstance(each, ac.Complex):
            yield from (each.real, each.imag)
        elif isinstance(each, np.ndarray):
            yield from (each.real, each.imag) if each.dtype.kind == "c" else (each,)


def prim_func(*tensors):
    return te.create_prim_func(list(_parts(tensors)))


def call(module, inputs, outputs):
    """Runs a built module on copies of `inputs`, and fills the arrays in `outputs`."""
    arrays = list(_parts(outputs))
    given, taken = (
        [tvm.runtime.tensor(each.copy()) for each in group] for group in (_parts(inputs), arrays)
    )
    module(*given, *taken)
    for array, tensor in zip(arrays, taken, strict=True):
        array[...] = tensor.numpy()


def call_on_cuda(cuda, module, inputs, output, sizes=None):
    """Launch the kernels that TVM builds of a scheduled module, and return their source."""
    # Common subexpressions would be worked out on the host, and passed in.
    as_they_are = tvm.transform.PassContext(config={"tirx.disable_cse_tir": True})
    with mock.patch.dict(os.environ, TVM_COMPILE_FORCE_FALLBACK="1"), as_they_are:
        built = tvm.tirx.build(module, {"kind": "cuda", "arch": driver.target_of(0).name})
    text = "".join(each.inspect_source("cuda") for each in built.imports)
    ours = "".join(re.findall(r"namespace \w+ \{\n.*?\n\}\n(?=#endif)", text, re.S))
    tensors = collections.defaultdict(lambda: cuda.put(np.full(5 << 20, 77, "uint8"))[0])
    given = cuda.put(*inputs, output)
    tensors.update(zip((each.name for each in module["main"].params), given, strict=True))
    kernels = re.findall(r'extern "C" __global__ [^;{#]*\{.*?\n\}\n', text, re.S)
    loops = [n for n in all_of(module["main"].body, tvm.tirx.For) if n.thread_binding is not None]
    grids = [each.extent for each in loops if each.thread_binding.thread_tag == "blockIdx.x"]
    for kernel, grid in zip(sorted(kernels, key=_name_in), grids, strict=True):
        known = {n: tvm.tirx.const(sizes[n.name], n.ty.dtype) for n in all_of(grid, tvm.ir.Var)}
        blocks = int(tvm.sym.Analyzer().simplify(substitute(grid, known)))
        head = re.search(rf"{_name_in(kernel)}\((.*?)\)", kernel)
        taken = [
            tensors[name].storage.address + tensors[name].offset if is_pointer else sizes[name]
            for is_pointer, name in re.findall(
                r"(\*)? (?:__restrict__ )?(\w+?)(?:_ptr)?(?:,|$)", head[1]
            )
        ]
        # Our launcher passes the number of blocks last.
        source = kernel.replace(head[0], f"kernel({head[1]}, int64_t)")
        source = nvrtc.PREAMBLE + ours.replace(nvrtc.PREAMBLE, "") + source
        if blocks:
            cuda.launch(source, blocks, int(re.search(r"bounds__\((\d+)", kernel)[1]), taken)
    output[...] = cuda.get(given[-1])
    assert not cuda.emulator or not cuda.emulator.emulated_take_fault()
    return text


def _name_in(kernel):
    return re.search(r"main_kernel\w*", kernel)[0]


def _empty_like(result):
    if isinstance(result, ac.Complex):
        return _empty_like(result.real) + np.complex64(0)
    return np.ones([int(size) for size in result.shape], str(result.dtype))


def runner(build):
    """Returns `run(function, *operands)`, which goes through placeholders of static shapes."""

    def run(function, *operands):
        inputs = [placeholder(each, f"x{position}") for position, each in enumerate(operands)]
        returned = function(*inputs)
        results = returned if isinstance(returned, tuple) else (returned,)
        outputs = [np.asarray(_empty_like(each)) for each in results]
        call(build(prim_func(*inputs, *results)), operands, outputs)
        return tuple(outputs) if isinstance(returned, tuple) else outputs[0]

    return run

"""Builds functions of TE tensors as a user of TVM would, and runs them on NumPy arrays."""

import math

import numpy as np
import tvm
import tvm_ffi
from tvm import te

import akg_compare as ac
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

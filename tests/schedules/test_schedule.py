"""`akg_compare.schedules.schedule`, for a user's own TE."""

import re

import numpy as np
import pytest
import tvm
from tvm import te

import akg_compare as ac
from akg_compare.codegen import nvrtc
from akg_compare.runtime import driver
from akg_compare.schedules import schedule
from tests import oracle, processes, te_builds

RNG = np.random.default_rng(0)


def mask(ops, a, b):
    return ops.not_equal(ops.maximum(a, b), b)


def counts(ops, a, b):
    return ops.count(ops.less(a, b), axis=-1)


def verdict(ops, a, b):
    # False, which neither an output left unwritten nor the initial value is.
    return ops.all(ops.less(a, b))


def check_on_cpu():
    run = te_builds.runner(lambda function: tvm.tirx.build(schedule(function), te_builds.HOST))
    for steps, left, right in [
        (mask, (), ()),
        (mask, (0, 3), (3,)),
        (mask, (70_001,), (1,)),
        (mask, (17, 4099), (4099,)),
        (mask, (151, 149, 3), (3,)),
        (counts, (70_001, 3), (3,)),
        (verdict, (9, 5), (9, 1)),
    ]:
        a, b = (np.asarray(oracle.sample(RNG, "float32", shape)) for shape in (left, right))
        oracle.assert_same(run(lambda a, b, f=steps: f(ac, a, b), a, b), steps(oracle, a, b))

    shape = te.var("n", "int64"), te.var("m", "int64")
    x, y = (te.placeholder(shape, "float32") for _ in "xy")
    module = tvm.tirx.build(schedule(te.create_prim_func([x, y, mask(ac, x, y)])), te_builds.HOST)
    for sizes in ((0, 5), (3, 1), (2, 4096), (3, 8193)):
        (a, b), out = oracle.sample(RNG, "float32", (2, *sizes)), np.ones(sizes, bool)
        te_builds.call(module, [a, b], [out])
        oracle.assert_same(out, mask(oracle, a, b))


def test_on_the_cpu():
    # In a process of its own, because TVM's thread pool pins the caller to one core.
    processes.run_python(f"from {__name__} import check_on_cpu; check_on_cpu()")


def test_the_cpu_schedule_is_one_parallel_vectorised_loop():
    x, y = (te.placeholder((1_000_003,), "float32") for _ in "xy")
    function = te.create_prim_func([x, y, ac.logical_not(ac.less(x, y))])
    assert "alloc_buffer" in function.script()
    module = schedule(function)
    assert module.script().count(".parallel(") == 1
    assert "alloc_buffer" not in module.script()
    code = tvm.tirx.build(module, te_builds.HOST).inspect_source("ll")
    assert re.search(r"fcmp \w+ <\d+ x float>", code)


@pytest.mark.parametrize("steps", [mask, counts])
def test_on_cuda(cuda, steps):
    a, b = oracle.sample(RNG, "float32", (301, 5)), oracle.sample(RNG, "float32", 5)
    expected = steps(oracle, a, b)
    # TVM orders a kernel's parameters by name, and these come before the result's.
    x, y = te.placeholder(a.shape, "float32", "A"), te.placeholder(b.shape, "float32", "B")
    module = schedule(te.create_prim_func([x, y, steps(ac, x, y)]), "cuda")
    target = driver.target_of(0).name
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TVM_COMPILE_FORCE_FALLBACK", "1")
        built = tvm.tirx.build(module, {"kind": "cuda", "arch": target})
    source = re.sub(r"\bmain_kernel\b", "kernel", nvrtc.source_of(built.imports[0]))
    assert source.count("__global__") == 2, "one kernel: its declaration and its definition"
    # Our launcher passes the number of blocks last.
    source = re.sub(r"(kernel\(.*?)\)", r"\1, int64_t)", source)
    tensors = cuda.put(a, b, np.ones_like(expected))
    addresses = [each.storage.address + each.offset for each in tensors]
    cuda.launch(source, -(-expected.size // 256), 256, addresses)
    oracle.assert_same(cuda.get(tensors[2]), expected)
    assert not cuda.emulator or not cuda.emulator.emulated_take_fault()


def test_bad_arguments():
    x = te.placeholder((4,), "int32")
    function = te.create_prim_func([x, ac.divide(1, x, rounding_mode="floor")])
    with pytest.raises(ac.DTypeError, match="prim_func is a Tensor"):
        schedule(x)
    with pytest.raises(ac.TargetError, match="target is 'metal'"):
        schedule(function, "metal")
    with pytest.raises(ac.TargetError, match="no way to report an integer division by zero"):
        schedule(function, "cuda")


def test_deeply_nested_comparisons_are_stored_on_the_way():
    # Inlined whole, these would take TVM days to simplify.
    def steps(ops, a, b):
        for _ in range(10):
            a = ops.where(ops.less(a, b), b, ops.negative(b))
        return a

    run = te_builds.runner(lambda function: tvm.tirx.build(schedule(function), te_builds.HOST))
    a, b = (oracle.sample(RNG, "float32", (99,)) for _ in range(2))
    oracle.assert_same(run(lambda a, b: steps(ac, a, b), a, b), steps(oracle, a, b))

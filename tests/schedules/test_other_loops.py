"""The schedules of loops that our own rules do not know, against NumPy."""

import re

import numpy as np
import pytest
import tvm
from tvm import te, topi

import akg_compare as ac
from akg_compare.schedules import schedule
from tests import processes, te_builds
from tests.schedules.other_loops import CASES, function_of, samples

NAMES = list(CASES)
# The emulator's harness has no arithmetic on float16.
ON_CUDA = [name for name in NAMES if CASES[name].dtype != "float16"]
# A case for each rule.
QUICK = ["whole sum", "row maxima", "softmax", "product as bools", "matches", "our long minima"]


def check(case, function, call):
    for sizes, operands, answer in samples(case):
        found = np.full(answer.shape, 77, str(function.params[-1].dtype))
        call(operands, found, sizes)
        np.testing.assert_allclose(found, answer, 1e-5, 1e-6, err_msg=f"{function} {sizes}")


def check_on_cpu(names, index):
    for name in names:
        function = function_of(CASES[name], index)
        built = tvm.tirx.build(schedule(function), te_builds.HOST)
        check(CASES[name], function, lambda given, out, _, f=built: te_builds.call(f, given, [out]))


@pytest.mark.parametrize(
    ("step", "index"),
    [(3, "int64"), *(pytest.param(1, n, marks=pytest.mark.exhaustive) for n in ("int32", "int64"))],
)
def test_on_the_cpu(step, index):
    # In a process of its own, because TVM's thread pool pins the caller to one core.
    code = f"from {__name__} import *; check_on_cpu(NAMES[1::{step}] + NAMES[:1], {index!r})"
    processes.run_python(f"import sys; sys.modules['torch'] = None; {code}", TVM_NUM_THREADS=2)


@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.exhaustive) for n in ON_CUDA]
)
def test_on_cuda(cuda, name):
    function = function_of(CASES[name])
    module = schedule(function, "cuda")
    check(CASES[name], function, lambda *given: te_builds.call_on_cuda(cuda, module, *given))


@pytest.mark.parametrize(
    ("name", "kernels", "is_shared"),
    [
        ("softmax of any size", 1, True),
        ("layer norm", 1, True),
        ("dense layer", 1, True),
        ("convolution", 2, True),
        ("whole sum", 2, False),
        ("our whole sum", 3, False),
        ("our whole sum of doubles", 4, False),
        ("our whole maximum", 3, False),
        ("our whole argmax", 5, False),
        ("matches", 1, False),
    ],
)
def test_which_loops_share_a_kernel(name, kernels, is_shared):
    text = schedule(function_of(CASES[name]), "cuda").script()
    assert text.count('thread="blockIdx.x"') == kernels
    assert ('scope="shared"' in text) == is_shared
    assert "Idx.y" not in text
    assert "vectorized" not in text


@pytest.mark.parametrize("name", ["mixed maxima", "mixed softmax"])
def test_threads_that_share_a_total_exchange_it(name):
    # With a cast in an index, TVM would let them all write it at once.
    module = schedule(function_of(CASES[name]), "cuda")
    text = tvm.s_tir.transform.LowerCrossThreadReduction()(module).script()
    threads = set(re.findall(r'for (\w+) in T.thread_binding\(.*"threadIdx.x"', text))
    reduced = set(re.findall(r"\w+", " ".join(re.findall(r"T.axis.reduce\(.*", text))))
    assert threads
    assert "allreduce" in text or not threads & reduced


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ON_CUDA)
def test_through_compile(backend, name):
    function = function_of(CASES[name])
    kernel = ac.compile(function, target=backend.name)
    check(CASES[name], function, lambda given, out, _: np.copyto(out, backend.run(kernel, *given)))


def print_a_sum():
    x = te.placeholder((te.var("n", "int64"),), "float32")
    built = tvm.tirx.build(schedule(te.create_prim_func([x, topi.sum(x)])), te_builds.HOST)
    values, total = np.random.default_rng(0).random(1 << 22, "float32"), np.zeros((), "float32")
    te_builds.call(built, [values], [total])
    # Added in order, the total is off by 1e-5 or more.
    assert abs(total / values.sum(dtype="float64") - 1) < 1e-6
    print(total.tobytes())


@pytest.mark.exhaustive
def test_a_float_sum_has_the_same_bits_on_any_threads():
    code = f"import sys; sys.modules['torch'] = None; from {__name__} import *; print_a_sum()"
    one, three = (processes.run_python(code, TVM_NUM_THREADS=n) for n in (1, 3))
    assert one
    assert one == three

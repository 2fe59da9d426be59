"""What NVRTC makes of each kind of kernel. No GPU and no emulator is involved."""

import functools
import re

import pytest

import akg_compare as ac
from akg_compare.compiler import building
from akg_compare.compiler.codegen import nvrtc
from akg_compare.ir.plan.strided import View
from akg_compare.runtime import targets, toolkit
from tests.backends import RUNS_ALL
from tests.plans import steps_of

ARCHITECTURES = ("sm_80", "sm_86", "sm_89", "sm_90", "sm_100")
N = 1021
CONTRACTIBLE = r"\b(fma|mad)\.\w+\.f\d|\b(mul|add|sub)\.f\d"
WIDE = r"global\.(v4\.[usfb]32|v2\.[usfb]64)"


def flat(dtype):
    return View.dense(dtype, (N * N,))


FLOATS, MATRIX = flat("float32"), View.dense("float32", (N, N))
PIXELS, CHANNELS = View.dense("uint8", (N, N, 3)), View.dense("uint8", (3,))
SCALAR = View("weak_float", (), ())

# The function, its operands, and whether it must store 128 bits at a time, as it does
# unless it loads wider numbers than it stores.
KINDS = {
    "uint8": (ac.less, [flat("uint8")] * 2, True),
    "bool": (ac.logical_xor, [flat("bool")] * 2, True),
    "float8": (ac.less, [flat("float8_e4m3fn"), flat("float8_e5m2")], True),
    "float16": (ac.maximum, [flat("float16")] * 2, True),
    "bfloat16": (ac.add, [flat("bfloat16")] * 2, True),
    "float32": (ac.less_equal, [FLOATS, FLOATS], False),
    "float64": (ac.divide, [flat("float64")] * 2, True),
    "mixed": (ac.less, [flat("int32"), FLOATS], False),
    "complex": (ac.subtract, [flat("complex64")] * 2, True),
    "isclose": (ac.isclose, [FLOATS, FLOATS], False),
    "product and sum": (lambda a, b: a * b + a, [FLOATS, FLOATS], True),
    "float division": (ac.divide, [FLOATS, FLOATS], True),
    "whole division": (lambda a, b: a // b, [flat("int32")] * 2, True),
    "row": (ac.less, [MATRIX, View.dense("float32", (N,))], False),
    "outer": (ac.less, [View.dense("float32", (N, 1)), View.dense("float32", (N,))], True),
    "transposed": (ac.less, [MATRIX, View.dense("float32", (N, N), (1, 0))], False),
    "strided": (ac.less, [FLOATS, View("float32", (N * N,), (5,))], True),
    "channels": (ac.less, [PIXELS, CHANNELS], True),
    "short axis": (lambda x, y: ac.all(x < y, axis=-1), [PIXELS, CHANNELS], True),
    "along rows": (lambda x, y: ac.count(x < y, axis=1), [MATRIX, SCALAR], False),
    "down columns": (lambda x, y: ac.any(x < y, axis=0), [MATRIX, SCALAR], False),
    "count": (lambda x, y: ac.count(x < y), [FLOATS, SCALAR], False),
    "allclose": (ac.allclose, [FLOATS, FLOATS], False),
    "packbits": (lambda x, y: ac.packbits(x < y), [FLOATS, SCALAR], False),
    "sum": (lambda x, y: ac.sum(x, where=x < y), [FLOATS, SCALAR], False),
    "argmax": (lambda x: ac.argmax(x, 1), [MATRIX], False),
    "first": (lambda x, y: ac.first(x < y), [FLOATS, SCALAR], False),
    "searchsorted": (ac.searchsorted, [View.dense("float32", (N,)), FLOATS], True),
    "bincount": (ac.bincount, [flat("int32")], False),
    "diff": (ac.diff, [FLOATS, flat("bfloat16"), SCALAR, SCALAR], False),
}


@functools.cache
def source(kind):
    function, views, _ = KINDS[kind]
    step = steps_of(function, *views)[-1]
    return nvrtc.source_of(building.generate(step.signature, targets.named("sm_80"), {}).module)


@functools.cache
def compiled(kind, architecture="sm_90"):
    return nvrtc.compile_source(source(kind), architecture)


@pytest.mark.parametrize("architecture", ARCHITECTURES if RUNS_ALL else ["sm_90"])
@pytest.mark.parametrize("kind", KINDS)
def test_wide_exact_and_in_registers(kind, architecture):
    cubin, ptx, log = compiled(kind, architecture)
    assert cubin.startswith(b"\x7fELF")
    assert f".target {architecture}" in ptx
    assert re.search(rf"ld\.{WIDE}", ptx)
    assert re.search(rf"st\.{WIDE}", ptx) or not KINDS[kind][2]
    assert not re.search(r"\.ftz|\.approx|\.full|\.local", ptx)
    assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log
    # The assembler may contract a product and a sum that name no rounding mode.
    assert not re.search(CONTRACTIBLE, ptx)


def test_those_patterns_would_show_fast_math(monkeypatch):
    monkeypatch.setattr(nvrtc, "_IEEE_FLAGS", ("--use_fast_math",))
    assert ".ftz.f32" in nvrtc.compile_source(source("product and sum"), "sm_90").ptx
    assert "div.approx.ftz" in nvrtc.compile_source(source("float division"), "sm_90").ptx
    monkeypatch.setattr(nvrtc, "_IEEE_FLAGS", ())
    assert re.search(CONTRACTIBLE, nvrtc.compile_source(source("product and sum"), "sm_90").ptx)


@pytest.mark.parametrize(
    "kind", ["float32", "channels", "short axis", "count", "packbits", "along rows"]
)
def test_a_dense_kernel_never_divides(kind):
    assert not re.search(r"\b(div|rem)\.", compiled(kind).ptx)


def test_a_count_adds_within_warps_and_has_one_atomic_a_block():
    ptx = compiled("count").ptx
    assert "shfl.sync" in ptx
    assert len(re.findall(r"\b(atom|red)\.", ptx)) == 1


def test_a_verdict_looks_past_the_caches_for_another_blocks_answer():
    assert "ld.global.cv" in compiled("allclose").ptx


def test_code_that_does_not_compile_is_reported():
    with pytest.raises(ac.TargetError, match=r"(?s)could not compile.*undeclared"):
        nvrtc.compile_source(source("uint8") + "int x = undeclared;", "sm_90")


@pytest.mark.parametrize(("release", "is_passed"), [((12, 8), False), ((12, 9), True)])
def test_only_an_nvrtc_with_a_cache_is_told_not_to_use_it(monkeypatch, release, is_passed):
    given = []
    # It is not run, since with its cache it would start the driver.
    monkeypatch.setattr(
        nvrtc._bindings(), "nvrtcCompileProgram", lambda _, n, flags: given.extend(flags) or [None]
    )
    monkeypatch.setattr(nvrtc, "version", lambda: release)
    with pytest.raises(ac.TargetError):
        nvrtc.compile_source("", "sm_90")
    assert b"--fmad=false" in given
    assert (b"--no-cache" in given) == is_passed


def test_an_architecture_that_nvrtc_does_not_know():
    with pytest.raises(ac.TargetError, match=r"NVRTC 1\d\.\d+ cannot compile for sm_999.*sm_90"):
        nvrtc.compile_source("", "sm_999")


def test_the_nvrtc_that_is_found_is_the_one_that_compiles(tmp_path):
    release = "{}.{}".format(*nvrtc.version())
    assert toolkit.nvrtc().version.startswith(f"{release}-")
    folder = ac.compile(ac.isnan, ac.Spec(("n",), "float32"), target="sm_90").export(tmp_path / "k")
    assert f"Built by NVRTC {release}. It needs a driver" in (folder / "ac_isnan.h").read_text()


def test_more_parameters_than_cuda_takes():
    given = [ac.Spec(tuple("abcdefgh"), "int8")] * 64
    with pytest.raises(ac.TraceError, match="split the function"):
        ac.compile(lambda *x: functools.reduce(ac.add, x), *given, target="sm_90")

"""Exports: the folder, `load` with no compiler, and the C function in programs of its own."""

import ctypes
import functools
import hashlib
import itertools
import json
import math
import operator
import os
import platform
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import akg_compare as ac
from akg_compare.runtime import driver, targets
from tests import emulator, oracle, processes

FIXTURE = Path(__file__).parents[2] / "fixtures" / "export_v1"
ROW = ac.Spec(("n",), "float32")
X = oracle.sample(np.random.default_rng(0), "float32", 1001)
OK, DIVISION_BY_ZERO, OUT_OF_MEMORY, BAD_SIZE, BAD_POINTER, WRONG_CPU, OVERFLOW, WRONG_GPU = range(
    8
)
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 machine")


def needs(*programs):
    missing = [each for each in programs if not shutil.which(each)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


@functools.cache
def less(target="cpu"):
    return ac.compile(ac.less, ROW, 0.0, target=target)


@pytest.fixture
def folder(tmp_path):
    return less().export(tmp_path / "less")


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def c_function(kernel, folder):
    """Returns the header's function, with the types that the header gives."""
    (header,) = kernel.export(folder).glob("*.h")
    name, listed = re.search(r"^int (\w+)\((.*)\);", header.read_text(), re.M).groups()
    function = getattr(ctypes.CDLL(str(folder / f"lib{name}.so")), name)
    scalars = {"int": ctypes.c_int, "int64_t": ctypes.c_int64, "double": ctypes.c_double}
    function.argtypes = [
        ctypes.c_void_p if "*" in each else scalars[each.split()[0]] for each in listed.split(", ")
    ]
    return lambda *given: function(*(getattr(each, "ctypes", each) for each in given))


def build_program(source, folders, compiler=("cc", "-std=c99"), suffix="c"):
    main = folders[0].with_name(f"main.{suffix}")
    main.write_text(source)
    command = [*compiler, "-Wall", "-Wextra", "-Werror", "-pedantic", main, "-o", f"{main}.out"]
    for each in folders:
        command += [f"-I{each}", f"-Wl,-rpath,{each}", *each.glob("*.so")]
    subprocess.run([*command, "-Wl,--as-needed", "-ldl"], check=True)
    return f"{main}.out"


def output_of(*command, given=b""):
    done = subprocess.run(command, input=given, capture_output=True, env={}, timeout=60)
    assert done.returncode == 0, (done.returncode, done.stderr)
    return done.stdout


# The folder


def test_a_moved_folder_loads_and_outlives_its_files(folder, tmp_path):
    assert sorted(os.listdir(folder)) == ["ac_less.h", "libac_less.so", "manifest.json"]
    moved = folder.rename(tmp_path / "déjà vu")
    loaded, copied = ac.load(str(moved)), ac.load(moved / "manifest.json").export(tmp_path / "copy")
    shutil.rmtree(moved)
    for kernel in (loaded, ac.load(copied)):
        assert (kernel.inputs, kernel.outputs) == (less().inputs, less().outputs)
        oracle.assert_same(kernel(X, 0.07), X < 0.07)
    with pytest.raises(ac.ShapeError, match="input1 has rank 2"):
        loaded(X[None], 0.0)
    with pytest.raises(ac.TargetError, match="only its machine code"):
        loaded.source()


def test_an_export_replaces_an_earlier_one(folder):
    before = ac.load(folder)
    before(X, 1.0)
    ac.compile(ac.greater, ROW, 0.0).export(folder)
    assert os.listdir(folder.parent) == ["less"]
    assert sorted(os.listdir(folder)) == ["ac_greater.h", "libac_greater.so", "manifest.json"]
    oracle.assert_same(ac.load(folder)(X, 1.0), X > 1.0)
    oracle.assert_same(before(X, 1.0), X < 1.0)


def test_nothing_else_is_replaced(folder, tmp_path, monkeypatch):
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(ac.FormatError, match=r"holds notes\.txt"):
        less().export(folder)
    with pytest.raises(ac.FormatError, match="is a file"):
        less().export(folder / "notes.txt")
    assert (folder / "notes.txt").read_text() == "mine"
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    with pytest.raises(ac.FormatError, match="current folder"):
        less().export(".")


@pytest.mark.parametrize("step", ["write_text", "rename"])
def test_a_failed_export_leaves_the_earlier_one(folder, monkeypatch, step):
    real = getattr(Path, step)

    def failing(path, *arguments, **keywords):
        if ".draft" in str(path):
            raise OSError("the disk is full")
        return real(path, *arguments, **keywords)

    monkeypatch.setattr(Path, step, failing)
    with pytest.raises(OSError, match="disk is full"):
        less().export(folder)
    assert os.listdir(folder.parent) == ["less"]
    oracle.assert_same(ac.load(folder)(X, 1.0), X < 1.0)


@pytest.mark.parametrize("path", [3, None, "", "a\0b"])
def test_a_folder_that_is_no_path(path):
    for function in (ac.load, less().export):
        with pytest.raises(ac.Error, match="folder is"):
            function(path)


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("libac_less.so", lambda content: content[:-1], "library does not match"),
        ("libac_less.so", lambda content: content.replace(b"ELF", b"ELG"), "library does not"),
        ("libac_less.so", None, r"libac_less\.so"),
        ("ac_less.h", None, r"ac_less\.h"),
        ("manifest.json", None, r"manifest\.json"),
        ("manifest.json", lambda content: content[:99], "not a whole export"),
        ("manifest.json", lambda content: b"\xff" + content, "not a whole export"),
        ("manifest.json", lambda content: b"[]", "not a whole export"),
        ("manifest.json", lambda content: b"[" * 100_000, "not a whole export"),
        ("manifest.json", lambda content: b'{"version": 3}', "version 3.*upgrade"),
        ("manifest.json", lambda content: content.replace(b"t32", b"t64"), "signature does not"),
        ("manifest.json", lambda content: content.replace(b'"cpu"', b'"cuda"'), "target does not"),
        ("manifest.json", lambda content: content.replace(b'"ac_less"', b'"../x"'), "its name"),
    ],
)
def test_a_damaged_or_newer_folder(folder, file, damage, message):
    content = (folder / file).read_bytes()
    (folder / file).unlink()
    if damage:
        (folder / file).write_bytes(damage(content))
    with pytest.raises(ac.FormatError, match=message):
        ac.load(folder)


def test_every_key_of_the_manifest_is_checked(folder):
    whole = json.loads((folder / "manifest.json").read_text())
    for key, value in itertools.product(whole.keys() - {"choices"}, (None, 7, "x/y", [], {})):
        for changed in (whole | {key: value}, {k: v for k, v in whole.items() if k != key}):
            (folder / "manifest.json").write_text(json.dumps(changed))
            with pytest.raises(ac.FormatError):
                ac.load(folder)


@on_x86
def test_a_version_1_manifest_still_opens_whole(tmp_path):
    folder = shutil.copytree(FIXTURE, tmp_path / "old")
    library = folder / "libsample.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, folder / "library.c"], check=True)
    digest = hashlib.sha256(library.read_bytes()).hexdigest()
    edit_manifest(folder, lambda manifest: manifest["checksums"].update(library=digest))

    kernel = ac.load(folder)
    assert kernel.inputs == (ac.Spec(("n", 3), "float32"), float, ac.Spec(("m", 1), "int8"))
    assert kernel.outputs == (ac.Spec(("n", 3), "bool"), ac.Spec((), "int64"))
    x, weights = X[:30].reshape(3, 10).T, np.arange(20, dtype="int8")[::-2, None]
    for each in (weights, weights[:1]):
        mask, count = kernel(x, 4.0, each)
        oracle.assert_same(mask, x < 8.5)
        assert count == (x < each).sum()
    with pytest.raises(ac.ShapeError, match="do not broadcast"):
        kernel(x, 4.0, weights[:2])
    again = kernel.export(tmp_path / "again") / "manifest.json"
    assert json.loads(again.read_text()) == json.loads((folder / "manifest.json").read_text())


# Names


@pytest.mark.parametrize(
    "name",
    [
        *("", "1st", "a b", "a-b", "../up", "f(){}//", "naïve", "a\n", "_start", "x" * 65, 5),
        *("int", "class", "main", "malloc", "floor", "size_t", "akg_run", "akg_entry", "AKG_OK"),
        *("NULL", "INT64_MAX", "NAN", "isnan", "errno", "akg_own_add", "RTLD_NOW", "dlopen"),
    ],
)
def test_a_name_that_c_cannot_take(tmp_path, name):
    with pytest.raises(ac.OptionError, match="name is"):
        less().export(tmp_path / "out", name)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("name", ["status", "frame", "relax"])
def test_a_name_that_the_library_uses_privately(tmp_path, name):
    oracle.assert_same(ac.load(less().export(tmp_path / "out", name))(X, 1.0), X < 1.0)


@needs("c++")
def test_python_names_cannot_break_the_c(tmp_path):
    def function(**named):
        return functools.reduce(operator.lt, named.values())

    function.__name__ = 'é"); system("x"); /*'
    sizes = ac.Spec(("int", "t", "status"), "int8")
    kernel = ac.compile(function, **{"*/ #error\n": sizes, "größe": ac.Spec(("c0",), "int8")})
    a, b = np.arange(24, dtype="int8").reshape(2, 3, 4), np.int8([9, 3, 20, 0])
    oracle.assert_same(kernel(a, b), a < b)
    (header,) = kernel.export(tmp_path / "out").glob("*.h")
    assert header.name == "ac_system_x.h"
    subprocess.run(["c++", "-fsyntax-only", "-Wall", "-Werror", "-x", "c++", header], check=True)


# Loading with NumPy alone


def test_load_needs_only_numpy_and_runs_on_threads(folder):
    printed = processes.run_python(
        f"""
        import os, sys

        class OnlyNumpy:
            def find_spec(self, name, path, target=None):
                if name.split(".")[0] not in (*sys.stdlib_module_names, "numpy", "akg_compare"):
                    raise ModuleNotFoundError(name, name=name)

        sys.meta_path.insert(0, OnlyNumpy())
        from concurrent.futures import ThreadPoolExecutor
        import numpy as np
        import akg_compare as ac

        kernel, x = ac.load({str(folder)!r}), np.arange(1 << 22, dtype="float32")
        ac.runtime._native.set_threads(3)
        before = len(os.listdir("/proc/self/task"))
        print(kernel(x, 1e6).sum(), len(os.listdir("/proc/self/task")) - before)
        with ThreadPoolExecutor(4) as pool:
            limits = range(0, 1 << 22, 99_999)
            print(list(pool.map(lambda n: kernel(x, float(n)).sum(), limits)) == list(limits))
        if not os.fork():
            os._exit(int(kernel(x, 7.0).sum()))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        """,
        AKG_COMPARE_HOME="",
        AKG_COMPARE_POOL_MB=0,  # It has a thread of its own.
    )
    assert printed.split() == ["1000000", "2", "True", "7"]


# Programs

FILTER = """
#include <stdio.h>
#include "ac_less.h"
static float x[1 << 21];
static uint8_t mask[1 << 21];
int main(void) {
  int64_t n = (int64_t)fread(x, sizeof *x, 1 << 21, stdin);
  int status = ac_less(x, 0.07, mask, n);
  if (status == AKG_WRONG_CPU) return puts("wrong CPU") < 0;
  fwrite(mask, 1, (size_t)n, stdout);
  return status;
}
"""


def check_filter(*command):
    x = np.resize(X, 2_000_003)
    assert output_of(*command, given=x.tobytes()) == (x < 0.07).tobytes()


@pytest.mark.parametrize(
    ("compiler", "suffix"),
    [(("cc", "-std=c99"), "c"), pytest.param(("c++", "-std=c++11"), "cpp", marks=needs("c++"))],
)
def test_a_program_links_with_only_the_c_library(folder, compiler, suffix):
    check_filter(build_program(FILTER, [folder], compiler, suffix))
    listed = output_of(shutil.which("readelf"), "-d", folder / "libac_less.so").decode()
    needed = re.findall(r"NEEDED.*\[(.*?)\.so", listed)
    assert "libc" in needed
    assert all(re.fullmatch("lib(c|m|dl|pthread|gcc_s)|ld-.*", each) for each in needed)


def test_two_exports_in_one_program(folder, tmp_path):
    other = ac.compile(ac.greater, ROW, 0.0).export(tmp_path / "other", "above")
    source = """
    #include <stdio.h>
    #include "ac_less.h"
    #include "above.h"
    int main(void) {
      float x[] = {1, 2, 3};
      uint8_t masks[6];
      int status = ac_less(x, 2, masks, 3) | above(x, 2, masks + 3, 3);
      fwrite(masks, 1, 6, stdout);
      return status;
    }
    """
    assert list(output_of(build_program(source, [folder, other]))) == [1, 0, 0, 0, 0, 1]


def test_dlclose_does_not_pull_the_code_from_under_the_threads(folder):
    source = f"""
    #include <dlfcn.h>
    #include <stdint.h>
    static float x[1 << 22];
    static uint8_t mask[1 << 22];
    int main(void) {{
      for (int round = 0; round < 50; round++) {{
        int (*less)(const float *, double, uint8_t *, int64_t);
        void *library = dlopen("{folder}/libac_less.so", RTLD_NOW);
        *(void **)&less = dlsym(library, "ac_less");
        if (less(x, 1, mask, 1 << 22) || dlclose(library)) return 1;
      }}
      return !dlopen("{folder}/libac_less.so", RTLD_NOW | RTLD_NOLOAD);
    }}
    """
    output_of(build_program(source, [folder.with_name("nothing to link")]))


@on_x86
@pytest.mark.parametrize(
    ("target", "registers", "enough", "too_old"),
    [
        ("x86-64-v2", "xmm", "Nehalem", "Conroe"),
        ("x86-64-v3", "ymm", "Haswell", "IvyBridge"),
        ("x86-64-v4", "zmm", None, "Haswell"),
    ],
)
@needs("qemu-x86_64")
def test_x86_levels(tmp_path, target, registers, enough, too_old):
    assert max(re.findall("[xyz]mm", less(target).source("asm"))) == registers
    program = build_program(FILTER, [less(target).export(tmp_path / "out")])
    qemu = shutil.which("qemu-x86_64")
    assert output_of(qemu, "-cpu", too_old, program, given=X.tobytes()) == b"wrong CPU\n"
    if enough:
        check_filter(qemu, "-cpu", enough, program)
    elif targets.host().name == target:
        check_filter(program)


@on_x86
def test_load_refuses_a_cpu_without_the_features(tmp_path, monkeypatch):
    folder = less("x86-64-v4").export(tmp_path / "out")
    monkeypatch.setattr(targets, "_cpu_has", lambda feature: feature != "avx512bw")
    with pytest.raises(ac.TargetError, match="this CPU lacks avx512bw"):
        ac.load(folder)
    with pytest.raises(ac.TargetError, match="this CPU lacks avx512bw"):
        ac.compile(ac.less, ROW, 0.0, target="x86-64-v4")(X, 1.0)


@on_x86
@needs("aarch64-linux-gnu-gcc", "qemu-aarch64")
def test_aarch64(tmp_path):
    def steps(ops, a, b):
        scaled = ops.add(ops.multiply(a, b), a)
        mask = ops.less(ops.astype(scaled, "float16"), b)
        return scaled, ops.maximum(a, b), ops.packbits(mask), ops.count(mask)

    kernel = ac.compile(lambda a, b: steps(ac, a, b), ROW, ROW, target="aarch64")
    folder = kernel.export(tmp_path / "out", "steps")
    with pytest.raises(ac.TargetError, match="it is for aarch64"):
        ac.load(folder)
    source = """
    #include <stdio.h>
    #include "steps.h"
    enum { N = 1 << 19 };
    static float in[2][N];
    static struct { float scaled[N], larger[N]; uint8_t bits[N / 8]; int64_t count; } out;
    int main(void) {
      if (!fread(in, sizeof in, 1, stdin)) return 99;
      int status = steps(in[0], in[1], out.scaled, out.larger, out.bits, &out.count, N);
      fwrite(&out, sizeof out, 1, stdout);
      return status;
    }
    """
    program = build_program(source, [folder], ["aarch64-linux-gnu-gcc"])
    operands = oracle.sample(np.random.default_rng(1), "float32", (2, 1 << 19))
    qemu = shutil.which("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu"
    content = output_of(*qemu, program, given=operands.tobytes())
    for wanted in map(np.atleast_1d, steps(oracle, *operands)):
        oracle.assert_same(np.frombuffer(content[: wanted.nbytes], wanted.dtype), wanted)
        content = content[wanted.nbytes :]


# Status codes


def test_statuses_of_bad_arguments(tmp_path):
    specs = ac.Spec(("n",), "int32"), ac.Spec(("m",), "int32"), 0
    call = c_function(ac.compile(lambda a, b, c: a // b + c, *specs), tmp_path / "out")
    a, b, out = np.int32([7, -7, 9]), np.int32([2, 2, 0]), np.zeros(3, "int32")
    assert call(a, b, 10, out, 3, 1) == OK
    assert out.tolist() == [13, 6, 14]
    assert call(None, None, 0, None, 0, 0) == OK
    assert call(a, b, 0, out, 3, 3) == DIVISION_BY_ZERO
    out[:] = 0
    for n, m in ((3, 2), (-1, 1), (1, -1), (2**63 - 1, 1), (-(2**63), -(2**63))):
        assert call(a, b, 0, out, n, m) == BAD_SIZE
    for pointers in ((None, b, 0, out), (a, b, 0, None), (a.ctypes.data + 1, b, 0, out)):
        assert call(*pointers, 2, 2) == BAD_POINTER
    assert call(a, b, 2**31, out, 2, 2) == OVERFLOW
    assert not out.any()


def test_a_temporary_too_large_to_allocate(tmp_path):
    specs = ac.Spec(("n", 1, 1), "int8"), ac.Spec(("m", 2), "int8")
    kernel = ac.compile(lambda a, b: ac.any(ac.count(a < b, axis=2) > 1), *specs)
    call, one = c_function(kernel, tmp_path / "out"), np.zeros(1, "int8")
    # The second takes 2**64 bytes, which is 0 in a C integer.
    for n, m in ((2**28, 2**28), (2**31, 2**30)):
        assert call(one, one, one, n, m) == OUT_OF_MEMORY
        with pytest.raises(MemoryError, match="does not fit in memory"):
            kernel(np.broadcast_to(one, (n, 1, 1)), np.broadcast_to(one, (m, 2)))


def test_the_c_function_for_cuda(cuda, tmp_path, monkeypatch):
    if not cuda.emulator:
        pytest.skip("changes the emulated GPU")
    # The product remembers a GPU's architecture, and must not learn one of those below.
    driver.target_of(0)
    architecture = emulator.variable(cuda.emulator, "architecture")
    monkeypatch.setattr(architecture, "value", 86)
    kernel = ac.compile(ac.greater_equal, ROW, 0.0, target="sm_86")
    x, out = cuda.put(X, np.zeros(X.size, bool), device=1)
    arguments = x.storage.address + x.offset, out.storage.address + out.offset

    def run(limit, device=1):
        # A library asks a GPU's architecture once, so each gets a new one.
        call = c_function(kernel, tmp_path / f"out{architecture.value}-{device}")
        return call(arguments[0], limit, arguments[1], X.size, device, 77)

    # The last is of a later family, and gets the PTX.
    for architecture.value in (86, 89, 120):
        assert run(architecture.value - 80) == OK
        oracle.assert_same(cuda.get(out), architecture.value - 80 <= X)
    where = [emulator.variable(cuda.emulator, each).value for each in ("device", "stream")]
    assert where == [1, 77]
    assert run(0, device=5) == 1000 + 101
    architecture.value = 80
    assert run(0) == WRONG_GPU
    with pytest.raises(ac.TargetError, match="for sm_86 and later"):
        cuda.run(ac.load(tmp_path / "out80-1"), X, 0.0)


def test_the_c_function_with_no_cuda_driver(cuda, tmp_path):
    if not cuda.emulator:
        pytest.skip("this machine has a driver")
    source = """
    #include "ac_less.h"
    int main(void) { return ac_less((float *)16, 0, (uint8_t *)16, 1, 0, 0) != 999; }
    """
    output_of(build_program(source, [less("sm_80").export(tmp_path / "out")]))


# Scalars

INTEGERS = (1, -1, 3, -7, 2**31, 2**53 + 1, -(2**53) - 1, 10**18 + 7, 2**63 - 1, -(2**63))
REALS = (0.1, -2.5, 3.0, 5e-324, 2.0**53, -(2.0**63), 2.0**63, 1e308, math.inf, -math.inf, math.nan)
RELATIONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)
ARITHMETIC = (operator.add, operator.sub, operator.mul, operator.truediv)


def on_integers(a, b):
    bits = (a & b, a | b, a ^ b, ~a, a % b)
    wide = (a + b, a - b, a * b, a // b, -a, abs(a), a * b + 2**100)
    return (*bits, a / b, a * a / b, a < b, *(each % 1_000_003 for each in wide))


def on_reals(a, b):
    return (*(each(a, b) for each in RELATIONS + ARITHMETIC), a // b, a % b, -a, abs(b))


def on_both(a, b):
    return (*(each(a, b) for each in RELATIONS), b < a, b >= a, a + b, a * b, a / b, b // a)


def on_complex(a, b):
    return (a == b, b != a, a + b, b - a, -b, abs(b))


@pytest.mark.parametrize(
    ("function", "lefts", "rights"),
    [
        (on_integers, (0, *INTEGERS), INTEGERS),
        (on_reals, (0.0, -0.0, *REALS), REALS),
        (on_both, INTEGERS, REALS),
        (on_complex, INTEGERS, (3 + 0j, 3 + 4j, 2.0**53 + 0j, complex(1, math.nan))),
    ],
)
def test_scalar_arithmetic_in_c_is_pythons(tmp_path, function, lefts, rights):
    kernel = ac.compile(function, lefts[0], rights[0])
    call = c_function(kernel, tmp_path / "out")
    outs = [np.zeros(1, spec.dtype) for spec in kernel.outputs]
    for a, b in itertools.product(lefts, rights):
        assert call(a, *((b.real, b.imag) if type(b) is complex else (b,)), *outs) == OK
        assert repr([out.item() for out in outs]) == repr(list(function(a, b))), (a, b)
    if function is not on_complex:
        assert call(lefts[-1], 0, *outs) == DIVISION_BY_ZERO


def test_a_scalar_outside_the_dtype_in_c(tmp_path):
    def function(x, limit, flag):
        return x < limit, ac.equal(x, limit, tolerance=2.5), (x > limit * limit * limit) & flag

    call = c_function(ac.compile(function, ac.Spec(("n",), "uint8"), 0, True), tmp_path / "out")
    x, outs = np.arange(256, dtype="uint8"), np.zeros((3, 256), bool)
    for limit in (-(2**40), -2, 0, 5, 255, 257, 2**40):
        assert call(x, limit, 256, *outs, 256) == OK
        expected = [(n < limit, abs(n - limit) < 2.5, n > limit**3) for n in range(256)]
        np.testing.assert_array_equal(outs.T, expected)
    assert call(x, 2**62, 1, *outs, 256) == OVERFLOW

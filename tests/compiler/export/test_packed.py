"""An export's packed entry, called through TVM's own FFI."""

import ctypes
import functools
import gc
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest
import tvm_ffi

import akg_compare as ac
from akg_compare import dtypes
from akg_compare.compiler.export import packed
from akg_compare.interop import dlpack
from akg_compare.ir.plan.commands import Status
from akg_compare.ir.plan.strided import View
from tests import emulator, oracle, processes
from tests.compiler.export.test_export import build_program, needs, on_x86
from tests.strict import fuse

NATIVE = processes.ROOT / "akg_compare/runtime/native"
FOLDER = tempfile.TemporaryDirectory()
X, ROW = np.arange(12, dtype="int32").reshape(4, 3), np.int32([2, -3, 5])


def library(function, *specs, **options):
    folder = Path(tempfile.mkdtemp(dir=FOLDER.name))
    return next(ac.compile(function, *specs, **options).export(folder).glob("*.so"))


def entry(function, *specs, **options):
    return tvm_ffi.load_module(library(function, *specs, **options))["main"]


def divide(x, row, offset):
    return x // row + offset


@functools.cache
def divider(target="cpu"):
    specs = ac.Spec(("n", "m"), "int32"), ac.Spec(("k",), "int32"), 0
    return library(divide, *specs, target=target)


@functools.cache
def filterer():
    return library(ac.filter, ac.Spec(("n",), "int32"), ac.Spec(("n",), "bool"))


@pytest.fixture
def call():
    return tvm_ffi.load_module(divider())["ac_divide"]


def described(like, address=None, device=(1, 0), shape=None, strides=None):
    """Returns a tensor with whatever description a producer might give."""
    view = View.dense(like.dtype.name, shape or like.shape)
    view = view._replace(strides=strides or view.strides)
    address = like.ctypes.data if address is None else address
    return tvm_ffi.from_dlpack(dlpack.lend(address, device, view, like))


def test_by_name_and_as_main_with_any_strides():
    module, wide = tvm_ffi.load_module(divider()), np.arange(96, dtype="int32").reshape(8, 12)
    repeated = described(ROW, shape=(4, 3), strides=(0, 1))
    for x in (X, np.asfortranarray(X), wide[::-2, 1::4], X[:1], X[:0], repeated):
        for name, row in (("ac_divide", ROW), ("main", ROW[::-1]), ("main", ROW[1:2])):
            out = np.zeros(x.shape, "int32")
            assert module[name](x, row, 7, out) is None
            oracle.assert_same(out, divide(np.from_dlpack(x), row, 7))


def test_torch_tensors(call):
    torch = pytest.importorskip("torch")
    out = torch.zeros(4, 3, dtype=torch.int32)
    call(torch.tensor(X.T.copy()).T, torch.tensor(ROW), True, out)
    oracle.assert_same(out.numpy(), divide(X, ROW, 1))


SHARED = np.ones(24, "int32")
WRONG = [
    ({"x": 3}, TypeError, r"x is an int, but the kernel takes Spec\(\('n', 'm'\), 'int32'\); pass"),
    ({"out": None}, TypeError, "out is None, but"),
    ({"offset": 0.5}, TypeError, "offset is a float, but the kernel takes an int; pass one"),
    ({"offset": ROW}, TypeError, "offset is a tensor"),
    ({"offset": "1"}, TypeError, "offset is neither"),
    ({"x": X.astype("int64")}, TypeError, "x is a tensor of int64, but .*; convert it"),
    ({"row": ROW.astype("uint32")}, TypeError, "row is a tensor of uint32"),
    ({"out": X > 0}, TypeError, "out is a tensor of bool"),
    ({"row": X}, ValueError, "row has rank 2, but .*; reshape it"),
    ({"row": ROW[:2]}, ValueError, r"x of shape \(4, 3\) and row of shape \(2,\) do not"),
    ({"out": X[:3] * 0}, ValueError, r"out has shape \(3, 3\), .* with n = 4, m = 3, k = 3; pass"),
    ({"out": np.asfortranarray(X)}, ValueError, "out has strides .*; pass a contiguous"),
    ({"out": described(X * 0, strides=(0, 1))}, ValueError, "out has strides"),
    (
        {"x": described(SHARED[:12].reshape(4, 3), SHARED.ctypes.data + 2)},
        ValueError,
        "x is not al",
    ),
    ({"x": described(X, 0)}, ValueError, "x has null data"),
    ({"x": described(X, shape=(-4, 3))}, ValueError, r"x has shape \(-4, 3\), with a negative"),
    ({"x": described(X, shape=(2**40, 2**40))}, ValueError, r"x has shape .* over 2\*\*62"),
    ({"x": described(X, strides=(2**62, 1))}, ValueError, "x has strides that reach outside"),
    ({"row": described(ROW, device=(2, 0))}, ValueError, "row is on a CUDA device, but .* the CPU"),
    ({"row": SHARED[13:10:-1], "out": SHARED[:12].reshape(4, 3)}, ValueError, "out overlaps row"),
    (dict.fromkeys(("x", "out"), SHARED[:12].reshape(4, 3)), ValueError, "out overlaps x"),
    ({"offset": 2**31}, "OverflowError", "a number, .* does not fit"),
    ({"offset": 2**127}, "OverflowError", "offset does not fit in 128 bits"),
    ({"row": ROW * 0}, "ZeroDivisionError", r"an integer divisor is zero .* row of shape \(3,\)"),
]


@pytest.mark.parametrize(("changed", "kind", "message"), WRONG)
def test_a_wrong_argument(call, changed, kind, message):
    given = {"x": X, "row": ROW, "offset": 0, "out": (out := np.zeros_like(X))} | changed
    is_known = isinstance(kind, type)
    with pytest.raises(kind if is_known else RuntimeError, match=f"^ac_divide: {message}") as error:
        call(*given.values())
    assert error.value.__tvm_ffi_error__.kind == (kind.__name__ if is_known else kind)
    assert kind == "ZeroDivisionError" or (SHARED.all() and not out.any())


def test_a_wrong_count(call):
    for count in (0, 3, 5):
        with pytest.raises(
            TypeError, match=f"4 arguments, but got {count}; pass x, row, offset, out"
        ):
            call(*[X] * count)


def test_every_status_has_an_error():
    worded_in_c = {Status.BAD_POINTER, Status.NO_ROOM, Status.CUDA_FAILED}
    assert set(Status) - worded_in_c <= set(packed._ERRORS)


def test_in_place_and_odd_names():
    names = '"); %s%n */ ??/ {0} \\', "größe\x019 9\0"
    row = ac.Spec(("n", 2), "float32")
    add = entry(lambda **named: ac.add(*named.values()), **dict.fromkeys(names, row))
    x, y = np.float32([[1, 2], [3, 4], [5, 6]]), np.ones((2, 2), "float32")
    add(x[:2], y, x[:2])
    assert x.tolist() == [[2, 3], [4, 5], [5, 6]]
    for other in (x[1:], x[:2].T):
        with pytest.raises(ValueError, match=re.escape(f"out overlaps {names[0]};")):
            add(other, y, x[:2])
    with pytest.raises(ValueError, match=re.escape(f"{names[1]!a} has shape (2, 2), but")):
        add(x, y, x * 0)


def test_scalars_of_each_type_and_several_outputs():
    def function(big, z, limit, flag, shift, bound):
        return (big < limit) & flag, z + shift, abs(z.real) < bound

    big, z = np.uint64([0, 2**63 + 4, 2**63 + 5]), np.complex64([1j, 0, 2, 0, 3 - 1j])[::2]
    specs = ac.Spec(("n",), "uint64"), ac.Spec(("n",), "complex64"), 0, True, 0j, 0.0
    call, outs = entry(function, *specs), [np.zeros(3, each) for each in "?F?"]
    for limit, flag, bound in ((2**63 + 5, True, 2.5), (-(2**70), True, 2), (9, False, 2**80)):
        call(big, z, limit, flag, 0.5, -2, bound, *outs)
        for out, wanted in zip(outs, function(big, z, limit, flag, 0.5 - 2j, bound), strict=True):
            oracle.assert_same(out, wanted)
    with pytest.raises(TypeError, match="flag is an int, but the kernel takes a bool"):
        call(big, z, 0, 1, 0.0, 0.0, 0.0, *outs)
    with pytest.raises(ValueError, match="out2 overlaps out0"):
        call(big, z, 0, True, 0.0, 0.0, 0.0, *outs[:2], outs[0])


def test_a_length_that_the_data_decides(backend):
    def function(x, bound):
        return x[x[:, 0] > bound], ac.count(x > bound), x[x > bound]

    call = entry(fuse(function), ac.Spec(("n", 3), "int32"), 0, target=backend.name)

    def run(bound, room):
        arrays = [X, np.zeros((4, 3), "int32"), np.zeros((), "int64"), np.zeros(room, "int32")]
        held = backend.put(*arrays) if backend.name == "cuda" else arrays
        x, *outs = map(tvm_ffi.from_dlpack, held)
        views = call(x, bound, *outs)
        assert [view.data_ptr() for view in views] == [outs[0].data_ptr(), outs[2].data_ptr()]
        assert [view.strides for view in views] == [(3, 1), (1,)]
        rows, count, kept = map(backend.get, held[1:]) if backend.name == "cuda" else held[1:]
        return rows[: views[0].shape[0]], count[()], kept[: views[1].shape[0]]

    for bound, room in ((4, 12), (4, 7), (99, 1)):
        for found, wanted in zip(run(bound, room), function(X, bound), strict=True):
            oracle.assert_same(found, wanted)
    with pytest.raises(ValueError, match="out2 has room for 6 elements, but the result has 7"):
        run(4, 6)


def test_one_found_length_is_a_tensor_that_keeps_its_memory():
    call = tvm_ffi.load_module(filterer())["main"]
    kept = call(ROW, ROW > 0, np.zeros(1 << 20, "int32"))
    gc.collect()
    assert np.from_dlpack(kept).tolist() == [2, 5]


@pytest.mark.exhaustive
def test_a_users_te_with_strides_and_a_scalar(backend):
    from tvm import te

    x, scale = te.placeholder((te.var("n", "int64"), 3), "int32", "x"), te.var("scale", "int32")
    axis = te.reduce_axis((0, 3))
    sums = te.compute(x.shape[:1], lambda i: te.sum(x[i, axis] * scale, axis), "sums")
    call = entry(te.create_prim_func([x, scale, ac.less(sums, 30)]), target=backend.name)
    held = [np.asfortranarray(X)[::-1], np.zeros(4, bool)]
    held = backend.put(*held) if backend.name == "cuda" else held
    call(tvm_ffi.from_dlpack(held[0]), 2, tvm_ffi.from_dlpack(held[1]))
    out = backend.get(held[1]) if backend.name == "cuda" else held[1]
    oracle.assert_same(out, X[::-1].sum(axis=1) * 2 < 30)


def test_cuda_runs_on_the_callers_stream(cuda):
    call = tvm_ffi.load_module(divider("cuda"))["main"]
    device = int(bool(cuda.emulator))
    held = cuda.put(np.asfortranarray(X), ROW, X * 0, ROW * 0, device=device)
    x, row, out, zeros = map(tvm_ffi.from_dlpack, held)
    with tvm_ffi.use_raw_stream(tvm_ffi.device("cuda", device), 77 * device):
        call(x, row, 7, out)
    if cuda.emulator:
        where = [emulator.variable(cuda.emulator, each).value for each in ("device", "stream")]
        assert where == [1, 77]
    oracle.assert_same(cuda.get(held[2]), divide(X, ROW, 7))
    with pytest.raises(RuntimeError, match="divisor is zero"):
        call(x, zeros, 7, out)
    with pytest.raises(ValueError, match="row is on the CPU, but the kernel is for CUDA"):
        call(x, ROW, 7, out)
    absent = [described(each.copy(), device=(2, 63)) for each in (X, ROW, X)]
    with pytest.raises(ValueError, match=f"row is on GPU 63, but x is on GPU {device}"):
        call(x, absent[1], 7, out)
    with pytest.raises(RuntimeError, match="CUDA failed with status 1101"):
        call(*absent[:2], 7, absent[2])


@pytest.mark.parametrize("is_registered", [False, True])
def test_relax(is_registered):
    import tvm
    from tvm import relax

    module, builder = tvm.runtime.load_module(str(divider())), relax.BlockBuilder()
    name = "tests.divide" if is_registered else "ac_divide"
    kinds = [relax.TensorType(each.shape, "int32") for each in (X, ROW)]
    x, row = map(relax.Var, ("x", "row"), kinds)
    with builder.function("graph", [x, row]):
        given = x, row, tvm.tirx.IntImm("int64", 7)
        builder.emit_func_output(builder.emit(relax.call_dps_packed(name, given, kinds[0])))
    graph = builder.get()
    if is_registered:
        tvm_ffi.register_global_func(name, module["main"], override=True)
    else:
        graph = graph.with_attr("external_mods", [module])
    machine = relax.VirtualMachine(tvm.compile(graph, target="llvm").mod, tvm.cpu())
    out = machine["graph"](tvm.runtime.tensor(X), tvm.runtime.tensor(ROW))
    oracle.assert_same(out.numpy(), divide(X, ROW, 7))


def test_a_python_with_only_tvm_ffi():
    printed = processes.run_python(
        f"""
        import ctypes, struct, sys

        class OnlyFfi:
            def find_spec(self, name, path, target=None):
                allowed = *sys.stdlib_module_names, "tvm_ffi", "typing_extensions"
                if name.split(".")[0] not in allowed:
                    raise ModuleNotFoundError(name, name=name)

        sys.meta_path.insert(0, OnlyFfi())
        # The library comes first, so it cannot have found the FFI when it was loaded.
        ctypes.CDLL({str(divider())!r})
        import tvm_ffi

        new, held = ctypes.pythonapi.PyCapsule_New, []
        new.restype = ctypes.py_object

        def tensor(values, *shape):
            held.append(sizes := (ctypes.c_int64 * len(shape))(*shape))
            data, axes = map(ctypes.addressof, (values, sizes))
            held.append(struct.pack("PiiiBBHP32x", data, 1, 0, len(shape), 0, 32, 1, axes))
            return tvm_ffi.from_dlpack(new(held[-1], b"dltensor", None))

        x, row, out = ((ctypes.c_int32 * 2)(*each) for each in ((9, -9), (2, 4), ()))
        call = tvm_ffi.load_module({str(divider())!r})["main"]
        call(tensor(x, 1, 2), tensor(row, 2), 1, tensor(out, 1, 2))
        try:
            call()
        except TypeError:
            print(*out)
        """
    )
    assert printed == "5 -2"


def test_a_program_that_links_it_and_passes_bare_tensors(tmp_path):
    folder = filterer().parent
    source = """
    #include <stdio.h>
    #include <tvm/ffi/c_api.h>
    #include "ac_filter.h"
    int main(void) {
      int32_t values[] = {0, 3, -1, 4}, out[3];
      uint8_t mask[] = {1, 0, 1};
      int64_t size = 3;
      DLTensor tensors[] = {{values, {kDLCPU, 0}, 1, {kDLInt, 32, 1}, &size, 0, 4},
                            {mask, {kDLCPU, 0}, 1, {kDLBool, 8, 1}, &size, 0, 0},
                            {out, {kDLCPU, 0}, 1, {kDLInt, 32, 1}, &size, 0, 0}};
      TVMFFIAny given[3], result = {0};
      for (int n = 0; n < 3; n++) given[n] = (TVMFFIAny){kTVMFFIDLTensorPtr, .v_ptr = tensors + n};
      if (__tvm_ffi_ac_filter(0, given, 3, &result) || result.type_index != kTVMFFITensor) return 1;
      DLTensor *kept = (DLTensor *)(result.v_obj + 1);
      printf("%d %ld %d %d", kept->data == out, kept->shape[0], out[0], out[1]);
      return TVMFFIObjectDecRef(result.v_obj);
    }
    """
    runtime = Path(tvm_ffi.libinfo.find_libtvm_ffi())
    command = ["cc", "-Wall", "-Werror", "-o", tmp_path / "main", filterer(), runtime]
    command += [f"-I{each}" for each in (*tvm_ffi.libinfo.include_paths(), folder)]
    command[3:3] = [f"-Wl,-rpath,{folder}:{runtime.parent}", "-x", "c", "-", "-x", "none"]
    subprocess.run(command, input=source, text=True, check=True)
    assert subprocess.check_output(tmp_path / "main", env={}) == b"1 2 3 4"


def test_a_process_with_no_ffi_gets_a_status():
    printed = processes.run_python(
        f"""
        import ctypes, os
        os.dup2(1, 2)
        print(ctypes.CDLL({str(divider())!r})["__tvm_ffi_main"](None, None, 0, None))
        """
    )
    assert re.fullmatch("TypeError: ac_divide: it takes 4 arguments.*\n-1", printed)


@on_x86
@pytest.mark.exhaustive
@needs("aarch64-linux-gnu-gcc", "qemu-aarch64")
@pytest.mark.parametrize(
    ("target", "uses_zig"), [("x86-64", True), ("aarch64", False), ("aarch64", True)]
)
def test_other_toolchains(tmp_path, target, uses_zig):
    folder = tmp_path / "out"
    processes.run_python(
        f"""
        import akg_compare as ac
        ac.compile(ac.less, ac.Spec(("n",), "int8"), 0.0, target={target!r}).export({str(folder)!r})
        """,
        AKG_COMPARE_HOME=tmp_path,
        **{"PATH": "", "CC": ""} if uses_zig else {},
    )
    source = """
    #include <stdio.h>
    #include <tvm/ffi/c_api.h>
    #include "ac_less.h"
    int main(void) {
      int8_t x[] = {1, 9, 5, 9, -1}, out[3];
      int64_t size = 3, stride = 2;
      DLTensor tensors[] = {{x, {kDLCPU, 0}, 1, {kDLInt, 8, 1}, &size, &stride, 0},
                            {out, {kDLCPU, 0}, 1, {kDLBool, 8, 1}, &size, 0, 0}};
      TVMFFIAny result = {0}, given[] = {{kTVMFFIDLTensorPtr, .v_ptr = tensors},
                                         {kTVMFFIInt, .v_int64 = 2},
                                         {kTVMFFIDLTensorPtr, .v_ptr = tensors + 1}};
      if (__tvm_ffi_ac_less(0, given, 3, &result)) return 1;
      printf("%d%d%d", out[0], out[1], out[2]);
      tensors[1].shape = &stride;
      return __tvm_ffi_ac_less(0, given, 3, &result) != -1;
    }
    """
    is_cross = target == "aarch64"
    compiler = ["aarch64-linux-gnu-gcc" if is_cross else "cc"]
    compiler += [f"-I{each}" for each in tvm_ffi.libinfo.include_paths()]
    command = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"] * is_cross
    command.append(build_program(source, [folder], compiler))
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == "101"
    assert "out has shape (2,), but the kernel takes Spec(('n',), 'bool') with n = 3" in done.stderr


def test_relax_gets_a_length_that_the_data_decides():
    import tvm
    from tvm import relax

    tvm_ffi.register_global_func("tests.keep", tvm_ffi.load_module(filterer())["main"], True)
    builder, arrays = relax.BlockBuilder(), (ROW, ROW > 0, ROW * 0)
    given = [relax.Var("given", relax.TensorType((3,), each.dtype.name)) for each in arrays]
    with builder.function("graph", given):
        kind = relax.TensorType(dtype="int32", ndim=1)
        kept = relax.call_pure_packed("tests.keep", *given, ty_args=kind)
        builder.emit_func_output(builder.emit(kept))
    machine = relax.VirtualMachine(tvm.compile(builder.get(), target="llvm"), tvm.cpu())
    assert machine["graph"](*map(tvm.runtime.tensor, arrays)).numpy().tolist() == [2, 5]


def test_our_declarations_are_those_of_the_installed_headers():
    constants = """CPU CUDA CUDA_HOST=CUDAHost CUDA_MANAGED=CUDAManaged INT=Int UINT=UInt
    FLOAT=Float BFLOAT=Bfloat COMPLEX=Complex BOOL=Bool E4M3FN=Float8_e4m3fn E5M2=Float8_e5m2"""
    same = {f"DL_{n.split('=')[0]}": f"kDL{n.split('=')[-1]}" for n in constants.split()}
    types = (
        "NONE=None INT=Int BOOL=Bool FLOAT=Float DL_TENSOR=DLTensorPtr TENSOR=Tensor BIG_INT=BigInt"
    )
    same |= {f"FFI_{n.split('=')[0]}": f"kTVMFFI{n.split('=')[1]}" for n in types.split()}
    assert {*same, "FFI_FUNCTIONS"} == {
        *re.findall(r"\b(?:DL|FFI)_\w+", (NATIVE / "ffi.h").read_text())
    }
    fields = {
        ("dl_tensor", "DLTensor"): """data device_type=device.device_type device=device.device_id
        rank=ndim code=dtype.code bits=dtype.bits lanes=dtype.lanes shape strides byte_offset""",
        ("ffi_loan", "DLManagedTensor"): "tensor=dl_tensor owner=manager_ctx deleter",
        ("ffi_any", "TVMFFIAny"): """type=type_index padding=zero_padding integer=v_int64
        real=v_float64 pointer=v_ptr""",
        ("ffi_bytes", "TVMFFIByteArray"): "data size",
    }
    for (ours, theirs), listed in fields.items():
        same[f"sizeof({ours})"] = f"sizeof({theirs})"
        for pair in (each.split("=") for each in listed.split()):
            same[f"offsetof({ours}, {pair[0]})"] = f"offsetof({theirs}, {pair[-1]})"
            same[f"sizeof((({ours} *)0)->{pair[0]})"] = f"sizeof((({theirs} *)0)->{pair[-1]})"
    same["offsetof(ffi_tensor, tensor)"] = "sizeof(TVMFFIObject)"
    checks = "".join(f'_Static_assert({a} == {b}, "{a}");\n' for a, b in same.items())
    # With their names for our structs, a declaration that differs is an error.
    source = f"""
    #include <stddef.h>
    #include <tvm/ffi/extra/c_env_api.h>
    #include "ffi.h"
    {checks}
    #define dl_tensor DLTensor
    #define ffi_loan DLManagedTensor
    #define ffi_any TVMFFIAny
    #define ffi_bytes TVMFFIByteArray
    #define DECLARE(result, name, ...) result TVMFFI##name(__VA_ARGS__); void *name = TVMFFI##name;
    FFI_FUNCTIONS(DECLARE)
    """
    folders = [f"-I{each}" for each in (*tvm_ffi.libinfo.include_paths(), NATIVE)]
    command = ["cc", "-fsyntax-only", "-w", *folders, "-x", "c", "-"]
    subprocess.run(command, input=source, text=True, check=True)
    runtime = ctypes.CDLL(tvm_ffi.libinfo.find_libtvm_ffi())
    names = re.findall(r"X\([^,]+, (\w+)", (NATIVE / "ffi.h").read_text())
    assert len(names) == 8
    assert all(hasattr(runtime, f"TVMFFI{name}") for name in names)
    # TVM has no name for a complex dtype.
    for name in set(dtypes.DTYPES) - set(dtypes.COMPLEX):
        theirs = tvm_ffi.dtype(name)
        assert (theirs.type_code, theirs.bits) == (dlpack.code_of(name), 8 * dtypes.itemsize(name))

"""The package works on other builds of Python, and beside other releases of its libraries."""

import sys
import types
from importlib import metadata

import pytest
from packaging.version import Version

import akg_compare as ac
from akg_compare import versions
from akg_compare.frontend import bytecode
from tests.processes import run_python
from tools.requirements import declared, requirements

DEVELOPERS_EXTRAS = ("bench", "examples", "lint", "docs", "exporters", "test")


def test_a_python_built_against_an_old_glibc_compiles_and_loads_kernels(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; vars(os).pop('memfd_create', None)")
    code = """
        import os, akg_compare as ac
        print(hasattr(os, "memfd_create"), ac.less([1, 3], 2))
    """
    output = run_python(code, PYTHONPATH=tmp_path, AKG_COMPARE_HOME=tmp_path)
    assert output == "False [ True False]"


def test_only_a_narrow_float_imports_ml_dtypes(tmp_path):
    """Its release 0.7.0 takes a second to import."""
    code = f"""
        import contextlib, io, runpy, sys
        import numpy as np, safetensors.numpy, akg_compare as ac
        from akg_compare.cli import main

        x, files = np.float32([1, 3]), [{str(tmp_path)!r} + n for n in ("/a.safetensors", "/b.npz")]
        safetensors.numpy.save_file({{"w": x}}, files[0])
        np.savez(files[1], w=x + 1)
        steps = [
            lambda: runpy.run_path("examples/demo.py")["count_in_range"](x, 0, 2),
            lambda: ac.less(x.astype("float16"), 2).sum(),
            lambda: ac.fuse(lambda x: x[x > 1].astype("float16").max(), strict=True)(x),
            lambda: main(["diff", *files]),
            lambda: main(["check", files[0]]),
            lambda: ac.astype(x, "bfloat16").dtype,
        ]
        for step in steps:
            with contextlib.redirect_stdout(io.StringIO()):
                result = step()
            print(result, "ml_dtypes" in sys.modules)
    """
    lines = ["1 False", "1 False", "3.0 False", "1 False", "0 False", "bfloat16 True"]
    assert run_python(code).splitlines() == lines


def test_the_table_of_oldest_releases_has_the_bounds_of_setup_cfg():
    needed = {}
    for module, release in sorted(versions.OLDEST.items(), key=lambda row: Version(row[1])):
        needed[module.partition(".")[0]] = release
    pins = {f"{package}=={release}" for package, release in needed.items()}
    assert pins <= {*requirements("oldest")}
    assert f"apache-tvm-ffi=={versions.FFI}" in declared()["install"]


def test_an_ffi_that_would_crash_is_refused(monkeypatch):
    monkeypatch.setattr(versions, "installed", lambda _: "0.1.16")
    with pytest.raises(ac.TargetError, match=r"needs apache-tvm-ffi 0\.1\.14\.post1, .*0\.1\.16"):
        versions.require_ffi("this")


def test_whatever_users_install_has_a_lower_bound():
    own = {name: each for name, each in declared().items() if name not in DEVELOPERS_EXTRAS}
    assert [each for group in own.values() for each in group if "=" not in each] == []


@pytest.mark.parametrize(
    ("version", "is_too_old"),
    {
        "2.9.1+cpu": True,
        "2.11.0": True,
        "2.12": False,
        "2.12.0a0+git1": False,
        "3.0": False,
    }.items(),
)
def test_releases_are_ordered_by_number(monkeypatch, version, is_too_old):
    monkeypatch.setitem(sys.modules, "torch", types.SimpleNamespace(__version__=version))
    assert versions.is_too_old("torch._dynamo") is is_too_old


@pytest.mark.parametrize(
    ("library", "suffix"), [("gguf", "gguf"), ("h5py", "h5"), ("onnx", "onnx")]
)
def test_an_old_reader_is_named_and_the_file_is_not_blamed(monkeypatch, tmp_path, library, suffix):
    installed = metadata.version(pytest.importorskip(library).__name__)
    monkeypatch.setitem(versions.OLDEST, library, "99")
    (path := tmp_path / f"model.{suffix}").write_bytes(b"never parsed")
    with pytest.raises(ac.FormatError, match=f"needs {library} 99 or later.* is {installed};"):
        ac.open_tensors(path)


def test_an_old_nanoarrow_is_given_no_column(monkeypatch):
    pa, nanoarrow = map(pytest.importorskip, ("pyarrow", "nanoarrow"))
    monkeypatch.setattr(nanoarrow, "__version__", "0.9.0")
    monkeypatch.delattr(nanoarrow, "c_array_stream")
    assert ac.less(pa.array([1, 3]), 2).tolist() == [True, False]
    for column in pa.array([1, None]), pa.array(["a"], pa.string_view()):
        with pytest.raises(ac.DTypeError, match=r"input1 .* needs nanoarrow 0\.10 or later"):
            ac.less(column, 2)


def test_an_old_jax_makes_plain_calls_and_is_refused_under_jit(monkeypatch):
    jax = pytest.importorskip("jax")
    monkeypatch.setattr(jax, "__version__", "0.5.3")
    assert ac.less(jax.numpy.array([1, 3]), 2).tolist() == [True, False]
    with pytest.raises(ac.TargetError, match=r"needs jax 0\.6\.2 or later, and this is 0\.5\.3"):
        jax.jit(ac.less)(1, 2)


@pytest.mark.exhaustive
def test_an_old_torch_makes_plain_calls_and_is_refused_where_it_traces():
    pytest.importorskip("torch")
    code = """
        import warnings, torch, torch._dynamo
        torch.__version__ = "2.6.0"
        warnings.simplefilter("error", RuntimeWarning)
        import akg_compare as ac

        x, low = torch.tensor([1.0, 3.0]), ac.fuse(lambda x: x < 2, strict=True)
        print(ac.less(x, 2).tolist(), low(x).tolist())
        compiled = [low, ac.isnan, lambda x: ac.less(x, 2), lambda x: ac.diff(x, x).ok]
        for function in torch.vmap(low), *(torch.compile(n, backend="eager") for n in compiled):
            try:
                function(x)
            except ac.TargetError as error:
                print(str(error).partition(" needs ")[2].partition(";")[0])
    """
    needs = [f"torch {each} or later, and this is 2.6.0" for each in ("2.8", *["2.12"] * 4)]
    assert run_python(code).splitlines() == ["[True, False] [True, False]", *needs]


def test_the_bytecode_of_each_python_reads_alike():
    from contextlib import suppress

    def guarded(x):
        with suppress(ValueError):
            return x

    assert bytecode.read(guarded.__code__).traits == {"handles"}
    assert not bytecode.read((lambda xs: all(x > 0 for x in xs)).__code__).traits
    assert bytecode.read((lambda x, y: x is y).__code__).traits == {"compares"}

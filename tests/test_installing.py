"""The package works on other builds of Python, and beside other releases of its libraries."""

from tests.processes import run_python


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
            lambda: ac.fuse(lambda x: x[x > 1].astype("float16").max())(x),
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

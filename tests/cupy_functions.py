"""CuPy's functions for its stand-in, laid out as in the real package. None takes a traced value."""

import types

import numpy as np

import akg_compare.frontend.fusion  # noqa: F401
from akg_compare.frontend.table import SPELLINGS

_PYTHON = """
def {name}({parameters}):
    raise TypeError(f"Unsupported type {{[*map(type, locals().values())]}}")
"""
# Where CuPy's differ from NumPy's, and a test depends on that.
_PARAMETERS = {"sum": "a, axis=None, dtype=None, out=None, keepdims=False"}


class ufunc:
    __module__ = "cupy._core._kernel"
    __slots__ = ("name",)

    def __init__(self, name):
        self.name = f"cupy_{name}"

    def __call__(self, *operands, **options):
        for each in (n for n in operands if hasattr(n, "__cupy_override_elementwise_kernel__")):
            return each.__cupy_override_elementwise_kernel__(self, *operands, **options)
        raise TypeError(f"Unsupported type {[*map(type, operands)]}")


def add_to(cupy):
    private = types.ModuleType("cupy._functions")
    private.cupy, private.numpy = cupy, np
    for name in (each[3:] for each in SPELLINGS if each[:3] == "np." and each.count(".") == 1):
        parameters = _PARAMETERS.get(name, "*arguments, **keywords")
        exec(_PYTHON.format(name=name, parameters=parameters), vars(private))
        is_ufunc = isinstance(getattr(np, name), np.ufunc)
        setattr(cupy, name, ufunc(name) if is_ufunc else getattr(private, name))
    exec(
        "def get_array_module(x): return cupy if type(x) is cupy.ndarray else numpy", vars(private)
    )
    vars(cupy).update(
        get_array_module=private.get_array_module, exp=ufunc("exp"), abs=cupy.absolute
    )
    vars(cupy).update({name: getattr(np, name) for name in ("float32", "int32", "nan", "inf")})
    cupy.empty = lambda shape: cupy.ndarray(shape, float, cupy.cuda.alloc(8), None)
    cupy.ndarray.ndim = property(lambda self: len(self.shape))

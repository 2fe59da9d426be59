"""The spec that a TE placeholder stands for."""

import itertools
import operator
import re
from collections.abc import Iterable

from tvm import ir, te, tirx

from akg_compare import dtypes
from akg_compare.errors import DTypeError, ShapeError
from akg_compare.interop.te_tensors import Complex
from akg_compare.ir.shapes.dims import MAX_NAME_LENGTH, Dim, Size, dim
from akg_compare.ir.shapes.spec import Spec
from akg_compare.te.tir.expressions import Expr

_ARITHMETIC = {tirx.Add: operator.add, tirx.Sub: operator.sub, tirx.Mul: operator.mul}
_ARITHMETIC |= {tirx.FloorDiv: operator.floordiv, tirx.FloorMod: operator.mod}


class Placeholders:
    """Gives each variable of a call one name, and no two variables the same."""

    def __init__(self, named: Iterable[str]) -> None:
        # A variable shares its own name with the call's specs, but a made-up one with nothing.
        self._named = set(named)
        self._sizes: dict[tirx.Var, Dim] = {}

    def spec(self, operand: te.Tensor | Complex, name: str) -> Spec:
        if isinstance(operand, Complex):
            real, imag = (self.spec(each, name) for each in (operand.real, operand.imag))
            if real != imag or real.dtype not in ("float32", "float64"):
                fix = "give them one shape, and both float32 or both float64"
                raise DTypeError(f"the parts of {name} are {real} and {imag}; {fix}")
            return Spec(real.shape, "complex64" if real.dtype == "float32" else "complex128")
        if not (isinstance(operand, te.Tensor) and isinstance(operand.op, te.PlaceholderOp)):
            fix = "to compile TE of your own, pass te.create_prim_func([...]) as the function"
            raise DTypeError(f"{name} is TE, but not a te.placeholder; {fix}")
        shape = [self._size(each, name) for each in operand.shape]
        return Spec(shape, dtypes.name_of(str(operand.dtype), name))

    def _size(self, size: Expr, name: str) -> Size:
        if isinstance(size, tirx.IntImm):
            return int(size)
        if isinstance(size, ir.Var):
            if size not in self._sizes:
                self._sizes[size] = dim(self._new_name(size.name))
            return self._sizes[size]
        if isinstance(size, tirx.Cast) and str(size.ty.dtype) == "int64":
            return self._size(size.value, name)
        if type(size) not in _ARITHMETIC:
            fix = "use whole numbers, te.var and + - * // %, or give the size a te.var of its own"
            raise ShapeError(f"a size of {name} has a {type(size).__name__} in it; {fix}")
        return _ARITHMETIC[type(size)](self._size(size.a, name), self._size(size.b, name))

    def _new_name(self, own: str) -> str:
        taken = {each.name for each in self._sizes.values()}
        stem = re.sub(r"\W|^(?=\d|$)", "_", own, flags=re.ASCII)
        if stem == own and own not in taken and len(own) <= MAX_NAME_LENGTH:
            return own
        made = (f"{stem[: MAX_NAME_LENGTH // 2]}_{number}" for number in itertools.count(2))
        return next(each for each in made if each not in taken | self._named)

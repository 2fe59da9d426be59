"""The adapter for TE tensors, and their form of a complex operand."""

import sys

from akg_compare.interop.adapter import Adapter, Place, Tensor


class Complex:
    """A complex tensor as two TE tensors of one shape, both float32 or both float64.

    Inside `te.compute`, the two are scalar expressions.

    >>> from tvm import te
    >>> z = ac.Complex(te.placeholder((4,), "float32"), te.placeholder((4,), "float32"))
    >>> str(ac.equal(z, 1j).dtype)
    'bool'
    """

    __slots__ = ("imag", "real")

    def __init__(self, real: Tensor, imag: Tensor) -> None:
        self.real, self.imag = real, imag

    def __repr__(self) -> str:
        return f"Complex({self.real!r}, {self.imag!r})"


class TE(Adapter):
    array_type, home = ("tvm.te", "Tensor"), Place.TE

    def recognises(self, value: object) -> bool:
        return isinstance(value, Complex) or super().recognises(value) or _is_expression(value)

    def is_whole(self, value: object) -> bool:
        """Say whether an operand is a tensor, and not a scalar expression such as `a[i]`."""
        return super().recognises(value.real if isinstance(value, Complex) else value)


def _is_expression(value: object) -> bool:
    if not (type(value).__module__.startswith("tvm.") and (tvm := sys.modules.get("tvm"))):
        return False
    # A slice and `x == y` become expressions only when they are asked to.
    lazy = sys.modules["tvm_ffi"].ObjectConvertible
    return isinstance(value, (tvm.ir.Expr, tvm.tirx.IterVar, lazy))

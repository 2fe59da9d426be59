"""The adapter for TE tensors, and their form of a complex operand."""

from typing import Any

from akg_compare.interop.adapter import Adapter, Place


class Complex:
    """A complex tensor as two TE tensors of one shape, both float32 or both float64.

    >>> from tvm import te
    >>> z = ac.Complex(te.placeholder((4,), "float32"), te.placeholder((4,), "float32"))
    >>> str(ac.equal(z, 1j).dtype)
    'bool'
    """

    __slots__ = ("imag", "real")

    def __init__(self, real: Any, imag: Any) -> None:
        self.real, self.imag = real, imag

    def __repr__(self) -> str:
        return f"Complex({self.real!r}, {self.imag!r})"


class TE(Adapter):
    array_type = ("tvm.te", "Tensor")

    def recognises(self, value: Any) -> bool:
        return isinstance(value, Complex) or super().recognises(value)

    def place(self, value: Any) -> Place:
        return Place.TE

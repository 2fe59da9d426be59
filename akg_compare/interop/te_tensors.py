"""The adapter for TE tensors, and their form of a complex operand."""

from akg_compare.interop.adapter import Adapter, Place, Tensor


class Complex:
    """A complex tensor as two TE tensors of one shape, both float32 or both float64.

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
        return isinstance(value, Complex) or super().recognises(value)

"""A complex operand on the TE side."""

from __future__ import annotations

from typing import Any


class Complex:
    """A complex tensor as two TE tensors of one shape, both float32 or both float64.

    >>> from tvm import te
    >>> z = ac.Complex(te.placeholder((4,), "float32"), te.placeholder((4,), "float32"))
    >>> str(ac.equal(z, 1j).dtype)
    'bool'
    """

    __slots__ = ("imag", "real")

    def __init__(self, real: Any, imag: Any) -> None:
        self.real = real
        self.imag = imag

    def __repr__(self) -> str:
        return f"Complex({self.real!r}, {self.imag!r})"

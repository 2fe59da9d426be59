"""What an adapter does. Its defaults are the rule for a kind of operand that has none of its own.

That rule: whatever NumPy can convert is read as NumPy converts it, and gives NumPy results. It is
refused if the conversion would lose a mask, or could not be a dense array of one dtype.
"""

import enum
import itertools
import sys
from typing import Any

import numpy as np

from akg_compare.errors import DTypeError
from akg_compare.ir.shapes.rules import MAX_RANK

Array = np.ndarray[Any, Any]
# An array of an adapter's library. That is never imported, so its class cannot be named.
Tensor = Any


class Place(enum.IntEnum):
    """Where an operand's elements are. A call goes the way of its highest."""

    # TRACED is wherever only its framework can reach them, if they exist yet.
    HOST, GPU, TRACED, DASK, TE = range(5)


class Adapter:
    """Recognises one kind of array, views it, and gives results back as that kind."""

    # The module and the name of its class. An adapter never imports its library.
    array_type = ("", "")
    # The function, by name, that takes over a call on a TRACED operand.
    traced_call = ""
    # Where its arrays are, if that is the same for all of them.
    home = Place.HOST

    def recognises(self, value: object) -> bool:
        module, name = self.array_type
        return isinstance(value, getattr(sys.modules.get(module), name, ()))

    def place(self, value: Tensor) -> Place:
        return self.home

    def readable(self, value: Tensor, name: str) -> Tensor:
        """Return an operand as one whose values are in one place, for Python to read."""
        return value

    def to_numpy(self, value: Tensor, name: str) -> Array:
        """Return an operand in host memory as an array, in the same memory if that can be."""
        if hasattr(value, "nnz"):
            raise DTypeError(f"{name} is sparse; make it a dense array first")
        try:
            array = None if _holds_masked(value) else np.asanyarray(value)
        except ValueError as error:
            fix = "make its rows equally long"
            raise DTypeError(f"{name} is ragged or nested too deep; {fix} ({error})") from None
        except (TypeError, RuntimeError) as error:
            if not isinstance(value, list | tuple):
                raise
            fix = "stack it in its own library, and detach it"
            raise DTypeError(
                f"{name} holds a tensor that is traced or needs gradients; {fix}"
            ) from error
        if array is None or (_holds_masked(array) and np.ma.is_masked(array)):
            fix = "pass its .filled(value) or .data"
            raise DTypeError(f"{name} has nulls, and their mask would be lost; {fix}")
        return np.asarray(array)

    def give(self, model: Tensor, result: Tensor) -> Tensor:
        """Return a NumPy result as the kind of `model`."""
        return result

    def check_out(self, out: Tensor) -> None:
        """Refuse an `out=` that a kernel may not write."""
        if not hasattr(out, "__dlpack__") or isinstance(out, np.generic):
            raise DTypeError(f"out must be an array or a tensor, not {type(out).__name__}")

    def mark_written(self, out: Tensor) -> None:
        """Tell the library that a kernel has written to `out`."""


def _holds_masked(value: object) -> bool:
    masked = getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())
    level = [value]
    for _ in range(MAX_RANK + 1 if masked else 0):
        kinds = set(map(type, level))
        if any(issubclass(kind, masked) for kind in kinds):
            return True
        if not any(issubclass(kind, list | tuple) for kind in kinds):
            break
        rows = {id(row): row for row in level if isinstance(row, list | tuple)}
        level = list(itertools.chain.from_iterable(rows.values()))
    return False

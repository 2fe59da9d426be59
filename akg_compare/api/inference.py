"""`infer`: what a call would give, with nothing compiled."""

from collections.abc import Callable
from typing import Any

from akg_compare.frontend import signatures
from akg_compare.ir.inference import inferred


def infer(function: Callable[..., object], /, *specs: object, **options: object) -> Any:
    """Return the result's spec, or a tuple of them, with nothing compiled.

    `function` is an operator or a fused function. `specs` has a `Spec`, an array or a Python scalar
    for each operand, and `options` are its keywords, such as `axis`. Each result is an `Inferred`,
    which also says which input axis feeds each of its axes.

    >>> mask = ac.infer(ac.less_equal, ac.Spec(("h", "w", 3), "uint8"), ac.Spec((3,), "uint8"))
    >>> mask == ac.Spec(("h", "w", 3), "bool"), mask.input_axes(-1)
    (True, (2, 0))
    """
    call = signatures.trace(function, specs, options)
    results = inferred(call.program, call.inputs)
    return tuple(results) if call.is_tuple else results[0]

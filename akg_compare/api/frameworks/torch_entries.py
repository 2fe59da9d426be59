"""The functions by which compiled code enters this package, and their refusal on an old torch."""

import inspect

import torch

from akg_compare import versions
from akg_compare.api import (
    aggregates,
    arithmetic,
    comparisons,
    lookups,
    order,
    reductions,
    selections,
)
from akg_compare.errors import TargetError
from akg_compare.frontend.fusion import Fused
from akg_compare.interop import kinds

OPERATORS = [
    value
    for module in (aggregates, arithmetic, comparisons, lookups, order, reductions, selections)
    for name, value in vars(module).items()
    if inspect.isfunction(value) and value.__globals__ is vars(module) and name[0] != "_"
]


class OldTorchError(TargetError, AssertionError):
    """Dynamo lets an AssertionError through, and reports any other as a bug of its own."""


def refuse() -> None:
    """Have `torch.compile` raise our error where it meets one of our functions."""

    @torch.compiler.assume_constant_result
    def check() -> None:
        versions.require("torch._dynamo", "a call under torch.compile", OldTorchError)

    def call(*_: object, **__: object) -> None:
        check()

    # `diff`, and an operator that is compiled by itself, are met at their first operand.
    for entry in (*OPERATORS, Fused.__call__, Fused.__get__, kinds.place_of, kinds.adapter_of):
        vars(entry)["_torchdynamo_inline"] = call

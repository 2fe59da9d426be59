"""Tells `torch.compile` when a fused function no longer gives the trace that a graph holds."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType

import numpy as np
import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import NewGlobalVariable, UserDefinedObjectVariable
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.utils._python_dispatch import _disable_current_modes

from akg_compare.api.frameworks import torch_calls
from akg_compare.errors import TraceError
from akg_compare.frontend.captures import Captures, contents
from akg_compare.frontend.fusion import Fused
from akg_compare.frontend.reach import Reach
from akg_compare.frontend.tracing import Array
from akg_compare.interop.torch_tensors import SYMBOLIC, hint


class Watch:
    """As in a plain call, a function is traced again unless all that it reads can be watched."""

    def __init__(self, fused: Fused, has_plain_arguments: bool, call: Callable[[], object]) -> None:
        self._captures = Captures(fused._function) if has_plain_arguments else Captures()
        self._call = call
        self._trace, self._captured = self._rehearse()
        self._states = [*map(_state, self._captured)]

    @staticmethod
    def examples(leaves: Sequence[Array]) -> list[Array]:
        """Return operands like these that hold nothing."""

        def example(leaf: Array) -> Array:
            if not isinstance(leaf, torch.Tensor):
                return hint(leaf) if type(leaf).__name__ in SYMBOLIC else leaf
            layout = [*map(hint, leaf.shape)], [*map(hint, leaf.stride())]
            options = {"dtype": leaf.dtype, "requires_grad": leaf.requires_grad}
            return torch.empty_strided(*layout, device="meta", **options)

        with _unobserved():
            return [*map(example, leaves)]

    def holds(self) -> bool:
        if self._captures.are_unchanged():
            return True
        trace, captured = self._rehearse()
        pairs = zip(self._captured, captured, strict=True)
        is_same = trace == self._trace and self._states == [*map(_state, self._captured)]
        return is_same and all(old is new or _equal(old, new) for old, new in pairs)

    def _rehearse(self) -> tuple[str, Sequence[Array]]:
        token = torch_calls.rehearsing.set(True)
        try:
            # An error is for the call itself to raise.
            with _unobserved(), contextlib.suppress(Exception):
                self._call()
        except torch_calls.Rehearsed as end:
            results, staged = end.args
            kinds = [slot.kind for slot in staged.slots]
            return repr((staged.program, kinds, results[3:])), results.captured
        finally:
            torch_calls.rehearsing.reset(token)
        return "", ()


def check_assignments(fused: Fused, arguments: Sequence[object]) -> None:
    """The compiler puts off assignments until the graph has run, so a trace would not see them."""
    effects = InstructionTranslator.current_tx().output.side_effects
    reach = Reach(fused._function)
    roots = (fused._function, *reach.variables, *reach.values.values(), *arguments)
    read = {id(each): each for each in roots}
    for each in (pending := [*read.values()]):
        # A module keeps its submodules in a dict of their own.
        held = {**getattr(each, "__dict__", {})}
        held |= each._modules if isinstance(each, torch.nn.Module) else {}
        cells = each.__closure__ or () if isinstance(each, FunctionType) else ()
        for inner in (*cells, *(held[name] for name in reach.names if name in held)):
            if id(inner) not in read:
                pending.append(read.setdefault(id(inner), inner))
    tracked = (effects.id_to_variable.get(key) for key in read)
    is_stale = any(each is not None and effects.is_modified(each) for each in tracked)
    for holder, names in effects.store_attr_mutations.items():
        if isinstance(holder, NewGlobalVariable):
            is_stale |= not reach.names.isdisjoint(names)
        elif isinstance(holder, UserDefinedObjectVariable):
            is_stale |= id(holder.value) in read
    if is_stale:
        raise TraceError(
            f"{fused!r} reads a variable or an object that the compiled code assigns before the "
            "call; pass its value as an argument"
        )


@contextlib.contextmanager
def _unobserved() -> Iterator[None]:
    with _disable_current_modes(), temporarily_clear_interpreter_stack():
        yield


def _state(captured: Array) -> object:
    """A compiler may write a constant's values into its code, so a write to one is a change."""
    if isinstance(captured, np.ndarray):
        return hash(contents(captured))
    is_counted = isinstance(captured, torch.Tensor) and not captured.is_inference()
    return (captured._version, captured.data_ptr()) if is_counted else None


def _equal(old: Array, new: Array) -> bool:
    """A function may make an array anew each time that it is traced."""
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        old, new = (n.detach().cpu().flatten().contiguous().view(torch.uint8) for n in (old, new))
        return torch.equal(old, new)
    return type(old) is type(new) and isinstance(old, np.ndarray) and contents(old) == contents(new)

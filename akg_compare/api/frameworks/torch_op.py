"""`akg_compare::run`, the one custom op of torch's that every traced call becomes."""

import functools
from collections.abc import Sequence

import torch
from torch import SymInt, Tensor

from akg_compare import versions
from akg_compare.api.frameworks import text
from akg_compare.api.frameworks.staged import Replay, evaluated
from akg_compare.errors import ShapeError
from akg_compare.frontend.tracing import Array
from akg_compare.interop import kinds, torch_tensors
from akg_compare.ir.shapes.dims import ARITHMETIC, Shape, dim

versions.require("torch", "a call on tensors that torch traces, wraps or distributes")

_library = torch.library.Library("akg_compare", "DEF")
_library.define("run(str call, Tensor[] tensors) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag])
run = torch.ops.akg_compare.run.default


def _broadcast(one: SymInt, other: SymInt) -> SymInt:
    """As in torch's own rules, a size that the data decides is taken not to be 1."""
    is_known = torch.fx.experimental.symbolic_shapes.guard_or_false
    if is_known(one == 1) or is_known(other == 1):
        return other if is_known(one == 1) else one
    if is_known(one != other):
        raise ShapeError(f"sizes {one} and {other} do not broadcast; make them equal, or one 1")
    torch._check(one == other)
    return one


OPERATORS = ARITHMETIC | {"max": torch.sym_max, "min": torch.sym_min, "broadcast": _broadcast}


def named(shapes: Sequence[Shape]) -> tuple[list[Shape], dict[str, SymInt]]:
    """Return shapes with our symbols for torch's dynamic sizes, and what each stands for."""
    found = {str(n): n for shape in shapes for n in shape if isinstance(n, SymInt)}
    ours = {text: dim(f"dynamic{at}") for at, text in enumerate(found)}
    own = [tuple(ours.get(str(n)) if str(n) in ours else int(n) for n in each) for each in shapes]
    return own, {str(ours[text]): size for text, size in found.items()}


def device_of(tensors: Sequence[Tensor]) -> torch.device:
    """Scalars may stay on the CPU beside tensors that are elsewhere."""
    return next((each.device for each in tensors if each.device.type != "cpu"), tensors[0].device)


@functools.lru_cache(maxsize=1024)
def _replay(call: str) -> Replay:
    return Replay(text.parsed(call))


def _compute(call: str, tensors: list[Tensor]) -> list[Tensor]:
    replay, tensors = _replay(call), [n.detach() if n.requires_grad else n for n in tensors]
    with torch_tensors.allocating():
        if not replay.staged.loops:
            # The shape rule has promised C order.
            return [_tensor(each, tensors).contiguous() for each in replay.run(tensors)]
        results = _empty(call, tensors)
        for index, parts in replay.turns(tensors):
            for whole, part in zip(results, replay.run(parts), strict=True):
                whole[index] = _tensor(part, tensors)
        return results


def _tensor(result: Array, tensors: Sequence[Tensor]) -> Tensor:
    """A call on Python scalars alone gives NumPy's."""
    if isinstance(result, Tensor):
        return result
    return kinds.TORCH.give(None, result).to(device_of(tensors))


def _empty(call: str, tensors: list[Tensor]) -> list[Tensor]:
    staged, (given, symbols) = _replay(call).staged, named([each.shape for each in tensors])

    def value_of(name: str) -> SymInt:
        if name not in symbols:
            symbols[name] = torch.library.get_ctx().new_dynamic_size()
        return symbols[name]

    shapes = ([evaluated(n, value_of, OPERATORS) for n in each] for each in staged.shapes(given))
    return [
        torch.empty(shape, dtype=getattr(torch, dtype), device=device_of(tensors))
        for shape, dtype in zip(shapes, staged.dtypes, strict=True)
    ]


def _mapped(
    _: object, axes: tuple[None, list[int | None]], call: str, tensors: list[Tensor]
) -> tuple[list[Tensor], list[int]]:
    is_mapped = [axis is not None for axis in axes[1]]
    moved = [n if at is None else n.movedim(at, 0) for n, at in zip(tensors, axes[1], strict=True)]
    given, _ = named([each.shape[has:] for each, has in zip(moved, is_mapped, strict=True)])
    results = run(text.written(_replay(call).staged.batched(given, is_mapped)), moved)
    return results, [0] * len(results)


_library.impl("run", _compute, "CompositeExplicitAutograd")
torch.library.register_fake(run, _empty, lib=_library)
torch.library.register_vmap(run, _mapped, lib=_library)
torch_tensors.open_short_way(torch)

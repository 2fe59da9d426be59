"""Tensors described without memory, and how torch fills them on their device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.operands import Shape

# Writes into a tensor, given the operands before it.
Fill = Callable[[Any, list[Any]], Any]


def between(low: int, high: int) -> Fill:
    """Fill with uniform values from `low` up to, but without, `high`."""

    def fill(tensor: Any, earlier: list[Any]) -> Any:
        is_inexact = tensor.is_floating_point() or tensor.is_complex()
        return (tensor.uniform_ if is_inexact else tensor.random_)(low, high)

    return fill


def constant(values: Sequence[float]) -> Fill:
    return lambda tensor, _: tensor.copy_(tensor.new_tensor(values))


def first_operand(noise: float = 0.0, changed: float = 0.0, changed_at: int | None = None) -> Fill:
    """Fill with the first operand: with relative noise, and a share or one index made larger."""

    def fill(tensor: Any, earlier: list[Any]) -> None:
        tensor.uniform_().mul_(noise).add_(1).mul_(earlier[0])
        if changed:
            tensor += tensor.real.new_empty(tensor.shape).uniform_() < changed
        if changed_at is not None:
            tensor[min(changed_at, len(tensor) - 1)] += 1

    return fill


def logits(tensor: Any, earlier: list[Any]) -> None:
    tensor.normal_(0, 3)


def labels(tensor: Any, earlier: list[Any]) -> None:
    """Every second label is the first operand's best class."""
    tensor.random_(0, earlier[0].shape[1])
    tensor[::2] = earlier[0][::2].argmax(1)


def hundredths(tensor: Any, earlier: list[Any]) -> None:
    tensor.random_(0, 11).div_(100)


def positions(tensor: Any, earlier: list[Any]) -> None:
    tensor.copy_(tensor.fill_(1).cumsum(0) - 1)


def documents(tensor: Any, earlier: list[Any]) -> None:
    tensor.copy_(tensor.random_(0, 9).sort().values)


def permutation(tensor: Any, earlier: list[Any]) -> None:
    """No index repeats, since torch's scatter does not say which write would win."""
    tensor.copy_(tensor.random_().argsort())


def boxes(tensor: Any, earlier: list[Any]) -> None:
    """In whole pixels, so that areas are exact under a peer's fused multiply-add."""
    tensor.random_(0, 512)
    tensor[:, 2:] = tensor[:, :2] + tensor[:, 2:] // 2 + 16


@dataclass(frozen=True)
class Tensor:
    """A tensor operand. Any other operand is a Python scalar that stands for itself."""

    dtype: str
    shape: Shape
    fill: Fill = between(0, 1)  # noqa: RUF009
    is_transposed: bool = False

    def empty(self, device: str) -> Any:
        import torch

        shape = self.shape[::-1] if self.is_transposed else self.shape
        tensor = torch.empty(shape, dtype=getattr(torch, self.dtype), device=device)
        return tensor.T if self.is_transposed else tensor


Operand = Tensor | int | float


def draw(operands: Sequence[Operand], device: str) -> list[Any]:
    """Return torch tensors, made on the device from a fixed seed."""
    import torch

    torch.manual_seed(0)
    drawn: list[Any] = []
    for operand in operands:
        value = operand.empty(device) if isinstance(operand, Tensor) else operand
        if isinstance(operand, Tensor):
            operand.fill(value, drawn)
        drawn.append(value)
    return drawn

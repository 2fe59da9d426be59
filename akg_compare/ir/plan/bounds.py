"""Proves that a command stays inside its allocation, so that most calls need not check it."""

import functools
from collections import Counter
from collections.abc import Iterator

from akg_compare.ir.plan.commands import Code, Command, Extent, Number, at_most, compute

# The coefficient of each product of unknowns, which are numbered. The constant's product is ().
Polynomial = dict[tuple[int, ...], int]

_MOST_TERMS = 256
_ALLOCATIONS = (Code.ALLOCATE, Code.ASK, Code.SCRATCH)
# The inputs that reach an allocation or an index into it are sizes.
_NEVER_NEGATIVE = (Code.INPUT, Code.READ, Code.LESS, Code.EQUAL)


class Bounds:
    """Expands numbers as polynomials, in which an array's address and its sizes cancel."""

    def __init__(self) -> None:
        self._unknowns: list[Command] = []
        self._numbers: dict[object, int] = {}
        self._expanded = functools.cache(self._expand)

    def blocks(self, address: Number) -> list[Command]:
        """Return the allocation that a number points into, and any that stands in for it."""
        if not isinstance(address, Command):
            return []
        if address.code is Code.ADD:
            return [block for each in address.operands for block in self.blocks(each)]
        return [address] if address.code in _ALLOCATIONS else []

    def doubts(self, extent: Extent, blocks: list[Command]) -> Iterator[Number]:
        """Yield the conditions that keep an extent inside its blocks, unless they are proved."""
        start = sum(blocks[1:], blocks[0])
        low, high = extent.address, extent.address + extent.nbytes
        for count, stride in extent.loops:
            reach = (count - 1) * stride
            if self._is_never_negative(stride):
                high += reach
            elif self._is_never_negative(stride * -1):
                low += reach
            else:
                low += compute(Code.MINIMUM, reach, 0)
                high += compute(Code.MAXIMUM, reach, 0)
        for slack in (low - start, start + blocks[0].operands[0] - high):
            if not self._is_never_negative(slack):
                yield 0 if self._expanded(slack).keys() == {()} else at_most(0, slack)

    def _is_never_negative(self, number: Number) -> bool:
        return all(
            factor > 0 and all(self._is_natural(self._unknowns[n]) for n in product)
            for product, factor in self._expanded(number).items()
        )

    def _is_natural(self, unknown: Command) -> bool:
        signs = map(self._is_never_negative, unknown.operands)
        if unknown.code in (Code.MAXIMUM, Code.MINIMUM, Code.FLOOR_DIVIDE):
            return any(signs) if unknown.code is Code.MAXIMUM else all(signs)
        return unknown.code in _NEVER_NEGATIVE

    def _expand(self, number: Number) -> Polynomial:
        if not isinstance(number, Command):
            return {(): number} if number else {}
        key: object = number
        if Code.ADD <= number.code <= Code.SELECT:
            parts, total = [*map(self._expanded, number.operands)], Counter[tuple[int, ...]]()
            if number.code is Code.MULTIPLY and len(parts[0]) * len(parts[1]) <= _MOST_TERMS:
                for one, factor in parts[0].items():
                    for other, own in parts[1].items():
                        total[tuple(sorted(one + other))] += factor * own
            elif number.code in (Code.ADD, Code.SUBTRACT):
                total.update(parts[0])
                (total.update if number.code is Code.ADD else total.subtract)(parts[1])
            if total:
                return {product: factor for product, factor in total.items() if factor}
            # Steps that are written alike are one unknown.
            key = number.code, *(frozenset(each.items()) for each in parts)
        if self._numbers.setdefault(key, len(self._unknowns)) == len(self._unknowns):
            self._unknowns.append(number)
        return {(self._numbers[key],): 1}

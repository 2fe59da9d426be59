"""Weighs what recording a call costs against what its passes save.

Both are estimated from counts and sizes, as KiB moved to or from memory, so they are repeatable.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from akg_compare.frontend.stepwise.recordable import QUANTILES, RANKING, Step, size_of
from akg_compare.frontend.table import words
from akg_compare.frontend.tracing import Array

# Their last bits rest on the order of addition.
_SUMS = words("sum mean std var prod norm vector_norm nansum nanmean nanstd nanvar bincount")
_REDUCTIONS = (
    _SUMS
    | QUANTILES
    | words("""min max amin amax nanmin nanmax ptp argmin argmax any all
    count count_nonzero first allclose array_equal""")
)
_MASKS = words("""< <= > >= == != less less_equal greater greater_equal equal not_equal lt le gt
    ge eq ne isnan isinf isfinite isposinf isneginf signbit logical_and logical_or logical_xor
    logical_not isclose isin""")
# NumPy takes several passes for each of these, or a branch for each element.
_SLOW = words("""where assignment isclose allclose isin digitize searchsorted nan_to_num std var
    nansum nanmean nanstd nanvar""")
# A smaller temporary stays in the cache, where it costs about half as much.
_CACHED_BYTES = 3 << 20


class Gain(NamedTuple):
    saved: int
    has_sum: bool


def gain_of(steps: Sequence[Step], inputs: Mapping[int, Array], wanted: Collection[int]) -> Gain:
    """Estimate what fusing steps saves: the writing and the reading of their temporaries."""
    sizes = {slot: (size_of(n), getattr(n, "itemsize", 0)) for slot, n in inputs.items()}
    saved, has_sum = 0, False
    for step in steps:
        count, width = max([sizes[each] for each in step.reads])
        name = step.name.rpartition(".")[2]
        # NumPy widens each flag or byte that it adds up.
        is_slow = name in _SLOW or (name in _SUMS and width == 1)
        saved += 16 * count * is_slow + 64 * count * (name in RANKING)
        has_sum |= name in _SUMS
        count, width = 0 if name in _REDUCTIONS else count, 1 if name in _MASKS else width
        sizes[step.result] = count, width
        if name and step.result not in wanted:
            saved += count * width * (1 if count * width < _CACHED_BYTES else 2)
    return Gain(saved >> 10, has_sum)


@dataclasses.dataclass(slots=True)
class Ledger:
    """What one call has recorded and fused so far, its helpers included."""

    # The fewest elements of an array that is worth a kernel.
    least: int
    _: dataclasses.KW_ONLY
    blocks: int = 0
    recorded: int = 0
    fused: int = 0
    saved: int = 0
    has_sum: bool = False

    def _price(self, blocks: int, steps: int, passes: int) -> int:
        # A step takes about as long to record as the smallest recorded mask takes to write.
        return (self.least >> 10) * (steps + 3 * blocks + 8 * passes)

    @property
    def balance(self) -> int:
        return self.saved - self._price(self.blocks, self.recorded, self.fused)

    def admits(self, gain: Gain) -> bool:
        """A fused sum ties later calls to this route, so it must repay all the call has cost."""
        debt = max(-self.balance, 0) if gain.has_sum else 0
        return gain.saved >= self._price(0, 0, 1) + debt

    def add(self, gain: Gain) -> None:
        self.fused += 1
        self.saved += gain.saved
        self.has_sum |= gain.has_sum

    def has_paid(self, elements: int) -> bool | None:
        """Judge a finished call. One that lost little, as by an early return, decides nothing."""
        if self.has_sum or (self.fused and self.balance >= 0):
            return True
        return None if self.recorded and -self.balance <= elements >> 10 else False

"""The sums of a diff, and the means, norms and angle that follow from them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from akg_compare.verify.tensors.differences import Sums

# A sum of squares outside this range may have lost terms, or could overflow when blocks merge.
_SAFE = 2.0**-900, 2.0**900
# Dividing the values by two to this power, or to minus it, brings any such sum inside.
_SHIFT = 600


class Moments(NamedTuple):
    """The sums, of the error, `actual` and `expected` each divided by two to its exponent."""

    sums: Sums[Any]
    exponents: tuple[int, ...] = (0, 0, 0)

    @classmethod
    def merged(cls, blocks: Sequence[Moments]) -> Moments:
        """Return those of a whole tensor. The order of its blocks does not change a bit."""
        exponents = tuple(
            max((each.exponents[n] for each in blocks if each.squares[n]), default=0)
            for n in range(3)
        )
        pairs, *columns = zip(*(each._at(exponents) for each in blocks), strict=True)
        totals = (math.fsum(filter(None, each)) if {*each} != {None} else None for each in columns)
        return cls(Sums(sum(pairs), *totals), exponents)

    @property
    def squares(self) -> tuple[float, ...]:
        return self.sums[3:6]

    @property
    def expected_norm(self) -> float:
        return _scaled(math.sqrt(self.squares[2]), self.exponents[2])

    def safe_exponents(self, has_error: bool) -> tuple[int, ...]:
        """Return the exponents at which unscaled sums of float64 values must be taken again."""
        found = [*map(safe_exponent, self.squares)]
        # With no error nothing is too small, and a block of zeros need not be read again.
        if not has_error:
            found[0] = 0
        return tuple(found)

    def fields(self) -> dict[str, Any]:
        """Return the report's fields."""
        (pairs, total, distance, *squares, products, imaginary), exponents = self
        error, actual, expected = map(math.sqrt, squares)
        count, of_error, of_ratio = pairs or 1, exponents[0], exponents[0] - exponents[2]
        means = [distance / count, math.sqrt(squares[0] / count), total / count]
        means += [] if imaginary is None else [imaginary / count]
        mean_abs, rmse, *bias = [_scaled(each, of_error) for each in means] if of_error else means
        rel_l2, snr_db, cosine = (math.inf, -math.inf, 0.0) if error else (0.0, math.inf, 1.0)
        if error and expected:
            rel_l2 = _scaled(error / expected, of_ratio) if of_ratio else error / expected
            snr_db = 20 * (math.log10(expected / error) - of_ratio * math.log10(2))
            cosine = max(-1.0, min(products / actual / expected, 1.0)) if actual else 0.0
        return {
            "mean_abs": mean_abs,
            "rmse": rmse,
            "bias": bias[0] if imaginary is None else complex(*bias),
            "rel_l2": rel_l2,
            "snr_db": snr_db,
            "cosine": cosine,
            "_moments": self,
        }

    def _at(self, exponents: Sequence[int]) -> tuple[Any, ...]:
        if self.exponents == exponents:
            return self.sums
        error, one, other = (own - new for own, new in zip(self.exponents, exponents, strict=True))
        shifts = error, error, 2 * error, 2 * one, 2 * other, one + other, error
        scaled = (each and _scaled(each, n) for each, n in zip(self.sums[1:], shifts, strict=True))
        return self.sums.pairs, *scaled


def safe_exponent(squares: float) -> int:
    return 0 if _SAFE[0] <= squares <= _SAFE[1] else -_SHIFT if squares < _SAFE[0] else _SHIFT


def _scaled(value: float, exponent: int) -> float:
    try:
        return math.ldexp(value, exponent)
    except OverflowError:
        return math.copysign(math.inf, value)

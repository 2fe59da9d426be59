"""The compound expressions: once for array libraries (`xp` is the module), once for us."""

from __future__ import annotations

from typing import Any

import akg_compare as ac


def count_in_range(xp: Any, x: Any, low: Any, high: Any) -> Any:
    return xp.count_nonzero((x >= low) & (x < high))


@ac.fuse
def fused_count_in_range(x: Any, low: Any, high: Any) -> Any:
    return ac.count((x >= low) & (x < high))


def pixels_in_range(xp: Any, image: Any, low: Any, high: Any) -> Any:
    return xp.all((image >= low) & (image <= high), -1)


@ac.fuse
def fused_pixels_in_range(image: Any, low: Any, high: Any) -> Any:
    return ac.all((image >= low) & (image <= high), axis=-1)


def query6(xp: Any, day: Any, discount: Any, quantity: Any, *bounds: Any) -> Any:
    start, stop, low, high, most = bounds
    kept = (day >= start) & (day < stop) & (discount >= low) & (discount <= high)
    return kept & (quantity < most)


@ac.fuse
def fused_query6(
    day: Any, discount: Any, quantity: Any, start: Any, stop: Any, low: Any, high: Any, most: Any
) -> Any:
    return (
        (day >= start) & (day < stop) & (discount >= low) & (discount <= high) & (quantity < most)
    )


def query6_bits(xp: Any, *operands: Any) -> Any:
    mask = query6(xp, *operands)
    if hasattr(xp, "packbits"):
        return xp.packbits(mask, bitorder="little")
    shifts = xp.arange(8, dtype=xp.uint8, device=mask.device)
    return (mask.reshape(-1, 8).to(xp.uint8) << shifts).sum(-1, dtype=xp.uint8)


@ac.fuse
def fused_query6_bits(
    day: Any, discount: Any, quantity: Any, start: Any, stop: Any, low: Any, high: Any, most: Any
) -> Any:
    return ac.packbits(fused_query6(day, discount, quantity, start, stop, low, high, most))


def attention(xp: Any, query: Any, key: Any, length: Any, window: Any) -> Any:
    return (key <= query) & (key > query - window) & (key < length)


@ac.fuse
def fused_attention(query: Any, key: Any, length: Any, window: Any) -> Any:
    return (key <= query) & (key > query - window) & (key < length)


def additive_mask(xp: Any, keep: Any, zero: Any, lowest: Any) -> Any:
    if xp.__name__ == "torch":
        return xp.zeros(keep.shape, dtype=zero.dtype).masked_fill_(~keep, lowest[0])
    return xp.where(keep, zero, lowest)


@ac.fuse
def fused_additive_mask(keep: Any, zero: Any, lowest: Any) -> Any:
    return ac.where(keep, zero, lowest)


def overlaps(xp: Any, *operands: Any) -> Any:
    left, top, right, bottom, x1, y1, x2, y2, least = operands
    width = xp.clip(xp.minimum(right, x2) - xp.maximum(left, x1), 0, None)
    height = xp.clip(xp.minimum(bottom, y2) - xp.maximum(top, y1), 0, None)
    shared = width * height
    both = (right - left) * (bottom - top) + (x2 - x1) * (y2 - y1)
    return shared / (both - shared) > least


@ac.fuse
def fused_overlaps(*operands: Any) -> Any:
    left, top, right, bottom, x1, y1, x2, y2, least = operands
    width = ac.clip(ac.minimum(right, x2) - ac.maximum(left, x1), 0)
    height = ac.clip(ac.minimum(bottom, y2) - ac.maximum(top, y1), 0)
    shared = width * height
    both = (right - left) * (bottom - top) + (x2 - x1) * (y2 - y1)
    return shared / (both - shared) > least


def assertion_passes(xp: Any, actual: Any, expected: Any, rtol: float, atol: float) -> bool:
    try:
        if hasattr(xp.testing, "assert_close"):
            xp.testing.assert_close(actual, expected, rtol=rtol, atol=atol, check_dtype=False)
        else:
            xp.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)
    except AssertionError:
        return False
    return True

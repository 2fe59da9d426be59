"""The GPU's workloads, which the gpu group times and `benchmarks.sass` disassembles."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import akg_compare as ac
from benchmarks import formulas, gpu_formulas, jobs
from benchmarks import gpu_operands as fills
from benchmarks.gpu_formulas import ATOL, RTOL, written_for, xp
from benchmarks.gpu_operands import Operand, Tensor, between, constant, first_operand
from benchmarks.operands import KI, MI, Shape, describe

# The same kernel's time varies by this much from run to run.
LEVEL = 0.97


@dataclass(frozen=True)
class Row:
    """One workload. A goal written as a quotient is that of two times on an H100, in us."""

    title: str
    # The row as a function of the operands, in terms of `xp`. torch's answer is the right one.
    formula: Callable[..., Any]
    # The operands as a function of `sizes`.
    layout: Callable[..., Sequence[Operand]]
    sizes: Shape
    # The goal, as a multiple of the memory limit. None where the host bounds the row.
    limit_goal: float | None = 1.05
    # The goal, as a multiple of the fastest peer's speed.
    peer_goal: float = LEVEL
    # Our function, unless that is the formula under `ac.fuse`.
    ours: Callable[..., Any] | None = None
    # For a call that returns Python values: turns ours into the formula's.
    on_host: Callable[[Any], Any] | None = None
    # Whether the data decides the result's length.
    finds_length: bool = False
    # For float sums, which each library rounds in its own way: one tolerance, or one a figure.
    rtol: float | tuple[float, ...] = 0.0

    @property
    def operands(self) -> Sequence[Operand]:
        return self.layout(*self.sizes)

    @property
    def name(self) -> str:
        return f"{self.title}, {describe(self.sizes)}"

    @property
    def takes_out(self) -> bool:
        return not (self.on_host or self.finds_length or self.ours in (ac.isin, ac.searchsorted))

    def function(self, module: Any) -> Callable[..., Any]:
        """Return our function, as a user of that array module would write it."""
        return self.ours or ac.fuse(written_for(module, self.formula))

    def scaled(self, scale: float) -> Row:
        """Return the row with about `scale` times the elements. Sizes up to 16 stay."""
        growth = scale ** (1 / max(sum(size > 16 for size in self.sizes), 1))
        sizes = (math.ceil(size * growth) if size > 16 else size for size in self.sizes)
        return replace(self, sizes=tuple(sizes))


def _floats(*shape: int) -> Tensor:
    return Tensor("float32", shape)


def _pair(dtype: str, other: str = "") -> Callable[..., Sequence[Operand]]:
    return lambda n: [Tensor(each, (n,), between(0, 100)) for each in (dtype, other or dtype)]


def _near(dtype: str = "float32", **change: Any) -> Callable[..., Sequence[Operand]]:
    return lambda n: [
        Tensor(dtype, (n,), between(1, 100)),
        Tensor(dtype, (n,), first_operand(**change)),
    ]


def _with(*scalars: float) -> Callable[..., Sequence[Operand]]:
    return lambda *shape: [_floats(*shape), *scalars]


def _image(*bounds: list[int]) -> Callable[..., Sequence[Operand]]:
    channels = [Tensor("uint8", (3,), constant(each)) for each in bounds]
    return lambda *shape: [Tensor("uint8", shape, between(0, 256)), *channels]


def _line_items(n: int) -> Sequence[Operand]:
    return (
        Tensor("int32", (n,), between(8036, 10562)),
        Tensor("float32", (n,), fills.hundredths),
        Tensor("float32", (n,), between(1, 51)),
        Tensor("float32", (n,), between(900, 105_000)),
        *(8766, 9131, 0.05, 0.07, 24.0),
    )


def _compare(detail: str, *row: Any) -> Row:
    return Row(f"less_equal {detail}", lambda a, b: a <= b, *row, ours=ac.less_equal)


def _count(*row: Any) -> Row:
    return Row(
        "count in range",
        lambda x, low, high: formulas.count_in_range(xp, x, low, high),
        *(_with(0.25, 0.75), *row),
        ours=formulas.fused_count_in_range,
    )


def _select(share: float, *row: Any) -> Row:
    title = f"select x[x < t], {share:.0%} kept"
    return Row(title, lambda x, t: x[x < t], _with(share), *row, finds_length=True)


def _diff(detail: str, changed: float, *row: Any) -> Row:
    operands = _near(noise=5e-7, changed=changed)
    options = {"on_host": gpu_formulas.figures_of, "rtol": (0, 1e-6, 1e-6, 1e-4)}
    return Row(f"diff, {detail}", gpu_formulas.figures, operands, *row, ours=ac.diff, **options)


def _allclose(detail: str, *row: Any) -> Row:
    title, options = f"allclose, {detail}", {"ours": ac.allclose, "on_host": bool}
    return Row(title, lambda a, b: xp.isclose(a, b).all(), *row, **options)


def _cumsum(detail: str, *row: Any) -> Row:
    return Row(f"cumsum {detail}", lambda x, t: (x < t).cumsum(-1), _with(0.5), *row)


def _top_k_mask(rows: int, *goals: Any) -> Row:
    return Row("top-50 mask", gpu_formulas.top_k_mask, _logits, (rows, 151936), *goals)


def _logits(*shape: int) -> Sequence[Operand]:
    return [Tensor("float32", shape, fills.logits)]


_SMALL, _LARGE, _MATRIX, _FRAMES = (64 * KI,), (128 * MI,), (16384, 8192), (8, 2160, 3840, 3)
_DARK, _BRIGHT = [20, 30, 40], [200, 220, 240]

ROWS = (
    # Calls that the host bounds.
    _compare("float32", _pair("float32"), (16,), None, 1.0),
    _compare("float32", _pair("float32"), (16 * MI,), 55 / 50, 52 / 55),
    _count(_SMALL, None, 40 / 12),
    _select(0.5, _SMALL, None, 53 / 30),
    _diff("all close", 0, _SMALL, None, 114 / 50),
    Row(
        "assert_close",
        lambda a, b: formulas.assertion_passes(xp, a, b, RTOL, ATOL),
        *(_near(noise=5e-7), _SMALL, None, 156 / 30),
        ours=ac.assert_close,
        on_host=lambda _: True,
    ),
    # Element by element.
    _compare("float32", _pair("float32"), _LARGE),
    _compare("float16", _pair("float16"), _LARGE),
    _compare("bfloat16", _pair("bfloat16"), _LARGE),
    _compare("int32 with float32", _pair("int32", "float32"), _LARGE),
    Row(
        "equal complex64",
        lambda a, b: a == b,
        *(_near("complex64", changed=0.5), (64 * MI,)),
        ours=ac.equal,
    ),
    # No pair is near the tolerance, where a peer's fused multiply-add would decide otherwise.
    Row(
        "isclose",
        lambda a, b: xp.isclose(a, b),
        *(_near(noise=5e-7, changed=0.5), _LARGE),
        ours=ac.isclose,
    ),
    _compare("with a row", lambda n, m: [_floats(n, m), _floats(m)], _MATRIX),
    _compare("with a column", lambda n, m: [_floats(n, m), _floats(n, 1)], (2560, 50257)),
    _compare(
        "by channel", lambda *shape: [_floats(*shape), _floats(shape[1], 1, 1)], (240, 67, 91, 93)
    ),
    _compare("outer", lambda n, m: [_floats(n, 1), _floats(m)], (16384, 16384), 100 / 89),
    _compare(
        "transposed",
        lambda *shape: [_floats(*shape), Tensor("float32", shape, is_transposed=True)],
        *((8192, 8192), 210 / 201, 202 / 210),
    ),
    _compare("uint8 image with (3,)", _image(_BRIGHT), _FRAMES, 140 / 132),
    Row(
        "image in range",
        lambda image, low, high: formulas.pixels_in_range(xp, image, low, high),
        *(_image(_DARK, _BRIGHT), _FRAMES, 100 / 88),
        ours=formulas.fused_pixels_in_range,
    ),
    Row(
        "shifted x[1:] > x[:-1]",
        lambda x: x[1:] > x[:-1],
        *(_with(), _LARGE, 230 / 223, 222 / 230),
    ),
    Row("local maxima", gpu_formulas.local_maxima, _with(0.9), (8192, 16384), 260 / 223),
    Row(
        "attention mask",
        gpu_formulas.attention,
        lambda batch, n, _: [
            Tensor("int32", (batch, n), fills.documents),
            Tensor("int32", (n,), fills.positions),
            n // 4,
        ],
        *((16, 4096, 4096), 105 / 89),
    ),
    Row(
        "pairwise IoU",
        gpu_formulas.overlapping,
        lambda *sizes: [*(Tensor("float32", (n, 4), fills.boxes) for n in sizes), 0.5],
        *(_MATRIX, 150 / 45),
    ),
    # Reductions.
    _count(_LARGE),
    _allclose("all close", _near(noise=5e-7), _LARGE),
    # Its limit is that of a full pass.
    _allclose("early mismatch", _near(changed_at=997), _LARGE, 0.1),
    Row("max of all", lambda x: x.max(), _with(), _LARGE),
    Row(
        "count by row of 64",
        lambda x, t: (x > t).sum(1),
        lambda n: [_floats(n, 64), 0.5],
        *((2 * MI,), 190 / 184),
    ),
    Row("count by column", lambda x, t: (x > t).sum(0), _with(0.5), _MATRIX, 190 / 178),
    Row("sum by row", lambda x: x.sum(1), _with(), _MATRIX, 185 / 178, 171 / 185, rtol=1e-5),
    Row(
        "TPC-H Q6 with its sum",
        *(gpu_formulas.revenue, _line_items, (64 * MI,), 370 / 357),
        ours=jobs.OURS["revenue"],
        rtol=1e-4,
    ),
    Row(
        "top-1 accuracy of 1,000 classes",
        lambda logits, labels: (logits.argmax(1) == labels).sum(),
        lambda n: [Tensor("float32", (n, 1000), fills.logits), Tensor("int64", (n,), fills.labels)],
        *((128 * KI,), 185 / 175, 179 / 185),
    ),
    Row(
        "argmax",
        lambda logits: logits.argmax(1),
        *(_logits, (256, 151936), 60 / 52),
    ),
    Row(
        "min-p mask",
        gpu_formulas.min_p,
        # Adding -4 to a largest logit is exact, so a peer that works in float32 agrees.
        lambda *shape: [Tensor("bfloat16", shape, fills.logits), -4.0],
        *((512, 151936), 140 / 103),
    ),
    _diff("all close", 0, _LARGE, 420 / 357),
    _diff("1% different", 0.01, _LARGE, 420 / 357),
    # Selections, scans and scatters.
    _select(0.01, _LARGE, 350 / 180),
    _select(0.5, _LARGE, 560 / 268),
    Row(
        "nonzero, 10% kept",
        lambda x, t: xp.argwhere(x < t)[:, 0],
        *(_with(0.1), _LARGE, 290 / 214),
        ours=jobs.OURS["positions"],
        finds_length=True,
    ),
    _cumsum("of a mask", (4 * MI,), 30 / 17),
    _cumsum("of a mask", _LARGE, 650 / 535),
    _cumsum("by row", (512, 8192), 30 / 17),
    Row(
        "scatter",
        gpu_formulas.scatter,
        lambda n: [Tensor("int64", (n,), fills.permutation), _floats(n)],
        *((4 * MI,), 160 / 22, 82 / 160),
    ),
    # Order statistics.
    _top_k_mask(256, 290 / 103, 976 / 290),
    _top_k_mask(8, None, 142 / 65),
    Row(
        "topk of 50",
        gpu_formulas.top_k,
        _logits,
        (256, 151936),
        None,
        ours=ac.fuse(lambda x: ac.topk(x, 50)[0]),
    ),
    # An odd count, since torch takes the lower of two middle elements and CuPy their mean.
    Row("median", lambda x: xp.median(x), _logits, (128 * MI - 1,), 3.3),
    Row(
        "percentiles 2 and 98",
        lambda x, q: xp.quantile(x, q),
        lambda n: [_floats(n), Tensor("float32", (2,), constant([0.02, 0.98]))],
        # The most elements that torch takes.
        *((16 * MI,), None),
        ours=ac.fuse(lambda x, q: ac.quantile(x, q)),
        rtol=1e-5,
    ),
    # Bins and tables.
    Row(
        "confusion matrix",
        gpu_formulas.confusion,
        lambda n: [Tensor("uint8", (n,), between(0, 21))] * 2,
        *(_LARGE, 130 / 89),
        ours=jobs.OURS["confusion"],
        finds_length=True,
    ),
    Row(
        "isin, 8 values",
        lambda x, values: xp.isin(x, values),
        lambda n: [Tensor("int32", (size,), between(0, 100)) for size in (n, 8)],
        *(_LARGE, 260 / 223),
        ours=ac.isin,
    ),
    Row(
        "searchsorted, 256 edges",
        lambda edges, x: xp.searchsorted(edges, x),
        lambda n: [Tensor("float32", (256,), constant([i / 255 for i in range(256)])), _floats(n)],
        *((64 * MI,), 330 / 268),
        ours=ac.searchsorted,
    ),
)

"""Other libraries' Python functions, as they stand, with data of any size for each.

The list was fixed before any of them ran under `ac.fuse`. Add to it, but drop none.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from benchmarks.operands import MI

SMALL = 400
_SLOW = """zscore skew entropy sigmaclip canberra softmax argrelmax apply_hysteresis_threshold scale
    mean_absolute_percentage_error mean_pinball_loss box_iou unwrap sinc pearsonr logsumexp square
    rgb2hsv accuracy_score generalized_box_iou chebyshev"""
# Their results rest on float sums, whose last bits may differ.
_SUMS = """zscore gmean skew sem variation tmean entropy sigmaclip pearsonr cityblock canberra
    braycurtis cosine softmax logsumexp detrend center_of_mass trapezoid whiten threshold_mean
    mean_squared_error normalized_root_mse peak_signal_noise_ratio mean_absolute_error
    mean_absolute_percentage_error mean_pinball_loss r2_score brier_score_loss scale normalize
    paired_manhattan_distances l1_loss corr nanstd average"""
_SLOWEST = "confusion_matrix brier_score_loss corr"


class Data:
    """Draws arrays of about `size` elements: new ones at each use, the same for each seed."""

    def __init__(self, size: int, seed: int = 0) -> None:
        self.size, self.side, self.rng = size, math.isqrt(size), np.random.default_rng(seed)

    def normal(self, columns: int = 0) -> np.ndarray:
        return self.rng.standard_normal((self.size // columns, columns) if columns else self.size)

    def positive(self, columns: int = 0) -> np.ndarray:
        return np.abs(self.normal(columns)) + 0.1

    def gaps(self, columns: int = 0) -> np.ndarray:
        values = self.normal(columns)
        values[self.rng.random(values.shape) < 0.05] = np.nan
        return values

    def shares(self) -> np.ndarray:
        return self.rng.random(self.size)

    def labels(self, count: int = 2) -> np.ndarray:
        return self.rng.integers(0, count, self.size)

    def flags(self) -> np.ndarray:
        return self.shares() < 0.4

    def grey(self, dtype: str = "float32", channels: int = 0) -> np.ndarray:
        side = math.isqrt(self.size // (channels or 1))
        values = self.rng.random((side, side, channels) if channels else (side, side))
        return (values * 256 if dtype == "uint8" else values).astype(dtype)

    def colour(self, dtype: str = "float32") -> np.ndarray:
        return self.grey(dtype, 3)

    def mask(self) -> np.ndarray:
        return self.grey() < 0.4

    def regions(self) -> np.ndarray:
        coarse = self.rng.integers(0, 9, (self.side // 4 + 1,) * 2, np.int32)
        return coarse.repeat(4, 0).repeat(4, 1)[: self.side, : self.side].copy()

    def tensor(self, columns: int = 0) -> Any:
        return _tensor(self.normal(columns).astype("float32"))

    def picture(self, dtype: str = "float32") -> Any:
        return _tensor(self.colour(dtype).transpose(2, 0, 1).copy())

    def boxes(self, count: int = 0) -> Any:
        corners = self.rng.uniform(-20, 500, (count or self.size // 4, 2))
        sides = self.rng.uniform(1, 200, corners.shape)
        return _tensor(np.hstack([corners, corners + sides]).astype("float32"))

    def labelled(self) -> Any:
        import xarray

        values = self.gaps(20)
        return xarray.DataArray(values, dims=("time", "site"), coords={"site": np.arange(20)})

    def series(self) -> Any:
        import pandas

        return pandas.Series(self.gaps(), name="reading")


def _tensor(array: np.ndarray) -> Any:
    import torch

    return torch.from_numpy(array)


@functools.cache
def import_torchvision() -> None:
    """Make torchvision importable beside any build of torch."""
    import torch

    # PyPI's build cannot load its compiled operators beside a torch without CUDA, and its import
    # then fails for want of these two names. No function of the list calls either.
    if torch.version.cuda is None:
        with contextlib.suppress(RuntimeError):
            importlib.import_module("torchvision")
            return
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")


@dataclass(frozen=True)
class Other:
    """A function's dotted name, and how to draw its arguments. A last dict holds keywords."""

    name: str
    draw: Callable[[Data], tuple[Any, ...]]

    @property
    def large(self) -> int:
        """The large size, at which the plain function takes up to about 50 ms."""
        name = self.name.rpartition(".")[2]
        return MI // 2 if name in _SLOWEST.split() else MI if name in _SLOW.split() else 2 * MI

    @property
    def sums(self) -> bool:
        return self.name.rpartition(".")[2] in _SUMS.split()

    @property
    def function(self) -> Callable[..., Any]:
        if self.name.startswith("torchvision"):
            import_torchvision()
        return pkgutil.resolve_name(self.name)

    def arguments(self, size: int, seed: int = 0) -> tuple[tuple[Any, ...], dict[str, Any]]:
        drawn = self.draw(Data(size, seed))
        return (drawn[:-1], drawn[-1]) if isinstance(drawn[-1], dict) else (drawn, {})


def _of(module: str, **draws: Callable[[Data], tuple[Any, ...]]) -> list[Other]:
    return [Other(f"{module}.{name}", draw) for name, draw in draws.items()]


OTHERS = (
    *_of(
        "scipy.stats",
        zscore=lambda d: (d.normal(),),
        gmean=lambda d: (d.positive(),),
        skew=lambda d: (d.normal(),),
        sem=lambda d: (d.normal(16),),
        variation=lambda d: (d.positive(),),
        tmean=lambda d: (d.normal(), (-1, 2)),
        entropy=lambda d: (d.positive(), d.positive()),
        sigmaclip=lambda d: (d.normal(), 3.5, 3.5),
        percentileofscore=lambda d: (d.normal(), 0.5),
        iqr=lambda d: (d.normal(),),
        pearsonr=lambda d: (d.normal(), d.normal()),
    ),
    *_of(
        "scipy.spatial.distance",
        hamming=lambda d: (d.labels(4), d.labels(4)),
        jaccard=lambda d: (d.flags(), d.flags()),
        dice=lambda d: (d.flags(), d.flags()),
        chebyshev=lambda d: (d.normal(), d.normal()),
        cityblock=lambda d: (d.normal(), d.normal()),
        canberra=lambda d: (d.normal(), d.normal()),
        braycurtis=lambda d: (d.positive(), d.positive()),
        cosine=lambda d: (d.normal(), d.normal()),
    ),
    *_of("scipy.special", softmax=lambda d: (d.normal(64), 1), logsumexp=lambda d: (d.normal(),)),
    *_of(
        "scipy.signal",
        argrelmax=lambda d: (d.normal(),),
        find_peaks=lambda d: (d.normal(), {"height": 1.0}),
        square=lambda d: (d.normal() * 9,),
        detrend=lambda d: (d.normal(), {"type": "constant"}),
    ),
    *_of(
        "scipy.ndimage",
        binary_erosion=lambda d: (d.mask(),),
        center_of_mass=lambda d: (d.grey("float64"),),
        uniform_filter=lambda d: (d.grey(), 3),
    ),
    *_of("scipy.integrate", trapezoid=lambda d: (d.positive(), d.positive().cumsum())),
    *_of("scipy.cluster.vq", whiten=lambda d: (d.normal(8),)),
    *_of(
        "skimage.filters",
        threshold_otsu=lambda d: (d.grey("uint8"),),
        threshold_mean=lambda d: (d.grey(),),
        threshold_li=lambda d: (d.grey("uint8"),),
        apply_hysteresis_threshold=lambda d: (d.grey(), 0.7, 0.9),
        sobel=lambda d: (d.grey(),),
    ),
    *_of(
        "skimage.color",
        rgb2gray=lambda d: (d.colour(),),
        rgb2hsv=lambda d: (d.colour(),),
        rgb2xyz=lambda d: (d.colour(),),
        rgba2rgb=lambda d: (d.grey("float32", 4),),
        gray2rgb=lambda d: (d.grey("uint8"),),
        deltaE_cie76=lambda d: (d.colour(), d.colour()),
    ),
    *_of(
        "skimage.exposure",
        rescale_intensity=lambda d: (d.grey(), (0.1, 0.8)),
        adjust_gamma=lambda d: (d.grey(), 2.2),
        adjust_sigmoid=lambda d: (d.grey(),),
        is_low_contrast=lambda d: (d.grey(),),
    ),
    *_of(
        "skimage.metrics",
        mean_squared_error=lambda d: (d.grey(), d.grey()),
        normalized_root_mse=lambda d: (d.grey(), d.grey()),
        peak_signal_noise_ratio=lambda d: (d.grey("uint8"), d.grey("uint8")),
    ),
    *_of(
        "skimage.util",
        img_as_ubyte=lambda d: (d.grey(),),
        img_as_float=lambda d: (d.grey("uint8"),),
        invert=lambda d: (d.grey("uint8"),),
        compare_images=lambda d: (d.grey(), d.grey()),
        crop=lambda d: (d.grey(), 2),
        view_as_windows=lambda d: (d.grey(), (3, 3)),
    ),
    *_of("skimage.segmentation", find_boundaries=lambda d: (d.regions(),)),
    *_of("skimage.measure", intersection_coeff=lambda d: (d.mask(), d.mask())),
    *_of(
        "sklearn.metrics",
        accuracy_score=lambda d: (d.labels(), d.labels()),
        confusion_matrix=lambda d: (d.labels(5), d.labels(5)),
        mean_absolute_error=lambda d: (d.normal(), d.normal()),
        mean_absolute_percentage_error=lambda d: (d.positive(), d.positive()),
        mean_pinball_loss=lambda d: (d.normal(), d.normal(), {"alpha": 0.9}),
        max_error=lambda d: (d.normal(), d.normal()),
        r2_score=lambda d: (d.normal(), d.normal()),
        brier_score_loss=lambda d: (d.labels(), d.shares()),
    ),
    *_of(
        "sklearn.metrics.pairwise", paired_manhattan_distances=lambda d: (d.normal(8), d.normal(8))
    ),
    *_of(
        "sklearn.preprocessing",
        binarize=lambda d: (d.normal(16), {"threshold": 0.5, "copy": False}),
        normalize=lambda d: (d.normal(16),),
        scale=lambda d: (d.normal(16),),
        minmax_scale=lambda d: (d.normal(16),),
    ),
    *_of(
        "sklearn.utils",
        check_array=lambda d: (d.normal(16),),
        assert_all_finite=lambda d: (d.normal(),),
        check_consistent_length=lambda d: (d.normal(), d.labels()),
    ),
    *_of("sklearn.utils.extmath", softmax=lambda d: (d.normal(16),)),
    *_of(
        "torchvision.ops",
        box_area=lambda d: (d.boxes(),),
        box_iou=lambda d: (d.boxes(d.side), d.boxes(d.side)),
        generalized_box_iou=lambda d: (d.boxes(d.side), d.boxes(d.side)),
        box_convert=lambda d: (d.boxes(), "xyxy", "cxcywh"),
        clip_boxes_to_image=lambda d: (d.boxes(), (480, 640)),
        remove_small_boxes=lambda d: (d.boxes(), 30.0),
        generalized_box_iou_loss=lambda d: (d.boxes(), d.boxes()),
        sigmoid_focal_loss=lambda d: (d.tensor(), (d.tensor() > 0).float()),
    ),
    *_of(
        "torchvision.transforms.functional",
        normalize=lambda d: (d.picture(), [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        rgb_to_grayscale=lambda d: (d.picture(),),
        adjust_brightness=lambda d: (d.picture("uint8"), 1.3),
        solarize=lambda d: (d.picture("uint8"), 128),
        autocontrast=lambda d: (d.picture(),),
        center_crop=lambda d: (d.picture(), [8, 8]),
    ),
    *_of(
        "torch.nn.functional",
        normalize=lambda d: (d.tensor(16),),
        softsign=lambda d: (d.tensor(),),
        hardtanh=lambda d: (d.tensor(), {"inplace": True}),
        l1_loss=lambda d: (d.tensor(), d.tensor()),
    ),
    *_of(
        "xarray",
        where=lambda d: (d.labelled() > 0, d.labelled(), 0.0),
        corr=lambda d: (d.labelled(), d.labelled(), "time"),
        zeros_like=lambda d: (d.labelled(),),
        align=lambda d: (d.labelled(), d.labelled()),
    ),
    *_of(
        "xarray.DataArray",
        clip=lambda d: (d.labelled(), -1, 1),
        fillna=lambda d: (d.labelled(), 0.0),
        count=lambda d: (d.labelled(), "time"),
    ),
    *_of(
        "xarray.core.duck_array_ops",
        array_equiv=lambda d: (same := d.gaps(), same.copy()),
        notnull=lambda d: (d.gaps(),),
    ),
    *_of(
        "pandas",
        isna=lambda d: (d.gaps(),),
        cut=lambda d: (d.normal(), [-9, -1, 0, 1, 9], {"labels": False}),
    ),
    *_of(
        "pandas.Series",
        between=lambda d: (d.series(), -1, 1),
        clip=lambda d: (d.series(), -1, 1),
        pct_change=lambda d: (d.series(),),
    ),
    *_of(
        "numpy",
        isclose=lambda d: (d.normal(), d.normal(), 0.5),
        nan_to_num=lambda d: (d.gaps(), {"copy": False}),
        nanstd=lambda d: (d.gaps(),),
        average=lambda d: (d.normal(), {"weights": d.positive()}),
        gradient=lambda d: (d.grey(),),
        unwrap=lambda d: (d.normal() * 3,),
        sinc=lambda d: (d.normal(),),
        polyval=lambda d: ([2.0, -1.0, 0.5, 3.0], d.normal()),
        histogram=lambda d: (d.normal(), 32),
        rot90=lambda d: (d.grey(),),
        asarray_chkfinite=lambda d: (d.normal(),),
    ),
    *_of("numpy.ma", masked_outside=lambda d: (d.normal(), -2, 2)),
)

"""Spectral indices, quality flags, terrain and stacks of dates."""

from dataclasses import dataclass
from enum import IntFlag

import numpy as np

from .inputs import bools, floats, given, idiom, ints

BAND = floats(10, 12, low=0, high=1)
COUNTS = ints(10, 12, low=0, high=10001, dtype="uint16")
QA = ints(10, 12, dtype="uint16")
CLASSES = ints(10, 12, low=0, high=12, dtype="uint8")
FIELD = floats(10, 12)
DEM = floats(10, 12, dtype="float64", low=0, high=30)
STACK = floats(5, 10, 12)
GAPPY_STACK = floats(5, 10, 12, special=False, gaps=True)
MASK = bools(10, 12)

NODATA = -9999
CLOUD_BIT = 1 << 10
CIRRUS_BIT = 1 << 11
LEGEND = {1: 10, 2: 10, 4: 20, 5: 30, 11: 40}


class Quality(IntFlag):
    MISSING = 1
    SATURATED = 2
    DARK = 4


@dataclass
class Scene:
    green: np.ndarray
    nir: np.ndarray
    swir: np.ndarray
    snow_threshold: float = 0.4


@dataclass
class Change:
    loss: np.ndarray
    gain: np.ndarray
    net_hectares: float


def normalized_difference(a, b):
    return (a - b) / (a + b + 1e-10)


@idiom(COUNTS, COUNTS)
def ndvi_from_counts(red, nir):
    red, nir = red.astype("float32"), nir.astype("float32")
    with np.errstate(divide="ignore", invalid="ignore"):
        ndvi = (nir - red) / (nir + red)
    ndvi[~np.isfinite(ndvi)] = NODATA
    return ndvi


@idiom({"blue": BAND, "red": BAND, "nir": BAND})
def enhanced_vegetation_index(bands):
    nir, red = bands["nir"], bands["red"]
    evi = 2.5 * (nir - red) / (nir + 6 * red - 7.5 * bands["blue"] + 1)
    return np.nan_to_num(evi, nan=0.0, posinf=1.0, neginf=-1.0).clip(-1, 1)


@idiom(Scene(BAND, BAND, BAND))
def snow_cover(scene):
    ndsi = normalized_difference(scene.green, scene.swir)
    return np.logical_and.reduce([ndsi > scene.snow_threshold, scene.nir > 0.11, scene.green > 0.1])


@idiom(floats(4, 10, 12, low=0, high=1))
def rule_based_land_cover(cube):
    blue, green, red, nir = cube
    ndvi, ndwi = normalized_difference(nir, red), normalized_difference(green, nir)
    return np.select([blue > 0.75, ndwi > 0.3, ndvi > 0.5, ndvi > 0.2], [9, 1, 2, 3], default=0)


@idiom(QA, STACK)
def blank_clouds_in_every_band(qa, cube):
    clear = (qa & CLOUD_BIT == 0) & (qa & CIRRUS_BIT == 0)
    cube[:, ~clear] = np.nan
    return cube


@idiom(QA)
def decode_quality_word(qa):
    flags = {name: (qa >> bit & 1).astype(bool) for name, bit in [("fill", 0), ("cloud", 3)]}
    flags["confident"] = np.bitwise_and(np.right_shift(qa, 8), 0b11) >= 2
    return flags


@idiom(BAND)
def encode_quality_flags(band):
    flags = np.zeros(band.shape, dtype=np.uint8)
    flags[np.isnan(band)] |= Quality.MISSING.value
    flags[band >= 1.0] |= Quality.SATURATED.value
    flags[band < 0.05] |= Quality.DARK.value
    return flags


@idiom(CLASSES)
def cloud_percentage(scl):
    cloudy = np.isin(scl, [3, 8, 9, 10])
    return 100.0 * cloudy.sum() / (scl != 0).sum()


@idiom(COUNTS, 2.75e-5, -0.2, 0)
def counts_to_reflectance(dn, scale, offset, nodata=None):
    out = np.asarray(dn, dtype=np.float32) * scale + offset
    if nodata is not None:
        out = np.where(dn == nodata, np.nan, out)
    return out


@idiom(floats(10, 12, low=-1, high=1, special=False, gaps=True))
def pack_as_int16(index):
    return np.where(np.isnan(index), NODATA, np.rint(index * 10000)).astype(np.int16)


@idiom(CLASSES)
def reclassify_by_legend(classes):
    out = np.full_like(classes, 255)
    for old, new in LEGEND.items():
        out[classes == old] = new
    return out


@idiom(floats(10, 12, low=-0.5, high=1))
def burn_severity(dnbr):
    return np.digitize(dnbr, [-0.25, 0.1, 0.27, 0.44, 0.66]).astype(np.uint8)


@idiom(CLASSES, 30.0)
def class_areas(classes, pixel_size):
    return np.bincount(classes.ravel(), minlength=12) * pixel_size**2 / 1e4


@idiom(MASK, MASK)
def forest_change(before, after):
    loss, gain = before & ~after, ~before & after
    return Change(loss, gain, (gain.sum() - loss.sum()) * 0.09)


@idiom(GAPPY_STACK, bools(5, 10, 12, share=0.3), sums=True)
def clear_sky_composite(stack, cloud):
    return np.nanmean(np.where(cloud, np.nan, stack), axis=0), (~cloud).sum(axis=0, dtype=np.uint8)


@idiom(STACK, STACK)
def greenest_pixel(ndvi, band):
    best = np.argmax(np.where(np.isnan(ndvi), -np.inf, ndvi), axis=0)
    return np.take_along_axis(band, best[None], axis=0).squeeze(0)


@idiom([floats(10, 12, gaps=True)] * 3)
def first_valid_mosaic(tiles):
    mosaic = tiles[0].copy()
    for tile in tiles[1:]:
        np.copyto(mosaic, tile, where=np.isnan(mosaic))
    return mosaic


@idiom(STACK, given([97, 113, 129, 145, 161], "int16"))
def green_up_day(stack, day_of_year):
    green = stack > 2
    return np.where(green.any(axis=0), day_of_year[green.argmax(axis=0)], -1)


@idiom(GAPPY_STACK)
def vegetation_condition(stack):
    low, high = np.nanmin(stack, axis=0), np.nanmax(stack, axis=0)
    vci = 100 * (stack[-1] - low) / (high - low)
    return vci < 35


@idiom(GAPPY_STACK, sums=True)
def standardize_bands(cube):
    mean = np.nanmean(cube, axis=(1, 2), keepdims=True)
    std = np.nanstd(cube, axis=(1, 2), keepdims=True)
    return np.nan_to_num((cube - mean) / std)


@idiom(DEM, 10.0)
def steep_slopes(dem, cell):
    dzdx = (dem[1:-1, 2:] - dem[1:-1, :-2]) / (2 * cell)
    dzdy = (dem[2:, 1:-1] - dem[:-2, 1:-1]) / (2 * cell)
    percent = 100 * (dzdx * dzdx + dzdy * dzdy) ** 0.5
    return np.pad(percent > 60, 1, mode="edge")


@idiom(DEM)
def flow_direction(dem):
    z = np.pad(dem, 1, constant_values=np.inf)
    drops = dem - np.stack([z[1:-1, 2:], z[2:, 1:-1], z[1:-1, :-2], z[:-2, 1:-1]])
    return np.where(drops.max(axis=0) > 0, 1 << drops.argmax(axis=0), 0)


@idiom(DEM, 12.5, sums=True)
def flood_depth(dem, level):
    depth = level - dem
    wet = np.isfinite(depth) & (depth > 0)
    return depth.sum(where=wet), np.max(depth, where=wet, initial=0.0), wet.mean()


@idiom(floats(10, 12, special=False), ints(10, 12, low=0, high=5, dtype="int32"), sums=True)
def zonal_means(values, zones):
    return np.array([values[zones == zone].mean() for zone in range(1, 5)])


@idiom(FIELD, floats(10, low=-90, high=90), floats(12, low=0, high=360))
def tropical_atlantic_box(field, lat, lon):
    lon = (lon + 180) % 360 - 180
    lon2d, lat2d = np.meshgrid(lon, lat)
    return np.where((abs(lat2d) <= 40) & (lon2d > -90) & (lon2d < 20), field, np.nan)


@idiom(floats(10, 12, low=290, high=340), floats(10, 12, low=285, high=315), (500000.0, 4.2e6))
def fire_pixel_coordinates(t4, t11, origin):
    rows, cols = np.where((t4 > 320) & (t4 - t11 > 15))
    return np.column_stack((origin[0] + (cols + 0.5) * 375, origin[1] - (rows + 0.5) * 375))


@idiom(floats(10, 12, low=0, high=360, special=False), floats(10, 12, low=0, high=20))
def wind_sector(direction, speed):
    sector = ((direction + 22.5) // 45).astype(int) % 8
    np.putmask(sector, speed < 2, -1)
    return sector


@idiom(STACK)
def complete_pixels_as_rows(cube):
    samples = np.moveaxis(cube, 0, -1).reshape(-1, cube.shape[0])
    valid = np.isfinite(samples).all(axis=1) & (samples[:, 0] > -3)
    return samples[valid], valid.reshape(cube.shape[1:])

"""Thresholds, neighbourhoods and colour tests on images."""

from typing import NamedTuple

import numpy as np

from .inputs import bools, floats, given, idiom, ints

GRAY = ints(10, 12, dtype="uint8")
RGB = ints(10, 12, 3, dtype="uint8")
IMAGE = floats(10, 12)
FINITE = floats(10, 12, special=False)
MASK = bools(10, 12)
LABELS = ints(10, 12, low=0, high=5, dtype="int32")

PALETTE = np.array(
    [[0, 0, 0], [230, 25, 75], [60, 180, 75], [0, 130, 200], [255, 225, 25]], dtype=np.uint8
)
BAYER = np.array([[32, 160], [224, 96]], dtype=np.uint8)


class Gradient(NamedTuple):
    magnitude: np.ndarray
    edges: np.ndarray


def to_gray(rgb):
    return 0.299 * rgb[..., 0] + 0.587 * rgb[..., 1] + 0.114 * rgb[..., 2]


@idiom(GRAY, 127)
def binarize(img, threshold):
    return (img > threshold).astype(np.uint8) * 255


@idiom(RGB, (20, 60, 40), (180, 255, 220))
def colour_in_range(hsv, lower, upper):
    return np.all((hsv >= np.array(lower)) & (hsv <= np.array(upper)), axis=-1)


@idiom(RGB, RGB)
def green_screen(front, back):
    r, g, b = front.astype(np.int16).transpose(2, 0, 1)
    key = (g > r + 20) & (g > b + 20)
    return np.where(key[:, :, np.newaxis], back, front)


@idiom(RGB)
def paint_highlights_red(rgb):
    out = rgb.copy()
    out[to_gray(rgb) > 180] = [255, 0, 0]
    return out


@idiom(RGB, MASK, 0.4)
def tint_overlay(rgb, mask, alpha):
    colour = np.array([0, 255, 0])
    rgb[mask] = ((1 - alpha) * rgb[mask] + alpha * colour).astype(np.uint8)
    return rgb


@idiom(GRAY, GRAY)
def frame_difference(previous, current):
    moving = np.abs(current.astype(int) - previous.astype(int)) > 25
    return moving, np.count_nonzero(moving) / moving.size


@idiom(FINITE)
def stretch_to_bytes(img):
    lo, hi = img.min(), img.max()
    return np.round((img - lo) / (hi - lo) * 255).astype("uint8")


@idiom(ints(10, 12, low=-1024, high=3072, dtype="int16"), 40, 400)
def ct_window(hu, level, width):
    low = level - width // 2
    img = np.clip(hu, low, low + width).astype(np.float32)
    img -= low
    img /= width
    return img


@idiom(IMAGE)
def local_maxima(img):
    c = img[1:-1, 1:-1]
    peaks = np.zeros(img.shape, dtype=bool)
    peaks[1:-1, 1:-1] = (
        (c > img[:-2, 1:-1]) & (c > img[2:, 1:-1]) & (c > img[1:-1, :-2]) & (c > img[1:-1, 2:])
    )
    return peaks


@idiom(bools(10, 12, share=0.1))
def dilate(mask):
    h, w = mask.shape
    padded = np.pad(mask, 1)
    out = np.zeros_like(mask)
    for dy in range(3):
        for dx in range(3):
            out |= padded[dy : dy + h, dx : dx + w]
    return out


@idiom(MASK)
def life_step(board):
    neighbours = sum(
        np.roll(board, (i, j), axis=(0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j
    )
    return (neighbours == 3) | (board & (neighbours == 2))


@idiom(ints(10, 12, low=0, high=2, dtype="int32"))
def label_boundaries(labels):
    edge = np.zeros(labels.shape, bool)
    edge[:-1] |= labels[:-1] != labels[1:]
    edge[:, :-1] |= labels[:, :-1] != labels[:, 1:]
    return edge


@idiom(IMAGE, 2.0)
def gradient_edges(img, threshold):
    gy, gx = np.gradient(img)
    magnitude = np.sqrt(gx**2 + gy**2)
    return Gradient(magnitude, magnitude >= threshold)


@idiom(GRAY)
def local_binary_pattern(img):
    centre = img[1:-1, 1:-1]
    code = np.zeros_like(centre)
    for bit, side in enumerate([img[:-2, 1:-1], img[1:-1, 2:], img[2:, 1:-1], img[1:-1, :-2]]):
        code |= (side >= centre).astype(np.uint8) << bit
    return code


@idiom(bools(10, 12, share=0.12))
def bounding_box(mask):
    rows = np.where(np.any(mask, axis=1))[0]
    cols = np.where(np.any(mask, axis=0))[0]
    return rows[0], rows[-1], cols[0], cols[-1]


@idiom(GRAY, sums=True)
def bright_centroid(img):
    ys, xs = np.nonzero(img > 200)
    return xs.mean(), ys.mean()


@idiom(IMAGE, 4)
def circular_aperture(img, radius):
    h, w = img.shape[:2]
    y, x = np.ogrid[:h, :w]
    img[(x - w / 2) ** 2 + (y - h / 2) ** 2 > radius**2] = 0


@idiom(LABELS)
def colourize_labels(labels):
    return PALETTE[labels]


@idiom(GRAY, ints(256, dtype="uint8"), MASK)
def tone_curve_in_region(img, lut, region):
    return np.where(region, lut[img], img)


@idiom(GRAY)
def equalize_histogram(img):
    hist, _ = np.histogram(img.flatten(), 256, [0, 256])
    cdf = hist.cumsum()
    return (cdf * 255 / cdf[-1]).astype(np.uint8)[img]


@idiom(RGB)
def pack_rgb565(rgb):
    r, g, b = (rgb[..., i].astype(np.uint16) for i in range(3))
    return ((r >> 3) << 11) | ((g >> 2) << 5) | (b >> 3)


@idiom(RGB)
def white_to_transparent(rgb):
    alpha = np.where(rgb.min(axis=2) > 150, 0, 255).astype(np.uint8)
    return np.dstack([rgb, alpha])


@idiom(RGB)
def saturation(rgb):
    x = rgb / 255.0
    value = x.max(-1)
    return np.divide(np.ptp(x, axis=-1), value, out=np.zeros_like(value), where=value != 0)


@idiom(GRAY)
def ordered_dither(img):
    h, w = img.shape
    return img > np.tile(BAYER, (h // 2, w // 2))


@idiom(bools(10, 12, share=0.2))
def coarsen_mask(mask):
    h, w = mask.shape
    small = mask.reshape(h // 2, 2, w // 2, 2).any(axis=(1, 3))
    return small, small.repeat(2, axis=0).repeat(2, axis=1)


@idiom(IMAGE, 1.25)
def soft_threshold(coefficients, t):
    return np.sign(coefficients) * np.maximum(np.abs(coefficients) - t, 0)


@idiom(RGB, MASK, sums=True)
def region_colour_statistics(rgb, mask):
    pixels = rgb[mask]
    return {"area": len(pixels), "mean": pixels.mean(axis=0), "std": pixels.std(axis=0)}


@idiom(RGB, given([[0, 0, 0], [255, 0, 0], [0, 255, 0], [255, 255, 255]], "int32"))
def nearest_palette_colour(rgb, palette):
    pixels = rgb.reshape(-1, 1, 3)
    return ((pixels - palette) ** 2).sum(axis=2).argmin(axis=1).reshape(rgb.shape[:2])

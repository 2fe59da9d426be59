"""Functions as people write them for NumPy. The idioms group fuses them unchanged."""

import numpy as np


def skin_mask(image):
    """Find skin in an RGB image by the daylight rule of Kovac et al."""
    r = image[..., 0].astype(np.int16)
    g = image[..., 1].astype(np.int16)
    b = image[..., 2].astype(np.int16)
    spread = np.maximum(np.maximum(r, g), b) - np.minimum(np.minimum(r, g), b)
    bright = (r > 95) & (g > 40) & (b > 20)
    reddish = (np.abs(r - g) > 15) & (r > g) & (r > b)
    return bright & reddish & (spread > 15)


def local_maxima(heat, threshold):
    """Mark the pixels above a threshold that exceed their four neighbours."""
    centre = heat[1:-1, 1:-1]
    is_peak = centre > threshold
    is_peak &= (centre > heat[:-2, 1:-1]) & (centre > heat[2:, 1:-1])
    is_peak &= (centre > heat[1:-1, :-2]) & (centre > heat[1:-1, 2:])
    peaks = np.zeros(heat.shape, dtype=bool)
    peaks[1:-1, 1:-1] = is_peak
    return peaks


def clear_ndvi(red, nir, qa):
    """Return the NDVI of a Landsat scene, NaN where it is obscured, and the clear share."""
    fill = (qa & 1) != 0
    cloud = (qa & (1 << 3)) != 0
    shadow = (qa & (1 << 4)) != 0
    cirrus = ((qa >> 14) & 3) == 3
    clear = ~(fill | cloud | shadow | cirrus)
    red = red.astype(np.float32)
    nir = nir.astype(np.float32)
    ndvi = (nir - red) / (nir + red + 1e-6)
    return np.where(clear, ndvi, np.nan), clear.mean()


def land_cover(green, red, nir, swir):
    """Classify reflectances as bare (0), grass, forest, built-up, water or snow (5)."""
    ndvi = (nir - red) / (nir + red)
    ndwi = (green - nir) / (green + nir)
    ndsi = (green - swir) / (green + swir)
    classes = np.zeros(red.shape, dtype=np.uint8)
    classes[ndvi > 0.2] = 1
    classes[ndvi > 0.5] = 2
    classes[(swir > nir) & (ndvi <= 0.2)] = 3
    classes[ndwi > 0.3] = 4
    classes[(ndsi > 0.4) & (nir > 0.11)] = 5
    return classes


def crop_cloud(points, box, radius):
    """Return the lidar points in a box and within range, and their share."""
    x, y, z = points[:, 0], points[:, 1], points[:, 2]
    keep = (x >= box["x_min"]) & (x <= box["x_max"])
    keep &= (y >= box["y_min"]) & (y <= box["y_max"])
    keep &= (z >= box["z_min"]) & (z <= box["z_max"])
    distance = np.sqrt(x**2 + y**2)
    keep &= distance < radius
    return points[keep], keep.mean()


def overlapping(boxes, others, threshold):
    """Say which pairs of (x1, y1, x2, y2) boxes have an IoU above the threshold."""
    area = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    other_area = (others[:, 2] - others[:, 0]) * (others[:, 3] - others[:, 1])
    left = np.maximum(boxes[:, None, 0], others[None, :, 0])
    top = np.maximum(boxes[:, None, 1], others[None, :, 1])
    right = np.minimum(boxes[:, None, 2], others[None, :, 2])
    bottom = np.minimum(boxes[:, None, 3], others[None, :, 3])
    shared = np.clip(right - left, 0, None) * np.clip(bottom - top, 0, None)
    iou = shared / (area[:, None] + other_area[None, :] - shared)
    return iou > threshold


def find_spikes(signal, height, jump):
    """Return the positions of the high samples with a steep rise before and a steep fall after."""
    step = np.diff(signal)
    rises = step[:-1] > jump
    falls = step[1:] < -jump
    high = signal[1:-1] > height
    return np.flatnonzero(rises & falls & high) + 1


def drop_outliers(readings, limit):
    """Blank the readings whose z-score is beyond the limit, and count them. NaN is a gap."""
    mean = np.nanmean(readings)
    std = np.nanstd(readings)
    z = (readings - mean) / std
    outliers = np.abs(z) > limit
    cleaned = np.where(outliers, np.nan, readings)
    return cleaned, outliers.sum()


def sales_summary(orders, start, stop):
    """Total the bulk or discounted orders of a period that were not returned."""
    in_period = (orders["day"] >= start) & (orders["day"] < stop)
    promoted = (orders["quantity"] >= 10) | (orders["discount"] > 0.05)
    selected = in_period & promoted & ~orders["returned"]
    amount = orders["price"] * orders["quantity"] * (1 - orders["discount"])
    return {
        "orders": np.count_nonzero(selected),
        "units": orders["quantity"][selected].sum(),
        "revenue": amount[selected].sum(),
    }


def segmentation_scores(scores, labels, threshold, ignore=255):
    """Score a binary segmentation, leaving out the pixels with the ignore label."""
    valid = labels != ignore
    predicted = (scores >= threshold) & valid
    actual = labels == 1
    tp = np.sum(predicted & actual)
    fp = np.sum(predicted & ~actual)
    fn = np.sum(~predicted & actual)
    precision = tp / (tp + fp + 1e-9)
    recall = tp / (tp + fn + 1e-9)
    dice = 2 * tp / (2 * tp + fp + fn + 1e-9)
    return {"precision": precision, "recall": recall, "dice": dice}

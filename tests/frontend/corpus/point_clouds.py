"""Crops, distances, voxels and projections of points."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .inputs import bools, floats, given, idiom, ints

POINTS = floats(53, 3)
FINITE = floats(53, 3, special=False)
SCAN = floats(53, 4)
CENTRES = floats(5, 3, special=False)
VECTOR = floats(3, low=-1, high=1, special=False)
VALUES = floats(53)
LABELS = ints(53, low=0, high=5, dtype="int32")
FACES = ints(20, 3, low=0, high=53)

VOXEL_SIZE = np.array([0.5, 0.5, 1.0], dtype=np.float32)
TRAINING_ID = np.array([255, 0, 0, 1, 2], dtype=np.uint8)


class Camera(NamedTuple):
    fx: float
    fy: float
    cx: float
    cy: float


class Cloud(NamedTuple):
    xyz: np.ndarray
    intensity: np.ndarray


@dataclass(frozen=True)
class Box:
    centre: np.ndarray
    size: np.ndarray


def dot(a, b):
    return np.sum(a * b, axis=-1)


@idiom(SCAN, [-3, -3, -2, 3, 3, 2.5])
def crop_to_range(points, limits):
    mask = (points[:, 0] >= limits[0]) & (points[:, 0] <= limits[3])
    mask &= (points[:, 1] >= limits[1]) & (points[:, 1] <= limits[4])
    mask &= (points[:, 2] >= limits[2]) & (points[:, 2] <= limits[5])
    return points[mask]


@idiom(POINTS, Box(VECTOR, given([5, 6, 4.5], "float32")))
def inside_box(points, box):
    return (np.abs(points - box.centre) <= box.size / 2).all(1)


@idiom(SCAN, 1.5)
def remove_ego_returns(points, radius):
    close = np.logical_and(np.abs(points[:, 0]) < radius, np.abs(points[:, 1]) < radius)
    return points[np.logical_not(close), :]


@idiom(SCAN, 1.1, 4.1, sums=True)
def range_gate(points, near, far):
    distance = np.linalg.norm(points[:, :3], axis=1)
    keep = (distance > near) & (distance < far)
    return points[keep], distance[keep]


@idiom(POINTS)
def obstacle_footprint(p):
    m = (p[:, 2] > -1.5) & (p[:, 2] < 2)
    return p[m, :2]


@idiom(Cloud(POINTS, VALUES))
def drop_invalid_returns(cloud):
    ok = ~np.isnan(cloud.xyz).any(axis=1) & (cloud.intensity > 0)
    return Cloud(cloud.xyz[ok], cloud.intensity[ok])


@idiom(POINTS, (0.0, 0.6, 0.8, -0.25), 0.75)
def plane_inliers(points, plane, tolerance):
    a, b, c, d = plane
    x, y, z = points.T
    distance = np.abs(a * x + b * y + c * z + d) / np.sqrt(a**2 + b**2 + c**2)
    return np.flatnonzero(distance < tolerance)


@idiom(FINITE, sums=True)
def fit_unit_sphere(points):
    points -= points.mean(axis=0)
    points /= np.max(np.sqrt(np.sum(points**2, axis=1)))
    return points


@idiom(POINTS, sums=True)
def unit_normals(normals):
    length = np.linalg.norm(normals, axis=-1, keepdims=True)
    length[length == 0] = 1
    return normals / length


@idiom(POINTS, POINTS, VECTOR)
def flip_normals_to_viewer(points, normals, viewpoint):
    away = dot(normals, viewpoint - points) < 0
    normals[away] *= -1
    return away


@idiom(POINTS, CENTRES, sums=True)
def assign_to_centres(points, centres):
    d = np.linalg.norm(points[:, None, :] - centres[None, :, :], axis=2)
    return np.where(d.min(axis=1) < 3.1, d.argmin(axis=1), -1), d.min(axis=1)


@idiom(POINTS, 2.1, 2)
def radius_outliers(points, radius, min_neighbours):
    d2 = np.square(points[:, np.newaxis] - points).sum(-1)
    np.fill_diagonal(d2, np.inf)
    return np.count_nonzero(d2 < radius * radius, axis=1) < min_neighbours


@idiom(FINITE, CENTRES, sums=True)
def chamfer_distance(a, b):
    d2 = ((np.expand_dims(a, 1) - np.expand_dims(b, 0)) ** 2).sum(axis=-1)
    return d2.min(axis=1).mean() + d2.min(axis=0).mean()


@idiom(FINITE, floats(53, low=0, high=30, special=False), 7, sums=True)
def farthest_point_step(points, nearest, last):
    d = np.sum((points - points[last]) ** 2, axis=1)
    np.minimum(nearest, d, out=nearest)
    return np.argmax(nearest)


@idiom(FINITE)
def voxel_keys(points):
    cell = np.floor((points - points.min(0)) / VOXEL_SIZE).astype(np.int64)
    return cell[:, 0] << 20 | cell[:, 1] << 10 | cell[:, 2]


@idiom(FINITE, 0.5)
def occupancy_grid(points, resolution):
    ij = (points[:, :2] // resolution).astype(np.int32) + 5
    inside = np.all((ij >= 0) & (ij < (10, 12)), axis=1)
    grid = np.zeros((10, 12), dtype=bool)
    grid[ij[inside, 0], ij[inside, 1]] = True
    return grid


@idiom(FINITE, LABELS)
def tallest_point_per_cluster(points, cluster):
    top = np.full(5, -np.inf, dtype=points.dtype)
    np.maximum.at(top, cluster, points[:, 2])
    return top, points[:, 2] == top[cluster]


@idiom(POINTS, Camera(8.0, 8.0, 6.0, 5.0), (10, 12))
def project_into_image(points, camera, shape):
    height, width = shape
    z = points[:, 2]
    u = camera.fx * points[:, 0] / z + camera.cx
    v = camera.fy * points[:, 1] / z + camera.cy
    visible = (z > 0) & (u >= 0) & (u < width) & (v >= 0) & (v < height)
    return np.stack([u, v], axis=1), visible


@idiom(ints(10, 12, low=0, high=10001, dtype="uint16"), Camera(8.0, 8.0, 6.0, 5.0))
def depth_to_points(depth, camera):
    fx, fy, cx, cy = camera
    v, u = np.indices(depth.shape)
    z = depth / 1000.0
    xyz = np.stack(((u - cx) * z / fx, (v - cy) * z / fy, z), axis=-1)
    return xyz[(z > 0) & (z < 6)]


@idiom(POINTS)
def homogeneous_points_in_front(points):
    ones = np.ones((len(points), 1), dtype=points.dtype)
    return np.hstack([points, ones])[points[:, 0] > 0]


@idiom(floats(53, 3, minus_zero=False))
def bounds_of_finite_points(points):
    good = points[np.isfinite(points).all(axis=-1)]
    return np.concatenate([good.min(axis=0), good.max(axis=0)])


@idiom(FINITE, LABELS, 2, sums=True)
def cluster_centroid(points, labels, k):
    member = labels == k
    return points[member].sum(axis=0) / np.maximum(member.sum(), 1)


@idiom(ints(53, low=0, high=5 << 16, dtype="uint32"))
def split_panoptic_labels(raw):
    semantic, instance = raw >> 16, raw & 0xFFFF
    return np.take(TRAINING_ID, semantic), np.where(semantic >= 3, instance, 0)


@idiom({"bits": ints(53, dtype="uint8"), "z": ints(53, low=-5000, high=5000, dtype="int32")})
def last_return_heights(record):
    number, count = record["bits"] & 0b111, (record["bits"] >> 3) & 0b111
    return record["z"][number >= count] * 0.01 + 120.0


@idiom(POINTS, FACES)
def upward_faces(vertices, faces):
    v0, v1, v2 = vertices[faces[:, 0]], vertices[faces[:, 1]], vertices[faces[:, 2]]
    return np.cross(v1 - v0, v2 - v0)[:, 2] > 0


@idiom(bools(53, share=0.8), FACES)
def reindex_surviving_faces(keep, faces):
    new_index = np.cumsum(keep) - 1
    return new_index[faces[keep[faces].all(axis=1)]]


@idiom(VECTOR, POINTS, given([[1, -3, -3], [3, 3, 3]], "float32"))
def rays_hit_box(origin, directions, corners):
    inverse = directions**-1
    t0, t1 = (corners[0] - origin) * inverse, (corners[1] - origin) * inverse
    enter = np.minimum(t0, t1).max(axis=1)
    leave = np.maximum(t0, t1).min(axis=1)
    return (enter <= leave) & (leave > 0)


@idiom(POINTS, given([[-3, -2], [3, -3], [1, 0], [2.5, 3], [-2, 2]], "float32"))
def inside_polygon(points, polygon):
    x, y = points[:, 0:1], points[:, 1:2]
    x0, y0 = polygon.T
    x1, y1 = np.roll(polygon, -1, axis=0).T
    crosses = ((y0 > y) != (y1 > y)) & (x < (x1 - x0) * (y - y0) / (y1 - y0) + x0)
    return np.logical_xor.reduce(crosses, axis=1)

"""Triangulate a room's quads and bake its lighting into vertex colours, as in a scan."""

import numpy as np
import shapely
from numpy.random import Generator

from scenes.houses.layout import Room
from scenes.houses.palette import Material
from scenes.houses.shapes import Shape

_PATCH_M = 0.55  # the approximate spacing of light samples
_AXIS_SHADES, _SIGN_SHADES = np.array([0.7, 0.9, 0.85]), np.array([0.06, 0.1, 0.05])
_CELL_CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 0], [1, 1], [0, 1]])


def measure_quads(quads: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (Q, 2) width and height, and the (Q, 3) unit normal, of the (Q, 4, 3) `quads`."""
    horizontal = (quads[:, 1] - quads[:, 0] + quads[:, 2] - quads[:, 3]) / 2
    vertical = (quads[:, 3] - quads[:, 0] + quads[:, 2] - quads[:, 1]) / 2
    normals = np.cross(horizontal, vertical)
    sizes_m = np.linalg.norm([horizontal, vertical], axis=2).T
    return sizes_m, normals / np.linalg.norm(normals, axis=1, keepdims=True)


def tessellate_quads(
    quads: np.ndarray, materials: list[Material], patch_m: float | np.ndarray = _PATCH_M
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the quad index, position, normal and texture coordinates of each triangle corner."""
    sizes_m, normals = measure_quads(quads)
    divisions = np.ceil(sizes_m / patch_m).astype(int).clip(1)
    quad = np.repeat(np.arange(len(quads)), divisions.prod(1))
    rank = np.arange(len(quad)) - np.searchsorted(quad, quad)
    cell = np.stack([rank % divisions[quad, 0], rank // divisions[quad, 0]], 1)
    st = ((cell[:, None] + _CELL_CORNERS) / divisions[quad, None]).reshape(-1, 2)
    quad = quad.repeat(6)

    s, t, corners = st[:, :1], st[:, 1:], quads[quad].transpose(1, 0, 2)
    points = (1 - t) * ((1 - s) * corners[0] + s * corners[1])
    points += t * ((1 - s) * corners[3] + s * corners[2])
    tiles_m = np.array([material.tile_m or np.nan for material in materials])[:, None]
    uvs = np.nan_to_num(sizes_m / tiles_m, nan=1)[quad] * np.concatenate([s, 1 - t], 1)
    return quad, points, normals[quad], uvs


def bake_lighting(
    rng: Generator,
    shape: Shape,
    room: Room,
    footprints: list[shapely.Polygon],
    exposure: float,
    lighting: str,
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the first four fields of a `Mesh`. `lighting` is `HouseStyle.lighting`."""
    materials = shape.materials
    quad, points, normals, uvs = tessellate_quads(np.array(shape.quads), materials)
    light = np.full_like(points, exposure)
    if lighting == "lamps":
        light *= _compute_lamp_light(rng, points, normals, room, footprints)
    elif lighting == "sides":
        light *= (normals**2 @ _AXIS_SHADES + normals @ _SIGN_SHADES)[:, None]
    light[np.array([material.is_emissive for material in materials])[quad]] = 1
    tints = (np.array([material.tint for material in materials])[quad] * light).clip(0, 1)
    texture_ids = np.array([material.texture_id for material in materials])[quad[::3]]
    return points.reshape(-1, 3, 3), uvs.reshape(-1, 3, 2), tints.reshape(-1, 3, 3), texture_ids


def _compute_lamp_light(
    rng: Generator,
    points: np.ndarray,
    normals: np.ndarray,
    room: Room,
    footprints: list[shapely.Polygon],
) -> np.ndarray:
    def sample_lamp_colour() -> np.ndarray:
        warmth = rng.normal(0.03, 0.07)
        return np.array([1 + warmth, 1, 1 - 1.5 * warmth])

    light = np.tile(rng.uniform(0.45, 0.75) * sample_lamp_colour(), (len(points), 1))
    lamp_count = rng.integers(1, 4)
    for _ in range(lamp_count):
        x, z = rng.uniform(room.low + 0.4, room.high - 0.4)
        rays = [x, rng.uniform(1.0, 2.2), z] - points
        ranges_m = np.linalg.norm(rays, axis=1)
        diffuse = ((rays * normals).sum(1) / ranges_m).clip(0) * 0.85 + 0.15
        power = rng.uniform(0.5, 1.0) / lamp_count**0.5
        light += (power * diffuse / (1 + (ranges_m / 2.8) ** 2))[:, None] * sample_lamp_colour()

    # Ambient occlusion: floor-level vertices are darker near furniture.
    low = points[:, 1] < 0.02
    if footprints:
        floor_points = shapely.points(points[low, ::2])
        distances_m = shapely.distance(floor_points, shapely.multipolygons(footprints))
        light[low] *= 1 - rng.uniform(0.15, 0.4) * np.exp(-distances_m / 0.2)[:, None]
    return light

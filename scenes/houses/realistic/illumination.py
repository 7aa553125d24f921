"""Light at surface points: ambient occlusion, and lamps, windows and sun with cast shadows.

Rays march through a voxel grid. Each occupied voxel only attenuates, which softens the shadows.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy
from numpy.random import Generator

from scenes.geometry import dot
from scenes.houses.layout import Room
from scenes.houses.lighting import measure_quads
from scenes.jit import compile_inline, compile_kernel
from scenes.navmesh.surface import Point

_VOXEL_M = 0.08
_VOXEL_TRANSMITTANCE = 0.3
_OCCLUSION_RANGE_M = 0.75
_MIN_INTENSITY = 0.06  # subtracted from every light, so that distant ones need no rays
_AMBIENT_CELL_M = 0.25
_DIRECTION_COUNT = 20


def _create_sphere_directions() -> np.ndarray:
    """Return evenly spread unit vectors: a Fibonacci lattice."""
    ranks = np.arange(_DIRECTION_COUNT) + 0.5
    heights, angles = 1 - 2 * ranks / _DIRECTION_COUNT, ranks * math.pi * (3 - 5**0.5)
    radii = np.sqrt(1 - heights**2)
    return np.stack([radii * np.cos(angles), heights, radii * np.sin(angles)], 1)


class Light(NamedTuple):
    position: np.ndarray
    axis: np.ndarray  # the intensity is proportional to 1 + axis . direction, at least 0
    colour: np.ndarray
    range_m: float  # at which the intensity halves


class Illumination:
    def __init__(
        self,
        rng: Generator,
        triangles: np.ndarray,
        rooms: Sequence[Room],
        lamp_positions: Sequence[Sequence[np.ndarray]],
        windows: np.ndarray,
    ) -> None:
        """`lamp_positions` has a list per room, and `windows` is (W, 4, 3) quads."""
        voxel_counts = (triangles.max((0, 1)) / _VOXEL_M + 1).astype(int)
        self._voxels = _voxelise_triangles(triangles, tuple(voxel_counts.tolist()))
        self._occlusion_strength = rng.uniform(0.5, 1)
        ceiling_m, house_colour = triangles[..., 1].max(), _sample_light_colour(rng, 0.06)
        ambient_level, room_spread = rng.uniform(0.25, 0.8), rng.uniform(0.05, 0.45)
        cells = np.ceil(np.max([room.high for room in rooms], 0) / _AMBIENT_CELL_M).astype(int)
        ambient, lights = np.full((*cells, 3), ambient_level), []
        for room, positions in zip(rooms, lamp_positions):
            colour = house_colour * _sample_light_colour(rng, 0.025)
            colour *= np.exp(rng.normal(0, room_spread))
            (x0, z0), (x1, z1) = np.rint([room.low, room.high] / np.array(_AMBIENT_CELL_M)).astype(
                int
            )
            ambient[x0:x1, z0:z1] = ambient_level * colour
            axis = np.array([0, -rng.uniform(0, 3), 0])
            lamp_colour = colour * _sample_light_colour(rng, 0.05) * (rng.random() < 0.85)
            for position in positions:
                is_low = position[1] < 0.7 * ceiling_m
                power = rng.uniform(0.6, 1.5) / (1 if is_low else 1 - axis[1] / 2)
                range_m = 1.2 if is_low else 0.7 * position[1]
                lights.append(Light(position, axis * (not is_low), power * lamp_colour, range_m))
        self._ambient = scipy.ndimage.gaussian_filter(ambient, (1, 1, 0))
        daylight = rng.uniform(0.1, 0.9) / _sample_light_colour(rng, 0.04)
        sizes_m, normals = measure_quads(windows)
        for window, size_m, normal in zip(windows, sizes_m, normals):
            position, range_m = window.mean(0) + 0.2 * normal, 1.1 * size_m.prod() ** 0.5
            lights.append(Light(position, 1.5 * normal, daylight * 0.7, range_m))
        self._lights = np.array([np.hstack(light) for light in lights]).reshape(-1, 10)
        azimuth, elevation = rng.uniform([0, 0.35], [math.tau, 1.0])
        self._to_sun = np.array([np.cos(azimuth), np.tan(elevation), np.sin(azimuth)])
        self._to_sun /= np.linalg.norm(self._to_sun)
        self._sun_colour = rng.uniform(0.5, 1.6) * np.array([1.05, 1, 0.88])
        self._sunlit_windows = windows[(normals @ self._to_sun < -0.2) & (rng.random() < 0.4)]

    def compute_light(self, points: np.ndarray, normals: np.ndarray) -> np.ndarray:
        """Return the (N, 3) light at `points`, on an arbitrary scale."""
        origins = points + 1.1 * _VOXEL_M * normals
        openness = _compute_openness(self._voxels, origins, normals, _create_sphere_directions())
        openness = 1 - self._occlusion_strength * (1 - openness)
        cells = (origins[:, ::2] / _AMBIENT_CELL_M - 0.5).T
        ambient = np.stack(
            [
                scipy.ndimage.map_coordinates(channel, cells, order=1, mode="nearest")
                for channel in self._ambient.transpose(2, 0, 1)
            ],
            1,
        )
        direct = _compute_direct_light(self._voxels, origins, normals, self._lights)
        light = ambient * (openness * (1 + normals @ [0.07, 0.05, 0.03]))[:, None]
        light += direct * (0.4 + 0.6 * openness[:, None])
        for window in self._sunlit_windows:
            light += self._compute_sunlight(origins, normals, window)[:, None] * self._sun_colour
        return light

    def _compute_sunlight(
        self, origins: np.ndarray, normals: np.ndarray, window: np.ndarray
    ) -> np.ndarray:
        """Return the (N,) intensity of the sunlight that reaches `origins` through `window`."""
        basis = np.array([window[1] - window[0], window[3] - window[0], -self._to_sun])
        s, t, range_m = ((origins - window[0]) @ np.linalg.inv(basis)).T
        intensity = (normals @ self._to_sun).clip(0)
        intensity *= (np.abs(s - 0.5) < 0.5) & (np.abs(t - 0.5) < 0.5) & (range_m > 0.3)
        lit = np.flatnonzero(intensity)
        intensity[lit] *= _trace_parallel_rays(
            self._voxels, origins[lit], self._to_sun, range_m[lit] - 0.3
        )
        return intensity


def _sample_light_colour(rng: Generator, spread: float) -> np.ndarray:
    warmth = rng.normal(0.3 * spread, spread)
    return np.exp([warmth, rng.normal(0, 0.15 * spread), -1.4 * warmth])


@compile_inline
def _is_inside(voxels: np.ndarray, x: float, y: float, z: float) -> bool:
    return 0 <= x < voxels.shape[0] and 0 <= y < voxels.shape[1] and 0 <= z < voxels.shape[2]


@compile_kernel
def _voxelise_triangles(triangles: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    voxels = np.zeros(shape, np.bool_)
    for triangle in triangles / _VOXEL_M:
        a, b, c = triangle[0], triangle[1], triangle[2]
        u_count = int(1.5 * max(abs(b[0] - a[0]), abs(b[1] - a[1]), abs(b[2] - a[2]))) + 1
        v_count = int(1.5 * max(abs(c[0] - a[0]), abs(c[1] - a[1]), abs(c[2] - a[2]))) + 1
        for i in range(u_count + 1):
            for j in range(int(v_count * (1 - i / u_count)) + 1):
                u, v = i / u_count, j / v_count
                x = a[0] + u * (b[0] - a[0]) + v * (c[0] - a[0])
                y = a[1] + u * (b[1] - a[1]) + v * (c[1] - a[1])
                z = a[2] + u * (b[2] - a[2]) + v * (c[2] - a[2])
                if _is_inside(voxels, x, y, z):
                    voxels[int(x), int(y), int(z)] = True
    return voxels


@compile_inline
def _get_row(array: np.ndarray, row: int, column: int = 0) -> Point:
    return array[row, column], array[row, column + 1], array[row, column + 2]


@compile_inline
def _trace_ray(voxels: np.ndarray, origin: Point, direction: Point, range_m: float) -> float:
    """Return the transmittance along the unit vector `direction`."""
    x, y, z = origin[0] / _VOXEL_M, origin[1] / _VOXEL_M, origin[2] / _VOXEL_M
    transmittance = 1.0
    for _ in range(int(range_m / _VOXEL_M)):
        x, y, z = x + direction[0], y + direction[1], z + direction[2]
        if not _is_inside(voxels, x, y, z):
            return transmittance * _VOXEL_TRANSMITTANCE
        if voxels[int(x), int(y), int(z)]:
            transmittance *= _VOXEL_TRANSMITTANCE
            if transmittance < 0.1:
                return 0.0
    return transmittance


@compile_kernel
def _trace_parallel_rays(
    voxels: np.ndarray, origins: np.ndarray, direction: np.ndarray, ranges_m: np.ndarray
) -> np.ndarray:
    transmittances, ray = np.empty(len(origins)), (direction[0], direction[1], direction[2])
    for i in range(len(origins)):
        transmittances[i] = _trace_ray(voxels, _get_row(origins, i), ray, ranges_m[i])
    return transmittances


@compile_kernel
def _compute_openness(
    voxels: np.ndarray, origins: np.ndarray, normals: np.ndarray, directions: np.ndarray
) -> np.ndarray:
    """Return the cosine-weighted share of each hemisphere that nothing nearby occludes."""
    openness = np.empty(len(origins))
    for i in range(len(origins)):
        origin, normal, total, weight_sum = _get_row(origins, i), _get_row(normals, i), 0.0, 1e-9
        for j in range(len(directions)):
            direction = _get_row(directions, j)
            weight = dot(direction, normal)
            if weight > 0:
                total += weight * _trace_ray(voxels, origin, direction, _OCCLUSION_RANGE_M)
                weight_sum += weight
        openness[i] = total / weight_sum
    return openness


@compile_kernel
def _compute_direct_light(
    voxels: np.ndarray, origins: np.ndarray, normals: np.ndarray, lights: np.ndarray
) -> np.ndarray:
    """Return the (N, 3) light from `lights`, whose rows are flattened `Light` tuples."""
    totals = np.zeros((len(origins), 3))
    for i in range(len(origins)):
        origin, normal = _get_row(origins, i), _get_row(normals, i)
        for j in range(len(lights)):
            ray = lights[j, 0] - origin[0], lights[j, 1] - origin[1], lights[j, 2] - origin[2]
            range_m = math.sqrt(dot(ray, ray)) + 1e-6
            ray = ray[0] / range_m, ray[1] / range_m, ray[2] / range_m
            intensity = max(dot(ray, normal), 0) * max(1 - dot(ray, _get_row(lights, j, 3)), 0)
            intensity = intensity / (1 + (range_m / lights[j, 9]) ** 2) - _MIN_INTENSITY
            if intensity * lights[j, 7] > 0:
                intensity *= _trace_ray(voxels, origin, ray, range_m - _VOXEL_M)
                for channel in range(3):
                    totals[i, channel] += intensity * lights[j, 6 + channel]
    return totals

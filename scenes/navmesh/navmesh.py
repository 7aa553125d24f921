"""Queries on a loaded navmesh."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.random import Generator

from scenes.jit import compile_kernel
from scenes.navmesh import search, surface
from scenes.navmesh.format import NavmeshData, read_navmesh

type Position = Sequence[float] | np.ndarray  # x, y, z; anything after them is ignored

_MIN_POLYGON_M2 = 1e-5  # Habitat disables smaller ones on loading


def to_point(position: Position) -> surface.Point:
    return float(position[0]), float(position[1]), float(position[2])


@compile_kernel
def label_components(neighbours: np.ndarray) -> np.ndarray:
    """Return the connected component of each row of (N, K) `neighbours`, where -1 is no edge."""
    roots = np.arange(len(neighbours))  # not SciPy's, whose import would delay the first frame
    for node in range(len(neighbours)):
        for other in neighbours[node]:
            a, b = node, other if other >= 0 else node
            while roots[a] != a or roots[b] != b:
                a, b = roots[a], roots[b]
            roots[a] = roots[b] = roots[node] = min(a, b)
    count = 0
    for node in range(len(roots)):  # a root precedes its descendants
        is_root = roots[node] == node
        roots[node] = count if is_root else roots[roots[node]]
        count += is_root
    return roots


class Navmesh:
    """The positions that a robot's centre can occupy, in world coordinates."""

    def __init__(self, data: NavmeshData) -> None:
        self.settings = data.settings
        spokes = data.corners[:, 1:] - data.corners[:, :1]
        self._fan_areas_m2 = np.abs(np.cross(spokes[:, :-1], spokes[:, 1:])[..., 1]) / 2
        self.areas_m2 = self._fan_areas_m2.sum(1)
        enabled = data.walkable & (self.areas_m2 >= _MIN_POLYGON_M2)
        neighbours = np.where(enabled[:, None] & enabled[data.neighbours], data.neighbours, -1)
        self.polygons = surface.Polygons(
            data.corners,
            data.counts,
            neighbours,
            np.concatenate([data.corners.min(1), data.corners.max(1)], 1),
            np.where(enabled, label_components(neighbours), -1).astype(np.int64),
            data.detail,
            np.concatenate([[0], np.cumsum(data.detail_counts)]),
            data.settings.climb_m,
        )
        rows, slots = np.nonzero(enabled[:, None] & (np.arange(6) < data.counts[:, None]))
        self.edges = np.stack([data.corners[rows, slots], data.corners[rows, (slots + 1) % 6]], 1)
        self.edge_sides = np.stack([rows, neighbours[rows, slots]], 1)  # (polygon, neighbour)
        self.walls = self.edges[self.edge_sides[:, 1] < 0]  # (W, 2, 3)

    def snap_point(self, position: Position) -> np.ndarray:
        """Return the nearest navigable point, or NaNs if none is within 2 m across and 4 m up."""
        return np.array(surface.snap_point(self.polygons, to_point(position))[1])

    def geodesic(self, a: Position, b: Position) -> float:
        """Return the geodesic distance from `a` to `b` in metres, or infinity if unreachable."""
        return search.find_path(self.polygons, to_point(a), to_point(b))[0]

    def find_path(self, a: Position, b: Position) -> np.ndarray:
        """Return the (N, 3) corners of the path that `geodesic` measures; empty if unreachable."""
        return search.find_path(self.polygons, to_point(a), to_point(b))[1]

    def try_step(self, a: Position, b: Position, sliding: bool = False) -> np.ndarray:
        """Return the position reached by moving from `a` towards `b`."""
        return np.array(surface.try_step(self.polygons, to_point(a), to_point(b), bool(sliding)))

    def sample_points(self, rng: Generator, count: int, allowed: np.ndarray) -> np.ndarray:
        """Return (count, 3) points sampled uniformly from the polygons in the mask `allowed`."""
        weights = (self._fan_areas_m2 * allowed[:, None]).ravel()
        polygon, fan = np.divmod(rng.choice(len(weights), count, p=weights / weights.sum()), 4)
        faces = self.polygons.corners[polygon[:, None], np.stack([0 * fan, fan + 1, fan + 2], 1)]
        points = (rng.dirichlet(np.ones(3), count)[..., None] * faces).sum(1)
        return np.array([self.snap_point(point) for point in points])


def load_navmesh(path: str | os.PathLike[str]) -> Navmesh:
    """Read a Habitat `.navmesh` file."""
    return Navmesh(read_navmesh(Path(path)))

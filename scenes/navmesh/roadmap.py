"""A dense graph over a navmesh whose minimum-cost routes keep clear of walls."""

import itertools
import math
from typing import NamedTuple

import numpy as np
import scipy

from scenes.jit import compile_inline, compile_kernel
from scenes.navmesh import surface
from scenes.navmesh.navmesh import Navmesh, Position, to_point
from scenes.navmesh.surface import Point, Polygons, cast_ray, get_distance_xz, get_point

MAX_CLEARANCE_M = 0.45  # more clearance does not lower the cost
_TIGHT_M = 0.1
_SPACING_M = 0.12
_LINK_M = 0.28
STOREY_M = 0.6  # walls further above or below belong to another floor
_LONG_LINK_RATE = 50.0


class RouteTree(NamedTuple):
    """The minimum-cost routes from every node to one goal."""

    points: np.ndarray  # (N, 3), grouped by polygon
    starts: np.ndarray  # (P + 1,) each polygon's first node
    costs: np.ndarray  # (N,) infinite where the goal cannot be reached
    successors: np.ndarray  # (N,) the next node, negative at the last


class Roadmap:
    def __init__(self, navmesh: Navmesh) -> None:
        self.navmesh = navmesh
        mesh = navmesh.polygons
        # Nodes along every shared edge keep the graph connected through gaps of any width.
        shared = navmesh.edge_sides[:, 1] >= 0
        nodes, midpoints = [_create_lattice(mesh)], []
        count = len(nodes[0])
        for (a, b), polygon in zip(navmesh.edges[shared], navmesh.edge_sides[shared, 0]):
            pieces = int(math.dist(a, b) / _SPACING_M) | 1
            along = (np.arange(pieces)[:, None] + 0.5) / pieces
            nodes.append(np.column_stack([a + along * (b - a), np.full(pieces, polygon)]))
            midpoints.append((polygon, count + pieces // 2))
            count += pieces
        table = np.concatenate(nodes)
        order = np.argsort(table[:, 3], kind="stable")
        rank = np.argsort(order)
        self._points, polygons = table[order, :3].copy(), table[order, 3].astype(np.int64)
        self._starts = np.searchsorted(polygons, np.arange(len(mesh.counts) + 1))

        tree = scipy.spatial.cKDTree(self._points * [1, 0.5, 1])
        pairs = tree.query_pairs(_LINK_M, output_type="ndarray")
        spans = [
            (rank[first], rank[second])
            for _, group in itertools.groupby(midpoints, key=lambda midpoint: midpoint[0])
            for (_, first), (_, second) in itertools.combinations(group, 2)
            if math.dist(table[first, :3], table[second, :3]) > _LINK_M
        ]
        pairs = np.concatenate([pairs, np.array(spans, np.int64).reshape(-1, 2)])
        costs = _compute_link_costs(mesh, navmesh.walls, self._points, polygons, pairs)
        (first, second), costs = pairs[np.isfinite(costs)].T, costs[np.isfinite(costs)]
        ends = (np.concatenate([first, second]), np.concatenate([second, first]))
        self._graph = scipy.sparse.csr_matrix((np.tile(costs, 2), ends), (count, count))

    def compute_routes(self, goal: Position) -> RouteTree:
        polygon, point = surface.snap_point(self.navmesh.polygons, to_point(goal))
        first, last = self._starts[polygon : polygon + 2]
        nearest = first + np.linalg.norm(self._points[first:last] - point, axis=1).argmin()
        costs, successors = scipy.sparse.csgraph.dijkstra(
            self._graph, indices=nearest, return_predecessors=True
        )
        return RouteTree(self._points, self._starts, costs, successors)


@compile_kernel
def compute_clearance(walls: np.ndarray, point: Point) -> float:
    """Return the distance in metres to the nearest of (W, 2, 3) `walls`, up to MAX_CLEARANCE_M."""
    min_m = MAX_CLEARANCE_M
    for index in range(len(walls)):
        a, b = get_point(walls[index], 0), get_point(walls[index], 1)
        if (
            min(a[0], b[0]) - min_m < point[0] < max(a[0], b[0]) + min_m
            and min(a[2], b[2]) - min_m < point[2] < max(a[2], b[2]) + min_m
        ):
            nearest = surface.project_to_segment(a, b, point)
            if abs(nearest[1] - point[1]) < STOREY_M:
                min_m = min(min_m, get_distance_xz(nearest, point))
    return min_m


@compile_inline
def compute_cost_rate(clearance_m: float) -> float:
    """Return the cost per metre driven at `clearance_m`."""
    near_contact = max(1 - clearance_m / _TIGHT_M, 0.0)
    return 1 + 2.5 * (1 - clearance_m / MAX_CLEARANCE_M) ** 2 + 12 * near_contact


@compile_kernel
def _create_lattice(mesh: Polygons) -> np.ndarray:
    """Return (N, 4) grid points with their polygons. An isolated polygon gets at least one."""
    nodes: list[tuple[float, ...]] = []
    for polygon in range(len(mesh.counts)):
        if mesh.islands[polygon] < 0:
            continue
        box, corners, start_count = mesh.bounds[polygon], mesh.corners[polygon], len(nodes)
        for i in range(math.ceil(box[0] / _SPACING_M), math.floor(box[3] / _SPACING_M) + 1):
            for j in range(math.ceil(box[2] / _SPACING_M), math.floor(box[5] / _SPACING_M) + 1):
                point = (i * _SPACING_M, box[1], j * _SPACING_M)
                if surface.contains_point(mesh, polygon, point):
                    nodes.append(
                        (*surface.project_to_surface(mesh, polygon, point), float(polygon))
                    )
        if len(nodes) == start_count and mesh.neighbours[polygon].max() < 0:
            centre = surface.lerp_points(get_point(corners, 0), get_point(corners, 2), 0.5)
            nodes.append((*centre, float(polygon)))
    return np.array(nodes)


@compile_kernel
def _compute_link_costs(
    mesh: Polygons, walls: np.ndarray, points: np.ndarray, polygons: np.ndarray, pairs: np.ndarray
) -> np.ndarray:
    rates, costs = np.empty(len(points)), np.full(len(pairs), math.inf)
    for node in range(len(points)):
        rates[node] = compute_cost_rate(compute_clearance(walls, get_point(points, node)))
    for index in range(len(pairs)):
        first, second = pairs[index, 0], pairs[index, 1]
        a, b = get_point(points, first), get_point(points, second)
        if polygons[first] == polygons[second] or cast_ray(mesh, polygons[first], a, b) >= 0:
            length_m = get_distance_xz(a, b) + 1e-6  # a sparse matrix takes zero as no link
            rate = (rates[first] + rates[second]) / 2
            costs[index] = length_m * (rate if length_m <= _LINK_M + 1e-5 else _LONG_LINK_RATE)
    return costs

"""The graph on which people walk: the roadmap's nodes that have room for a standing person."""

import weakref
from typing import NamedTuple

import numpy as np
import scipy

from scenes.cache import get_cached_arrays, hash_file
from scenes.geometry import intersect_segments
from scenes.jit import compile_kernel
from scenes.navmesh.roadmap import Roadmap, compute_clearance
from scenes.navmesh.surface import get_point
from scenes.obstacles.figures import get_floor_gap_m
from scenes.obstacles.models import MAX_PERSON_HEIGHT_M
from scenes.scene import Scene

_BUILDER_VERSION = 1
_BODY_RADIUS_M, _KNEE_HEIGHT_M = 0.2, 0.4
_MAX_LINK_M = 0.45  # a longer link could pass under a table between two valid nodes
_MIN_LINK_COST = 1e-3  # keeps the costs of coincident nodes distinct in float32
_MIN_COMPONENT_NODES = 100  # about 1 square metre
_DESTINATION_SPACING_M, _DESTINATION_CLEARANCE_M = 1.2, 0.15
_MIN_DESTINATIONS, _MAX_DESTINATIONS = 8, 96
STOREY_WEIGHTS = np.array([1.0, 3.0, 1.0])  # scales offsets so that another floor is distant


class WalkGraph(NamedTuple):
    points: np.ndarray  # (N, 3)
    link_starts: np.ndarray  # (N + 1,) with the next two, a CSR matrix
    link_targets: np.ndarray
    link_costs: np.ndarray
    destination_nodes: np.ndarray  # (D,)
    destination_islands: np.ndarray  # (D,) navmesh islands
    costs: np.ndarray  # (D, N) from each node to each destination; inf if unreachable


_graphs: weakref.WeakKeyDictionary[Scene, WalkGraph] = weakref.WeakKeyDictionary()


def get_walk_graph(scene: Scene) -> WalkGraph:
    """Return the graph of `scene`, which is cached on disk. It is empty if no person fits."""
    if scene not in _graphs:
        key = scene.mesh_key, hash_file(scene.navmesh_path), scene.robot.radius_m, _BUILDER_VERSION
        arrays = get_cached_arrays("walk-graph", key, lambda: _build_graph(scene)._asdict())
        _graphs[scene] = WalkGraph(**arrays)
    return _graphs[scene]


def _build_graph(scene: Scene) -> WalkGraph:
    roadmap = Roadmap(scene.navmesh)
    points, polygon_sizes = roadmap._points, np.diff(roadmap._starts)
    clearances_m = _compute_clearances_m(scene.navmesh.walls, points)
    has_room = np.repeat(scene.floor_mask, polygon_sizes) & _find_headroom(scene, points)
    has_room &= clearances_m + scene.robot.radius_m >= _BODY_RADIUS_M
    links = roadmap._graph.tocoo()
    is_short = np.linalg.norm(points[links.row] - points[links.col], axis=1) <= _MAX_LINK_M
    links.data = np.maximum(links.data, _MIN_LINK_COST)
    links.data *= is_short & has_room[links.row] & has_room[links.col]
    links.eliminate_zeros()
    labels = scipy.sparse.csgraph.connected_components(links)[1]
    nodes = np.flatnonzero(np.bincount(labels)[labels] >= _MIN_COMPONENT_NODES)
    links, points = links.tocsr()[nodes][:, nodes], points[nodes]
    destinations = _select_destinations(points, clearances_m[nodes])
    costs = np.empty((len(destinations), len(nodes)), np.float32)
    for row, node in zip(costs, destinations):
        row[:] = scipy.sparse.csgraph.dijkstra(links, indices=node)
    islands = np.repeat(scene.navmesh.polygons.islands, polygon_sizes)[nodes[destinations]]
    csr = links.indptr.astype(np.int64), links.indices.astype(np.int32), links.data.astype("f4")
    return WalkGraph(points, *csr, destinations, islands, costs)


@compile_kernel
def _compute_clearances_m(walls: np.ndarray, points: np.ndarray) -> np.ndarray:
    clearances_m = np.empty(len(points))
    for node in range(len(points)):
        clearances_m[node] = compute_clearance(walls, get_point(points, node))
    return clearances_m


def _find_headroom(scene: Scene, points: np.ndarray) -> np.ndarray:
    """Return a mask of the `points` with nothing above them, such as a table top."""
    top_m = MAX_PERSON_HEIGHT_M - get_floor_gap_m(scene)
    has_headroom = np.ones(len(points), bool)
    for x_m, z_m in _BODY_RADIUS_M * np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)]):
        segments = points + [x_m, _KNEE_HEIGHT_M, z_m], points + [x_m, top_m, z_m]
        has_headroom &= intersect_segments(scene.geometry, *segments) > 1
    return has_headroom


def _select_destinations(points: np.ndarray, clearances_m: np.ndarray) -> np.ndarray:
    """Return nodes that are clear of walls, spread by farthest-point sampling."""
    threshold_m = min(_DESTINATION_CLEARANCE_M, clearances_m.max(initial=0) / 2)
    distances_m = np.where(clearances_m >= threshold_m, np.inf, 0.0)
    nodes: list[int] = []
    while len(nodes) < _MAX_DESTINATIONS:
        min_spacing_m = _DESTINATION_SPACING_M if len(nodes) >= _MIN_DESTINATIONS else 0
        if distances_m.max(initial=0) <= min_spacing_m:
            break
        nodes.append(int(distances_m.argmax()))
        offsets_m = (points - points[nodes[-1]]) * STOREY_WEIGHTS
        distances_m = np.minimum(distances_m, np.linalg.norm(offsets_m, axis=1))
    return np.array(nodes, np.int64)

"""Build a navmesh for a robot's dimensions from arbitrary triangles.

Walkable cells are grouped into patches of nearly constant height. A patch cannot overlap itself in
plan view, so each is a 2D problem, regardless of storeys and stairs.
"""

import math
from pathlib import Path

import numpy as np
import scipy

from scenes.common.errors import require
from scenes.navmesh.format import MAX_CORNERS, NavmeshSettings, write_navmesh
from scenes.navmesh.outlines import Borders, Segment, Vertex, trace_borders, triangulate_patches
from scenes.navmesh.voxels import WalkableCells, find_walkable_cells, label_patches
from scenes.robot.profiles import Robot

BUILDER_VERSION = 1
MAX_PLAN_AREA_M2 = 20_000
_MIN_ISLAND_M2 = 0.5
_PATCH_BAND_M = 0.06  # under half the shortest robot, so a patch has one cell per column
_WINDING_REMEDY = (
    "Its lowest horizontal faces are wound to face down, so they are invisible from above. Flip "
    "their normals, or make their material double-sided. If it is upside down, change --up."
)
_PLACEMENT_REMEDY = (
    "Check --up and --scale with python -m harness.inspect_scene, or use a smaller --robot."
)


def build_navmesh(triangles: np.ndarray, robot: Robot, path: Path, scene: str) -> None:
    """Write the navmesh of (T, 3, 3) world triangles to `path`. `scene` is named in errors."""
    settings = NavmeshSettings(0.03, 0.025, robot.height_m, robot.radius_m, robot.max_climb_m)
    origin = triangles.min((0, 1)).astype(np.float64) * [1, 0, 1]
    width_m, _, depth_m = triangles.max((0, 1)) - origin
    require(
        max(width_m, 1) * max(depth_m, 1) <= MAX_PLAN_AREA_M2,
        f"{scene} is {width_m:,.0f} by {depth_m:,.0f} m, over the limit of {MAX_PLAN_AREA_M2:,} "
        "square metres. Check --scale, or crop it.",
    )
    cells = find_walkable_cells(triangles - origin, settings)
    islands = label_patches(cells.links, cells.heights_m, np.arange(len(cells.xz)), math.inf)
    cells = cells.select_cells(np.bincount(islands)[islands] * settings.cell_m**2 >= _MIN_ISLAND_M2)
    require(
        len(cells.xz),
        f"{scene} has no floor that a robot of radius {robot.radius_m} m fits on. "
        + (_WINDING_REMEDY if _is_floor_reversed(triangles) else _PLACEMENT_REMEDY),
    )

    # The most frequent heights seed first, so that a noisy floor still becomes one patch.
    levels = ((cells.heights_m - cells.heights_m.min()) / settings.cell_height_m).astype(int)
    seeds = np.argsort(-np.bincount(levels)[levels], kind="stable")
    patches = label_patches(cells.links, cells.heights_m, seeds, _PATCH_BAND_M)
    borders = trace_borders(cells, patches)
    faces = triangulate_patches(borders)
    polygons = [(patch, ring) for patch in faces for ring in _merge_triangles(faces[patch])]
    scale = [settings.cell_m, 1, settings.cell_m]
    corners = _assign_heights(polygons, cells, patches) * scale + origin
    counts = np.array([len(ring) for _, ring in polygons])
    write_navmesh(path, settings, corners, counts, _find_neighbours(polygons, borders))


def _is_floor_reversed(triangles: np.ndarray) -> bool:
    """Return whether the lower half of the scene has far more area facing down than up."""
    heights_m = triangles[..., 1].mean(1)
    lower = triangles[heights_m <= (heights_m.min() + heights_m.max()) / 2]
    areas = np.cross(lower[:, 1] - lower[:, 0], lower[:, 2] - lower[:, 0])[:, 1]
    return bool(-areas[areas < 0].sum() > 2 * areas[areas > 0].sum())


def _list_edges(ring: list[Vertex]) -> list[Segment]:
    return list(zip(ring, ring[1:] + ring[:1]))


def _merge_triangles(faces: list[list[Vertex]]) -> list[list[Vertex]]:
    """Return convex polygons made from `faces`, removing the longest shared edges first."""
    rings = dict(enumerate(faces))
    owner = {edge: index for index, ring in rings.items() for edge in _list_edges(ring)}
    shared = [(a, b) for a, b in owner if a < b and (b, a) in owner]
    for a, b in sorted(shared, key=lambda edge: -math.dist(*edge)):
        first, second = rings[owner[a, b]], rings[owner[b, a]]
        if first is second or len(first) + len(second) - 2 > MAX_CORNERS:
            continue
        i, j = first.index(b), second.index(a)
        ring = (first[i:] + first[:i])[:-1] + (second[j:] + second[:j])[:-1]
        corners = zip(ring[-1:] + ring, ring, ring[1:] + ring[:1])
        if all(
            (r[0] - p[0]) * (q[1] - p[1]) >= (q[0] - p[0]) * (r[1] - p[1]) for p, q, r in corners
        ):
            del rings[owner[b, a]]
            rings[owner[a, b]] = ring
            owner.update(dict.fromkeys(_list_edges(ring), owner[a, b]))
    return list(rings.values())


def _assign_heights(
    polygons: list[tuple[int, list[Vertex]]], cells: WalkableCells, patches: np.ndarray
) -> np.ndarray:
    """Return (P, 6, 3) corners, each at the height of the nearest cell of its patch."""
    plan = np.array([ring + ring[:1] * (MAX_CORNERS - len(ring)) for _, ring in polygons])
    separation = 1e6  # along a third axis, so that queries stay within one patch
    is_border = (np.append(patches, -1)[cells.links] != patches[:, None]).any(1)
    tree = scipy.spatial.cKDTree(
        np.column_stack([cells.xz[is_border] + 0.5, patches[is_border] * separation])
    )
    layers = np.repeat([patch * separation for patch, _ in polygons], MAX_CORNERS)
    nearest = tree.query(np.column_stack([plan.reshape(-1, 2), layers]))[1]
    heights_m = cells.heights_m[is_border][nearest].reshape(-1, MAX_CORNERS)
    return np.stack([plan[..., 0], heights_m, plan[..., 1]], -1)


def _find_neighbours(polygons: list[tuple[int, list[Vertex]]], borders: Borders) -> np.ndarray:
    adjacent = {}
    for (low, high), segments in borders.items():
        for a, b in segments:
            adjacent[low, a, b] = adjacent[low, b, a] = high
            adjacent[high, a, b] = adjacent[high, b, a] = low
    owner = {
        (patch, a, b): index
        for index, (patch, ring) in enumerate(polygons)
        for a, b in _list_edges(ring)
    }
    neighbours = np.full((len(polygons), MAX_CORNERS), -1)
    for index, (patch, ring) in enumerate(polygons):
        for k, (a, b) in enumerate(_list_edges(ring)):
            neighbours[index, k] = owner.get((adjacent.get((patch, a, b), patch), b, a), -1)
    return neighbours

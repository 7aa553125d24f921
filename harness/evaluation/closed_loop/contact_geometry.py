"""Find the point of a scene's mesh that a robot touches when its navmesh stops it."""

import math
from typing import NamedTuple

import numpy as np

from scenes.geometry import Geometry
from scenes.navmesh.roadmap import STOREY_M
from scenes.robot.frames import to_body
from scenes.scene import Scene

_MAX_BOUNDARY_GAP_M = 0.05  # further from the navmesh's boundary, the scene did not stop the robot
_CORNER_M = 0.01  # boundary edges within this of the nearest are tied
_NAVMESH_ERROR_M = 0.2  # a simplified boundary can be this much too far from its obstacle
_MIN_NORMAL_COSINE = 0.5  # and can face it at up to 60°
_SAME_SURFACE_M = 0.05  # as a wall is behind its skirting board
_FLOOR_NOISE_M = 0.01


class Contact(NamedTuple):
    point: np.ndarray  # world x, y, z
    has_obstacle: bool  # if False, `point` is on the floor at the robot's rim
    is_in_vertical_view: bool = False


def find_contact(
    scene: Scene, pose: np.ndarray, camera_height_m: float, half_view_height: float
) -> Contact | None:
    """Return what blocks the robot at `pose`, or None if it is not on the navmesh's boundary.

    `half_view_height` is the tangent of half the vertical field of view. If the obstacle extends
    into that view, the contact point is inside it.
    """
    robot, position = scene.robot, pose[:3]
    if (normal := _find_boundary_normal(scene.navmesh.walls, pose)) is None:
        return None
    reach_m = robot.radius_m + _NAVMESH_ERROR_M
    low_m, high_m = robot.max_climb_m + _FLOOR_NOISE_M, robot.height_m
    box = position + [[-reach_m, low_m, -reach_m], [reach_m, high_m, reach_m]]
    triangles = _select_triangles(scene.geometry, box) - position
    offset = _find_nearest_point(triangles, (low_m, high_m), normal, reach_m)
    if offset is None:
        return Contact(position + robot.radius_m * np.insert(normal, 1, 0), False)
    half_height_m = half_view_height * to_body(pose, np.append(position + offset, 0))[0]
    band_m = (
        max(camera_height_m - half_height_m, low_m),
        min(camera_height_m + half_height_m, high_m),
    )
    if band_m[0] < band_m[1]:
        reach_m = math.hypot(*offset[::2]) + _SAME_SURFACE_M
        if (visible := _find_nearest_point(triangles, band_m, normal, reach_m)) is not None:
            return Contact(position + visible, True, True)
    return Contact(position + offset, True)


def _find_boundary_normal(walls: np.ndarray, pose: np.ndarray) -> np.ndarray | None:
    """Return the outward (x, z) unit normal of the one of (W, 2, 3) `walls` that `pose` is on."""
    points = _project_to_segments(walls - pose[:3])
    is_near = np.hypot(points[:, 0], points[:, 2]) < _MAX_BOUNDARY_GAP_M
    if not (is_near := is_near & (np.abs(points[:, 1]) < STOREY_M)).any():
        return None
    directions = (walls[is_near, 1] - walls[is_near, 0])[:, ::2]
    normals = directions[:, ::-1] * [-1, 1] / np.hypot(*directions.T).clip(1e-9)[:, None]
    # In a corner, the wall across the robot's axis is the one that stopped it.
    alignments = np.abs(normals @ [math.sin(pose[3]), math.cos(pose[3])])
    return normals[np.argmin(np.hypot(*points[is_near, ::2].T) - _CORNER_M * alignments)]


def _select_triangles(geometry: Geometry, box: np.ndarray) -> np.ndarray:
    """Return the (T, 3, 3) triangles whose bounds overlap `box`, a minimum and a maximum point."""
    nodes, leaves = np.zeros(1, int), []
    while len(nodes):  # one level of the hierarchy at a time
        bounds = geometry.boxes[nodes]
        nodes = nodes[((bounds[:, :3] <= box[1]) & (bounds[:, 3:] >= box[0])).all(1)]
        children = geometry.children[nodes]
        leaves.append(-1 - children[children[:, 0] < 0, 0])
        nodes = children[children[:, 0] >= 0].ravel()
    triangles = geometry.leaves[np.concatenate(leaves)].transpose(0, 2, 1).reshape(-1, 3, 3)
    return triangles[((triangles.min(1) <= box[1]) & (triangles.max(1) >= box[0])).all(1)]


def _find_nearest_point(
    triangles: np.ndarray, band_m: tuple[float, float], normal: np.ndarray, reach_m: float
) -> np.ndarray | None:
    """Return the point of `triangles` that is nearest to the Y axis, within the heights `band_m`.

    Only points towards `normal` and within `reach_m` count. Return None if there is none.
    """
    starts, ends = triangles, np.roll(triangles, -1, 1)
    rises_m = np.where(ends[..., 1] == starts[..., 1], 1e-12, ends[..., 1] - starts[..., 1])
    fractions = (np.reshape(band_m, (2, 1, 1)) - starts[..., 1]) / rises_m  # (bound, T, edge)
    points = starts + fractions.clip(0, 1)[..., None] * (ends - starts)
    # A clipped triangle's outline is its clipped edges, and its intersections with the two bounds.
    is_inside = (fractions.max(0) >= 0) & (fractions.min(0) <= 1)
    edges = np.stack([points[0][is_inside], points[1][is_inside]], 1)
    is_crossing = (fractions >= 0) & (fractions <= 1)
    is_cut = is_crossing & np.roll(is_crossing, 1, 2)
    cuts = np.stack([points[is_cut], np.roll(points, 1, 2)[is_cut]], 1)

    points = _project_to_segments(np.concatenate([edges, cuts]))
    distances_m = np.hypot(points[:, 0], points[:, 2])
    is_valid = (points[:, ::2] @ normal >= _MIN_NORMAL_COSINE * distances_m) & (
        distances_m < reach_m
    )
    return points[is_valid][distances_m[is_valid].argmin()] if is_valid.any() else None


def _project_to_segments(segments: np.ndarray) -> np.ndarray:
    """Return the point of each of (N, 2, 3) `segments` that is nearest to the Y axis."""
    starts, spans = segments[:, 0], segments[:, 1] - segments[:, 0]
    lengths_m2 = (spans[:, ::2] ** 2).sum(1).clip(1e-18)
    fractions = -(starts[:, ::2] * spans[:, ::2]).sum(1) / lengths_m2
    return starts + fractions.clip(0, 1)[:, None] * spans

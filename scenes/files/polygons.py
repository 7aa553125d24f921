"""Triangulate the polygons of OBJ and PLY files."""

import numpy as np
import shapely

from scenes.files.primitives import check_finite


def triangulate_polygons(corners: np.ndarray) -> np.ndarray:
    """Return (T, 3) indices into the flattened (P, K, 3) `corners`, in either winding order."""
    polygon_count, corner_count = corners.shape[:2]
    starts = np.arange(polygon_count)[:, None, None] * corner_count
    fan = np.array([(0, index, index + 1) for index in range(1, corner_count - 1)])
    if corner_count == 3:
        return (starts + fan).reshape(-1, 3)
    points = check_finite(corners).astype(float) - corners[:, :1]
    following = np.roll(points, -1, 1)
    normals = np.cross(points, following).sum(1)
    turns = np.matvec(np.cross(points - np.roll(points, 1, 1), following - points), normals)
    is_reflex = turns < -1e-9 * np.vecdot(normals, normals)[:, None]
    # A fan from its only reflex corner covers a polygon exactly.
    fans = starts + (fan + is_reflex.argmax(1)[:, None, None]) % corner_count
    needs_delaunay = is_reflex.sum(1) > 1
    triangles = [fans[~needs_delaunay].reshape(-1, 3)]
    for index in np.flatnonzero(needs_delaunay):
        projected = np.delete(points[index], np.abs(normals[index]).argmax(), axis=1)
        triangles.append(starts[index] + _triangulate_outline(projected))
    return np.concatenate(triangles)


def _triangulate_outline(points: np.ndarray) -> np.ndarray:
    """Return (T, 3) indices into (K, 2) `points`, whose outline may touch itself around holes."""
    polygon = shapely.make_valid(shapely.Polygon(points), method="structure", keep_collapsed=False)
    try:
        triangles = shapely.constrained_delaunay_triangles(polygon)
    except shapely.errors.GEOSException as error:
        raise ValueError(f"a polygon cannot be triangulated: {error}") from error
    vertices = shapely.points(shapely.get_coordinates(triangles))
    indices = shapely.STRtree(shapely.points(points)).nearest(vertices)
    return indices.reshape(-1, 4)[:, :3]

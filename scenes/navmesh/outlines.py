"""Triangulate patches of grid cells so that edges match along shared borders."""

import itertools
from collections import defaultdict

import numpy as np
import scipy
import shapely

from scenes.navmesh.voxels import WalkableCells

Vertex = tuple[float, float]  # (x, z) in cells
Segment = tuple[Vertex, Vertex]
Borders = dict[tuple[int, int], list[Segment]]  # by the two patches, lower first; -1 is a wall

_TOLERANCE_CELLS = 1.3
_MAX_SPLITS = 10
_SIDE_ENDS = np.array([[[1, 0], [1, 1]], [[0, 1], [1, 1]], [[0, 0], [0, 1]], [[0, 0], [1, 0]]])


def trace_borders(cells: WalkableCells, patches: np.ndarray) -> Borders:
    """Return each patch's simplified outline. A shared border is simplified once."""
    adjacent = np.append(patches, -1)[cells.links]
    cell, side = np.nonzero(adjacent < patches[:, None])
    unit_edges = cells.xz[cell, None] + _SIDE_ENDS[side]
    keys = (adjacent[cell, side] + 1) * len(patches) + patches[cell]
    order = np.argsort(keys, kind="stable")
    unique, starts = np.unique(keys[order], return_index=True)
    borders: Borders = {}
    portals: dict[int, list[Segment]] = defaultdict(list)
    # Walls come last, so that they are kept from crossing the portals already fixed.
    for key, group in reversed(list(zip(unique.tolist(), np.split(order, starts[1:])))):
        low, high = key // len(patches) - 1, key % len(patches)
        arcs = shapely.get_parts(shapely.line_merge(shapely.multilinestrings(unit_edges[group])))
        fixed = [shapely.LineString(segment) for segment in portals[high]] if low < 0 else []
        simplified = shapely.simplify(shapely.multilinestrings([*arcs, *fixed]), _TOLERANCE_CELLS)
        lines = [list(line.coords) for line in shapely.get_parts(simplified)[: len(arcs)]]
        borders[low, high] = [pair for line in lines for pair in itertools.pairwise(line)]
        if low >= 0:
            portals[low] += borders[low, high]
            portals[high] += borders[low, high]
    return borders


def triangulate_patches(borders: Borders) -> dict[int, list[list[Vertex]]]:
    """Return each patch's Delaunay triangles. Bisect segments of `borders` until all are edges."""
    patch_borders: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for pair in borders:
        for patch in pair:
            if patch >= 0:
                patch_borders[patch].append(pair)
    meshes, stale = {}, set(patch_borders)
    for remaining in range(_MAX_SPLITS, -1, -1):
        changed: set[int] = set()
        for patch in sorted(stale):
            segments = [segment for pair in patch_borders[patch] for segment in borders[pair]]
            faces, missing = _compute_delaunay(segments)
            meshes[patch] = faces, np.array(segments)
            for pair in patch_borders[patch] if remaining else []:
                if missing.intersection(borders[pair]):
                    borders[pair] = _bisect_segments(borders[pair], missing)
                    changed.update(pair)
        stale = changed - {-1}
    return {
        patch: [[(x, z) for x, z in face] for face in faces[_is_inside(faces, segments)].tolist()]
        for patch, (faces, segments) in meshes.items()
    }


def _compute_delaunay(segments: list[Segment]) -> tuple[np.ndarray, set[Segment]]:
    """Return (T, 3, 2) anticlockwise triangles, and the `segments` that are not their edges."""
    ids = {vertex: i for i, vertex in enumerate({v: None for pair in segments for v in pair})}
    points = np.array(list(ids))
    (x0, z0), (x1, z1) = points.min(0) - 50, points.max(0) + 50
    points = np.concatenate([points, [[x0, z0], [x1, z0], [x1, z1], [x0, z1]]])
    faces = scipy.spatial.Delaunay(points).simplices[:, ::-1]
    edges = set(zip(faces.ravel().tolist(), np.roll(faces, 1, 1).ravel().tolist()))
    return points[faces], {(a, b) for a, b in segments if (ids[a], ids[b]) not in edges}


def _bisect_segments(segments: list[Segment], selected: set[Segment]) -> list[Segment]:
    result = []
    for a, b in segments:
        middle = ((a[0] + b[0]) / 2, (a[1] + b[1]) / 2)
        result += [(a, middle), (middle, b)] if (a, b) in selected else [(a, b)]
    return result


def _is_inside(faces: np.ndarray, segments: np.ndarray) -> np.ndarray:
    """Apply the even-odd rule at each triangle's centre, in blocks to bound memory."""
    (ax, az), (bx, bz) = segments.transpose(1, 2, 0)
    slope = (bx - ax) / np.where(az == bz, 1, bz - az)
    crossings = [
        (((az > z) != (bz > z)) & (x < ax + (z - az) * slope)).sum(1)
        for x, z in np.array_split(faces.mean(1).T[..., None], len(faces) // 512 + 1, axis=1)
    ]
    return np.concatenate(crossings) % 2 == 1

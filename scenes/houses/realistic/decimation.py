"""Reduce a furniture model to a few hundred triangles and one small texture atlas."""

from typing import NamedTuple

import numpy as np
import scipy

from scenes.files.images import decode_image
from scenes.files.mesh import Mesh
from scenes.geometry import build_geometry, intersect_segments

_BUDGET_SIZES_M, _TRIANGLE_BUDGETS = (0.3, 0.6, 1.0, 2.0), (120, 260, 440, 600)
_TEXELS_PER_SIDE = 70  # along the model's longest side, if the atlas has room
_MIN_TEXEL_M = 0.01
_MAX_ATLAS_PX, _MIN_CELL_PX, _MAX_CELL_PX = 256, 4, 64
_SOURCE_TEXTURE_PX = 256
_COLOUR_SAMPLE_COUNT, _ERROR_SAMPLE_COUNT, _ERROR_QUERY_COUNT = 40_000, 8000, 2000
# These are fractions of the model's longest side.
_WELD_TOLERANCE, _CLUSTER_SIZES = 1e-4, (0.012, 0.025, 0.05)
_ERROR_PER_BUDGET = 0.003  # the reduction in error that justifies twice the triangles


class DecimatedModel(NamedTuple):
    triangles: np.ndarray  # (T, 3, 3) float32 metres
    normals: np.ndarray  # (T, 3, 3) float32, smoothed except across creases
    uvs: np.ndarray  # (T, 3, 2) float32
    atlas: np.ndarray  # (H, W, 3) uint8


def compute_area_vectors(triangles: np.ndarray) -> np.ndarray:
    """Return the (T, 3) normals of `triangles`, whose lengths are the areas."""
    return np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0]) / 2


def decimate_model(mesh: Mesh) -> DecimatedModel:
    """Return `mesh` with fewer triangles. Raise ValueError if it has no area."""
    size_m = float(np.ptp(mesh.triangles.reshape(-1, 3), axis=0).max())
    if not compute_area_vectors(mesh.triangles).any():
        raise ValueError("its triangles have no area")
    points, colours = _sample_colours(mesh)
    tree = scipy.spatial.KDTree(points)
    vertices, faces = _simplify_surface(mesh.triangles, tree, size_m)
    triangles, normals = vertices[faces], _compute_corner_normals(vertices, faces)
    uvs, atlas = _bake_atlas(tree, colours, triangles, max(size_m / _TEXELS_PER_SIDE, _MIN_TEXEL_M))
    exposed = _has_exposed_back(triangles, 2 * size_m)  # leaves, and boards that collapsed
    triangles = np.concatenate([triangles, triangles[exposed, ::-1]])
    normals = np.concatenate([normals, -normals[exposed, ::-1]])
    uvs = np.concatenate([uvs, uvs[exposed, ::-1]])
    return DecimatedModel(triangles.astype("f4"), normals.astype("f4"), uvs.astype("f4"), atlas)


def _simplify_surface(
    triangles: np.ndarray, tree: scipy.spatial.KDTree, size_m: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the vertices and faces of the candidate with the best mix of error and size.

    Edge collapse alone destroys models with many loose parts: it cannot remove the small parts, so
    it removes the large ones. Vertex clustering merges the small parts first.
    """
    import fast_simplification  # its import would slow the start of every command

    budget = np.interp(size_m, _BUDGET_SIZES_M, _TRIANGLE_BUDGETS)
    candidates = []
    for tolerance in (_WELD_TOLERANCE, *_CLUSTER_SIZES):
        vertices, faces = _cluster_vertices(triangles, size_m * tolerance)
        faces = _drop_repeated_faces(faces)
        for target_count in (2 * int(budget), int(budget)):
            if len(faces) > target_count:
                vertices, faces = fast_simplification.simplify(
                    vertices, faces, target_count=target_count
                )
            areas_m2 = np.linalg.norm(compute_area_vectors(vertices[faces]), axis=1)
            largest = np.argsort(-areas_m2, stable=True)[:target_count]
            kept = faces[largest[areas_m2[largest] > 0]]
            if len(kept):
                error = _measure_error_m(vertices[kept], tree) / size_m
                cost = error + _ERROR_PER_BUDGET * len(kept) / budget
                candidates.append((cost, vertices, kept))
    return min(candidates, key=lambda candidate: candidate[0])[1:]


def _measure_error_m(triangles: np.ndarray, tree: scipy.spatial.KDTree) -> float:
    """Return the RMS distance between `triangles` and the points of `tree`, in both directions."""
    faces, weights = _sample_surface(triangles, _ERROR_SAMPLE_COUNT)
    points = (weights @ triangles[faces])[:, 0]
    missing_m, _ = scipy.spatial.KDTree(points).query(tree.data[:_ERROR_QUERY_COUNT])
    excess_m, _ = tree.query(points[:_ERROR_QUERY_COUNT])
    return float(np.sqrt(np.mean(missing_m**2) + np.mean(excess_m**2)))


def _cluster_vertices(triangles: np.ndarray, cell_m: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean vertex of each grid cell, and the faces that span three cells."""
    points = triangles.reshape(-1, 3).astype(float)
    cells = np.rint((points - points.min(0)) / cell_m).astype(np.int64)
    _, inverse = np.unique(cells @ [1, 1 << 20, 1 << 40], return_inverse=True)
    sums, faces = [np.bincount(inverse, column) for column in points.T], inverse.reshape(-1, 3)
    return (sums / np.bincount(inverse)).T.copy(), faces[(faces != np.roll(faces, 1, 1)).all(1)]


def _drop_repeated_faces(faces: np.ndarray) -> np.ndarray:
    """Return the first face with each set of vertices."""
    keys = np.sort(faces, 1).view(f"V{3 * faces.itemsize}").ravel()
    return faces[np.sort(np.unique(keys, return_index=True)[1])]


def _sample_surface(triangles: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the triangle indices and (count, 1, 3) barycentric weights of uniform points."""
    rng = np.random.default_rng(0)
    areas_m2 = np.linalg.norm(compute_area_vectors(triangles.astype(float)), axis=1)
    faces = rng.choice(len(areas_m2), count, p=areas_m2 / areas_m2.sum())
    return faces, rng.dirichlet(np.ones(3), count)[:, None]


def _normalise_vectors(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True).clip(1e-20)


def _compute_corner_normals(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    area_vectors, sums = compute_area_vectors(vertices[faces])[:, None], np.zeros_like(vertices)
    np.add.at(sums, faces, area_vectors)
    smooth, flat = _normalise_vectors(sums)[faces], _normalise_vectors(area_vectors)
    return np.where((smooth * flat).sum(2, keepdims=True) > 0.8, smooth, flat)


def _has_exposed_back(triangles: np.ndarray, range_m: float) -> np.ndarray:
    """Return whether a ray from the back of each triangle, along its normal, leaves the model."""
    directions = -_normalise_vectors(compute_area_vectors(triangles))
    starts = triangles.mean(1) + 1e-4 * range_m * directions
    geometry = build_geometry(triangles.astype(np.float32))
    return intersect_segments(geometry, starts, starts + range_m * directions) > 1


def _bake_atlas(
    tree: scipy.spatial.KDTree, colours: np.ndarray, triangles: np.ndarray, texel_m: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return texture coordinates and an atlas, in which each triangle has a square cell."""
    longest_edges_m = np.linalg.norm(triangles - np.roll(triangles, 1, 1), axis=2).max(1)
    areas_m2 = np.linalg.norm(compute_area_vectors(triangles), axis=1)
    ideal_px = np.sqrt(longest_edges_m * np.sqrt(2 * areas_m2)) / texel_m
    while True:
        cells_px = 2 ** np.rint(np.log2(ideal_px.clip(_MIN_CELL_PX, _MAX_CELL_PX))).astype(int)
        if (cells_px**2).sum() <= _MAX_ATLAS_PX**2:
            break
        ideal_px *= 0.8
    # In Morton order, squares of decreasing power-of-two size leave no gaps.
    order = np.lexsort((triangles[..., 1].mean(1), -cells_px))
    codes = np.empty_like(order)
    codes[order] = np.cumsum(cells_px[order] ** 2) - cells_px[order] ** 2
    bits = np.arange(_MAX_ATLAS_PX.bit_length())
    origins = np.stack([(codes[:, None] >> 2 * bits + axis & 1) @ 2**bits for axis in (0, 1)], 1)
    size_px = 2 ** np.ceil(np.log2((origins + cells_px[:, None]).max(0))).astype(int)

    atlas = np.full((*size_px[::-1], 3), colours.mean(0))
    for cell_px in np.unique(cells_px):
        members = cells_px == cell_px
        offsets = np.indices((cell_px, cell_px)).reshape(2, -1).T
        st = offsets / (cell_px - 1)
        st /= st.sum(1, keepdims=True).clip(1)  # texels outside the triangle repeat its edge
        _, nearest = tree.query(np.c_[1 - st.sum(1), st] @ triangles[members], 2)
        x, y = (origins[members, None] + offsets).transpose(2, 0, 1)
        atlas[y, x] = colours[nearest].mean(2)
    corners = np.array([[0, 0], [1, 0], [0, 1]]) * (cells_px[:, None, None] - 1)
    return (origins[:, None] + 0.5 + corners) / size_px, atlas.clip(0, 255).astype(np.uint8)


def _sample_colours(mesh: Mesh) -> tuple[np.ndarray, np.ndarray]:
    """Return points spread over the surface of `mesh`, and their colours from 0 to 255."""
    faces, weights = _sample_surface(mesh.triangles, _COLOUR_SAMPLE_COUNT)
    points, uvs, tints = (
        (weights @ v[faces])[:, 0] for v in (mesh.triangles, mesh.uvs, mesh.tints)
    )
    colours = np.full_like(tints, 255)
    for texture_id, texture in enumerate(mesh.textures):
        image = decode_image(texture.data).convert("RGB")
        texels = np.asarray(image.reduce(max(max(image.size) // _SOURCE_TEXTURE_PX, 1)))
        members = mesh.texture_ids[faces] == texture_id
        x, y = (uvs[members] % 1 * 0.99999 * texels.shape[1::-1]).astype(int).T
        colours[members] = texels[y, x]
    return points, colours * tints

"""Apply an alpha test to geometry, so that renderers with no alpha test draw the same cutout."""

import functools
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from PIL import Image

from scenes.files.images import decode_image, has_alpha_channel
from scenes.files.mesh import CLAMP, LINEAR, MIRROR, Texture
from scenes.files.primitives import AlphaTest, Primitive, check_finite

_MIN_LEVEL_COUNT, _MAX_LEVEL_COUNT = 10, 11  # masks are resampled to 512 or 1,024 texels a side
_WINDOW_CELLS = 4  # a triangle's bounds come from this many cells per axis of one pyramid level
_MAX_ITERATIONS = 200
_POSITION, _UV, _ALPHA, _WEIGHTS = slice(0, 3), slice(3, 5), 5, slice(6, 9)  # a corner's columns


class Cutout(NamedTuple):
    visible: Primitive
    cut_faces: np.ndarray  # the rows of the original `faces` that are not drawn whole


class _Mask(NamedTuple):
    """Minimum and maximum pyramids of one channel. The level of size n starts at n²."""

    bounds: np.ndarray  # (2, N) uint8
    size_px: int
    wrap: tuple[int, int]

    def get_cells(self, cells: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return the (2, N) bounds of the (N, 2) `cells`, in levels of `sizes` cells a side."""
        wrapped = []
        for index, mode in zip(cells.T, self.wrap):
            if mode == MIRROR:
                index = np.minimum(index % (2 * sizes), (-1 - index) % (2 * sizes))
            wrapped.append(index.clip(0, sizes - 1) if mode == CLAMP else index % sizes)
        return self.bounds[:, sizes * (sizes + wrapped[1]) + wrapped[0]]

    def get_bounds(self, uvs: np.ndarray) -> np.ndarray:
        """Return (2, N) bounds, from 0 to 1, of the texels under (N, corners, 2) `uvs`."""
        low, high = (np.floor(f(uvs, 1) * self.size_px).astype(int) for f in (np.min, np.max))
        extents = np.maximum((high - low).max(1), 1) / (_WINDOW_CELLS - 1)
        shifts = np.ceil(np.log2(extents)).astype(int).clip(0, self.size_px.bit_length() - 1)
        low, high, sizes = low >> shifts[:, None], high >> shifts[:, None], self.size_px >> shifts
        bounds = self.get_cells(low, sizes)
        for offset in np.ndindex(_WINDOW_CELLS, _WINDOW_CELLS) if uvs.shape[1] > 1 else []:
            cell = self.get_cells(np.minimum(low + offset, high), sizes)
            bounds = np.stack([np.minimum(bounds[0], cell[0]), np.maximum(bounds[1], cell[1])])
        return bounds / 255


def can_discard(test: AlphaTest, has_vertex_alpha: bool) -> bool:
    """Return whether any point can fail `test`, without decoding its texture."""
    if test.channel == "transmission":
        return test.factor >= test.cutoff
    is_variable = has_vertex_alpha or _get_mask_texture(test) is not None
    return test.factor < test.cutoff or (is_variable and test.cutoff > 0)


def cut_primitive(
    primitive: Primitive, test: AlphaTest, tolerance: float, max_added_triangles: int
) -> Cutout:
    """Return the part of `primitive` that passes `test`.

    Triangles that cross the outline are bisected, longest first, until their edges are shorter
    than `tolerance` or `max_added_triangles` is reached. Their centres then decide.
    """
    faces, texture = primitive.faces, _get_mask_texture(test)
    corners = np.ones((len(faces), 3, 9))
    corners[..., _POSITION], corners[..., _WEIGHTS] = primitive.positions[faces], np.eye(3)
    mask = _build_mask(texture, test.channel) if texture else None
    if mask and test.texture_map:
        corners[..., _UV] = test.texture_map.transform_uvs(primitive.uv_sets)[faces]
    if test.channel == "alpha" and primitive.colours is not None:
        corners[..., _ALPHA] = primitive.colours[:, 3:].prod(1)[faces]
    check_finite(corners)

    def classify_triangles(corners: np.ndarray) -> np.ndarray:
        """Return whether the lowest and the highest alpha of each triangle pass, as (2, N)."""
        alphas = corners[..., _ALPHA]
        bounds = test.factor * np.stack([alphas.min(1), alphas.max(1)])
        bounds = bounds * mask.get_bounds(corners[..., _UV]) if mask else bounds
        return (bounds >= test.cutoff) != (test.channel == "transmission")

    is_whole = classify_triangles(corners).all(0)
    if is_whole.all():
        return Cutout(primitive, faces[:0])
    sources, max_count = np.arange(len(faces)), len(faces) + max_added_triangles
    kept_corners, kept_sources, mixed_corners, mixed_sources = [], [], corners[:0], sources[:0]
    for _ in range(_MAX_ITERATIONS):
        passes = classify_triangles(corners)
        is_kept, is_mixed = passes.all(0), passes[0] != passes[1]
        kept_corners.append(corners[is_kept])
        kept_sources.append(sources[is_kept])
        max_count -= int(is_kept.sum())
        mixed_corners = np.concatenate([mixed_corners, corners[is_mixed]])
        mixed_sources = np.concatenate([mixed_sources, sources[is_mixed]])
        points = mixed_corners[..., _POSITION]
        lengths = np.linalg.norm(np.roll(points, -1, 1) - points, axis=2)
        is_split = lengths.max(1) > max(lengths.max(initial=0) / 1.5, tolerance)
        if not is_split.any() or len(is_split) + is_split.sum() > max_count:
            break
        corners = _bisect_triangles(mixed_corners[is_split], lengths[is_split].argmax(1))
        sources = np.tile(mixed_sources[is_split], 2)
        mixed_corners, mixed_sources = mixed_corners[~is_split], mixed_sources[~is_split]
    is_kept = classify_triangles(mixed_corners.mean(1, keepdims=True))[0]
    weights = np.concatenate([*kept_corners, mixed_corners[is_kept]])[..., _WEIGHTS]
    sources = np.concatenate([*kept_sources, mixed_sources[is_kept]])
    # A barycentric determinant is a fraction of the face's area. Uncut faces are restored.
    is_whole = np.bincount(sources, np.linalg.det(weights), len(faces)) > 1 - 1e-9
    is_piece = ~is_whole[sources]
    visible = _append_pieces(primitive, is_whole, sources[is_piece], weights[is_piece])
    return Cutout(visible, faces[~is_whole])


def _bisect_triangles(corners: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the first halves and then the second halves. Edge k joins corners k and k + 1."""
    rows = np.arange(len(corners))
    start, end, apex = (corners[rows, (edges + offset) % 3] for offset in range(3))
    middle = (start + end) / 2
    return np.concatenate([np.stack([start, middle, apex], 1), np.stack([middle, end, apex], 1)])


def _append_pieces(
    primitive: Primitive, is_whole: np.ndarray, sources: np.ndarray, weights: np.ndarray
) -> Primitive:
    """Return the faces in `is_whole`, and pieces with barycentric `weights` in faces `sources`."""

    def extend_attribute(values: np.ndarray) -> np.ndarray:
        interpolated = weights @ values[primitive.faces[sources]]
        return np.concatenate([values, interpolated.reshape(-1, values.shape[1])])

    piece_faces = len(primitive.positions) + np.arange(3 * len(sources)).reshape(-1, 3)
    return replace(
        primitive,
        positions=extend_attribute(primitive.positions),
        faces=np.concatenate([primitive.faces[is_whole], piece_faces]),
        colours=None if primitive.colours is None else extend_attribute(primitive.colours),
        uv_sets={index: extend_attribute(uvs) for index, uvs in primitive.uv_sets.items()},
    )


def _get_mask_texture(test: AlphaTest) -> Texture | None:
    texture = test.texture_map.texture if test.texture_map else None
    is_opaque = texture and test.channel == "alpha" and not has_alpha_channel(texture.data)
    return None if is_opaque else texture


@functools.lru_cache(maxsize=4)  # consecutive primitives often share an atlas
def _build_mask(texture: Texture, channel: str) -> _Mask:
    image = decode_image(texture.data)
    if channel == "opacity" and image.getchannel("A").getextrema() == (255, 255):
        band = image.convert("L")
    else:
        band = image.getchannel("R" if channel == "transmission" else "A")
    level_count = np.clip((max(band.size) - 1).bit_length() + 1, _MIN_LEVEL_COUNT, _MAX_LEVEL_COUNT)
    size_px = 1 << int(level_count - 1)
    is_linear = texture.filters[0] == LINEAR
    resampling = Image.Resampling.BILINEAR if is_linear else Image.Resampling.NEAREST
    bounds = np.zeros((2, 2 * size_px**2), np.uint8)
    for row, reduce in zip(bounds, (np.min, np.max)):
        level = np.asarray(band.resize((size_px, size_px), resampling))
        while level.size > 1:
            row[level.size : 2 * level.size] = level.ravel()
            level = reduce([level[y::2, x::2] for y, x in np.ndindex(2, 2)], 0)
        row[1] = level.item()
    return _Mask(bounds, size_px, texture.wrap)

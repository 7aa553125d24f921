"""Convert a furnished house to an unlit mesh: large quads get their light in their own texture,
as in a scan, and everything else gets it in vertex colours."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import scipy
from numpy.random import Generator
from PIL import Image

from scenes.files.images import decode_image
from scenes.files.mesh import CLAMP, MIRROR, Mesh, Texture
from scenes.houses.lighting import measure_quads, tessellate_quads
from scenes.houses.palette import Material
from scenes.houses.realistic.assets import AssetLibrary
from scenes.houses.realistic.illumination import Illumination
from scenes.houses.realistic.scan_faults import ScanFaults, degrade_texture
from scenes.houses.shapes import ModelInstance, Shape
from scenes.robot.images import encode_jpeg

_TEXEL_BUDGET = 1_300_000  # of a house's baked textures
_MIN_TEXEL_M = 0.012
_TEXELS_PER_LIGHT_SAMPLE = 7
_MAX_GAIN = 2.0  # of the light in a baked texture
_SMOOTH_PATCH_M, _WAVY_PATCH_M, _HOLED_PATCH_M = 1.6, 0.55, 0.35
_VERTEX_LIT_PATCH_M = 0.5


class HouseBaker:
    """`triangles` is available first, so that the caller can construct the `Illumination`."""

    def __init__(
        self,
        shape: Shape,
        is_shell: np.ndarray,
        textures: Sequence[Texture],
        library: AssetLibrary,
        faults: ScanFaults,
    ) -> None:
        """`is_shell` tells for each quad whether it belongs to the building, not to furniture."""
        self._quads, self._materials = np.array(shape.quads), shape.materials
        self._textures, self._faults = list(textures), faults
        self._sizes_m, self._quad_normals = measure_quads(self._quads)
        is_emissive = np.array([material.is_emissive for material in self._materials])
        is_tiled = np.array([material.tile_m is not None for material in self._materials])
        areas_m2, is_level = self._sizes_m.prod(1), np.abs(self._quad_normals[:, 1]) > 0.9
        is_baked = (areas_m2 > np.where(is_shell, 0.12, 1.5)) & (self._sizes_m.min(1) > 0.2)
        is_baked &= ~is_emissive & (is_tiled | is_level)
        self._baked_indices = np.flatnonzero(is_baked).tolist()
        self.windows = self._quads[is_shell & is_emissive]

        needs_detail = faults.waviness_m or faults.hole_fraction or faults.max_height_m < np.inf
        baked_patch_m = _WAVY_PATCH_M if needs_detail else _SMOOTH_PATCH_M
        self._is_floor = is_level & (self._quads[:, 0, 1] < 0.03)
        floor_patch_m = _HOLED_PATCH_M if faults.floor_hole_fraction else _SMOOTH_PATCH_M
        patch_m = np.where(self._is_floor, floor_patch_m, baked_patch_m)
        patch_m = np.where(is_baked, patch_m, _VERTEX_LIT_PATCH_M)[:, None]
        materials = [
            Material(len(textures) + int(rank) - 1, None) if baked else material
            for material, baked, rank in zip(self._materials, is_baked, is_baked.cumsum())
        ]
        quad, points, normals, uvs = tessellate_quads(self._quads, materials, patch_m)
        tints = np.array([material.tint for material in materials])[quad]
        texture_ids = np.array([material.texture_id for material in materials])[quad]
        parts: list[tuple[np.ndarray, ...]] = [(points, normals, uvs, tints, texture_ids)]
        self._atlases: list[Texture] = []
        get_model = functools.cache(functools.partial(self._load_model, library))
        for instance in shape.models:
            parts.append(_transform_model(instance, *get_model(instance.model_index)))
        self._points, self._normals, self._uvs, self._tints, self._texture_ids = (
            np.concatenate(arrays) for arrays in zip(*parts)
        )
        model_corners = np.ones(len(self._points) - len(quad), bool)
        self._is_vertex_lit = np.r_[~(is_baked | is_emissive)[quad], model_corners]
        self.is_furniture = np.r_[~is_shell[quad], model_corners][::3]
        self.triangles = self._points.reshape(-1, 3, 3)

    def _load_model(self, library: AssetLibrary, index: int) -> tuple[np.ndarray, ...]:
        """Return the corners' positions, normals, texture coordinates and texture ids."""
        model = library.read_model(index)
        # Vertex colours can only darken, so a dark model gets a brighter atlas.
        gain = np.clip(150 / np.quantile(model.atlas, 0.9).clip(1), 1, 1.7)
        atlas = (model.atlas * gain).clip(0, 255).astype(np.uint8)
        texture_id = len(self._textures) + len(self._baked_indices) + len(self._atlases)
        self._atlases.append(Texture(encode_jpeg(atlas), (CLAMP, CLAMP)))
        uvs = model.uvs.reshape(-1, 2)
        points, normals = model.triangles.reshape(-1, 3), model.normals.reshape(-1, 3)
        return points, normals, uvs, np.full(len(uvs), texture_id)

    def bake_mesh(self, rng: Generator, illumination: Illumination) -> Mesh:
        indices = self._baked_indices
        coarseness = np.where(self._quad_normals[indices, 1] < -0.9, 2.5, 1.0)  # of ceilings
        coarseness[np.abs(self._quad_normals[indices, 1]) < 0.9] = 1.2
        area_m2 = (self._sizes_m[indices].prod(1) / coarseness**2).sum()
        texels_m = coarseness * max((area_m2 / _TEXEL_BUDGET) ** 0.5, _MIN_TEXEL_M)
        grids = [
            _sample_quad(self._quads[index], self._sizes_m[index] / (t * _TEXELS_PER_LIGHT_SAMPLE))
            for index, t in zip(indices, texels_m)
        ]
        counts = [grid[..., 0].size for grid in grids]
        points = [*(grid.reshape(-1, 3) for grid in grids), self._points[self._is_vertex_lit]]
        normals = [
            self._quad_normals[indices].repeat(counts, 0),
            self._normals[self._is_vertex_lit],
        ]
        light = illumination.compute_light(np.concatenate(points), np.concatenate(normals))
        *lightmaps, vertex_light = np.split(_map_tones(rng, light, sum(counts)), np.cumsum(counts))

        get_image = functools.cache(lambda i: decode_image(self._textures[i].data).convert("RGB"))
        # In a scan, black floor is a hole that no robot can cross.
        baked, floor_faults = [], replace(self._faults, black_regions_per_m2=0)
        for index, texel_m, grid, lightmap in zip(indices, texels_m, grids, lightmaps):
            albedo = self._render_albedo(index, texel_m, get_image)
            image = _apply_lightmap(
                albedo, lightmap.reshape(grid.shape) * self._materials[index].tint
            )
            faults = floor_faults if self._is_floor[index] else self._faults
            image = degrade_texture(rng, image, float(texel_m), faults)
            baked.append(Texture(encode_jpeg(np.asarray(image)), (CLAMP, CLAMP)))
        tints = self._tints.copy()
        tints[self._is_vertex_lit] *= vertex_light
        tints /= tints.max(1, keepdims=True).clip(1)
        uvs, textures = self._uvs.reshape(-1, 3, 2), [*self._textures, *baked, *self._atlases]
        return Mesh(self.triangles, uvs, tints.reshape(-1, 3, 3), self._texture_ids[::3], textures)

    def _render_albedo(
        self, index: int, texel_m: float, get_image: Callable[[int], Image.Image]
    ) -> np.ndarray:
        """Return the (H, W, 3) uint8 untinted texture of quad `index`."""
        material, quad, size_m = self._materials[index], self._quads[index], self._sizes_m[index]
        # Even sizes keep the first mip levels on the fast path of `decode_mip_levels`.
        size_px = np.ceil(size_m / texel_m / 8).astype(int) * 8
        image = get_image(material.texture_id)
        if material.tile_m is None:
            return np.asarray(image.resize(tuple(size_px)))
        tile_px = np.rint(material.tile_m * size_px / size_m).astype(int).clip(2)
        tile = np.asarray(image.resize(tuple(tile_px), Image.Resampling.BILINEAR))
        if self._textures[material.texture_id].wrap[0] == MIRROR:
            tile = np.pad(tile, [(0, tile_px[1]), (0, tile_px[0]), (0, 0)], "symmetric")
        # Offsets in the world frame continue the pattern across adjacent quads.
        axes = np.array([quad[2] - quad[3], quad[0] - quad[3]]) / size_m[:, None]
        left, top = np.rint(axes @ quad[3] * tile_px / material.tile_m).astype(int)
        rows = tile.take(np.arange(left, left + size_px[0]), 1, mode="wrap")
        return rows.take(np.arange(top, top + size_px[1]), 0, mode="wrap")


def _transform_model(
    instance: ModelInstance,
    points: np.ndarray,
    normals: np.ndarray,
    uvs: np.ndarray,
    texture_ids: np.ndarray,
) -> tuple[np.ndarray, ...]:
    origin = instance.corners[0, 0, 0]
    edges = instance.corners[(1, 0, 0), (0, 1, 0), (0, 0, 1)] - origin
    rotation = edges / np.linalg.norm(edges, axis=1, keepdims=True)
    tints = np.tile(instance.tint, (len(points), 1))
    return points @ edges + origin, normals @ rotation, uvs, tints, texture_ids


def _sample_quad(quad: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the (H, W, 3) centres of about `counts` cells of `quad`, top row first."""
    s, t = ((np.arange(count) + 0.5)[:, None] / count for count in np.ceil(counts).astype(int))
    return quad[3] + s * (quad[2] - quad[3]) + t[:, None] * (quad[0] - quad[3])


def _map_tones(rng: Generator, light: np.ndarray, metered_count: int) -> np.ndarray:
    """Return `light` at a random exposure and contrast, metered on its first `metered_count`."""
    contrast = 0.0 if rng.random() < 0.1 else rng.uniform(0.4, 1)  # 0 is an unlit CAD model
    exposure = rng.uniform(0.3, 0.6) if rng.random() < 0.12 else rng.uniform(0.7, 1.1)
    reference = np.quantile(light[:metered_count].mean(1), 0.65)
    light = (light / reference + 0.02) ** contrast
    return exposure * np.where(light > 1, 1 + np.tanh(light - 1) * 0.7, light)


def _apply_lightmap(albedo: np.ndarray, lightmap: np.ndarray) -> Image.Image:
    smooth = scipy.ndimage.gaussian_filter(lightmap, (0.8, 0.8, 0), mode="nearest")
    levels = Image.fromarray((smooth * (256 / _MAX_GAIN)).clip(0, 255).astype(np.uint8))
    gains = np.asarray(levels.resize(albedo.shape[1::-1], Image.Resampling.BILINEAR))
    product = np.multiply(albedo, gains, dtype=np.uint16) // int(256 / _MAX_GAIN)
    return Image.fromarray(np.minimum(product, 255).astype(np.uint8))

"""The faults of photogrammetry and depth-camera scans, in textures and in geometry."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import shapely
from numpy.random import Generator
from PIL import Image, ImageChops, ImageDraw, ImageFilter

from scenes.files.mesh import Mesh
from scenes.houses.randomization import sample_waves

_HEADROOM_M = 1.6  # walls are intact below it, so that no robot can leave through a hole
_FLOOR_HOLE_MARGIN_M = 0.05
_OCTAHEDRON_VERTICES = np.concatenate([np.eye(3), -np.eye(3)])
_OCTAHEDRON_FACES = np.array(
    [(0, 1, 2), (1, 3, 2), (3, 4, 2), (4, 0, 2), (1, 0, 5), (3, 1, 5), (4, 3, 5), (0, 4, 5)]
)


@dataclass(frozen=True)
class ScanFaults:
    """The defaults are those of a faultless house."""

    seams_per_m2: float = 0.0  # texture patches with their own exposure, blur and offset
    black_regions_per_m2: float = 0.0
    blur_m: float = 0.0
    waviness_m: float = 0.0
    hole_fraction: float = 0.0  # of the furniture and the upper surfaces
    floor_hole_fraction: float = 0.0  # of the pieces of furniture, which have no floor below
    missing_leg_fraction: float = 0.0
    floater_count: int = 0
    max_height_m: float = np.inf  # surfaces above it are missing
    has_open_side: bool = False  # one outer wall is missing

    @classmethod
    def sample(cls, rng: Generator, ceiling_m: float) -> ScanFaults:
        def sample_strength(probability: float, low: float, high: float) -> float:
            return rng.uniform(low, high) * (rng.random() < probability)

        cut_m = ceiling_m - 0.05 if rng.random() < 0.5 else rng.uniform(2.1, ceiling_m - 0.05)
        return cls(
            seams_per_m2=sample_strength(0.65, 0.2, 1.2),
            black_regions_per_m2=sample_strength(0.35, 0.02, 0.15),
            blur_m=sample_strength(0.35, 0.01, 0.035),
            waviness_m=sample_strength(0.55, 0.006, 0.022),
            hole_fraction=sample_strength(0.5, 0.02, 0.15),
            floor_hole_fraction=sample_strength(0.3, 0.2, 0.8),
            missing_leg_fraction=sample_strength(0.4, 0.3, 1),
            floater_count=int(sample_strength(0.4, 10, 70)),
            max_height_m=cut_m if rng.random() < 0.35 else np.inf,
            has_open_side=rng.random() < 0.25,
        )


def degrade_texture(
    rng: Generator, image: Image.Image, texel_m: float, faults: ScanFaults
) -> Image.Image:
    """Return the baked texture `image` with seams, black regions and blur."""
    area_m2 = image.width * image.height * texel_m**2
    for _ in range(rng.poisson(faults.seams_per_m2 * area_m2)):
        outline = _sample_outline(rng, image.size, rng.uniform(0.3, 1.1) / texel_m, 7)
        low, high = outline.min(0).clip(0), np.minimum(outline.max(0) + 1, image.size)
        if (high <= low).any():
            continue
        patch = image.crop((*low.tolist(), *high.tolist()))
        patch = ImageChops.offset(patch, *np.rint(rng.normal(0, 0.02 / texel_m, 2)).astype(int))
        if rng.random() < 0.5:
            patch = patch.filter(ImageFilter.BoxBlur(tuple(rng.uniform(0, 0.07 / texel_m, 2))))
        gains = rng.normal(1, 0.055) + rng.normal(0, 0.008, (3, 1))
        mask = Image.new("1", patch.size)
        ImageDraw.Draw(mask).polygon((outline - low).ravel().tolist(), 1)
        table = (gains * np.arange(256)).clip(0, 255).astype(int).ravel().tolist()
        image.paste(patch.point(table), low.tolist(), mask)
    for _ in range(rng.poisson(faults.black_regions_per_m2 * area_m2)):
        outline = _sample_outline(rng, image.size, np.exp(rng.uniform(-2.8, -0.3)) / texel_m, 14)
        ImageDraw.Draw(image).polygon(outline.ravel().tolist(), (0, 0, 0))
    return image.filter(ImageFilter.BoxBlur(faults.blur_m / texel_m)) if faults.blur_m else image


def _sample_outline(
    rng: Generator, size_px: tuple[int, int], radius_px: float, corner_count: int
) -> np.ndarray:
    """Return the integer corners of a jagged polygon, centred anywhere in the image."""
    angles = np.sort(rng.uniform(0, 2 * np.pi, corner_count))
    offsets = np.c_[np.cos(angles), np.sin(angles)] * rng.uniform(0.5, 1.2, (corner_count, 1))
    offsets *= radius_px * np.exp(rng.normal(0, 0.3, 2))
    return (rng.uniform(0, size_px) + offsets).astype(int)


def degrade_geometry(
    rng: Generator,
    mesh: Mesh,
    is_furniture: np.ndarray,
    footprints: Sequence[shapely.Polygon],
    faults: ScanFaults,
) -> Mesh:
    """Return `mesh` with missing triangles, floaters and wavy surfaces.

    The floor stays intact outside the furniture's `footprints`, so the rooms stay connected.
    """
    triangles, centres = mesh.triangles, mesh.triangles.mean(1)
    low, high = triangles.min(1), triangles.max(1)
    extents_m, is_above_floor = high - low, high[:, 1] > 0.04

    def sample_regions(fraction: float, frequency: float) -> np.ndarray:
        field = sample_waves(rng, centres * frequency, 1)[:, 0] + rng.normal(0, 0.15, len(centres))
        return field < np.quantile(field, fraction)

    is_missing = sample_regions(faults.hole_fraction, 0.8)
    is_missing &= (is_furniture & is_above_floor) | (low[:, 1] > _HEADROOM_M)
    is_leg = is_furniture & (extents_m[:, ::2].max(1) < 0.08) & (extents_m[:, 1] > 0.12)
    is_missing |= is_leg & (centres[:, 1] < 0.6) & sample_regions(faults.missing_leg_fraction, 0.5)
    cut_m = faults.max_height_m - 0.15 * sample_waves(rng, centres * 0.5, 1)[:, 0] ** 2
    is_missing |= low[:, 1] > cut_m.clip(_HEADROOM_M)
    for footprint in footprints:
        if rng.random() < faults.floor_hole_fraction:
            x, _, z = triangles[~is_above_floor].T
            is_inside = shapely.contains_xy(footprint.buffer(_FLOOR_HOLE_MARGIN_M), x, z)
            is_missing[~is_above_floor] |= is_inside.all(0)
    if faults.has_open_side:
        outward_m = (triangles[..., 2 * rng.integers(2)] * rng.choice([-1, 1])).min(1)
        is_missing |= ~is_furniture & is_above_floor & (outward_m > outward_m.max() - 0.1)

    kept = np.flatnonzero(~is_missing)
    is_anchor = (centres[kept, 1] > 2.2) | is_furniture[kept] & (centres[kept, 1] > 0.5)
    anchors = rng.choice(kept[is_anchor], faults.floater_count * is_anchor.any())
    floaters = _OCTAHEDRON_VERTICES * rng.uniform(0.01, 0.12, (len(anchors), 6, 1))
    floaters += rng.normal(0, 0.02, floaters.shape)
    floaters += (centres[anchors] + rng.normal([0, 0.15, 0], [0.04, 0.2, 0.04], (len(anchors), 3)))[
        :, None
    ]
    points = np.concatenate([triangles[kept], floaters[:, _OCTAHEDRON_FACES].reshape(-1, 3, 3)])
    if faults.waviness_m:
        amplitudes_m = faults.waviness_m * np.array([1, 0, 1])
        points = points + sample_waves(rng, points, 3).clip(-1.5, 1.5) * amplitudes_m
    rows = np.concatenate([kept, anchors.repeat(len(_OCTAHEDRON_FACES))])
    uvs, tints, texture_ids = mesh.uvs[rows], mesh.tints[rows], mesh.texture_ids[rows]
    return replace(mesh, triangles=points, uvs=uvs, tints=tints, texture_ids=texture_ids)

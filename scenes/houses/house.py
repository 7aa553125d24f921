"""Generate a house from a seed and write it as an ordinary scene file."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from scenes.cache import get_cached_directory
from scenes.files.dataset_config import declare_z_up
from scenes.files.mesh import Mesh
from scenes.files.write_glb import write_glb
from scenes.houses import benchmark_files
from scenes.houses.layout import plan_rooms
from scenes.houses.lighting import bake_lighting
from scenes.houses.palette import Palette
from scenes.houses.randomization import HouseStyle, VariedPalette, add_scan_artifacts
from scenes.houses.rooms import RoomBuilder
from scenes.houses.wild_split import WildPalette, sample_wild_style
from scenes.landmarks import Landmark, write_landmarks

GENERATOR_VERSION = 1  # increment when a seed generates a different house
_FILES_VERSION = 2  # increment when the same house is serialized differently
SPLITS = ("train", "val", "dev", "varied", "wild")  # tune on dev, so that val stays held out
_RANDOMIZED = {
    "varied": (HouseStyle.sample_varied, VariedPalette),
    "wild": (sample_wild_style, WildPalette),
}


def format_house_name(split: str, index: int) -> str:
    return f"house-{split}-{index:05d}"


def get_house_file(split: str, index: int) -> Path:
    name = f"{format_house_name(split, index)}.glb"
    if split == benchmark_files.SPLIT and index < benchmark_files.HOUSE_COUNT:
        return benchmark_files.get_verified_directory() / name

    return get_cached_house(name, GENERATOR_VERSION, lambda: generate_house(split, index))


def get_cached_house(
    file_name: str, version: object, generate: Callable[[], tuple[Mesh, list[Landmark]]]
) -> Path:
    """Return the cached scene file. `version` identifies all inputs other than `file_name`."""

    def write_files(directory: Path) -> None:
        mesh, landmarks = generate()
        write_glb(mesh, directory / file_name)
        write_landmarks(directory / file_name, landmarks)
        declare_z_up(directory / file_name)

    key = file_name, version, _FILES_VERSION
    return get_cached_directory("house", key, write_files) / file_name


def generate_house(split: str, index: int) -> tuple[Mesh, list[Landmark]]:
    """Return the mesh and landmarks. Textures too derive from the seed, so houses share none."""
    rng = np.random.default_rng([SPLITS.index(split), index])
    sample_style, make_palette = _RANDOMIZED.get(split, (lambda _: HouseStyle(), Palette))
    style, palette = sample_style(rng), make_palette(rng)
    ceiling_m, exposure, density, reuse = rng.uniform([2.3, 0.75, 0.2, 0], [3.2, 1.15, 0.55, 0.7])
    house_wall, house_floor = palette.make_wall(), palette.make_floor()
    ceiling = palette.make_ceiling()
    room_meshes, landmarks = [], []
    for room in plan_rooms(rng, ceiling_m, style.proportions):
        builder = RoomBuilder(rng, palette, room, ceiling_m, style)
        wall = house_wall if rng.random() < reuse else palette.make_wall()
        floor = house_floor if rng.random() < reuse else palette.make_floor()
        builder.build_shell(wall, floor, ceiling)
        builder.add_furniture(density)
        landmarks += builder.landmarks
        shape, footprints = builder.shape, builder.footprints
        room_meshes.append(bake_lighting(rng, shape, room, footprints, exposure, style.lighting))
    triangles, uvs, tints, texture_ids = (np.concatenate(arrays) for arrays in zip(*room_meshes))
    mesh = Mesh(triangles, uvs, tints, texture_ids, palette.textures)
    return add_scan_artifacts(rng, mesh) if split in _RANDOMIZED else mesh, landmarks

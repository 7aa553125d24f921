"""Generate a realistic house from a specification and a seed."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator

from scenes.cache import hash_values
from scenes.files.mesh import Mesh
from scenes.houses.house import GENERATOR_VERSION, SPLITS, get_cached_house
from scenes.houses.layout import plan_rooms
from scenes.houses.realistic.assets import AssetLibrary, hash_assets, open_library
from scenes.houses.realistic.baking import HouseBaker
from scenes.houses.realistic.buildings import sample_building
from scenes.houses.realistic.illumination import Illumination
from scenes.houses.realistic.palette import RealisticPalette
from scenes.houses.realistic.rooms import RealisticRoomBuilder
from scenes.houses.realistic.scan_faults import ScanFaults, degrade_geometry
from scenes.houses.realistic.specification import AssetSources, read_specification
from scenes.houses.shapes import Shape
from scenes.landmarks import Landmark

_REALISTIC_VERSION = 3  # increment when a seed generates a different house
_SKEW_PROBABILITY = 0.15
_SEED_STREAM = 0x5CA9  # so that no realistic house has the floor plan of an ordinary one


@dataclass(frozen=True)
class RealisticHouse:
    """A picklable reference to a house, which need not have been generated yet."""

    sources: AssetSources
    asset_hash: str
    scan_fault_fraction: float
    split: str
    index: int

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> RealisticHouse:
        return replace(cls(**fields), sources=AssetSources(**fields["sources"]))

    @property
    def name(self) -> str:
        return f"realistic-{self.split}-{self.index:05d}"

    @property
    def fingerprint(self) -> str:
        versions = GENERATOR_VERSION, _REALISTIC_VERSION
        return hash_values(self.name, self.asset_hash, self.scan_fault_fraction, versions)

    def get_file(self) -> Path:
        return get_cached_house(f"{self.name}.glb", self.fingerprint, self.generate_mesh)

    def generate_mesh(self) -> tuple[Mesh, list[Landmark]]:
        seed = _SEED_STREAM, SPLITS.index(self.split), self.index
        library = open_library(self.sources, self.asset_hash)
        return _generate_house(seed, library, self.scan_fault_fraction)


def list_realistic_houses(path: Path, split: str, count: int) -> list[RealisticHouse]:
    """Return the first `count` houses of the specification at `path`. Check all of its assets."""
    specification = read_specification(path)
    sources, fraction = specification.sources, specification.scan_fault_fraction
    asset_hash = hash_assets(sources)
    open_library(sources, asset_hash)
    return [RealisticHouse(sources, asset_hash, fraction, split, index) for index in range(count)]


def _generate_house(
    seed: tuple[int, ...], library: AssetLibrary, scan_fault_fraction: float
) -> tuple[Mesh, list[Landmark]]:
    # With separate streams, the faults change neither the furniture nor the lights.
    rng, fault_rng, skew_rng = np.random.default_rng(seed).spawn(3)
    building, style = sample_building(rng)
    palette = RealisticPalette(rng, library, rng.uniform(*building.plain_wall_probability))
    ceiling_m, density = rng.uniform(*building.ceiling_m), rng.uniform(*building.pieces_per_m2)
    wall, floor, ceiling = palette.make_wall(), palette.make_floor(), palette.make_ceiling()
    wall_reuse, floor_reuse = rng.uniform([0.2, 0.4], 1.3)
    rooms = plan_rooms(rng, ceiling_m, style.proportions)
    shape, is_shell, landmarks, footprints, lamp_positions = Shape(), [], [], [], []
    for room in rooms:
        builder = RealisticRoomBuilder(rng, palette, room, ceiling_m, style, building)
        room_wall = wall if rng.random() < wall_reuse else palette.make_wall()
        room_floor = floor if rng.random() < floor_reuse else palette.make_floor()
        builder.build_shell(room_wall, room_floor, ceiling)
        shell_count = len(builder.shape.quads)
        builder.add_furniture(density)
        is_shell.append(np.arange(len(builder.shape.quads)) < shell_count)
        shape.add_shape(builder.shape)
        landmarks += builder.landmarks
        footprints += builder.footprints
        lamp_positions.append(builder.lamp_positions)
    has_faults = fault_rng.random() < scan_fault_fraction
    faults = ScanFaults.sample(fault_rng, ceiling_m) if has_faults else ScanFaults()
    baker = HouseBaker(shape, np.concatenate(is_shell), palette.textures, library, faults)
    illumination = Illumination(rng, baker.triangles, rooms, lamp_positions, baker.windows)
    mesh = baker.bake_mesh(rng, illumination)
    mesh = degrade_geometry(fault_rng, mesh, baker.is_furniture, footprints, faults)
    skew = _sample_skew(skew_rng)
    landmarks = [m._replace(position=(m.position @ skew).round(2).tolist()) for m in landmarks]
    return replace(mesh, triangles=mesh.triangles @ skew), landmarks


def _sample_skew(rng: Generator) -> np.ndarray:
    """Return a matrix that may make the corners oblique. It never narrows a passage."""
    diagonal = np.array([1, 0, rng.choice([-1, 1])]) / 2**0.5
    stretch = rng.uniform(0.1, 0.35) * (rng.random() < _SKEW_PROBABILITY)
    return np.eye(3) + stretch * np.outer(diagonal, diagonal)

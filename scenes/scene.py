"""A scene file loaded for one robot. Expensive derived data is cached on disk."""

import logging
from functools import cached_property
from pathlib import Path

import numpy as np

from scenes.cache import get_cached_arrays, get_cached_directory
from scenes.common.errors import require
from scenes.files.gltf import translate_parse_errors
from scenes.files.hm3d import get_scene_name
from scenes.files.mesh import Mesh
from scenes.files.placement import NO_OVERRIDES, PlacementOverrides, find_placement
from scenes.files.scene_file import (
    READER_VERSION,
    hash_scene_content,
    is_habitat_compatible,
    read_mesh,
)
from scenes.files.write_glb import write_glb
from scenes.geometry import Geometry, build_geometry, intersect_segments
from scenes.heap import trim_heap
from scenes.landmarks import Landmark, read_landmarks
from scenes.navmesh.builder import BUILDER_VERSION, build_navmesh
from scenes.navmesh.floors import find_floor, is_supported_by, measure_floor_gap_m
from scenes.navmesh.navmesh import Navmesh, Position, load_navmesh
from scenes.orientation import AmbiguousPlacementError
from scenes.robot.profiles import PROFILES, Robot

_ARRAYS_VERSION = 7  # increment when Geometry changes
_MAX_FLOOR_GAP_M = 0.05
_HABITAT_SIZES_M = [
    (robot.radius_m, robot.height_m, robot.max_climb_m)
    for robot in (PROFILES["habitat"], PROFILES["habitat-instance"])
]


class Scene:
    def __init__(
        self, path: Path, robot: Robot, overrides: PlacementOverrides = NO_OVERRIDES
    ) -> None:
        require(path.is_file(), f"There is no scene file at {path}. Check the path.")
        self.path, self.robot, self.name = path, robot, get_scene_name(path)
        self._robot_size_m = robot.radius_m, robot.height_m, robot.max_climb_m
        self.placement = find_placement(path, overrides)
        transform = self.placement.to_world.tolist(), self.placement.shift_m.tolist()
        self._config = overrides.config
        content_hash = hash_scene_content(path, self._config)
        self.mesh_key = (content_hash, transform, READER_VERSION, _ARRAYS_VERSION)
        self.geometry = Geometry(**get_cached_arrays("geometry", self.mesh_key, self._build_arrays))
        navmesh = self._load_stored_navmesh(overrides)
        self._stored_navmesh = navmesh if navmesh and self._fits_robot(navmesh) else None

    def _build_arrays(self) -> dict[str, np.ndarray]:
        return build_geometry(self.mesh.triangles)._asdict()

    @cached_property
    def mesh(self) -> Mesh:
        return read_mesh(self.path, self.placement.to_world, self.placement.shift_m, self._config)

    def release_mesh(self) -> None:
        """Free `mesh`, which only builds cache entries. The next access reads it again."""
        vars(self).pop("mesh", None)
        trim_heap()

    @cached_property
    def habitat_path(self) -> Path:
        """A file that habitat-sim loads into our world frame: the original or a converted copy."""
        with translate_parse_errors(self.path):
            if self.placement.is_habitat_default and is_habitat_compatible(self.path):
                return self.path
            return get_cached_directory("plain", self.mesh_key, self._write_copy) / "a.glb"

    def _write_copy(self, directory: Path) -> None:
        write_glb(self.mesh, directory / "a.glb")

    def _load_stored_navmesh(self, overrides: PlacementOverrides) -> Navmesh | None:
        """Return the stored navmesh. One with no floor below it implies a wrong axis or scale."""
        if not self.placement.navmesh:
            return None
        navmesh = load_navmesh(self.placement.navmesh)
        if is_supported_by(navmesh, self.geometry):
            return navmesh
        problem = f"No floor of {self.path} lies just under {self.placement.navmesh.name}"
        if not (overrides.up or overrides.scale):
            raise AmbiguousPlacementError(
                f"{problem}. If the scene is not in metres with Z up, add --up y, --scale or "
                "--scene-config. If the navmesh is another scene's, remove it.",
                up="y",
            )
        logging.getLogger("scenes").warning("%s with this --up and --scale: building one.", problem)
        return None

    def _fits_robot(self, navmesh: Navmesh) -> bool:
        size_m = navmesh.settings.radius_m, navmesh.settings.height_m, navmesh.settings.climb_m
        if not np.allclose(size_m, self._robot_size_m, atol=1e-4):
            return False
        # A navmesh above the floor raises the camera. Habitat's benchmarks include that offset.
        if self._robot_size_m in _HABITAT_SIZES_M:
            return True
        gap_m = measure_floor_gap_m(navmesh, self.geometry, navmesh.polygons.islands >= 0)
        return gap_m <= _MAX_FLOOR_GAP_M

    @cached_property
    def navmesh_path(self) -> Path:
        """The stored navmesh if it suits the robot, else a newly built one."""
        if self.placement.navmesh and self._stored_navmesh:
            return self.placement.navmesh

        def write_navmesh(directory: Path) -> None:
            path = directory / "built.navmesh"
            build_navmesh(self.mesh.collision_triangles, self.robot, path, str(self.path))
            self.release_mesh()

        key = (self.mesh_key, *self._robot_size_m, BUILDER_VERSION)
        return get_cached_directory("navmesh", key, write_navmesh) / "built.navmesh"

    @cached_property
    def navmesh(self) -> Navmesh:
        return self._stored_navmesh or load_navmesh(self.navmesh_path)

    @cached_property
    def landmarks(self) -> list[Landmark]:
        return read_landmarks(self.path)

    def has_line_of_sight(self, a: Position, b: Position) -> bool:
        """Return whether no triangle lies between the robot's camera positions at `a` and `b`."""
        offset = np.array([[0, self.robot.camera_height_m, 0]])
        return bool(intersect_segments(self.geometry, offset + a[:3], offset + b[:3])[0] > 1)

    @cached_property
    def floor_mask(self) -> np.ndarray:
        """For each navmesh polygon, whether it is floor rather than roof or furniture."""
        return find_floor(self.navmesh, self.geometry)

    @cached_property
    def camera_height_m(self) -> float:
        """The camera's median height above the visible floor, which can be below the navmesh."""
        gap_m = measure_floor_gap_m(self.navmesh, self.geometry, self.floor_mask)
        return self.robot.camera_height_m + gap_m

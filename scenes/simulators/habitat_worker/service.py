"""The RPC methods of the habitat-sim worker."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import habitat_sim
import magnum

from scenes.common.errors import UserError, require
from scenes.simulators.habitat_worker.configuration import create_habitat_sim, describe_context
from scenes.simulators.habitat_worker.depth_buffer import read_depths
from scenes.simulators.habitat_worker.frame_buffer import map_frames

Point = list[float]


class HabitatService:
    """Open scenes, by an id that the parent chooses. Frames are written to shared memory."""

    def __init__(self, buffer_descriptor: int) -> None:
        self._buffer = mmap.mmap(buffer_descriptor, 0)
        self._scenes: dict[int, _OpenScene] = {}

    def create_context(self, device: int) -> dict[str, str]:
        """Return the description of a new GL context. habitat-sim aborts if `device` fails."""
        self._device = device
        # Simulators share the first one's GL context, so an empty one goes first and stays open.
        self._context_owner = create_habitat_sim("NONE", device, 16, 90, ["COLOR"])
        return describe_context()

    def open_scene(self, scene_id: int, path: str, image_px: int, hfov_deg: float) -> None:
        try:
            with _capture_stderr() as log_lines:
                simulator = create_habitat_sim(path, self._device, image_px, hfov_deg, ["COLOR"])
        except (AssertionError, RuntimeError) as error:
            raise UserError(f"habitat-sim raised: {error}") from error
        if any("Cannot load texture" in line for line in log_lines):  # not fatal to habitat-sim
            simulator.close()
            raise UserError("habitat-sim cannot decode a texture")
        self._scenes[scene_id] = _OpenScene(simulator, self._buffer, image_px)

    def close_scene(self, scene_id: int) -> None:
        self._scenes.pop(scene_id).simulator.close()

    def render(
        self, scene_id: int, cameras: list[Point], scaling: list[float], with_depth: bool
    ) -> None:
        self._scenes[scene_id].render(cameras, scaling, with_depth)

    def load_navmesh(self, scene_id: int, path: str) -> None:
        pathfinder = self._scenes[scene_id].pathfinder
        require(pathfinder.load_nav_mesh(path), f"habitat-sim cannot read {path}. Replace it.")

    def compute_geodesic(self, scene_id: int, start: Point, end: Point) -> float:
        path = habitat_sim.ShortestPath()
        path.requested_start, path.requested_end = start, end
        is_found = self._scenes[scene_id].pathfinder.find_path(path)
        return path.geodesic_distance if is_found else math.inf

    def compute_geodesics(
        self, scene_id: int, starts: list[Point], ends: list[Point]
    ) -> list[float]:
        return [self.compute_geodesic(scene_id, *pair) for pair in zip(starts, ends)]

    def try_steps(
        self, scene_id: int, starts: list[Point], ends: list[Point], sliding: bool
    ) -> list[Point]:
        return [self.try_step(scene_id, start, end, sliding) for start, end in zip(starts, ends)]

    def try_step(self, scene_id: int, start: Point, end: Point, sliding: bool) -> Point:
        pathfinder = self._scenes[scene_id].pathfinder
        step = pathfinder.try_step if sliding else pathfinder.try_step_no_sliding
        reached = step(magnum.Vector3(*start), magnum.Vector3(*end))
        return [float(reached[axis]) for axis in range(3)]


class _OpenScene:
    def __init__(self, simulator: Any, buffer: mmap.mmap, image_px: int) -> None:
        self.simulator, self._node = simulator, simulator.get_agent(0).scene_node
        self.pathfinder = habitat_sim.PathFinder()
        self._colour = simulator._sensors["COLOR"]._sensor_object
        self._views, self._depths = map_frames(buffer, image_px)
        self._size = magnum.Vector2i(image_px, image_px)
        self._storage = magnum.PixelStorage()
        self._storage.alignment = 1

    def render(self, cameras: list[Point], scaling: list[float], with_depth: bool) -> None:
        """Draw `cameras`, rows of position and quaternion, with no copy of a frame."""
        # Pixels are always square, so the camera is scaled to set both fields of view.
        self._colour.node.scaling = magnum.Vector3(*scaling, 1)
        for index, (*position, x, y, z, w) in enumerate(cameras):
            self._node.translation = magnum.Vector3(*position)
            self._node.rotation = magnum.Quaternion(magnum.Vector3(x, y, z), w).normalized()
            self.simulator.renderer.draw(self._colour, self.simulator)
            image = self._wrap_image(self._views[index])
            self._colour.render_target.read_frame_rgba(image)
            if with_depth:
                read_depths(self._colour.render_camera, self._depths[index])

    def _wrap_image(self, pixels: Any) -> Any:
        pixel_format = magnum.PixelFormat.RGB8_UNORM
        return magnum.MutableImageView2D(self._storage, pixel_format, self._size, pixels.ravel())


@contextlib.contextmanager
def _capture_stderr() -> Iterator[list[str]]:
    """Yield a list that receives, when the block ends, the lines that C++ code logged in it."""
    lines: list[str] = []
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        saved_descriptor = os.dup(2)
        os.dup2(log.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(saved_descriptor, 2)
            os.close(saved_descriptor)
            log.seek(0)
            lines += log

"""Sample the smooth drive through several rooms that a person would demonstrate."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import scipy

from harness.task.routes import POSE_INTERVAL_M
from scenes.jit import compile_kernel
from scenes.navmesh import surface
from scenes.navmesh.roadmap import Roadmap, RouteTree, compute_clearance
from scenes.navmesh.surface import Polygons, get_point
from scenes.scene import Scene

_ATTEMPT_COUNT = 16
_TURN_ATTEMPT_COUNT, _SEARCHES_PER_LEG, _DESTINATION_COUNT = 400, 10, 16
_TURN_RADIUS_M, _TURN_RAD = (0.5, 1.0), (math.radians(140), math.radians(250))
_MAX_RETREAT_M = 10.0  # a turn may replace this much of the end of the previous leg
_MIN_LEG_M = 4.0
_SMOOTHING_M = 0.25
_MIN_CLEARANCE_M, _MIN_TURN_CLEARANCE_M = 0.03, 0.1  # beyond the robot's radius
_MIN_RADIUS_M, _CURVATURE_POINTS = 0.35, 5  # the curvature is averaged over this many intervals
# A point is revisited if it is this near to one that is at least _REVISIT_GAP_M earlier.
_REVISIT_M, _REVISIT_GAP_M, _MAX_REVISITED_FRACTION = 1.0, 4.0, 0.55
_MIN_EXTENT_M, _MIN_OCCLUSION_COUNT = 7.0, 2
_POINTS_PER_M = round(1 / POSE_INTERVAL_M)


class RouteSampler:
    """A route is a chain of clearance-weighted shortest paths that are joined by circular turns."""

    def __init__(self, scene: Scene, starts: np.ndarray) -> None:
        self._scene, self._navmesh, self._starts = scene, scene.navmesh, starts
        self._roadmap = Roadmap(scene.navmesh)

    def iterate_routes(
        self, rng: np.random.Generator, range_m: tuple[float, float]
    ) -> Iterator[np.ndarray]:
        """Yield the (N, 4) poses of routes with a length in `range_m`, for a bounded time."""
        target_m = rng.uniform(*range_m)
        # The last attempts are shorter, so that a small scene gives the longest route that fits.
        for length_m in np.linspace(2 * target_m - range_m[0], range_m[0], _ATTEMPT_COUNT):
            count = round(min(length_m, target_m) * _POINTS_PER_M) + 1
            points: np.ndarray | None = self._starts[rng.integers(len(self._starts))][None]
            while points is not None and len(points) < count:
                points = self._extend_route(rng, points, count)
            if points is not None and self._spans_rooms(points):
                yield np.column_stack([points, _compute_yaws(points)])

    def _extend_route(
        self, rng: np.random.Generator, points: np.ndarray, count: int
    ) -> np.ndarray | None:
        """Return `points` with one more leg and at most `count` rows, or None if none fits."""
        for index, turn in itertools.islice(self._iterate_turns(rng, points), _SEARCHES_PER_LEG):
            tree = self._roadmap.compute_routes(turn[-1])
            kept_count = max(index - _POINTS_PER_M, 0)  # the joint is smoothed with the leg
            joint, routes = np.vstack([points[kept_count:index], turn]), []
            for node in rng.choice(np.flatnonzero(np.isfinite(tree.costs)), _DESTINATION_COUNT):
                path = _trace_path(tree, node)
                if len(points) > 1 and _is_reversal(joint, path):
                    continue
                leg = np.vstack([joint, path])
                route = np.vstack([points[:kept_count], _smooth_path(_resample_path(leg))])
                is_long_enough = len(route) >= len(points) + _MIN_LEG_M * _POINTS_PER_M
                if is_long_enough and _has_gentle_turns(route[:count]):
                    routes.append((route[:count], _find_revisits(route[:count])))
            for route, revisits in sorted(routes, key=lambda pair: -(~pair[1]).sum()):
                ends_on_itself = len(route) == count and revisits[-_POINTS_PER_M:].any()
                if revisits.mean() > _MAX_REVISITED_FRACTION or ends_on_itself:
                    continue
                if (tail := self._project_path(route[kept_count:], _MIN_CLEARANCE_M)) is not None:
                    return np.vstack([route[:kept_count], tail])
        return None

    def _iterate_turns(
        self, rng: np.random.Generator, points: np.ndarray
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yield an index of `points` and a turn that starts there. The first turn is one point."""
        yield len(points) - 1, points[-1:]
        yaws = _compute_yaws(points) if len(points) > 1 else ()
        for attempt in range(_TURN_ATTEMPT_COUNT if len(yaws) else 0):
            retreat_m = rng.uniform(0, _MAX_RETREAT_M * (attempt + 1) / _TURN_ATTEMPT_COUNT)
            index = max(len(points) - 1 - round(retreat_m * _POINTS_PER_M), 2 * _POINTS_PER_M)
            radius_m, turn_rad = rng.uniform(*_TURN_RADIUS_M), rng.uniform(*_TURN_RAD)
            turns_rad = np.arange(0, turn_rad, POSE_INTERVAL_M / radius_m) * rng.choice([-1, 1])
            headings = yaws[index] + turns_rad
            steps = np.column_stack([-np.sin(headings), 0 * headings, -np.cos(headings)])
            arc = points[index] + steps.cumsum(0) * POSE_INTERVAL_M
            turn = self._project_path(np.vstack([points[index], arc]), _MIN_TURN_CLEARANCE_M)
            if turn is not None:
                yield index, turn

    def _project_path(self, points: np.ndarray, min_clearance_m: float) -> np.ndarray | None:
        """Return `points` on the navmesh's surface, or None if they come too near its edge."""
        mesh, walls, projected = self._navmesh.polygons, self._navmesh.walls, points.copy()
        return projected if _project_points(mesh, walls, projected, min_clearance_m) else None

    def _spans_rooms(self, points: np.ndarray) -> bool:
        """Return whether the route goes far from its start, and repeatedly out of sight."""
        samples, viewpoint, occlusion_count = points[::_POINTS_PER_M], points[0], 0
        for point in samples[1:]:
            if not self._scene.has_line_of_sight(viewpoint, point):
                viewpoint, occlusion_count = point, occlusion_count + 1
        return occlusion_count >= _MIN_OCCLUSION_COUNT and any(
            self._navmesh.geodesic(points[0], point) >= _MIN_EXTENT_M for point in samples
        )


@compile_kernel
def _trace_path(tree: RouteTree, node: int) -> np.ndarray:
    """Return the points from the root of `tree`, exclusive, to `node`."""
    nodes = []
    while tree.successors[node] >= 0:
        nodes.append(node)
        node = tree.successors[node]
    return tree.points[np.array(nodes[::-1], np.int64)]


def _is_reversal(joint: np.ndarray, path: np.ndarray) -> bool:
    """Return whether `path` starts backwards. This rejects most legs before they are smoothed."""
    return not len(path) or bool((joint[-1] - joint[-2]) @ (path[:4][-1] - joint[-1]) < 0)


def _resample_path(points: np.ndarray) -> np.ndarray:
    arcs_m = np.append(0, np.linalg.norm(np.diff(points, axis=0), axis=1).cumsum())
    samples_m = np.arange(0, arcs_m[-1] + 1e-9, POSE_INTERVAL_M)
    return np.column_stack([np.interp(samples_m, arcs_m, axis) for axis in points.T])


def _smooth_path(points: np.ndarray) -> np.ndarray:
    """Return the resampled Gaussian average of `points`, with the same first point."""
    sigma = _SMOOTHING_M * _POINTS_PER_M
    radius = math.ceil(4 * sigma)
    padded = np.pad(points, ((radius, radius), (0, 0)), "reflect", reflect_type="odd")
    smoothed = scipy.ndimage.gaussian_filter1d(padded, sigma, axis=0, radius=radius)
    return _resample_path(smoothed[radius:-radius])


def _compute_yaws(points: np.ndarray) -> np.ndarray:
    tangents = np.gradient(points, axis=0)
    return np.arctan2(-tangents[:, 0], -tangents[:, 2])


def _has_gentle_turns(points: np.ndarray) -> bool:
    yaws = np.unwrap(_compute_yaws(points))
    turn_rad = np.abs(yaws[_CURVATURE_POINTS:] - yaws[:-_CURVATURE_POINTS]).max()
    return bool(turn_rad * _MIN_RADIUS_M <= _CURVATURE_POINTS * POSE_INTERVAL_M)


@compile_kernel
def _project_points(
    mesh: Polygons, walls: np.ndarray, points: np.ndarray, min_clearance_m: float
) -> bool:
    """Set the heights of `points`. Return whether a robot can drive along them."""
    polygon, position = surface.snap_point(mesh, get_point(points, 0))
    for index in range(1, len(points) if polygon >= 0 else 0):
        target = (points[index, 0], position[1], points[index, 2])
        polygon = surface.cast_ray(mesh, polygon, position, target)
        if polygon < 0:
            return False
        position = surface.project_to_surface(mesh, polygon, target)
        points[index, 1] = position[1]
        if compute_clearance(walls, position) < min_clearance_m:
            return False
    return polygon >= 0


@compile_kernel
def _find_revisits(points: np.ndarray) -> np.ndarray:
    """Return a mask of the `points` that are near a much earlier one."""
    mask = np.zeros(len(points), np.bool_)
    for index in range(len(points)):
        for earlier in range(0, index - round(_REVISIT_GAP_M * _POINTS_PER_M), 3):
            distance_m = surface.get_distance(get_point(points, index), get_point(points, earlier))
            mask[index] |= distance_m < _REVISIT_M
    return mask

"""The scout's spatial memory, given ground truth instead of the perception network's output."""

import math

import numpy as np
import pytest
from scipy.sparse import diags
from scipy.sparse.csgraph import dijkstra

import scenes
from policies.scout.mapping.perception_output import GOAL_BINS, PerceptionOutput, find_goal_bin
from policies.scout.mapping.spatial_memory import (
    HEADINGS_RAD,
    MemoryFeatures,
    SpatialMemory,
    mirror_features,
)
from policies.scout.mapping.value_iteration import (
    MAX_DISTANCE_CELLS,
    compute_squared_distances,
    iterate_values,
)
from scenes.robot.camera import RANGE_COLUMNS
from scenes.robot.frames import to_body
from scenes.robot.images import resize_image
from scenes.robot.profiles import Robot
from scenes.simulators.obstacle_ranges import compute_obstacle_ranges

ROBOT = Robot()
CAMERA = (ROBOT.camera_height_m, *ROBOT.half_view)
PARTITION = ((0, 5.5), (0, 2), (3.9, 4.1))  # across the room, with a gap at its right end


def build_memory(simulator, poses, goal=None, turn_gain=1.0):
    """Return the memory and its last vector. The evidence for `goal` ignores occlusion."""
    poses, memory = np.array(poses, float), SpatialMemory(ROBOT, CAMERA)
    views, depths_m = simulator.render_with_depth(poses)
    for pose, view, depth_m, range_m in zip(
        poses, views, depths_m, compute_obstacle_ranges(depths_m, ROBOT, RANGE_COLUMNS).clip(0, 8)
    ):
        evidence = np.zeros(GOAL_BINS + 1)
        if goal:
            evidence[find_goal_bin(*to_body(pose, np.array(goal))[:2], ROBOT.half_view[0])] = 20
        coarse_m = depth_m[np.ix_(*[np.linspace(4, 219, 24).astype(int)] * 2)]
        output = PerceptionOutput(
            range_m * [[0.97], [1], [1.03]], coarse_m, evidence[:-1], np.zeros(GOAL_BINS)
        )
        odometry = [*to_body(poses[0], pose)[:2], (pose[3] - poses[0, 3]) / turn_gain]
        vector = memory.update(output, resize_image(view, 96), odometry)
    return memory, vector


def create_spin_poses(x, z, steps=13, step_deg=30):
    return [(x, 0, z, math.radians(step_deg * step)) for step in range(steps)]


def test_ranges_ignore_obstacles_above_the_robot(box_room):
    low, high = ((3.5, 4.5), (0, 0.2), (3, 4)), ((0, 8), (0.9, 1), (4.5, 5))
    with scenes.open_simulator(box_room(blocks=[low, high]), "embedded") as simulator:
        (ranges_m,) = compute_obstacle_ranges(
            simulator.render_with_depth([[4, 0, 6, 0]])[1], ROBOT, 48
        )
    assert ranges_m[[12, 24, 35]] == pytest.approx([6, 2, 6], abs=0.01)


def test_distances_and_values_match_brute_force_and_dijkstra():
    rng = np.random.default_rng(0)
    occupied = rng.random((30, 41)) < 0.01
    cells = np.indices(occupied.shape).reshape(2, -1).T
    expected = ((cells[:, None] - cells[occupied.ravel()]) ** 2).sum(2).min(1)
    assert np.array_equal(
        compute_squared_distances(occupied).ravel(), expected.clip(0, MAX_DISTANCE_CELLS**2)
    )

    costs_m = np.pad(rng.choice([0.1, 0.1, 0.1, 3], (28, 39)), 1, constant_values=40)
    rewards_m = np.full(occupied.shape, -80.0)
    rewards_m[3, 3], flat = 0, costs_m.ravel()
    steps = {1: 1, 40: math.sqrt(2), 41: 1, 42: math.sqrt(2)}
    links = [(flat[step:] + flat[:-step]) / 2 * length for step, length in steps.items()]
    expected_m = dijkstra(diags(links, list(steps)), False, 3 * 41 + 3).reshape(occupied.shape)[
        26, 36
    ]
    assert -iterate_values(rewards_m, costs_m, (26, 36))[26, 36] == pytest.approx(
        expected_m, rel=0.03
    )


def test_memory_retains_wall_outside_field_of_view(box_room):
    with scenes.open_simulator(box_room(), "embedded") as simulator:
        _, vector = build_memory(
            simulator, create_spin_poses(0.7, 4)
        )  # it ends as it began, with the wall on its left
    clearances_m = MemoryFeatures.from_vector(vector).clearances_m[1]  # after 0.25 m
    assert clearances_m[[6, 18]] == pytest.approx([0.7 - 0.25 - 0.27, 0.4], abs=0.03)
    assert MemoryFeatures.from_vector(mirror_features(vector[None])[0]).clearances_m[
        1, 18
    ] == pytest.approx(clearances_m[6])


def test_best_heading_avoids_partition(box_room):
    with scenes.open_simulator(box_room(7, 8, [PARTITION]), "embedded") as simulator:
        poses = [(6.2, 0, 3, math.pi / 2), *create_spin_poses(6.2, 4.6), *create_spin_poses(3.5, 5)]
        _, vector = build_memory(simulator, poses, goal=(3.5, 0, 3, 0))
    assert -1.8 < HEADINGS_RAD[MemoryFeatures.from_vector(vector).advantages_m[0].argmax()] < -1


@pytest.mark.parametrize("gain", [0.8, 1.0, 1.2, 1.5])
def test_yaw_gain_error_is_corrected_from_images(house, gain):
    with scenes.open_simulator(house, "embedded") as simulator:
        memory, _ = build_memory(simulator, create_spin_poses(2, 2, 10, 30 * gain), turn_gain=gain)
    assert memory.pose[2] == pytest.approx(math.radians(270 * gain), abs=0.08)


def test_grid_recentres_and_retains_nearby_obstacles():
    memory, view = SpatialMemory(ROBOT, CAMERA), np.zeros((96, 96, 3), np.uint8)
    output = PerceptionOutput(
        np.full((3, RANGE_COLUMNS), 8.0), np.ones((24, 24)), *np.zeros((2, GOAL_BINS))
    )
    wall = output._replace(ranges_m=np.full((3, RANGE_COLUMNS), 2.0))
    for forward_m in (*range(0, 60, 4), 5000, 5009):
        memory.update(wall if forward_m == 5009 else output, view, [forward_m, 0, 0])
    vector = memory.update(output, view, [5010.5, 0, 3])
    assert MemoryFeatures.from_vector(vector).clearance_m == pytest.approx(0.5 - 0.27, abs=0.02)


def test_conservative_clearance_persists_out_of_view():
    """Otherwise the robot would oscillate between two headings indefinitely."""
    memory, view, clearances_m = SpatialMemory(ROBOT, CAMERA), np.zeros((96, 96, 3), np.uint8), []
    for step, nearest_m in enumerate([0.5, 4, 4, 4]):
        ranges_m = np.repeat([[nearest_m], [4.0], [4.1]], RANGE_COLUMNS, 1)
        output = PerceptionOutput(ranges_m, np.full((24, 24), 4.0), *np.zeros((2, GOAL_BINS)))
        vector = memory.update(output, view, np.array([0, 0, step * np.pi / 6]))
        clearances_m.append(MemoryFeatures.from_vector(vector).conservative_m[1, -2 * step])
    assert clearances_m == pytest.approx([clearances_m[0]] * 4, abs=1e-4) and clearances_m[0] < 0

import math

import numpy as np
import pytest

from scenes.common.errors import UserError
from scenes.robot.controller import Controller
from scenes.robot.frames import (
    compose_poses,
    compute_heading,
    get_relative_pose,
    integrate_arc,
    to_body,
    to_world,
)
from scenes.robot.profiles import PROFILES, TICK_S, Robot
from scenes.robot_file import load_robot


def track_waypoints(waypoints, ticks=5):
    controller, pose = Controller(np.array(waypoints, float), Robot()), (0.0, 0.0, 0.0)
    for tick in range(ticks):
        speed, turn_rate = controller.compute_velocity(pose, tick * TICK_S)
        assert abs(speed) <= 0.5 and abs(turn_rate) <= math.radians(60)
        pose = compose_poses(pose, integrate_arc(speed * TICK_S, turn_rate * TICK_S))
    return pose


def test_yaw_zero_faces_minus_z_and_left_is_minus_x():
    assert to_world(np.zeros(4), (2, 1, 0.5)) == pytest.approx([-1, 0, -2, 0.5])
    assert compute_heading(np.zeros(3), np.array([-1, 0, 0])) == pytest.approx(math.pi / 2)


def test_frame_conversions_round_trip():
    rng = np.random.default_rng(0)
    for origin, step in zip(rng.uniform(-3, 3, (50, 4)), rng.uniform(-3, 3, (50, 3))):
        assert to_body(origin, to_world(origin, step)) == pytest.approx(step)
        assert get_relative_pose(origin[:3], compose_poses(origin[:3], step)) == pytest.approx(step)


@pytest.mark.parametrize("step", [(0.25, 0.5), (0.25, -0.5), (0, 0.52), (0.1, 0.2), (-0.2, 0.3)])
def test_arc_within_limits_is_tracked_exactly(step):
    assert track_waypoints([integrate_arc(*step)]) == pytest.approx(integrate_arc(*step), abs=1e-9)


@pytest.mark.parametrize("spacing_m", [0.05, 0.1, 0.25, 3.0])
def test_progress_is_independent_of_waypoint_spacing(spacing_m):
    assert track_waypoints([(spacing_m, 0, 0)] * 8) == pytest.approx((0.25, 0, 0))


@pytest.mark.parametrize("side", [1, -1])
def test_waypoints_without_yaw_are_reached_by_steering(side):
    forward, left, yaw = track_waypoints([(0.2, side * 0.1, 0)] * 8, ticks=50)
    assert math.dist((forward, left), (1.6, side * 0.8)) < 0.1
    assert yaw * side > 0


def test_any_chunk_gives_commands_within_the_limits():
    rng = np.random.default_rng(1)
    for scale in (0, 1e-9, 1, 2 * math.pi, 1e6):
        assert (
            math.hypot(*track_waypoints(rng.choice([-1, 0, 1], (4, 3)) * scale)[:2]) <= 0.25 + 1e-9
        )


def test_robot_file_overrides_default_profile(tmp_path):
    path = tmp_path / "small.yaml"
    path.write_text("\ufeff# mine\r\nRadius_M: 2e-1\r\n\r\nhfov_deg: '90'\r\n", encoding="utf-8")
    assert load_robot(path) == Robot("small", radius_m=0.2, hfov_deg=90)
    assert load_robot("Habitat") == PROFILES["habitat"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("radius: 0.2", "unknown field 'radius'"),
        ("radius_m: 27", "radius_m is 27"),
        ("radius_m: nan", "radius_m is nan"),
        ("radius_m: 0,2", "line 1: radius_m is '0,2'"),
        ("radius_m: 0.2\nradius_m: 0.3", "given twice"),
        ("- 1", "field: value"),
        ("", "field: value"),
        ("a: [", "not valid YAML"),
    ],
)
def test_invalid_robot_file_error_names_the_cause(tmp_path, text, message):
    (tmp_path / "robot.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_robot(tmp_path / "robot.yaml")

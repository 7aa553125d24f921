import dataclasses
import math

import numpy as np
import pytest

import scenes
from harness.deploy.onboard import bases
from harness.deploy.onboard.settings import NodeSettings
from harness.deploy.onboard.stall import StallDetector
from harness.deploy.simulated_robot import HardwareModel
from scenes.robot.frames import compose_poses, integrate_arc

SLOWEST_HARDWARE = HardwareModel(
    accel_m_s2=0.5,
    command_delay_s=0.2,
    time_constant_s=0.3,
    sway_rad=math.radians(0.5),
    pixel_noise=6.0,
    exposure_flicker=0.02,
    vignetting=0.3,
)


@pytest.fixture(scope="module")
def room(box_room):
    """At full resolution: at 64 px, edges stay on the same pixels while the robot creeps."""
    with scenes.open_simulator(box_room(), "embedded") as simulator:
        yield simulator


def assert_stall_within_2_s(testbed, fault_time_s):
    testbed.bus.spin(fault_time_s + 2.5 - testbed.bus.get_time_s())
    commands = testbed.get_commands()[testbed.get_commands()[:, 0] >= fault_time_s + 2]
    assert len(commands) and not commands[:, 1:].any()
    assert testbed.watchdog.state == "fault" and testbed.watchdog.reason.startswith("stall")


@pytest.mark.parametrize(
    ("slipping", "speed_m_s", "pixel_noise"),
    [(False, 0.15, 6), (True, 0.5, 6), (True, 0.15, 6), (True, 0.5, 20)],
)
def test_pushing_against_a_plain_wall_is_a_stall(create_testbed, slipping, speed_m_s, pixel_noise):
    testbed = create_testbed(target="ros2", max_speed_m_s=speed_m_s)
    testbed.robot.pose[2], testbed.robot.slipping = 0.3 + 0.4 * speed_m_s, slipping
    testbed.robot.hardware = dataclasses.replace(SLOWEST_HARDWARE, pixel_noise=pixel_noise)
    testbed.start_moving().bus.spin(0.8)
    assert testbed.robot.contacts == 1
    assert_stall_within_2_s(testbed, testbed.robot.contact_time_s)


@pytest.mark.parametrize("step", [(0.25, 0, 0), (-0.25, 0, 0), (0, 0, 0.2)])
def test_spinning_wheels_are_a_stall_in_an_open_room(create_testbed, create_agent, step):
    testbed = create_testbed(target="ros2", agents={"scripted": create_agent(step)})
    testbed.robot.hardware, testbed.robot.pose[3] = SLOWEST_HARDWARE, 0.5
    testbed.start_moving().bus.spin(0.5)
    assert testbed.watchdog.state == "armed"
    testbed.robot.stuck = testbed.robot.slipping = True
    assert_stall_within_2_s(testbed, testbed.bus.get_time_s())


@pytest.mark.parametrize(
    ("target", "topic", "step"),
    [
        ("ros2", NodeSettings.odometry_topic, (0.25, 0, 0)),
        ("diablo", bases.MOTORS[0], (0.25, 0, 0)),
        ("diablo", bases.IMU[0], (0, 0, 0.5)),
    ],
)
def test_frozen_odometry_with_fresh_stamps_is_a_stall(
    create_testbed, create_agent, target, topic, step
):
    testbed = create_testbed(target=target, agents={"scripted": create_agent(step)}).start_moving()
    testbed.robot.frozen.add(topic)
    assert_stall_within_2_s(testbed, testbed.bus.get_time_s())


@pytest.mark.parametrize(
    ("step", "speed_m_s"),
    [((0.25, 0, 0), 0.5), ((0.25, 0, 0), 0.15), ((0, 0, 0.5), 0.5), ((0, 0, 0), 0.5)],
)
def test_unobstructed_motion_on_slow_noisy_base_is_not_a_stall(
    create_testbed, create_agent, step, speed_m_s
):
    testbed = create_testbed(
        target="ros2", agents={"scripted": create_agent(step)}, max_speed_m_s=speed_m_s
    )
    testbed.robot.hardware = SLOWEST_HARDWARE
    testbed.set_goal().arm().bus.spin(6)
    assert testbed.watchdog.state == "armed", testbed.watchdog.reason


def find_first_fault(commands, response_ratio, delay_ticks=0):
    """The time and reason, for a base that moves at `response_ratio` of each delayed command."""
    pose = (0.0, 0.0, 0.0)
    detector = StallDetector(NodeSettings.base_lag_s, pose, 0.0)
    delayed = [(0.0, 0.0)] * delay_ticks + commands
    for index, (command, velocity) in enumerate(zip(commands, delayed), 1):
        pose = compose_poses(pose, integrate_arc(*(0.04 * response_ratio * np.array(velocity))))
        detector.add_sample(command, pose, 0.04 * index)
        if reason := detector.find_fault():
            return 0.04 * index, reason
    return None


@pytest.mark.parametrize("command", [(0.3, 0.0), (0.0, -1.0)])
def test_odometry_with_the_wrong_sign_is_a_fault(command):
    time_s, reason = find_first_fault([command] * 100, -1)
    assert time_s < 2 and "opposite" in reason


def test_blocked_base_at_low_speed_is_a_stall():
    assert find_first_fault([(0.025, 0.0)] * 150, 0)[0] < 5


@pytest.mark.parametrize("half_period_ticks", [6, 12, 25, 50])
def test_reversing_commands_on_a_delayed_base_are_no_stall(half_period_ticks):
    commands = ([(0.5, 1.0)] * half_period_ticks + [(-0.5, -1.0)] * half_period_ticks) * 4
    assert find_first_fault(commands, 0.8, delay_ticks=10) is None

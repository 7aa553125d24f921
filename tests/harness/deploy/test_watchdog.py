import math

import numpy as np
import pytest

from harness.deploy import simulated_robot
from harness.deploy.onboard import bases
from harness.deploy.onboard import bus as topics
from harness.deploy.onboard.bases import OdometryBase
from harness.deploy.onboard.emergency_stop import EmergencyStop, get_latch_path
from harness.deploy.onboard.obstacles import ObstacleMonitor
from harness.deploy.onboard.settings import NodeSettings
from scenes.common.errors import UserError
from scenes.robot.profiles import Robot

DEPTH = {"depth_topic": simulated_robot.DEPTH, "depth_info_topic": simulated_robot.DEPTH_INFO}


def drop_topic(topic):
    def inject_fault(testbed):
        testbed.bus.dropped_topics.add(topic)
        yield
        testbed.bus.dropped_topics.clear()

    return inject_fault


def override_attribute(owner, name, value):
    def inject_fault(testbed):
        original = getattr(getattr(testbed, owner), name)
        setattr(getattr(testbed, owner), name, value)
        yield
        setattr(getattr(testbed, owner), name, original)

    return inject_fault


def freeze_policy(testbed):
    node = testbed.bus.timers.pop("policy")
    yield
    testbed.bus.timers["policy"] = node


def scale_camera_clock(rate):
    """Return a fault in which the image stamps advance at `rate` times the bus's clock."""

    def inject_fault(testbed):
        start_s, (callback,) = (
            testbed.bus.get_time_s(),
            testbed.bus.callbacks[NodeSettings.image_topic],
        )

        def restamp_image(image):
            late_s = (1 - rate) * (testbed.bus.get_time_s() - start_s)
            image.header = type(image)(
                stamp=type(image)(sec=topics.get_stamp_s(image) - late_s, nanosec=0)
            )
            callback(image)

        testbed.bus.callbacks[NodeSettings.image_topic] = [restamp_image]
        yield
        testbed.bus.callbacks[NodeSettings.image_topic] = [callback]

    return inject_fault


def send_command(speed):
    def inject_fault(testbed):
        yield testbed.bus.publish_message(topics.COMMAND, twist=topics.create_twist(speed, 0))

    return inject_fault


def engage_emergency_stop(testbed):
    yield testbed.bus.publish_message(topics.ESTOP, data=True)
    testbed.bus.publish_message(topics.ESTOP, data=False)


def drop_heartbeat(testbed):
    yield from drop_topic(topics.HEARTBEAT)(testbed)


def freeze_topics(*frozen_topics):
    def inject_fault(testbed):
        yield testbed.robot.frozen.update(frozen_topics)
        testbed.robot.frozen.clear()

    return inject_fault


FAULTS = {
    "frozen pixels": (freeze_topics(NodeSettings.image_topic), "stale image"),
    "frozen depth": (freeze_topics(simulated_robot.DEPTH), "stale obstacle sensor"),
    "no images": (drop_topic(NodeSettings.image_topic), "stale image"),
    "frozen images": (scale_camera_clock(0), "stale image"),
    "late images": (scale_camera_clock(0.1), "stale image"),
    "no depth": (drop_topic(simulated_robot.DEPTH), "stale obstacle sensor"),
    "no wheels": (drop_topic(bases.MOTORS[0]), "lost link"),
    "no imu": (drop_topic(bases.IMU[0]), "lost link"),
    "no board": (override_attribute("robot", "mode", bases.DISCONNECTED), "lost link"),
    "no operator": (drop_heartbeat, "lost link"),
    "frozen policy": (freeze_policy, "stale"),
    "nan": (send_command(math.nan), "invalid command"),
    "infinity": (send_command(math.inf), "invalid command"),
    "emergency stop": (engage_emergency_stop, "emergency stop"),
    "motors lost": (
        override_attribute("robot", "error", simulated_robot.ALL_MOTORS_LOST),
        "robot error 2064384",
    ),
    "sat down": (override_attribute("robot", "mode", bases.CROUCHED), "no longer standing"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_stops_the_robot_until_it_is_armed_again(create_testbed, name):
    (inject_fault, reason), testbed = (
        FAULTS[name],
        create_testbed(**DEPTH if "depth" in name else {}).start_moving(),
    )
    fault, fault_s = inject_fault(testbed), testbed.bus.get_time_s()
    next(fault)
    testbed.bus.spin(0.6)
    next(fault, None)
    testbed.bus.spin(1.5)

    after = testbed.get_commands()[testbed.get_commands()[:, 0] >= fault_s + 0.5]
    assert len(after) > 30 and not after[:, 1:].any()
    assert np.isfinite(testbed.get_commands()).all()
    assert testbed.get_status()["state"] == "fault" and reason in testbed.get_status()["reason"]
    testbed.arm().bus.spin(0.3)
    assert testbed.robot.command[0] > 0


@pytest.mark.parametrize("stamped", [False, True])
def test_ros2_base_stops_on_odometry_timeout(create_testbed, stamped):
    testbed = create_testbed(
        target="ros2", stamped_velocity=stamped, image_topic="/eye/compressed"
    ).start_moving()
    assert not any(topic.startswith("/diablo") for topic in testbed.bus.type_names)
    testbed.bus.dropped_topics.add("/odom")
    testbed.bus.spin(0.5)
    assert testbed.robot.command == (0, 0) and "/odom" in testbed.watchdog.reason


def test_watchdog_starts_disarmed_and_ignores_commands(create_testbed):
    testbed = create_testbed().set_goal()
    for _ in range(10):
        stamp = topics.create_header(testbed.bus.get_time_s(), "")
        testbed.bus.publish_message(topics.COMMAND, header=stamp, twist=topics.create_twist(0.5, 0))
        testbed.bus.spin(0.05)
    assert not testbed.get_commands()[:, 1:].any() and testbed.robot.mode == bases.CROUCHED


def test_diablo_stands_before_driving_and_holds_body_height(create_testbed):
    testbed = create_testbed(body_height=0.8).start_moving()
    log = testbed.bus.log[bases.MOTION[0]]
    stood_s = next(
        t for t, m in testbed.bus.log[bases.BODY[0]] if m.robot_mode_msg == bases.STANDING
    )
    assert testbed.get_commands()[testbed.get_commands()[:, 1] != 0][0, 0] > stood_s + 0.9
    assert {m.value.up for _, m in log if not m.mode_mark} == {0.8}
    assert {m.mode.stand_mode for _, m in log if m.mode_mark} == {True}
    assert testbed.robot.stunt_request_count == 0


def test_a_robot_that_cannot_stand_is_a_fault(create_testbed):
    testbed = create_testbed().set_goal()
    testbed.robot.mode = bases.INITIALISING
    assert "did not stand up" in testbed.arm().watchdog.reason


def test_a_stop_survives_a_discarded_message(create_testbed):
    testbed = create_testbed().start_moving()
    testbed.robot.authority = False
    testbed.bus.publish_message(topics.ESTOP, data=True)
    testbed.bus.spin(0.1)
    assert testbed.robot.command == (0, 0)


def test_repeating_arm_request_does_not_clear_a_fault(create_testbed):
    testbed = create_testbed(target="ros2").set_goal()
    testbed.bus.publish_message(topics.ARM, data=True)
    testbed.bus.timers["operator"] = lambda: testbed.bus.publish_message(topics.ARM, data=True), 1.0
    testbed.bus.spin(1)
    assert testbed.robot.command[0] > 0
    next(send_command(math.nan)(testbed))
    testbed.bus.spin(4)
    assert testbed.watchdog.state == "fault"


def test_allow_unattended_arms_without_a_heartbeat(create_testbed):
    testbed = create_testbed(target="ros2", allow_unattended=True)
    testbed.bus.dropped_topics.add(topics.HEARTBEAT)
    testbed.bus.spin(0.5)
    assert testbed.start_moving().watchdog.state == "armed"


def test_emergency_stop_outlives_the_watchdog_until_it_is_released(create_testbed):
    testbed = create_testbed(target="ros2").start_moving()
    testbed.bus.publish_message(topics.ESTOP, data=True)
    testbed.bus.spin(0.1)
    testbed.start_watchdog()
    testbed.arm().bus.spin(0.5)
    assert testbed.robot.command == (0, 0) and "emergency stop" in testbed.get_status()["refused"]
    testbed.bus.publish_message(topics.ESTOP, data=False)
    testbed.bus.spin(0.1)
    testbed.start_watchdog()
    assert testbed.start_moving().watchdog.state == "armed"


def test_each_ros_domain_has_its_own_emergency_stop(monkeypatch, tmp_path):
    monkeypatch.setenv("ROS_HOME", str(tmp_path))
    paths = []
    for domain_id in ("5", "05", "42"):
        monkeypatch.setenv("ROS_DOMAIN_ID", domain_id)
        paths.append(get_latch_path())
    assert paths[0] == paths[1] != paths[2] and paths[0].is_relative_to(tmp_path)


def test_emergency_stop_that_cannot_be_stored_is_an_error(bus, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Set ROS_HOME"):
        EmergencyStop(bus, tmp_path / "file" / "latch", lambda: None)


@pytest.mark.parametrize("target", ["diablo", "ros2"])
def test_motion_from_another_publisher_stops_the_drive_and_prevents_arming(create_testbed, target):
    testbed = create_testbed(target=target).start_moving()
    teleop = bases.Motors(testbed.bus, target, testbed.settings)
    testbed.bus.timers["teleop"] = lambda: teleop.send_velocity(0.0, 0.123), 0.2
    testbed.bus.spin(1.6)
    assert "another node" in testbed.watchdog.reason
    assert "another node" in testbed.arm().get_status()["not_ready"]
    testbed.bus.timers["teleop"] = teleop.stop, 0.2
    testbed.bus.spin(1.6)
    assert testbed.arm().watchdog.state == "armed"


def test_arming_is_refused_while_a_fault_is_present(create_testbed):
    stopped, unattended = create_testbed(), create_testbed()
    stopped.bus.publish_message(topics.ESTOP, data=True)
    unattended.bus.dropped_topics.add(topics.HEARTBEAT)
    unattended.bus.spin(0.5)
    for refused, reason in ((stopped, "emergency"), (unattended, "operator")):
        refused.set_goal().arm().bus.spin(0.5)
        assert reason in refused.get_status()["refused"] and not refused.get_commands()[:, 1:].any()


def test_speed_and_acceleration_are_clamped_for_any_command(create_testbed):
    testbed = create_testbed(target="ros2", max_speed_m_s=0.3, max_turn_deg_s=30.0).start_moving()
    del testbed.bus.timers["policy"]
    for sign in np.repeat([1, -1], 25):
        stamp = topics.create_header(testbed.bus.get_time_s(), testbed.get_status()["drive"])
        testbed.bus.publish_message(
            topics.COMMAND, header=stamp, twist=topics.create_twist(sign * 1e300, sign * 99)
        )
        testbed.bus.spin(0.04)
    speeds = testbed.get_commands()[:, 1:]
    assert np.allclose([speeds.max(0), -speeds.min(0)], [0.3, math.radians(30)])
    assert (
        np.diff(np.abs(speeds), axis=0).max(0) <= np.array([1, math.radians(240)]) * 0.0401
    ).all()


def test_command_with_stale_drive_id_is_ignored(create_testbed):
    testbed = create_testbed(target="ros2").start_moving()
    del testbed.bus.timers["policy"]
    stamp = topics.create_header(testbed.bus.get_time_s(), "earlier")
    testbed.bus.publish_message(topics.COMMAND, header=stamp, twist=topics.create_twist(0.5, 0))
    testbed.bus.spin(0.1)
    assert testbed.robot.command == (0, 0)


@pytest.mark.parametrize("sensors", [DEPTH, {}])
def test_robot_stops_before_wall_only_with_depth(create_testbed, sensors):
    testbed = create_testbed(target="ros2", **sensors)
    testbed.robot.pose[2] = 1.5
    testbed.start_moving().bus.spin(5)
    assert testbed.robot.contacts == (not sensors) and testbed.get_status()["blocked"] == bool(
        sensors
    )
    assert testbed.robot.pose[2] == pytest.approx(0.59 if sensors else 0.3, abs=0.05)


def create_monitor_with_scan(bus, hits, half_angle=math.pi, **parameters):
    settings = NodeSettings(scan_topic="/scan", **parameters)
    obstacles = ObstacleMonitor(bus, settings, Robot(), OdometryBase(bus, settings))
    angles = np.linspace(-half_angle, half_angle, 361)
    ranges = np.full(361, np.inf)
    for angle, range_m in hits.items():
        ranges[np.abs(angles - angle).argmin()] = range_m
    shape = {"angle_min": -half_angle, "angle_increment": half_angle / 180, "range_min": 0.1}
    bus.publish_message(
        "/scan", header=topics.create_header(bus.get_time_s(), ""), **shape, ranges=ranges.tolist()
    )
    bus.spin(0.01)
    return obstacles


@pytest.mark.parametrize(
    ("hits", "options", "speeds"),
    [
        ({}, {}, (-math.inf, math.inf)),
        ({0: 0.5}, {}, (-math.inf, 0)),
        ({0: -math.inf}, {}, (-math.inf, 0)),
        ({0: 0.77, math.pi: 0.67}, {}, (-0.1, 0.2)),
        ({math.pi / 4: 0.6, 0: math.nan, 0.1: 0.0}, {}, (-math.inf, math.inf)),
        ({}, {"half_angle": 2}, (0, math.inf)),
        ({math.pi: 0.5}, {"scan_yaw_deg": 180.0}, (-math.inf, 0)),
        ({0: 0.5}, {"scan_forward_m": 0.27}, (-math.inf, 0.2)),
    ],
)
def test_scan_limits_speed_towards_obstacles(bus, hits, options, speeds):
    obstacles = create_monitor_with_scan(bus, hits, **options)
    assert obstacles.get_speed_range() == pytest.approx(speeds) and not obstacles.find_fault()


def test_scan_without_forward_coverage_is_a_fault(bus):
    assert (
        "scan_yaw_deg"
        in create_monitor_with_scan(bus, {}, half_angle=1, scan_yaw_deg=180.0).find_fault()
    )


def test_obstacle_below_min_depth_range_blocks_motion(create_testbed):
    testbed = create_testbed(target="ros2", **DEPTH)
    testbed.robot.pose[2] = 0.35
    testbed.set_goal().arm().bus.spin(1)
    assert testbed.get_status()["blocked"] and not testbed.get_commands()[:, 1].any()

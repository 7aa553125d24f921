import json
import math
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import scenes
from agents.core.onnx_agent import OnnxAgent
from agents.core.protocol import Decision
from harness.deploy.onboard import bases, route_recorder
from harness.deploy.onboard import bus as topics
from harness.deploy.onboard.route_directory import RouteWriter, list_route_files
from harness.deploy.onboard.settings import NodeSettings, read_settings
from harness.deploy.simulated_bus import SimulatedBus
from harness.deploy.simulated_robot import PERIOD_S, SimulatedDiablo
from harness.task.episodes import EpisodeSampler
from scenes.common.errors import UserError
from scenes.robot.frames import to_body
from scenes.robot.profiles import Robot


def write_topomap(directory, image_count=12, size_px=(64, 48)):
    """Write frames as visualnav-transformer's create_topomap.py does. Each level is 10 x index."""
    directory.mkdir()
    for index in range(image_count):
        Image.new("RGB", size_px, (10 * index,) * 3).save(directory / f"{index}.png")
    return directory


def get_levels(images):
    return [int(image[len(image) // 2, len(image) // 2, 0]) for image in images]


def record_route(simulator, poses, directory):
    """Steer a standing Diablo along `poses`, as its handset would, while the recorder runs."""
    bus, settings = SimulatedBus(), NodeSettings(record=str(directory))
    robot = SimulatedDiablo(bus, simulator, settings, poses[0])
    robot.mode, robot._body_height = bases.STANDING, 1.0
    recorder = route_recorder.RouteRecorder(bus, "diablo", settings, simulator.robot)
    bus.timers.update(robot=(robot.tick, PERIOD_S), recorder=(recorder.tick, 0.05))
    bus.spin(0.3)
    for pose in poses[3:]:
        while math.hypot(*(offset := to_body(robot.pose, pose))[:2]) > 0.25:
            bearing_rad = math.atan2(offset[1], offset[0])
            robot.command = max(1 - 1.5 * abs(bearing_rad), 0), np.clip(4 * bearing_rad, -2, 2)
            bus.spin(PERIOD_S)
            assert bus.get_time_s() < 1060, "the simulated handset did not complete the route"
    recorder.finish_route()
    return robot.pose


def test_bundle_records_and_follows_a_route_on_the_simulated_diablo(
    create_testbed, bundle, house, tmp_path
):
    with scenes.open_simulator(house, "embedded", Robot(image_px=128)) as simulator:
        episode = EpisodeSampler(simulator.scene, "house-dev-00000").sample("short", 0, 0)
        end = record_route(simulator, episode.route.poses[:80], tmp_path / "route")
        assert len(list_route_files(tmp_path / "route").paths) in range(15, 19)
        testbed = create_testbed(
            simulator, [episode], agents={"scout": OnnxAgent(bundle)}, route=str(tmp_path / "route")
        ).arm()
        while testbed.watchdog.state == "armed":
            testbed.bus.spin(0.5)
    assert testbed.watchdog.reason == "arrived"
    assert math.dist(testbed.robot.pose[:3], end[:3]) < 1 < math.dist(episode.start[:3], end[:3])


def test_recurrent_bundle_keeps_its_state_across_subgoals_and_clears_it_for_a_new_drive(
    create_testbed, mini_bundle, tmp_path
):
    agent, directory = OnnxAgent(mini_bundle), write_topomap(tmp_path / "topomap")
    parameters = {"route": str(directory), "route_spacing_m": 0.5, "subgoal_selection": "filter"}
    testbed = create_testbed(target="ros2", agents={"mini": agent}, **parameters).arm()
    testbed.bus.spin(2.2)
    assert testbed.watchdog.state == "armed" and agent._episodes[0].step_count == 5  # at 2 Hz
    testbed.bus.publish_message(topics.ARM, data=False)
    testbed.bus.spin(0.2)
    testbed.arm().bus.spin(0.2)
    assert testbed.watchdog.state == "armed" and agent._episodes[0].step_count == 1


class RouteAgent:
    """Takes the whole route, stays still, and reports `subgoal_index`."""

    def __init__(self, spec):
        self.spec, self.routes, self.subgoal_index, self.stop = spec, [], 7, False

    def reset(self, slot, seed):
        pass

    def act(self, batch):
        self.routes += [batch[0].route] * bool(batch[0].route)
        return {0: Decision(np.zeros((1, 3)), self.stop, subgoal_index=self.subgoal_index)}


def test_topomap_is_cropped_ordered_and_resumed_after_a_stop(
    create_testbed, create_agent, tmp_path
):
    directory = write_topomap(tmp_path / "topomap", size_px=(160, 48))
    (directory / ".DS_Store").touch()
    image = np.full((48, 160, 3), 255, np.uint8)
    image[:, 40:120] = 10
    Image.fromarray(image).save(directory / "1.png")
    agent = RouteAgent(create_agent(takes_route=True).spec)
    parameters = {"route_spacing_m": 0.5, "route_first_index": 1, "route_last_index": 10}
    testbed = create_testbed(
        target="ros2", agents={"a": agent}, route=str(directory), time_limit_s=1.0, **parameters
    )
    testbed.arm().bus.spin(1.5)
    assert testbed.get_status()["route"] == "subgoal 8.png, ends at 10.png"
    assert testbed.watchdog.state == "armed"  # the route extends time_limit_s
    assert get_levels(agent.routes[0].images) == list(range(10, 110, 10))
    assert agent.routes[0].images[0].max() == 10
    testbed.bus.publish_message(topics.ARM, data=False)
    testbed.bus.spin(0.3)
    assert testbed.get_status()["route"] == "starts at 4.png, ends at 10.png"
    agent.subgoal_index, agent.stop = 6, True
    testbed.arm().bus.spin(0.5)
    assert get_levels(agent.routes[1].images) == list(range(40, 110, 10))
    assert testbed.watchdog.reason == "arrived"
    assert testbed.get_status()["route"].startswith("starts at 1.png")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (Path.unlink, "is missing 3.png, 10.png"),
        (lambda path: path.write_bytes(path.read_bytes()[:60]), "unreadable images: 3.png, 10.png"),
        (lambda path: path.write_bytes(b""), "unreadable images: 3.png, 10.png"),
        (lambda path: path.with_suffix(".jpg").touch(), "10.jpg and 10.png have one index"),
    ],
)
def test_damaged_route_is_refused_by_name_before_arming(create_testbed, tmp_path, damage, message):
    directory = write_topomap(tmp_path / "topomap")
    for name in ("3.png", "10.png"):
        damage(directory / name)
    with pytest.raises(UserError, match=message):
        create_testbed(target="ros2", route=str(directory), route_spacing_m=0.5)


def test_robot_does_not_arm_until_the_route_is_loaded(create_testbed, tmp_path):
    parameters = {"route": str(write_topomap(tmp_path / "topomap")), "route_spacing_m": 0.5}
    testbed = create_testbed(target="ros2", **parameters)
    testbed.robot.muted.add(testbed.settings.camera_info_topic)
    arguments = testbed.bus, "ros2", testbed.settings, Robot(), testbed.policy_node._agents
    node = type(testbed.policy_node)(*arguments, testbed.executor)
    testbed.bus.timers["policy"] = node.tick, 0.05
    testbed.bus.spin(0.5)
    assert testbed.arm().watchdog.state == "disarmed"
    assert "camera_info" in testbed.get_status()["note"]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"route_spacing_m": 0.0}, "Set route_spacing_m"),
        ({"route_last_index": 12}, "has images 0 to 11"),
        ({"subgoal_selection": "oracle"}, "ground truth"),
        ({"subgoal_selection": "vint"}, "has no estimate_goals"),
        ({"route": "absent"}, "not a directory"),
        ({"route_last_index": 2.5}, "an integer"),
        ({"goal": "goal.png"}, "Clear one"),
    ],
)
def test_invalid_route_parameters_are_refused(create_testbed, tmp_path, parameters, message):
    values = {"route": str(write_topomap(tmp_path / "topomap")), "route_spacing_m": 1, **parameters}
    with pytest.raises(UserError, match=message):
        create_testbed(**vars(read_settings(values, Robot())))


def test_writer_keeps_the_spacing_despite_odometry_noise_and_dropped_frames(tmp_path):
    writer = RouteWriter(tmp_path, 0.5)
    for x_m in [0, 0.01] * 100 + [0.3, 0.6, 1.7, 1.9]:
        writer.add_frame((x_m, 0), lambda x_m=x_m: np.full((4, 4, 3), round(100 * x_m), np.uint8))
    with pytest.raises(UserError, match=r"moved 3\.1 m between two frames"):
        writer.add_frame((5, 0), None)
    assert writer.finish_route() == "Recorded 5 images over 1.9 m"
    paths, spacing_m = list_route_files(tmp_path)
    assert get_levels(np.asarray(Image.open(path)) for path in paths) == [0, 60, 170, 170, 190]
    assert spacing_m == 0.5
    with pytest.raises(UserError, match="already exists"):
        RouteWriter(tmp_path, 0.5)
    paths[-1].unlink()
    with pytest.raises(UserError, match=r"is missing 4\.png"):
        list_route_files(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="robots run Linux")
def test_recorder_program_reports_a_missing_sensor_and_an_empty_recording(bundle, tmp_path):
    parameters = {"/**": {"ros__parameters": {"record": str(tmp_path / "route")}}}
    (tmp_path / "params.yaml").write_text(json.dumps(parameters))
    with tempfile.TemporaryDirectory() as directory:  # tmp_path is too long for a socket's address
        fake_ros = Path(__file__).parents[2] / "support/fake_ros"
        flags = ["--ros-args", "--params-file", tmp_path / "params.yaml"]
        with subprocess.Popen(
            [sys.executable, "-B", bundle / "scripts/recorder", *flags],
            env={**os.environ, "PYTHONPATH": str(fake_ros), "FAKE_ROS_DIRECTORY": directory},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as process:
            lines = [process.stdout.readline() for _ in range(2)]
            process.send_signal(signal.SIGINT)
            output = "".join(lines) + process.stdout.read()
    assert "Waiting: lost link" in output and "No route was recorded" in output
    assert process.returncode == 1 and not any((tmp_path / "route").iterdir())

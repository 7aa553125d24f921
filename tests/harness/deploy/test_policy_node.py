import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import scenes
from agents.core.onnx_agent import OnnxAgent
from agents.core.server import AgentServer, ServerLimits
from harness.deploy.onboard import bus as topics
from harness.deploy.onboard.agent_loader import LoadedAgent, ServerLink
from harness.deploy.onboard.settings import read_settings
from harness.task.episodes import EpisodeSampler
from scenes.common.errors import UserError
from scenes.robot.frames import to_body
from scenes.robot.profiles import Robot


def test_the_exported_policy_drives_the_simulated_diablo_to_a_goal(create_testbed, bundle, house):
    with scenes.open_simulator(house, "embedded") as simulator:
        sampler = EpisodeSampler(simulator.scene, "house-dev-00000")
        episodes = [sampler.sample("ahead", 0, number) for number in range(4)]

        agents, results = {"scout": OnnxAgent(bundle)}, []
        for episode in episodes:
            testbed = create_testbed(
                simulator, [episode], agents=agents, time_limit_s=episode.time_limit_s
            ).start_moving()
            while testbed.watchdog.state == "armed":
                testbed.bus.spin(0.5)
            results.append(
                (testbed.watchdog.state, testbed.watchdog.reason, testbed.session.distance_m < 1)
            )
    assert {state for state, _, _ in results} == {"disarmed"}, results
    assert results.count(("disarmed", "arrived", True)) >= 3, results


def test_observations_match_simulation(create_testbed, room, create_agent, psnr_db):
    agent = create_agent((0.2, 0.03, 0.3), stop_at=6, history=3, history_interval_s=0.5)
    testbed = create_testbed(agents={"scripted": agent})
    start = testbed.robot.pose.copy()
    testbed.start_moving().bus.spin(4)
    assert (testbed.watchdog.state, testbed.watchdog.reason) == ("disarmed", "arrived")
    assert psnr_db(agent.observations[0].views[-1], room.render([start])[0]) > 25
    assert np.array_equal(agent.observations[0].goal_image, testbed.goal)
    assert psnr_db(agent.observations[-1].views[1], agent.observations[-2].views[2]) > 25
    assert psnr_db(agent.observations[-1].views[0], agent.observations[-1].views[2]) < 25
    moved = to_body(start, testbed.robot.pose)
    assert moved[2] > 2 and np.allclose(agent.observations[-1].odometry, moved, atol=0.2)
    assert testbed.get_commands()[:, 2].min() == 0  # a base that lags causes no oscillation


def test_odometry_handles_encoder_and_imu_wraparound(create_testbed):
    testbed = create_testbed()
    testbed.bus.subscribe(topics.ODOMETRY, "nav_msgs/Odometry", lambda _: None)
    del testbed.bus.timers["watchdog"]
    start, testbed.robot.command = testbed.robot.pose.copy(), (0.5, 0.7)
    testbed.bus.spin(4)
    testbed.robot.command = (0, 0)
    testbed.bus.spin(0.5)
    pose = testbed.bus.log[topics.ODOMETRY][-1][1].pose.pose
    odometry = topics.to_planar_pose(pose.position, pose.orientation)
    assert np.allclose(odometry, to_body(start, testbed.robot.pose), atol=0.02)


def test_node_publishes_path_and_stops_at_time_limit(create_testbed):
    testbed = create_testbed(target="ros2", time_limit_s=2.0).start_moving()
    path = testbed.bus.log[topics.PATH][-1][1].poses
    assert np.allclose(np.diff([p.pose.position.x for p in path]), [0.25] * 4)
    assert testbed.bus.log[topics.VALUE][-1][1].data == 0.5
    testbed.bus.spin(2)
    assert testbed.bus.log[topics.LABEL][-1][1].text == "disarmed: time limit"
    assert testbed.robot.pose[2] == pytest.approx(5.1, abs=0.15)


def test_robot_stops_during_slow_inference(create_testbed):
    testbed = create_testbed(target="ros2").start_moving()
    testbed.executor.delay_s = 3
    testbed.bus.spin(2)
    assert testbed.watchdog.state == "armed" and testbed.robot.command == (0, 0)
    testbed.bus.spin(1.6)
    assert testbed.robot.command[0] > 0


@pytest.mark.parametrize("step", [(math.nan, 0, 0), (0.1, 0), "not a number"])
def test_an_agent_that_fails_is_a_fault(create_testbed, step):
    testbed = create_testbed(target="ros2").start_moving()
    testbed.agent.step = step
    testbed.bus.spin(0.7)
    assert testbed.robot.command == (0, 0) and "agent error" in testbed.watchdog.reason


def test_the_goal_is_a_file_or_the_current_view(create_testbed, tmp_path):
    photo = np.zeros((300, 800, 3), np.uint8)
    photo[:, 190:610] = 200
    Image.fromarray(photo).save(tmp_path / "goal.png")
    testbed = create_testbed(target="ros2", goal=str(tmp_path / "goal.png")).arm()
    testbed.bus.spin(0.5)
    assert testbed.agent.observations[0].goal_image.min() == 200
    testbed.bus.publish_message(topics.GOAL_HERE)
    testbed.bus.spin(0.1)
    assert "goal changed" in testbed.watchdog.reason
    testbed.bus.spin(1.5)
    testbed.arm().bus.spin(0.3)
    assert testbed.agent.observations[0].goal_image.max() > 200


@pytest.mark.parametrize(
    ("topic", "fields"),
    [
        (topics.GOAL_COMPRESSED, {"format": "jpeg", "data": b"junk"}),
        (topics.MISSION, {"data": json.dumps({"id": "1", "goal": "", "agent": "nobody"})}),
        (topics.MISSION, {"data": json.dumps({"id": "1", "goal": "", "seed": []})}),
    ],
)
def test_rejected_goal_clears_previous_goal(create_testbed, topic, fields):
    testbed = create_testbed(target="ros2").set_goal()
    testbed.bus.publish_message(topic, **fields)
    testbed.arm().bus.spin(0.5)
    assert "no goal" in testbed.get_status()["reason"] and "refused" in testbed.get_status()["note"]
    assert not testbed.get_commands()[:, 1:].any()


def test_server_link_sends_the_key_that_is_scoped_to_its_server(create_agent, monkeypatch):
    server = AgentServer(create_agent(), "127.0.0.1", 0, "scoped", ServerLimits(), {})
    monkeypatch.setenv("NAVWAM_API_KEY", "unrelated")
    monkeypatch.setenv("NAVWAM_API_KEYS", f"{server.url}=scoped")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(server.serve_forever)
        try:
            link = ServerLink(create_agent(), server.url, 30)
            while not (link.connected or link.lost):
                threading.Event().wait(0.01)
            link.close()
        finally:
            server.shutdown()
    assert link.connected


def test_server_disconnection_is_detected_between_queries(create_agent):
    server = AgentServer(create_agent(), "127.0.0.1", 0, None, ServerLimits(idle_timeout_s=1), {})
    with ThreadPoolExecutor(1) as pool:
        pool.submit(server.serve_forever)
        try:
            link = ServerLink(create_agent(), server.url, 30)
            for _ in range(3000):  # the server hangs up once the link has been idle
                if link.lost or threading.Event().wait(0.02):
                    break
        finally:
            server.shutdown()
    assert link.connected and link.lost


@pytest.mark.parametrize(
    ("model", "coefficients", "topic", "expected_state"),
    [
        ("plumb_bob", [-0.056, 0.066, 0, 0, -0.021], "/image_raw", "armed"),  # a D455's magnitude
        ("plumb_bob", [-0.3, 0.08, 0, 0, 0], "/image_raw", "armed"),
        ("equidistant", [0, 0, 0, 0], "/direct/image_raw", "armed"),
        ("double_sphere", [0.1, 0.5], "/direct/image_raw", "fault"),
        ("double_sphere", [0.1, 0.5], "/image_rect_color", "armed"),
    ],
)
def test_lens_is_accepted_if_its_model_is_supported_or_images_are_rectified(
    create_testbed, model, coefficients, topic, expected_state
):
    testbed = create_testbed(target="ros2", image_topic=topic)
    testbed.robot.muted.add(testbed.settings.camera_info_topic)
    pinhole = np.array([[192.0, 0, 191.5, 0], [0, 192, 119.5, 0], [0, 0, 1, 0]])
    # With a rectified topic, k is too narrow to be accepted and only p describes the images.
    k = pinhole[:, :3].ravel() * (2 if "_rect" in topic else 1)
    lens = {"distortion_model": model, "d": coefficients, "k": k, "p": pinhole.ravel()}
    testbed.bus.publish_message(testbed.settings.camera_info_topic, width=384, height=240, **lens)
    testbed.set_goal().arm().bus.spin(0.3)
    assert testbed.watchdog.state == expected_state
    assert ("distortion model" in testbed.watchdog.reason) == (expected_state == "fault")


def test_require_operator_from_an_old_parameter_file_loads_and_keeps_the_heartbeat():
    assert read_settings({"require_operator": False}, Robot()).allow_unattended is False


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"max_speed": 0.1}, "Did you mean max_speed_m_s"),
        ({"max_speed_m_s": "0,1"}, "plain number"),
        ({"max_speed_m_s": True}, "plain number"),
        ({"max_speed_m_s": math.nan}, "0.01 to 2"),
        ({"command_timeout_s": 300}, "0.1 to 2"),
        ({"require_operator": "yes"}, "true or false"),
        ({"require_operator": True, "allow_unattended": True}, "Remove one"),
        ({"depth_topic": "/depth"}, "depth_info_topic"),
    ],
)
def test_bad_parameters_are_refused(overrides, message):
    with pytest.raises(UserError, match=message):
        read_settings(overrides, Robot())


def test_lost_server_is_a_fault_and_aborts_the_query(create_testbed, monkeypatch):
    monkeypatch.setattr(
        ServerLink, "_ping_server", lambda link, *_: setattr(link, "connected", True)
    )
    testbed, closed = create_testbed(target="ros2"), []
    testbed.agent.close = lambda: closed.append(True)
    testbed.policy_node._agents["scripted"] = LoadedAgent(testbed.agent, "ws://127.0.0.1:1")
    testbed.set_goal().arm().bus.spin(0.2)
    while not testbed.policy_node._link.connected:
        threading.Event().wait(0.01)
    testbed.bus.spin(0.5)
    assert testbed.robot.command[0] > 0
    testbed.policy_node._link.lost = True
    testbed.bus.spin(0.1)
    assert testbed.robot.command == (0, 0) and "lost link" in testbed.watchdog.reason and closed

import itertools
import json
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch

import scenes
from agents.core.protocol import AgentSpec, Decision
from agents.registry import AgentConfig
from harness.deploy.bundle import write_bundle
from harness.deploy.onboard import bases, policy_node, watchdog
from harness.deploy.onboard import bus as topics
from harness.deploy.onboard.agent_loader import LoadedAgent
from harness.deploy.onboard.settings import NodeSettings
from harness.deploy.simulated_bus import SimulatedBus, SimulatedExecutor
from harness.deploy.simulation_session import SimulationSession
from harness.task.episodes import Episode
from policies.navwam.checkpoint import load_checkpoint, save_checkpoint
from policies.navwam.config import MODELS
from policies.registry import make_network
from policies.weights import find_checkpoint
from scenes.robot.profiles import Robot


class RecordingBus(SimulatedBus):
    """Also logs messages, checks their types and drops those of `dropped_topics`."""

    def __init__(self):
        super().__init__()
        self.dropped_topics, self.log, self.type_names = set(), defaultdict(list), {}

    def create_publisher(self, topic, type_name):
        assert self.type_names.setdefault(topic, type_name) == type_name
        return super().create_publisher(topic, type_name)

    def subscribe(self, topic, type_name, callback, best_effort=False):
        assert self.type_names.setdefault(topic, type_name) == type_name
        super().subscribe(topic, type_name, callback, best_effort)

    def publish_message(self, topic, **fields):
        self.create_publisher(topic, self.type_names[topic])(fields)

    def deliver_message(self, topic, message):
        if topic not in self.dropped_topics:
            if not hasattr(message, "height"):
                self.log[topic].append((self.get_time_s(), message))
            super().deliver_message(topic, message)


class ScriptedAgent:
    def __init__(self, step=(0.25, 0, 0), stop_at=None, **spec):
        self.spec = AgentSpec("scripted", str(step), **spec)
        self.step, self.stop_at, self.observations = step, stop_at, []

    def reset(self, slot, seed):
        self.observations = []

    def act(self, batch):
        self.observations.append(batch[0])
        return {0: Decision(np.array([self.step] * 4, float), batch[0].step == self.stop_at, 0.5)}


class RobotTestbed:
    """A simulated robot, the watchdog, the policy node and an operator heartbeat on one bus."""

    def __init__(self, simulator, episodes, latch_path, target="diablo", agents=None, **parameters):
        self.bus = bus = RecordingBus()
        self.settings, self.target = replace(NodeSettings(), **parameters), target
        self.agent, self.executor = ScriptedAgent(), SimulatedExecutor(bus)
        loaded_agents = {
            name: LoadedAgent(agent) for name, agent in (agents or {"scripted": self.agent}).items()
        }
        self.session = SimulationSession(bus, simulator, target, self.settings, episodes)
        self.robot, self.goal = self.session.robot, episodes[0].render_goal_image(simulator)
        self.watchdog_arguments = bus, target, self.settings, simulator.robot, latch_path
        self.policy_node = policy_node.PolicyNode(
            bus, target, self.settings, simulator.robot, loaded_agents, self.executor
        )
        bus.timers["robot"] = self.robot.tick, 0.02
        bus.timers["policy"] = self.policy_node.tick, policy_node.PERIOD_S
        bus.timers["heartbeat"] = lambda: bus.publish_message(topics.HEARTBEAT), 0.05
        self.start_watchdog()

    def start_watchdog(self):
        self.watchdog = self.bus.start_node(
            "watchdog", lambda: watchdog.Watchdog(*self.watchdog_arguments), watchdog.PERIOD_S
        )
        self.bus.spin(watchdog.ARM_QUIET_S + 0.1)

    def arm(self):
        self.bus.publish_message(topics.ARM, data=True)
        self.bus.spin(0.1)
        while self.watchdog.state == watchdog.STANDING_UP:
            self.bus.spin(0.1)
        return self

    def set_goal(self):
        shape = dict(zip(("height", "width"), self.goal.shape), step=self.goal[0].nbytes)
        self.bus.publish_message(topics.GOAL, **shape, encoding="rgb8", data=self.goal.tobytes())
        return self

    def start_moving(self):
        self.set_goal().arm().bus.spin(0.8)
        assert any(self.robot.command)
        return self

    def get_commands(self):
        """Return rows of time, m/s and rad/s."""
        if self.target == "diablo":
            log = self.bus.log[bases.MOTION[0]]
            return np.array([(t, m.value.forward, m.value.left) for t, m in log if not m.mode_mark])
        twists = [(t, getattr(m, "twist", m)) for t, m in self.bus.log["/cmd_vel"]]
        return np.array([(t, m.linear.x, m.angular.z) for t, m in twists])

    def get_status(self):
        return json.loads(self.bus.log[topics.STATUS][-1][1].data)


@pytest.fixture(scope="session")
def room(box_room):
    with scenes.open_simulator(box_room(), "embedded", Robot(image_px=64)) as simulator:
        yield simulator


@pytest.fixture
def create_testbed(room, tmp_path):
    """The robot faces a wall 6 m away, and its goal is halfway there."""
    episode = Episode("room/0", "room", "ahead", (4.0, 0.0, 6.0, 0.0), (4.0, 0.0, 3.0, 0.0), 10)
    paths = (tmp_path / f"latch-{index}" for index in itertools.count())
    return lambda simulator=room, episodes=(episode,), **kw: RobotTestbed(
        simulator, episodes, next(paths), **kw
    )


@pytest.fixture
def create_agent():
    return ScriptedAgent


@pytest.fixture
def bus():
    return RecordingBus()


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    directory = tmp_path_factory.mktemp("export") / "bundle"
    write_bundle(AgentConfig("scout", Robot()), "diablo", directory)
    return directory


@pytest.fixture(scope="session")
def mini_bundle(tmp_path_factory):
    """The bundle of model.safetensors beside it: navwam-mini, random except for its encoder."""
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    scout, training = load_checkpoint(find_checkpoint("navwam-nano-scout"))
    config = replace(MODELS["navwam-mini"], camera=scout.config.camera)
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        network = make_network(config)
        for layer in network.unembed_vectors:  # zero would hide the denoiser's inputs
            layer.weight.normal_(std=0.03)
        network.actor.attention.unembed_pairs.weight *= 10  # amplifies the memory's effect
    network.senses = scout.senses
    directory = tmp_path_factory.mktemp("export")
    save_checkpoint(directory / "model.safetensors", config, network.state_dict(), training)
    robot = Robot(camera_height_m=0.5)  # not the training camera's
    write_bundle(AgentConfig("navwam", robot, str(directory)), "diablo", directory / "bundle")
    return directory / "bundle"

"""Upstream model adapters, tested against small fakes with upstream's interfaces."""

import math
import os
import sys
import textwrap
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import yaml

import scenes
from agents import upstream
from agents.core.protocol import AgentError, AgentSpec, Decision, GoalQuery
from agents.registry import AgentConfig
from agents.workers.checkpoint_reader import load_weights, read_tensors
from agents.workers.omnivla import OmniVlaEdge
from agents.workers.visualnav import Nomad, VisualNav
from agents.workers.waypoints import to_increments
from harness.rollout.loop import run_episodes
from harness.task.episodes import Episode
from harness.task.protocols import PROTOCOLS
from scenes.common.errors import UserError
from scenes.robot.controller import Controller
from scenes.robot.frames import compose_poses, integrate_arc, to_body
from scenes.robot.profiles import PROFILES, Robot

LAYER = """
import os, torch
print("upstream prints as it imports")
class Layer(torch.nn.Linear):
    def __init__(self, *_, **__):
        super().__init__(1, 1)
    def compute_path(self, *inputs):
        self.inputs = inputs
        if inputs[0].min() > 2:  # a white view
            os.write(2, b"CUDA error: out of memory\\n")
            os._exit(9)
        steps = torch.arange(1.0, 6)[:, None] * torch.tensor([1, 0.5, 0, 0])
        return (steps + torch.tensor([0, 0, 0.8, 0.6])).expand(len(inputs[0]), -1, -1)
"""
SOURCES = {
    "train/vint_train/models/gnm/gnm.py": """
        class GNM(Layer):
            def forward(self, views, goals):
                return 3 + goals.mean((1, 2, 3))[:, None], self.compute_path(views, goals)""",
    "train/vint_train/models/nomad/nomad_vint.py": "NoMaD_ViNT = replace_bn_with_gn = Layer",
    "diffusion_policy/diffusion_policy/model/diffusion/conditional_unet1d.py": """
        ConditionalUnet1D = Layer""",
    "train/vint_train/models/nomad/nomad.py": """
        DenseNetwork = Layer
        class NoMaD(Layer):
            def forward(self, name, **given):
                if name == "vision_encoder":
                    self.mask = given["input_goal_mask"]
                if name != "noise_pred_net":
                    return torch.full((len(self.mask), 1), 9.0)
                kept = self.kept[given["timestep"], None, None]
                return (given["sample"] - kept.sqrt() * self.target) / (1 - kept).sqrt()
            target = torch.tensor([-1 / 3, 0.25])
            kept = torch.cos((torch.arange(1, 11) / 10 + 0.008) / 1.008 * torch.pi / 2) ** 2
            kept = (kept / 0.99984).clamp(min=2.4e-5)""",
    "inference/model_omnivla_edge.py": """
        class OmniVLA_edge(Layer):
            def forward(self, views, *others):
                return self.compute_path(views.to(views.get_device()), *others), None, None""",
}
CONFIG = {
    "model_type": "gnm",
    "context_size": 5,
    "len_traj_pred": 5,
    "image_size": [85, 64],
    "num_diffusion_iters": 10,
    "action_stats": {"min": [-2.5, -4], "max": [5, 4]},
    **dict.fromkeys(("learn_angle", "obs_encoding_size", "goal_encoding_size", "encoding_size")),
    **dict.fromkeys(("mha_num_attention_heads", "mha_num_attention_layers", "mha_ff_dim_factor")),
    **dict.fromkeys(("down_dims", "cond_predict_scale")),
}


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    configs = ("config/gnm", "config/defaults", "vint_train/data/data_config")
    files = {f"train/{name}.yaml": yaml.safe_dump(CONFIG) for name in configs}
    files.update({name: LAYER + textwrap.dedent(text) for name, text in SOURCES.items()})
    for name, text in {**files, "deployment/model_weights/gnm.pth": ""}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    torch.save(torch.nn.Linear(1, 1).state_dict(), tmp_path / "deployment/model_weights/gnm.pth")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    for name in [n for n in sys.modules if n.startswith(("vint_", "diffusion_po", "model_omni"))]:
        del sys.modules[name]


def build_model(model_class, checkout, robot=PROFILES["diablo"], **settings):
    weights, (half_width, half_height) = (
        checkout / "deployment/model_weights/gnm.pth",
        robot.half_view,
    )
    common = {"spacing_m": 0.1, "view_aspect": half_width / half_height, "device": "cpu"}
    model = model_class(str(checkout), str(weights), **settings, **common)
    model.reset(0, 0)
    return model


def compute_end_pose(waypoints):
    pose = (0, 0, 0)
    for increment in waypoints:
        pose = compose_poses(pose, increment)
    return pose


def test_worker_starts_from_checkpoint_path_and_restarts_after_exit(checkout, make_observation):
    slow_robot = replace(Robot(), max_speed_m_s=0.1)  # limits must not change what a unit is
    agent = AgentConfig("gnm", slow_robot, "deployment/model_weights/gnm.pth").create_agent()
    spec = agent.spec
    assert (spec.history, spec.history_interval_s, spec.waypoint_spacing_m) == (6, 0.25, 0.12)
    assert spec.get_standing("houses") == "zero-shot" and spec.get_standing("recon") == "in-domain"
    assert spec.checkpoint_hash and "85x64" in spec.preprocessing and spec.sampler
    observation = make_observation(history=6)
    agent.reset(3, 0)
    with pytest.raises(AgentError, match="exit code 9, after printing: CUDA error"):
        agent.act({3: replace(observation, views=np.full_like(observation.views, 255))})
    with pytest.raises(AgentError, match="lost this episode"):
        agent.act({3: observation})
    for slot in (3, 1):
        agent.reset(slot, 0)
    decisions = agent.act(
        {3: observation, 1: replace(observation, goal_image=0 * observation.goal_image)}
    )
    assert compute_end_pose(decisions[3].waypoints) == pytest.approx(
        (0.6, 0.3, math.atan2(0.6, 0.8))
    )
    assert (decisions[3].stop, decisions[1].stop) == (False, True)
    worker_pid = agent._worker.pid
    del agent
    assert not psutil.pid_exists(worker_pid)


@pytest.mark.parametrize("name", upstream.UPSTREAM_MODELS)
def test_missing_weights_error_lists_setup_steps(name, checkout):
    (checkout / "deployment/model_weights/gnm.pth").unlink()
    for options in ({}, {"checkout": "."}, {"checkout": "absent"}, {"checkpoint": "absent"}):
        with pytest.raises(UserError, match=r"git clone https://github.com/(.|\n)*--checkout"):
            AgentConfig(name, Robot(), **options).create_agent()


def test_omnivla_head_files_use_latest_step(tmp_path):
    for name in ("action_head--90000", "action_head--120000", "proprio_projector--120000"):
        with pytest.raises(UserError, match="holds no"):
            upstream._find_head_files(tmp_path)
        (tmp_path / f"{name}_checkpoint.pt").touch()
    assert [Path(file).name[-20:-14] for file in upstream._find_head_files(tmp_path)] == [
        "120000"
    ] * 2


def test_views_are_oldest_first_normalised_and_cropped_to_four_by_three(checkout, make_observation):
    observation = make_observation(history=6)
    observation.views[:] = np.arange(6)[:, None, None, None] * 40 + np.array([0, 1, 2])
    observation.goal_image[:] = 255
    observation.goal_image[:4] = 0  # the top eighth
    for robot, top_is_kept in ((PROFILES["diablo"], True), (PROFILES["habitat"], False)):
        model = build_model(VisualNav, checkout, robot, config=CONFIG)
        model.act({0: observation})
        views, goal = model._network.inputs
        assert views.shape == (1, 18, 64, 85) and goal.shape == (1, 3, 64, 85)
        expected = (observation.views[:, 0, 0] / 255 - (0.485, 0.456, 0.406)) / (
            0.229,
            0.224,
            0.225,
        )
        assert views[0, :, 0, 0].numpy() == pytest.approx(expected.ravel(), abs=1e-5)
        assert (goal[0, 0, 0, 0] < 0) == top_is_kept


def test_omnivla_edge_receives_image_modality(checkout, make_observation):
    model = build_model(OmniVlaEdge, checkout)
    waypoints = model.act({0: make_observation(history=6)})[0].waypoints
    views, _, maps, goal, modality, _, large_view = model._network.inputs
    assert modality.tolist() == [6] and torch.equal(maps[:, 6:], views[:, 15:])
    assert (goal.shape, large_view.shape) == ((1, 3, 96, 96), (1, 3, 224, 224))
    assert compute_end_pose(waypoints)[:2] == pytest.approx((0.5, 0.25))


def test_nomad_sampler_converges_to_denoiser_target_with_goal_unmasked(checkout, make_observation):
    model = build_model(Nomad, checkout, config=CONFIG)
    waypoints = model.act({0: make_observation(history=6)})[0].waypoints
    assert model._network.mask.tolist() == [0]
    assert compute_end_pose(waypoints)[:2] == pytest.approx(
        (0, 0.5), abs=1e-3
    )  # -1/3 is no forward motion


@pytest.mark.parametrize(
    ("model_class", "selection", "expected_frames"),
    [(VisualNav, "vint", [1.014, 5.439]), (Nomad, "nomad", [9, 9])],
)
def test_distances_are_estimated_in_metres_in_candidate_order(
    checkout, make_observation, model_class, selection, expected_frames
):
    model, observation = build_model(model_class, checkout, config=CONFIG), make_observation(0, 6)
    candidates = {7: np.zeros((8, 8, 3), np.uint8), 3: np.full((8, 8, 3), 255, np.uint8)}
    estimates = model.estimate_goals({0: GoalQuery(observation, candidates)})[0]
    assert estimates.distances_m == pytest.approx(0.1 * np.array(expected_frames), abs=1e-3)
    assert model.spec.can_estimate_goals and model.spec.subgoal_selection == selection


def test_pickled_module_loads_without_classes_or_side_effects(tmp_path, monkeypatch):
    class SideEffect:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "side_effect"),)

    (tmp_path / "gone.py").write_text("import torch\nclass Net(torch.nn.Sequential): pass")
    with monkeypatch.context() as patch:
        patch.syspath_prepend(tmp_path)
        model = __import__("gone").Net(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
        model.register_buffer("scratch", torch.ones(1), persistent=False)
        stored = {
            "model": torch.nn.DataParallel(model),
            "loss": np.float64(1),
            "extra": SideEffect(),
        }
        torch.save({**stored, "optimizer": torch.optim.SGD(model.parameters())}, tmp_path / "a.pth")
        del sys.modules["gone"]
    tensors = read_tensors(tmp_path / "a.pth")
    assert list(tensors) == list(model.state_dict()) and not (tmp_path / "side_effect").exists()
    assert torch.equal(tensors["0.weight"], model[0].weight)
    with pytest.raises(UserError, match="does not fit Sequential: 5 tensors"):
        load_weights(torch.nn.Sequential(torch.nn.Linear(2, 3)), tmp_path / "a.pth")
    (tmp_path / "a.pth").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(UserError, match="git lfs pull"):
        read_tensors(tmp_path / "a.pth")


@pytest.mark.parametrize(
    ("path", "command"),
    [
        ([[1, 0, 1, 0], [2, 0, 1, 0]], (0.5, 0)),
        ([[0, 0, 0, 1]], (0, math.radians(60))),
        ([[0, 0, 0, -1]], (0, -math.radians(60))),
        ([[-1, 0], [-2, 0]], (-0.5, 0)),
        ([[0, 0], [0.01, -0.01]], (0.01, -0.1)),
        ([[10 * math.sin(0.5), 10 - 10 * math.cos(0.5), math.cos(0.5), math.sin(0.5)]], (0.5, 0.5)),
    ],
)
def test_reference_paths_produce_expected_velocities(path, command):
    controller = Controller(to_increments(np.array(path), 0.1), Robot())
    assert controller.compute_velocity((0, 0, 0), 0) == pytest.approx(command, abs=1e-3)


class IdealArcAgent:
    """An ideal model in upstream's format: the arc that leads to the goal, in waypoint units."""

    spec = AgentSpec("aiming", "", history=0, privileged=True)

    def __init__(self, waypoints, columns, sign):
        self.waypoints, self.columns, self.sign = waypoints, columns, sign

    def reset(self, slot, seed):
        pass

    def act(self, batch):
        return {
            slot: self.compute_decision(observation.truth) for slot, observation in batch.items()
        }

    def compute_decision(self, truth):
        x, y, _ = to_body(truth.pose, truth.goal)
        curvature = self.sign * 2 * y / (x**2 + y**2)
        poses = np.array(
            [integrate_arc(0.1 * k, 0.1 * k * curvature) for k in range(1, self.waypoints + 1)]
        )
        path = np.column_stack([poses[:, :2] / 0.1, np.cos(poses[:, 2]), np.sin(poses[:, 2])])
        return Decision(to_increments(path[:, : self.columns], 0.1))


@pytest.mark.parametrize("columns", [2, 4])
def test_arcs_to_either_side_succeed_and_mirrored_arcs_fail(box_room, columns):
    episodes = []
    for yaw in (0, 1, 2.5, -2):
        for side in (1, -1):
            goal = (
                6 - 3.5 * math.sin(yaw + 0.7 * side),
                0,
                6 - 3.5 * math.cos(yaw + 0.7 * side),
                0,
            )
            episodes.append(Episode(f"{yaw}{side}", "room", "turn", (6, 0, 6, yaw), goal, 20))
    with scenes.open_simulator(box_room(12, 12), "embedded") as room:

        def run_agent(waypoints, sign):
            agent = IdealArcAgent(waypoints, columns, sign)
            return run_episodes(room, agent, episodes, PROTOCOLS["paper"], 0)

        for waypoints in range(1, 9):
            for rollout, side in zip(run_agent(waypoints, 1), [1, -1] * 4):
                assert rollout.state.outcome == "success"
                assert (side * rollout.decisions[0].waypoints[0, 1:] > 0).all()
        assert all(rollout.state.outcome != "success" for rollout in run_agent(5, -1))

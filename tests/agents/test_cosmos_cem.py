import functools

import numpy as np
import pytest
import torch

import scenes
from agents import Observation
from agents.core.protocol import AgentError
from agents.registry import AgentConfig
from harness.rollout.loop import run_episodes
from harness.task.episodes import Episode
from harness.task.protocols import make_protocol
from policies.navwam.checkpoint import save_checkpoint
from policies.navwam.config import MODELS
from policies.navwam.world_model import NavwamWorldModel
from policies.registry import make_network
from scenes.common.errors import UserError
from scenes.robot.frames import compose_poses, to_world
from scenes.robot.profiles import Robot

ROBOT = Robot(image_px=32)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    torch.manual_seed(0)
    config, path = MODELS["world-nano"], tmp_path_factory.mktemp("world") / "model.safetensors"
    weights = make_network(config).state_dict()
    # Output layers start at zero, which would give every plan the same prediction.
    weights = {
        k: v if v.any() else 0.02 * torch.randn(v.shape).to(v.dtype) for k, v in weights.items()
    }
    save_checkpoint(path, config, weights, {"scenes": ["training-scene"], "stages": []})
    return str(path)


def create_planner(checkpoint, **options):
    defaults = {"cem_candidates": 6, "cem_repeats": 1, "cem_horizon": 6}
    return AgentConfig("cosmos_cem", ROBOT, checkpoint, **{**defaults, **options}).create_agent()


def test_defaults_are_published_settings_and_require_world_model(checkpoint):
    spec = AgentConfig("cosmos_cem", ROBOT, checkpoint).create_agent().spec
    assert "120 candidates, 5 elites, 1 iteration(s), 3 repeat(s), 8 steps" in spec.sampler
    assert (
        spec.training_scenes == {"training-scene"}
        and spec.fingerprint != create_planner(checkpoint).spec.fingerprint
    )
    for weights, message in ((None, "--model world-nano"), ("navwam-nano", "sees the goal")):
        with pytest.raises(UserError, match=message):
            create_planner(weights)


def test_plan_depends_on_seed_and_goal_but_not_on_batch(checkpoint):
    agent, rng = create_planner(checkpoint, cem_elites=1), np.random.default_rng(0)
    views = rng.integers(256, size=(2, 32, 32, 3), dtype=np.uint8)
    dark, light = (
        Observation(views, np.full_like(views[0], level), np.zeros(3), 0, True)
        for level in (0, 255)
    )
    for slot, seed in enumerate([1, 1, 2]):
        agent.reset(slot, seed)
    plans, unbatched = agent.act({0: dark, 1: light, 2: dark}), agent.act({1: dark})[1]
    assert np.array_equal(
        plans[0].waypoints, unbatched.waypoints
    ) and unbatched.waypoints.shape == (6, 3)
    assert not any(np.allclose(unbatched.waypoints, plans[slot].waypoints) for slot in (1, 2))
    assert (
        unbatched.predicted_views.shape == (1, 32, 32, 3)
        and unbatched.predicted_views.dtype == np.uint8
    )


def test_planner_reaches_goal_with_simulator_as_world_model(checkpoint, box_room, monkeypatch):
    """The robot starts facing the red wall, and the goal is by the green one on its left."""
    episode = Episode("turn", "room", "turn", (3.5, 0, 1.8, 0), (1.2, 0, 1.5, 1.1), 15)
    agent = create_planner(checkpoint, cem_candidates=40, cem_elites=2, cem_horizon=8)
    with scenes.open_simulator(box_room(5, 5), "embedded", ROBOT) as simulator:
        render, poses = simulator.render, []

        def render_plan_ends(self, views, plans, seed):
            ends = [functools.reduce(compose_poses, plan, (0, 0, 0)) for plan in plans]
            return render([to_world(poses[-1], end) for end in ends])

        monkeypatch.setattr(
            simulator, "render", lambda batch, *_: (poses.extend(batch), render(batch))[1]
        )
        monkeypatch.setattr(NavwamWorldModel, "predict_views", render_plan_ends)
        (rollout,) = run_episodes(simulator, agent, [episode], make_protocol("paper", 1, False), 0)
    assert rollout.state.outcome == "success"


def test_nan_predictions_raise_agent_error(checkpoint):
    agent, views = create_planner(checkpoint), np.zeros((2, 32, 32, 3), np.uint8)
    for weight in agent._model.network.parameters():
        weight.data.fill_(torch.nan)
    agent.reset(0, 0)
    with pytest.raises(AgentError, match="all 6 CEM candidates"):
        agent.act({0: Observation(views, views[0], np.zeros(3), 0)})

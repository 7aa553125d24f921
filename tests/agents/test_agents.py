import math
from dataclasses import replace

import numpy as np
import pytest

import scenes
from agents.expert import ExpertAgent
from agents.options import NavwamOptions
from agents.oracle import Oracle
from agents.registry import AgentConfig
from agents.scout import ScoutAgent
from harness.rollout.loop import run_episodes
from harness.task.episodes import TIERS, Episode, EpisodeSampler
from harness.task.protocols import PROTOCOLS
from policies.weights import DEFAULTS
from scenes.common.errors import UserError
from scenes.robot.profiles import Robot

PAPER = PROTOCOLS["paper"]
SCOUT = NavwamOptions("navwam-nano-scout")


@pytest.fixture(scope="module")
def simulator(house):
    return scenes.open_simulator(house, "embedded")


def sample_episodes(simulator, tiers, count):
    sampler = EpisodeSampler(simulator.scene, "house")
    return [sampler.sample(tier, 0, index) for tier in tiers for index in range(count)]


def compute_success_rate(rollouts):
    return np.mean([rollout.state.outcome == "success" for rollout in rollouts])


@pytest.mark.parametrize("protocol", PROTOCOLS.values())
def test_oracle_succeeds_in_every_tier_without_contact(simulator, protocol):
    rollouts = run_episodes(
        simulator, Oracle(simulator.robot), sample_episodes(simulator, TIERS, 10), protocol, 0
    )
    assert compute_success_rate(rollouts) == 1 and not any(
        rollout.state.contacts for rollout in rollouts
    )


@pytest.mark.parametrize("gap_m", [0.62, 0.7, 0.9])
def test_oracle_passes_through_narrow_gap(box_room, backend, gap_m):
    wall = [((3.9, 4.1), (0, 2.5), span) for span in ((0, 4), (4 + gap_m, 8))]
    episode = Episode("e", "room", "far", (2, 0, 1, 0), (6, 0, 1, 0), 60)
    with scenes.open_simulator(box_room(blocks=wall), backend) as room:
        assert (
            compute_success_rate(run_episodes(room, Oracle(room.robot), [episode], PAPER, 0)) == 1
        )


def test_oracle_climbs_stairs_with_poses_on_navmesh(golden_scene, backend):
    with scenes.open_simulator(golden_scene("SplitLevel1"), backend, "habitat") as house:
        rollouts = run_episodes(
            house, Oracle(house.robot), sample_episodes(house, ["far"], 20), PAPER, 0
        )
        poses = [np.array(rollout.state.poses) for rollout in rollouts]
        assert (
            compute_success_rate(rollouts) >= 0.95 and max(np.ptp(path[:, 1]) for path in poses) > 1
        )
        for pose in np.concatenate(poses):
            assert house.scene.navmesh.snap_point(pose) == pytest.approx(pose[:3], abs=0.01)


@pytest.mark.parametrize(
    ("bearing_deg", "oracle", "expert"), [(60, 1, 1), (-60, -1, -1), (-130, -1, 1)]
)
def test_expert_turns_left_when_route_is_far_right(box_room, bearing_deg, oracle, expert):
    episode = Episode("e", "room", "turn", (4, 0, 6, -math.radians(bearing_deg)), (4, 0, 2, 0), 30)
    with scenes.open_simulator(box_room(), "embedded") as room:
        for agent, expected_sign in (
            (Oracle(room.robot), oracle),
            (ExpertAgent(room.robot, 4, 0), expert),
        ):
            (rollout,) = run_episodes(room, agent, [episode], PAPER, 0)
            assert np.sign(rollout.decisions[0].waypoints[0, 2]) == expected_sign


@pytest.mark.parametrize("name", ["navwam", "scout", "oracle", "random", "forward", "still"])
def test_initial_poses_do_not_depend_on_batch(simulator, name):
    agent, episodes = (
        AgentConfig(name, Robot()).create_agent(),
        sample_episodes(simulator, ["turn"], 3),
    )
    episodes = [replace(episode, time_limit_s=2) for episode in episodes]
    batched = run_episodes(simulator, agent, episodes, PAPER, 0, measure_latency=True)[-1]
    (unbatched,) = run_episodes(simulator, agent, episodes[-1:], PAPER, 0)
    assert np.allclose(batched.state.poses, unbatched.state.poses, atol=0.02)


def test_scout_is_batched_and_receives_no_ground_truth(simulator):
    class RecordingAgent(ScoutAgent):
        def act(self, batch):
            batches.append(batch)
            return super().act(batch)

    batches = []
    run_episodes(
        simulator,
        RecordingAgent(SCOUT, Robot()),
        sample_episodes(simulator, ["ahead"], 5),
        PAPER,
        0,
    )
    assert len(batches[0]) == 5 and not batches[0][0].odometry.any()
    assert all(observation.truth is None for batch in batches for observation in batch.values())


def test_scout_success_rate_drops_with_wrong_goal_image(simulator):
    class WrongGoalAgent(ScoutAgent):
        def act(self, batch):
            return super().act({k: replace(o, goal_image=goals[k - 1]) for k, o in batch.items()})

    episodes = sample_episodes(simulator, ["turn"], 12)
    goals = simulator.render([episode.goal for episode in episodes])
    correct_rate, wrong_rate = (
        compute_success_rate(run_episodes(simulator, agent, episodes, PAPER, 0))
        for agent in (ScoutAgent(SCOUT, Robot()), WrongGoalAgent(SCOUT, Robot()))
    )
    assert correct_rate > wrong_rate + 0.25


@pytest.mark.parametrize(
    ("name", "checkpoint", "is_scout"),
    [("scout", None, True), ("navwam", "navwam-nano", False)],
)
def test_checkpoint_selects_agent_class_and_scout_predicts_no_views(
    make_observation, name, checkpoint, is_scout
):
    agent = AgentConfig(name, Robot(), checkpoint).create_agent()
    agent.reset(0, 0)
    decision = agent.act({0: replace(make_observation(), wants_views=True)})[0]
    assert isinstance(agent, ScoutAgent) == agent.spec.needs_odometry == is_scout
    assert (decision.predicted_views is None) == is_scout


@pytest.mark.parametrize(
    ("name", "checkpoint", "message"),
    [
        ("navwam", "navwam-nano-scout", "modular baseline.*Use --agent scout"),
        ("NavWAM@mine", "navwam-nano-scout", "Use --agent scout"),
        ("direct", "navwam-nano-scout", "Use --agent scout"),
        ("scout", "navwam-nano", "Use --agent navwam"),
    ],
)
def test_checkpoint_of_another_method_is_rejected(name, checkpoint, message):
    with pytest.raises(UserError, match=message):
        AgentConfig(name, Robot(), checkpoint).create_agent()


@pytest.mark.parametrize("name", DEFAULTS)
def test_default_checkpoint_loads_and_reports_its_model_name(name):
    assert AgentConfig(name, Robot()).create_agent().spec.name.split()[0] == DEFAULTS[name]


def test_agent_without_a_default_checkpoint_says_how_to_train_one(monkeypatch):
    monkeypatch.delitem(DEFAULTS, "direct", raising=False)
    with pytest.raises(UserError, match=r"harness\.train --model direct"):
        AgentConfig("direct", Robot()).create_agent()

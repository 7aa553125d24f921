import math

import numpy as np
import pytest

import reports
import scenes
from agents.core.protocol import AgentSpec, Decision
from harness.rollout.loop import run_episodes
from harness.task.episodes import Episode
from harness.task.protocols import make_protocol
from reports import failures
from scenes.robot.frames import integrate_arc

AHEAD, WAIT, LEFT, RIGHT = (0.25, 0), (0, 0), (0, math.pi / 6), (0, -math.pi / 6)
STOP, NAN = "stop", (math.nan, 0)


class ScriptedAgent:
    """Executes `initial_actions`, then cycles through `repeated_actions`."""

    spec = AgentSpec("scripted", "", history=0, can_stop=True)

    def __init__(self, initial_actions, repeated_actions):
        self._actions = initial_actions + repeated_actions * 100

    def reset(self, slot, seed):
        pass

    def act(self, batch):
        actions = {slot: self._actions[observation.step] for slot, observation in batch.items()}
        return {
            slot: Decision(
                np.array([integrate_arc(*(WAIT if action == STOP else action))]), action == STOP
            )
            for slot, action in actions.items()
        }


@pytest.fixture(scope="module")
def simulator(box_room):
    with scenes.open_simulator(box_room(10, 10), backend="embedded") as simulator:
        yield simulator


# The goal is 4 m straight ahead, with a wall 2 m behind it and another 4 m behind the start.
@pytest.mark.parametrize(
    ("expected_outcome", "protocol", "initial_actions", "repeated_actions"),
    [
        ("success", ["paper"], [], [AHEAD]),
        ("collision", ["paper"], [LEFT] * 3, [AHEAD]),
        ("agent_error", ["paper"], [AHEAD], [NAN]),
        ("wrong_stop", ["habitat"], [AHEAD] * 4, [STOP]),
        ("wrong_stop", ["habitat", 0.1], [AHEAD] * 15, [STOP]),
        ("near_miss", ["paper"], [AHEAD] * 11, [WAIT]),
        ("near_miss", ["habitat"], [], [AHEAD]),  # through the goal, without stopping
        ("near_miss", ["habitat", 0.1], [AHEAD] * 15, [LEFT]),
        ("stuck", ["paper"], [], [WAIT]),
        ("stuck", ["paper"], [AHEAD] * 6, [LEFT, RIGHT]),
        ("stuck", ["habitat"], [LEFT] * 3, [AHEAD]),  # against a wall
        ("spinning", ["paper"], [], [LEFT]),
        ("spinning", ["paper"], [AHEAD] * 4, [(0, -0.1)]),
        ("spinning", ["paper"], [], [(0.25, 0.45)]),  # in circles
        ("drift", ["paper"], [LEFT] * 6, [(0.05, 0)]),
        ("drift", ["paper"], [AHEAD] * 6 + [LEFT] * 3, [(0.07, 0)]),
        ("drift", ["paper"], [], [AHEAD] * 6 + [(-0.25, 0)] * 6),  # oscillating
        ("timeout", ["paper"], [], [(0.03, 0)]),
        ("timeout", ["paper"], [LEFT] * 48, [(0.15, 0)]),  # starts moving too late
    ],
)
def test_scripted_failure_is_classified_as_expected_outcome(
    simulator, make_run, expected_outcome, protocol, initial_actions, repeated_actions
):
    protocol = make_protocol(*protocol)
    episode = Episode("e", "room", "t", (5, 0, 6, 0), (5, 0, 2, 0), 30)
    (rollout,) = run_episodes(
        simulator, ScriptedAgent(initial_actions, repeated_actions), [episode], protocol, 0
    )
    trace = {
        "outcome": rollout.state.outcome,
        "poses": np.array(rollout.state.poses).tolist(),
        "distances_m": rollout.state.distances_m,
    }
    run_directory = make_run({"a": [0]}, rows=trace, protocol={"radius_m": protocol.radius_m})
    assert list(reports.load(run_directory).outcome) == [expected_outcome]


def make_stationary_trace(distance_m, delay_s):
    trace = {"outcome": "timeout", "poses": np.zeros((3, 4)), "times_s": np.array([0, 15, 30])}
    return {**trace, "distances_m": np.full(3, distance_m), "delays_s": np.full(2, delay_s)}


def test_stationary_agent_with_high_latency_is_timeout():
    assert failures.classify_outcome(make_stationary_trace(3, delay_s=15), 1) == "timeout"


def test_start_near_goal_is_not_near_miss():
    assert failures.classify_outcome(make_stationary_trace(1.2, delay_s=0), 1) == "stuck"

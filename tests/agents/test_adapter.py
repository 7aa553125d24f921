"""What a single-episode class may declare, and whether check_agent detects its use of the goal."""

import re
from typing import TYPE_CHECKING

import pytest

from agents import plugins
from agents.core.protocol import AgentSpec
from harness.check_agent import AgentCheckError, check_agent
from harness.evaluation.offline.prediction import interval_to_frames
from scenes.common.errors import UserError

if TYPE_CHECKING:
    from numbers import Integral


class ForwardAgent:
    seed = None

    def act(self, observation):
        return [[0.1, 0, 0]]


def reset_by_keyword(self, *, seed):
    self.seed = seed


def reset_by_position(self, episode_seed, /):
    self.seed = episode_seed


def reset_with_seed_second(self, verbose=False, seed=None):
    self.seed = seed


def reset_with_any_keywords(self, **options):
    self.seed = options["seed"]


def reset_with_unresolved_annotation(self, seed: Integral):
    self.seed = seed


@pytest.mark.parametrize(
    "reset",
    [
        reset_by_keyword,
        reset_by_position,
        reset_with_seed_second,
        reset_with_any_keywords,
        reset_with_unresolved_annotation,
    ],
)
def test_reset_receives_the_seed_whatever_its_signature(reset):
    instance = type("Agent", (ForwardAgent,), {"reset": reset})()
    plugins.adapt_agent(instance).reset(0, 7)
    assert instance.seed == 7


def test_reset_without_seed_parameter_is_called_without_seed():
    class Agent(ForwardAgent):
        def reset(self, *, seed_offset=3):
            self.seed = seed_offset

    plugins.adapt_agent(instance := Agent()).reset(0, 7)
    assert instance.seed == 3


def test_reset_with_extra_required_parameter_is_rejected_on_load():
    class Agent(ForwardAgent):
        def reset(self, slot, seed): ...

    with pytest.raises(UserError, match=r"reset requires more than a seed \(slot, seed\)"):
        plugins.adapt_agent(Agent)


@pytest.mark.parametrize(
    ("field", "value"),
    [("history_interval_s", 0), ("history_interval_s", -1), ("waypoint_interval_s", 0.0)],
)
def test_invalid_interval_is_rejected_on_instance_class_and_spec(field, value):
    instance = ForwardAgent()
    vars(instance).update({"history": 2, field: value})
    for agent in (instance, type("Agent", (ForwardAgent,), vars(instance))):
        with pytest.raises(UserError, match=f"its {field} is {value}"):
            plugins.adapt_agent(agent)
    with pytest.raises(ValueError, match=field):
        AgentSpec("batched", "", **vars(instance))


def test_single_view_agent_may_declare_zero_interval():
    spec = plugins.adapt_agent(type("Agent", (ForwardAgent,), {"history_interval_s": 0})).spec
    assert interval_to_frames(spec.history_interval_s, spec, 0.25) == 2


def test_check_reports_agent_that_ignores_goal():
    class ViewFollower:
        def act(self, observation):
            return [[0.1, 0, observation.views[-1].mean() / 1000]]

    with pytest.raises(AgentCheckError, match="ignores its goal"):
        check_agent(ViewFollower)


@pytest.mark.parametrize(
    "read_goal",
    [
        lambda observation: observation.goal_image.mean(),
        lambda observation: sum(observation.goal_text.encode()) % 256,
    ],
)
def test_check_accepts_agent_that_rotates_before_using_goal(read_goal):
    class Agent:
        def act(self, observation):
            return [[0, 0, 0.5 if observation.step < 12 else read_goal(observation) / 500]]

    assert re.search("in 0 of 20 pairs.*too few", check_agent(Agent))

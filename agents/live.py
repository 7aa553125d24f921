"""A live agent: an object or a class in the caller's process, instead of a name to load."""

import contextlib
import functools
import inspect
import math
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from agents.core.adapter import get_signature
from agents.core.messages import request_goal_estimates
from agents.core.protocol import (
    Agent,
    Decision,
    GoalEstimates,
    GoalQuery,
    Observation,
    close_agent,
)
from agents.plugins import adapt_agent, instantiate_agent
from agents.process_state import limit_to_one_thread, use_eval_mode
from agents.registry import AgentConfig
from scenes.common.errors import require

FINGERPRINT_PREFIX = "live-"
ROBOT_ATTRIBUTE = "loaded_robot"  # set by `load_agent`


@dataclass(frozen=True, kw_only=True)
class LiveAgentConfig(AgentConfig):
    """Valid only in this process. No hash covers all that `source` depends on, such as a file that
    it reads in `reset`, so the fingerprint is unique and no stored result ever matches it.
    """

    source: Any = field(compare=False, repr=False)
    fingerprint: str = field(default_factory=lambda: FINGERPRINT_PREFIX + uuid.uuid4().hex)

    def __post_init__(self) -> None:
        robot = inspect.getattr_static(self.source, ROBOT_ATTRIBUTE, self.robot)
        require(
            replace(robot, name=self.robot.name) == self.robot,
            f"{self.name} was loaded for the robot '{robot.name}', and these episodes use another "
            f"('{self.robot.name}'). Give load_agent and evaluate the same robot.",
        )

    @property
    def timeout_s(self) -> float:
        return math.inf  # only another process could interrupt a query

    def create_agent(self) -> Agent:
        if not isinstance(self.source, type):
            return _LiveAgent(adapt_agent(self.source), self.fingerprint, is_owned=False)
        takes_robot = "robot" in get_signature(self.source).parameters
        factory = functools.partial(self.source, **({"robot": self.robot} if takes_robot else {}))
        return _LiveAgent(instantiate_agent(factory, self.name), self.fingerprint, is_owned=True)


class _LiveAgent:
    """Holds `agent` in eval mode, on one thread, until `close`. It closes only an owned agent."""

    def __init__(self, agent: Agent, fingerprint: str, is_owned: bool) -> None:
        self._agent, self._stack = agent, contextlib.ExitStack()
        # The weights may no longer be those of the checkpoint.
        self.spec = replace(agent.spec, fingerprint=fingerprint, checkpoint_hash="")
        if is_owned:
            self._stack.callback(close_agent, agent)
        self._stack.enter_context(use_eval_mode(agent))
        self._stack.enter_context(limit_to_one_thread())

    def reset(self, slot: int, seed: int) -> None:
        self._agent.reset(slot, seed)

    def act(self, batch: Mapping[int, Observation]) -> Mapping[int, Decision]:
        return self._agent.act(batch)

    def estimate_goals(self, batch: Mapping[int, GoalQuery]) -> Mapping[int, GoalEstimates]:
        return request_goal_estimates(self._agent, batch)

    def close(self) -> None:
        self._stack.close()

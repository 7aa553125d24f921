"""Prepare any agent for the route task."""

from dataclasses import replace
from typing import Any

from agents.core.protocol import Agent
from agents.core.route_follower import RouteFollower
from agents.live import LiveAgentConfig
from agents.registry import AgentConfig, AliasedAgentConfig, strip_label
from scenes.common.errors import require

_PRIVILEGED_LABEL = "privileged-subgoals"
_BLIND_AGENTS = ("oracle", "random", "forward", "still")  # no selection changes their inputs


def configure_route_agent(config: AgentConfig, selection: str) -> AgentConfig:
    """Return `config` with `selection`. The name of an agent with oracle subgoals says so."""
    if (
        not isinstance(config, LiveAgentConfig)
        and strip_label(config.target).lower() in _BLIND_AGENTS
    ):
        selection = "auto"
    config = replace(config, subgoal_selection=selection)
    if selection != "oracle":
        return config
    name = f"{config.name}@{_PRIVILEGED_LABEL}"
    if isinstance(config, LiveAgentConfig):
        return replace(config, name=name)
    values: dict[str, Any] = vars(config) | {"name": name, "alias_of": config.target}
    return AliasedAgentConfig(**values)


def adapt_to_task(agent: Agent, config: AgentConfig) -> Agent:
    """Return `agent`, in a RouteFollower if its task has a route and it needs a goal."""
    spec, selection = agent.spec, config.subgoal_selection
    if spec.takes_route:
        require(
            selection in (None, "auto"),
            f"{spec.name} takes the whole route, so it has no subgoals to select. "
            "Drop --subgoal-selection.",
        )
    elif selection and (spec.history or spec.privileged):
        return RouteFollower(agent, selection)
    return agent

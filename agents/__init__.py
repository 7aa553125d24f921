"""Agents: an observation in, waypoints out."""

from typing import TYPE_CHECKING, Any

from agents.core.protocol import Agent, AgentSpec, Decision, GoalEstimates, Observation

if TYPE_CHECKING:
    from agents.loading import load_agent

__all__ = ["Agent", "AgentSpec", "Decision", "GoalEstimates", "Observation", "load_agent"]


def __getattr__(name: str) -> Any:
    """Import `load_agent` on first use, because a robot has only `agents.core`."""
    if name != "load_agent":
        raise AttributeError(f"module 'agents' has no attribute '{name}'")
    from agents.loading import load_agent

    return load_agent

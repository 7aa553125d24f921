"""The service that an agent's worker process runs."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from agents.core import messages
from agents.core.protocol import AgentError
from scenes.common.errors import UserError


class AgentService:
    """Holds `target(**settings)`, and takes and returns the dictionaries of `messages`."""

    def __init__(self, target: str, settings: dict[str, Any]) -> None:
        module, _, factory = target.partition(":")
        with _suppress_traceback():
            self._agent = getattr(importlib.import_module(module), factory)(**settings)

    def get_spec(self) -> dict[str, Any]:
        return messages.encode_spec(self._agent.spec)

    def reset(self, slot: int, seed: int) -> None:
        with _suppress_traceback():
            self._agent.reset(slot, seed)

    def act(self, slots: list[int], observations: list[dict[str, Any]]) -> list[dict[str, Any]]:
        with _suppress_traceback():
            spec = self._agent.spec
            batch = [messages.decode_observation(message, spec) for message in observations]
            decisions = self._agent.act(dict(zip(slots, batch)))
            return [messages.encode_decision(decisions[slot]) for slot in slots]

    def estimate_goals(
        self, slots: list[int], queries: list[dict[str, Any]]
    ) -> list[dict[str, Any]]:
        with _suppress_traceback():
            batch = [messages.decode_goal_query(message, self._agent.spec) for message in queries]
            estimates = messages.request_goal_estimates(self._agent, dict(zip(slots, batch)))
            return [messages.encode_goal_estimates(estimates[slot]) for slot in slots]


@contextlib.contextmanager
def _suppress_traceback() -> Iterator[None]:
    try:
        yield
    except AgentError as error:
        raise UserError(str(error)) from error

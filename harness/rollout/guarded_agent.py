"""The worker's agent cache, and a wrapper that converts agent failures to AgentError."""

import atexit
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from agents.core.client import RemoteAgent
from agents.core.protocol import (
    Agent,
    AgentError,
    Decision,
    Observation,
    ServerUnavailableError,
    close_agent,
)
from agents.core.route_follower import RouteFollower
from agents.live import LiveAgentConfig
from agents.oracle import Oracle
from agents.plugins import describe_exception
from agents.process import ProcessAgent
from agents.registry import AgentConfig
from agents.route_agents import adapt_to_task
from harness.jobs.errors import WORKER_DIED_MESSAGE, MachineMemoryError, raise_if_machine_error
from harness.jobs.worker import UnitAbortedError, guard_scope
from scenes.common.errors import UserError, require

_LOAD_TIMEOUT_S = 3600.0


class BatchMemoryError(MachineMemoryError, AgentError):
    """A batch ran out of memory. As an AgentError, it causes a retry of each episode alone."""


_cached_agents: dict[AgentConfig, Agent] = {}


def can_assign_gpus(configs: Iterable[AgentConfig]) -> bool:
    """Return False if a device has an index, since a worker sees only its assigned GPU."""
    return not any(":" in (config.device or "") for config in configs)


def load_cached_agent(config: AgentConfig, evict_others: bool = False) -> Agent:
    """Return this process's instance of `config`. `evict_others` frees memory before loading."""
    if config not in _cached_agents:
        if evict_others:
            close_cached_agents()
        try:
            with guard_scope("load", timeout_s=_LOAD_TIMEOUT_S):
                _cached_agents[config] = adapt_to_task(config.create_agent(), config)
        except UnitAbortedError as lost:
            reason = f"it {lost} while loading {config.name}"
            require(not lost.was_killed, WORKER_DIED_MESSAGE.format(reason))
            raise UserError(f"{config.name} failed to load: its process {lost}.") from lost
        except Exception as error:
            raise_if_machine_error(error)
            raise
    return _cached_agents[config]


@atexit.register
def close_cached_agents() -> None:
    while _cached_agents:
        close_agent(_cached_agents.popitem()[1])


class GuardedAgent:
    """An agent whose failures, including a timeout or a crash of this process, raise AgentError."""

    def __init__(self, config: AgentConfig, scope: str, keep_going: bool = True) -> None:
        """Unless `keep_going`, an unreachable server raises UserError instead."""
        self._keep_going, self._is_live = keep_going, isinstance(config, LiveAgentConfig)
        self._agent, self._scope, self._call_count = load_cached_agent(config), scope, 0
        self.spec = self._agent.spec
        # The first two enforce timeouts themselves and may restart. The oracle compiles kernels.
        driver = self._agent.agent if isinstance(self._agent, RouteFollower) else self._agent
        is_trusted = type(driver) in (ProcessAgent, RemoteAgent, Oracle)
        self._timeout_s = config.timeout_s + _LOAD_TIMEOUT_S * is_trusted

    def reset(self, slot: int, seed: int) -> None:
        self._call_agent(1, self._agent.reset, slot, seed)

    def act(self, batch: Mapping[int, Observation]) -> Mapping[int, Decision]:
        try:
            replies = self._call_agent(len(batch), self._agent.act, dict(batch))
        except MachineMemoryError as error:
            if len(batch) > 1:
                raise BatchMemoryError(*error.args) from error
            raise
        if not (isinstance(replies, Mapping) and batch.keys() <= replies.keys()):
            raise AgentError(f"act returned {replies!r:.80}, not a decision for each slot")
        return replies

    def _call_agent(self, batch_size: int, method: Callable[..., Any], *arguments: object) -> Any:
        self._call_count += 1
        try:
            with guard_scope(self._scope, self._call_count, self._timeout_s * batch_size):
                return method(*arguments)
        except UnitAbortedError as lost:
            raise AgentError(f"its process {lost}") from lost
        except BaseException as error:  # includes SystemExit
            if self._is_live and isinstance(error, KeyboardInterrupt):  # a worker ignores Ctrl-C
                raise
            raise_if_machine_error(error)
            if isinstance(error, ServerUnavailableError) and not self._keep_going:
                raise UserError(
                    f"{error}. Finished work is kept: run the same command again once the server "
                    "is back, or add --keep-going to record such episodes as agent_error."
                ) from error
            has_message = isinstance(error, (AgentError, UserError))
            raise AgentError(str(error) if has_message else describe_exception(error)) from error

"""An agent in a subprocess, which is killed on timeout and restarted at the next reset."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from agents.core import messages
from agents.core.protocol import (
    AgentError,
    AgentSpec,
    Decision,
    GoalEstimates,
    GoalQuery,
    Observation,
)
from scenes.common.errors import UserError
from scenes.common.rpc_client import Interpreter, WorkerError, WorkerProcess
from scenes.interpreters import prepare_interpreter

WORKER_SOURCE = ("agents/core", "agents/workers")
_SERVICE = "agents.workers.service:AgentService"
_STARTUP_TIMEOUT_S = 1800.0  # a 7B model, from a slow disk


class ProcessAgent:
    """Runs `target(**settings)` in `python`, or with all of this process's packages if None."""

    def __init__(
        self,
        name: str,
        target: str,
        settings: dict[str, Any],
        timeout_s: float,
        python: str | None = None,
        import_advice: str = "",
    ) -> None:
        self._name, self._timeout_s, self._python = name, timeout_s, python
        self._settings = {"target": target, "settings": settings}
        self._import_advice = import_advice
        self._slots: set[int] = set()  # those whose state the running process holds
        try:
            self.spec = self._initial_spec = self._start_worker()
        except AgentError as error:
            raise UserError(str(error)) from error

    def reset(self, slot: int, seed: int) -> None:
        if not self._worker.is_running:
            self.close()
            if self._start_worker().fingerprint != self._initial_spec.fingerprint:
                self.close()
                raise AgentError(f"The code or weights of {self._name} changed during the run")
        with self._convert_worker_errors():
            self._worker.call("reset", slot, seed, timeout_s=self._timeout_s)
        self._slots.add(slot)

    def act(self, batch: Mapping[int, Observation]) -> Mapping[int, Decision]:
        observations = list(map(messages.encode_observation, batch.values()))
        decisions = self._send_batch("act", list(batch), observations)
        return dict(zip(batch, map(messages.decode_decision, decisions)))

    def estimate_goals(self, batch: Mapping[int, GoalQuery]) -> Mapping[int, GoalEstimates]:
        queries = list(map(messages.encode_goal_query, batch.values()))
        replies = self._send_batch("estimate_goals", list(batch), queries)
        return {slot: GoalEstimates(**reply) for slot, reply in zip(batch, replies)}

    def _send_batch(self, method: str, slots: list[int], queries: list[dict[str, Any]]) -> Any:
        if not (self._slots.issuperset(slots) and self._worker.is_running):
            raise AgentError(f"{self._name} was stopped, and lost this episode's state")
        with self._convert_worker_errors():
            return self._worker.call(method, slots, queries, timeout_s=self._timeout_s * len(slots))

    def close(self) -> None:
        self._worker.close()
        self._slots.clear()

    def _start_worker(self) -> AgentSpec:
        python = self._python
        interpreter = prepare_interpreter(python, WORKER_SOURCE) if python else Interpreter()
        with self._convert_worker_errors():
            self._worker = WorkerProcess(
                self._name, interpreter, _SERVICE, self._settings, _STARTUP_TIMEOUT_S
            )
            return messages.decode_spec(self._worker.call("get_spec", timeout_s=_STARTUP_TIMEOUT_S))

    @contextlib.contextmanager
    def _convert_worker_errors(self) -> Iterator[None]:
        try:
            yield
        except WorkerError as error:
            raise AgentError(f"{error}{self._import_advice * error.is_import_error}") from error

"""Adapt a class that handles one episode at a time to the Agent protocol."""

from __future__ import annotations

import inspect
import sys
from functools import partial
from typing import Any, Callable, Mapping

import numpy as np

from agents.core import messages
from agents.core.protocol import Decision, GoalEstimates, GoalQuery, Observation, close_agent

# A number under one of these names determines the agent's inputs, so an invalid one is an error.
_TIMING_FIELDS = ("history", "history_interval_s", "waypoint_interval_s")


class SingleEpisodeAdapter:
    """Wraps a class with `act(observation)` and optionally `reset()` or `reset(seed)`.

    Attributes named like AgentSpec's fields fill the spec. Concurrent episodes, as on a server,
    each get an instance, because any attribute might hold episode state.
    """

    def __init__(self, instance: Any, factory: Callable[[], Any], name: str) -> None:
        self._instances, self._factory = {0: instance}, factory
        declared: dict[str, Any] = {"name": name, "fingerprint": ""}
        for key in messages.SPEC_FIELDS:
            value = getattr(instance, key, None)
            value = value.item() if isinstance(value, np.generic) else value
            # A list of past frames named history, or a torch module's parameters, declare nothing.
            is_on_class = getattr(type(instance), key, None) is value and not callable(value)
            is_timing = key in _TIMING_FIELDS and isinstance(value, (int, float))
            is_declared = is_on_class or is_timing or messages.is_valid_spec_value(key, value)
            if value is not None and is_declared:
                declared[key] = value
        declared["can_estimate_goals"] = callable(getattr(instance, "estimate_goals", None))
        self.spec = messages.decode_spec({**declared, "batched": False})
        _bind_reset(instance, 0)  # rejects an unusable signature before any episode runs

    def reset(self, slot: int, seed: int) -> None:
        if slot not in self._instances:
            self._instances[slot] = self._factory()
        _bind_reset(self._instances[slot], seed)()

    def act(self, batch: Mapping[int, Observation]) -> Mapping[int, Decision]:
        replies = (self._instances[slot].act(batch[slot]) for slot in batch)
        return dict(zip(batch, map(messages.decode_decision, replies)))

    def estimate_goals(self, batch: Mapping[int, GoalQuery]) -> Mapping[int, GoalEstimates]:
        return {
            slot: messages.decode_goal_estimates(
                self._instances[slot].estimate_goals(query), len(query.candidates)
            )
            for slot, query in batch.items()
        }

    def close(self) -> None:
        for instance in self._instances.values():
            close_agent(instance)


def get_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Return the signature of `function`, whose annotations may use TYPE_CHECKING imports."""
    if sys.version_info < (3, 14):
        return inspect.signature(function)
    from annotationlib import Format

    return inspect.signature(function, annotation_format=Format.FORWARDREF)


def _bind_reset(instance: Any, seed: int) -> Callable[[], Any]:
    """Return a call of `instance.reset` that passes `seed` in the way its signature accepts."""
    reset = getattr(instance, "reset", None)
    if not callable(reset):
        return lambda: None
    by_keyword, by_position = partial(reset, seed=seed), partial(reset, seed)
    try:
        signature = get_signature(reset)
    except ValueError:  # an extension's method may have no signature
        return reset
    has_seed_parameter = "seed" in signature.parameters
    for call in [by_keyword] * has_seed_parameter + [by_position, by_keyword, partial(reset)]:
        try:
            signature.bind(*call.args, **call.keywords)
        except TypeError:
            continue
        return call
    raise ValueError(
        f"its reset requires more than a seed ({', '.join(signature.parameters)}). "
        "Define reset(self) or reset(self, seed)"
    )

"""Blind baselines, whose scores are a benchmark's chance level."""

from collections.abc import Mapping

import numpy as np

from agents.core.protocol import AgentSpec, Decision, Observation
from agents.fingerprint import fingerprint_agent_source
from scenes.robot.frames import integrate_arc
from scenes.robot.profiles import Robot

# The speed, and the bound of the random turn, as fractions of the robot's limits.
_FRACTIONS = {"random": (1.0, 1.0), "forward": (1.0, 0.0), "still": (0.0, 0.0)}


class BlindAgent:
    def __init__(self, name: str, robot: Robot) -> None:
        self.spec = AgentSpec(name, fingerprint_agent_source(), history=0, training_domains=())
        (speed_fraction, turn_fraction), (step_m, step_rad) = _FRACTIONS[name], robot.step_limits
        self._length_m, self._turn_rad = speed_fraction * step_m, turn_fraction * step_rad
        self._rngs: dict[int, np.random.Generator] = {}

    def reset(self, slot: int, seed: int) -> None:
        self._rngs[slot] = np.random.default_rng(seed)

    def act(self, batch: Mapping[int, Observation]) -> Mapping[int, Decision]:
        turns_rad = [self._rngs[slot].uniform(-1, 1) * self._turn_rad for slot in batch]
        chunks = [np.array([integrate_arc(self._length_m, turn_rad)]) for turn_rad in turns_rad]
        return dict(zip(batch, map(Decision, chunks)))

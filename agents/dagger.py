"""The scout during DAgger: the policy or its teacher acts, and each step's inputs are recorded."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from agents.core.protocol import Decision
from agents.navwam import ObservationBatch
from agents.options import NavwamOptions
from agents.scout import ScoutAgent
from policies.scout.teacher import plan_chunk
from scenes.robot.profiles import Robot


@dataclass(frozen=True)
class AnnotatedDecision(Decision):
    memory: np.ndarray | None = None
    thumbnails: np.ndarray | None = None  # of the goal and the view


class DaggerAgent(ScoutAgent):
    def __init__(self, checkpoint: Path, robot: Robot, use_teacher: bool) -> None:
        super().__init__(NavwamOptions(str(checkpoint)), robot)
        self._use_teacher = use_teacher

    def act(self, batch: ObservationBatch) -> Mapping[int, Decision]:
        thumbnails, memories = self._update_memories(batch)
        if self._use_teacher:
            chunks = [plan_chunk(memory, self.config) for memory in memories]
        else:
            decisions = self._compute_decisions(batch, thumbnails, memories)
            chunks = [decision.waypoints for decision in decisions.values()]
        return {
            slot: AnnotatedDecision(chunk, memory=memory, thumbnails=pair)
            for slot, chunk, memory, pair in zip(batch, chunks, memories, thumbnails)
        }

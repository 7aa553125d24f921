"""Estimate where a route's images were taken, with the perception network."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from agents.core.protocol import GoalEstimates, GoalQuery
from policies.navwam.canvas import to_pixels
from policies.scout.mapping.goal_location import GoalLocator
from policies.scout.perception import (
    VIEW_PX,
    GoalFeatures,
    PerceptionNetwork,
    ViewFeatures,
    compute_chances,
)
from scenes.robot.images import resize_image
from scenes.robot.profiles import Robot


class GoalMatcher:
    """A GoalEstimator that encodes each image of an episode's route once."""

    def __init__(self, senses: PerceptionNetwork, robot: Robot, camera: Sequence[float]) -> None:
        self._senses, self._locator = senses, GoalLocator(robot, camera)
        self._candidates: dict[int, dict[int, GoalFeatures]] = {}  # by slot and route index

    def reset(self, slot: int) -> None:
        self._candidates[slot] = {}

    @torch.inference_mode()
    def estimate_goals(self, batch: Mapping[int, GoalQuery]) -> Mapping[int, GoalEstimates]:
        pixels = self._to_pixels(query.observation.views[-1] for query in batch.values())
        views, geometry = self._senses.encode_view(pixels)
        goals = [self._encode_candidates(slot, query) for slot, query in batch.items()]
        rows = [row for row, candidates in enumerate(goals) for _ in candidates]
        features = GoalFeatures(*map(torch.cat, zip(*itertools.chain(*goals))))
        match = self._senses.match_goal(ViewFeatures(*(part[rows] for part in views)), features)
        chances = compute_chances(geometry.prior[rows] + match.evidence).cpu().numpy()
        parts = np.split(chances, np.cumsum(list(map(len, goals)))[:-1])
        return {s: GoalEstimates(*self._locator.locate_goals(p)) for s, p in zip(batch, parts)}

    def _encode_candidates(self, slot: int, query: GoalQuery) -> list[GoalFeatures]:
        cache = self._candidates[slot]
        if missing := [index for index in query.candidates if index not in cache]:
            batch = self._senses.encode_goal(self._to_pixels(query.candidates[i] for i in missing))
            rows = zip(*(part.split(1) for part in batch))
            cache.update(zip(missing, itertools.starmap(GoalFeatures, rows)))
        return [cache[index] for index in query.candidates]

    def _to_pixels(self, images: Iterable[np.ndarray]) -> Tensor:
        resized = np.stack([resize_image(image, VIEW_PX) for image in images])
        return to_pixels(torch.tensor(resized, device=self._senses.rows.device))

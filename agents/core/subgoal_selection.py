"""The rules that localise a robot on a route and select the image towards which it drives."""

from __future__ import annotations

import abc
import math
from typing import Literal, Sequence, get_args

import numpy as np

from agents.core import image_features
from agents.core.progress_filter import ProgressFilter
from agents.core.protocol import AgentError, AgentSpec, GoalEstimates, Observation, Route
from scenes.robot.frames import PlanarPose, get_relative_pose

SelectionName = Literal["auto", "filter", "features", "vint", "nomad", "oracle"]
SELECTIONS = get_args(SelectionName)
# A subgoal is replaced once it is nearer than the first, by the last one within the second.
MIN_LOOKAHEAD_M, MAX_LOOKAHEAD_M = 1.0, 2.0

# The defaults of visualnav-transformer's deployment/src/navigate.py.
_UPSTREAM_RADIUS, _UPSTREAM_CLOSE_UNITS = 4, 3
_DEFAULT_UNIT_M = 0.12

_BEHIND_M, _AHEAD_M, _MAX_CANDIDATES = 0.5, 2.5, 10
_SETBACK_M = 1.0  # beyond MAX_LOOKAHEAD_M, before an earlier subgoal is selected again
_MIN_RECOGNISED_M = 0.6  # a recognised image this near is preferred to an unrecognised one
_ARRIVAL_M = 0.4
_FULL_WEIGHT_M, _FULL_WEIGHT_RAD, _MIN_WEIGHT = 0.25, 0.5, 0.1
_SIGMA_M, _SIGMA_PER_M, _GUESS_DENSITY_PER_M, _OUTLIER_RATIO = 0.3, 0.25, 0.2, 0.5
_MAX_DISTANCE_M = 5.0  # an estimate without a probability is a guess at this distance
_RECOGNITION_PROBABILITY = 0.5
_FEATURE_GAIN, _CHANCE_SIMILARITY = 12.0, 0.38


class SubgoalSelector(abc.ABC):
    """The state of one episode. Each step calls the three methods in order."""

    def __init__(self, route: Route, spec: AgentSpec) -> None:
        self._spacing_m, self._spec = route.spacing_m, spec
        self._last_index, self._subgoal_index = len(route.images) - 1, 0

    def get_candidates(self) -> Sequence[int]:
        """Return the indices of the images for which `select_subgoal` needs estimates."""
        return ()

    @abc.abstractmethod
    def select_subgoal(self, observation: Observation, estimates: GoalEstimates | None) -> int:
        """Return the index of the image towards which to drive."""

    def should_stop(self, agent_stops: bool) -> bool:
        """Return whether the route is complete. `agent_stops` is the reply for the subgoal."""
        return agent_stops and self._subgoal_index == self._last_index


class OracleSelector(SubgoalSelector):
    def select_subgoal(self, observation: Observation, estimates: GoalEstimates | None) -> int:
        if observation.truth is None or observation.truth.subgoal_index is None:
            raise AgentError("oracle subgoal selection needs the simulator's ground truth")
        self._subgoal_index = observation.truth.subgoal_index
        return self._subgoal_index

    def should_stop(self, agent_stops: bool) -> bool:
        return super().should_stop(agent_stops) and self._spec.can_stop


class UpstreamSelector(SubgoalSelector):
    """visualnav-transformer's rule: the nearest image, or its successor if it is close."""

    def __init__(self, route: Route, spec: AgentSpec, is_nomad: bool) -> None:
        super().__init__(route, spec)
        self._is_nomad, self._centre_index = is_nomad, 0
        self._close_m = _UPSTREAM_CLOSE_UNITS * (spec.waypoint_spacing_m or _DEFAULT_UNIT_M)

    def get_candidates(self) -> Sequence[int]:
        first = max(self._centre_index - _UPSTREAM_RADIUS, 0)
        return range(first, min(self._centre_index + _UPSTREAM_RADIUS + 1, self._last_index) + 1)

    def select_subgoal(self, observation: Observation, estimates: GoalEstimates | None) -> int:
        assert estimates is not None
        candidates, distance_m = self.get_candidates(), estimates.distances_m.min()
        nearest = candidates[int(estimates.distances_m.argmin())]
        # NoMaD's branch centres the next window on the nearest image, and the other on the next.
        is_close = distance_m < self._close_m if self._is_nomad else distance_m <= self._close_m
        next_index = min(nearest + int(is_close), self._last_index)
        self._centre_index = nearest if self._is_nomad else next_index
        return min(next_index, candidates[-1])

    def should_stop(self, agent_stops: bool) -> bool:
        return self._centre_index == self._last_index


class _FilteredSelector(SubgoalSelector):
    """Selects a subgoal ahead of the position that a ProgressFilter estimates."""

    def __init__(self, route: Route, spec: AgentSpec) -> None:
        super().__init__(route, spec)
        self._node_positions_m = np.arange(len(route.images)) * route.spacing_m
        self._filter = ProgressFilter(self._node_positions_m[-1], route.spacing_m)
        self._odometry: PlanarPose | None = None
        self._step_count = 0

    @abc.abstractmethod
    def _score_positions(
        self, candidates: Sequence[int], observation: Observation, estimates: GoalEstimates | None
    ) -> np.ndarray:
        """Return the scores for `ProgressFilter.add_evidence`."""

    def get_candidates(self) -> Sequence[int]:
        (low_m, high_m), spacing_m = self._filter.get_interval_m(), self._spacing_m
        first = max(math.floor((low_m - _BEHIND_M) / spacing_m), 0)
        indices = range(
            first, min(math.ceil((high_m + _AHEAD_M) / spacing_m), self._last_index) + 1
        )
        stride = math.ceil(len(indices) / _MAX_CANDIDATES)
        return indices[self._step_count % stride :: stride]  # successive steps cover them all

    def select_subgoal(self, observation: Observation, estimates: GoalEstimates | None) -> int:
        odometry = tuple(observation.odometry.tolist())
        forward_m, left_m, turn_rad = get_relative_pose(self._odometry or odometry, odometry)
        travel_m = math.hypot(forward_m, left_m)
        candidates, recognised = self.get_candidates(), None
        scores = self._score_positions(candidates, observation, estimates)
        if estimates and estimates.probabilities is not None:
            recognised = np.array(candidates)[estimates.probabilities > _RECOGNITION_PROBABILITY]
        # Views from nearly the same pose are not independent evidence.
        novelty = travel_m / _FULL_WEIGHT_M + abs(turn_rad) / _FULL_WEIGHT_RAD + _MIN_WEIGHT
        self._filter.add_motion(forward_m, left_m, turn_rad)
        self._filter.add_evidence(scores, min(novelty, 1))
        self._odometry, self._step_count = odometry, self._step_count + 1
        self._subgoal_index = advance_subgoal(
            self._node_positions_m, self._filter.position_m, self._subgoal_index, recognised
        )
        return self._subgoal_index

    def should_stop(self, agent_stops: bool) -> bool:
        offsets_m = self._node_positions_m[self._subgoal_index] - self._filter.positions_m
        if agent_stops:
            self._filter.add_evidence(np.log(_compute_likelihood_ratio(offsets_m, 2 * _SIGMA_M)), 1)
        remaining_m = self._node_positions_m[-1] - self._filter.position_m
        return super().should_stop(agent_stops or remaining_m < _ARRIVAL_M)


class EstimateSelector(_FilteredSelector):
    def _score_positions(
        self, candidates: Sequence[int], observation: Observation, estimates: GoalEstimates | None
    ) -> np.ndarray:
        assert estimates is not None
        distances_m, probabilities = np.maximum(estimates.distances_m, 0), estimates.probabilities
        if probabilities is None:
            probabilities = 1 - distances_m / _MAX_DISTANCE_M
        probabilities = probabilities.clip(0, 1)
        offsets_m = self._node_positions_m[list(candidates)] - self._filter.positions_m[:, None]
        if estimates.poses is None:
            errors_m = np.abs(offsets_m) - distances_m
        else:  # the robot has passed an image if it is in front of that image's camera
            forward_m, left_m, yaw_rad = estimates.poses.T
            alignments = np.cos(np.arctan2(left_m, forward_m) - yaw_rad)
            errors_m = offsets_m - distances_m * (2 * alignments).clip(-1, 1)
        ratios = _compute_likelihood_ratio(errors_m, _SIGMA_M + _SIGMA_PER_M * distances_m)
        scores = np.log(probabilities * ratios + 1 - probabilities)
        return scores.sum(1) / math.sqrt(len(candidates))  # their errors are correlated


class FeatureSelector(_FilteredSelector):
    def __init__(self, route: Route, spec: AgentSpec) -> None:
        super().__init__(route, spec)
        self._features = np.array([*map(image_features.extract_features, route.images)])

    def _score_positions(
        self, candidates: Sequence[int], observation: Observation, estimates: GoalEstimates | None
    ) -> np.ndarray:
        view, indices = image_features.extract_features(observation.views[-1]), list(candidates)
        similarities = image_features.compute_similarities(view, self._features[indices])
        node_positions_m = self._node_positions_m[indices]
        # Differences between chance similarities are noise, so those score nearly 0.
        scores = np.logaddexp(0, _FEATURE_GAIN * (similarities - _CHANCE_SIMILARITY))
        return np.interp(self._filter.positions_m, node_positions_m, scores, 0, 0)


def advance_subgoal(
    node_positions_m: np.ndarray,
    position_m: float,
    index: int,
    recognised: np.ndarray | None = None,
) -> int:
    """Return the subgoal for a robot at `position_m` on the route, whose last one was `index`.

    `recognised` holds the indices of the images that the agent can locate, if it reports that.
    """
    offsets_m = node_positions_m - position_m
    first = min(int(np.searchsorted(offsets_m, MIN_LOOKAHEAD_M)), len(offsets_m) - 1)
    if index == first or (index > first and offsets_m[index] < MAX_LOOKAHEAD_M + _SETBACK_M):
        return index
    last = max(int(np.searchsorted(offsets_m, MAX_LOOKAHEAD_M, "right")) - 1, first)
    if recognised is None:
        return last
    usable = recognised[(recognised <= last) & (offsets_m[recognised] >= _MIN_RECOGNISED_M)]
    return int(usable.max()) if len(usable) else first


def create_selector(selection: str, route: Route, spec: AgentSpec) -> SubgoalSelector:
    """Return the selector that `selection` names, for an agent with `spec`."""
    if selection in ("vint", "nomad"):
        return UpstreamSelector(route, spec, is_nomad=selection == "nomad")
    if selection == "oracle":
        return OracleSelector(route, spec)
    return EstimateSelector(route, spec) if selection == "filter" else FeatureSelector(route, spec)


def _compute_likelihood_ratio(errors_m: np.ndarray, sigmas_m: np.ndarray | float) -> np.ndarray:
    """Return the density of normal errors with outliers, relative to that of a guess."""
    normal = np.exp(-0.5 * (errors_m / sigmas_m) ** 2) / (sigmas_m * math.sqrt(2 * math.pi))
    return normal / _GUESS_DENSITY_PER_M + _OUTLIER_RATIO

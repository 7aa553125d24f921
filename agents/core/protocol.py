"""The interface through which every policy is run."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, Mapping, Protocol

import numpy as np

from scenes.robot.profiles import STEP_S

OTHER_DOMAIN = "other"  # a user's own scenes or recordings, which have no standard name
_MAX_HISTORY = 64
_MIN_INTERVAL_S, _MAX_INTERVAL_S = 0.001, 3600.0
_MAX_WAYPOINTS = 10_000
_MAX_INCREMENT = 1e6  # metres or radians


class AgentError(RuntimeError):
    """An agent failed on one query. It can be used again after `reset`."""


class RemoteAgentError(AgentError):
    """A query to a server failed. The message may describe the server's machine, not this one."""


class ServerUnavailableError(RemoteAgentError):
    """No connection to the expected agent could be opened, so it was never queried."""


@dataclass(frozen=True)
class AgentSpec:
    name: str
    fingerprint: str  # changes whenever the weights or the code do
    history: int = 1  # views per observation, including the current one; 0 for a blind agent
    history_interval_s: float = STEP_S
    horizon: int = 1  # waypoints in a decision
    can_stop: bool = False
    privileged: bool = False
    trained_on: str = ""
    training_scenes: frozenset[str] = frozenset()  # fingerprints of its training scenes
    # "houses", "hm3d", a recorded dataset such as "recon", or OTHER_DOMAIN.
    # Empty for an untrained agent, and None if undeclared.
    training_domains: tuple[str, ...] | None = None
    waypoint_interval_s: float = STEP_S  # the time between waypoints, as it was trained
    waypoint_spacing_m: float | None = None  # metres in one unit, for models that work in units
    checkpoint_hash: str = ""
    preprocessing: str = ""  # a description of the image preprocessing
    sampler: str = ""  # a description of the sampler and planner settings
    parameters: int | None = None
    flops: float | None = None  # of one query at batch 1
    large: bool = False  # too large to load in every worker
    batched: bool = True  # False requests one episode at a time, in slot 0
    needs_odometry: bool = False  # reject a query without odometry instead of assuming zeros
    can_estimate_goals: bool = False  # it implements GoalEstimator
    can_change_goal: bool = False  # it handles Observation.is_new_goal, and so needs no reset
    takes_route: bool = False  # it follows Observation.route itself
    subgoal_selection: str = ""  # the rule with which it follows a route, if it has a preference

    def __post_init__(self) -> None:
        if not 0 <= self.history <= _MAX_HISTORY:
            raise ValueError(f"its history is {self.history}, and must be from 0 to {_MAX_HISTORY}")
        if self.history <= 1 and self.history_interval_s == 0:  # a single view has no interval
            object.__setattr__(self, "history_interval_s", STEP_S)
        for field in ("history_interval_s", "waypoint_interval_s"):
            if not _MIN_INTERVAL_S <= (value := getattr(self, field)) <= _MAX_INTERVAL_S:
                valid_range = f"from {_MIN_INTERVAL_S:g} to {_MAX_INTERVAL_S:g} seconds"
                raise ValueError(f"its {field} is {value}, and must be {valid_range}")
        if (spacing_m := self.waypoint_spacing_m) is not None and not spacing_m > 0:
            raise ValueError(f"its waypoint_spacing_m is {spacing_m}, and must be above 0")

    def get_standing(self, domain: str) -> str:
        """Return in-domain, zero-shot, untrained or unknown for an evaluation in `domain`."""
        if self.training_domains is None:
            return "unknown"
        if domain not in self.training_domains:
            if domain == "hm3d" and OTHER_DOMAIN in self.training_domains:
                return "unknown"  # the files that it was trained on may be HM3D's
            return "zero-shot" if self.training_domains else "untrained"
        return "unknown" if domain == OTHER_DOMAIN else "in-domain"

    def to_record(self, domain: str) -> dict[str, Any]:
        """Return the metadata that a run in `domain` stores about the agent."""
        fields = {key: value for key, value in asdict(self).items() if key != "training_scenes"}
        return {**fields, "standing": self.get_standing(domain)}


@dataclass(frozen=True)
class GroundTruth:
    """Simulator state that only a privileged agent receives."""

    navmesh: Any
    pose: np.ndarray  # world (x, y, z, yaw)
    goal: np.ndarray
    subgoal_index: int | None = None  # on a route, the image that was taken at `goal`
    obstacles: np.ndarray | None = None  # people or furniture: rows of scenes.obstacles.figures


@dataclass(frozen=True)
class Route:
    """The images of a demonstrated route, from its start to its end. It has no poses."""

    images: np.ndarray  # (N, H, W, 3) uint8
    spacing_m: float  # the distance driven between two images; the last interval may be shorter


@dataclass(frozen=True)
class Observation:
    views: np.ndarray  # (history, H, W, 3) uint8, oldest first
    goal_image: np.ndarray | None  # (H, W, 3) uint8; None for a blind agent
    odometry: np.ndarray  # (forward m, left m, yaw rad) from the starting pose
    step: int
    wants_views: bool = False  # requests Decision.predicted_views
    truth: GroundTruth | None = None
    goal_text: str | None = None  # if the episode has one
    route: Route | None = None  # only in an episode's first observation, if spec.takes_route
    is_new_goal: bool = False  # goal_image is now another image of the same route


@dataclass(frozen=True)
class Decision:
    waypoints: np.ndarray  # (H, 3) of (dx m, dy m, dyaw rad), each in the frame of the pose before
    stop: bool = False
    value: float | None = None  # progress expected at the last waypoint: 1 at the goal
    predicted_views: np.ndarray | None = None  # (K, h, w, 3) uint8, up to the last waypoint
    subgoal_index: int | None = None  # on a route, the image towards which it drives


@dataclass(frozen=True)
class RemoteDecision(Decision):
    queue_s: float = 0.0  # time spent on the server waiting for other clients' queries


@dataclass(frozen=True)
class GoalQuery:
    observation: Observation
    # (H, W, 3) uint8 images by route index. An index keeps its image until the next reset.
    candidates: Mapping[int, np.ndarray]


@dataclass(frozen=True)
class GoalEstimates:
    """Where each of a query's K candidates was taken, in the order of `candidates`."""

    distances_m: np.ndarray  # (K,)
    probabilities: np.ndarray | None = None  # (K,) that the estimate is not a guess
    poses: np.ndarray | None = None  # (K, 3) forward m, left m and yaw rad from the robot


def round_waypoints(waypoints: np.ndarray) -> np.ndarray:
    """Round to 1 mm and 1 mrad: the loop amplifies 1e-6 runtime and batch size differences."""
    return waypoints.round(3)


def find_waypoint_error(waypoints: np.ndarray) -> str | None:
    """Return why `waypoints` are invalid, as a phrase that follows "its waypoints", or None."""
    if waypoints.ndim != 2 or waypoints.shape[1] != 3 or not 0 < len(waypoints) <= _MAX_WAYPOINTS:
        return f"have the shape {waypoints.shape}, not (H, 3) with H from 1 to {_MAX_WAYPOINTS:,}"
    max_value = float(np.abs(waypoints).max())
    if not np.isfinite(max_value):
        return "hold NaN or infinity"
    return f"reach {max_value:.3g}, in metres or radians" if max_value > _MAX_INCREMENT else None


class Agent(Protocol):
    """A slot holds one episode's state, so that one call can serve many episodes."""

    spec: AgentSpec

    def reset(self, slot: int, seed: int) -> None: ...

    def act(self, batch: Mapping[int, Observation]) -> Mapping[int, Decision]: ...


class GoalEstimator(Protocol):
    """The method of an agent whose spec has `can_estimate_goals`."""

    def estimate_goals(self, batch: Mapping[int, GoalQuery]) -> Mapping[int, GoalEstimates]:
        """Return the estimates for each slot, without changing what `act` returns."""
        ...


def close_agent(agent: object) -> None:
    """Release the process or connection that `agent` holds, if any."""
    getattr(agent, "close", lambda: None)()

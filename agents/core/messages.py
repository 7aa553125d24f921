"""Convert specs, observations and decisions to and from dictionaries, for any transport."""

from __future__ import annotations

import math
import operator
from dataclasses import asdict, fields
from typing import Any, Mapping

import numpy as np

from agents.core.protocol import (
    AgentError,
    AgentSpec,
    Decision,
    GoalEstimates,
    GoalQuery,
    Observation,
    Route,
)

_NUMBER, _COLLECTION = (int, float), (list, tuple, set, frozenset)
_TYPES: dict[str, Any] = {"str": (str,), "bool": (bool,), "int": (int,), "float": _NUMBER}
_SPEC_TYPES = {  # the annotations are strings, such as "int | None"
    field.name: _TYPES.get(str(field.type).split()[0], _COLLECTION) for field in fields(AgentSpec)
}
SPEC_FIELDS = tuple(_SPEC_TYPES)


def encode_spec(spec: AgentSpec) -> dict[str, Any]:
    return {**asdict(spec), "training_scenes": sorted(spec.training_scenes)}


def is_valid_spec_value(key: str, value: Any) -> bool:
    types = _SPEC_TYPES[key]
    return type(value) in types and (int not in types or 0 <= value < math.inf)


def decode_spec(declared: Mapping[str, Any]) -> AgentSpec:
    """Return the spec for the `declared` fields, ignoring unknown keys and None values."""
    values = {key: declared[key] for key in _SPEC_TYPES if declared.get(key) is not None}
    for key, value in values.items():
        if not is_valid_spec_value(key, value):
            types = _SPEC_TYPES[key]
            expected = "a number that is not negative" if types is _NUMBER else types[0].__name__
            raise ValueError(f"its {key} is {value!r:.60}, and must be {expected}")
    if "training_domains" in values:
        values["training_domains"] = tuple(str(name).lower() for name in values["training_domains"])
    values["training_scenes"] = frozenset(map(str, values.get("training_scenes", ())))
    return AgentSpec(**values)


def encode_observation(observation: Observation) -> dict[str, Any]:
    """Return the fields of `observation`, without its ground truth."""
    route = observation.route
    return {
        **({"route_images": route.images, "route_spacing_m": route.spacing_m} if route else {}),
        **({"is_new_goal": True} if observation.is_new_goal else {}),
        "views": observation.views,
        "goal_image": observation.goal_image,
        "goal_text": observation.goal_text,
        "odometry": np.asarray(observation.odometry),
        "step": int(observation.step),
        "wants_views": bool(observation.wants_views),
    }


def decode_observation(message: Mapping[str, Any], spec: AgentSpec, step: int = 0) -> Observation:
    """Return the observation in `message`, padding a short history with its oldest view.

    `step` is the default for a message without one.
    """
    views: Any = message.get("views")
    goal, text = message.get("goal_image"), message.get("goal_text")
    if spec.needs_odometry and step and "odometry" not in message:
        raise ValueError(
            f"{spec.name} has a spatial memory, so it needs odometry in each query after an "
            "episode's first. Send (forward m, left m, yaw rad) from the start."
        )
    if history := spec.history:
        views = _check_images("views", views[None] if np.ndim(views) == 3 else views, 4)
        views = views[np.maximum(np.arange(len(views) - history, len(views)), 0)]
        if goal is not None or not isinstance(text, str):
            goal = _check_images("goal_image", goal, 3)
    elif views is None:
        views = np.zeros((0, 1, 1, 3), np.uint8)
    odometry = np.array(message.get("odometry", (0, 0, 0)), np.float64)
    if odometry.shape != (3,) or not np.isfinite(odometry).all():
        raise ValueError("odometry must be three finite numbers: forward m, left m and yaw rad.")
    step, wants_views = int(message.get("step", step)), bool(message.get("wants_views"))
    route, is_new_goal = _decode_route(message), bool(message.get("is_new_goal"))
    return Observation(views, goal, odometry, step, wants_views, None, text, route, is_new_goal)


def _decode_route(message: Mapping[str, Any]) -> Route | None:
    if (images := message.get("route_images")) is None:
        return None
    spacing_m = message.get("route_spacing_m")
    if not (isinstance(spacing_m, _NUMBER) and 0 < spacing_m < math.inf):
        raise ValueError(f"route_spacing_m is {spacing_m!r:.60}. Send a number above 0.")
    return Route(_check_images("route_images", images, 4), float(spacing_m))


def encode_goal_query(query: GoalQuery) -> dict[str, Any]:
    return {
        **encode_observation(query.observation),
        "candidate_indices": list(map(int, query.candidates)),
        "candidate_images": np.stack(list(query.candidates.values())),
    }


def decode_goal_query(message: Mapping[str, Any], spec: AgentSpec) -> GoalQuery:
    images = _check_images("candidate_images", message.get("candidate_images"), 4)
    candidates = dict(zip(map(int, message.get("candidate_indices", ())), images))
    if len(candidates) != len(images):
        raise ValueError("candidate_indices must hold one distinct index per candidate image.")
    return GoalQuery(decode_observation(message, spec), candidates)


def encode_goal_estimates(estimates: GoalEstimates) -> dict[str, Any]:
    return dict(vars(estimates))


def decode_goal_estimates(reply: Any, count: int) -> GoalEstimates:
    """Convert GoalEstimates, a mapping of its fields, or distances, for `count` candidates."""
    if isinstance(reply, GoalEstimates):
        reply = vars(reply)
    elif not isinstance(reply, Mapping):
        reply = {"distances_m": reply}
    arrays = {}
    for key, shape in ("distances_m", (count,)), ("probabilities", (count,)), ("poses", (count, 3)):
        if reply.get(key) is None and key != "distances_m":
            continue
        try:
            arrays[key] = array = _convert_to_array(reply.get(key))
        except (TypeError, ValueError) as error:
            raise AgentError(f"its estimated {key} cannot be decoded: {error}") from error
        if array.shape != shape or not np.isfinite(array).all():
            raise AgentError(
                f"its estimated {key} must be finite with the shape {shape}, and are {array!r:.80}"
            )
    return GoalEstimates(**arrays)


def request_goal_estimates(agent: Any, batch: Mapping[int, GoalQuery]) -> dict[int, GoalEstimates]:
    """Return the validated replies of `agent`, which is a GoalEstimator, to `batch`."""
    replies = agent.estimate_goals(batch)
    if not (isinstance(replies, Mapping) and batch.keys() <= replies.keys()):
        raise AgentError(f"estimate_goals returned {replies!r:.80}, not estimates for each slot")
    return {
        slot: decode_goal_estimates(replies[slot], len(query.candidates))
        for slot, query in batch.items()
    }


def _convert_to_array(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):  # a torch tensor, on any device
        values = values.detach().double().cpu().numpy()
    return np.array(values, np.float64)


def _check_images(key: str, array: Any, ndim: int) -> np.ndarray:
    if isinstance(array, np.ndarray):
        if array.dtype == np.uint8 and array.ndim == ndim and array.shape[-1] == 3 and array.size:
            return array
        received = f"{array.dtype} of shape {array.shape}"
    else:
        received = "missing" if array is None else type(array).__name__
    axis = "history" if key == "views" else "images"
    shape = "(height, width, 3)" if ndim == 3 else f"({axis}, height, width, 3)"
    raise ValueError(f"{key} is {received}. Send a uint8 RGB array of shape {shape}.")


def encode_decision(decision: Decision) -> dict[str, Any]:
    views = decision.predicted_views  # optional, so an invalid value must not fail the episode
    index = decision.subgoal_index
    return {
        **({} if index is None else {"subgoal_index": int(index)}),
        "actions": np.asarray(decision.waypoints),
        "stop": bool(decision.stop),
        "value": None if decision.value is None else float(decision.value),
        "predicted_views": views if isinstance(views, np.ndarray) else None,
    }


def decode_decision(reply: Any) -> Decision:
    """Convert a Decision, a mapping with `actions`, or waypoints. The loop checks the shape."""
    if isinstance(reply, Decision):
        reply = {**vars(reply), "actions": reply.waypoints}
    elif not isinstance(reply, Mapping):
        reply = {"actions": reply}
    actions, value = reply.get("actions"), reply.get("value")
    if actions is None:
        raise AgentError("it gave no actions. Return (H, 3) waypoints of dx m, dy m and dyaw rad")
    views, index = reply.get("predicted_views"), reply.get("subgoal_index")
    try:
        waypoints, value = _convert_to_array(actions), None if value is None else float(value)
        index = None if index is None else operator.index(index)
        return Decision(waypoints, bool(reply.get("stop")), value, views, index)
    except (TypeError, ValueError) as error:
        raise AgentError(f"its reply cannot be decoded: {error}") from error

"""The work units of an offline job. Each runs in a worker and commits one file."""

import contextlib
import functools
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from agents.core.protocol import Agent, AgentError, AgentSpec
from agents.registry import AgentConfig, strip_label
from harness.evaluation.offline.inference_cost import measure_inference_cost
from harness.evaluation.offline.prediction import (
    ChainedPrediction,
    GroundTruthAgent,
    PredictionConfig,
    run_predictions,
)
from harness.evaluation.offline.sampling import OfflineEpisode
from harness.rollout.failure_policy import run_batch_or_singly
from harness.rollout.guarded_agent import GuardedAgent, load_cached_agent
from policies.datasets import Dataset, Trajectory, UnreadableError
from reports.offline.scores import STATIONARY_CONTROL
from scenes.common.atomic_io import write_atomically, write_json
from scenes.common.errors import UserError, require
from scenes.robot.images import decode_image
from scenes.robot.profiles import STEP_S

_SCHEMA = pa.schema(
    {
        "episode_id": pa.string(),
        "unreadable": pa.string(),  # the reason; the columns below are then null
        "predicted": pa.list_(pa.float64()),  # horizon x (forward m, left m, yaw rad), flattened
        "error": pa.string(),
        "chained": pa.string(),
        "view_frame": pa.int32(),  # frames after the start
        "view": pa.binary(),  # PNG
    }
)
_Row = dict[str, Any]


class FeatureModelUnavailableError(UserError):
    """The model for subject consistency cannot be loaded. The other metrics do not need it."""


@dataclass(frozen=True)
class PredictionUnit:
    dataset: Dataset
    agent_config: AgentConfig
    config: PredictionConfig
    episodes: Sequence[OfflineEpisode]
    path: Path


@dataclass(frozen=True)
class ConsistencyUnit:
    """All predictions for the same episodes, so that each recorded frame is encoded once."""

    features: str
    prediction_units: Sequence[PredictionUnit]
    path: Path


def read_agent_spec(agent_config: AgentConfig) -> AgentSpec:
    return _load_agent(agent_config, STEP_S).spec


def run_prediction_unit(unit: PredictionUnit) -> None:
    load_agent = functools.partial(_load_agent, unit.agent_config, unit.config.step_s)
    spec = load_agent().spec
    predictions, rows = _create_predictions(unit, spec)

    def run_batch(scope: str) -> list[_Row]:
        run_predictions(load_agent(scope), predictions)
        return [_build_row(prediction) for prediction in predictions]

    def run_single(index: int, scope: str) -> _Row:
        try:
            run_predictions(load_agent(scope), [predictions[index]])
        except AgentError as error:  # the path stays at its last pose
            return _build_row(predictions[index], str(error) or "it failed")
        return _build_row(predictions[index])

    batch_function = run_batch if len(predictions) > 1 and spec.batched else None
    rows += run_batch_or_singly("episodes", len(predictions), batch_function, run_single)
    with write_atomically(unit.path) as temporary_path:
        pq.write_table(pa.Table.from_pylist(rows, _SCHEMA), temporary_path)


def run_cost_unit(unit: PredictionUnit) -> None:
    agent = _load_agent(unit.agent_config, unit.config.step_s, "cost")
    predictions, cost = _create_predictions(unit, agent.spec)[0], {}
    if predictions and not agent.spec.privileged:
        with contextlib.suppress(AgentError):  # the prediction units count its errors
            observation = predictions[0].build_observation(wants_views=False)
            cost = measure_inference_cost(agent, observation, "://" not in unit.agent_config.name)
    write_json(unit.path, cost)


def run_consistency_unit(unit: ConsistencyUnit) -> None:
    """Write the cosine similarities between the features of predicted and recorded views."""
    encode_views, first = _load_feature_model(unit.features), unit.prediction_units[0]
    trajectories = load_trajectories(first.dataset, first.episodes)[0]
    episodes = {episode.episode_id: episode for episode in first.episodes}

    @functools.cache
    def encode_recorded(episode_id: str, offset: int) -> np.ndarray:
        episode = episodes[episode_id]
        return encode_views([trajectories[episode.trajectory].view(episode.frame + offset)])[0]

    scores = []
    for source in unit.prediction_units:
        for row in read_rows(source.path, with_views=True):
            if row["view"]:
                horizon, episode_id = source.config.horizon, row["episode_id"]
                predicted = encode_views([decode_image(row["view"])])[0]
                for name, features, offset in (
                    (source.agent_config.name, predicted, row["view_frame"]),
                    (STATIONARY_CONTROL, encode_recorded(episode_id, 0), horizon),
                ):
                    similarity = float(features @ encode_recorded(episode_id, offset))
                    scores.append([name, horizon, episode_id, similarity])
    write_json(unit.path, {"scores": scores})


def read_rows(path: Path, with_views: bool = False) -> list[_Row]:
    columns = [name for name in _SCHEMA.names if with_views or name != "view"]
    try:
        with pq.ParquetFile(path) as file:
            return file.read(columns, use_threads=False).to_pylist()
    except (pa.ArrowException, OSError) as error:
        raise UserError(f"{path} is damaged ({error}). Delete it and run again.") from error


def load_trajectories(
    dataset: Dataset, episodes: Sequence[OfflineEpisode]
) -> tuple[dict[str, Trajectory], dict[str, str]]:
    """Return the readable trajectories of `episodes` by name, and the reasons for the others."""
    names = {episode.trajectory for episode in episodes}
    partitions = [dataset.read(i, only=names) for i in {e.partition_index for e in episodes}]
    trajectories = {t.name: t for partition in partitions for t in partition.trajectories}
    return trajectories, dict(entry for partition in partitions for entry in partition.unreadable)


def _create_predictions(
    unit: PredictionUnit, spec: AgentSpec
) -> tuple[list[ChainedPrediction], list[_Row]]:
    """Return a prediction for each readable episode of `unit`, and a row for each other one."""
    trajectories, reasons = load_trajectories(unit.dataset, unit.episodes)
    predictions, rows = [], []
    for episode in unit.episodes:
        try:
            if (trajectory := trajectories.get(episode.trajectory)) is None:
                raise UnreadableError(reasons[episode.trajectory])
            predictions.append(ChainedPrediction(episode, trajectory, spec, unit.config))
        except UnreadableError as error:
            rows.append({"episode_id": episode.episode_id, "unreadable": str(error)})
    return predictions, rows


def _build_row(prediction: ChainedPrediction, error: str | None = None) -> _Row:
    row: _Row = {"episode_id": prediction.episode.episode_id}
    if scored_view := prediction.select_scored_view():
        (offset, view), buffer = scored_view, io.BytesIO()
        try:
            prediction.get_recorded_view(offset)
        except UnreadableError as reason:
            return row | {"unreadable": str(reason)}
        Image.fromarray(view).save(buffer, "PNG", compress_level=1)
        row.update(view_frame=offset, view=buffer.getvalue())
    path = prediction.interpolate_path().ravel()
    return row | {"predicted": path, "error": error, "chained": prediction.get_chain_mode()}


def _load_agent(agent_config: AgentConfig, step_s: float, scope: str = "") -> Agent:
    if strip_label(agent_config.name).lower() == "oracle":
        return GroundTruthAgent(step_s)
    spec = load_cached_agent(agent_config, evict_others=True).spec  # a sweep has many large agents
    require(
        not spec.privileged,
        f"{agent_config.name} needs the map, which recordings lack. Use harness.closed_loop.",
    )
    return GuardedAgent(agent_config, scope)


@functools.cache
def _load_feature_model(name: str) -> Callable[[list[np.ndarray]], np.ndarray]:
    from policies.features import DinoEncoder  # imports torch

    try:
        return DinoEncoder(name)
    except UserError as error:
        raise FeatureModelUnavailableError(str(error)) from error

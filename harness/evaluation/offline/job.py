"""The offline job: check the agents against the dataset, run the predictions, and report."""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from agents.core.protocol import AgentSpec
from agents.registry import AgentConfig, get_option_names
from harness.evaluation.offline import work_units
from harness.evaluation.offline.options import OfflineOptions, expand_cem_sweep, select_episodes
from harness.evaluation.offline.prediction import PredictionConfig, interval_to_frames
from harness.evaluation.offline.results import UnitGrid, write_results
from harness.evaluation.offline.work_units import ConsistencyUnit, PredictionUnit, read_rows
from harness.jobs.execution_config import ExecutionConfig
from harness.jobs.pool import JobStage, WorkerPool
from harness.jobs.runner import Job, run_job
from harness.rollout.failure_policy import FailureTracker, raise_if_all_failed
from harness.rollout.guarded_agent import can_assign_gpus
from harness.versions import get_versions
from policies.datasets import Dataset
from policies.datasets.simulated import SimulatedDataset
from scenes.cache import hash_values
from scenes.common.atomic_io import write_json
from scenes.common.errors import UserError, require
from scenes.source_code import fingerprint_source

FORMAT_VERSION = 1
METADATA_FILE = "offline.json"
_EPISODES_PER_UNIT = 8
_SPACING_TOLERANCE = 1.5
_SCORING_PACKAGES = ("harness/evaluation/offline", "harness/rollout", "policies", "scenes/robot")


def score_offline(
    agents: Sequence[AgentConfig],
    options: OfflineOptions,
    output_directory: Path | None,
    execution_config: ExecutionConfig,
) -> str | None:
    """Start or resume the scoring of `agents`. Return the terminal summary, or None if other shards
    have pending units. A simulated dataset's robot replaces that of `agents`."""
    return run_job(_OfflineJob(agents, options, output_directory), execution_config)


class _OfflineJob(Job[str]):
    def __init__(
        self, agents: Sequence[AgentConfig], options: OfflineOptions, directory: Path | None
    ) -> None:
        agents = expand_cem_sweep(agents, options.cem_sweep)
        dataset, self._selection = select_episodes(options)
        self._options, self._dataset, self._requested_directory = options, dataset, directory
        self._agents = [_adapt_to_dataset(agent, dataset) for agent in agents]
        self._configs = [
            PredictionConfig(
                h, options.goal_offset or h, dataset.step_s, options.chain, options.seed
            )
            for h in sorted(set(options.horizons))
        ]
        self._grid: UnitGrid = {}
        self._agent_names: dict[Path, str] = {}  # by the path of a prediction unit
        self._tracker = FailureTracker(self._read_errors)
        self.assign_gpus = can_assign_gpus(agents)

    def prepare_record(self, pool: WorkerPool) -> tuple[Path, dict[str, Any]]:
        specs = pool.map(work_units.read_agent_spec, self._agents)
        self._specs = {agent.name: spec for agent, spec in zip(self._agents, specs)}
        self._metadata = self._build_metadata()
        name = re.sub(r"[^\w.-]+", "_", self._dataset.name)[:40]
        default = Path("runs", f"offline-{name}-{hash_values(self._metadata['settings'])[:8]}")
        self._directory = self._requested_directory or default
        self._parts = self._directory.absolute() / "parts"
        return self._directory / METADATA_FILE, self._metadata

    def iterate_stages(self, pool: WorkerPool, failed_scenes: dict[str, str]) -> Iterator[JobStage]:
        self._parts.mkdir(exist_ok=True)
        for (index, agent), config in itertools.product(enumerate(self._agents), self._configs):
            self._grid[agent.name, config.horizon] = self._split_units(index, agent, config)
        units = [*itertools.chain(*self._grid.values())]
        self._agent_names = {unit.path: unit.agent_config.name for unit in units}
        keep_going = self._options.keep_going
        yield JobStage(
            "Episodes",
            work_units.run_prediction_unit,
            units,
            get_size=lambda unit: len(unit.episodes),
            is_pinned=lambda unit: self._specs[unit.agent_config.name].large,
            on_complete=lambda u: self._tracker.track_unit([] if keep_going else [u.path]),
        )

    def finalize_output(self, pool: WorkerPool, failed_scenes: dict[str, str]) -> str:
        if not self._options.keep_going:  # the tracker ignores jobs with only a few episodes
            for (name, _), units in self._grid.items():
                raise_if_all_failed(name, [e for u in units for _, e in self._read_errors(u.path)])
        paths = self._measure_costs(pool), self._score_consistency(pool)
        summary = write_results(
            self._directory, self._metadata, self._selection, self._grid, *paths
        )
        write_json(self._directory / METADATA_FILE, {**self._metadata, "complete": True})
        return summary

    def handle_error(self, error: UserError) -> None:
        self._tracker.discard_errors(error, self._agent_names)

    def _read_errors(self, path: Path) -> list[tuple[str, str | None]]:
        return [
            (self._agent_names[path], r["error"]) for r in read_rows(path) if not r["unreadable"]
        ]

    def _build_metadata(self) -> dict[str, Any]:
        dataset, specs, agents = self._dataset, self._specs, self._agents
        median_step_m, features = self._selection.compute_median_step_m(), self._options.features
        return {
            "format_version": FORMAT_VERSION,
            "complete": False,
            "notes": [*_check_spacing(dataset.spacing_m, median_step_m), *self._check_leakage()],
            "versions": get_versions(),
            "settings": {
                "data": dataset.fingerprint,
                "episodes": hash_values([e.episode_id for e in self._selection.episodes]),
                "questions": [asdict(config) for config in self._configs],
                "agents": [
                    [a.name, specs[a.name].fingerprint, a.cem_horizon, a.deadline] for a in agents
                ],
                "robot": asdict(agents[0].robot),
                "scoring": fingerprint_source(*_SCORING_PACKAGES),
            },
            "features": None if features.lower() == "none" else features,
            "data": {
                **{key: getattr(dataset, key) for key in ("name", "kind", "step_s", "spacing_m")},
                "trajectories": len(dataset),
                "usual_step_m": median_step_m,
            },
            "agents": {
                a.name: specs[a.name].to_record(dataset.domain) | {"candidates": a.cem_candidates}
                for a in agents
            },
        }

    def _check_leakage(self) -> Iterator[str]:
        """Reject an agent that was trained on these episodes, or yield a note if allowed."""
        episodes, scope = self._selection.episodes, ""
        remedy = "Train on DIR@train and score DIR@test, or DIR@FILE with a list of names"
        if any(episode.scene for episode in episodes):
            scope = "the scenes of "
            remedy = "Make held-out data with python -m harness.generate --split val --push-rate 0"
        for name, spec in self._specs.items():
            leaked = {e.trajectory for e in episodes if spec.training_scenes & set(e.fingerprints)}
            if leaked:
                note = (
                    f"{name} was trained on {scope}{len(leaked):,} of these trajectories "
                    f"({', '.join(sorted(leaked)[:3])}{', ...' * (len(leaked) > 3)})."
                )
                message = f"{note} {remedy}; or pass --allow-training-data."
                require(self._options.allow_training_data, message)
                yield f"{note} Its errors say nothing about new data."

    def _split_units(
        self, agent_index: int, agent: AgentConfig, config: PredictionConfig
    ) -> list[PredictionUnit]:
        agent, units = _set_plan_length(agent, self._specs[agent.name], config), []
        for start in range(0, len(self._selection.episodes), _EPISODES_PER_UNIT):
            episodes = self._selection.episodes[start : start + _EPISODES_PER_UNIT]
            path = self._parts / f"agent{agent_index}-h{config.horizon}-{start:07d}.parquet"
            units.append(PredictionUnit(self._dataset, agent, config, episodes, path))
        return units

    def _measure_costs(self, pool: WorkerPool) -> dict[tuple[str, int], Path]:
        """Return each agent and horizon's cost file, measured in a new worker with no other."""
        paths: dict[AgentConfig, Path] = {}  # only a planner's config depends on the horizon
        for unit, *_ in self._grid.values():
            path = paths.setdefault(unit.agent_config, unit.path.with_suffix(".cost.json"))
            if not path.exists():
                pool.stop_workers()
                pool.map(work_units.run_cost_unit, [replace(unit, path=path)])
        return {key: paths[units[0].agent_config] for key, units in self._grid.items()}

    def _score_consistency(self, pool: WorkerPool) -> list[Path]:
        """Return the subject consistency files, or none if there is no feature model."""
        if (features := self._metadata["features"]) is None:
            return []
        stem = f"views-{hash_values(features)[:8]}"
        units = [
            ConsistencyUnit(features, group, self._parts / f"{stem}-{index:06d}.json")
            for index, group in enumerate(zip(*self._grid.values()))
            if any(row["view_frame"] for unit in group for row in read_rows(unit.path))
        ]
        pool.stop_workers()  # frees the agents' memory
        try:
            pool.run_stage(JobStage("Comparing views", work_units.run_consistency_unit, units))
        except work_units.FeatureModelUnavailableError as error:
            note = f"Subject consistency is left blank. {error} The same command then adds it."
            self._metadata["notes"].append(note)
            return []
        return [unit.path for unit in units]


def _adapt_to_dataset(agent: AgentConfig, dataset: Dataset) -> AgentConfig:
    """Return `agent` with the robot of `dataset`, and its spacing unless the user gave one."""
    if isinstance(dataset, SimulatedDataset):
        agent = replace(agent, robot=dataset.robot)
    if "waypoint_spacing" not in get_option_names(agent.name) or agent.waypoint_spacing:
        return agent
    require(
        dataset.spacing_m,
        f"{agent.name} works in waypoint units, and the spacing of {dataset.directory} is unknown. "
        "Give --spacing-m, the typical distance between its frames.",
    )
    return replace(agent, waypoint_spacing=dataset.spacing_m)


def _set_plan_length(agent: AgentConfig, spec: AgentSpec, config: PredictionConfig) -> AgentConfig:
    """Return `agent` with plans that end at the goal frame, where a planner computes its cost."""
    if "cem_horizon" not in get_option_names(agent.name) or agent.cem_horizon:
        return agent
    stride = interval_to_frames(spec.waypoint_interval_s, spec, config.step_s)
    return replace(agent, cem_horizon=min(math.ceil(config.goal_offset / stride - 1e-6), 64))


def _check_spacing(spacing_m: float | None, median_step_m: float) -> Iterator[str]:
    if spacing_m and not 1 / _SPACING_TOLERANCE < median_step_m / spacing_m < _SPACING_TOLERANCE:
        yield (
            f"The waypoint spacing is {spacing_m:g} m, but the median recorded step is "
            f"{median_step_m:.3g} m. Check that the poses are in metres, or give --spacing-m."
        )

"""The closed-loop job: every agent runs the same episodes, and each step is recorded."""

import logging
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from agents.core.protocol import OTHER_DOMAIN, AgentSpec
from agents.live import LiveAgentConfig
from agents.registry import AgentConfig
from harness.evaluation.closed_loop import work_units
from harness.evaluation.closed_loop.superseded_runs import archive_superseded_run
from harness.evaluation.closed_loop.trace_writer import run_evaluation_unit
from harness.evaluation.closed_loop.training_scenes import find_training_scenes, get_standing
from harness.evaluation.replay_video import GOAL_CAMERAS_FILE
from harness.jobs.errors import require_usable_scene
from harness.jobs.execution_config import ExecutionConfig
from harness.jobs.output_directory import create_metadata_lock
from harness.jobs.placements import PLACEMENTS_DIRECTORY, describe_placements, read_placements
from harness.jobs.pool import JobStage, WorkerPool
from harness.jobs.renderers import RENDERERS_DIRECTORY, read_renderers
from harness.jobs.runner import Job, run_job
from harness.rollout.failure_policy import FailureTracker, raise_if_all_failed
from harness.rollout.guarded_agent import can_assign_gpus, load_cached_agent
from harness.task.episode_plan import EpisodePlan
from harness.task.episodes import Episode
from harness.task.provenance import find_domains
from harness.task.simulator_cache import get_task_identity
from harness.task.stress import CONDITIONS
from harness.versions import get_versions
from reports import run_format
from scenes.cache import hash_values
from scenes.common.atomic_io import write_json
from scenes.common.errors import UserError, require
from scenes.source_code import fingerprint_source

_TRACE_DIRECTORIES = (run_format.TRACES, run_format.CONTROLS, run_format.STRESS)


@dataclass
class EvaluationJob(Job[tuple[Path, str]]):
    """Its result is the report's path and a summary. Controls and sweeps can be added later."""

    config: work_units.EvaluationConfig
    plan: EpisodePlan
    agents: Sequence[AgentConfig]
    options: work_units.EvaluationOptions
    out: Path | None
    is_sharded: bool = False

    def __post_init__(self) -> None:
        self.assign_gpus = can_assign_gpus(self.agents)
        self._tracker = FailureTracker(_read_errors)

    def prepare_record(self, pool: WorkerPool) -> tuple[Path, dict[str, Any]]:
        config, plan, latency_models = self.config, self.plan, self.options.latency_models
        self._specs = dict(zip(self.agents, pool.map(_read_agent_spec, self.agents)))
        specs = {agent.name: spec for agent, spec in self._specs.items()}
        overlaps = find_training_scenes(pool, plan, specs)
        self._notes = list(self._check_agents(specs, overlaps))
        optional = {
            "realtime": bool(latency_models),
            "thinking": {name: model.get_identity() for name, model in latency_models.items()},
            "deadlines": {agent.name: agent.deadline for agent in self.agents if agent.deadline},
        }
        sources = [
            "harness/evaluation/closed_loop",
            *["agents/core"] * bool(plan.subgoal_spacing_m),
        ]
        settings = {
            **asdict(config),
            **plan.get_settings(),
            **get_task_identity([*plan.scenes], config.simulator, *sources),
            "agents": [(name, spec.fingerprint) for name, spec in specs.items()],
            **{key: value for key, value in optional.items() if value},
        }
        domains = find_domains(plan.scenes)
        self._record: dict[str, Any] = {
            "format_version": run_format.FORMAT_VERSION,
            "complete": False,
            "agents": {
                name: spec.to_record(OTHER_DOMAIN)
                | {"standing": get_standing(spec, domains, bool(overlaps[name]))}
                for name, spec in specs.items()
            },
            "benchmark": plan.benchmark,
            "left_out": plan.excluded,
            "scene_sources": {scene.name: scene.to_json() for scene in plan.scenes},
            "versions": get_versions(config.simulator),
            "settings": settings,
        }
        title = "-".join(re.sub(r"[^\w.]+", "_", name) for name in specs)[:80].strip("._")
        self.directory = self.out or Path("runs", f"{title}-{hash_values(settings)[:8]}")
        if any(isinstance(agent, LiveAgentConfig) for agent in self.agents):
            archive_superseded_run(self.directory, self._record)
        return self.directory / run_format.METADATA_FILE, self._record

    def _check_agents(
        self, specs: dict[str, AgentSpec], overlaps: dict[str, list[str]]
    ) -> Iterator[str]:
        """Yield a note for each agent with training scenes in `overlaps`, if that is allowed."""
        protocol = self.config.protocol
        for name, spec in specs.items():
            require(
                spec.can_stop or not protocol.agent_stops,
                f"{name} never stops, so it cannot succeed under the {protocol.name} protocol. "
                "Use --protocol paper.",
            )
            require(
                self.plan.subgoal_spacing_m or not spec.takes_route,
                f"{name} takes a whole route, and these episodes have none. Add --task route.",
            )
            if names := overlaps[name]:
                note = f"{name} was trained on {len(names)} of these scenes, such as {names[0]}."
                if not self.options.allow_training_scenes:
                    raise UserError(f"{note} Use another --split, or --allow-training-scenes.")
                yield note

    def iterate_stages(self, pool: WorkerPool, failed_scenes: dict[str, str]) -> Iterator[JobStage]:
        plan, options, directory = self.plan, self.options, self.directory.absolute()
        self._record.update(self._merge_sweeps())
        units = [*work_units.split_work_units(self.config, plan, self._specs, options, directory)]
        with create_metadata_lock(directory):
            if pending := [unit for unit in units if not unit.is_complete()]:
                names = {each.subdirectory for unit in pending for each in unit.conditions}
                for name in (*names, run_format.FLOORS_DIRECTORY):
                    (directory / name).mkdir(exist_ok=True)
                write_json(directory / run_format.METADATA_FILE, self._record)  # as incomplete
                episodes = [e for unit in units for e in unit.entries if isinstance(e, Episode)]
                if cameras := {e.episode_id: e.goal_photo for e in episodes if e.goal_photo}:
                    write_json(directory / GOAL_CAMERAS_FILE, cameras)
        yield JobStage(
            "Episodes",
            run_evaluation_unit,
            units,
            get_size=lambda unit: len(unit.entries) * len(unit.conditions),
            is_complete=work_units.EvaluationUnit.is_complete,
            is_pinned=lambda unit: unit.conditions[0].is_large,
            on_complete=self._track_unit,
        )

    def _track_unit(self, unit: work_units.EvaluationUnit) -> None:
        if not unit.keep_going:
            self._tracker.track_unit(map(unit.get_trace_path, unit.conditions))

    def _merge_sweeps(self) -> dict[str, Any]:
        """Return the record entries for the stored sweeps and this one, on the same episodes."""
        directory, levels = self.directory, self.options.sweep
        stored = run_format.read_run_metadata(directory)
        if not run_format.list_trace_files(directory, run_format.STRESS):
            stored.update(stress={}, sweep=None)
        sweep = stored.get("sweep")
        if levels:
            episode_count = min(self.options.sweep_episodes, self.plan.episode_count)
            requested = {"episodes": episode_count, "code": fingerprint_source("harness/task")}
            if sweep and sweep != requested:
                raise UserError(
                    f"{directory} holds a sweep of {sweep['episodes']} episodes, made with other "
                    f"--stress-episodes or code. Change --out, or delete its {run_format.STRESS}/."
                )
            sweep = requested
        nominal = self.plan.robot, self.plan.subgoal_spacing_m
        conditions = {s.key: CONDITIONS[s.key].to_record(*nominal) for s in levels if s.key}
        return {"stress": {**stored["stress"], **conditions}, "sweep": sweep}

    def finalize_output(self, pool: WorkerPool, failed_scenes: dict[str, str]) -> tuple[Path, str]:
        # Imported here because every worker imports this module, and none of them draws figures.
        from reports.page import PAGE_FILE, write_report

        pool.request_shutdown()
        plan, record, directory = self.plan, self._record, self.directory
        require_usable_scene(failed_scenes, len(plan.scenes))
        columns = ["agent", "episode_id", "scene", "tier", "goal", "error"]
        traces = run_format.read_traces(directory, columns)
        for name, errors in traces.groupby("agent", sort=False)["error"]:
            if not self.options.keep_going:
                raise_if_all_failed(str(name), errors.fillna("").tolist())
        traces = traces[traces["agent"] == self.agents[0].name]
        opened = {s: entries for s, entries in plan.scenes.items() if s.name not in failed_scenes}
        counts = traces.groupby(["scene", "tier"]).size().to_dict()
        goals = [np.round(goal, 4).tolist() for goal in traces["goal"]]
        record.update(
            complete=True,
            versions=record["versions"] | read_renderers(directory),
            notes=self._notes + replace(plan, scenes=opened).describe_missing_episodes(counts),
            failed_scenes=failed_scenes,
            placements=read_placements(directory),
            episodes_hash=hash_values(list(traces["episode_id"]), goals),
        )
        write_json(directory / run_format.METADATA_FILE, record)
        title = f"\nBenchmark: {plan.benchmark}" if plan.benchmark else ""
        text, renderer = write_report([directory], directory), record["versions"]["renderer"]
        footer = f"{describe_placements(record['placements'], plan.robot)}Renderer: {renderer}"
        return directory / PAGE_FILE, f"{title}\n{text.strip()}\n\n{footer}"

    def handle_error(self, error: UserError) -> None:
        """Discard repeated agent errors, and release an empty run for the corrected command."""
        directory = self.directory
        paths = [p for n in _TRACE_DIRECTORIES for p in run_format.list_trace_files(directory, n)]
        self._tracker.discard_errors(error, paths)
        if not self.is_sharded and not any(map(Path.exists, paths)):
            records = run_format.FLOORS_DIRECTORY, RENDERERS_DIRECTORY, PLACEMENTS_DIRECTORY
            for name in (*_TRACE_DIRECTORIES, *records):
                shutil.rmtree(directory / name, ignore_errors=True)
            for name in (GOAL_CAMERAS_FILE, run_format.METADATA_FILE):
                (directory / name).unlink(missing_ok=True)


def run_evaluation(job: EvaluationJob, execution: ExecutionConfig) -> tuple[Path, str] | None:
    if any(model.kind == "measured" for model in job.options.latency_models.values()):
        # Wall time determines outcomes here, and other workers would increase it.
        if execution.workers and execution.workers > 1:
            message = "Inference latency is measured, so the run uses 1 worker instead of %d."
            logging.getLogger("harness").warning(message, execution.workers)
        execution = replace(execution, workers=1)
    job.is_sharded = execution.shard.count > 1
    return run_job(job, execution)


def _read_agent_spec(agent: AgentConfig) -> AgentSpec:
    return load_cached_agent(agent).spec


def _read_errors(path: Path) -> Iterator[tuple[str, str | None]]:
    table = run_format.read_trace_file(path, ["agent", "error"])
    return zip(table["agent"].to_pylist(), table["error"].to_pylist())

"""DAgger for the scout: roll out, label every step, train on all samples so far, and repeat."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch

from agents.dagger import AnnotatedDecision, DaggerAgent
from agents.fingerprint import fingerprint_agent_source
from harness.datasets.generation import compute_clearance_maps
from harness.jobs.errors import (
    attribute_errors_to_scene,
    describe_failed_scenes,
    require_usable_scene,
)
from harness.jobs.output_directory import create_metadata_lock, describe_changed_settings
from harness.jobs.pool import JobStage, WorkerPool
from harness.jobs.progress import report_already_done, show_progress
from harness.jobs.runner import Job
from harness.rollout.loop import run_episodes
from harness.task.episodes import TIERS
from harness.task.protocols import TaskProtocol
from harness.task.provenance import get_domain
from harness.task.simulator_cache import get_task_identity, open_cached_scene
from harness.versions import get_versions
from policies.navwam.checkpoint import load_checkpoint, read_config, save_checkpoint
from policies.navwam.config import MODELS, NavwamConfig
from policies.scout import dagger_dataset
from policies.scout.dagger_dataset import concatenate_samples, label_episode
from policies.scout.denoiser_training import train_denoiser
from policies.scout.network import ScoutNetwork
from policies.scout.perception_training import load_perception
from policies.training import provenance
from policies.training.presets import Schedule
from policies.weights import MODEL_FILE, SCOUT_MODEL, find_checkpoint
from scenes.cache import hash_file, hash_values
from scenes.catalog import SceneRef
from scenes.common.atomic_io import read_json, write_json
from scenes.common.errors import require
from scenes.robot.profiles import Robot

_FORMAT_VERSION = 1
_RECORD_FILE, _SAMPLES_DIRECTORY = "practice.json", "lessons"
_TIERS = ("ahead", "turn", "turn", "hidden", "ahead", "turn", "hidden", "far")
_MAX_TIME_S = 45.0  # later steps of a long search add no new states
_PROTOCOL = TaskProtocol("practice", agent_stops=False, contact_fails=True, radius_m=0.6)
_SAMPLE_INDEPENDENT_SETTINGS = ("model", "steps", "init", "code", "task", "habitat_sim")
_BATCH_SIZE = 256
_SCRATCH_RATE, _FINE_TUNING_RATE = 0.004, 0.0002  # learning rates
_SOURCE_PATHS = ("harness/training", "harness/datasets")


@dataclass(frozen=True)
class DaggerConfig:
    model: str
    simulator: str
    robot: Robot
    rounds: int
    episodes: int  # in each scene
    steps: int  # of training, in each round
    seed: int
    tiers: tuple[str, ...]


@dataclass(frozen=True)
class _DaggerUnit:
    config: DaggerConfig
    scene: SceneRef
    round_index: int
    checkpoint: Path
    path: Path


@dataclass
class DaggerJob(Job[str]):
    """With `lessons_from`, it trains on that job's samples instead of collecting any."""

    config: DaggerConfig
    scenes: Sequence[SceneRef]
    perception_path: Path
    init: str | None
    lessons_from: Path | None
    out: Path | None

    def prepare_record(self, pool: WorkerPool) -> tuple[Path, dict[str, Any]]:
        config, self._summary = self.config, ""
        self._denoiser_path = _find_initial_denoiser(config.model, self.perception_path, self.init)
        settings = {
            **asdict(config),
            "senses": hash_file(self.perception_path),
            "init": self._denoiser_path and hash_file(self._denoiser_path),
            "code": fingerprint_agent_source(),
            **get_task_identity(self.scenes, config.simulator, *_SOURCE_PATHS),
        }
        if self.lessons_from:
            _check_sample_source(self.lessons_from, settings)
            settings["lessons_from"] = hash_file(self.lessons_from / MODEL_FILE)
        self._initial_state = self._initialize_network()
        self._directory = self.out or Path("runs", f"{config.model}-{hash_values(settings)[:8]}")
        self._record = {
            "format_version": _FORMAT_VERSION,
            "lessons_version": dagger_dataset.VERSION,
            "versions": get_versions(config.simulator),
            "settings": settings,
        }
        return self._directory / _RECORD_FILE, self._record

    def _initialize_network(self) -> tuple[NavwamConfig, dict[str, Any], dict[str, Any]]:
        """Return the config, weights and training history of the first round's checkpoint."""
        torch.manual_seed(self.config.seed)
        perception, perception_config, history = load_perception(self.perception_path)
        step_m, step_rad = self.config.robot.step_limits
        config = replace(MODELS[self.config.model], camera=perception_config.camera)
        network = ScoutNetwork(replace(config, step_m=step_m, step_rad=step_rad))
        if self._denoiser_path:
            initial_network, denoiser_history = load_checkpoint(self._denoiser_path)
            network.load_state_dict(initial_network.state_dict())
            history = provenance.merge_records(denoiser_history, history)
        network.senses = perception
        return network.config, network.state_dict(), history

    def iterate_stages(self, pool: WorkerPool, failed_scenes: dict[str, str]) -> Iterator[JobStage]:
        config, scenes, directory = self.config, self.scenes, self._directory
        checkpoints = [directory / f"round-{n}.safetensors" for n in range(config.rounds)]
        with create_metadata_lock(directory):
            if (directory / MODEL_FILE).exists():
                report_already_done("Rounds", config.rounds)
                return
            (directory / _SAMPLES_DIRECTORY).mkdir(exist_ok=True)
            save_checkpoint(checkpoints[0], *self._initial_state)
        source = (self.lessons_from or directory) / _SAMPLES_DIRECTORY
        collected: list[_DaggerUnit] = []
        for index, (start, end) in enumerate(pairwise([*checkpoints, directory / MODEL_FILE])):
            assigned = scenes[index :: config.rounds] or scenes
            units = [
                _DaggerUnit(config, scene, index, start.absolute(), source / f"{index}-{n:06d}.npz")
                for n, scene in enumerate(dict.fromkeys([*assigned, *scenes]))
            ]
            # The other scenes are a fallback for a round in which every assigned scene fails.
            for batch in (units[: len(assigned)], units[len(assigned) :]):
                stage = JobStage(f"Round {index + 1}", _collect_samples, batch, is_barrier=True)
                if not self.lessons_from:
                    yield stage
                for unit in stage.list_pending_units():
                    failed_scenes.setdefault(unit.scene.name, f"{unit.path} is missing.")
                if written := [unit for unit in batch if unit.path.exists()]:
                    collected += written
                    break
            else:
                require_usable_scene(failed_scenes, len(scenes))
            pool.stop_workers()  # training needs their memory
            self._summary = ""  # of the last round, if this process trains it
            with create_metadata_lock(directory):  # one shard trains, and the others wait
                if not end.exists():
                    record = {**self._record, "failed_scenes": failed_scenes}
                    write_json(directory / _RECORD_FILE, record)
                    self._summary = self._train_round(index, start, end, collected)

    def _train_round(
        self, round_index: int, input_path: Path, output_path: Path, units: Sequence[_DaggerUnit]
    ) -> str:
        config, (network, history) = self.config, load_checkpoint(input_path)
        assert isinstance(network, ScoutNetwork)
        samples = concatenate_samples([dagger_dataset.read_samples(unit.path) for unit in units])
        learning_rate = _FINE_TUNING_RATE if self._denoiser_path else _SCRATCH_RATE
        seed = config.seed * config.rounds + round_index
        schedule = Schedule(config.steps, _BATCH_SIZE, learning_rate, seed)
        means: Counter[str] = Counter()
        tail_steps = max(config.steps // 10, 1)
        with show_progress("Training steps", config.steps) as advance:
            for step, losses in enumerate(train_denoiser(network, samples, schedule)):
                if step >= config.steps - tail_steps:
                    means.update({name: loss / tail_steps for name, loss in losses.items()})
                advance(1)
        stage = {**asdict(schedule), "lessons": len(samples.memory), "errors": dict(means)}
        stage["domain"] = get_domain(unit.scene for unit in units)
        scenes, robot = [unit.scene.get_fingerprint() for unit in units], config.robot.name
        history = provenance.add_dagger_stage(history, stage, scenes, robot, config.simulator)
        save_checkpoint(output_path, network.config, network.state_dict(), history)
        return f"Trained on {len(samples.memory):,} steps; the loss is {means['loss']:.3f}.\n"

    def finalize_output(self, pool: WorkerPool, failed_scenes: dict[str, str]) -> str:
        record = read_json(self._directory / _RECORD_FILE, _FORMAT_VERSION)
        command = f"python -m harness.closed_loop --agent scout --checkpoint {self._directory}"
        failures = describe_failed_scenes(record.get("failed_scenes", {}))
        return f"{failures}{self._summary}Try it with:\n  {command}"


def _find_initial_denoiser(model: str, perception_path: Path, init: str | None) -> Path | None:
    """Return the checkpoint whose denoiser is fine-tuned, or None for random weights."""
    remedy = f"Give --init a checkpoint of {model}, or none for random weights."
    if init is None:
        if read_config(perception_path).name == model:
            return perception_path
        require(model == SCOUT_MODEL, f"{model} has no shipped weights to fine-tune. {remedy}")
        return find_checkpoint(model)
    if init.lower() == "none":
        return None
    checkpoint = find_checkpoint(init)
    name = read_config(checkpoint).name
    require(name == model, f"--init {init} is {name}, and --model is {model}. {remedy}")
    return checkpoint


def _check_sample_source(directory: Path, settings: dict[str, Any]) -> None:
    """Check that `directory` fits `settings`. Like a dataset, its samples outlive their code."""
    require(
        (directory / MODEL_FILE).is_file() and (directory / _RECORD_FILE).is_file(),
        f"{directory} is not a finished job of harness.practise. Check --lessons-from.",
    )
    stored = read_json(directory / _RECORD_FILE, _FORMAT_VERSION)
    is_from_0_4 = stored["versions"]["navwam-harness"] == "0.4.0"  # it recorded no lessons_version
    require(
        stored.get("lessons_version", int(is_from_0_4)) == dagger_dataset.VERSION,
        f"The samples in {directory} describe another release's memory. Drop --lessons-from.",
    )
    ignored = {key: settings.get(key) for key in _SAMPLE_INDEPENDENT_SETTINGS}
    stored_settings = {"tiers": list(TIERS), **stored["settings"], **ignored}
    changed = describe_changed_settings(stored_settings, settings)
    require(not changed, f"{directory} has other settings ({changed}). Give the same ones.")


def _collect_samples(unit: _DaggerUnit) -> None:
    config, round_index = unit.config, unit.round_index
    with attribute_errors_to_scene(unit.scene.name):
        simulator, sampler = open_cached_scene(config, unit.scene)
        indices = range(round_index * config.episodes, (round_index + 1) * config.episodes)
        tiers = [tier for tier in _TIERS if tier in config.tiers]
        sampled = [sampler.sample(tiers[n % len(tiers)], config.seed, n) for n in indices]
        episodes = [replace(e, time_limit_s=min(e.time_limit_s, _MAX_TIME_S)) for e in sampled if e]
        require(episodes, f"{unit.scene.name} is too small for the tiers. Use other --tiers.")
    agent, parts = DaggerAgent(unit.checkpoint, config.robot, use_teacher=round_index == 0), []
    for rollout in run_episodes(simulator, agent, episodes, _PROTOCOL, config.seed):
        decisions = [each for each in rollout.decisions if isinstance(each, AnnotatedDecision)]
        require(len(decisions) == len(rollout.decisions), f"The scout failed: {rollout.error}")
        memories = np.array([decision.memory for decision in decisions])
        thumbnails = np.array([decision.thumbnails for decision in decisions])
        poses, distances_m = np.array(rollout.state.poses), np.array(rollout.state.distances_m)
        clearance_m = compute_clearance_maps(simulator, poses[:-1])
        part = label_episode(agent.config, memories, thumbnails, poses, distances_m, clearance_m)
        parts.append(part)
    dagger_dataset.write_samples(unit.path, concatenate_samples(parts))

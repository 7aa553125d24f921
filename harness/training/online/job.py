"""Online training: DAgger and then PPO, with rollouts between the optimiser's steps."""

import contextlib
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch

from harness.task.provenance import get_domain
from harness.training.online.collector import Collector
from harness.training.online.config import OnlineConfig, OnlineOptions
from harness.training.online.scene_rotation import SceneRotation
from harness.training.session import TrainingResult, TrainingSession
from policies.mini.training import batches
from policies.mini.training.learner import (
    OnlineBatch,
    OnlineLearner,
    initialize_network,
    replace_encoder,
)
from policies.navwam.checkpoint import read_config
from policies.navwam.config import MODELS, NavwamConfig
from policies.nwm.config import NWM_MINI_NAME
from policies.nwm.mini_training import NwmMiniLearner, TransitionBatch, sample_transition_batch
from policies.training import provenance
from policies.training.loader import BatchSampler
from policies.training.loop import Trainer, make_accelerator
from policies.training.presets import ONLINE_FINE_TUNING_RATE, ONLINE_SCHEDULE, Schedule
from policies.training.wandb_tracker import require_wandb
from policies.weights import find_checkpoint
from scenes.cache import hash_file, hash_values
from scenes.common.errors import require

_MODEL_NAMES = [name for name, config in MODELS.items() if config.backbone == "mini"]
_SAVE_STEPS = 200
_INITIAL_TICKS = 24  # collected before the first step, and again on resuming
_RECENT_FRACTIONS = 0.06, 0.4  # of a batch, during DAgger and during PPO
_MIN_RL_SUCCESS = 0.3  # below this rate the contact penalty would teach it to stand still
_PPO_WEIGHT = 1.0


def train_online(config: OnlineConfig) -> TrainingResult:
    if config.wandb_project:
        require_wandb()
    init_path = find_checkpoint(config.init) if config.init else None
    source = read_config(init_path) if init_path else None
    name, schedule = _resolve_model_name(config.model, source), ONLINE_SCHEDULE
    policy_name = name
    if name == NWM_MINI_NAME:
        config, policy_name = (
            _configure_world_model(config, source),
            _resolve_model_name(None, source),
        )
    elif source and source.backbone == "mini":
        schedule = replace(schedule, learning_rate=ONLINE_FINE_TUNING_RATE)
    schedule = replace(schedule, **config.schedule)
    require(
        init_path or config.init_encoder or config.options.encoder_batch_size,
        "--encoder-batch-size 0 would freeze a random encoder. Add --init, or drop it.",
    )
    accelerator = make_accelerator(schedule.precision)
    torch.manual_seed(schedule.seed)
    network, earlier = initialize_network(policy_name, init_path, config.robot)
    encoder_path = find_checkpoint(config.init_encoder) if config.init_encoder else None
    if encoder_path:
        encoder_record = replace_encoder(network, encoder_path)
        earlier = provenance.merge_records(earlier or encoder_record, encoder_record)
    policy = OnlineLearner(network, is_encoder_frozen=not config.options.encoder_batch_size)
    policy.to(accelerator.device)
    learner = NwmMiniLearner(network) if name == NWM_MINI_NAME else policy

    fingerprints = [scene.get_fingerprint() for scene in config.scenes]
    stage = {**asdict(schedule), **asdict(config.options), "domain": get_domain(config.scenes)}
    record = provenance.add_dagger_stage(
        earlier, stage, fingerprints, config.robot.name, config.simulator
    )
    settings = {
        "config": asdict(learner.network.config),
        "schedule": asdict(schedule),
        "online": asdict(config.options),
        "scenes": hash_values(fingerprints, [scene.hash_settings() for scene in config.scenes]),
        "robot": asdict(config.robot),
        "simulator": config.simulator,
        "init": init_path and hash_file(init_path),
        "init_encoder": encoder_path and hash_file(encoder_path),
    }
    directory = config.output_directory or Path("runs", f"{name}-{hash_values(settings)[:8]}")
    session = TrainingSession(accelerator, learner, schedule, directory, config.wandb_project)
    with contextlib.ExitStack() as stack:

        def create_sampler(trainer: Trainer) -> BatchSampler:
            rng = np.random.default_rng([schedule.seed, trainer.step])
            environments = SceneRotation(config.scenes), config.robot, config.simulator
            collector = Collector(policy, *environments, config.options.envs, rng)
            stack.callback(collector.close)
            sampler = _OnlineSampler(
                collector, network.config, config.options, schedule, trainer.step
            )
            return sampler.sample_policy_batch if learner is policy else sampler.sample_transitions

        return session.run(settings, record, create_sampler, config.save_steps or _SAVE_STEPS)


def _resolve_model_name(model: str | None, source: NavwamConfig | None) -> str:
    name = model or (source.name if source and source.name in _MODEL_NAMES else _MODEL_NAMES[0])
    require(
        name in (*_MODEL_NAMES, NWM_MINI_NAME),
        f"--online trains {' or '.join(_MODEL_NAMES)}, or the world model {NWM_MINI_NAME}, not "
        f"{name}. Change or drop --model.",
    )
    return name


def _configure_world_model(config: OnlineConfig, source: NavwamConfig | None) -> OnlineConfig:
    """Return `config` with a frozen encoder and no PPO. Raise if `source` is not a mini policy."""
    require(
        source and source.backbone == "mini",
        f"{NWM_MINI_NAME} takes its encoder, and the policy of its rollouts, from a checkpoint of "
        f"{' or '.join(_MODEL_NAMES)}. Give one as --init.",
    )
    for option in ("encoder_batch_size", "rl_fraction"):
        require(
            getattr(config.options, option) in (0, getattr(OnlineOptions, option)),
            f"{NWM_MINI_NAME} trains neither the encoder nor the policy. "
            f"Drop --{option.replace('_', '-')}.",
        )
    return replace(config, options=replace(config.options, encoder_batch_size=0, rl_fraction=0))


class _OnlineSampler:
    """Collects the frames that each step is due, and then samples its batch."""

    def __init__(
        self,
        collector: Collector,
        config: NavwamConfig,
        options: OnlineOptions,
        schedule: Schedule,
        step: int,
    ) -> None:
        self._collector, self._config, self._options = collector, config, options
        self._step, self._first_rl_step = step, (1 - options.rl_fraction) * schedule.steps
        self._frames_due = _INITIAL_TICKS * options.envs

    def _collect_frames(self) -> None:
        self._frames_due += self._options.frames_per_step
        while self._frames_due >= self._options.envs:
            self._collector.collect_tick()
            self._frames_due -= self._options.envs

    def sample_transitions(self, size: int, rng: np.random.Generator) -> TransitionBatch:
        self._collect_frames()
        return sample_transition_batch(self._collector.replay, size, rng)

    def sample_policy_batch(self, size: int, rng: np.random.Generator) -> OnlineBatch:
        collector, replay, options = self._collector, self._collector.replay, self._options
        self._collect_frames()
        statistics = collector.compute_statistics()
        uses_rl = self._step >= self._first_rl_step and statistics["success"] >= _MIN_RL_SUCCESS
        self._step += 1
        recent_count = max(int(_RECENT_FRACTIONS[uses_rl] * size), 1)
        policy = batches.sample_policy_batches(replay, size, recent_count, self._config, rng)
        perception = None
        if options.encoder_batch_size:
            perception = batches.sample_perception_batch(replay, options.encoder_batch_size, rng)
        statistics["ppo_weight"] = _PPO_WEIGHT * uses_rl
        return OnlineBatch(*policy, perception, statistics["ppo_weight"], statistics)

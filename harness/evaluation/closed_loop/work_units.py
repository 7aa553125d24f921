"""Split a run into units. A unit is one batch of episodes under several agent conditions."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from agents.core.protocol import AgentSpec
from agents.live import LiveAgentConfig
from agents.registry import AgentConfig
from harness.task.episode_plan import EpisodePlan, EpisodeRequest
from harness.task.episodes import Episode
from harness.task.protocols import TaskProtocol
from harness.task.query_latency import LatencyModel
from harness.task.stress import NO_STRESS, Stress
from reports.run_format import CONTROLS, FLOORS_DIRECTORY, STRESS, TRACES, WRONG_GOAL
from scenes.catalog import SceneRef
from scenes.robot.profiles import Robot

_UNIT_EPISODES = 40
_UNIT_ROUTES = 15  # a batch holds all of its routes' images in memory
_BASELINES = ("random", "forward", "oracle")


@dataclass(frozen=True)
class EvaluationConfig:
    """With the episodes and the agents, these settings determine a run's main traces."""

    simulator: str
    robot: Robot
    protocol: TaskProtocol
    seed: int


@dataclass(frozen=True)
class EvaluationOptions:
    """Optional parts of a run, and its error handling."""

    controls: bool = False
    sweep: Sequence[Stress] = ()
    sweep_episodes: int = 0
    latency_models: Mapping[str, LatencyModel] = field(default_factory=dict)  # empty if time pauses
    keep_going: bool = False
    allow_training_scenes: bool = False


@dataclass(frozen=True)
class AgentCondition:
    agent_config: AgentConfig
    subdirectory: str
    file_stem: str
    is_large: bool = False
    latency_model: LatencyModel | None = None
    control: str | None = None
    stress: Stress = NO_STRESS

    @property
    def is_live(self) -> bool:
        return isinstance(self.agent_config, LiveAgentConfig)

    def derive_condition(self, subdirectory: str, prefix: str, **changes: Any) -> AgentCondition:
        file_stem = f"{prefix}-{self.file_stem}"
        return replace(self, subdirectory=subdirectory, file_stem=file_stem, **changes)

    def select_scene(self, scene: SceneRef) -> AgentCondition:
        model = self.latency_model
        return replace(self, latency_model=model and model.select_scene(scene.name))


@dataclass(frozen=True)
class EvaluationUnit:
    config: EvaluationConfig
    output_directory: Path
    keep_going: bool
    scene: SceneRef
    conditions: list[AgentCondition]
    batch_index: int  # of its episodes, which several units may share
    entries: Sequence[Episode | EpisodeRequest]
    floor_path: Path | None  # set on one unit of each scene

    def get_trace_path(self, condition: AgentCondition) -> Path:
        file_name = f"{condition.file_stem}-{self.batch_index:06d}.parquet"
        return self.output_directory / condition.subdirectory / file_name

    def is_complete(self) -> bool:
        paths = [*map(self.get_trace_path, self.conditions), self.floor_path]
        return all(path.exists() for path in paths if path)


def split_work_units(
    config: EvaluationConfig,
    plan: EpisodePlan,
    specs: Mapping[AgentConfig, AgentSpec],
    options: EvaluationOptions,
    directory: Path,
) -> Iterator[EvaluationUnit]:
    """Yield the run's units. The main traces come first, so that an unfinished run has them."""
    create_unit = functools.partial(EvaluationUnit, config, directory, options.keep_going)
    floors = {s: directory / FLOORS_DIRECTORY / f"{n:05d}.json" for n, s in enumerate(plan.scenes)}
    unit_size = _UNIT_ROUTES if plan.subgoal_spacing_m else _UNIT_EPISODES
    for group in _group_conditions(config.robot, specs, options):
        total = options.sweep_episodes if group[0].subdirectory == STRESS else plan.episode_count
        indices = itertools.count()
        for (scene, entries), count in zip(plan.scenes.items(), _count_first_episodes(plan, total)):
            conditions = [condition.select_scene(scene) for condition in group]
            for batch in itertools.batched(entries[:count], unit_size, strict=False):
                yield create_unit(scene, conditions, next(indices), batch, floors.pop(scene, None))


def _group_conditions(
    robot: Robot, specs: Mapping[AgentConfig, AgentSpec], options: EvaluationOptions
) -> Iterator[list[AgentCondition]]:
    """Yield conditions that share units. Live and large agents have units of their own."""
    latency_models = options.latency_models
    main = [
        AgentCondition(agent, TRACES, f"{index:02d}", spec.large, latency_models.get(agent.name))
        for index, (agent, spec) in enumerate(specs.items())
    ]
    groups = {TRACES: main}
    if options.controls:
        selection = next(iter(specs)).subgoal_selection and "auto"
        baselines = [AgentConfig(name, robot, subgoal_selection=selection) for name in _BASELINES]
        fixed = [AgentCondition(each, CONTROLS, each.name, control=each.name) for each in baselines]
        groups[CONTROLS] = fixed + [
            condition.derive_condition(CONTROLS, WRONG_GOAL, control=WRONG_GOAL)
            for condition, spec in zip(main, specs.values())
            if spec.history or spec.privileged  # the agent receives a goal
        ]
    for stress, condition in itertools.product(options.sweep, main):
        swept = condition.derive_condition(STRESS, f"{stress.key}_{stress.severity}", stress=stress)
        groups.setdefault(f"{STRESS}/{stress.key}", []).append(swept)
    for group, *kind in itertools.product(groups.values(), (True, False), (True, False)):
        if conditions := [each for each in group if [each.is_live, each.is_large] == kind]:
            yield conditions


def _count_first_episodes(plan: EpisodePlan, remaining: int) -> list[int]:
    """Return each scene's part of `remaining` episodes, spread evenly over scenes and tiers."""
    sizes = [len(entries) for entries in plan.scenes.values()]
    if remaining >= plan.episode_count:
        return sizes
    counts = [0] * len(sizes)
    while remaining:
        for index, size in enumerate(sizes):
            increment = min(len(plan.tiers) or 1, size - counts[index], remaining)
            counts[index] += increment
            remaining -= increment
    return counts

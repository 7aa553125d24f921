"""The options of an offline evaluation, and the episodes and agent variants that they select."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from agents.core.protocol import OTHER_DOMAIN
from agents.registry import AgentConfig, get_option_names
from harness.evaluation.offline import sampling
from harness.evaluation.offline.sampling import EPISODE_PRESETS, EpisodeSelection
from policies.datasets import Dataset, describe_unreadable, open_dataset
from policies.datasets.formats import split_source
from policies.datasets.index_files import read_index
from policies.datasets.metadata import METADATA_RANGES
from scenes.common.errors import require

_DEFAULT_EPISODE_COUNT = 200
_RANGES = {name: Field(ge=low, le=high) for name, (low, high) in METADATA_RANGES.items()}


@dataclass(frozen=True)
class OfflineOptions:
    data: str | None = None
    """A dataset in this project's, GNM's or SiT's format. DIR@test or DIR@names.txt is a subset."""
    horizons: tuple[Annotated[int, Field(ge=2, le=64)], ...] = (4, 8)
    """Prediction lengths, in recorded frames."""
    episodes: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    """The number of start frames, spread evenly over trajectories. By default 200."""
    preset: Literal["go_stanford", "sit"] | None = None
    """Fixed episodes from that dataset's test split, as many as the paper has."""
    index: Path | None = None
    """Use the start frames in one of NWM's index files, such as navigation_eval.pkl."""
    goal_offset: Annotated[int, Field(ge=2, le=1000)] | None = None
    """The number of frames from the start to the goal image. By default the horizon."""
    chain: Literal["imagined", "recorded"] = "imagined"
    """The observation after a chunk ends early: the agent's predicted view, or the recorded one."""
    cem_sweep: tuple[Annotated[int, Field(ge=2, le=100_000)], ...] = ()
    """Run each planner with these numbers of candidates. The paper's are 8 32 120 240."""
    features: str = "facebook/dinov2-small"
    """The DINO model for subject consistency: a Hugging Face name, a directory, or none."""
    spacing_m: Annotated[float, _RANGES["spacing_m"]] | None = None
    """The typical distance between recorded frames, which is one of NWM's waypoint units."""
    step_s: Annotated[float, _RANGES["step_s"]] | None = None
    """The time between recorded frames. The GNM and SiT formats do not store it."""
    camera: Annotated[int, _RANGES["camera"]] | None = None
    """Which of SiT's five cameras faces forward. By default 4."""
    allow_training_data: bool = False
    allow_missing: bool = False
    """Continue if trajectories that a preset or an index needs are missing or unreadable."""
    keep_going: bool = False
    """Score an agent that fails repeatedly, instead of stopping."""
    seed: int = 0


def select_episodes(options: OfflineOptions) -> tuple[Dataset, EpisodeSelection]:
    """Open the dataset of `options`, and return it with the episodes to score."""
    require(options.horizons, "--horizons needs at least one number of frames, such as 4 8.")
    lookahead = options.goal_offset or max(options.horizons)
    require(
        lookahead >= max(options.horizons),
        f"--goal-offset is {lookahead}. Use at least the longest horizon, {max(options.horizons)}.",
    )
    require(options.data, "Give --data: GNM or SiT data, or the output of harness.generate.")
    source, count, seed = str(options.data), options.episodes, options.seed
    flags = [f"--{name}" for name in ("episodes", "preset", "index") if getattr(options, name)]
    require(len(flags) < 2, f"{' and '.join(flags)} each select the episodes. Keep one.")
    overrides = {name: getattr(options, name) for name in _RANGES if getattr(options, name)}
    directory, subset = split_source(source)
    if options.index:
        require(not subset, f"--index selects the trajectories. Give --data {directory}")
        rows = read_index(options.index)
        dataset = open_dataset(source, sorted({row.trajectory for row in rows}), **overrides)
        selection = sampling.select_indexed_episodes(dataset, rows, lookahead)
    else:
        if options.preset:
            check_preset_dataset(options.preset, open_dataset(source))
            source, overrides["name"] = f"{directory}@{subset or 'test'}", options.preset
            count, seed = EPISODE_PRESETS[options.preset].episode_count, 0
        dataset, count = open_dataset(source, **overrides), count or _DEFAULT_EPISODE_COUNT
        selection = sampling.sample_offline_episodes(dataset, count, lookahead, seed)
    _check_selection(options, dataset, selection, lookahead)
    return dataset, selection


def check_preset_dataset(preset: str, dataset: Dataset) -> None:
    """Reject another known `dataset`, since `preset` applies its own rate, spacing and domain."""
    kind = EPISODE_PRESETS[preset].kind
    require(dataset.kind == kind, f"--preset {preset} is for {kind} data, not {dataset.kind}.")
    require(
        dataset.domain in (preset, OTHER_DOMAIN),
        f"--preset {preset} does not match {dataset.directory}, which is {dataset.domain}. "
        "Use --episodes instead.",
    )


def _check_selection(
    options: OfflineOptions, dataset: Dataset, selection: EpisodeSelection, lookahead: int
) -> None:
    """Report the trajectories that `selection` lacks, before any agent is loaded."""
    fixed_source, too_short, lines = options.preset or options.index, selection.too_short, []
    if selection.unreadable:
        max_count = len(selection.unreadable) if fixed_source else 10
        lines.append(describe_unreadable(selection.unreadable, len(dataset), max_count))
    if too_short and (options.index or not selection.episodes):
        lines.append(
            f"{len(too_short):,} are too short for {lookahead} more frames without a perturbation: "
            f"{' '.join(too_short[:10])}{' ...' * (len(too_short) > 10)}"
        )
    details = "\n".join(lines)
    require(
        selection.episodes,
        f"{dataset.directory} gives no episode. Use other --data or shorter --horizons.\n{details}",
    )
    require(
        not (fixed_source and details) or options.allow_missing,
        f"{details}\nWithout them these are not the episodes of {fixed_source}. Complete the data, "
        "or pass --allow-missing.",
    )
    if details:
        print(details, file=sys.stderr)


def expand_cem_sweep(agents: Sequence[AgentConfig], counts: Sequence[int]) -> list[AgentConfig]:
    """Return `agents` with each planner repeated as NAME@N for each of the candidate `counts`."""
    planners = [a for a in agents if counts and "cem_candidates" in get_option_names(a.name)]
    require(planners or not counts, "--cem-sweep needs an agent that plans: cosmos_cem or nwm_cem.")
    require(
        not any(planner.cem_candidates for planner in planners),
        "--cem-sweep and --cem-candidates both set the candidate count. Keep one.",
    )
    expanded: list[AgentConfig] = []
    for agent in agents:
        stem = agent.name + ("-" if "@" in agent.name else "@")
        variants = (replace(agent, name=f"{stem}{n}", cem_candidates=n) for n in sorted({*counts}))
        expanded += variants if agent in planners else [agent]
    require(
        len({agent.name for agent in expanded}) == len(expanded),
        "--cem-sweep would give two agents one name. Use labels other than its candidate counts.",
    )
    return expanded

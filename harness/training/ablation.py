"""The supervision ablation: train NavWAM on each set of targets, and score the models offline."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from agents.registry import AgentConfig
from harness.evaluation.offline.job import score_offline
from harness.evaluation.offline.options import OfflineOptions, check_preset_dataset
from harness.jobs.execution_config import ExecutionConfig
from harness.training.config import TrainingConfig
from harness.training.supervised import resolve_model_name, train_model
from policies.datasets import open_dataset
from policies.navwam.config import TARGETS
from policies.training.presets import ModelOptions
from reports.ablation import describe_ablation, summarise_ablation
from scenes.common.errors import require
from scenes.robot.profiles import Robot

TARGET_SETS = {  # the rows of the paper's table
    "views": ("views",),
    "no-value": ("action", "state", "views"),
    "no-views": ("action", "state", "value"),
    "all": TARGETS,
}


def run_ablation(
    config: TrainingConfig,
    seeds: range,
    scoring: OfflineOptions,
    cem_options: Mapping[str, Any],
    execution: ExecutionConfig,
) -> str:
    """Train a model per target set and seed, score them on `scoring.data`, and return a summary."""
    directory, agents = config.output_directory or Path("runs", "ablation"), []
    require(config.model_options.goal != "text", "The ablation uses image goals. Drop --goal text.")
    if scoring.data is not None:  # validated now, and not after hours of training
        dataset = open_dataset(scoring.data)
        if scoring.preset:
            check_preset_dataset(scoring.preset, dataset)
        else:
            _ = dataset.step_s  # raises if the rate is unknown
    for seed in seeds:
        seed_config = replace(config, schedule={**config.schedule, "seed": seed})
        for row, targets in TARGET_SETS.items():
            name, options = f"{row}-{seed}", config.model_options
            if options.init and Path(options.init, f"all-{seeds[0]}").is_dir():
                options = replace(options, model=None, init=str(Path(options.init, name)))
            else:
                options = _select_targets(options, targets)
            checkpoint = directory / name
            train_model(replace(seed_config, model_options=options, output_directory=checkpoint))
            agent, extra = ("navwam", {}) if "action" in targets else ("cosmos_cem", cem_options)
            agents.append(AgentConfig(f"{agent}@{name}", Robot(), str(checkpoint), **extra))
    if scoring.data is None:
        return f"Trained {len(agents)} models. Add --test, or continue with --init {directory}"

    scores = score_offline(agents, scoring, directory / "scores", execution)
    episodes = pd.read_csv(directory / "scores" / "episodes.csv")
    episodes = episodes[episodes["agent"].isin([agent.name for agent in agents])]
    labels = episodes["agent"].str.extract(r"@(?P<row>.+)-(?P<seed>\d+)$")
    table = summarise_ablation(episodes.join(labels), list(TARGET_SETS))
    table.to_csv(directory / "ablation.csv", index=False)
    return f"{scores}\n\n{describe_ablation(table)}\nTable: {directory / 'ablation.csv'}"


def _select_targets(options: ModelOptions, targets: tuple[str, ...]) -> ModelOptions:
    model = resolve_model_name(options)
    require(
        model.startswith("navwam-"),
        f"The ablation removes targets from NavWAM, and {model} is another model. "
        "Give --model navwam-nano, navwam-2b or navwam-tiny.",
    )
    if "action" in targets:
        return replace(options, targets=targets)
    return replace(options, model=model.replace("navwam", "world"), goal=None)

"""python -m harness.diagnostics.foresight: score NavWAM's predicted views and values."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw
from pydantic import Field

from agents.navwam import NavwamAgent
from agents.policy_loader import load_checkpoint_agent
from harness.cli.command import run_command
from harness.diagnostics.view_prediction import ViewComparison, predict_future_view
from harness.jobs.progress import show_progress
from harness.rollout.loop import Rollout, run_episodes
from harness.task.episodes import EpisodeSampler
from harness.task.protocols import PROTOCOLS
from policies.features import DinoEncoder
from policies.mini.view_head import FUTURE_PX
from policies.weights import DEFAULTS
from scenes.catalog import SceneRef, list_scenes
from scenes.common.atomic_io import write_atomically
from scenes.common.errors import require
from scenes.simulators.base import Simulator
from scenes.simulators.factory import open_simulator

FeatureExtractor = Callable[[list[np.ndarray]], np.ndarray]

PREDICTORS = ("predicted", "copy", "mirrored", "stationary")
_TIERS = ("ahead", "turn")
_EPISODES_PER_TIER = 5
_GRID_COLUMNS, _GRID_CELL_PX, _GRID_LABEL_PX = 8, 2 * FUTURE_PX, 80
_GRID_LABELS = ("current", "true future", "predicted", "mirrored\nmotion")


def measure_foresight(
    agent: NavwamAgent, scenes: Sequence[SceneRef], features: FeatureExtractor | None = None
) -> pd.DataFrame:
    """Return one row per closed-loop step. One random step of each episode also has the mean
    squared error of each of PREDICTORS, and its `ViewComparison` in the column `views`.
    """
    config, rows = agent.config, list[dict[str, Any]]()
    predicts_views = "views" in config.targets and config.backbone != "scout"
    with show_progress("Scenes", len(scenes)) as advance:
        for scene_index, scene in enumerate(scenes):
            rng = np.random.default_rng(scene_index)
            with open_simulator(scene.get_path(), "embedded") as sim:
                for rollout in _run_scene(sim, scene.name, agent):
                    steps = list(_list_value_rows(rollout, config.horizon))
                    start_count = len(rollout.state.poses) - config.horizon
                    if predicts_views and start_count > 0:
                        step = int(rng.integers(start_count))
                        views = predict_future_view(agent.network, rollout, step)
                        steps[step].update(_score_views(views, features), views=views)
                    rows += steps
            advance(1)
    return pd.DataFrame(rows)


def _run_scene(sim: Simulator, scene_name: str, agent: NavwamAgent) -> Sequence[Rollout]:
    sampler = EpisodeSampler(sim.scene, scene_name)
    sampled = [sampler.sample(tier, 0, n) for tier in _TIERS for n in range(_EPISODES_PER_TIER)]
    return run_episodes(sim, agent, list(filter(None, sampled)), PROTOCOLS["paper"], 0)


def _list_value_rows(rollout: Rollout, horizon: int) -> Iterator[dict[str, Any]]:
    distances_m = rollout.state.distances_m
    for step, decision in enumerate(rollout.decisions):
        later_m = distances_m[min(step + horizon, len(distances_m) - 1)]
        yield {"distance_m": distances_m[step], "later_m": later_m, "value": decision.value}


def _score_views(views: ViewComparison, features: FeatureExtractor | None) -> dict[str, float]:
    """Return each predictor's mean squared error, and with `features` its subject consistency."""
    images = [views.true, *(getattr(views, name) for name in PREDICTORS)]
    pixels = np.array(images) / 255
    scores = dict(zip(PREDICTORS, np.square(pixels[1:] - pixels[0]).mean((1, 2, 3))))
    if features:
        tokens = features(images)
        scores.update(zip((f"{name} consistency" for name in PREDICTORS), tokens[1:] @ tokens[0]))
    return scores


def save_example_grid(examples: Sequence[ViewComparison], path: Path) -> None:
    """Write a PNG with one column for each of a few `examples`, taken at even intervals."""
    selected = examples[:: max(len(examples) // _GRID_COLUMNS, 1)][:_GRID_COLUMNS]
    pitch_px = _GRID_CELL_PX + 2
    size = _GRID_LABEL_PX + pitch_px * len(selected), pitch_px * len(_GRID_LABELS)
    grid = Image.new("RGB", size, "white")
    for row, label in enumerate(_GRID_LABELS):
        ImageDraw.Draw(grid).text((4, (row + 0.5) * pitch_px), label, "black", anchor="lm")
        for column, example in enumerate(selected):
            image = Image.fromarray(example[row]).resize((_GRID_CELL_PX, _GRID_CELL_PX))
            grid.paste(image, (_GRID_LABEL_PX + column * pitch_px, row * pitch_px))
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as temporary_path:
        grid.save(temporary_path, "PNG")


@dataclass(frozen=True)
class Flags:
    """Compare NavWAM's predictions with the true future, on the ahead and turn tiers."""

    checkpoint: str = DEFAULTS["navwam"]
    scenes: str = "houses"
    """As for harness.closed_loop."""
    split: str = "val"
    houses: Annotated[int, Field(ge=1, le=1000)] = 20
    features: str | None = None
    """A DINO model for subject consistency, such as facebook/dinov2-small."""
    grid: Path | None = None
    """A .png file for examples of the predicted views."""


def _print_view_scores(views: pd.DataFrame) -> None:
    for name in PREDICTORS:
        line = f"  {name}: {-10 * np.log10(views[name].mean()):.1f} dB"
        if (consistency := views.get(f"{name} consistency")) is not None:
            line += f", subject consistency {consistency.mean():.3f}"
            if name != "predicted":
                lead = views["predicted consistency"] - consistency
                line += f" (predicted leads by {lead.mean():.3f}, standard error {lead.sem():.3f})"
        print(line)


def main(flags: Flags) -> None:
    require(
        flags.grid is None or flags.grid.suffix.lower() == ".png",
        f"--grid is {flags.grid}. Give the name of a .png file.",
    )
    agent = load_checkpoint_agent(flags.checkpoint)
    require(
        "value" in agent.config.targets and not agent.config.reads_text,
        f"--checkpoint is {agent.spec.name}, which predicts no value or reads text. Give a NavWAM "
        "checkpoint with image goals.",
    )
    features = DinoEncoder(flags.features) if flags.features else None
    steps = measure_foresight(agent, list_scenes(flags.scenes, flags.split, flags.houses), features)
    require(len(steps), f"{flags.scenes} has no ahead or turn episodes. Give other --scenes.")
    if "predicted" in steps:
        views = steps.dropna(subset="predicted")
        print(
            f"{agent.spec.name}, given the true motion, against the view {agent.spec.horizon} "
            f"steps later at {FUTURE_PX} px, in {len(views):,} episodes"
        )
        _print_view_scores(views)
        if flags.grid:
            save_example_grid(views["views"].tolist(), flags.grid)
            print(f"Examples are in {flags.grid}")
    else:
        print(f"{agent.spec.name} predicts no views.")
    print(f"Mean value by distance to the goal, over {len(steps):,} steps")
    bands = steps["distance_m"].clip(upper=5) // 1
    for metres, value in steps["value"].groupby(bands).mean().items():
        print(f"  from {metres:.0f} m: {value:.3f}")
    rank = steps["value"].corr(-steps["later_m"], "spearman")
    print(f"  rank correlation with the true value: {rank:.2f}")


if __name__ == "__main__":
    run_command(Flags, main)

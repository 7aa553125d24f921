"""Open a scene as far as it can be opened, and sample its episodes and views."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from harness.task.episodes import TIERS, Episode, EpisodeSampler
from scenes.common.errors import UserError
from scenes.files.placement import PlacementOverrides
from scenes.navmesh.navmesh import Navmesh
from scenes.orientation import AmbiguousPlacementError
from scenes.robot.profiles import Robot
from scenes.scene import Scene
from scenes.simulators.view_probe import ViewProbe, ViewQuality

EPISODES_PER_TIER = 10
_RANDOM_VIEW_COUNT = 200
_SAMPLE_VIEW_COUNT = 8


class SampleView(NamedTuple):
    label: str
    pose: tuple[float, ...]
    quality: ViewQuality


@dataclass
class SceneSurvey:
    scene: Scene
    is_guessed: bool  # whether the placement is only the most probable one
    problems: list[str]  # each would stop a run
    navmesh: Navmesh | None = None
    episodes: dict[str, list[Episode]] = field(default_factory=dict)  # by tier
    random_qualities: list[ViewQuality] = field(default_factory=list)
    views: list[SampleView] = field(default_factory=list)

    @property
    def bounds_m(self) -> np.ndarray:
        """The (2, 3) minimum and maximum world coordinates."""
        return self.scene.geometry.boxes[0].reshape(2, 3).astype(float)


def survey_scene(path: Path, robot: Robot, overrides: PlacementOverrides) -> SceneSurvey:
    """Return the survey of `path`. Only a file that cannot be read raises UserError."""
    survey = _open_scene(path, robot, overrides)
    scene, probe, rng = survey.scene, ViewProbe(survey.scene), np.random.default_rng(0)
    try:
        survey.navmesh = scene.navmesh
    except UserError as error:
        survey.problems.append(str(error))
    if survey.navmesh and scene.floor_mask.any():
        points = survey.navmesh.sample_points(rng, _RANDOM_VIEW_COUNT, scene.floor_mask)
        poses = np.column_stack([points, rng.uniform(-math.pi, math.pi, len(points))])
        survey.random_qualities = [probe.classify_pose(pose) for pose in poses]
        survey.episodes = _sample_tiers(scene)
        labelled = _list_episode_poses(survey.episodes) + [("random", tuple(p)) for p in poses]
    else:
        labelled = _list_centre_poses(survey)
    if survey.navmesh and not any(survey.episodes.values()):
        survey.problems.append(
            f"No episode fits {path}: its floor is too small, or its views are blank. "
            "Check --up and --scale, or use a smaller --robot."
        )
    for label, pose in labelled[:_SAMPLE_VIEW_COUNT]:
        survey.views.append(SampleView(label, pose, probe.classify_pose(pose)))
    return survey


def _open_scene(path: Path, robot: Robot, overrides: PlacementOverrides) -> SceneSurvey:
    """Return an empty survey, using the most probable value of each flag that is ambiguous."""
    problems: list[str] = []
    while True:  # each guess sets a flag, which cannot be ambiguous again
        try:
            return SceneSurvey(Scene(path, robot, overrides), bool(problems), problems)
        except AmbiguousPlacementError as error:
            problems.append(str(error))
            overrides = replace(overrides, **error.guess)


def _sample_tiers(scene: Scene) -> dict[str, list[Episode]]:
    sampler = EpisodeSampler(scene, scene.name)
    return {
        tier: [e for index in range(EPISODES_PER_TIER) if (e := sampler.sample(tier, 0, index))]
        for tier in TIERS
    }


def _list_episode_poses(episodes: dict[str, list[Episode]]) -> list[tuple[str, tuple[float, ...]]]:
    """Return labelled starts and goals, of every tier's first episode before any second one."""
    ordered = [each[i] for i in range(EPISODES_PER_TIER) for each in episodes.values() if each[i:]]
    return [
        labelled
        for episode in ordered
        for labelled in (
            (f"{episode.tier} start", episode.start),
            (f"{episode.tier} goal", episode.goal),
        )
    ]


def _list_centre_poses(survey: SceneSurvey) -> list[tuple[str, tuple[float, ...]]]:
    """Return labelled poses whose cameras make a full turn at the centre of the bounding box."""
    centre = survey.bounds_m.mean(0) - [0, survey.scene.robot.camera_height_m, 0]
    yaws = np.linspace(0, math.tau, _SAMPLE_VIEW_COUNT, endpoint=False)
    return [("centre", (*centre, yaw)) for yaw in yaws]

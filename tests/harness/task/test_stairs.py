import numpy as np
import pytest

import scenes
from agents.expert import ExpertAgent
from agents.oracle import Oracle
from harness.rollout.loop import run_episodes
from harness.task.episodes import TIERS, Episode, EpisodeSampler
from harness.task.protocols import make_protocol
from scenes.robot.profiles import PROFILES

LOWER_POSE, UPPER_POSE = (6, 0, 6, 0), (6, 2.04, 6, 0)


@pytest.fixture(scope="module")
def open_two_storey_scene(box_room):
    def open_scene(missing=()):
        steps = [i for i in range(12) if i not in missing]
        stairs = [((1 + 0.3 * i, 1.3 + 0.3 * i), (0, 0.17 * (i + 1)), (0, 1.5)) for i in steps]
        roof = ((0, 8), (4.6, 4.7), (0, 8))
        path = box_room(blocks=[*stairs, ((4.6, 8), (1.94, 2.04), (0, 8)), roof], height=4.5)
        return scenes.open_simulator(path, "embedded", "habitat")

    return open_scene


def test_oracle_traverses_stairs_in_both_directions_on_the_navmesh(open_two_storey_scene):
    simulator = open_two_storey_scene()
    episodes = [
        Episode(str(a), "room", "far", a, b, 150)
        for a, b in ((LOWER_POSE, UPPER_POSE), (UPPER_POSE, LOWER_POSE))
    ]
    for rollout in run_episodes(
        simulator, Oracle(simulator.robot), episodes, make_protocol("paper"), 0
    ):
        poses = np.array(rollout.state.tick_poses)[:, :3]
        assert rollout.state.outcome == "success" and np.ptp(poses[:, 1]) > 2
        assert (
            np.abs([simulator.scene.navmesh.snap_point(pose) for pose in poses] - poses).max()
            < 1e-3
        )
        on_stairs = poses[(poses[:, 0] > 1) & (poses[:, 0] < 4.6) & (poses[:, 2] < 1.3)]
        assert np.abs(on_stairs[:, 1] - np.ceil((on_stairs[:, 0] - 1) / 0.3) * 0.17).max() < 0.18


def test_no_episode_spans_a_broken_staircase_or_starts_on_the_roof(open_two_storey_scene):
    sampler = EpisodeSampler(open_two_storey_scene(missing=(5, 6)).scene, "room")
    episodes = list(filter(None, (sampler.sample(tier, 0, n) for tier in TIERS for n in range(15))))
    heights_m = np.array([[episode.start[1], episode.goal[1]] for episode in episodes])
    upstairs = heights_m > 1.1
    assert (upstairs[:, 0] == upstairs[:, 1]).all() and 0 < upstairs.mean() < 1
    assert heights_m.max() < 2.1


@pytest.mark.parametrize("sliding", [False, True])
@pytest.mark.parametrize("gap_m", [0.62, 0.7])
def test_expert_passes_narrow_gaps_without_contact(box_room, gap_m, sliding):
    walls = [((3.9, 4.1), (0, 2.5), span) for span in ((0, 4), (4 + gap_m, 8))]
    simulator = scenes.open_simulator(box_room(blocks=walls), "embedded")
    episodes = [
        Episode(str(z), "room", "far", (2, 0, z, 0), (6, 0, 8 - z, 0), 60) for z in range(1, 8)
    ]
    expert, protocol = (
        ExpertAgent(PROFILES["diablo"], 4, 0.0),
        make_protocol("habitat", 0.2, sliding),
    )
    states = [rollout.state for rollout in run_episodes(simulator, expert, episodes, protocol, 0)]
    assert all(a.outcome == "success" and not a.contacts for a in states)

import json
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from harness.task.episodes import Episode, EpisodeSampler
from scenes.robot.profiles import Robot
from scenes.scene import Scene
from scenes.simulators.base import CameraPose
from scenes.simulators.embedded import EmbeddedSimulator
from scenes.simulators.view_probe import ViewProbe, ViewQuality
from tests.support.meshes import create_box, write_scene

VOID_POSE, INFORMATIVE_POSE = (4, 0, 5, math.pi), (4, 0, 3, 0)


@pytest.fixture(scope="module")
def open_room(tmp_path_factory):
    """A room of 8 by 6 m that has no wall at z = 6, and is white where x > 5."""
    room = create_box((0, 0, 0), (8, 2.6, 6), ["+z"], cell_m=0.25)
    path = tmp_path_factory.mktemp("room") / "room.glb"
    return Scene(write_scene(path, room, room[..., 0].mean(1) < 5), Robot())


def test_views_are_classified_by_depth_and_texture(open_room):
    expected = {
        VOID_POSE: ViewQuality.VOID,
        (0.3, 0, 3, math.pi / 2): ViewQuality.OCCLUDED,
        (6, 0, 2, -math.pi / 2): ViewQuality.TEXTURELESS,
        INFORMATIVE_POSE: ViewQuality.INFORMATIVE,
    }
    probe = ViewProbe(open_room)
    assert {pose: probe.classify_pose(pose) for pose in expected} == expected
    assert open_room.robot == Robot()


def test_sampled_starts_and_goals_are_not_blank_at_full_resolution(open_room):
    sampler = EpisodeSampler(open_room, "room")
    episodes = [sampler.sample("turn", 0, index, index % 2) for index in range(40)]
    poses = [pose for episode in episodes for pose in (episode.start, episode.goal)]
    views, depths_m = EmbeddedSimulator(open_room).render_with_depth(poses)
    assert (depths_m == 0).mean((1, 2)).max() < 0.5
    assert ((views < 255).any(3) & (depths_m > 0)).mean((1, 2)).min() > 0.01


def test_untextured_scene_is_sampled_and_flagged_but_void_scene_is_not_sampled(tmp_path):
    room = create_box((0, 0, 0), (8, 2.6, 6))
    sampler = EpisodeSampler(Scene(write_scene(tmp_path / "a.glb", room, False), Robot()), "a")
    assert sampler.has_blank_goal(sampler.sample("ahead", 0, 0))
    floor = room[room[..., 1].max(1) == 0]
    sampler = EpisodeSampler(Scene(write_scene(tmp_path / "b.glb", floor), Robot()), "b")
    assert sampler.sample("ahead", 0, 0) is None


def test_goal_photo_is_classified_from_its_own_camera(open_room):
    sampler = EpisodeSampler(open_room, "room")
    episode = Episode("e", "room", "ahead", VOID_POSE, INFORMATIVE_POSE, 30)
    camera = CameraPose((4, 1, 5), (0, 1, 0, 0), 60, 60)
    assert not sampler.has_blank_goal(episode)
    assert sampler.has_blank_goal(replace(episode, goal_photo=camera))


def test_run_flags_imported_blank_goals_and_stores_the_placement(
    open_room, in_process_command, tmp_path
):
    episodes = [
        {
            "episode_id": index,
            "scene_id": str(open_room.path),
            "start_position": [2, 0, 1],
            "start_rotation": [0, 0, 0, 1],
            "goals": [{"position": goal[:3]}],
            "info": {"goal_yaw": goal[3]},
        }
        for index, goal in enumerate([INFORMATIVE_POSE, VOID_POSE])
    ]
    (tmp_path / "episodes.json").write_text(json.dumps({"episodes": episodes}))
    flags = "--agent oracle --sim embedded --workers 1 --episode-file episodes.json --out run"
    output = in_process_command("closed_loop", *flags.split(), cwd=tmp_path)
    assert pd.read_csv(tmp_path / "run/episodes.csv")["blank_goal"].tolist() == [0, 1]
    for text in (output, (tmp_path / "run/report.html").read_text()):
        assert "The goal image is blank in 1 of 2 episodes, such as room/1" in text
    assert "Placement of room: Y up (from glTF's convention), 1 m per unit" in output
    assert "Camera: 1.25 m above the floor" in output
    stored = json.loads((tmp_path / "run/run.json").read_text())["placements"]["room"]
    assert stored["camera_height_m"] == 1.25 and np.array_equal(stored["to_world"], np.eye(3))


def test_dataset_stores_the_placement_of_each_scene(dataset):
    placements = json.loads((dataset / "manifest.json").read_text())["placements"]
    assert [fields["camera_height_m"] for fields in placements.values()] == [0.65, 0.65]

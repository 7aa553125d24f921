import copy
import gzip
import json
import math
import shutil

import gymnasium
import numpy as np
import pandas as pd
import pytest
import tyro

import scenes
from harness import closed_loop
from harness import episodes as export
from harness.cli.episode_flags import EpisodeFlags
from harness.task import episode_file
from harness.task.episode_file import read_episode_file
from harness.task.episode_plan import sample_episodes
from harness.task.episodes import EpisodeSampler
from scenes.common.errors import UserError
from scenes.robot.profiles import Robot
from scenes.simulators.base import CameraPose

WALLS = [
    ((3.9, 4.1), (0, 2.5), (0, 3.8)),
    ((3.9, 4.1), (0, 2.5), (4.2, 8)),
    ((0, 8), (0, 2.5), (6, 6.2)),
]


def make_record(episode_id="0", start=(1, 0, 1), goal=(3, 0, 4), **overrides):
    return {
        "episode_id": episode_id,
        "scene_id": "data/scene_datasets/rooms/room.glb",
        "start_position": start,
        "start_rotation": [0, 0.7071, 0, 0.7071],
        "goals": [{"position": goal, "radius": None}],
        **overrides,
    }


INSTANCE = {
    "episodes": [
        make_record(goals=[], goal_object_id="7", goal_image_id=1, object_category="tv_monitor")
    ],
    "goals": {
        "room_7": {
            "position": [2, 1, 0],
            "view_points": [{"agent_state": {"position": [x, 0, 3]}} for x in (7, 3, 1)],
            "image_goals": [
                {},
                {
                    "position": [2, 1, 2],
                    "rotation": [-0.1, 0, 0, 0.995],
                    "hfov": 90,
                    "image_dimensions": [256, 512],
                },
            ],
        }
    },
}


@pytest.fixture
def write_episode_file(tmp_path, box_room):
    """A function that writes an episode file into habitat-lab's default layout, with one scene."""
    shutil.copytree(box_room(blocks=WALLS).parent, tmp_path / "data/scene_datasets/rooms")

    def write_document(document, name="val.json.gz"):
        path = tmp_path / "data/datasets/val" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(json.dumps(document).encode()))
        return path

    return write_document


def load_episodes(path, **flags):
    return [
        e
        for entries in EpisodeFlags(episode_file=path, **flags).create_plan().scenes.values()
        for e in entries
    ]


def test_habitat_test_episodes_load_with_matching_geodesics(golden):
    directory = golden.parent / "habitat-test-scenes"
    file = read_episode_file(directory / "pointnav-val.json.gz")
    assert sum(map(len, file.episodes.values())) == 100 and file.robot.name == "habitat"
    for scene_id, episodes in file.episodes.items():
        navmesh = scenes.load_navmesh(
            directory / scene_id.split("/")[-1].replace(".glb", ".navmesh")
        )
        for episode in episodes:
            recorded_m = file.recorded_geodesics_m[scene_id, episode.episode_id]
            assert navmesh.geodesic(episode.goal, episode.start) == pytest.approx(
                recorded_m, abs=1e-4
            )


def test_shards_repeated_ids_and_bare_lists_are_read(write_episode_file):
    write_episode_file(
        {"episodes": [make_record(), make_record(info={"difficulty": "easy"})]}, "content/a.json.gz"
    )
    write_episode_file([make_record(5), make_record()], "content/b.json.gz")
    path = write_episode_file({"episodes": []})
    assert sorted(e.episode_id for e in load_episodes(path)) == [
        "room/0",
        "room/0#2",
        "room/0#3",
        "room/5",
    ]
    assert [e.tier for e in load_episodes(path.parent, episodes=2)] == ["unrated", "easy"]
    assert [e.episode_id for e in load_episodes(path, tiers=("easy",))] == ["room/0#2"]
    with pytest.raises(UserError, match=r"tiers of .* are: easy unrated"):
        load_episodes(path, tiers=("ahead",))


def test_quaternions_are_scalar_last_and_sign_invariant(write_episode_file):
    negated = make_record("1", start_rotation=[0, -0.7071, 0, -0.7071])
    with gymnasium.make(
        "NavWAM/ImageNav-v0", episode_file=write_episode_file([make_record(), negated])
    ) as env:
        for _ in range(2):
            assert env.reset()[0]["view"][112, 112].tolist() == [0, 255, 0]  # the wall at x = 0


def test_goal_yaw_matches_habitat_lab_for_integer_ids_and_is_fixed_for_strings(write_episode_file):
    number, text = load_episodes(write_episode_file([make_record(12), make_record("13")]))
    assert number.goal[3] % math.tau == pytest.approx(
        np.random.RandomState(12).uniform(0, math.tau)
    )
    assert text.goal[3] == pytest.approx(0.0373081)  # whatever the process or its hash seed


def test_invalid_episodes_are_reported_and_excluded_from_metrics(
    write_episode_file, in_process_command, tmp_path
):
    invalid = {
        "unreachable": make_record("a", goal=(1, 0, 7)),
        "start_off_navmesh": make_record("b", start=(-3, 0, 1)),
        "goal_off_navmesh": make_record("c", goal=(3, 1.5, 4)),
        "starts_at_goal": make_record("d", goal=(1, 0, 1)),
    }
    path, out = write_episode_file([*invalid.values(), make_record()]), tmp_path / "run"
    in_process_command("closed_loop", "--episode-file", path, "--agent", "oracle", "--out", out)
    excluded = json.loads((out / "run.json").read_text())["left_out"]
    assert excluded == {f"room/{e['episode_id']}": reason for reason, e in invalid.items()}
    assert pd.read_csv(out / "episodes.csv").success.tolist() == [1]
    assert pd.read_csv(out / "summary.csv").spl.notna().all()


def test_a_robot_too_large_for_the_episodes_is_reported_before_they_run(write_episode_file, caplog):
    path = write_episode_file([make_record(), make_record("through the gap", goal=(6, 0, 4))])
    assert len(load_episodes(path)) == 2 and not caplog.text
    with pytest.raises(UserError, match=r"radius 0\.1 m.* not .*radius 0\.27 m.*unreachable: 1"):
        load_episodes(path, robot="diablo")
    assert (
        len(load_episodes(path, robot="diablo", skip_unusable=True)) == 1 and "0.27" in caplog.text
    )


def test_scenes_are_found_by_name_and_missing_ones_are_listed(write_episode_file, tmp_path):
    renamed = make_record(scene_id="hm3d_v0.2/val/00800-room/room.basis.glb")
    path, root = (
        write_episode_file([renamed, make_record(scene_id="gone.glb")]),
        tmp_path / "data/scene_datasets",
    )
    with pytest.raises(UserError, match=r"1 of the 2 scenes .* gone\.glb"):
        load_episodes(path, hm3d_root=root)
    assert len(load_episodes(path, scenes=str(root), skip_unusable=True)) == 1
    assert len(load_episodes(path, scenes=str(root / "rooms/room.glb"))) == 1


def test_instance_goal_uses_its_camera_and_nearest_view_point(write_episode_file):
    (episode,) = load_episodes(path := write_episode_file(INSTANCE))
    assert episode.goal_photo == CameraPose(
        (2, 1, 2), (-0.1, 0, 0, 0.995), 90, pytest.approx(53.13, abs=0.01)
    )
    with gymnasium.make("NavWAM/ImageNav-v0", episode_file=path) as env:
        observation, info = env.reset()
        assert env.unwrapped.robot.name == "habitat-instance"
    assert info["distance_m"] == pytest.approx(2) and info["goal_text"] == "go to the tv monitor"
    assert (
        observation["goal"][50, 112].tolist() == [255, 0, 0]
        and observation["goal"][-1, 112].min() == 255
    )


def test_exported_episodes_round_trip(tmp_path):
    flags = export.Flags(split="dev", houses=2, episodes=8, random_goal_yaw=True, out=tmp_path)
    export.main(flags)
    plan = flags.create_plan()
    sampled = [
        episode
        for ref, entries in plan.scenes.items()
        for episode in sample_episodes(EpisodeSampler(ref.load(plan.robot), ref.name), entries)
    ]
    loaded = {
        episode.episode_id: episode for episode in load_episodes(tmp_path / "episodes.json.gz")
    }
    assert len(loaded) == len(sampled) == 8
    for episode in sampled:
        reloaded = loaded[episode.episode_id]
        assert reloaded.start == pytest.approx(episode.start, abs=1e-12)
        assert {**vars(reloaded), "start": 0} == {**vars(episode), "start": 0}


def test_the_default_is_the_frozen_benchmark():
    plan = EpisodeFlags().create_plan()
    assert (plan.benchmark, plan.episode_count, len(plan.scenes)) == ("houses-v1", 800, 20)
    for same in ({"seed": 3}, {"scenes": "houses"}, {"scenes": "houses-v1", "seed": 3}):
        assert EpisodeFlags(**same).create_plan() == plan
    for other in (
        {"episodes": 801},
        {"robot": "habitat"},
        {"robot": Robot(max_climb_m=0.2)},
        {"random_goal_yaw": True},
    ):
        assert EpisodeFlags(**other).create_plan().benchmark is None
        with pytest.raises(UserError, match="use --scenes houses"):
            EpisodeFlags(scenes="houses-v1", **other).create_plan()
    assert EpisodeFlags(scenes="houses", seed=3).create_plan().benchmark is None


def test_mutated_episode_files_load_or_raise_user_error(
    write_episode_file, mutate_json, monkeypatch
):
    rng, rejected_count = np.random.default_rng(0), 0
    extension = {"format_version": 1, "robot": {"radius_m": 0.1, "height_m": 1.5}}
    extension["rules"] = {"radius_m": 0.2, "sliding": True}
    info = {"difficulty": "easy", "goal_yaw": 1, "time_limit_s": 9, "geodesic_distance": 3}
    point_nav = {
        "episodes": [make_record(info=info)],
        "navwam": extension,
        "content_scenes_path": "{data_path}/x/{scene}",
    }
    for iteration in range(600):
        document = json.loads(json.dumps((point_nav, INSTANCE)[iteration % 2]))
        mutate_json(document, rng)
        path = write_episode_file(document)
        if iteration % 20 == 0:
            path.write_bytes(path.read_bytes()[: rng.integers(100)])
        try:
            assert all(np.isfinite(e.start + e.goal).all() for e in load_episodes(path))
        except UserError:
            rejected_count += 1
    assert 200 < rejected_count < 600
    monkeypatch.setattr(episode_file, "MAX_UNPACKED_BYTES", 200)
    with pytest.raises(UserError, match="unpacks to over"):
        load_episodes(write_episode_file(point_nav))


def make_habitat_env(path, **options):
    return gymnasium.make("NavWAM/ImageNav-v0", episode_file=path, protocol="habitat", **options)


def drive_and_stop(env, distance_m):
    """Return the outcome of stopping after driving `distance_m` forward."""
    env.reset()
    for _ in range(10):
        env.step([[distance_m / 10, 0, 0]])
    return env.step({"waypoints": [[0, 0, 0]], "stop": 1})[4]["outcome"]


def make_straight_episodes(task, height_m=0.0):
    """Return one episode whose nearest goal is 2 m ahead and `height_m` above the floor."""
    facing_goal = {"start_rotation": [0, 1, 0, 0]}
    if task == "point":
        return [make_record(goal=(1, height_m, 3), **facing_goal)]
    document = copy.deepcopy(INSTANCE)
    document["episodes"][0].update(facing_goal)
    for view_point in document["goals"]["room_7"]["view_points"]:
        view_point["agent_state"]["position"][1] = height_m
    return document


def test_view_points_above_the_navmesh_are_reached_from_the_floor(write_episode_file):
    path = write_episode_file(make_straight_episodes("instance", height_m=0.2))
    with make_habitat_env(path, success_radius_m=0.1) as env:
        assert env.reset()[1]["distance_m"] == pytest.approx(2, abs=1e-3)
        assert drive_and_stop(env, 1.95) == "success"
        assert drive_and_stop(env, 1.85) == "wrong_stop"


@pytest.mark.parametrize(("task", "radius_m"), [("point", 0.2), ("instance", 0.1)])
def test_success_radius_defaults_to_task_rules(write_episode_file, task, radius_m):
    path = write_episode_file(make_straight_episodes(task))
    with make_habitat_env(path) as env:
        assert drive_and_stop(env, 2 - radius_m + 0.03) == "success"
        assert drive_and_stop(env, 2 - radius_m - 0.03) == "wrong_stop"
    with make_habitat_env(path, success_radius_m=1.0) as env:
        assert drive_and_stop(env, 1.1) == "success"


def test_the_command_and_an_export_keep_the_tasks_rules(write_episode_file, tmp_path, monkeypatch):
    protocols = []

    def record_protocol(job, _):
        protocols.append((job.config.protocol.radius_m, job.config.protocol.sliding))

    monkeypatch.setattr(closed_loop, "run_evaluation", record_protocol)
    path = write_episode_file([make_record()])
    export.main(export.Flags(episode_file=path, out=tmp_path / "export"))
    for flags in (
        f"--episode-file {path} --protocol habitat",
        f"--episode-file {tmp_path}/export/episodes.json.gz --protocol habitat",
        f"--episode-file {path} --protocol habitat --no-sliding --success-radius 0.5",
        f"--episode-file {path}",
        "--protocol habitat --sliding",
    ):
        closed_loop.main(tyro.cli(closed_loop.Flags, args=flags.split()))
    assert protocols == [(0.2, True), (0.2, True), (0.5, False), (1, False), (1, True)]


def test_options_incompatible_with_episode_file_are_rejected(write_episode_file):
    path = write_episode_file([make_record()])
    with pytest.raises(UserError, match="Drop random_goal_yaw"):
        make_habitat_env(path, random_goal_yaw=True)
    with make_habitat_env(path) as env:
        with pytest.raises(UserError, match="fixed episodes, use episode_id"):
            env.reset(options={"tier": "far"})
        with pytest.raises(UserError, match="no episode 0"):
            env.reset(options={"episode_id": 0})

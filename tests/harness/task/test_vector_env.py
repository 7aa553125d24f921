import contextlib
import pickle

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AutoresetMode

import harness  # noqa: F401
import scenes
from harness.task.benchmark import load_benchmark_episodes
from harness.task.habitat_lab import DiscreteActions
from harness.task.scene_pool import ScenePool
from harness.task.vector_env import ImageNavVectorEnv
from scenes.catalog import create_scene_refs
from scenes.common.errors import UserError
from scenes.files.placement import NO_OVERRIDES
from scenes.robot.profiles import Robot

ENV_ID = "NavWAM/ImageNav-v0"
SETTINGS = {"sim": "embedded", "image_px": 32}
HOUSES = {**SETTINGS, "split": "dev", "houses": 2}
FORWARD = np.array([[0.25, 0, 0]])
TOWARDS_WALL = {"start": (4, 0, 0.7, 0), "goal": (4, 0, 5, 0)}
TOWARDS_GOAL = {"start": (4, 0, 5, 0), "goal": (4, 0, 3.6, 0)}


@pytest.fixture(scope="module")
def room(box_room):
    return {**SETTINGS, "scenes": box_room(), "tiers": "ahead"}


def make_vector_env(*arguments, **settings):
    return contextlib.closing(gymnasium.make_vec(ENV_ID, *arguments, **settings))


@pytest.mark.parametrize(
    ("mode", "protocol"),
    [(AutoresetMode.NEXT_STEP, "paper"), (AutoresetMode.SAME_STEP, "habitat")],
)
def test_vector_env_equals_gymnasiums_wrapper_of_single_envs(backend, mode, protocol):
    settings = {**HOUSES, "sim": backend, "protocol": protocol, "depth": True, "horizon": 2}
    with (
        make_vector_env(5, autoreset_mode=mode, **settings) as native,
        make_vector_env(5, "sync", {"autoreset_mode": mode}, **settings) as reference,
    ):
        assert isinstance(native, ImageNavVectorEnv)
        assert native.metadata["autoreset_mode"] == mode
        assert native.action_space == reference.action_space
        np.testing.assert_equal(native.reset(seed=3), reference.reset(seed=3))
        native.action_space.seed(0)
        end_count = 0
        for _ in range(25):
            actions = native.action_space.sample()
            actual, expected = native.step(actions), reference.step(actions)
            final_observations = [result[4].pop("final_obs", []) for result in (actual, expected)]
            np.testing.assert_equal(*map(list, final_observations))
            for result in (actual, expected):  # rows outside the mask are unspecified
                final_info, mask = result[4].get("final_info", {}), result[2] | result[3]
                final_info.update({key: rows[mask] for key, rows in final_info.items()})
            np.testing.assert_equal(actual, expected)
            assert actual[0] in native.observation_space
            end_count += actual[2].sum()
        assert end_count >= 2 and len(set(actual[4]["scene"])) == 2


def test_observations_are_not_overwritten_by_later_steps(room):
    with make_vector_env(2, **room) as envs:
        first = envs.reset(seed=0)
        for _ in range(40):
            envs.step(np.stack([FORWARD] * 2))
        assert data_equivalence(first, envs.reset(seed=0), exact=True)


def test_disabled_autoreset_resets_only_the_masked_envs(room):
    options = {key: [TOWARDS_WALL[key], (4, 0, 7 - 6 * (key == "goal"), 0)] for key in TOWARDS_WALL}
    with make_vector_env(2, autoreset_mode="Disabled", **room) as envs:
        envs.reset(options=options)
        for _ in range(2):
            observations, _, terminated, _, infos = envs.step(np.stack([FORWARD] * 2))
        assert infos["outcome"].tolist() == ["collision", ""]
        with pytest.raises(ValueError, match=r"environments \[0\] have ended"):
            envs.step(np.stack([FORWARD] * 2))
        after_reset, infos = envs.reset(options={"reset_mask": terminated})
    assert after_reset["odometry"][:, 0] == pytest.approx([0, 0.5])
    assert np.array_equal(after_reset["view"][1], observations["view"][1])
    assert infos["_outcome"].tolist() == [True, False]


def test_invalid_vector_arguments_are_rejected(room):
    with make_vector_env(2, **room) as envs:
        with pytest.raises(gymnasium.error.ResetNeeded):
            envs.step(np.zeros((2, 3)))
        for arguments in ({"seed": [1]}, {"options": {"tier": ["ahead"] * 3}}):
            with pytest.raises(UserError, match="Give 1 or 2"):
                envs.reset(**arguments)
        envs.reset(seed=[1, None])
        for actions, message in [
            (np.zeros((3, 1, 3)), "num_envs=2"),
            (np.zeros((2, 1, 2)), r"shape \(1, 2\)"),
            (np.array([[0, 0, 0], [np.nan, 0, 0]]), "NaN"),
        ]:
            with pytest.raises(ValueError, match=message):
                envs.step(actions)


def test_reward_weights_and_is_success(room):
    weights = {"progress": 2, "success": 10, "collision": -5, "step": -0.1}
    with gymnasium.make(ENV_ID, reward_weights=weights, **room) as env:
        for options, final_reward, is_success in [
            (TOWARDS_WALL, -5, False),
            (TOWARDS_GOAL, 10, True),
        ]:
            _, start_info = env.reset(options=options)
            steps = [env.step(FORWARD) for _ in range(2)]
            *_, terminated, _, info = steps[-1]
            progress_m = start_info["distance_m"] - info["distance_m"]
            assert terminated and info["is_success"] is is_success
            expected = 2 * progress_m + final_reward - 0.2
            assert sum(step[1] for step in steps) == pytest.approx(expected)
            assert env.step(FORWARD)[1] == 0


def test_chosen_poses_determine_the_view_goal_and_depth(room):
    robot = {"camera_height_m": 1.0}
    with gymnasium.make(ENV_ID, depth=True, robot=robot, **room) as env:
        observation, info = env.reset(options=TOWARDS_GOAL)
        assert env.unwrapped.robot == Robot(camera_height_m=1.0, image_px=32)
        with scenes.open_simulator(room["scenes"], "embedded", env.unwrapped.robot) as simulator:
            poses = [(*simulator.scene.navmesh.snap_point(p), 0) for p in TOWARDS_GOAL.values()]
            expected = simulator.render(poses)
        assert DiscreteActions(env).reset()[0]["depth"].shape == (32, 32, 1)
    assert np.array_equal([observation["view"], observation["goal"]], expected)
    assert observation["depth"][16, 16, 0] == pytest.approx(5, abs=1e-3)
    assert info["distance_m"] == pytest.approx(1.4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": (4, 0, 5, 0)}, "both 'start' and 'goal'"),
        ({**TOWARDS_GOAL, "start": (4, 0, 5)}, "four finite numbers"),
        ({**TOWARDS_GOAL, "goal": "kitchen"}, "four finite numbers"),
        ({**TOWARDS_GOAL, "goal": (4, 0, 0, 0)}, "nearest navigable point"),
        ({**TOWARDS_GOAL, "goal": (400, 0, 0, 0)}, "in metres"),
        ({"scene": "hall"}, "such as 'room'"),
    ],
)
def test_invalid_reset_options_are_rejected(room, options, message):
    with gymnasium.make(ENV_ID, **room) as env, pytest.raises(UserError, match=message):
        env.reset(options=options)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"robot": {"radius": 0.2}}, "radius_m"),
        ({"image_px": 4}, "from 16 to 2048"),
        ({"reward_weights": {"contact": -1}}, "progress, success, collision, step"),
        ({"reward_weights": {"collision": 1}}, "give -1"),
        ({"device": "gpu"}, "torch cannot use device='gpu'"),
        ({"scenes": "houses-v1", "robot": "habitat"}, "fixes its episodes"),
        ({"scenes": "houses-v1", "split": "train"}, "for scoring only"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(UserError, match=message):
        gymnasium.make(ENV_ID, **{**SETTINGS, **settings})


def test_vector_env_divides_the_benchmark_episodes_among_its_envs():
    with make_vector_env(3, scenes="houses-v1", **SETTINGS) as envs:
        assert sorted(envs.episode_ids) == sorted(load_benchmark_episodes()[1])
        episode_ids = [*envs.reset()[1]["episode_id"], *envs.reset()[1]["episode_id"]]
        assert episode_ids == envs.episode_ids[:6]


@pytest.mark.parametrize("sim", ["embedded", "embedded-gpu"])
def test_device_selects_torch_observations_and_accepts_torch_actions(sim, warp_device, psnr_db):
    import torch

    settings = {**HOUSES, "depth": True}
    with (
        make_vector_env(5, **settings) as reference,
        make_vector_env(5, **{**settings, "sim": sim}, device=warp_device) as envs,
    ):
        reference.reset(seed=3), envs.reset(seed=3)
        actions = torch.full((5, 1, 3), 0.1, device=warp_device, requires_grad=True)
        expected, (tensors, *_, infos) = reference.step(actions)[0], envs.step(actions)
    assert len(set(infos["scene"])) == 2
    assert {str(tensor.device) for tensor in tensors.values()} == {warp_device}
    actual = {key: tensor.cpu().numpy() for key, tensor in tensors.items()}
    assert np.array_equal(actual["odometry"], expected["odometry"])
    assert min(psnr_db(actual[key], expected[key]).min() for key in ("view", "goal")) > 30
    assert np.median(np.abs(actual["depth"] - expected["depth"])) < 1e-3


def test_scene_pool_evicts_only_idle_scenes(box_room):
    first, second, third = create_scene_refs([box_room() for _ in range(3)], NO_OVERRIDES)
    with contextlib.closing(ScenePool("embedded", Robot(), capacity=1)) as pool:
        assert pool.open_scene(first, []) == 0
        assert pool.open_scene(second, [0]) == 1
        assert pool.open_scene(third, [0]) == 1
        assert [simulator.scene.path for simulator in pool.simulators] == [
            first.source,
            third.source,
        ]


def test_environment_can_be_pickled_before_reset(room):
    with gymnasium.make(ENV_ID, **room) as env, pickle.loads(pickle.dumps(env)) as copied_env:
        np.testing.assert_equal(copied_env.reset(seed=0), env.reset(seed=0))

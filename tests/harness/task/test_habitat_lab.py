import json
import math
import subprocess
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from harness.diagnostics.benchmarks.comparison import BaselineInterpreter
from harness.episodes import Flags, main
from harness.task.habitat_lab import DiscreteActions
from scenes.simulators.habitat_client import get_habitat_client

TEST_DIRECTORY = Path(__file__).parent
REFERENCE_FILE = TEST_DIRECTORY / "habitat_lab_answers.json"  # from replay_in_habitat_lab.py


def make_discrete_env(episode_file, sliding, sim="embedded", radius_m=1.0):
    settings = {"protocol": "habitat", "sliding": sliding, "success_radius_m": radius_m}
    env = gymnasium.make("NavWAM/ImageNav-v0", episode_file=episode_file, sim=sim, **settings)
    return DiscreteActions(env)


def assert_matches_reference(episode_file, references, sim="embedded"):
    for sliding in (False, True):
        with make_discrete_env(episode_file, sliding, sim) as env:
            for case in (case for case in references if case["sliding"] == sliding):
                env.reset(options={"episode_id": case["episode_id"]})
                for action in case["actions"]:
                    observation, _, terminated, _, info = env.step(int(action))
                assert terminated and info["success"] == case["success"]
                assert info["contacts"] == case["collisions"]
                for key in ("spl", "soft_spl"):
                    assert info[key] == pytest.approx(case[key], abs=1e-4)
                for key in ("gps", "compass"):
                    assert observation[key] == pytest.approx(case[key], abs=1e-3)


def test_metrics_match_recorded_habitat_lab_results(backend):
    from scenes.houses.benchmark_files import DIRECTORY

    references = json.loads(REFERENCE_FILE.read_text())
    assert {case["success"] for case in references} == {0, 1}
    assert_matches_reference(DIRECTORY / "episodes.json.gz", references, backend)


def test_habitat_lab_loads_export_and_metrics_match(habitat, tmp_path):
    if "habitat-lab" not in BaselineInterpreter.find().libraries:
        pytest.skip(f"habitat-lab does not import in {habitat}")
    main(Flags(split="dev", houses=1, episodes=4, out=tmp_path))
    script = [habitat, TEST_DIRECTORY / "replay_in_habitat_lab.py", tmp_path / "episodes.json.gz"]
    device = str(get_habitat_client().device)
    subprocess.run(
        [*script, tmp_path / "answers.json", "4", device], check=True, capture_output=True
    )
    references = json.loads((tmp_path / "answers.json").read_text())
    assert len(references) == 8
    assert_matches_reference(tmp_path / "episodes.json.gz", references)


def test_actions_are_accepted_as_index_array_name_or_dict(house):
    env = DiscreteActions(gymnasium.make("NavWAM/ImageNav-v0", scenes=house, protocol="habitat"))
    observation, _ = env.reset(seed=0)
    assert observation in env.observation_space
    for turn_count, action in enumerate(
        [2, np.array([2]), "TURN_LEFT", {"action": "turn_left"}], 1
    ):
        assert env.step(action)[0]["compass"] == pytest.approx(
            math.radians(10 * turn_count), abs=1e-6
        )
    for invalid_action in (4, 1.5, "look_up"):
        with pytest.raises(ValueError, match="move_forward"):
            env.step(invalid_action)
    assert env.step({"action": 0})[4]["outcome"] == "wrong_stop"


def test_discrete_actions_step_through_inner_wrappers(house):
    base = gymnasium.make("NavWAM/ImageNav-v0", scenes=house, max_episode_steps=3)
    with DiscreteActions(gymnasium.wrappers.RecordEpisodeStatistics(base)) as env:
        env.reset(seed=0)
        steps = [env.step("turn_left") for _ in range(3)]
    assert [step[3] for step in steps] == [False, False, True]
    assert steps[-1][4]["episode"]["l"] == 3


def test_a_wrapped_environment_is_rebuilt_from_its_spec(house):
    with (
        DiscreteActions(gymnasium.make("NavWAM/ImageNav-v0", scenes=house), turn_deg=30) as env,
        gymnasium.make(env.spec) as rebuilt,
    ):
        rebuilt.reset(seed=0)
        assert rebuilt.step("turn_left")[0]["compass"] == pytest.approx(math.radians(30))

"""Outputs that earlier releases wrote still open.

Each archive holds the output of that release's own commands, with a very small network and without
figures. Release 0.1.0's formats are in policies/dataset1, reports/format1 and the shipped
navwam-nano. Releases 0.4.0 and 0.5.0 added no format.
"""

import shutil
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file

import harness  # noqa: F401
import reports
from agents import Observation
from agents.registry import AgentConfig
from harness import train
from policies.navwam.config import MODELS
from policies.weights import find_checkpoint
from scenes.robot.profiles import Robot

TESTS = Path(__file__).parent


@pytest.fixture
def unpack_release(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(TESTS / "policies/dataset1", "dataset")
    return lambda release: shutil.unpack_archive(TESTS / f"released_outputs/{release}.tar.xz")


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])
def test_checkpoint_decides_as_the_graph_that_its_release_exported(unpack_release, release):
    unpack_release(release)
    view, goal = np.random.default_rng(0).integers(0, 255, (2, 224, 224, 3), np.uint8)
    decisions = []
    for checkpoint in ("training", "bundle"):
        agent = AgentConfig("navwam", Robot(), checkpoint).create_agent()
        agent.reset(0, 0)
        decisions.append(agent.act({0: Observation(view[None], goal, np.ones(3), 3)})[0])
    assert np.abs(decisions[0].waypoints).max() > 0.02
    assert decisions[0].waypoints == pytest.approx(decisions[1].waypoints, abs=1.1e-3)
    assert decisions[0].value == pytest.approx(decisions[1].value, abs=1e-4)


def test_training_directory_restores_its_checkpoint(unpack_release, monkeypatch):
    unpack_release("0.2.0")
    small = replace(MODELS["navwam-nano"], channels=(8, 8), width=16, layers=1, heads=2)
    monkeypatch.setitem(MODELS, "navwam-nano", small)
    checkpoint = Path("training/model.safetensors")
    expected = load_file(checkpoint.rename("expected.safetensors"))
    schedule = {"steps": 12, "warmup_steps": 1, "learning_rate": 0.03, "batch_size": 4}
    train.main(train.Flags(data=("dataset",), out=checkpoint.parent, **schedule))
    np.testing.assert_equal(load_file(checkpoint), expected)


def test_run_loads_with_its_stored_scores(unpack_release):
    unpack_release("0.2.0")
    expected = pd.read_csv("run/episodes.csv", dtype={"spl": float})[
        ["episode_id", "outcome", "spl"]
    ]
    pd.testing.assert_frame_equal(reports.load("run")[expected.columns], expected, atol=1e-3)


def test_exported_episodes_open_in_the_environment(unpack_release):
    unpack_release("0.2.0")
    settings = {"episode_file": "episodes/episodes.json.gz", "sim": "embedded"}
    with gymnasium.make("NavWAM/ImageNav-v0", **settings) as env:
        assert len(env.unwrapped.episode_ids) == 2
        assert env.reset(seed=0)[0]["goal"].any()


def test_offline_scores_are_not_overwritten_by_other_code(unpack_release, in_process_command):
    unpack_release("0.2.0")
    expected = {path: path.read_bytes() for path in Path("offline").rglob("[!.]*.*")}
    flags = ["--data", "dataset", "--episodes", 2, "--horizons", 4, "--features", "none"]
    error = in_process_command(
        "offline", "--agent", "forward", *flags, "--out", "offline", fails=True
    )
    assert "other settings" in error
    assert len(expected) > 4 and all(path.read_bytes() == expected[path] for path in expected)


def test_dagger_samples_train_a_new_denoiser(unpack_release, in_process_command):
    unpack_release("0.4.0")
    shutil.copyfile(find_checkpoint("navwam-nano-scout"), "practice/model.safetensors")
    flags = ["--sim", "embedded", "--rounds", 1, "--houses", 1, "--episodes", 1, "--steps", 1]
    output = in_process_command("practise", *flags, "--lessons-from", "practice", "--out", "new")
    assert "Trained on" in output and Path("new/model.safetensors").is_file()

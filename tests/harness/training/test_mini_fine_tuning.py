"""Supervised fine-tuning of navwam-mini."""

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from harness.training.supervised import _open_frame_stores
from policies.datasets.formats import open_dataset
from policies.mini.network import describe_camera
from policies.mini.primitive_matching import find_nearest_primitives
from policies.mini.primitives import create_first_steps
from policies.navwam.checkpoint import read_config
from policies.navwam.training.mini_batches import sample_mini_batch
from policies.training.loop import TrainStep
from policies.training.sources import Source
from policies.weights import find_checkpoint
from scenes.common.errors import UserError
from scenes.robot.profiles import PROFILES
from tests.support.mini import write_mini_checkpoint
from tests.support.training import run_training, write_arc_recordings


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_mini_checkpoint(tmp_path_factory.mktemp("mini"))


@pytest.fixture(scope="module")
def recordings(tmp_path_factory):
    return write_arc_recordings(tmp_path_factory.mktemp("arcs") / "data")


def test_fine_tuning_resumes_exactly_and_keeps_the_encoder(
    checkpoint, recordings, dataset, tmp_path, monkeypatch
):
    def train_weights(name):
        run_training([recordings, dataset], tmp_path / name, init=str(checkpoint), save_steps=1)
        return load_file(find_checkpoint(tmp_path / name))

    def interrupt_second_step(self, step, batches):
        if step:
            raise KeyboardInterrupt
        return run_step(self, step, batches)

    expected, initial, run_step = train_weights("a"), load_file(checkpoint), TrainStep.step
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainStep, "step", interrupt_second_step)
        train_weights("b")
    resumed = train_weights("b")
    assert all(resumed[key].equal(tensor) for key, tensor in expected.items())
    changed = {key.partition(".")[0] for key in initial if not initial[key].equal(expected[key])}
    assert {"actor", "decoder", "unembed_vectors"} <= changed and "senses" not in changed


def test_a_new_rate_and_horizon_are_scored_offline(
    checkpoint, recordings, tmp_path, in_process_command
):
    model, scores = tmp_path / "model", tmp_path / "scores"
    run_training([recordings], model, init=str(checkpoint), step_s=0.25, horizon=2, robot="habitat")
    config = read_config(find_checkpoint(model))
    assert (config.step_s, config.horizon) == (0.25, 2)
    assert config.step_m == pytest.approx(0.1, abs=1e-3)
    flags = ["--data", recordings, "--horizons", 4, "--episodes", 2, "--features", "none"]
    flags += ["--allow-training-data", "--robot", "habitat", "--out", scores]
    in_process_command("offline", "--agent", "navwam", "--checkpoint", model, *flags)
    (row,) = pd.read_csv(scores / "offline.csv").itertuples()
    assert (row.model, row.agent_errors) == ("navwam-mini", 0) and row.ate_m > 0


def test_batches_have_the_history_and_camera_of_the_recording(checkpoint, tmp_path):
    data = open_dataset(write_arc_recordings(tmp_path / "data", turns=(0, 0, 0)))
    config, robot = read_config(checkpoint), PROFILES["habitat"]
    source = Source(data, _open_frame_stores(data, config.view_px)[0])
    batch = sample_mini_batch(source, 32, np.random.default_rng(0), config, None, robot)
    examples, ages = batch.history_mask.nonzero()
    max_ages = batch.history_mask.sum(1) - 1
    assert max_ages.min() == 0 and max_ages.max() > 1
    # A step is two frames of 0.1 m.
    assert batch.history_odometry[:, 0] == pytest.approx(
        0.2 * (max_ages[examples] - ages), abs=1e-4
    )
    assert batch.future_state == pytest.approx(batch.state + batch.motion.sum(1), abs=1e-4)
    assert batch.cameras[0] == pytest.approx(describe_camera(robot, config.camera))


def test_chunks_are_labelled_with_their_first_primitive(checkpoint):
    config = read_config(checkpoint)
    steps = torch.tensor(create_first_steps(config.step_m, config.step_rad))
    arcs = find_nearest_primitives(steps[23:, None].expand(-1, 4, -1), config)
    assert arcs.tolist() == list(range(23, len(steps)))
    pivots = torch.zeros(2, 4, 3)
    pivots[0, :3, 2], pivots[1, :2, 2] = config.step_rad, -config.step_rad
    assert find_nearest_primitives(pivots, config).tolist() == [5, 19]  # 90 and -60 degrees


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"model": "navwam-mini", "init": None}, "Train it with --online"),
        ({"model": "nwm-mini"}, "Add --online"),
        ({"goal": "text"}, "takes only image goals"),
        ({"lora_rank": 2}, "has no setting for lora_rank"),
        ({"init": "navwam-nano", "robot": "habitat"}, "--robot applies only"),
    ],
)
def test_invalid_flags_are_rejected(checkpoint, recordings, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        run_training([recordings], tmp_path, **{"init": str(checkpoint), **flags})

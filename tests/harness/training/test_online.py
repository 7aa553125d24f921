import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from harness import train
from harness.training.online import job, scene_rotation
from harness.training.online.environments import randomize_camera
from policies.mini.training.actor_losses import compute_ppo_losses
from policies.mini.training.replay import STEP_DTYPE
from policies.navwam.checkpoint import load_checkpoint
from policies.training import provenance
from policies.training.loop import TrainStep
from policies.weights import SCOUT_MODEL, find_checkpoint
from scenes.common.errors import UserError
from scenes.robot.profiles import Robot

FLAGS = train.Flags(
    online=True, split="dev", houses=1, envs=2, frames_per_step=2, batch_size=8, steps=2
)


def read_log(directory):
    return [json.loads(line) for line in (directory / "log.jsonl").read_text().splitlines()]


def test_training_resumes_and_adds_ppo_in_the_final_steps(tmp_path, monkeypatch, capsys):
    flags = replace(FLAGS, out=tmp_path, save_steps=1, encoder_batch_size=2, rl_fraction=0.5)
    monkeypatch.setattr(job, "_MIN_RL_SUCCESS", 0)
    run_step = TrainStep.step

    def interrupt_second_step(self, step, batches):
        if step:
            raise KeyboardInterrupt
        return run_step(self, step, batches)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainStep, "step", interrupt_second_step)
        train.main(flags)
    first_entry = read_log(tmp_path)[0]
    train.main(flags)
    log = read_log(tmp_path)
    assert log[0] == first_entry and [entry["ppo_weight"] for entry in log] == [0, 1]
    assert {"imitation", "range", "decoder"} <= log[1].keys()
    network, record = load_checkpoint(tmp_path / "model.safetensors")
    assert (network.config.name, record["steps_done"]) == ("navwam-mini", 2)
    assert provenance.describe_training_data(record) == "1 generated houses (diablo robot)"
    train.main(flags)
    assert "already finished" in capsys.readouterr().out


def test_a_frozen_encoder_is_kept_and_a_damaged_scene_is_skipped(
    tmp_path, house, monkeypatch, capsys
):
    (scenes := tmp_path / "scenes").mkdir()
    shutil.copy(house, scenes)
    (scenes / "damaged.glb").write_bytes(house.read_bytes()[:1000])
    monkeypatch.setattr(scene_rotation, "_MIN_PARALLEL_SCENES", 2)
    flags = replace(FLAGS, scenes=str(scenes), envs=8, model="direct-mini", out=tmp_path / "run")
    train.main(replace(flags, init=SCOUT_MODEL, encoder_batch_size=0))
    output = capsys.readouterr()
    assert "damaged cannot be used" in output.err and "--agent direct" in output.out
    weights, scout = (load_file(find_checkpoint(name)) for name in (flags.out, SCOUT_MODEL))
    assert all(torch.equal(weights[key], scout[key]) for key in scout if key.startswith("senses."))


def test_ppo_raises_the_probability_of_choices_with_an_advantage():
    steps = np.zeros(3, STEP_DTYPE)
    steps["advantage"], steps["is_on_policy"] = [1, -1, 1], [True, True, False]
    steps["log_probability"] = np.log(0.5)
    logits = torch.zeros(3, 2, requires_grad=True)
    compute_ppo_losses(logits, torch.zeros(3), steps)["ppo"].backward()
    assert logits.grad[:, 0].sign().tolist() == [-1, 1, 0]


def test_random_cameras_keep_the_body():
    robots = [randomize_camera(Robot(), np.random.default_rng(seed)) for seed in range(5)]
    assert len({(robot.camera_height_m, robot.hfov_deg) for robot in robots}) == 5
    assert {(robot.radius_m, robot.height_m) for robot in robots} == {(0.27, 0.7)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": ("data/houses",)}, "--data does not apply to --online"),
        ({"online": False}, "applies only to online training"),
        ({"model": "navwam-nano"}, "--online trains navwam-mini or direct-mini"),
        ({"init": "navwam-nano"}, "whose weights do not fit"),
        ({"encoder_batch_size": 0}, "would freeze a random encoder"),
        ({"batch_size": 2}, "use 8 or more"),
        ({"scenes": "houses-v1", "split": None}, "for scoring only"),
    ],
)
def test_invalid_flags_are_rejected(tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        train.main(replace(FLAGS, out=tmp_path, **changes))

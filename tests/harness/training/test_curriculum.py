import os
import signal
from functools import partial

import pytest
from safetensors.torch import load_file

from policies.navwam.checkpoint import load_checkpoint
from policies.training.distributed import run_distributed
from policies.training.loop import TrainStep
from scenes.common.errors import UserError, require
from tests.support.training import run_training, write_arc_recordings

pytest.importorskip("diffusers")
TINY_SCHEDULE = {"steps": 3, "batch_size": 4, "micro_batch": 1}


def run_joint_phase(root, name):
    data = [f"{root / 'recon'}:2", root / "scand"]
    return run_training(
        data, root / name, phase=2, init=str(root / "1"), save_steps=2, **TINY_SCHEDULE
    )


def run_phases_until_killed(root):
    def step_or_die(self, step_index, *arguments):
        if step_index == 2 and os.environ["RANK"] == "0":
            os.kill(os.getpid(), signal.SIGKILL)
        return original_step(self, step_index, *arguments)

    single_step = {**TINY_SCHEDULE, "steps": 1}
    run_training([root / "sim"], root / "1", phase=1, model="navwam-tiny", **single_step)
    run_joint_phase(root, "2")
    run_training([root / "go_stanford"], root / "3", phase=3, init=str(root / "2"), **single_step)
    original_step, TrainStep.step = TrainStep.step, step_or_die
    run_joint_phase(root, "killed")


def resume_and_raise_on_second_rank(root):
    run_joint_phase(root, "killed")
    require(os.environ["RANK"] == "0", "The second process failed.")


def test_three_phases_on_two_processes_and_a_killed_run_resumes_to_the_same_weights(
    in_process_command, tmp_path
):
    flags = ["--sim", "embedded", "--trajectories", 3, "--horizon", 16, "--image-px", 32]
    in_process_command("generate", *flags, "--out", tmp_path / "sim")
    for name, step_m in (("recon", 0.25), ("scand", 0.38), ("go_stanford", 0.12)):
        write_arc_recordings(tmp_path / name, step_m, (0.05,))
    with pytest.raises(UserError, match="process died"):
        run_distributed(partial(run_phases_until_killed, tmp_path), 2)

    phases = [load_checkpoint(tmp_path / name / "model.safetensors") for name in "123"]
    scales = [(c.horizon, c.step_s, c.step_m) for c in (network.config for network, _ in phases)]
    expected = [(16, 0.5, 0.25), (4, 0.25, 0.38), (4, 1 / 3, 0.12)]
    assert scales == [pytest.approx(scale, abs=1e-4) for scale in expected]
    assert [stage["phase"] for stage in phases[2][1]["stages"]] == [1, 2, 3]
    first, second, _ = (network for network, _ in phases)
    assert first.vae.quant_conv.weight.equal(second.vae.quant_conv.weight)
    assert not first.transformer.proj_out.weight.equal(second.transformer.proj_out.weight)

    assert load_checkpoint(tmp_path / "killed" / "model.safetensors")[1]["steps_done"] == 2
    with pytest.raises(UserError, match="second process failed"):
        run_distributed(partial(resume_and_raise_on_second_rank, tmp_path), 2)
    resumed = load_file(tmp_path / "killed" / "model.safetensors")
    assert all(resumed[name].equal(tensor) for name, tensor in second.state_dict().items())

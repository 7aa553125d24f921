import argparse
import math
import os
from dataclasses import replace

import numpy as np
import pytest
import torch

from agents.core.protocol import AgentError, Observation
from agents.registry import AgentConfig
from harness.check_agent import check_agent
from harness.training.config import TrainingConfig
from harness.training.supervised import train_model
from policies.datasets.waypoint_units import decode_translation
from policies.flops import count_flops
from policies.nwm import config, diffusion, model
from policies.nwm.network import NwmNetwork
from policies.nwm.released import load_released_checkpoint
from policies.training.monitor import read_held_out_errors
from policies.training.presets import ModelOptions
from scenes.common.errors import UserError
from scenes.robot.profiles import Robot

TINY = config.NwmConfig("nwm-tiny", 2, 16, 2, view_px=16, latent_px=8)
SMALL_CEM = {"cem_candidates": 4, "cem_elites": 2, "cem_repeats": 1, "cem_horizon": 2}
VIEWS = np.random.default_rng(0).integers(0, 256, (5, 24, 24, 3), np.uint8)


def create_deterministic_network(size):
    """Return a network whose weights depend on no library's random number generator."""
    network = NwmNetwork(size)
    for name, weight in network.state_dict().items():
        weight.copy_(create_sine_tensor(weight.shape, sum(name.encode())) * 0.3)
    return network.eval()


def create_sine_tensor(shape, phase):
    return torch.sin(torch.arange(math.prod(shape)).double() ** 2 + phase).float().reshape(shape)


@pytest.fixture
def released(tmp_path, monkeypatch):
    """A function that writes an upstream-format checkpoint of a size added to `RELEASED`."""
    monkeypatch.setattr(config, "RELEASED", (TINY,))

    def write_checkpoint(change=dict, **extra):
        weights = {
            f"_orig_mod.{key}": value
            for key, value in create_deterministic_network(TINY).state_dict().items()
        }
        stored = {"model": {}, "ema": change(weights), "args": argparse.Namespace(lr=1), **extra}
        torch.save(stored, tmp_path / "cdit.pth.tar")
        return tmp_path / "cdit.pth.tar"

    return write_checkpoint


@pytest.mark.parametrize(
    ("size", "parameters", "tensors"),
    list(
        zip(
            config.RELEASED,
            (49_227_680, 195_284_768, 686_508_406, 1_011_959_456),
            (219, 219, 411, 475),
        )
    ),
)
def test_released_sizes_match_upstream_parameter_counts(size, parameters, tensors):
    with torch.device("meta"):
        weights = NwmNetwork(size).state_dict()
    assert (sum(tensor.numel() for tensor in weights.values()), len(weights)) == (
        parameters,
        tensors,
    )


def test_network_output_matches_upstream(released):
    inputs = (
        create_sine_tensor((1, 4, 8, 8), 1),
        torch.tensor([500]),
        create_sine_tensor((1, 4, 4, 8, 8), 2),
        create_sine_tensor((1, 3), 3),
    )
    output = load_released_checkpoint(released())(*inputs, torch.tensor([0.25]))
    expected = [1.15515, 0.23011, -0.88263, -0.78535, 0.97222, 0.86225, -2.03198, -2.44233]
    assert output[0, :, 3, 4].tolist() == pytest.approx(expected, abs=1e-4)


def test_loading_is_strict_and_executes_no_code(released, tmp_path):
    class DirectoryOnUnpickle:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    for options, message in [
        (
            {"change": lambda w: {k: v for k, v in w.items() if "bias_k" not in k}},
            "Missing.*bias_k",
        ),
        ({"change": lambda w: {**w, "more": torch.ones(1)}}, "Unexpected.*more"),
        ({"change": lambda w: {**w, "blocks.2.x": torch.ones(1)}}, "no released size"),
        ({"change": lambda w: None}, "not an NWM checkpoint"),
        ({"trap": DirectoryOnUnpickle()}, "could run code"),
    ]:
        with pytest.raises(UserError, match=message):
            load_released_checkpoint(released(**options))
    assert not (tmp_path / "created").exists()
    (tmp_path / "page").write_text("<html>Access is restricted</html>")
    with pytest.raises(UserError, match="damaged"):
        load_released_checkpoint(tmp_path / "page")


@pytest.mark.parametrize("spacing_m", [0.12, 0.72])
def test_motion_encoding_round_trips_and_maps_zero_to_minus_one_third(spacing_m):
    motions = np.array([[0, 0, 0], [1.5, -0.4, 2 * math.pi + 0.3]])
    action, time = model.encode_motion(motions, np.array([0, 64]), spacing_m)
    assert action[0].tolist() == pytest.approx([-1 / 3, 0, 0]) and time.tolist() == [0, 0.5]
    metres = decode_translation(action[1, :2].numpy(), spacing_m)
    assert [*metres, action[1, 2].item()] == pytest.approx([1.5, -0.4, 0.3])


def test_ddpm_with_exact_denoiser_recovers_data_distribution():
    def predict_posterior_mean(noisy, timestep):  # for data of mean 2 and variance 1
        alpha = diffusion.ALPHAS_CUMPROD[timestep]
        return 2 + alpha**0.5 * (noisy - alpha**0.5 * 2), 1.0

    generator = torch.Generator().manual_seed(0)
    samples = diffusion.sample_ddpm(
        predict_posterior_mean, lambda: torch.randn(20_000, generator=generator), 10
    )
    assert (samples.mean().item(), samples.std().item()) == pytest.approx((2, 1), abs=0.03)


def test_released_model_plans_through_vae(released):
    diffusers = pytest.importorskip("diffusers")
    path = released()
    blocks = {
        f"{direction.lower()}_block_types": [f"{direction}{part}Block2D"] * 2
        for direction, part in (("Down", "Encoder"), ("Up", "Decoder"))
    }
    vae = diffusers.AutoencoderKL(**blocks, block_out_channels=(4, 4), norm_num_groups=2)
    vae.save_pretrained(path.with_name("sd-vae-ft-ema"))
    agent = AgentConfig(
        "nwm_cem", Robot(), str(path), 3, cem_cost="pixels", **SMALL_CEM
    ).create_agent()
    spec, observation = agent.spec, Observation(VIEWS[1:], VIEWS[0], np.zeros(3), 0)
    assert (spec.history, spec.history_interval_s, spec.get_standing("houses")) == (
        4,
        0.25,
        "zero-shot",
    )
    assert spec.checkpoint_hash and "3 DDPM" in spec.sampler and "sd-vae" in spec.preprocessing
    plans = []
    for seed in (0, 0, 1):
        agent.reset(0, seed)
        plans.append(agent.act({0: observation})[0].waypoints)
    assert np.array_equal(plans[0], plans[1]) and not np.array_equal(plans[0], plans[2])
    assert count_flops(lambda: agent.act({0: observation})) == pytest.approx(spec.flops, rel=0.01)


@pytest.fixture(scope="module")
def trained(dataset, tmp_path_factory):
    schedule = {"steps": 12, "batch_size": 8, "warmup_steps": 1, "learning_rate": 0.01}
    directory = tmp_path_factory.mktemp("nwm")
    return train_model(
        TrainingConfig([(dataset, 1.0)], ModelOptions("nwm-nano"), schedule, directory, 1)
    ).output_directory


def test_nano_reduces_error_and_passes_agent_check(trained):
    before, after = (
        next(iter(read_held_out_errors(trained)[key].values())) for key in ("before", "after")
    )
    assert after["view_mse"] < before["view_mse"]
    assert (trained / "model.safetensors").stat().st_size < 10_000_000
    agent = AgentConfig("nwm_cem", Robot(), str(trained), **SMALL_CEM).create_agent()
    assert agent.spec.get_standing("houses") == "in-domain" and agent.spec.training_scenes
    check_agent(agent)  # raises if the planner ignores its goal or breaks the contract


def test_planner_turns_towards_goal_and_rejects_nan_predictions(trained, monkeypatch):
    def predict_brightness(network, noisy, timesteps, past, motion):
        """Return views that are brighter for left turns, and NaN for sharp right turns."""
        yaw = motion[0][:, 2, None, None, None]
        return torch.where(yaw < nan_below, torch.nan, yaw).expand_as(noisy) / 2, 0.0

    nan_below = -0.6
    monkeypatch.setattr(model, "denoise_latents", predict_brightness)
    agent = AgentConfig(
        "nwm_cem",
        Robot(),
        str(trained),
        cem_horizon=2,
        cem_iterations=2,
        cem_prior="arcs",
        cem_candidates=64,
    ).create_agent()
    agent.reset(0, 0)
    observation = Observation(VIEWS[:1], VIEWS[0], np.zeros(3), 0, wants_views=True)
    for brightness, yaw in ((160, 0.5), (100, -0.43)):
        (decision,) = agent.act(
            {0: replace(observation, goal_image=0 * VIEWS[0] + brightness)}
        ).values()
        assert decision.waypoints[:, 2].sum() == pytest.approx(yaw, abs=0.1)
        assert decision.predicted_views.mean() == pytest.approx(brightness, abs=7)
    nan_below = math.inf
    with pytest.raises(AgentError, match="not finite"):
        agent.act({0: observation})


def test_invalid_checkpoints_and_options_are_rejected(dataset, tmp_path):
    for checkpoint, message in [
        ("navwam-nano", "not an NWM checkpoint"),
        ("absent.pth.tar", "no checkpoint at absent"),
    ]:
        with pytest.raises(UserError, match=message):
            AgentConfig("nwm_cem", Robot(), checkpoint).create_agent()
    with pytest.raises(UserError, match="no setting for horizon"):
        train_model(
            TrainingConfig([(dataset, 1.0)], ModelOptions("nwm-nano", horizon=4), {}, tmp_path, 1)
        )
